//! CPython as the recorder sees it. Objects are plain addresses, read in place.

pub mod api;
mod layout;
mod object;

pub use layout::{Code, Frame, Layout, unwrap_cell};
pub use object::{Getter, Obj, Type};
