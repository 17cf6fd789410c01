//! Which lines were seen to change a holder. Once a census has named one that grows, the recorder
//! follows the program line by line for about a step.

use serde::{Deserialize, Serialize};

use crate::{HolderPath, Link, Process, Root, StackId};

/// What was seen of one holder.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Observation {
    /// The path of one of a census's holdings, or the start of one.
    pub holder: HolderPath,
    /// How many objects the path led to when the watch began, and at the last change.
    pub before: u64,
    pub after: u64,
    /// The most frequent first.
    pub stores: Vec<Store>,
}

/// One way in which one stack changed a holder.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Store {
    /// It ends at the very line that was running, whether the user's or a library's.
    pub stack: StackId,
    pub change: Change,
    pub times: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Change {
    /// The path led to more objects, as after `append`, a new key, or a tensor in place of `None`.
    #[default]
    Added,
    /// It led to as many, with more bytes, as after `x = torch.cat([x, y])`.
    Enlarged,
    /// It led to others or, if it goes on into autograd history, to a tensor that was changed in place.
    Replaced,
    /// It led to fewer.
    Removed,
}

impl Observation {
    /// The stores by which the holder grew, the most frequent first. Putting one object in place of
    /// another lengthens a history or a linked list, so it counts for those, and where nothing else was seen.
    pub fn growth(&self) -> impl Iterator<Item = &Store> {
        let is_gain = |store: &Store| matches!(store.change, Change::Added | Change::Enlarged);
        let replacing_counts = self.holder.links.contains(&Link::Graph) || !self.stores.iter().any(is_gain);
        self.stores
            .iter()
            .filter(move |store| is_gain(store) || (replacing_counts && store.change == Change::Replaced))
    }
}

impl HolderPath {
    /// The path on into the autograd history of what this one leads to.
    pub fn into_history(mut self) -> HolderPath {
        if !self.links.contains(&Link::Graph) {
            self.links.push(Link::Graph);
        }
        self
    }

    /// Whether this is `start` or goes on from it, wherever a running function had got to.
    pub fn starts_with(&self, start: &HolderPath) -> bool {
        let same_root = match (&self.root, &start.root) {
            (Root::Local { function, file, name, .. }, Root::Local { function: f, file: p, name: n, .. }) => {
                (function, file, name) == (f, p, n)
            }
            // Python deletes the script's `__file__` when it ends, which may be before a census.
            (Root::Global { module, file, name }, Root::Global { module: m, file: p, name: n }) => {
                (module, name) == (m, n) && (file == p || file.is_empty() || p.is_empty())
            }
            (root, other) => root == other,
        };
        same_root && self.links.starts_with(&start.links)
    }

    /// Whether this is `other`, as another census would write it.
    pub fn is_same(&self, other: &HolderPath) -> bool {
        self.links.len() == other.links.len() && self.starts_with(other)
    }
}

impl Process {
    /// The observation that follows `path` furthest.
    pub fn observation_of(&self, path: &HolderPath) -> Option<&Observation> {
        let along = self.observations.iter().filter(|seen| path.starts_with(&seen.holder));
        along.max_by_key(|seen| seen.holder.links.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path(line: u32, links: &[Link]) -> HolderPath {
        let root = Root::Local { function: "main".into(), file: "a.py".into(), line, name: "kept".into() };
        HolderPath { root, links: links.to_vec() }
    }

    #[test]
    fn a_global_is_the_same_once_its_script_has_ended() {
        let of = |file: &str| HolderPath {
            root: Root::Global { module: "__main__".into(), file: file.into(), name: "kept".into() },
            links: vec![Link::Item],
        };
        assert!(of("").starts_with(&of("a.py")) && !of("b.py").starts_with(&of("a.py")));
    }

    #[test]
    fn a_holding_finds_the_longest_start_of_its_path_at_any_line() {
        let seen = |links: &[Link]| Observation { holder: path(3, links), ..Observation::default() };
        let observations = vec![seen(&[Link::Item, Link::Index(0)]), seen(&[Link::Item])];
        let process = Process { observations, ..Process::default() };
        let length =
            |links: &[Link]| process.observation_of(&path(9, links)).map(|seen| seen.holder.links.len());
        assert_eq!(length(&[Link::Item, Link::Index(0), Link::Graph]), Some(2));
        assert_eq!(length(&[Link::Item, Link::Index(1)]), Some(1));
        assert_eq!(length(&[Link::Graph]), None);
    }

    #[test]
    fn replacing_is_growth_for_a_history_or_where_nothing_was_added() {
        let growth = |links: &[Link], changes: &[Change]| {
            let stores = changes.iter().map(|&change| Store { change, ..Store::default() }).collect();
            let seen = Observation { holder: path(1, links), stores, ..Observation::default() };
            seen.growth().map(|store| store.change).collect::<Vec<_>>()
        };
        let all = [Change::Replaced, Change::Removed, Change::Added];
        assert_eq!(growth(&[Link::Item], &all), [Change::Added]);
        assert_eq!(growth(&[Link::Graph], &all), [Change::Replaced, Change::Added]);
        assert_eq!(growth(&[], &all[..2]), [Change::Replaced]);
    }
}
