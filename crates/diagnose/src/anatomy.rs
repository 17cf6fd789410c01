//! A memory in detail, for drawing: one step from the inside, and the whole of the peak by line and module.

use std::collections::{BTreeMap, HashMap};

use whyoom_evidence::{Bytes, Frame, Memory, Moment, StackId, Step, StepProfile};
use whyoom_knowledge::{Activity, ownership};

use crate::context::Context;
use crate::peak::Breakdown;
use crate::thresholds::total;
use crate::{Call, Location, Role};

/// Smaller stacks than the largest so many would be slivers.
const MOST_STACKS: usize = 200;
/// Of a deeper stack, the outermost frames are only a launcher's.
const MOST_CALLS: usize = 24;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Anatomy {
    pub step: Step,
    /// How many allocations and frees that step had.
    pub events: u64,
    /// In their order.
    pub instants: Vec<Instant>,
    /// What the peak's moment held.
    pub peak: Bytes,
    /// Its stacks, each with its outermost call first.
    pub stacks: Vec<(Vec<Call>, Bytes)>,
    /// What each module had made of it, without its submodules.
    pub modules: Vec<(String, Bytes)>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Instant {
    /// What the latest allocation was a part of, and its line.
    pub activity: Option<Activity>,
    pub at: Option<Location>,
    pub parts: Vec<(Role, Bytes)>,
    /// The most that was live since the instant before.
    pub high: Bytes,
}

pub(crate) fn of(cx: &Context, memory: &Memory, peak: &Moment) -> Anatomy {
    let mut shares = peak.shares.clone();
    shares.sort_by_key(|share| std::cmp::Reverse(share.bytes));
    let stacks = shares.iter().take(MOST_STACKS).map(|share| (calls(cx, share.stack), share.bytes));
    let names: HashMap<u64, &String> = cx
        .censuses
        .iter()
        .flat_map(|census| &census.modules)
        .map(|(address, path)| (*address, path))
        .collect();
    let named = |(address, bytes): &(u64, Bytes)| {
        Some((names.get(address)?.rsplit("(): ").next()?.to_owned(), *bytes))
    };
    let profile = memory.profile.as_ref();
    Anatomy {
        step: profile.map_or(0, |profile| profile.step),
        events: profile.map_or(0, |profile| profile.events),
        instants: profile.map(|profile| instants(cx, memory, peak, profile)).unwrap_or_default(),
        peak: peak.bytes,
        stacks: stacks.collect(),
        modules: peak.modules.iter().filter_map(named).collect(),
    }
}

/// Of torch's own frames only the innermost is kept, which names the operation.
fn calls(cx: &Context, stack: StackId) -> Vec<Call> {
    let frames = cx.process.stacks.frames(stack).enumerate();
    let telling =
        frames.filter(|(depth, frame)| *depth == 0 || frame.user || !ownership::is_torch(&frame.file));
    let call = |frame: &Frame| {
        let mut at = cx.location(frame);
        if let Some((_, inside)) = at.file.rsplit_once("-packages/").filter(|_| !frame.user) {
            at.file = inside.to_owned();
        }
        Call { at, function: frame.function.clone(), user: frame.user }
    };
    let mut calls: Vec<Call> = telling.take(MOST_CALLS).map(|(_, frame)| call(frame)).collect();
    calls.reverse();
    calls
}

/// One stack's memory as the step goes on.
#[derive(Default)]
struct Level {
    live: Bytes,
    lowest: Bytes,
}

impl Level {
    fn change(&mut self, change: i64) {
        self.live = self.live.saturating_add_signed(change);
        self.lowest = self.lowest.min(self.live);
    }
}

fn instants(cx: &Context, memory: &Memory, peak: &Moment, profile: &StepProfile) -> Vec<Instant> {
    let slices = || profile.slices.iter().take(StepProfile::MOST_SLICES);
    let at_start = || -> HashMap<StackId, Level> {
        let level = |&(stack, live)| (stack, Level { live, lowest: live });
        profile.start.iter().map(level).collect()
    };
    let mut ranges = at_start();
    for &(stack, change) in slices().flat_map(|slice| &slice.changes) {
        ranges.entry(stack).or_default().change(change);
    }

    // For each stack: its role, its parameters, and what it keeps from earlier steps.
    let breakdown = Breakdown::of(cx, memory, peak);
    let split = |(&stack, range): (&StackId, &Level)| {
        let role = breakdown.role_of(cx, memory.device, stack);
        let site = cx.site(memory.device, stack);
        let is_piled = matches!(role, Role::Inputs | Role::Activations)
            && site.is_some_and(|site| range.lowest / 2 > site.each_step());
        (stack, (role, breakdown.parameters_of(stack), if is_piled { range.lowest } else { 0 }))
    };
    let splits: HashMap<_, _> = ranges.iter().map(split).collect();

    let mut levels = at_start();
    let instant = |slice: &whyoom_evidence::Slice| {
        slice.changes.iter().for_each(|&(stack, change)| levels.entry(stack).or_default().change(change));
        let mut parts: BTreeMap<Role, Bytes> = BTreeMap::new();
        for (stack, level) in &levels {
            let (role, parameters, kept) = splits[stack];
            let parameters = parameters.min(level.live);
            let kept = kept.min(level.live - parameters);
            let rest = level.live - parameters - kept;
            for (role, bytes) in [(Role::Parameters, parameters), (Role::Other, kept), (role, rest)] {
                parts.entry(role).and_modify(|sum| *sum = total([*sum, bytes])).or_insert(bytes);
            }
        }
        Instant {
            activity: activity(cx, slice.stack),
            at: cx.frame_of(slice.stack).map(|frame| cx.location(frame)),
            parts: parts.into_iter().filter(|&(_, bytes)| bytes > 0).collect(),
            high: slice.high,
        }
    };
    slices().map(instant).collect()
}

/// A checkpointed block runs its forward pass inside the backward pass, a closure runs both inside the
/// optimizer's step, and a dataset's transforms are modules too.
fn activity(cx: &Context, stack: StackId) -> Option<Activity> {
    let all: Vec<Activity> = cx.process.stacks.frames(stack).filter_map(Activity::of).collect();
    let ranked = [Activity::Backward, Activity::NextBatch, Activity::Forward, Activity::OptimizerStep];
    ranked.into_iter().find(|activity| all.contains(activity))
}
