//! Before against after, for one finding.

use whyoom_diagnose::causes::leak::Harmless;
use whyoom_diagnose::thresholds::PEAK_CURED;
use whyoom_diagnose::{Cause, Finding, Hidden, Note, Shape};
use whyoom_evidence::{Bytes, Gap, Step};

use super::{Comparison, Figures, Judgement, PastFailure, Patch, Verification, work};
use crate::Trial;
use crate::measure::{Measure, Reading};

/// Growth is cured when this part of it is gone. Halving it could only take it under the size of a finding.
const GROWTH_CURED: f64 = 0.8;
/// Growth that the measure shows at less than this part of the finding's rate levels off or is released,
/// and is judged by its peak.
const STEADY: f64 = 0.5;
/// A narrower measure must have risen by this part of the finding. Holes can be half of what is resident.
const SHOWN: f64 = 0.4;
/// A holder has stopped growing if it was full for one step in this many.
const FULL_PART: Step = 3;
/// After a failure, a rerun goes on for at least this many more steps, and one in this many, to show
/// that it has got past it.
const BEYOND_FAILURE: Step = 12;
const BEYOND_PART: Step = 4;

/// The step at which to stop a rerun; `None` lets it reach its end, as `before` did.
pub fn reach(before: &Trial) -> Option<Step> {
    let steps = before.steps();
    if before.failed() {
        Some(steps + BEYOND_FAILURE.max(steps / BEYOND_PART))
    } else {
        before.was_stopped().then_some(steps.max(1))
    }
}

/// Lines may be numbered differently in two runs, so they are known by their text.
fn blames_same_line(a: &Finding, b: &Finding) -> bool {
    let [a, b] = [a, b].map(|finding| finding.blame.as_ref()?.line.text.as_deref().map(str::trim));
    a.is_some() && a == b
}

/// Whether two findings, from two runs, are the same problem.
pub fn is_same(a: &Finding, b: &Finding) -> bool {
    let same_place = match (&a.holder, &b.holder) {
        (Some(first), Some(second)) => first == second || blames_same_line(a, b),
        _ => true,
    };
    (a.cause(), a.memory, a.process) == (b.cause(), b.memory, b.process) && same_place
}

/// Whether `after` took as many steps as it takes for `finding` to show.
fn got_through(finding: &Finding, before: &Trial, after: &Trial) -> bool {
    if ended_the_run(finding, before) {
        let ran_to_its_end = !after.failed() && !after.was_stopped();
        after.whole_steps() >= before.steps() && (after.whole_steps() > 0 || ran_to_its_end)
    } else {
        after.whole_steps() >= before.whole_steps() && (before.failed() || !after.failed())
    }
}

fn ended_the_run(finding: &Finding, trial: &Trial) -> bool {
    let killed = trial.run.job.oom_kills > Some(0) && !finding.memory.is_card();
    trial.failed() && (finding.ran_out.is_some() || killed || finding.cause() == Cause::WorkerCuda)
}

/// Whether `other` is `finding` again, if perhaps under another cause.
fn recurs(finding: &Finding, other: &Finding) -> bool {
    is_same(finding, other)
        || (other.ran_out.is_some() && other.memory == finding.memory && blames_same_line(finding, other))
}

/// What still fills the same memory once the holder of `finding` has let go, and its patch. It may be a second
/// holder of the same objects, which a census shows only then.
pub fn successor<'a>(finding: &Finding, after: &'a Trial) -> Option<(&'a Finding, &'a Patch)> {
    let found = &after.diagnosis.findings;
    let fills_it = |other: &&Finding| {
        (other.memory, other.process) == (finding.memory, finding.process) && other.growth.is_some()
    };
    let next = found.iter().find(fills_it).filter(|_| !found.iter().any(|other| is_same(finding, other)))?;
    Some((next, next.patch.as_ref()?))
}

fn hides(gap: &Gap, finding: &Finding) -> bool {
    match Hidden::by(gap) {
        Hidden::Everything => true,
        Hidden::Memory(memory) => memory.kind() == finding.memory.kind(),
        Hidden::Details => false,
    }
}

