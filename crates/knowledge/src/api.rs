//! PyTorch's functions and methods, as source code names them.

type Names = &'static [&'static str];

/// Methods, functions and attributes whose result has no autograd history, whatever they are given.
#[rustfmt::skip]
pub const ENDS_HISTORY: Names = &[
    "detach", "detach_", "data", "grad", "numpy", "tolist", "argmax", "argmin", "argsort", "indices", "shape",
    "dtype", "device", "long", "int", "bool", "byte", "eq", "ne", "gt", "ge", "lt", "le", "isnan", "isinf",
    "isfinite", "any", "all", "nonzero", "bincount", "count_nonzero", "zeros_like", "ones_like", "empty_like",
    "full_like", "rand_like", "randn_like", "new_zeros", "new_ones", "new_empty", "new_full", "new_tensor",
    "tensor", "Tensor", "FloatTensor", "multinomial", "sample", "one_hot", "keys", "backward", "Parameter",
];
/// Those whose result is a plain number, truth value or string.
#[rustfmt::skip]
pub const GIVES_SCALAR: Names = &[
    "item", "size", "numel", "nelement", "dim", "ndim", "is_tensor", "allclose", "equal", "requires_grad", "len",
    "str", "repr", "format", "round", "isinstance",
];
/// Functions and methods whose result is several tensors.
#[rustfmt::skip]
pub const GIVES_TUPLE: Names = &[
    "topk", "sort", "split", "chunk", "unbind", "kthvalue", "mode", "cummax", "cummin", "aminmax", "std_mean",
    "var_mean", "meshgrid", "svd", "qr", "eig", "eigh", "slogdet", "grad", "tensor_split",
];
/// Those that give values and indices when they are given a dimension.
pub const GIVES_INDICES: Names = &["max", "min", "median", "topk", "sort"];
/// Methods that give a tensor when they are called on one.
#[rustfmt::skip]
pub const GIVES_TENSOR: Names = &[
    "mean", "sum", "std", "var", "norm", "abs", "square", "sqrt", "pow", "exp", "log", "tanh", "sigmoid", "relu",
    "softmax", "log_softmax", "clamp", "mul", "div", "add", "sub", "cpu", "cuda", "to", "float", "half", "clone",
    "view", "reshape", "flatten", "squeeze", "unsqueeze", "permute", "transpose", "contiguous",
];
/// Methods and functions that make one number of a tensor or an array, if they are given no dimension.
pub const REDUCTIONS: Names = &["mean", "sum", "std", "var", "norm", "min", "max", "median", "count_nonzero"];
/// Those that take a dimension away and give one tensor,
pub const REDUCES_DIMENSION: Names =
    &["sum", "mean", "norm", "vector_norm", "std", "var", "amax", "amin", "argmax", "argmin", "logsumexp"];
/// and those that give a few values from along it, with their indices.
pub const SELECTS_ALONG_DIMENSION: Names = &["max", "min", "median", "topk", "kthvalue"];
pub const GIVES_POSITION: Names = &["argmax", "argmin"];
/// Methods that work on each element alone.
pub const ELEMENTWISE: Names =
    &["abs", "square", "sqrt", "pow", "exp", "log", "relu", "sigmoid", "tanh", "float"];
/// Likewise, with a number or none.
pub const ARITHMETIC: Names = &["add", "sub", "mul", "div", "neg", "clamp", "clamp_min", "clamp_max"];
/// Other common methods and functions whose result shares nothing with their operands.
#[rustfmt::skip]
pub const COMPUTES: Names = &[
    "len", "clone", "copy", "cat", "stack", "concatenate", "matmul", "mm", "bmm", "spmm", "einsum", "topk", "sort",
    "argsort", "argmax", "argmin", "softmax", "normalize", "cdist", "nonzero", "tolist",
];
/// Functions of PyTorch and NumPy that factorise, solve or transform, and give new arrays.
#[rustfmt::skip]
pub const LINEAR_ALGEBRA: Names = &[
    "svd", "svdvals", "svd_lowrank", "pca_lowrank", "eig", "eigh", "eigvals", "eigvalsh", "qr", "cholesky", "inv", "inverse",
    "pinv", "pinverse", "solve", "lstsq", "det", "slogdet", "cov", "corrcoef", "fft", "rfft", "fft2", "rfft2", "stft",
];
/// Methods that return the tensor or module itself, or as good as.
pub const SAME_OBJECT: Names =
    &["to", "cuda", "cpu", "eval", "train", "half", "float", "double", "requires_grad_"];
