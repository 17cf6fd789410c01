//! Notes.

use whyoom_diagnose::{Holder, Note, ProcessKind, Subject};
use whyoom_evidence::units::size;

use super::holder::{holder, release};
use super::{crash, gaps, snapshot, summary};
use crate::causes::{leak, stale};
use crate::model::{self, NoteKind};
use crate::{Names, wording};

impl model::Note {
    pub(super) fn new(kind: NoteKind, message: impl Into<String>) -> Self {
        let message = message.into();
        model::Note { kind, shown: message.clone(), message, ..Self::default() }
    }

    /// What to do next, which ends in a command on a line of its own.
    pub(super) fn next(sentence: &str, command: &str) -> Self {
        let message = format!("{sentence}\n{command}");
        model::Note { message, command: Some(command.into()), ..Self::new(NoteKind::Next, sentence) }
    }

    /// With a line that the message does not name.
    pub(super) fn at(self, at: Option<model::Location>) -> Self {
        let place = at.as_ref().map(|at| format!(" ({})", wording::location(at))).unwrap_or_default();
        model::Note { shown: self.shown + &place, at, ..self }
    }
}

/// Several ranks may have notes that differ too little for the words to show it.
pub fn notes(notes: &[Note], names: &Names) -> Vec<model::Note> {
    let mut said: Vec<model::Note> = Vec::new();
    for note in notes.iter().map(|it| note(it, names)) {
        if said.iter().all(|other| other.message != note.message) {
            said.push(note);
        }
    }
    said
}

