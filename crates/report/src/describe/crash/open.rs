//! What a log shows for certain of a failure whose cause it leaves open.

use whyoom_diagnose::MemoryId;
use whyoom_diagnose::crash::{Kill, Open, Victim};
use whyoom_evidence::units::{number, size};
use whyoom_evidence::{Enforcer, Indirect, Unrelated};

pub fn words(memory: MemoryId, open: Open) -> String {
    match open {
        Open::NoFigures => {
            format!(
                "{memory} ran out of memory. The error is the driver's or a library's, and does not say what is in use"
            )
        }
        Open::CutShort { requested } => format!(
            "{memory} had no room for {}. This is the allocator's ordinary error, without the figures that follow it",
            requested.map_or("a tensor".into(), size)
        ),
        Open::AsyncAllocator => {
            format!("{memory} ran out of memory under the cudaMallocAsync allocator, which gives no figures")
        }
        Open::OtherDevice => "the GPU or accelerator ran out of memory".into(),
        Open::Indirect(error) => indirect(error).into(),
        Open::ImpossibleSize => {
            "this is no shortage of memory: the size that was asked for is garbage".into()
        }
        Open::Full { allocated, capacity, requested } => {
            let [allocated, capacity, requested] = [allocated, capacity, requested].map(size);
            format!(
                "{memory} is full: tensors hold {allocated} of its {capacity}, and {requested} more was wanted"
            )
        }
        Open::NoOneFigure { allocated, capacity } => {
            format!(
                "{memory} ran out with tensors holding only {} of its {}",
                size(allocated),
                size(capacity)
            )
        }
        Open::Refused { free, capacity, requested } => {
            let [free, capacity, requested] = [free, capacity, requested].map(size);
            format!("{memory} is not full: the driver refused {requested} with {free} of {capacity} free")
        }
        Open::RefusedEarly { held, capacity, requested } => {
            let [held, capacity, requested] = [held, capacity, requested].map(size);
            format!("{memory} refused {requested} while PyTorch had only {held} of its {capacity}")
        }
        Open::HostFull { requested: Some(bytes) } => format!("host memory had no room for {}", size(bytes)),
        Open::HostFull { requested: None } => "host memory ran out".into(),
        Open::Unmapped { requested } => {
            format!("the system refused to map {} of a file", requested.map_or("a part".into(), size))
        }
        Open::Descriptors => "what ran out is file descriptors, not memory".into(),
        Open::OomKilled(it) => kill(it),
        Open::WorkerKilled => "a DataLoader worker was killed, as happens when host memory runs out".into(),
        Open::Killed => "the program was killed, as happens when host memory runs out".into(),
        Open::Vanished => "a process died, and the log does not say how".into(),
        Open::BusError => "the program died of a bus error (SIGBUS)".into(),
        Open::Unfamiliar { line } => format!(
            "the error on line {} speaks of a lack of memory, in words that whyoom does not know",
            number(line)
        ),
        Open::Unrelated(
            what @ (Unrelated::NativeCrash
            | Unrelated::CollectiveTimeout
            | Unrelated::OwnError
            | Unrelated::FailedProbe),
        ) => {
            format!("the log shows no shortage of memory: {}", unrelated(what))
        }
        Open::Unrelated(what @ Unrelated::LaterError) => unrelated(what).into(),
        Open::Unrelated(what) => format!("this is no shortage of memory: {}", unrelated(what)),
    }
}

fn indirect(error: Indirect) -> &'static str {
    match error {
        Indirect::Convolution => {
            "cuDNN found no way to run a convolution, which often means that the GPU had no memory left for its \
             workspace"
        }
        Indirect::Library => {
            "a CUDA library failed without saying why, which often means that the GPU was full"
        }
        Indirect::Nvml => {
            "the GPU probably ran out of memory: the allocator asks NVML for the figures of its out-of-memory \
             message, and that fails on MIG and in some containers"
        }
        Indirect::Nccl => {
            "a CUDA call failed inside NCCL, maybe for lack of GPU memory; with NCCL_DEBUG=WARN the log says which"
        }
        Indirect::XpuResources => "the XPU's driver ran out of resources, which may or may not be memory",
    }
}

fn unrelated(what: Unrelated) -> &'static str {
    match what {
        Unrelated::TimeLimit => "the scheduler ended the job at its time limit",
        Unrelated::Preempted => "the scheduler ended the job to make way for another",
        Unrelated::Disk => "Kubernetes evicted the pod as it, or its node, was low on disk",
        Unrelated::OwnError => {
            "a rank failed with an error of its own, and the launcher ended the others; look for its traceback further up"
        }
        Unrelated::LaterError => {
            "the job went on after its memory error, and ended with the other error that is last in the log"
        }
        Unrelated::FailedProbe => {
            "Kubernetes restarted the container as it failed its liveness probe; give the probe more time"
        }
        Unrelated::HangUp => {
            "the job got SIGHUP, as when its terminal closes; start it in tmux or screen, not with nohup"
        }
        Unrelated::MissingLibrary => {
            "cuDNN could not load one of its libraries; take other copies of cuDNN off LD_LIBRARY_PATH"
        }
        Unrelated::NativeCrash => "native code crashed; `python -X faulthandler` shows where",
        Unrelated::KernelFault => {
            "a GPU kernel failed, most often on an index out of range; CUDA_LAUNCH_BLOCKING=1 shows where"
        }
        Unrelated::NcclCall => {
            "a CUDA call in NCCL failed for another reason; check each rank's device and the driver, with NCCL_DEBUG=INFO"
        }
        Unrelated::CollectiveTimeout => {
            "a collective timed out, as another rank hung or died; that rank's own log says why"
        }
        Unrelated::OnChipMemory => {
            "a kernel wants more on-chip shared memory than this GPU has; use smaller blocks or fewer stages"
        }
    }
}

fn kill(kill: Kill) -> String {
    let victim = |unknown: &str| kill.victim.map_or(unknown.into(), victim);
    let limit = kill.limit.map(|bytes| format!(" of {}", size(bytes))).unwrap_or_default();
    let level = kill.used.map(|bytes| format!(", at {}{limit}", size(bytes))).unwrap_or_default();
    let what = match kill.by {
        Enforcer::Machine => {
            format!("the whole machine was full, and the kernel killed {}", victim("a process"))
        }
        Enforcer::Cgroup => format!(
            "at a cgroup's limit{limit}, not the machine's, the kernel killed {}",
            victim("a process")
        ),
        Enforcer::Container => match kill.limit {
            Some(_) => format!("the container, which has a limit{limit}, was killed for it"),
            None => "the container was killed for it".into(),
        },
        Enforcer::Eviction => {
            let request = kill.request.map(|bytes| format!(" against a request of {}", size(bytes)));
            format!(
                "Kubernetes evicted the pod from a node that was low{level}{}",
                request.unwrap_or_default()
            )
        }
        Enforcer::Slurm => format!("Slurm killed the job at its limit{limit} (`--mem`)"),
        Enforcer::Ray => {
            format!("Ray's monitor killed {} as the node was nearly full{level}", victim("a worker"))
        }
        Enforcer::Other => format!("{} was killed for it{level}", victim("the job")),
    };
    format!("host memory ran out: {what}")
}

fn victim(victim: Victim) -> String {
    let who = if victim.is_worker { "a DataLoader worker" } else { "a process" };
    match victim.shared {
        0 => format!("{who} of {}", size(victim.private)),
        shared => {
            format!("{who} with {} of private and {} of shared memory", size(victim.private), size(shared))
        }
    }
}
