//! A NumPy array that set-up used and left behind, which only a census sees.

use whyoom_blame::Fault;

use super::{KEPT_SHARE, LEFTOVER_SHARE, STALE_RESULT, STALE_SHARE, Stale};
use crate::context::{Context, Results};
use crate::thresholds::{FEWEST_STEPS, GROWTH, SPIKE, share, total};
use crate::{Finding, Holder, MemoryId, Note, Subject, holders, host};

pub(crate) fn find(cx: &Context, results: &mut Results) -> Option<()> {
    let census = cx.settled_census().filter(|_| cx.process.steps >= FEWEST_STEPS)?;
    let holding = census.holdings.iter().max_by_key(|holding| holding.array_bytes)?;
    let bytes = holding.array_bytes;
    // An array that `from_numpy` has made a tensor of is judged as the other tensors are.
    let peak = match &cx.process.memories[..] {
        [cpu] if host::borrowed_by_tensors(holding) > 0 => cpu.summit.as_ref()?.bytes.saturating_add(bytes),
        _ => cx.process.host.iter().map(|sample| sample.anonymous).max()?,
    };
    let is_from =
        |least, part| bytes >= least && share(bytes, peak) >= part && holding.visible_bytes <= bytes;
    let ask = |fault, stale: Stale| {
        let answer = cx.program.culprit(&holders::question(holding, fault, &[], &cx.step_loop(None)))?;
        let mut finding = Finding {
            bytes: Some(bytes),
            holder: Some(Holder::Path(holding.path.clone())),
            contents: holders::contents(holding),
            certain: true,
            ..cx.finding(stale, MemoryId::Host)
        };
        cx.adopt(&mut finding, answer);
        Some(finding)
    };
    if !is_from(GROWTH, KEPT_SHARE) {
        return None;
    }
    if let Some(finding) = ask(Fault::Intermediate, Stale::Intermediate) {
        // Much of a small process is the interpreter and its libraries, which nobody could make smaller.
        let data = total(
            census
                .holdings
                .iter()
                .map(|it| it.array_bytes)
                .chain(cx.process.memories.iter().filter_map(|it| it.peak)),
        );
        match is_from(STALE_RESULT, STALE_SHARE) || bytes >= SPIKE && share(bytes, data) >= LEFTOVER_SHARE {
            true => results.findings.push(finding),
            false => results.notes.push(Note::Leftover(Subject::of(&finding))),
        }
    } else {
        let since = cx.phase(cx.main_phase()? as u32)?.first_step;
        let finding = ask(Fault::Leftover, Stale::Leftover { since })?;
        match is_from(SPIKE, STALE_SHARE) && cx.process.memories.len() == 1 {
            true => results.findings.push(finding),
            false => results.notes.push(Note::Leftover(Subject::of(&finding))),
        }
    }
    Some(())
}
