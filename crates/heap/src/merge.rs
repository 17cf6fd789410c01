//! From the tree of owners to holdings: objects that one path leads to are merged, and small
//! branches are folded into their parents.

use rustc_hash::{FxHashMap, FxHashSet};
use whyoom_evidence::units::KIB;
use whyoom_evidence::{Bytes, Device, Held, HolderPath, Holding, Link, Root, Sampled, StackId};

use crate::walk::{ROOT, Walk};
use crate::{Author, Heap, Name};

/// A branch must weigh this much to be named. Python objects weigh their bytes.
const NAMED_WEIGHT: u64 = 512 * KIB;
/// Data weighs more than its bytes, since it is what people look for: 64 KiB of it is named,
const DATA_WEIGHT: u64 = 8;
/// and so are 16 blocks of any size,
const BLOCK_WEIGHT: u64 = NAMED_WEIGHT / 16;
/// or 128 autograd nodes.
const GRAPH_NODE_WEIGHT: u64 = NAMED_WEIGHT / 128;
/// Two histories are named however short they are, since they may be the first of many.
const HISTORY_WEIGHT: u64 = NAMED_WEIGHT / 2;
/// A lone object deep in a structure, like one layer's weight, must be this part of the whole.
/// That bounds the size of a census for models of any size.
const LONE_SHARE: u64 = 256;
/// A path that leads to this many objects could be a growing container, and is never "lone".
const CROWD: usize = 3;
/// So many objects with no data below them are not worth telling apart any further.
const PLAIN_CROWD: usize = 4096;
/// Nobody would type a longer path.
const LONGEST_PATH: usize = 16;
/// Only the items of a container this small are searched for the next of its kind.
const MOST_BRANCHES: usize = 8;
const MOST_RIVALS: usize = 6;
const MOST_SAMPLED_STACKS: usize = 8;

struct Merger<'a, H> {
    walk: &'a Walk,
    heap: &'a mut H,
    /// The children of node `n` are `children[starts[n]..starts[n + 1]]`.
    starts: Vec<u32>,
    children: Vec<u32>,
    weights: Vec<u64>,
    /// Whether there is data or history at or below a node, and whether the node is itself history, or
    /// has a sampled stack.
    marks: Vec<u8>,
    lone_weight: u64,
    rivals: FxHashMap<u32, Vec<u32>>,
    /// Containers that are counted with the one of the same name above them.
    hoisted: FxHashSet<u32>,
    holdings: Vec<Holding>,
}

const HAS_DATA: u8 = 1;
const GRAPH_NODE: u8 = 2;
const SAMPLED: u8 = 4;

#[derive(Default)]
struct Tally {
    holding: Holding,
    blocks: FxHashMap<(Device, StackId), Held>,
    sampled: FxHashMap<StackId, Bytes>,
    largest: Option<(Bytes, u32)>,
}

impl Tally {
    fn add_block(&mut self, block: Held) {
        let sum = self.blocks.entry((block.device, block.stack));
        let sum = sum.or_insert(Held { bytes: 0, count: 0, parameters: 0, shared: 0, ..block });
        sum.bytes += block.bytes;
        sum.count += block.count;
        sum.parameters += block.parameters;
        sum.shared += block.shared;
    }

    fn absorb(&mut self, other: Tally) {
        other.blocks.into_values().for_each(|block| self.add_block(block));
        other.sampled.into_iter().for_each(|(stack, bytes)| *self.sampled.entry(stack).or_default() += bytes);
        self.holding.visible_bytes += other.holding.visible_bytes;
        self.holding.sole_bytes += other.holding.sole_bytes;
        self.holding.array_bytes += other.holding.array_bytes;
        self.holding.object_bytes += other.holding.object_bytes;
        self.holding.graph_nodes += other.holding.graph_nodes;
        self.largest = self.largest.max(other.largest);
    }
}

