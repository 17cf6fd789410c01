//! `whyoom fit`: the largest value of one argument with which the program fits on its card.

mod model;
mod search;
#[cfg(test)]
mod tests;

use std::ops::RangeInclusive;

pub use model::*;
use whyoom_diagnose::causes::crowded_out::{By, CrowdedOut};
use whyoom_diagnose::{Finding, Note, Problem};
use whyoom_evidence::{Bytes, Memory, Phase, PhaseKind, Process, Run, Step};
use whyoom_knowledge::frameworks::errors::Sign;

use crate::Trial;

/// The value has no effect once this many in a row made tensors of the very same sizes. Two small ones
/// may be rounded up alike.
const ALIKE: usize = 3;
/// Training must go on for this many steps after validation, since it now has what that left behind.
const AFTER_VALIDATION: Step = 3;

/// Why there is no answer.
#[derive(Debug, PartialEq)]
pub enum Error<E> {
    /// The program ran well, and put nothing on a card.
    NoCard,
    Rerun(E),
}

fn training(process: &Process) -> Option<&Phase> {
    process.phases.iter().filter(|phase| phase.kind == PhaseKind::Training).max_by_key(|phase| phase.steps)
}

/// The last step of an evaluation since training began. One before it is only a sanity check.
pub(crate) fn validated_at(process: &Process) -> Option<Step> {
    let start = training(process)?.first_step;
    let evaluations =
        process.phases.iter().filter(|phase| phase.kind == PhaseKind::Evaluation && phase.steps > 0);
    evaluations.map(|phase| phase.last_step).filter(|&step| step > start).max()
}

/// Whether a run under way has trained, validated, and trained again.
pub fn has_seen_enough(run: &Run) -> bool {
    run.processes.iter().any(|process| {
        validated_at(process)
            .zip(training(process))
            .is_some_and(|(step, it)| it.last_step >= step + AFTER_VALIDATION)
    })
}

fn cards(trial: &Trial) -> impl Iterator<Item = &Memory> {
    trial.mains().flat_map(|main| &main.memories).filter(|memory| memory.device.is_card())
}

/// Growth on a card that will fill it, or has.
pub(crate) fn leak(trial: &Trial) -> Option<&Finding> {
    let grows = |finding: &&Finding| {
        finding.full_at_step.is_some() || (finding.ran_out.is_some() && finding.growth.is_some())
    };
    trial.diagnosis.findings.iter().filter(|finding| finding.memory.is_card()).find(grows)
}

/// Whether a card ran out, even if the program caught the error.
pub(crate) fn ran_out(trial: &Trial) -> bool {
    let mut exceptions = trial.mains().flat_map(|main| &main.exception);
    trial.diagnosis.oom.as_ref().is_some_and(|oom| oom.memory.is_card())
        || exceptions.any(|exception| Sign::CardFull.is_in(exception))
}

fn attempt(value: u64, trial: &Trial, is_lowest: bool, others_took_steps: bool) -> Attempt {
    let oom = trial.diagnosis.oom.as_ref().filter(|oom| oom.memory.is_card());
    let ran_out = ran_out(trial);
    let idle = trial.steps() == 0 && (others_took_steps || trial.was_stopped());
    let result = match leak(trial) {
        // What filled the card may be a collection that a smaller value lives to release.
        Some(_) if !ran_out || is_lowest => AttemptResult::Leaks,
        _ if ran_out => AttemptResult::Oom,
        _ if trial.failed() || idle => AttemptResult::Crashed,
        _ => AttemptResult::Fits,
    };
    let needed = oom.and_then(|oom| Some(oom.allocated?.saturating_add(oom.requested?)));
    let peak = cards(trial).filter_map(|card| card.peak).max().max(needed);
    Attempt { value, result, steps: trial.steps(), peak }
}

