//! The accounts of one device: what each stack has live, now, at the end of each step and at the
//! peak. Every allocation and free costs the same small amount, however many stacks there are.

use std::hint::cold_path;

use rustc_hash::FxHashMap;
use whyoom_evidence::{Bytes, Device, Memory, Moment, Share, Site, Span, StackId, Step, TallStep, Trial};

use super::BlockKind;
use super::history::History;
use super::profiler::Profiler;

const MOST_TRIALS: usize = 1024;
/// A program that builds a module in every step must not make this grow for ever.
const MOST_MODULES: usize = 16_384;

/// A live block.
#[derive(Clone, Copy)]
pub struct Block {
    pub size: Bytes,
    site: u32,
    module: u32,
    /// The ledger's `clock` when it was allocated.
    born: u32,
}

/// When something happens.
#[derive(Clone, Copy, Default)]
pub struct When {
    pub step: Step,
    pub phase: u32,
    /// How many allocations the process has made.
    pub order: u64,
}

/// Live bytes, and what they were at the latest peak. That value is saved only when they first
/// change after the peak, so a new peak costs nothing.
#[derive(Clone, Copy, Default)]
struct Balance {
    live: Bytes,
    /// The part of `live` that was allocated while the clock was `clock`.
    fresh: Bytes,
    clock: u32,
    peak_number: u64,
    at_peak: (Bytes, Bytes),
}

#[derive(Clone, Copy, Default)]
struct Summit {
    number: u64,
    clock: u32,
    step: Step,
    bytes: Bytes,
    stack: StackId,
}

impl Balance {
    /// Live and carried bytes, as they would be seen at `clock`.
    fn seen_at(&self, clock: u32) -> (Bytes, Bytes) {
        (self.live, self.live - if self.clock == clock { self.fresh } else { 0 })
    }

    fn at(&self, summit: &Summit) -> (Bytes, Bytes) {
        if self.peak_number == summit.number { self.at_peak } else { self.seen_at(summit.clock) }
    }

    #[inline]
    fn before_change(&mut self, summit: &Summit, clock: u32) {
        (self.at_peak, self.peak_number) = (self.at(summit), summit.number);
        if self.clock != clock {
            (self.clock, self.fresh) = (clock, 0);
        }
    }
}

#[derive(Default)]
struct Account {
    balance: Balance,
    /// The clock when it was last put on the list of changed accounts.
    listed: u32,
    is_workspace: bool,
    site: Site,
    /// The site's `largest`, with its step and order, before the latest block that was larger.
    largest_before: (Bytes, Step, u64),
}

#[derive(Default)]
pub struct Ledger {
    pub blocks: FxHashMap<usize, Block>,
    pub live: Bytes,
    pub mapped: Bytes,
    /// Live at the end of the last step.
    pub floor: Bytes,
    pub history: History,
    /// Everything but the sites, the summit and the usual rises is kept up to date in here.
    pub memory: Memory,
    reserved: Bytes,
    accounts: Vec<Account>,
    /// For each stack, 1 + the index of its account.
    account_of: Vec<u32>,
    changed: Vec<u32>,
    modules: Vec<(usize, Balance)>,
    module_index: FxHashMap<usize, u32>,
    /// Counts the ends of steps, through restarts.
    clock: u32,
    peak: Bytes,
    step_peak: Bytes,
    /// The part of `live` that is workspaces, and the most that the rest has been in this step before a free. That
    /// is late enough to know a block for a workspace.
    workspaces: Bytes,
    tensors_peak: Bytes,
    summit: Summit,
    profiler: Profiler,
    /// The trial under way. A step's end is seen only at the next step, so a trial begins within one:
    /// `step_peak` starts afresh there, and what it was is kept here.
    trial: Option<Trial>,
    peak_before_trial: Bytes,
}

impl Ledger {
    pub fn new(device: Device) -> Self {
        let memory = Memory { device, ..Memory::default() };
        Ledger { memory, clock: 1, modules: vec![Default::default()], ..Ledger::default() }
    }

