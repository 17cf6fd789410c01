//! What is allocated on each device, and by which stack.

mod history;
mod ledger;
mod outside;
mod pinned;
mod profiler;
mod segments;

pub use ledger::{Ledger, When};
use outside::Outside;
use pinned::Pinned;
use rustc_hash::{FxHashMap, FxHashSet};
pub use segments::DriverCall;
use segments::Segments;
use whyoom_evidence::{Allocator, Bytes, Device, Memory, StackId, Step};
use whyoom_steps::Ended;

/// A block that an allocator has just handed out.
#[derive(Clone, Copy)]
pub struct Allocation {
    pub device: Device,
    pub address: usize,
    pub size: Bytes,
    pub kind: BlockKind,
}

#[derive(Clone, Copy, PartialEq)]
pub enum BlockKind {
    Tensor,
    /// Shared memory or a file, rather than heap.
    Mapping,
    BlasWorkspace,
    DnnWorkspace,
}

/// One of the CUDA allocator's segments, with the blocks in use, from before the recording began.
pub struct OldSegment {
    pub card: u8,
    pub address: usize,
    pub size: Bytes,
    /// The address and size of each.
    pub blocks: Vec<(usize, Bytes)>,
}

pub struct Accounts {
    /// The CPU's comes first.
    pub ledgers: Vec<Ledger>,
    pub segments: Segments,
    pub outside: Outside,
    pub pinned: Pinned,
    /// The device and address of each block that will be freed by some other word, or with no device named.
    pub handles: FxHashMap<usize, (Device, usize)>,
    /// For each card, the latest tick in which a stream was made, how many had one, and the latest stack.
    new_streams: FxHashMap<Device, (Step, u64, StackId)>,
    pub allocations: u64,
    /// The step at whose end the segments are next described.
    next_layout: Step,
    /// The same, if any has come or gone.
    next_change: Step,
    /// The last step before the trial under way.
    trial: Option<Step>,
}

impl Default for Accounts {
    fn default() -> Self {
        Accounts {
            ledgers: vec![Ledger::new(Device::Cpu)],
            segments: Segments::default(),
            outside: Outside::default(),
            pinned: Pinned::default(),
            handles: FxHashMap::default(),
            new_streams: FxHashMap::default(),
            allocations: 0,
            next_layout: 1,
            trial: None,
            next_change: 1,
        }
    }
}

impl Accounts {
    #[inline(always)]
    pub fn ledger(&mut self, device: Device) -> &mut Ledger {
        if device == Device::Cpu {
            return &mut self.ledgers[0];
        }
        match self.ledgers.iter().position(|ledger| ledger.memory.device == device) {
            Some(index) => &mut self.ledgers[index],
            None => self.open_ledger(device),
        }
    }

    #[cold]
    fn open_ledger(&mut self, device: Device) -> &mut Ledger {
        let ledger = self.ledgers.push_mut(Ledger::new(device));
        self.trial.into_iter().for_each(|step| ledger.begin_trial(step));
        ledger
    }

    pub fn make_workspace(&mut self, address: usize, mut stack_for: impl FnMut(StackId) -> Option<StackId>) {
        for ledger in self.ledgers.iter_mut().filter(|ledger| ledger.memory.device.is_card()) {
            ledger.make_workspace(address, self.allocations, &mut stack_for);
        }
    }

    pub fn cpu(&self) -> &Ledger {
        &self.ledgers[0]
    }

    /// Returns the ledger that took it.
    #[inline(always)]
    pub fn allocate(
        &mut self,
        block: Allocation,
        stack: StackId,
        module: usize,
        step: Step,
        phase: u32,
    ) -> &Ledger {
        self.allocations += 1;
        if block.device != Device::Cpu {
            self.segments.allocate(block.address, block.size, block.device, stack);
        }
        let when = When { step, phase, order: self.allocations };
        let ledger = self.ledger(block.device);
        ledger.allocate(block.address, block.size, stack, module, block.kind, when);
        ledger
    }

