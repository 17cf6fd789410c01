//! What was not seen, and why.

use serde::{Deserialize, Serialize};

use crate::{Bytes, Device, Ending};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Gap {
    /// The interpreter's layout is not known, so there are no stacks, steps or holders.
    UnknownPython,
    /// The recorder met an internal error, and later steps are missing.
    RecorderFailed,
    /// No tensor was seen, and so no step.
    TorchNotHooked,
    SharedMemoryNotHooked,
    CudaNotHooked,
    XpuNotHooked,
    /// The recorder of format 1 saw nothing of these two.
    CudaMallocAsync,
    Rocm,
    /// There are tensors on this kind of device, whose allocator has no hooks.
    OtherDevice(String),
    /// The cache was switched off while the program ran, and blocks are no longer reported.
    CacheSwitchedOff,
    /// A card fills up outside this process's PyTorch, and it was not seen by whom.
    CardGrows {
        device: Device,
        bytes: Bytes,
    },
    /// CUDA or one of its libraries got no memory, and no card was seen to be full.
    CardRefused,
    /// The kernel does not say what is resident,
    HostNotSeen,
    /// or gives only the sum of anonymous memory and mapped files.
    HostOnlyTotal,
    /// There was less memory to spare than a census needs.
    CensusSkipped {
        needed: Bytes,
    },
    CensusLost(CensusLoss),
    /// The program went on for this long after it was to stop, and was ended by a signal.
    EndedBySignal {
        grace_seconds: u64,
    },
    /// The program failed while it was stopping.
    FailedAfterStop(Ending),
    /// The recorder could not write, as to a full disk, and stopped. With the system's own words for the error.
    NotWritten(String),
    /// `whyoom attach` could not enter one of the job's processes.
    NotAttached {
        pid: u32,
        reason: String,
    },
    /// One of the recording's files is cut short or damaged.
    DamagedFile(String),
    /// Something that arrives as text: a guard's remark, or a sentence of format 1 that has no type.
    Remark(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CensusLoss {
    NoThread,
    /// With the system's own words for the error.
    NoFork(String),
    /// A fork could have moved memory from under a network card.
    Rdma,
    /// It met a lock that another thread held at the moment of the fork.
    Deadlocked,
    TimedOut,
    Killed,
    Crashed,
    Failed,
    /// It was still running when the report was due.
    Unfinished,
}
