//! Tensor memory on one device of one process.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Bytes, StackId, Step, StepProfile, Track, is_default};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Device {
    #[default]
    Cpu,
    /// PyTorch calls AMD's cards so too.
    Cuda(u8),
    Xpu(u8),
    /// Page-locked host memory.
    Pinned,
}

impl Device {
    #[inline]
    pub fn is_card(self) -> bool {
        matches!(self, Device::Cuda(_) | Device::Xpu(_))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Device::Cpu => out.write_str("cpu"),
            Device::Cuda(index) => write!(out, "cuda:{index}"),
            Device::Xpu(index) => write!(out, "xpu:{index}"),
            Device::Pinned => out.write_str("pinned"),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    pub device: Device,
    pub capacity: Option<Bytes>,
    /// The most ever allocated, start-up included, as `max_memory_allocated()` counts it.
    pub peak: Option<Bytes>,
    /// Allocated at the end of the last step.
    pub last: Bytes,
    /// The peak before the allocator's rounding; only snapshots know it.
    pub peak_requested: Option<Bytes>,
    pub peak_reserved: Option<Bytes>,
    pub last_reserved: Option<Bytes>,
    /// The most allocated before the first step.
    pub startup_peak: Bytes,
    pub timeline: Vec<Span>,
    /// Only for snapshots, most of which hold a step or two: the timeline by event instead of by step.
    #[serde(skip)]
    pub history: Vec<Span>,
    pub sites: Vec<Site>,
    /// The highest moment since the first step began, or of the whole run if it had no steps.
    pub summit: Option<Moment>,
    /// One ordinary step from the inside.
    #[serde(skip_serializing_if = "is_default")]
    pub profile: Option<StepProfile>,
    /// The trials of a sweep, as far as they made tensors.
    #[serde(skip_serializing_if = "is_default")]
    pub trials: Vec<Trial>,
    /// For each phase, by its index: the median of how far its steps rose above their floors.
    pub usual_rise: Vec<Bytes>,
    /// The steps that rose furthest, in the order in which they came.
    pub tall_steps: Vec<TallStep>,
    /// The caching allocator's segments at the end of the last step, or when memory ran out.
    pub segments: Vec<Segment>,
    #[serde(skip_serializing_if = "is_default")]
    pub allocator: Allocator,
    /// A card's address on the PCI bus, by which NVML knows it too.
    #[serde(skip_serializing_if = "is_default")]
    pub bus: Option<String>,
    /// What was used of the card beyond what PyTorch had reserved, after some of the steps: contexts,
    /// other libraries and other processes.
    #[serde(skip_serializing_if = "is_default")]
    pub outside: Vec<(Step, Bytes)>,
    /// The lines during which that changed, once its growth was suspected.
    #[serde(skip_serializing_if = "is_default")]
    pub outside_lines: Vec<OutsideLine>,
    /// In how many ticks the program asked for a new stream, and where it last did.
    #[serde(skip_serializing_if = "is_default")]
    pub new_streams: Option<(u64, StackId)>,
}

/// How PyTorch gets a card's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Allocator {
    #[default]
    Caching,
    /// The same, with expandable segments.
    Expandable,
    /// `cudaMallocAsync`.
    Async,
    Uncached,
    Pluggable,
}

/// What was seen of one line, while the driver was asked what is free after each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct OutsideLine {
    pub stack: StackId,
    /// How often less was free after it.
    pub rises: u64,
    /// The sum of those rises, and of the falls.
    pub bytes: Bytes,
    pub given_back: Bytes,
    /// Its part of the time, and so of what other processes took.
    pub time_share: f64,
}

/// A run of neighbouring steps: one step in a short run, many in a long one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Span {
    /// The last step of the span.
    pub step: Step,
    pub epoch: u32,
    /// Index into the process's phases.
    pub phase: u32,
    /// Allocated at the end of the last step.
    pub floor: Bytes,
    pub peak: Bytes,
    #[serde(skip_serializing_if = "is_default")]
    pub reserved: Bytes,
}

/// One trial of a sweep. It lasts until the next one's first allocation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Trial {
    /// The last step before it, and its own last.
    pub steps: (Step, Step),
    /// Allocated before its first allocation.
    pub start: Bytes,
    pub peak: Bytes,
}