pub fn judge(finding: &Finding, before: &Trial, after: &Trial) -> Verification {
    let steps = before.steps();
    let remains = after.diagnosis.findings.iter().any(|other| recurs(finding, other));
    let got_past = ended_the_run(finding, before);
    let without_figures = |judgement| Verification { steps: Some(steps), ..Verification::new(judgement) };
    if !got_through(finding, before, after) {
        return without_figures(match after.failure() {
            Some(failure) if got_past && (remains || after.diagnosis.oom.is_some()) => {
                Judgement::StillFails(failure)
            }
            Some(failure) => Judgement::Broke(failure),
            None => Judgement::EndedEarly { steps: after.steps(), was_stopped: after.was_stopped() },
        });
    }
    // A later failure is another problem only if the rerun's own diagnosis says what it is.
    let is_explained = after.diagnosis.findings.iter().any(|other| ended_the_run(other, after));
    let later_failure = after.failure().filter(|_| got_past);
    if let Some(failure) = later_failure.clone().filter(|_| !is_explained) {
        return without_figures(Judgement::FailedLater(failure));
    }
    let unseen = after.diagnosis.gaps().find(|gap| hides(gap, finding)).cloned().map(Judgement::Unseen);
    if let Some(doubt) = unseen.or_else(|| work::missing(finding, before, after).map(Judgement::OtherWork)) {
        return without_figures(if remains { Judgement::FoundAgain } else { doubt });
    }

    let measure = Measure::of(finding);
    let until = if work::has_new_loop(before, after) { after.steps() } else { steps };
    let readings = measure.read(before, steps).zip(measure.read(after, until));
    // What only filled a heap's holes leaves resident memory as it was. It must not have moved elsewhere.
    let may_be_in_holes = measure == Measure::Host && after.diagnosis.findings.is_empty();
    let is_blurred = readings.is_some_and(|(before, after)| {
        (after.peak < before.peak || may_be_in_holes) && !is_cured(finding, before, after)
    });
    let closer = closer_reading(finding, before, after).or_else(|| once_full(finding, before, after));
    let closer = closer.filter(|_| is_blurred && until == steps);
    let (measure, steps, readings) =
        closer.map_or((measure, steps, readings), |(by, over, both)| (by, over, Some(both)));
    let readings = readings.filter(|_| finding.cause() != Cause::WorkerCuda);
    let cured = match readings {
        // Where it ran out of memory at once, what it would have needed is not known.
        _ if got_past && finding.growth.is_none() => Some(true),
        Some((before, after)) => Some(is_cured(finding, before, after)),
        None => (finding.cause() == Cause::WorkerCuda).then_some(true),
    };
    let judgement = match cured {
        Some(false) => Judgement::NotLower,
        _ if remains => Judgement::FoundAgain,
        Some(true) => Judgement::Gone,
        None => Judgement::NothingToCompare,
    };
    Verification {
        figures: readings.map(|(before, after)| Comparison {
            measure,
            before: figures(before),
            after: figures(after),
        }),
        past_failure: got_past.then(|| PastFailure { steps: after.whole_steps(), then: later_failure }),
        steps: Some(steps),
        ..Verification::new(judgement)
    }
}

/// A peak may have moved to another loop, and resident memory also has the heap's holes. So what a holder gained is also
/// looked for in the steps in which it grew, and in malloc's blocks. Either counts only if it shows the finding.
fn closer_reading(
    finding: &Finding,
    before: &Trial,
    after: &Trial,
) -> Option<(Measure, Step, (Reading, Reading))> {
    let growth = finding.growth.filter(|_| finding.holder.is_some() && finding.cause() != Cause::Native)?;
    let (measure, steps) = match Measure::of(finding) {
        Measure::Host if finding.cause() != Cause::Fragmentation => (Measure::InUse, before.steps()),
        measure @ Measure::Tensors(_) => (measure, growth.until.min(before.steps())),
        _ => return None,
    };
    let (before, after) = measure.read(before, steps).zip(measure.read(after, steps))?;
    let shows_it = before.peak.saturating_sub(before.first) as f64 >= SHOWN * growth.bytes as f64;
    (shows_it && is_cured(finding, before, after)).then_some((measure, steps, (before, after)))
}

