//! One recording of one process. Hooks come here under the lock and without the GIL, so nothing here
//! calls Python or touches a file. What needs either is left in [`Recorder::pending`].

mod events;
mod failures;
mod tasks;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Duration;

pub use events::Event;
use failures::Failures;
use rustc_hash::FxHashMap;
pub use tasks::{Pending, SteppingThread, Tasks};
use whyoom_cpython::{Layout, StackReader};
use whyoom_evidence::{
    Change as StoreChange, Frame, Gap, HolderPath, Observation, PhaseKind, Process, StackId, Step, Store,
};
use whyoom_steps::{Change, Counter, Value};

use crate::accounts::Accounts;
use crate::host::{HostReading, HostSampler};
use crate::locator::{Locator, NoVariables, thread_number};
use crate::native::NativeSampler;
use crate::os;
use crate::schedule::{CheckpointClock, Level, SETTLED, Schedule};
use crate::settings::Settings;
use crate::temporaries::TemporaryCounter;

/// Observations are kept of so many holders, the latest ones.
const MOST_OBSERVATIONS: usize = 48;

pub struct Recorder {
    pub settings: Settings,
    /// The plain fields of the evidence; [`Self::snapshot`] adds the rest.
    pub process: Process,
    pub locator: Locator,
    pub accounts: Accounts,
    pub native: NativeSampler,
    /// The stacks that made a sample of the live arrays, images and objects, by address.
    pub object_stacks: FxHashMap<usize, StackId>,
    pub temporaries: TemporaryCounter,
    pub schedule: Schedule,
    pub pending: Pending,
    /// `None` if the interpreter's layout is not known.
    reader: Option<StackReader>,
    backlog: VecDeque<events::Waiting>,
    /// Whether this is a worker whose batches are known only by the arrays and images that it makes.
    steps_by_arrays: bool,
    failures: Failures,
    host: HostSampler,
    clock: CheckpointClock,
}

impl Recorder {
    pub fn new(settings: Settings, layout: Option<&Layout>) -> Self {
        let (pid, parent) = (std::process::id(), std::os::unix::process::parent_id());
        let gaps = layout.is_none().then_some(Gap::UnknownPython).into_iter().collect();
        // Comprehensions have had no frame of their own since 3.12.
        let inlines_comprehensions = layout.is_some_and(|layout| layout.minor() >= 12);
        Recorder {
            process: Process { pid, parent, started: os::now(), gaps, ..Process::default() },
            locator: Locator::new(Counter::with_limit(settings.steps), inlines_comprehensions),
            accounts: Accounts::default(),
            native: NativeSampler::default(),
            object_stacks: FxHashMap::default(),
            temporaries: TemporaryCounter::default(),
            schedule: Schedule::default(),
            pending: Pending::default(),
            reader: layout.map(StackReader::new),
            backlog: VecDeque::new(),
            steps_by_arrays: false,
            failures: Failures::default(),
            host: HostSampler::default(),
            clock: CheckpointClock::default(),
            settings,
        }
    }

    /// What its files are named after. Process ids are reused in a long run.
    pub fn key(&self) -> String {
        format!("{}-{:x}", self.process.pid, (self.process.started * 1e3) as u64 & 0xff_ffff)
    }

    pub fn step(&self) -> Step {
        self.locator.steps.tick()
    }

    /// How long the steps have been going on.
    pub fn time_in_steps(&self) -> Duration {
        self.clock.since_first_step()
    }

    pub fn add_gap(&mut self, gap: Gap) {
        if !self.process.gaps.contains(&gap) {
            self.process.gaps.push(gap);
        }
    }

    /// This thread's stack, or the latest one if it runs no Python.
    pub fn read_stack(&mut self) -> StackId {
        match self.reader.as_mut().and_then(StackReader::read) {
            Some(stack) => self.locator.stack_of(stack, &self.settings),
            None => self.locator.latest_place().map_or(StackId(0), |place| place.stack),
        }
    }

    /// Takes in the global variables of the loops that this thread is in. `read` gives one by the
    /// address of its module's code and its name.
    pub fn read_loop_globals(&mut self, read: &dyn Fn(usize, &str) -> Option<Value>) {
        // While events wait, the counter is at an earlier turn than the variables.
        if self.backlog.is_empty() {
            let probe = NoVariables(&self.settings);
            let change = self.locator.steps.read_globals(thread_number(), read, &probe);
            self.on_change(change);
        }
    }

    /// Replaces what had been seen of a holder. Each store's frames come outermost first.
    pub fn note_stores(
        &mut self,
        holder: &HolderPath,
        counts: (u64, u64),
        stores: &[(&[Frame], StoreChange, u64)],
    ) {
        let stacks = &mut self.locator.tables.stacks;
        let store = |&(frames, change, times): &(&[Frame], _, _)| Store {
            stack: stacks.intern(frames),
            change,
            times,
        };
        let seen = Observation {
            holder: holder.clone(),
            before: counts.0,
            after: counts.1,
            stores: stores.iter().map(store).collect(),
        };
        let known = &mut self.process.observations;
        let is_same = |old: &Observation| old.holder.starts_with(holder) && holder.starts_with(&old.holder);
        if !seen.stores.is_empty() && (seen.growth().next().is_some() || !known.iter().any(is_same)) {
            known.retain(|old| !is_same(old));
            known.push(seen);
            known.drain(..known.len().saturating_sub(MOST_OBSERVATIONS));
        }
    }

