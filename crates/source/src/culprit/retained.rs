//! Holders that keep ever more objects, or views of them.

use super::holder::{Holder, Hop, Stop};
use super::storing::{Match, Run, narrowed};
use super::{Fault, Question, containers, native, records};
use crate::analysis::stores::How;
use crate::rules::{Finding, exception_kept, hook_in_loop, slice_kept};
use crate::syntax::Node;

pub(super) fn culprit<'a>(run: &Run<'a>, question: &Question<'_>) -> Option<Finding<'a>> {
    let holder = Holder::new(question.holder, question.types, question.counts);
    if let Some(finding) = native::culprit(run, question, &holder) {
        return Some(finding);
    }
    let found = run.matches(&holder).into_iter().next().or_else(|| run.sole_collector(&holder))?;
    if let Some(registration) = repeated_hook(found.store.site) {
        return Some(hook_in_loop::finding(registration));
    }
    if question.fault == Fault::View && !found.indirect {
        return Some(view(&found, &holder));
    }
    match exception_kept::exception_in(found.store.value) {
        Some(error) if found.rest.iter().any(is_traceback) => {
            Some(exception_kept::finding(&found.store, error))
        }
        _ => records::advise(&found).or_else(|| Some(containers::advise(&found))),
    }
}

/// The registration that makes the hook around this statement run more often on every step.
fn repeated_hook(site: Node<'_>) -> Option<Node<'_>> {
    site.scope().registrations().into_iter().find(|call| hook_in_loop::piles_up(*call))
}

fn view<'a>(found: &Match<'a, '_>, holder: &Holder<'_>) -> Finding<'a> {
    let (value, rest) = narrowed(found.store.value, &found.rest);
    let pins = |stop: &Stop| matches!(stop.hop, Hop::Attribute("base" | "_base") | Hop::Hidden);
    let whole = rest.iter().all(pins) && found.store.how != How::Merge;
    let kept =
        holder.stops.iter().take_while(|stop| !matches!(stop.hop, Hop::Attribute("base" | "_base"))).last();
    let is_array =
        kept.is_some_and(|stop| stop.type_name == "ndarray" || stop.type_name.is_empty() && value.is_array());
    let mut finding = slice_kept::finding(found.store.site, value, is_array);
    // Rows of a batch are views of it, and of a copy of it: copying the batch is enough.
    let rows = found.store.how == How::Merge && rest.iter().all(pins) && value.viewed().is_some();
    finding.fix = finding.fix.filter(|_| whole || rows);
    finding
}

fn is_traceback(stop: &Stop<'_>) -> bool {
    matches!(stop.hop, Hop::Attribute("__traceback__") | Hop::Variable { .. })
        || stop.type_name == "traceback"
}
