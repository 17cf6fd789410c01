//! The whole of a card: what `nvidia-smi` shows, and whose it is.

use whyoom_evidence::{Bytes, CardSample, Memory, Step};

use crate::CardPart;
use crate::causes::fragmentation::{pooled_bytes, stranded_bytes};
use crate::context::Context;
use crate::thresholds::{scale, total};

/// Who has what is used of a card beyond PyTorch's own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tenants {
    OnlyThisProcess,
    /// This process has at most this much of it.
    Several {
        own: Bytes,
    },
    Unknown,
}

/// CUDA writes the domain of an address with four digits and NVML with eight.
fn is_same_bus(one: &str, other: &str) -> bool {
    let numbers = |bus: &str| bus.split([':', '.']).map(|part| u32::from_str_radix(part, 16).ok()).collect();
    let (one, other): (Option<Vec<u32>>, _) = (numbers(one), numbers(other));
    one.is_some() && one == other
}

/// In a container NVML gives the host's process ids, and some drivers give 0 bytes.
fn own_share(cx: &Context, card: &CardSample) -> Option<Bytes> {
    card.processes.iter().find(|&&(pid, bytes)| pid == cx.process.pid && bytes > 0).map(|entry| entry.1)
}

fn sample_of<'a>(cx: &Context<'a>, memory: &Memory) -> Option<&'a CardSample> {
    let bus = memory.bus.as_deref()?;
    cx.run.job.cards.iter().find(|card| is_same_bus(bus, &card.bus))
}

/// The least that others had of the card when it was fullest.
pub fn neighbours(cx: &Context, memory: &Memory) -> Option<Bytes> {
    if tenants(cx, memory) == Tenants::OnlyThisProcess && cx.run.job.simulation.is_some() {
        return Some(0);
    }
    let card = sample_of(cx, memory)?;
    Some(card.used.saturating_sub(own_share(cx, card)?))
}

/// What NVML says that this process had beyond PyTorch's own, at the steps at which PyTorch's own stood still.
pub fn own_outside(cx: &Context, memory: &Memory) -> Vec<(Step, Bytes)> {
    let history = sample_of(cx, memory).into_iter().flat_map(|card| &card.history);
    let (host, delay) = (&cx.process.host, cx.process.started - cx.run.job.started);
    // Less than the step's peak is reserved if the cache is emptied in each step, or there is none.
    let reserved = |step| {
        let span = memory.timeline.iter().find(|span| span.step >= step)?;
        (span.reserved >= span.peak).then_some(span.reserved)
    };
    let at_step = |&(seconds, _, bytes): &(f64, u32, Bytes)| {
        let next = host.partition_point(|sample| delay + sample.seconds < seconds);
        let (before, after) = (host.get(next.checked_sub(1)?)?, host.get(next)?);
        let level = reserved(before.step).filter(|&level| reserved(after.step) == Some(level))?;
        let part = (seconds - delay - before.seconds) / (after.seconds - before.seconds);
        Some((
            before.step.saturating_add(scale(after.step.saturating_sub(before.step), part)),
            bytes.checked_sub(level)?,
        ))
    };
    history.filter(|sample| sample.1 == cx.process.pid).filter_map(at_step).collect()
}

pub fn tenants(cx: &Context, memory: &Memory) -> Tenants {
    if cx.run.job.simulation.is_some() {
        let uses_it = |other: &Memory| other.device.is_card() && other.bus == memory.bus;
        let users = cx.run.processes.iter().filter(|process| process.memories.iter().any(uses_it));
        return if users.count() == 1 { Tenants::OnlyThisProcess } else { Tenants::Unknown };
    }
    let Some(card) = sample_of(cx, memory) else { return Tenants::Unknown };
    // Samples are seconds apart, and may all be from before the process had all its memory.
    let reserved = memory.peak_reserved.unwrap_or(0);
    match (own_share(cx, card), &card.processes[..]) {
        (Some(_), [_]) => Tenants::OnlyThisProcess,
        (None, [(_, bytes)]) if *bytes >= reserved => Tenants::OnlyThisProcess,
        (Some(own), _) if own >= reserved => Tenants::Several { own: own - reserved },
        _ => Tenants::Unknown,
    }
}

