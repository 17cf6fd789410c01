//! The rows and phrases that every renderer shares.

use crate::model::{
    ChangedLine, Finding, GrowthPart, How, Location, MemoryReport, Note, NoteKind, Outcome, Part, Process,
    Report, Verdict,
};
use whyoom_evidence::units::{count, number, size};

pub const SIMULATED: &str = "no real GPU was used: sizes come from PyTorch's own allocator (allow 1% for an eager \
    transformer, and 5% or rarely 13% for other models), and the \
    tensors' values were never computed";

/// One labelled entry under a heading.
pub struct Row {
    pub label: &'static str,
    pub text: String,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Prose,
    /// To be typed or copied as it stands.
    Code,
    Removed,
    Added,
}

impl Row {
    pub fn prose(label: &'static str, text: impl Into<String>) -> Row {
        Row { label, text: text.into(), kind: Kind::Prose }
    }

    pub fn code(label: &'static str, text: impl Into<String>) -> Row {
        Row { label, text: text.into(), kind: Kind::Code }
    }
}

/// How the program failed, unless the first finding opens by saying so.
pub fn failure(report: &Report) -> Option<&str> {
    report.failure.as_deref().filter(|_| !report.findings.first().is_some_and(|first| first.tells_failure))
}

pub fn verdict(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Problem => "problem",
        Verdict::Healthy => "healthy",
        Verdict::Inconclusive => "inconclusive",
    }
}

pub fn location(at: &Location) -> String {
    format!("{}:{}", at.file, at.line)
}

/// `rank 3`, or `ranks 0-3, 8`.
pub fn ranks(ranks: &[u32]) -> String {
    let mut ranks = ranks.to_vec();
    ranks.sort_unstable();
    ranks.dedup();
    let ranges: Vec<String> = ranks
        .chunk_by(|a, b| b - a == 1)
        .map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        })
        .collect();
    format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, ranges.join(", "))
}

/// A memory's name, with what sets it apart from the report's others.
pub fn memory_name(report: &Report, memory: &MemoryReport) -> String {
    let several_nodes = report.memories.iter().any(|other| other.node != memory.node);
    match (memory.rank, &memory.node) {
        (Some(rank), _) => format!("{} rank {rank}", memory.name),
        _ if let Some(pid) = memory.pid => format!("{} pid {pid}", memory.name),
        (None, Some(node)) if several_nodes => format!("{} on {node}", memory.name),
        _ => memory.name.to_string(),
    }
}

/// What is said of a finding between its holder and its source lines.
pub fn facts(finding: &Finding) -> Vec<Row> {
    let mut rows = Vec::new();
    match (finding.process == Process::Worker, finding.ranks.is_empty()) {
        (true, true) => rows.push(Row::prose("in", "DataLoader workers")),
        (true, false) => {
            rows.push(Row::prose("in", format!("DataLoader workers of {}", ranks(&finding.ranks))))
        }
        (false, false) => rows.push(Row::prose("in", ranks(&finding.ranks))),
        (false, true) => {}
    }
    if let [first, others @ ..] = &finding.pids[..] {
        let others = Some(others.len() as u64).filter(|&others| others > 0);
        let others = others.map(|others| format!(" and {}", count(others, "other"))).unwrap_or_default();
        rows.push(Row::prose("in", format!("process {first}{others}")));
    }
    let unmarked = |at: &&Location| finding.marks.iter().all(|mark| mark.at != **at);
    if let Some(at) = finding.allocated_at.as_ref().filter(unmarked) {
        rows.push(Row::code("made at", location(at)));
    }
    if let Some(at) =
        finding.blame.as_ref().filter(unmarked).filter(|at| finding.allocated_at.as_ref() != Some(at))
    {
        rows.push(Row::code("look at", location(at)));
    }
    for (index, detail) in finding.details.iter().enumerate() {
        rows.push(Row::prose(if index == 0 { "seen" } else { "" }, detail));
    }
    rows.extend(finding.basis.map(|basis| Row::prose("basis", basis)));
    if let Some(step) = finding.full_at_step {
        // Pinned memory has no limit of its own.
        let memory = finding.memory.to_string().replace("pinned", "host");
        let text = format!("at this rate {memory} is full at about step {}", number(step));
        rows.push(Row::prose("forecast", text));
    }
    rows
}

/// What to do about a finding, in paragraphs.
pub fn cure(finding: &Finding) -> Vec<Vec<Row>> {
    let mut fix = Vec::new();
    if !finding.advice.is_empty() {
        fix.push(Row::prose("", &finding.advice));
    }
    fix.extend(changed_lines(&finding.changes));
    fix.extend(finding.settings.iter().map(|set| Row::code("", format!("{}={}", set.name, set.value))));
    if let Some(first) = fix.first_mut() {
        first.label = "fix";
    }
    for (index, remedy) in finding.remedies.iter().enumerate() {
        let saving = remedy.saves.map(|bytes| format!(" (saves about {})", size(bytes))).unwrap_or_default();
        fix.push(Row::prose(if index == 0 { "options" } else { "" }, format!("{}{saving}", remedy.change)));
    }
    let verified = finding.verification.iter().map(|verification| {
        let outcome = match verification.result {
            Outcome::Fixed => "fixed",
            Outcome::NoEffect => "not fixed",
            Outcome::Broke => "the change broke the program",
            Outcome::Inconclusive => "inconclusive",
        };
        Row::prose("rerun", format!("{outcome}: {}", verification.summary))
    });
    let no_help = finding.no_help.iter().map(|text| Row::prose("no help", text));
    [fix, verified.collect(), no_help.collect()].into_iter().filter(|rows| !rows.is_empty()).collect()
}

