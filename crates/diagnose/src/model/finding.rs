//! What all findings have, whatever their cause.

use std::ops::Range;

use whyoom_blame::{Advice, HiddenHolder, Patch};
use whyoom_evidence::{Bytes, HolderPath, Shape, Step};
pub use whyoom_knowledge::frameworks::settings::Setting;

use crate::thresholds::scale;
use crate::{Cause, Location, MemoryId, Problem, Trend};

/// One root cause.
#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    /// The cause, with the facts that only it has.
    pub problem: Problem,
    pub memory: MemoryId,
    pub process: ProcessKind,
    pub ranks: Vec<u32>,
    /// In place of ranks, where several processes have none.
    pub pids: Vec<u32>,
    /// How many workers do this at once. `bytes` is their sum.
    pub workers: u64,
    pub bytes: Option<Bytes>,
    /// The part of `bytes`, in one process, that is older than a recording by `whyoom attach`.
    pub earlier: Option<Bytes>,
    /// How it grows, in one process.
    pub growth: Option<Trend>,
    pub holder: Option<Holder>,
    pub contents: Option<Contents>,
    pub allocated_at: Option<Line>,
    /// The line to change.
    pub blame: Option<Blame>,
    /// What the source says to do, which is more exact than what the cause alone says.
    pub advice: Option<Advice>,
    pub patch: Option<Patch>,
    /// Environment variables that cure it.
    pub settings: Vec<Setting>,
    /// The step at which the memory will be full, at this rate.
    pub full_at_step: Option<Step>,
    /// Whether no later step could clear it, so that it may be told while the program runs.
    pub certain: bool,
    /// The allocation that it made fail.
    pub ran_out: Option<RanOut>,
}

impl Finding {
    pub fn new(problem: impl Into<Problem>, memory: impl Into<MemoryId>) -> Finding {
        Finding {
            problem: problem.into(),
            memory: memory.into(),
            process: ProcessKind::Main,
            ranks: Vec::new(),
            pids: Vec::new(),
            workers: 0,
            bytes: None,
            earlier: None,
            growth: None,
            holder: None,
            contents: None,
            allocated_at: None,
            blame: None,
            advice: None,
            patch: None,
            settings: Vec::new(),
            full_at_step: None,
            certain: false,
            ran_out: None,
        }
    }

    pub fn cause(&self) -> Cause {
        self.problem.cause()
    }

    pub fn bytes_per_step(&self) -> Option<Bytes> {
        self.growth.map(|trend| scale(1, trend.per_step))
    }

    pub fn blamed_at(&self) -> Option<&Location> {
        self.blame.as_ref().map(|blame| &blame.line.at)
    }

    pub fn has_fix(&self) -> bool {
        self.patch.is_some() || !self.settings.is_empty()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ProcessKind {
    #[default]
    Main,
    /// A DataLoader worker.
    Worker,
}

/// A line of source.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Line {
    pub at: Location,
    /// `None` if the file was not recorded.
    pub text: Option<String>,
    /// The bytes of `text` that matter, if not all do.
    pub columns: Option<Range<usize>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Blame {
    pub line: Line,
    pub basis: Basis,
}

/// How the line to change is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Basis {
    /// The holder was seen to grow while the line ran.
    Observed,
    /// The source shows the way from the allocation to the holder.
    Inferred,
    /// Neither: the line is on the stack that allocated the memory.
    Allocation,
}

/// What keeps memory alive.
#[derive(Clone, Debug, PartialEq)]
pub enum Holder {
    Path(HolderPath),
    /// Something inside PyTorch, to which no Python object leads.
    Hidden(HiddenHolder),
    /// Matplotlib's table of them.
    OpenFigures,
    /// Matplotlib's, until the collector comes to them.
    ClosedFigures,
    Profiler,
    /// oneDNN's.
    KernelCache,
    /// A native library, by its file's name.
    Library(String),
    /// Native code, of which no more is known.
    NoObject,
}

/// What is at the end of a holder's path.
#[derive(Clone, Debug, PartialEq)]
pub struct Contents {
    pub items: Items,
    pub count: u64,
    /// The step of the census that counted them, if they were growing.
    pub step: Option<Step>,
}

/// Tensors, views and arrays come with the shape of one of them.
#[derive(Clone, Debug, PartialEq)]
pub enum Items {
    GraphNodes { saved_tensors: u64 },
    Tensors(Option<Shape>),
    Views(Option<Shape>),
    Arrays(Option<Shape>),
    Objects { type_name: String },
}

/// A moment of the run.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct When {
    pub step: Step,
    /// The pass over the data, from 1.
    pub pass: u32,
    /// The program's own counter of epochs and its value, where that was seen.
    pub counter: Option<(String, i64)>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RanOut {
    pub when: When,
    /// How many times the program caught the error, if it went on to its end.
    pub caught: Option<u64>,
}
