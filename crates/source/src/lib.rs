//! A project's Python as a whole, read without running it. [`Project`] parses the files into one
//! tree, and a [`Node`] answers questions about it: what a name refers to, across modules; what a
//! call runs; where a value comes from; whether it has an autograd graph. [`Edit`]s to that tree
//! become a [`Patch`]. It judges nothing, and does no I/O.

mod edit;
mod model;
mod patch;
mod syntax;
mod text;
mod torch;

pub use edit::{Edit, apply_edits};
pub use model::{How, ImportedFile, Origin, Part, Path, Step, Store, closure};
pub use patch::{Patch, PatchError, Rewrite};
pub use syntax::{File, Kind, MAX_FILE_BYTES, MAX_NESTING, Node, Project, Role, Unreadable};
pub use text::{Codec, Text, Undecodable, set_codec, text_of};
