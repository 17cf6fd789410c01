//! Sessions and their results, as `whyoom._api` calls them.

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use whyoom_diagnose::{Report, Standing};
use whyoom_evidence::units;
use whyoom_report::{html, inline, json, printable, terminal};
use whyoom_session::{Block, Cell, OldSegment, Surroundings};

/// A card, an address, a size, and each block's address and size.
type Segment = (u8, usize, u64, Vec<(usize, u64)>);
/// A holder's path, memory and bytes.
type Row = (String, Option<String>, Option<u64>);

fn failure(error: anyhow::Error) -> PyErr {
    PyRuntimeError::new_err(format!("whyoom: {error:#}"))
}

#[pyclass]
pub struct Session(Option<whyoom_session::Session>);

impl Session {
    fn take(&mut self) -> PyResult<whyoom_session::Session> {
        self.0.take().ok_or_else(|| PyRuntimeError::new_err("whyoom: this block has already ended"))
    }
}

#[pymethods]
impl Session {
    #[new]
    fn new(
        name: String,
        library_folders: Vec<String>,
        segments: Vec<Segment>,
        cells: Option<Vec<(String, String, String)>>,
        tolerance: Option<u64>,
        target: Option<usize>,
    ) -> PyResult<Self> {
        let segment = |(card, address, size, blocks)| OldSegment { card, address, size, blocks };
        let cell = |(file, name, text)| Cell { file, name, text };
        let around = Surroundings {
            library_folders,
            segments: segments.into_iter().map(segment).collect(),
            cells: cells.map(|cells| cells.into_iter().map(cell).collect()),
        };
        let session = whyoom_session::Session::begin(name, Block { tolerance, target }, around);
        session.map(|session| Session(Some(session))).map_err(failure)
    }

    fn end(&mut self, py: Python<'_>, failed: bool) -> PyResult<Outcome> {
        let session = self.take()?;
        py.detach(|| session.end(failed)).map(Outcome).map_err(failure)
    }

    /// The `most` largest holders or, with no such limit, the references to the target: as rows, as
    /// text and as a JSON report.
    fn survey(&mut self, py: Python<'_>, most: Option<usize>) -> PyResult<(Vec<Row>, String, String)> {
        let session = self.take()?;
        let (mut holders, partial) = py.detach(|| session.survey(most.is_none())).map_err(failure)?;
        holders.truncate(most.unwrap_or(usize::MAX));
        let mut summary = match (most, holders.is_empty()) {
            (Some(_), false) => "the largest holders",
            (Some(_), true) => "nothing holds much memory",
            (None, false) => "kept alive by",
            (None, true) => "no variable or Python object keeps it alive",
        }
        .to_owned();
        if partial {
            summary += " (some may be missing: there was no time or room to look at every object)";
        }
        let text = inline::holders(&summary, &holders);
        let notes = holders.iter().map(Standing::note).collect();
        let report = json::render(&Report { schema: 1, summary, notes, ..Report::default() });
        Ok((holders.into_iter().map(|row| (row.path, row.memory, row.bytes)).collect(), text, report))
    }
}

#[pyclass(frozen)]
pub struct Outcome(whyoom_session::Outcome);

#[pymethods]
impl Outcome {
    fn text(&self) -> String {
        terminal::render(&self.0.report, inline::PLAIN)
    }

    fn json(&self) -> String {
        json::render(&self.0.report)
    }

    fn page(&self) -> String {
        html::render(&self.0.report)
    }

    fn fragment(&self) -> String {
        inline::report(&self.0.report)
    }

    /// The message for a test that must not leak, unless it passes.
    fn leak(&self) -> Option<String> {
        self.0.leaks().map(|report| terminal::render(&report, inline::PLAIN)).or_else(|| self.0.doubt())
    }

    /// The message for a test that must stay within `limit`, unless it passes.
    fn excess(&self, limit: u64) -> Option<String> {
        let excesses = self.0.excesses(limit);
        let lines: Vec<String> = excesses.iter().flat_map(|text| text.lines().map(printable)).collect();
        let details = Report { summary: String::new(), ..self.0.report.clone() };
        (!lines.is_empty())
            .then(|| format!("{}\n\n{}", lines.join("\n"), terminal::details(&details, inline::PLAIN)))
            .or_else(|| self.0.blind_spot())
    }
}

/// Hooks torch, if a block is being recorded and that has not been done.
#[pyfunction]
pub fn attach() {
    whyoom_recorder::attach();
}

#[pyfunction]
pub fn mark_step() {
    whyoom_recorder::blocks::mark_step();
}

#[pyfunction]
pub fn parse_size(text: &str) -> PyResult<u64> {
    let error =
        || PyValueError::new_err(format!("{text:?} is not a size; give one such as \"512MiB\" or \"2GiB\""));
    units::parse_size(text).ok_or_else(error)
}
