//! `native` on a card: memory that grows outside PyTorch's allocator. The driver counts every process on
//! the card, so it is this program's only if NVML says so, if it grew while one of its lines ran, or if nobody
//! else is there.

use whyoom_evidence::units::MIB;
use whyoom_evidence::{Bytes, Gap, Memory, OutsideLine, Step};

use crate::card::{self, Tenants};
use crate::context::{Context, Results};
use crate::thresholds::{WARM_UP, scale, share, total};
use crate::trend::{self, Shape, Trend};
use crate::{Finding, Note, growth};

/// The driver loads kernels as they are first used, so growth counts only from more than usual,
const WITH_LINE: Bytes = 128 * MIB;
/// and from more again where no line accounts for it.
const WITHOUT_LINE: Bytes = 256 * MIB;
/// A line that took memory less often than this may have been loading kernels.
const FEWEST_RISES: u64 = 4;
/// Another process could take memory while a line ran, but each line would then get its share by the time
/// that it takes. One with less than this part of the time,
const BRIEF: f64 = 0.25;
/// and this part both of the bytes and of the rises, took them itself. A neighbour's context is one large rise, which
/// may fall on any line.
const MOST: f64 = 0.75;
/// NVML's figures for the process decide if they span this part of its steps.
const COVERED: f64 = 0.5;
/// What one line takes and another gives back, to within this part, is a temporary.
const SAME_SIZE: f64 = 0.25;

#[derive(Clone, Debug, PartialEq)]
pub struct Outside {
    /// What the blamed line took each time.
    pub each_time: Option<Bytes>,
}

/// The line that kept most, and whether it would be to blame on a card that others use too.
fn culprit(lines: &[OutsideLine]) -> Option<(&OutsideLine, bool)> {
    let is_temporary = |line: &OutsideLine| {
        lines.iter().any(|other| share(other.given_back.abs_diff(line.bytes), line.bytes) <= SAME_SIZE)
    };
    let keepers = || lines.iter().filter(|line| !is_temporary(line));
    let line = keepers().filter(|line| line.rises >= FEWEST_RISES).max_by_key(|line| line.bytes)?;
    let kept = total(keepers().map(|line| line.bytes));
    let rises = total(keepers().map(|line| line.rises));
    Some((line, line.time_share < BRIEF && share(line.bytes, kept).min(share(line.rises, rises)) >= MOST))
}

fn growing(samples: impl IntoIterator<Item = (Step, Bytes)>) -> Option<Trend> {
    trend::of_samples(samples).filter(|trend| trend.shape == Shape::Growing)
}

/// What NVML's figures for the process say. Neighbours that end can hide its growth from the card's total.
enum Whose {
    Own(Trend),
    Others,
    Unknown,
}

fn whose(cx: &Context, memory: &Memory) -> Whose {
    let mut samples = card::own_outside(cx, memory);
    samples.retain(|sample| sample.0 >= WARM_UP);
    let Some((&(first, least), &(last, most))) = samples.first().zip(samples.last()) else {
        return Whose::Unknown;
    };
    let covered = share(last.saturating_sub(first), cx.process.steps);
    if covered < COVERED {
        return Whose::Unknown;
    }
    match growing(samples) {
        Some(own) => Whose::Own(Trend { bytes: scale(own.bytes, 1.0 / covered), ..own }),
        None if most.saturating_sub(least) < WITH_LINE => Whose::Others,
        None => Whose::Unknown,
    }
}

pub(super) fn find(cx: &Context, memory: &Memory, results: &mut Results) {
    let of_card = growing(memory.outside.iter().copied());
    let (culprit, tenants) = (culprit(&memory.outside_lines), card::tenants(cx, memory));
    let is_alone = tenants == Tenants::OnlyThisProcess;
    let line = culprit.filter(|&(_, is_no_chance)| is_alone || is_no_chance).map(|(line, _)| line);
    let (trend, is_own) = match whose(cx, memory) {
        _ if is_alone => (of_card, true),
        Whose::Own(trend) => (Some(trend), true),
        Whose::Others if line.is_none() => return,
        _ => (of_card, false),
    };
    let Some(trend) = trend else { return };
    if trend.bytes < if line.is_some() { WITH_LINE } else { WITHOUT_LINE }
        || !is_own && matches!(tenants, Tenants::Several { own } if own < trend.bytes / 2)
    {
        return;
    }
    if line.is_none() && !is_own {
        return results.notes.push(Note::Gap(Gap::CardGrows { device: memory.device, bytes: trend.bytes }));
    }
    let frame = line.and_then(|line| cx.frame_of(line.stack));
    let mut finding = Finding {
        allocated_at: frame.map(|frame| cx.line(frame)),
        blame: frame.map(|frame| cx.blame_frame(frame)),
        certain: line.is_some(),
        ..cx.finding(Outside { each_time: line.map(|line| line.bytes / line.rises) }, memory.device)
    };
    growth::set(&mut finding, trend);
    let used = total(memory.peak_reserved.into_iter().chain(memory.outside.last().map(|sample| sample.1)));
    growth::forecast(cx, &mut finding, used, memory.capacity);
    results.findings.push(finding);
}

