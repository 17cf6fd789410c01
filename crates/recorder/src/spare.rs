//! Memory that is set aside for when the system will give no more, as under `ulimit -v`. Rust aborts where an allocation
//! fails, and the program could have caught its own error and gone on.

#![allow(unsafe_code)]

use std::alloc::Layout;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

/// Enough to finish the call that is under way and write a last checkpoint. Until then it is only addresses.
const SIZE: usize = 64 << 20;

static START: AtomicUsize = AtomicUsize::new(0);
static USED: AtomicUsize = AtomicUsize::new(0);
static WAS_NEEDED: AtomicBool = AtomicBool::new(false);

pub fn set_aside() {
    let (access, kind) =
        (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE);
    // SAFETY: it makes a new mapping, at an address of the kernel's choice.
    let start = unsafe { libc::mmap(null_mut(), SIZE, access, kind, -1, 0) };
    START.store(if start == libc::MAP_FAILED { 0 } else { start as usize }, Ordering::Relaxed);
}

pub fn was_needed() -> bool {
    WAS_NEEDED.load(Ordering::Relaxed)
}

#[inline]
pub fn has(block: *mut u8) -> bool {
    let start = START.load(Ordering::Relaxed);
    start != 0 && (start..start + SIZE).contains(&(block as usize))
}

/// Ends the recording. The block is never used again. Only the holder of the heap's lock may call this.
#[cold]
pub fn take(layout: Layout) -> *mut u8 {
    crate::state::set_recording(false);
    WAS_NEEDED.store(true, Ordering::Relaxed);
    let start = START.load(Ordering::Relaxed);
    let block = (start + USED.load(Ordering::Relaxed)).next_multiple_of(layout.align());
    let used = (block - start).saturating_add(layout.size());
    if start == 0 || used > SIZE {
        return null_mut();
    }
    USED.store(used, Ordering::Relaxed);
    block as *mut u8
}
