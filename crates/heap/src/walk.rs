//! The breadth-first walk that gives every object one owner.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rustc_hash::FxHashMap;
use whyoom_evidence::{HolderPath, Link, Root, Sampled};

use crate::visited::Visited;
use crate::{Data, Heap, Name, Object, Reference, Roots};

/// Set in a node's `parent` when the rest of it is an index into the roots.
pub const ROOT: u32 = 1 << 31;
/// The heap is asked whether to stop after this many objects.
const PATIENCE: usize = 1 << 14;

pub struct Node {
    pub object: Object,
    pub parent: u32,
    pub size: u32,
}

#[derive(Default)]
pub struct Walk {
    /// Owners come before what they own.
    pub nodes: Vec<Node>,
    pub roots: Vec<Root>,
    pub data: FxHashMap<u32, Data>,
    pub sampled: FxHashMap<u32, Sampled>,
    /// The node that owns the data at each address.
    pub claimed: FxHashMap<usize, u32>,
    /// Where several views share data, what they can see is counted for the one that has claimed it.
    pub moved_visible: FxHashMap<u32, u64>,
    /// For each autograd node: its place in `nodes`, and that of the tensor whose history it is.
    pub graph_nodes: FxHashMap<Object, (u32, u32)>,
    /// For a tensor whose history runs into an older tensor's: the first tensor of that line.
    pub joins: FxHashMap<u32, u32>,
    pub visited: Visited,
    pub partial: bool,
    opened: usize,
    indirect: Vec<(u32, Object)>,
    poor: Vec<(u32, Object)>,
    histories: BinaryHeap<Reverse<(u64, u32, Object)>>,
    /// The tensor whose history is being walked.
    history_of: Option<u32>,
    references: Vec<(Object, Reference)>,
}

impl Walk {
    pub fn explore(&mut self, heap: &mut impl Heap, roots: Roots) {
        self.explore_scopes(heap, roots);
        self.finish(heap);
    }

    /// Leaves out poor references, which lead through classes and modules to nearly everything.
    pub fn explore_scopes(&mut self, heap: &mut impl Heap, roots: Roots) {
        for object in roots.closed {
            self.visited.insert(object);
        }
        for scope in roots.user {
            scope.into_iter().for_each(|(root, object)| self.add_root(root, object));
            self.follow_plain(heap);
        }
        self.follow_indirect(heap);
        // The user's histories go before the libraries, so that a walk cut short has seen them.
        self.follow_histories(heap);
        for scope in roots.library {
            scope.into_iter().for_each(|(root, object)| self.add_root(root, object));
            self.follow_plain(heap);
        }
        self.follow_indirect(heap);
        self.follow_histories(heap);
    }

    pub fn add_root(&mut self, root: Root, object: Object) {
        if self.add(ROOT | self.roots.len() as u32, object) {
            self.roots.push(root);
        }
    }

    /// Follows every kind of reference until none is left.
    pub fn finish(&mut self, heap: &mut impl Heap) {
        loop {
            self.follow_indirect(heap);
            self.follow_histories(heap);
            if self.poor.is_empty() || self.partial {
                return;
            }
            for (parent, object) in std::mem::take(&mut self.poor) {
                self.add(parent, object);
            }
        }
    }

    fn add(&mut self, parent: u32, object: Object) -> bool {
        let new = self.visited.insert(object);
        if new {
            self.nodes.push(Node { object, parent, size: 0 });
        }
        new
    }

    fn follow_indirect(&mut self, heap: &mut impl Heap) {
        self.follow_plain(heap);
        while !self.indirect.is_empty() {
            for (parent, object) in std::mem::take(&mut self.indirect) {
                self.add(parent, object);
            }
            self.follow_plain(heap);
        }
    }

    fn follow_histories(&mut self, heap: &mut impl Heap) {
        while let Some(Reverse((_, tensor, object))) = self.histories.pop() {
            self.history_of = Some(tensor);
            if !self.add(tensor, object) {
                self.meet(object);
            }
            self.follow_indirect(heap);
        }
        self.history_of = None;
    }

