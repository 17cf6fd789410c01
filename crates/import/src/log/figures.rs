//! The figures in and around a message.

use regex::Regex;
use whyoom_evidence::units::parse_size;
use whyoom_evidence::{Bytes, Enforcer, Expandable, FailureKind, Figures, HostFigures, HostProcess};
use whyoom_knowledge::errors::figures::*;

use super::lines::Line;
use super::messages::{self, Message};
use super::pattern;

const SIZE: &str = r"([0-9]+(?:\.[0-9]*)?(?:[kmgt](?:ib|b|i)|bytes))";
/// The kernel's report has a line for each process, between its figures and its kill.
const KERNEL_REPORT_LINES: usize = 2000;
/// Ray's table, or a container's limits, follow its message within this many lines.
const TABLE_LINES: usize = 40;

/// A message's squeezed text.
struct Text(String);

impl Text {
    fn word(&self, wordings: Wordings) -> Option<&str> {
        wordings.iter().find_map(|wording| Some(sized(wording).captures(&self.0)?.get(1)?.as_str()))
    }

    fn size(&self, wordings: Wordings) -> Option<Bytes> {
        bytes(self.word(wordings)?)
    }

    fn number<T: std::str::FromStr>(&self, wordings: Wordings) -> Option<T> {
        self.word(wordings)?.parse().ok()
    }

    /// The two figures of each place that a wording fits.
    fn pairs(&self, wording: &str) -> Vec<[&str; 2]> {
        sized(wording).captures_iter(&self.0).map(|found| found.extract().1).collect()
    }
}

fn sized(wording: &str) -> Regex {
    pattern(&wording.replace('#', SIZE))
}

/// Kubernetes writes `8Gi`.
fn bytes(size: &str) -> Option<Bytes> {
    parse_size(size.trim_end_matches('i'))
}

fn gibibytes(number: &str) -> Option<Bytes> {
    parse_size(&format!("{number}g"))
}

/// What was asked for, and what the device had.
pub fn of_request(lines: &[Line], message: &Message) -> Figures {
    use FailureKind::*;
    let text = Text(messages::text(lines, message));
    let requested = text.size(REQUESTED);
    match message.kind {
        Allocator(_) => of_allocator(&text, requested),
        Host | TensorMapping | FileMapping | Driver(_) => {
            Figures { requested: requested.filter(|&bytes| bytes > 0), ..Figures::default() }
        }
        KvCache => Figures {
            requested,
            free: text.size(FREE),
            tokens_wanted: text.number(TOKENS_WANTED),
            tokens_possible: text.number(TOKENS_POSSIBLE),
            ..Figures::default()
        },
        NotFreeAtStart => Figures {
            device: text.number(DEVICE),
            requested,
            capacity: text.size(CAPACITY),
            free: text.word(FREE_AT_START).and_then(gibibytes),
            ..Figures::default()
        },
        _ => Figures::default(),
    }
}

fn of_allocator(text: &Text, requested: Option<Bytes>) -> Figures {
    let (allocated, private_pools) = (text.size(ALLOCATED), text.size(PRIVATE_POOLS));
    let with_allocated = |wordings| allocated?.checked_add(text.size(wordings)?);
    let expandable = EXPANDABLE.iter().find(|(mark, _)| text.0.contains(mark));
    Figures {
        device: text.number(DEVICE),
        requested,
        capacity: text.size(CAPACITY),
        free: text.size(FREE),
        allocated: allocated.map(|bytes| bytes.saturating_sub(private_pools.unwrap_or(0))),
        reserved: text.size(RESERVED).or_else(|| with_allocated(CACHED)),
        private_pools,
        expandable: expandable.map_or(Expandable::Off, |row| row.1),
        allowed: text.size(ALLOWED),
        // Some virtual GPUs give 0 for every process.
        this_process: (text.size(THIS_PROCESS).filter(|&bytes| bytes > 0))
            .or_else(|| with_allocated(OTHER_ALLOCATIONS)),
        processes: (text.pairs(PROCESS).into_iter())
            .filter_map(|[id, size]| Some((id.parse().ok()?, bytes(size)?)))
            .collect(),
        ..Figures::default()
    }
}

pub fn names_victim(line: &Line) -> bool {
    NAMES_VICTIM.iter().any(|words| line.text.contains(words))
}