/// Accelerate's method that returns its arguments, each wrapped.
pub const PREPARE: &str = "prepare";
/// Its methods that also keep them,
pub const PREPARERS: Names = &[PREPARE, "prepare_model", "prepare_optimizer", "prepare_data_loader"];
/// and the lists in which it does.
pub const PREPARED_LISTS: Names = &["_models", "_optimizers", "_dataloaders"];
/// Functions that return their first argument, wrapped.
pub const WRAPPERS: Names = &["compile", "DataParallel", "DistributedDataParallel", "DDP", "tqdm", "iter"];
/// Methods whose result shares its storage with the tensor or array, at least on the CPU.
#[rustfmt::skip]
pub const SHARES_STORAGE: Names =
    &["detach", "numpy", "cpu", "squeeze", "unsqueeze", "view", "t", "transpose", "permute", "narrow", "select"];
/// Those whose result shares it whenever no copy is needed.
pub const MAY_SHARE_STORAGE: Names = &["reshape", "flatten", "float"];
/// Those after which a tensor may be used through its address, with no reference to it.
pub const TAKES_ADDRESSES: Names = &["CUDAGraph", "make_graphed_callables", "data_ptr"];
/// Functions that make a tensor of a given shape.
pub const ALLOCATORS: Names =
    &["zeros", "empty", "ones", "full", "rand", "randn", "zeros_like", "empty_like"];
/// Methods that fold their first argument into the tensor.
pub const IN_PLACE: Names = &["add_", "sub_", "lerp_", "copy_"];
/// Those that fold in the product or quotient of their first two.
pub const IN_PLACE_OF_TWO: Names =
    &["addcmul_", "addcdiv_", "addmm_", "addmv_", "addr_", "addbmm_", "baddbmm_"];
/// Those that take a dimension, an index and then the value.
pub const IN_PLACE_BY_INDEX: Names =
    &["index_add_", "index_copy_", "index_reduce_", "scatter_", "scatter_add_", "scatter_reduce_"];
pub const CONCATENATORS: Names = &["cat", "concat", "concatenate", "vstack", "hstack", "append"];
/// Functions of torch, NumPy and `random` that draw random numbers.
#[rustfmt::skip]
pub const RANDOM: Names = &[
    "rand", "randn", "randint", "randperm", "rand_like", "randn_like", "bernoulli", "multinomial", "normal",
    "normal_", "uniform", "uniform_", "random", "choice", "shuffle", "permutation", "dropout",
];
/// Those that start such a generator afresh.
pub const SEEDS: Names = &["manual_seed", "seed", "default_rng", "RandomState", "Random"];
/// The function that holds both an object and its copy, whole, while it runs.
pub const DEEP_COPY: &str = "deepcopy";
/// Methods and functions that copy or convert, and do nothing else.
pub const COPIES: Names =
    &["clone", "copy", "deepcopy", "to", "float", "half", "tolist", "dict", "list", "tuple"];

/// Words in the names of layers that have no weights.
pub const WEIGHTLESS_LAYERS: Names = &["Pool", "Dropout", "Upsample", "Flatten", "Pad", "Softmax"];
/// Layers whose result is a tuple.
pub const TUPLE_LAYERS: Names = &["RNN", "GRU", "LSTM", "LSTMCell", "MultiheadAttention"];
/// What keeps a weight that it computes in one pass, for later code to read.
pub const KEEPS_COMPUTED_WEIGHTS: Names = &["weight_norm", "spectral_norm", "prune", "parametrize"];
/// Layers that switch to another kernel, with slightly other results, when gradients are off.
pub const FAST_PATH_LAYERS: Names = &["MultiheadAttention", "Transformer", "TransformerEncoderLayer", "LSTM"];

