//! The recorder's functions, as Python calls them.

use pyo3::prelude::*;
use whyoom_recorder::Settings;

/// Starts recording for `whyoom run`, in a process that has just imported torch.
#[pyfunction]
pub fn start(library_folders: Vec<String>) -> bool {
    let started = Settings::from_environment(library_folders).is_some_and(whyoom_recorder::start);
    whyoom_recorder::attach();
    started
}

#[pyfunction]
pub fn note_exception(type_name: String, message: String, traceback: Vec<(String, u32, String)>) {
    whyoom_recorder::note_exception(type_name, message, traceback);
}

#[pyfunction]
pub fn finish(py: Python<'_>) {
    py.detach(whyoom_recorder::finish);
}
