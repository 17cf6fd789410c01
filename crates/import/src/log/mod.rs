//! Out-of-memory errors in a pasted message or a whole log.

mod figures;
mod lines;
mod messages;
mod progress;
mod traceback;

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;

use whyoom_evidence::units::size;
use whyoom_evidence::{Crash, Enforcer, Failure, FailureKind, System, Unrelated};
use whyoom_knowledge::errors::{
    APPLICATIONS, ENDS_OTHER_RANKS, LAUNCHERS, RERUNS_SCRIPT, SYSTEMS, WORLD_SIZES,
};

use crate::{Error, limits};
use lines::Line;

/// Compiles a pattern that is written in whyoom.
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
    let found: Vec<Found> =
        ranks.values().flat_map(|lines| messages::find(lines).into_iter().map(|m| (&lines[..], m))).collect();

    let (lines, last) = decisive(&found).ok_or(Error::NoError)?;
    let line = &lines[last.index];
    let traceback = traceback::of(lines, last.index);
    let progress = progress::before(line.number, ranks.values());
    // Buffered output, and errors at shutdown, may follow the traceback of a fatal error too.
    if traceback.is_empty()
        && !text.contains("Exception ignored")
        && traceback::ends_with_other_error(lines)
        && progress::went_beyond(&progress, ranks.values())
    {
        let failure = Failure {
            kind: FailureKind::Unrelated(Unrelated::LaterError),
            line: line.number,
            ..Failure::default()
        };
        return Ok(Crash { log: name.to_owned(), failure, errors: 1, ..Crash::default() });
    }
    let failure = Failure {
        kind: last.kind,
        line: line.number,
        rank: line.rank,
        figures: figures::of_request(lines, last),
        host: figures::of_kill(lines, last),
        last_code: traceback::last_code(&traceback, &lines[..last.index]),
        traceback,
    };
    let launcher = LAUNCHERS.iter().find(|(mark, _)| text.contains(mark)).map(|&(_, launcher)| launcher);
    let system =
        marked(SYSTEMS, &text).or_else(|| failure.traceback.iter().find_map(|it| system_of(&it.0.file)));
    let alike = found.iter().filter(|(_, message)| message.kind == last.kind);
    let ranks: BTreeSet<u32> = alike.clone().filter_map(|(lines, _)| lines[0].rank).collect();
    // A traceback quotes the line that raises the error, with its words.
    let told =
        alike.map(|(lines, message)| &lines[message.index]).filter(|line| !line.text.contains("raise "));
    let errors = told.map(|line| line.number).collect::<BTreeSet<_>>().len().max(1) as u64;
    Ok(Crash {
        log: name.to_owned(),
        failure,
        ranks: ranks.into_iter().collect(),
        errors,
        progress,
        launcher,
        world_size: WORLD_SIZES.iter().find(|(_, sign)| pattern(sign).is_match(&text)).map(|row| row.0),
        reruns_script: text.contains(RERUNS_SCRIPT),
        application: marked(APPLICATIONS, &text),
        system,
    })
}

/// The first row with a mark that is in the text.
fn marked<T: Copy>(table: &[(T, &[&str])], text: &str) -> Option<T> {
    table.iter().find(|(_, marks)| marks.iter().any(|mark| text.contains(mark))).map(|row| row.0)
}

fn system_of(path: &str) -> Option<System> {
    path.contains('\\').then_some(System::Windows).or(path.starts_with("/Users/").then_some(System::MacOs))
}

/// A message, with the lines of its rank.
type Found<'a> = (&'a [Line<'a>], messages::Message);

/// The last of the messages that say most.
fn decisive<'a>(found: &'a [Found<'a>]) -> Option<&'a Found<'a>> {
    let number = |(lines, message): &Found| lines[message.index].number;
    let last = found.iter().max_by_key(|it| (detail(it.1.kind), number(it)))?;
    let has_died =
        |it: &&Found| it.1.kind == FailureKind::Vanished && !it.0[it.1.index].text.contains(ENDS_OTHER_RANKS);
    let lacks_library = |it: &&Found| it.1.kind == FailureKind::Unrelated(Unrelated::MissingLibrary);
    match last.1.kind {
        FailureKind::OomKilled(_) => {}
        // A rank's own error may be that its worker died.
        FailureKind::Unrelated(Unrelated::OwnError) => return found.iter().find(has_died).or(Some(last)),
        FailureKind::Indirect(_) => return found.iter().find(lacks_library).or(Some(last)),
        _ => return Some(last),
    }
    // One kill may be reported several times over, and only some of the reporters give figures.
    use Enforcer::{Cgroup, Eviction, Machine, Ray};
    let with_figures = found
        .iter()
        .filter(|it| matches!(it.1.kind, FailureKind::OomKilled(Machine | Cgroup | Eviction | Ray)));
    let names_victim = |it: &Found| figures::names_victim(&it.0[it.1.index]);
    with_figures.max_by_key(|it| (names_victim(it), number(it))).or(Some(last))
}

/// After one error, launchers and libraries report vaguer ones that follow from it.
fn detail(kind: FailureKind) -> u8 {
    match kind {
        FailureKind::Vanished => 0,
        FailureKind::Unrelated(
            Unrelated::NativeCrash
            | Unrelated::CollectiveTimeout
            | Unrelated::OwnError
            | Unrelated::HangUp
            | Unrelated::MissingLibrary,
        ) => 1,
        FailureKind::Killed | FailureKind::BusError => 2,
        FailureKind::Unfamiliar | FailureKind::Indirect(_) | FailureKind::Descriptors => 3,
        FailureKind::Unrelated(_) | FailureKind::WorkerKilled => 4,
        FailureKind::Driver(_) | FailureKind::AllocatorInBrief(_) | FailureKind::AsyncAllocator => 5,
        _ => 6,
    }
}