pub fn holdings(walk: &Walk, heap: &mut impl Heap) -> Vec<Holding> {
    let mut merger = Merger::new(walk, heap);
    let mut by_root: FxHashMap<&Root, Vec<u32>> = FxHashMap::default();
    for (index, node) in walk.nodes.iter().enumerate().filter(|(_, node)| node.parent & ROOT != 0) {
        by_root.entry(&walk.roots[(node.parent & !ROOT) as usize]).or_default().push(index as u32);
    }
    let mut rest = Tally::default();
    for (root, members) in by_root {
        if merger.weight(&members) < NAMED_WEIGHT {
            merger.fold(&members, &mut rest);
            continue;
        }
        let mut place =
            Holding { path: HolderPath { root: root.clone(), links: Vec::new() }, ..Holding::default() };
        let tally = merger.descend(&mut place, members);
        merger.emit(tally);
    }
    rest.holding.counts = vec![1];
    rest.holding.types = vec![String::new()];
    merger.emit(rest);
    merger.holdings.sort_by_cached_key(|holding| holding.path.to_string());
    merger.holdings
}

impl<'a, H: Heap> Merger<'a, H> {
    fn new(walk: &'a Walk, heap: &'a mut H) -> Self {
        let count = walk.nodes.len();
        let mut weights: Vec<u64> = walk.nodes.iter().map(|node| u64::from(node.size)).collect();
        let mut marks = vec![0; count];
        for (&index, data) in &walk.data {
            let block = data.block.map_or(0, |block| block.bytes * DATA_WEIGHT + BLOCK_WEIGHT);
            weights[index as usize] += block + data.foreign * DATA_WEIGHT;
            marks[index as usize] |= HAS_DATA;
        }
        for &(index, _) in walk.graph_nodes.values() {
            weights[index as usize] += GRAPH_NODE_WEIGHT;
            marks[index as usize] |= HAS_DATA | GRAPH_NODE;
        }
        walk.sampled.keys().for_each(|&index| marks[index as usize] |= SAMPLED);
        let lone_weight = weights.iter().sum::<u64>() / LONE_SHARE;
        for &(index, tensor) in walk.graph_nodes.values() {
            weights[index as usize] +=
                if walk.nodes[index as usize].parent == tensor { HISTORY_WEIGHT } else { 0 };
        }

        let mut starts = vec![0_u32; count + 1];
        let owned = || walk.nodes.iter().enumerate().rev().filter(|(_, node)| node.parent & ROOT == 0);
        for (index, node) in owned() {
            let parent = node.parent as usize;
            starts[parent] += 1;
            weights[parent] += weights[index];
            marks[parent] |= marks[index] & HAS_DATA;
        }
        for index in 1..=count {
            starts[index] += starts[index - 1];
        }
        let mut children = vec![0; starts[count] as usize];
        for (index, node) in owned() {
            starts[node.parent as usize] -= 1;
            children[starts[node.parent as usize] as usize] = index as u32;
        }

        let mut rivals: FxHashMap<u32, Vec<u32>> = FxHashMap::default();
        for (&tensor, &first) in &walk.joins {
            rivals.entry(first).or_default().push(tensor);
        }
        let (hoisted, holdings) = Default::default();
        Merger { walk, heap, starts, children, weights, marks, lone_weight, rivals, hoisted, holdings }
    }

    fn children(&self, index: u32) -> &[u32] {
        &self.children[self.starts[index as usize] as usize..self.starts[index as usize + 1] as usize]
    }

    fn weight(&self, members: &[u32]) -> u64 {
        members.iter().map(|&index| self.weights[index as usize]).sum()
    }

