//! What a short report says beside its findings: which memories to show, and what fills them.

use crate::model::{Cause, Chart, Loop, MemoryReport, Report};
use whyoom_diagnose::MemoryId;
use whyoom_evidence::units::{MIB, count, number, size};
use whyoom_evidence::{Bytes, Step};

use crate::wording::{self, Row};

/// With more memories than this, each kind is shown by its fullest.
const MOST_MEMORIES: usize = 6;
/// A memory that never held this much, and has no finding, is not worth a line.
pub const NEGLIGIBLE: Bytes = MIB;
/// As many names as fit a line or two.
const MOST_PARTS: usize = 7;
const MOST_MODULES: usize = 4;
const MOST_LOOPS: usize = 3;

pub fn peak(memory: &MemoryReport) -> Bytes {
    memory.peak.or(memory.peak_requested).or(memory.last).unwrap_or(0)
}

/// Whether it ran out, or a finding is about it.
pub fn is_troubled(report: &Report, memory: &MemoryReport) -> bool {
    let ran_out = report.oom.as_ref().is_some_and(|oom| oom.memory == memory.name && oom.rank == memory.rank);
    ran_out
        || report.findings.iter().any(|finding| {
            finding.memory == memory.name
                && memory.rank.is_none_or(|rank| finding.ranks.is_empty() || finding.ranks.contains(&rank))
                && memory.pid.is_none_or(|pid| finding.pids.is_empty() || finding.pids.contains(&pid))
        })
}

/// The memories worth a line, each with a phrase on those it stands for.
pub fn memories(report: &Report) -> Vec<(&MemoryReport, Option<String>)> {
    let worthwhile = |memory: &&MemoryReport| {
        peak(memory) >= NEGLIGIBLE || (peak(memory) > 0 && is_troubled(report, memory))
    };
    let mut all: Vec<&MemoryReport> = report.memories.iter().filter(worthwhile).collect();
    if all.len() <= MOST_MEMORIES {
        return all.into_iter().map(|memory| (memory, None)).collect();
    }
    let kind = |memory: &MemoryReport| memory.name.kind();
    all.sort_by_key(|memory| (kind(memory), std::cmp::Reverse((is_troubled(report, memory), peak(memory)))));
    let others = |rest: &[&MemoryReport]| {
        let peaks = || rest.iter().map(|memory| peak(memory));
        let (low, high) = (size(peaks().min()?), size(peaks().max()?));
        let ranks: Option<Vec<u32>> = rest.iter().map(|memory| memory.rank).collect();
        let who = ranks.map_or(count(rest.len() as u64, "other"), |ranks| wording::ranks(&ranks));
        Some(if low == high { format!("{who}: peak {low}") } else { format!("{who}: peaks {low} to {high}") })
    };
    all.chunk_by(|a, b| kind(a) == kind(b)).map(|group| (group[0], others(&group[1..]))).collect()
}

/// The memories worth a line: those in trouble first, then cards, tensors and the host, the fullest first.
pub fn leading(report: &Report) -> Vec<&MemoryReport> {
    let mut all: Vec<&MemoryReport> = memories(report).into_iter().map(|(memory, _)| memory).collect();
    all.sort_by_key(|memory| {
        (!is_troubled(report, memory), memory.name.kind(), std::cmp::Reverse(peak(memory)))
    });
    all
}

