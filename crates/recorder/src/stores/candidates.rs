//! Which of a census's holdings are worth watching.

use rustc_hash::{FxHashMap, FxHashSet};
use whyoom_evidence::units::KIB;
use whyoom_evidence::{Bytes, Census, Device, Holding, Root, StackId};

/// Each one is read again at every line, so there are few.
const MOST_CANDIDATES: usize = 12;
/// The least growth that a census is taken for.
const LEAST_GROWTH: Bytes = 64 * KIB;
/// About what a block and an autograd node take besides any data, so that many tiny ones count too.
const BLOCK_BYTES: Bytes = 512;
const NODE_BYTES: Bytes = 512;
/// The watch waits for a holder that has grown by at least this part of the largest growth.
const AWAITED_SHARE: Bytes = 4;

/// A quarter of the growth that earns a first census.
const LEAST_EXPLANATION: Bytes = 2048 * KIB;

type Stacks = FxHashSet<(Device, StackId)>;

pub struct Candidate {
    pub holding: Holding,
    growth: Bytes,
    /// Whether the watch goes on until this one has been seen to grow.
    pub is_awaited: bool,
}

impl Candidate {
    /// Whether it has grown much, and in Python's own objects.
    pub fn is_pile_of_objects(&self) -> bool {
        let Holding { blocks, object_bytes, array_bytes, .. } = &self.holding;
        self.growth >= LEAST_EXPLANATION && blocks.is_empty() && object_bytes > array_bytes
    }
}

/// Blocks count only if their stack is one of those that have `grown`, which a model's have not.
fn weight(holding: &Holding, grown: &Stacks) -> Bytes {
    let blocks = holding.blocks.iter().filter(|held| grown.contains(&(held.device, held.stack)));
    let blocks: Bytes = blocks.map(|held| held.bytes + held.count * BLOCK_BYTES).sum();
    blocks + holding.array_bytes + holding.object_bytes + holding.graph_nodes * NODE_BYTES
}

/// The holdings of `latest` that have grown most since `earlier` or, with none, the largest.
pub fn candidates(earlier: Option<&Census>, latest: &Census, grown: &Stacks) -> Vec<Candidate> {
    let weight = |holding: &Holding| weight(holding, grown);
    // As text, a path leaves out the line that a running function had got to.
    let mut before: FxHashMap<String, Bytes> = FxHashMap::default();
    for holding in earlier.iter().flat_map(|census| &census.holdings) {
        *before.entry(holding.path.to_string()).or_default() += weight(holding);
    }
    let is_named = |holding: &Holding| !matches!(holding.path.root, Root::Unnamed { .. } | Root::Unknown);
    let with_growth = |holding: Holding| {
        (
            weight(&holding).saturating_sub(before.get(&holding.path.to_string()).copied().unwrap_or(0)),
            holding,
        )
    };
    let mut grown: Vec<_> = latest.holdings.iter().cloned().map(with_growth).collect();
    grown.sort_by_key(|(growth, _)| std::cmp::Reverse(*growth));
    let most = grown.first().map_or(0, |(growth, _)| *growth);
    let worth = grown.into_iter().filter(|(growth, holding)| *growth >= LEAST_GROWTH && is_named(holding));
    let candidate =
        |(growth, holding)| Candidate { holding, growth, is_awaited: growth >= most / AWAITED_SHARE };
    worth.take(MOST_CANDIDATES).map(candidate).collect()
}

/// Whether a preview has found what grows, so that the whole census need not be waited for.
pub fn explains_growth(preview: &Census, candidates: &[Candidate], grown: &Stacks) -> bool {
    let elsewhere = preview.unheld.iter().filter(|held| grown.contains(&(held.device, held.stack)));
    let elsewhere: Bytes = elsewhere.map(|held| held.bytes).sum();
    candidates.first().is_some_and(|most| most.growth >= LEAST_EXPLANATION.max(AWAITED_SHARE * elsewhere))
}

#[cfg(test)]
mod tests {
    use whyoom_evidence::units::MIB;
    use whyoom_evidence::{Held, HolderPath};

    use super::*;

    fn census(line: u32, holdings: &[(&str, Bytes)]) -> Census {
        let holding = |&(name, mib): &(&str, Bytes)| {
            let root = match name {
                "" => Root::Unknown,
                _ => Root::Local { function: "main".into(), file: "a.py".into(), line, name: name.into() },
            };
            Holding { path: HolderPath { root, links: vec![] }, array_bytes: mib * MIB, ..Holding::default() }
        };
        Census { holdings: holdings.iter().map(holding).collect(), ..Census::default() }
    }

    fn chosen(earlier: Option<&Census>, latest: Census) -> Vec<(String, bool)> {
        let found =
            candidates(earlier, &latest, &[(Device::Cpu, StackId(1))].into_iter().collect()).into_iter();
        found
            .map(|candidate| {
                (candidate.holding.path.to_string().replace("main(): ", ""), candidate.is_awaited)
            })
            .collect()
    }

    #[test]
    fn growth_counts_and_size_only_with_nothing_to_compare() {
        let earlier = census(1, &[("data", 100), ("kept", 1)]);
        let latest = census(2, &[("data", 100), ("kept", 9), ("log", 1), ("", 2)]);
        assert_eq!(chosen(Some(&earlier), latest.clone()), [("kept".into(), true), ("log".into(), false)]);
        assert_eq!(chosen(None, latest)[..2], [("data".into(), true), ("kept".into(), false)]);
    }

    #[test]
    fn blocks_count_only_where_their_stack_has_grown() {
        let mut latest = census(1, &[("kept", 0), ("model", 0)]);
        for (holding, stack) in latest.holdings.iter_mut().zip(1..) {
            holding.blocks.push(Held { stack: StackId(stack), bytes: MIB << (4 * stack), ..Held::default() });
        }
        assert_eq!(chosen(None, latest), [("kept".into(), true)]);
    }

    #[test]
    fn a_preview_is_not_enough_while_grown_blocks_are_unaccounted_for() {
        let grown = [(Device::Cpu, StackId(1))].into_iter().collect();
        let explains = |mib, stack| {
            let unheld = vec![Held { stack: StackId(stack), bytes: 8 * MIB, ..Held::default() }];
            let preview = Census { unheld, ..census(1, &[("kept", mib)]) };
            explains_growth(&preview, &candidates(None, &preview, &grown), &grown)
        };
        assert_eq!([explains(8, 2), explains(8, 1), explains(1, 2)], [true, false, false]);
    }

    #[test]
    fn nothing_is_awaited_when_the_growth_has_no_name() {
        let latest = census(1, &[("", 50), ("batch", 1)]);
        assert_eq!(chosen(Some(&Census::default()), latest), [("batch".into(), false)]);
    }
}
