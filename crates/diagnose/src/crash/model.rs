//! What can be said of an error message.

use whyoom_evidence::{Backend, Bytes, Enforcer, Expandable, Indirect, Progress, Unrelated};
use whyoom_knowledge::errors::Stage;

use crate::{Cause, Location, MemoryId};

/// A problem that one message shows for certain. `held` is what PyTorch had.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FromMessage {
    HugeRequest {
        requested: Bytes,
        capacity: Option<Bytes>,
        oddity: Option<Oddity>,
    },
    /// A limit of `allowed` keeps the program from `withheld` of the card.
    Limit {
        allowed: Bytes,
        withheld: Bytes,
        free: Bytes,
        held: Bytes,
        requested: Bytes,
    },
    Others {
        backend: Backend,
        bytes: Bytes,
        capacity: Bytes,
        held: Bytes,
        requested: Bytes,
        /// Whether they are known to be other processes, and not libraries in this one.
        are_processes: bool,
        /// The id and size of the largest that the message names.
        largest: Option<(u32, Bytes)>,
    },
    /// This process has `bytes` of the card outside PyTorch's allocator.
    Native {
        backend: Backend,
        bytes: Bytes,
        capacity: Bytes,
        held: Bytes,
        requested: Bytes,
    },
    Fragmentation {
        backend: Backend,
        cached: Bytes,
        requested: Bytes,
        expandable: Expandable,
    },
    /// The pools of CUDA graphs or `MemPool`s have this much in no tensor.
    PrivatePools {
        pooled: Bytes,
        requested: Bytes,
    },
    /// A server's cache cannot hold one sequence of `wanted` tokens; `possible` would fit.
    KvCache {
        wanted: Option<u64>,
        possible: Option<u64>,
    },
    /// vLLM was to take `requested`, and could have had `percent` of the card.
    TakenBeforeStart {
        taken: Bytes,
        capacity: Bytes,
        requested: Bytes,
        percent: u64,
    },
    WeightsRefused,
    /// The user's `torch.load`, with no `map_location`, was restoring onto a card.
    LoadedOntoCard,
    Pinned,
    PageFile {
        in_worker: bool,
    },
    /// A mapping was refused that was too small for its size to be the reason.
    MapCount {
        requested: Bytes,
    },
    SharedMemory,
    ObjectStore,
    CudaInWorker,
}

impl FromMessage {
    pub(crate) fn cause(&self) -> Cause {
        match self {
            FromMessage::HugeRequest { .. } | FromMessage::KvCache { .. } | FromMessage::WeightsRefused => {
                Cause::TooBig
            }
            FromMessage::Limit { .. }
            | FromMessage::Others { .. }
            | FromMessage::TakenBeforeStart { .. }
            | FromMessage::Pinned
            | FromMessage::PageFile { .. }
            | FromMessage::SharedMemory
            | FromMessage::ObjectStore => Cause::CrowdedOut,
            FromMessage::LoadedOntoCard => Cause::Spike,
            FromMessage::MapCount { .. } => Cause::Retained,
            FromMessage::Native { .. } => Cause::Native,
            FromMessage::Fragmentation { .. } | FromMessage::PrivatePools { .. } => Cause::Fragmentation,
            FromMessage::CudaInWorker => Cause::WorkerCuda,
        }
    }

    pub(super) fn bytes(self) -> Option<Bytes> {
        match self {
            FromMessage::HugeRequest { requested: bytes, .. }
            | FromMessage::Limit { withheld: bytes, .. }
            | FromMessage::Others { bytes, .. }
            | FromMessage::TakenBeforeStart { taken: bytes, .. }
            | FromMessage::Native { bytes, .. }
            | FromMessage::PrivatePools { pooled: bytes, .. }
            | FromMessage::Fragmentation { cached: bytes, .. } => Some(bytes),
            _ => None,
        }
    }
}

/// Figures that seem impossible.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Oddity {
    /// More was allocated than the card has.
    Spilled { allocated: Bytes },
    /// Enough was free.
    Refused { free: Bytes },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Summary {
    /// The error on this line of the log made a finding.
    Read { line: u64 },
    Open {
        memory: MemoryId,
        open: Open,
        /// The first of the possibilities, if the log gives reason to prefer it.
        likeliest: Option<Possibility>,
    },
}

