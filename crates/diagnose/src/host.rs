//! Growth of a process's own memory that is not tensors. The censuses account for objects, arrays and
//! autograd nodes, which are a leak; what they do not is left to `native`.

use std::collections::BTreeMap;

use whyoom_blame::{Advice, Fault};
use whyoom_evidence::{Bytes, Census, Gap, Holding, HostSample, Link, PhaseKind, Site, Step};
use whyoom_knowledge::frameworks::usage;

use crate::causes::leak::{self, Harmless, Limit, Room};
use crate::causes::{heap_fragmentation, native};
use crate::context::{Context, Results};
use crate::holders::{self, Holdings};
use crate::thresholds::{FEWEST_STEPS, GRAPH_NODE, GROWTH, SLOW_HOST_GROWTH, WARM_UP, scale, share, total};
use crate::trend::{self, Shape, Trend};
use crate::{Cause, Finding, HostPart, Note, Problem, growth};

/// Kept tensors bring objects, nodes and holes in the heap with them, of up to this many times their size.
const BESIDE_TENSORS: Bytes = 3;
/// A holder of fewer objects than this is a variable that is rebound, or a module that was imported.
const FEWEST_COLLECTED: u64 = 4;
/// Objects explain growth when they are this part of it. Sizes are estimates, and allocators add their own.
const EXPLAINED: f64 = 0.4;
/// A holder with less than this part of the objects' growth is left out.
const MINOR: f64 = 0.1;
/// A census is seldom taken at a sawtooth's very top, so this much at a census counts as `GROWTH`.
const SEEN_PILE: Bytes = GROWTH * 3 / 4;

/// One of a sample's figures.
type Measure = fn(&HostSample) -> Bytes;
/// Malloc's blocks, without the holes between them.
const IN_USE: Measure = |sample| sample.malloc_used;

/// Resident memory apart from tensors. Untouched tensors are not resident, so it is offset by the
/// most that they ever were, to stay positive.
fn beyond_tensors<'a>(cx: &Context<'a>, bytes: Measure) -> impl Iterator<Item = (Step, Bytes)> + 'a {
    let samples = &cx.process.host;
    let offset = samples.iter().map(|sample| sample.tensors).max().unwrap_or(0);
    let value = move |sample: &HostSample| bytes(sample).saturating_add(offset - sample.tensors);
    let set_up =
        late_set_up(cx).map(|(before, after)| (after.step, value(after).saturating_sub(value(before))));
    samples.iter().map(move |sample| {
        let loaded = set_up.filter(|(since, _)| sample.step >= *since).map_or(0, |(_, bytes)| bytes);
        (sample.step, value(sample).saturating_sub(loaded))
    })
}

/// The samples around the start of training, if other steps came first. The first optimizer imports much of torch.
fn late_set_up<'a>(cx: &Context<'a>) -> Option<(&'a HostSample, &'a HostSample)> {
    let training = cx.process.phases.iter().filter(|it| it.kind == PhaseKind::Training && it.steps > 0);
    let start = training.map(|it| it.first_step).min().filter(|start| *start > WARM_UP)?;
    let samples = &cx.process.host;
    samples.iter().rfind(|it| it.step < start).zip(samples.iter().find(|it| it.step >= start))
}

/// The first and last samples after warm-up.
pub fn ends<'a>(cx: &Context<'a>) -> Option<(&'a HostSample, &'a HostSample)> {
    let samples = &cx.process.host;
    Some((samples.iter().find(|sample| sample.step >= WARM_UP)?, samples.last()?))
}

/// The census to measure objects' growth from, and the step that it stands for.
fn baseline<'a>(cx: &Context<'a>) -> Option<(&'a Census, Step)> {
    let own = cx.censuses.first().filter(|_| cx.censuses.len() > 1).map(|census| (*census, census.step));
    // A forked worker begins with its parent's objects.
    own.or_else(|| Some((cx.parent().filter(|_| cx.process.forked)?.censuses.first()?, 0)))
}

/// The first census after a rise that the trend leaves out, and that is over half the size of the trend. CUDA loads its
/// kernels so, and the objects' growth would seem small beside it.
fn after_jump<'a>(cx: &Context<'a>, trend: &Trend, measure: Measure) -> Option<&'a Census> {
    let samples = Vec::from_iter(beyond_tensors(cx, measure).filter(|sample| sample.0 >= WARM_UP));
    let jump = samples.windows(2).rfind(|pair| pair[1].1.saturating_sub(pair[0].1) > trend.bytes / 2)?;
    cx.censuses.iter().copied().find(|census| census.step > jump[1].0)
}

