//! What the rest of a log decides: the failing frames, the progress and the ranks.

use crate::{FULL, says, through};

#[test]
fn the_failing_frame_picks_the_likeliest_cause() {
    for (file, function, cause) in [
        ("torch/nn/modules/module.py", "_apply", "a model whose weights do not fit"),
        ("torch/optim/adam.py", "_init_group", "an optimizer whose state"),
        ("torch/serialization.py", "load", "a checkpoint that is loaded straight"),
        ("torch/serialization.py", "_save", "the copies that are made to save"),
        ("transformers/trainer.py", "evaluation_loop", "a spike in evaluation"),
        ("transformers/generation/utils.py", "_sample", "a sequence or batch that is too long"),
        ("vllm/worker.py", "execute_model", "a server whose cache"),
    ] {
        says(&(through("go()", file, function) + FULL), &[&format!("likeliest cause is {cause}")]);
    }
    let driver = "RuntimeError: CUDA error: out of memory";
    says(&(through("go()", "torch/cuda/__init__.py", "set_device") + driver), &["cause is another process"]);
    says(
        &(through("go()", "torch/utils/data/_utils/pin_memory.py", "pin_memory") + driver),
        &["pinned host"],
    );
    let logged =
        format!("[ERROR] failed: {FULL}\n{}", through("Auto.from_pretrained(name)", "wrap.py", "call"));
    says(&logged, &["cause is a model whose weights do not fit", "a.py:3"]);
    says(&(through("go()", "torch/serialization.py", "save") + "MemoryError"), &["to save", "!loading"]);
    let mapped = through("torch.load(f, map_location=gpu)", "torch/serialization.py", "load");
    says(&(mapped + driver), &["inconclusive", "!that saved it"]);
}

#[test]
fn progress_rules_guesses_out() {
    let after = |progress: &str, words| says(&format!("{progress}\n{FULL}"), words);
    after(
        "  0%|     | 0/500 [00:01<?, ?it/s]",
        &["cause is a model or batch that is too big", "whyoom fit", "!leak"],
    );
    after("iter 4000: loss 2.31", &["cause is a leak or a spike", "step 4,000", "!too big"]);
    after("Epoch: [3][ 10/500] Loss 0.52", &["a leak or a spike", "step 10 of epoch 3"]);
    after("Epoch 4/9\n  0%|  | 0/500 [00:01<?, ?it/s]", &["a leak or a spike", "epoch 4"]);
    says("epoch 20/90, 5000 samples\nCUDA error: out of memory", &["cause is a leak or a spike", "epoch 20"]);
    after("Epoch 0: 100%|##| 900/900\nValidation:  2%|  | 1/50", &["cause is a spike in evaluation"]);
    after("Resuming from last.pt\nEpoch 7: 61%|#| 9120/15000", &["too big", "resumed", "!likeliest"]);
    for idle in ["epochs: 90\nsave_step: 500\nstep: 300", "Fetching: 90%|#| 900/1000", "100%|##| 900/900"] {
        after(idle, &["too big", "!likeliest", "!had come"]);
    }
    says(
        "Loading checkpoint shards:  50%|# | 2/4\nKilled",
        &["cause is a model whose weights do not fit in host"],
    );
    says("step 9000 loss 0.3\nKilled", &["cause is a leak", "dmesg"]);
}

#[test]
fn a_program_that_trains_nothing_gets_advice_of_its_own() {
    says(&format!("Error occurred when executing VAEDecode:\n{FULL}"), &["image size", "!checkpointing"]);
    says(
        &format!("  0%|  | 0/20 [00:01<?, ?it/s]\n{FULL}\nComfyUI/execution.py"),
        &["image size", "!whyoom fit"],
    );
    says(
        &format!("{FULL}\n1. set --mem-fraction-static to a smaller value"),
        &["cause is a server whose cache"],
    );
}

