//! The loops that run a model, and whose turns are still only parts of a step. Each rule is a function.

use whyoom_evidence::LoopTrait::{
    CallsBackward, CallsOptimizer, CallsUser, FeedsTokensBack, InGenerate, InGenerator, NamesEpochs, User,
};

use super::tree::{Node, Tree};
use crate::LoopId;

/// A critic's updates, an attack's iterations or a sample's crops come in handfuls. A longer loop is
/// work in its own right.
const HANDFUL: u64 = 16;
/// So few replies would be too few steps to judge, and what grows within one is then all that there is to see.
const FEW_REPLIES: u64 = 7;
/// No model has more layers than this, and no update accumulates more batches.
const MOST_PIECES: u64 = 256;

/// Marks every part, from the inside out. Training comes first, since evaluation is judged against it.
pub(super) fn fold(tree: &mut Tree) {
    for id in tree.ids().rev() {
        let inner = &tree[id];
        if inner.forward == 0 && inner.backward == 0 {
            continue;
        }
        let is_part_of = |outer: &Node| {
            is_drawn_one_at_a_time(inner)
                || is_within_a_frameworks_batch(inner, outer)
                || match inner.backward {
                    0 => is_over_layers(inner) || is_a_librarys_detail(tree, id),
                    _ => {
                        accumulates_gradients(inner, outer)
                            || is_inner_training(inner, outer)
                            || is_over_two_players(inner, outer)
                            || is_one_update_of_a_task(inner, outer)
                    }
                }
        };
        if is_over_tokens(inner) || inner.parent.is_some_and(|outer| is_part_of(&tree[outer])) {
            tree.fold(id, id);
        }
    }
    for id in tree.ids().rev() {
        let inner = &tree[id];
        if inner.is_part || inner.forward == 0 || inner.backward > 0 || inner.is_over_a_loader() {
            continue;
        }
        let is_part_of_parent = |via: &LoopId| {
            let (passes, Some(outer)) = (tree[*via].passes(), tree[*via].parent) else { return false };
            let outer = &tree[outer];
            is_backpropagated_around(passes, outer)
                || works_through_one_batch(inner, passes, outer)
                || (*via == id && (repeats_a_call(inner, outer) || never_splits(inner, outer)))
        };
        let via = tree.chain(id).take_while(|&via| !tree[via].is_over_a_loader()).find(is_part_of_parent);
        via.into_iter().for_each(|via| tree.fold(id, via));
    }
}

/// Whether two things happen about as often as each other. One may be a turn ahead.
fn go_together(passes: u64, times: u64) -> bool {
    times > 0 && passes.saturating_mul(2) > times && times.saturating_mul(2) >= passes
}

/// The tokens of one `generate`, or of one reply of many.
fn is_over_tokens(inner: &Node) -> bool {
    let is_a_reply =
        inner.facts.is(FeedsTokensBack) && inner.parent.is_some() && inner.passes() > FEW_REPLIES;
    (inner.facts.is(InGenerate) || is_a_reply) && inner.backward == 0 && !inner.has_loader
}

/// A generator that gives one item to each turn of the loop around it.
fn is_drawn_one_at_a_time(inner: &Node) -> bool {
    let counts = &inner.facts.counts;
    inner.facts.is(InGenerator) && counts.passes > 1 && counts.turns < counts.passes.saturating_mul(2)
}

/// A library's loop that only works through what the one around it took from a loader, as
/// transformers' `Trainer` does with the pieces of an accumulated batch.
fn is_within_a_frameworks_batch(inner: &Node, outer: &Node) -> bool {
    // An evaluation inside it has a loader of its own.
    let is_outers = if inner.has_loader { inner.batches == 0 && outer.batches > 0 } else { outer.has_loader };
    !inner.facts.is(User) && !outer.facts.is(User) && is_outers
}

