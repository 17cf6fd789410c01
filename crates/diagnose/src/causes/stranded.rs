//! `fragmentation` on a card: free space in segments that a long-lived block keeps from being
//! returned, and that no step reuses. Wholly free segments are only cache.

use std::collections::BTreeMap;

use whyoom_evidence::units::{count, size};
use whyoom_evidence::{Bytes, Memory, Segment, StackId};

use crate::scene::{Results, Scene};
use crate::thresholds::{FEWEST_STEPS, STRANDED, STRANDED_SHARE, share, total};
use crate::{Cause, Finding, Setting};

/// What a segment has free beside a block in use.
fn free_beside(segment: &Segment) -> Bytes {
    if segment.blocks.is_empty() { 0 } else { segment.size.saturating_sub(segment.used()) }
}

/// The part of that which no recent step has used.
fn idle(segment: &Segment) -> Bytes {
    free_beside(segment).min(segment.size.saturating_sub(segment.recent_peak))
}

/// The cache that `empty_cache()` cannot return.
pub fn stranded_bytes(memory: &Memory) -> Bytes {
    total(memory.segments.iter().map(free_beside))
}

pub fn find(scene: &Scene, memory: &Memory, results: &mut Results) {
    let (bytes, reserved) =
        (total(memory.segments.iter().map(idle)), total(memory.segments.iter().map(|segment| segment.size)));
    // A leak strands space too, and mending it mends that.
    let explained = results
        .findings
        .iter()
        .any(|finding| finding.memory == memory.device.to_string() && finding.bytes_per_step.is_some());
    let judged = scene.process.steps >= FEWEST_STEPS && !explained && !scene.ran_out_of(memory.device);
    if judged && bytes >= STRANDED && share(bytes, reserved) >= STRANDED_SHARE {
        let mut finding = describe(scene, memory, idle);
        finding.summary = format!(
            "{} strands {} of the {} that it has reserved: free, but neither reused nor returned",
            memory.device,
            size(bytes),
            size(reserved)
        );
        results.findings.push(finding);
    }
}

/// The finding for a card that ran out of memory with enough of it free.
pub fn at_failure(scene: &Scene, memory: &Memory) -> Finding {
    describe(scene, memory, free_beside)
}

fn describe(scene: &Scene, memory: &Memory, waste: fn(&Segment) -> Bytes) -> Finding {
    let mut finding = scene.finding(Cause::Fragmentation, memory.device);
    finding.bytes = Some(total(memory.segments.iter().map(waste)));
    finding.advice = "allocate long-lived tensors before, or apart from, large temporaries; or let segments grow and shrink with the setting below".into();
    finding.settings =
        vec![Setting { name: "PYTORCH_CUDA_ALLOC_CONF".into(), value: "expandable_segments:True".into() }];
    // The stack of each segment's largest block, and of the request that opened it.
    let mut pairs: BTreeMap<(StackId, StackId), (Bytes, u64)> = BTreeMap::new();
    for segment in &memory.segments {
        if let Some(block) = segment.blocks.iter().max_by_key(|block| block.size) {
            let (bytes, segments) = pairs.entry((block.stack, segment.opened_by)).or_default();
            (*bytes, *segments) = (bytes.saturating_add(waste(segment)), *segments + 1);
        }
    }
    if let Some(((pinning, opening), (bytes, segments))) =
        pairs.into_iter().max_by_key(|(_, (bytes, _))| *bytes)
    {
        finding.details.push(format!(
            "{} free in {} that these blocks keep from being returned.",
            size(bytes),
            count(segments, "segment")
        ));
        scene.allocated_at(&mut finding, pinning);
        scene.line_of(pinning).into_iter().for_each(|line| {
            scene.mark_frame(&mut finding, line, "long-lived blocks take part of each", true)
        });
        scene
            .line_of(opening)
            .into_iter()
            .for_each(|line| scene.mark_frame(&mut finding, line, "temporaries open the segments", false));
    }
    finding
}