fn note(note: &Note, names: &Names) -> model::Note {
    let named = |subject: &Subject| {
        subject.holder.as_ref().map_or(subject.memory.to_string(), |it| format!("`{}`", holder(it, names)))
    };
    let about = |subject: &Subject, kind, message: String| model::Note {
        memory: Some(subject.memory.to_string()),
        holder: subject.holder.as_ref().map(|it| holder(it, names)),
        bytes: Some(subject.bytes),
        ..model::Note::new(kind, message).at(subject.at.as_ref().map(|at| names.location(at)))
    };
    match note {
        Note::SlowGrowth { subject, per_step, is_history } => {
            let place = if subject.process == ProcessKind::Worker { " in DataLoader workers" } else { "" };
            let (what, rate, bytes) = (named(subject), size(*per_step), size(subject.bytes));
            let history = if *is_history {
                "; it keeps autograd history, which `.detach()` or `.item()` would free"
            } else {
                ""
            };
            let message = format!("{what} grows {rate} per step{place}, {bytes} so far{history}");
            model::Note { bytes_per_step: Some(*per_step), ..about(subject, NoteKind::SlowGrowth, message) }
        }
        Note::Harmless { subject, reason } => {
            let (what, bytes) = (named(subject), size(subject.bytes));
            about(
                subject,
                NoteKind::Bounded,
                format!("{what} holds up to {bytes}, but {}", leak::harmless(*reason)),
            )
        }
        Note::ConstantContainer(subject) => {
            let (what, bytes) = (named(subject), size(subject.bytes));
            let message = format!("{what} also keeps tensors ({bytes}), but it is bounded: it does not grow");
            about(subject, NoteKind::Bounded, message)
        }
        Note::CheckpointOnHost(subject) => {
            let message =
                format!("{}, in {}", stale::checkpoint(subject.memory, subject.bytes), named(subject));
            about(subject, NoteKind::Other, message)
        }
        Note::Leftover(subject) => {
            let message =
                format!("{}, in {}", stale::leftover(subject.memory, subject.bytes), named(subject));
            about(subject, NoteKind::Other, message)
        }
        Note::FromSetUp(subject) => {
            let message = format!(
                "{} keeps {} from before the steps, most of the peak of {}; whether they need it is not known",
                named(subject),
                size(subject.bytes),
                subject.memory
            );
            about(subject, NoteKind::Other, message)
        }
        Note::ArraysOnce(subject) => {
            let message = format!(
                "the host once held {} more for a moment, in NumPy arrays that its figures here do not count",
                size(subject.bytes)
            );
            about(subject, NoteKind::Other, message)
        }
        Note::Workspace(subject) => {
            let message = format!(
                "{} of the peak of {} is a workspace that cuDNN asked for. The program does not need it: where \
                 it does not fit, PyTorch takes another engine",
                size(subject.bytes),
                subject.memory
            );
            about(subject, NoteKind::Other, message)
        }
        Note::HighStep { subject, step, usual_peak } => {
            let message = format!(
                "the peak of {} is from step {step}, which needs {} more than the usual step's {}",
                subject.memory,
                size(subject.bytes),
                size(*usual_peak)
            );
            about(subject, NoteKind::Other, message)
        }
        Note::TrainingState { subject, ended } => {
            let message = format!(
                "{} keeps {} of gradients and optimizer state from the loop that ended at step {ended}. If that model \
                 trains no more, call its `zero_grad()` and delete its optimizer",
                subject.memory,
                size(subject.bytes)
            );
            about(subject, NoteKind::Other, message)
        }
        Note::KeptByIpython { subject, kept } => {
            let (bytes, memory, what) = (size(subject.bytes), subject.memory, named(subject));
            let message =
                format!("{bytes} on {memory} is held by IPython alone, through {what}. {}", release(*kept));
            about(subject, NoteKind::Next, message)
        }
        Note::Attached => model::Note::new(
            NoteKind::Other,
            "steps count from when whyoom attached, and the curve of cpu has only the tensors made since",
        ),
        Note::Held(subject) => {
            let what = match &subject.holder {
                Some(Holder::NoObject) => "native code".into(),
                _ => named(subject),
            };
            about(
                subject,
                NoteKind::Other,
                format!("{what} holds {} on {}", size(subject.bytes), subject.memory),
            )
        }
        Note::StartupPeak { device, peak, since } => {
            let message = format!(
                "{device} peaked at {} before the first step, against {} since",
                size(*peak),
                size(*since)
            );
            let memory = Some(device.to_string());
            model::Note { memory, bytes: Some(*peak), ..model::Note::new(NoteKind::Other, message) }
        }
        Note::HostRoseAfterSteps { peak, before } => {
            let message = format!(
                "the host rose from {} to {} after the last step, and that code was not examined. If it has a loop, call \
                 `whyoom.step()` there",
                size(*before),
                size(*peak)
            );
            model::Note {
                memory: Some("host".into()),
                bytes: Some(*peak),
                ..model::Note::new(NoteKind::Other, message)
            }
        }
        Note::RankStandsOut { rank, memory, peak, typical } => {
            let message = format!(
                "rank {rank} stands out: its {memory} peak is {}, against {} on a typical rank",
                size(*peak),
                size(*typical)
            );
            model::Note { bytes: Some(*peak), ..model::Note::new(NoteKind::Other, message) }
        }
        Note::Killed(kill) => model::Note::new(NoteKind::Other, summary::kill(kill)),
        Note::Gap(gap) => model::Note::new(NoteKind::Missing, gaps::gap(gap, names)),
        Note::SimulationRemark(text) => model::Note::new(NoteKind::Simulation, names.text(text)),
        Note::ValueLines(lines) => {
            let all = Vec::from_iter(lines.iter().map(|at| names.at(at))).join(", ");
            let message =
                format!("these lines depend on values, which the simulation does not compute: {all}");
            let at = lines.first().map(|at| names.location(at));
            model::Note { at, ..model::Note::new(NoteKind::Simulation, message) }
        }
        Note::GuessedShape { at, bytes } => {
            let message = format!(
                "{} of the peak may rest on a guess: it is allocated from {} on, where a shape depends on values",
                size(*bytes),
                names.at(at)
            );
            let (at, bytes) = (Some(names.location(at)), Some(*bytes));
            model::Note { at, bytes, ..model::Note::new(NoteKind::Simulation, message) }
        }
        Note::Snapshot(note) => snapshot::note(note, names),
        Note::Crash(note) => crash::note(note, names),
    }
}
