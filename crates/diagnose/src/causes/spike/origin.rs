//! Where a spike comes from: the line at which it leaves the usual step, or at which an odd shape enters.

use std::collections::HashSet;

use whyoom_blame::{Advice, Answer, Symptom};
use whyoom_evidence::{Bytes, Frame, Memory, Occasion, Share, Site, StackId, Step};
use whyoom_knowledge::frameworks::settings::Buffer;
use whyoom_knowledge::{Activity, ownership};

use super::{OddTensor, Origin, SPIKE_RATIO, Spike};
use crate::context::Context;
use crate::thresholds::{FEWEST_STEPS, PEAK_CURED, SPIKE, share, total};
use crate::{Finding, holders};

/// The bytes of a float64.
const WIDEST_ELEMENT: Bytes = 8;
const FAR_LARGER: i64 = 16;
/// A stack is part of the usual step if it allocates in at least one step in this many.
const USUAL_EVERY: u64 = 3;
/// An allocation is unusually large at this many times its stack's average.
const ODD_SIZE: f64 = 2.5;
/// Without gradients a peak would be gone, if history is this part of all that was held during it.
const HISTORY_SHARE: f64 = 2.0 / 3.0;
/// Without a history, two or three layers' results are alive at a time, and so one is at least this part.
const ONE_LAYER_SHARE: f64 = 0.25;
const LAYER_BLOCKS: usize = 3;
const NEARLY_ALL: f64 = 0.9;

