//! From evidence to findings. Diagnosis is a pure function of a recording: it reads no files and
//! knows nothing of interpreters or terminals, so it works as well after the program was killed.

mod crash;
mod model;

pub use crash::explain_crash;
pub use model::*;