/// Most turns call another module than the turn before, as over layers or an ensemble.
fn is_over_layers(inner: &Node) -> bool {
    let counts = &inner.facts.counts;
    let later_turns = counts.forward.saturating_sub(counts.passes);
    counts.other_model.saturating_mul(2) > later_turns && !inner.has_loader && inner.has_at_most(MOST_PIECES)
}

/// A library's loop that takes no batches and calls no code of the user's, inside a loop that does.
fn is_a_librarys_detail(tree: &Tree, id: LoopId) -> bool {
    let is_the_programs =
        |id: LoopId| tree[id].facts.is(User) || tree[id].facts.is(CallsUser) || tree[id].has_loader;
    !is_the_programs(id) && tree.chain(id).any(is_the_programs)
}

/// The loop backpropagates, and the optimizer steps only after it.
fn accumulates_gradients(inner: &Node, outer: &Node) -> bool {
    let updates = |node: &Node| node.facts.is(CallsOptimizer) || node.facts.counts.optimizer > 0;
    let is_each_time =
        outer.facts.is(CallsOptimizer) || go_together(inner.passes(), outer.facts.counts.optimizer);
    is_each_time
        && !updates(inner)
        && !inner.is_over_a_loader()
        && !outer.facts.is(NamesEpochs)
        && inner.has_at_most(MOST_PIECES)
}

/// A handful of backward passes in each turn of a loop that has one of its own, as a critic has
/// before the generator's; or any number for a batch that the outer loop took and ran.
fn is_inner_training(inner: &Node, outer: &Node) -> bool {
    let trains = outer.facts.is(CallsBackward) || go_together(inner.passes(), outer.facts.counts.backward);
    let shares_batch = works_through_one_batch(inner, inner.passes(), outer);
    !inner.is_over_a_loader()
        && match inner.has_at_most(HANDFUL) {
            true => trains || shares_batch,
            false => shares_batch && inner.forward == 0 && outer.forward > 0,
        }
}

/// A single update in each turn of a loop that then runs the model itself, as meta-learning adapts to a task.
fn is_one_update_of_a_task(inner: &Node, outer: &Node) -> bool {
    inner.has_at_most(1)
        && !inner.has_loader
        && go_together(inner.passes(), outer.facts.counts.forward)
        && !outer.facts.is(NamesEpochs)
}

/// A turn for the discriminator and one for the generator, many times over.
fn is_over_two_players(inner: &Node, outer: &Node) -> bool {
    inner.has_at_most(2)
        && !inner.has_at_most(1)
        && inner.passes() > HANDFUL
        && !inner.has_loader
        && !outer.facts.is(NamesEpochs)
}

/// It runs before most of the outer loop's backward passes, as over a sequence or an episode.
/// Validation runs far less often.
fn is_backpropagated_around(passes: u64, outer: &Node) -> bool {
    outer.backward > 0 && passes.saturating_mul(2) > outer.backward
}

/// The outer loop takes a batch for each of its passes, and it takes none.
fn works_through_one_batch(inner: &Node, passes: u64, outer: &Node) -> bool {
    // A loop may also take a single batch to look at.
    let is_for_batches =
        outer.is_over_a_loader() || (!outer.facts.is(NamesEpochs) && inner.has_at_most(HANDFUL));
    !inner.has_loader && is_for_batches && go_together(passes, outer.batches)
}

/// A handful of calls in each turn of a loop that calls a model itself, as a decoder has after its encoder's.
fn repeats_a_call(inner: &Node, outer: &Node) -> bool {
    go_together(inner.passes(), outer.facts.counts.forward)
        && !outer.facts.is(NamesEpochs)
        && inner.has_at_most(HANDFUL)
}

/// A helper that would split a large input, which each turn of the outer loop calls with a small one, perhaps for several models.
fn never_splits(inner: &Node, outer: &Node) -> bool {
    inner.has_at_most(1)
        && inner.passes() > 1
        && go_together(inner.passes(), outer.facts.counts.turns)
        && outer.facts.is(User)
        && !outer.has_loader
        && !outer.facts.is(NamesEpochs)
}
