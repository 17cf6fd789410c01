//! One device's history, played again to see what was live at each step. A history has sizes as they
//! were requested, before the allocator's rounding, and it may begin in the middle of a run.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use whyoom_evidence::{
    Allocator, Block, Bytes, Device, Memory, Moment, OutOfMemory, Segment, Share, Site, Span, StackId, Step,
    StepProfile, TallStep,
};

use super::layout::{Action, DeviceState, Event};
use super::steps::Start;

/// Enough to draw, whatever the length of the history.
const MOST_SPANS: usize = 2048;
/// Enough to see how often a spike recurs.
const MOST_TALL_STEPS: usize = 32;
/// The steps over which a segment's recent use is taken.
const RECENT_STEPS: usize = 8;

/// A live allocation. One from before the history has no event, and no stack unless it is still live.
#[derive(Clone, Copy)]
struct Live {
    size: Bytes,
    stack: StackId,
    event: Option<usize>,
}

#[derive(Clone, Default)]
struct Heap {
    live: FxHashMap<u64, Live>,
    allocated: Bytes,
    reserved: Bytes,
}

impl Heap {
    /// What was live when the history began: what it frees or leaves without having allocated it.
    fn at_start(device: &DeviceState) -> Heap {
        let mut heap = Heap::default();
        for segment in &device.segments {
            heap.reserved = heap.reserved.saturating_add(segment.size);
            for block in &segment.blocks {
                let live = Live { size: block.requested, stack: block.stack, event: None };
                heap.live.insert(segment.address.wrapping_add(block.offset), live);
            }
        }
        for event in device.events.iter().rev() {
            match event.action {
                Action::Allocate => drop(heap.live.remove(&event.address)),
                Action::Free => {
                    heap.live
                        .insert(event.address, Live { size: event.size, stack: StackId(0), event: None });
                }
                Action::Reserve => heap.reserved = heap.reserved.saturating_sub(event.size),
                Action::Release => heap.reserved = heap.reserved.saturating_add(event.size),
                Action::OutOfMemory => {}
            }
        }
        heap.allocated = heap.live.values().map(|live| live.size).sum();
        heap
    }

    /// Gives what the event freed.
    fn apply(&mut self, index: usize, event: &Event) -> Option<Live> {
        let mut freed = None;
        match event.action {
            Action::Allocate => {
                freed = self
                    .live
                    .insert(event.address, Live { size: event.size, stack: event.stack, event: Some(index) });
                self.allocated += event.size;
            }
            Action::Free => freed = self.live.remove(&event.address),
            Action::Reserve => self.reserved = self.reserved.saturating_add(event.size),
            Action::Release => self.reserved = self.reserved.saturating_sub(event.size),
            Action::OutOfMemory => {}
        }
        self.allocated -= freed.map_or(0, |live| live.size);
        freed
    }

    /// What is live once the first `end` events have happened.
    fn moment(mut self, events: &[Event], end: usize, starts: &[Start]) -> Moment {
        for (index, event) in events[..end].iter().enumerate() {
            self.apply(index, event);
        }
        let step = starts.partition_point(|start| start.event < end);
        let step_began = starts[..step].last().map_or(0, |start| start.event);
        let mut shares = BTreeMap::new();
        for live in self.live.values() {
            let share = shares.entry(live.stack).or_insert(Share { stack: live.stack, bytes: 0, carried: 0 });
            share.bytes += live.size;
            share.carried += if live.event < Some(step_began) { live.size } else { 0 };
        }
        let mut shares: Vec<Share> = shares.into_values().collect();
        shares.sort_by_key(|share| std::cmp::Reverse(share.bytes));
        let stack = events[..end].last().map_or(StackId(0), |event| event.stack);
        Moment { step: step as Step, bytes: self.allocated, stack, shares, modules: Vec::new() }
    }
}

/// The step in which the first `end` events have happened, from the inside.
fn profile(mut heap: Heap, events: &[Event], end: usize, starts: &[Start]) -> Option<StepProfile> {
    let step = starts.partition_point(|start| start.event < end);
    let (from, to) = (starts[..step].last()?.event, starts.get(step).map_or(events.len(), |next| next.event));
    events[..from].iter().enumerate().for_each(|(index, event)| _ = heap.apply(index, event));
    let mut start: BTreeMap<StackId, Bytes> = BTreeMap::new();
    heap.live.values().for_each(|live| *start.entry(live.stack).or_default() += live.size);
    let mut profile =
        StepProfile { step: step as Step, start: start.into_iter().collect(), ..StepProfile::default() };
    for (index, event) in events.iter().enumerate().take(to).skip(from) {
        if let Some(freed) = heap.apply(index, event) {
            profile.push(freed.stack, 0_i64.saturating_sub_unsigned(freed.size), heap.allocated);
        }
        if matches!(event.action, Action::Allocate) {
            profile.push(event.stack, 0_i64.saturating_add_unsigned(event.size), heap.allocated);
        }
    }
    Some(profile)
}

