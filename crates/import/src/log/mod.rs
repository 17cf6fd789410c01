//! Out-of-memory errors in a pasted message or a whole log.

mod lines;
mod messages;
mod traceback;

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;

use whyoom_evidence::units::size;
use whyoom_evidence::{Crash, Failure, FailureKind};

use crate::{Error, limits};
use lines::Line;

/// Compiles a pattern that is written in this crate.
fn pattern(source: &str) -> regex::Regex {
    regex::Regex::new(source).expect("the pattern is tested")
}

pub fn read(name: &str, head: &[u8], rest: &mut dyn Read) -> Result<Crash, Error> {
    let encoding = lines::encoding(head).ok_or(Error::Binary)?;
    let mut bytes = head.to_vec();
    match rest.take(limits::LOG_BYTES + 1 - head.len() as u64).read_to_end(&mut bytes) {
        // A compressed log that a killed job left unfinished still has its lines.
        Err(error) if error.kind() != std::io::ErrorKind::UnexpectedEof => return Err(error.into()),
        _ if bytes.len() as u64 > limits::LOG_BYTES => return Err(Error::LongLog(size(limits::LOG_BYTES))),
        _ => {}
    }
    let text = lines::plain(&encoding.decode(&bytes).0);
    drop(bytes);

    // Ranks write over each other, so each one's lines are read apart.
    let mut ranks = BTreeMap::<Option<u32>, Vec<Line>>::new();
    lines::split(&text, |line| ranks.entry(line.rank).or_default().push(line));
    let found: Vec<(&[Line], messages::Message)> =
        ranks.values().flat_map(|lines| messages::find(lines).into_iter().map(|m| (&lines[..], m))).collect();

    let (lines, last) = (found.iter())
        .max_by_key(|(lines, message)| (detail(message.kind), lines[message.index].number))
        .ok_or(Error::NoError)?;
    let line = &lines[last.index];
    let failure = Failure {
        kind: last.kind,
        line: line.number,
        rank: line.rank,
        figures: messages::figures(last.kind, &lines[last.index..], last.column),
        traceback: traceback::before(&lines[..=last.index]),
    };
    let alike = found.iter().filter(|(_, message)| message.kind == last.kind);
    let ranks: BTreeSet<u32> = alike.clone().filter_map(|(lines, _)| lines[0].rank).collect();
    let errors =
        alike.map(|(lines, message)| lines[message.index].number).collect::<BTreeSet<_>>().len() as u64;
    Ok(Crash { log: name.to_owned(), failure, ranks: ranks.into_iter().collect(), errors })
}

/// After one error, launchers and libraries report vaguer ones that follow from it.
fn detail(kind: FailureKind) -> u8 {
    match kind {
        FailureKind::Killed => 0,
        FailureKind::Driver(_) => 1,
        _ => 2,
    }
}
