//! What `torch.no_grad()` may be put around, and when that is safe.

use whyoom_knowledge::api;
use whyoom_source::{Kind, Node, Role};

use super::need::{is_kept_for_backward, keeps_history};
use crate::Fix;

pub(super) fn fix<'a>(pass: Node<'a>, block: Node<'a>, model: Node<'a>) -> Option<Fix> {
    let block = [block, pass.statement()].into_iter().find(|code| !is_trained_on(*code))?;
    // A generator that is suspended inside the block would leave gradients off for its caller.
    if block.walk().any(|node| node.is(Kind::Yield)) {
        return None;
    }
    let (torch, mut edits) = pass.importing("torch")?;
    edits.extend(block.nested_in(&format!("with {torch}.no_grad():"))?);
    let built_here = !model.classes().is_empty()
        || model.identities().iter().any(|node| node.is(Kind::Call) && node.comes_from(&["torch.nn"]));
    let safe = built_here
        && pass.project.calls(&[api::FAST_PATH_LAYERS, api::NEED_A_GRAPH].concat()).is_empty()
        && !results(block).filter(|value| value.carries_graph()).chain([pass]).any(leaves)
        && !leaves_state(pass)
        && !runs_unseen_code(block, model);
    Some(Fix { edits, safe })
}

/// What this code stores, and what its models give.
fn results(code: Node<'_>) -> impl Iterator<Item = Node<'_>> {
    let stored = code.walk().flat_map(Node::stores).map(|store| store.value);
    stored.chain(code.walk().filter(|it| it.is_forward_pass()))
}

/// Whether something that this code computes goes into a backward pass, as a student's loss does beside its
/// teacher's labels.
fn is_trained_on(code: Node<'_>) -> bool {
    let is_plain = |value: &Node| value.is_scalar() || value.is_call(&["iter"]) && value.is_loader();
    let mut results = results(code).filter(|value| !is_plain(value));
    let mut in_helpers =
        code.reach().into_iter().skip(1).flat_map(Node::walk).filter(|it| it.is_forward_pass());
    results.any(|value| value.dependents(keeps_history).into_iter().any(Node::is_backward))
        || in_helpers.any(is_kept_for_backward)
}

fn leaves(result: Node<'_>) -> bool {
    let uses = result.dependents(|node| !node.ends_history());
    uses.into_iter().any(|node| match node.kind() {
        Kind::Return => node.scope() == result.scope(),
        _ => node.takes_history_out_of_sight(),
    })
}

/// Whether the model leaves something on itself, such as a term of a loss or a table that it builds once.
fn leaves_state(pass: Node<'_>) -> bool {
    let stores = pass.reach().into_iter().filter(|it| it.is(Kind::Def) && it.name() != "__init__");
    let mut stores = stores.flat_map(Node::walk).flat_map(Node::stores);
    stores.any(|store| {
        store.place.path().base.is_self() && !store.value.is_scalar() && !store.value.ends_history()
    })
}

/// Whether the block may run code that cannot be followed, which could take a gradient: an attack from a table,
/// a function that it hands on, or a generator that it draws from.
fn runs_unseen_code<'a>(block: Node<'a>, model: Node<'a>) -> bool {
    let hands_on = |call: Node<'a>| {
        let is_code =
            |it: Node<'a>| it.text() == model.text() || it.definition().is_some_and(|it| it.is(Kind::Def));
        call.targets().is_empty() && call.arguments().any(is_code)
    };
    let draws_gradients = |source: Node<'a>| {
        source
            .identities()
            .into_iter()
            .chain(source.arguments().flat_map(Node::identities))
            .any(|it| it.is(Kind::Call) && !it.backward_passes().is_empty())
    };
    block.walk().any(|node| match node.kind() {
        Kind::Call => {
            node.calls_unknown_function() || hands_on(node) || node.name() == "next" && draws_gradients(node)
        }
        Kind::For | Kind::Clause => node.child(Role::Value).is_some_and(draws_gradients),
        _ => false,
    })
}
