//! How a recorder takes in what the hooks see.
//!
//! Loops are known from the source, and no file may be read here. So an event whose stack runs through
//! a file that has not been read is put in a backlog, and all later ones behind it. Once the file has
//! come, they are taken in as if they had never waited.

use std::hint::cold_path;

use whyoom_cpython::StackReader;
use whyoom_evidence::units::MIB;
use whyoom_evidence::{Bytes, Device, OutOfMemory, StackId};
use whyoom_knowledge::Activity;
use whyoom_knowledge::objects::libraries::Workspace;
use whyoom_steps::{PlaceId, Probe};

use super::Recorder;
use crate::accounts::{Allocation, BlockKind, DriverCall};
use crate::locator::{Live, Location, NoVariables, Parsed, Snapshot, thread_number};

/// A file comes within milliseconds. If it has not after this many events, its loops are done without.
const LONGEST_BACKLOG: usize = 4096;

#[derive(Clone, Copy)]
pub enum Event {
    Allocate(Allocation),
    Free {
        device: Device,
        address: usize,
        by_backward: bool,
    },
    Driver(DriverCall),
    /// A block that has just been allocated is given to cuDNN.
    DnnWorkspace {
        address: usize,
    },
    /// A CUDA graph is run.
    Replay,
    /// The total of a card's segments.
    Reserve {
        device: Device,
        bytes: Bytes,
    },
    /// The program says that a step has ended.
    Mark,
    /// A block begins. The loops of its stack are outside it, and not its steps.
    Enter,
}

/// An event, with its thread's stack if that matters and it runs Python.
pub type Waiting = (Event, Option<Snapshot>);

impl Recorder {
    #[inline(always)]
    pub fn allocate(&mut self, block: Allocation) {
        if self.backlog.is_empty()
            && let Some(location) = self.locate(block.device, block.size)
        {
            return self.charge(block, &location);
        }
        self.take_in(Event::Allocate(block));
    }

    #[inline(always)]
    pub fn free(&mut self, device: Device, address: usize) {
        if self.backlog.is_empty() {
            return self.release(device, address, Self::is_in_backward);
        }
        cold_path();
        self.take_in(Event::Free { device, address, by_backward: self.is_in_backward() });
    }

    #[inline(always)]
    pub fn reserve(&mut self, device: Device, bytes: Bytes) {
        match self.backlog.is_empty() {
            true => self.accounts.ledger(device).set_reserved(bytes),
            false => self.take_in(Event::Reserve { device, bytes }),
        }
    }

    /// Takes in a block that will be freed by `handle`.
    pub fn allocate_as(&mut self, handle: usize, block: Allocation) {
        self.accounts.handles.insert(handle, (block.device, block.address));
        self.allocate(block);
    }

    pub fn free_by(&mut self, handle: usize) {
        if let Some((device, address)) = self.accounts.handles.remove(&handle) {
            self.free(device, address);
        }
    }

    pub fn replay(&mut self) {
        match self.backlog.is_empty().then(|| self.locate(Device::Cpu, 0)).flatten() {
            Some(location) => self.pass_by(&location),
            None => self.take_in(Event::Replay),
        }
    }

    /// A worker that only wraps arrays allocates no tensor until its feeder thread shares a batch, on a stack that
    /// shows no loop. That thread's events then perform the tasks that this one leaves.
    pub fn note_array(&mut self, stack: StackId) {
        let is_workers = || {
            let outermost = self.locator.tables.stacks.stacks.frames(stack).last();
            outermost.is_some_and(|frame| Activity::of(frame) == Some(Activity::WorkerLoop))
        };
        self.steps_by_arrays |= !self.locator.is_worker && self.accounts.allocations > 0 && is_workers();
        if self.steps_by_arrays {
            self.replay();
        }
    }

    /// Takes in work that allocates nothing.
    fn pass_by(&mut self, location: &Location) {
        self.on_change(location.change);
        if location.in_forward && self.schedule.usual_is_due {
            self.pending.add_census(Some(self.schedule.usual_request()));
        }
    }

    pub fn mark_step(&mut self) {
        let stack = self.reader.as_mut().and_then(StackReader::read).filter(|_| self.backlog.is_empty());
        let Some((stack, place)) =
            stack.and_then(|stack| Some((stack, self.locator.place_of(stack, &self.settings)?)))
        else {
            return self.take_in(Event::Mark);
        };
        let change = self.locator.steps.mark(place, &Live { stack, settings: &self.settings });
        self.on_change(change);
    }

    /// The way for any event, however long it takes.
    #[cold]
    pub fn take_in(&mut self, event: Event) {
        let has_place = matches!(event, Event::Allocate(_) | Event::Replay | Event::Mark | Event::Enter);
        let snapshot = has_place.then(|| self.capture()).flatten();
        if !self.locator.is_worker && snapshot.as_ref().is_some_and(Snapshot::feeds_queue) {
            self.pending.add().watch_libraries = true;
        }
        self.enqueue(event, snapshot);
    }

    fn capture(&mut self) -> Option<Snapshot> {
        Some(self.locator.capture(self.reader.as_mut()?.read()?, &self.settings))
    }

    pub(super) fn enqueue(&mut self, event: Event, snapshot: Option<Snapshot>) {
        if snapshot.as_ref().is_some_and(|snapshot| !self.locator.has_files_of(snapshot)) {
            self.pending.add().read_sources = true;
        }
        self.backlog.push_back((event, snapshot));
        self.work_off_backlog(self.backlog.len() >= LONGEST_BACKLOG);
    }