    /// Takes in what the CUDA allocator had already, without which a failure could not be told from
    /// fragmentation.
    pub fn inherit(&mut self, segment: &OldSegment) {
        let device = Device::Cuda(segment.card);
        self.segments.inherit(segment.address, segment.size, device);
        for &(address, size) in &segment.blocks {
            self.ledger(device).allocate(address, size, StackId(0), 0, BlockKind::Tensor, When::default());
            self.segments.allocate(address, size, device, StackId(0));
        }
        let ledger = self.ledger(device);
        ledger.set_reserved(ledger.memory.peak_reserved.unwrap_or(0) + segment.size);
    }

    pub fn end_step(&mut self, Ended { tick, loop_index, epoch }: Ended) {
        self.ledgers.iter_mut().for_each(|ledger| ledger.end_step(tick, loop_index, epoch));
        if tick >= self.next_layout {
            self.next_layout = tick + tick.div_ceil(4);
            self.describe_segments();
            self.segments.next_window();
        } else if self.segments.have_changed && tick >= self.next_change {
            self.next_change = tick + tick.div_ceil(32);
            self.describe_segments();
        }
    }

    pub fn begin_trial(&mut self, last_step: Step) {
        self.trial = Some(last_step);
        self.ledgers.iter_mut().for_each(|ledger| ledger.begin_trial(last_step));
    }

    /// Forgets the steps so far: they were start-up.
    pub fn restart(&mut self) {
        self.ledgers.iter_mut().for_each(Ledger::restart);
        self.outside.restart();
        (self.next_layout, self.next_change) = (1, 1);
    }

    #[cold]
    pub fn describe_segments(&mut self) {
        self.segments.have_changed = false;
        for ledger in &mut self.ledgers {
            ledger.memory.segments = self.segments.layout(ledger);
            // The program can switch them on while it runs.
            if self.segments.are_expandable(ledger.memory.device) {
                ledger.memory.allocator = Allocator::Expandable;
            }
        }
    }

    /// Describes the segments as they are when an allocation on `device` has just failed.
    #[cold]
    pub fn describe_failure(&mut self, device: Device) {
        for ledger in self.ledgers.iter().filter(|ledger| ledger.memory.device == device && device.is_card())
        {
            self.segments.note_failure(ledger);
        }
        self.describe_segments();
    }

    pub fn note_stream(&mut self, device: Device, tick: Step, stack: StackId) {
        let latest = self.new_streams.entry(device).or_insert((tick, 1, stack));
        *latest = (tick, latest.1 + u64::from(latest.0 != tick), stack);
    }

    pub fn live_bytes(&self) -> Bytes {
        self.ledgers.iter().map(|ledger| ledger.live).sum()
    }

    pub fn live_blocks(&self) -> u64 {
        self.ledgers.iter().map(|ledger| ledger.blocks.len() as u64).sum()
    }

    /// Whether any device holds more now than it did at the end of `step`.
    pub fn has_grown_since(&self, step: Step) -> bool {
        let has_grown = |ledger: &Ledger| {
            ledger.memory.timeline.iter().any(|span| span.step == step && span.floor < ledger.live)
        };
        self.ledgers.iter().any(has_grown)
    }

    /// The stacks that hold more now than they did at the end of `step`.
    pub fn grown_stacks(&self, step: Step) -> FxHashSet<(Device, StackId)> {
        let grown = self.ledgers.iter().flat_map(|ledger| {
            ledger
                .growth_since(step)
                .filter(|(_, bytes)| *bytes > 0)
                .map(|(stack, _)| (ledger.memory.device, stack))
        });
        grown.collect()
    }

    pub fn snapshot(&self, now: Ended) -> Vec<Memory> {
        let mut memories: Vec<Memory> =
            self.ledgers.iter().map(|ledger| ledger.snapshot(now.tick, now.loop_index, now.epoch)).collect();
        for memory in &mut memories {
            self.outside.write_to(memory);
            memory.new_streams =
                self.new_streams.get(&memory.device).map(|&(_, ticks, stack)| (ticks, stack));
        }
        // Cards come last, whatever was used first.
        memories.sort_by_key(|memory| memory.device.is_card());
        memories
    }
}
