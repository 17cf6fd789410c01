//! `whyoom isolate`: take parts of the program away until the growth stops.

mod plan;
#[cfg(test)]
mod tests;

use plan::{Clues, Next};
use whyoom_diagnose::{Conclusion, Effect, Experiment, NoteKind, Place, Report, Setting, Variant};
use whyoom_evidence::units::{MIB, count};
use whyoom_evidence::{Bytes, Device, Process, Step};

use crate::Trial;
use crate::gauge::Gauge;

/// In fewer steps, a difference between two runs cannot be told from start-up.
const FEWEST_STEPS: Step = 12;
/// Growth is worth looking for from this much in all: several times what resident memory wanders by.
const WORTHWHILE: Bytes = 8 * MIB;
/// An experiment stops the growth if no more than this part of it is left,
const FLAT: f64 = 0.2;
/// and slows it if no more than this is. Two runs of one program can differ by a fifth.
const SLOWER: f64 = 0.6;
/// Steps are known by what they allocate, so an experiment that takes work away may be seen to take
/// a few less. It must take this part of them.
const ENOUGH_STEPS: f64 = 0.9;

/// The environment variables that an experiment consists of, if it needs nothing inside the program.
pub fn settings(variant: Variant) -> Vec<Setting> {
    let pairs: &[_] = match variant {
        // The second is the cache that PyTorch keeps in front of oneDNN's own.
        Variant::NoOnednnCache => &[("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "0"), ("LRU_CACHE_CAPACITY", "1")],
        _ => &[],
    };
    pairs.iter().map(|&(name, value)| Setting { name: name.into(), value: value.into() }).collect()
}

/// Adds experiments to `report`, which is `unchanged`'s, and then their conclusion. `rerun` is given
/// the number of steps to run.
pub fn isolate<E>(
    unchanged: &Trial,
    report: &mut Report,
    mut rerun: impl FnMut(Variant, Step) -> Result<Trial, E>,
) -> Result<(), E> {
    let steps = unchanged.whole_steps();
    let cards =
        unchanged.mains().flat_map(|main| &main.memories).filter(|memory| memory.device != Device::Cpu);
    let gauges = cards.map(|memory| Gauge::Tensors(memory.device)).chain([Gauge::Host]);
    let (gauge, usual) = gauges
        .map(|gauge| (gauge, growth(gauge, unchanged, steps)))
        .max_by(|a, b| a.1.total_cmp(&b.1))
        .unwrap_or((Gauge::Host, 0.0));
    let result = match () {
        _ if steps < FEWEST_STEPS && unchanged.failed() => Effect::Broke,
        _ if steps < FEWEST_STEPS => Effect::Inconclusive,
        _ if usual * steps as f64 >= WORTHWHILE as f64 && is_diagnosed_as_growing(report) => Effect::Grows,
        _ => Effect::Flat,
    };
    report.experiments.push(experiment(Variant::Unchanged, result, unchanged, usual));

    let clues = Clues::of(unchanged, gauge, usual);
    let (place, summary) = match result {
        Effect::Grows => loop {
            let variant = match plan::next(&clues, &report.experiments) {
                Next::Run(variant) => variant,
                Next::Conclude(place, summary) => break (place, summary),
            };
            let trial = rerun(variant, steps)?;
            let rate = growth(gauge, &trial, steps);
            let result = match rate / usual {
                _ if trial.failed() && (!unchanged.failed() || trial.whole_steps() < steps) => Effect::Broke,
                _ if (trial.steps() as f64) < ENOUGH_STEPS * steps as f64 => Effect::Inconclusive,
                _ if !trial.applied && settings(variant).is_empty() => Effect::Inconclusive,
                ..=FLAT => Effect::Flat,
                ..=SLOWER => Effect::Slower,
                _ => Effect::Grows,
            };
            report.experiments.push(experiment(variant, result, &trial, rate));
        },
        Effect::Flat if report.findings.is_empty() => {
            (Place::Nowhere, format!("memory does not grow steadily in {}", count(steps, "step")))
        }
        Effect::Flat => {
            (Place::Nowhere, "what was found is not steady growth, so there is none to isolate".into())
        }
        _ => {
            let why = unchanged.failure().unwrap_or_else(|| format!("took only {}", count(steps, "step")));
            let more = if unchanged.was_stopped() { "; allow more with --steps or --for" } else { "" };
            (Place::Unknown, format!("the program {why}, and experiments need {FEWEST_STEPS} steps{more}"))
        }
    };
    let memory = if let Gauge::Tensors(card) = gauge { card.to_string() } else { "host".into() };
    report.conclusion = Some(Conclusion { place, memory, summary });
    Ok(())
}

/// A slope cannot tell a leak from a buffer that has nearly filled; the diagnosis can.
fn is_diagnosed_as_growing(report: &Report) -> bool {
    report.findings.iter().any(|finding| finding.bytes_per_step.is_some())
        || report.notes.iter().any(|note| note.kind == NoteKind::SlowGrowth && note.bytes >= Some(WORTHWHILE))
}

fn experiment(name: Variant, result: Effect, trial: &Trial, rate: f64) -> Experiment {
    let measured = !matches!(result, Effect::Broke | Effect::Inconclusive);
    Experiment {
        name,
        result,
        steps: trial.steps(),
        bytes_per_step: measured.then_some(rate.round() as Bytes),
        error: trial.failure(),
    }
}

/// Growth for each step of the main loop. For the host, that of its workers is included.
fn growth(gauge: Gauge, trial: &Trial, until: Step) -> f64 {
    let own = match (&trial.loader_samples[..], gauge) {
        ([], _) => gauge.read(trial, until).map_or(0.0, |reading| reading.per_step),
        (samples, Gauge::Host) => gauge.growth(samples.iter().map(|sample| (sample.step, sample.host))),
        (samples, _) => gauge.growth(samples.iter().map(|sample| (sample.step, sample.card))),
    };
    let lead = trial.lead().map(|lead| lead.pid);
    let workers = || trial.run.processes.iter().filter(|other| other.worker && Some(other.parent) == lead);
    // Workers that have come and gone took their growth with them.
    let last_born = workers().map(|worker| worker.started).fold(0.0, f64::max);
    let lasts = |worker: &&Process| gauge == Gauge::Host && worker.started + worker.seconds >= last_born;
    let in_workers: f64 = workers().filter(lasts).map(|worker| grown_in_worker(worker, until)).sum();
    own + in_workers / trial.steps().max(1) as f64
}

/// Only the count of unshared pages shows those copied from the parent. It cannot be taken while a
/// census shares them, which may be most of a short run, so resident memory is read as well.
fn grown_in_worker(worker: &Process, until: Step) -> f64 {
    let readings =
        [Gauge::Worker, Gauge::Host].into_iter().filter_map(|gauge| gauge.read_process(worker, until));
    readings.map(|reading| reading.per_step).fold(0.0, f64::max) * worker.steps.min(until) as f64
}
