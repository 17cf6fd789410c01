//! Who is behind each stack's trend: the holders of its blocks, in the census that saw most of them.

use std::collections::{BTreeMap, HashMap};

use whyoom_blame::Fault;
use whyoom_evidence::{Bytes, Held, Holding, Link, Memory, Root, Site, StackId};
use whyoom_knowledge::api;

use super::site_trends::site_trends;
use crate::Location;
use crate::context::Context;
use crate::holders::{self, Holdings};
use crate::thresholds::{GROWTH, SLOW_GROWTH, WARM_UP, scale, share, total};
use crate::trend::{Shape, Trend};

/// A holder with less than this part of what the largest has of a stack's blocks only shares in them.
const MINOR_HOLDER: Bytes = 4;
/// Beside a holder of this many blocks, a variable with one has merely the newest.
const MANY_BLOCKS: u64 = 2;
const LATEST_BLOCKS: u64 = 2;
/// A census was early if it saw less than this part of what a stack went on to keep.
pub const SEEN_SHARE: f64 = 0.5;
/// A holder was still gaining if it had gained this part of what the fastest had.
const GAINING_SHARE: f64 = 0.5;
/// Memory has come back if less than this part of it is left.
const RELEASED_SHARE: f64 = 0.5;
/// A history may have saved up to this many times as much out of sight as it shows.
const HIDDEN_IN_HISTORY: Bytes = 8;

/// What tells candidates apart.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Holder(String),
    /// No census was taken, so all that is known is the line that allocates.
    Line(Location),
    Unheld,
}

/// One holder's part in one stack's trend.
#[derive(Clone)]
pub struct SiteGrowth<'a> {
    pub site: &'a Site,
    pub trend: Trend,
    /// Its share of the stack's blocks.
    pub part: f64,
    /// How many steps' worth of the stack's blocks the census found it holding.
    pub steps_held: f64,
}

/// A holder whose memory has a trend, and so may be a leak.
#[derive(Default)]
pub struct Candidate<'a> {
    pub holder: Holdings<'a>,
    /// Largest first; never empty.
    pub sites: Vec<SiteGrowth<'a>>,
}

impl<'a> Candidate<'a> {
    pub fn bytes(&self) -> Bytes {
        total(self.sites.iter().map(|part| part.trend.bytes))
    }

    pub fn largest(&self) -> &SiteGrowth<'a> {
        &self.sites[0]
    }

    /// Whether most of it had come back by the end of the run.
    pub fn was_released(&self) -> bool {
        let largest = self.largest();
        share(largest.site.live.last(), largest.site.live.at(largest.trend.until)) < RELEASED_SHARE
    }

    /// How far above their level after the warm-up its blocks came.
    fn most_at_once(&self) -> Bytes {
        total(self.sites.iter().map(|growth| {
            let live = &growth.site.live;
            let highest = live.points.iter().map(|point| point.high).max().unwrap_or(0);
            scale(highest.saturating_sub(live.at(WARM_UP)), growth.part)
        }))
    }

    /// One history that is built again from another caller has other stacks, so only the tallest tooth's count.
    fn of_shape(&self, shape: Shape) -> impl Iterator<Item = &SiteGrowth<'a>> {
        let alike = self.sites.iter().filter(move |part| part.trend.shape == shape);
        let is_history = shape == Shape::Sawtooth && self.holder.fault() == Fault::Graph;
        let crest =
            alike.clone().max_by_key(|part| part.trend.bytes).filter(|_| is_history).map(|it| it.trend.until);
        alike.filter(move |part| {
            crest.is_none_or(|step| part.trend.until == step || part.site.live.at(step) > 0)
        })
    }

    /// The teeth of different loops do not climb at the same time.
    fn fastest_climb(&self) -> f64 {
        let mut by_loop: BTreeMap<u32, f64> = BTreeMap::new();
        for part in self.of_shape(Shape::Sawtooth) {
            *by_loop.entry(part.site.phase).or_default() += part.trend.per_step;
        }
        by_loop.into_values().fold(0.0, f64::max)
    }

    /// The sum of the trends that have the prevailing shape.
    pub fn trend(&self) -> Trend {
        let of_shape = |shape| self.of_shape(shape).map(|part| part.trend);
        let size = |shape| total(of_shape(shape).map(|trend| trend.bytes));
        let prevailing =
            [Shape::Levelled, Shape::Sawtooth, Shape::Growing].into_iter().max_by_key(|&shape| size(shape));
        let shape = prevailing.filter(|_| size(Shape::Growing) < GROWTH).unwrap_or(Shape::Growing);
        let until = of_shape(shape).map(|trend| trend.until).max().unwrap_or(0);
        // The collector frees young garbage often and old garbage seldom, so neither one tooth nor the level
        // beneath them shows all of it.
        let is_garbage = shape != Shape::Levelled && self.holder.fault() == Fault::Cycle;
        Trend {
            shape,
            bytes: size(shape).max(if is_garbage { self.most_at_once() } else { 0 }),
            per_step: match shape {
                Shape::Sawtooth => self.fastest_climb(),
                _ => of_shape(shape).map(|trend| trend.per_step).sum(),
            },
            until,
        }
    }
}

