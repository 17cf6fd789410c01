//! What an error message says, for a crash of which nothing else is left.

use crate::{Bytes, Frame};

/// The memory errors in a pasted message or a log.
#[derive(Clone, Debug, PartialEq)]
pub struct Crash {
    /// The name of the file that was read.
    pub log: String,
    /// The last error that says what went wrong.
    pub failure: Failure,
    /// The ranks that reported an error of the same kind.
    pub ranks: Vec<u32>,
    /// How many errors of that kind the log has.
    pub errors: u64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Failure {
    pub kind: FailureKind,
    /// Where in the log it is, from 1.
    pub line: u64,
    pub rank: Option<u32>,
    pub figures: Figures,
    /// Outermost first, each frame with its line of source where the log shows that.
    pub traceback: Vec<(Frame, Option<String>)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FailureKind {
    /// PyTorch's allocator could not get device memory, and said how much it wanted.
    Allocator(Backend),
    /// The driver, or a library such as cuBLAS, ran out of device memory and gave no figures.
    Driver(Backend),
    /// The system refused a request for host memory.
    Host,
    /// `/dev/shm` is full, or a worker died as it does when that is so.
    SharedMemory,
    /// CUDA was used in a DataLoader worker.
    CudaInWorker,
    /// The kernel or a scheduler says that it killed the job for lack of memory.
    OomKilled,
    /// A DataLoader worker got SIGKILL.
    WorkerKilled,
    /// The program got SIGKILL.
    #[default]
    Killed,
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
    /// The part of `allocated` in private pools, as CUDA graphs have.
    pub private_pools: Option<Bytes>,
    /// A limit that the program set.
    pub allowed: Option<Bytes>,
    /// All that this process has on the device, PyTorch's part included.
    pub this_process: Option<Bytes>,
    /// Processes named by id. In a container, this process is among them under another id.
    pub processes: Vec<(u32, Bytes)>,
}
