//! Counts what every loop does, one allocation at a time.

mod clock;
mod repeats;
#[cfg(test)]
mod tests;
mod turns;
mod variables;

use std::hint::cold_path;

use rustc_hash::{FxHashMap, FxHashSet};
use whyoom_evidence::{Bytes, Loop, LoopForm, LoopTrait, PhaseKind, StackId, Step};
use whyoom_knowledge::Activity;

pub use self::clock::Ended;
use self::repeats::Repeats;
use self::turns::{Sign, Tally, Turn};
pub(crate) use self::variables::LoopVariable;
pub use self::variables::Value;
use crate::place::{LoopId, Move, Place, PlaceId, Places, Slot};

/// Loops beyond this many are details of those around them.
const MOST_LOOPS: usize = 2048;
/// A server may start a thread for every request.
const MOST_THREADS: usize = 1024;
/// This many turns in a row with a single call show that to be the loop's usual way.
const REPEATED_TURNS: u64 = 3;

/// What the counter may ask about the thread that is allocating.
pub trait Probe {
    /// The address of a local variable's value; 0 if it has none.
    fn address(&self, slot: Slot) -> usize;
    /// That value, if it is a small integer.
    fn integer(&self, slot: Slot) -> Option<i64>;
    /// Whether `--for` has run out.
    fn is_time_up(&self) -> bool;
}

/// What differs between allocations at one place.
#[derive(Clone, Copy, Default)]
pub struct Sighting {
    /// A number that no other thread ever has.
    pub thread: usize,
    /// The address of the innermost running module.
    pub module: usize,
    pub size: Bytes,
}

/// What an allocation means to the recorder.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Change {
    /// The tick that ended just before it.
    pub ended: Option<Ended>,
    /// Everything so far was start-up after all, and ticks are numbered afresh.
    pub restarted: bool,
    /// The program has run as far as it was to. Nothing more is counted.
    pub stop: bool,
    /// [`Counter::read_globals`] should be called as soon as the main thread has the GIL.
    pub wants_globals: bool,
    /// It is the first of a trial of a sweep.
    pub trial: bool,
}

impl Change {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        !(self.ended.is_some() | self.restarted | self.stop | self.wants_globals | self.trial)
    }
}

#[derive(Default)]
struct Thread {
    number: usize,
    last: PlaceId,
    innermost: Option<LoopId>,
    /// The turns under way, outermost first: one for each of the last place's loops.
    turns: Vec<Turn>,
    batch: Option<i64>,
    repeats: Repeats,
    /// The loop whose single call is being followed, and its turns when that call was reached.
    call_reached: Option<(LoopId, u64)>,
}

#[derive(Default)]
pub struct Counter {
    /// Set while a block's own stack is resolved. The loops of that stack are outside it, and not its steps.
    pub entering: bool,
    outside: FxHashSet<StackId>,
    by_stack: FxHashMap<(StackId, LoopForm), LoopId>,
    places: Places,
    tally: Tally,
    thread: Thread,
    other_threads: FxHashMap<usize, Thread>,
    /// The turn of the steps that the program marks itself. From the first mark on, loops are not looked at.
    marked: Option<Turn>,
}

impl Counter {
    /// A counter that asks for the program to stop after this many steps.
    pub fn with_limit(limit: Option<Step>) -> Self {
        let mut counter = Counter::default();
        counter.tally.clock.limit = limit;
        counter
    }

    /// `None` once it has been forgotten, and must be resolved again.
    #[inline(always)]
    pub fn place(&self, id: PlaceId) -> Option<&Place> {
        self.places.get(id)
    }

    pub(crate) fn add_place(&mut self, place: Place) -> PlaceId {
        self.places.add(place)
    }

    pub(crate) fn add_loop(&mut self, found: Loop, variable: Option<LoopVariable>) -> Option<LoopId> {
        self.outside.extend(self.entering.then_some(found.stack));
        let key = (found.stack, found.form);
        match self.by_stack.get(&key) {
            _ if self.outside.contains(&found.stack) => None,
            None if self.by_stack.len() == MOST_LOOPS => None,
            None => Some(*self.by_stack.entry(key).or_insert(self.tally.add(found, variable))),
            known => known.copied(),
        }
    }

    pub(crate) fn note_call_of_user(&mut self, from: LoopId) {
        let found = &mut self.tally.loops[from.0];
        if !found.is(LoopTrait::User) && !found.is(LoopTrait::CallsUser) {
            found.traits.push(LoopTrait::CallsUser);
        }
    }

