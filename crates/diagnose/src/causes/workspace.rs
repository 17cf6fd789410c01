//! A peak that is mostly one of cuDNN's workspaces. It is a note: PyTorch takes another engine when one does not fit.

use whyoom_evidence::units::MIB;
use whyoom_evidence::{Bytes, Memory, Site};
use whyoom_knowledge::objects::libraries::Workspace;

use crate::context::Context;
use crate::thresholds::share;
use crate::{Note, Subject};

/// Room to transpose a layer's input and output is at most half of a peak, and is nothing to remark on.
const PEAK_SHARE: f64 = 0.55;
const LEAST: Bytes = 256 * MIB;

pub(super) fn note(cx: &Context, memory: &Memory) -> Option<Note> {
    let stacks = &cx.process.stacks;
    let is_dnns = |site: &&Site| {
        stacks.is_workspace(site.stack)
            && stacks.frames(site.stack).take(1).any(|top| top.function == Workspace::Dnn.library())
    };
    let site = memory.sites.iter().filter(is_dnns).max_by_key(|site| site.largest)?;
    (site.largest >= LEAST && share(site.largest, memory.peak?) >= PEAK_SHARE).then(|| {
        let at = cx.frame_of(site.stack).map(|frame| cx.location(frame));
        Note::Workspace(Subject {
            memory: memory.device.into(),
            bytes: site.largest,
            at,
            ..Subject::default()
        })
    })
}
