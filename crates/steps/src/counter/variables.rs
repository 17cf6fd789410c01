//! What a loop's variable says of its turns. Stacks miss a turn that allocates nothing, and a model
//! that uses one layer again and again looks like many calls; the variable shows both.
//!
//! A local variable is read in place. A global one needs the GIL, so it is read a moment later.

use whyoom_evidence::Counts;
use whyoom_knowledge::Activity;

use super::Probe;
use super::turns::{Tally, Turn};
use crate::place::Place;

/// A global is read in every turn while its loop's passes are shorter than this, and then once in as many.
const READING_GAP: u64 = 32;

pub(crate) struct LoopVariable {
    /// The address of its loop's code.
    pub code: usize,
    pub name: String,
    /// Whether it goes up by one with each turn, and from what if that is known.
    pub index: Option<Option<i64>>,
}

/// A variable's value. The default is none.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Value {
    pub address: usize,
    pub integer: Option<i64>,
}

/// What has been read of a loop's variable in one pass.
#[derive(Default)]
pub(super) struct Readings {
    /// The latest value, and whether it was read in the loop's header.
    last: Option<(Value, bool)>,
    /// The address of the first value.
    first: usize,
    /// The turns that have been counted since the latest.
    pub turns: u64,
    /// The turns before the first one that was seen. They count once the loop has been seen to turn.
    missed_at_start: u64,
    /// The loop's counts before a turn that was guessed, and that the variable has not borne out.
    before_guess: Option<Counts>,
    is_doubtful: bool,
}

impl Readings {
    pub fn note_guess(&mut self, counts: Counts) {
        if !self.is_doubtful {
            self.before_guess = Some(counts);
        }
    }
}

impl Tally {
    /// Reads the variables that bear on a new turn at `depth`: of the loop around it, which may have
    /// turned unseen, and of the loops from there in.
    pub(super) fn read_variables(
        &mut self,
        turns: &mut [Turn],
        place: &Place,
        depth: usize,
        probe: &dyn Probe,
    ) {
        let (id, counts) = (turns[depth].id, self.loops[turns[depth].id.0].counts);
        if !self.matters(id) && counts.turns > 1 {
            return;
        }
        let is_due = counts.turns < counts.passes.saturating_mul(READING_GAP)
            || counts.turns.is_multiple_of(READING_GAP)
            || counts.unseen > 0
            || self.habits[id.0].idles
            || turns[depth].is_first;
        for depth in depth.saturating_sub(1)..turns.len() {
            if !self.read_local(turns, place, depth, probe) && is_due {
                self.clock.change.wants_globals |= self.habits[turns[depth].id.0].variable.is_some();
            }
        }
    }

    /// Reads the innermost loop's variable, if it is a local one that counts the turns.
    pub(super) fn read_index(&mut self, turns: &mut [Turn], place: &Place, probe: &dyn Probe) {
        let variable = place.innermost.and_then(|id| self.habits[id.0].variable.as_ref());
        if variable.is_some_and(|it| it.index.is_some()) && turns.len() == place.loops.len() {
            self.read_local(turns, place, turns.len() - 1, probe);
        }
    }

    fn read_local(&mut self, turns: &mut [Turn], place: &Place, depth: usize, probe: &dyn Probe) -> bool {
        let Some(slot) = place.loops[depth].slot else { return false };
        let value = Value { address: probe.address(slot), integer: probe.integer(slot) };
        self.note_value(turns, depth, value, place.loops[depth].in_header, probe);
        true
    }

    pub(super) fn read_globals(
        &mut self,
        turns: &mut [Turn],
        place: &Place,
        read: &dyn Fn(usize, &str) -> Option<Value>,
        probe: &dyn Probe,
    ) {
        for (depth, each) in place.loops.iter().enumerate().take(turns.len()) {
            let variable = self.habits[each.id.0].variable.as_ref().filter(|_| each.slot.is_none());
            if let Some(value) = variable.and_then(|variable| read(variable.code, &variable.name)) {
                self.note_value(turns, depth, value, each.in_header, probe);
            }
        }
    }

