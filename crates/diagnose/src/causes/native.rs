//! Host growth that no object accounts for: a `native` library's, or `unexplained`.

use std::collections::HashSet;

use whyoom_blame::Symptom;
use whyoom_evidence::units::MIB;
use whyoom_evidence::{Bytes, Device, Holding, HostSample, Root, Step};
use whyoom_knowledge::frameworks::settings::NO_KERNEL_CACHE;
use whyoom_knowledge::frameworks::usage::{self, calls};
use whyoom_knowledge::objects::libraries::{keeps_plans, makes_canvases};

use super::heap_fragmentation;
use super::leak::{Kind, Leak};
use crate::context::Context;
use crate::thresholds::{RARE_EVERY, WARM_UP, scale, share, total};
use crate::trend::Trend;
use crate::{Cause, Finding, Holder, MemoryId, host};

/// Free space, or the heap in use, is the cause when it grew by this part of the growth.
const MAIN_SHARE: f64 = 0.5;
/// Samples of less than this part of the growth are some other library's ordinary blocks.
const SAMPLED_SHARE: f64 = 0.05;
/// Where malloc gives no totals, the samples are all the evidence, and must be this part.
const SAMPLED_ALONE_SHARE: f64 = 0.25;
/// oneDNN maps 256 KiB or so for each kernel that it generates. This much more means that shapes keep
/// changing; a second batch size adds far less.
const NEW_KERNELS: Bytes = 16 * MIB;
/// Buffers that were there from the start explain the growth if they are this part of it.
const BUFFER_SHARE: f64 = 0.9;
/// New shapes explain it if they are rare, and this part of it comes with them, as seen
/// from samples at most so many steps apart.
const SHAPES_SHARE: f64 = 0.9;
const NEAR_STEPS: Step = 4;

#[derive(Clone, Debug, PartialEq)]
pub enum Native {
    Profiler,
    KernelCache,
    /// The driver and NVIDIA's libraries allocated this part of the sampled blocks that were never freed.
    Plans {
        share: f64,
    },
    /// This library allocated this part of the sampled blocks that were never freed.
    Library {
        name: String,
        share: f64,
    },
    /// The heap in use grows, and no sample says whose it is.
    UnknownLibrary,
    /// Not even malloc accounts for it.
    Unexplained,
}

impl Native {
    pub(super) fn cause(&self) -> Cause {
        if *self == Native::Unexplained { Cause::Unexplained } else { Cause::Native }
    }
}

/// Whether oneDNN has gone on generating kernels since the main loop's first steps, which need new ones anyway.
pub(crate) fn builds_kernels(cx: &Context) -> bool {
    let start = cx.main_phase().map_or(0, |index| cx.process.phases[index].first_step);
    let ends = cx.censuses.iter().find(|census| census.step >= start).zip(cx.censuses.last());
    ends.is_some_and(|(first, last)| last.generated_code.saturating_sub(first.generated_code) >= NEW_KERNELS)
}

/// `in_use` and `free` are how much malloc's two totals grew, tensors apart. `None` is a heap that is
/// only settling, a buffer that is only filling, or a few new shapes.
pub(crate) fn explain(cx: &Context, trend: &Trend, in_use: Bytes, free: Bytes) -> Option<Finding> {
    let has_no_totals = cx.process.host.iter().all(|sample| sample.malloc_used == 0);
    if cx.censuses.last().is_some_and(|census| census.profiling) {
        Some(profiler(cx))
    } else if builds_kernels(cx) && (has_no_totals || host::has_native_growth(cx)) {
        Some(kernel_cache(cx))
    } else if share(free, trend.bytes) >= MAIN_SHARE && free > in_use {
        heap_fragmentation::explain(cx, trend, free)
    } else if comes_with_rare_shapes(cx, trend) {
        None
    } else if share(in_use, trend.bytes) >= MAIN_SHARE {
        Some(
            closed_figures(cx)
                .or_else(|| library(cx, trend))
                .unwrap_or_else(|| finding(cx, Native::UnknownLibrary, None)),
        )
    } else if has_no_totals
        && share(total(cx.process.native.iter().map(|site| site.bytes)), trend.bytes) >= SAMPLED_ALONE_SHARE
    {
        library(cx, trend)
    } else {
        (!fills_a_buffer(cx, trend)).then(|| cx.finding(Native::Unexplained, MemoryId::Host))
    }
}