/// Layers that take the first dimension for time, unless they are given `batch_first`.
#[rustfmt::skip]
pub const SEQUENCE_LAYERS: Names = &[
    "RNN", "GRU", "LSTM", "MultiheadAttention", "Transformer", "TransformerEncoderLayer", "TransformerDecoderLayer",
];
/// Layers whose result for one sample depends on the batch, or on chance, unless they are in evaluation mode.
#[rustfmt::skip]
pub const DEPEND_ON_MODE: Names =
    &["BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "SyncBatchNorm", "Dropout", "Dropout2d", "Dropout3d", "dropout"];

/// Methods that start a backward pass, as `torch.autograd.grad` does too.
pub const BACKWARD: Names = &["backward", "manual_backward"];
/// Names that show that code wants gradients, with or without such a call.
pub const ABOUT_GRADIENTS: Names = &["requires_grad", "requires_grad_", "grad", "grad_fn"];
/// Those that show that a model is trained or differentiated, though the backward pass may be a library's.
#[rustfmt::skip]
pub const ABOUT_TRAINING: Names = &[
    "train", "fit", "optim", "optimizer", "training_step", "autograd", "jacobian", "hessian", "jacrev", "jacfwd", "vjp",
    "jvp", "attribute",
];
/// Context managers and decorators that turn gradients off.
pub const NO_GRADIENTS: Names = &["no_grad", "inference_mode"];
/// torch's own decorators for a function.
pub const DECORATORS: Names = &["no_grad", "inference_mode", "enable_grad", "autocast", "compile"];
/// Packages whose other decorators leave gradients as they are.
#[rustfmt::skip]
pub const NEUTRAL_DECORATOR_PACKAGES: Names = &[
    "torch", "hydra", "click", "typer", "gin", "pytest", "unittest", "functools", "typing", "lightning",
    "pytorch_lightning",
];

/// Packages whose functions hand their arguments' history on to their result.
pub const DIFFERENTIABLE_PACKAGES: Names = &["torch", "horovod.torch", "einops"];

/// Methods that only a module has, or is likely to be sent.
pub const MODULE_METHODS: Names =
    &["parameters", "named_parameters", "eval", "train", "load_state_dict", "register_forward_hook"];
/// Methods by which libraries' models run their layers, other than by being called.
#[rustfmt::skip]
pub const COMPUTING_METHODS: Names =
    &["forward", "forward_features", "encode_image", "encode_text", "get_image_features", "get_text_features"];
/// Words in the name of a function that is not in sight, and may train.
pub const TRAINING_WORDS: Names = &["backward", "optimi", "step", "train", "learn"];
/// Methods of tensors, modules and optimizers that a program's own classes often have too.
#[rustfmt::skip]
pub const COMMON_METHODS: Names = &[
    "to", "step", "backward", "forward", "train", "eval", "mean", "sum", "item", "size", "view", "apply",
    "zero_grad", "state_dict", "load_state_dict", "scale",
];
/// Base classes of which torch calls only special methods and [`CALLED_BY_TORCH`].
pub const PLAIN_BASES: Names = &["Module", "Dataset", "IterableDataset"];
#[rustfmt::skip]
pub const CALLED_BY_TORCH: Names =
    &["forward", "train", "_apply", "state_dict", "_load_from_state_dict", "get_extra_state", "set_extra_state"];
/// The starts of calls that put together, or read in, arrays that the program needs whole.
pub const JOINS_ARRAYS: Names = &["concatenate(", "stack(", "array(", "load("];
/// Libraries' models that come in evaluation mode, with weights that still ask for gradients.
pub const MADE_FOR_EVALUATION: Names = &["lpips.LPIPS"];
/// The usual names of the model that is trained.
pub const MODEL_NAMES: Names = &["model", "net", "network"];
/// Libraries' meters whose `update` adds its first argument to a sum, as it is.
pub const SUMMING_METERS: Names = &["timm.utils.AverageMeter", "timm.utils.metrics.AverageMeter"];
/// The usual names of a loss function.
pub const LOSS_FUNCTIONS: Names = &["criterion", "loss_fn", "loss_func", "loss_function"];
/// Where the standard library keeps what it is given: the attribute, the call that puts it there, and the method that undoes that.
pub const REGISTRATIONS: &[(&str, &str, &str)] = &[
    ("filters", "addFilter", "removeFilter"),
    ("handlers", "addHandler", "removeHandler"),
    ("function", "Timer", "cancel"),
    ("_registry", "finalize", "detach"),
];
pub const HOOK_REGISTRARS: Names = &[
    "register_forward_hook",
    "register_forward_pre_hook",
    "register_backward_hook",
    "register_full_backward_hook",
    "register_full_backward_pre_hook",
    "register_module_forward_hook",
    "register_module_forward_pre_hook",
    "register_post_accumulate_grad_hook",
    "register_hook",
    "register_module_backward_hook",
    "register_module_full_backward_hook",
    "register_step_pre_hook",
    "register_step_post_hook",
    "register_optimizer_step_pre_hook",
    "register_optimizer_step_post_hook",
];
/// The methods by which a dataset makes samples.
pub const SAMPLE_METHODS: Names = &["__getitem__", "__getitems__", "__iter__"];

/// Methods that Lightning calls for every training batch, with gradients on.
pub const TRAINING_HOOKS: Names = &["training_step", "on_train_batch_end", "on_train_batch_start"];
/// The method of transformers' Trainer that makes a batch's loss.
pub const TRAINER_LOSS: &str = "compute_loss";
/// The usual names of a reinforcement learner's environment.
pub const ENVIRONMENTS: Names = &["env", "envs", "_env", "environment"];
/// Methods that Lightning calls for every other batch, with gradients off.
#[rustfmt::skip]
pub const EVALUATION_HOOKS: Names = &[
    "validation_step", "test_step", "predict_step", "on_validation_batch_end", "on_test_batch_end",
    "on_predict_batch_end",
];
/// Those of both kinds that it calls again in every epoch.
pub const EPOCH_HOOKS: Names =
    &["training_step", "on_train_batch_end", "validation_step", "on_validation_batch_end"];
/// The hook for the end of any epoch, which Lightning 2 does not call.
pub const REMOVED_EPOCH_HOOK: &str = "on_epoch_end";
/// Methods that run once, before training.
pub const SET_UP: Names = &["__init__", "setup"];
/// How the names of its other hooks start that run with gradients off.
pub const EVALUATION_HOOK_PREFIXES: Names = &["on_validation_", "on_test_", "on_predict_"];
/// Methods whose result a framework backpropagates.
pub const RETURNS_LOSS: Names = &["training_step", "forward", "compute_loss"];
/// Other usual names of a method that makes a batch's loss.
pub const COMPUTES_LOSS: Names =
    &["__call__", "loss", "get_loss", "calc_loss", "calculate_loss", "train_step"];

/// Packages whose functions make samples' data.
pub const DATA_PACKAGES: Names = &[
    "torch",
    "torchvision",
    "torchaudio",
    "numpy",
    "PIL",
    "cv2",
    "imageio",
    "skimage",
    "librosa",
    "soundfile",
];
pub const PYPLOT: Names = &["matplotlib.pyplot", "pylab"];

/// Whether importing this makes a file part of a PyTorch program.
pub fn is_torch_package(dotted: &str) -> bool {
    dotted.starts_with("torch") || dotted.contains("lightning") || dotted.starts_with("transformers")
}

/// Whether this is of another framework whose models have an `eval` too.
pub fn is_other_framework(dotted: &str) -> bool {
    ["megengine", "paddle", "mindspore", "oneflow", "jittor", "mlx"]
        .contains(&dotted.split('.').next().unwrap_or(dotted))
}

/// Whether the class with this dotted name is an `nn.Module`.
pub fn is_module_base(dotted: &str) -> bool {
    dotted.starts_with("torch.nn.")
        || dotted.ends_with("LightningModule")
        || dotted.ends_with("PreTrainedModel")
}

pub fn is_trainer_base(dotted: &str) -> bool {
    dotted.ends_with("Trainer") && (dotted.starts_with("transformers.") || dotted.starts_with("trl."))
}

pub fn is_dataset_base(dotted: &str) -> bool {
    dotted.contains("Dataset") || dotted.starts_with("torchvision.datasets.")
}

/// Whether `from_pretrained` on the class of this name gives a model, rather than a tokenizer or a pipeline.
pub fn is_pretrained_model(class: &str) -> bool {
    (class.contains("Model") || class.contains("For")) && !class.contains("Pipeline")
}

/// Whether the function with this dotted name reads a checkpoint.
pub fn loads_checkpoint(dotted: &str) -> bool {
    (dotted.starts_with("torch.") || dotted.starts_with("safetensors."))
        && (dotted.ends_with(".load") || dotted.ends_with(".load_file"))
}

/// Whether torchmetrics' class of this name keeps its inputs, or a value for each, until it is reset.
pub fn is_collecting_metric(class: &str) -> bool {
    #[rustfmt::skip]
    const CLASSES: Names = &[
        "AUROC", "AveragePrecision", "PrecisionRecallCurve", "ROC", "EER", "LogAUC", "CalibrationError",
        "PrecisionAtFixedRecall", "RecallAtFixedPrecision", "SensitivityAtSpecificity", "SpecificityAtSensitivity",
        "MeanAveragePrecision", "SpearmanCorrCoef", "KendallRankCorrCoef", "CosineSimilarity", "CatMetric",
        "InceptionScore", "KernelInceptionDistance", "BERTScore", "ROUGEScore", "SpectralAngleMapper",
    ];
    let plain = ["Binary", "Multiclass", "Multilabel"].iter().find_map(|task| class.strip_prefix(task));
    CLASSES.contains(&plain.unwrap_or(class)) || class.starts_with("Retrieval")
}

/// Whether a class or variable with this name is a running average of what it is given.
pub fn is_meter(name: &str) -> bool {
    let name = name.to_lowercase();
    name.contains("meter") && !name.contains("parameter")
}

/// Whether this is one of torch's functions of tensors, and not a class or a utility.
pub fn gives_tensors(dotted: &str) -> bool {
    dotted.rsplit_once('.').is_some_and(|(module, name)| {
        ["torch", "torch.nn.functional", "torch.linalg", "torch.fft", "torch.special"].contains(&module)
            && (name.starts_with(char::is_lowercase) || name.ends_with("Tensor"))
    })
}

/// Calls that make a tensor, and whose positional arguments are all sizes.
pub const TAKES_SIZES: Names =
    &["zeros", "ones", "empty", "rand", "randn", "arange", "randperm", "LongTensor", "FloatTensor", "repeat"];
