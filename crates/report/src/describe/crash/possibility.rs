//! The guesses that a log can leave.

use whyoom_diagnose::crash::Possibility::{self, *};
use whyoom_evidence::Expandable;
use whyoom_evidence::units::size;

use crate::causes::from_message::oddity;

const LISTED: &str = "; the card's own tool, such as `nvidia-smi`, lists them";

/// The cause in a few words, and what follows them: how to tell, or what to do.
pub fn words(possibility: Possibility) -> (String, &'static str) {
    let (cause, more): (&str, _) = match possibility {
        Leak => ("a leak", ", if it ran for many steps first and a smaller batch only puts the failure off"),
        Spike => {
            ("a spike", ", if it always fails at the same point: validation, or an unusually long batch")
        }
        LeakOrSpike => (
            "a leak or a spike",
            ": a leak if a smaller batch only puts the failure off, a spike if it always comes with the same batch",
        ),
        TooBig => (
            "a model or batch that is too big",
            ", which fails in the first steps; try a smaller batch or input, mixed precision or activation \
             checkpointing",
        ),
        Weights => (
            "a model whose weights do not fit",
            "; no batch size helps: load it in half precision, quantize it, offload it to the CPU (in a web UI, \
             `--lowvram`), or spread it over more devices",
        ),
        EarlierModel => {
            ("an earlier model that is still on the device", ", as after a cell or a trial is run again")
        }
        Checkpoint => (
            "a checkpoint that is loaded straight onto the device",
            ", beside the model; `map_location=\"cpu\"` (for safetensors, `device=\"cpu\"`) keeps it off",
        ),
        Saving => (
            "the copies that are made to save a checkpoint",
            "; save only the weights, or in shards, and do not gather a sharded model on one rank",
        ),
        OptimizerState => (
            "an optimizer whose state does not fit",
            ": Adam's is twice the weights, whatever the batch; train fewer weights, use an 8-bit optimizer, or \
             shard it over more devices or offload it to the CPU",
        ),
        OptimizerTemporaries => (
            "an optimizer whose state leaves no room for its temporaries",
            ", which are as large as the weights; give it `fused=True` or `foreach=False`",
        ),
        Evaluation => (
            "a spike in evaluation",
            ": it runs without `torch.no_grad()`, with a larger batch, or gathers every output on the device",
        ),
        Predictions => (
            "the predictions that Trainer collects for the whole evaluation set",
            "; set `eval_accumulation_steps`, or reduce them with `preprocess_logits_for_metrics`",
        ),
        LongGeneration => (
            "a sequence or batch that is too long to generate",
            ": attention and its cache grow with both; shorten the input, lower `max_new_tokens` or `num_beams`, or \
             quantize the model to leave them more room",
        ),
        LargeImages => (
            "a model and an image size that do not fit together",
            "; lower the resolution, the frames or the batch, decode in tiles, or offload or quantize the model (in \
             a web UI, `--lowvram`)",
        ),
        Inference => (
            "a model and an input that do not fit together",
            "; predict under `torch.no_grad()`, on fewer or smaller inputs at once, or load the model in half precision or \
             quantized",
        ),
        ScriptRunsAgain => (
            "worker processes that each run the script's top level again",
            ", and so load a copy of their own; put that work under `if __name__ == \"__main__\":`, or start fewer",
        ),
        Logits => (
            "the logits, which take batch × length × vocabulary",
            "; use a smaller batch or shorter sequences, or compute the loss in chunks",
        ),
        Attention => (
            "attention, whose scores grow with the square of the length",
            "; use shorter sequences or a smaller batch, or fused attention in half precision",
        ),
        ServerSettings => (
            "a server whose cache leaves too little for its own work",
            "; lower `gpu_memory_utilization` (in SGLang, `--mem-fraction-static`), `max_num_seqs` or \
             `max_model_len`",
        ),
        Fragmentation(bytes, expandable) => (
            &format!("fragmentation, with {} reserved and unused", size(bytes)),
            match expandable {
                Expandable::Off => {
                    "; try `expandable_segments:True`, but getting it back may only put the failure off"
                }
                Expandable::Unavailable => {
                    "; try `max_split_size_mb:128` (upgrade a PyTorch from before 1.10 first), but getting it back may only \
                     put the failure off"
                }
                Expandable::On => {
                    "; expandable segments are on already, so allocate long-lived tensors apart from large temporaries"
                }
            },
        ),
        PrivatePools(bytes) => (
            &format!("{} that private pools keep in no tensor", size(bytes)),
            "; capture fewer CUDA graphs or let them share a pool, and delete a `MemPool` that is done with",
        ),
        Native(bytes) => (
            &format!("{} that this process has outside PyTorch", size(bytes)),
            ": its context, NCCL's or Metal's buffers, or another library such as TensorFlow, JAX or ONNX Runtime",
        ),
        OtherProcesses(bytes) => (&format!("{} that other processes have", size(bytes)), LISTED),
        Overhead(bytes) => (
            &format!("{} in use outside PyTorch", size(bytes)),
            ", by contexts, a desktop or other processes; close what else uses the card",
        ),
        Unaccounted(bytes) => (
            &format!("{} that is in no tensor", size(bytes)),
            ": another process has it, or the allocator's own pool",
        ),
        Oddity(it) => (&oddity(it), ""),
        OtherProcess => ("another process that fills the device", LISTED),
        NoRoomForLibrary => {
            ("tensors and cache that leave no room for a library's own memory", "; try a smaller batch")
        }
        ContextEach => {
            ("ranks or DataLoader workers that all open the same device", ", each with a context of its own")
        }
        PinnedMemory => ("too much pinned host memory", ", which is reported in the same words"),
        SystemMemoryBehindCard => (
            "too little system memory or page file",
            ", with which Windows and WSL back the GPU's memory; on Linux, look at `ulimit -v` and a virtual GPU's quota",
        ),
        BriefProcess => ("another process that had the memory a moment before", ""),
        VirtualDevice => (
            "a device that cannot give what it reports",
            ", as in a virtual machine or on a CI runner; use the CPU there",
        ),
        RequestLimit => (
            "the driver's limit of 4 GiB on one allocation",
            "; work in smaller pieces, or try UR_L0_ENABLE_RELAXED_ALLOCATION_LIMITS=1",
        ),
        Installation => (
            "a fault in the driver, or a version mismatch between it, PyTorch and its libraries",
            ", if even the smallest batch fails on an empty device",
        ),
        MismatchedCollective => (
            "a collective that was mismatched or timed out",
            ", so that one rank took other data for a size; see that every rank makes the same calls in the same \
             order, with TORCH_DISTRIBUTED_DEBUG=DETAIL",
        ),
        Overflow => ("an overflow", ", or a negative or uninitialised value, in a computed shape"),
        LargeParent => (
            "a process that is too large to fork once more",
            ": each worker counts as a copy of it; lower `num_workers`, end old workers, or add swap or allow overcommit",
        ),
        Candidates => (
            "a search that keeps several candidates for each sequence",
            ", each with its own cache; lower `num_beams`, or turn contrastive search off with `penalty_alpha=0`",
        ),
        EvaluationResults => (
            "the results that an evaluation collects and then scores",
            "; keep less of each batch, such as fewer detections or only the predicted classes, or score in parts",
        ),
        HostLeak => ("a leak", ", if memory climbed for a long time first"),
        Workers => (
            "the DataLoader's workers",
            ", each of which copies the data set's Python objects and prefetches batches; try `num_workers=0`",
        ),
        SharedBatches(bytes) => (
            &format!("batches that pile up in shared memory ({})", size(bytes)),
            "; lower `num_workers`, `prefetch_factor` or the batch size, and `.clone()` what the loop keeps of a batch",
        ),
        LargestProcess(bytes) => (
            &format!("the node's largest process, which has {}", size(bytes)),
            "; Ray fails a task whatever its size",
        ),
        AnotherProcess { id, bytes } => (
            &format!(
                "{}, with {}, and not the one that was killed",
                id.map_or("the largest process".into(), |id| format!("process {id}")),
                size(bytes)
            ),
            "; Ray kills a recent task, whatever its size",
        ),
        OtherWorkers(bytes) => (
            &format!("the node's other workers and processes, with {} between them", size(bytes)),
            "; run fewer tasks or actors at once, and see the table in Ray's message for the largest",
        ),
        ManyTasks => (
            "too many tasks or actors on the node at once",
            "; start fewer, or have each ask for more `num_cpus` or `memory`",
        ),
        LargeRequest(bytes) => (
            &format!("this one request of {}", size(bytes)),
            "; check its shape and dtype, and work in smaller pieces",
        ),
        TooMuchData => (
            "data or a model that does not fit at once",
            ", if it fails before the first steps; load and convert samples one by one, or map the file, and keep a small dtype",
        ),
        LoadingModel => (
            "a model whose weights do not fit in host memory",
            "; load it in half precision, with `mmap=True`, or straight onto the GPU with `device_map`",
        ),
        ModelsOnHost => (
            "models and frames that are kept in host memory",
            "; use fewer or quantized models and fewer frames, and unload what the workflow is done with",
        ),
        SmallPageFile => (
            "a page file that is too small",
            ": Windows refuses once RAM and the page file are both promised; enlarge it, or close other programs",
        ),
        EachRankLoads => (
            "each rank loading its own copy of the model or data",
            ", if it fails before the first steps; load on one rank, or on the meta device",
        ),
        Offload => (
            "DeepSpeed's offload to the CPU",
            ", which keeps about 16 bytes for each parameter in host memory; offload less, or to NVMe",
        ),
        LowLimit => ("a container's or scheduler's limit that is too low for the job", "; ask for more"),
        LowRequest => (
            "a request that is too low",
            ": pods that use more than they asked for are evicted first, so raise `resources.requests.memory`",
        ),
        AddressSpace => (
            "a limit on what the system will promise",
            ": a private mapping counts in full against RAM and swap, and against `ulimit -v`; add swap, raise the \
             limit, or split the file",
        ),
        KeptBatches => (
            "tensors from workers that the program keeps",
            ", each with a descriptor; `.clone()` what you keep of each batch, or raise `ulimit -n`",
        ),
        SharedMemoryFull => (
            "a full /dev/shm",
            ", which has 64 MiB in Docker unless set; see `df -h /dev/shm`, and try `docker run --shm-size=8g`",
        ),
        TruncatedFile => ("a mapped file that was cut short or replaced", " while it was in use"),
        HostFull => ("a kill for lack of host memory", ", which leaves no message of its own"),
        NativeCrash => (
            "a crash in native code, or an error in the process that died",
            "; run the same work in one process, from a terminal, to see it",
        ),
        NotMemory => ("not memory at all", ": a person, a scheduler or a watchdog can send the same signal"),
    };
    (cause.to_owned(), more)
}
