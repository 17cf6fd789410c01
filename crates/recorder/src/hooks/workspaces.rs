//! Hooks in the functions through which PyTorch takes cuBLAS's workspaces from the caching allocator: 32 MiB for
//! each thread and stream on Hopper. They come on the line of a product, and would pass for its tensors.

#![allow(unsafe_code)]

use std::cell::Cell;

use whyoom_interpose::{Library, Original};

use super::allocators::DataPtr;
use crate::accounts::BlockKind;
use crate::patches::redirect;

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

/// What the block of a card is that this thread is being given.
#[inline]
pub fn kind_of_block() -> BlockKind {
    if IS_TAKING.get() { BlockKind::Workspace } else { BlockKind::Tensor }
}

/// No release has all of these functions. Without any, a workspace counts as a tensor.
pub fn install(operators: &Library) {
    // SAFETY: each hook has its original's type, and calls it with its own argument.
    unsafe {
        for (original, hook) in KEEPING.iter().zip([keeping::<0>, keeping::<1>, keeping::<2>, keeping::<3>]) {
            redirect(Some(operators), [original.replaced_by(hook)]);
        }
        redirect(Some(operators), [FOR_ONE_CALL.replaced_by(for_one_call)]);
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
