//! Pickles of plain data. The opcodes that import, call or build objects are not implemented, so
//! there is nothing here that a pickle could make run.

mod arena;
mod machine;

pub use arena::{Items, Pickle, Value};
pub use machine::read;
