//! Libraries that keep a pool of a card's memory for themselves, which PyTorch cannot use.

use super::settings::Setting;

#[derive(Debug, PartialEq, Eq)]
pub struct Pool {
    pub library: &'static str,
    /// A part of the path of a file that it maps.
    pub file: &'static str,
    /// What it does, to follow its name.
    pub habit: &'static str,
    pub remedy: &'static str,
    pub setting: Option<Setting>,
}

pub static POOLS: [Pool; 4] = [
    Pool {
        library: "JAX",
        file: "/xla_cuda_plugin.so",
        habit: "takes three quarters of the card at its first operation",
        remedy: "let JAX take only what it needs, with the setting below",
        setting: Some(Setting { name: "XLA_PYTHON_CLIENT_PREALLOCATE", value: "false" }),
    },
    Pool {
        library: "TensorFlow",
        file: "/libtensorflow_framework.so",
        habit: "takes nearly all that is free once it uses the card",
        remedy: "let TensorFlow take only what it needs, with the setting below",
        setting: Some(Setting { name: "TF_FORCE_GPU_ALLOW_GROWTH", value: "true" }),
    },
    Pool {
        library: "CuPy",
        file: "/cupy/cuda/memory.",
        habit: "keeps the memory of freed arrays in a pool of its own",
        remedy: "drop CuPy's arrays once they are used, and call `cupy.get_default_memory_pool().free_all_blocks()`",
        setting: None,
    },
    Pool {
        library: "ONNX Runtime",
        file: "/libonnxruntime_providers_cuda.so",
        habit: "keeps an arena for each session",
        remedy: "delete ONNX Runtime's sessions once they are used, or give its CUDA provider a `gpu_mem_limit`",
        setting: None,
    },
];
