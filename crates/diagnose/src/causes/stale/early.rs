//! What set-up made, and only the first steps read. The source shows a condition that cannot come true again, and the
//! run shows when the reading lines last allocated, unless the condition itself names the step.

use whyoom_blame::{Advice, Fault};
use whyoom_evidence::{Held, Holding, Memory, Site};

use super::{Stale, from_set_up, is_large, is_off_the_card, its_own};
use crate::context::Context;
use crate::thresholds::{FEWEST_STEPS, GROWTH, total};
use crate::{Finding, Holder, holders};

/// The steps that read it are at most one in this many.
const EARLY: u64 = 3;
/// So many of the largest holdings are looked up in the source.
const MOST_HOLDINGS: usize = 48;

pub(super) fn find(cx: &Context, memory: &Memory) -> Option<Finding> {
    let census =
        cx.settled_census().filter(|_| cx.process.steps >= FEWEST_STEPS && !is_off_the_card(cx, memory))?;
    let stays = |block: &&Held| block.device == memory.device && from_set_up(cx, block) > 0;
    let weight = |holding: &Holding| total(holding.blocks.iter().filter(stays).map(its_own));
    let mut holdings = Vec::from_iter(census.holdings.iter().filter(|it| weight(it) > 0));
    if total(holdings.iter().map(|it| weight(it))) < GROWTH {
        return None;
    }
    holdings.sort_by_key(|it| std::cmp::Reverse(weight(it)));
    let step_loop = cx.step_loop(None);
    let mut parts = holdings.into_iter().take(MOST_HOLDINGS).filter_map(|holding| {
        let block = holding.blocks.iter().filter(stays).max_by_key(|it| it.bytes)?;
        let allocations = [cx.frames(block.stack)];
        Some((
            holding,
            cx.program.culprit(&holders::question(holding, Fault::UsedEarly, &allocations, &step_loop))?,
        ))
    });
    let (largest, answer) = parts.next()?;
    let Advice::DeleteAfterFirstSteps { uses, only_step, .. } = &answer.advice else { return None };
    let reads_it = |site: &&Site| {
        cx.process
            .stacks
            .frames(site.stack)
            .any(|frame| uses.iter().any(|it| it.file == frame.file && it.line == frame.line))
    };
    let until = memory.sites.iter().filter(reads_it).map(|site| site.last_step).max().or(*only_step)?;
    let (mut path, mut bytes) = (largest.path.clone(), weight(largest));
    for (part, _) in
        parts.filter(|(part, other)| other.blame == answer.blame && part.path.root == largest.path.root)
    {
        holders::shorten_to(&mut path, &part.path);
        bytes = bytes.saturating_add(weight(part));
    }
    let mut finding = Finding {
        bytes: Some(bytes),
        holder: Some(Holder::Path(path)),
        certain: true,
        ..cx.finding(Stale::UsedEarly { until }, memory.device)
    };
    cx.adopt(&mut finding, answer);
    (until <= cx.process.steps / EARLY && is_large(&finding, memory)).then_some(finding)
}
