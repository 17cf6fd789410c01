//! One run of the program, and how it went.

use whyoom_diagnose::{Diagnosis, Failure};
use whyoom_evidence::{Bytes, Ending, Process, Run, Step};

#[derive(Clone, Debug, Default)]
pub struct Trial {
    pub run: Run,
    pub diagnosis: Diagnosis,
    /// For each process that trains, in order of rank: the digest of its losses after each backward pass.
    pub losses: Vec<Vec<u64>>,
    /// For each main process, in order of rank: its standard output and error.
    pub printed: Vec<[String; 2]>,
    /// Whether the program did what the experiment changes.
    pub applied: bool,
    /// A loader that runs alone is outside the program's loops, and so counts its own steps.
    pub loader_samples: Vec<LoaderSample>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct LoaderSample {
    pub step: Step,
    pub host: Bytes,
    pub card: Bytes,
}

impl Trial {
    /// The last step that began.
    pub fn steps(&self) -> Step {
        self.loader_samples.last().map(|sample| sample.step).or(self.diagnosis.steps).unwrap_or(0)
    }

    /// The steps that also ended.
    pub(crate) fn whole_steps(&self) -> Step {
        self.steps().saturating_sub(self.failed().into())
    }

    pub(crate) fn was_stopped(&self) -> bool {
        self.run.job.ending == Some(Ending::Stopped)
    }

    pub fn failed(&self) -> bool {
        !matches!(self.run.job.ending, Some(Ending::Exit(0) | Ending::Stopped))
    }

    pub(crate) fn mains(&self) -> impl Iterator<Item = &Process> {
        self.run.processes.iter().filter(|process| !process.worker)
    }

    /// The process that took the most steps.
    pub(crate) fn lead(&self) -> Option<&Process> {
        self.mains().max_by_key(|process| process.steps)
    }

    pub(crate) fn failure(&self) -> Option<Failure> {
        Failure::of(&self.run, self.diagnosis.how, self.steps())
    }
}
