//! The mistakes of one file, and the one patch that their fixes add up to.

use std::sync::Arc;

use whyoom_source::Patch;

use crate::{Document, Fix, Position, Rule, WithoutGradients};

#[derive(Clone)]
pub struct Mistake {
    pub rule: Rule,
    /// The file that it is in.
    pub document: Arc<Document>,
    pub at: Position,
    pub message: String,
    pub label: &'static str,
    pub advice: String,
    pub fix: Option<Fix>,
    pub(crate) assumes_gradients: bool,
}

impl Mistake {
    /// `None` if it has no fix.
    pub fn is_safe(&self) -> Option<bool> {
        self.fix.as_ref().map(|fix| fix.safe)
    }

    /// Whether another file, which calls its function, shows that gradients are off there after all.
    pub fn is_refuted_by(&self, function: &WithoutGradients) -> bool {
        self.assumes_gradients
            && function.file == self.document.path
            && function.lines.contains(&self.at.line)
    }
}

/// Puts one file's mistakes in order, each once, and withdraws every fix that overlaps another. Those
/// that are left can be applied in any combination, so what is listed is what is applied.
pub fn settle(mistakes: &mut Vec<Mistake>) {
    let place = |mistake: &Mistake| (mistake.at.cell, mistake.at.line, mistake.at.column, mistake.rule);
    mistakes.sort_by_key(|mistake| (place(mistake), std::cmp::Reverse(mistake.is_safe())));
    mistakes.dedup_by_key(|mistake| place(mistake));
    let mut kept: Vec<Fix> = Vec::new();
    for safe in [true, false] {
        for mistake in mistakes.iter_mut().filter(|mistake| mistake.is_safe() == Some(safe)) {
            mistake.fix.take_if(|fix| kept.iter().any(|other| other.touches(fix)));
            kept.extend(mistake.fix.clone());
        }
    }
}

/// The patch that applies the fixes of these mistakes, which are settled and of one file.
pub fn patch_for<'m>(mistakes: impl IntoIterator<Item = &'m Mistake>) -> Option<Patch> {
    let mistakes: Vec<_> = mistakes.into_iter().collect();
    let document = &mistakes.first()?.document;
    let is_one_version = mistakes.iter().all(|mistake| mistake.document.bytes() == document.bytes());
    let edits = mistakes.iter().flat_map(|mistake| &mistake.fix).flat_map(|fix| &fix.edits);
    document.patch(edits).filter(|patch| is_one_version && !patch.is_empty())
}
