//! Hooks in the allocators that report nothing: that of pinned memory, and a pluggable one for cards. Each
//! is a `c10::Allocator`, so its `allocate` is replaced in its table of virtual functions, and each block
//! that this returns is given a deleter that tells the recorder first.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};
use std::sync::atomic::{AtomicUsize, Ordering};

use whyoom_evidence::{Allocator, Bytes, Device};
use whyoom_interpose::{Library, Original};

use super::torch::TorchDevice;
use super::{cards, workspaces};
use crate::accounts::{Allocation, BlockKind};
use crate::driver::{self, RUNTIMES};
use crate::patches::{self, redirect};
use crate::state::each;
use crate::tasks;

/// `allocate` comes after the two destructors.
const ALLOCATE: usize = 2 * size_of::<usize>();
/// A table's symbol is this far before its first function.
const TABLE_HEADER: usize = 2 * size_of::<usize>();
/// `.item()` borrows a few pinned bytes, which are no sign of a step and could never add up to much.
const SMALLEST_PINNED: usize = 256;
/// `c10::DeviceType::CUDA`, which is AMD's too.
const CUDA_TYPE: i8 = 1;

/// `c10::DataPtr`. Like that, it is returned through a hidden pointer.
#[repr(C)]
pub(super) struct DataPtr {
    address: usize,
    deleter: usize,
    context: usize,
    device: TorchDevice,
}

struct Hooked {
    allocate: Original<unsafe extern "C-unwind" fn(usize, usize) -> DataPtr>,
    /// The deleter that its blocks come with; 0 before the first.
    deleter: AtomicUsize,
    /// Where the library that has it begins and ends.
    code: [AtomicUsize; 2],
}

const PINNED: usize = 0;
const PLUGGABLE: usize = 1;
static HOOKED: [Hooked; 2] = [const {
    Hooked {
        allocate: Original::new(c"c10::Allocator::allocate"),
        deleter: AtomicUsize::new(0),
        code: [const { AtomicUsize::new(0) }; 2],
    }
}; 2];

const PLUGGABLE_TABLE: &CStr = c"_ZTVN5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocatorE";

static HOST_ALLOCATOR: Original<unsafe extern "C-unwind" fn(i8) -> *const usize> =
    Original::new(c"_ZN2at16getHostAllocatorEN3c1010DeviceTypeE");
/// Its name before torch 2.8.
static OLD_HOST_ALLOCATOR: Original<unsafe extern "C-unwind" fn() -> *const usize> =
    Original::new(c"_ZN2at4cuda23getCachingHostAllocatorEv");

type Pin = Original<unsafe extern "C-unwind" fn(*mut usize, usize, u32) -> c_int>;
static PIN: [Pin; 2] = [Original::new(c"cudaHostAlloc"), Original::new(c"hipHostMalloc")];
static UNPIN: [Original<unsafe extern "C-unwind" fn(usize) -> c_int>; 2] =
    [Original::new(c"cudaFreeHost"), Original::new(c"hipHostFree")];

/// `operators` is torch's library for CUDA or HIP. Pinned memory that is not hooked is judged as the host's.
pub fn install<const R: usize>(operators: &Library, bindings: Option<&Library>) {
    HOST_ALLOCATOR.find_in(operators);
    OLD_HOST_ALLOCATOR.find_in(operators);
    // SAFETY: each function has been found, and returns an allocator that lives for good, or null. An object
    // begins with the address of its table. Each hook has its original's type, and calls it.
    unsafe {
        let pinned = match (HOST_ALLOCATOR.is_found(), OLD_HOST_ALLOCATOR.is_found()) {
            (true, _) => HOST_ALLOCATOR.get()(CUDA_TYPE).as_ref(),
            (_, true) => OLD_HOST_ALLOCATOR.get()().as_ref(),
            _ => None,
        };
        if pinned.is_some_and(|&table| hook(operators, PINNED, table, allocate_pinned)) {
            redirect(Some(operators), [UNPIN[R].replaced_by(unpin::<R>), PIN[R].replaced_by(pin::<R>)]);
        }
        // Older releases, such as 2.4, have it among the bindings for Python.
        [Some(operators), bindings].into_iter().flatten().any(|library| {
            let table = library.resolve(PLUGGABLE_TABLE);
            table.is_some_and(|table| hook(library, PLUGGABLE, table + TABLE_HEADER, allocate_plugged::<R>))
        });
    }
}

