//! One measure of a memory over the steps, taken alike from every run so that runs can be compared.

use whyoom_diagnose::causes::stale::Stale;
use whyoom_diagnose::thresholds::{WARM_UP, scale};
use whyoom_diagnose::{Cause, Finding, Problem, ProcessKind};
use whyoom_evidence::units::{KIB, MIB};
use whyoom_evidence::{Bytes, Device, HostSample, Process, Step};

use crate::Trial;

/// A line through fewer points says nothing.
const FEWEST_POINTS: usize = 4;
/// The slope takes every pair of points, so longer series are thinned to about this many.
const MOST_POINTS: usize = 256;
/// Growth is real if it adds up to this many times the usual distance of a point from the line,
const SIGNAL: f64 = 4.0;
/// and to this much. Resident memory wanders by a few MiB; counted tensors do not.
const HOST_NOISE: Bytes = 2 * MIB;
const TENSOR_NOISE: Bytes = KIB;
/// A level between steps wanders by this part, with the batch that is still bound.
const LEVEL_SLACK: f64 = 0.01;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Measure {
    Tensors(Device),
    /// The same from this step on, by which set-up or an earlier stage is over.
    SettledTensors(Device, Step),
    /// The same from this step on, by which a holder with a limit is full.
    TensorsOnceFull(Device, Step),
    /// What the caching allocator has taken from a card.
    Reserved(Device),
    /// A main process's resident memory.
    Host,
    /// The part of that which malloc has handed out, without the holes between its blocks.
    InUse,
    /// A DataLoader worker's unshared pages.
    Worker,
}

/// What a measure showed in one process.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Reading {
    /// 0 where it is within the noise.
    pub per_step: f64,
    pub steps: Step,
    /// The level between steps, at first, at last and at its highest.
    pub first: Bytes,
    pub last: Bytes,
    pub highest: Bytes,
    /// The first step at which that level was about as high.
    pub highest_from: Step,
    pub peak: Bytes,
}

impl Measure {
    /// The measure on which a finding shows.
    pub(crate) fn of(finding: &Finding) -> Measure {
        match finding.memory.device() {
            _ if finding.process == ProcessKind::Worker => Measure::Worker,
            Some(card) if card.is_card() && finding.cause() == Cause::Fragmentation => {
                Measure::Reserved(card)
            }
            Some(device)
                if matches!(
                    finding.problem,
                    Problem::Stale(Stale::Intermediate) | Problem::LoneView(_) | Problem::LoneGraph(_)
                ) =>
            {
                Measure::SettledTensors(device, WARM_UP)
            }
            Some(device)
                if let Problem::Stale(
                    Stale::FinishedStage { ended }
                    | Stale::Leftover { since: ended }
                    | Stale::UsedEarly { until: ended },
                ) = finding.problem =>
            {
                Measure::SettledTensors(device, ended.saturating_add(WARM_UP))
            }
            Some(device) => Measure::Tensors(device),
            // A worker's batch is not resident here until it is read.
            None if matches!(&finding.problem, Problem::Leak(leak) if leak.shared_memory.is_some()) => {
                Measure::Tensors(Device::Cpu)
            }
            None => Measure::Host,
        }
    }

    /// The worst of the trial's processes, over the steps up to `until`.
    pub(crate) fn read(self, trial: &Trial, until: Step) -> Option<Reading> {
        let processes =
            trial.run.processes.iter().filter(|process| process.worker == (self == Measure::Worker));
        processes.filter_map(|process| self.read_process(process, until)).reduce(|a, b| Reading {
            per_step: a.per_step.max(b.per_step),
            ..if a.peak >= b.peak { a } else { b }
        })
    }