    #[inline(always)]
    pub fn allocate(
        &mut self,
        address: usize,
        size: Bytes,
        stack: StackId,
        module: usize,
        kind: BlockKind,
        when: When,
    ) {
        // This table alone can outgrow the spare memory. The recording has stopped if it cannot grow.
        if self.blocks.try_reserve(1).is_err() {
            return;
        }
        let site = self.account(stack, kind, when.step);
        let module = if module == 0 { 0 } else { self.module_index(module) };
        if let Some(missed) = self.blocks.insert(address, Block { size, site, module, born: self.clock }) {
            cold_path();
            self.release(missed);
        }
        let account = Self::touch(&mut self.accounts, &mut self.changed, site, &self.summit, self.clock);
        account.balance.live += size;
        account.balance.fresh += size;
        self.workspaces += if account.is_workspace { size } else { 0 };
        let site = &mut account.site;
        site.active_steps += u64::from(site.last_step != when.step);
        (site.allocations, site.total) = (site.allocations + 1, site.total + size);
        (site.last_step, site.phase) = (when.step, when.phase);
        if size > site.largest {
            cold_path();
            account.largest_before = (site.largest, site.largest_step, site.largest_order);
            (site.largest, site.largest_step, site.largest_order) = (size, when.step, when.order);
        }
        self.mapped += if site.mapped { size } else { 0 };
        if module != 0 {
            let balance = &mut self.modules[module as usize].1;
            balance.before_change(&self.summit, self.clock);
            balance.live += size;
        }

        self.live += size;
        if self.profiler.current.is_some() {
            self.profiler.note(stack, size as i64, self.live);
        }
        self.step_peak = self.step_peak.max(self.live);
        if self.live > self.summit.bytes {
            cold_path();
            self.peak = self.peak.max(self.live);
            let number = self.summit.number + 1;
            self.summit = Summit { number, clock: self.clock, step: when.step, bytes: self.live, stack };
        }
    }

    /// Moves the latest block, whose `order` that is, to the stack that `stack_for` gives for its own, as if it had been
    /// allocated there.
    pub fn make_workspace(
        &mut self,
        address: usize,
        order: u64,
        stack_for: impl FnOnce(StackId) -> Option<StackId>,
    ) {
        let Some(&block) = self.blocks.get(&address).filter(|block| block.born == self.clock) else { return };
        let Account { is_workspace: false, site, largest_before, .. } =
            &mut self.accounts[block.site as usize]
        else {
            return;
        };
        let (stack, when) = (site.stack, When { step: site.last_step, phase: site.phase, order });
        let Some(new_stack) = stack_for(stack) else { return };
        (site.allocations, site.total) =
            (site.allocations.saturating_sub(1), site.total.saturating_sub(block.size));
        if (site.largest, site.largest_order) == (block.size, order) {
            (site.largest, site.largest_step, site.largest_order) = *largest_before;
        }
        let (tensors_peak, summit) = (self.tensors_peak, self.summit);
        let is_summit = (summit.bytes, summit.stack, summit.clock) == (self.live, stack, self.clock);
        self.free(address);
        self.tensors_peak = tensors_peak;
        // The summit is reached again, with the new shares. Its stack stays the one that asked.
        self.summit.bytes -= Bytes::from(is_summit);
        self.allocate(address, block.size, new_stack, 0, BlockKind::DnnWorkspace, when);
        self.summit.stack = summit.stack;
    }

    /// Returns the block, and whether an earlier step allocated it.
    #[inline(always)]
    pub fn free(&mut self, address: usize) -> Option<(Block, bool)> {
        let block = self.blocks.remove(&address)?;
        self.release(block);
        Some((block, block.born != self.clock))
    }

    pub fn note_freed_by_backward(&mut self, block: &Block) {
        self.accounts[block.site as usize].site.freed_by_backward += block.size;
    }

    #[inline(always)]
    fn release(&mut self, block: Block) {
        self.tensors_peak = self.tensors_peak.max(self.live - self.workspaces);
        let account =
            Self::touch(&mut self.accounts, &mut self.changed, block.site, &self.summit, self.clock);
        account.balance.live -= block.size;
        if block.born == self.clock {
            account.balance.fresh -= block.size;
        }
        self.workspaces -= if account.is_workspace { block.size } else { 0 };
        self.mapped -= if account.site.mapped { block.size } else { 0 };
        if block.module != 0 {
            let balance = &mut self.modules[block.module as usize].1;
            balance.before_change(&self.summit, self.clock);
            balance.live -= block.size;
        }
        self.live -= block.size;
        if self.profiler.current.is_some() {
            self.profiler.note(self.stack_of(&block), -(block.size as i64), self.live);
        }
    }

