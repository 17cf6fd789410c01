//! Keeps the recorder's own memory out of the program's malloc heap. Its small, long-lived blocks
//! would otherwise land between the program's large ones, and cause or hide fragmentation.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU8, Ordering};

use dlmalloc::Dlmalloc;

use crate::lock::Lock;
use crate::spare;

pub(crate) static HEAP: Lock<Dlmalloc> = Lock::new(Dlmalloc::new());

/// The extension module's global allocator: a private heap in a watched program, else the system's.
pub struct Allocator;

/// Decided at the first allocation, and never again.
fn private() -> bool {
    static CHOICE: AtomicU8 = AtomicU8::new(0);
    if CHOICE.load(Ordering::Relaxed) == 0 {
        // SAFETY: the name is a C string, and the result is only compared with null.
        let is_set = |name: &std::ffi::CStr| unsafe { !libc::getenv(name.as_ptr()).is_null() };
        let mut thread = [0_u8; 16];
        // SAFETY: a thread's name fits these bytes.
        unsafe { libc::prctl(libc::PR_GET_NAME, thread.as_mut_ptr()) };
        let watched = is_set(crate::settings::RECORDING)
            || is_set(crate::settings::WATCHING)
            || thread.starts_with(crate::settings::ATTACHING_THREAD.to_bytes_with_nul());
        let _ = CHOICE.compare_exchange(0, 1 + u8::from(watched), Ordering::Relaxed, Ordering::Relaxed);
    }
    CHOICE.load(Ordering::Relaxed) == 2
}

// SAFETY: every call goes to the same one of two correct allocators, with its arguments unchanged. A
// thread that is interrupted inside the private heap is kept out of the recorder, and would get null.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        unsafe {
            if !private() {
                return System.alloc(layout);
            }
            HEAP.lock().map_or(null_mut(), |mut heap| match heap.malloc(layout.size(), layout.align()) {
                block if block.is_null() => spare::take(layout),
                block => block,
            })
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe {
            if !private() {
                System.dealloc(block, layout)
            } else if let Some(mut heap) = HEAP.lock().filter(|_| !spare::has(block)) {
                heap.free(block, layout.size(), layout.align())
            }
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above.
        unsafe {
            if !private() {
                return System.realloc(block, layout, size);
            }
            let resized = (HEAP.lock().filter(|_| !spare::has(block)))
                .map_or(null_mut(), |mut heap| heap.realloc(block, layout.size(), layout.align(), size));
            if !resized.is_null() {
                return resized;
            }
            let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, layout.size().min(size));
                self.dealloc(block, layout);
            }
            moved
        }
    }
}
