//! The names by which a loop, or a frame on the way to one, shows what it is for.

use whyoom_evidence::Frame;

use crate::ownership::has_part;

pub const EPOCH: &str = "epoch";
pub const BACKWARD: &str = "backward";
/// These hand on the items of their first argument.
pub const PROGRESS_BARS: [&str; 3] = ["tqdm", "track", "progress_bar"];
/// Calls that end a program rather than carry its work on.
pub const TIDYING: [&str; 18] = [
    "print",
    "len",
    "sum",
    "min",
    "max",
    "round",
    "float",
    "int",
    "str",
    "format",
    "item",
    "mean",
    "time",
    "perf_counter",
    "info",
    "close",
    "save",
    "exit",
];
/// Parts of the names that a program with a model can hardly do without.
const MODEL_WORDS: [&str; 9] =
    ["model", "net", "train", "fit", "backward", "loader", "predict", "pipeline", "eval"];
/// Imports, torch's own helpers, a thread's start and test runners never hold the program's main loop.
const LOOPLESS: [&str; 4] = ["/torch/", "/threading.py", "/_pytest/", "/pluggy/"];
/// These are `nn.Module`s, but prepare data or keep scores.
const NOT_MODELS: [&str; 5] = [
    "/torchvision/transforms/",
    "/torchaudio/transforms/",
    "/torchmetrics/",
    "/kornia/augmentation/",
    "/torch/nn/modules/loss.py",
];

/// The functions whose loop runs a sweep's trials one after another, each with the end of its file's path.
const SWEEPS: [(&str, &str); 2] = [
    ("_optimize_sequential", "optuna/study/_optimize.py"),
    ("launch", "hydra/_internal/core_plugins/basic_launcher.py"),
];

pub fn runs_trials(frame: &Frame) -> bool {
    SWEEPS.iter().any(|(function, file)| frame.function == *function && frame.file.ends_with(file))
}

/// Whether the text of a call is like `optimizer.step()` or `scaler.step(opt)`.
pub fn is_optimizer_step(call: &str) -> bool {
    let call = call.to_lowercase();
    call.contains(".step(") && call.contains("opt") && !call.contains("sched")
}

/// Whether a call of this, as written, is training. `model.train()` only sets a mode.
pub fn starts_training(callee: &str) -> bool {
    callee.starts_with("train")
        || [".backward", ".fit", "trainer.train"].iter().any(|end| callee.ends_with(end))
}

pub fn suggests_model(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    name == "nn" || MODEL_WORDS.iter().any(|word| name.contains(word))
}

/// Whether a file's loops are worth knowing.
pub fn may_hold_steps(frame: &Frame) -> bool {
    frame.user || !(LOOPLESS.iter().any(|part| has_part(&frame.file, part)) || frame.file.starts_with('<'))
}

/// Whether the `forward` in this frame is a model's.
pub fn is_model(forward: &Frame) -> bool {
    !NOT_MODELS.iter().any(|part| has_part(&forward.file, part))
}

/// asyncio's own loop, over the tasks that are ready.
pub fn is_event_loop(frame: &Frame) -> bool {
    frame.function == "_run_once" && frame.file.ends_with("asyncio/base_events.py")
}

/// The call through which asyncio's loop gives one task its turn.
pub fn runs_task(frame: &Frame) -> bool {
    frame.function == "_run" && frame.file.ends_with("asyncio/events.py")
}

/// The call that makes text token by token.
pub fn is_generate(frame: &Frame) -> bool {
    frame.function == "generate"
}

/// Whether a call of this name chooses a token by its scores.
pub fn picks_token(name: &str) -> bool {
    matches!(name, "argmax" | "max" | "topk" | "multinomial") || name.starts_with("sample")
}

/// These give the tokens that they are given, in another form or beside others.
pub const JOINS_TOKENS: [&str; 10] =
    ["cat", "concat", "hstack", "stack", "where", "gather", "tensor", "as_tensor", "LongTensor", "int"];

pub fn starts_thread(frame: &Frame) -> bool {
    frame.function == "_bootstrap" && frame.file.ends_with("threading.py")
}

/// `Thread.start`, in the thread that calls it.
pub fn launches_thread(frame: &Frame) -> bool {
    frame.function == "start" && frame.file.ends_with("/threading.py")
}

/// A DataLoader gathers the samples of one batch here, and then collates them.
pub fn fetches_samples(frame: &Frame) -> bool {
    frame.function == "fetch" && frame.file.ends_with("_utils/fetch.py")
}

/// Below that, a dataset makes a sample here.
pub fn makes_sample(frame: &Frame) -> bool {
    matches!(frame.function.as_str(), "__getitem__" | "__getitems__" | "__iter__" | "__next__")
}

/// A loader's sampler shuffles before a pass's first batch, and again after its last.
pub fn is_sampler(frame: &Frame) -> bool {
    frame.file.ends_with("torch/utils/data/sampler.py")
}

/// Each checkpointed region begins by saving the random generator, and so does a CUDA graph's capture.
pub fn saves_random_state(frame: &Frame) -> bool {
    frame.function == "get_rng_state" || frame.function == "capture_begin"
}

/// The frame that runs a module, and its variable that has the module.
pub const MODULE_CALL: (&str, &str) = ("_call_impl", "self");
/// The variable of a worker's loop that numbers its batches.
pub const WORKER_BATCH: &str = "idx";
