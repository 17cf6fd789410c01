//! The line to change, for a holder that a run has measured. The run says which object keeps the
//! memory, where that was allocated and perhaps where it was stored; the source says the rest. An
//! answer is given only where one statement fits, in code that can have run. Answers are values:
//! `whyoom-report` words them. There is no I/O here.

mod advice;
mod batches;
mod best;
mod broadcast;
mod caches;
mod capacity;
mod checkpoints;
mod containers;
mod cycle;
mod detaching;
mod early;
mod entries;
mod fields;
mod graph;
mod holder;
mod idle_model;
mod intended;
mod joined;
mod lengths;
mod library;
mod lone;
mod matching;
mod parts;
mod program;
mod question;
mod queues;
mod rare_size;
mod records;
mod reduction;
mod retained;
mod rows;
mod seen;
mod set_up;
mod shared_table;
mod sharing;
mod shortlist;
mod sight;
mod spoken;
mod stages;
mod stale;
mod summed;
mod symptoms;
mod tasks;
mod unread;
mod uses;
mod values;
mod window;

pub use advice::Advice;
pub use program::{Executed, Program};
pub use question::{Answer, Attempt, AttemptKind, Basis, Fault, HiddenHolder, Question, Spot, Symptom};
pub use whyoom_source::Patch;
