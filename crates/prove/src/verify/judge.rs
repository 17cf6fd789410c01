//! Before against after, for one finding.

use whyoom_diagnose::{Cause, Figures, Finding, Losses, Outcome, Verification};
use whyoom_evidence::units::{count, number, size};
use whyoom_evidence::{Bytes, Step};

use crate::Trial;
use crate::gauge::{Gauge, Reading};

/// Growth is cured when this part of it is gone. Halving it could only take it under the size of a finding.
const GROWTH_CURED: f64 = 0.8;
/// A peak is cured when it falls by this part of the excess: another moment may then be the highest.
const PEAK_CURED: f64 = 0.5;
/// Growth that the gauge shows at less than this part of the finding's rate levels off or is released,
/// and is judged by its peak.
const STEADY: f64 = 0.5;
/// After a failure, a rerun goes on for at least this many more steps, to show that it has got past it.
const BEYOND_FAILURE: Step = 12;

/// The step at which to stop a rerun; `None` lets it reach its end, as `before` did.
pub fn reach(before: &Trial) -> Option<Step> {
    let steps = before.steps();
    if before.failed() {
        Some(steps + BEYOND_FAILURE.max(steps / 4))
    } else {
        before.was_stopped().then_some(steps.max(1))
    }
}

/// Whether two findings, from runs whose lines may be numbered differently, are the same problem.
pub fn is_same(a: &Finding, b: &Finding) -> bool {
    let line = |finding: &Finding| {
        finding.marks.iter().find(|mark| mark.primary).map(|mark| mark.text.trim().to_owned())
    };
    let same_place = match (&a.holder, &b.holder) {
        (Some(first), Some(second)) => first == second || (line(a).is_some() && line(a) == line(b)),
        _ => true,
    };
    (a.cause, &a.memory, &a.process) == (b.cause, &b.memory, &b.process) && same_place
}

/// Whether `after` got through the steps in which `finding` showed.
pub fn got_through(finding: &Finding, before: &Trial, after: &Trial) -> bool {
    if ended_the_run(finding, before) {
        after.whole_steps() >= before.steps() && (after.whole_steps() > 0 || !after.failed())
    } else {
        after.whole_steps() >= before.whole_steps() && (before.failed() || !after.failed())
    }
}

fn ended_the_run(finding: &Finding, trial: &Trial) -> bool {
    let killed = trial.run.job.oom_kills > Some(0) && !finding.memory.starts_with("cuda");
    trial.failed() && (finding.fatal || killed || finding.cause == Cause::WorkerCuda)
}

