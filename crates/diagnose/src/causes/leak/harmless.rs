//! The rules by which growth is not a leak. The first that applies decides.

use whyoom_blame::{Advice, Fault};
use whyoom_evidence::{Census, Ending, Holding, Link, Memory, Phase, PhaseKind, Site, Step};
use whyoom_knowledge::Activity;

use super::Limit;
use super::candidates::{Candidate, SEEN_SHARE, SiteGrowth, keeps_only_latest};
use super::site_trends::sum_of;
use crate::context::Context;
use crate::thresholds::{FEWEST_STEPS, RARE_EVERY, scale, share, total};
use crate::trend::{self, Shape, Trend};
use crate::{Basis, Finding};
use crate::{Cause, attached, holders};

/// Growth that raises the whole memory by less than this part of itself takes the place of something else.
const NET_SHARE: f64 = 1.0 / 3.0;
/// A holder collects once it has what this many steps allocate: this step's, the last one's, and more
/// than one beside them.
const COLLECTING_STEPS: f64 = 3.5;
/// With what this many steps allocate, a holder has more than the latest result.
const MORE_THAN_LATEST: f64 = 2.0;
/// A stack's blocks are for a backward pass if such passes freed this part of all that it allocated.
const FREED_SHARE: f64 = 1.0 / 3.0;
/// A history is for a backward pass if this part of it is in such blocks. One that comes and goes
/// needs less, since outputs that are also in a list outlive the pass.
const USED_SHARE: f64 = 0.5;
const USED_SHARE_IF_RELEASED: f64 = 1.0 / 6.0;
/// An earlier collection is like this one from this part of its size, as a validation set is like a test set.
const ALIKE_SHARE: f64 = 0.25;
/// A loop came before the main work if the steps after it are at least this part of its own.
const LATER_SHARE: f64 = 0.25;
/// AMSGrad keeps three moments beside each gradient.
const STATE_PER_PARAMETER: u64 = 4;
/// Models that double in width each time leave a quarter of all their bytes behind.
const REPLACED_SHARE: f64 = 0.15;
/// A stack with less than this part of the largest's growth does not say when the holder was filled.
const MINOR_SHARE: f64 = 0.1;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Harmless {
    /// Something else shrinks as it grows.
    Replaces,
    /// It is history that is built up for a backward pass.
    Backpropagated,
    Levelled {
        until: Step,
    },
    /// It comes and goes, and is never more than a few steps' worth.
    ShortLived,
    Released,
    /// It is one step's result, made afresh and larger each time, as when sequences get longer.
    LatestResult,
    /// It is one scratch tensor, which a rare larger input replaces.
    Regrown,
    /// It is the gradients or optimizer state of parameters that were there from the start, as they are unfrozen.
    FollowsParameters,
    /// It is one model, or its training state, that has taken the place of smaller ones, as in a sweep.
    LargerModel,
    /// The same line has filled and released such a collection before, as validations before a test.
    ReleasedBefore,
    FilledBeforeMainLoop,
    /// It was made in one pass and then dropped, and the program went on.
    UsedOnce,
    /// It is models that were all run once the last had been made, and the program ended well.
    Ensemble,
    /// Its container has a limit, at which it will fit.
    WillStop(Limit),
}

impl Harmless {
    /// Whether someone who watched the memory might have taken it for a leak.
    pub(super) fn is_worth_telling(self) -> bool {
        !matches!(
            self,
            Harmless::Replaces
                | Harmless::ShortLived
                | Harmless::LatestResult
                | Harmless::LargerModel
                | Harmless::ReleasedBefore
        )
    }
}

/// One candidate, with what the rules ask about.
pub(super) struct Growth<'a> {
    pub cx: &'a Context<'a>,
    pub memory: &'a Memory,
    pub candidate: &'a Candidate<'a>,
    pub all: &'a [Candidate<'a>],
    pub finding: &'a Finding,
    pub trend: Trend,
    pub limit: Option<Limit>,
}

