//! When to take a census, and when to write a checkpoint. A census costs a fork, so a healthy run gets
//! one, and a growing one a number that rises only with the logarithm of its growth.

use std::time::{Duration, Instant};

use whyoom_evidence::units::{KIB, MIB};
use whyoom_evidence::{Bytes, Occasion, PhaseKind, Step};

/// Lazy state has been built by the end of this step, and growth is measured from there.
pub const SETTLED: Step = 2;
/// A plain loop may yet prove to be start-up, so it gets this many turns first.
const PLAIN_SETTLED: Step = 16;
/// Growth that earns the first census: a quarter of what would be a finding.
const FIRST_GROWTH: [Bytes; 2] = [8 * MIB; 2];
/// Copied pages cannot be counted while a census shares them, and what is copied does not change. So
/// they earn a single census, once they are already enough for a finding.
const COPIED: Bytes = 40 * MIB;
/// Up to here each census waits for four times the growth, and beyond it for twice.
const LARGE_GROWTH: Bytes = 512 * MIB;
/// Slow growth is looked at after this many steps, and then after four times as many, and so on.
const FIRST_REVIEW: Step = 48;
const REVIEW_GROWTH: Level = Level { tensors: 256 * KIB, blocks: 24, host: 6 * MIB, free: 0, copied: 0 };
/// Malloc's free space comes and goes with every step, and no census could name a holder for it. Growth
/// that matches it this closely is overlooked, up to a size that is nearly a finding.
const FREE_SPACE_MATCH: Bytes = MIB;
const OVERLOOKED: Bytes = 24 * MIB;
/// CUDA loads its kernels into the host's memory when they are first used, as in the first backward pass after many
/// rollouts. Such a rise would put the next census far off, so a few of them are not counted as growth.
pub const JUMP: Bytes = 64 * MIB;
pub const MOST_JUMPS: u32 = 2;
/// The least rise within one step that could be a spike.
const SPIKE_RISE: Bytes = 48 * MIB;
/// Censuses under way at once. A simulated loop can be over before the first has finished.
const MOST_RUNNING: u32 = 3;
/// With a tolerance, growth too small for the usual schedule is looked at after these steps.
const CLOSER_LOOKS: [Step; 2] = [6, 16];
/// A later training loop gets a census after this many of its steps, if tensors take enough room for a finished stage's
/// model to be among them. So many loops do.
const STAGE_STEPS: Step = 4;
const STAGE_TENSORS: Bytes = 32 * MIB;
const MOST_STAGES: u32 = 2;
/// Checkpoints are this far apart at first, then a tenth of the run so far, up to the longest.
const CHECKPOINT_GAPS: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(30));

/// How much a process holds between steps.
#[derive(Clone, Copy, Default)]
pub struct Level {
    pub tensors: Bytes,
    pub blocks: u64,
    /// Everything else.
    pub host: Bytes,
    /// What malloc keeps free.
    pub free: Bytes,
    /// A worker's own copies of its parent's pages, and whatever else it does not share.
    pub copied: Bytes,
}

impl Level {
    fn host_growth(self, since: Level) -> Bytes {
        let (growth, freed) = (self.host.saturating_sub(since.host), self.free.saturating_sub(since.free));
        if growth < OVERLOOKED && growth.abs_diff(freed) < FREE_SPACE_MATCH { 0 } else { growth }
    }
}

/// A census to take, and the slot of the recording that it goes into.
#[derive(Clone, Copy)]
pub struct CensusRequest {
    pub occasion: Occasion,
    pub slot: u32,
    pub watch: Watch,
}

/// When to watch for the stores of what a census finds growing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Watch {
    Never,
    /// Once the census has ended. Growth so slow needs a long run to matter, and may be only malloc's drift.
    Later,
    /// Before the program goes on, if it may be over soon.
    AtOnce,
}

impl CensusRequest {
    const fn new(occasion: Occasion, slot: u32) -> Self {
        CensusRequest { occasion, slot, watch: Watch::Never }
    }

    const fn of_growth(slot: u32, watch: Watch) -> Self {
        CensusRequest { occasion: Occasion::Growth, slot, watch }
    }
}

/// What has come of the requests so far.
#[derive(Clone, Copy, Default)]
pub struct Censuses {
    pub begun: u32,
    pub running: u32,
    /// The slot of the latest that was completed.
    pub latest_slot: Option<u32>,
    /// How many have led to a watch for stores, and how many the program has waited for.
    pub watches: u32,
    pub pauses: u32,
}