    fn count_one(&self, index: u32, tally: &mut Tally) {
        let marks = self.marks[index as usize];
        if marks & GRAPH_NODE != 0 {
            tally.holding.graph_nodes += 1;
            return;
        }
        tally.holding.object_bytes += u64::from(self.walk.nodes[index as usize].size);
        if let Some(sampled) = (marks & SAMPLED != 0).then(|| self.walk.sampled.get(&index)).flatten() {
            *tally.sampled.entry(sampled.stack).or_default() += sampled.bytes;
        }
        if let Some(data) = (marks & HAS_DATA != 0).then(|| self.walk.data.get(&index)).flatten() {
            data.block.into_iter().for_each(|block| tally.add_block(block));
            tally.holding.array_bytes += data.foreign;
            tally.holding.sole_bytes +=
                if data.is_sole { data.block.map_or(data.foreign, |it| it.bytes) } else { 0 };
            tally.holding.visible_bytes += self.walk.moved_visible.get(&index).unwrap_or(&data.visible);
            tally.largest = tally.largest.max(Some((data.visible, index)));
        }
    }

    /// Counts these nodes and everything below them.
    fn fold(&self, members: &[u32], tally: &mut Tally) {
        let mut pending = members.to_vec();
        while let Some(index) = pending.pop() {
            self.count_one(index, tally);
            pending.extend(self.children(index).iter().filter(|child| !self.hoisted.contains(child)));
        }
    }

    /// Names what is below `members`, which all stand at the end of `place`'s path. Returns what
    /// stays at that place.
    fn descend(&mut self, place: &mut Holding, members: Vec<u32>) -> Tally {
        let mut tally = Tally::default();
        let first = self.walk.nodes[members[0] as usize].object;
        let content = self.children(members[0]).first().map(|&child| self.walk.nodes[child as usize].object);
        let type_name = self.heap.type_name(first).or_else(|| self.heap.type_name(content?));
        place.counts.push(members.len() as u64);
        place.types.push(type_name.unwrap_or_default());
        let outer_limit = place.limit;
        place.limit = self.heap.limit(first).or(outer_limit);
        let outer_library = place.library.clone();
        match (members.len() < CROWD).then(|| self.heap.author(first)).flatten() {
            Some(Author::Library(name)) => place.library = Some(name),
            Some(Author::User) => place.library = None,
            None => {}
        }

        let plain = members.iter().all(|&index| self.marks[index as usize] & !SAMPLED == 0);
        let last = place.path.links.last().cloned();
        if last == Some(Link::Graph) {
            tally.holding.rivals = self.rivals_of(&members);
            self.fold(&members, &mut tally);
        } else if place.path.links.len() == LONGEST_PATH || (plain && members.len() >= PLAIN_CROWD) {
            self.fold(&members, &mut tally);
        } else {
            for (link, group) in self.group(&members, last.as_ref(), &mut tally) {
                let weight = self.weight(&group);
                if weight < NAMED_WEIGHT {
                    self.fold(&group, &mut tally);
                    continue;
                }
                let lone = group.len() < CROWD && link != Link::Graph && weight < self.lone_weight;
                place.path.links.push(link);
                let below = self.descend(place, group);
                place.path.links.pop();
                if lone { tally.absorb(below) } else { self.emit(below) }
            }
        }

        let here = &mut tally.holding;
        (here.path, here.limit) = (place.path.clone(), place.limit);
        (here.counts, here.types) = (place.counts.clone(), place.types.clone());
        place.counts.pop();
        place.types.pop();
        place.limit = outer_limit;
        here.library = std::mem::replace(&mut place.library, outer_library);
        tally
    }