/// How much more each holder has in `later` than in `earlier`, largest first.
fn grown<'a>(cx: &Context, earlier: &Census, later: &'a Census) -> Vec<(Holdings<'a>, Bytes)> {
    // A worker did not see its parent's tensors being made, and counts them as buffers.
    let is_parents = !cx.censuses.iter().any(|own| std::ptr::eq(*own, earlier));
    let had = |holding: &Holding| {
        holders::host_bytes(holding).saturating_add(if is_parents {
            holders::block_bytes(holding)
        } else {
            0
        })
    };
    // A path's root can differ between censuses, so a holding is also known by its last links.
    let tail = |holding: &Holding| {
        let named = holding.path.links.iter().rposition(|link| matches!(link, Link::Attribute(_)));
        named.map(|at| holding.path.links[at..].iter().map(Link::to_string).collect::<String>())
    };
    let mut before: BTreeMap<String, Bytes> = BTreeMap::new();
    for holding in &earlier.holdings {
        for name in [Some(holding.path.to_string()), tail(holding)].into_iter().flatten() {
            let bytes = before.entry(name).or_default();
            *bytes = had(holding).max(*bytes);
        }
    }
    let earlier_groups = holders::by_key(earlier);
    let mut found = Vec::new();
    for (key, holdings) in holders::by_key(later) {
        let mut holder = Holdings::default();
        for holding in &holdings {
            let was = before
                .get(&holding.path.to_string())
                .or_else(|| before.get(&tail(holding)?))
                .copied()
                .unwrap_or(0);
            holder.add(holding, holders::host_bytes(holding).saturating_sub(was));
        }
        let then = total(earlier_groups.get(&key).into_iter().flatten().map(|holding| had(holding)));
        let overall = total(holdings.iter().map(|holding| holders::host_bytes(holding))).saturating_sub(then);
        let bytes = overall.min(total(holder.0.iter().map(|entry| entry.1)));
        found.extend((bytes > 0).then_some((holder, bytes)));
    }
    found.sort_by_key(|(_, bytes)| std::cmp::Reverse(*bytes));
    found
}

pub fn find(cx: &Context, results: &mut Results) {
    let samples = &cx.process.host;
    let Some(trend) = trend::of_samples(beyond_tensors(cx, |sample| sample.anonymous)) else { return };
    let resident = trend::of_samples(samples.iter().map(|sample| (sample.step, sample.anonymous)));
    let by_tensors = total(
        results
            .findings
            .iter()
            .filter(|finding| !finding.memory.is_card())
            .filter_map(|finding| finding.bytes),
    );
    if cx.process.steps < FEWEST_STEPS
        || trend.bytes < SLOW_HOST_GROWTH
        || by_tensors >= trend.bytes / BESIDE_TENSORS
    {
        return;
    }
    let is_growing =
        trend.shape == Shape::Growing && resident.is_some_and(|resident| resident.shape == Shape::Growing);
    // A cache of kernels does fill in the end, but only at a size that nobody chose.
    let fills_cache = trend.shape == Shape::Levelled && native::builds_kernels(cx) && has_native_growth(cx);
    let found = if is_growing || fills_cache {
        steady_growth(cx, &trend)
    } else {
        pile(cx, &trend)
            .map(|found| vec![found])
            .or_else(|| into_holes(cx))
            .or_else(|| in_earlier_stage(cx))
            .or_else(|| under_teeth(cx))
            .unwrap_or_default()
    };
    for (mut finding, trend) in found {
        // Where the kernel gives only a total, this is as likely a mapped file that is being read.
        if finding.cause() == Cause::Unexplained && cx.process.gaps.contains(&Gap::HostOnlyTotal) {
            results.notes.push(Note::Gap(Gap::HostNotSeen));
            continue;
        }
        growth::set(&mut finding, trend);
        if let Problem::Leak(leak::Leak { limit: Some(limit), .. }) = finding.problem
            && limit.fits
            && finding.cause() == Cause::Retained
        {
            results.notes.extend(leak::note(&finding, Harmless::WillStop(limit)));
            continue;
        }
        if finding.cause() == Cause::Fragmentation && stops_with_holder(cx, trend, &results.notes) {
            continue;
        }
        leak::amend(&mut finding, |leak| leak.limit = leak.limit.filter(|limit| !limit.fits));
        let Room { used, capacity } = room(cx);
        growth::forecast(cx, &mut finding, used, capacity);
        // The same line may keep tensors on a card and their objects on the host.
        let is_known = |other: &Finding| {
            // The holes are between the small tensors of that leak.
            let leaves_holes = finding.cause() == Cause::Fragmentation
                && other.growth.is_some()
                && other.allocated_at.as_ref().map(|line| &line.at) == finding.blamed_at();
            leaves_holes || other.blamed_at() == finding.blamed_at()
        };
        if finding.blame.is_none() || !results.findings.iter().any(is_known) {
            growth::report(cx, finding, false, results);
        }
    }
}

