//! Which functions make which parts of a model's memory, and which show a way of saving it to be in use.

use whyoom_evidence::Frame;

use crate::ownership::has_part;

/// What a library's function is a sign of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sign {
    Loss,
    KvCache,
    /// DDP's copy of the gradients, or ZeRO's.
    Buckets,
    /// Whole weights, put together from the ranks' shards for as long as a layer runs.
    Gathering,
    /// Gradients are summed over the ranks. This runs on autograd's thread, with no call of `backward` above it.
    Reduction,
    /// ZeRO's own part of the weights,
    Shard,
    /// and the single-precision copy that its optimizer updates.
    MasterWeights,
    Sharding,
    Compiled,
    Generation,
    Prefill,
    Autocast,
    Lora,
    SmallOptimizer,
    FusedLoss,
    OptimizerState,
    OptimizerUpdate,
    Closure,
    Transformers,
    Trainer,
    Lightning,
}

/// A part of a file's path, the start of a function's name, and what they are a sign of.
const SIGNS: &[(&str, &str, Sign)] = &[
    ("torch/nn/functional.py", "cross_entropy", Sign::Loss),
    ("transformers/loss/", "", Sign::Loss),
    ("transformers/cache_utils.py", "", Sign::KvCache),
    ("torch/nn/parallel/distributed.py", "_ddp_init_helper", Sign::Buckets),
    ("torch/nn/parallel/distributed.py", "_pre_forward", Sign::Buckets),
    ("deepspeed/runtime/zero/", "setup_buckets", Sign::Buckets),
    ("deepspeed/runtime/zero/", "_create_fp32_partitions", Sign::MasterWeights),
    ("deepspeed/runtime/zero/stage_1_and_2.py", "__init__", Sign::MasterWeights),
    ("deepspeed/runtime/zero/", "_create_fp16_partitions", Sign::Shard),
    ("deepspeed/runtime/zero/", "_setup_for_real_optimizer", Sign::Buckets),
    ("torch/distributed/fsdp/", "unshard", Sign::Gathering),
    ("torch/distributed/fsdp/", "wait_for_unshard", Sign::Gathering),
    ("deepspeed/runtime/zero/", "all_gather", Sign::Gathering),
    ("torch/distributed/fsdp/", "post_backward", Sign::Reduction),
    ("torch/distributed/fsdp/", "_post_backward_hook", Sign::Reduction),
    ("deepspeed/runtime/zero/", "reduce_ready_partitions", Sign::Reduction),
    ("deepspeed/runtime/zero/", "overlapping_partition_gradients", Sign::Reduction),
    ("deepspeed/runtime/zero/", "_prepare_fp32_grad", Sign::Reduction),
    ("torch/_inductor/", "", Sign::Compiled),
    ("torch/distributed/fsdp/", "", Sign::Sharding),
    ("deepspeed/runtime/zero/", "", Sign::Sharding),
    ("transformers/generation/utils.py", "generate", Sign::Generation),
    ("transformers/generation/utils.py", "_prefill", Sign::Prefill),
    ("torch/amp/autocast_mode.py", "decorate_autocast", Sign::Autocast),
    ("peft/tuners/", "", Sign::Lora),
    ("bitsandbytes/optim/", "", Sign::SmallOptimizer),
    ("torchao/optim/", "", Sign::SmallOptimizer),
    ("torch/optim/_adafactor.py", "", Sign::SmallOptimizer),
    ("liger_kernel/", "fused_linear_cross_entropy", Sign::FusedLoss),
    ("torch/optim/", "_init_group", Sign::OptimizerState),
    // It makes its momentum in the course of its first update.
    ("torch/optim/sgd.py", "", Sign::OptimizerState),
    ("bitsandbytes/optim/", "init_state", Sign::OptimizerState),
    ("torch/optim/", "_multi_tensor_", Sign::OptimizerUpdate),
    ("torch/optim/", "_single_tensor_", Sign::OptimizerUpdate),
    ("/loops/optimization/automatic.py", "closure", Sign::Closure),
    ("transformers/models/", "forward", Sign::Transformers),
    ("transformers/trainer.py", "", Sign::Trainer),
    ("lightning/pytorch/trainer/", "", Sign::Lightning),
    ("pytorch_lightning/trainer/", "", Sign::Lightning),
];

impl Sign {
    pub fn is_at(self, frame: &Frame) -> bool {
        let shows = |(file, function, sign): &(&str, &str, Sign)| {
            *sign == self && frame.function.starts_with(function) && has_part(&frame.file, file)
        };
        !frame.user && SIGNS.iter().any(shows)
    }

    pub fn is_in<'a>(self, frames: impl IntoIterator<Item = &'a Frame>) -> bool {
        frames.into_iter().any(|frame| self.is_at(frame))
    }
}

/// Whether a module's path is that of a language model's last layer.
pub fn makes_logits(module: &str) -> bool {
    module.ends_with("lm_head")
}

/// Whether an exception's message says that a call of CUDA's failed for another reason than memory.
pub fn is_failed_cuda_call(message: &str) -> bool {
    const WORDS: [&str; 8] = [
        "simulated gpu does not support",
        "undefined symbol: cu",
        "cuda error: unknown error",
        "not supported when calling",
        "status_not_supported",
        "cuda driver error",
        "triton error [cuda]",
        "cuda error: operation not supported",
    ];
    let message = message.to_lowercase();
    WORDS.iter().any(|words| message.contains(words))
}