#[test]
fn the_operation_leads_only_where_its_request_is_large() {
    let large = FULL.replace("50.00 MiB", "3.00 GiB");
    let asking = |code: &str| through(code, "torch/nn/modules/linear.py", "forward");
    says(&(asking("out = self.lm_head(x)") + &large), &["cause is the logits"]);
    says(&(asking("attn_weights = q @ k") + &large), &["cause is attention"]);
    says(&(asking("out = self.lm_head(x)") + FULL), &["!vocabulary"]);
    let wasteful = FULL.replace("15.50 GiB", "13.50 GiB").replace("90.00 MiB", "2.00 GiB");
    says(
        &(through("go()", "torch/optim/adam.py", "adam") + &wasteful),
        &["cause is an optimizer", "fragmentation"],
    );
}

#[test]
fn a_paste_without_headings_still_shows_the_operation() {
    let large = FULL.replace("50.00 MiB", "3.00 GiB");
    says(&format!("  out = F.scaled_dot_product_attention(\n{large}"), &["cause is attention"]);
    says(
        &format!("│ ❱ 9 │ probs = attention_scores.softmax(-1) │\n│ 10 │ go() │\n{large}"),
        &["cause is attention"],
    );
    says(&format!("    loss.backward()\n{FULL}"), &["in the backward pass"]);
    says("CUDA out of memory. Tried to allocate 62.00 GiB.", &["cause is this one request of 62 GiB"]);
    says("CUDA out of memory. Tried to allocate 62.00 MiB.", &["!likeliest"]);
}

#[test]
fn the_rest_of_a_log_picks_what_filled_the_host() {
    let refused =
        "RuntimeError: DefaultCPUAllocator: not enough memory: you tried to allocate 5242880 bytes.";
    let in_worker = through("go()", "torch/utils/data/_utils/worker.py", "_worker_loop");
    says(&(in_worker + refused), &["cause is the DataLoader's workers"]);
    says(
        &format!("[enforce fail at ..\\c10\\core\\alloc_cpu.cpp:72] {refused}"),
        &["page file", "!container"],
    );
    says(refused, &["!page file"]);
    let killed = |kib: u32| {
        format!(
            "Memory cgroup out of memory: Killed process 5 (python) total-vm:9kB, anon-rss:{kib}kB, file-rss:0kB"
        )
    };
    says(&killed(400_000), &["cause is a container's or scheduler's limit"]);
    says(&killed(40_000_000), &["!likeliest"]);
    says(
        "Loading checkpoint shards:  57% 4/7 [00:40<00:29]ERROR failed (exitcode: -9) local_rank: 0",
        &["weights"],
    );
}

#[test]
fn other_libraries_show_their_stage_too() {
    let in_zero = through("go()", "deepspeed/runtime/zero/stage_1_and_2.py", "step");
    says(&(in_zero + FULL), &["cause is an optimizer"]);
    let in_chat = through("go()", "text-generation-webui/modules/callbacks.py", "gentask");
    says(&(in_chat + FULL), &["too long to generate", "!checkpointing"]);
    let at_barrier = through("go()", "torch/distributed/distributed_c10d.py", "barrier");
    says(
        &(at_barrier + "RuntimeError: CUDA error: out of memory"),
        &["another process", "ranks", "!likeliest"],
    );
}

#[test]
fn progress_is_the_latest_models_and_not_the_best_steps() {
    let first = "epoch 40 step 900 loss 0.12\n";
    says(&format!("{first}{FULL}"), &["an ordinary batch fit"]);
    says(&format!("{first}epoch->  0\n{FULL}"), &["epoch 0", "!an ordinary batch fit"]);
    says(&format!("val/loss: 9.55, best iteration: 17000\n{FULL}"), &["!17,000"]);
}

#[test]
fn an_application_shows_only_what_it_mostly_does() {
    says(&format!("Error occurred when executing KSampler:\n{FULL}"), &["image size", "!it failed while"]);
    says(
        &format!("Error occurred when executing Video_LoadModel:\n{FULL}"),
        &["cause is a model whose weights"],
    );
}

