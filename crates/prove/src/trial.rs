//! One run of the program, and how it went.

use whyoom_diagnose::{How, Report};
use whyoom_evidence::units::number;
use whyoom_evidence::{Bytes, Ending, Process, Run, Step};

#[derive(Clone, Debug, Default)]
pub struct Trial {
    pub run: Run,
    pub report: Report,
    /// For each process that trains, in order of rank: the digest of its losses after each backward pass.
    pub losses: Vec<Vec<u64>>,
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
        self.loader_samples.last().map(|sample| sample.step).or(self.report.ended.step).unwrap_or(0)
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

    /// How it failed, to follow "the program". An exception's message may hold values, and is left out.
    pub(crate) fn failure(&self) -> Option<String> {
        if !self.failed() {
            return None;
        }
        let exception = self.lead().into_iter().chain(self.mains()).find_map(|main| main.exception.as_ref());
        let what = match (self.run.job.ending, exception) {
            _ if self.report.ended.how == Some(How::Oom) => "ran out of memory".to_owned(),
            _ if self.run.job.oom_kills > Some(0) => "ran out of host memory".to_owned(),
            (Some(Ending::Signal(signal)), _) => format!("died of signal {signal}"),
            (_, Some(exception)) => {
                let folder = format!("{}/", self.run.job.folder);
                let at = exception.traceback.iter().rfind(|frame| frame.user).map(|frame| {
                    format!(" at {}:{}", frame.file.strip_prefix(&folder).unwrap_or(&frame.file), frame.line)
                });
                format!("raised {}{}", exception.type_name, at.unwrap_or_default())
            }
            (Some(Ending::Exit(status)), None) => format!("exited with status {status}"),
            _ => "was lost".to_owned(),
        };
        Some(match self.steps() {
            0 => format!("{what} before a step was seen"),
            step => format!("{what} in step {}", number(step)),
        })
    }
}