    /// The innermost loop is in the same call as at the last allocation, and `again` says whether that
    /// call's allocations have begun anew. Returns whether to take that for a turn.
    pub(super) fn review_guess(
        &mut self,
        turns: &mut [Turn],
        place: &Place,
        again: bool,
        in_samples: bool,
        probe: &dyn Probe,
    ) -> bool {
        let depth = place.loops.len() - 1;
        let id = turns[depth].id;
        if self.habits[id.0].variable.is_none() {
            // After other calls, only a model's can begin a turn, and only in a loop that does nothing else.
            let (turn, counts) = (&turns[depth], &self.loops[id.0].counts);
            let is_late_in_turn = turn.has_several_calls
                && match place.work {
                    Some(Activity::NextBatch) => false,
                    Some(Activity::Forward) => counts.batches > 0 || counts.backward > 0,
                    _ => counts.batches > 0 || turn.is_whole,
                };
            return again && !in_samples && !is_late_in_turn;
        }
        let turns_before = self.loops[id.0].counts.turns;
        let is_local = self.read_local(turns, place, depth, probe);
        if self.loops[id.0].counts.turns != turns_before {
            self.read_variables(turns, place, depth, probe);
            return false;
        }
        let habits = &self.habits[id.0];
        let is_index = habits.variable.as_ref().is_some_and(|variable| variable.index.is_some());
        // One object may be given to every turn, so a variable is believed once it has been seen to change.
        let variable_decides = in_samples
            || turns[depth].has_several_calls
            || if is_local { is_index || habits.variable_changes } else { habits.stutters };
        self.clock.change.wants_globals |= again && variable_decides && !is_local;
        again && !variable_decides
    }

    fn note_value(
        &mut self,
        turns: &mut [Turn],
        depth: usize,
        value: Value,
        in_header: bool,
        probe: &dyn Probe,
    ) {
        // A generator in a loop's header runs on both sides of the moment at which the variable is set.
        if self.clock.stopped || (in_header && depth + 1 < turns.len()) {
            return;
        }
        let Turn { id, readings, model, .. } = &mut turns[depth];
        let (id, seen) = (*id, std::mem::take(&mut readings.turns));
        let start =
            self.habits[id.0].variable.as_ref().and_then(|variable| variable.index).filter(|_| !in_header);
        let index = start.and(value.integer);
        let old = match readings.last.replace((value, in_header)) {
            Some((old, was_in_header)) if was_in_header == in_header => old,
            Some(_) => return,
            None => {
                readings.first = value.address;
                let before =
                    index.zip(start.flatten()).map_or(0, |(index, start)| index.saturating_sub(start));
                readings.missed_at_start = (before.max(0) as u64).saturating_sub(seen);
                return;
            }
        };
        if value == old {
            readings.is_doubtful |= seen == 1 && readings.before_guess.is_some();
            if readings.is_doubtful && index.is_some() {
                self.take_back(&mut turns[depth]);
            }
            return;
        }

        self.habits[id.0].variable_changes = true;
        let is_first_layer_again = value.address == readings.first && old.address == *model;
        let seen = if readings.is_doubtful { 0 } else { seen };
        self.take_back(&mut turns[depth]);
        turns[depth].is_certain = true;
        let moved = index.zip(old.integer).map_or(1, |(index, old)| index.saturating_sub(old));
        if seen == 0 {
            self.turn_late(turns, depth, moved.max(1) as u64, probe);
        }
        let missed = std::mem::take(&mut turns[depth].readings.missed_at_start);
        self.skip(id, missed + (moved.max(0) as u64).saturating_sub(seen.max(1)));
        // It has started a new pass, which the loop around it may have no variable to show.
        if let Some(outer) = depth.checked_sub(1).filter(|_| moved < 0 || is_first_layer_again)
            && self.habits[turns[outer].id.0].variable.is_none()
        {
            self.turn_late(turns, outer, 1, probe);
        }
    }

    /// A loop has turned this many times with no sign in the stacks, and those inside it have started anew.
    fn turn_late(&mut self, turns: &mut [Turn], depth: usize, times: u64, probe: &dyn Probe) {
        self.turn(turns, depth, probe);
        for inner in turns[depth + 1..].iter_mut().filter(|_| !self.clock.stopped) {
            let counts = &mut self.loops[inner.id.0].counts;
            counts.passes = (counts.passes + times - u64::from(inner.is_first)).min(counts.turns);
            // The turns that were seen meanwhile may be the new pass's first, which were then not missed.
            inner.readings =
                Readings { turns: inner.readings.turns.saturating_sub(1), ..Readings::default() };
        }
    }

    /// Undoes the guessed turns that the variable has shown to be none.
    fn take_back(&mut self, turn: &mut Turn) {
        let before = turn.readings.before_guess.take();
        if let Some(counts) = before.filter(|_| std::mem::take(&mut turn.readings.is_doubtful)) {
            self.loops[turn.id.0].counts = counts;
            self.habits[turn.id.0].stutters = true;
            self.clock.note_take_back();
        }
    }
}