/// Who was killed, and at what level.
pub fn of_kill(lines: &[Line], message: &Message) -> HostFigures {
    let FailureKind::OomKilled(enforcer) = message.kind else { return HostFigures::default() };
    let text = Text(messages::text(lines, message));
    let victim = text.size(VICTIM_PRIVATE).map(|private| HostProcess {
        id: text.number(VICTIM_ID),
        name: text.word(VICTIM_NAME).map(str::to_owned),
        private,
        shared: text.size(VICTIM_SHARED).unwrap_or(0),
    });
    let mut figures = HostFigures { victim, ..HostFigures::default() };
    match enforcer {
        Enforcer::Cgroup => read_cgroup(&lines[..=message.index], &mut figures),
        Enforcer::Eviction => {
            let containers = text.pairs(POD_REQUEST).into_iter().map(|pair| pair.map(bytes));
            [figures.used, figures.request] = containers.max().unwrap_or([text.size(USED), None]);
        }
        Enforcer::Ray | Enforcer::Other => {
            let unitless = |word: &&str| word.ends_with(|last: char| last.is_ascii_digit());
            figures.used = text.word(USED).filter(unitless).and_then(gibibytes).or_else(|| text.size(USED));
            figures.limit = text.size(LIMIT);
            figures.largest = largest(&lines[message.index..]);
        }
        Enforcer::Container => {
            figures.limit =
                following(own_container(&lines[message.index..]), CONTAINER_LIMIT).and_then(|it| bytes(&it))
        }
        Enforcer::Slurm => {
            let after = &lines[message.index..];
            let limit = following(after, SLURM_LIMIT).map(|it| format!("{it}k"));
            let limit = limit.or_else(|| SLURM_REPORTED_LIMIT.iter().find_map(|it| following(after, it)));
            figures.limit = limit.or_else(|| in_sacct(&lines[..=message.index])).and_then(|it| bytes(&it));
        }
        Enforcer::Machine => {}
    }
    figures
}

/// From the kernel's report that ends on the last of `lines`.
fn read_cgroup(lines: &[Line], figures: &mut HostFigures) {
    let (usage, path) = (pattern(CGROUP_USAGE), pattern(CGROUP_PATH));
    let report =
        lines.iter().rev().take(KERNEL_REPORT_LINES).take_while(|it| !it.text.contains(KERNEL_REPORT));
    for line in report {
        if let Some(found) = path.captures(line.text) {
            figures.cgroup.get_or_insert_with(|| found[1].to_owned());
        }
        if let Some(found) = usage.captures(line.text).filter(|_| figures.limit.is_none()) {
            (figures.used, figures.limit) = (bytes(&found[1]), bytes(&found[2]));
        }
    }
}

/// What the job on the last of `lines` asked for. Its own row has no other size, since use is counted for its steps.
fn in_sacct(lines: &[Line]) -> Option<String> {
    let fields = |line: &Line| Vec::from_iter(line.text.split([' ', '\t', '|']).map(str::to_owned));
    let job = lines.last()?.text.split([' ', '\t', '|', '.']).next()?;
    let header = lines.iter().rposition(|line| line.text.contains(SACCT_REQUEST_COLUMN))?;
    let (row, size) = (lines[header..].iter().map(fields).find(|row| row[0] == job)?, pattern(SACCT_REQUEST));
    let sizes: Vec<_> = row.iter().filter_map(|field| Some(size.captures(field)?[1].to_owned())).collect();
    <[String; 1]>::try_from(sizes).ok().map(|[size]| size)
}

fn table(lines: &[Line]) -> String {
    lines.iter().take(TABLE_LINES).map(|line| line.text).collect::<Vec<_>>().join("\n")
}

fn own_container<'a>(lines: &'a [Line<'a>]) -> &'a [Line<'a>] {
    lines.split(|line| AFTER_LIMITS.iter().any(|it| line.text.starts_with(it))).next().unwrap_or(lines)
}

/// The figure of a wording that is in or soon after a message.
fn following(lines: &[Line], wording: &str) -> Option<String> {
    Some(pattern(wording).captures(&table(lines))?[1].to_owned())
}

fn largest(lines: &[Line]) -> Option<HostProcess> {
    let table = table(lines);
    let [id, size, name] = pattern(LARGEST_PROCESS).captures(&table)?.extract().1;
    Some(HostProcess { id: id.parse().ok(), name: Some(name.into()), private: gibibytes(size)?, shared: 0 })
}