/// Finds where a peak that `stack` made comes from.
pub fn with_blame(cx: &Context, memory: &Memory, mut spike: Spike, stack: StackId) -> Finding {
    let sites = || cx.process.memories.iter().flat_map(|memory| &memory.sites);
    let is_often = |site: &Site| {
        site.active_steps >= cx.phase(site.phase).map_or(0, |phase| phase.steps / USUAL_EVERY).max(2)
    };
    // What is rare within another loop is told from that loop's own steps.
    let is_long = |site: &&Site| cx.phase(site.phase).is_some_and(|phase| phase.steps >= FEWEST_STEPS);
    let own_loop = (cx.site(memory.device, stack).filter(is_long))
        .filter(|site| !is_often(site) && Some(site.phase as usize) != cx.main_phase())
        .map(|site| site.phase);
    // That loop's usual batch may well be larger than the main one's, but not by so much.
    let is_far_larger = |odd: &OddTensor| odd.batches().is_some_and(|(odd, usual)| odd / FAR_LARGER >= usual);
    if own_loop.is_some() && !spike.odd_tensor.as_ref().is_some_and(is_far_larger) {
        spike.odd_tensor = None;
    }
    let is_usual = |site: &&Site| {
        is_often(site) && (Some(site.phase as usize) == cx.main_phase() || Some(site.phase) == own_loop)
    };
    let usual_stacks: HashSet<StackId> = sites()
        .filter(is_usual)
        .flat_map(|site| cx.process.stacks.walk(site.stack).map(|(id, _)| id))
        .collect();
    let usual_lines: HashSet<&Frame> =
        sites().filter(is_usual).flat_map(|site| cx.process.stacks.frames(site.stack)).collect();
    let calls = cx.calls_into_model(stack);
    let apart: Vec<&Frame> =
        calls.iter().filter(|(id, _)| !usual_stacks.contains(id)).map(|(_, frame)| *frame).collect();

    // Follow the stack from where it leaves the usual step's, for as long as its lines are its own.
    let own = apart.iter().copied().take_while(|frame| !usual_lines.contains(frame));
    let outside_model = own.last().or(apart.first().copied());
    // Accelerate's and Lightning's loaders fetch a batch ahead, which then waits for its step.
    let is_ahead = |site: &Site| {
        site.largest_step.saturating_add(1) == spike.when.step && cx.is_doing(site.stack, Activity::NextBatch)
    };
    let waits = sites().any(|it| is_ahead(it) && is_large(it) && it.live.at(it.largest_step) >= it.largest);
    let is_odd =
        |site: &&Site| is_large(site) && (site.largest_step == spike.when.step || waits && is_ahead(site));
    // A rare line may make the odd input itself, by enlarging the usual one.
    let makes_input = |site: &&Site| {
        !is_often(site)
            && fits_input(site, &spike)
            && cx.frame_of(site.stack).is_some_and(|it| !usual_lines.contains(it))
    };
    let made_at =
        sites().filter(makes_input).min_by_key(|it| it.largest_order).and_then(|it| cx.frame_of(it.stack));
    let came_in_large = spike.odd_tensor.as_ref().is_some_and(|odd| odd.odd.model_input);
    // If the model was given it, no layer is where it enters.
    let entry = |site: &Site| match came_in_large {
        true => cx.calls_into_model(site.stack).pop().map(|(_, frame)| frame),
        false => cx.frame_of(site.stack),
    };
    let first_odd = sites()
        .filter(is_usual)
        .filter(is_odd)
        .min_by_key(|site| (site.largest_step, site.largest_order))
        .and_then(entry);
    // With nothing larger than usual, it is a rare branch inside the model.
    let is_rare = |frame: &&Frame| !usual_lines.contains(frame);
    let inside: Vec<&Frame> = cx.process.stacks.frames(stack).filter(|frame| frame.user).collect();
    let rare = inside.into_iter().rev().skip_while(|frame| !is_rare(frame)).take_while(is_rare);
    let rare_line = rare.last();
    let branch = rare_line.filter(|_| first_odd.is_none());
    // A variable that each layer rebinds has another shape at another line, with no larger input.
    if outside_model.is_none() && branch.is_some() {
        spike.odd_tensor.take_if(|odd| odd.batches().is_none() && !odd.odd.model_input);
    }
    let census = cx.census(Occasion::Peak).or(cx.census(Occasion::OutOfMemory));
    let variables = census.map_or(&[][..], |census| &census.variables);
    // The model may be given its usual batch, and make a larger one itself: of augmented views, or of a whole catalogue.
    let enlarges =
        rare_line.filter(|_| spike.odd_tensor.as_ref().is_some_and(|odd| odd.is_made_in_model(variables)));
    let leaves_at = enlarges.or(outside_model).or(branch.filter(|_| spike.odd_tensor.is_none()));
    let enters_at = made_at.or(first_odd).or(calls.last().map(|(_, frame)| *frame)).or(cx.frame_of(stack));

    spike.origin = match Buffer::handled_by(cx.process.stacks.frames(stack)) {
        Some(buffer) => Origin::Collection(buffer),
        None if leaves_at.is_some() => Origin::OtherCode,
        None => Origin::LargeInput,
    };
    let usual_batch =
        spike.odd_tensor.as_ref().and_then(OddTensor::batches).map(|(_, usual)| usual.unsigned_abs());
    let in_batches = usual_batch.and_then(|usual| match enlarges {
        Some(frame) => in_batches_from(cx, frame, stack, usual),
        None => symptom_on(cx, Symptom::LargeBatch { usual, variables }, stack, &apart),
    });
    // A whole set in one batch is too large with or without its history.
    let is_one_layer = is_one_layer(cx, memory, &spike);
    let if_enough = |answer: Answer| match is_one_layer {
        true => Answer { advice: Advice::EvaluateInParts, patch: None, ..answer },
        false => Answer { patch: answer.patch.filter(|_| usual_batch.is_none()), ..answer },
    };
    let without_grad = symptom_on(cx, Symptom::EvaluationWithGrad, stack, &apart).map(if_enough);
    spike.builds_history = without_grad.is_some();
    let in_chunks = || symptom_on(cx, Symptom::Peak(variables), stack, leaves_at.as_slice());
    let is_spread = is_spread_over_layers(cx, memory, &spike);
    let without_history = || {
        let own: Vec<&Frame> = cx.process.stacks.frames(stack).filter(|frame| frame.user).collect();
        let rare = own.iter().rposition(is_rare).filter(|_| leaves_at.is_some())? + 1;
        let all = census.map_or(&[][..], |census| &census.holdings);
        let history = total(all.iter().filter(|it| holders::is_history(it)).map(holders::block_bytes));
        let is_history = share(history, total(all.iter().map(holders::block_bytes))) >= HISTORY_SHARE;
        // A library between the two may take gradients itself, as for a saliency map.
        let inwards = cx.frames(stack).into_iter().rev().skip_while(|frame| frame != own[rare - 1]);
        let mut to_model = inwards.take_while(|frame| Activity::of(frame) != Some(Activity::Forward));
        let is_direct = to_model.all(|frame| {
            frame.user || ownership::is_torch(&frame.file) || ownership::package(&frame.file).is_none()
        });
        ((is_history || is_spread) && is_direct)
            .then(|| symptom_on(cx, Symptom::History { rare }, stack, &own))?
    };
    let has_history = usual_batch.is_some() && without_history().is_some();
    let mut blame = leaves_at.or(enters_at).map(|frame| cx.blame_frame(frame));
    // No one layer's line is then the one to change.
    let blame_call = |answer: &Answer| {
        if let Some(blame) = blame.as_mut().filter(|_| is_spread) {
            blame.line = cx.line_at(&answer.blame);
        }
    };
    let (advice, patch) = in_batches
        .or(without_grad)
        .or_else(in_chunks)
        .or_else(|| usual_batch.is_none().then(without_history)?.inspect(blame_call).map(if_enough))
        .map(|answer| (answer.advice, answer.patch))
        .unzip();
    spike.builds_history |= has_history;
    let mut allocated_at = cx.line_of(stack);
    let step = spike.when.step;
    let rare_branch = |frame: &Frame| match cx.program.rare_size(frame) {
        Some(spot) => Some(cx.blame_spot(&spot)),
        None if made_at.is_none() => branch_of_spikes(cx, memory, step, frame).map(|it| cx.blame_frame(it)),
        None => None,
    };
    if let Some(frame) = first_odd.filter(|_| spike.origin == Origin::LargeInput && advice.is_none())
        && let Some(branch) = rare_branch(frame)
    {
        (spike.origin, blame, allocated_at) = (Origin::RareSize, Some(branch), Some(cx.line(frame)));
    }
    Finding {
        bytes: Some(spike.peak.saturating_sub(spike.usual_peak)),
        allocated_at,
        blame,
        advice,
        patch: patch.flatten(),
        certain: true,
        ..cx.finding(spike, memory.device)
    }
}

