//! Inside the watched program: allocation hooks, stacks, steps, the heap census and observed stores.
//!
//! The program comes first. Nothing of its own is wrapped or replaced, its heap is walked only in a
//! forked copy, and when the recorder fails it stops recording and the program goes on.
//!
//! Each group of modules below uses only the groups after it.

#![cfg(target_os = "linux")]

// What the extension calls.
pub mod blocks;
mod lifecycle;

// What torch and the interpreter call.
mod hooks;

// What a hook cannot do under the lock: reading and writing files, forking, and calling Python.
mod tasks;
mod temporaries;

// The closer looks, each taken only when it is called for.
mod card_lines;
mod census;
mod malloc;
mod object_stacks;
mod stores;

// The one lock, and the recorders behind it.
mod sampling;
mod spare;
mod state;

// The core. It has no globals and no `unsafe`, and does no I/O.
mod recorder;

// The owners of a recorder's parts.
mod accounts;
mod host;
mod locator;
mod native;
mod schedule;

// Foundations.
mod allocator;
mod driver;
mod installed;
mod lock;
mod objects;
mod os;
mod patches;
mod settings;

pub use allocator::Allocator;
pub use installed::installed_packages;
pub use lifecycle::{add_source, attach, finish, note_exception, start};
pub use settings::{Settings, note_rank};
