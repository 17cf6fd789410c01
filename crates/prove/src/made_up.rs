//! Small trials for tests.

use whyoom_diagnose::{Cause, Ended, Finding};
use whyoom_evidence::units::{GIB, MIB};
use whyoom_evidence::{Bytes, Device, Ending, Exception, HostSample, Memory, Process, Span, Step};

use crate::Trial;

/// A program that ends well, with `level(step)` bytes on its card and as many more on the host.
pub fn trial(steps: Step, level: impl Fn(Step) -> Bytes) -> Trial {
    let span = |step| Span { step, floor: level(step), peak: level(step) + MIB, ..Span::default() };
    let sample = |step| HostSample { step, anonymous: GIB + level(step), ..HostSample::default() };
    let timeline: Vec<Span> = (1..=steps).map(span).collect();
    let peak = timeline.iter().map(|span| span.peak).max();
    let card = Memory { device: Device::Cuda(0), capacity: Some(GIB), peak, timeline, ..Memory::default() };
    let host = (1..=steps).map(sample).collect();
    let mut trial = Trial { applied: true, ..Trial::default() };
    trial.run.processes.push(Process { steps, memories: vec![card], host, ..Process::default() });
    (trial.run.job.ending, trial.run.job.folder) = (Some(Ending::Exit(0)), "/home".into());
    trial.report.ended = Ended { how: None, step: Some(steps) };
    trial
}

pub fn leak(holder: &str, per_step: Bytes, steps: Step) -> Finding {
    Finding {
        cause: Cause::Retained,
        memory: "cuda:0".into(),
        process: "main".into(),
        holder: Some(holder.into()),
        bytes: Some(per_step * steps),
        bytes_per_step: Some(per_step),
        ..Finding::default()
    }
}

impl Trial {
    pub fn finding(mut self, finding: Finding) -> Trial {
        self.report.findings.push(finding);
        self
    }

    pub fn raising(mut self, type_name: &str) -> Trial {
        self.run.job.ending = Some(Ending::Exit(1));
        self.run.processes[0].exception =
            Some(Exception { type_name: type_name.into(), ..Exception::default() });
        self
    }
}
