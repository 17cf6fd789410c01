//! Hooks in the allocators of cards, and in their calls to the driver. Most run under the allocator's
//! mutex. `R` says whose they are: CUDA's, HIP's or XPU's.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};

use whyoom_evidence::{Allocator, Bytes, Device, Gap, OutOfMemory};
use whyoom_interpose::{Library, Original};
use whyoom_knowledge::objects::torch;

use super::torch::{REPORT, TorchDevice};
use super::workspaces;
use crate::accounts::{Allocation, DriverCall};
use crate::driver::{self, CUDA, RUNTIMES, Stream};
use crate::patches::redirect;
use crate::recorder::{Event, Recorder};
use crate::state::each;
use crate::{card_lines, tasks};

/// `cudaErrorMemoryAllocation`.
const OUT_OF_MEMORY: c_int = 2;

/// Whether the errors that torch raises in Python are seen. If not, every failure is taken to be raised.
pub static ERRORS_ARE_SEEN: AtomicBool = AtomicBool::new(false);

static REPORT_FAILURE: Original<unsafe extern "C-unwind" fn(i64, usize, usize, TorchDevice)> =
    Original::new(c"_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE");

struct Calls {
    malloc: Original<unsafe extern "C-unwind" fn(*mut usize, usize) -> c_int>,
    free: Original<unsafe extern "C-unwind" fn(usize) -> c_int>,
    malloc_async: Original<unsafe extern "C-unwind" fn(*mut usize, usize, usize) -> c_int>,
    free_async: Original<unsafe extern "C-unwind" fn(usize, usize) -> c_int>,
    map: Original<unsafe extern "C-unwind" fn(usize, usize, usize, u64, u64) -> c_int>,
    unmap: Original<unsafe extern "C-unwind" fn(usize, usize) -> c_int>,
    begin_capture: Original<unsafe extern "C-unwind" fn(usize, c_int) -> c_int>,
    end_capture: Original<unsafe extern "C-unwind" fn(usize, usize) -> c_int>,
    new_stream: Original<unsafe extern "C-unwind" fn(c_int, i8) -> Stream>,
    replay: Original<unsafe extern "C-unwind" fn(usize, usize) -> c_int>,
}

static CALLS: [Calls; 2] = [
    Calls {
        malloc: Original::new(c"cudaMalloc"),
        free: Original::new(c"cudaFree"),
        malloc_async: Original::new(c"cudaMallocAsync"),
        free_async: Original::new(c"cudaFreeAsync"),
        map: Original::new(c"cuMemMap"),
        unmap: Original::new(c"cuMemUnmap"),
        begin_capture: Original::new(c"cudaStreamBeginCapture"),
        end_capture: Original::new(c"cudaStreamEndCapture"),
        new_stream: Original::new(c"_ZN3c104cuda17getStreamFromPoolEia"),
        replay: Original::new(c"cudaGraphLaunch"),
    },
    Calls {
        malloc: Original::new(c"hipMalloc"),
        free: Original::new(c"hipFree"),
        malloc_async: Original::new(c"hipMallocAsync"),
        free_async: Original::new(c"hipFreeAsync"),
        map: Original::new(c"hipMemMap"),
        unmap: Original::new(c"hipMemUnmap"),
        begin_capture: Original::new(c"hipStreamBeginCapture"),
        end_capture: Original::new(c"hipStreamEndCapture"),
        new_stream: Original::new(c"_ZN3c103hip17getStreamFromPoolEia"),
        replay: Original::new(c"hipGraphLaunch"),
    },
];

/// How torch finds the driver's functions, when it first needs one.
static FIND_FUNCTION: Original<
    unsafe extern "C-unwind" fn(*const c_char, *mut usize, u32, u64, usize) -> c_int,
> = Original::new(c"cudaGetDriverEntryPointByVersion");

/// PyTorch reads these settings by its first allocation on a card, and so does whatever first asks for this.
static ALLOCATOR: LazyLock<Allocator> = LazyLock::new(|| torch::allocator(|name| std::env::var(name).ok()));

