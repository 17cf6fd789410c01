//! Groups a census's holdings by the container or variable that is to blame for them.

use std::collections::BTreeMap;
use std::ops::Range;

use whyoom_blame::{Fault, Question, Spot};
use whyoom_evidence::{Bytes, Census, Change, Frame, HolderPath, Holding, Link, Observation, Root};
use whyoom_knowledge::frameworks::usage::{decodes_image, is_array, is_autograd_node, is_table, is_tensor};

use crate::context::Context;
use crate::thresholds::{GRAPH_NODE, share, total};
use crate::{Contents, Holder, Items};

/// A link that multiplies the objects by this much is the container that collects them.
const FAN_OUT: f64 = 2.5;
/// Entries that are at most this many times as large as they were do not account for their holder's growth.
const SAME_SIZE: f64 = 1.5;
/// History, or storage out of sight, is the cause when it is this part of what is held.
const GRAPH_SHARE: f64 = 1.0 / 3.0;
const VIEW_SHARE: f64 = 2.0 / 3.0;

/// How many of a holding's links lead to, and into, the container that collects its objects.
pub fn collector(holding: &Holding) -> usize {
    let links = &holding.path.links;
    let history = links.iter().position(|link| *link == Link::Graph).unwrap_or(links.len());
    let fan_out =
        |&index: &usize| holding.counts.get(index..index + 2).map_or(0.0, |pair| share(pair[1], pair[0]));
    let widest = (0..history).rev().max_by(|a, b| fan_out(a).total_cmp(&fan_out(b)));
    match holding.path.root {
        Root::Cycle { .. } => 0,
        _ => widest.filter(|index| fan_out(index) >= FAN_OUT).map_or(history, |index| index + 1),
    }
}

/// The same for all holdings with one holder, in every census; `None` if no Python object is to blame.
pub fn key(holding: &Holding) -> Option<String> {
    match &holding.path.root {
        Root::Unknown => None,
        Root::Unnamed { type_name } if is_tensor(type_name) || is_autograd_node(type_name) => None,
        root => Some(
            HolderPath { root: root.clone(), links: holding.path.links[..collector(holding)].to_vec() }
                .to_string(),
        ),
    }
}

pub fn is_history(holding: &Holding) -> bool {
    holding.path.links.contains(&Link::Graph)
}

pub fn is_weights(holding: &Holding) -> bool {
    !is_history(holding)
        && total(holding.blocks.iter().map(|block| block.parameters)) > block_bytes(holding) / 2
}

pub fn block_bytes(holding: &Holding) -> Bytes {
    total(holding.blocks.iter().map(|block| block.bytes))
}

/// What a holding has besides tensors' blocks.
pub fn host_bytes(holding: &Holding) -> Bytes {
    total([holding.object_bytes, holding.array_bytes, holding.graph_nodes.saturating_mul(GRAPH_NODE)])
}

pub fn by_key(census: &Census) -> BTreeMap<String, Vec<&Holding>> {
    let mut groups: BTreeMap<String, Vec<&Holding>> = BTreeMap::new();
    for (key, holding) in census.holdings.iter().filter_map(|holding| Some((key(holding)?, holding))) {
        groups.entry(key).or_default().push(holding);
    }
    groups
}

/// The part of a holding's storage that its views do not show.
fn out_of_sight(holding: &Holding) -> f64 {
    let data = block_bytes(holding).saturating_add(holding.array_bytes);
    if data > holding.object_bytes { (1.0 - share(holding.visible_bytes, data)).max(0.0) } else { 0.0 }
}

/// The holdings of one holder, each with the bytes that it is answerable for.
#[derive(Clone, Default)]
pub struct Holdings<'a>(pub Vec<(&'a Holding, Bytes)>);

impl<'a> Holdings<'a> {
    pub fn add(&mut self, holding: &'a Holding, bytes: Bytes) {
        match self.0.iter_mut().find(|(known, _)| std::ptr::eq(*known, holding)) {
            Some((_, sum)) => *sum = sum.saturating_add(bytes),
            None => self.0.push((holding, bytes)),
        }
    }

    fn share_of(&self, wanted: impl Fn(&Holding) -> f64) -> f64 {
        let part: f64 = self.0.iter().map(|(holding, bytes)| wanted(holding) * *bytes as f64).sum();
        part / total(self.0.iter().map(|entry| entry.1)).max(1) as f64
    }

