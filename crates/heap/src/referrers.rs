//! Every reference to one object, each with the best path to whatever holds it.

use whyoom_evidence::{HolderPath, Holding, Root};

use crate::walk::{Node, ROOT, Walk, links_along};
use crate::{Heap, Object, Roots, Survey, unreached};

/// An object such as `None` has more references than anyone would read.
const MOST_REFERENCES: usize = 64;

/// The survey has a holding for each reference to `target`, best name first. After those come other
/// objects that share its data; only they have an `example`.
pub fn referrers(heap: &mut impl Heap, mut roots: Roots, target: Object) -> Survey {
    let variables = roots.user.iter().chain(&roots.library).flatten();
    let named = variables.filter(|(_, object)| *object == target);
    let mut paths: Vec<HolderPath> =
        named.map(|(root, _)| HolderPath { root: root.clone(), links: Vec::new() }).collect();

    // No path may lead through the target, so what only it holds is walked last.
    roots.closed.push(target);
    let mut walk = Walk::default();
    walk.explore(heap, roots);
    let own = walk.nodes.len() as u32;
    walk.nodes.push(Node { object: target, parent: ROOT | walk.roots.len() as u32, size: 0 });
    walk.roots.push(Root::Unknown);
    walk.finish(heap);
    let own = own..walk.nodes.len() as u32;
    if !walk.partial {
        unreached::adopt(&mut walk, heap);
    }

    // Naming an object can change what it refers to, so all are found before any is named.
    let mut references = Vec::new();
    let refers = |index: &u32| {
        heap.open(walk.nodes[*index as usize].object, &mut references);
        references.drain(..).any(|(object, _)| object == target)
    };
    let found: Vec<u32> = (0..walk.nodes.len() as u32).filter(refers).take(MOST_REFERENCES).collect();
    for index in found {
        let (root, mut chain) = walk.chain(index);
        chain.push(target);
        let links = links_along(heap, &chain);
        paths.push(if own.contains(&index) {
            let (name, defined_at) = heap.cycle_name(target);
            HolderPath { root: Root::Cycle { name, around: links, defined_at }, links: Vec::new() }
        } else {
            HolderPath { root, links }
        });
    }
    let mut holdings: Vec<Holding> =
        paths.into_iter().map(|path| Holding { path, ..Holding::default() }).collect();

    let address = walk.data.get(&own.start).map(|data| data.address);
    let shares =
        walk.data.iter().filter(|(index, data)| Some(data.address) == address && !own.contains(index));
    let mut sharers: Vec<u32> = shares.map(|(&index, _)| index).collect();
    sharers.sort_unstable();
    for index in sharers.into_iter().take(MOST_REFERENCES) {
        let example = Some(heap.shape(walk.nodes[index as usize].object).unwrap_or_default());
        holdings.push(Holding { path: walk.path(heap, index), example, ..Holding::default() });
    }
    Survey {
        holdings,
        objects: walk.nodes.len() as u64,
        partial: walk.partial,
        claimed: Default::default(),
        paths: Vec::new(),
    }
}
