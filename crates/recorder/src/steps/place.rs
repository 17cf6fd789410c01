//! Where a thread is in the program, and whether getting there from the last place turned a loop.

use std::cell::Cell;

use rustc_hash::FxHashMap;
use whyoom_evidence::{Activity, Bytes, StackId};

use super::{LoopId, Steps};

/// One frame of a [`Place`].
#[derive(Clone, Copy, PartialEq)]
pub struct Level {
    pub code: usize,
    pub offset: u32,
    /// The innermost loop around the call of this frame, and around its running instruction.
    pub around: Option<LoopId>,
    pub innermost: Option<LoopId>,
}

/// A stack, exact to the instruction.
#[derive(Default)]
pub struct Place {
    /// Never 0, and never used twice.
    pub serial: u32,
    pub stack: StackId,
    /// Outermost first, down to the call of `activity`.
    pub levels: Vec<Level>,
    pub innermost: Option<LoopId>,
    /// The outermost thing that PyTorch is doing.
    pub activity: Option<Activity>,
    /// The depth and slot of the innermost and outermost running modules, and of a worker's batch number.
    pub module_at: Option<(usize, usize)>,
    pub model_at: Option<(usize, usize)>,
    pub batch_at: Option<(usize, usize)>,
    /// The last place that this one was compared with, and whether they are in the same call.
    pub compared: Cell<(u32, bool)>,
    /// Likewise, and which loop turned on the way from it.
    pub turned: Cell<(u32, Option<LoopId>)>,
}

/// What differs between allocations at one place.
#[derive(Clone, Copy, Default)]
pub struct Sighting {
    pub module: usize,
    pub model: usize,
    pub batch: u32,
    pub size: Bytes,
}

impl Place {
    #[inline]
    pub(super) fn is_same_call_as(&self, last: &Place) -> bool {
        if self.compared.get().0 != last.serial {
            self.compared.set((last.serial, self.activity == last.activity && self.levels == last.levels));
        }
        self.compared.get().1
    }

    /// The loop that must have turned for a thread to get here from `last`.
    #[inline]
    pub(super) fn turned_since(&self, last: &Place, steps: &Steps) -> Option<LoopId> {
        if self.turned.get().0 != last.serial {
            let parting = last.levels.iter().zip(&self.levels).find(|(before, now)| before != now);
            let turned = parting
                .filter(|(before, now)| before.code == now.code && now.offset < before.offset)
                .and_then(|(before, now)| {
                    steps.chain(now.innermost).find(|&id| steps.encloses(id, before.innermost)).or(now.around)
                });
            self.turned.set((last.serial, turned));
        }
        self.turned.get().1
    }
}

/// Finds the turns of a loop that allocates in a single call, such as `for x in xs: model(x)`, by
/// watching that call's sequence of allocations begin again.
#[derive(Default)]
pub(super) struct Repeats {
    /// The order in which the call's allocations were first seen.
    order: FxHashMap<(u32, usize), usize>,
    last_size: Bytes,
    last: usize,
    /// The first and last allocations of the sequence, as far as they are known.
    start: usize,
    end: usize,
    seen: usize,
}

impl Repeats {
    /// The sequence is taken as known after this many allocations, so that a rare branch at its end
    /// does not become its end.
    const LEARNING: usize = 4096;
    const STUTTER: usize = 3;

    pub fn starts_again(&mut self, place: &Place, sighting: Sighting, same_call: bool) -> bool {
        if !same_call {
            self.order.clear();
            (self.start, self.end, self.seen) = (usize::MAX, 0, 0);
        }
        let next = self.order.len();
        let key = (place.serial, sighting.module);
        let now = if next < Self::LEARNING {
            *self.order.entry(key).or_insert(next)
        } else {
            *self.order.get(&key).unwrap_or(&next)
        };
        let before = std::mem::replace(&mut self.last, now);
        self.seen += 1;
        let may_start = match place.activity {
            None | Some(Activity::Forward) => now == 0,
            // A loader's first batch begins with things that it does only once, such as shuffling.
            Some(Activity::NextBatch) => now <= before && now <= self.start,
            _ => false,
        };
        // One operator may allocate the same thing a few times over.
        let is_alone = sighting.size == std::mem::replace(&mut self.last_size, sighting.size)
            && self.seen > now + Self::STUTTER;
        let again = same_call && may_start && before >= self.end && (before > now || is_alone);
        if again && self.seen < Self::LEARNING {
            (self.start, self.end) = (now, before);
        }
        again
    }
}
