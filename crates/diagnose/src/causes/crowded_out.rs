//! `crowded-out`: the program would have fitted the card, but a limit, another process or another library took the room.

use whyoom_evidence::units::{GIB, MIB};
use whyoom_evidence::{Bytes, CardSample, Device, Exception, Memory, OutOfMemory, Process};
use whyoom_knowledge::frameworks::errors::Sign;
use whyoom_knowledge::frameworks::pools::{POOLS, Pool};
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
    /// The libraries in this process that are known to keep memory for themselves, if it may be they.
    pub suspects: Vec<&'static Pool>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum By {
    Limit {
        free: Bytes,
    },
    /// Something outside this process's PyTorch.
    Others {
        used: Bytes,
        capacity: Bytes,
        whose: Whose,
    },
    /// PyTorch itself, which gives back its cache only for its own sake. `tensors` is their peak in the steps.
    Allocator {
        reserved: Bytes,
        tensors: Bytes,
        capacity: Bytes,
    },
}

/// Who has most of that.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Whose {
    Neighbours(Bytes),
    Own,
    Unknown,
}

impl By {
    /// `neighbours` is what other processes had of the card, if that is known.
    fn others(used: Bytes, capacity: Bytes, neighbours: Option<Bytes>) -> By {
        let whose = match neighbours {
            Some(others) if others > used / 2 => Whose::Neighbours(others.min(used)),
            Some(_) => Whose::Own,
            None => Whose::Unknown,
        };
        By::Others { used, capacity, whose }
    }

    fn suspects(self, cx: &Context) -> Vec<&'static Pool> {
        let may_be_own = matches!(self, By::Others { whose: Whose::Own | Whose::Unknown, .. });
        POOLS
            .iter()
            .filter(|pool| may_be_own && cx.process.pools.iter().any(|name| name == pool.library))
            .collect()
    }
}

fn finding(cx: &Context, crowded: CrowdedOut, device: Device) -> Finding {
    let settings = crowded.suspects.iter().filter_map(|pool| pool.setting).collect();
    Finding { settings, ..cx.finding(crowded, device) }
}

pub(crate) fn at_failure(cx: &Context, memory: &Memory, oom: &OutOfMemory, when: &When) -> Option<Finding> {
    let (capacity, free, reserved) = (oom.capacity?, oom.free?, oom.reserved?);
    let context = cx.run.job.simulation.as_ref().map_or(CONTEXT, |simulation| simulation.allowance);
    let used = capacity.saturating_sub(total([free, reserved]));
    let would_fit = total([oom.moment.bytes, oom.requested, context]) <= capacity;
    let (by, bytes, limit) = if free >= oom.requested.saturating_add(ROUNDING) {
        (By::Limit { free }, free, cx.program.calls(&[calls::MEMORY_LIMIT]).into_iter().next())
    } else if share(used.saturating_sub(context), capacity) >= OTHERS_SHARE && would_fit {
        (By::others(used, capacity, card::neighbours(cx, memory)), used, None)
    } else {
        return None;
    };
    let asking = oom::asking_line(cx, oom);
    let asked_at = asking.as_ref().map(|blame| blame.line.clone());
    Some(Finding {
        bytes: Some(bytes),
        allocated_at: cx.line_of(oom.moment.stack),
        blame: limit.map(|spot| cx.blame_spot(&spot)).or(asking),
        ..finding(
            cx,
            CrowdedOut {
                when: when.clone(),
                requested: Some(oom.requested),
                asked_at,
                by,
                suspects: by.suspects(cx),
            },
            oom.device,
        )
    })
}

/// How a card was last seen.
struct Use {
    device: Device,
    capacity: Bytes,
    reserved: Bytes,
    tensors: Bytes,
    outside: Bytes,
    neighbours: Option<Bytes>,
}

impl Use {
    fn of(cx: &Context, memory: &Memory) -> Option<Use> {
        let neighbours = card::neighbours(cx, memory);
        Some(Use {
            device: memory.device,
            capacity: memory.capacity?,
            reserved: memory.timeline.last().map(|span| span.reserved).or(memory.peak_reserved)?,
            tensors: memory.summit.as_ref().map_or(memory.last, |summit| summit.bytes),
            outside: memory.outside.last().map(|sample| sample.1).max(neighbours)?,
            neighbours,
        })
    }

