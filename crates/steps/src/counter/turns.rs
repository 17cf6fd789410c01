//! The counts of all loops, and what changes them: a pass, a turn, and the work done in one.

use whyoom_evidence::{Counts, Loop, LoopForm, LoopTrait, StackId};
use whyoom_knowledge::Activity;

use super::Probe;
use super::clock::Clock;
use super::variables::{LoopVariable, Readings};
use crate::choice::is_worth_choosing_at;
use crate::place::{LoopId, Place, bit};

/// How a turn was noticed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sign {
    /// The loop's own frame went back, or its variable changed.
    Certain,
    /// A function that it calls went back.
    Likely,
    /// The allocations of its one call began again.
    Guess,
}

/// A loop's turn that one thread has under way.
pub(super) struct Turn {
    pub id: LoopId,
    /// One bit for each kind of work that it has done itself.
    pub done: u8,
    /// Whether it is in its loop's `whole` yet, and whether it has been given a tick.
    pub is_whole: bool,
    pub has_tick: bool,
    pub has_several_calls: bool,
    pub is_first: bool,
    /// A turn that is not certain is a step only if it does the work of one.
    pub is_certain: bool,
    /// The first model of the latest turn of this pass that had one.
    pub model: usize,
    pub readings: Readings,
}

impl Turn {
    fn new(id: LoopId) -> Self {
        let readings = Readings::default();
        Turn {
            id,
            done: 0,
            is_whole: false,
            has_tick: false,
            has_several_calls: false,
            is_first: true,
            is_certain: true,
            model: 0,
            readings,
        }
    }
}

/// What has been learnt about how to see a loop's turns.
#[derive(Default)]
pub(super) struct Habits {
    pub variable: Option<LoopVariable>,
    /// Its turns have been seen in the stacks, since it allocates in more than one place.
    pub varied: bool,
    /// Most of its turns allocate in one call only, whatever a rare one does.
    pub repeats: bool,
    /// Its variable has been seen to change.
    pub variable_changes: bool,
    /// Its allocations have been seen to repeat within one turn.
    pub stutters: bool,
    /// A turn that was not certain did no work.
    pub idles: bool,
    /// A model or a loader runs somewhere inside it.
    pub has_work: bool,
}

#[derive(Default)]
pub(super) struct Tally {
    pub loops: Vec<Loop>,
    pub habits: Vec<Habits>,
    pub clock: Clock,
    /// The loop, and the bits of the work, in which a further allocation changes nothing.
    pub usual: Option<(Option<LoopId>, u8)>,
}

impl Tally {
    pub fn add(&mut self, found: Loop, variable: Option<LoopVariable>) -> LoopId {
        self.loops.push(found);
        self.habits.push(Habits { variable, ..Habits::default() });
        LoopId(self.loops.len() - 1)
    }

    /// Brings a thread's turns to `place`, given the depth of the loop that turned on the way.
    pub fn advance(
        &mut self,
        turns: &mut Vec<Turn>,
        place: &Place,
        turned: Option<(usize, Sign)>,
        starts_pass: bool,
        probe: &dyn Probe,
    ) {
        let shared = turns.iter().zip(&place.loops).take_while(|(turn, each)| turn.id == each.id).count();
        let mut kept = turned.map_or(shared, |(depth, _)| shared.min(depth + 1));
        // A loader starts in the header of the loop over it, perhaps through a progress bar's own loop.
        let over_loader = place.loops.iter().position(|each| each.in_header).filter(|_| starts_pass);
        let has_begun = |depth: &usize| {
            turns.get(*depth).is_some_and(|turn| !turn.is_first || turn.is_whole || turn.done != 0)
        };
        kept = kept.min(over_loader.filter(has_begun).unwrap_or(kept));
        turns.truncate(kept);
        let turned = turned.filter(|&(depth, _)| depth < kept);
        if let Some((depth, sign)) = turned {
            if sign == Sign::Guess {
                let turn = &mut turns[depth];
                turn.readings.note_guess(self.loops[turn.id.0].counts);
            }
            self.clock.change.trial |=
                sign != Sign::Guess && self.loops[turns[depth].id.0].is(LoopTrait::Sweep);
            turns[depth].readings.turns += 1;
            self.turn(turns, depth, probe);
            turns[depth].is_certain = sign == Sign::Certain;
        }
        for (depth, each) in place.loops.iter().enumerate().skip(kept) {
            self.clock.change.trial |= self.loops[each.id.0].is(LoopTrait::Sweep);
            turns.push(Turn::new(each.id));
            self.start(turns, depth, true, probe);
        }
        for each in place.loops.iter().filter(|each| starts_pass && each.in_header) {
            self.loops[each.id.0].counts.loader_passes += 1;
        }
        if let Some(depth) = turned.map(|(depth, _)| depth).or((kept < turns.len()).then_some(kept)) {
            self.read_variables(turns, place, depth, probe);
        }
    }