/// A patch's changes, less the indentation that they share.
fn changed_lines(changes: &[ChangedLine]) -> Vec<Row> {
    let indent = shared_indent(changes.iter().map(|line| line.text.as_str()));
    let row = |line: &ChangedLine| {
        let (sign, kind) = if line.is_added { ('+', Kind::Added) } else { ('-', Kind::Removed) };
        Row { label: "", text: format!("{sign} {}", line.text.get(indent..).unwrap_or_default()), kind }
    };
    changes.iter().map(row).collect()
}

/// How many bytes of indentation all the lines that are not blank have.
pub fn shared_indent<'a>(lines: impl Iterator<Item = &'a str>) -> usize {
    let indent = |line: &str| line.len() - line.trim_start_matches([' ', '\t']).len();
    lines.filter(|line| !line.trim().is_empty()).map(indent).min().unwrap_or(0)
}

/// The failed allocation, in one sentence, if anything is known of it.
pub fn oom(report: &Report) -> Option<String> {
    let oom = report.oom.as_ref().filter(|oom| oom.requested.is_some() || oom.at.is_some())?;
    let mut text = oom.memory.to_string();
    text.extend(oom.rank.map(|rank| format!(" of rank {rank}")));
    text += &oom.requested.map_or(" ran out".into(), |bytes| format!(" could not give {}", size(bytes)));
    text.extend(oom.at.as_ref().map(|at| format!(" at {}", location(at))));
    let step = report.ended.step.filter(|&step| step > 0 && report.ended.how == Some(How::Oom));
    text.extend(step.map(|step| format!(" in step {}", number(step))));
    let figures = [
        (oom.allocated, "allocated"),
        (oom.reserved, "reserved"),
        (oom.free, "free"),
        (oom.capacity, "in all"),
    ];
    let figures: Vec<String> =
        figures.iter().filter_map(|(bytes, name)| Some(format!("{} {name}", size((*bytes)?)))).collect();
    if !figures.is_empty() {
        text += &format!(" ({})", figures.join(", "));
    }
    text.extend(oom.needed.map(|bytes| format!("; with no limit its peak is {}", size(bytes))));
    Some(text)
}

/// A memory's peak and final level.
pub fn levels(memory: &MemoryReport) -> String {
    let of = memory.capacity.map(|bytes| format!(" of {}", size(bytes))).unwrap_or_default();
    let figures = [
        (memory.peak.map(|bytes| format!("peak {}{of}", size(bytes))))
            .or(memory.peak_requested.map(|bytes| format!("peak {} before rounding", size(bytes)))),
        memory.last.map(|bytes| format!("final {}", size(bytes))),
        memory.peak_reserved.or(memory.final_reserved).map(|bytes| format!("reserved {}", size(bytes))),
    ];
    figures.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

/// The largest `most` of `parts`, as `activations 1.2 GiB, parameters 400 MiB`.
pub fn parts(parts: &[Part], most: usize) -> String {
    let mut parts: Vec<&Part> = parts.iter().filter(|part| part.bytes > 0).collect();
    parts.sort_by_key(|part| std::cmp::Reverse(part.bytes));
    let mut named: Vec<String> =
        parts.iter().take(most).map(|part| format!("{} {}", part.name, size(part.bytes))).collect();
    if let Some(rest) = parts.get(most..).filter(|rest| !rest.is_empty()) {
        let bytes = rest.iter().fold(0, |sum: u64, part| sum.saturating_add(part.bytes));
        named.push(format!("{} in {}", size(bytes), count(rest.len() as u64, "other")));
    }
    named.join(", ")
}

/// Growth of host memory: one phrase for each kind of process.
pub fn growth(parts: &[GrowthPart]) -> Vec<String> {
    let mut parts: Vec<&GrowthPart> = parts.iter().filter(|part| part.bytes != 0).collect();
    parts.sort_by_key(|part| (&part.process, std::cmp::Reverse(part.bytes)));
    let phrase = |parts: &[&GrowthPart]| {
        let named: Vec<String> =
            parts.iter().map(|part| format!("{} {}", part.name, change(part.bytes.into()))).collect();
        format!("{}: {}", parts[0].process, named.join(", "))
    };
    parts.chunk_by(|a, b| a.process == b.process).map(phrase).collect()
}

/// A difference of sizes, with its sign.
pub fn change(bytes: i128) -> String {
    let sign = if bytes < 0 { '-' } else { '+' };
    format!("{sign}{}", size(bytes.unsigned_abs().try_into().unwrap_or(u64::MAX)))
}

pub fn note(note: &Note) -> Vec<Row> {
    let label = match note.kind {
        NoteKind::Possibility => "maybe",
        NoteKind::Next => "next",
        NoteKind::Missing => "unknown",
        _ => "note",
    };
    let command = note.command.iter().map(|command| Row::code("", command));
    [Row::prose(label, &note.shown)].into_iter().chain(command).collect()
}