    /// Counts `members` and their unnamed parts, and sorts their children by name.
    fn group(
        &mut self,
        members: &[u32],
        last: Option<&Link>,
        tally: &mut Tally,
    ) -> FxHashMap<Link, Vec<u32>> {
        let mut groups: FxHashMap<Link, Vec<u32>> = FxHashMap::default();
        let mut pending: Vec<(u32, usize)> = members.iter().rev().map(|&index| (index, 0)).collect();
        while let Some((index, context)) = pending.pop() {
            self.count_one(index, tally);
            let (children, names) = self.named_children(index, context);
            if children.is_empty() {
                continue;
            }
            if names.is_empty() {
                // A tree such as `.parts[*].parts[*]` is one place too.
                if let Some(link @ Link::Attribute(_)) = last.filter(|_| children.len() <= MOST_BRANCHES) {
                    let inner: Vec<_> =
                        children.iter().filter_map(|&item| self.find(item, 0, link)).collect();
                    self.hoisted.extend(&inner);
                    pending.extend(inner.into_iter().map(|container| (container, 0)));
                }
                groups.entry(Link::Item).or_default().extend(children);
                continue;
            }
            for (child, name) in children.into_iter().zip(names) {
                match name {
                    Name::Through(context) => pending.push((child, context)),
                    // A linked list is one place, not one for each cell. So are functions that each wrap the last.
                    Name::Link(link @ (Link::Attribute(_) | Link::Closure(_)))
                        if Some(&link) == last && self.is_alike(child, members[0]) =>
                    {
                        pending.push((child, 0))
                    }
                    Name::Link(link) => groups.entry(link).or_default().push(child),
                }
            }
        }
        groups
    }

    /// `block.attention.attention` is no list if the two are of different types.
    fn is_alike(&mut self, one: u32, other: u32) -> bool {
        let [one, other] =
            [one, other].map(|index| self.heap.type_name(self.walk.nodes[index as usize].object));
        one == other
    }

    fn named_children(&mut self, index: u32, context: usize) -> (Vec<u32>, Vec<Name>) {
        let children =
            Vec::from_iter(self.children(index).iter().copied().filter(|it| !self.hoisted.contains(it)));
        let targets: Vec<_> = children.iter().map(|&child| self.walk.nodes[child as usize].object).collect();
        let names = match targets[..] {
            [] => Vec::new(),
            _ => self.heap.name(self.walk.nodes[index as usize].object, context, &targets),
        };
        (children, names)
    }

    /// The child that `link` leads to.
    fn find(&mut self, index: u32, context: usize, link: &Link) -> Option<u32> {
        let (children, names) = self.named_children(index, context);
        children.into_iter().zip(names).find_map(|(child, name)| match name {
            Name::Through(inner) if context == 0 && inner != 0 => self.find(child, inner, link),
            name => (name == Name::Link(link.clone())).then_some(child),
        })
    }

    /// The other variables that lead into the history that starts at `members`.
    fn rivals_of(&mut self, members: &[u32]) -> Vec<HolderPath> {
        let [only] = members else { return Vec::new() };
        let mut tensors =
            self.rivals.get(&self.walk.nodes[*only as usize].parent).cloned().unwrap_or_default();
        tensors.sort_unstable();
        tensors.truncate(MOST_RIVALS);
        tensors.into_iter().map(|tensor| self.walk.path(self.heap, tensor)).collect()
    }

    fn emit(&mut self, tally: Tally) {
        let mut holding = tally.holding;
        holding.blocks = tally.blocks.into_values().collect();
        holding.blocks.sort_by_key(|block| (std::cmp::Reverse(block.bytes), block.stack));
        holding.sampled = tally.sampled.into_iter().map(|(stack, bytes)| Sampled { stack, bytes }).collect();
        holding.sampled.sort_by_key(|sampled| (std::cmp::Reverse(sampled.bytes), sampled.stack));
        holding.sampled.truncate(MOST_SAMPLED_STACKS);
        holding.example =
            tally.largest.and_then(|(_, index)| self.heap.shape(self.walk.nodes[index as usize].object));
        // A bare container on the way to something is not worth a line of its own.
        let bare = holding.blocks.is_empty() && holding.array_bytes == 0 && holding.graph_nodes == 0;
        if !bare || holding.object_bytes >= 16 * KIB {
            self.holdings.push(holding);
        }
    }
}
