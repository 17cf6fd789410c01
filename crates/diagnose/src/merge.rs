//! One root cause is one finding, in however many workers and ranks it shows.

use std::collections::{BTreeMap, BTreeSet};

use whyoom_evidence::{Bytes, Process};

use crate::causes::native::Native;
use crate::growth::slow_growth;
use crate::thresholds::{GROWTH, SPIKE, total};
use crate::{Cause, Finding, MemoryFigures, MemoryId, Note, Problem, ProcessKind};

/// A rank stands out when its peak is this many times the median's.
const OUTLIER: f64 = 1.25;

/// Findings that agree in all of this are the same.
fn identity(finding: &Finding) -> impl PartialEq + use<> {
    let holder = finding.holder.clone().filter(|_| finding.blame.is_none());
    (finding.cause(), finding.memory.kind(), finding.process, finding.blamed_at().cloned(), holder)
}

fn grouped<T>(items: Vec<T>, finding: impl Fn(&T) -> &Finding) -> Vec<Vec<T>> {
    let mut groups: Vec<Vec<T>> = Vec::new();
    for item in items {
        let wanted = identity(finding(&item));
        match groups.iter_mut().find(|group| identity(finding(&group[0])) == wanted) {
            Some(group) => group.push(item),
            None => groups.push(vec![item]),
        }
    }
    groups
}

/// Adds up what one machine's workers show. What is still small becomes a note.
pub fn workers(found: Vec<(Finding, &Process)>, notes: &mut Vec<Note>) -> Vec<Finding> {
    let mut merged = Vec::new();
    for group in grouped(found, |(finding, _)| finding) {
        let Some((largest, process)) = group.iter().max_by_key(|(finding, _)| finding.bytes) else {
            continue;
        };
        // Workers that are restarted each epoch do not add up across epochs.
        let midlife = process.started + process.seconds / 2.0;
        let is_sibling = |other: &Process| {
            other.parent == process.parent
                && (other.started..=other.started + other.seconds).contains(&midlife)
        };
        let siblings: Vec<&Finding> =
            group.iter().filter(|(_, other)| is_sibling(other)).map(|(finding, _)| finding).collect();
        let mut finding = largest.clone();
        finding.bytes = Some(total(siblings.iter().filter_map(|finding| finding.bytes)));
        finding.ranks = ranks_of(group.iter().map(|(finding, _)| finding));
        // A worker's steps are its own batches, a fraction of the loop's.
        finding.full_at_step = finding.full_at_step.map(|step| {
            step.saturating_add(process.steps.saturating_mul(siblings.len().saturating_sub(1) as u64))
        });
        if finding.cause() != Cause::WorkerCuda {
            finding.memory = MemoryId::Host;
        }
        finding.workers = siblings.len() as u64;
        if finding.cause() == Cause::WorkerCuda || finding.bytes >= Some(GROWTH) {
            merged.push(finding);
        } else if finding.growth.is_some() {
            notes.push(slow_growth(&finding));
        }
    }
    merged
}

fn ranks_of<'a>(findings: impl Iterator<Item = &'a Finding>) -> Vec<u32> {
    let mut ranks: Vec<u32> = findings.flat_map(|finding| finding.ranks.iter().copied()).collect();
    ranks.sort_unstable();
    ranks.dedup();
    ranks
}

/// Collapses identical findings, keeping the worst of each, and puts the most important first.
pub fn ranks(found: Vec<Finding>) -> Vec<Finding> {
    let collapse = |group: Vec<Finding>| {
        let ranks = ranks_of(group.iter());
        let pids: BTreeSet<u32> = group.iter().flat_map(|finding| finding.pids.iter().copied()).collect();
        Some(Finding {
            ranks,
            pids: pids.into_iter().collect(),
            ..group.into_iter().max_by_key(|finding| (finding.ran_out.is_some(), finding.bytes))?
        })
    };
    let mut merged: Vec<Finding> =
        grouped(found, |finding| finding).into_iter().filter_map(collapse).collect();
    // A dataset that a worker fills in is also copied; that is the same mistake.
    let filled = total(
        merged
            .iter()
            .filter(|f| {
                f.process == ProcessKind::Worker && f.growth.is_some() && f.cause() != Cause::WorkerCopy
            })
            .filter_map(|f| f.bytes),
    );
    merged.retain(|finding| finding.cause() != Cause::WorkerCopy || finding.bytes > Some(filled));
    // What passes through the host on its way to a card can show in both.
    let all = merged.clone();
    merged.retain(|finding| {
        let is_larger_twin = |other: &Finding| {
            (other.cause(), other.blamed_at()) == (finding.cause(), finding.blamed_at())
                && other.memory.is_card()
                && other.bytes >= finding.bytes
        };
        finding.memory != MemoryId::Cpu
            || finding.blame.is_none()
            || finding.ran_out.is_some()
            || !all.iter().any(is_larger_twin)
    });
    let is_known = |finding: &Finding| finding.cause() != Cause::Unexplained;
    let has_leak = merged.iter().any(|finding| matches!(finding.problem, Problem::Leak(_)));
    merged.sort_by_key(|finding| {
        std::cmp::Reverse((
            finding.ran_out.is_some(),
            finding.cause() == Cause::WorkerCuda,
            is_known(finding),
            // A heap's holes lie between what a leak keeps, so they may go with it. A cache of kernels is mostly holes.
            !(has_leak
                && matches!(
                    finding.problem,
                    Problem::HeapFragmentation(_) | Problem::Native(Native::KernelCache)
                )),
            finding.bytes,
        ))
    });
    merged
}

/// Names the ranks whose peak is far above the others'.
pub fn outliers(memories: &[MemoryFigures]) -> Vec<Note> {
    let mut by_kind: BTreeMap<MemoryId, Vec<(Bytes, u32)>> = BTreeMap::new();
    for memory in memories {
        by_kind.entry(memory.id.kind()).or_default().extend(memory.peak.zip(memory.rank));
    }
    let note =
        |(memory, mut peaks): (MemoryId, Vec<(Bytes, u32)>)| {
            peaks.sort_unstable();
            let (&(peak, rank), &(typical, _)) = (peaks.last()?, peaks.get((peaks.len() - 1) / 2)?);
            (peak as f64 >= OUTLIER * typical as f64 && peak - typical >= SPIKE)
                .then_some(Note::RankStandsOut { rank, memory, peak, typical })
        };
    by_kind.into_iter().filter_map(note).collect()
}
