//! What an earlier training loop leaves behind during the last.

use whyoom_blame::Fault;
use whyoom_evidence::{Bytes, Held, Holding, Memory, Phase, PhaseKind, Root, Site};
use whyoom_knowledge::Activity;

use super::{KEPT_SHARE, Stale, deletable, is_large};
use crate::context::Context;
use crate::thresholds::{GROWTH, share, total};
use crate::{Finding, Note, Subject, holders};

/// Gradients are a third of what Adam leaves, and a quarter with AMSGrad.
const LEAST_GRADIENTS: f64 = 0.2;

/// The training loop that ended before the last began, and the index of the last.
fn last_two_stages<'a>(cx: &Context<'a>) -> Option<(&'a Phase, u32)> {
    let stages = || {
        cx.process.phases.iter().enumerate().filter(|(_, it)| it.kind == PhaseKind::Training && it.steps > 0)
    };
    let (index, last) = stages().max_by_key(|(_, it)| it.first_step)?;
    let earlier = stages()
        .map(|(_, it)| it)
        .filter(|it| it.last_step < last.first_step)
        .max_by_key(|it| it.last_step)?;
    Some((earlier, index as u32))
}

fn is_from_training(cx: &Context, site: &Site) -> bool {
    [Activity::Backward, Activity::OptimizerStep].iter().any(|&it| cx.is_doing(site.stack, it))
}

/// What one training loop trained, while a later one trains something else.
pub(super) fn finished_stage(cx: &Context, memory: &Memory) -> Option<Finding> {
    let (earlier, index) = last_two_stages(cx)?;
    let left_over = |block: &Held| match cx.site(block.device, block.stack) {
        Some(site) if site.last_step <= earlier.last_step && site.live.last() >= block.bytes => {
            // The next stage's own model is built within the last step of this one.
            let was_there = site.last_step <= earlier.first_step;
            if is_from_training(cx, site) {
                block.bytes
            } else if was_there {
                block.parameters
            } else {
                0
            }
        }
        _ => 0,
    };
    let stale = Stale::FinishedStage { ended: earlier.last_step };
    let found = deletable(cx, memory, &stale, Some(index), left_over);
    let bytes = Some(total(found.iter().filter_map(|finding| finding.bytes)));
    let in_variables = found.into_iter().next().map(|finding| Finding { bytes, ..finding });
    let is_large = |finding: &Finding| is_large(finding, memory);
    in_variables.filter(is_large).or_else(|| out_of_reach(cx, memory, stale, left_over).filter(is_large))
}

/// A loss that is kept as a tensor leads to all of its model's weights, and they to their gradients. So may the handler of a
/// signal or of the exit. A census gives these only what no variable leads to.
fn out_of_reach(
    cx: &Context,
    memory: &Memory,
    stale: Stale,
    weigh: impl Fn(&Held) -> Bytes,
) -> Option<Finding> {
    let weight =
        |holding: &Holding| total(holding.blocks.iter().filter(|it| it.device == memory.device).map(&weigh));
    let (earlier, index) = last_two_stages(cx)?;
    let census =
        cx.settled_census().filter(|it| cx.phase(index).is_some_and(|last| it.step >= last.first_step))?;
    let is_handlers = |it: &Holding| matches!(it.path.root, Root::Registered(_));
    let hidden = || census.holdings.iter().filter(|it| holders::is_history(it) || is_handlers(it));
    let holding = hidden().max_by_key(|it| weight(it))?;
    let is_beside =
        |it: &&Holding| std::ptr::eq(*it, holding) || is_handlers(it) && it.path.root == holding.path.root;
    let parts = || hidden().filter(is_beside).filter(|it| weight(it) > 0);
    let weights =
        parts().flat_map(|it| &it.blocks).filter(|it| it.parameters > 0).max_by_key(|it| it.parameters)?;
    let mut path = holding.path.clone();
    parts().for_each(|part| holders::shorten_to(&mut path, &part.path));
    let answer = cx.program.culprit(&holders::question(
        holding,
        if holders::is_history(holding) { Fault::FinishedLoss } else { Fault::FinishedInHandler },
        &[],
        &cx.frames(earlier.stack),
    ))?;
    let mut finding = Finding {
        bytes: Some(total(parts().map(weight))),
        holder: Some(holders::told(&path, &[])),
        allocated_at: cx.line_of(weights.stack),
        certain: true,
        ..cx.finding(stale, memory.device)
    };
    cx.adopt(&mut finding, answer);
    Some(finding)
}