#[derive(Default)]
pub struct Schedule {
    pub censuses: Censuses,
    /// At the end of the last step, as far as it is known.
    pub level: Level,
    base: Option<Level>,
    at_last_census: Level,
    /// The growth of tensors, and of the rest, that will earn the next census.
    next_growth: [Bytes; 2],
    has_seen_copying: bool,
    /// The host's level when it was last looked at, and how often it has jumped.
    last_host: Bytes,
    jumps: u32,
    next_review: Step,
    /// The least that tensors have held in the second half of the steps up to that review. A card's allocator
    /// pads a block by up to 1 MiB, so the same tensors weigh more after some steps than after others.
    lowest_tensors: Option<Bytes>,
    growths: u32,
    /// The surest kind of step that has had its usual census, and the steps seen of a surer one.
    usual: (Option<PhaseKind>, Step),
    /// The usual census is to be taken in the next call of the model.
    pub usual_is_due: bool,
    /// The latest training loop, and its steps if it is not the first.
    stage: Option<(u32, Option<Step>)>,
    stages: u32,
    peaks: u32,
    peak_step: Step,
}

impl Schedule {
    /// Forgets the steps so far: they were start-up.
    pub fn restart(&mut self) {
        *self = Schedule { censuses: self.censuses, ..Schedule::default() };
    }

    /// The census of an ordinary step. Where a model runs, it waits for the next call of that.
    pub fn usual_at_end_of(&mut self, step: Step, kind: PhaseKind) -> Option<CensusRequest> {
        if step < SETTLED || self.usual.0 >= Some(kind) {
            return None;
        }
        self.usual.1 += 1;
        if kind >= PhaseKind::Evaluation {
            (self.usual, self.usual_is_due) = ((Some(kind), 0), true);
        } else if kind == PhaseKind::Data || self.usual.1 >= PLAIN_SETTLED {
            self.usual = (Some(kind), 0);
            return Some(self.usual_request());
        }
        None
    }

    /// A later stage that is smaller than the first shows no growth, and may still keep the first's model.
    pub fn on_training_step(&mut self, loop_index: u32) -> Option<CensusRequest> {
        let (known, steps) = self.stage.get_or_insert((loop_index, None));
        *steps =
            if std::mem::replace(known, loop_index) == loop_index { steps.map(|it| it + 1) } else { Some(1) };
        let is_due =
            *steps == Some(STAGE_STEPS) && self.level.tensors >= STAGE_TENSORS && self.stages < MOST_STAGES;
        self.stages += u32::from(is_due);
        is_due.then_some(CensusRequest::of_growth(12, Watch::Never))
    }

    /// Whether the level at the end of a step needs looking at.
    pub fn on_growth(&mut self, step: Step, worker: bool) -> Option<CensusRequest> {
        if step < SETTLED {
            return None;
        }
        let level = self.level;
        let base = self.base.get_or_insert_with(|| {
            (self.at_last_census, self.next_growth, self.next_review) = (level, FIRST_GROWTH, FIRST_REVIEW);
            self.last_host = level.host;
            level
        });
        let rise = level.host.saturating_sub(std::mem::replace(&mut self.last_host, level.host));
        let has_jumped = rise >= JUMP && self.jumps < MOST_JUMPS && self.censuses.running < MOST_RUNNING;
        if has_jumped {
            (base.host, self.jumps) = (base.host + rise, self.jumps + 1);
        }
        let base = *base;
        if step >= self.next_review / 2 {
            self.lowest_tensors = self.lowest_tensors.into_iter().chain([level.tensors]).min();
        }
        if self.censuses.running >= MOST_RUNNING {
            return None;
        }

        let growth = [level.tensors.saturating_sub(base.tensors), level.host_growth(base)];
        let mut due = has_jumped || growth.iter().zip(&self.next_growth).any(|(growth, next)| growth >= next);
        due |= level.copied >= base.copied + COPIED && !std::mem::replace(&mut self.has_seen_copying, true);
        let mut host_creeps = false;
        if step >= self.next_review && !worker {
            self.next_review = step * 4;
            let last = self.at_last_census;
            due |= self.lowest_tensors.take() >= Some(last.tensors + REVIEW_GROWTH.tensors)
                || level.blocks >= last.blocks + REVIEW_GROWTH.blocks;
            host_creeps = level.host_growth(last) >= REVIEW_GROWTH.host;
        }
        (due || host_creeps).then(|| {
            for (next, growth) in self.next_growth.iter_mut().zip(growth) {
                while *next <= growth {
                    *next *= if *next < LARGE_GROWTH { 4 } else { 2 };
                }
            }
            self.at_last_census = level;
            self.growths += 1;
            // The first is kept to compare with; the rest take turns.
            let slot = if self.growths == 1 { 2 } else { 3 + self.growths % 4 };
            CensusRequest::of_growth(slot, if due { Watch::AtOnce } else { Watch::Later })
        })
    }

    pub fn usual_request(&mut self) -> CensusRequest {
        self.usual_is_due = false;
        CensusRequest::new(Occasion::Usual, u32::from(self.usual.0 == Some(PhaseKind::Training)))
    }

