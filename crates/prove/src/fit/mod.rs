//! `whyoom fit`: the largest value of one argument with which the program fits on its card.

mod search;
#[cfg(test)]
mod tests;

use std::ops::RangeInclusive;

use whyoom_diagnose::{Attempt, AttemptResult, Finding, Fit, FitResult, NoteKind, Report};
use whyoom_evidence::units::{count, number, size};
use whyoom_evidence::{Bytes, Device, Memory, Phase, PhaseKind, Process, Run, Step};

use crate::Trial;

/// What CUDA and its libraries say when they, rather than PyTorch's allocator, run out.
const DRIVER_MESSAGES: [&str; 3] =
    ["CUDA error: out of memory", "CUDA out of memory", "_STATUS_ALLOC_FAILED"];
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
fn validated_at(process: &Process) -> Option<Step> {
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
    trial.mains().flat_map(|main| &main.memories).filter(|memory| memory.device != Device::Cpu)
}

/// Growth on a card that will fill it, or has.
fn leak(trial: &Trial) -> Option<&Finding> {
    let grows = |finding: &&Finding| {
        finding.full_at_step.is_some() || (finding.fatal && finding.bytes_per_step.is_some())
    };
    trial.report.findings.iter().filter(|finding| finding.memory.starts_with("cuda")).find(grows)
}

fn attempt(value: u64, trial: &Trial, is_lowest: bool, others_took_steps: bool) -> Attempt {
    let oom = trial.report.oom.as_ref().filter(|oom| oom.memory.starts_with("cuda"));
    let mut messages = trial.mains().flat_map(|main| &main.exception).map(|exception| &exception.message);
    let ran_out =
        oom.is_some() || messages.any(|text| DRIVER_MESSAGES.iter().any(|sign| text.contains(sign)));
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
/// processes leave.
fn capacity(trial: &Trial) -> Option<Bytes> {
    let at_failure = trial.report.oom.as_ref().filter(|oom| oom.memory.starts_with("cuda"));
    let left = at_failure.and_then(|oom| Some(oom.reserved?.saturating_add(oom.free?)));
    let simulated = trial.run.job.simulation.as_ref().map(|simulation| simulation.capacity);
    simulated.or(left).or_else(|| cards(trial).filter_map(|card| card.capacity).min())
}

/// Searches `range`. The report is that of the run that decided the result, with [`Report::fit`].
pub fn fit<E>(
    range: RangeInclusive<u64>,
    mut rerun: impl FnMut(u64) -> Result<Trial, E>,
) -> Result<Report, Error<E>> {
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

    let mut fit = Fit {
        result: FitResult::Found,
        summary: String::new(),
        value: None,
        headroom: None,
        saw_validation: None,
        attempts,
    };
    let trial = match (best, failure) {
        (Some((tried, trial)), None) => {
            let why = if tried.value == *range.end() {
                "is the highest value allowed"
            } else {
                "uses no more than lower values"
            };
            fit.result = FitResult::AllFit;
            describe_answer(&mut fit, &tried, &trial, room, why);
            trial
        }
        (Some((tried, trial)), Some((Attempt { result: AttemptResult::Oom, value, .. }, _))) => {
            describe_answer(&mut fit, &tried, &trial, room, &format!("{} runs out of memory", number(value)));
            trial
        }
        (best, Some((tried, trial))) => {
            (fit.result, fit.summary) = describe_failure(&tried, &trial, best.map(|(best, _)| best.value));
            trial
        }
        (None, None) => return Err(Error::NoCard),
    };
    Ok(Report { fit: Some(fit), ..trial.report })
}

fn describe_answer(fit: &mut Fit, tried: &Attempt, trial: &Trial, room: Option<Bytes>, and: &str) {
    let peak = tried.peak.unwrap_or(0);
    let validated = trial.mains().any(|main| validated_at(main).is_some());
    (fit.value, fit.saw_validation) = (Some(tried.value), Some(validated));
    fit.headroom = room.map(|room| room.saturating_sub(peak));
    let spare = fit.headroom.map(|bytes| format!(", with {} to spare", size(bytes))).unwrap_or_default();
    let steps = count(tried.steps, "step");
    let covered = match (trial.was_stopped(), validated) {
        (false, true) => format!("It ran to its end, {steps}, validation included"),
        (false, false) => format!("It ran to its end, {steps}, with no validation loop"),
        (true, true) => format!("It ran {steps}, validation included; later steps were not seen"),
        (true, false) => format!(
            "No validation was seen in its {steps}, and that may need more; run further with --steps or --for"
        ),
    };
    fit.summary =
        format!("{} fits, and {and}. Its peak is {}{spare}. {covered}", number(tried.value), size(peak));
    let slow = trial.report.notes.iter().filter(|note| note.kind == NoteKind::SlowGrowth);
    let on_card = slow.filter(|note| note.memory.as_ref().is_some_and(|name| name.starts_with("cuda")));
    if let Some(rate) = on_card.filter_map(|note| note.bytes_per_step).max().filter(|_| trial.was_stopped()) {
        fit.summary += &format!(". It also grows {} per step, which will use up that room", size(rate));
    }
}

fn describe_failure(tried: &Attempt, trial: &Trial, fitted: Option<u64>) -> (FitResult, String) {
    let value = number(tried.value);
    match (tried.result, leak(trial)) {
        (AttemptResult::Leaks, Some(leak)) => {
            let rate = size(leak.bytes_per_step.unwrap_or(0));
            let unless = if leak.certain { "" } else { ", unless that is released later than this run went" };
            let summary = format!("it leaks {rate} per step at {value}, so no size is safe{unless}");
            (FitResult::Leaks, format!("{summary}. Mend the leak first"))
        }
        (AttemptResult::Oom, _) => {
            (FitResult::NothingFits, format!("nothing fits: even {value} runs out of memory"))
        }
        _ => {
            let what = trial.failure().unwrap_or_else(|| "took no steps".into());
            let next = match fitted {
                Some(fitted) => format!(". {} fits; search below {value} with --max", number(fitted)),
                None if trial.was_stopped() => ". Give it more time with --for".into(),
                None => ". If it needs a larger value, give that with --min".into(),
            };
            (
                FitResult::Crashed,
                format!("at {value} the program {what}, though its card did not run out{next}"),
            )
        }
    }
}
