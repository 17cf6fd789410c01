//! From a reference graph to grouped, named paths and their sizes. It knows nothing of Python's
//! layouts or of torch: a [`Heap`] describes the objects.
//!
//! A fast breadth-first walk gives every object one owner, with poor names waiting their turn.
//! Only the branches that hold something are then named, and merged with their indices erased.

mod merge;
mod referrers;
#[cfg(test)]
mod tests;
mod unreached;
mod visited;
mod walk;

pub use referrers::referrers;
use whyoom_evidence::{Bytes, Held, HolderPath, Holding, Link, Root, Sampled, Shape};

/// The address of an object, a multiple of 8.
pub type Object = usize;

/// How good a name a reference gives. Better ones are followed first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reference {
    /// An attribute or an item.
    Plain,
    /// Through a closure or a bound method, or from an optimizer to a weight.
    Indirect,
    /// To a class, a module or a calling frame.
    Poor,
    /// From a tensor to its history. Older histories, with smaller numbers, go first, so that a
    /// shared one belongs to the variable that has carried it.
    History(u64),
}

/// What a reference is called.
#[derive(Clone, Debug, PartialEq)]
pub enum Name {
    Link(Link),
    /// Nothing: its target is part of the same thing, like an instance's `__dict__`. The value is
    /// handed back as `context` when the target's own references are named.
    Through(usize),
}

/// The memory behind a tensor or array.
#[derive(Clone, Copy, Debug, Default)]
pub struct Data {
    /// Data at one address is counted once.
    pub address: usize,
    /// The block, if the recorder saw it allocated.
    pub block: Option<Held>,
    /// Otherwise its size.
    pub foreign: Bytes,
    /// How much of it this object can see.
    pub visible: Bytes,
    /// Whether it is this object's alone, and one reference leads to this object.
    pub is_sole: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Description {
    pub size: u32,
    pub data: Option<Data>,
    pub sampled: Option<Sampled>,
    pub graph_node: bool,
}

pub enum Author {
    User,
    Library(String),
}

/// The objects of one program at one instant.
pub trait Heap {
    /// Describes an object and adds its references to `out`.
    fn open(&mut self, object: Object, out: &mut Vec<(Object, Reference)>) -> Description;
    /// Names the references from `object` to each of `targets`. `context` is 0 unless `object` was
    /// reached by [`Name::Through`]. No names at all means that every target is an item.
    fn name(&mut self, object: Object, context: usize, targets: &[Object]) -> Vec<Name>;
    /// `None` for a mere wrapper, whose content should be named in its place.
    fn type_name(&mut self, object: Object) -> Option<String>;
    fn shape(&mut self, object: Object) -> Option<Shape>;
    /// The most items that a container will hold, where it has a limit.
    fn limit(&mut self, object: Object) -> Option<u64>;
    /// Whose class an instance has; `None` for Python's own types, which are everybody's.
    fn author(&mut self, object: Object) -> Option<Author>;
    /// Every object that could be part of a cycle.
    fn containers(&mut self, visit: &mut dyn FnMut(Object));
    /// `None` where the count says nothing about who else holds it.
    fn reference_count(&mut self, object: Object) -> Option<usize>;
    /// Names what it can of all the objects that only native code refers to, or of what is in them.
    fn native_roots(&mut self, held: &[Object]) -> Vec<(Root, Object)>;
    /// How well an object would name a cycle that it is in; the highest does.
    fn prominence(&mut self, object: Object) -> u8;
    /// The name of a cycle that `object` names, and where its code is defined.
    fn cycle_name(&mut self, object: Object) -> (String, Option<(String, u32)>);
    /// Asked now and then; `true` ends the walk early.
    fn must_stop(&mut self, objects: usize) -> bool;
}

/// Where the walk starts.
#[derive(Default)]
pub struct Roots {
    /// The user's scopes, outermost first. Each is explored wholly before the next.
    pub user: Vec<Vec<(Root, Object)>>,
    pub library: Vec<Vec<(Root, Object)>>,
    /// Objects not to enter, because their contents are among the roots.
    pub closed: Vec<Object>,
}

pub struct Survey {
    pub holdings: Vec<Holding>,
    pub objects: u64,
    pub partial: bool,
    /// The addresses of all the data that was found.
    pub claimed: rustc_hash::FxHashSet<usize>,
    /// The path to each wanted object that was found.
    pub paths: Vec<(Object, HolderPath)>,
}

/// Gives everything in `heap` to one path, and finds the paths of the `wanted` objects.
pub fn survey(heap: &mut impl Heap, roots: Roots, wanted: &[Object]) -> Survey {
    let mut walk = walk::Walk::default();
    walk.explore(heap, roots);
    if !walk.partial {
        unreached::adopt(&mut walk, heap);
    }
    sum_up(walk, heap, wanted)
}

/// A quick survey of only what the roots lead to by good names. Those paths are the same as in a whole one.
pub fn preview(heap: &mut impl Heap, roots: Roots) -> Survey {
    let mut walk = walk::Walk::default();
    walk.explore_scopes(heap, roots);
    Survey { partial: true, ..sum_up(walk, heap, &[]) }
}

fn sum_up(walk: walk::Walk, heap: &mut impl Heap, wanted: &[Object]) -> Survey {
    let holdings = merge::holdings(&walk, heap);
    let wanted: rustc_hash::FxHashSet<Object> = wanted.iter().copied().collect();
    let found = walk.nodes.iter().enumerate().filter(|(_, node)| wanted.contains(&node.object));
    let paths = found.map(|(index, node)| (node.object, walk.path(heap, index as u32))).collect();
    Survey {
        holdings,
        objects: walk.nodes.len() as u64,
        partial: walk.partial,
        claimed: walk.claimed.into_keys().collect(),
        paths,
    }
}
