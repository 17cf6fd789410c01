//! A run on one machine, and the processes in it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    Bytes, CardSample, Census, Frame, Gap, HostLimit, HostSample, Loop, Memory, NativeSite, Observation,
    OutOfMemory, Source, StackId, Stacks, Step, Temporaries, TreeSample, Workload,
};

/// Everything that one `whyoom run` recorded.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Run {
    pub job: Job,
    pub processes: Vec<Process>,
    /// The user's files, by the name that frames give them.
    pub sources: BTreeMap<String, Source>,
    /// What could not be read back.
    pub damage: Vec<Gap>,
    pub workload: Workload,
    /// After a simulated card ran out: the same program on one that does not.
    pub unlimited: Option<Box<Run>>,
}

/// What the supervising process saw.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Job {
    pub origin: Origin,
    /// The script, module or program, without its arguments.
    pub program: String,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub arguments: Vec<String>,
    /// Whether the recording began in the middle of the job, by `whyoom attach`.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub attached: bool,
    /// The recording goes on for as long as this process lives: the program, or `whyoom attach`.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub lives_with: Option<ProcessId>,
    /// Whether it did when the recording was read. The reader finds that out.
    #[serde(skip)]
    pub running: bool,
    /// The working folder, against which paths are shortened.
    pub folder: String,
    pub node: String,
    /// Seconds since 1970.
    pub started: f64,
    pub seconds: f64,
    /// `None` while it runs, and for good if the supervisor was killed.
    pub ending: Option<Ending>,
    pub simulation: Option<Simulation>,
    pub tree: Vec<TreeSample>,
    pub tree_peak: Option<Bytes>,
    pub limit: Option<HostLimit>,
    /// How many of the job's processes the kernel's OOM killer ended, where that can be known.
    pub oom_kills: Option<u64>,
    pub cards: Vec<CardSample>,
    /// The most steady growth that the user will accept, where they have said, as a test does.
    pub tolerance: Option<Bytes>,
    pub gaps: Vec<Gap>,
}

/// Unlike the id alone, it never comes to mean another process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessId {
    pub pid: u32,
    /// When it started, in the kernel's ticks since the machine did.
    pub born: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Origin {
    #[default]
    Recorder,
    /// One of PyTorch's memory snapshots: no census, so no holders.
    Snapshot,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Ending {
    Exit(i32),
    Signal(i32),
    /// `--steps` or `--for` ended it, or `whyoom attach` left it running.
    Stopped,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Simulation {
    pub card: String,
    pub gpus: u32,
    /// How many like ranks the one process stood for, if it did.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub ranks: u32,
    /// What PyTorch may use of each card.
    pub capacity: Bytes,
    /// Set aside for the context and libraries.
    pub allowance: Bytes,
    /// Lines whose result depended on values, which the simulation does not compute.
    pub value_lines: Vec<Frame>,
    /// Lines, libraries' too, that were given a guess at a shape which depends on values.
    pub shape_lines: Vec<Frame>,
    /// The calls that failed because they are not simulated.
    pub unsupported: Vec<String>,
    /// Other differences from a real run, in words for the user.
    pub remarks: Vec<String>,
}

/// What the recorder saw inside one Python process.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Process {
    pub pid: u32,
    pub parent: u32,
    pub rank: Option<u32>,
    /// Whether it is a DataLoader worker.
    pub worker: bool,
    /// Whether it began as a fork of its parent rather than as a new interpreter.
    pub forked: bool,
    /// Seconds since 1970.
    pub started: f64,
    pub seconds: f64,
    /// Whether this is the last word; otherwise it is a checkpoint, and later steps are missing.
    pub finished: bool,
    /// Whether `--steps` or `--for` ended it.
    pub stopped: bool,
    /// While there are `loops`, this and every other step is a tick, and every phase an index into `loops`.
    pub steps: Step,
    /// How many times the count began again, because what came before proved to be start-up.
    pub numbering: u32,
    /// Every loop that an allocation was seen in. Diagnosis makes `phases` of them.
    pub loops: Vec<Loop>,
    /// The ticks at whose ends the loops' counts were kept, because the recorder had changed its mind.
    pub waypoints: Vec<Step>,
    /// The loops whose turns are steps. Format 1 recorded these in place of `loops`.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub phases: Vec<Phase>,
    pub exception: Option<Exception>,
    pub oom: Option<OutOfMemory>,
    /// The libraries with a pool of their own on a card that it has loaded, by name. They are looked for after a failure.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub pools: Vec<String>,
    pub descriptor_limit: Option<u64>,
    pub gaps: Vec<Gap>,
    pub stacks: Stacks,
    pub memories: Vec<Memory>,
    pub host: Vec<HostSample>,
    pub native: Vec<NativeSite>,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub temporaries: Temporaries,
    /// The holders that were watched line by line, and seen to change.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub observations: Vec<Observation>,
    /// Oldest first.
    #[serde(skip)]
    pub censuses: Vec<Census>,
}

/// A loop whose turns are steps.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Phase {
    pub kind: PhaseKind,
    /// The stack that ends at the loop's first line.
    pub stack: StackId,
    pub steps: u64,
    /// How many times the loop was started: the epochs, for a training loop.
    pub passes: u32,
    pub first_step: Step,
    pub last_step: Step,
}

/// Ordered by how sure a sign of a step each is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum PhaseKind {
    /// It allocates tensors, and no more is known.
    #[default]
    Plain,
    /// It takes batches from a DataLoader.
    Data,
    /// It calls a model, with no backward pass.
    Evaluation,
    Training,
}

/// The exception that ended a process.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Exception {
    pub type_name: String,
    /// Kept for diagnosis only: it may hold the program's values, so reports do not show it.
    pub message: String,
    /// Outermost first.
    pub traceback: Vec<Frame>,
}