    /// A program with no context has not shown which card it wanted, so the emptiest has to be full.
    fn at_start(cx: &Context) -> Option<Use> {
        let cards = cx.run.job.cards.iter().filter(|card| card.total > 0);
        let CardSample { total: capacity, used, .. } =
            *cards.max_by_key(|card| card.total.saturating_sub(card.used))?;
        Some(Use {
            device: Device::Cuda(0),
            capacity,
            reserved: 0,
            tensors: 0,
            outside: used,
            neighbours: Some(used),
        })
    }
}

/// The exception of a process that ended because CUDA or one of its libraries got no memory. A launcher only
/// passes on what its ranks raised.
pub(crate) fn refusal<'a>(cx: &Context<'a>) -> Option<&'a Exception> {
    let has_card = |process: &Process| process.memories.iter().any(|memory| memory.device.is_card());
    let is_launcher = !has_card(cx.process) && cx.run.processes.iter().any(has_card);
    cx.process
        .exception
        .as_ref()
        .filter(|error| Sign::LibraryRefused.is_in(error) && !is_launcher && !cx.process.worker)
}

/// The finding for that, if a card was seen to be full. The same words are said when pinning fails.
pub(crate) fn at_refusal(cx: &Context, error: &Exception) -> Option<Finding> {
    let blame = error.traceback.iter().rfind(|frame| frame.user).map(|frame| cx.blame_frame(frame));
    let text = blame.as_ref().and_then(|blame| blame.line.text.as_deref()).unwrap_or_default();
    if [text, &error.message].iter().any(|text| text.contains("pin_memory")) {
        return None;
    }
    let cards: Vec<&Memory> = cx.process.memories.iter().filter(|memory| memory.device.is_card()).collect();
    let mut uses = cards
        .iter()
        .filter_map(|memory| Use::of(cx, memory))
        .chain(Use::at_start(cx).filter(|_| cards.is_empty()));
    let Use { device, capacity, reserved, tensors, outside, neighbours } =
        uses.find(|it| total([it.reserved, it.outside, CONTEXT]) >= it.capacity)?;
    let (by, bytes) = match share(outside.saturating_sub(CONTEXT), capacity) >= OTHERS_SHARE {
        true => (By::others(outside, capacity, neighbours), outside),
        false => (By::Allocator { reserved, tensors, capacity }, reserved),
    };
    let when = Context::when(cx.process.steps, 0, None);
    let crowded = CrowdedOut { when, requested: None, asked_at: None, by, suspects: by.suspects(cx) };
    Some(Finding { bytes: Some(bytes), blame, ..finding(cx, crowded, device) })
}

#[cfg(test)]
mod tests {
    use whyoom_evidence::Ending;

    use super::*;
    use crate::Verdict;
    use crate::fixtures::Recording;

    fn refused(outside: Bytes) -> Recording {
        let mut recording = Recording::training(100);
        recording.run.job.ending = Some(Ending::Exit(1));
        recording.process().exception =
            Some(Exception { message: "CUDA error: out of memory".into(), ..Exception::default() });
        let memory = recording.memory();
        (memory.device, memory.capacity) = (Device::Cuda(0), Some(16 * GIB));
        (memory.peak_reserved, memory.outside) = (Some(0), vec![(99, outside)]);
        recording
    }

    #[test]
    fn a_refusal_on_a_card_that_seemed_to_have_room_is_neither_explained_nor_healthy() {
        let verdicts = [15 * GIB, GIB].map(|outside| refused(outside).diagnosis().verdict());
        assert_eq!(verdicts, [Verdict::Problem, Verdict::Inconclusive]);
    }

    #[test]
    fn a_launcher_is_not_crowded_out_by_its_own_ranks() {
        let mut recording = refused(GIB);
        recording.run.job.cards =
            vec![CardSample { total: 16 * GIB, used: 16 * GIB, ..CardSample::default() }];
        let exception = recording.process().exception.clone();
        recording.run.processes.push(Process { pid: 9, exception, ..Process::default() });
        assert_eq!(recording.diagnosis().findings, []);
    }
}
