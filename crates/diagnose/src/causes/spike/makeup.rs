//! What a spike consists of: the lines that made most of it, and what they made it from.

use std::collections::HashMap;

use whyoom_evidence::{Bytes, Census, Frame, Moment, Variable};

use crate::Location;
use crate::context::Context;
use crate::thresholds::share;

/// A line is named from this part of the rise.
const NAMED_SHARE: f64 = 0.1;
const MOST_OPERANDS: usize = 2;
const MOST_LINES: usize = 3;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Makeup {
    /// What each line had made in that step and was alive at the peak, largest first.
    pub lines: Vec<(Location, Bytes)>,
    /// The largest tensors that those lines read.
    pub operands: Vec<Variable>,
}

impl Makeup {
    /// `moment` and `census` are of the spike, which needed `rise` more than the usual step.
    pub(super) fn of(cx: &Context, moment: &Moment, census: Option<&Census>, rise: Bytes) -> Makeup {
        let mut made: HashMap<&Frame, Bytes> = HashMap::new();
        for part in moment.shares.iter().filter(|part| !cx.process.stacks.is_workspace(part.stack)) {
            if let Some(frame) = cx.frame_of(part.stack) {
                let bytes = made.entry(frame).or_default();
                *bytes = bytes.saturating_add(part.fresh());
            }
        }
        let mut lines = Vec::from_iter(made.into_iter().filter(|line| share(line.1, rise) >= NAMED_SHARE));
        lines.sort_by_key(|&(frame, bytes)| (std::cmp::Reverse(bytes), &frame.file, frame.line));
        lines.truncate(MOST_LINES);

        let is_operand = |it: &&Variable| {
            lines.iter().any(|(frame, _)| frame.function == it.function && cx.program.reads(frame, &it.name))
        };
        let mut operands = Vec::from_iter(census.into_iter().flat_map(|it| &it.variables).filter(is_operand));
        operands.sort_by_key(|it| std::cmp::Reverse(it.shape.elements()));
        Makeup {
            operands: operands.into_iter().take(MOST_OPERANDS).cloned().collect(),
            lines: lines.into_iter().map(|(frame, bytes)| (cx.location(frame), bytes)).collect(),
        }
    }
}