    /// Takes in one allocation.
    #[inline(always)]
    pub fn observe(&mut self, id: PlaceId, sighting: Sighting, probe: &impl Probe) -> Change {
        if sighting.thread != self.thread.number {
            self.switch_to(sighting.thread);
        }
        let Counter { places, tally, thread, .. } = self;
        let Some(place) = places.get(id).filter(|place| !place.in_sampler) else { return Change::default() };
        let last = std::mem::replace(&mut thread.last, id);
        if last != id && place.compared.get().0 != last {
            cold_path();
            place.compared.set((last, places.get(last).map_or(Move::Onward, |last| place.move_from(last))));
        }
        let moved = if last == id { Move::Stayed } else { place.compared.get().1 };
        // The usual case: further on in the same turn, at work that has been taken in.
        if let Some((innermost, seen)) = tally.usual
            && innermost == place.innermost
            && place.work_bit & !seen == 0
            && matches!(moved, Move::Stayed | Move::Onward)
        {
            return Change::default();
        }
        self.observe_in_full(last, moved, sighting, probe)
    }

    #[inline(never)]
    fn observe_in_full(
        &mut self,
        last: PlaceId,
        moved: Move,
        sighting: Sighting,
        probe: &dyn Probe,
    ) -> Change {
        let Counter { places, tally, thread, marked, .. } = self;
        let Some(place) = places.get(thread.last).filter(|_| !tally.clock.stopped) else {
            return Change::default();
        };
        if let Some(turn) = marked {
            place.work.into_iter().for_each(|work| tally.work(std::slice::from_mut(turn), work, 0));
            return tally.clock.take_change();
        }
        let mut turned = match moved {
            Move::Back { depth, in_callee: false } => Some((usize::from(depth), Sign::Certain)),
            // A loss may call one function for each class or sample, between its step's two passes.
            Move::Back { depth, in_callee: true }
                if place.in_callback
                    && thread.turns.get(usize::from(depth)).is_some_and(|it| tally.awaits_backward(it)) =>
            {
                None
            }
            Move::Back { depth, in_callee: true } => Some((usize::from(depth), Sign::Likely)),
            _ => None,
        };
        let is_new_loop = std::mem::replace(&mut thread.innermost, place.innermost) != place.innermost;
        let shows_its_turns = place.innermost.is_none_or(|id| tally.habits[id.0].varied);

        if let Some(slot) = place.batch_at {
            let batch = probe.integer(slot);
            turned = (std::mem::replace(&mut thread.batch, batch) != batch).then_some((0, Sign::Certain));
        } else if !shows_its_turns {
            let in_samples = place.in_sample && places.get(last).is_some_and(|last| last.in_sample);
            if thread.guess_turn(tally, place, moved, sighting, in_samples, probe) {
                turned = Some((place.loops.len() - 1, Sign::Guess));
            }
        }
        let starts_pass = place.work == Some(Activity::NewPass) && moved != Move::Stayed;
        if turned.is_some() || is_new_loop || starts_pass {
            tally.advance(&mut thread.turns, place, turned, starts_pass, probe);
        } else if moved == Move::OnwardToModel {
            tally.read_index(&mut thread.turns, place, probe);
        }
        if let Some(work) = place.work {
            let model = place.model_at.map_or(0, |slot| probe.address(slot));
            tally.work(&mut thread.turns, work, model);
        }
        let seen = tally.usual.filter(|_| !is_new_loop).map_or(0, |(_, seen)| seen);
        tally.usual = shows_its_turns.then_some((place.innermost, seen | place.work_bit));
        tally.clock.take_change()
    }

    #[cold]
    fn switch_to(&mut self, number: usize) {
        if self.other_threads.len() == MOST_THREADS {
            self.other_threads.clear();
        }
        let next = self.other_threads.remove(&number).unwrap_or(Thread { number, ..Thread::default() });
        let before = std::mem::replace(&mut self.thread, next);
        self.other_threads.insert(before.number, before);
        self.tally.usual = None;
    }

    /// Takes in the global variables of the loops that a thread is in. `read` gives one by the address
    /// of its module's code and its name, or `None` if that code is not running.
    pub fn read_globals(
        &mut self,
        thread: usize,
        read: &dyn Fn(usize, &str) -> Option<Value>,
        probe: &dyn Probe,
    ) -> Change {
        if thread != self.thread.number {
            self.switch_to(thread);
        }
        if let Some(place) = self.places.get(self.thread.last).filter(|_| !self.tally.clock.stopped) {
            self.tally.read_globals(&mut self.thread.turns, place, read, probe);
        }
        self.tally.clock.take_change()
    }