/// Hooks what an allocator tells the profiler. Returns what will be missing.
pub fn install_reports<const R: usize>(allocator: &Library) -> Option<Gap> {
    // SAFETY: the types are those that the symbols' names spell out, and each hook calls its original.
    let (reports, failures) =
        unsafe { (REPORT.replaced_by(report::<R>), REPORT_FAILURE.replaced_by(report_failure::<R>)) };
    let is_hooked = redirect(Some(allocator), [reports]);
    // XPU's allocator has not always reported its failures.
    redirect(Some(allocator), [failures]);
    (!is_hooked).then_some(if R == driver::XPU { Gap::XpuNotHooked } else { Gap::CudaNotHooked })
}

/// Hooks the calls to CUDA or HIP. `operators` is the library that has graphs, and `bindings` that for Python.
pub fn install<const R: usize>(
    allocator: &Library,
    operators: Option<&Library>,
    bindings: Option<&Library>,
) -> Option<Gap> {
    let calls = &CALLS[R];
    RUNTIMES[R].find_in(allocator);
    // SAFETY: the types are CUDA's own, and each hook calls its original with its own arguments. Frees go
    // first, so that nothing is seen allocated and not freed.
    unsafe {
        let allocator = Some(allocator);
        redirect(allocator, [calls.free.replaced_by(free::<R>), calls.malloc.replaced_by(malloc::<R>)]);
        let (free, malloc) = (free_async::<R>, malloc_async::<R>);
        redirect(allocator, [calls.free_async.replaced_by(free), calls.malloc_async.replaced_by(malloc)]);
        match R {
            CUDA => redirect(allocator, [FIND_FUNCTION.replaced_by(find_function)]),
            _ => redirect(allocator, [calls.unmap.replaced_by(unmap::<R>), calls.map.replaced_by(map::<R>)]),
        };
        let (end, begin) = (end_capture::<R>, begin_capture::<R>);
        redirect(operators, [calls.end_capture.replaced_by(end), calls.begin_capture.replaced_by(begin)]);
        for library in [allocator, bindings] {
            redirect(library, [calls.new_stream.replaced_by(new_stream::<R>)]);
        }
        redirect(operators, [calls.replay.replaced_by(replay::<R>)]);
    }
    install_reports::<R>(allocator)
}

/// Called for each block of the caching allocator.
unsafe extern "C-unwind" fn report<const R: usize>(
    address: usize,
    change: i64,
    allocated: usize,
    reserved: usize,
    on: TorchDevice,
) {
    // SAFETY: the original, with its own arguments.
    unsafe { REPORT.get()(address, change, allocated, reserved, on) };
    let (device, reserved) = (card::<R>(on.index()), reserved as Bytes);
    if change > 0 && !driver::is_measured(on.index()) {
        // It is the caching allocator that reports, whatever the settings say of others.
        let allocator = Some(*ALLOCATOR).filter(|it| *it == Allocator::Expandable).unwrap_or_default();
        measure::<R>(on.index(), allocator, Some(reserved));
    }
    let has_tasks = each(|recorder| {
        if change > 0 {
            recorder.allocate(Allocation {
                device,
                address,
                size: change.unsigned_abs(),
                kind: workspaces::kind_of_block(),
            });
        } else {
            recorder.free(device, address);
        }
        recorder.reserve(device, reserved);
    });
    if has_tasks && change > 0 {
        tasks::run_in_allocator();
    }
}

#[inline(always)]
fn card<const R: usize>(index: u8) -> Device {
    if R == driver::XPU { Device::Xpu(index) } else { Device::Cuda(index) }
}

