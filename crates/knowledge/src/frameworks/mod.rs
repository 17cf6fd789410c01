//! What the frameworks do with memory, and the settings and error messages that they have for it.

pub mod errors;
pub mod ipython;
pub mod pools;
pub mod settings;
pub mod usage;