    /// Ends a step at a place, because the program says so. What came before the first mark is step 1.
    pub fn mark(&mut self, place: PlaceId, probe: &dyn Probe) -> Change {
        let turn = self.marked.get_or_insert_with(|| {
            let place = self.places.get(place);
            let around = place.and_then(|place| place.innermost).map(|id| &self.tally.loops[id.0]);
            let stack = around.filter(|around| around.is(LoopTrait::User)).map(|around| around.stack);
            self.tally.begin_marks(stack.or(place.map(|place| place.stack)).unwrap_or_default())
        });
        self.tally.mark(turn, probe);
        self.tally.clock.take_change()
    }

    /// The tick under way; 0 is start-up.
    #[inline(always)]
    pub fn tick(&self) -> Step {
        self.tally.clock.tick
    }

    /// The tick under way, as it would be told if it ended now.
    #[inline(always)]
    pub fn now(&self) -> Ended {
        self.tally.clock.now(&self.tally.loops)
    }

    /// The index of the loop whose turn the tick is.
    #[inline(always)]
    pub fn current_loop(&self) -> u32 {
        self.tally.clock.current_loop()
    }

    pub fn current_kind(&self) -> PhaseKind {
        self.tally.clock.current_kind()
    }

    /// How many times ticks have been numbered afresh.
    pub fn numbering(&self) -> u32 {
        self.tally.clock.numbering
    }

    /// The variables of the user's loops around a place, outermost first, each with its code's address.
    pub fn variables(&self, place: PlaceId) -> Vec<(usize, String)> {
        let loops = self.places.get(place).into_iter().flat_map(|place| &place.loops);
        let users = loops.filter(|each| self.tally.loops[each.id.0].is(LoopTrait::User));
        let variables = users.filter_map(|each| self.tally.habits[each.id.0].variable.as_ref());
        variables.map(|variable| (variable.code, variable.name.clone())).collect()
    }

    /// Puts the facts so far into a process's evidence.
    pub fn write_to(&self, process: &mut whyoom_evidence::Process) {
        self.tally.clock.write_to(&self.tally.loops, process);
    }
}

impl Thread {
    /// Whether a loop that allocates in a single call seems to have turned. Its variable has the last
    /// word, and is read here.
    fn guess_turn(
        &mut self,
        tally: &mut Tally,
        place: &Place,
        moved: Move,
        sighting: Sighting,
        in_samples: bool,
        probe: &dyn Probe,
    ) -> bool {
        let Some(depth) = place.loops.len().checked_sub(1) else { return false };
        let (id, stayed) = (place.loops[depth].id, moved == Move::Stayed);
        let counts = tally.loops[id.0].counts;
        let habits = &mut tally.habits[id.0];
        habits.repeats |=
            self.call_reached.is_some_and(|(of, turns)| of == id && counts.turns >= turns + REPEATED_TURNS);
        if !stayed {
            self.call_reached = Some((id, counts.turns));
        }
        // A loader's pass starts on the loop's first line, but before its turns.
        habits.varied = matches!(moved, Move::Back { depth: turned, .. } if usize::from(turned) == depth)
            && place.activity != Some(Activity::NewPass)
            && (counts.backward > 0 || !habits.repeats);
        if let Move::Back { depth: outer, .. } = moved
            && tally.loops[id.0].is(LoopTrait::InGenerator)
            && usize::from(outer) != depth
        {
            // A generator that allocates shows the turns of the loop that draws from it.
            let outer = &mut tally.habits[place.loops[usize::from(outer)].id.0];
            outer.varied |= !outer.repeats;
        }
        let again = self.repeats.starts_again(place, sighting, stayed);
        let is_innermost = self.turns.len() == depth + 1;
        match self.turns.last_mut().filter(|turn| is_innermost && turn.id == id) {
            Some(_) if stayed => tally.review_guess(&mut self.turns, place, again, in_samples, probe),
            Some(turn) if matches!(moved, Move::Onward | Move::OnwardToModel) && !turn.has_several_calls => {
                turn.has_several_calls = true;
                // It may have come from the header, where the variable was not set yet.
                tally.read_variables(&mut self.turns, place, depth, probe);
                false
            }
            _ => false,
        }
    }
}
