//! Errors about the machine's own memory and about DataLoader workers. They have few figures or none.

use whyoom_evidence::units::{GIB, size};
use whyoom_evidence::{Bytes, FailureKind};

use super::{Reading, certain, device};
use crate::Cause;

/// The message does not say how much the machine has, but one request of this much is most of most machines.
const HUGE_REQUEST: Bytes = 32 * GIB;

const CAUSES_OF_FULL: [&str; 3] = [
    "a leak, if memory climbed for a long time first",
    "DataLoader workers, each of which copies the data set's Python objects and prefetches batches; try `num_workers=0`",
    "data that does not fit at once, or a container's or scheduler's limit that is lower than the machine's memory",
];

pub(super) fn read(kind: FailureKind, requested: Option<Bytes>) -> Reading {
    let open = |summary: String, also: Option<&str>| Reading::Open {
        summary,
        possibilities: CAUSES_OF_FULL.into_iter().chain(also).map(String::from).collect(),
    };
    let not_memory =
        Some("not memory at all: `dmesg | grep -i 'killed process'` shows whether the kernel did it");
    match (kind, requested) {
        (FailureKind::SharedMemory, _) => certain(
            Cause::CrowdedOut,
            None,
            "shared memory (/dev/shm), through which DataLoader workers pass batches, seems to have run out"
                .into(),
            "`df -h /dev/shm` shows its size, which is 64 MiB in Docker unless set; if it is large, batches that the program keeps are filling it",
            "give the container more (`docker run --shm-size=8g`), or lower `num_workers` or `prefetch_factor`",
        ),
        (FailureKind::CudaInWorker, _) => certain(
            Cause::WorkerCuda,
            None,
            "CUDA is used where data is loaded, in a forked worker or for a batch that is to be pinned"
                .into(),
            "starting workers with `spawn` ends the error, but gives each a context and a cache of its own",
            "return CPU tensors from the Dataset, and move each batch to the GPU in the loop",
        ),
        (_, Some(bytes)) if bytes >= HUGE_REQUEST => device::huge(
            bytes,
            format!("one request of {} was more than the machine could give", size(bytes)),
        ),
        (FailureKind::Host, Some(bytes)) => open(
            format!("host memory had no room for {}. A message cannot tell what filled it", size(bytes)),
            None,
        ),
        (FailureKind::Host, None) => {
            open("host memory ran out. A message cannot tell what filled it".into(), None)
        }
        (FailureKind::OomKilled, _) => {
            open("the job was killed for lack of host memory. A log cannot tell what filled it".into(), None)
        }
        (FailureKind::WorkerKilled, _) => {
            open("a DataLoader worker was killed, as happens when host memory runs out".into(), not_memory)
        }
        _ => open("the program was killed, as happens when host memory runs out".into(), not_memory),
    }
}
