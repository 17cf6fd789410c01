//! `spike`: one step that rises far above the usual step, and comes down again.

mod makeup;
mod odd_tensor;
mod origin;

pub use makeup::Makeup;
pub use odd_tensor::OddTensor;
use odd_tensor::odd_tensor;
pub(super) use origin::symptom_on;
use origin::with_blame;
use whyoom_evidence::{
    Bytes, Device, Memory, Moment, Occasion, OutOfMemory, PhaseKind, Share, Site, Span, StackId, Step,
    TallStep,
};
use whyoom_knowledge::Activity;
use whyoom_knowledge::frameworks::settings::Buffer;
use whyoom_knowledge::frameworks::usage;

use crate::context::{Context, Results};
use crate::thresholds::{FEWEST_STEPS, RARE_EVERY, SPIKE, WARM_UP, share, total};
use crate::{Finding, Note, Problem, Subject, When};

/// A spike reaches this many times the usual step's peak. Copying the model, or what was collected,
/// only doubles it.
const SPIKE_RATIO: f64 = 2.5;
/// Over a large base no step can multiply the peak; there a tensor of unusual shape, a rise of this
/// many times the usual one and a peak this much higher will do.
const SPIKE_RISE_RATIO: f64 = 4.0;
const SPIKE_RATIO_OVER_BASE: f64 = 1.5;
/// A lower step gets a note from this many times the usual peak.
const NOTED_RATIO: f64 = 1.5;
/// Steps with this part of the tallest one's peak are on a level with it.
const LEVEL_SHARE: f64 = 0.8;
/// A step that failed was cut short, so it is unusual once it has asked for this many times the usual rise.
const FAILED_RISE_RATIO: f64 = 1.5;
/// Joining what many steps collected takes up to this many times its size.
const JOINING: Bytes = 4;
/// What a loop keeps between its steps may be just its batch, up to this part of their rise.
const BATCH_SHARE: f64 = 2.0 / 3.0;
/// Its first step is lower, with no batch left from the one before, but has this part of the next one's peak.
const ALIKE_SHARE: f64 = 0.6;
/// Building a model explains a step's rise if the model is this part of it.
const BUILDING_SHARE: f64 = 0.5;
/// A stack with this part of a rise made it, whatever was allocated last.
const MAIN_SHARE: f64 = 0.75;
/// So did one with this part, if what was allocated last is under the other.
const LARGE_SHARE: f64 = 0.25;
const TOPPING_SHARE: f64 = 0.02;