#[cfg(test)]
mod tests {
    use whyoom_evidence::{CardSample, HostSample, Span};

    use super::*;
    use crate::Verdict;
    use crate::fixtures::Recording;

    /// The verdict and blamed line, on a card that loses 8 MiB in every step. Each line is given as its
    /// number, rises, MiB taken, MiB given back and share of the time.
    fn judge(lines: &[(u32, u64, u64, u64, f64)]) -> (Verdict, Option<u32>) {
        let mut recording = Recording::training(60);
        recording.memory().outside = (0..60).map(|step| (step, step * 8 * MIB)).collect();
        for &(number, rises, taken, given_back, time_share) in lines {
            let (stack, bytes, given_back) = (recording.stack(number), taken * MIB, given_back * MIB);
            recording.memory().outside_lines.push(OutsideLine {
                stack,
                rises,
                bytes,
                given_back,
                time_share,
            });
        }
        let diagnosis = recording.diagnosis();
        (diagnosis.verdict(), diagnosis.findings.first().and_then(|it| Some(it.blamed_at()?.line)))
    }

    #[test]
    fn growth_that_may_be_another_processs_is_neither_blamed_nor_healthy() {
        assert_eq!(judge(&[]), (Verdict::Inconclusive, None));
        assert_eq!(judge(&[(3, 8, 64, 0, 0.9)]), (Verdict::Inconclusive, None));
        assert_eq!(judge(&[(3, 8, 64, 0, 0.01)]), (Verdict::Problem, Some(3)));
        // A neighbour that never stops growing does so during every line.
        assert_eq!(
            judge(&[(3, 8, 64, 0, 0.2), (4, 7, 60, 0, 0.2), (5, 7, 60, 0, 0.2)]),
            (Verdict::Inconclusive, None)
        );
    }

    #[test]
    fn a_neighbours_context_is_not_blamed_on_the_line_that_it_fell_on() {
        // As seen on an H100, while other processes were starting.
        let lines = [(3, 8, 36, 0, 0.16), (4, 7, 76, 0, 0.14), (5, 5, 426, 0, 0.1), (6, 3, 6, 0, 0.12)];
        assert_eq!(judge(&lines), (Verdict::Inconclusive, None));
    }

    #[test]
    fn nvmls_figure_for_the_process_says_whose_the_growth_is() {
        let with = |per_step: Bytes, sampled: std::ops::Range<u64>| {
            let mut recording = Recording::training(60);
            let sample = |step| HostSample { step, seconds: step as f64, ..HostSample::default() };
            recording.process().host = (0..60).map(sample).collect();
            let (pid, memory) = (recording.process().pid, recording.memory());
            memory.outside = (0..60).map(|step| (step, step * 100 * MIB)).collect();
            memory.timeline =
                (1..=60).map(|step| Span { step, reserved: 64 * MIB, ..Span::default() }).collect();
            memory.bus = Some("0000:3b:00.0".into());
            let history = sampled.map(|step| (step as f64 + 0.5, pid, 700 * MIB + step * per_step)).collect();
            recording.run.job.cards =
                vec![CardSample { bus: "0:3b:0.0".into(), history, ..CardSample::default() }];
            let diagnosis = recording.diagnosis();
            (diagnosis.verdict(), diagnosis.findings.first().and_then(Finding::bytes_per_step))
        };
        assert_eq!(with(0, 0..60), (Verdict::Healthy, None));
        assert_eq!(with(8 * MIB, 0..60), (Verdict::Problem, Some(8 * MIB)));
        assert_eq!(with(0, 0..10), (Verdict::Inconclusive, None));
    }

    #[test]
    fn a_temporary_is_not_the_leak() {
        let lines = [(3, 8, 800, 0, 0.2), (4, 7, 56, 0, 0.2), (5, 0, 0, 700, 0.2)];
        assert_eq!(judge(&lines), (Verdict::Problem, Some(4)));
    }
}
