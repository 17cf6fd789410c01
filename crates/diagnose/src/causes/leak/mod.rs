//! Things that pile up: `retained`, `graph`, `view` and `cycle`. Each stack's live bytes say what
//! grows, and the census that saw most of them says who holds it.

mod candidates;
mod harmless;
mod holder;
mod limit;
mod shared_memory;
mod site_trends;
#[cfg(test)]
mod tests;

pub(super) use candidates::keeps_only_latest;
pub use harmless::Harmless;
pub(crate) use holder::{holds_figures, of_objects};
pub use limit::Limit;
pub(crate) use limit::Room;
pub use shared_memory::{Descriptors, SharedMemory};
use whyoom_blame::Attempt;
use whyoom_evidence::{Bytes, Held, Holding, Link, Memory, Root};
use whyoom_knowledge::Activity;
use whyoom_knowledge::frameworks::settings::Buffer;

use self::candidates::candidates;
use crate::context::{Context, Results};
use crate::thresholds::{FEWEST_STEPS, GROWTH, NOTEWORTHY, scale, share};
use crate::trend::{Shape, Trend};
use crate::{Basis, Cause, Finding, Holder, Location, MemoryId, Note, Problem, Subject, growth, holders};

/// Holders that are looked for in the source; more would not fit a report.
const MOST_HOLDERS: usize = 24;
/// Growth that fills this part of a memory that then ran out is a finding at any size.
const FATAL_SHARE: f64 = 0.2;
/// Of the other growth that is merged into a finding, this many are named, each at least this part of it.
const MOST_MERGED: usize = 2;
const MERGED_SHARE: f64 = 0.05;
/// A container is constant if it is written to in one step in this many, and holds fewer than this many
/// blocks. This many are named.
const WRITTEN_EVERY: u64 = 8;
const FEW_BLOCKS: u64 = 16;
const MOST_CONSTANT: usize = 2;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Leak {
    pub kind: Kind,
    /// The installed package whose container the holder is.
    pub library: Option<String>,
    /// Set if that package has a setting for this holder.
    pub buffer: Option<Buffer>,
    pub owner: Option<Owner>,
    /// Where it was seen to grow, if the blamed line only sets it up.
    pub grew_at: Option<crate::Line>,
    /// The holder's own limit, at which it will not fit.
    pub limit: Option<Limit>,
    /// Whether the memory came back once the loop had ended.
    pub released_later: bool,
    /// Whether it is history without its saved tensors, which a backward pass has freed.
    pub only_nodes: bool,
    /// Whether the run ended inside the loop, at whose end the holder might have been emptied.
    pub loop_unfinished: bool,
    /// Whether it is the history of an evaluation loop, in a program that trains elsewhere.
    pub no_backward_seen: bool,
    pub merged: Vec<Merged>,
    /// Set if what is kept is workers' batches.
    pub shared_memory: Option<SharedMemory>,
    /// The loop's attempts to free memory, which a live reference defeats.
    pub futile: Vec<Attempt>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    #[default]
    Retained,
    Graph,
    View,
    Cycle,
    NoHolder(NoHolder),
}

/// Whose attribute the container is, where its path does not say.
#[derive(Clone, Debug, PartialEq)]
pub enum Owner {
    /// One item of a list, as a callback is.
    Instance { class: String, attribute: String },
    /// The class itself, so that all its instances share it.
    Class,
}

/// Why tensors grow with no known holder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoHolder {
    Snapshot,
    NoCensus,
    /// A census found no Python object that leads to them.
    NativeCode,
    /// They are cuBLAS's.
    Workspaces,
}

/// Other growth with the same root cause.
#[derive(Clone, Debug, PartialEq)]
pub enum Merged {
    /// Another container that the same line fills.
    Holder(Holder),
    /// Another line of a snapshot, which cannot tell causes apart.
    Line { at: Location, per_step: Bytes },
}

