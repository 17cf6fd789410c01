//! `fragmentation` on a card: free space in segments that a long-lived block keeps from being
//! returned, and that no step reuses. Wholly free segments are only cache.

use std::collections::BTreeMap;

use whyoom_evidence::units::MIB;
use whyoom_evidence::{Allocator, Backend, Bytes, Device, Memory, OutOfMemory, Segment, StackId};
use whyoom_knowledge::frameworks::settings::expandable_segments;

use crate::context::{Context, Results};
use crate::thresholds::{FEWEST_STEPS, share, total};
use crate::{Cause, Finding, Line, When};

/// Free space in split segments is a finding from this size and part of what is reserved.
pub(crate) const STRANDED: Bytes = 64 * MIB;
const STRANDED_SHARE: f64 = 0.25;
/// It is why an allocation failed only if this part of the card is stranded; a little always is.
const SHARE_AT_FAILURE: f64 = 0.1;

#[derive(Clone, Debug, PartialEq)]
pub struct Fragmentation {
    pub effect: Effect,
    /// The segments that the blamed line's blocks keep from being returned.
    pub worst: Option<SplitSegments>,
    /// Whether expandable segments are on, so that it is their pages that are split.
    pub in_pages: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    /// It wastes a part of this much.
    Wastes {
        reserved: Bytes,
    },
    Failed {
        when: When,
        cached: Bytes,
        requested: Bytes,
    },
    /// It failed while private pools had the room.
    Pooled {
        when: When,
        requested: Bytes,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct SplitSegments {
    pub count: u64,
    pub free: Bytes,
    pub opened_at: Option<Line>,
}

/// What a segment of the common pool has free beside a block in use.
fn free_beside(segment: &Segment) -> Bytes {
    if segment.blocks.is_empty() || segment.pool != 0 {
        0
    } else {
        segment.size.saturating_sub(segment.used())
    }
}

/// What a segment of a private pool has free. A graph uses it in every replay, without asking.
fn free_in_pool(segment: &Segment) -> Bytes {
    if segment.pool == 0 { 0 } else { segment.size.saturating_sub(segment.used()) }
}

pub(crate) fn pooled_bytes(memory: &Memory) -> Bytes {
    total(memory.segments.iter().map(free_in_pool))
}

/// The part of [`free_beside`] which no recent step has used.
fn idle(segment: &Segment) -> Bytes {
    free_beside(segment).min(segment.size.saturating_sub(segment.recent_peak))
}

/// The cache that `empty_cache()` cannot return.
pub(crate) fn stranded_bytes(memory: &Memory) -> Bytes {
    total(memory.segments.iter().map(free_beside))
}

pub(super) fn find(cx: &Context, memory: &Memory, results: &mut Results) {
    // The first product puts cuBLAS's workspace in whatever set-up has freed. That happens once, to a segment or two.
    let idle = |segment: &Segment| {
        let largest = segment.blocks.iter().max_by_key(|block| block.size);
        if largest.is_some_and(|block| cx.process.stacks.is_workspace(block.stack)) {
            0
        } else {
            idle(segment)
        }
    };
    let (bytes, reserved) =
        (total(memory.segments.iter().map(idle)), total(memory.segments.iter().map(|segment| segment.size)));
    // A leak strands space too, and mending it mends that.
    let explained = results
        .findings
        .iter()
        .filter(|finding| finding.memory == memory.device.into())
        .any(|finding| finding.growth.is_some() || finding.cause() == Cause::Fragmentation);
    let judged = cx.process.steps >= FEWEST_STEPS && !explained && !cx.ran_out_of(memory.device);
    if judged && bytes >= STRANDED && share(bytes, reserved) >= STRANDED_SHARE {
        results.findings.push(finding(cx, memory, Effect::Wastes { reserved }, idle));
    }
}

/// The finding for a card that ran out of memory with enough of it free.
pub(crate) fn at_failure(cx: &Context, memory: &Memory, oom: &OutOfMemory, when: &When) -> Option<Finding> {
    let (allocated, requested) = (oom.moment.bytes, oom.requested);
    let reserved = oom.reserved.unwrap_or(allocated);
    let (cached, within_reach) =
        (reserved.saturating_sub(allocated), total([reserved, oom.free.unwrap_or(0)]));
    let would_fit = total([allocated, requested]) <= within_reach && oom.device.is_card();
    // Where the whole need is known, it decides: gathering the pieces is no cure for tensors that would not fit.
    let is_the_reason = match crate::oom::need(cx).zip(cx.capacity(memory)) {
        Some((need, capacity)) => need.bytes <= capacity,
        None => share(cached, within_reach) >= SHARE_AT_FAILURE,
    };
    if !would_fit || !is_the_reason {
        return None;
    }
    let (pooled, when) = (pooled_bytes(memory).min(cached), when.clone());
    Some(if pooled > cached / 2 {
        in_pools(cx, memory, Effect::Pooled { when, requested })
    } else {
        finding(cx, memory, Effect::Failed { when, cached: cached - pooled, requested }, free_beside)
    })
}

fn in_pools(cx: &Context, memory: &Memory, effect: Effect) -> Finding {
    let largest = memory.segments.iter().max_by_key(|segment| free_in_pool(segment));
    let frame = largest.and_then(|segment| cx.frame_of(segment.opened_by));
    Finding {
        bytes: Some(pooled_bytes(memory)),
        allocated_at: frame.map(|frame| cx.line(frame)),
        blame: frame.map(|frame| cx.blame_frame(frame)),
        ..cx.finding(Fragmentation { effect, worst: None, in_pages: false }, memory.device)
    }
}

fn finding(cx: &Context, memory: &Memory, effect: Effect, waste: impl Fn(&Segment) -> Bytes) -> Finding {
    // The stack of each segment's largest block, and of the request that opened it.
    let mut pairs: BTreeMap<(StackId, StackId), (Bytes, u64)> = BTreeMap::new();
    for segment in memory.segments.iter().filter(|segment| segment.pool == 0) {
        if let Some(block) = segment.blocks.iter().max_by_key(|block| block.size) {
            let (bytes, segments) = pairs.entry((block.stack, segment.opened_by)).or_default();
            (*bytes, *segments) = (bytes.saturating_add(waste(segment)), *segments + 1);
        }
    }
    let worst = pairs.into_iter().max_by_key(|(_, (bytes, _))| *bytes);
    let pinning = worst.and_then(|((pinning, _), _)| cx.frame_of(pinning));
    let worst = worst.map(|((_, opening), (free, count))| SplitSegments {
        count,
        free,
        opened_at: cx.line_of(opening),
    });
    let backend = if matches!(memory.device, Device::Xpu(_)) { Backend::Xpu } else { Backend::Cuda };
    let setting = (memory.allocator == Allocator::Caching).then(|| expandable_segments(backend));
    // XPU's allocator and `cudaMallocAsync` show no segments.
    let cached = if let Effect::Failed { cached, .. } = effect { cached } else { 0 };
    Finding {
        bytes: Some(if memory.segments.is_empty() {
            cached
        } else {
            total(memory.segments.iter().map(waste))
        }),
        allocated_at: pinning.map(|frame| cx.line(frame)),
        blame: pinning.map(|frame| cx.blame_frame(frame)),
        settings: Vec::from_iter(setting),
        ..cx.finding(
            Fragmentation { effect, worst, in_pages: memory.allocator == Allocator::Expandable },
            memory.device,
        )
    }
}
