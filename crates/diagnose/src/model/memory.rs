//! The figures of each memory.

use std::fmt;

use whyoom_evidence::{Bytes, Device, Segment, Span, Step, TallStep};

use crate::{Location, ProcessKind};

/// One of a job's memories.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum MemoryId {
    /// An error message may not give the card's number.
    Card(CardKind, Option<u32>),
    /// CPU tensors.
    Cpu,
    /// Tensors in page-locked host memory.
    Pinned,
    /// The whole process tree.
    #[default]
    Host,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum CardKind {
    /// PyTorch calls AMD's cards so too.
    Cuda,
    Mps,
    Xpu,
}

impl MemoryId {
    pub fn is_card(self) -> bool {
        matches!(self, MemoryId::Card(..))
    }

    /// The same for all cards of a kind, as each rank has its own.
    pub fn kind(self) -> MemoryId {
        match self {
            MemoryId::Card(kind, _) => MemoryId::Card(kind, None),
            other => other,
        }
    }

    /// The device, if its tensors can be recorded.
    pub fn device(self) -> Option<Device> {
        match self {
            MemoryId::Card(CardKind::Cuda, Some(index)) => index.try_into().ok().map(Device::Cuda),
            MemoryId::Card(CardKind::Xpu, Some(index)) => index.try_into().ok().map(Device::Xpu),
            MemoryId::Cpu => Some(Device::Cpu),
            MemoryId::Pinned => Some(Device::Pinned),
            _ => None,
        }
    }
}

impl From<Device> for MemoryId {
    fn from(device: Device) -> Self {
        match device {
            Device::Cpu => MemoryId::Cpu,
            Device::Cuda(index) => MemoryId::Card(CardKind::Cuda, Some(index.into())),
            Device::Xpu(index) => MemoryId::Card(CardKind::Xpu, Some(index.into())),
            Device::Pinned => MemoryId::Pinned,
        }
    }
}

/// As PyTorch names a device.
impl fmt::Display for MemoryId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            MemoryId::Card(CardKind::Cuda, _) => "cuda",
            MemoryId::Card(CardKind::Mps, _) => "mps",
            MemoryId::Card(CardKind::Xpu, _) => "xpu",
            MemoryId::Cpu => "cpu",
            MemoryId::Pinned => "pinned",
            MemoryId::Host => "host",
        })?;
        if let MemoryId::Card(_, Some(index)) = self { write!(out, ":{index}") } else { Ok(()) }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct MemoryFigures {
    pub id: MemoryId,
    pub rank: Option<u32>,
    /// In place of a rank, where several processes have none.
    pub pid: Option<u32>,
    pub node: Option<String>,
    pub capacity: Option<Bytes>,
    pub peak: Option<Bytes>,
    pub last: Option<Bytes>,
    pub peak_requested: Option<Bytes>,
    pub peak_reserved: Option<Bytes>,
    pub last_reserved: Option<Bytes>,
    /// What the highest moment since start-up was made of.
    pub peak_parts: Vec<(Role, Bytes)>,
    /// The same moment's activations, by the module's path.
    pub peak_modules: Vec<(String, Bytes)>,
    /// The same moment's largest stacks, each with its innermost call first.
    pub peak_stacks: Vec<(Bytes, Vec<Call>)>,
    pub trials: Vec<whyoom_evidence::Trial>,
    pub card_parts: Vec<(CardPart, Bytes)>,
    /// Growth of the host's memory since start-up; negative where it shrank.
    pub growth_parts: Vec<(ProcessKind, HostPart, i64)>,
    pub chart: Chart,
}

/// One frame of a stack.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Call {
    pub at: Location,
    pub function: String,
    pub user: bool,
}

/// What a tensor is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Parameters,
    Gradients,
    Optimizer,
    /// What an optimizer's step makes and drops again.
    OptimizerTemporaries,
    /// DDP's or ZeRO's copy of the gradients.
    Buckets,
    /// Whole weights, put together from the ranks' shards.
    GatheredParameters,
    Activations,
    /// A language model's last output, the loss's copies of it, and their gradients.
    Logits,
    KvCache,
    /// What a backward pass holds beyond the weights' gradients.
    BackwardTemporaries,
    Inputs,
    Other,
    /// What PyTorch takes for cuBLAS and cuDNN.
    Workspaces,
    /// How much higher than the steps ever went the memory was before them.
    StartUp,
    /// What an earlier moment had beyond the one that was kept.
    Unattributed,
}

/// A part of the figure that `nvidia-smi` shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CardPart {
    Tensors,
    ReusableCache,
    StrandedCache,
    /// What the pools of CUDA graphs and `MemPool`s have beyond their tensors.
    PrivatePools,
    Context,
    OtherProcesses,
    /// Those two, where they cannot be told apart.
    Outside,
}

/// A kind of host memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum HostPart {
    Tensors,
    CopiedPages,
    Arrays,
    /// What tensors keep alive of memory that PyTorch did not allocate: a mapping, a buffer or an array.
    Borrowed,
    Objects,
    GraphNodes,
    SharedMemory,
    MallocFree,
    NativeHeap,
    Unexplained,
    MappedFiles,
}

/// What can be drawn of one memory.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Chart {
    pub timeline: Vec<Span>,
    /// Whether the timeline counts a snapshot's events, for want of steps.
    pub by_event: bool,
    /// The host's processes, on the same axis of steps.
    pub processes: Vec<ProcessLine>,
    pub spikes: Vec<TallStep>,
    pub anatomy: crate::anatomy::Anatomy,
    /// Only where fragmentation matters.
    pub segments: Vec<Segment>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ProcessLine {
    pub kind: ProcessKind,
    pub pid: u32,
    pub points: Vec<(Step, Bytes)>,
}
