//! The settings with which libraries can be made to keep less.

use whyoom_evidence::{Backend, Frame, HolderPath, Link, Root};

/// An environment variable, and a value for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Setting {
    pub name: &'static str,
    pub value: &'static str,
}

/// Turns off oneDNN's cache of kernels, and the one that PyTorch keeps in front of it.
pub const NO_KERNEL_CACHE: [Setting; 2] = [
    Setting { name: "ONEDNN_PRIMITIVE_CACHE_CAPACITY", value: "0" },
    Setting { name: "LRU_CACHE_CAPACITY", value: "1" },
];

/// glibc's own threshold before it starts raising it. Fixing it keeps large blocks out of the heap.
pub const FIXED_MMAP_THRESHOLD: Setting = Setting { name: "MALLOC_MMAP_THRESHOLD_", value: "131072" };

pub fn expandable_segments(backend: Backend) -> Setting {
    Setting { name: allocator_variable(backend), value: "expandable_segments:True" }
}

/// Keeps large blocks whole, in releases that have no expandable segments.
pub fn max_split_size(backend: Backend) -> Setting {
    Setting { name: allocator_variable(backend), value: "max_split_size_mb:128" }
}

/// Every release reads these names, and only recent ones PYTORCH_ALLOC_CONF.
fn allocator_variable(backend: Backend) -> &'static str {
    match backend {
        Backend::Cuda => "PYTORCH_CUDA_ALLOC_CONF",
        Backend::Hip => "PYTORCH_HIP_ALLOC_CONF",
        Backend::Mps | Backend::Xpu => "PYTORCH_ALLOC_CONF",
    }
}

/// A library's own collection, for which it has a setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Buffer {
    TrainerPredictions,
    LightningPredictions,
    MetricState,
}

/// A package, and a function or attribute on the way to its collection; none if any will do.
const BUFFERS: [(&str, Option<&str>, Buffer); 5] = [
    ("transformers", Some("evaluation_loop"), Buffer::TrainerPredictions),
    ("transformers", Some("prediction_loop"), Buffer::TrainerPredictions),
    ("lightning", Some("_predictions"), Buffer::LightningPredictions),
    ("pytorch_lightning", Some("_predictions"), Buffer::LightningPredictions),
    ("torchmetrics", None, Buffer::MetricState),
];

impl Buffer {
    /// The collection that this stack, innermost frame first, joins or copies.
    pub fn handled_by<'a>(frames: impl IntoIterator<Item = &'a Frame>) -> Option<Buffer> {
        let is_helper = |frame: &&Frame| frame.file.ends_with("transformers/trainer_pt_utils.py");
        let mut frames = frames.into_iter().peekable();
        frames.next_if(is_helper)?;
        let caller = frames.find(|frame| !is_helper(frame))?;
        let known = BUFFERS.iter().find(|(_, name, _)| *name == Some(&caller.function));
        known.map(|(_, _, buffer)| *buffer)
    }

    /// `package` is the one whose container `path` leads to.
    pub fn of(package: &str, path: &HolderPath) -> Option<Buffer> {
        let is_on_path = |name: &str| {
            matches!(&path.root, Root::Local { function, .. } if function == name)
                || path
                    .links
                    .iter()
                    .any(|link| matches!(link, Link::Attribute(attribute) if attribute == name))
        };
        let known = BUFFERS.iter().find(|(owner, name, _)| *owner == package && name.is_none_or(is_on_path));
        known.map(|(_, _, buffer)| *buffer)
    }
}

/// The command that lists the processes on a card.
pub fn process_lister(backend: Backend) -> &'static str {
    match backend {
        Backend::Hip => "rocm-smi --showpids",
        Backend::Xpu => "xpu-smi ps",
        Backend::Cuda | Backend::Mps => "nvidia-smi",
    }
}