/// Whether these are the holes between the tensors of a holder with a limit, and will still fit once that is full.
fn stops_with_holder(cx: &Context, holes: Trend, notes: &[Note]) -> bool {
    let is_bounded = |site: &Site| {
        let mut holdings = cx.censuses.iter().flat_map(|census| &census.holdings);
        holdings.any(|it| it.limit.is_some() && it.blocks.iter().any(|block| block.stack == site.stack))
    };
    heap_fragmentation::kept_sites(cx).all(is_bounded)
        && notes.iter().any(|note| {
            let Note::Harmless { subject, reason: Harmless::WillStop(limit) } = note else { return false };
            let to_come =
                scale(limit.bytes.saturating_sub(subject.bytes), 1.0 + share(holes.bytes, subject.bytes));
            !subject.memory.is_card()
                && subject.bytes >= holes.bytes / BESIDE_TENSORS
                && room(cx).takes(to_come)
        })
}

/// Whether malloc's blocks have grown by much that no object accounts for. Holes alone vary too much from run to run.
pub(crate) fn has_native_growth(cx: &Context) -> bool {
    let used = trend::of_samples(beyond_tensors(cx, IN_USE));
    used.is_some_and(|used| used.bytes >= SEEN_PILE && by_holders(cx, &used, IN_USE).is_none())
}

fn room(cx: &Context) -> Room {
    let own = cx.process.host.last().map_or(0, |sample| sample.anonymous);
    Room {
        used: cx.run.job.tree_peak.unwrap_or(0).max(own),
        capacity: cx.run.job.limit.as_ref().map(|limit| limit.bytes),
    }
}

/// The trend of malloc's blocks, if they are growing.
fn growth_in_use(cx: &Context) -> Option<Trend> {
    trend::of_samples(beyond_tensors(cx, IN_USE)).filter(|used| used.shape == Shape::Growing)
}

fn steady_growth(cx: &Context, trend: &Trend) -> Vec<(Finding, Trend)> {
    let used = growth_in_use(cx);
    let free = ends(cx).map_or(0, |(first, last)| last.malloc_free.saturating_sub(first.malloc_free));
    let native = || native::explain(cx, trend, used.map_or(0, |used| used.bytes), free);
    by_holders(cx, trend, |sample| sample.anonymous)
        .or_else(|| {
            let finding = native()?;
            // Holes go on growing only between blocks that are kept. Where those are a leak by themselves,
            // the holes are put down to it.
            let has_leak =
                finding.cause() == Cause::Fragmentation && used.is_some_and(|used| used.bytes >= GROWTH);
            has_leak.then(|| by_holders(cx, trend, IN_USE)).flatten().or(Some(vec![(finding, *trend)]))
        })
        // A heap that is only settling may hide a leak that is smaller than its holes.
        .or_else(|| by_holders(cx, &used.filter(|used| used.bytes >= SLOW_HOST_GROWTH)?, IN_USE))
        .unwrap_or_default()
}

/// What is kept can fill the holes of a heap that has grown large, and resident memory then stands still for a while.
fn into_holes(cx: &Context) -> Option<Vec<(Finding, Trend)>> {
    by_holders(cx, &growth_in_use(cx).filter(|used| used.bytes >= GROWTH)?, IN_USE)
}

