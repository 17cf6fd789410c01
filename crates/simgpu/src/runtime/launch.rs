//! Kernels. Launching one does nothing but make the device's values unknown.

use std::ffi::c_int;

use super::call;
use crate::abi::{Handle, Out, Status, put};

/// How many blocks of any kernel a multiprocessor is said to run at once. PyTorch sizes a few small
/// buffers by it.
pub const RESIDENT_BLOCKS: c_int = 2;

/// The start of `cudaFuncAttributes`, which CUDA 12 and 13 share.
#[repr(C)]
#[derive(Default)]
struct KernelAttributes {
    static_memory: [usize; 3],
    max_threads: c_int,
    registers: c_int,
    ptx_version: c_int,
    binary_version: c_int,
    cache_mode: c_int,
    max_dynamic_shared_memory: c_int,
}

export! {
    fn __cudaPopCallConfiguration(grid: Out<[u32; 3]>, block: Out<[u32; 3]>, shared: Out<usize>, stream: Out<Handle>) -> Status {
        put(grid, [1; 3]);
        put(block, [1; 3]);
        put(shared, 0);
        put(stream, 0)
    }

    fn cudaFuncGetAttributes(out: Out<KernelAttributes>) -> Status {
        call(|machine| {
            let (major, minor) = machine.settings.capability;
            let version = (major * 10 + minor) as c_int;
            Ok(put(out, KernelAttributes {
                max_threads: 1024,
                registers: 32,
                ptx_version: version,
                binary_version: version,
                max_dynamic_shared_memory: 48 << 10,
                ..Default::default()
            }))
        })
    }

    fn cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks: Out<c_int>) -> Status {
        put(blocks, RESIDENT_BLOCKS)
    }

    fn cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks: Out<c_int>) -> Status {
        put(blocks, RESIDENT_BLOCKS)
    }
}

create!(__cudaGetKernel cudaGetKernel cudaLibraryLoadData cudaLibraryLoadFromFile cudaLibraryGetKernel);
succeed!(__cudaPushCallConfiguration cudaFuncSetAttribute cudaFuncSetCacheConfig cudaKernelSetAttributeForDevice cudaLibraryUnload);
compute!(
    __cudaLaunchKernel __cudaLaunchKernel_ptsz cudaLaunchKernel cudaLaunchKernel_ptsz cudaLaunchKernelExC
    cudaLaunchCooperativeKernel cudaGraphLaunch
);
