//! Where a thread is in the program, and whether getting there from another place turned a loop.

use std::cell::Cell;

use whyoom_evidence::{LoopForm, StackId};
use whyoom_knowledge::Activity;

/// An index into the process's loops.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LoopId(pub usize);

/// Never used twice. The default is no place.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PlaceId(pub(crate) u32);

/// One frame of a [`Place`].
#[derive(Clone, Copy)]
pub(crate) struct Level {
    pub code: usize,
    /// Which expression is running, and where its instruction is.
    pub expression: [i32; 4],
    pub offset: u32,
    pub generator: bool,
    /// It is the outermost frame of one of asyncio's tasks.
    pub is_task: bool,
    /// How many of the place's loops are around the call of this frame, and around its instruction.
    pub around: usize,
    pub within: usize,
}

impl PartialEq for Level {
    fn eq(&self, other: &Self) -> bool {
        (self.code, self.expression) == (other.code, other.expression)
    }
}

/// Where a local variable is in a stack.
#[derive(Clone, Copy, Debug)]
pub struct Slot {
    /// Counted from the innermost frame.
    pub depth: usize,
    pub index: usize,
}

/// One of the loops around a [`Place`].
#[derive(Clone, Copy)]
pub(crate) struct Enclosing {
    pub id: LoopId,
    pub form: LoopForm,
    /// The loop is fetching its next item, so its variable still has the last one.
    pub in_header: bool,
    /// Its variable, if that is a local one.
    pub slot: Option<Slot>,
}

/// A stack, exact to the instruction.
#[derive(Default)]
pub struct Place {
    pub id: PlaceId,
    pub stack: StackId,
    /// The outermost thing that PyTorch is doing.
    pub activity: Option<Activity>,
    /// The address of the code that does it.
    pub activity_code: usize,
    /// The innermost and outermost running modules, and a worker's batch number.
    pub module_at: Option<Slot>,
    pub(crate) model_at: Option<Slot>,
    pub(crate) batch_at: Option<Slot>,
    /// Like `activity`, but a call of a module that is no model is none.
    pub(crate) work: Option<Activity>,
    pub(crate) work_bit: u8,
    /// The same for places that differ only in how their calls have been specialised.
    pub(crate) identity: u64,
    /// Outermost first, down to the call of `activity`.
    pub(crate) levels: Vec<Level>,
    /// Outermost first.
    pub(crate) loops: Vec<Enclosing>,
    pub(crate) innermost: Option<LoopId>,
    /// It is under an optimizer's `step`, which may be given a closure that does all the work.
    pub(crate) in_optimizer: bool,
    pub(crate) in_closure: bool,
    /// Whether it is somewhere that one such call comes to many times, like a loop in `forward`.
    pub(crate) in_inner_loop: bool,
    /// It is under a `map` or the like, within the turn of a written loop.
    pub(crate) in_callback: bool,
    /// A loader is making one of a batch's samples.
    pub(crate) in_sample: bool,
    /// A loader is shuffling, which is no sign of a turn.
    pub(crate) in_sampler: bool,
    /// It saves the random generator, as each checkpointed region does, so it marks no start of a call.
    pub(crate) saves_random_state: bool,
    /// The last place that this one was compared with, and the answer.
    pub(crate) compared: Cell<(PlaceId, Move)>,
}

/// Kinds of work are kept as sets of bits.
pub(crate) fn bit(work: Activity) -> u8 {
    1 << work as u8
}

/// How a thread got from one place to another.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Move {
    /// It is still in the same call of a model, a loader or an operator, or in the next such call.
    Stayed,
    #[default]
    Onward,
    /// Onward to a model, within a function that the loop calls. The next turn may have taken a later branch of that
    /// function, or a deeper call of it, which only the loop's index shows.
    OnwardToModel,
    /// It went back, so the loop at this depth has turned. If that was in a function that the loop
    /// calls, native code may only have called the function again.
    Back { depth: u8, in_callee: bool },
}

impl Place {
    pub fn is_in_loop(&self) -> bool {
        self.innermost.is_some()
    }

    pub fn is_in_worker(&self) -> bool {
        self.batch_at.is_some()
    }

    pub fn is_same_call_as(&self, last: &Place) -> bool {
        let same_work = self.activity == last.activity || (self.in_optimizer && last.in_optimizer);
        same_work && self.levels == last.levels
    }

    /// How many loops the two places have in common.
    pub(crate) fn shared_loops(&self, last: &Place) -> usize {
        self.loops.iter().zip(&last.loops).take_while(|(now, before)| now.id == before.id).count()
    }

    /// When an allocation's stack is earlier in a function than the last one's, a loop around both has turned.
    #[cold]
    pub(crate) fn move_from(&self, last: &Place) -> Move {
        if self.is_same_call_as(last) {
            return Move::Stayed;
        }
        let parting = last.levels.iter().zip(&self.levels).find(|(before, now)| before != now);
        let Some((before, now)) = parting else { return Move::Onward };
        let loops = if before.code == now.code && now.offset < before.offset {
            self.shared_loops(last).min(now.within).min(before.within)
        } else if now.is_task && before.code != now.code {
            // The event loop has gone on to another task.
            now.around
        } else if now.generator
            && !before.generator
            && self.loops[..now.around].last().is_some_and(|around| around.form == LoopForm::Native)
        {
            // A native loop has no line to go back to, but it does go back to its generator.
            now.around
        } else {
            0
        };
        match loops.checked_sub(1) {
            Some(depth) => Move::Back { depth: depth as u8, in_callee: depth < now.around },
            None if self.work == Some(Activity::Forward) && now.around == self.loops.len() => {
                Move::OnwardToModel
            }
            None => Move::Onward,
        }
    }
}

/// The places that have been worked out. Runaway recursion or generated code can make new ones for
/// ever, so the oldest are forgotten together.
#[derive(Default)]
pub(crate) struct Places {
    known: Vec<Place>,
    forgotten: u32,
}

impl Places {
    const MOST: usize = 30_000;

    pub fn add(&mut self, mut place: Place) -> PlaceId {
        if self.known.len() == Self::MOST {
            self.forgotten = self.forgotten.wrapping_add(Self::MOST as u32);
            self.known.clear();
        }
        place.id = PlaceId(self.forgotten.wrapping_add(self.known.len() as u32 + 1));
        self.known.push_mut(place).id
    }

    #[inline(always)]
    pub fn get(&self, id: PlaceId) -> Option<&Place> {
        self.known.get(id.0.wrapping_sub(self.forgotten).wrapping_sub(1) as usize)
    }
}