/// The heap swells and shrinks with each evaluation, and a few such teeth can hide that objects pile up all the while.
fn under_teeth(cx: &Context) -> Option<Vec<(Finding, Trend)>> {
    let measure: Measure = |sample| sample.anonymous;
    by_holders(cx, &trend::beneath(beyond_tensors(cx, measure)).filter(|it| it.bytes >= GROWTH)?, measure)
}

/// Growth that stopped only because its training loop ended, as a first stage's does, has not levelled off.
fn in_earlier_stage(cx: &Context) -> Option<Vec<(Finding, Trend)>> {
    let mut stages =
        cx.process.phases.iter().filter(|it| it.kind == PhaseKind::Training && it.steps >= FEWEST_STEPS);
    stages.find_map(|stage| {
        let during = |sample: &(Step, Bytes)| (stage.first_step..=stage.last_step).contains(&sample.0);
        let trend = trend::of_samples(beyond_tensors(cx, IN_USE).filter(during))
            .filter(|it| it.shape == Shape::Growing && it.bytes >= GROWTH)?;
        // A cache of samples is full after one pass, which may be all that the stage had.
        let is_cache =
            |(finding, _): &(Finding, Trend)| matches!(finding.advice, Some(Advice::BoundCache { .. }));
        by_holders(cx, &trend, IN_USE).filter(|found| stage.passes > 1 || !found.iter().any(is_cache))
    })
}

/// Shares out the trend of `measure` among the holders that grew, if they explain it.
fn by_holders(cx: &Context, trend: &Trend, measure: Measure) -> Option<Vec<(Finding, Trend)>> {
    let at = |step| {
        beyond_tensors(cx, measure).min_by_key(|sample| sample.0.abs_diff(step)).map_or(0, |sample| sample.1)
    };
    // A census of a passing rise would put the growth down to what made that.
    let stays = |census: &&&Census| {
        let since =
            beyond_tensors(cx, measure).filter(|sample| sample.0 >= census.step).map(|sample| sample.1);
        since.min().is_none_or(|lowest| at(census.step).saturating_sub(lowest) < trend.bytes / 2)
    };
    let later = cx.censuses.iter().skip(1).rfind(stays).or(cx.censuses.last())?;
    let sees_growth = |census: &&Census| at(later.step).saturating_sub(at(census.step)) >= SLOW_HOST_GROWTH;
    let (earlier, since) =
        after_jump(cx, trend, measure).filter(sees_growth).map(|it| (it, it.step)).or(baseline(cx))?;
    let holders = grown(cx, earlier, later);
    let collects = |holder: &Holdings| {
        holder.main().is_some_and(|main| {
            main.counts.iter().any(|&count| count >= FEWEST_COLLECTED)
                || main.graph_nodes > 0
                || main.array_bytes > 0
                || main.types.last().is_some_and(|name| usage::is_buffer(name))
        })
    };
    let is_source_text = |holder: &Holdings| holder.main().is_some_and(usage::is_source_cache);
    let holders: Vec<_> =
        holders.into_iter().filter(|(holder, _)| collects(holder) && !is_source_text(holder)).collect();
    let (objects, measured) =
        (total(holders.iter().map(|entry| entry.1)), at(later.step).saturating_sub(at(since)));
    if share(objects, measured) >= EXPLAINED && later.step > since {
        let mut found: Vec<(Finding, Trend)> = Vec::new();
        let major: Vec<_> = holders.iter().filter(|entry| share(entry.1, objects) >= MINOR).collect();
        // A leak of small parts, such as figures, is named by its largest.
        let major = if major.is_empty() { holders.iter().take(1).collect() } else { major };
        let whole = total(major.iter().map(|entry| entry.1));
        for (holder, bytes) in major {
            let part = share(*bytes, whole);
            let (mut finding, trend) = (
                leak::of_objects(cx, holder, later),
                Trend { bytes: scale(trend.bytes, part), per_step: trend.per_step * part, ..*trend },
            );
            let limit =
                Limit::of(finding.advice.as_ref(), holder, holders::host_bytes, trend.bytes, room(cx));
            leak::amend(&mut finding, |leak| leak.limit = limit);
            match found.iter_mut().find(|(other, _)| other.blamed_at() == finding.blamed_at()) {
                Some((_, sum)) => {
                    (sum.bytes, sum.per_step) = (sum.bytes + trend.bytes, sum.per_step + trend.per_step)
                }
                None => found.push((finding, trend)),
            }
        }
        return Some(found);
    }
    let (figures, _) = holders.iter().find(|(holder, _)| leak::holds_figures(holder))?;
    Some(vec![(leak::of_objects(cx, figures, later), *trend)])
}