#[test]
fn a_step_that_runs_as_the_optimizers_closure_is_not_the_optimizers() {
    let frame = |file: &str, function: &str| {
        format!("  File \"/site-packages/{file}\", line 9, in {function}\n    go()\n")
    };
    let step = frame("torch/optim/adam.py", "step");
    says(&format!("{step}{FULL}"), &["cause is an optimizer"]);
    let inside =
        frame("lightning/precision.py", "_wrap_closure") + &frame("torch/autograd/__init__.py", "backward");
    says(&format!("{step}{inside}{FULL}"), &["in the backward pass", "!an optimizer whose"]);
}

#[test]
fn a_paste_that_ends_in_a_traceback_shows_the_stage() {
    let after = "wandb: Waiting\nTraceback (most recent call last):\n  File \"a.py\", line 3, in fit\n    optimizer.step()\n";
    says(&format!("{FULL}\n{after}"), &["cause is an optimizer"]);
    says(&format!("{FULL}\n{after}KeyError: 3"), &["!optimizer"]);
    says(
        &format!("UserWarning: Failed to clone() tensor with name w on rank 1. {FULL}"),
        &["to save a checkpoint"],
    );
}

#[test]
fn no_cause_leads_that_the_log_does_not_speak_for() {
    let in_backward = through("loss.backward()", "torch/autograd/__init__.py", "backward");
    says(&(in_backward + "RuntimeError: CUDA error: out of memory"), &["too big", "a leak", "!likeliest"]);
    let refused = "CUDA out of memory. Tried to allocate 2.00 MiB (GPU 0; 24.00 GiB total capacity; 2.00 GiB already \
                   allocated; 20.00 GiB free; 2.00 GiB reserved in total by PyTorch)";
    says(refused, &["not full", "!likeliest"]);
    says(&format!("C:\\Users\\me> python.exe a.py\n{refused}"), &["cause is too little system memory"]);
}

#[test]
fn trainers_predictions_are_known_in_a_traceback_of_colabs() {
    let frame = "[/lib/dist-packages/transformers/trainer_pt_utils.py](https://localhost:8080/#) in nested_concat(a, b)\n\
                 ---> 88     result = a.new_full(shape, 0)\n";
    says(&format!("{frame}{FULL}"), &["cause is the predictions", "eval_accumulation_steps"]);
}

#[test]
fn a_traceback_with_the_line_breaks_of_a_web_page_is_read() {
    let log = format!("{}{FULL}", through("run()", "tool/api.py", "predict"));
    says(&log.replace('\n', "<br>"), &["cause is a model and an input"]);
}

#[test]
fn predictions_are_told_from_training() {
    let predicting = through("run()", "tool/api.py", "predict");
    says(&format!("{predicting}{FULL}"), &["cause is a model and an input", "no_grad"]);
    says(&format!("{}{FULL}", predicting.replace("<module>", "train_epoch")), &["!a model and an input"]);
}

#[test]
fn a_spawned_process_that_runs_the_script_again_is_named() {
    let frames = through("main()", "multiprocessing/spawn.py", "_fixup_main_from_path");
    says(&format!("{frames}{FULL}"), &["cause is worker processes", "__main__"]);
}

#[test]
fn one_rank_is_not_blamed_for_copies() {
    let log = "[ERROR] [launch.py:324:sigkill_handler] ['python', '-u', 'a.py', '--local_rank=0'] exits with return code = -9";
    says(log, &["!each rank", "offload"]);
    says(&log.replace("rank=0", "rank=3"), &["each rank"]);
}

#[test]
fn a_model_that_is_loading_is_known_from_less_than_a_traceback() {
    let killed = "Out of memory: Killed process 5 (python) total-vm:78521468kB, anon-rss:54398260kB";
    for log in [
        format!("  return t.to(device, dtype if t.is_floating_point() else None, non_blocking)\n{FULL}"),
        format!("{FULL}\n\nStable diffusion model failed to load"),
        format!("Loading checkpoint shards:  75%|████ ... 3/4 [00:08<\n{killed}"),
    ] {
        says(&log, &["cause is a model whose weights do not fit"]);
    }
    says(&format!("Loading checkpoint shards: 100%|████ ... 4/4 [00:08<\n{killed}"), &["!whose weights"]);
}