    #[inline(never)]
    fn on_change(&mut self, change: Change) {
        if change.restarted {
            self.accounts.restart();
            self.schedule.restart();
            self.host = HostSampler::default();
            self.temporaries = TemporaryCounter::default();
        }
        if change.wants_globals | change.stop {
            let tasks = self.pending.add();
            tasks.read_globals |= change.wants_globals;
            let this_thread = || SteppingThread { id: os::thread_id(), is_main: os::is_main_thread() };
            tasks.stop = tasks.stop.or_else(|| change.stop.then(this_thread));
            self.process.stopped |= change.stop;
        }
        if change.trial {
            let step = change.ended.map_or(self.step(), |ended| ended.tick);
            self.accounts.begin_trial(step);
        }
        let Some(ended) = change.ended else { return };
        self.accounts.end_step(ended);
        let (step, elapsed, is_worker) = (ended.tick, self.clock.elapsed(), self.locator.is_worker);
        if step == 0 {
            self.clock.start_steps();
            self.pending.add().watch_libraries = true;
        }
        if self.accounts.outside.is_due(step) {
            self.pending.add().measure_cards = true;
        }
        if !is_worker {
            let kind = self.locator.steps.current_kind();
            if kind == PhaseKind::Training {
                self.pending.add_census(self.schedule.on_training_step(ended.loop_index));
            }
            self.pending.add_census(self.schedule.usual_at_end_of(step, kind));
        }
        let level = &mut self.schedule.level;
        (level.tensors, level.blocks) = (self.accounts.live_bytes(), self.accounts.live_blocks());
        // Growth is judged once the sample has come, unless the last one is still awaited.
        let (is_due, is_late) = (self.host.is_due(step, elapsed), self.pending.is_sampling_host());
        if is_due {
            // Copied pages cannot be counted while a census shares them.
            let count_private = is_worker && self.schedule.censuses.running == 0;
            let query = self.host.query(step, self.locator.steps.numbering(), &self.accounts, count_private);
            self.pending.add().sample_host = Some(query);
        }
        if !is_due || is_late {
            self.review_growth(step);
        }
        self.review_checkpoint(elapsed);
    }

    pub fn add_host_reading(&mut self, reading: HostReading) {
        let step = reading.step();
        if reading.numbering() != self.locator.steps.numbering() {
            return;
        }
        if let Some(sample) = self.host.add(reading, self.clock.elapsed(), self.locator.is_worker) {
            let level = &mut self.schedule.level;
            *level = Level {
                host: sample.anonymous.saturating_sub(sample.tensors),
                free: sample.malloc_free,
                copied: sample.private_dirty.unwrap_or(level.copied),
                ..*level
            };
            if self.native.review(&sample) {
                self.pending.add().watch_malloc = true;
            }
        }
        self.review_growth(step);
    }

    fn review_growth(&mut self, step: Step) {
        let has_tolerance = self.settings.block.is_some_and(|block| block.tolerance.is_some());
        let closer_look = || {
            Schedule::closer_look(step).filter(|_| has_tolerance && self.accounts.has_grown_since(SETTLED))
        };
        let request = self.schedule.on_growth(step, self.locator.is_worker).or_else(closer_look);
        self.pending.add_census(request);
    }

    fn review_checkpoint(&mut self, elapsed: Duration) {
        if self.clock.is_due(elapsed) {
            self.pending.add().checkpoint = true;
        }
    }

    pub fn snapshot(&self) -> Process {
        let mut process = Process {
            seconds: self.clock.elapsed().as_secs_f64(),
            worker: self.locator.is_worker,
            oom: self.failures.latest.clone(),
            descriptor_limit: os::descriptor_limit(),
            stacks: self.locator.tables.stacks.stacks.clone(),
            memories: self.accounts.snapshot(self.locator.steps.now()),
            host: self.host.samples.clone(),
            native: self.native.at_highest.clone(),
            temporaries: self.temporaries.summary(self.step(), os::most_resident()),
            ..self.process.clone()
        };
        if process.oom.is_some() || process.exception.is_some() {
            process.pools = failures::loaded_pools();
        }
        // No report draws a worker's step, and a job may start workers by the hundred.
        process.memories.iter_mut().filter(|_| process.worker).for_each(|memory| memory.profile = None);
        let under_way = if process.finished { 0 } else { self.accounts.ledgers.len() };
        process.gaps.extend(self.accounts.segments.are_bypassed(under_way).then_some(Gap::CacheSwitchedOff));
        self.locator.steps.write_to(&mut process);
        process
    }
}
