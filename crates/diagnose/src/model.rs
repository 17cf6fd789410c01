//! The report. What is serialised here is the public JSON: fields may be added, never changed.
//! Fields that serde skips are for the renderers alone.

use schemars::JsonSchema;
use serde::Serialize;
use whyoom_evidence::{Bytes, Segment, Span, Step, TallStep};

use crate::{Conclusion, Experiment, Figures, Fit, Losses};

/// What whyoom concluded about a run. Sizes are bytes, and what is unknown is `null`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, JsonSchema)]
pub struct Report {
    /// The version of this layout: 1.
    pub schema: u32,
    pub verdict: Verdict,
    /// One sentence on what was watched, or on why the verdict is inconclusive.
    pub summary: String,
    /// The script, module or file that the report is about.
    pub program: String,
    pub ended: Ended,
    /// Whether the GPU was simulated.
    pub simulated: bool,
    /// The loops whose turns were counted as steps.
    pub loops: Vec<Loop>,
    pub memories: Vec<MemoryReport>,
    pub oom: Option<Oom>,
    /// Most important first.
    pub findings: Vec<Finding>,
    /// Worth knowing, but not a problem.
    pub notes: Vec<Note>,
    /// With `--verify`: the patches that were proved, as one unified diff.
    pub patch: Option<String>,
    /// The runs of `whyoom isolate`, in order.
    pub experiments: Vec<Experiment>,
    pub conclusion: Option<Conclusion>,
    pub fit: Option<Fit>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Problem,
    Healthy,
    /// Too little was seen to judge.
    #[default]
    Inconclusive,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, JsonSchema)]
pub struct Ended {
    pub how: Option<How>,
    pub step: Option<Step>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum How {
    Exit,
    Exception,
    Oom,
    Killed,
    Stopped,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, JsonSchema)]
pub struct Location {
    /// Relative to the program's working folder, where it is inside it.
    pub file: String,
    pub line: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, JsonSchema)]
pub struct Loop {
    /// `training`, `evaluation`, `data` or `plain`.
    pub kind: String,
    pub at: Option<Location>,
    pub steps: u64,
    /// How many times the loop was started.
    pub epochs: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, JsonSchema)]
pub struct MemoryReport {
    /// `cuda:0`, `cpu` (tensors) or `host` (the process tree).
    pub name: String,
    pub rank: Option<u32>,
    pub node: Option<String>,
    pub capacity: Option<Bytes>,
    /// Allocated blocks, as `max_memory_allocated()` counts them.
    pub peak: Option<Bytes>,
    #[serde(rename = "final")]
    pub last: Option<Bytes>,
    /// Before the allocator's rounding; what a snapshot's history gives.
    pub peak_requested: Option<Bytes>,
    pub peak_reserved: Option<Bytes>,
    pub final_reserved: Option<Bytes>,
    /// What the highest moment since start-up was made of: `parameters`, `gradients`,
    /// `optimizer state`, `activations`, `inputs` and `other`.
    pub peak_parts: Vec<Part>,
    /// The same moment's activations, by module.
    pub peak_modules: Vec<Part>,
    /// For a card: the parts of the figure that `nvidia-smi` shows.
    pub card_parts: Vec<Part>,
    /// For `host`: growth since start-up, by process and kind.
    pub growth_parts: Vec<GrowthPart>,
    #[serde(skip)]
    pub chart: Chart,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, JsonSchema)]
pub struct Part {
    pub name: String,
    pub bytes: Bytes,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, JsonSchema)]
pub struct GrowthPart {
    /// `main` or `workers`.
    pub process: String,
    pub name: String,
    /// Negative where it shrank.
    pub bytes: i64,
}

/// What renderers draw for one memory.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Chart {
    pub timeline: Vec<Span>,
    /// Whether the timeline counts a snapshot's events, for want of steps.
    pub by_event: bool,
    /// Further named lines on the same axis of steps, such as each process of `host`.
    pub lines: Vec<(String, Vec<(Step, Bytes)>)>,
    pub spikes: Vec<TallStep>,
    /// The largest stacks of the peak, innermost frame first, each frame as `file:line function`.
    pub peak_stacks: Vec<(Bytes, Vec<String>)>,
    /// Only where fragmentation matters.
    pub segments: Vec<Segment>,
}

