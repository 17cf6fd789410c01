//! Redirects the calls that a loaded library makes to an imported function, by rewriting its global
//! offset table. It knows ELF and the dynamic loader, and nothing of Python or torch.
//!
//! Listing libraries and looking up symbols take the loader's lock, so a caller must hold no lock
//! that a library's constructor could wait for. That includes the GIL: threadpoolctl lists libraries with a callback
//! in Python.

#![cfg(all(target_os = "linux", target_pointer_width = "64"))]

mod architecture;
mod hook;
mod library;
mod slot;

pub use hook::{Hook, Original};
pub use library::{Library, libraries, pause_listing, stub};
pub use slot::{Patch, Slot, page_size};