/// The parts of what `nvidia-smi` shows, between steps.
pub fn parts(cx: &Context, memory: &Memory) -> Vec<(CardPart, Bytes)> {
    let (tensors, reserved) = match total(memory.segments.iter().map(|segment| segment.size)) {
        0 => (memory.last, memory.last_reserved.unwrap_or(0)),
        reserved => (total(memory.segments.iter().map(|segment| segment.used())), reserved),
    };
    if reserved == 0 || !memory.device.is_card() {
        return Vec::new();
    }
    let (stranded, pooled) = (stranded_bytes(memory), pooled_bytes(memory));
    let mut parts = vec![
        (CardPart::Tensors, tensors),
        (CardPart::ReusableCache, reserved.saturating_sub(total([tensors, stranded, pooled]))),
        (CardPart::StrandedCache, stranded),
    ];
    parts.extend((pooled > 0).then_some((CardPart::PrivatePools, pooled)));
    let Some(outside) = outside(cx, memory) else {
        parts.extend(without_own_samples(cx, memory.peak_reserved.unwrap_or(reserved)));
        return parts;
    };
    match tenants(cx, memory) {
        Tenants::OnlyThisProcess => parts.push((CardPart::Context, outside)),
        Tenants::Several { own } => parts.extend([
            (CardPart::Context, own.min(outside)),
            (CardPart::OtherProcesses, outside.saturating_sub(own)),
        ]),
        Tenants::Unknown => parts.push((CardPart::Outside, outside)),
    }
    parts
}

/// The latest that is known of what is used beyond PyTorch's own.
fn outside(cx: &Context, memory: &Memory) -> Option<Bytes> {
    let &(step, sampled) = memory.outside.last()?;
    let failure =
        cx.process.oom.as_ref().filter(|oom| oom.device == memory.device && oom.moment.step >= step);
    let at_failure = failure.and_then(|oom| oom.capacity?.checked_sub(total([oom.free?, oom.reserved?])));
    Some(at_failure.unwrap_or(sampled))
}

/// Earlier recordings do not say which card is which, so it is known by what the process has on it.
fn without_own_samples(cx: &Context, peak_reserved: Bytes) -> Vec<(CardPart, Bytes)> {
    if let Some(simulation) = &cx.run.job.simulation {
        return vec![(CardPart::Context, simulation.allowance)];
    }
    let cards = cx.run.job.cards.iter().filter_map(|card| Some((card, own_share(cx, card)?)));
    let card = cards.filter(|(_, own)| *own >= peak_reserved).min_by_key(|(_, own)| *own);
    card.map_or(Vec::new(), |(card, own)| {
        vec![
            (CardPart::Context, own - peak_reserved),
            (CardPart::OtherProcesses, card.used.saturating_sub(own)),
        ]
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::Recording;

    /// The parts beyond PyTorch's, on the second of two cards, for process 7.
    fn beyond(processes: &[(u32, Bytes)]) -> Vec<(CardPart, Bytes)> {
        let mut recording = Recording::training(10);
        recording.process().pid = 7;
        let memory = recording.memory();
        (memory.last_reserved, memory.peak_reserved) = (Some(100), Some(100));
        (memory.bus, memory.outside) = (Some("0000:3b:00.0".into()), vec![(9, 50)]);
        let card = |bus: &str, processes: &[_]| CardSample {
            bus: bus.into(),
            processes: processes.into(),
            ..CardSample::default()
        };
        recording.run.job.cards =
            vec![card("00000000:1A:00.0", &[(7, 101)]), card("00000000:3B:00.0", processes)];
        recording.site(2, |_| 1);
        recording.diagnosis().memories[0].card_parts[3..].into()
    }

    #[test]
    fn a_card_is_known_by_its_bus_and_needs_no_process_id() {
        assert_eq!(beyond(&[(7, 120), (8, 30)]), [(CardPart::Context, 20), (CardPart::OtherProcesses, 30)]);
        // A container, with the host's ids.
        assert_eq!(beyond(&[(90_007, 150)]), [(CardPart::Context, 50)]);
        assert_eq!(beyond(&[(90_007, 120), (90_008, 30)]), [(CardPart::Outside, 50)]);
        // MIG.
        assert_eq!(beyond(&[]), [(CardPart::Outside, 50)]);
    }
}
