//! Reads made-up snapshots and logs, whole and damaged.

mod logs;
mod pickles;
mod robustness;
mod snapshots;
mod writer;
