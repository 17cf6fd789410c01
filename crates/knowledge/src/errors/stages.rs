//! What a traceback shows a program to have been doing when memory ran out.

use whyoom_evidence::Frame;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Pinning,
    /// The first use of a device, which makes its context.
    StartingDevice,
    /// Ranks exchange pickled objects, after exchanging their sizes.
    ExchangingObjects,
    /// NCCL makes its buffers at a group's first collective.
    Communicating,
    /// A DataLoader's worker makes a batch.
    LoadingBatch,
    /// The process forks, as a DataLoader does for each worker.
    Forking,
    SavingCheckpoint,
    LoadingCheckpoint,
    /// Weights are being loaded, or moved to a device.
    PlacingModel,
    MakingOptimizerState,
    OptimizerStep,
    /// The same, with temporaries for all the weights at once.
    UpdatingAllWeights,
    Backward,
    /// vLLM or SGLang is at work.
    Serving,
    Generating,
    /// The same, with several candidates for each sequence.
    Searching,
    /// A data set's constructor is at work.
    BuildingDataset,
    /// A diffusion model or its decoder is at work.
    MakingImages,
    Evaluating,
    /// A model is used on its own, as for predictions, embeddings or a web request.
    Inferring,
    /// transformers' Trainer joins an evaluation's outputs.
    JoiningPredictions,
}

/// Work whose tensors grow much faster than the batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Logits,
    Attention,
}

/// Code that shows it, on one of a traceback's last lines.
const OPERATIONS: &[(Operation, &[&str])] = &[
    (
        Operation::Logits,
        &[
            "lm_head(",
            "logits.float()",
            "shift_logits",
            "logits[..., :-1",
            "logits.log_softmax",
            "softmax(logits",
        ],
    ),
    (
        Operation::Attention,
        &[
            "attn_weight",
            "attention_scores",
            "attention_probs",
            "attn_scores",
            "attn_output_weights",
            "scaled_dot_product_attention(",
            "attn.softmax(",
            "att.softmax(",
            "sim.softmax(",
            "@ k.transpose(",
            "k.transpose(-2, -1)",
            "b i d, b j d -> b i j",
        ],
    ),
];

impl Operation {
    pub fn of(last_code: &[String]) -> Option<Operation> {
        last_code.iter().find_map(|code| {
            OPERATIONS.iter().find(|(_, signs)| signs.iter().any(|sign| code.contains(sign))).map(|row| row.0)
        })
    }
}