/// A branch that allocated only in steps that were spikes, and whose result leads to the first large tensor.
fn branch_of_spikes<'a>(
    cx: &Context<'a>,
    memory: &Memory,
    step: Step,
    first_odd: &Frame,
) -> Option<&'a Frame> {
    let steps: Vec<Step> = super::spikes(cx, memory).iter().map(|tall| tall.step).collect();
    let is_theirs = |site: &&Site| {
        site.active_steps <= steps.len() as Step
            && (site.first_step..=site.last_step).contains(&step)
            && [site.first_step, site.last_step].iter().all(|it| steps.contains(it))
    };
    let sites = cx.process.memories.iter().flat_map(|memory| &memory.sites).filter(is_theirs);
    let mut lines = sites.flat_map(|site| cx.process.stacks.frames(site.stack)).filter(|frame| frame.user);
    lines.find(|line| cx.program.is_branch_before(line, first_odd))
}

/// How to split the batch that this line, inside the model, gives to a model.
fn in_batches_from(cx: &Context, line: &Frame, stack: StackId, usual: u64) -> Option<Answer> {
    let mut frames = cx.frames(stack);
    frames.truncate(frames.iter().position(|frame| frame == line)? + 1);
    let answer = cx.program.by_symptom(Symptom::LargeBatch { usual, variables: &[] }, &frames)?;
    (answer.blame.file == line.file && answer.blame.line == line.line).then_some(answer)
}

