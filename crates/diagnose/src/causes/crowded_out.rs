//! `crowded-out`: the program would have fitted the card, but a limit or another process took the room.

use whyoom_evidence::units::{GIB, MIB};
use whyoom_evidence::{Bytes, Device, Memory, OutOfMemory};
use whyoom_knowledge::frameworks::errors::Sign;
use whyoom_knowledge::frameworks::usage::calls;

use crate::context::Context;
use crate::thresholds::{share, total};
use crate::{Finding, Line, When, card, oom};

/// A context and its libraries take up to about this much; more on the card is somebody else's.
const CONTEXT: Bytes = 3 * GIB / 2;
/// The allocator rounds a request up to a segment, of 20 MiB at most for a small one.
const ROUNDING: Bytes = 32 * MIB;
/// Other processes are the reason if they have this part of the card.
const OTHERS_SHARE: f64 = 0.1;

#[derive(Clone, Debug, PartialEq)]
pub struct CrowdedOut {
    pub when: When,
    /// `None` if it was the driver or a library that asked, and not PyTorch's allocator.
    pub requested: Option<Bytes>,
    /// The line that asked. It is the blamed one, unless the source shows where a limit is set.
    pub asked_at: Option<Line>,
    pub by: By,
    /// What NVML says that other processes had of the card.
    pub neighbours: Option<Bytes>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum By {
    Limit {
        free: Bytes,
    },
    Others {
        used: Bytes,
        capacity: Bytes,
    },
    /// PyTorch itself, which gives back its cache only for its own sake. `tensors` is their peak in the steps.
    Allocator {
        reserved: Bytes,
        tensors: Bytes,
        capacity: Bytes,
    },
}

pub(crate) fn at_failure(cx: &Context, memory: &Memory, oom: &OutOfMemory, when: &When) -> Option<Finding> {
    let (capacity, free, reserved) = (oom.capacity?, oom.free?, oom.reserved?);
    let context = cx.run.job.simulation.as_ref().map_or(CONTEXT, |simulation| simulation.allowance);
    let used = capacity.saturating_sub(total([free, reserved]));
    let would_fit = total([oom.moment.bytes, oom.requested, context]) <= capacity;
    let (by, bytes, limit) = if free >= oom.requested.saturating_add(ROUNDING) {
        (By::Limit { free }, free, cx.program.calls(&[calls::MEMORY_LIMIT]).into_iter().next())
    } else if share(used.saturating_sub(context), capacity) >= OTHERS_SHARE && would_fit {
        (By::Others { used, capacity }, used, None)
    } else {
        return None;
    };
    let asking = oom::asking_line(cx, oom);
    let asked_at = asking.as_ref().map(|blame| blame.line.clone());
    Some(Finding {
        bytes: Some(bytes),
        allocated_at: cx.line_of(oom.moment.stack),
        blame: limit.map(|spot| cx.blame_spot(&spot)).or(asking),
        ..cx.finding(
            CrowdedOut {
                when: when.clone(),
                requested: Some(oom.requested),
                asked_at,
                by,
                neighbours: card::neighbours(cx, memory),
            },
            oom.device,
        )
    })
}

/// The finding for a program that ended because CUDA or one of its libraries got no memory on a card that was seen to be
/// full. The same words are said when pinning fails.
pub(crate) fn outside_allocator(cx: &Context) -> Option<Finding> {
    let error = cx.process.exception.as_ref().filter(|error| Sign::CardFull.is_in(error))?;
    let cards: Vec<&Memory> = cx.process.memories.iter().filter(|memory| memory.device.is_card()).collect();
    let of_own = |memory: &&Memory| {
        let reserved = memory.last_reserved.max(memory.peak_reserved.filter(|_| cx.process.steps <= 1))?;
        let outside = memory.outside.last().map(|sample| sample.1).max(card::neighbours(cx, memory))?;
        Some((
            memory.device,
            reserved,
            memory.summit.as_ref().map_or(memory.last, |summit| summit.bytes),
            outside,
            memory.capacity?,
        ))
    };
    // With no context, it is not known which card the program wanted, unless all are as full.
    let emptiest = cx.run.job.cards.iter().max_by_key(|card| card.total.saturating_sub(card.used));
    let at_start = emptiest
        .filter(|card| cards.is_empty() && card.total > 0)
        .map(|card| (Device::Cuda(0), 0, 0, card.used, card.total));
    let (device, reserved, tensors, used, capacity) = (cards.iter().filter_map(of_own).chain(at_start))
        .find(|&(_, reserved, _, outside, capacity)| total([reserved, outside, CONTEXT]) >= capacity)?;
    let (by, bytes) = match share(used.saturating_sub(CONTEXT), capacity) >= OTHERS_SHARE {
        true => (By::Others { used, capacity }, used),
        false => (By::Allocator { reserved, tensors, capacity }, reserved),
    };
    let memory = cards.iter().find(|memory| memory.device == device);
    let neighbours = memory.map_or(Some(used), |memory| card::neighbours(cx, memory));
    let frame = error.traceback.iter().rfind(|frame| frame.user);
    let when = When { step: cx.process.steps, pass: 0, counter: None };
    Some(Finding {
        bytes: Some(bytes),
        blame: frame.map(|frame| cx.blame_frame(frame)),
        ..cx.finding(CrowdedOut { when, requested: None, asked_at: None, by, neighbours }, device)
    })
}