    #[inline(always)]
    fn touch<'a>(
        accounts: &'a mut [Account],
        changed: &mut Vec<u32>,
        index: u32,
        summit: &Summit,
        clock: u32,
    ) -> &'a mut Account {
        let account = &mut accounts[index as usize];
        account.balance.before_change(summit, clock);
        if std::mem::replace(&mut account.listed, clock) != clock {
            changed.push(index);
        }
        account
    }

    #[inline(always)]
    fn account(&mut self, stack: StackId, kind: BlockKind, step: Step) -> u32 {
        match self.account_of.get(stack.0 as usize) {
            Some(&index @ 1..) => index - 1,
            _ => self.open_account(stack, kind, step),
        }
    }

    #[cold]
    fn open_account(&mut self, stack: StackId, kind: BlockKind, first_step: Step) -> u32 {
        self.accounts.push(Account {
            is_workspace: matches!(kind, BlockKind::BlasWorkspace | BlockKind::DnnWorkspace),
            site: Site { stack, mapped: kind == BlockKind::Mapping, first_step, ..Site::default() },
            ..Account::default()
        });
        self.account_of.resize(self.account_of.len().max(stack.0 as usize + 1), 0);
        self.account_of[stack.0 as usize] = self.accounts.len() as u32;
        self.accounts.len() as u32 - 1
    }

    #[inline]
    fn module_index(&mut self, module: usize) -> u32 {
        match self.module_index.get(&module) {
            Some(&index) => index,
            None => self.add_module(module),
        }
    }

    #[cold]
    fn add_module(&mut self, module: usize) -> u32 {
        if self.modules.len() == MOST_MODULES {
            return 0;
        }
        self.modules.push((module, Balance::default()));
        *self.module_index.entry(module).or_insert(self.modules.len() as u32 - 1)
    }

    pub fn set_reserved(&mut self, reserved: Bytes) {
        self.reserved = reserved;
        self.memory.peak_reserved = self.memory.peak_reserved.max(Some(reserved));
    }

    pub fn stack_of(&self, block: &Block) -> StackId {
        self.accounts[block.site as usize].site.stack
    }

    pub fn is_mapped(&self, block: &Block) -> bool {
        self.accounts[block.site as usize].site.mapped
    }

    /// How much more each stack has live than at the end of `step`.
    pub fn growth_since(&self, step: Step) -> impl Iterator<Item = (StackId, Bytes)> {
        self.accounts
            .iter()
            .map(move |each| (each.site.stack, each.balance.live.saturating_sub(each.site.live.at(step))))
    }

    pub fn module_addresses(&self) -> impl Iterator<Item = usize> {
        self.module_index.keys().copied()
    }

    pub fn begin_trial(&mut self, last_step: Step) {
        let ended = self.trial_so_far(last_step);
        self.memory.trials.extend(ended);
        let next = Trial { steps: (last_step, last_step), start: self.live, peak: self.live };
        self.trial = Some(next).filter(|_| self.memory.trials.len() < MOST_TRIALS);
        self.peak_before_trial =
            self.peak_before_trial.max(std::mem::replace(&mut self.step_peak, self.live));
    }

    fn trial_so_far(&self, step: Step) -> Option<Trial> {
        self.trial.map(|trial| Trial {
            steps: (trial.steps.0, step),
            peak: trial.peak.max(self.step_peak),
            ..trial
        })
    }

    /// Closes `step`; step 0 is start-up.
    pub fn end_step(&mut self, step: Step, phase: u32, epoch: u32) {
        self.trial = self.trial_so_far(step);
        self.step_peak = self.step_peak.max(std::mem::take(&mut self.peak_before_trial));
        for index in self.changed.drain(..) {
            let account = &mut self.accounts[index as usize];
            if account.balance.live != account.site.live.last() {
                account.site.live.push(step, account.balance.live);
            }
        }
        if step == 0 {
            self.memory.startup_peak = self.peak;
            self.summit.bytes = 0;
        } else {
            self.history.add(self.step_so_far(step, phase, epoch), self.reserved, &mut self.memory);
        }
        let live = self.accounts.iter().map(|each| (each.site.stack, each.balance.live));
        self.profiler.end_step(step, self.step_peak.saturating_sub(self.floor), live);
        (self.floor, self.step_peak, self.clock) = (self.live, self.live, self.clock.wrapping_add(1));
        (self.memory.last, self.tensors_peak) = (self.live, 0);
        self.memory.last_reserved = self.memory.peak_reserved.map(|_| self.reserved);
    }

    fn step_so_far(&self, step: Step, phase: u32, epoch: u32) -> TallStep {
        let whole = self.step_peak.max(self.peak_before_trial);
        let peak = (self.tensors_peak + self.workspaces).clamp(self.live, whole.max(self.live));
        TallStep {
            step,
            epoch,
            phase,
            before: self.floor,
            peak,
            workspaces: whole.saturating_sub(peak),
            after: self.live,
        }
    }

    /// Forgets the steps so far: they were start-up.
    pub fn restart(&mut self) {
        self.changed = (0..self.accounts.len() as u32).collect();
        for Account { site, listed, .. } in &mut self.accounts {
            *listed = self.clock;
            let (stack, mapped) = (site.stack, site.mapped);
            *site = Site {
                stack,
                mapped,
                allocations: site.allocations,
                total: site.total,
                largest: site.largest,
                ..Site::default()
            };
        }
        self.memory.timeline.clear();
        self.memory.tall_steps.clear();
        self.profiler = Profiler::default();
        self.memory.trials.iter_mut().chain(&mut self.trial).for_each(|trial| trial.steps = (0, 0));
        self.history = History::default();
    }

    fn moment(
        &self,
        step: Step,
        bytes: Bytes,
        stack: StackId,
        seen: impl Fn(&Balance) -> (Bytes, Bytes),
    ) -> Moment {
        let share = |account: &Account| {
            let (bytes, carried) = seen(&account.balance);
            (bytes > 0).then_some(Share { stack: account.site.stack, bytes, carried })
        };
        let modules = self.modules.iter().map(|(address, balance)| (*address as u64, seen(balance).0));
        let modules = modules.filter(|(_, bytes)| *bytes > 0).collect();
        Moment { step, bytes, stack, shares: self.accounts.iter().filter_map(share).collect(), modules }
    }

    /// What is allocated at this instant.
    pub fn now(&self, step: Step, stack: StackId) -> Moment {
        self.moment(step, self.live, stack, |balance| balance.seen_at(self.clock))
    }

    /// The evidence so far. The step under way has a peak, but its end is not known.
    pub fn snapshot(&self, step: Step, phase: u32, epoch: u32) -> Memory {
        let mut memory = self.memory.clone();
        memory.peak = Some(self.peak);
        if step == 0 {
            (memory.startup_peak, memory.last) = (self.peak, self.live);
        } else {
            let (floor, peak) = (self.floor, self.step_peak.max(self.peak_before_trial));
            memory.timeline.push(Span { step, epoch, phase, floor, peak, reserved: self.reserved });
            memory.tall_steps.push(self.step_so_far(step, phase, epoch));
        }
        memory.sites = self.accounts.iter().map(|account| account.site.clone()).collect();
        let summit = &self.summit;
        let at_summit = || self.moment(summit.step, summit.bytes, summit.stack, |balance| balance.at(summit));
        memory.summit = (summit.bytes > 0).then(at_summit);
        memory.trials.extend(self.trial_so_far(step));
        memory.profile = self.profiler.snapshot();
        memory.usual_rise = self.history.usual_rises();
        memory
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::accounts::history::MOST_SPANS;

    #[test]
    fn a_workspace_leaves_the_stack_that_asked_for_it_and_is_no_rise_of_the_step() {
        let mut ledger = Ledger::new(Device::Cuda(0));
        ledger.end_step(0, 0, 0);
        for (address, size) in [(1, 10), (2, 900)] {
            ledger.allocate(
                address,
                size,
                StackId(1),
                7,
                BlockKind::Tensor,
                When { step: 1, ..When::default() },
            );
        }
        // A trial of several engines hands the same block over again.
        (0..2).for_each(|_| ledger.make_workspace(2, 0, |stack| Some(StackId(stack.0 + 1))));
        ledger.free(2);
        ledger.free(1);
        ledger.end_step(1, 0, 0);
        let Memory { summit: Some(summit), sites, tall_steps, timeline, .. } = ledger.snapshot(2, 0, 0)
        else {
            panic!()
        };
        let shares: Vec<_> = summit.shares.iter().map(|share| (share.stack.0, share.bytes)).collect();
        assert_eq!(
            (summit.bytes, summit.stack, shares, summit.modules),
            (910, StackId(1), vec![(1, 10), (2, 900)], vec![(7, 10)])
        );
        assert_eq!(
            Vec::from_iter(sites.iter().map(|site| (site.largest, site.total))),
            [(10, 10), (900, 900)]
        );
        assert_eq!((tall_steps[0].peak, tall_steps[0].workspaces, timeline[0].peak), (10, 900, 910));
        assert_eq!(ledger.history.tallest_rise, 910, "or each step like it would earn a census");
    }

    #[test]
    fn the_summit_keeps_its_shares_while_the_program_goes_on() {
        let mut ledger = Ledger::new(Device::Cpu);
        let allocate = |ledger: &mut Ledger, address, size, stack, step| {
            ledger.allocate(
                address,
                size,
                StackId(stack),
                0,
                BlockKind::Tensor,
                When { step, ..When::default() },
            );
        };
        allocate(&mut ledger, 1, 500, 1, 0);
        ledger.free(1);
        ledger.end_step(0, 0, 0);
        allocate(&mut ledger, 2, 10, 2, 1);
        ledger.end_step(1, 0, 1);
        allocate(&mut ledger, 3, 10, 2, 2);
        allocate(&mut ledger, 4, 70, 3, 2);
        [2, 4].into_iter().for_each(|address| _ = ledger.free(address));
        ledger.end_step(2, 0, 1);
        allocate(&mut ledger, 5, 5, 3, 3);

        let memory = ledger.snapshot(3, 0, 1);
        assert_eq!((memory.peak, memory.startup_peak), (Some(500), 500));
        let shares: Vec<_> =
            memory.summit.unwrap().shares.iter().map(|s| (s.stack.0, s.bytes, s.carried)).collect();
        assert_eq!(shares, [(2, 20, 10), (3, 70, 0)]);
    }

    #[test]
    fn a_trial_has_its_own_peak_though_it_begins_within_a_step() {
        let mut ledger = Ledger::new(Device::Cpu);
        for (step, size) in [(0, 900), (1, 50)] {
            ledger.begin_trial(step);
            ledger.allocate(10 + step as usize, 7, StackId(1), 0, BlockKind::Tensor, When::default());
            ledger.end_step(step, 0, 1);
            ledger.allocate(1, size, StackId(2), 0, BlockKind::Tensor, When::default());
            ledger.free(1);
        }
        let memory = ledger.snapshot(2, 0, 1);
        let trials: Vec<_> = memory.trials.iter().map(|it| (it.steps, it.start, it.peak)).collect();
        assert_eq!(trials, [((0, 1), 0, 907), ((1, 2), 7, 64)]);
        assert_eq!(Vec::from_iter(memory.timeline.iter().map(|span| span.peak)), [907, 64]);
    }

    #[test]
    fn a_long_run_takes_bounded_space_and_keeps_its_one_tall_step() {
        let mut ledger = Ledger::new(Device::Cpu);
        for step in 0..200_000 {
            let size = if step == 123_456 { 9000 } else { 100 + step % 7 };
            ledger.allocate(1, size, StackId(1), 0, BlockKind::Tensor, When { step, ..When::default() });
            ledger.free(1);
            ledger.end_step(step, 0, 1);
        }
        let memory = ledger.snapshot(200_000, 0, 1);
        assert!(memory.timeline.len() <= MOST_SPANS + 1);
        assert!(memory.tall_steps.iter().any(|tall| (tall.step, tall.rise()) == (123_456, 9000)));
        assert!((100..107).contains(&memory.usual_rise[0]));
    }
}
