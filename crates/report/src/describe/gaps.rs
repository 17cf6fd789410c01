//! What was not seen.

use whyoom_diagnose::{Diagnosis, Hidden, Note, snapshot};
use whyoom_evidence::units::size;
use whyoom_evidence::{CensusLoss, Ending, Gap};

use crate::{Names, model};

pub(super) fn gaps(diagnosis: &Diagnosis) -> Vec<model::Gap> {
    let entry = |note: &Note| match note {
        Note::Gap(gap) => {
            let memory =
                if let Hidden::Memory(memory) = Hidden::by(gap) { Some(memory.to_string()) } else { None };
            Some(model::Gap { kind: kind(gap), memory })
        }
        Note::Snapshot(snapshot::Note::NoHolders) => Some(model::Gap { kind: "no-holders", memory: None }),
        _ => None,
    };
    let mut gaps: Vec<_> = diagnosis.notes.iter().filter_map(entry).collect();
    gaps.dedup();
    gaps
}

/// Its name in the JSON.
fn kind(gap: &Gap) -> &'static str {
    match gap {
        Gap::UnknownPython => "unknown-python",
        Gap::RecorderFailed => "recorder-failed",
        Gap::TorchNotHooked => "torch-not-hooked",
        Gap::SharedMemoryNotHooked => "shared-memory-not-hooked",
        Gap::CudaNotHooked => "cuda-not-hooked",
        Gap::CudaMallocAsync => "cuda-malloc-async",
        Gap::Rocm => "rocm",
        Gap::XpuNotHooked => "xpu-not-hooked",
        Gap::OtherDevice(_) => "other-device",
        Gap::CacheSwitchedOff => "cache-switched-off",
        Gap::CardGrows { .. } => "card-grows",
        Gap::CardRefused => "card-refused",
        Gap::HostNotSeen => "host-not-seen",
        Gap::HostOnlyTotal => "host-only-total",
        Gap::CensusSkipped { .. } => "census-skipped",
        Gap::CensusLost(_) => "census-lost",
        Gap::EndedBySignal { .. } => "ended-by-signal",
        Gap::FailedAfterStop(_) => "failed-after-stop",
        Gap::NotWritten(_) => "not-written",
        Gap::NotAttached { .. } => "not-attached",
        Gap::DamagedFile(_) => "damaged-file",
        Gap::Remark(_) => "other",
    }
}

pub fn gap(gap: &Gap, names: &Names) -> String {
    let lost = |fate| format!("a census {fate}, so a holder may be missing; the program was not affected");
    match gap {
        Gap::UnknownPython => {
            "this build of Python is not known, so there are no stacks, steps or holders".into()
        }
        Gap::RecorderFailed => {
            "the recorder met an internal error or could get no more memory, and stopped; later steps are missing".into()
        }
        Gap::TorchNotHooked => {
            "this build of torch could not be hooked, so its tensors and steps were not seen".into()
        }
        Gap::SharedMemoryNotHooked => {
            "tensors in shared memory were not seen with this build of torch".into()
        }
        Gap::CudaNotHooked => {
            "this build of torch's CUDA allocator could not be hooked, so CUDA memory was not seen".into()
        }
        Gap::CudaMallocAsync => {
            "CUDA memory was not seen, because the cudaMallocAsync backend does not report it".into()
        }
        Gap::Rocm => {
            "GPU memory was not seen, because the release that recorded this did not support ROCm".into()
        }
        Gap::XpuNotHooked => {
            "this build of torch's XPU allocator could not be hooked, so XPU memory was not seen".into()
        }
        Gap::OtherDevice(kind) => {
            format!("tensors on `{kind}` devices were not seen; to see what is kept, run on the CPU")
        }
        Gap::CacheSwitchedOff => "CUDA tensors were not seen while the program had the cache switched off; \
            set PYTORCH_NO_CUDA_MEMORY_CACHING=1 instead"
            .into(),
        Gap::CardGrows { device, bytes } => format!(
            "{device} has steadily lost {} outside this process's PyTorch; `nvidia-smi` shows whether to another process",
            size(*bytes)
        ),
        Gap::CardRefused => "CUDA or one of its libraries got no memory, and why was not seen: another process may have \
            just taken the card, or the host had none left to pin"
            .into(),
        Gap::HostNotSeen => {
            "growth of host memory could not be judged, because /proc does not say what is anonymous".into()
        }
        Gap::HostOnlyTotal => {
            "this kernel gives only the total of resident memory, so `host` includes mapped files".into()
        }
        Gap::CensusSkipped { needed } => {
            format!("a census was skipped, with under {} of memory to spare", size(*needed))
        }
        Gap::CensusLost(loss) => match loss {
            CensusLoss::NoThread => "a census was lost, because no thread could be started".into(),
            CensusLoss::Rdma => {
                "no census was taken, because before Linux 5.13 a fork can corrupt memory that is registered for \
                 RDMA; set RDMAV_FORK_SAFE=1"
                    .into()
            }
            CensusLoss::NoFork(error) => {
                format!("a census was lost, because the process could not fork: {error}")
            }
            CensusLoss::Deadlocked => lost("met a lock that another thread held"),
            CensusLoss::TimedOut => lost("ran out of time"),
            CensusLoss::Killed => lost("was killed"),
            CensusLoss::Crashed => lost("crashed"),
            CensusLoss::Failed => lost("failed"),
            CensusLoss::Unfinished => "a census did not finish in time, so a holder may be missing".into(),
        },
        Gap::EndedBySignal { grace_seconds } => format!(
            "the program was still running {grace_seconds} seconds after it was to stop, so whyoom ended it by a signal"
        ),
        Gap::FailedAfterStop(ending) => {
            let how = match ending {
                Ending::Exit(status) => format!(" (exit status: {status})"),
                Ending::Signal(signal) => format!(" (signal: {signal})"),
                Ending::Stopped => String::new(),
            };
            format!("the program failed after it had been told to stop{how}")
        }
        Gap::NotWritten(error) => format!(
            "the recording could not be written: {error}; free some space, or name another folder with --output"
        ),
        Gap::NotAttached { pid, reason } => format!("process {pid} was not watched: {}", names.text(reason)),
        Gap::DamagedFile(name) => {
            format!("{} is cut short or damaged; what it lost is left out", names.file(name))
        }
        Gap::Remark(text) => names.text(text),
    }
}