/// One step, with the levels before, within and after it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TallStep {
    pub step: Step,
    pub epoch: u32,
    pub phase: u32,
    pub before: Bytes,
    /// Without the workspaces that came and went within it, which added this much more.
    pub peak: Bytes,
    #[serde(skip_serializing_if = "is_default")]
    pub workspaces: Bytes,
    pub after: Bytes,
}

impl TallStep {
    /// What came and went within the step.
    pub fn rise(&self) -> Bytes {
        self.peak.saturating_sub(self.before.max(self.after))
    }
}

/// Everything allocated by one stack.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Site {
    pub stack: StackId,
    pub allocations: u64,
    pub total: Bytes,
    /// The first and last steps in which it allocated, and in how many steps it did.
    #[serde(skip_serializing_if = "is_default")]
    pub first_step: Step,
    #[serde(skip_serializing_if = "is_default")]
    pub last_step: Step,
    #[serde(skip_serializing_if = "is_default")]
    pub active_steps: u64,
    /// The phase in which it last allocated.
    pub phase: u32,
    pub largest: Bytes,
    #[serde(skip_serializing_if = "is_default")]
    pub largest_step: Step,
    /// The place of its largest allocation among all of the process's allocations.
    #[serde(skip_serializing_if = "is_default")]
    pub largest_order: u64,
    /// Bytes that outlived their step and were then freed by a backward pass.
    #[serde(skip_serializing_if = "is_default")]
    pub freed_by_backward: Bytes,
    /// Whether its blocks are mappings (shared memory or a file) rather than heap.
    #[serde(skip_serializing_if = "is_default")]
    pub mapped: bool,
    /// Its live bytes at the ends of steps.
    #[serde(skip_serializing_if = "is_default")]
    pub live: Track,
}

impl Site {
    /// What it allocates, on average, in a step in which it does.
    pub fn each_step(&self) -> Bytes {
        self.total / self.active_steps.max(1)
    }
}

/// What a memory held at one instant.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Moment {
    pub step: Step,
    pub bytes: Bytes,
    /// The stack that was allocating.
    pub stack: StackId,
    pub shares: Vec<Share>,
    /// Bytes made by the innermost running `nn.Module`, by its address; a census knows its name.
    pub modules: Vec<(u64, Bytes)>,
}

/// One stack's part of a [`Moment`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Share {
    pub stack: StackId,
    pub bytes: Bytes,
    /// The part of `bytes` that was allocated in earlier steps.
    #[serde(skip_serializing_if = "is_default")]
    pub carried: Bytes,
}

impl Share {
    /// The part of `bytes` that was allocated in this step.
    pub fn fresh(&self) -> Bytes {
        self.bytes.saturating_sub(self.carried)
    }
}

/// One allocation that the caching allocator made from the driver. Of an expandable segment, a run of pages.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Segment {
    pub size: Bytes,
    /// The stack whose request caused it.
    pub opened_by: StackId,
    /// The most that was in use at once over the latest steps.
    pub recent_peak: Bytes,
    /// Its blocks in use, by offset. Small neighbours may be merged.
    pub blocks: Vec<Block>,
    /// Only this stream can use it.
    #[serde(skip_serializing_if = "is_default")]
    pub stream: u64,
    /// Tells apart the private pools of CUDA graphs and `MemPool`s; 0 for the common one.
    #[serde(skip_serializing_if = "is_default")]
    pub pool: u32,
}

impl Segment {
    /// A private pool of which no more is known.
    pub const UNKNOWN_POOL: u32 = u32::MAX;

    pub fn used(&self) -> Bytes {
        self.blocks.iter().fold(0, |sum, block| sum.saturating_add(block.size))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Block {
    pub offset: Bytes,
    pub size: Bytes,
    pub stack: StackId,
}

/// An allocation that failed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct OutOfMemory {
    pub device: Device,
    pub requested: Bytes,
    pub capacity: Option<Bytes>,
    pub free: Option<Bytes>,
    pub reserved: Option<Bytes>,
    /// What was allocated, and who was asking.
    pub moment: Moment,
    /// How many allocations have failed; the other fields describe the latest.
    pub times: u64,
}
