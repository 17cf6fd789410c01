//! What `--verify` showed.

use whyoom_diagnose::{Diagnosis, Failure};
use whyoom_evidence::Step;
use whyoom_evidence::units::{count, number, size};
use whyoom_knowledge::Activity;
use whyoom_prove::Measure;
use whyoom_prove::verify::{
    Comparison, Figures, Fix, FixKind, Judgement, Losses, Missing, Printed, Proof, Purpose, Tried,
    Verification,
};

use super::{describe, gaps, loop_kind, summary};
use crate::Names;
use crate::model::{self, Report};

/// The report, with what was proved of each finding.
pub fn report(diagnosis: &Diagnosis, proofs: &[Proof]) -> Report {
    let mut report = describe(diagnosis);
    for (finding, proof) in report.findings.iter_mut().zip(proofs) {
        finding.verification = proof.verification.as_ref().map(verification);
        if let Some(cause) = &proof.uncovered_by {
            finding.details.insert(0, format!("This showed in the rerun with {}.", fix("fix", cause)));
        }
    }
    report
}

/// To show while a rerun is made.
pub fn purpose(purpose: &Purpose) -> String {
    match purpose {
        Purpose::Try(how, what) => format!("with {}", fix(kind(*how), what)),
        Purpose::Control => "without it, to see whether the program repeats itself".into(),
    }
}

fn kind(kind: FixKind) -> &'static str {
    match kind {
        FixKind::Patch => "patch",
        FixKind::Setting => "setting",
    }
}

fn fix(noun: &str, fix: &Fix) -> String {
    match fix {
        Fix::ForLine(at) => format!("the {noun} for {}", Names::default().at(at)),
        Fix::ForMemory(memory) => format!("the {noun} for {memory}"),
        Fix::UsersPatch => "your patch".into(),
    }
}

fn verification(verification: &Verification) -> model::Verification {
    let figures = |it: Figures| model::Figures { bytes_per_step: it.bytes_per_step, peak: it.peak };
    let lead = match &verification.tried {
        Tried::OwnFix => String::new(),
        Tried::Alone(how) => format!("with the {} alone, ", kind(*how)),
        Tried::Together(other) => format!("together with {}, ", fix("patch", other)),
        Tried::Other(other) => format!("by {}, ", fix("fix", other)),
    };
    model::Verification {
        result: verification.outcome().into(),
        summary: lead + &clauses(verification).join("; "),
        steps: verification.steps,
        before: verification.figures.map(|it| figures(it.before)),
        after: verification.figures.map(|it| figures(it.after)),
        losses: match verification.losses {
            Some(Losses::Same) => Some(model::Sameness::Same),
            Some(Losses::Changed) => Some(model::Sameness::Changed),
            Some(Losses::Nondeterministic) => Some(model::Sameness::Nondeterministic),
            _ => None,
        },
        printed: verification.printed.as_ref().map(|printed| match printed {
            Printed::Same => model::Sameness::Same,
            Printed::Changed(_) => model::Sameness::Changed,
            Printed::Nondeterministic => model::Sameness::Nondeterministic,
        }),
    }
}