/// Asks the driver about a card that has just been allocated on, and so is current and has a context.
#[cold]
pub(super) fn measure<const R: usize>(index: u8, allocator: Allocator, reserved: Option<Bytes>) {
    if driver::is_capturing() {
        return;
    }
    driver::note_measured(index);
    let (device, runtime) = (card::<R>(index), RUNTIMES.get(R).filter(|it| it.card() == Some(index)));
    let (memory, bus) = (runtime.and_then(|it| it.memory()), runtime.and_then(|it| it.bus(index)));
    // Where the card shares the host's memory, even the file cache would count as outside PyTorch.
    let reserved = reserved.filter(|_| runtime.is_some_and(|it| !it.is_integrated(index)));
    let outside = memory.zip(reserved).map(|((free, total), reserved)| total.saturating_sub(free + reserved));
    let is_suspect = std::cell::Cell::new(false);
    each(|recorder| {
        let step = recorder.step().saturating_sub(1);
        let known = &mut recorder.accounts.ledger(device).memory;
        (known.capacity, known.bus) = (memory.map(|(_, total)| total), bus.clone());
        known.allocator = known.allocator.max(allocator);
        if outside.is_some_and(|bytes| recorder.accounts.outside.add(device, step, bytes)) {
            is_suspect.set(true);
        }
    });
    if is_suspect.get() {
        card_lines::watch_soon(R, index);
    }
}

unsafe extern "C-unwind" fn report_failure<const R: usize>(
    requested: i64,
    allocated: usize,
    reserved: usize,
    on: TorchDevice,
) {
    // SAFETY: the original, with its own arguments.
    unsafe { REPORT_FAILURE.get()(requested, allocated, reserved, on) };
    fail::<R>(on.index(), requested.unsigned_abs(), Some(reserved as Bytes));
    tasks::run_in_allocator();
}

/// PyTorch asks the driver the same for its message.
#[cold]
pub(super) fn fail<const R: usize>(index: u8, requested: Bytes, reserved: Option<Bytes>) {
    let (device, (free, capacity)) = (card::<R>(index), RUNTIMES.get(R).and_then(|it| it.memory()).unzip());
    let failure = OutOfMemory { device, requested, capacity, free, reserved, ..OutOfMemory::default() };
    each(|recorder| recorder.out_of_memory(failure.clone()));
    if !ERRORS_ARE_SEEN.load(Ordering::Relaxed) {
        each(Recorder::raise_failure);
    }
}

fn tell(call: DriverCall) {
    each(|recorder| recorder.take_in(Event::Driver(call)));
}

/// Takes in the outcome of an allocation that goes straight to the driver.
fn allocate_directly<const R: usize>(allocator: Allocator, status: c_int, address: usize, size: usize) {
    let Some(index) = RUNTIMES[R].card() else { return };
    let reserved = (allocator == Allocator::Async).then(|| RUNTIMES[R].pooled(index)).flatten();
    if status == OUT_OF_MEMORY {
        fail::<R>(index, size as Bytes, reserved);
        if allocator == Allocator::Uncached {
            // It becomes CUDA's own error, which nothing in PyTorch catches.
            each(Recorder::raise_failure);
        }
        tasks::run_in_allocator();
    } else if status == 0 && address != 0 {
        if !driver::is_measured(index) {
            measure::<R>(index, allocator, reserved);
        }
        let block = Allocation {
            device: Device::Cuda(index),
            address,
            size: size as Bytes,
            kind: workspaces::kind_of_block(),
        };
        let has_tasks = each(|recorder| {
            recorder.allocate_as(address, block);
            reserved.into_iter().for_each(|bytes| recorder.reserve(block.device, bytes));
        });
        if has_tasks {
            tasks::run_in_allocator();
        }
    }
}

unsafe extern "C-unwind" fn malloc<const R: usize>(place: *mut usize, size: usize) -> c_int {
    // SAFETY: the original, with its own arguments; on success it has written the address.
    let (status, address) = unsafe {
        let status = CALLS[R].malloc.get()(place, size);
        (status, if status == 0 { *place } else { 0 })
    };
    driver::note_change();
    if *ALLOCATOR == Allocator::Uncached {
        allocate_directly::<R>(Allocator::Uncached, status, address, size);
    } else if address != 0 {
        tell(DriverCall::Map { address, size: size as Bytes, stream: RUNTIMES[R].stream() });
    }
    status
}

unsafe extern "C-unwind" fn free<const R: usize>(address: usize) -> c_int {
    driver::note_change();
    each(|recorder| recorder.free_by(address));
    tell(DriverCall::Unmap { address });
    // SAFETY: the original, with its own arguments.
    unsafe { CALLS[R].free.get()(address) }
}