pub fn judge(finding: &Finding, before: &Trial, after: &Trial) -> Verification {
    let (gauge, steps) = (Gauge::of(finding), before.steps());
    let readings = gauge.read(before, steps).zip(gauge.read(after, steps));
    let readings = readings.filter(|_| finding.cause != Cause::WorkerCuda);
    let remains = after.report.findings.iter().any(|other| is_same(finding, other));
    let verification = |result, summary, readings: Option<(Reading, Reading)>| Verification {
        result,
        summary,
        steps: Some(steps),
        before: readings.map(|(before, _)| figures(before)),
        after: readings.map(|(_, after)| figures(after)),
        losses: None,
    };
    if !got_through(finding, before, after) {
        let short = format!("after {} of {}", number(after.steps()), count(steps, "step"));
        let (result, summary) = match after.failure() {
            Some(failure) if ended_the_run(finding, before) && (remains || after.report.oom.is_some()) => {
                (Outcome::NoEffect, format!("the program still {failure}"))
            }
            Some(failure) => (Outcome::Broke, format!("it {failure}")),
            None if after.was_stopped() => {
                (Outcome::Inconclusive, format!("the rerun ran out of time {short}"))
            }
            None => (Outcome::Inconclusive, format!("the rerun ended {short}")),
        };
        return verification(result, summary, None);
    }

    let got_past = ended_the_run(finding, before);
    // A later failure is another problem only if the rerun's own diagnosis says what it is.
    let is_explained = after.report.findings.iter().any(|other| ended_the_run(other, after));
    let later_failure = after.failure().filter(|_| got_past);
    if let Some(failure) = later_failure.as_ref().filter(|_| !is_explained) {
        let summary = format!("it got past where it had failed, but then {failure}");
        return verification(Outcome::Inconclusive, summary, None);
    }
    let cured = match readings {
        // Where it ran out of memory at once, what it would have needed is not known.
        _ if got_past && finding.bytes_per_step.is_none() => Some(true),
        Some((before, after)) => Some(is_cured(finding, before, after)),
        None => (finding.cause == Cause::WorkerCuda).then_some(true),
    };
    let mut clauses: Vec<String> = readings.map(|pair| compare(gauge, pair, steps)).into_iter().collect();
    let result = match cured {
        _ if remains => Outcome::NoEffect,
        Some(true) => Outcome::Fixed,
        Some(false) => Outcome::NoEffect,
        None => Outcome::Inconclusive,
    };
    if got_past {
        clauses.push(format!("it ran {}, past where it had failed", count(after.whole_steps(), "step")));
        clauses.extend(later_failure.map(|failure| format!("then it {failure}")));
    }
    match result {
        Outcome::NoEffect if clauses.is_empty() || cured == Some(true) => {
            clauses.push("the same problem is found again".into())
        }
        Outcome::Inconclusive => clauses.push("no steps were seen to compare".into()),
        _ if clauses.is_empty() => clauses.push(format!("it is gone in the same {}", count(steps, "step"))),
        _ => {}
    }
    verification(result, clauses.join("; "), readings)
}

/// Other findings may share the memory, so only this one's part of it has to go.
fn is_cured(finding: &Finding, before: Reading, after: Reading) -> bool {
    let (excess, lowered) = (finding.bytes.unwrap_or(0), before.peak.saturating_sub(after.peak));
    match finding.bytes_per_step.map(|rate| rate as f64) {
        Some(rate) if before.per_step > 0.0 && before.per_step >= STEADY * rate => {
            before.per_step - after.per_step >= GROWTH_CURED * rate.min(before.per_step)
        }
        Some(_) => {
            let climb = before.peak.saturating_sub(before.first);
            lowered > 0 && lowered as f64 >= GROWTH_CURED * excess.min(climb) as f64
        }
        None => lowered > 0 && lowered as f64 >= PEAK_CURED * excess as f64,
    }
}

fn figures(reading: Reading) -> Figures {
    Figures { bytes_per_step: reading.per_step.round() as Bytes, peak: reading.peak }
}

fn compare(gauge: Gauge, (before, after): (Reading, Reading), steps: Step) -> String {
    let (before, after) = (figures(before), figures(after));
    let rate = |bytes| if bytes == 0 { "0".to_owned() } else { size(bytes) };
    let growth = match (before.bytes_per_step, after.bytes_per_step) {
        (0, 0) => String::new(),
        (before, after) => format!("{} per step → {}; ", rate(before), rate(after)),
    };
    let peak = match gauge {
        Gauge::Reserved(_) => "reserved",
        Gauge::Worker => "a worker's peak",
        _ => "peak",
    };
    format!(
        "{growth}{peak} {} → {}, over the same {}",
        size(before.peak),
        size(after.peak),
        count(steps, "step")
    )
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

pub fn describe_losses(losses: Option<Losses>, before: &Trial) -> &'static str {
    match losses {
        Some(Losses::Same) => "the losses stayed the same",
        Some(Losses::Changed) => "the losses changed, so check that the fix keeps the program's meaning",
        Some(Losses::Nondeterministic) => "the losses differ from run to run, with or without it",
        None if before.report.simulated => "a simulated run has no losses to compare",
        None if before.losses.is_empty() => "there were no losses to compare",
        None => "the losses could not be compared",
    }
}
