//! Hooks in PyTorch: which libraries get which, and those for CPU tensors and for errors. They run without
//! the GIL, and C++ exceptions pass through them.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};
use std::sync::atomic::Ordering;

use whyoom_evidence::{Bytes, Device, Gap, OutOfMemory};
use whyoom_interpose::{Library, Original};
use whyoom_knowledge::objects::{libraries as known, torch};

use super::{allocators, cards, workspaces};
use crate::accounts::{Allocation, BlockKind};
use crate::driver::{CUDA, HIP, XPU};
use crate::patches::redirect;
use crate::recorder::Recorder;
use crate::state::each;
use crate::{host, tasks};

static ALLOC_CPU: Original<unsafe extern "C-unwind" fn(usize) -> usize> =
    Original::new(c"_ZN3c109alloc_cpuEm");
static FREE_CPU: Original<unsafe extern "C-unwind" fn(usize)> = Original::new(c"_ZN3c108free_cpuEPv");
pub(super) static REPORT: Original<unsafe extern "C-unwind" fn(usize, i64, usize, usize, TorchDevice)> =
    Original::new(c"_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE");
static RAISE: Original<unsafe extern "C-unwind" fn(usize, *const c_char)> = Original::new(c"PyErr_SetString");

/// `c10::Device`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct TorchDevice {
    /// 0 is the CPU. A card's kind is known from the library that reports it.
    kind: i8,
    index: i8,
}

impl TorchDevice {
    #[inline(always)]
    pub fn index(self) -> u8 {
        self.index.max(0) as u8
    }
}

/// Returns what will be missing.
pub fn install() -> Vec<Gap> {
    let libraries = whyoom_interpose::libraries(|name, _| known::is_torch(name));
    let library = |name| libraries.iter().find(|library| library.name() == name);
    // SAFETY: the types are those that the symbols' names spell out, and Python's own. Each hook calls its
    // original with its own arguments. Frees go first, so that no block is seen allocated and not freed.
    let (blocks, reports, errors) = unsafe {
        (
            [FREE_CPU.replaced_by(free_cpu), ALLOC_CPU.replaced_by(alloc_cpu)],
            REPORT.replaced_by(report_mapping),
            RAISE.replaced_by(raise),
        )
    };
    let mut gaps = Vec::new();
    let mut require = |done: bool, missing: Gap| gaps.extend((!done).then_some(missing));
    let has_blocks = redirect(library(known::TORCH_CORE), blocks);
    require(has_blocks, Gap::TorchNotHooked);
    require(redirect(library(known::TORCH_CPU), [reports]) || !has_blocks, Gap::SharedMemoryNotHooked);
    cards::ERRORS_ARE_SEEN.store(redirect(library(known::TORCH_PYTHON), [errors]), Ordering::Relaxed);
    let has_own_malloc = |core: &Library| matches!(core.slots([c"posix_memalign"]), [None]);
    host::TENSORS_ARE_APART.store(library(known::TORCH_CORE).is_some_and(has_own_malloc), Ordering::Relaxed);

    let cuda = [known::TORCH_CUDA_ALLOCATOR, known::TORCH_CUDA, known::TORCH_PYTHON];
    gaps.extend(install_runtime::<CUDA>(cuda.map(library)));
    let rocm = [known::TORCH_ROCM_ALLOCATOR, known::TORCH_ROCM, known::TORCH_PYTHON];
    gaps.extend(install_runtime::<HIP>(rocm.map(library)));
    gaps.extend(library(known::TORCH_XPU_ALLOCATOR).and_then(cards::install_reports::<XPU>));
    gaps
}

fn install_runtime<const R: usize>([allocator, operators, bindings]: [Option<&Library>; 3]) -> Option<Gap> {
    let gap = cards::install::<R>(allocator?, operators, bindings);
    if let Some(operators) = operators {
        allocators::install::<R>(operators, bindings);
        // HIP's library has the same names, and there is one original for each.
        if R == CUDA {
            workspaces::install(operators);
        }
    }
    gap
}

unsafe extern "C-unwind" fn alloc_cpu(size: usize) -> usize {
    /// Dropped only if the allocation throws.
    struct Failure(Bytes);
    impl Drop for Failure {
        #[cold]
        fn drop(&mut self) {
            each(|recorder| {
                recorder.out_of_memory(OutOfMemory { requested: self.0, ..OutOfMemory::default() });
                recorder.raise_failure();
            });
            tasks::run_unlocked();
        }
    }
    let failure = Failure(size as Bytes);
    // SAFETY: the original, with its own arguments.
    let address = unsafe { ALLOC_CPU.get()(size) };
    std::mem::forget(failure);
    let block = Allocation { device: Device::Cpu, address, size: size as Bytes, kind: BlockKind::Tensor };
    if address != 0 && each(|recorder| recorder.allocate(block)) {
        tasks::run_unlocked();
    }
    address
}

unsafe extern "C-unwind" fn free_cpu(address: usize) {
    // Before the block is given back, when another thread could be handed the same address.
    each(|recorder| recorder.free(Device::Cpu, address));
    // SAFETY: the original, with its own arguments.
    unsafe { FREE_CPU.get()(address) }
}

/// Called for shared memory and mapped files.
unsafe extern "C-unwind" fn report_mapping(
    address: usize,
    change: i64,
    allocated: usize,
    reserved: usize,
    on: TorchDevice,
) {
    // SAFETY: the original, with its own arguments.
    unsafe { REPORT.get()(address, change, allocated, reserved, on) };
    let block =
        Allocation { device: Device::Cpu, address, size: change.unsigned_abs(), kind: BlockKind::Mapping };
    if on.kind == 0 && change <= 0 {
        each(|recorder| recorder.free(Device::Cpu, address));
    } else if on.kind == 0 && each(|recorder| recorder.allocate(block)) {
        tasks::run_unlocked();
    }
}

/// Every C++ exception that reaches Python comes through here, with the GIL.
unsafe extern "C-unwind" fn raise(kind: usize, message: *const c_char) {
    // SAFETY: the message is a C string.
    let text = unsafe { CStr::from_ptr(message) }.to_string_lossy();
    if torch::tells_of_failure(&text) && each(Recorder::raise_failure) {
        // SAFETY: this thread has the GIL, and no `Gil`. Setting an error may run any code, so the caller is
        // ready for other threads to run.
        unsafe { whyoom_cpython::Gil::with(|gil| gil.released(tasks::run_unlocked)) };
    }
    // SAFETY: the original, with its own arguments.
    unsafe { RAISE.get()(kind, message) }
}
