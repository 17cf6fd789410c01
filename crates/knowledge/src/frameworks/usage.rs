//! Signs, in a recording, of which parts of PyTorch and its neighbours a program uses.

use whyoom_evidence::{Frame, HolderPath, Holding, Link, Root, Shape};

/// Functions that a program may call, by the end of their dotted names.
pub mod calls {
    pub const AUTOCAST: &str = "autocast";
    pub const BACKWARD: &str = "backward";
    pub const MEMORY_LIMIT: &str = "set_per_process_memory_fraction";
    pub const NEW_GRAPH: &str = "CUDAGraph";
    pub const PROFILER: &str = "profile";
}

/// The package through whose modules and optimizers paths run to all sorts of things.
pub const TORCH: &str = "torch";

/// Whether a path leads into a DataLoader's batches that wait their turn, of which `prefetch_factor` allows
/// only so many.
pub fn is_prefetched(path: &HolderPath) -> bool {
    let waits = |link: &Link| matches!(link, Link::Attribute(name) if ["_data_queue", "_task_info"].contains(&&**name));
    path.links.iter().any(waits)
        || matches!(&path.root, Root::Local { function, .. } if ["_pin_memory_loop", "do_one_step"].contains(&&**function))
}

/// These take the name of a type, as a census has it.
pub fn is_tensor(type_name: &str) -> bool {
    matches!(type_name, "Tensor" | "Parameter")
}

/// Whether it is one of pandas's tables, whose insides nobody names.
pub fn is_table(type_name: &str) -> bool {
    ["DataFrame", "Series"].contains(&type_name)
}

pub fn is_array(type_name: &str) -> bool {
    type_name == "numpy.ndarray"
}

pub fn is_class(type_name: &str) -> bool {
    matches!(type_name, "type" | "ABCMeta")
}

pub fn is_autograd_node(type_name: &str) -> bool {
    type_name.contains("Backward")
}

/// Whether a container of this type may have been given a limit.
pub fn can_have_limit(type_name: &str) -> bool {
    matches!(type_name, "collections.deque" | "functools._lru_cache_wrapper")
}

pub fn is_single_precision(shape: &Shape) -> bool {
    shape.dtype == "float32"
}

/// Whether a holding is in matplotlib's table of open figures.
pub fn is_open_figure(holding: &Holding) -> bool {
    holding.path.links.contains(&Link::Attribute("figs".into()))
        && holding.types.iter().any(|name| name == "Gcf")
}

/// Whether a holding is reached through several of matplotlib's figures.
pub fn has_figures(holding: &Holding) -> bool {
    holding.types.iter().zip(&holding.counts).any(|(name, &count)| name == "Figure" && count > 1)
}

/// Whether one object of this type can grow without end.
pub fn is_buffer(type_name: &str) -> bool {
    ["_io.BytesIO", "array.array", "bytearray", "bytes", "str"].contains(&type_name)
}

pub fn is_in_adam(frame: &Frame) -> bool {
    frame.file.contains("optim/adam")
}

/// Pillow reads a file's pixels only when they are first needed.
pub fn decodes_image(frame: &Frame) -> bool {
    frame.file.contains("/PIL/") && frame.function.starts_with("load")
}

pub fn is_in_saving(frame: &Frame) -> bool {
    let saves = ["save", "save_file", "save_pretrained"].contains(&frame.function.as_str());
    saves
        && ["torch/serialization.py", "safetensors/", "transformers/", "diffusers/"]
            .iter()
            .any(|it| crate::ownership::has_part(&frame.file, it))
}

pub fn is_in_activation_checkpoint(frame: &Frame) -> bool {
    frame.file.contains("utils/checkpoint.py")
}

pub fn makes_optimizer_state(frame: &Frame) -> bool {
    frame.function == "_init_group" && !frame.user
}

/// Whether this is Python's own copy of source files, which warnings and tracebacks fill, once for each file.
pub fn is_source_cache(holding: &Holding) -> bool {
    matches!(&holding.path.root, Root::Global { module, .. } if module == "linecache")
}

/// Whether this is the thread that sends a queue's items to another process, as a worker's batches are.
pub fn feeds_queue(frame: &Frame) -> bool {
    frame.function == "_feed" && frame.file.ends_with("multiprocessing/queues.py")
}

/// Whether this is the dotted name of Lightning's class for data. It reads few attributes, and saves none.
pub fn is_data_module(base: &str) -> bool {
    base.ends_with(".LightningDataModule")
}

pub const DATA_MODULE_FIELDS: &[&str] = &["name", "trainer", "hparams"];

/// Whether Lightning calls a data module's method of this name by itself.
pub fn is_data_hook(name: &str) -> bool {
    name.starts_with("on_")
        || ["_dataloader", "state_dict"].iter().any(|end| name.ends_with(end))
        || ["setup", "prepare_data", "teardown", "transfer_batch_to_device"].contains(&name)
}