/// One stack's blocks in one census, each with its holding if it has one.
type Sighting<'a> = Vec<(Option<&'a Holding>, &'a Held)>;

fn bytes_of(sighting: &Sighting) -> Bytes {
    total(sighting.iter().map(|(_, block)| block.bytes))
}

/// Whether a later census found the same way to the blocks with no variable at its start, as once `main()` has returned.
fn has_lost_its_name(later: &Sighting, earlier: &Sighting) -> bool {
    let path = |it: &Sighting| {
        it.iter().max_by_key(|entry| entry.1.bytes).and_then(|entry| Some(entry.0?.path.clone()))
    };
    path(later).zip(path(earlier)).is_some_and(|(later, earlier)| {
        matches!((&later.root, &earlier.root), (Root::Unnamed { .. }, Root::Local { .. }))
            && matches!(later.links.first(), Some(Link::Attribute(_)))
            && earlier.links.ends_with(&later.links)
    })
}

/// Whether the census came in the middle of a copy, which has both the old and the new for the moment.
fn is_being_copied(sighting: &Sighting) -> bool {
    let mut roots = sighting.iter().filter_map(|entry| Some(&entry.0?.path.root));
    roots.any(|root| matches!(root, Root::Local { function, .. } if function == api::DEEP_COPY))
}

/// Whether the census came within an operation, whose result and temporaries nothing has been given yet.
fn is_being_made(sighting: &Sighting, site: Option<&Site>) -> bool {
    sighting.iter().any(|(holding, _)| holding.is_none()) && site.is_some_and(keeps_only_latest)
}

/// Whether no more than a call or two's results stay between steps. One line may make a few of them.
pub fn keeps_only_latest(site: &Site) -> bool {
    site.live.points.iter().all(|point| point.value <= site.largest.saturating_mul(LATEST_BLOCKS))
}

/// For each stack: what the census that saw most of its blocks found, and the one that saw most before it.
fn sightings<'a>(cx: &Context<'a>, memory: &Memory) -> HashMap<StackId, [Sighting<'a>; 2]> {
    let mut seen: HashMap<StackId, [Sighting; 2]> = HashMap::new();
    for census in &cx.censuses {
        let mut here: HashMap<StackId, Sighting> = HashMap::new();
        let held = census
            .holdings
            .iter()
            .flat_map(|holding| holding.blocks.iter().map(move |block| (Some(holding), block)));
        let all = held.chain(census.unheld.iter().map(|block| (None, block)));
        for entry in all.filter(|(_, block)| block.device == memory.device) {
            here.entry(entry.1.stack).or_default().push(entry);
        }
        for (stack, sighting) in here {
            let [best, before] = seen.entry(stack).or_default();
            let is_better = bytes_of(&sighting) >= bytes_of(best) && !has_lost_its_name(&sighting, best);
            let is_passing =
                |it: &Sighting| is_being_copied(it) || is_being_made(it, cx.site(memory.device, stack));
            if best.is_empty() || !is_passing(&sighting) && (is_better || is_passing(best)) {
                *before = std::mem::replace(best, sighting);
            }
        }
    }
    seen
}

/// The holders that are answerable for a stack's trend. Growth that came after the census is not shared
/// out among all that it found: it goes only to those that were still gaining.
fn answerable<'a>(cx: &Context, trend: &Trend, [mut sighting, before]: [Sighting<'a>; 2]) -> Sighting<'a> {
    let most = sighting.iter().map(|(_, block)| block.bytes).max().unwrap_or(0);
    let has_many = sighting.iter().any(|(_, block)| block.count >= MANY_BLOCKS);
    let was_early = trend.shape == Shape::Growing && share(bytes_of(&sighting), trend.bytes) < SEEN_SHARE;
    sighting.retain(|(_, block)| {
        block.bytes >= most / MINOR_HOLDER && (block.count > 1 || block.bytes == most || !has_many)
    });
    if !was_early {
        return sighting;
    }
    let key = |holding: Option<&Holding>| holding.and_then(holders::key);
    let stood_still = |holding: Option<&Holding>| {
        let watched = holding.and_then(|holding| holders::observation(cx, holding));
        watched.is_some_and(|watched| {
            watched.after <= watched.before && !watched.holder.links.contains(&Link::Graph)
        })
    };
    if !sighting.iter().all(|(holding, _)| stood_still(*holding)) {
        sighting.retain(|(holding, _)| !stood_still(*holding));
    }
    let held = |sighting: &Sighting, holding| {
        total(sighting.iter().filter(|(other, _)| key(*other) == key(holding)).map(|(_, block)| block.bytes))
    };
    let gains: Vec<Bytes> = sighting
        .iter()
        .map(|(holding, _)| held(&sighting, *holding).saturating_sub(held(&before, *holding)))
        .collect();
    let least = scale(gains.iter().copied().max().unwrap_or(0), GAINING_SHARE);
    sighting.into_iter().zip(gains).filter(|(_, gain)| *gain >= least).map(|(entry, _)| entry).collect()
}

