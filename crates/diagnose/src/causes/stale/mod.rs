//! `stale`: one large thing that outlives its use. It is known by its origin: what `torch.load` made
//! and training never adopted, a finished stage's model, what set-up used and left behind, or the last step's
//! result while its successor is made.

pub(super) mod arrays;
mod bulk;
mod deletable;
mod early;
mod stages;

use deletable::deletable;
use stages::{finished_stage, training_state};
use whyoom_blame::Symptom;
use whyoom_evidence::units::MIB;
use whyoom_evidence::{Bytes, Census, Held, Memory, Phase, PhaseKind, Root, Step};
use whyoom_knowledge::Activity;

use super::spike;
use crate::context::{Context, Results};
use crate::holders;
use crate::thresholds::{FEWEST_STEPS, GROWTH, SPIKE, WARM_UP, share, total};
use crate::trend::{self, Shape};
use crate::{Finding, Holder, Note, Subject};

/// The last step's results, or a constructor's, matter when they are this large, and this part of the peak.
const STALE_RESULT: Bytes = 48 * MIB;
const STALE_SHARE: f64 = 0.3;
/// A checkpoint or a model that is less of the peak than this is not what fills the memory.
const KEPT_SHARE: f64 = 0.1;
/// Scripts often leave the raw form of their data in a variable. That is a finding only as this part of the peak.
const LEFTOVER_SHARE: f64 = 0.5;
/// A result that few steps make is stale only where two of it are nearly all of the peak. A copy of the best weights is less.
const RARE_SHARE: f64 = 0.4;
/// A result is large for its history if that is this part of it.
const HISTORY_SHARE: f64 = 0.5;

#[derive(Clone, Debug, PartialEq)]
pub enum Stale {
    /// What was loaded, and the steps never use.
    Checkpoint,
    /// The model of a training loop that ended at this step, and is not used in the next.
    FinishedStage { ended: Step },
    /// What a constructor, or another method that sets up, computed on its way, and left on its object.
    Intermediate,
    /// A variable that is read only before the loop which starts at this step.
    Leftover { since: Step },
    /// What set-up made, and only the steps up to this one read.
    UsedEarly { until: Step },
    /// The last step's result, in the finding's holder and in `others`.
    LastResult {
        peak: Bytes,
        others: Vec<Holder>,
        /// Whether it is mostly the history of an evaluation with gradients on, which is then what to change.
        is_history: bool,
    },
    /// What IPython kept from an earlier cell, while this one ran out of memory.
    EarlierCell,
}

pub(super) fn find(cx: &Context, memory: &Memory, results: &mut Results) {
    if let Some(finding) = checkpoint(cx, memory) {
        // Keeping a checkpoint in host memory is how it is kept off the card.
        if is_off_the_card(cx, memory) {
            results.notes.push(Note::CheckpointOnHost(Subject::of(&finding)));
        } else {
            results.findings.push(finding);
        }
    }
    let here = |finding: &&Finding| finding.memory == memory.device.into();
    if !results.findings.iter().filter(here).any(|finding| finding.growth.is_some()) {
        let stage = finished_stage(cx, memory);
        results.notes.extend(stage.is_none().then(|| training_state(cx, memory)).flatten());
        results.findings.extend(stage.or_else(|| intermediate(cx, memory)));
    }
    if !results.findings.iter().any(|finding| here(&finding)) {
        leftover(cx, memory, results);
    }
    if !results.findings.iter().any(|finding| here(&finding)) {
        results.findings.extend(early::find(cx, memory));
    }
    let is_explained = results.findings.iter().filter(here).any(spike::builds_history);
    if !is_explained && (cx.process.steps >= FEWEST_STEPS || cx.ran_out_of(memory.device)) {
        results.findings.extend(last_result(cx, memory));
    }
    let is_named = |note: &Note| matches!(note, Note::Leftover(it) if it.memory == memory.device.into());
    if !results.findings.iter().any(|finding| here(&finding)) && !results.notes.iter().any(is_named) {
        results.notes.extend(bulk::note(cx, memory));
    }
}

