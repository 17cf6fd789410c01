//! `fragmentation` of the host's heap: small blocks that are kept land in the holes that large
//! temporaries leave, so that malloc can neither reuse nor return them.

use whyoom_evidence::units::{GIB, MIB};
use whyoom_evidence::{Bytes, Device, Site, Step};
use whyoom_knowledge::frameworks::settings::FIXED_MMAP_THRESHOLD;

use super::leak::keeps_only_latest;
use crate::context::Context;
use crate::thresholds::total;
use crate::trend::{self, Shape, Trend};
use crate::{Finding, Line, MemoryId};

/// Any heap settles with some free space: up to this much, or this many times what a step uses.
const SETTLING: Bytes = 64 * MIB;
const SETTLING_STEPS: Bytes = 3;
/// It takes this many steps to, since sizes that it has not met yet fit none of its holes. Until then only this
/// much is sure to be more.
const SETTLED_AFTER: Step = 32;
const UNSETTLED: Bytes = GIB;
/// glibc maps a larger block by itself.
const LARGEST_IN_HEAP: Bytes = 32 * MIB;

#[derive(Clone, Debug, PartialEq)]
pub struct HeapFragmentation {
    /// How much malloc's free space grew.
    pub free: Bytes,
    /// The line that makes the temporaries, and the size of the largest.
    pub temporaries: Option<(Line, Bytes)>,
    /// Whether the blamed line makes the small blocks that are kept, rather than the temporaries.
    pub blames_kept: bool,
}

/// `None` is a heap that is only settling.
pub(super) fn explain(cx: &Context, trend: &Trend, free: Bytes) -> Option<Finding> {
    let on_host = || cx.process.memories.iter().filter(|memory| memory.device == Device::Cpu);
    let sites = || on_host().flat_map(|memory| &memory.sites);
    let rise = on_host().flat_map(|memory| &memory.tall_steps).map(|step| step.rise()).max();
    // A block that a larger one replaces leaves a hole too, which none of its successors fits.
    let regrown = sites().filter(|site| is_one_block(site) && grows(cx, site));
    let working_set = total(regrown.map(|site| site.largest.min(LARGEST_IN_HEAP)).chain(rise));
    let settling = if cx.process.steps < SETTLED_AFTER { UNSETTLED } else { SETTLING };
    if trend.bytes < settling.max(working_set.saturating_mul(SETTLING_STEPS)) {
        return None;
    }
    let is_kept = |site: &&Site| is_kept(cx, site);
    let large = sites().filter(|site| !is_kept(site) && site.active_steps > 1).max_by_key(|site| site.total);
    // The first small block after the temporary is the one that lands in its hole.
    let small = sites()
        .skip_while(|site| large.is_some_and(|large| large.stack != site.stack))
        .find(is_kept)
        .or_else(|| sites().find(is_kept));
    let [large_at, small_at] = [large, small].map(|site| cx.frame_of(site?.stack));
    let allocated_at = large_at.map(|frame| cx.line(frame));
    let temporaries = allocated_at.clone().zip(large.map(|site| site.largest));
    Some(Finding {
        allocated_at,
        blame: small_at.or(large_at).map(|frame| cx.blame_frame(frame)),
        settings: vec![FIXED_MMAP_THRESHOLD],
        certain: true,
        ..cx.finding(HeapFragmentation { free, temporaries, blames_kept: small_at.is_some() }, MemoryId::Host)
    })
}

fn is_kept(cx: &Context, site: &Site) -> bool {
    grows(cx, site) && !is_one_block(site)
}

/// Whether it keeps its large result, and not small ones beside a large temporary.
fn is_one_block(site: &Site) -> bool {
    keeps_only_latest(site) && site.live.points.iter().any(|point| point.value >= site.largest)
}

fn grows(cx: &Context, site: &Site) -> bool {
    trend::of_track(&site.live, cx.process.steps).is_some_and(|trend| trend.shape == Shape::Growing)
}

/// The stacks whose blocks pile up in the host's heap.
pub(crate) fn kept_sites<'a>(cx: &'a Context) -> impl Iterator<Item = &'a Site> {
    let on_host = cx.process.memories.iter().filter(|memory| memory.device == Device::Cpu);
    on_host.flat_map(|memory| &memory.sites).filter(|site| is_kept(cx, site))
}