    pub fn add_source(&mut self, parsed: &Parsed) {
        self.locator.tables.sources.add(parsed);
        self.work_off_backlog(false);
    }

    /// Takes in the waiting events whose files have come or, `regardless`, all of them.
    pub fn work_off_backlog(&mut self, regardless: bool) {
        while let Some((event, snapshot)) = self.backlog.pop_front_if(|(_, snapshot)| {
            regardless || snapshot.as_ref().is_none_or(|snapshot| self.locator.has_files_of(snapshot))
        }) {
            self.apply(event, snapshot.as_ref());
        }
    }

    fn apply(&mut self, event: Event, snapshot: Option<&Snapshot>) {
        match event {
            Event::Allocate(block) => {
                let location = self.locate_snapshot(snapshot, block.device, block.size);
                self.charge(block, &location);
            }
            Event::Free { device, address, by_backward } => self.release(device, address, |_| by_backward),
            Event::Driver(call) => self.accounts.segments.apply(call),
            Event::DnnWorkspace { address } => {
                let stacks = &mut self.locator.tables.stacks;
                self.accounts.make_workspace(address, |stack| stacks.workspace_of(stack, Workspace::Dnn));
            }
            Event::Replay => {
                let location = self.locate_snapshot(snapshot, Device::Cpu, 0);
                self.pass_by(&location);
            }
            Event::Reserve { device, bytes } => self.accounts.ledger(device).set_reserved(bytes),
            Event::Mark => {
                let place =
                    snapshot.map_or(PlaceId::default(), |found| self.locator.place_of_snapshot(found));
                let nothing = NoVariables(&self.settings);
                let change =
                    self.locator.steps.mark(place, snapshot.map_or(&nothing as &dyn Probe, |found| found));
                self.on_change(change);
            }
            Event::Enter => {
                self.locator.steps.entering = true;
                snapshot.into_iter().for_each(|found| _ = self.locator.place_of_snapshot(found));
                self.locator.steps.entering = false;
            }
        }
    }

    /// `None` if a file has yet to be read.
    #[inline(always)]
    fn locate(&mut self, device: Device, size: Bytes) -> Option<Location> {
        let Some(stack) = self.reader.as_mut().and_then(StackReader::read) else {
            return Some(self.locator.waiting_call(device));
        };
        let place = self.locator.place_of(stack, &self.settings)?;
        Some(self.locator.observe(place, thread_number(), size, &Live { stack, settings: &self.settings }))
    }

    fn locate_snapshot(&mut self, snapshot: Option<&Snapshot>, device: Device, size: Bytes) -> Location {
        let Some(snapshot) = snapshot else { return self.locator.waiting_call(device) };
        let place = self.locator.place_of_snapshot(snapshot);
        self.locator.observe(place, snapshot.thread, size, snapshot)
    }

    #[inline(always)]
    fn charge(&mut self, mut block: Allocation, location: &Location) {
        if !location.change.is_empty() {
            cold_path();
            self.on_change(location.change);
        }
        if location.in_forward && self.schedule.usual_is_due {
            cold_path();
            self.pending.add_census(Some(self.schedule.usual_request()));
        }
        let (step, phase) = (self.locator.steps.tick(), self.locator.steps.current_loop());
        let (mut stack, mut module) = (location.stack, location.module);
        if block.kind == BlockKind::BlasWorkspace {
            match self.locator.tables.stacks.workspace_of(stack, Workspace::Blas) {
                Some(own) => (stack, module) = (own, 0),
                None => block.kind = BlockKind::Tensor,
            }
        }
        let ledger = self.accounts.allocate(block, stack, module, step, phase);
        if let Some(request) =
            self.schedule.on_rise(step, ledger.live.saturating_sub(ledger.floor), ledger.history.tallest_rise)
        {
            self.pending.add_census(Some(request).filter(|_| !self.locator.is_worker));
        }
        // Memory can run out before any step ends.
        if block.size >= MIB && block.kind != BlockKind::BlasWorkspace {
            cold_path();
            self.review_checkpoint(self.clock.elapsed());
        }
    }

    #[inline(always)]
    fn release(&mut self, device: Device, address: usize, by_backward: impl FnOnce(&Self) -> bool) {
        let Some((block, is_carried)) = self.accounts.ledger(device).free(address) else { return };
        if device != Device::Cpu {
            self.accounts.segments.free(address, block.size);
        }
        if is_carried && by_backward(self) {
            self.accounts.ledger(device).note_freed_by_backward(&block);
        }
    }

    /// The latest allocation alone does not tell: plain SGD makes none after the pass has ended.
    #[inline]
    fn is_in_backward(&self) -> bool {
        let (Some(place), Some(reader)) = (self.locator.latest_place(), &self.reader) else { return false };
        // Autograd's device threads have no frames.
        place.activity == Some(Activity::Backward) && reader.is_running(place.activity_code).unwrap_or(true)
    }

    /// Its census must see the program as it is now, so this waits for no file.
    #[cold]
    pub fn out_of_memory(&mut self, mut failure: OutOfMemory) {
        self.work_off_backlog(true);
        let snapshot = self.capture();
        let location = self.locate_snapshot(snapshot.as_ref(), failure.device, failure.requested);
        self.on_change(location.change);
        let ledger = self.accounts.ledger(failure.device);
        failure.moment = ledger.now(self.locator.steps.tick(), location.stack);
        failure.capacity = failure.capacity.or(ledger.memory.capacity);
        self.accounts.describe_failure(failure.device);
        self.pending.add_census(self.failures.add(failure));
    }
}