    /// Notes that the history being walked has run into `object`, which is already owned.
    fn meet(&mut self, object: Object) {
        if let (Some(tensor), Some(&(_, owner))) = (self.history_of, self.graph_nodes.get(&object)) {
            let first = self.joins.get(&owner).copied().unwrap_or(owner);
            if first != tensor {
                self.joins.entry(tensor).or_insert(first);
            }
        }
    }

    fn claim(&mut self, index: u32, mut data: Data) {
        if data.block.is_some() || data.foreign > 0 {
            let owner = *self.claimed.entry(data.address).or_insert(index);
            if let Some(first) = self.data.get_mut(&owner) {
                first.is_sole = false;
                // A parameter may have adopted a tensor that another variable still has.
                let parameters = data.block.map_or(0, |block| block.parameters);
                first.block.iter_mut().for_each(|block| block.parameters = block.parameters.max(parameters));
                // What any view of it can see is in use, whoever has that view. The whole says nothing: torch keeps
                // the object of a view's base alive.
                let whole = first.block.map_or(first.foreign, |block| block.bytes);
                if data.visible < whole {
                    self.moved_visible.insert(index, 0);
                    let seen = self.moved_visible.entry(owner).or_insert(first.visible);
                    *seen = whole.min(*seen + data.visible);
                }
                (data.block, data.foreign) = (None, 0);
            }
        }
        self.data.insert(index, data);
    }

    fn follow_plain(&mut self, heap: &mut impl Heap) {
        let mut references = std::mem::take(&mut self.references);
        while self.opened < self.nodes.len() && !self.partial {
            let (index, object) = (self.opened as u32, self.nodes[self.opened].object);
            self.opened += 1;
            self.partial = self.opened.is_multiple_of(PATIENCE) && heap.must_stop(self.nodes.len());

            let description = heap.open(object, &mut references);
            self.nodes[index as usize].size = description.size;
            if let Some(data) = description.data {
                self.claim(index, data);
            }
            self.sampled.extend(description.sampled.map(|sampled| (index, sampled)));
            if description.graph_node {
                self.graph_nodes.insert(object, (index, self.history_of.unwrap_or(index)));
            }
            for (target, reference) in references.drain(..) {
                match reference {
                    Reference::Plain => {
                        if !self.add(index, target) && description.graph_node {
                            self.meet(target);
                        }
                    }
                    Reference::History(age) => self.histories.push(Reverse((age, index, target))),
                    _ if self.visited.contains(target) => {}
                    Reference::Indirect => self.indirect.push((index, target)),
                    Reference::Poor => self.poor.push((index, target)),
                }
            }
        }
        self.references = references;
    }

    /// The path to one node.
    pub fn path(&self, heap: &mut impl Heap, index: u32) -> HolderPath {
        let (root, chain) = self.chain(index);
        HolderPath { root, links: links_along(heap, &chain) }
    }

    /// A node's root, and the objects from there to the node.
    pub fn chain(&self, mut index: u32) -> (Root, Vec<Object>) {
        let mut chain = Vec::new();
        while index & ROOT == 0 {
            chain.push(self.nodes[index as usize].object);
            index = self.nodes[index as usize].parent;
        }
        chain.reverse();
        (self.roots[(index & !ROOT) as usize].clone(), chain)
    }
}

/// Names the references from each object of `chain` to the next.
pub fn links_along(heap: &mut impl Heap, chain: &[Object]) -> Vec<Link> {
    let (mut links, mut context) = (Vec::new(), 0);
    for pair in chain.windows(2) {
        context = match heap.name(pair[0], context, &pair[1..]).pop().unwrap_or(Name::Link(Link::Item)) {
            Name::Link(link) => {
                if link == Link::Item || links.last() != Some(&link) {
                    links.push(link);
                }
                0
            }
            Name::Through(context) => context,
        };
    }
    links
}