    /// In what way the holder keeps the memory.
    pub fn fault(&self) -> Fault {
        if self.0.iter().any(|(holding, _)| matches!(holding.path.root, Root::Cycle { .. })) {
            Fault::Cycle
        } else if self.share_of(|holding| f64::from(is_history(holding))) >= GRAPH_SHARE {
            Fault::Graph
        } else if self.share_of(out_of_sight) >= VIEW_SHARE {
            Fault::View
        } else {
            Fault::Retained
        }
    }

    /// The paths to its other views, where they are tensors if `main` is, or arrays likewise.
    pub fn views_like(&self, main: &Holding) -> Vec<HolderPath> {
        let is_alike = |it: &&Holding| it.path != main.path && it.types.last() == main.types.last();
        let others = self.0.iter().map(|entry| entry.0).filter(is_alike);
        others.filter(|it| out_of_sight(it) >= VIEW_SHARE).map(|it| it.path.clone()).collect()
    }

    /// The holding that shows the cause best.
    pub fn main(&self) -> Option<&'a Holding> {
        let graph = self.fault() == Fault::Graph;
        self.0
            .iter()
            .max_by_key(|(holding, bytes)| (graph && is_history(holding), *bytes))
            .map(|entry| entry.0)
    }

    /// Whether the holder is a cycle of tensors and nodes alone, with no attribute that a user set.
    pub fn is_inside_autograd(&self) -> bool {
        matches!(self.main().map(|main| &main.path.root), Some(Root::Cycle { name, .. }) if is_tensor(name))
    }
}

/// The stack that was seen to make the holder grow, innermost frame first; empty if none was.
pub fn observed_store(cx: &Context, holdings: &Holdings) -> Vec<Frame> {
    let all = holdings.main().into_iter().chain(holdings.0.iter().map(|entry| entry.0));
    let mut watched = all.filter_map(|holding| observation(cx, holding));
    // Writing a number into a tensor that has a history lengthens that, but is not what gave it one.
    let is_cause = |stack: &Vec<Frame>| {
        holdings.fault() != Fault::Graph || !stack.first().is_some_and(|it| cx.program.stores_a_number(it))
    };
    // An entry may also grow for a while, as a conversation's cache does, where the leak is that none is dropped.
    let by_number =
        holdings.fault() == Fault::Retained && holdings.main().is_some_and(|it| gains_only_entries(cx, it));
    let stack = watched.find_map(|seen| {
        let mut stores: Vec<_> = seen.growth().collect();
        stores.sort_by_key(|store| by_number && store.change != Change::Added);
        stores.into_iter().map(|store| cx.frames(store.stack)).find(is_cause)
    });
    // An image gets its pixels at its first use, which is not where it was stored.
    let stack = stack.filter(|stack| !stack.iter().any(decodes_image));
    // A loop's variable only names one thing after another, each of which may be larger than the last.
    let is_variable = holdings.main().is_some_and(|it| it.path.links.iter().all(|link| *link == Link::Graph));
    let only_names =
        |stack: &Vec<Frame>| is_variable && stack.first().is_some_and(|it| cx.program.is_loop_header(it));
    stack.filter(|stack| !only_names(stack)).unwrap_or_default()
}

/// Whether it has many more blocks than an earlier census found there, and they are little larger.
fn gains_only_entries(cx: &Context, holding: &Holding) -> bool {
    let count = |it: &Holding| total(it.blocks.iter().map(|block| block.count));
    let size = |it: &Holding| share(block_bytes(it), count(it));
    let mut alike =
        cx.censuses.iter().flat_map(|census| &census.holdings).filter(|it| it.path.is_same(&holding.path));
    let earlier = alike.rfind(|it| count(it) > 0 && share(count(holding), count(it)) >= FAN_OUT);
    earlier.is_some_and(|earlier| size(holding) <= SAME_SIZE * size(earlier))
}

/// What was seen of the way to this holding. That of a cycle has every line that made any of its references, and so
/// can only confirm a line.
pub fn observation<'a>(cx: &Context<'a>, holding: &Holding) -> Option<&'a Observation> {
    cx.process.observation_of(&holding.path).filter(|seen| !matches!(seen.holder.root, Root::Cycle { .. }))
}

/// Whether any part of these paths grew while the statement at `spot` ran.
pub fn grew_at(cx: &Context, paths: &[&HolderPath], spot: &Spot) -> bool {
    let along =
        cx.process.observations.iter().filter(|seen| paths.iter().any(|it| it.starts_with(&seen.holder)));
    along.flat_map(Observation::growth).any(|store| cx.program.is_running(spot, &cx.frames(store.stack)))
}

