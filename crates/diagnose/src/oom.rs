//! Which cause made an allocation fail: one that was already found, or else `crowded-out`, a `spike`,
//! `fragmentation` or `too-big`.

use whyoom_evidence::{Bytes, Gap, Occasion, PhaseKind};

use crate::causes::crowded_out::{By, CrowdedOut};
use crate::causes::{crowded_out, fragmentation, spike, too_big};
use crate::context::{Context, Results};
use crate::need::Need;
use crate::thresholds::{scale, share};
use crate::trend::Shape;
use crate::{Cause, Finding, MemoryId, Note, Problem, RanOut};

/// Something already found is the reason if it holds this part of what was allocated.
const REASON_SHARE: f64 = 0.15;
/// A collection is gone if all that is allocated comes to less than this part of it.
const LEFT_SHARE: f64 = 0.5;

pub fn find(cx: &Context, results: &mut Results) {
    let Some(oom) = &cx.process.oom else { return outside_allocator(cx, results) };
    let Some(memory) = cx.process.memories.iter().find(|memory| memory.device == oom.device) else {
        return;
    };
    let pass = memory.timeline.iter().find(|span| span.step >= oom.moment.step).map_or(0, |span| span.epoch);
    let when = Context::when(oom.moment.step, pass, cx.census(Occasion::OutOfMemory));
    let was_caught = cx.process.exception.is_none() && cx.process.finished && !cx.is_snapshot();
    let ran_out = Some(RanOut { when: when.clone(), caught: was_caught.then_some(oom.times) });

    // What the last loop collected, and was gone by a failure after it, has been seen to be released.
    results.findings.retain(|finding| {
        let is_gone = share(oom.moment.bytes, finding.bytes.unwrap_or(0)) < LEFT_SHARE;
        let is_collection = finding.cause() == Cause::Retained && finding.bytes > Some(0);
        !(finding.memory == oom.device.into()
            && is_collection
            && is_gone
            && oom.moment.step >= cx.process.steps)
    });
    let fragmented = fragmentation::at_failure(cx, memory, oom, &when);
    // What a plain loop collects may well be wanted, and it would have fitted.
    let only_set_up =
        fragmented.is_some() && cx.process.phases.iter().all(|phase| phase.kind == PhaseKind::Plain);
    let in_memory = results.findings.iter_mut().filter(|finding| finding.memory == oom.device.into());
    if let Some(reason) = in_memory.max_by_key(|finding| finding.bytes)
        && share(reason.bytes.unwrap_or(0), oom.moment.bytes) >= REASON_SHARE
        && !only_set_up
    {
        (reason.ran_out, reason.certain) = (ran_out, true);
        return;
    }
    let finding = crowded_out::at_failure(cx, memory, oom, &when)
        .or_else(|| spike::at_failure(cx, memory, oom, &when).filter(|_| !only_set_up))
        .or(fragmented);
    // Beside a model that nearly fills the card, a small leak is enough: the steps before this one fitted.
    let lacking = oom.requested.saturating_sub(oom.free.unwrap_or(0));
    if finding.is_none()
        && let Some(leak) = leak_of(results, oom.device.into(), lacking)
    {
        (leak.ran_out, leak.certain) = (ran_out, true);
        return;
    }
    let finding = finding.unwrap_or_else(|| too_big::at_failure(cx, memory, oom, &when));
    results.findings.push(Finding { ran_out, certain: true, ..finding });
}

/// The largest finding that was still growing in this memory, if it had taken this much.
fn leak_of(results: &mut Results, memory: MemoryId, least: Bytes) -> Option<&mut Finding> {
    let is_leak = |it: &&mut Finding| {
        it.memory == memory && it.growth.is_some_and(|trend| trend.shape == Shape::Growing)
    };
    results.findings.iter_mut().filter(is_leak).max_by_key(|it| it.bytes).filter(|it| it.bytes >= Some(least))
}

/// A leak that has filled the card is the reason, whoever was refused first.
fn outside_allocator(cx: &Context, results: &mut Results) {
    let Some(error) = crowded_out::refusal(cx) else { return };
    let Some(finding) = crowded_out::at_refusal(cx, error) else {
        return results.notes.push(Note::Gap(Gap::CardRefused));
    };
    let ran_out = Some(RanOut { when: Context::when(cx.process.steps, 0, None), caught: None });
    // It must be more than the idle cache, or a fair part of what others have.
    let least = match finding.problem {
        Problem::CrowdedOut(CrowdedOut { by: By::Allocator { reserved, tensors, .. }, .. }) => {
            reserved.saturating_sub(tensors)
        }
        _ => scale(finding.bytes.unwrap_or(0), REASON_SHARE),
    };
    match leak_of(results, finding.memory, least) {
        Some(leak) => (leak.ran_out, leak.certain) = (ran_out, true),
        None => results.findings.push(Finding { ran_out, certain: true, ..finding }),
    }
}

/// What the program needed on a simulated card that did not run out, if it got at least as far there.
pub fn need(cx: &Context) -> Option<Need> {
    let (unlimited, oom) = (cx.run.unlimited.as_deref()?, cx.process.oom.as_ref()?);
    let got_as_far = unlimited.processes.iter().any(|process| process.steps >= oom.moment.step);
    Need::of(unlimited).filter(|need| got_as_far && need.bytes >= oom.moment.bytes)
}

/// The user's line that was asking: the call of the model, if it was inside one.
pub fn asking_line(cx: &Context, oom: &whyoom_evidence::OutOfMemory) -> Option<crate::Blame> {
    let call = cx.calls_into_model(oom.moment.stack).pop().map(|(_, frame)| frame);
    call.or(cx.frame_of(oom.moment.stack)).map(|frame| cx.blame_frame(frame))
}
