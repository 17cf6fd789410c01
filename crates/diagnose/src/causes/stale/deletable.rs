//! From blocks that look stale to the variables that the source would let go of.

use whyoom_blame::{Advice, Fault, Question};
use whyoom_evidence::{Bytes, Census, Held, HolderPath, Holding, Link, Memory, Occasion, Root};

use super::Stale;
use crate::context::Context;
use crate::holders::{self, Holdings};
use crate::thresholds::{NOTEWORTHY, total};
use crate::{Finding, Holder};

/// So many parts of one value are looked up in the source.
const MOST_PARTS: usize = 64;
const MOST_ATTRIBUTES: usize = 4;

/// The largest holding under each first link, largest first.
fn largest_of_each_attribute<'a>(holder: &Holdings<'a>) -> Vec<&'a Holding> {
    let mut parts = holder.0.clone();
    parts.sort_by_key(|part| part.1);
    let mut seen = Vec::new();
    let is_first = |holding: &&'a Holding| {
        let is_new = !seen.contains(&holding.path.links.first());
        seen.extend(is_new.then_some(holding.path.links.first()));
        is_new
    };
    parts.into_iter().rev().map(|part| part.0).filter(is_first).collect()
}

/// The variables that hold the blocks that `weigh` gives bytes for, largest first, as the source
/// agrees that they could be deleted. With `during`, that is while the loop of this index runs.
pub(super) fn deletable<'a>(
    cx: &Context<'a>,
    memory: &Memory,
    stale: &Stale,
    during: Option<u32>,
    weigh: impl Fn(&Held) -> Bytes,
) -> Vec<Finding> {
    let fault = match stale {
        Stale::Intermediate => Fault::Intermediate,
        Stale::Leftover { .. } => Fault::Leftover,
        _ => Fault::Stale,
    };
    let mut by_variable: Vec<(HolderPath, Holdings)> = Vec::new();
    let weight = |holding: &Holding| {
        total(holding.blocks.iter().filter(|block| block.device == memory.device).map(&weigh))
    };
    let in_time = |census: &&&Census| {
        // A census of growth bears the step that had just ended.
        let running = census.step.saturating_add((census.occasion == Occasion::Growth).into());
        during.and_then(|index| cx.phase(index)).is_none_or(|it| running >= it.first_step)
    };
    let fullest = |census: &&&Census| total(census.holdings.iter().map(weight));
    let timely = cx.censuses.iter().filter(in_time).max_by_key(fullest);
    // A stage that needs no more than the last gets no census of its own.
    let is_early = timely.is_none() && matches!(stale, Stale::FinishedStage { .. });
    let census = timely.or_else(|| cx.censuses.iter().max_by_key(fullest).filter(|_| is_early));
    for holding in census.iter().flat_map(|census| &census.holdings).filter(|holding| weight(holding) > 0) {
        let (root, links) = (holding.path.root.clone(), &holding.path.links);
        let in_generator =
            links.iter().rposition(|link| matches!(link, Link::Variable { .. })).map_or(0, |at| at + 1);
        // A model goes as a whole, and other things by their attribute.
        let is_attribute = |link: &&Link| during.is_none() && matches!(link, Link::Attribute(_));
        let attributes = links[in_generator..].iter().take_while(is_attribute).count();
        let variable = HolderPath { root, links: links[..in_generator + attributes].to_vec() };
        if in_generator == 0 && !matches!(holding.path.root, Root::Global { .. } | Root::Local { .. }) {
            continue;
        }
        let index = by_variable.iter().position(|(known, _)| *known == variable).unwrap_or(by_variable.len());
        by_variable.resize(by_variable.len().max(index + 1), (variable, Holdings::default()));
        by_variable[index].1.add(holding, weight(holding));
    }
    let describe = |(mut variable, holder): (HolderPath, Holdings<'a>)| {
        let mut bytes =
            Some(total(holder.0.iter().map(|entry| entry.1))).filter(|&bytes| bytes >= NOTEWORTHY)?;
        let siblings: Vec<_> = holder.0.iter().take(MOST_PARTS).map(|it| it.0.path.clone()).collect();
        let ask = |main: &'a Holding| {
            let block = main.blocks.iter().max_by_key(|block| weigh(block))?;
            let site = cx.site(block.device, block.stack).filter(|site| site.last_step > 0);
            let step_loop = cx.step_loop(during.or(site.map(|site| site.phase)));
            let allocations = [cx.frames(block.stack)];
            let question =
                Question { siblings: &siblings, ..holders::question(main, fault, &allocations, &step_loop) };
            Some((main, block, cx.program.culprit(&question)?))
        };
        // One of an object's models may be idle beside the one that trains.
        let tries = if fault == Fault::Leftover { MOST_ATTRIBUTES } else { 1 };
        let (main, block, answer) =
            largest_of_each_attribute(&holder).into_iter().take(tries).find_map(ask)?;
        // That a later stage does not use a variable, and that the next step does not, are two claims.
        let is_attribute = matches!(answer.advice, Advice::DeleteFinishedAttributes { .. });
        let is_stage = is_attribute || matches!(answer.advice, Advice::DeleteFinishedStage { .. });
        // An early census will do only where the source shows that nothing else can have taken the model since.
        let is_idle = is_attribute && fault == Fault::Leftover;
        if !is_idle && is_stage != matches!(stale, Stale::FinishedStage { .. }) || is_early && !is_attribute {
            return None;
        }
        let names: Vec<&str> = match &answer.advice {
            Advice::DeleteFinishedAttributes { names, .. } => names.iter().map(String::as_str).collect(),
            Advice::DeleteIntermediate { name, .. } => vec![name],
            _ => Vec::new(),
        };
        if !names.is_empty() {
            // The object may have more that is still in use.
            let depth =
                |holding: &Holding| {
                    holding.path.links.iter().position(
                        |link| matches!(link, Link::Attribute(name) if names.contains(&name.as_str())),
                    )
                };
            bytes = total(holder.0.iter().filter(|entry| depth(entry.0).is_some()).map(|entry| entry.1));
            variable.links = main.path.links[..=depth(main)?].to_vec();
            let is_twin = |it: &&Holding| it.path.links.last() == variable.links.last();
            let twins: Vec<_> = holder.0.iter().map(|entry| entry.0).filter(is_twin).collect();
            twins.into_iter().for_each(|twin| holders::shorten_to(&mut variable, &twin.path));
        }
        let keys = match &answer.advice {
            Advice::DeleteCheckpointEntries { keys, .. } => Some(&keys[..]),
            Advice::DeleteEntry { key, .. } => Some(std::slice::from_ref(key)),
            _ => None,
        };
        if let Some(keys) = keys {
            let is_deleted = |link: &Link| matches!(link, Link::Key(key) if keys.contains(key));
            bytes = total(holder.0.iter().filter(|it| it.0.path.links.iter().any(is_deleted)).map(|it| it.1));
            let links =
                holder.0.iter().map(|it| &it.0.path.links).find(|links| links.iter().any(is_deleted))?;
            let depth = links.iter().position(is_deleted)? + usize::from(keys.len() == 1);
            variable.links = links[..depth].to_vec();
        }
        let mut finding = Finding {
            bytes: Some(bytes),
            holder: Some(Holder::Path(variable)),
            contents: holders::contents(main).filter(|_| holder.0.len() == 1),
            allocated_at: cx.line_of(block.stack),
            certain: true,
            ..cx.finding(stale.clone(), memory.device)
        };
        cx.adopt(&mut finding, answer);
        Some(finding)
    };
    let mut found: Vec<Finding> = by_variable.into_iter().filter_map(describe).collect();
    found.sort_by_key(|finding| std::cmp::Reverse(finding.bytes));
    found
}