/// # Safety
/// `table` must be that of a `c10::Allocator`, and `replacement` must call `HOOKED[which]`'s original.
unsafe fn hook(
    library: &Library,
    which: usize,
    table: usize,
    replacement: unsafe extern "C-unwind" fn(usize, usize) -> DataPtr,
) -> bool {
    let (hooked, range) = (&HOOKED[which], library.range());
    hooked.code[0].store(range.start, Ordering::Relaxed);
    hooked.code[1].store(range.end, Ordering::Relaxed);
    // SAFETY: the caller's promises.
    let patch = unsafe {
        library
            .slot_at(table + ALLOCATE)
            .and_then(|slot| hooked.allocate.replaced_by(replacement).put_in(slot))
    };
    patch.map(|patch| patches::keep([patch])).is_some()
}

/// Whether the block's deleter could be replaced, so that its end will be seen.
fn follow<const WHICH: usize>(block: &mut DataPtr) -> bool {
    let Hooked { deleter, code, .. } = &HOOKED[WHICH];
    // Another C++ library could keep the deleter and its argument the other way round.
    let is_code = (code[0].load(Ordering::Relaxed)..code[1].load(Ordering::Relaxed)).contains(&block.deleter);
    let is_usual = is_code
        && block.context != 0
        && (deleter.compare_exchange(0, block.deleter, Ordering::AcqRel, Ordering::Acquire))
            .map_or_else(|known| known == block.deleter, |_| true);
    if is_usual {
        block.deleter = delete::<WHICH> as *const () as usize;
    }
    is_usual
}

unsafe extern "C-unwind" fn delete<const WHICH: usize>(context: usize) {
    each(|recorder| recorder.free_by(context));
    // SAFETY: it is the deleter that the block came with, and gets that block's context.
    unsafe {
        let original = HOOKED[WHICH].deleter.load(Ordering::Acquire);
        std::mem::transmute::<usize, unsafe extern "C-unwind" fn(usize)>(original)(context)
    }
}

unsafe extern "C-unwind" fn allocate_pinned(allocator: usize, size: usize) -> DataPtr {
    // SAFETY: the original, with its own arguments.
    let mut made = unsafe { HOOKED[PINNED].allocate.get()(allocator, size) };
    if size >= SMALLEST_PINNED && follow::<PINNED>(&mut made) {
        let block = Allocation {
            device: Device::Pinned,
            address: made.address,
            size: size as Bytes,
            kind: BlockKind::Tensor,
        };
        let has_tasks = each(|recorder| {
            recorder.allocate_as(made.context, block);
            // Without the driver's calls, as when the memory is registered instead, it is not known.
            if recorder.accounts.pinned.bytes > 0 {
                recorder.reserve(Device::Pinned, recorder.accounts.pinned.bytes);
            }
        });
        if has_tasks {
            tasks::run_unlocked();
        }
    }
    made
}

unsafe extern "C-unwind" fn allocate_plugged<const R: usize>(allocator: usize, size: usize) -> DataPtr {
    /// Dropped only if the allocation throws.
    struct Failure<const R: usize>(Bytes);
    impl<const R: usize> Drop for Failure<R> {
        fn drop(&mut self) {
            RUNTIMES[R].card().into_iter().for_each(|index| cards::fail::<R>(index, self.0, None));
            tasks::run_unlocked();
        }
    }
    let failure = Failure::<R>(size as Bytes);
    // SAFETY: the original, with its own arguments.
    let mut made = unsafe { HOOKED[PLUGGABLE].allocate.get()(allocator, size) };
    std::mem::forget(failure);
    if made.address != 0 && follow::<PLUGGABLE>(&mut made) {
        let index = made.device.index();
        if !driver::is_measured(index) {
            cards::measure::<R>(index, Allocator::Pluggable, None);
        }
        let block = Allocation {
            device: Device::Cuda(index),
            address: made.address,
            size: size as Bytes,
            kind: workspaces::kind_of_block(),
        };
        if each(|recorder| recorder.allocate_as(made.context, block)) {
            tasks::run_unlocked();
        }
    } else if made.address != 0 {
        each(|recorder| recorder.add_gap(whyoom_evidence::Gap::CudaNotHooked));
    }
    made
}

unsafe extern "C-unwind" fn pin<const R: usize>(place: *mut usize, size: usize, flags: u32) -> c_int {
    // SAFETY: the original, with its own arguments.
    let status = unsafe { PIN[R].get()(place, size, flags) };
    if status == 0 {
        // SAFETY: on success it has written the address.
        let address = unsafe { *place };
        each(|recorder| recorder.accounts.pinned.add(address, size as Bytes));
    }
    status
}

unsafe extern "C-unwind" fn unpin<const R: usize>(address: usize) -> c_int {
    each(|recorder| recorder.accounts.pinned.remove(address));
    // SAFETY: the original, with its own arguments.
    unsafe { UNPIN[R].get()(address) }
}
