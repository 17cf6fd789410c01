//! A holder with a limit is judged by where it will stop, against the memory that there is.

use whyoom_blame::Advice;
use whyoom_evidence::{Bytes, Holding};
use whyoom_knowledge::frameworks::usage::can_have_limit;

use crate::holders::{self, Holdings};
use crate::thresholds::{scale, share, total};

/// The part of a memory that can be filled; the rest goes to rounding and to the odd large step.
const USABLE_SHARE: f64 = 0.9;
/// Growth of more than this many times what a full container should hold is not bounded by its limit,
/// as when the items themselves grow.
const OVERRUN: f64 = 2.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limit {
    pub items: u64,
    /// About how much it will hold then.
    pub bytes: Bytes,
    pub fits: bool,
}

/// A memory at its fullest so far.
#[derive(Clone, Copy)]
pub(crate) struct Room {
    pub used: Bytes,
    pub capacity: Option<Bytes>,
}

impl Room {
    pub fn takes(self, more: Bytes) -> bool {
        self.capacity.is_none_or(|capacity| share(self.used.saturating_add(more), capacity) <= USABLE_SHARE)
    }
}

impl Limit {
    /// The holder has grown by `grown`; `size` is what a census found in one of its holdings.
    pub(crate) fn of(
        advice: Option<&Advice>,
        holdings: &Holdings,
        size: fn(&Holding) -> Bytes,
        grown: Bytes,
        room: Room,
    ) -> Option<Limit> {
        let main = holdings.main()?;
        let known = main.types.iter().position(|name| can_have_limit(name));
        let so_far = *main.counts.get(known.map_or(holders::collector(main), |container| container + 1))?;
        let containers = known.and_then(|container| main.counts.get(container)).copied().unwrap_or(1);
        let in_source = || match advice {
            // Of several such lists, each has that limit.
            Some(Advice::LowerCapacity { items, .. }) => {
                let lists = main.counts.get(holders::collector(main).checked_sub(1)?)?;
                Some((*items)?.saturating_mul(*lists)).filter(|&items| so_far <= items)
            }
            _ => None,
        };
        let items = main.limit.map(|each| each.saturating_mul(containers.max(1))).or_else(in_source)?;
        let bytes = scale(total(holdings.0.iter().map(|entry| size(entry.0))), share(items, so_far));
        let fits = room.takes(bytes.saturating_sub(grown));
        (share(grown, bytes) <= OVERRUN).then_some(Limit { items, bytes, fits })
    }
}