impl Leak {
    pub(super) fn cause(&self) -> Cause {
        match self.kind {
            Kind::Retained => Cause::Retained,
            Kind::Graph => Cause::Graph,
            Kind::View => Cause::View,
            Kind::Cycle => Cause::Cycle,
            Kind::NoHolder(NoHolder::Workspaces) => Cause::Native,
            Kind::NoHolder(_) => Cause::Unexplained,
        }
    }
}

/// Changes the facts of a finding that this module made.
pub(crate) fn amend(finding: &mut Finding, change: impl FnOnce(&mut Leak)) {
    if let Problem::Leak(leak) = &mut finding.problem {
        change(leak);
    }
}

pub(super) fn find(cx: &Context, memory: &Memory, results: &mut Results) {
    let (all, room) = (candidates(cx, memory), room(cx, memory));
    let mut leaks: Vec<(Finding, Trend)> = Vec::new();
    for candidate in all.iter().take(MOST_HOLDERS) {
        let (trend, mut finding) = (candidate.trend(), holder::of_tensors(cx, memory, candidate));
        growth::set(&mut finding, trend);
        let limit =
            Limit::of(finding.advice.as_ref(), &candidate.holder, holders::block_bytes, trend.bytes, room);
        amend(&mut finding, |leak| {
            (leak.limit, leak.released_later) = (limit.filter(|limit| !limit.fits), candidate.was_released());
        });
        let growth = harmless::Growth { cx, memory, candidate, all: &all, finding: &finding, trend, limit };
        match growth.harmless() {
            Some(reason) => results.notes.extend(note(&finding, reason)),
            None => merge(cx, &mut leaks, finding, trend),
        }
    }

    let before = results.findings.len();
    for (mut finding, trend) in leaks {
        growth::set(&mut finding, trend);
        growth::forecast(cx, &mut finding, room.used, room.capacity);
        let shared = (finding.memory == MemoryId::Host).then(|| SharedMemory::of(cx));
        let urgent = shared.as_ref().is_some_and(SharedMemory::is_running_out)
            || (cx.ran_out_of(memory.device) && share(trend.bytes, peak(memory)) >= FATAL_SHARE);
        amend(&mut finding, |leak| leak.shared_memory = shared);
        let matters = trend.shape == Shape::Growing || trend.bytes >= GROWTH;
        if urgent || (matters && cx.process.steps >= FEWEST_STEPS) {
            growth::report(cx, finding, urgent, results);
        } else if finding.cause() == Cause::Graph
            || finding.cause() == Cause::Cycle && trend.bytes >= NOTEWORTHY
        {
            results.notes.push(growth::slow_growth(&finding));
        }
    }
    if results.findings.len() > before && !cx.process.worker {
        results.notes.extend(constant_containers(cx, memory));
    }
}

fn peak(memory: &Memory) -> Bytes {
    memory.summit.as_ref().map_or(memory.last, |summit| summit.bytes)
}

fn room(cx: &Context, memory: &Memory) -> Room {
    // CPU tensors share their memory with the rest of the process.
    let latest = cx.process.host.last().filter(|_| !memory.device.is_card());
    let beside = latest.map_or(0, |host| host.anonymous.saturating_sub(host.tensors));
    Room { used: peak(memory).saturating_add(beside), capacity: cx.capacity(memory) }
}

/// The note on growth that is harmless, if someone might have taken it for a leak.
pub(crate) fn note(finding: &Finding, reason: Harmless) -> Option<Note> {
    (reason.is_worth_telling() && finding.holder.is_some() && finding.bytes >= Some(NOTEWORTHY))
        .then(|| Note::Harmless { subject: Subject::of(finding), reason })
}

