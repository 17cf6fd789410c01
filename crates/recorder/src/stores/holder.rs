//! One holder that is being watched.

use whyoom_cpython::Gil;
use whyoom_evidence::{Change, HolderPath, Holding, Link, Root};

use super::candidates::Candidate;
use super::measure::{MOST_VISITS, Measure};
use super::pacing::{NextLine, Pacing};
use super::route::{Route, Start};
use super::tally::{Doubt, Tally};
use crate::objects::Tensors;

/// A reading that visits no more objects than this is taken at every line, until the watch has done so
/// much work in all: a large model's step has too many lines for that.
const CHEAP_VISITS: u64 = 400;
const FREELY_SPENT: u64 = 4_000_000;
/// What finding a holder's root costs, in visits.
const ROOT_COST: u64 = 4;
/// If each of this many items has the rest of the path, the items alone are counted.
const MANY_ALIKE: u64 = 256;
/// Of the other ways into one history, so many are watched.
const MOST_RIVALS: usize = 3;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// The watch goes on until it has been seen to grow.
    Awaited,
    /// It is watched for one step.
    Minor,
    /// The container of an awaited holder's owners, or another way into its history, whose store may be the
    /// one to change. It is watched to the end of the step in which the last awaited one grows.
    Beside,
}

pub struct Holder {
    pub path: HolderPath,
    pub purpose: Purpose,
    pub tally: Tally,
    route: Route,
    has_placeholders: bool,
    /// The work that the last reading took.
    visits: u64,
    pacing: Pacing,
}

/// How many links of a holding's path to follow, the best choice first. A shorter path is an answer
/// only if it ends at many objects: then more of those is more of what they hold.
fn lengths(holding: &Holding) -> Vec<usize> {
    let count = |length: usize| holding.counts.get(length).copied().unwrap_or(0);
    let whole = holding.path.links.len();
    let is_alike = |length: &usize| count(*length) >= MANY_ALIKE && count(*length) == count(whole);
    let first = (1..whole).find(is_alike).unwrap_or(whole);
    std::iter::once(first).chain((1..first).rev().filter(|&length| count(length) > 1)).collect()
}

fn shortened(path: &HolderPath, length: usize) -> HolderPath {
    HolderPath { root: path.root.clone(), links: path.links[..length].to_vec() }
}

/// The paths to watch beside a holding's own.
fn beside(holding: &Holding) -> impl Iterator<Item = HolderPath> {
    let links = &holding.path.links;
    let outer = (1..links.len())
        .find(|&length| links[length - 1] == Link::Item)
        .map(|length| shortened(&holding.path, length));
    // What lasts from step to step is more often a field than a variable.
    let mut rivals = holding.rivals.clone();
    rivals.sort_by_key(|rival| rival.links.iter().all(|link| *link == Link::Graph));
    outer.into_iter().chain(rivals.into_iter().take(MOST_RIVALS).map(HolderPath::into_history))
}

impl Holder {
    /// The candidate's holder, and those to watch beside it.
    pub fn all<'py>(gil: &'py Gil, tensors: Option<&Tensors<'py>>, candidate: &Candidate) -> Vec<Holder> {
        let Candidate { holding, is_awaited, .. } = candidate;
        let purpose = if *is_awaited { Purpose::Awaited } else { Purpose::Minor };
        if matches!(holding.path.root, Root::Cycle { .. }) {
            let ring = is_awaited.then(|| Holder::new(gil, tensors, shortened(&holding.path, 0), purpose));
            return Vec::from_iter(ring.flatten());
        }
        // A path leads to nothing if a link cannot be followed, or only for now, as between two calls.
        let paths = lengths(holding).into_iter().map(|length| shortened(&holding.path, length));
        let choices = paths.filter_map(|path| Holder::new(gil, tensors, path, purpose));
        let best = choices.min_by_key(|holder| holder.tally.first.count == 0);
        let others = beside(holding).filter(|_| *is_awaited);
        best.into_iter()
            .chain(others.filter_map(|path| Holder::new(gil, tensors, path, Purpose::Beside)))
            .collect()
    }

    fn new<'py>(
        gil: &'py Gil,
        tensors: Option<&Tensors<'py>>,
        mut path: HolderPath,
        purpose: Purpose,
    ) -> Option<Holder> {
        let route = Route::new(gil, &path)?;
        if matches!(route.start, Start::Counted(_)) {
            path.links.clear();
        }
        let [by_length, by_item] = [false, true].map(|by_item| Measure::take(gil, tensors, &route, by_item));
        let has_placeholders =
            by_item.visits < MOST_VISITS && by_item.reading.count < by_length.reading.count;
        let Measure { reading, visits, .. } = if has_placeholders { by_item } else { by_length };
        let (tally, pacing) = (Tally::new(reading), Pacing::default());
        (visits < MOST_VISITS).then_some(Holder {
            path,
            purpose,
            tally,
            route,
            has_placeholders,
            visits,
            pacing,
        })
    }

    /// Reads it again if that is due, and adds to `work`. Returns a change that the last line has made.
    #[inline]
    pub fn poll<'py>(
        &mut self,
        gil: &'py Gil,
        tensors: Option<&Tensors<'py>>,
        next: NextLine,
        work: &mut u64,
    ) -> Option<(Change, Doubt)> {
        let is_one_line = self.pacing.is_due(next, self.visits <= CHEAP_VISITS && *work < FREELY_SPENT)?;
        let Measure { reading, visits, .. } = Measure::take(gil, tensors, &self.route, self.has_placeholders);
        // A path that leads nowhere for the moment will be as costly as before.
        (self.visits, *work) =
            (if reading.owner == 0 { self.visits } else { visits }, *work + visits + ROOT_COST);
        let change = (visits < MOST_VISITS).then(|| self.tally.compare(reading))??;
        if !is_one_line && !self.tally.has_seen_growth() {
            self.pacing.note_miss();
        }
        // An outer container's items may be replaced in every step.
        let only_gains = self.purpose == Purpose::Beside && !self.route.into_history;
        (is_one_line && (!only_gains || change.0 == Change::Added)).then_some(change)
    }

    /// Lets an event go by with no reading.
    pub fn pass_over(&mut self) {
        self.pacing.pass_over();
    }

    pub fn has_outgrown_reading(&self) -> bool {
        self.visits >= MOST_VISITS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_shortened_only_to_where_there_are_many() {
        let of = |counts: &[u64]| {
            let path = HolderPath { links: vec![Link::Item; counts.len() - 1], ..HolderPath::default() };
            lengths(&Holding { path, counts: counts.to_vec(), ..Holding::default() })
        };
        assert_eq!(of(&[1, 1, 1]), [2]);
        assert_eq!(of(&[1, 1, 5000, 70]), [3, 2]);
        assert_eq!(of(&[1, 1, 5000, 5000, 5000]), [2]);
        assert_eq!(of(&[1, 4, 4]), [2, 1]);
    }
}
