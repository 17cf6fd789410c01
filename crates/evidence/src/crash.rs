//! What an error message says, for a crash of which nothing else is left.

use crate::{Bytes, Frame};

/// The memory errors in a pasted message or a log.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Crash {
    /// The name of the file that was read.
    pub log: String,
    /// The last error that says what went wrong.
    pub failure: Failure,
    /// The ranks that reported an error of the same kind.
    pub ranks: Vec<u32>,
    /// How many errors of that kind the log has.
    pub errors: u64,
    /// How far the job had come before the error.
    pub progress: Progress,
    pub launcher: Option<Launcher>,
    pub world_size: Option<WorldSize>,
    /// Whether a spawned process was running the script's top level again.
    pub reruns_script: bool,
    pub application: Option<Application>,
    pub system: Option<System>,
}

/// Where a program ran, if not on Linux.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum System {
    Windows,
    MacOs,
}

/// A program that trains nothing, and is set up by options of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Application {
    /// vLLM, SGLang and the like.
    Server,
    /// ComfyUI, a web UI for Stable Diffusion and the like.
    ImageMaker,
    /// A chat program that generates with transformers or ExLlama.
    TextMaker,
}

/// What started the job's ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Launcher {
    DeepSpeed,
    Other,
}

/// What a log's progress bars and lines of metrics show, with steps and epochs as it numbers them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// What it last showed to be under way.
    pub task: Option<Task>,
    pub epoch: Option<u64>,
    pub step: Option<u64>,
    /// The highest step of any epoch.
    pub highest_step: u64,
    /// The job went on from a checkpoint, so its counters did not start at zero.
    pub resumed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    LoadingModel,
    SavingModel,
    PreparingData,
    Training,
    Evaluating,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Failure {
    pub kind: FailureKind,
    /// Where in the log it is, from 1.
    pub line: u64,
    pub rank: Option<u32>,
    pub figures: Figures,
    pub host: HostFigures,
    /// Outermost first, each frame with its line of source where the log shows that.
    pub traceback: Vec<(Frame, Option<String>)>,
    /// The last lines of source before the message, innermost first, which a paste may have without their headings.
    pub last_code: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FailureKind {
    /// PyTorch's allocator could not get device memory, and said how much it wanted.
    Allocator(Backend),
    /// The driver, or a library such as cuBLAS, ran out of device memory and gave no figures.
    Driver(Backend),
    /// The same, in the words of a very old PyTorch or of a program that caught the error.
    AllocatorInBrief(Backend),
    /// PyTorch's `cudaMallocAsync` allocator ran out, and gave no figures.
    AsyncAllocator,
    /// A device of another make ran out, as under DirectML or on an NPU.
    OtherDevice,
    /// An error that does not speak of memory, but often comes of a full device.
    Indirect(Indirect),
    /// A request was for more than any machine has.
    ImpossibleSize,
    /// An inference server has too little room for its cache of keys and values.
    KvCache,
    /// vLLM found less of the device free than it was told to take.
    NotFreeAtStart,
    /// A loader found that the model's weights do not fit on the device.
    WeightsRefused,
    /// The system refused a request for host memory.
    Host,
    /// Page-locked host memory was refused.
    Pinned,
    /// Windows reached its commit limit.
    PageFile,
    /// A tensor that processes share could not be mapped.
    TensorMapping,
    /// A file could not be mapped.
    FileMapping,
    /// File descriptors, of which each shared tensor takes one, ran out.
    Descriptors,
    /// `/dev/shm` is full, or a worker died as it does when that is so.
    SharedMemory,
    /// Ray's store of objects is full.
    ObjectStore,
    /// CUDA was used in a DataLoader worker.
    CudaInWorker,
    /// Something says that it killed the job for lack of memory.
    OomKilled(Enforcer),
    /// A DataLoader worker got SIGKILL.
    WorkerKilled,
    /// A worker, or a notebook's kernel, is gone, and nothing says how.
    Vanished,
    /// The program got SIGBUS.
    BusError,
    /// The program got SIGKILL.
    #[default]
    Killed,
    /// An error says that memory ran out, in words that do not tell which.
    Unfamiliar,
    /// It looks like a death for lack of memory, and is none.
    Unrelated(Unrelated),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Indirect {
    /// cuDNN or MIOpen found no algorithm that it could run.
    Convolution,
    /// cuBLAS, cuDNN or cuSOLVER could not start, or failed without saying why.
    Library,
    /// The allocator could not ask NVML about the device's processes.
    Nvml,
    /// NCCL passed on an error of CUDA's without naming it.
    Nccl,
    XpuResources,
}

/// What killed a job for lack of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Enforcer {
    /// The kernel, as the whole machine was full.
    Machine,
    /// The kernel, at a cgroup's limit.
    Cgroup,
    /// The kernel, as reported by a container's runtime.
    Container,
    /// Kubernetes, as the node was low.
    Eviction,
    Slurm,
    Ray,
    /// Another scheduler, or a service such as systemd-oomd.
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unrelated {
    TimeLimit,
    Preempted,
    /// A pod was evicted for its use of disk.
    Disk,
    /// A GPU kernel wants more on-chip shared memory than the chip has.
    OnChipMemory,
    /// A segmentation fault or the like.
    NativeCrash,
    /// A GPU kernel read out of bounds, or failed an assertion.
    KernelFault,
    /// NCCL names an error of CUDA's that is not about memory.
    NcclCall,
    CollectiveTimeout,
    /// A rank ended with an ordinary failure's status.
    OwnError,
    /// The job outlived its memory error, and ended with another.
    LaterError,
    /// Kubernetes restarted a container that did not answer.
    FailedProbe,
    HangUp,
    /// A part of cuDNN could not be loaded.
    MissingLibrary,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    Cuda,
    Hip,
    Mps,
    Xpu,
}

/// The sizes in a message, which PyTorch has rounded to two decimals.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Figures {
    pub device: Option<u32>,
    pub requested: Option<Bytes>,
    pub capacity: Option<Bytes>,
    pub free: Option<Bytes>,
    pub allocated: Option<Bytes>,
    /// Allocated and cached together.
    pub reserved: Option<Bytes>,
    /// The part of `reserved` that private pools, as CUDA graphs have, keep in no tensor.
    pub private_pools: Option<Bytes>,
    pub expandable: Expandable,
    /// A limit that the program set.
    pub allowed: Option<Bytes>,
    /// All that this process has on the device, PyTorch's part included.
    pub this_process: Option<Bytes>,
    /// Processes named by id. In a container, this process is among them under another id.
    pub processes: Vec<(u32, Bytes)>,
    /// The longest sequence that a server was to take, and the longest that its cache can hold.
    pub tokens_wanted: Option<u64>,
    pub tokens_possible: Option<u64>,
}

/// How many ranks a job had.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorldSize {
    One,
    Many,
}

/// What a message shows of expandable segments.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Expandable {
    #[default]
    Off,
    On,
    /// The wording is from before PyTorch 2.1, which rejects the setting.
    Unavailable,
}

/// The figures in a report of a kill.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostFigures {
    /// Of the node, cgroup or container.
    pub used: Option<Bytes>,
    pub limit: Option<Bytes>,
    /// What a pod had asked to have set aside.
    pub request: Option<Bytes>,
    pub cgroup: Option<String>,
    pub victim: Option<HostProcess>,
    /// The first in the report's table of processes by size.
    pub largest: Option<HostProcess>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostProcess {
    pub id: Option<u32>,
    pub name: Option<String>,
    /// Its own memory, or all of it where the report does not give `shared`.
    pub private: Bytes,
    pub shared: Bytes,
}