/// Containers that one line fills are one root cause. A snapshot cannot tell causes apart.
fn merge(cx: &Context, leaks: &mut Vec<(Finding, Trend)>, mut finding: Finding, trend: Trend) {
    let is_same = |other: &Finding| {
        cx.is_snapshot()
            || (other.blame.is_some() && other.blamed_at() == finding.blamed_at())
            || is_same_path(other, &finding)
            || is_alias(other, &finding)
            || is_alias(&finding, other)
    };
    let Some((first, sum)) = leaks.iter_mut().find(|(other, _)| is_same(other)) else {
        return leaks.push((finding, trend));
    };
    (sum.bytes, sum.per_step) = (sum.bytes.saturating_add(trend.bytes), sum.per_step + trend.per_step);
    let seen_at = |it: &Finding| it.contents.as_ref().and_then(|contents| contents.step);
    let is_seen_later = is_same_path(first, &finding) && seen_at(&finding) > seen_at(first);
    if first.holder.is_none() && finding.holder.is_some() || is_alias(first, &finding) || is_seen_later {
        std::mem::swap(first, &mut finding);
    }
    if is_alias(&finding, first) {
        return;
    }
    let merged = match (finding.holder, finding.allocated_at) {
        (Some(holder), _) if container(first.holder.as_ref()) != container(Some(&holder)) => {
            Merged::Holder(holder)
        }
        (None, Some(line)) if cx.is_snapshot() => {
            Merged::Line { at: line.at, per_step: scale(1, trend.per_step) }
        }
        _ => return,
    };
    amend(first, |leak| {
        if leak.merged.len() < MOST_MERGED && share(trend.bytes, sum.bytes) >= MERGED_SHARE {
            leak.merged.push(merged);
        }
    });
}

/// An early census may take another link of a path for the container that collects.
fn is_same_path(one: &Finding, other: &Finding) -> bool {
    one.cause() == other.cause()
        && matches!((&one.holder, &other.holder), (Some(Holder::Path(one)), Some(Holder::Path(other))) if one.is_same(other))
}

/// Whether a variable that no line chains history onto, such as a loop's, has some of what a container was seen to gain.
fn is_alias(variable: &Finding, container: &Finding) -> bool {
    let has = |finding: &Finding, basis| {
        finding.cause() == Cause::Graph && finding.blame.as_ref().is_some_and(|blame| blame.basis == basis)
    };
    matches!(&variable.holder, Some(Holder::Path(path)) if path.links.is_empty())
        && has(variable, Basis::Allocation)
        && has(container, Basis::Observed)
        && variable.allocated_at == container.allocated_at
}

/// A holder's path as far as its first container, or the second link of a chain.
fn container(holder: Option<&Holder>) -> Option<(&Root, &[Link])> {
    let Some(Holder::Path(path)) = holder else { return None };
    let links = path.links.split(|link| *link == Link::Item).next()?;
    let chain = (1..links.len()).find(|&at| links[..at].contains(&links[at]));
    Some((&path.root, &links[..chain.unwrap_or(links.len())]))
}

/// Containers of tensors that every step writes to and that do not grow, which look guilty beside a leak.
fn constant_containers(cx: &Context, memory: &Memory) -> Vec<Note> {
    let is_constant = |block: &Held| {
        let site = cx.site(block.device, block.stack).filter(|_| block.device == memory.device);
        site.is_some_and(|site| {
            site.active_steps >= cx.process.steps / WRITTEN_EVERY
                && cx.is_doing(site.stack, Activity::Forward)
                && site.live.points.iter().all(|point| point.high <= site.largest.saturating_mul(FEW_BLOCKS))
        })
    };
    let is_container = |holding: &&Holding| {
        matches!(holding.path.links[..], [_, .., Link::Item | Link::Key(_)])
            && holding.counts.last() < Some(&FEW_BLOCKS)
    };
    let holdings = cx.censuses.last().into_iter().flat_map(|census| &census.holdings).filter(is_container);
    let constant =
        holdings.filter(|holding| !holding.blocks.is_empty() && holding.blocks.iter().all(is_constant));
    let note = |holding: &Holding| {
        Note::ConstantContainer(Subject {
            memory: memory.device.into(),
            holder: Some(Holder::Path(holding.path.clone())),
            bytes: holders::block_bytes(holding),
            ..Subject::default()
        })
    };
    constant.take(MOST_CONSTANT).map(note).collect()
}