/// Each stack's allocations.
#[derive(Default)]
struct Sites {
    /// Each with its live bytes, and the event at which it first allocated.
    all: FxHashMap<StackId, (Site, Bytes, usize)>,
    touched: Vec<StackId>,
}

impl Sites {
    fn touch(&mut self, stack: StackId) -> &mut (Site, Bytes, usize) {
        self.touched.push(stack);
        self.all.entry(stack).or_insert_with(|| (Site { stack, ..Site::default() }, 0, 0))
    }

    fn allocate(&mut self, event: &Event, order: usize, step: Step, phase: u32) {
        let (site, live, first) = self.touch(event.stack);
        *live += event.size;
        if site.allocations == 0 {
            (site.first_step, *first) = (step, order);
        }
        site.active_steps += u64::from(site.allocations == 0 || site.last_step != step);
        site.allocations += 1;
        site.total = site.total.saturating_add(event.size);
        (site.last_step, site.phase) = (step, phase);
        if event.size > site.largest {
            (site.largest, site.largest_step, site.largest_order) = (event.size, step, order as u64);
        }
    }

    fn end_step(&mut self, step: Step) {
        for stack in self.touched.drain(..) {
            if let Some((site, live, _)) = self.all.get_mut(&stack) {
                site.live.push(step, *live);
            }
        }
    }
}

pub fn replay(name: Device, device: &DeviceState, starts: &[Start]) -> (Memory, Option<OutOfMemory>) {
    let (events, first) = (&device.events[..], Heap::at_start(device));
    let mut memory = at_the_end(name, device);
    let (mut heap, mut sites) = (first.clone(), Sites::default());
    first.live.values().for_each(|live| sites.touch(live.stack).1 += live.size);

    let mut steps: Vec<(TallStep, Bytes)> = Vec::new();
    let (mut peak_reserved, mut summit, mut failures) = (heap.reserved, (0, 0), Vec::new());
    let startup = Start { event: 0, phase: 0, epoch: 0 };
    for (place, start) in [startup].iter().chain(starts).enumerate() {
        let (step, end) = (place as Step, starts.get(place).map_or(events.len(), |next| next.event));
        let (before, mut peak) = (heap.allocated, (heap.allocated, start.event));
        for (order, event) in events.iter().enumerate().take(end).skip(start.event) {
            if let Some(freed) = heap.apply(order, event) {
                sites.touch(freed.stack).1 -= freed.size;
            }
            match event.action {
                Action::Allocate => sites.allocate(event, order, step, start.phase),
                Action::OutOfMemory => failures.push((order, heap.reserved)),
                _ => {}
            }
            if heap.allocated > peak.0 {
                peak = (heap.allocated, order + 1);
            }
            peak_reserved = peak_reserved.max(heap.reserved);
            note_level(&mut memory.history, order, events.len(), &heap);
        }
        // The snapshot cuts its last step off at some other point of the loop, whose level is no floor.
        let whole = place < starts.len() || place == 0;
        if whole {
            sites.end_step(step);
        }
        if place <= 1 || peak.0 > summit.0 {
            summit = peak;
        }
        let after = if whole { heap.allocated } else { before };
        let tall = TallStep {
            step,
            epoch: start.epoch,
            phase: start.phase,
            before,
            peak: peak.0,
            workspaces: 0,
            after,
        };
        steps.push((tall, heap.reserved));
    }

    if !events.is_empty() {
        memory.startup_peak = steps[0].0.peak;
        memory.peak_requested = Some(summit.0.max(memory.startup_peak));
        memory.peak_reserved = Some(peak_reserved);
    }
    summarise(&steps[1..], &mut memory);
    let mut sites: Vec<_> = sites.all.into_values().collect();
    sites.sort_by_key(|(site, _, first)| (*first, site.stack));
    memory.sites = sites.into_iter().map(|(site, ..)| site).collect();
    memory.summit = Some(first.clone().moment(events, summit.1, starts));
    memory.profile = profile(first.clone(), events, summit.1, starts);
    let recent = starts.len().checked_sub(RECENT_STEPS).map_or(0, |place| starts[place].event);
    note_recent_use(device, recent, &mut memory.segments);

    // Each pinned block is a segment, whose rest is only rounding.
    if !name.is_card() {
        memory.segments.clear();
    }

    let oom = failures.last().map(|&(order, reserved)| OutOfMemory {
        device: memory.device,
        requested: events[order].size,
        capacity: None,
        free: Some(events[order].address),
        reserved: Some(reserved),
        moment: first.moment(events, order + 1, starts),
        times: failures.len() as u64,
    });
    (memory, oom)
}

