//! Who holds memory at one instant, whether or not anything is wrong with that.

use std::collections::{BTreeMap, HashMap};

use whyoom_evidence::units::{KIB, size};
use whyoom_evidence::{Bytes, Census, Device, HolderPath, Holding, Link, Root};

use crate::holders::{contents, shown};
use crate::notebook::Keeper;
use crate::thresholds::{GRAPH_NODE, share, total};
use crate::{Cause, Note};

/// A branch of a variable gets a line of its own if it holds this part of it.
const OWN_LINE: f64 = 0.4;
/// Data is listed from this size, and plain objects, of which every import leaves some, from this.
const LEAST_DATA: Bytes = 64 * KIB;
const LEAST_OBJECTS: Bytes = 4096 * KIB;
const NO_OBJECT: &str = "<no Python object>";

/// One path that keeps something alive.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Standing {
    pub path: String,
    pub memory: Option<String>,
    pub bytes: Option<Bytes>,
    /// A few words on what is there.
    pub remark: Option<String>,
    /// How to release it, if the holder is IPython's and not the user's.
    pub advice: Option<&'static str>,
}

impl Standing {
    pub fn note(&self) -> Note {
        let message = match self.bytes.zip(self.memory.as_ref()) {
            Some((bytes, memory)) => format!("`{}` holds {} on {memory}", self.path, size(bytes)),
            None => format!("`{}` keeps it alive", self.path),
        };
        Note {
            message: self.advice.map(|advice| format!("{message}: {advice}")).unwrap_or(message),
            memory: self.memory.clone(),
            holder: Some(self.path.clone()),
            bytes: self.bytes,
            ..Note::default()
        }
    }
}

/// Every holder of a census, largest first. No byte is in two of them.
pub fn largest_holders(census: &Census, in_notebook: bool) -> Vec<Standing> {
    let mut groups: HashMap<(String, &Root), Vec<(&Holding, Bytes)>> = HashMap::new();
    for holding in &census.holdings {
        // The interpreter's own tables have no name, and are nobody's to release.
        let is_named = !matches!(holding.path.root, Root::Unnamed { .. });
        let objects = u64::from(is_named)
            * holding.object_bytes.saturating_add(holding.graph_nodes.saturating_mul(GRAPH_NODE));
        let mut sizes =
            BTreeMap::from([(Device::Cpu.to_string(), holding.array_bytes), ("host".into(), objects)]);
        for block in &holding.blocks {
            *sizes.entry(block.device.to_string()).or_default() += block.bytes;
        }
        for (memory, bytes) in sizes.into_iter().filter(|(_, bytes)| *bytes > 0) {
            groups.entry((memory, &holding.path.root)).or_default().push((holding, bytes));
        }
    }
    let mut found = Vec::new();
    for ((memory, _), group) in groups.into_iter().filter(|((_, root), _)| **root != Root::Unknown) {
        divide(&group, 0, &mut |path, bytes, remark| {
            let advice = Keeper::of(path).filter(|_| in_notebook).map(Keeper::advice);
            let (memory, bytes) = (Some(memory.clone()), Some(bytes));
            found.push(Standing { path: shown(path), memory, bytes, remark, advice });
        });
    }
    let mut unheld: BTreeMap<Device, Bytes> = BTreeMap::new();
    census.unheld.iter().for_each(|block| *unheld.entry(block.device).or_default() += block.bytes);
    found.extend(unheld.into_iter().map(|(device, bytes)| Standing {
        path: NO_OBJECT.into(),
        memory: Some(device.to_string()),
        bytes: Some(bytes),
        remark: Some("native code has it, as cuBLAS has its workspace".into()),
        advice: None,
    }));
    let least =
        |holder: &Standing| if holder.memory.as_deref() == Some("host") { LEAST_OBJECTS } else { LEAST_DATA };
    found.retain(|holder| holder.bytes >= Some(least(holder)));
    found.sort_by(|a, b| (b.bytes, &a.path).cmp(&(a.bytes, &b.path)));
    found
}

/// Lists holdings whose paths agree in their first `depth` links.
fn divide(
    group: &[(&Holding, Bytes)],
    depth: usize,
    list: &mut impl FnMut(&HolderPath, Bytes, Option<String>),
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
    let is_data =
        ["Tensor", "Parameter", "numpy.ndarray"].map(|name| main.types.last().is_some_and(|t| t == name));
    let remark = if is_alone && (is_data.contains(&true) || links.contains(&Link::Graph)) {
        contents(main, Cause::Retained)
    } else {
        // Items may be of any type, so their container is named.
        main.types.get(links.len() - usize::from(links.last() == Some(&Link::Item))).cloned()
    };
    list(&HolderPath { root: main.path.root.clone(), links: links.to_vec() }, bytes(&rest), remark);
}

/// The holders in a census that looked for the references to one object.
pub fn references(census: &Census, in_notebook: bool) -> Vec<Standing> {
    let mut found: Vec<Standing> = Vec::new();
    for holding in &census.holdings {
        let path = holding.path.to_string();
        if found.iter().all(|known| known.path != path) {
            found.push(Standing {
                path,
                remark: holding.example.as_ref().map(|_| "shares its memory".into()),
                advice: Keeper::of(&holding.path).filter(|_| in_notebook).map(Keeper::advice),
                ..Standing::default()
            });
        }
    }
    found
}
