//! The driver, `libcuda.so.1`: contexts, kernels compiled at run time, and the virtual memory calls
//! behind `expandable_segments`.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::Mutex;

use crate::abi::{
    self, Handle, INVALID_VALUE, NOT_SUPPORTED, OUT_OF_MEMORY, Out, SUCCESS, Status, lock, new_handle, put,
};
use crate::addresses::{self, DEVICE_REGIONS, GRANULE};
use crate::machine::{self, Card, Machine};
use crate::{ledger, runtime};

/// A context's handle is this plus its device.
const FIRST_CONTEXT: Handle = 0x1000;

/// The start of `CUmemAllocationProp`.
#[repr(C)]
struct AllocationProperties {
    kind: c_int,
    handle_kinds: c_int,
    location_kind: c_int,
    device: c_int,
}

/// The memory made by `cuMemCreate`. PyTorch unmaps and releases it together, so mappings need no count.
static PHYSICAL: Mutex<BTreeMap<Handle, (Card, u64)>> = Mutex::new(BTreeMap::new());

fn call(work: impl FnOnce(&Machine) -> Result<Status, Status>) -> Status {
    machine::start().and_then(work).unwrap_or_else(|status| status)
}

/// Finds a driver function among this library's own, preferring its current version.
///
/// # Safety
/// `name` is a terminated string.
unsafe fn entry_point(name: *const c_char, function: Out<*mut c_void>, outcome: Out<c_int>) -> Status {
    // SAFETY: the caller's promise.
    let name = unsafe { CStr::from_ptr(name) }.to_bytes();
    let found = [&b"_v2"[..], b""].into_iter().find_map(|version| {
        let name = CString::new([name, version].concat()).ok()?;
        // SAFETY: `name` is terminated. A preloaded library comes first in the default search.
        Some(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }).filter(|found| !found.is_null())
    });
    put(outcome, c_int::from(found.is_none()));
    put(function, found.unwrap_or_default())
}

export! {
    fn cudaGetDriverEntryPoint(name: *const c_char, function: Out<*mut c_void>, _: u64, outcome: Out<c_int>) -> Status {
        // SAFETY: the caller passes a terminated string.
        unsafe { entry_point(name, function, outcome) }
    }

    fn cudaGetDriverEntryPointByVersion(name: *const c_char, function: Out<*mut c_void>, _: u32, _: u64, outcome: Out<c_int>) -> Status {
        // SAFETY: the caller passes a terminated string.
        unsafe { entry_point(name, function, outcome) }
    }

    fn cuGetProcAddress_v2(name: *const c_char, function: Out<*mut c_void>, _: c_int, _: u64, outcome: Out<c_int>) -> Status {
        // SAFETY: the caller passes a terminated string.
        unsafe { entry_point(name, function, outcome) }
    }

    /// NVIDIA's own libraries start with this: a copy of the runtime linked into an extension, for one.
    /// They go no further.
    fn cuGetExportTable() -> Status {
        abi::refuse("libraries that carry their own CUDA runtime (cuGetExportTable)");
        NOT_SUPPORTED
    }

    fn cuInit() -> Status {
        call(|_| Ok(SUCCESS))
    }

    fn cuDriverGetVersion(version: Out<c_int>) -> Status {
        put(version, runtime::DRIVER_VERSION)
    }

    fn cuGetErrorString(status: Status, text: Out<*const c_char>) -> Status {
        put(text, abi::describe(status).as_ptr())
    }

    fn cuDeviceGetCount(count: Out<c_int>) -> Status {
        call(|machine| Ok(put(count, machine.count())))
    }

    fn cuDeviceGet(out: Out<c_int>, device: c_int) -> Status {
        call(|machine| machine.card(device).map(|_| put(out, device)))
    }

    fn cuDeviceGetAttribute(value: Out<c_int>, number: c_int, device: c_int) -> Status {
        call(|machine| Ok(put(value, runtime::attribute(machine.settings, machine.card(device)?, number))))
    }

    fn cuDevicePrimaryCtxGetState(device: c_int, flags: Out<u32>, active: Out<c_int>) -> Status {
        put(flags, 0);
        call(|machine| Ok(put(active, c_int::from(machine.has_context(device)))))
    }

    fn cuDevicePrimaryCtxRetain(context: Out<Handle>, device: c_int) -> Status {
        call(|machine| machine.card(device).map(|_| put(context, FIRST_CONTEXT + device as Handle)))
    }

    fn cuCtxGetCurrent(context: Out<Handle>) -> Status {
        call(|machine| Ok(put(context, FIRST_CONTEXT + machine.current() as Handle)))
    }

    fn cuCtxSetCurrent(context: Handle) -> Status {
        call(|machine| machine.select(context.saturating_sub(FIRST_CONTEXT) as c_int).map(|_| SUCCESS))
    }

    fn cuMemGetAllocationGranularity(granularity: Out<usize>) -> Status {
        put(granularity, GRANULE)
    }

    fn cuMemAddressReserve(start: Out<usize>, size: usize) -> Status {
        call(|machine| Ok(put(start, addresses::reserve(size.max(1), machine.current()).ok_or(OUT_OF_MEMORY)?)))
    }

    fn cuMemAddressFree(start: usize) -> Status {
        call(|_| lock(&DEVICE_REGIONS).remove(start).map(|_| SUCCESS).ok_or(INVALID_VALUE))
    }

    fn cuMemGetAddressRange_v2(start: Out<usize>, size: Out<usize>, address: usize) -> Status {
        call(|_| {
            let region = lock(&DEVICE_REGIONS).containing(address).ok_or(INVALID_VALUE)?;
            put(start, region.start);
            Ok(put(size, region.size))
        })
    }

    fn cuMemCreate(out: Out<Handle>, size: u64, properties: &AllocationProperties) -> Status {
        call(|machine| {
            let (card, handle) = (machine.card(properties.device)?, new_handle());
            ledger::take(machine.settings, card, size)?;
            lock(&PHYSICAL).insert(handle, (card, size));
            Ok(put(out, handle))
        })
    }

    fn cuMemRelease(handle: Handle) -> Status {
        call(|machine| {
            let (card, size) = lock(&PHYSICAL).remove(&handle).ok_or(INVALID_VALUE)?;
            ledger::give_back(machine.settings, card, size).map(|()| SUCCESS)
        })
    }

    fn cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks: Out<c_int>) -> Status {
        put(blocks, runtime::RESIDENT_BLOCKS)
    }
}

create!(cuModuleLoad cuModuleLoadData cuModuleLoadDataEx cuModuleGetFunction);
succeed!(
    cuMemMap cuMemUnmap cuMemSetAccess cuModuleUnload cuFuncSetAttribute cuFuncSetCacheConfig
    cuTensorMapEncodeTiled cuCtxSynchronize cuStreamSynchronize
);
compute!(cuLaunchKernel cuLaunchKernelEx cuLaunchCooperativeKernel cuMemsetD32Async cuStreamWriteValue32);
unsupported!(NOT_SUPPORTED =>
    cuMemAlloc_v2 cuMemAllocManaged cuMemExportToShareableHandle cuMemImportFromShareableHandle
    cuMemRetainAllocationHandle cuMemGetAllocationPropertiesFromHandle cuMulticastAddDevice cuMulticastBindMem
    cuMulticastCreate cuMulticastUnbind cuGreenCtxCreate cuDeviceGetDevResource cuLinkCreate_v2
    cuFuncGetAttribute cuPointerGetAttribute
);