unsafe extern "C-unwind" fn malloc_async<const R: usize>(
    place: *mut usize,
    size: usize,
    stream: usize,
) -> c_int {
    // SAFETY: the original, with its own arguments; on success it has written the address.
    let (status, address) = unsafe {
        let status = CALLS[R].malloc_async.get()(place, size, stream);
        (status, if status == 0 { *place } else { 0 })
    };
    driver::note_change();
    allocate_directly::<R>(Allocator::Async, status, address, size);
    status
}

unsafe extern "C-unwind" fn free_async<const R: usize>(address: usize, stream: usize) -> c_int {
    each(|recorder| recorder.free_by(address));
    // SAFETY: the original, with its own arguments.
    unsafe { CALLS[R].free_async.get()(address, stream) }
}

unsafe extern "C-unwind" fn find_function(
    name: *const c_char,
    function: *mut usize,
    version: u32,
    flags: u64,
    outcome: usize,
) -> c_int {
    // SAFETY: the original, with its own arguments. On success `function` holds what was found for the
    // C string `name`, and the hook that takes its place has its type and calls it.
    unsafe {
        let status = FIND_FUNCTION.get()(name, function, version, flags, outcome);
        let hooks = [CALLS[CUDA].map.replaced_by(map::<CUDA>), CALLS[CUDA].unmap.replaced_by(unmap::<CUDA>)];
        if status == 0
            && *function != 0
            && let Some(hook) = hooks.iter().find(|hook| hook.name() == CStr::from_ptr(name))
        {
            *function = hook.in_place_of(*function);
        }
        status
    }
}

unsafe extern "C-unwind" fn map<const R: usize>(
    address: usize,
    size: usize,
    offset: usize,
    handle: u64,
    flags: u64,
) -> c_int {
    // SAFETY: the original, with its own arguments.
    let status = unsafe { CALLS[R].map.get()(address, size, offset, handle, flags) };
    driver::note_change();
    if let Some(index) = RUNTIMES[R].card().filter(|_| status == 0) {
        let (size, stream) = (size as Bytes, RUNTIMES[R].stream());
        each(|recorder| {
            let by = (Device::Cuda(index), recorder.read_stack());
            recorder.take_in(Event::Driver(DriverCall::MapPage { address, size, stream, by }));
        });
    }
    status
}

unsafe extern "C-unwind" fn unmap<const R: usize>(address: usize, size: usize) -> c_int {
    driver::note_change();
    tell(DriverCall::UnmapPages { address, size: size as Bytes });
    // SAFETY: the original, with its own arguments.
    unsafe { CALLS[R].unmap.get()(address, size) }
}

unsafe extern "C-unwind" fn begin_capture<const R: usize>(stream: usize, mode: c_int) -> c_int {
    driver::note_capture(1);
    // SAFETY: the original, with its own arguments.
    let status = unsafe { CALLS[R].begin_capture.get()(stream, mode) };
    if status == 0 {
        tell(DriverCall::BeginCapture)
    } else {
        driver::note_capture(-1)
    }
    status
}

unsafe extern "C-unwind" fn end_capture<const R: usize>(stream: usize, graph: usize) -> c_int {
    // SAFETY: the original, with its own arguments.
    let status = unsafe { CALLS[R].end_capture.get()(stream, graph) };
    driver::note_capture(-1);
    tell(DriverCall::EndCapture);
    status
}

unsafe extern "C-unwind" fn new_stream<const R: usize>(priority: c_int, card: i8) -> Stream {
    // SAFETY: the original, with its own arguments.
    let stream = unsafe { CALLS[R].new_stream.get()(priority, card) };
    each(|recorder| {
        let (tick, stack) = (recorder.step(), recorder.read_stack());
        recorder.accounts.note_stream(Device::Cuda(stream.card), tick, stack);
    });
    stream
}

/// A replay allocates nothing, and may be all that a step does.
unsafe extern "C-unwind" fn replay<const R: usize>(graph: usize, stream: usize) -> c_int {
    if each(Recorder::replay) {
        tasks::run_unlocked();
    }
    // SAFETY: the original, with its own arguments.
    unsafe { CALLS[R].replay.get()(graph, stream) }
}
