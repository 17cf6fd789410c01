//! From evidence to findings. Diagnosis is a pure function of a recording: it reads no files and
//! knows nothing of interpreters or terminals, so it works as well after the program was killed.
//! What it returns is values. It writes no sentences; `whyoom-report` does.

mod after_steps;
pub mod anatomy;
mod attached;
mod card;
pub mod causes;
mod context;
pub mod crash;
mod ending;
#[cfg(test)]
mod fixtures;
mod growth;
mod guesses;
mod holders;
mod host;
mod job;
mod memories;
mod merge;
mod model;
pub mod need;
mod notebook;
mod oom;
mod peak;
pub mod savings;
pub mod snapshot;
mod steps;
mod survey;
pub mod thresholds;
mod trend;

pub use causes::{Cause, Problem};
pub use crash::explain_crash;
pub use ending::{Failure, FailureKind, Kill, Killer};
pub use job::diagnose;
pub use model::*;
pub use notebook::add_notebook_holders;
pub use steps::count_steps;
pub use survey::{HolderEntry, Remark, largest_holders, references};
pub use trend::{Shape, Trend};