/// What PyTorch may use of the card. On a real one, only running out shows what the context and other
/// processes leave, and on any, what a limit does.
pub(crate) fn capacity(trial: &Trial) -> Option<Bytes> {
    let at_failure = trial.diagnosis.oom.as_ref().filter(|oom| oom.memory.is_card());
    let is_limited = |finding: &Finding| {
        matches!(finding.problem, Problem::CrowdedOut(CrowdedOut { by: By::Limit { .. }, .. }))
    };
    if let Some(oom) = at_failure.filter(|_| trial.diagnosis.findings.iter().any(is_limited)) {
        return Some(oom.reserved?.saturating_add(oom.requested?));
    }
    let left = at_failure.and_then(|oom| Some(oom.reserved?.saturating_add(oom.free?)));
    let simulated = trial.run.job.simulation.as_ref().map(|simulation| simulation.capacity);
    simulated.or(left).or_else(|| cards(trial).filter_map(|card| card.capacity).min())
}

/// Searches `range`.
pub fn fit<E>(
    range: RangeInclusive<u64>,
    mut rerun: impl FnMut(u64) -> Result<Trial, E>,
) -> Result<Fit, Error<E>> {
    let (mut attempts, mut footprints) = (Vec::<Attempt>::new(), Vec::<Bytes>::new());
    let (mut best, mut failure, mut room) = (None, None, None);
    while let Some(value) = search::next(&attempts, &range, room) {
        let trial = rerun(value).map_err(Error::Rerun)?;
        let others_took_steps = attempts.iter().any(|other| other.steps > 0);
        let tried = attempt(value, &trial, value == *range.start(), others_took_steps);
        let result = tried.result;
        if result == AttemptResult::Fits && tried.peak.unwrap_or(0) == 0 {
            return Err(Error::NoCard);
        }
        attempts.push(tried.clone());
        room = room.into_iter().chain(capacity(&trial)).min();
        if result == AttemptResult::Fits {
            let sites = cards(&trial).flat_map(|card| &card.sites);
            footprints
                .push(sites.fold(tried.peak.unwrap_or(0), |sum, site| sum.saturating_add(site.largest)));
            best = Some((tried, trial));
        } else {
            failure = Some((tried, trial));
        }
        let saturated =
            footprints.last_chunk::<ALIKE>().is_some_and(|last| last.iter().all(|it| *it == last[0]));
        if matches!(result, AttemptResult::Leaks | AttemptResult::Crashed) || (saturated && failure.is_none())
        {
            break;
        }
    }

    let (answer, trial) = match (best, failure) {
        (Some((tried, trial)), None) => {
            let limit = if tried.value == *range.end() { Limit::Highest } else { Limit::NoEffect };
            (Answer::Fits(largest(&tried, &trial, room, limit)), trial)
        }
        (Some((tried, trial)), Some((Attempt { result: AttemptResult::Oom, value, .. }, _))) => {
            (Answer::Fits(largest(&tried, &trial, room, Limit::RunsOutAt(value))), trial)
        }
        (best, Some((tried, trial))) => (no_answer(&tried, &trial, best.map(|(best, _)| best.value)), trial),
        (None, None) => return Err(Error::NoCard),
    };
    Ok(Fit { answer, attempts, diagnosis: trial.diagnosis })
}

fn largest(tried: &Attempt, trial: &Trial, room: Option<Bytes>, limit: Limit) -> Largest {
    let peak = tried.peak.unwrap_or(0);
    let rate_on_card = |note: &Note| match note {
        Note::SlowGrowth { subject, per_step, .. } if subject.memory.is_card() => Some(*per_step),
        _ => None,
    };
    Largest {
        value: tried.value,
        limit,
        peak,
        headroom: room.map(|room| room.saturating_sub(peak)),
        steps: tried.steps,
        was_stopped: trial.was_stopped(),
        saw_validation: trial.mains().any(|main| validated_at(main).is_some()),
        grows: trial.diagnosis.notes.iter().filter_map(rate_on_card).max().filter(|_| trial.was_stopped()),
    }
}

fn no_answer(tried: &Attempt, trial: &Trial, fitted: Option<u64>) -> Answer {
    let value = tried.value;
    match (tried.result, leak(trial)) {
        (AttemptResult::Leaks, Some(leak)) => {
            Answer::Leaks { value, per_step: leak.bytes_per_step().unwrap_or(0), certain: leak.certain }
        }
        (AttemptResult::Oom, _) => Answer::NothingFits { value },
        _ => Answer::Crashed { value, failure: trial.failure(), fitted, was_stopped: trial.was_stopped() },
    }
}
