//! Who is behind each stack's trend: the holders of its blocks, in the census that saw most of them.

use std::collections::{BTreeMap, HashMap};

use whyoom_evidence::{Bytes, Held, Holding, Memory, Site, StackId};

use crate::Cause;
use crate::holders::{self, Holder};
use crate::scene::Scene;
use crate::thresholds::{GROWTH, SLOW_GROWTH, scale, share, total};
use crate::trend::{self, Shape, Trend};

/// One holder's part in one stack's trend.
#[derive(Clone)]
pub struct Claim<'a> {
    pub site: &'a Site,
    pub trend: Trend,
    /// How many steps' worth of the stack's blocks the census found it holding.
    pub steps_held: f64,
}

#[derive(Default)]
pub struct Suspect<'a> {
    pub holder: Holder<'a>,
    pub claims: Vec<Claim<'a>>,
}

impl<'a> Suspect<'a> {
    pub fn bytes(&self) -> Bytes {
        total(self.claims.iter().map(|claim| claim.trend.bytes))
    }

    pub fn largest(&self) -> &Claim<'a> {
        &self.claims[0]
    }

    /// The sum of the trends that have the prevailing shape.
    pub fn trend(&self) -> Trend {
        let of_shape =
            |shape| self.claims.iter().map(|claim| claim.trend).filter(move |trend| trend.shape == shape);
        let size = |shape| total(of_shape(shape).map(|trend| trend.bytes));
        let prevailing =
            [Shape::Levelled, Shape::Sawtooth, Shape::Growing].into_iter().max_by_key(|&shape| size(shape));
        let shape = prevailing.filter(|_| size(Shape::Growing) < GROWTH).unwrap_or(Shape::Growing);
        let until = of_shape(shape).map(|trend| trend.until).max().unwrap_or(0);
        Trend {
            shape,
            bytes: size(shape),
            per_step: of_shape(shape).map(|trend| trend.per_step).sum(),
            until,
        }
    }
}

/// Every holder of a stack that has a trend, largest first.
pub fn suspects<'a>(scene: &Scene<'a>, memory: &'a Memory) -> Vec<Suspect<'a>> {
    // For each stack: its blocks and their holdings, in the census that saw most of them.
    let mut seen: HashMap<StackId, Vec<(Option<&Holding>, &Held)>> = HashMap::new();
    for census in &scene.censuses {
        let mut here: HashMap<StackId, Vec<_>> = HashMap::new();
        let held = census
            .holdings
            .iter()
            .flat_map(|holding| holding.blocks.iter().map(move |block| (Some(holding), block)));
        for entry in held
            .chain(census.unheld.iter().map(|block| (None, block)))
            .filter(|entry| entry.1.device == memory.device)
        {
            here.entry(entry.1.stack).or_default().push(entry);
        }
        let bytes = |entries: &[(Option<&Holding>, &Held)]| total(entries.iter().map(|entry| entry.1.bytes));
        for (stack, entries) in here {
            let best = seen.entry(stack).or_default();
            if bytes(&entries) >= bytes(best) {
                *best = entries;
            }
        }
    }

    let mut by_holder: BTreeMap<Result<String, String>, Suspect> = BTreeMap::new();
    for site in &memory.sites {
        let last_end =
            scene.process.steps.saturating_sub(1).max(site.live.points.last().map_or(0, |point| point.step));
        let end = scene.phase(site.phase).map_or(last_end, |phase| phase.last_step.min(last_end));
        // What is released as its loop ends shows in the end of the loop's last step.
        let released = site.live.at(end) < site.live.at(end.saturating_sub(1));
        let Some(trend) = trend::of_track(&site.live, end - u64::from(released)) else { continue };
        let entries = seen.remove(&site.stack).unwrap_or_default();
        // A variable that has the newest block is not the holder.
        let most = entries.iter().map(|entry| entry.1.bytes).max().unwrap_or(0);
        let has_many = entries.iter().any(|entry| entry.1.count >= 3);
        let is_holder =
            |block: &Held| block.bytes >= most / 4 && (block.count > 1 || block.bytes == most || !has_many);
        let entries: Vec<_> = entries.into_iter().filter(|entry| is_holder(entry.1)).collect();
        let whole = total(entries.iter().map(|entry| entry.1.bytes));
        let per_step = share(site.allocations, site.active_steps).max(1.0);
        // With no holder, one line is one suspect.
        let unknown = || {
            Err(scene
                .line_of(site.stack)
                .filter(|_| scene.censuses.is_empty())
                .map(|line| scene.place(line))
                .unwrap_or_default())
        };
        for (holding, block) in &entries {
            let (part, key) = (share(block.bytes, whole), holding.and_then(holders::key));
            let trend = Trend { bytes: scale(trend.bytes, part), per_step: trend.per_step * part, ..trend };
            let suspect = by_holder.entry(key.clone().map_or_else(unknown, Ok)).or_default();
            holding
                .filter(|_| key.is_some())
                .into_iter()
                .for_each(|holding| suspect.holder.add(holding, trend.bytes));
            suspect.claims.push(Claim { site, trend, steps_held: block.count as f64 / per_step });
        }
        if entries.is_empty() {
            by_holder.entry(unknown()).or_default().claims.push(Claim { site, trend, steps_held: 0.0 });
        }
    }

    // Some nodes do not show what they have saved; it goes with the history that can be seen.
    if let Some(hidden) = by_holder.remove(&Err(String::new())) {
        let history = |suspect: &&mut Suspect| {
            matches!(suspect.holder.cause(), Cause::Graph | Cause::Cycle)
                && suspect.bytes() >= hidden.bytes() / 8
        };
        match by_holder.values_mut().filter(history).max_by_key(|suspect| suspect.bytes()) {
            Some(suspect) => suspect.claims.extend(hidden.claims),
            None => drop(by_holder.insert(Err(String::new()), hidden)),
        }
    }
    let mut suspects: Vec<Suspect> =
        by_holder.into_values().filter(|suspect| suspect.bytes() >= SLOW_GROWTH).collect();
    suspects
        .iter_mut()
        .for_each(|suspect| suspect.claims.sort_by_key(|claim| std::cmp::Reverse(claim.trend.bytes)));
    suspects.sort_by_key(|suspect| std::cmp::Reverse(suspect.bytes()));
    suspects
}