impl Growth<'_> {
    pub fn harmless(&self) -> Option<Harmless> {
        let filled_the_memory = self.cx.ran_out_of(self.memory.device) && self.trend.shape == Shape::Growing;
        match self.trend.shape {
            _ if self.replaces_something() => Some(Harmless::Replaces),
            _ if filled_the_memory => None,
            _ if self.is_backpropagated() => Some(Harmless::Backpropagated),
            _ if self.is_never_wanted() => None,
            Shape::Levelled => Some(Harmless::Levelled { until: self.trend.until }),
            Shape::Sawtooth if self.steps_held() < COLLECTING_STEPS => Some(Harmless::ShortLived),
            Shape::Sawtooth => Some(Harmless::Released),
            Shape::Growing if let Some(until) = self.full_since() => Some(Harmless::Levelled { until }),
            Shape::Growing if self.is_latest_result() => Some(Harmless::LatestResult),
            Shape::Growing if self.is_regrown() => Some(Harmless::Regrown),
            Shape::Growing if self.follows_parameters() => Some(Harmless::FollowsParameters),
            Shape::Growing if self.is_larger_model() => Some(Harmless::LargerModel),
            Shape::Growing if self.was_released_before() => Some(Harmless::ReleasedBefore),
            Shape::Growing if self.was_filled_before_main_loop() => Some(Harmless::FilledBeforeMainLoop),
            Shape::Growing if self.was_used_once() => Some(Harmless::UsedOnce),
            Shape::Growing if self.is_ensemble() => Some(Harmless::Ensemble),
            Shape::Growing => self.limit.filter(|limit| limit.fits).map(Harmless::WillStop),
        }
    }

    fn steps_held(&self) -> f64 {
        self.candidate.largest().steps_held
    }

    /// The most of its own steps' allocations that one of the larger stacks grew by.
    fn steps_grown(&self) -> f64 {
        let grown = |part: &SiteGrowth| share(part.trend.bytes, part.site.each_step());
        self.major_sites().map(grown).fold(0.0, f64::max)
    }

    fn major_sites(&self) -> impl Iterator<Item = &SiteGrowth<'_>> {
        let largest = self.candidate.largest().trend.bytes;
        self.candidate.sites.iter().filter(move |part| share(part.trend.bytes, largest) >= MINOR_SHARE)
    }

    fn replaces_something(&self) -> bool {
        // A table that one line has filled may have its entries replaced by another.
        let alike = self.candidate.sites.iter().filter(|part| part.trend.shape == self.trend.shape);
        let began = alike.map(|part| part.site.first_step).min().unwrap_or(0);
        let timeline = &self.memory.timeline;
        let before = timeline.iter().rfind(|span| span.step < began).map_or(0, |span| span.step);
        let settled =
            timeline.iter().filter(|span| span.step >= trend::warm_up(self.trend.until).max(before));
        let floors = settled.map(|span| span.floor);
        let net = floors.clone().max().unwrap_or(0).saturating_sub(floors.min().unwrap_or(0));
        let replaces_older = attached::net_and_seen(self.cx, &self.candidate.holder, self.memory.device)
            .is_some_and(|(net, seen)| share(net, seen) < NET_SHARE);
        replaces_older || share(net, self.trend.bytes) < NET_SHARE
    }

    fn is_backpropagated(&self) -> bool {
        let is_used = |part: &&SiteGrowth| share(part.site.freed_by_backward, part.site.total) >= FREED_SHARE;
        let used = total(self.candidate.sites.iter().filter(is_used).map(|part| part.trend.bytes));
        let enough = if self.trend.shape == Shape::Sawtooth { USED_SHARE_IF_RELEASED } else { USED_SHARE };
        self.finding.cause() == Cause::Graph && share(used, self.candidate.bytes()) >= enough
    }

    /// Nobody means to collect history, garbage or the variables of calls that failed, so those are leaks even if
    /// they pause, or are released later.
    fn is_never_wanted(&self) -> bool {
        let is_in_traceback = |main: &Holding| {
            main.path.links.contains(&Link::Attribute("__traceback__".into()))
                && !self.cx.program.trims(&main.path)
        };
        let least = match self.finding.cause() {
            // The largest part may be of another call's history, which no census saw, or saw only early in a short loop.
            Cause::Graph => {
                return self.trend.shape == Shape::Growing
                    || self.major_sites().any(|it| it.steps_held >= COLLECTING_STEPS)
                    || self.is_seen_to_chain()
                        && self.trend.shape == Shape::Sawtooth
                        && self.steps_grown() >= COLLECTING_STEPS;
            }
            Cause::Retained
                if self.limit.is_none()
                    && self.trend.shape == Shape::Levelled
                    && self.candidate.holder.main().is_some_and(is_in_traceback) =>
            {
                COLLECTING_STEPS
            }
            // It seems to level off once the collector keeps pace, and the census may have come before that.
            Cause::Cycle if self.trend.shape == Shape::Levelled && self.steps_grown() >= MORE_THAN_LATEST => {
                return true;
            }
            Cause::Cycle => MORE_THAN_LATEST,
            _ => return false,
        };
        self.trend.shape == Shape::Growing || self.steps_held() >= least
    }

    /// Whether a line that adds one history to another was seen to change the holder.
    fn is_seen_to_chain(&self) -> bool {
        self.finding.blame.as_ref().is_some_and(|it| it.basis == Basis::Observed)
            && matches!(self.finding.advice, Some(Advice::DetachFolded { .. } | Advice::DetachStored { .. }))
    }

    /// Several lines may fill one table that evicts. Their shares of it wander, and only their sum levels off.
    fn full_since(&self) -> Option<Step> {
        let sites: Vec<&Site> = self.candidate.sites.iter().map(|part| part.site).collect();
        let (sum, end) = sum_of(&sites, self.trend.until).filter(|_| sites.len() > 1)?;
        trend::swept_since(&sum.points, end, end / 3, self.trend.bytes)
    }

    fn is_latest_result(&self) -> bool {
        let (cx, site) = (self.cx, self.candidate.largest().site);
        let is_rebound = |main: &Holding| {
            let (allocations, step_loop) = ([cx.frames(site.stack)], cx.step_loop(Some(site.phase)));
            main.path.links.is_empty()
                && cx
                    .program
                    .culprit(&holders::question(main, Fault::Stale, &allocations, &step_loop))
                    .is_some()
        };
        // An attribute that grows in every step mirrors something else that does.
        let is_afresh = |main: &Holding| {
            self.finding.cause() == Cause::Retained
                && main.counts.iter().all(|&count| count == 1)
                && (main.path.links.is_empty() || site.active_steps <= cx.process.steps / RARE_EVERY)
                && keeps_only_latest(site)
                && cx.program.is_made_afresh(&main.path, &cx.frames(site.stack))
        };
        self.steps_held() < MORE_THAN_LATEST
            && self.candidate.holder.main().is_some_and(|main| is_rebound(main) || is_afresh(main))
    }

    fn is_regrown(&self) -> bool {
        let is_scratch = |site: &Site| {
            site.active_steps <= self.cx.process.steps / RARE_EVERY
                && keeps_only_latest(site)
                && self.cx.frame_of(site.stack).is_some_and(|frame| self.cx.program.starts_blank(frame))
        };
        self.finding.cause() == Cause::Retained
            && self.candidate.sites.iter().all(|part| is_scratch(part.site))
    }

    fn follows_parameters(&self) -> bool {
        let parameters = |census: &&Census| {
            total(census.holdings.iter().flat_map(|it| &it.blocks).map(|block| block.parameters))
        };
        let [first, .., last] = &self.cx.censuses[..] else { return false };
        self.finding.cause() == Cause::Retained
            && self.candidate.holder.main().is_some_and(is_for_a_parameter)
            && parameters(last) <= parameters(first)
            && self.trend.bytes <= parameters(last).saturating_mul(STATE_PER_PARAMETER)
    }

    /// A census that saw most of what each stack ever had found only what one step makes.
    fn is_larger_model(&self) -> bool {
        let has_only_latest = |site: &Site| {
            let highest = site.live.points.iter().map(|point| point.value).max().unwrap_or(0);
            let seen = self.cx.censuses.iter().map(|census| {
                let blocks = census.holdings.iter().flat_map(|it| &it.blocks);
                let blocks = blocks.filter(|it| (it.device, it.stack) == (self.memory.device, site.stack));
                (total(blocks.clone().map(|it| it.bytes)), total(blocks.map(|it| it.count)))
            });
            seen.max().is_some_and(|(bytes, count)| {
                share(bytes, highest) >= SEEN_SHARE
                    && (count as f64) < MORE_THAN_LATEST * share(site.allocations, site.active_steps)
            })
        };
        // A parameter that the steps enlarge, as a queue, is not built anew.
        let is_built = |stack| {
            self.cx.is_doing(stack, Activity::BuildModule)
                || self.cx.frames(stack).iter().any(|it| it.function == "__init__")
        };
        let is_model = |main: &Holding| {
            holders::is_weights(main) && self.major_sites().all(|part| is_built(part.site.stack))
                || is_for_a_parameter(main)
        };
        self.finding.cause() == Cause::Retained
            && self.candidate.holder.main().is_some_and(is_model)
            && self.major_sites().all(|part| has_only_latest(part.site) && has_freed_some(part.site))
    }

    fn was_released_before(&self) -> bool {
        let largest = self.candidate.largest();
        self.all.iter().flat_map(|other| &other.sites).any(|earlier| {
            earlier.trend.shape == Shape::Sawtooth
                && share(earlier.trend.bytes, largest.trend.bytes) >= ALIKE_SHARE
                && self.cx.frame_of(earlier.site.stack) == self.cx.frame_of(largest.site.stack)
        })
    }

    /// The last loop that filled the holder, if each ran once and none trained. Views keep more than was
    /// meant even then.
    fn one_pass(&self) -> Option<&Phase> {
        let loops: Vec<&Phase> =
            self.major_sites().map(|part| self.cx.phase(part.site.phase)).collect::<Option<_>>()?;
        let ran_once = loops.iter().all(|it| it.kind != PhaseKind::Training && it.passes <= 1);
        loops
            .into_iter()
            .max_by_key(|it| it.last_step)
            .filter(|_| ran_once && self.finding.cause() != Cause::View)
    }

    /// Such a loop prepared data if one that does as much, or more, came after it and ran for a while.
    fn was_filled_before_main_loop(&self) -> bool {
        let process = self.cx.process;
        self.one_pass().is_some_and(|own| {
            process.phases.iter().any(|later| later.first_step > own.last_step && later.kind >= own.kind)
                && process.steps.saturating_sub(own.last_step)
                    >= scale(own.steps, LATER_SHARE).max(FEWEST_STEPS)
        })
    }

    fn is_ensemble(&self) -> bool {
        let (cx, filled) = (self.cx, self.candidate.largest().site.last_step);
        let is_run = |main: &Holding| {
            let is_in_loop = cx.program.ensemble_loops(&main.path, holders::is_weights(main));
            let sites = cx.process.memories.iter().flat_map(|memory| &memory.sites);
            let passes = sites
                .filter(|it| cx.is_doing(it.stack, Activity::Forward) && is_in_loop(&cx.frames(it.stack)));
            passes.map(|site| site.first_step).min().is_some_and(|first| first >= filled)
        };
        self.finding.cause() == Cause::Retained
            && cx.run.job.ending == Some(Ending::Exit(0))
            && !self.finding.has_fix()
            && self.candidate.holder.main().is_some_and(is_run)
    }

    fn was_used_once(&self) -> bool {
        let went_on = |own: &Phase| self.cx.process.steps > own.last_step;
        self.one_pass().is_some_and(went_on) && self.candidate.was_released()
    }
}

/// Whether a good part of what it ever made was gone by the time that it had most.
fn has_freed_some(site: &Site) -> bool {
    site.live.points.iter().all(|point| share(point.value, site.total) <= 1.0 - REPLACED_SHARE)
}

fn is_for_a_parameter(holding: &Holding) -> bool {
    let type_at = |back: usize| holding.types.iter().rev().nth(back).map_or("", String::as_str);
    match &holding.path.links[..] {
        [.., Link::Attribute(name)] => name == "grad" && type_at(1).ends_with("Parameter"),
        [.., Link::Attribute(name), Link::Item, Link::Key(_)] => {
            name == "state" && holding.counts.iter().rev().nth(3) == Some(&1)
        }
        _ => false,
    }
}
