//! One word that holds a function's address, and changing it.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::atomic::{AtomicU32, Ordering};

pub struct Slot {
    pub(crate) address: usize,
    pub(crate) read_only: bool,
    /// Whether the library defines the function itself.
    pub defined_here: bool,
}

/// A slot that was changed, and can be put back.
pub struct Patch {
    slot: Slot,
    before: usize,
}

pub fn page_size() -> usize {
    // SAFETY: it has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

pub(crate) fn page_of(address: usize) -> usize {
    address & !(page_size() - 1)
}

impl Slot {
    /// A slot outside any offset table, such as one of a Python type's.
    ///
    /// # Safety
    /// `address` must be an aligned, writable word for as long as the process lives.
    pub unsafe fn at(address: usize) -> Slot {
        Slot { address, read_only: false, defined_here: true }
    }

    pub fn value(&self) -> usize {
        // SAFETY: the slot is an aligned word of a library that is never unloaded.
        unsafe { (self.address as *const usize).read_volatile() }
    }

    /// # Safety
    /// `function` must behave as the one it replaces, for as long as the process lives.
    pub unsafe fn patch(self, function: usize) -> Option<Patch> {
        let before = self.value();
        self.write(function).then_some(Patch { slot: self, before })
    }

    /// One thread at a time, or one could protect a page again under another's write.
    fn write(&self, value: usize) -> bool {
        // It names the process, so that a forked child does not wait for a thread of its parent's.
        static WRITER: AtomicU32 = AtomicU32::new(0);
        let process = std::process::id();
        while WRITER.swap(process, Ordering::Acquire) == process {
            std::thread::yield_now();
        }
        let is_written = self.write_alone(value);
        WRITER.store(0, Ordering::Release);
        is_written
    }

    fn write_alone(&self, value: usize) -> bool {
        let page = page_of(self.address) as *mut c_void;
        // SAFETY: the page is the library's own data, and gets back the protection that it had. An
        // aligned word is written whole, so another thread calls either function, never half of one.
        unsafe {
            if self.read_only && libc::mprotect(page, page_size(), libc::PROT_READ | libc::PROT_WRITE) != 0 {
                return false;
            }
            (self.address as *mut usize).write_volatile(value);
            if self.read_only {
                libc::mprotect(page, page_size(), libc::PROT_READ);
            }
        }
        true
    }
}

impl Patch {
    pub fn undo(self) {
        self.slot.write(self.before);
    }
}