    pub(crate) fn read_process(self, process: &Process, until: Step) -> Option<Reading> {
        let spans = |device| {
            process.memories.iter().filter(move |memory| memory.device == device).flat_map(|m| &m.timeline)
        };
        let samples = |level: fn(&HostSample) -> Option<Bytes>| {
            let point = |sample: &HostSample| level(sample).map(|bytes| (sample.step, bytes, bytes));
            process.host.iter().filter_map(point).collect()
        };
        let mut points: Vec<(Step, Bytes, Bytes)> = match self {
            Measure::Tensors(device)
            | Measure::SettledTensors(device, _)
            | Measure::TensorsOnceFull(device, _) => {
                spans(device).map(|span| (span.step, span.floor, span.peak)).collect()
            }
            Measure::Reserved(device) => {
                spans(device).map(|span| (span.step, span.reserved, span.reserved)).collect()
            }
            Measure::Host => samples(|sample| {
                Some(sample.anonymous.saturating_add(sample.shared.min(sample.mapped_tensors)))
            }),
            Measure::InUse => samples(|sample| Some(sample.malloc_used)),
            Measure::Worker => samples(|sample| sample.private_dirty),
        };
        let first = match self {
            Measure::SettledTensors(_, from) | Measure::TensorsOnceFull(_, from) => from,
            _ => 1,
        };
        points.retain(|point| point.0 >= first);
        // A span stands for the steps since the one before it, so the one that `until` falls in counts.
        points.truncate(points.partition_point(|point| point.0 < until) + 1);
        let highest = points.iter().map(|point| point.1).max()?;
        let near = highest.saturating_sub(scale(highest, LEVEL_SLACK));
        Some(Reading {
            highest,
            highest_from: points.iter().find(|point| point.1 >= near)?.0,
            per_step: self.growth(points.iter().map(|point| (point.0, point.1))),
            steps: points.last()?.0,
            first: points.first()?.1,
            last: points.last()?.1,
            peak: points.iter().map(|point| point.2).max()?,
        })
    }

    /// Steady growth per step, or 0 if there is none that stands out from the noise. The slope is the
    /// median over all pairs of points (Theil and Sen's), which a jump or a sawtooth does not move.
    pub(crate) fn growth(self, points: impl IntoIterator<Item = (Step, Bytes)>) -> f64 {
        let settled = points.into_iter().filter(|point| point.0 >= WARM_UP);
        let all: Vec<(f64, f64)> = settled.map(|(step, bytes)| (step as f64, bytes as f64)).collect();
        let points: Vec<_> = all.iter().step_by(all.len() / MOST_POINTS + 1).collect();
        if points.len() < FEWEST_POINTS {
            return 0.0;
        }
        let pairs = points.iter().flat_map(|a| points.iter().filter(|b| b.0 > a.0).map(move |b| (a, b)));
        let slope = median(pairs.map(|(a, b)| (b.1 - a.1) / (b.0 - a.0)));
        let offset = median(points.iter().map(|point| point.1 - slope * point.0));
        let scatter = median(points.iter().map(|point| (point.1 - slope * point.0 - offset).abs()));
        let noise = if matches!(self, Measure::Host | Measure::InUse | Measure::Worker) {
            HOST_NOISE
        } else {
            TENSOR_NOISE
        };
        let grown = slope * (points[points.len() - 1].0 - points[0].0);
        if grown >= (SIGNAL * scatter).max(noise as f64) { slope } else { 0.0 }
    }
}

/// The lower of the two middle values, where there are two.
fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    match values.len() {
        0 => 0.0,
        length => *values.select_nth_unstable_by((length - 1) / 2, f64::total_cmp).1,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn growth(level: impl Fn(Step) -> Bytes) -> f64 {
        Measure::Host.growth((1..=200).map(|step| (step, 500 * MIB + level(step)))) / MIB as f64
    }

    fn jitter(step: Step) -> Bytes {
        step * step * 7919 % 23 * MIB
    }

    #[test]
    fn growth_is_seen_through_jitter_and_in_stairs() {
        assert_eq!(growth(|step| step * MIB), 1.0);
        assert!((growth(|step| step * MIB + jitter(step)) - 1.0).abs() < 0.1);
        assert!((growth(|step| step / 20 * 20 * MIB) - 1.0).abs() < 0.1);
    }

    #[test]
    fn noise_is_not_growth() {
        assert_eq!(growth(jitter), 0.0);
        assert_eq!(growth(|step| step * KIB), 0.0, "too little in all");
        assert_eq!(growth(|step| step % 40 * MIB), 0.0, "released again and again");
        assert_eq!(growth(|step| u64::from(step > 60) * 300 * MIB), 0.0, "one jump");
        assert_eq!(growth(|step| step.min(30) * MIB), 0.0, "a buffer that filled early");
    }
}