/// Whether one of this stack's blocks was much larger than its others.
fn is_large(site: &Site) -> bool {
    // A block that every step has is first seen, and so largest, in its loop's first step.
    let may_be_usual =
        site.largest_step == site.first_step && site.largest.saturating_mul(site.active_steps) <= site.total;
    let others = share(site.total - site.largest.min(site.total), site.allocations.saturating_sub(1));
    !may_be_usual && site.largest as f64 >= ODD_SIZE * others
}

/// Whether this stack may have made the model's odd input, by its step and its size.
fn fits_input(site: &Site, spike: &Spike) -> bool {
    let input = spike.odd_tensor.as_ref().filter(|odd| odd.odd.model_input);
    let is_its_size =
        |elements: u64| (1..=WIDEST_ELEMENT).any(|width| elements.checked_mul(width) == Some(site.largest));
    site.first_step > 0
        && (site.first_step..=site.last_step).contains(&spike.when.step)
        && input.is_some_and(|it| is_its_size(it.odd.shape.elements()))
}

/// What the highest peak consists of, if it is this spike's.
fn shares_of<'a>(memory: &'a Memory, spike: &Spike) -> impl Iterator<Item = &'a Share> {
    memory.summit.iter().filter(|it| it.step == spike.when.step).flat_map(|it| &it.shares)
}

/// The most that one block of this step can be of this part.
fn largest_block(cx: &Context, memory: &Memory, part: &Share) -> Option<Bytes> {
    cx.site(memory.device, part.stack).map(|site| site.largest.min(part.fresh()))
}

/// Whether one layer needs much of the peak with no history: for its input, its result, and that again once activated.
/// Half of it is too much where the first two, on top of what stays between steps, would be a spike.
fn is_one_layer(cx: &Context, memory: &Memory, spike: &Spike) -> bool {
    let blocks = |part: &Share| {
        let size = largest_block(cx, memory, part).unwrap_or(0);
        std::iter::repeat_n(
            size,
            part.fresh().checked_div(size).unwrap_or(0).min(LAYER_BLOCKS as u64) as usize,
        )
    };
    let mut sizes: Vec<_> = shares_of(memory, spike).flat_map(blocks).collect();
    sizes.sort_unstable();
    let largest = |count| total(sizes.iter().rev().take(count).copied());
    let part = share(largest(LAYER_BLOCKS), spike.peak.saturating_sub(spike.usual_peak));
    let least_peak = total(shares_of(memory, spike).map(|part| part.carried).chain([largest(2)]));
    let stays_a_spike = least_peak >= spike.usual_peak.saturating_add(SPIKE)
        && share(least_peak, spike.usual_peak) >= SPIKE_RATIO;
    part >= if stays_a_spike { 1.0 - PEAK_CURED } else { NEARLY_ALL }
}

/// Whether the peak is many layers' results, alive at once as only a history keeps them.
fn is_spread_over_layers(cx: &Context, memory: &Memory, spike: &Spike) -> bool {
    let layers: Vec<&Share> =
        shares_of(memory, spike).filter(|it| cx.is_doing(it.stack, Activity::Forward)).collect();
    let whole = total(layers.iter().map(|layer| layer.fresh()));
    // Layers that are alike have one stack.
    let block = |layer: &Share| largest_block(cx, memory, layer).unwrap_or(layer.fresh());
    share(whole, spike.peak.saturating_sub(spike.usual_peak)) >= HISTORY_SHARE
        && layers.iter().all(|layer| {
            share(block(layer), whole) < ONE_LAYER_SHARE && share(layer.fresh(), whole) < HISTORY_SHARE
        })
}

/// What the source says of a symptom of `stack`, if it finds that on one of the lines `among`.
pub(crate) fn symptom_on(cx: &Context, symptom: Symptom, stack: StackId, among: &[&Frame]) -> Option<Answer> {
    let answer = cx.program.by_symptom(symptom, &cx.frames(stack))?;
    let is_blamed = |frame: &&Frame| frame.file == answer.blame.file && frame.line == answer.blame.line;
    among.iter().any(is_blamed).then_some(answer)
}
