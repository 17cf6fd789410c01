//! Shared libraries, by file name.

/// Allocates CPU tensors.
pub const TORCH_CORE: &str = "libc10.so";
/// Maps shared memory and files.
pub const TORCH_CPU: &str = "libtorch_cpu.so";
pub const TORCH_CUDA_ALLOCATOR: &str = "libc10_cuda.so";
pub const TORCH_ROCM_ALLOCATOR: &str = "libc10_hip.so";
pub const TORCH_XPU_ALLOCATOR: &str = "libc10_xpu.so";
/// These have the graphs, the allocator of pinned memory and the pluggable one.
pub const TORCH_CUDA: &str = "libtorch_cuda.so";
pub const TORCH_ROCM: &str = "libtorch_hip.so";
pub const TORCH_PYTHON: &str = "libtorch_python.so";

pub fn is_torch(name: &str) -> bool {
    name.starts_with("libc10") || name.starts_with("libtorch")
}

/// The C library, the unwinder, the loader and whyoom itself, which all run inside malloc's hooks.
pub fn runs_inside_hooks(name: &str) -> bool {
    ["libc.so", "libgcc_s", "ld-", "_native."].iter().any(|start| name.starts_with(start))
}

/// Whether what it takes from malloc is for its callers.
pub fn allocates_for_others(name: &str) -> bool {
    name.starts_with("libstdc++") || (runs_inside_hooks(name) && !name.starts_with("ld-"))
}

/// These may register memory for RDMA without keeping it from children, and stop or warn of a fork instead.
pub fn forbids_forks(name: &str) -> bool {
    name.starts_with("libfabric.") || name.starts_with("libopen-pal.")
}

/// With any of these set, libibverbs keeps registered memory from children.
pub const FORK_SAFE_VARIABLES: [&str; 3] = ["RDMAV_FORK_SAFE", "IBV_FORK_SAFE", "FI_EFA_FORK_SAFE"];

pub fn is_numpy(name: &str) -> bool {
    name.starts_with("_multiarray_umath.")
}

pub fn is_pillow(name: &str) -> bool {
    name.starts_with("_imaging.")
}

pub fn is_ctypes(name: &str) -> bool {
    name.starts_with("_ctypes.")
}

/// What its users call it. The program itself has no file name.
pub fn usual_name(name: &str) -> &str {
    match name {
        "" => "python",
        _ if name.starts_with("libffi") => "libc (through ctypes)",
        _ => name,
    }
}

/// Whether it is the driver, or one of NVIDIA's libraries that load kernels and keep a plan for each shape.
pub fn keeps_plans(name: &str) -> bool {
    ["libcuda.", "libcudnn", "libcublas", "libcufft", "libnvrtc", "libnvJitLink"]
        .iter()
        .any(|start| name.starts_with(start))
}

/// Whether this library allocates the canvases of matplotlib's figures.
pub fn makes_canvases(name: &str) -> bool {
    name.starts_with("_backend_agg.")
}

/// The libraries for which PyTorch takes workspaces from its own allocator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Workspace {
    Blas,
    Dnn,
}

impl Workspace {
    pub fn library(self) -> &'static str {
        match self {
            Workspace::Blas => "cuBLAS",
            Workspace::Dnn => "cuDNN",
        }
    }
}
