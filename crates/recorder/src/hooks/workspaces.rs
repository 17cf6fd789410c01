//! Hooks that tell libraries' workspaces from the tensors of the line that needs them. cuBLAS's are 32 MiB for
//! each thread and stream on Hopper, and cuDNN can ask for gigabytes to convolve a few kilobytes.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::c_int;

use whyoom_interpose::{Library, Original};

use super::allocators::DataPtr;
use crate::accounts::BlockKind;
use crate::patches::redirect;
use crate::recorder::Event;
use crate::state::each;

thread_local! {
    static IS_TAKING: Cell<bool> = const { Cell::new(false) };
}

/// Each takes one workspace and keeps it. Some have no argument, and then ignore the register.
static KEEPING: [Original<unsafe extern "C-unwind" fn(usize) -> usize>; 4] = [
    Original::new(c"_ZN2at4cuda24getCurrentCUDABlasHandleEv"),
    Original::new(c"_ZN2at4cuda24getCurrentCUDABlasHandleEb"),
    Original::new(c"_ZN2at4cuda22getCUDABlasLtWorkspaceEv"),
    Original::new(c"_ZN2at4cuda22getCUDABlasLtWorkspaceEm"),
];
/// Later releases, such as 2.16, take one for each call instead.
static FOR_ONE_CALL: Original<unsafe extern "C-unwind" fn(usize) -> DataPtr> =
    Original::new(c"_ZN2at4cuda25allocateCUDABlasWorkspaceEm");

/// PyTorch allocates cuDNN's like any block, and then at once hands it over in this call.
static SET_ATTRIBUTE: Original<unsafe extern "C-unwind" fn(usize, c_int, c_int, i64, *const usize) -> c_int> =
    Original::new(c"cudnnBackendSetAttribute");
/// `CUDNN_ATTR_VARIANT_PACK_WORKSPACE`.
const WORKSPACE_ATTRIBUTE: c_int = 1003;

/// What the block of a card is that this thread is being given.
#[inline]
pub fn kind_of_block() -> BlockKind {
    if IS_TAKING.get() { BlockKind::BlasWorkspace } else { BlockKind::Tensor }
}

/// No release has all of these functions. Without any, a workspace counts as a tensor.
pub fn install(operators: &Library) {
    // SAFETY: each hook has its original's type, and calls it with its own argument.
    unsafe {
        for (original, hook) in KEEPING.iter().zip([keeping::<0>, keeping::<1>, keeping::<2>, keeping::<3>]) {
            redirect(Some(operators), [original.replaced_by(hook)]);
        }
        redirect(Some(operators), [FOR_ONE_CALL.replaced_by(for_one_call)]);
        redirect(Some(operators), [SET_ATTRIBUTE.replaced_by(set_attribute)]);
    }
}

/// Puts back the earlier value, since these functions call each other, and may throw.
struct Taking(bool);

impl Drop for Taking {
    fn drop(&mut self) {
        IS_TAKING.set(self.0);
    }
}

unsafe extern "C-unwind" fn keeping<const WHICH: usize>(argument: usize) -> usize {
    let _taking = Taking(IS_TAKING.replace(true));
    // SAFETY: the original, with its own argument.
    unsafe { KEEPING[WHICH].get()(argument) }
}

unsafe extern "C-unwind" fn for_one_call(size: usize) -> DataPtr {
    let _taking = Taking(IS_TAKING.replace(true));
    // SAFETY: the original, with its own argument.
    unsafe { FOR_ONE_CALL.get()(size) }
}

unsafe extern "C-unwind" fn set_attribute(
    descriptor: usize,
    name: c_int,
    kind: c_int,
    count: i64,
    values: *const usize,
) -> c_int {
    // SAFETY: the original, with its own arguments. The one value of this attribute is an address.
    unsafe {
        if name == WORKSPACE_ATTRIBUTE
            && count == 1
            && let Some(&address @ 1..) = values.as_ref()
        {
            each(|recorder| recorder.take_in(Event::DnnWorkspace { address }));
        }
        SET_ATTRIBUTE.get()(descriptor, name, kind, count, values)
    }
}
