//! Whether a pass builds a graph, and whether anything needs that.

use whyoom_knowledge::api;
use whyoom_source::{Kind, Node, Role};

/// Without a run to show its size, a single pass is worth telling of only where it comes on top of training.
pub(super) fn is_wasteful<'a>(pass: Node<'a>, block: Node<'a>, model: Node<'a>) -> bool {
    let is_beside_training = || {
        !is_in_test(pass)
            && pass.scope().name() != "__init__"
            && !pass.module().calls(&["backward"]).is_empty()
    };
    // A potential's forces are the gradient of its energy, which its model takes.
    let gives_forces = || {
        let uses = pass.dependents(keeps_history).into_iter().filter(|it| it.scope() == pass.scope());
        uses.flat_map(Node::walk)
            .any(|it| it.name().contains("forces") || it.is(Kind::Text) && it.name().ends_with("_grad"))
    };
    let is_other_framework =
        || !pass.uses_torch() && pass.module().walk().filter_map(Node::imported).any(api::is_other_framework);
    // Its callers must all be in sight, since one may turn gradients off.
    let is_called_for_each_batch = || {
        let goes_over_batches = |each: Node| each.is(Kind::For) && each.value().is_some_and(Node::is_loader);
        let def = pass.function().filter(|def| !def.has_unseen_callers() && !is_in_test(pass));
        def.is_some_and(|def| def.callers().iter().any(|call| call.loops().any(goes_over_batches)))
    };
    (pass.loops().any(|loop_node| block.contains(loop_node) && !loop_node.is_short_loop())
        || is_called_for_each_batch()
        || is_beside_training())
        && !gives_forces()
        && !is_other_framework()
        && is_unneeded(pass, block, model)
}

/// Whether this pass builds a graph that nothing uses.
pub(super) fn is_unneeded<'a>(pass: Node<'a>, block: Node<'a>, model: Node<'a>) -> bool {
    let repeated = pass.loops().any(|loop_node| block.contains(loop_node));
    let differentiates = || {
        let uses = pass.dependents(keeps_history);
        mentions_gradients(block)
            || block.trains()
            || uses.iter().any(|node| {
                node.is_backward() || node.is(Kind::Return) && node.scope() == pass.scope() && !repeated
            })
    };
    let in_training = pass.function().is_some_and(|def| def.name() == "forward" || def.is_batch_hook());
    !in_training
        && !pass.gradients_are_off()
        && !model.may_be_frozen()
        && !differentiates()
        && !decides_about_gradients(pass)
}

/// Whether the model's own code turns gradients off, or takes one: a force as that of an energy, say.
pub(super) fn decides_about_gradients(pass: Node<'_>) -> bool {
    let switches = |def: &Node| {
        def.turns_gradients_off()
            || def.all(Role::Body).any(|it| {
                it.turns_gradients_off() && it.onwards().all(|it| it.is(Kind::With) || it.is(Kind::Return))
            })
    };
    let takes_one = |code: &Node| code.calls(&["grad"]).into_iter().any(Node::is_backward);
    pass.targets().iter().any(switches) || pass.reach().iter().any(takes_one)
}

/// Where several results of the program's own model are unpacked, one that is used must be known to have a graph.
pub(super) fn gives_graph(pass: Node<'_>) -> bool {
    let targets = pass.under(Kind::Assign, Role::Value).and_then(|assignment| assignment.child(Role::Target));
    targets.filter(|targets| targets.is(Kind::Tuple) && !pass.targets().is_empty()).is_none_or(|targets| {
        targets.children().any(|target| !target.reads().is_empty() && target.carries_graph())
    })
}

pub(super) fn is_in_test(pass: Node<'_>) -> bool {
    let file = pass.file().path.rsplit(['/', '\\']).next().unwrap_or_default();
    file.starts_with("test_") || file.ends_with("_test.py") || pass.scope().name().starts_with("test_")
}

pub(super) fn mentions_gradients(code: Node<'_>) -> bool {
    let declines = |it: &Node| it.is(Kind::Keyword) && it.value().is_some_and(|it| it.text() == "False");
    api::ABOUT_GRADIENTS.iter().flat_map(|name| code.find(name)).any(|it| !declines(&it))
}

pub(super) fn keeps_history(node: Node<'_>) -> bool {
    !node.ends_history() || node.is_backward() || node.name() == "backward"
}

/// Whether a function puts this result by, for another to train on.
pub(super) fn is_kept_for_backward(pass: Node<'_>) -> bool {
    pass.dependents(|it| keeps_history(it) && it.under(Kind::Return, Role::Value).is_none())
        .into_iter()
        .any(Node::is_backward)
}
