//! A script or notebook as it is stored: what is wrong in it and where, and its bytes once edited.

use std::ops::Range;
use std::sync::Arc;

use whyoom_source::{Edit, File, MAX_FILE_BYTES, Patch, Text, Undecodable, Unreadable, apply_edits};

use crate::WithoutGradients;
use crate::check::{Checker, Diagnostic};
use crate::mistakes::Mistake;
use crate::notebook::{Cell, Notebook};
use crate::rules::Rule;

/// Notebooks carry their outputs, pictures included, so they may be much larger than their code.
const MAX_NOTEBOOK_BYTES: usize = 256 << 20;

#[derive(Debug, thiserror::Error)]
pub enum DocumentError {
    #[error(transparent)]
    Encoding(#[from] Undecodable),
    #[error("it is not a notebook in format 4 ({0}); open it in Jupyter and save it again")]
    Notebook(#[from] serde_json::Error),
    #[error("larger than the limit of {} MiB; exclude the file", .0 >> 20)]
    TooLarge(usize),
}

pub struct Document {
    pub path: String,
    /// The whole file.
    text: Text,
    notebook: Option<Notebook>,
}

/// A place as an editor shows it. Everything is counted from 1, and columns are characters.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Position {
    pub cell: Option<u32>,
    /// Within the cell, if there is one.
    pub line: u32,
    pub column: u32,
    /// In the file itself: for a notebook, where the cell's source starts.
    pub file_line: u32,
    /// The text of the line, and the bytes of it that are meant.
    pub excerpt: (String, Range<usize>),
}

#[derive(Default)]
pub struct Review {
    pub mistakes: Vec<Mistake>,
    pub without_gradients: Vec<WithoutGradients>,
    /// The file, or the cells, that could not be analysed.
    pub failures: Vec<(Option<Position>, Unreadable)>,
}

impl Document {
    /// The most bytes that are read.
    pub fn limit(is_notebook: bool) -> usize {
        if is_notebook { MAX_NOTEBOOK_BYTES } else { MAX_FILE_BYTES }
    }

    pub fn read(path: &str, bytes: &[u8], is_notebook: bool) -> Result<Document, DocumentError> {
        if bytes.len() > Document::limit(is_notebook) {
            return Err(DocumentError::TooLarge(Document::limit(is_notebook)));
        }
        let text = Text::decode(bytes)?;
        let notebook = is_notebook.then(|| Notebook::read(text.as_str())).transpose()?;
        Ok(Document { path: path.into(), text, notebook })
    }

    pub fn bytes(&self) -> &[u8] {
        self.text.bytes()
    }

    /// The Python in it.
    fn program(&self) -> String {
        self.notebook.as_ref().map_or_else(|| self.text.as_str().into(), Notebook::program)
    }

    /// `None` if the file cannot hold the edited program.
    pub(crate) fn patch<'e>(&self, edits: impl IntoIterator<Item = &'e Edit>) -> Option<Patch> {
        let program = apply_edits(&self.program(), edits);
        let text = match &self.notebook {
            Some(notebook) => notebook.rewrite(self.text.as_str(), &program)?,
            None => program,
        };
        Patch::of_file(&self.path, &self.text, text)
    }

    /// A cell that could not be read may use what a patch changes, so then no patch is safe.
    fn is_read_whole(&self) -> bool {
        self.notebook.as_ref().is_none_or(|notebook| notebook.broken.is_empty())
    }

    /// What the rules find in this file, and in what it uses of the files that `open` gives.
    pub fn review(self: &Arc<Self>, rules: &[Rule], open: &dyn Fn(&str) -> Option<Arc<Document>>) -> Review {
        let mut review = Review::default();
        for (cell, error) in self.notebook.iter().flat_map(|notebook| &notebook.broken) {
            let offset = error.offset().unwrap_or(0);
            review.failures.push((Some(self.position_in(Some(cell), offset..offset)), error.clone()));
        }
        let checker =
            Checker { rules, magics: self.notebook.is_some(), open: &|path| Some(open(path)?.program()) };
        let locate = |found: Diagnostic| {
            let document = if found.file == self.path { self.clone() } else { open(&found.file)? };
            let fix = found.fix.filter(|fix| document.patch(&fix.edits).is_some());
            let fix = fix.map(|fix| crate::Fix { safe: fix.safe && self.is_read_whole(), ..fix });
            let Diagnostic { rule, span, message, label, advice, assumes_gradients, .. } = found;
            Some(Mistake {
                rule,
                at: document.position(span),
                message,
                label,
                advice,
                fix,
                assumes_gradients,
                document,
            })
        };
        match checker.check(&self.path, &self.program()) {
            Ok(checked) => {
                review.mistakes = checked.diagnostics.into_iter().filter_map(locate).collect();
                review.without_gradients = checked.without_gradients;
            }
            Err(error) => review.failures.push((error.offset().map(|at| self.position(at..at)), error)),
        }
        review
    }

    fn position(&self, span: Range<usize>) -> Position {
        match self.notebook.as_ref().and_then(|notebook| notebook.locate(span.start)) {
            Some((cell, offset)) => self.position_in(Some(cell), offset..offset + span.len()),
            None => self.position_in(None, span),
        }
    }

    fn position_in(&self, cell: Option<&Cell>, span: Range<usize>) -> Position {
        let file = File::new("", cell.map_or(self.text.as_str(), |cell| &cell.text));
        let (line, bounds) = (file.line_of(span.start), file.line_around(span.start));
        let within = |offset: usize| offset.clamp(bounds.start, bounds.end) - bounds.start;
        let (text, columns) = (&file.text[bounds.clone()], within(span.start)..within(span.end));
        Position {
            cell: cell.map(|cell| cell.number),
            line,
            column: text.char_indices().take_while(|(at, _)| *at < columns.start).count() as u32 + 1,
            file_line: cell
                .map_or(line, |cell| self.text.as_str()[..cell.span.start].matches('\n').count() as u32 + 1),
            excerpt: (text.into(), columns),
        }
    }
}
