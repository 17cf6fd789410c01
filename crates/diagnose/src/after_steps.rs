//! Host memory that is taken after the last step, by code that makes no tensors and so has no steps of its own.

use whyoom_evidence::{Bytes, Device, TreeSample};

use crate::Note;
use crate::context::Context;
use crate::thresholds::{FEWEST_STEPS, SPIKE, share};

/// It is worth a note from this part of the steps' own peak. Importing a plotting library takes less.
const PEAK_SHARE: f64 = 0.25;

pub(crate) fn note(cx: &Context) -> Option<Note> {
    let (job, process) = (&cx.run.job, cx.process);
    let last = process
        .host
        .last()
        .filter(|it| process.steps >= FEWEST_STEPS && it.step.saturating_add(1) >= process.steps)?;
    let ended = process.started - job.started + last.seconds;
    let (during, after) = job.tree.split_at(job.tree.partition_point(|sample| sample.seconds <= ended));
    let highest = |samples: &[TreeSample]| samples.iter().map(|sample| sample.bytes).max();
    let own = process.host.iter().map(|sample| sample.anonymous).max();
    let (before, peak) = (highest(during).max(own)?, highest(after)?);
    // Tensors have figures of their own.
    let on_host = process.memories.iter().filter(|memory| memory.device == Device::Cpu);
    let tensors: Bytes = on_host.filter_map(|it| it.peak).max().unwrap_or(0).saturating_sub(last.tensors);
    let rise = peak.saturating_sub(before).saturating_sub(tensors);
    (rise >= SPIKE && share(rise, before) >= PEAK_SHARE).then_some(Note::HostRoseAfterSteps { peak, before })
}

#[cfg(test)]
mod tests {
    use whyoom_evidence::HostSample;
    use whyoom_evidence::units::MIB;

    use super::*;
    use crate::fixtures::Recording;

    #[test]
    fn a_rise_after_the_last_step_gets_a_note() {
        let with = |risen_at: u32, mebibytes: u64| {
            let mut recording = Recording::training(20);
            let sample = |step| HostSample {
                step,
                seconds: step as f64,
                anonymous: 400 * MIB,
                ..HostSample::default()
            };
            recording.process().host = (1..=20).map(sample).collect();
            let level = |second| (400 + if second >= risen_at { mebibytes } else { 0 }) * MIB;
            let sample = |second| TreeSample {
                seconds: f64::from(second),
                bytes: level(second),
                ..TreeSample::default()
            };
            recording.run.job.tree = (0..30).map(sample).collect();
            recording.diagnosis().notes
        };
        assert_eq!(with(25, 150), [Note::HostRoseAfterSteps { peak: 550 * MIB, before: 400 * MIB }]);
        assert_eq!([with(25, 80), with(10, 150)], [[], []]);
    }
}