    /// Whether a step that has risen this far needs looking at.
    #[inline]
    pub fn on_rise(&mut self, step: Step, rise: Bytes, tallest_before: Bytes) -> Option<CensusRequest> {
        (rise >= SPIKE_RISE && rise >= 2 * tallest_before && step > SETTLED && step != self.peak_step).then(
            || {
                std::hint::cold_path();
                (self.peak_step, self.peaks) = (step, self.peaks + 1);
                CensusRequest::new(Occasion::Peak, 7 + self.peaks % 2)
            },
        )
    }

    /// A program may catch the error and try again without end.
    pub fn on_out_of_memory(times: u64) -> Option<CensusRequest> {
        (times <= 2 || times.is_power_of_two()).then_some(CensusRequest::new(Occasion::OutOfMemory, 9))
    }

    pub const REQUEST: CensusRequest = CensusRequest::new(Occasion::Request, 10);

    /// For growth that only a block's own tolerance makes interesting.
    pub fn closer_look(step: Step) -> Option<CensusRequest> {
        CLOSER_LOOKS.contains(&step).then_some(CensusRequest::of_growth(11, Watch::AtOnce))
    }
}

pub struct CheckpointClock {
    start: Instant,
    first_step: Instant,
    next: Duration,
}

impl Default for CheckpointClock {
    fn default() -> Self {
        CheckpointClock { start: Instant::now(), first_step: Instant::now(), next: CHECKPOINT_GAPS.0 }
    }
}

impl CheckpointClock {
    pub fn elapsed(&self) -> Duration {
        self.start.elapsed()
    }

    pub fn start_steps(&mut self) {
        self.first_step = Instant::now();
    }

    pub fn since_first_step(&self) -> Duration {
        self.first_step.elapsed()
    }

    pub fn is_due(&mut self, elapsed: Duration) -> bool {
        let is_due = elapsed >= self.next;
        if is_due {
            self.next = elapsed + (elapsed / 10).clamp(CHECKPOINT_GAPS.0, CHECKPOINT_GAPS.1);
        }
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The watch that growth of the host's memory by `host` earns, with `free` more kept by malloc.
    fn earned(host: Bytes, free: Bytes) -> Option<Watch> {
        let mut schedule = Schedule::default();
        let mut end = |step, level| {
            schedule.level = level;
            schedule.on_growth(step, false)
        };
        end(SETTLED, Level::default());
        end(FIRST_REVIEW, Level { host: host * MIB, free: free * MIB, ..Level::default() }).map(|it| it.watch)
    }

    #[test]
    fn only_two_later_training_loops_get_a_census() {
        let mut schedule =
            Schedule { level: Level { tensors: STAGE_TENSORS, ..Level::default() }, ..Schedule::default() };
        let due = (0..50)
            .filter(|step| schedule.on_training_step(step / 10).is_some_and(|it| it.watch == Watch::Never));
        assert_eq!(Vec::from_iter(due), [13, 23]);
    }

    #[test]
    fn only_modest_growth_that_is_all_free_space_is_overlooked() {
        assert_eq!(earned(10, 10), None);
        assert_eq!(earned(10, 0), Some(Watch::AtOnce));
        // Free space need not be resident, so more of it than the growth explains nothing.
        assert_eq!(earned(10, 50), Some(Watch::AtOnce));
        assert_eq!(earned(30, 30), Some(Watch::AtOnce));
    }

    #[test]
    fn the_program_does_not_wait_for_the_census_of_a_host_that_only_creeps() {
        assert_eq!(earned(7, 0), Some(Watch::Later));
    }

    #[test]
    fn a_jump_does_not_put_off_the_census_of_the_growth_after_it() {
        let mut schedule = Schedule::default();
        let is_taken = |&step: &Step| {
            let host = if step < 10 { 0 } else { 200 + 4 * (step - 10) };
            schedule.level = Level { host: host * MIB, ..Level::default() };
            schedule.on_growth(step, false).is_some()
        };
        assert_eq!(Vec::from_iter((SETTLED..45).filter(is_taken)), [10, 12, 18, 42]);
    }

    /// The steps after which a census is taken, if tensors hold this much in a fixed number of blocks.
    fn census_steps(tensors: impl Fn(Step) -> Bytes) -> Vec<Step> {
        let mut schedule = Schedule::default();
        let is_taken = |&step: &Step| {
            schedule.level = Level { tensors: tensors(step), ..Level::default() };
            schedule.on_growth(step, false).is_some()
        };
        (SETTLED..1000).filter(is_taken).collect()
    }

    #[test]
    fn padding_that_comes_and_goes_earns_no_census_and_slow_growth_beneath_it_does() {
        let padding = |step: Step| (step - SETTLED) % 5 * MIB;
        assert_eq!(census_steps(padding), [0; 0]);
        assert_eq!(census_steps(|step| padding(step) + step * KIB), [768]);
        assert_eq!(census_steps(|step| step * 4 * KIB), [192, 768]);
    }
}
