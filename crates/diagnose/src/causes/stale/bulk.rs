//! What set-up made and is most of the peak, where the source does not show it to be stale. It may be the data, or
//! it may be left over in a way that is not known here, so it is named and not accused.

use whyoom_evidence::{Held, Holding, Memory};

use super::{LEFTOVER_SHARE, from_set_up, is_off_the_card};
use crate::context::Context;
use crate::thresholds::{FEWEST_STEPS, SPIKE, share, total};
use crate::{Holder, Note, Subject};

pub(super) fn note(cx: &Context, memory: &Memory) -> Option<Note> {
    let summit = memory
        .summit
        .as_ref()
        .filter(|_| cx.process.steps >= FEWEST_STEPS && !is_off_the_card(cx, memory))?;
    let weigh = |block: &Held| match block.device == memory.device {
        true => from_set_up(cx, block).saturating_sub(block.parameters),
        false => 0,
    };
    let weight = |holding: &&Holding| total(holding.blocks.iter().map(weigh));
    let holding = cx.censuses.last()?.holdings.iter().max_by_key(weight)?;
    let (bytes, block) = (weight(&holding), holding.blocks.iter().max_by_key(|block| weigh(block))?);
    (bytes >= SPIKE && share(bytes, cx.without_workspaces(summit)) >= LEFTOVER_SHARE).then(|| {
        Note::FromSetUp(Subject {
            memory: memory.device.into(),
            holder: Some(Holder::Path(holding.path.clone())),
            bytes,
            at: cx.line_of(block.stack).map(|line| line.at),
            ..Subject::default()
        })
    })
}
