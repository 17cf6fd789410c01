//! Where torch keeps things. Each pair is a module and one of its globals.

use whyoom_evidence::Allocator;

pub const TENSOR: (&str, &str) = ("torch", "Tensor");
pub const PARAMETER: (&str, &str) = ("torch.nn.parameter", "Parameter");
/// The address of a tensor's storage, without making a Python object for the storage.
pub const DATA_ADDRESS: (&str, &str) = ("torch._C", "_data_address");
/// A context in which no `__torch_function__` is called.
pub const NO_OVERRIDES: (&str, &str) = ("torch._C", "DisableTorchFunction");
/// Whether `torch.jit.trace` is recording this thread.
pub const IS_TRACING: (&str, &str) = ("torch._C", "_is_tracing");
pub const IS_PROFILING: (&str, &str) = ("torch.autograd.profiler", "_is_profiler_enabled");

/// The kinds of device whose allocators are hooked, and the one that has no memory.
pub const HOOKED_DEVICES: [&str; 2] = ["cuda", "xpu"];
pub const NO_DEVICE: &str = "meta";

/// The dicts in which an `nn.Module` keeps what its users know as attributes.
pub const MODULE_DICTS: [&str; 3] = ["_modules", "_parameters", "_buffers"];
/// The function through which an `nn.Module` is called, and its variables for the arguments.
pub const MODULE_CALL: &str = "_call_impl";
pub const MODULE_ARGUMENTS: [&str; 2] = ["args", "kwargs"];

/// In the frame that starts a process for `torch.multiprocessing.spawn`, the variable with its index.
pub fn spawned_rank_variable(frame: &whyoom_evidence::Frame) -> Option<&'static str> {
    (frame.function == "_wrap" && frame.file.ends_with("torch/multiprocessing/spawn.py")).then_some("i")
}

/// Every autograd node has this attribute, and they share no base type.
pub const NODE_EDGES: &str = "next_functions";
/// `_raw_saved_x` is what a node stores, and `_saved_x` the same unpacked.
pub const RAW_PREFIX: &str = "_raw";
/// The native halves of a tensor and its storage take about this many bytes.
pub const NATIVE_TENSOR_BYTES: usize = 320;
/// The type of the table in which a tensor keeps its hooks.
pub const HOOK_TABLE: &str = "OrderedDict";
/// The type of an optimizer's `state`, whose keys are the weights.
pub const OPTIMIZER_STATE: &str = "collections.defaultdict";

/// Which allocator for cards the environment's variables choose.
pub fn allocator(variable: impl Fn(&str) -> Option<String>) -> Allocator {
    let names = ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"];
    let is_one = |name| variable(name).is_some_and(|value| value == "1");
    let settings = names.into_iter().find_map(&variable).unwrap_or_default().replace(' ', "");
    if is_one("PYTORCH_NO_CUDA_MEMORY_CACHING") || is_one("PYTORCH_NO_HIP_MEMORY_CACHING") {
        Allocator::Uncached
    } else if settings.contains("expandable_segments:True") {
        Allocator::Expandable
    } else {
        Allocator::Caching
    }
}

/// Whether an error that torch raises in Python is what became of an allocation that failed. When no
/// workspace fits, cuDNN's and MIOpen's callers say only that they found no way to compute.
pub fn tells_of_failure(message: &str) -> bool {
    ["out of memory", "Allocation on device", "nable to find", "_ALLOC_FAILED", "bad_alloc", "AllocFailed"]
        .iter()
        .any(|words| message.contains(words))
}
/// A `StorageImpl` has its data's address, its deleter and that one's context within so many words.
pub const STORAGE_WORDS: usize = 8;
/// A sparse tensor's own indices and values are among the last six of this many words, past what every tensor has.
pub const SPARSE_WORDS: usize = 26;