/// What the segments say, which needs no history.
fn at_the_end(name: Device, device: &DeviceState) -> Memory {
    let mut pools = BTreeMap::from([((0, 0), 0)]);
    let segments: Vec<Segment> = (device.segments.iter())
        .map(|segment| {
            let blocks =
                segment.blocks.iter().map(|b| Block { offset: b.offset, size: b.size, stack: b.stack });
            let next = pools.len() as u32;
            Segment {
                size: segment.size,
                opened_by: segment.stack,
                recent_peak: 0,
                blocks: blocks.collect(),
                stream: segment.stream,
                pool: *pools.entry(segment.pool).or_insert(next),
            }
        })
        .collect();
    Memory {
        device: name,
        allocator: match device.segments.iter().any(|segment| segment.is_expandable) {
            true => Allocator::Expandable,
            false => Allocator::Caching,
        },
        last: segments.iter().map(Segment::used).sum(),
        last_reserved: Some(segments.iter().map(|segment| segment.size).sum()),
        segments,
        ..Memory::default()
    }
}

/// Adds the level after one of `total` events to a history of bounded length.
fn note_level(history: &mut Vec<Span>, order: usize, total: usize, heap: &Heap) {
    let (step, level, reserved) = (order as Step + 1, heap.allocated, heap.reserved);
    match history.get_mut(order / total.div_ceil(MOST_SPANS)) {
        Some(span) => {
            *span = Span { step, floor: span.floor.min(level), peak: span.peak.max(level), reserved, ..*span }
        }
        None => history.push(Span { step, floor: level, peak: level, reserved, ..Span::default() }),
    }
}

/// Fills in the timeline, the usual rise and the tall steps from every step and what it left reserved.
fn summarise(steps: &[(TallStep, Bytes)], memory: &mut Memory) {
    for neighbours in steps.chunks(steps.len().div_ceil(MOST_SPANS).max(1)) {
        let (TallStep { step, epoch, phase, after, .. }, reserved) = neighbours[neighbours.len() - 1];
        let peak = neighbours.iter().map(|(step, _)| step.peak).max().unwrap_or(0);
        memory.timeline.push(Span { step, epoch, phase, floor: after, peak, reserved });
    }
    let mut steps: Vec<TallStep> = steps.iter().map(|(step, _)| *step).collect();
    steps.sort_by_key(|step| (step.phase, step.rise()));
    let phases = steps.chunk_by(|a, b| a.phase == b.phase);
    memory.usual_rise = phases.map(|phase| phase[(phase.len() - 1) / 2].rise()).collect();
    steps.sort_by_key(|step| (std::cmp::Reverse(step.rise()), step.step));
    steps.truncate(MOST_TALL_STEPS);
    steps.sort_by_key(|step| step.step);
    memory.tall_steps = steps;
}

/// Works back from the end to event `since`, to find the most that each segment had in use.
fn note_recent_use(device: &DeviceState, since: usize, segments: &mut [Segment]) {
    let by_address: BTreeMap<u64, usize> = device.segments.iter().map(|raw| raw.address).zip(0..).collect();
    let mut used: Vec<Bytes> = segments.iter().map(Segment::used).collect();
    for (segment, raw) in segments.iter_mut().zip(&device.segments) {
        segment.recent_peak = segment.used() + raw.awaited;
    }
    for event in device.events[since..].iter().rev() {
        let Some((&address, &index)) = by_address.range(..=event.address).next_back() else { continue };
        let segment = &mut segments[index];
        match event.action {
            _ if event.address - address >= segment.size => {}
            Action::Allocate => used[index] = used[index].saturating_sub(event.size),
            Action::Free => used[index] = (used[index] + event.size).min(segment.size),
            _ => {}
        }
        segment.recent_peak = segment.recent_peak.max(used[index]);
    }
}