/// A failure whose cause the message leaves open.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Open {
    /// The driver or a library ran out.
    NoFigures,
    /// PyTorch's allocator ran out, and its figures are missing.
    CutShort {
        requested: Option<Bytes>,
    },
    AsyncAllocator,
    OtherDevice,
    Indirect(Indirect),
    ImpossibleSize,
    Full {
        allocated: Bytes,
        capacity: Bytes,
        requested: Bytes,
    },
    NoOneFigure {
        allocated: Bytes,
        capacity: Bytes,
    },
    /// The driver refused, with much of the card free.
    Refused {
        free: Bytes,
        capacity: Bytes,
        requested: Bytes,
    },
    /// The same, where the message shows only how little PyTorch `held`.
    RefusedEarly {
        held: Bytes,
        capacity: Bytes,
        requested: Bytes,
    },
    HostFull {
        requested: Option<Bytes>,
    },
    Unmapped {
        requested: Option<Bytes>,
    },
    Descriptors,
    OomKilled(Kill),
    WorkerKilled,
    Vanished,
    BusError,
    Killed,
    Unfamiliar {
        line: u64,
    },
    Unrelated(Unrelated),
}

/// A kill for lack of host memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Kill {
    pub by: Enforcer,
    pub used: Option<Bytes>,
    pub limit: Option<Bytes>,
    pub request: Option<Bytes>,
    pub victim: Option<Victim>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Victim {
    /// Whether it was a DataLoader's.
    pub is_worker: bool,
    pub private: Bytes,
    pub shared: Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Possibility {
    // What fills a card with tensors.
    Leak,
    Spike,
    /// One of the two, after many steps that fitted.
    LeakOrSpike,
    TooBig,
    Weights,
    EarlierModel,
    Checkpoint,
    /// Weights are copied or gathered in order to be saved.
    Saving,
    OptimizerState,
    OptimizerTemporaries,
    Evaluation,
    /// Trainer keeps every batch's logits until its evaluation ends.
    Predictions,
    LongGeneration,
    ServerSettings,
    LargeImages,
    Inference,
    Candidates,
    EvaluationResults,
    LargeParent,
    ScriptRunsAgain,
    Logits,
    Attention,

    // What else takes room on a card.
    Fragmentation(Bytes, Expandable),
    PrivatePools(Bytes),
    /// This process has this much outside PyTorch.
    Native(Bytes),
    OtherProcesses(Bytes),
    /// Contexts, a desktop or other processes have this much.
    Overhead(Bytes),
    Unaccounted(Bytes),
    Oddity(Oddity),
    OtherProcess,
    NoRoomForLibrary,
    /// Every rank or worker has a context on one card.
    ContextEach,
    PinnedMemory,

    // What fails on a card that is not full.
    SystemMemoryBehindCard,
    BriefProcess,
    VirtualDevice,
    /// The driver limits the size of one block.
    RequestLimit,
    Installation,
    MismatchedCollective,
    Overflow,

    // What fills the host.
    HostLeak,
    Workers,
    /// A worker had this much in shared memory, which is more than it had to itself.
    SharedBatches(Bytes),
    /// The largest process, which is not the one that was killed.
    AnotherProcess {
        id: Option<u32>,
        bytes: Bytes,
    },
    /// The node has this much in use beside the small process that was killed.
    OtherWorkers(Bytes),
    /// Ray runs as many tasks at once as the node has cores.
    ManyTasks,
    LargeRequest(Bytes),
    TooMuchData,
    LoadingModel,
    /// An image maker keeps the models that are not at work in host memory.
    ModelsOnHost,
    SmallPageFile,
    /// One process has most of the node's memory.
    LargestProcess(Bytes),
    EachRankLoads,
    Offload,
    LowLimit,
    /// A pod used more than it had asked for.
    LowRequest,
    AddressSpace,
    KeptBatches,
    SharedMemoryFull,
    TruncatedFile,
    HostFull,
    NativeCrash,
    NotMemory,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Note {
    Possibility(Possibility),
    /// The line that failed, which need not have filled the memory.
    AskedLast {
        at: Location,
        code: Option<String>,
    },
    While(Stage),
    /// How far the job had come; with `fitted`, far enough to show that an ordinary step fits.
    Reached {
        progress: Progress,
        fitted: bool,
    },
    LargestProcess(String),
    Cgroup(String),
    /// The log has several such errors; `line` is the last one's.
    Repeated {
        errors: u64,
        ranks: u64,
        line: u64,
    },
    Next(Next),
}

/// How to learn more.
#[derive(Clone, Debug, PartialEq)]
pub enum Next {
    Run(Program),
    /// Find the batch that fits.
    Fit(Program),
    /// Watch the cell.
    Cell,
    /// The program ran on a system on which it cannot be watched.
    RunOnLinux(Program),
    /// The device cannot be watched.
    RunOnCpu(Program),
    /// The kernel's log says whether it killed the program, and why.
    ReadKernelLog,
}

/// How the program is started.
#[derive(Clone, Debug, PartialEq)]
pub enum Program {
    /// With its file, if the traceback gives one that can be run.
    Script(Option<String>),
    Launcher,
}