fn checkpoint(cx: &Context, memory: &Memory) -> Option<Finding> {
    let unadopted = |block: &Held| {
        let site = cx.site(block.device, block.stack).filter(|site| !site.mapped && site.active_steps <= 1);
        let kept = site.is_some_and(|site| site.live.last() >= block.bytes || cx.process.steps == 0);
        if kept && cx.is_doing(block.stack, Activity::LoadCheckpoint) {
            block.bytes.saturating_sub(block.parameters.max(block.shared))
        } else {
            0
        }
    };
    let finding = deletable(cx, memory, &Stale::Checkpoint, None, unadopted).into_iter().next()?;
    is_large(&finding, memory).then_some(finding)
}

fn is_off_the_card(cx: &Context, memory: &Memory) -> bool {
    !memory.device.is_card() && cx.process.memories.len() > 1
}

fn is_large(finding: &Finding, memory: &Memory) -> bool {
    let (bytes, peak) =
        (finding.bytes.unwrap_or(0), memory.summit.as_ref().map_or(Bytes::MAX, |it| it.bytes));
    bytes >= GROWTH && share(bytes, peak) >= KEPT_SHARE
}

/// What would go with its holder. A recurrent layer lists its weights twice, and an optimizer lists those that it never
/// moves, so for weights only the source can tell.
fn its_own(block: &Held) -> Bytes {
    block.bytes.saturating_sub(block.shared).max(block.parameters)
}

/// Those bytes, if set-up made the block and it stays to the last step.
fn from_set_up(cx: &Context, block: &Held) -> Bytes {
    let site = cx.site(block.device, block.stack).filter(|site| site.last_step < WARM_UP && !site.mapped);
    let stays = site.is_some_and(|site| site.live.at(cx.process.steps.saturating_sub(1)) >= block.bytes);
    if stays { its_own(block) } else { 0 }
}

fn intermediate(cx: &Context, memory: &Memory) -> Option<Finding> {
    let peak = cx.without_workspaces(memory.summit.as_ref().filter(|_| cx.process.steps >= FEWEST_STEPS)?);
    let found = deletable(cx, memory, &Stale::Intermediate, None, |block| from_set_up(cx, block));
    // A model's layers are found one by one.
    let mut parts = found.into_iter();
    let mut finding = parts.next()?;
    for part in parts {
        if part.blamed_at() == finding.blamed_at()
            && let (Some(Holder::Path(whole)), Some(Holder::Path(path))) = (&mut finding.holder, &part.holder)
        {
            holders::shorten_to(whole, path);
            (finding.bytes, finding.contents) =
                (Some(total(finding.bytes.into_iter().chain(part.bytes))), None);
        }
    }
    finding.bytes.filter(|&bytes| bytes >= STALE_RESULT && share(bytes, peak) >= STALE_SHARE).map(|_| finding)
}

/// What was made before the loop with the highest peak, and stays unread throughout it.
fn leftover(cx: &Context, memory: &Memory, results: &mut Results) -> Option<()> {
    let is_work = |it: &Phase| {
        it.steps >= FEWEST_STEPS && matches!(it.kind, PhaseKind::Training | PhaseKind::Evaluation)
    };
    let spans = memory.timeline.iter().filter(|span| cx.phase(span.phase).is_some_and(is_work));
    let (index, peak) = spans
        .max_by_key(|span| span.peak)
        .map(|span| (span.phase, span.peak.saturating_sub(cx.workspaces(memory, span.step))))?;
    let steps = cx.phase(index)?;
    let from_before = |block: &Held| {
        let site =
            cx.site(block.device, block.stack).filter(|it| it.last_step <= steps.first_step && !it.mapped);
        let stays = site.is_some_and(|site| site.live.at(steps.last_step.saturating_sub(1)) >= block.bytes);
        if stays { its_own(block) } else { 0 }
    };
    let stale = Stale::Leftover { since: steps.first_step };
    let finding = deletable(cx, memory, &stale, Some(index), from_before).into_iter().next()?;
    let bytes = finding.bytes.filter(|&bytes| bytes >= GROWTH && share(bytes, peak) >= KEPT_SHARE)?;
    let weights = |block: &Held| from_before(block).min(block.parameters);
    let is_model =
        deletable(cx, memory, &stale, Some(index), weights).iter().any(|it| it.holder == finding.holder);
    let is_most = bytes >= SPIKE && share(bytes, peak) >= LEFTOVER_SHARE;
    results.notes.retain(|note| match note {
        Note::Harmless { subject, .. } => root(subject.holder.as_ref()) != root(finding.holder.as_ref()),
        _ => true,
    });
    match (is_model || is_most) && !is_off_the_card(cx, memory) {
        true => results.findings.push(finding),
        false => results.notes.push(Note::Leftover(Subject::of(&finding))),
    }
    Some(())
}

