//! Whether what a step stores is still there many steps later.

use whyoom_source::{Kind, Node, Role, Store};

use super::module_state::is_truncated;

/// Words in the source of a loop over the micro-batches of one step.
const PARTS_OF_STEP: &[&str] = &["accum", "micro_", "microbatch", "batch_group"];

/// `loop_node` is the innermost step loop, or the function that is called for each step.
pub(super) fn piles_up<'a>(store: &Store<'a>, loop_node: Node<'a>) -> bool {
    store.outlives_turn_of(loop_node) && !is_let_go(store, loop_node) && !is_for_few_turns(store, loop_node)
}

fn is_let_go<'a>(store: &Store<'a>, loop_node: Node<'a>) -> bool {
    let removals = store.place.removals();
    // A queue is drained by another method.
    let empties = |removal: &Node<'a>| {
        loop_node.runs(*removal)
            || removal.is_call(&["pop", "popleft"]) && removal.scope() != store.site.scope()
    };
    removals.iter().any(empties)
        || removals.is_empty() && store.place.is_bounded()
        || is_truncated(store.place.outermost())
}

fn is_for_few_turns<'a>(store: &Store<'a>, loop_node: Node<'a>) -> bool {
    ends_with_step(store, loop_node)
        || is_reset_with_each_update(store, loop_node)
        || loop_node.is_short_loop() && store.place.outermost().is(Kind::Name)
        || only_differentiates(loop_node)
}

/// Whether a total starts again whenever the accumulated gradients are applied.
fn is_reset_with_each_update<'a>(store: &Store<'a>, loop_node: Node<'a>) -> bool {
    let resets = |write: Node<'a>| {
        write.given().is_some_and(|from| from.node.is_blank())
            && write.under(Kind::Assign, Role::Target).is_some()
            && write.conditions().any(|test| {
                loop_node.contains(test)
                    && ["accum", "sync_gradients"].iter().any(|word| test.text().contains(word))
            })
    };
    loop_node.trains() && store.place.outermost().mentions().into_iter().any(resets)
}

/// Whether this loop takes gradients only to compute with them, as an estimate of a trace or a penalty does.
fn only_differentiates(loop_node: Node<'_>) -> bool {
    let passes = loop_node.backward_passes();
    !passes.is_empty()
        && passes.iter().all(|it| it.name() == "grad" && it.keyword("create_graph").is_some())
        && !loop_node.value().is_some_and(Node::is_loader)
}

/// Whether this loop goes over the parts of one step, and what it stores ends with that step.
fn ends_with_step<'a>(store: &Store<'a>, parts: Node<'a>) -> bool {
    let Some(source) = parts.value().filter(|it| parts.is(Kind::For) && !it.is_loader() && parts.trains())
    else {
        return false;
    };
    let counted = source.positional(0).filter(|_| source.is_call(&["range", "enumerate"])).unwrap_or(source);
    let is_named =
        source.is_call(&["items"]) || PARTS_OF_STEP.iter().any(|word| counted.name().contains(word));
    let is_over_batches = |outer: Node| {
        outer.is(Kind::For) && outer.value().is_some_and(|it| it.is_loader() && !it.is_call(&["items"]))
    };
    // `for i in range(len(critics)): critics[i].zero_grad()` goes over models, and so does a loop over optimizers.
    let is_over_models = || {
        let counter = parts.child(Role::Target).map(Node::text);
        let mut stepped = parts.calls(&["step", "zero_grad"]).into_iter().filter_map(Node::receiver);
        stepped.any(|it| it.child(Role::Index).map(Node::text) == counter)
    };
    let is_named = is_named || is_over_models();
    match parts.loops().next() {
        Some(outer) => (is_named || is_over_batches(outer)) && !store.outlives_turn_of(outer),
        None => is_named && parts.function().is_some_and(|def| !store.outlives_turn_of(def)),
    }
}
