//! How large, deep and shared an input may be. Each limit is far above what PyTorch writes, and
//! `docs/explain.md` lists them.

/// A million events with C++ stacks take about 200 MB.
pub const PICKLE_BYTES: u64 = 8 << 30;
/// What is kept of a pickle once repeated parts are merged: about 15 for each event.
pub const VALUES: usize = 400_000_000;
/// Values waiting for their container. PyTorch's C++ pickler writes a whole history in one batch.
pub const PENDING: usize = 32_000_000;
/// A snapshot is seven containers deep.
pub const NESTING: usize = 100;
/// The longest strings are C++ template names, of some kilobytes.
pub const STRING_BYTES: u64 = 16 << 20;
/// A few bytes can refer to one list again and again. Reading a snapshot may visit this many items
/// for each byte of its pickle; a real one needs less than half of one.
pub const VISITS_PER_BYTE: u64 = 2;
/// An event has about ten fields; further ones are not looked at.
pub const FIELDS: usize = 64;
/// Python's default limit on recursion.
pub const STACK_DEPTH: usize = 1000;
/// A log is held in memory whole.
pub const LOG_BYTES: u64 = 256 << 20;