fn root(holder: Option<&Holder>) -> Option<&Root> {
    if let Some(Holder::Path(path)) = holder { Some(&path.root) } else { None }
}

fn last_result(cx: &Context, memory: &Memory) -> Option<Finding> {
    let oom = cx.process.oom.as_ref().filter(|oom| oom.device == memory.device);
    let moment = oom.map(|oom| &oom.moment).or(memory.summit.as_ref())?;
    let own_peak = cx.without_workspaces(moment);
    let outlived = |stack| {
        let site = cx.site(memory.device, stack).filter(|site| site.last_step > 0)?;
        let part = moment.shares.iter().find(|part| part.stack == stack)?;
        // A result that is made only now and then, as by an evaluation, lasts until the next time.
        // On the host it is how the best weights are kept off the card.
        let is_remade = site.active_steps > 1
            && !is_off_the_card(cx, memory)
            && part.bytes > part.carried
            && share(part.carried, own_peak) >= RARE_SHARE;
        let piles_up =
            trend::of_track(&site.live, cx.process.steps).is_some_and(|trend| trend.shape == Shape::Growing);
        let one_step = site.largest.saturating_mul(site.allocations.div_ceil(site.active_steps.max(1)));
        ((cx.is_usual(site) || is_remade) && !piles_up && part.carried <= one_step).then_some(part.carried)
    };
    let carried = total(moment.shares.iter().filter_map(|part| outlived(part.stack)));
    if carried < STALE_RESULT {
        return None;
    }
    let stale = |others, is_history| Stale::LastResult { peak: moment.bytes, others, is_history };
    let weigh =
        |block: &Held| outlived(block.stack).unwrap_or(0).min(block.bytes.saturating_sub(block.parameters));
    let mut found = deletable(cx, memory, &stale(Vec::new(), false), None, weigh);
    let bytes = total(found.iter().filter_map(|finding| finding.bytes)).min(carried);
    // Its successor needs as much room, so a peak that is little else would not fall.
    let beside = moment.bytes.saturating_add(oom.map_or(0, |oom| oom.requested)).saturating_sub(bytes);
    if bytes < STALE_RESULT || share(bytes, own_peak) < STALE_SHARE || share(beside, bytes) < STALE_SHARE {
        return None;
    }
    let in_history = |census: &&Census| {
        let blocks = census.holdings.iter().filter(|it| holders::is_history(it)).flat_map(|it| &it.blocks);
        share(total(blocks.filter(|block| block.device == memory.device).map(weigh)), bytes) >= HISTORY_SHARE
    };
    let stack = Vec::from_iter(cx.process.stacks.frames(moment.stack));
    let with_grad = (cx.censuses.iter().any(in_history))
        .then(|| spike::symptom_on(cx, Symptom::EvaluationWithGrad, moment.stack, &stack))
        .flatten();
    // The step that ran out of memory is then judged as a whole, as a spike or as too big.
    if with_grad.is_some() && oom.is_some() {
        return None;
    }
    let largest = found.remove(0);
    let others = found.into_iter().filter_map(|other| other.holder).collect();
    let mut finding =
        Finding { problem: stale(others, with_grad.is_some()).into(), bytes: Some(bytes), ..largest };
    with_grad.into_iter().for_each(|answer| cx.adopt(&mut finding, answer));
    Some(finding)
}