fn clauses(verification: &Verification) -> Vec<String> {
    let (names, steps) = (Names::default(), verification.steps.unwrap_or(0));
    let failure = |failure: &Failure| summary::failure(failure, &names);
    let mut clauses = Vec::from_iter(verification.figures.map(|figures| comparison(figures, steps)));
    if let Some(past) = &verification.past_failure {
        clauses.push(format!("it ran {}, past where it had failed", count(past.steps, "step")));
        clauses.extend(past.then.as_ref().map(|it| format!("then it {}", failure(it))));
    }
    let is_said = !clauses.is_empty();
    clauses.extend(match &verification.judgement {
        Judgement::Gone | Judgement::FilesMayDiffer => {
            (!is_said).then(|| format!("it is gone in the same {}", count(steps, "step")))
        }
        Judgement::NotLower => None,
        Judgement::FoundAgain => Some("the same problem is found again".into()),
        Judgement::StillFails(it) => Some(format!("the program still {}", failure(it))),
        Judgement::Broke(it) => Some(format!("it {}", failure(it))),
        Judgement::EndedEarly { steps: taken, was_stopped } => {
            let ended = if *was_stopped { "ran out of time" } else { "ended" };
            Some(format!("the rerun {ended} after {} of {}", number(*taken), count(steps, "step")))
        }
        Judgement::OtherWork(it) => {
            Some(format!("the rerun did not do the same work: it {}", missing(it, &names)))
        }
        Judgement::Unseen(gap) => Some(format!("in the rerun, {}", gaps::gap(gap, &names))),
        Judgement::FailedLater(it) => {
            Some(format!("it got past where it had failed, but then {}", failure(it)))
        }
        Judgement::NothingToCompare => Some("no steps were seen to compare".into()),
        Judgement::CannotRerun(it) => {
            Some(format!("the program cannot be rerun: without the change too, it {}", failure(it)))
        }
        Judgement::FileChanged(path) => {
            Some(format!("cannot patch {}: it has changed since the program read it", path.display()))
        }
        Judgement::CannotPatch(error) => Some(error.clone()),
    });
    clauses
        .extend(results(verification.losses, verification.printed.as_ref()).into_iter().map(str::to_owned));
    if verification.judgement == Judgement::FilesMayDiffer {
        clauses.push("with --allow-writes, the runs may have started from different files".into());
    }
    clauses
}

fn missing(missing: &Missing, names: &Names) -> String {
    match missing {
        Missing::Steps { of, taken } => {
            let at = of.at.as_ref().map(|at| format!(" at {}", names.at(at))).unwrap_or_default();
            format!(
                "took {} of the {} of the {} loop{at}",
                number(*taken),
                count(of.steps, "step"),
                loop_kind(of.kind)
            )
        }
        Missing::Activity(Activity::Backward) => "made no backward pass".into(),
        Missing::Activity(Activity::OptimizerStep) => "took no step of the optimizer".into(),
        Missing::Activity(_) => "never called the model".into(),
        Missing::Place(at) => format!("never got to {}, where it had failed", names.at(at)),
        Missing::Memory(memory) => format!("put nothing on {memory}"),
    }
}

fn comparison(Comparison { measure, before, after }: Comparison, steps: Step) -> String {
    let rate = |bytes| if bytes == 0 { "0".to_owned() } else { size(bytes) };
    let growth = match (before.bytes_per_step, after.bytes_per_step) {
        (0, 0) => String::new(),
        (before, after) if let Measure::TensorsOnceFull(_, step) = measure => {
            format!("{} per step → {} once it is full, at step {}; ", rate(before), rate(after), number(step))
        }
        (before, after) => format!("{} per step → {}; ", rate(before), rate(after)),
    };
    let peak = match measure {
        Measure::SettledTensors(..) => "peak after set-up",
        Measure::Reserved(_) => "reserved",
        Measure::InUse => "malloc's blocks at their peak",
        Measure::Worker => "a worker's peak",
        Measure::Tensors(_) | Measure::TensorsOnceFull(..) | Measure::Host => "peak",
    };
    format!(
        "{growth}{peak} {} → {}, over the same {}",
        size(before.peak),
        size(after.peak),
        count(steps, "step")
    )
}

fn results(of_losses: Option<Losses>, printed: Option<&Printed>) -> Vec<&'static str> {
    let of_printed = match (of_losses, printed) {
        (Some(Losses::Same), Some(Printed::Same)) => {
            return vec!["the losses and the numbers that it prints stayed the same"];
        }
        (_, None) | (Some(Losses::Changed | Losses::Nondeterministic), _) => None,
        (_, Some(Printed::Same)) => Some("the numbers that it prints stayed the same"),
        (_, Some(Printed::Changed(_))) => Some("a number that it prints changed"),
        (_, Some(Printed::Nondeterministic)) => {
            Some("the only printed numbers that differ do so from run to run")
        }
    };
    of_losses.map(losses).into_iter().chain(of_printed).collect()
}

fn losses(losses: Losses) -> &'static str {
    match losses {
        Losses::Same => "the losses stayed the same",
        Losses::Changed => "the losses changed, so check that the fix keeps the program's meaning",
        Losses::Nondeterministic => "the losses differ from run to run, with or without it",
        Losses::Simulated => "a simulated run has no losses to compare",
        Losses::NoBackwardPass => "there were no losses to compare",
        Losses::Incomparable => "the losses could not be compared",
    }
}