#[derive(Clone, Debug, PartialEq)]
pub struct Spike {
    pub when: When,
    /// The step's peak or, if it ran out of memory, what it needed by then. Like the usual one, it is without the
    /// workspaces that come and go.
    pub peak: Bytes,
    pub usual_peak: Bytes,
    pub recurrence: Recurrence,
    pub origin: Origin,
    /// Whether it evaluates a model with gradients on.
    pub builds_history: bool,
    pub odd_tensor: Option<OddTensor>,
    pub makeup: Makeup,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Recurrence {
    /// The step ran out of memory.
    Failed,
    /// It lasts for as long as the model is evaluated.
    EachEvaluation,
    Once {
        in_steps: Step,
    },
    Regular {
        every: Step,
        first: Step,
    },
    Irregular {
        times: u64,
        first: Step,
        in_steps: Step,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Origin {
    /// Code that the usual step does not run.
    OtherCode,
    /// The usual code, given something larger.
    LargeInput,
    /// The same, where a rare branch sets the size.
    RareSize,
    /// A library joins or copies its own collection.
    Collection(Buffer),
}

/// How far the usual step rises: of the same loop if that does the main work, else of the main loop.
fn usual_rise(cx: &Context, memory: &Memory, phase: u32) -> Option<Bytes> {
    let main = cx.main_phase()?;
    let is_peer = cx
        .phase(phase)
        .is_some_and(|own| own.kind == cx.process.phases[main].kind && own.steps >= FEWEST_STEPS);
    memory.usual_rise.get(if is_peer { phase as usize } else { main }).copied()
}

/// The steps that are spikes, in order.
pub(crate) fn spikes(cx: &Context, memory: &Memory) -> Vec<TallStep> {
    let has_odd_shape = odd_tensor(cx, cx.census(Occasion::Peak)).is_some();
    rises(cx, memory, |peak_ratio, rise_ratio| {
        peak_ratio >= SPIKE_RATIO
            || (has_odd_shape && rise_ratio >= SPIKE_RISE_RATIO && peak_ratio >= SPIKE_RATIO_OVER_BASE)
    })
}

/// The steps that rise unexplained, and that stand out by their peak and their rise, each over the usual step's.
fn rises(cx: &Context, memory: &Memory, stands_out: impl Fn(f64, f64) -> bool) -> Vec<TallStep> {
    let lowest = memory.timeline.iter().map(|span| span.floor).min().unwrap_or(0);
    let pooled = super::fragmentation::pooled_bytes(memory);
    let is_spike = |tall: &TallStep| {
        let Some(usual) = usual_rise(cx, memory, tall.phase) else { return false };
        let floor = tall.before.max(tall.after);
        // A graph's replays use its pool without allocating, so they would seem small beside its capture.
        let expected = total([floor, usual, pooled]);
        let joins_collection = floor.saturating_sub(lowest) >= tall.rise() / JOINING;
        let own = |bytes: Bytes| bytes.saturating_sub(cx.workspaces(memory, tall.step.saturating_sub(1)));
        // The first step also compiles, tunes and builds state.
        tall.step > 1
            && tall.peak >= expected.saturating_add(SPIKE)
            && stands_out(share(own(tall.peak), own(expected)), share(tall.rise(), usual))
            && !joins_collection
            && !builds_a_model(cx, memory, tall)
    };
    let tall_steps = memory.tall_steps.iter().map(|tall| over_main_loop(cx, memory, tall));
    let mut found: Vec<_> = tall_steps.chain(kept_for_a_step(cx, memory)).filter(is_spike).collect();
    found.sort_by_key(|tall| tall.step);
    found.dedup_by_key(|tall| tall.step);
    found
}

/// A model may keep its last result, with its history, until its next call. The rise of a rare step then comes down in
/// the next, and neither seems tall.
fn kept_for_a_step(cx: &Context, memory: &Memory) -> Vec<TallStep> {
    let hump = |spans: &[Span]| {
        let [before, own, next] = spans else { return None };
        let is_high = own.floor >= before.floor.max(next.floor).saturating_add(SPIKE);
        (is_high && next.step.saturating_sub(before.step) == 2).then_some(TallStep {
            step: own.step,
            epoch: own.epoch,
            phase: own.phase,
            before: before.floor,
            peak: own.peak,
            workspaces: 0,
            after: next.floor,
        })
    };
    let humps: Vec<_> = memory.timeline.windows(3).filter_map(hump).collect();
    // Data that is made a step ahead is no pass of the model.
    let is_history = |summit: &Moment| {
        let passes = summit.shares.iter().filter(|part| cx.is_doing(part.stack, Activity::Forward));
        share(total(passes.map(|part| part.bytes)), summit.bytes) >= MAIN_SHARE
    };
    if humps.len() as Step <= cx.process.steps / RARE_EVERY && memory.summit.as_ref().is_some_and(is_history)
    {
        humps
    } else {
        Vec::new()
    }
}

/// A second loop whose steps are all tall keeps its batch from one to the next. That is a part of its height, and no
/// collection, which would be joined only once.
fn over_main_loop(cx: &Context, memory: &Memory, tall: &TallStep) -> TallStep {
    let is_main = |phase: u32| cx.main_phase() == Some(phase as usize);
    let is_alike = |other: &TallStep| {
        other.phase == tall.phase
            && other.step.abs_diff(tall.step) == 1
            && share(other.peak, tall.peak) >= ALIKE_SHARE
    };
    // The loop's first batch may have been made before it was known to have begun, in the main loop's last step.
    let earlier = memory.timeline.iter().rev().filter(|span| span.step < tall.step && is_main(span.phase));
    let level = earlier.take(2).map(|span| span.floor).min();
    // A spike arises within one step, so the batch does not count towards its least size.
    let rises_enough =
        usual_rise(cx, memory, tall.phase).is_some_and(|usual| tall.rise() >= usual.saturating_add(SPIKE));
    let is_own = |level: &Bytes| {
        let kept = tall.before.max(tall.after).saturating_sub(*level);
        !is_main(tall.phase)
            && cx.phase(tall.phase).is_some_and(|it| it.kind != PhaseKind::Training)
            && kept > 0
            && rises_enough
            && share(kept, tall.rise()) <= BATCH_SHARE
            && memory.tall_steps.iter().any(is_alike)
    };
    level.filter(is_own).map_or(*tall, |level| TallStep { before: level, after: level, ..*tall })
}

/// Making another model, or moving one through this memory, is set-up even if steps came before it. A model
/// on a card is saved through the host.
fn builds_a_model(cx: &Context, memory: &Memory, tall: &TallStep) -> bool {
    let builds = |stack| {
        cx.is_doing(stack, Activity::BuildModule) && !cx.is_doing(stack, Activity::Forward)
            || memory.device == Device::Cpu && cx.process.stacks.frames(stack).any(usage::is_in_saving)
    };
    let built = match memory.summit.as_ref().filter(|summit| summit.step == tall.step) {
        Some(summit) => {
            let parts = summit.shares.iter().filter(|part| builds(part.stack));
            total(parts.map(|part| part.fresh()))
        }
        None => {
            let was_active =
                |site: &&Site| (site.first_step..=site.last_step).contains(&tall.step) && builds(site.stack);
            total(memory.sites.iter().filter(was_active).map(|site| site.each_step()))
        }
    };
    share(built, tall.rise()) >= BUILDING_SHARE
}

pub(super) fn find(cx: &Context, memory: &Memory, results: &mut Results) {
    let later_peak = memory.summit.as_ref().map_or(0, |summit| summit.bytes);
    if cx.process.steps > 0
        && later_peak > 0
        && memory.startup_peak >= later_peak.saturating_add(SPIKE)
        && cx.process.memories.last() == Some(memory)
        // A graph's replays use again what its capture did.
        && memory.segments.iter().all(|segment| segment.pool == 0)
    {
        results.notes.push(Note::StartupPeak {
            device: memory.device,
            peak: memory.startup_peak,
            since: later_peak,
        });
    }
    if cx.process.steps >= FEWEST_STEPS && !cx.ran_out_of(memory.device) {
        let leaks = results.findings.iter().any(|finding| finding.memory == memory.device.into());
        let spikes = Some(spikes(cx, memory)).filter(|spikes| !is_new_level(cx, memory, spikes));
        let spike = tallest_step(cx, memory, &spikes.unwrap_or_default())
            .or_else(|| evaluation_with_history(cx, memory).filter(|_| !leaks));
        if spike.is_none() && !leaks {
            results.notes.extend(high_step(cx, memory));
        }
        results.findings.extend(spike);
    }
}

/// Whether the main loop's steps became this tall and stayed so, as when a schedule moves on to larger images.
fn is_new_level(cx: &Context, memory: &Memory, spikes: &[TallStep]) -> bool {
    let Some(first) = spikes.first() else { return false };
    let tallest = spikes.iter().map(|tall| tall.peak.saturating_add(tall.workspaces)).max().unwrap_or(0);
    let since = || memory.timeline.iter().filter(|span| span.phase == first.phase && span.step >= first.step);
    spikes.iter().all(|tall| cx.main_phase() == Some(tall.phase as usize))
        && since().count() as Step >= FEWEST_STEPS
        && since().all(|span| share(span.peak, tallest) >= LEVEL_SHARE)
        && spikes.windows(2).any(|pair| pair[1].step.saturating_sub(pair[0].step) == 1)
}

/// A step that is too low for a spike still decides how much memory the run needs, if it is the highest.
fn high_step(cx: &Context, memory: &Memory) -> Option<Note> {
    let high = rises(cx, memory, |peak_ratio, _| peak_ratio >= NOTED_RATIO);
    let summit = memory.summit.as_ref()?;
    high.iter().find(|tall| tall.step == summit.step && tall.peak >= memory.startup_peak)?;
    let finding = tallest_step(cx, memory, &high)?;
    let Problem::Spike(spike) = &finding.problem else { return None };
    Some(Note::HighStep {
        subject: Subject::of(&finding),
        step: spike.when.step,
        usual_peak: spike.usual_peak,
    })
}

/// An evaluation that builds a graph can stay high from step to step, since each output keeps its
/// history until the next replaces it. No one step then stands out, but the loop does, against training.
fn evaluation_with_history(cx: &Context, memory: &Memory) -> Option<Finding> {
    let kind = |span: &&Span| cx.phase(span.phase).map(|phase| phase.kind);
    let summit = memory.summit.as_ref()?;
    let span = memory.timeline.iter().find(|span| span.step >= summit.step);
    let span = span.filter(|span| kind(span) == Some(PhaseKind::Evaluation))?;
    let training = memory.timeline.iter().filter(|span| kind(span) == Some(PhaseKind::Training));
    let rise = |span: &Span| memory.usual_rise.get(span.phase as usize).copied().unwrap_or(span.peak);
    let mut peaks: Vec<Bytes> =
        training.map(|span| span.peak.min(span.floor.saturating_add(rise(span)))).collect();
    peaks.sort_unstable();
    let usual_peak = *peaks.get(peaks.len() / 2)?;
    let (own, usual) =
        (cx.without_workspaces(summit), usual_peak.saturating_sub(cx.workspaces(memory, summit.step)));
    if own < usual.saturating_add(SPIKE) || share(own, usual) < SPIKE_RATIO_OVER_BASE {
        return None;
    }
    let census = cx.census(Occasion::Peak);
    let spike = Spike {
        when: Context::when(summit.step, span.epoch, census),
        peak: own.saturating_add(cx.workspaces(memory, summit.step)),
        usual_peak,
        recurrence: Recurrence::EachEvaluation,
        origin: Origin::OtherCode,
        builds_history: false,
        odd_tensor: None,
        makeup: Makeup::default(),
    };
    Some(with_blame(cx, memory, spike, summit.stack)).filter(builds_history)
}

/// Whether a finding is a spike from evaluating a model with gradients on.
pub(super) fn builds_history(finding: &Finding) -> bool {
    matches!(finding.problem, Problem::Spike(Spike { builds_history: true, .. }))
}

fn tallest_step(cx: &Context, memory: &Memory, spikes: &[TallStep]) -> Option<Finding> {
    let tallest = spikes.iter().rev().max_by_key(|tall| tall.peak)?;
    let usual_peak = tallest.before.saturating_add(usual_rise(cx, memory, tallest.phase).unwrap_or(0));
    let summit = memory.summit.as_ref().filter(|summit| spikes.iter().any(|tall| tall.step == summit.step));
    let largest = || {
        memory.sites.iter().filter(|site| site.largest_step == tallest.step).max_by_key(|site| site.largest)
    };
    // `step % n == 0` also holds in the first step, which is no spike but may have all that was seen of them.
    let first = || {
        let is_alike = |it: &&Moment| it.step == 1 && share(tallest.peak, it.bytes) >= LEVEL_SHARE;
        let stack = main_part(cx, memory.summit.as_ref().filter(is_alike)?, tallest.rise());
        cx.site(memory.device, stack).filter(|site| site.last_step >= tallest.step).map(|_| stack)
    };
    let stack = summit
        .map(|summit| main_part(cx, summit, tallest.rise()))
        .or_else(|| largest().map(|site| site.stack))
        .or_else(first)
        .unwrap_or_default();
    let census =
        cx.census(Occasion::Peak).filter(|census| spikes.iter().any(|tall| tall.step == census.step));

    let spike = Spike {
        when: Context::when(tallest.step, tallest.epoch, census),
        peak: tallest.peak,
        usual_peak,
        recurrence: recurrence(spikes, cx.process.steps),
        origin: Origin::LargeInput,
        builds_history: false,
        odd_tensor: odd_tensor(cx, census),
        makeup: summit.map(|summit| Makeup::of(cx, summit, census, tallest.rise())).unwrap_or_default(),
    };
    Some(with_blame(cx, memory, spike, stack))
}

/// The stack that made most of a rise, if one did; else the one that topped it off, unless that added next to nothing.
fn main_part(cx: &Context, summit: &Moment, rise: Bytes) -> StackId {
    let made = |part: &&Share| share(part.fresh(), rise);
    let tops_off =
        summit.shares.iter().any(|part| part.stack == summit.stack && made(&part) >= TOPPING_SHARE);
    let least = if tops_off { MAIN_SHARE } else { LARGE_SHARE };
    let mut tensors = summit.shares.iter().filter(|part| !cx.process.stacks.is_workspace(part.stack));
    tensors.find(|part| made(part) >= least).map_or(summit.stack, |part| part.stack)
}

/// The finding for a step that ran out of memory, if it had asked for much more than the usual one.
pub(crate) fn at_failure(cx: &Context, memory: &Memory, oom: &OutOfMemory, when: &When) -> Option<Finding> {
    let phase = memory.timeline.last().map_or(0, |span| span.phase);
    let usual = usual_rise(cx, memory, phase).filter(|_| when.step > WARM_UP)?;
    let floor = memory.timeline.iter().rfind(|span| span.step < when.step).map_or(0, |span| span.floor);
    let lasting = cx.workspaces(memory, when.step.saturating_sub(1));
    let needed = total([cx.without_workspaces(&oom.moment), lasting, oom.requested]);
    let census = cx.census(Occasion::OutOfMemory).filter(|it| it.step == when.step);
    let spike = Spike {
        when: when.clone(),
        peak: needed,
        usual_peak: floor.saturating_add(usual),
        recurrence: Recurrence::Failed,
        origin: Origin::LargeInput,
        builds_history: false,
        odd_tensor: odd_tensor(cx, census),
        makeup: Makeup::of(cx, &oom.moment, census, needed.saturating_sub(floor)),
    };
    (share(needed.saturating_sub(floor), usual) >= FAILED_RISE_RATIO)
        .then(|| with_blame(cx, memory, spike, oom.moment.stack))
}

fn recurrence(spikes: &[TallStep], in_steps: Step) -> Recurrence {
    let gaps: Vec<Step> = spikes.windows(2).map(|pair| pair[1].step.saturating_sub(pair[0].step)).collect();
    match gaps.first() {
        None => Recurrence::Once { in_steps },
        Some(&every) if gaps.iter().all(|gap| *gap == every) => {
            Recurrence::Regular { every, first: spikes[0].step }
        }
        Some(_) => Recurrence::Irregular { times: spikes.len() as u64, first: spikes[0].step, in_steps },
    }
}

#[cfg(test)]
mod tests;