/// A stage, a part of a file's path, and functions in it; with no functions, any. An empty path fits the
/// user's code too. The first row that fits any frame counts.
const FRAMES: &[(Stage, &str, &[&str])] = &[
    (Stage::Pinning, "torch/utils/data/_utils/pin_memory.py", &["pin_memory"]),
    (
        Stage::ExchangingObjects,
        "torch/distributed/",
        &["all_gather_object", "gather_object", "broadcast_object_list"],
    ),
    (Stage::LoadingBatch, "torch/utils/data/_utils/worker.py", &[]),
    (Stage::SavingCheckpoint, "torch/serialization.py", &["save", "_save", "_legacy_save"]),
    (Stage::SavingCheckpoint, "safetensors/torch.py", &["save", "save_file"]),
    (Stage::SavingCheckpoint, "", &["save_pretrained", "save_checkpoint", "_save_checkpoint"]),
    (Stage::SavingCheckpoint, "torch/distributed/fsdp/", &["_post_state_dict_hook", "_pre_state_dict_hook"]),
    (Stage::SavingCheckpoint, "transformers/trainer.py", &["save_model"]),
    (Stage::LoadingCheckpoint, "torch/serialization.py", &[]),
    (Stage::LoadingCheckpoint, "safetensors/torch.py", &["load", "load_file"]),
    (Stage::LoadingCheckpoint, "torch/optim/", &["load_state_dict"]),
    (Stage::StartingDevice, "torch/cuda/", &["_lazy_init", "set_device", "mem_get_info"]),
    (Stage::StartingDevice, "torch/distributed/", &["init_process_group"]),
    (Stage::PlacingModel, "torch/nn/modules/module.py", &["_apply"]),
    (
        Stage::PlacingModel,
        "",
        &["from_pretrained", "load_checkpoint_and_dispatch", "load_model", "load_models"],
    ),
    (
        Stage::PlacingModel,
        "accelerate/",
        &["load_checkpoint_in_model", "set_module_tensor_to_device", "dispatch_model"],
    ),
    (Stage::PlacingModel, "bitsandbytes/nn/", &["to", "cuda", "_quantize"]),
    (Stage::PlacingModel, "peft/", &["prepare_model_for_kbit_training", "merge_and_unload"]),
    (Stage::PlacingModel, "torch/nn/modules/", &["__init__"]),
    (Stage::PlacingModel, "deepspeed/", &["_configure_distributed_model"]),
    (Stage::PlacingModel, "transformers/", &["_load_pretrained_model", "_load_state_dict_into_meta_model"]),
    (Stage::MakingOptimizerState, "torch/optim/", &["_init_group"]),
    (Stage::UpdatingAllWeights, "torch/optim/", &["_multi_tensor_adam", "_multi_tensor_adamw"]),
    (Stage::MakingOptimizerState, "deepspeed/", &["initialize_optimizer_states", "_configure_optimizer"]),
    (Stage::OptimizerStep, "torch/optim/adam", &["adam", "adamw", "step"]),
    // Every optimizer's step runs inside these, the program's own too.
    (Stage::OptimizerStep, "torch/optim/optimizer.py", &["wrapper", "_use_grad"]),
    (Stage::OptimizerStep, "optimiz", &["step"]),
    (Stage::OptimizerStep, "deepspeed/", &["_take_model_step", "_optimizer_step"]),
    (Stage::OptimizerStep, "deepspeed/runtime/zero/", &["step"]),
    (Stage::Backward, "torch/autograd/", &["backward", "grad", "_engine_run_backward"]),
    (
        Stage::Communicating,
        "torch/distributed/distributed_c10d.py",
        &[
            "barrier",
            "all_reduce",
            "all_gather",
            "broadcast",
            "all_gather_into_tensor",
            "reduce_scatter_tensor",
        ],
    ),
    (Stage::JoiningPredictions, "transformers/", &["nested_concat", "torch_pad_and_concatenate"]),
    (Stage::BuildingDataset, "dataset.py", &["__init__"]),
    (Stage::BuildingDataset, "datasets.py", &["__init__"]),
    (Stage::Serving, "vllm/", &[]),
    (Stage::Serving, "sglang/", &[]),
    (
        Stage::Searching,
        "transformers/generation",
        &["contrastive_search", "_contrastive_search", "beam_search", "_beam_search", "beam_sample"],
    ),
    (Stage::Generating, "transformers/generation", &[]),
    (Stage::MakingImages, "diffusers/pipelines/", &["__call__"]),
    (Stage::MakingImages, "k_diffusion/sampling.py", &[]),
    (
        Stage::MakingImages,
        "",
        &[
            "decode_first_stage",
            "decode_latents",
            "ddim_sampling",
            "generate_video",
            "generate_image",
            "txt2img",
            "img2img",
        ],
    ),
    (
        Stage::Evaluating,
        "",
        &["evaluate", "evaluation_loop", "validate", "validation", "validation_step", "_evaluation_step"],
    ),
    (Stage::Evaluating, "", &["test", "test_step", "do_test", "eval", "do_eval", "run_eval", "val", "valid"]),
    (
        Stage::BuildingDataset,
        "",
        &["load_data", "load_dataset", "prepare_data", "build_dataset", "create_dataset"],
    ),
    (Stage::MakingImages, "diffusers/models/autoencoder", &[]),
    // A trainer's constructor runs no batch.
    (Stage::PlacingModel, "trainer.py", &["__init__"]),
    (Stage::PlacingModel, "torch/nn/parallel/distributed.py", &["__init__"]),
    (Stage::Inferring, "sentence_transformers/", &["encode"]),
    (Stage::Inferring, "transformers/pipelines/", &[]),
    (Stage::Inferring, "starlette/routing.py", &[]),
    (Stage::Inferring, "flask/app.py", &["dispatch_request"]),
    (Stage::Inferring, "", &["predict", "predict_step", "inference", "infer", "run_inference", "transcribe"]),
];