    /// Ends the turn at `depth`, and starts the next of the same pass.
    pub fn turn(&mut self, turns: &mut [Turn], depth: usize, probe: &dyn Probe) {
        let turn = &mut turns[depth];
        let is_certain = std::mem::replace(&mut turn.is_certain, true);
        self.habits[turn.id.0].idles |= !is_certain && !turn.is_whole;
        let is_certain = is_certain && !self.loops[turn.id.0].is(LoopTrait::OverTasks);
        if is_certain && !turn.is_whole && !self.clock.stopped {
            self.loops[turn.id.0].counts.whole += 1;
        }
        if is_certain && !turn.has_tick {
            self.clock.count_idle(&mut self.loops, turn);
        }
        (turn.done, turn.is_whole, turn.has_tick, turn.has_several_calls) = (0, false, false, false);
        self.start(turns, depth, false, probe);
    }

    fn start(&mut self, turns: &mut [Turn], depth: usize, is_first: bool, probe: &dyn Probe) {
        let id = turns[depth].id;
        (turns[depth].is_first, self.usual) = (is_first, None);
        self.clock.before_turn(&self.loops, id, probe);
        if self.clock.stopped {
            return;
        }
        let counts = &mut self.loops[id.0].counts;
        (counts.passes, counts.turns) = (counts.passes + u64::from(is_first), counts.turns + 1);
        let is_due = is_worth_choosing_at(counts.turns) || (is_first && is_worth_choosing_at(counts.passes));
        let is_given = self.loops[id.0].form == LoopForm::Worker && is_first;
        let changed =
            (is_given || (is_due && self.matters(id))) && self.clock.choose_again(&mut self.loops, turns);
        if changed && self.clock.choice.get(id).is_some() {
            self.clock.begin(&self.loops, id);
        }
        self.clock.after_turn(&mut self.loops, &mut turns[depth]);
        if changed {
            self.clock.catch_up(&self.loops);
        }
    }

    /// Whether this turn of a loop that trains has had its forward pass, and not yet its backward one.
    pub fn awaits_backward(&self, turn: &Turn) -> bool {
        let found = &self.loops[turn.id.0];
        turn.done & (bit(Activity::Forward) | bit(Activity::Backward)) == bit(Activity::Forward)
            && (found.counts.backward > 0 || found.is(LoopTrait::CallsBackward))
    }

    /// Whether a loop's turns could be steps, or decide which are.
    pub fn matters(&self, id: LoopId) -> bool {
        self.habits[id.0].has_work || self.clock.choice.is_plain()
    }

    /// Counts turns that came and went with no allocation.
    pub fn skip(&mut self, id: LoopId, turns: u64) {
        let counts = &mut self.loops[id.0].counts;
        (counts.turns, counts.unseen, counts.whole) =
            (counts.turns + turns, counts.unseen + turns, counts.whole + turns);
        self.clock.skip(id, turns);
    }

    /// Takes in what the innermost of `turns` is doing.
    pub fn work(&mut self, turns: &mut [Turn], work: Activity, model: usize) {
        let count: fn(&mut Counts) -> &mut u64 = match work {
            Activity::Forward => |counts| &mut counts.forward,
            Activity::Backward => |counts| &mut counts.backward,
            Activity::OptimizerStep => |counts| &mut counts.optimizer,
            Activity::NextBatch => |counts| &mut counts.batches,
            Activity::BuildModule | Activity::LoadCheckpoint => |counts| &mut counts.building,
            Activity::NewPass | Activity::WorkerLoop => return,
        };
        let Some(turn) = turns.last_mut().filter(|_| !self.clock.stopped) else { return };
        let mut is_news = false;
        if turn.done & bit(work) == 0 {
            turn.done |= bit(work);
            let counts = &mut self.loops[turn.id.0].counts;
            *count(counts) += 1;
            is_news = *count(counts) == 1;
            if work == Activity::Forward && ![0, model].contains(&std::mem::replace(&mut turn.model, model)) {
                counts.other_model += 1;
                is_news |= counts.other_model == 1;
            }
        }
        let runs_model = matches!(work, Activity::Forward | Activity::Backward);
        if runs_model {
            for turn in turns.iter_mut().filter(|turn| !turn.is_whole) {
                turn.is_whole = true;
                self.loops[turn.id.0].counts.whole += 1;
            }
        }
        if is_news && (runs_model || work == Activity::NextBatch) {
            turns.iter().for_each(|turn| self.habits[turn.id.0].has_work = true);
        }
        let changed = is_news && self.clock.choose_again(&mut self.loops, turns);
        if runs_model || changed {
            self.clock.count_work(&mut self.loops, turns);
        }
        if changed {
            self.clock.catch_up(&self.loops);
        }
    }

    /// Starts on the steps that the program marks itself.
    pub fn begin_marks(&mut self, stack: StackId) -> Turn {
        let counts = Counts { passes: 1, ..Counts::default() };
        let id = self.add(Loop { stack, form: LoopForm::Marked, counts, ..Loop::default() }, None);
        self.clock.choose_again(&mut self.loops, &mut []);
        self.usual = None;
        Turn::new(id)
    }

    /// A marked turn is counted as it ends.
    pub fn mark(&mut self, turn: &mut Turn, probe: &dyn Probe) {
        if !self.clock.stopped {
            self.clock.count_work(&mut self.loops, std::slice::from_mut(turn));
            self.loops[turn.id.0].counts.turns += 1;
            *turn = Turn::new(turn.id);
            self.clock.before_turn(&self.loops, turn.id, probe);
        }
    }
}