/// The loops whose turns were counted as steps; of many, the longest.
pub fn loops(report: &Report) -> Option<Row> {
    // A loop that is reached in several ways is one loop to its reader.
    let mut distinct: Vec<Loop> = Vec::new();
    for each in &report.loops {
        match distinct.iter_mut().find(|it| (&it.kind, &it.at) == (&each.kind, &each.at)) {
            Some(known) => known.steps = known.steps.saturating_add(each.steps),
            None => distinct.push(each.clone()),
        }
    }
    let mut longest: Vec<(usize, &Loop)> = distinct.iter().enumerate().collect();
    longest.sort_by_key(|(_, it)| std::cmp::Reverse(it.steps));
    let rest = longest.split_off(MOST_LOOPS.min(longest.len()));
    longest.sort_by_key(|(at, _)| *at);
    let phrase = |it: &Loop| {
        let at = it.at.as_ref().map(|at| format!(" at {}", wording::location(at))).unwrap_or_default();
        format!("{} {}{at}", number(it.steps), it.kind)
    };
    let mut phrases: Vec<String> = longest.into_iter().map(|(_, it)| phrase(it)).collect();
    if !rest.is_empty() {
        let sum = rest.iter().fold(0, |sum: u64, (_, it)| sum.saturating_add(it.steps));
        phrases.push(format!("{} in {}", number(sum), count(rest.len() as u64, "other loop")));
    }
    (!phrases.is_empty()).then(|| Row::prose("steps", phrases.join(", ")))
}

/// What the memory that matters most is made of, and how host memory grew if that is in question.
pub fn breakdown(report: &Report) -> Vec<Row> {
    let fullest = |wanted: fn(&MemoryReport) -> bool| {
        let candidates = report.memories.iter().rev().filter(|memory| wanted(memory));
        candidates.max_by_key(|memory| {
            (
                is_troubled(report, memory),
                !matches!(memory.name, MemoryId::Cpu | MemoryId::Pinned),
                peak(memory),
            )
        })
    };
    let about_a_peak = report.oom.is_some()
        || report.findings.iter().any(|finding| matches!(finding.cause, Cause::Spike | Cause::TooBig));
    let about_the_host = report.findings.first().is_some_and(|finding| finding.memory == MemoryId::Host);

    let mut rows = Vec::new();
    if let Some(memory) = fullest(|memory| memory.has_known_parts).filter(|_| !about_the_host) {
        let name = wording::memory_name(report, memory);
        rows.push(Row::prose("peak", format!("{name}: {}", wording::parts(&memory.peak_parts, MOST_PARTS))));
        if about_a_peak && !memory.peak_modules.is_empty() {
            rows.push(Row::prose("modules", wording::parts(&memory.peak_modules, MOST_MODULES)));
        }
    }
    if let Some(memory) = fullest(|memory| !memory.card_parts.is_empty()).filter(|_| !about_the_host) {
        rows.push(Row::prose("card", wording::parts(&memory.card_parts, MOST_PARTS)));
    }
    if let Some(memory) = fullest(|memory| !memory.growth_parts.is_empty())
        && is_troubled(report, memory)
    {
        let phrases = wording::growth(&memory.growth_parts).into_iter().enumerate();
        rows.extend(
            phrases.map(|(index, phrase)| Row::prose(if index == 0 { "growth" } else { "" }, phrase)),
        );
    }
    rows
}

/// The timeline as at most `columns` bars that stand on zero, each the highest of its steps.
pub fn sparkline(chart: &Chart, columns: usize) -> String {
    const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let heights = heights(chart, columns);
    let top = heights.iter().copied().max().unwrap_or(0).max(1);
    heights.iter().map(|&height| BARS[(height as f64 / top as f64 * 7.0).round() as usize]).collect()
}

/// The highest level in each of at most `columns` equal runs of steps.
pub fn heights(chart: &Chart, columns: usize) -> Vec<Bytes> {
    let mut points: Vec<(Step, Bytes)> = chart.timeline.iter().map(|span| (span.step, span.peak)).collect();
    if points.is_empty() {
        points = chart.lines.first().map(|(_, points)| points.clone()).unwrap_or_default();
    }
    let [(first, _), .., (last, _)] = points[..] else { return Vec::new() };
    let steps = u128::from(last.saturating_sub(first)) + 1;
    let columns = steps.min(columns as u128);
    let column = |step: Step| (u128::from(step.saturating_sub(first)) * columns / steps) as usize;
    let mut heights = vec![0; columns as usize];
    let mut from = first;
    for (step, bytes) in points {
        for height in heights.iter_mut().take(column(step) + 1).skip(column(from)) {
            *height = bytes.max(*height);
        }
        from = step.saturating_add(1);
    }
    heights
}