/// A stage, and code that shows it on the innermost line of a traceback.
const LAST_LINES: &[(Stage, &[&str])] = &[
    // A copy to the host that does not block is made into pinned memory.
    (
        Stage::Pinning,
        &["pin_memory=True", ".pin_memory(", "\"cpu\", non_blocking=True", "'cpu', non_blocking=True"],
    ),
    (Stage::Forking, &["os.fork()", "_fork_exec(", "_posixsubprocess.fork_exec("]),
    (Stage::LoadingCheckpoint, &["torch.load("]),
    // The first three are inside `Module.to` and `Module.cuda`.
    (
        Stage::PlacingModel,
        &[
            "t.to(device, dtype if",
            "lambda t: t.cuda(",
            "param_applied = fn(",
            "model.to(",
            "model.cuda(",
            "net.to(",
            "net.cuda(",
        ],
    ),
    (Stage::MakingOptimizerState, &["state['exp_avg", "state[\"exp_avg"]),
    (Stage::Backward, &[".backward(", ".run_backward(", "allow_unreachable=True"]),
];

/// A stage, and a call that shows it on any line of a traceback.
const CALLS: &[(Stage, &str)] = &[
    (Stage::SavingCheckpoint, "torch.save("),
    (Stage::PlacingModel, ".from_pretrained("),
    (Stage::PlacingModel, "**set_module_kwargs)"),
    (Stage::Generating, "model.generate("),
    (Stage::OptimizerStep, "optimizer.step()"),
    (Stage::MakingImages, "num_inference_steps="),
    (Stage::MakingImages, ").images["),
];

impl Stage {
    /// `traceback` is outermost first, each frame with its line of source.
    pub fn of(traceback: &[(Frame, Option<String>)], last_code: &[String]) -> Option<Stage> {
        // Lightning runs the whole step as a closure, inside the optimizer's.
        let closure = traceback.iter().rposition(|(frame, _)| frame.function.contains("closure"));
        let traceback = &traceback[closure.unwrap_or(0)..];
        // An offloaded model's weights are moved in every pass.
        let offload = traceback.iter().position(|(frame, _)| frame.function == "pre_forward");
        let traceback = &traceback[..offload.unwrap_or(traceback.len())];
        let last = traceback.last().map_or(last_code.first(), |(_, code)| code.as_ref());
        let last = last.map_or("", String::as_str);
        let by_line = LAST_LINES.iter().find(|(_, codes)| codes.iter().any(|code| last.contains(code)));
        let by_frame = FRAMES.iter().find(|(_, path, functions)| {
            traceback.iter().any(|(frame, _)| {
                is_in(frame, path) && (functions.is_empty() || functions.contains(&frame.function.as_str()))
            })
        });
        // A wrapper, or the end of a paste, can hide the frame of the function that a line calls.
        let codes = || traceback.iter().filter_map(|(_, code)| code.as_deref());
        let by_call = CALLS.iter().find(|(_, call)| codes().any(|code| code.contains(call)));
        // Detectors and others have such functions inside their training step too.
        let trains =
            || traceback.iter().any(|(frame, _)| frame.function.contains("train") || frame.function == "fit");
        let may_train = |stage| matches!(stage, Stage::Inferring | Stage::MakingImages);
        let by_frame = by_frame.filter(|row| !may_train(row.0) || by_call.is_none() && !trains());
        by_line.map(|row| row.0).or(by_frame.map(|row| row.0)).or(by_call.map(|row| row.0))
    }
}

pub fn is_torch_load(frame: &Frame) -> bool {
    is_in(frame, "torch/serialization.py")
}

fn is_in(frame: &Frame, path: &str) -> bool {
    crate::ownership::has_part(&frame.file, path)
}