/// Gradients and optimizer state that the last loop leaves alone. The source need not show
/// whether their model is still used.
pub(super) fn training_state(cx: &Context, memory: &Memory) -> Option<Note> {
    let (earlier, index) = last_two_stages(cx)?;
    let end = cx.phase(index)?.last_step.saturating_sub(1);
    let old =
        || memory.sites.iter().filter(|it| it.last_step <= earlier.last_step && is_from_training(cx, it));
    let is_backward = |site: &&Site| cx.is_doing(site.stack, Activity::Backward);
    let gradients = old().filter(is_backward).max_by_key(|it| it.live.at(end))?;
    let bytes = total(old().map(|site| site.live.at(end)));
    // An optimizer that goes on has new gradients, as large as the old, and its state is in use. Sparse ones never are large.
    let are_large = |in_later: bool| {
        let passes = memory
            .sites
            .iter()
            .filter(is_backward)
            .filter(|it| in_later == (it.last_step > earlier.last_step));
        share(total(passes.map(Site::each_step)), bytes) >= LEAST_GRADIENTS
    };
    let is_idle =
        share(gradients.live.at(end), bytes) >= LEAST_GRADIENTS || are_large(false) && !are_large(true);
    let at = cx.line_of(gradients.stack).map(|line| line.at);
    let subject =
        Subject { memory: memory.device.into(), process: cx.process_kind(), bytes, at, holder: None };
    (is_idle
        && bytes >= GROWTH
        && share(bytes, memory.summit.as_ref()?.bytes) >= KEPT_SHARE
        && !cx.program.reuses_gradients())
    .then_some(Note::TrainingState { subject, ended: earlier.last_step })
}

#[cfg(test)]
mod tests {
    use whyoom_evidence::units::MIB;
    use whyoom_evidence::{Link, Moment};

    use super::*;
    use crate::fixtures::Recording;

    const STAGES: &str = "import torch
first = torch.nn.Linear(8, 8)
for x in data:
    first(x).sum().backward()
second = torch.nn.Linear(8, 8)
for x in data:
    second(x).sum().backward()
";

    #[test]
    fn a_finished_stages_model_is_stale_unless_the_next_stage_uses_it() {
        let with = |source: &str| {
            let mut recording = Recording::of(&[(PhaseKind::Training, 20); 2]).with_source(source);
            let loops = [recording.stack(3), recording.stack(6)];
            recording.process().phases.iter_mut().zip(loops).for_each(|(phase, stack)| phase.stack = stack);
            let built = recording.site(2, |_| 100);
            *built = Site { first_step: 0, last_step: 0, active_steps: 1, ..built.clone() };
            let model = recording.held_in("first", 100);
            (model.path.links, model.blocks[0].parameters) =
                (vec![Link::Attribute("weight".into())], 100 * MIB);
            recording.process().censuses[0].step = 25;
            recording.memory().summit = Some(Moment { bytes: 200 * MIB, ..Moment::default() });
            recording.diagnosis().findings
        };
        let found = with(STAGES).remove(0);
        assert_eq!(found.problem, Stale::FinishedStage { ended: 20 }.into());
        assert_eq!((found.bytes, found.blamed_at().unwrap().line), (Some(100 * MIB), 2));
        assert_eq!(with(&STAGES.replace("second(x)", "second(first(x))")), []);
    }
}