pub fn question<'a>(
    holding: &'a Holding,
    fault: Fault,
    allocations: &'a [Vec<Frame>],
    step_loop: &'a [Frame],
) -> Question<'a> {
    Question {
        fault,
        holder: &holding.path,
        types: &holding.types,
        counts: &holding.counts,
        sizes: holding.example.as_ref().map_or(&[], |shape| &shape.sizes),
        dtype: holding.example.as_ref().map_or("", |shape| &shape.dtype),
        is_weights: is_weights(holding),
        is_sole: holding.sole_bytes >= block_bytes(holding).saturating_add(holding.array_bytes),
        rivals: &holding.rivals,
        siblings: &[],
        allocations,
        step_loop,
        stored_at: &[],
    }
}

/// A path as it is told: without the step into the history, which the cause already names, and a table's insides. Of a
/// chain, two links show that it is one.
pub fn told(path: &HolderPath, types: &[String]) -> Holder {
    let mut path = path.clone();
    path.links.pop_if(|link| *link == Link::Graph);
    path.links.truncate(table_in(types).unwrap_or(usize::MAX));
    while let Some(third) = third_repeat(&path.links) {
        path.links.drain(third);
    }
    Holder::Path(path)
}

/// Cuts a path back to what it shares with another from the same root. The same attribute of two entries is shared.
pub fn shorten_to(path: &mut HolderPath, other: &HolderPath) {
    if path.root != other.root {
        return;
    }
    let at = path.links.iter().zip(&other.links).take_while(|(a, b)| a == b).count();
    let is_entry = |link: &Link| matches!(link, Link::Key(_) | Link::Index(_) | Link::Item);
    match (&path.links[at..], &other.links[at..]) {
        ([ours, name @ Link::Attribute(_)], [theirs, same])
            if is_entry(ours) && is_entry(theirs) && name == same =>
        {
            path.links[at] = Link::Item;
        }
        _ => path.links.truncate(at),
    }
}

fn table_in(types: &[String]) -> Option<usize> {
    types.iter().position(|name| is_table(name))
}

/// Where the same attributes and keys come for the third time in a row.
fn third_repeat(links: &[Link]) -> Option<Range<usize>> {
    (1..=links.len() / 3).find_map(|length| {
        let repeats =
            |all: &[Link]| all[length..] == all[..2 * length] && all.iter().any(|it| *it != Link::Item);
        links.windows(3 * length).position(repeats).map(|start| start + 2 * length..start + 3 * length)
    })
}

/// What was at the end of a path when the census was taken.
pub fn contents(holding: &Holding) -> Option<Contents> {
    let (objects, blocks) = (*holding.counts.last()?, total(holding.blocks.iter().map(|block| block.count)));
    let example = holding.example.clone();
    let (items, count) = match holding.types.last() {
        _ if is_history(holding) => (Items::GraphNodes { saved_tensors: blocks }, holding.graph_nodes),
        _ if let Some(at) = table_in(&holding.types) => {
            (Items::Objects { type_name: holding.types[at].clone() }, *holding.counts.get(at)?)
        }
        Some(name) if is_array(name) => (Items::Arrays(example), objects),
        Some(_) if blocks > 0 => (Items::Tensors(example), blocks),
        Some(name) if is_tensor(name) => (Items::Tensors(example), objects),
        name => (Items::Objects { type_name: name?.clone() }, objects),
    };
    Some(Contents { items, count, step: None })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn told_of(names: &str, types: &str) -> String {
        let link = |name: &str| if name == "*" { Link::Item } else { Link::Attribute(name.into()) };
        let path = HolderPath { root: Root::Unknown, links: names.split(' ').map(link).collect() };
        let Holder::Path(path) = told(&path, &Vec::from_iter(types.split(' ').map(String::from))) else {
            panic!()
        };
        path.links.iter().map(Link::to_string).collect()
    }

    #[test]
    fn a_path_is_told_without_a_chains_length_or_a_tables_insides() {
        assert_eq!(told_of("old net old net old net old net weight", ""), ".old.net.old.net.weight");
        assert_eq!(told_of("rows * * * data", ""), ".rows[*][*][*].data");
        assert_eq!(told_of("logs * _mgr blocks", "Net list DataFrame BlockManager tuple"), ".logs[*]");
    }
}
