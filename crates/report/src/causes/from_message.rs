//! The causes that an error message alone can show.

use whyoom_diagnose::MemoryId;
use whyoom_diagnose::crash::{FromMessage, Oddity};
use whyoom_evidence::units::{number, size};
use whyoom_evidence::{Backend, Bytes, Expandable};
use whyoom_knowledge::frameworks::settings::process_lister;

use super::fragmentation::{POOL_ADVICE, POOL_DETAIL};
use super::{Subject, Words};

pub fn words(problem: &FromMessage, subject: &Subject) -> Words {
    let memory = subject.finding.memory;
    let words = |title, summary: &str, detail: &str, advice: &str| Words {
        title,
        summary: summary.into(),
        details: vec![detail.into()],
        advice: advice.into(),
        ..Words::default()
    };
    let wanted = |held, requested| format!("PyTorch had {} and wanted {} more", size(held), size(requested));
    match *problem {
        FromMessage::HugeRequest { requested, capacity, oddity: odd } => {
            let mut words = words(
                "too big",
                &format!("one request of {} {}", size(requested), how_huge(requested, capacity, memory)),
                "the message cannot tell whether every step asks for this much, or only an unusual one",
                "check the shapes at the line that asks: a whole data set as one batch, attention over a long \
                 sequence or an unintended broadcast; then work in smaller pieces",
            );
            words.details.extend(odd.map(oddity));
            Words { label: "asks for it".into(), ..words }
        }
        FromMessage::Limit { allowed, free, held, requested, .. } => words(
            "crowded out",
            &format!("a limit of {} was set on {memory}, which has {} free", size(allowed), size(free)),
            &wanted(held, requested),
            "raise or remove the limit: `torch.cuda.set_per_process_memory_fraction()`, or \
             `per_process_memory_fraction` in PYTORCH_ALLOC_CONF",
        ),
        FromMessage::Others { backend, bytes, capacity, held, requested, are_processes, largest } => {
            let who = if are_processes { "other processes" } else { "something other than PyTorch" };
            let more = match largest {
                Some((id, bytes)) => format!("; process {id} has {}", size(bytes)),
                None if are_processes => String::new(),
                None => "; the message cannot tell another process from a library in this one".into(),
            };
            words(
                "crowded out",
                &format!("{} of the {} of {memory} is taken by {who}", size(bytes), size(capacity)),
                &(wanted(held, requested) + &more),
                &format!(
                    "see who is there with `{}`: a notebook or an earlier run still alive, or ranks that all use \
                     this device. If that cannot be freed, use a smaller batch or model",
                    process_lister(backend)
                ),
            )
        }
        FromMessage::Native { backend, bytes, capacity, held, requested } => words(
            "native",
            &format!(
                "this process has {} of the {} of {memory} outside PyTorch's tensors",
                size(bytes),
                size(capacity)
            ),
            &wanted(held, requested),
            if backend == Backend::Mps {
                "that is Metal's workspaces and cache, which smaller inputs lower. If input shapes vary, a compiled graph \
                 is kept for each: pad inputs to a few fixed shapes, and call `torch.mps.empty_cache()` between steps"
            } else {
                "look for another library on the device in this process, such as TensorFlow, JAX, ONNX Runtime or \
                 NCCL, and limit what it takes"
            },
        ),
        FromMessage::PrivatePools { pooled, requested } => words(
            "private pool",
            &format!(
                "private pools keep {} of {memory} that no tensor uses, and {} did not fit",
                size(pooled),
                size(requested)
            ),
            POOL_DETAIL,
            POOL_ADVICE,
        ),
        FromMessage::Fragmentation { cached, requested, expandable, .. } => words(
            "fragmentation",
            &format!(
                "{} of {memory} is reserved and unused, but in pieces too small for {}",
                size(cached),
                size(requested)
            ),
            "the message cannot tell whether the program would fit for good with that memory back",
            match expandable {
                Expandable::On => {
                    "allocate long-lived tensors before, or apart from, large temporaries: expandable segments are on \
                 already, and one small block keeps a whole page mapped"
                }
                Expandable::Unavailable => {
                    "keep the allocator from splitting large blocks (from PyTorch 1.10 on), or move to PyTorch 2.1 or later, \
                 whose segments can grow"
                }
                Expandable::Off => {
                    "let the allocator grow its segments (on Linux); `empty_cache()` cannot help, since PyTorch did that \
                 before it gave up"
                }
            },
        ),
        FromMessage::KvCache { wanted, possible } => words(
            "too big",
            &match (wanted.map(number), possible.map(number)) {
                (Some(wanted), Some(possible)) => format!(
                    "the server's KV cache has room for {possible} tokens, and one sequence may have {wanted}"
                ),
                (Some(wanted), None) => {
                    format!("the server's KV cache has no room for one sequence of {wanted} tokens")
                }
                _ => "the model leaves no room for the server's KV cache".into(),
            },
            "the cache gets what the weights leave of the server's share of the card, at start-up; this is no leak",
            &match (wanted, possible) {
                (_, Some(tokens)) => {
                    format!("set `max_model_len` to {tokens} or less, or raise `gpu_memory_utilization`")
                }
                (Some(_), None) => "lower `max_model_len`, or raise `gpu_memory_utilization`".into(),
                (None, None) => {
                    "raise `gpu_memory_utilization` (in SGLang, `--mem-fraction-static`) or lower \
                    `max_model_len`; if that is not enough, quantize the model or spread it over more cards"
                        .into()
                }
            },
        ),
        FromMessage::TakenBeforeStart { taken, capacity, requested, percent } => words(
            "crowded out",
            &format!("{} of the {} of {memory} was in use before vLLM started", size(taken), size(capacity)),
            &format!(
                "it was to take {}: `gpu_memory_utilization` is a share of the whole card",
                size(requested)
            ),
            &format!(
                "free the card (`nvidia-smi` shows who has it, often an earlier engine that is still alive){}",
                match percent {
                    // No model fits in so little.
                    ..10 => String::new(),
                    _ =>
                        format!(", or set `gpu_memory_utilization` to {:.2} or less", percent as f64 / 100.0),
                }
            ),
        ),
        FromMessage::WeightsRefused => words(
            "too big",
            "the model's weights do not fit in the memory that was free",
            "the loader worked this out before it loaded them, so it is no leak",
            "see with `nvidia-smi` that nothing else is on the card; then quantize further, use more cards, or allow \
             offloading to the CPU",
        ),
        FromMessage::LoadedOntoCard => Words {
            label: "loads onto the GPU".into(),
            ..words(
                "spike",
                "`torch.load` was restoring a checkpoint onto the GPU that saved it",
                "that need not be the GPU that this program uses, and if it is, the weights are there twice",
                "pass `map_location=\"cpu\"`, and let `load_state_dict` copy the weights",
            )
        },
        FromMessage::Pinned => words(
            "crowded out",
            "pinned host memory ran out, which CUDA reports in the same words as a full GPU",
            "the system lets only a part of its memory be pinned, and WSL a small part",
            "pin less: `pin_memory=False`, or smaller buffers and fewer prefetched batches",
        ),
        FromMessage::PageFile { in_worker } => words(
            "crowded out",
            "Windows reached its commit limit: RAM and the page file are all spoken for",
            if in_worker {
                "it failed in a spawned worker, and each of those loads torch's DLLs again, which commits gigabytes"
            } else {
                "torch's DLLs in every worker, shared batches and mapped checkpoints all count, used or not"
            },
            if in_worker {
                "use fewer workers (`num_workers`), close other programs, or make the page file larger"
            } else {
                "make the page file larger, close other programs, or use fewer workers (`num_workers`)"
            },
        ),
        FromMessage::MapCount { requested } => words(
            "retained",
            &format!(
                "a mapping of only {} failed, so what ran out is the number of mappings (vm.max_map_count), not RAM",
                size(requested)
            ),
            "each tensor that comes from a worker is one mapping for as long as the program keeps it",
            "`.clone()` what you keep of each batch, or drop it",
        ),
        FromMessage::ObjectStore => words(
            "crowded out",
            "Ray's object store is full",
            "an object stays there while any reference to it, or an array read from it, is alive; `ray memory` lists them",
            "drop references when done and keep fewer tasks in flight, or raise `object_store_memory`",
        ),
        FromMessage::SharedMemory => words(
            "crowded out",
            "shared memory (/dev/shm), through which workers and ranks pass data, seems to have run out",
            "`df -h /dev/shm` shows its size, which is 64 MiB in Docker unless set; if it is large, batches that the \
             program keeps are filling it",
            "give the container more (`docker run --shm-size=8g`), or lower `num_workers` or `prefetch_factor`",
        ),
        FromMessage::CudaInWorker => Words {
            label: "runs in a worker".into(),
            ..words(
                "workers",
                "CUDA is used where data is loaded, in a forked worker or for a batch that is to be pinned",
                "starting workers with `spawn` ends the error, but gives each a context and a cache of its own",
                "return CPU tensors from the Dataset, and move each batch to the GPU in the loop",
            )
        },
    }
}

fn how_huge(requested: Bytes, capacity: Option<Bytes>, memory: MemoryId) -> String {
    match capacity {
        Some(capacity) if requested > capacity => format!("is more than all {} of {memory}", size(capacity)),
        Some(capacity) => {
            format!(
                "is {:.0}% of the {} of {memory}",
                100.0 * requested as f64 / capacity as f64,
                size(capacity)
            )
        }
        None if memory.is_card() => format!("is more than {memory} allows in one piece"),
        None => "was more than the machine could give".into(),
    }
}

pub fn oddity(oddity: Oddity) -> String {
    match oddity {
        Oddity::Spilled { allocated } => {
            format!("{} was already allocated: the driver had spilled into system memory", size(allocated))
        }
        Oddity::Refused { free } => format!(
            "{} was free, so the driver refused for another reason: a limit on one allocation, or on Windows too \
             little system memory or page file",
            size(free)
        ),
    }
}
