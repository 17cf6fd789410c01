//! asyncio tasks that pile up unfinished, each with its coroutine's variables.

use whyoom_evidence::Link;
use whyoom_source::Kind;

use crate::advice::{Advice, Culprit};
use crate::holder::{Holder, MANY, plain};
use crate::seen::Seen;
use crate::shortlist::Shortlist;

/// What they wait for keeps them, so the line to change is the one that starts them. A pool of workers that each
/// collect much is another fault.
pub(crate) fn unfinished<'a>(seen: &Seen<'a>, holder: &Holder<'a>) -> Option<Culprit<'a>> {
    let mut links = holder.path.links.iter().zip(holder.objects.iter().skip(1));
    let function = links.find_map(|(link, object)| match link {
        Link::Variable { function, .. } if object.count >= MANY && holder.entries / object.count < MANY => {
            Some(plain(function))
        }
        _ => None,
    })?;
    let calls = seen.project.named(Kind::Def, function).flat_map(|def| def.callers());
    let started = calls.filter(|call| call.may_run() && call.passed_to().is_some());
    let call = Shortlist::of(started).sole().filter(|_| holder.passes_through("Task"))?;
    Some(Culprit::new(call, Advice::CancelTasks { function: function.into() }, None))
}
