//! The trend of each stack's live bytes.

use std::collections::{BTreeSet, HashMap};

use whyoom_evidence::{Bytes, Frame, Memory, Site, Step, Track};

use crate::context::Context;
use crate::thresholds::{RARE_EVERY, scale, share, total};
use crate::trend::{self, Shape, Trend};

/// Teeth are getting taller if those of the run's first half reach less than this part of the tallest.
const EARLY_SHARE: f64 = 0.75;
/// A line's stacks keep their own trends if those show this part of what they do together.
const KNOWN_SHARE: f64 = 2.0 / 3.0;
/// With fewer rises than this, one long pause says little.
const FEW_ROUNDS: u64 = 12;

/// The sites that have a trend, in their own order.
pub fn site_trends<'a>(cx: &Context, memory: &'a Memory) -> Vec<(&'a Site, Trend)> {
    let mut trends: Vec<_> = memory.sites.iter().map(|site| own_trend(cx, site)).collect();
    let mut by_line: HashMap<(&Frame, bool), Vec<usize>> = HashMap::new();
    for (index, site) in memory.sites.iter().enumerate() {
        let has_teeth = trends[index].is_some_and(|trend| trend.shape == Shape::Sawtooth);
        let stays = site.last_step > 0 && site.live.last() > 0;
        // What a rare step makes may be replaced only in a later loop, so those stacks all go together.
        let is_rare = site.last_step > 0 && site.active_steps <= cx.process.steps / RARE_EVERY;
        if let Some(line) = cx.frame_of(site.stack).filter(|_| has_teeth || stays || is_rare) {
            by_line.entry((line, has_teeth || is_rare)).or_default().push(index);
        }
    }
    for indices in by_line.into_values().filter(|indices| indices.len() > 1) {
        let sites: Vec<&Site> = indices.iter().map(|&index| &memory.sites[index]).collect();
        let growing =
            indices.iter().filter_map(|&index| trends[index]).filter(|it| it.shape == Shape::Growing);
        let known = total(growing.map(|trend| trend.bytes));
        let is_news = |joint: &Trend| share(known, joint.bytes) < KNOWN_SHARE;
        let Some(joint) = joint_growth(cx, &sites).filter(is_news) else { continue };
        for (index, site) in indices.into_iter().zip(&sites) {
            let part = share(tallest(&[site], Step::MAX), tallest(&sites, Step::MAX));
            trends[index] =
                Some(Trend { bytes: scale(joint.bytes, part), per_step: joint.per_step * part, ..joint });
        }
    }
    memory.sites.iter().zip(trends).filter_map(|(site, trend)| Some((site, trend?))).collect()
}

fn own_trend(cx: &Context, site: &Site) -> Option<Trend> {
    let end = end_of(cx, site);
    let trend = until(&site.live, end)?;
    // A line that runs only now and then has not stopped if it ran again at the very end, and has freed nothing.
    // What it made after the last step is not in the track.
    let unseen = if site.last_step >= cx.process.steps { site.each_step() } else { 0 };
    let goes_on = site.active_steps < FEW_ROUNDS
        && site.last_step >= end
        && site.total.saturating_sub(site.live.last()) <= unseen;
    Some(if trend.shape == Shape::Levelled && goes_on {
        Trend { shape: Shape::Growing, ..trend }
    } else {
        trend
    })
}

/// The last step of a site's loop that has ended.
fn end_of(cx: &Context, site: &Site) -> Step {
    let last = cx.process.steps.saturating_sub(1).max(site.live.points.last().map_or(0, |point| point.step));
    cx.phase(site.phase).map_or(last, |phase| phase.last_step.min(last))
}

fn until(track: &Track, end: Step) -> Option<Trend> {
    // What is released as its loop ends shows in the end of the loop's last step.
    let released = track.at(end) < track.at(end.saturating_sub(1));
    trend::of_track(track, end - u64::from(released))
}

/// The sum of each site's tallest tooth up to a step.
fn tallest(sites: &[&Site], until: Step) -> Bytes {
    let highest =
        |site: &&Site| site.live.points.iter().filter(|it| it.step <= until).map(|it| it.high).max();
    total(sites.iter().filter_map(highest))
}

/// A tensor that one line makes afresh and larger, as `torch.cat` does, passes from stack to stack when training
/// and evaluation both call that line. Each stack then seems to release its memory, and only their sum grows.
/// So it is with a recursion that goes deeper each time, as `deepcopy` of a growing chain does: each depth is a stack.
fn joint_growth(cx: &Context, sites: &[&Site]) -> Option<Trend> {
    let end = sites.iter().map(|site| end_of(cx, site)).max()?;
    let (sum, exact_end) = sum_of(sites, end)?;
    // Even teeth, seen at those steps alone, can look like a slow climb.
    let is_rising = share(tallest(sites, end / 2), tallest(sites, end)) < EARLY_SHARE;
    until(&sum, exact_end).filter(|trend| is_rising && trend.shape == Shape::Growing)
}

/// What these stacks have together, and the last step up to `end` at which that is known.
pub fn sum_of(sites: &[&Site], end: Step) -> Option<(Track, Step)> {
    // A coarse track is exact only where its windows end.
    let coarseness = sites.iter().map(|site| site.live.coarseness).max()?;
    let window = (1 as Step).checked_shl(coarseness)? - 1;
    let points = sites.iter().flat_map(|site| &site.live.points);
    let steps: BTreeSet<Step> = points.map(|point| point.step | window).filter(|&step| step <= end).collect();
    let sum = steps.into_iter().map(|step| (step, total(sites.iter().map(|site| site.live.at(step)))));
    Some((sum.collect(), end & !window))
}
