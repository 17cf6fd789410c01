//! The report. What is serialised here is the public JSON: fields may be added, never changed.
//! Fields that serde skips are for the renderers alone.

/// Declares the JSON form of one of the diagnosis's enumerations, so that renaming a variant there
/// cannot change the JSON.
macro_rules! json_enum {
    ($(#[$doc:meta])* $name:ident from $source:path { $($(#[$variant_doc:meta])* $variant:ident,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, schemars::JsonSchema)]
        #[serde(rename_all = "kebab-case")]
        pub enum $name {
            $($(#[$variant_doc])* $variant,)*
        }

        impl From<$source> for $name {
            fn from(value: $source) -> Self {
                use $source as Source;
                match value {
                    $(Source::$variant => $name::$variant,)*
                }
            }
        }
    };
}
pub(crate) use json_enum;

mod anatomy;
mod finding;
mod reruns;

pub use anatomy::*;
pub use finding::*;
pub use reruns::*;
use schemars::JsonSchema;
use serde::{Serialize, Serializer};
use whyoom_diagnose::MemoryId;
use whyoom_evidence::{Bytes, Segment, Span, Step, TallStep};

/// The name that a value of an enumeration has in the JSON.
pub fn json_name(value: impl Serialize) -> String {
    serde_json::to_value(value).ok().and_then(|name| name.as_str().map(str::to_owned)).unwrap_or_default()
}

fn as_text<S: Serializer>(memory: &MemoryId, out: S) -> Result<S::Ok, S::Error> {
    out.collect_str(memory)
}

/// What whyoom concluded about a run. Sizes are bytes, and what is unknown is `null`.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
pub struct Report {
    /// The version of this layout: 1.
    pub schema: u32,
    pub verdict: Verdict,
    /// One sentence on what was watched, or on why the verdict is inconclusive.
    pub summary: String,
    /// The script, module or file that the report is about.
    pub program: String,
    /// For `--compare` alone, since they may hold secrets.
    #[serde(skip)]
    pub arguments: Vec<String>,
    /// Whether the recording still goes on, so that this is the report so far.
    pub running: bool,
    /// How long the later steps took.
    pub seconds_per_step: Option<f64>,
    pub ended: Ended,
    /// One sentence on how the program failed, if it was watched and did.
    pub failure: Option<String>,
    /// Whether the GPU was simulated.
    pub simulated: bool,
    /// The loops whose turns were counted as steps.
    pub loops: Vec<Loop>,
    pub memories: Vec<MemoryReport>,
    pub oom: Option<Oom>,
    /// Set if a whole step fitted on a simulated card.
    pub room: Option<Room>,
    /// Most important first.
    pub findings: Vec<Finding>,
    /// Worth knowing, but not a problem.
    pub notes: Vec<Note>,
    /// What was not seen; empty when nothing was missed.
    pub gaps: Vec<Gap>,
    /// With `--verify` or `fit`: the patches that were proved, as one unified diff.
    pub patch: Option<String>,
    /// The runs of `whyoom isolate`, in order.
    pub experiments: Vec<Experiment>,
    pub conclusion: Option<Conclusion>,
    pub fit: Option<Fit>,
    /// From `whyoom fit` with no `{}`: the sets of changes that it ran, least costly first.
    pub remedies: Vec<TriedRemedy>,
}

impl Report {
    /// How long a job that is running has left until a finding fills its memory.
    pub fn seconds_to_full(&self, finding: &Finding) -> Option<f64> {
        let steps = finding.full_at_step.filter(|_| self.running)?.saturating_sub(self.ended.step?);
        Some(steps as f64 * self.seconds_per_step?)
    }
}

json_enum! {
    Verdict from whyoom_diagnose::Verdict {
        Problem,
        Healthy,
        /// Too little was seen to judge.
        Inconclusive,
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, JsonSchema)]
pub struct Ended {
    pub how: Option<How>,
    pub step: Option<Step>,
}

json_enum! {
    How from whyoom_diagnose::How {
        Exit,
        Exception,
        Oom,
        Killed,
        Stopped,
    }
}

/// Something that was not seen. A note of the kind `missing` says it in words.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
pub struct Gap {
    /// Such as `cuda-malloc-async` or `census-lost`.
    pub kind: &'static str,
    /// The memory that it hid, if it hid one in particular.
    pub memory: Option<String>,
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
    /// `cuda:0`, `xpu:0`, `cpu` (tensors), `pinned` (page-locked tensors) or `host` (the process tree).
    #[serde(serialize_with = "as_text")]
    #[schemars(with = "String")]
    pub name: MemoryId,
    pub rank: Option<u32>,
    /// Only where several processes take steps and have no rank, as Ray's workers do.
    pub pid: Option<u32>,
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
    /// `optimizer state`, `optimizer temporaries`, `gradient buckets`, `gathered parameters`, `activations`,
    /// `logits`, `KV cache`, `backward temporaries`, `inputs`, `other` and `workspaces` (of cuBLAS and cuDNN). If `peak` is higher,
    /// the rest is a last part, `more at start-up` or `more at another moment`.
    pub peak_parts: Vec<Part>,
    /// The same moment's activations, by module.
    pub peak_modules: Vec<Part>,
    /// For a card: the parts of the figure that `nvidia-smi` shows.
    pub card_parts: Vec<Part>,
    /// For `host`: growth since start-up, by process and kind.
    pub growth_parts: Vec<GrowthPart>,
    /// For a sweep: the trials that made tensors, in their order.
    pub trials: Vec<Trial>,
    /// Whether any of `peak_parts` has a known use.
    #[serde(skip)]
    pub has_known_parts: bool,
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

#[derive(Clone, Debug, Default, PartialEq, Serialize, JsonSchema)]
pub struct Trial {
    pub steps: u64,
    /// What was allocated when it began, and so was left by those before it.
    pub start: Bytes,
    pub peak: Bytes,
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
    pub peak_stacks: Vec<PeakStack>,
    pub anatomy: Anatomy,
    /// Only where fragmentation matters.
    pub segments: Vec<Segment>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PeakStack {
    pub bytes: Bytes,
    /// Innermost first, each as `file:line function`.
    pub frames: Vec<String>,
    /// The innermost of the user's own.
    pub own: Option<String>,
}

/// The allocation that failed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, JsonSchema)]
pub struct Oom {
    #[serde(serialize_with = "as_text")]
    #[schemars(with = "String")]
    pub memory: MemoryId,
    pub rank: Option<u32>,
    pub requested: Option<Bytes>,
    pub capacity: Option<Bytes>,
    pub free: Option<Bytes>,
    pub allocated: Option<Bytes>,
    pub reserved: Option<Bytes>,
    /// The peak on a card with no limit.
    pub needed: Option<Bytes>,
    /// What that peak was made of, named as in `peak_parts`.
    pub needed_parts: Vec<Part>,
    /// The user's line that was asking.
    pub at: Option<Location>,
}

/// What a run left of its fullest card.
#[derive(Clone, Debug, Default, PartialEq, Serialize, JsonSchema)]
pub struct Room {
    /// What PyTorch may use of the card, less the peak.
    pub spare: Bytes,
    /// Whether a real card might need more than that.
    pub thin: bool,
    pub summary: String,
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
    /// The message as a screen has it: with the holder and line that it does not name, without the command.
    #[serde(skip)]
    pub shown: String,
    /// The command that ends the message.
    #[serde(skip)]
    pub command: Option<String>,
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