#[test]
fn host_memory_runs_out_at_a_fork_and_inside_another_error() {
    says("    self.pid = os.fork()\nOSError: [Errno 12] Cannot allocate memory", &["too large to fork"]);
    says(
        "_pickle.PicklingError: Can't pickle <class 'MemoryError'>: it's not the same object",
        &["host memory ran out"],
    );
}

#[test]
fn a_search_a_data_set_and_scoring_have_causes_of_their_own() {
    let searching = through("run()", "transformers/generation/utils.py", "contrastive_search");
    says(&format!("{searching}{FULL}"), &["cause is a search"]);
    says(
        &format!("{}MemoryError", through("Grid()", "grid/dataset.py", "__init__")),
        &["cause is data", "!workers"],
    );
    says("iter 2060 loss: 1.5\nAP for cat = 0.6\nKilled", &["cause is the results that an evaluation"]);
}

#[test]
fn work_that_every_step_does_is_not_taken_for_set_up() {
    let frame = |file: &str, function: &str| {
        format!("  File \"/env/site-packages/{file}\", line 9, in {function}\n    work()\n")
    };
    let offloaded = through("run()", "transformers/generation/utils.py", "generate")
        + &frame("accelerate/hooks.py", "pre_forward")
        + &frame("accelerate/utils/modeling.py", "set_module_tensor_to_device");
    says(&format!("{offloaded}{FULL}"), &["too long to generate"]);
    says(
        &format!("step 5000 loss: 0.3\n{}{FULL}", through("run()", "a/b.py", "prepare_data")),
        &["a leak or a spike"],
    );
    says("Sanity Checking DataLoader 0:   0%|   | 0/2\nKilled", &["!the results that an evaluation"]);
}

#[test]
fn an_optimizer_of_the_programs_own_is_known_by_its_step() {
    for (file, function) in [("torch/optim/optimizer.py", "wrapper"), ("lib/optimization.py", "step")] {
        says(&(through("go()", file, function) + FULL), &["cause is an optimizer whose state"]);
    }
}

#[test]
fn a_copy_to_the_host_that_does_not_block_needs_pinned_memory() {
    let log = "SUBPROCESS: File \"a.py\", line 3, in off\nSUBPROCESS: w = w.to(\"cpu\", non_blocking=True)\n\
               SUBPROCESS: RuntimeError: CUDA error: out of memory";
    says(log, &["pinned host memory ran out"]);
}

#[test]
fn a_pipeline_is_known_by_its_call_and_its_own_settings_are_named_for_a_huge_request() {
    let call = through("pipe(text, num_inference_steps=20)", "lib/blocks.py", "forward");
    says(&(call.clone() + FULL), &["cause is a model and an image size"]);
    says(&(call + &FULL.replace("50.00 MiB", "30.00 GiB")), &["too big", "lower the resolution"]);
}

#[test]
fn copies_in_each_rank_lead_only_where_the_log_shows_several() {
    let killed = |rank| {
        format!("Loading checkpoint shards:  50%|#| 2/4\nfailed (exitcode: -9) local_rank: {rank} (pid: 8)")
    };
    says(&killed(0), &["cause is a model whose weights do not fit in host memory", "each rank"]);
    says(&killed(1), &["cause is each rank loading"]);
}

#[test]
fn the_traceback_of_a_later_error_is_not_this_ones() {
    let later = through("go()", "lib/a.py", "f");
    says(&format!("{FULL}\n{later}"), &["a.py:3"]);
    says(&format!("{FULL}\n{later}AttributeError: no output"), &["!a.py:3"]);
}

#[test]
fn constructors_run_no_batch_and_a_foreach_step_has_temporaries() {
    says(
        &(through("go()", "transformers/trainer.py", "__init__") + FULL),
        &["cause is a model whose weights"],
    );
    says(
        &(through("go()", "torch/optim/adam.py", "_multi_tensor_adam") + FULL),
        &["temporaries", "fused=True"],
    );
}
