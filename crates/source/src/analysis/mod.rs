//! What can be told about a program without running it. Each module adds questions to
//! [`Node`](crate::syntax::Node); the first ones know only Python, the last three know PyTorch.

mod calls;
pub(crate) mod flow;
mod names;
pub(crate) mod places;
pub(crate) mod stores;

mod autograd;
mod steps;
pub(crate) mod torch;

use std::hash::Hash;

use rustc_hash::FxHashSet;

/// Searches stop after this many places. Real chains are far shorter, and generated code must not
/// make a check take minutes.
const SEARCH_LIMIT: usize = 400;

/// Everything that `next` leads to from `start`, nearest first, `start` included.
pub(crate) fn closure<T: Clone + Eq + Hash>(start: T, mut next: impl FnMut(&T) -> Vec<T>) -> Vec<T> {
    let mut seen = FxHashSet::from_iter([start.clone()]);
    let (mut found, mut done) = (vec![start], 0);
    while done < found.len() && found.len() < SEARCH_LIMIT {
        let further = next(&found[done]);
        found.extend(further.into_iter().filter(|item| seen.insert(item.clone())));
        done += 1;
    }
    found
}
