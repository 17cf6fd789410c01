//! What Python's own rules say about a project. Each module adds questions to [`Node`](crate::Node).

mod calls;
mod dependents;
mod flow;
mod imports;
mod names;
mod places;
mod reachable;
mod stores;

use std::hash::Hash;

use rustc_hash::FxHashSet;

pub use self::flow::{Origin, Part};
pub use self::imports::ImportedFile;
pub use self::places::{Path, Step};
pub use self::stores::{How, Store};

/// Searches stop after this many places. Real chains are far shorter, and generated code must not
/// make a check take minutes.
const SEARCH_LIMIT: usize = 400;

/// Everything that `next` leads to from `start`, nearest first, `start` included.
pub fn closure<T: Clone + Eq + Hash>(start: T, mut next: impl FnMut(&T) -> Vec<T>) -> Vec<T> {
    let mut seen = FxHashSet::from_iter([start.clone()]);
    let (mut found, mut done) = (vec![start], 0);
    while done < found.len() && found.len() < SEARCH_LIMIT {
        let further = next(&found[done]);
        found.extend(further.into_iter().filter(|item| seen.insert(item.clone())));
        done += 1;
    }
    found
}
