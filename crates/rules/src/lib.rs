//! The static rules of `whyoom check`, on top of `whyoom-source`. Each rule's explanation, detection
//! and fix share one file in [`rules`]; [`Document`] runs them on a script or a notebook. A run's
//! diagnosis borrows their fixes. There is no I/O here.

mod check;
mod document;
mod fix;
mod mistakes;
mod notebook;
pub mod rules;
mod unit_tests;

pub use check::{Checked, Checker, Diagnostic, WithoutGradients};
pub use document::{Document, DocumentError, Position, Review};
pub use fix::Fix;
pub use mistakes::{Mistake, patch_for, settle};
pub use rules::Rule;
