//! What IPython keeps without being asked, and how to make it let go.

use std::collections::BTreeMap;

use whyoom_evidence::units::size;
use whyoom_evidence::{Bytes, Census, HolderPath, Link, Root};

use crate::thresholds::SUSPECT;
use crate::{Cause, Note, NoteKind, Report, largest_holders};

#[derive(Clone, Copy)]
pub enum Keeper {
    /// The value of each cell's last line.
    Results,
    Traceback,
}

impl Keeper {
    pub fn of(path: &HolderPath) -> Option<Keeper> {
        let is_result = |name: &str| {
            let numbered =
                name.strip_prefix('_').is_some_and(|rest| rest.bytes().all(|b| b.is_ascii_digit()));
            numbered || matches!(name, "Out" | "_oh" | "__" | "___")
        };
        let through = |names: &[&str]| {
            path.links
                .iter()
                .any(|link| matches!(link, Link::Attribute(name) if names.contains(&name.as_str())))
        };
        match &path.root {
            Root::Global { module, name, .. } if module == "sys" && name.starts_with("last_") => {
                Some(Keeper::Traceback)
            }
            Root::Global { module, name, .. } if module == "__main__" && is_result(name) => {
                Some(Keeper::Results)
            }
            _ if through(&["InteractiveTB", "error_in_exec"]) => Some(Keeper::Traceback),
            _ if through(&["displayhook", "user_ns_hidden", "last_execution_result"]) => {
                Some(Keeper::Results)
            }
            _ => None,
        }
    }

    pub fn advice(self) -> &'static str {
        match self {
            Keeper::Results => {
                "IPython keeps the result of every cell; `%whyoom release` drops them, and a `;` at the end \
                 of a cell keeps its result out"
            }
            Keeper::Traceback => {
                "IPython keeps the last traceback, with every variable of the calls that failed; \
                 `%whyoom release` drops it"
            }
        }
    }
}

/// Adds what only IPython was holding when `census` was taken. If the step that failed would have
/// fitted without that, it is the finding.
pub fn add_notebook_holders(report: &mut Report, census: &Census) {
    let mut notes = notes(census);
    if let Some(oom) = &report.oom
        && let Some(finding) = report.findings.iter_mut().find(|finding| finding.cause == Cause::TooBig)
        && let Some(index) = (0..notes.len())
            .filter(|&index| notes[index].memory.as_ref() == Some(&oom.memory))
            .max_by_key(|&index| notes[index].bytes)
        && notes[index].bytes >= oom.requested
    {
        let note = notes.remove(index);
        finding.summary = format!(
            "{} ran out of memory while IPython kept {} from an earlier cell",
            oom.memory,
            size(note.bytes.unwrap_or(0))
        );
        (finding.cause, finding.holder, finding.bytes) = (Cause::Stale, note.holder, note.bytes);
        finding.advice = "run `%whyoom release`, and then this cell again".into();
        (finding.remedies, finding.no_help, finding.patch) = (Vec::new(), None, None);
    }
    report.notes.extend(notes);
}

fn notes(census: &Census) -> Vec<Note> {
    let mut sums: BTreeMap<(&str, String), (String, Bytes)> = BTreeMap::new();
    for holder in largest_holders(census, true) {
        if let (Some(advice), Some(memory), Some(bytes)) = (holder.advice, holder.memory, holder.bytes) {
            sums.entry((advice, memory)).or_insert((holder.path, 0)).1 += bytes;
        }
    }
    let note = |((advice, memory), (holder, bytes)): ((&str, String), (String, Bytes))| Note {
        kind: NoteKind::Next,
        message: format!(
            "{} on {memory} is held by IPython alone, through `{holder}`. {advice}",
            size(bytes)
        ),
        memory: Some(memory),
        holder: Some(holder),
        bytes: Some(bytes),
        ..Note::default()
    };
    sums.into_iter().filter(|(_, (_, bytes))| *bytes >= SUSPECT).map(note).collect()
}
