//! A survey: who holds memory at one instant, whether or not anything is wrong with that.

use std::collections::{BTreeMap, HashMap, HashSet};

use whyoom_evidence::units::KIB;
use whyoom_evidence::{Bytes, Census, Device, HolderPath, Holding, Link, Root};
use whyoom_knowledge::frameworks::ipython::Kept;
use whyoom_knowledge::frameworks::usage::{is_array, is_tensor};

use crate::holders::{contents, told};
use crate::thresholds::{GRAPH_NODE, share, total};
use crate::{Contents, Holder, MemoryId};

/// A branch of a variable gets a line of its own if it holds this part of it.
const OWN_LINE: f64 = 0.4;
/// Data is listed from this size, and plain objects, of which every import leaves some, from this.
const LEAST_DATA: Bytes = 64 * KIB;
const LEAST_OBJECTS: Bytes = 4096 * KIB;

/// One path that keeps something alive.
#[derive(Clone, Debug, PartialEq)]
pub struct HolderEntry {
    pub holder: Holder,
    /// How much it holds, and where; `None` for a reference to one object.
    pub held: Option<(MemoryId, Bytes)>,
    pub remark: Option<Remark>,
    /// Set if the holder is IPython's and not the user's.
    pub kept: Option<Kept>,
}

/// What is at the end of the path.
#[derive(Clone, Debug, PartialEq)]
pub enum Remark {
    Contents(Contents),
    /// An object of this type, with more inside.
    Type(String),
    /// Not the object that was asked about, but another with the same storage.
    SharesMemory,
}

/// Every holder of a census, largest first. No byte is in two of them.
pub fn largest_holders(census: &Census, in_notebook: bool) -> Vec<HolderEntry> {
    let mut groups: HashMap<(MemoryId, &Root), Vec<(&Holding, Bytes)>> = HashMap::new();
    for holding in &census.holdings {
        // The interpreter's own tables have no name, and are nobody's to release.
        let is_named = !matches!(holding.path.root, Root::Unnamed { .. });
        let objects = u64::from(is_named)
            * holding.object_bytes.saturating_add(holding.graph_nodes.saturating_mul(GRAPH_NODE));
        let mut sizes = BTreeMap::from([(MemoryId::Cpu, holding.array_bytes), (MemoryId::Host, objects)]);
        for block in &holding.blocks {
            *sizes.entry(block.device.into()).or_default() += block.bytes;
        }
        for (memory, bytes) in sizes.into_iter().filter(|(_, bytes)| *bytes > 0) {
            groups.entry((memory, &holding.path.root)).or_default().push((holding, bytes));
        }
    }
    let mut found = Vec::new();
    for ((memory, _), group) in groups.into_iter().filter(|((_, root), _)| **root != Root::Unknown) {
        divide(&group, 0, &mut |path, bytes, remark| {
            let kept = Kept::of(path).filter(|_| in_notebook);
            found.push(HolderEntry { holder: told(path, &[]), held: Some((memory, bytes)), remark, kept });
        });
    }
    let mut unheld: BTreeMap<Device, Bytes> = BTreeMap::new();
    census.unheld.iter().for_each(|block| *unheld.entry(block.device).or_default() += block.bytes);
    found.extend(unheld.into_iter().map(|(device, bytes)| HolderEntry {
        holder: Holder::NoObject,
        held: Some((device.into(), bytes)),
        remark: None,
        kept: None,
    }));
    let least = |memory| if memory == MemoryId::Host { LEAST_OBJECTS } else { LEAST_DATA };
    found.retain(|entry| entry.held.is_some_and(|(memory, bytes)| bytes >= least(memory)));
    found.sort_by_cached_key(|entry| {
        let path = if let Holder::Path(path) = &entry.holder { path.to_string() } else { String::new() };
        (std::cmp::Reverse(entry.held.map(|(_, bytes)| bytes)), path)
    });
    found
}

/// Lists holdings whose paths agree in their first `depth` links.
fn divide(
    group: &[(&Holding, Bytes)],
    depth: usize,
    list: &mut impl FnMut(&HolderPath, Bytes, Option<Remark>),
) {
    let bytes = |entries: &[(&Holding, Bytes)]| total(entries.iter().map(|entry| entry.1));
    let mut branches: HashMap<Option<&Link>, Vec<_>> = HashMap::new();
    group.iter().for_each(|entry| branches.entry(entry.0.path.links.get(depth)).or_default().push(*entry));
    let mut rest = Vec::new();
    for (link, branch) in branches {
        if link.is_some() && share(bytes(&branch), bytes(group)) >= OWN_LINE {
            divide(&branch, depth + 1, list);
        } else {
            rest.extend(branch);
        }
    }
    let Some(&(main, _)) = rest.iter().max_by_key(|entry| entry.1) else { return };
    let is_alone = rest.len() == 1;
    let links = if is_alone { &main.path.links[..] } else { &main.path.links[..depth] };
    let is_data = main.types.last().is_some_and(|name| is_tensor(name) || is_array(name));
    let remark = if is_alone && (is_data || links.contains(&Link::Graph)) {
        contents(main).map(Remark::Contents)
    } else {
        // Items may be of any type, so their container is named.
        main.types
            .get(links.len() - usize::from(links.last() == Some(&Link::Item)))
            .cloned()
            .map(Remark::Type)
    };
    list(&HolderPath { root: main.path.root.clone(), links: links.to_vec() }, bytes(&rest), remark);
}

/// The holders in a census that looked for the references to one object.
pub fn references(census: &Census, in_notebook: bool) -> Vec<HolderEntry> {
    let (mut found, mut paths) = (Vec::new(), HashSet::new());
    for holding in &census.holdings {
        if paths.insert(holding.path.to_string()) {
            found.push(HolderEntry {
                holder: Holder::Path(holding.path.clone()),
                held: None,
                remark: holding.example.as_ref().map(|_| Remark::SharesMemory),
                kept: Kept::of(&holding.path).filter(|_| in_notebook),
            });
        }
    }
    found
}
