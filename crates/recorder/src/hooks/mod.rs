//! The functions that stand between the program and its allocators, and between it and its exit.

mod allocators;
mod cards;
mod python;
mod torch;
mod workspaces;

use whyoom_evidence::Gap;

use crate::patches;

/// Hooks a freshly imported torch, and returns what will be missing. Needs the GIL.
pub fn install() -> Vec<Gap> {
    // A recording that was cut short leaves its hooks behind, and they must not become their own originals.
    patches::undo_all();
    python::install();
    torch::install().into_iter().chain(whyoom_system::resident_gap()).collect()
}
