//! The memory of processes, as the kernel and malloc see it.

use serde::{Deserialize, Serialize};

use crate::{Bytes, StackId, Step};

/// One process's own memory at the end of a step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HostSample {
    pub step: Step,
    pub seconds: f64,
    /// Resident anonymous memory, pages shared with a parent included. So are shared anonymous mappings,
    /// apart from pinned tensors and their cache.
    pub anonymous: Bytes,
    /// The rest of the resident shared memory, files on tmpfs included.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub shared: Bytes,
    /// Resident pages of mapped files.
    pub files: Bytes,
    /// Written pages that no other process shares. Only workers measure it.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub private_dirty: Option<Bytes>,
    /// CPU tensors on the heap.
    pub tensors: Bytes,
    /// CPU tensors in shared memory or mapped files.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub mapped_tensors: Bytes,
    /// What malloc has handed out, and what it keeps free.
    pub malloc_used: Bytes,
    pub malloc_free: Bytes,
    pub descriptors: u64,
}

/// Large NumPy arrays that were made and freed within a step. No sample shows them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Temporaries {
    /// By the stack of the largest array of each step that had some.
    pub sites: Vec<TemporarySite>,
    /// How many ticks were watched for them.
    pub ticks: Step,
    /// The most that the process ever had resident.
    pub most_resident: Bytes,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TemporarySite {
    pub stack: StackId,
    /// The most that one step had at once.
    pub bytes: Bytes,
    pub ticks: Step,
    /// How many of those came straight after another.
    pub in_a_row: Step,
}

/// The whole process tree at one instant, seen from outside.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TreeSample {
    pub seconds: f64,
    /// `Pss_Anon + Pss_Shmem`, summed.
    pub bytes: Bytes,
    /// `Pss_File`, summed.
    pub files: Bytes,
    pub processes: u32,
}

/// The limit at which the kernel would kill the job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HostLimit {
    pub bytes: Bytes,
    /// Whether a cgroup sets it, rather than the size of the machine.
    pub cgroup: bool,
}

/// Memory that native code took from malloc, estimated by sampling once growth was suspected.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NativeSite {
    /// The file name of the library that called malloc.
    pub library: String,
    pub stack: StackId,
    /// Allocated since sampling began, and not freed.
    pub bytes: Bytes,
}

/// A card's memory as `nvidia-smi` shows it. `used` is that of the fullest moment that was sampled.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CardSample {
    pub name: String,
    /// Its address on the PCI bus.
    pub bus: String,
    pub total: Bytes,
    pub used: Bytes,
    /// The most that each process has had on it, by process id.
    pub processes: Vec<(u32, Bytes)>,
    /// What the job's own processes had on it at some moments: seconds into the job, process id and bytes.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub history: Vec<(f64, u32, Bytes)>,
}