/// Whether the growth came in the few steps that rose on a real card as none had before. CUDA loads kernels and makes
/// plans for each new shape, and these are too few to go on for long.
fn comes_with_rare_shapes(cx: &Context, trend: &Trend) -> bool {
    let cards =
        cx.process.memories.iter().filter(|it| it.device.is_card() && cx.run.job.simulation.is_none());
    let Some(card) = cards.max_by_key(|memory| memory.peak) else { return false };
    let mut seen = HashSet::new();
    let new = card.timeline.iter().filter(|span| seen.insert(span.peak.saturating_sub(span.floor) / MIB));
    let steps: Vec<Step> = new.map(|span| span.step).filter(|&step| step > WARM_UP).collect();
    // Samples that are far apart would take in the growth of other steps too.
    let is_at_one = |pair: &&[HostSample]| {
        pair[1].step.saturating_sub(pair[0].step) <= NEAR_STEPS
            && steps.iter().any(|step| (pair[0].step.saturating_add(1)..=pair[1].step).contains(step))
    };
    let rises = cx
        .process
        .host
        .windows(2)
        .filter(is_at_one)
        .map(|pair| pair[1].anonymous.saturating_sub(pair[0].anonymous));
    // A jump counts for little in the trend.
    let most = scale(trend.bytes, MAIN_SHARE);
    steps.len() * RARE_EVERY as usize <= card.timeline.len()
        && cx.process.native.first().is_none_or(|site| keeps_plans(&site.library))
        && share(total(rises.filter(|&rise| rise <= most)), trend.bytes) >= SHAPES_SHARE
}

fn finding(cx: &Context, native: Native, holder: Option<Holder>) -> Finding {
    Finding { holder, certain: true, ..cx.finding(native, MemoryId::Host) }
}

/// An array made by `zeros` or `empty` becomes resident only as it is written to.
fn fills_a_buffer(cx: &Context, trend: &Trend) -> bool {
    let on_host = |holding: &Holding| {
        let tensors =
            holding.blocks.iter().filter(|block| block.device == Device::Cpu).map(|block| block.bytes);
        total(tensors.chain([holding.array_bytes]))
    };
    let at_first = cx.censuses.first().map_or(0, |census| total(census.holdings.iter().map(on_host)));
    share(at_first, trend.bytes) >= BUFFER_SHARE
}

fn profiler(cx: &Context) -> Finding {
    let mut finding = finding(cx, Native::Profiler, Some(Holder::Profiler));
    match cx.program.by_symptom(Symptom::Profiler, &cx.step_loop(None)) {
        Some(answer) => cx.adopt(&mut finding, answer),
        None => finding.blame = cx.program.calls(&[calls::PROFILER]).first().map(|spot| cx.blame_spot(spot)),
    }
    finding
}

fn kernel_cache(cx: &Context) -> Finding {
    let sampled = cx.process.native.first().map(|site| site.stack);
    let stack =
        sampled.or_else(|| Some(cx.process.memories.first()?.summit.as_ref()?.stack)).unwrap_or_default();
    Finding {
        allocated_at: cx.line_of(stack),
        blame: cx.calls_into_model(stack).pop().map(|(_, frame)| cx.blame_frame(frame)),
        settings: NO_KERNEL_CACHE.into(),
        ..finding(cx, Native::KernelCache, Some(Holder::KernelCache))
    }
}

/// Canvases that pile up though the program closes their figures, and keeps none.
fn closed_figures(cx: &Context) -> Option<Finding> {
    let site = cx.process.native.first().filter(|site| makes_canvases(&site.library))?;
    let holdings = cx.censuses.iter().flat_map(|census| &census.holdings);
    if holdings.filter(|it| !matches!(it.path.root, Root::Cycle { .. })).any(usage::has_figures) {
        return None;
    }
    let leak = Leak { kind: Kind::Cycle, ..Leak::default() };
    let mut finding = Finding {
        holder: Some(Holder::ClosedFigures),
        allocated_at: cx.line_of(site.stack),
        certain: true,
        ..cx.finding(leak, MemoryId::Host)
    };
    cx.adopt(&mut finding, cx.program.by_symptom(Symptom::ClosedFigures, &cx.frames(site.stack))?);
    Some(finding)
}

fn library(cx: &Context, trend: &Trend) -> Option<Finding> {
    let sites = &cx.process.native;
    let sampled = total(sites.iter().map(|site| site.bytes));
    let largest = sites.first().filter(|_| share(sampled, trend.bytes) >= SAMPLED_SHARE)?;
    let name = &largest.library;
    let its_own = total(sites.iter().filter(|site| site.library == *name).map(|site| site.bytes));
    let of_cuda = total(sites.iter().filter(|site| keeps_plans(&site.library)).map(|site| site.bytes));
    let library = match keeps_plans(name) {
        true => Native::Plans { share: share(of_cuda, sampled) },
        false => Native::Library { name: name.clone(), share: share(its_own, sampled) },
    };
    Some(Finding {
        allocated_at: cx.line_of(largest.stack),
        blame: cx.frame_of(largest.stack).map(|frame| cx.blame_frame(frame)),
        ..finding(cx, library, Some(Holder::Library(name.clone())))
    })
}