/// The allocation that failed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, JsonSchema)]
pub struct Oom {
    pub memory: String,
    pub rank: Option<u32>,
    pub requested: Option<Bytes>,
    pub capacity: Option<Bytes>,
    pub free: Option<Bytes>,
    pub allocated: Option<Bytes>,
    pub reserved: Option<Bytes>,
    /// The user's line that was asking.
    pub at: Option<Location>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    Retained,
    Graph,
    View,
    Cycle,
    Stale,
    Spike,
    TooBig,
    CrowdedOut,
    Fragmentation,
    WorkerCopy,
    WorkerCuda,
    Native,
    #[default]
    Unexplained,
}

impl Cause {
    /// Its name in JSON, and of its page in the docs.
    pub fn name(self) -> &'static str {
        match self {
            Cause::Retained => "retained",
            Cause::Graph => "graph",
            Cause::View => "view",
            Cause::Cycle => "cycle",
            Cause::Stale => "stale",
            Cause::Spike => "spike",
            Cause::TooBig => "too-big",
            Cause::CrowdedOut => "crowded-out",
            Cause::Fragmentation => "fragmentation",
            Cause::WorkerCopy => "worker-copy",
            Cause::WorkerCuda => "worker-cuda",
            Cause::Native => "native",
            Cause::Unexplained => "unexplained",
        }
    }
}

/// One root cause.
#[derive(Clone, Debug, Default, PartialEq, Serialize, JsonSchema)]
pub struct Finding {
    pub cause: Cause,
    pub memory: String,
    /// `main` or `worker`.
    pub process: String,
    pub ranks: Vec<u32>,
    /// One sentence, such as "cuda:0 grows 450 KiB per step and never comes back (264 MiB after 600 steps)".
    pub summary: String,
    pub bytes: Option<Bytes>,
    pub bytes_per_step: Option<Bytes>,
    /// The path that keeps the memory alive.
    pub holder: Option<String>,
    /// What is at the end of that path, such as "600 tensors, float32[3, 160, 240]".
    pub contents: Option<String>,
    pub allocated_at: Option<Location>,
    /// The line to change.
    pub blame: Option<Location>,
    /// Further facts, a sentence each.
    pub details: Vec<String>,
    pub advice: String,
    /// Changes that would lower the peak, largest saving first.
    pub remedies: Vec<Remedy>,
    /// What the program already tries that cannot help, and why.
    pub no_help: Option<String>,
    /// A unified diff.
    pub patch: Option<String>,
    /// Environment variables that cure it.
    pub settings: Vec<Setting>,
    /// The step at which the memory will be full, at this rate.
    pub full_at_step: Option<Step>,
    pub verification: Option<Verification>,
    /// Lines of source to show.
    #[serde(skip)]
    pub marks: Vec<Mark>,
    /// Whether no later step could clear it, so that it may be told while the program runs.
    #[serde(skip)]
    pub certain: bool,
    /// Whether it made an allocation fail.
    #[serde(skip)]
    pub fatal: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, JsonSchema)]
pub struct Remedy {
    pub change: String,
    /// An estimate, from this run's breakdown.
    pub saves: Option<Bytes>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, JsonSchema)]
pub struct Setting {
    pub name: String,
    pub value: String,
}

/// The outcome of rerunning the program with a finding's patch or settings.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
pub struct Verification {
    pub result: Outcome,
    /// One sentence, with the figures.
    pub summary: String,
    /// The steps over which the two runs were compared.
    pub steps: Option<Step>,
    pub before: Option<Figures>,
    pub after: Option<Figures>,
    pub losses: Option<Losses>,
}

impl Verification {
    /// One without figures.
    pub fn new(result: Outcome, summary: String) -> Self {
        Verification { result, summary, steps: None, before: None, after: None, losses: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    Fixed,
    NoEffect,
    Broke,
    Inconclusive,
}

/// One line of source, with a label.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Mark {
    pub at: Location,
    pub text: String,
    /// The bytes of `text` to underline; the whole line less its indentation if `None`.
    pub columns: Option<std::ops::Range<usize>>,
    pub label: String,
    /// Whether this is the line to change.
    pub primary: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, JsonSchema)]
pub struct Note {
    pub kind: NoteKind,
    pub message: String,
    pub memory: Option<String>,
    pub holder: Option<String>,
    pub bytes: Option<Bytes>,
    pub bytes_per_step: Option<Bytes>,
    pub at: Option<Location>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum NoteKind {
    /// It grows steadily, but has not grown much.
    SlowGrowth,
    /// It looks like a suspect, but does not grow, or is released again and again.
    Bounded,
    /// Evidence that could not be gathered.
    Missing,
    /// How a simulated run differs from a real one.
    Simulation,
    /// One of the explanations that the evidence leaves open.
    Possibility,
    /// What to do to learn more.
    Next,
    #[default]
    Other,
}