/// Garbage or history that piles up and is released. Malloc may keep the pages, so only a census shows it.
fn pile(cx: &Context, trend: &Trend) -> Option<(Finding, Trend)> {
    let (earlier, _) = baseline(cx)?;
    let piles = cx.censuses.iter().flat_map(|&census| {
        grown(cx, earlier, census).into_iter().map(move |(holder, bytes)| (holder, bytes, census))
    });
    let is_pile = |(holder, bytes, _): &(Holdings, Bytes, _)| {
        *bytes >= SEEN_PILE && matches!(holder.fault(), Fault::Cycle | Fault::Graph)
    };
    let (holder, bytes, census) = piles.filter(is_pile).max_by_key(|pile| pile.1)?;
    Some((
        leak::of_objects(cx, &holder, census),
        Trend { shape: Shape::Sawtooth, bytes: trend.bytes.max(bytes), ..*trend },
    ))
}

/// A process's growth since warm-up, by kind. All but the mapped files add up to the growth of its
/// own anonymous and shared memory.
pub fn growth_parts(cx: &Context) -> Vec<(HostPart, i64)> {
    let Some((first, last)) = ends(cx) else { return Vec::new() };
    let change = |bytes: Measure| (bytes(last) as i64).wrapping_sub(bytes(first) as i64);
    // Censuses cover part of the run; their rates are carried over to the rest.
    let counted = |bytes: fn(&Holding) -> Bytes| {
        let (Some((earlier, since)), Some(later)) = (baseline(cx), cx.censuses.last()) else {
            return 0;
        };
        let sum = |census: &Census| total(census.holdings.iter().map(bytes));
        scale(
            sum(later).saturating_sub(sum(earlier)),
            share(last.step.saturating_sub(first.step), later.step.saturating_sub(since)),
        ) as i64
    };
    let tensors = change(|sample| sample.tensors);
    let mut left = change(|sample| sample.anonymous).saturating_sub(tensors);
    let mut take = |wanted: i64| {
        let taken = wanted.clamp(0, left.max(0));
        left -= taken;
        taken
    };
    let borrowed = take(counted(borrowed_by_tensors));
    let arrays = take(counted(|holding| holding.array_bytes - borrowed_by_tensors(holding)));
    let nodes = take(counted(|holding| holding.graph_nodes.saturating_mul(GRAPH_NODE)));
    let objects = take(counted(|holding| holding.object_bytes));
    let free = take(change(|sample| sample.malloc_free));
    let heap = take(
        change(|sample| sample.malloc_used).saturating_sub(tensors).saturating_sub(borrowed + arrays + nodes),
    );
    // Pages that became a worker's own without its growing are copies of its parent's.
    let own =
        |sample: &HostSample| Some((sample.private_dirty? as i64).wrapping_sub(sample.anonymous as i64));
    let mut owned = cx.process.host.iter().filter(|_| cx.process.forked).filter_map(own);
    let copied =
        owned.next().zip(owned.next_back()).map_or(0, |(first, last)| last.saturating_sub(first).max(0));
    vec![
        (HostPart::Tensors, tensors),
        (HostPart::CopiedPages, copied),
        (HostPart::Arrays, arrays),
        (HostPart::Borrowed, borrowed),
        (HostPart::Objects, objects),
        (HostPart::GraphNodes, nodes),
        (HostPart::SharedMemory, change(|sample| sample.shared.min(sample.mapped_tensors))),
        (HostPart::MallocFree, free),
        (HostPart::NativeHeap, heap),
        (HostPart::Unexplained, left),
        (
            HostPart::MappedFiles,
            change(|sample| sample.files.saturating_add(sample.shared.saturating_sub(sample.mapped_tensors))),
        ),
    ]
}

pub(crate) fn borrowed_by_tensors(holding: &Holding) -> Bytes {
    let is_tensor = holding.types.last().is_some_and(|name| name.rsplit('.').next() == Some("Tensor"));
    if is_tensor { holding.array_bytes } else { 0 }
}

#[cfg(test)]
mod tests;