/// A holder that is given a limit grows as before until it is full. It is judged by the steps after that, if the rerun's
/// own diagnosis saw it stop, or saw too few rises to call them growth at all.
fn once_full(
    finding: &Finding,
    before: &Trial,
    after: &Trial,
) -> Option<(Measure, Step, (Reading, Reading))> {
    let full = after.diagnosis.notes.iter().find_map(|note| match note {
        Note::Harmless { subject, reason: Harmless::Levelled { until } }
            if subject.holder == finding.holder =>
        {
            Some(*until)
        }
        _ => None,
    });
    let Measure::Tensors(device) = Measure::of(finding) else { return None };
    let is_growth = |note: &Note| matches!(note, Note::Harmless { .. } | Note::SlowGrowth { .. });
    let saw_none = after.diagnosis.findings.is_empty() && !after.diagnosis.notes.iter().any(is_growth);
    let last_rise = || Some(Measure::Tensors(device).read(after, before.steps())?.highest_from);
    // Then the pause must be longer than any before it.
    let full = full.or_else(|| last_rise().filter(|step| saw_none && *step <= before.steps() / 2))?;
    let (measure, steps) = (Measure::TensorsOnceFull(device, full), before.steps());
    let (before, after) = measure.read(before, steps).zip(measure.read(after, steps))?;
    let shows_it = before.per_step > 0.0 && steps.saturating_sub(full) >= steps / FULL_PART;
    (shows_it && is_cured(finding, before, after)).then_some((measure, steps, (before, after)))
}

/// Other findings may share the memory, so only this one's part of it has to go.
fn is_cured(finding: &Finding, before: Reading, after: Reading) -> bool {
    let (excess, lowered) = (finding.bytes.unwrap_or(0), before.peak.saturating_sub(after.peak));
    // A holder may gain much faster in one loop than in the others.
    let mean_rate = excess as f64 / before.steps.max(1) as f64;
    let is_lasting = finding.growth.is_some_and(|trend| trend.shape == Shape::Growing);
    match finding.bytes_per_step().map(|rate| rate as f64) {
        Some(rate)
            if before.per_step > 0.0
                && before.per_step >= STEADY * if is_lasting { rate.min(mean_rate) } else { rate } =>
        {
            // A slope does not show a few large rises, which may keep as much as the many small ones did.
            let saved =
                before.highest.saturating_sub(after.highest).max(before.last.saturating_sub(after.last));
            let grown = excess.min(before.highest.saturating_sub(before.first));
            before.per_step - after.per_step >= GROWTH_CURED * rate.min(before.per_step)
                && saved as f64 >= SHOWN * grown as f64
        }
        Some(_) => {
            let climb = before.peak.saturating_sub(before.first);
            // A peak also has the step's own rise, which stays.
            let piled = before.highest.saturating_sub(before.first) as f64;
            let is_level = piled >= SHOWN * excess as f64
                && before.highest.saturating_sub(after.highest) as f64 >= GROWTH_CURED * piled;
            lowered > 0 && (is_level || lowered as f64 >= GROWTH_CURED * excess.min(climb) as f64)
        }
        None => lowered > 0 && lowered as f64 >= PEAK_CURED * excess as f64,
    }
}

fn figures(reading: Reading) -> Figures {
    Figures { bytes_per_step: reading.per_step.round() as Bytes, peak: reading.peak }
}

/// Whether two runs' losses agree as far as both got; `None` if they cannot be compared.
pub fn losses_agree(a: &Trial, b: &Trial) -> Option<bool> {
    let both_ended = [a, b].iter().all(|trial| !trial.failed() && !trial.was_stopped());
    let pairs = || a.losses.iter().zip(&b.losses);
    // A change may add or remove backward passes, and then the digests are of different things.
    let alike = !a.losses.is_empty()
        && a.losses.len() == b.losses.len()
        && pairs().all(|(a, b)| !a.is_empty() && !b.is_empty() && (a.len() == b.len() || !both_ended));
    alike.then(|| pairs().all(|(a, b)| a.iter().zip(b).all(|(a, b)| a == b)))
}