/// Every holder of a stack that has a trend, largest first.
pub fn candidates<'a>(cx: &Context<'a>, memory: &'a Memory) -> Vec<Candidate<'a>> {
    let seen = sightings(cx, memory);
    let mut by_holder: BTreeMap<Key, Candidate> = BTreeMap::new();
    let trends = site_trends(cx, memory);
    for &(site, trend) in &trends {
        // A stack that began after the last census goes with the same line's that grow as it does.
        let is_late = cx.censuses.last().is_some_and(|census| census.step < site.first_step);
        let is_alike = |(other, its): &&(&Site, Trend)| {
            // An earlier stage's stack grew until that stage ended.
            let is_in_step = its.until == trend.until || other.last_step <= site.first_step;
            its.shape == Shape::Growing && is_in_step && cx.frame_of(other.stack) == cx.frame_of(site.stack)
        };
        let alike = || {
            trends
                .iter()
                .filter(is_alike)
                .filter_map(|(other, _)| seen.get(&other.stack))
                .max_by_key(|it| bytes_of(&it[0]))
        };
        let sighting = seen.get(&site.stack).or_else(|| is_late.then(alike).flatten());
        let entries = answerable(cx, &trend, sighting.cloned().unwrap_or_default());
        let whole = bytes_of(&entries);
        let per_step = share(site.allocations, site.active_steps).max(1.0);
        let unknown = || {
            let frame = cx.frame_of(site.stack).filter(|_| cx.censuses.is_empty());
            frame.map_or(Key::Unheld, |frame| Key::Line(cx.location(frame)))
        };
        for (holding, block) in &entries {
            let (part, key) = (share(block.bytes, whole), holding.and_then(holders::key));
            let trend = Trend { bytes: scale(trend.bytes, part), per_step: trend.per_step * part, ..trend };
            let candidate = by_holder.entry(key.clone().map_or_else(unknown, Key::Holder)).or_default();
            holding
                .filter(|_| key.is_some())
                .into_iter()
                .for_each(|holding| candidate.holder.add(holding, trend.bytes));
            // A line may make several temporaries for each block that becomes garbage.
            let is_garbage = trend.shape == Shape::Sawtooth && candidate.holder.fault() == Fault::Cycle;
            let by_rate =
                if is_garbage { (block.bytes as f64 / trend.per_step).min(block.count as f64) } else { 0.0 };
            let steps_held = by_rate.max(block.count as f64 / per_step);
            candidate.sites.push(SiteGrowth { site, trend, part, steps_held });
        }
        if entries.is_empty() {
            by_holder.entry(unknown()).or_default().sites.push(SiteGrowth {
                site,
                trend,
                part: 1.0,
                steps_held: 0.0,
            });
        }
    }

    // Some nodes do not show what they have saved; it goes with the history that can be seen.
    if let Some(hidden) = by_holder.remove(&Key::Unheld) {
        let history = |candidate: &&mut Candidate| {
            matches!(candidate.holder.fault(), Fault::Graph | Fault::Cycle)
                && candidate.bytes() >= hidden.bytes() / HIDDEN_IN_HISTORY
        };
        match by_holder.values_mut().filter(history).max_by_key(|candidate| candidate.bytes()) {
            Some(candidate) => candidate.sites.extend(hidden.sites),
            None => drop(by_holder.insert(Key::Unheld, hidden)),
        }
    }
    // History costs little at first, and is never wanted.
    let matters = |it: &Candidate| {
        it.bytes() >= SLOW_GROWTH || (it.holder.fault() == Fault::Graph && it.trend().shape == Shape::Growing)
    };
    let mut candidates: Vec<Candidate> = by_holder.into_values().filter(matters).collect();
    candidates
        .iter_mut()
        .for_each(|candidate| candidate.sites.sort_by_key(|part| std::cmp::Reverse(part.trend.bytes)));
    candidates.sort_by_key(|candidate| std::cmp::Reverse(candidate.bytes()));
    candidates
}

#[cfg(test)]
mod tests {
    use whyoom_evidence::HolderPath;

    use super::*;

    #[test]
    fn a_census_after_main_has_returned_does_not_take_a_holders_name() {
        let at = |root, names: &[&str]| Holding {
            path: HolderPath { root, links: names.iter().map(|it| Link::Attribute((*it).into())).collect() },
            ..Holding::default()
        };
        let local =
            Root::Local { function: "main".into(), file: "a.py".into(), line: 3, name: "trainer".into() };
        let (named, block) = (at(local, &["model", "totals"]), Held::default());
        let is_lost = |field| {
            let later = at(Root::Unnamed { type_name: "Net".into() }, &[field]);
            has_lost_its_name(&vec![(Some(&later), &block)], &vec![(Some(&named), &block)])
        };
        assert_eq!(["totals", "outputs"].map(is_lost), [true, false]);
    }
}
