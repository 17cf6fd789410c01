//! What `torch.no_grad()` may be put around, and when that is safe.

use whyoom_knowledge::api;
use whyoom_source::{Kind, Node, Project, Role, Store};

use super::need::{is_kept_for_backward, keeps_history};
use crate::Fix;

pub(super) fn fix<'a>(pass: Node<'a>, block: Node<'a>, model: Node<'a>) -> Option<Fix> {
    let block = [block, pass.statement()].into_iter().find(|code| !is_trained_on(*code))?;
    if block.suspends() {
        return None;
    }
    let (torch, mut edits) = block.importing("torch")?;
    edits.extend(block.nested_in(&format!("with {torch}.no_grad():"))?);
    let safe = is_built_here(model)
        && is_plain(pass.project)
        && !results(block).filter(|value| value.carries_graph()).chain([pass]).any(leaves)
        && !runs_unseen_code(block, model)
        && !block.reach().into_iter().skip(1).any(memoises);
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
        Kind::Return if node.scope() == result.scope() => true,
        _ => node.takes_history_out_of_sight(),
    })
}

/// Whether every model that this may be is of a class in sight, or of torch's.
fn is_built_here(model: Node<'_>) -> bool {
    let is_known = |it: &Node| it.comes_from(&["torch.nn"]) || !it.classes().is_empty();
    let values = model.identities();
    let mut made = values
        .iter()
        .filter(|it| it.is(Kind::Call) && !it.is_call(api::SAME_OBJECT) && !it.is_call(api::WRAPPERS))
        .peekable();
    match made.peek() {
        Some(_) => made.all(is_known) && values.iter().all(|it| !it.is(Kind::Subscript)),
        None => !model.classes().is_empty(),
    }
}

/// Whether nothing that a forward pass or a loader may set off minds if there is a graph. Containers, hooks and
/// special methods hide which code that is, so all the program's counts.
fn is_plain(project: &Project) -> bool {
    project.modules().all(|module| {
        module.cached_flag("is plain without gradients", || {
            let names = [
                api::FAST_PATH_LAYERS,
                api::HOOK_REGISTRARS,
                api::KEEPS_COMPUTED_WEIGHTS,
                &["retain_grad", "is_grad_enabled"],
            ]
            .concat();
            let is_named = |name: &&str| module.text().contains(name);
            let mut classes = module.walk().filter(|it| it.is(Kind::Class) && it.is_module_class());
            !names.iter().any(is_named)
                && module.calls(&["grad"]).is_empty()
                && module.calls(api::BACKWARD).into_iter().all(is_called_openly)
                && !classes.any(minds_gradients)
                // Reading a property shows no call.
                && !module.walk().any(|it| it.is_decorated(&["property", "cached_property"]) && memoises(it))
        })
    })
}

/// Whether this backward pass is reached only by calls that can be seen.
fn is_called_openly(backward: Node<'_>) -> bool {
    let is_implicit = |def: Node| {
        def.name() == "forward"
            || def.name().starts_with("__") && def.name() != "__init__"
            || def.is_bound_method() && def.callers().is_empty()
    };
    !backward.call_chain().into_iter().filter_map(Node::function).any(is_implicit)
}

/// Whether a module asks if there is a graph, or keeps what it computes: a term of a loss, or a table built once.
fn minds_gradients(class: Node<'_>) -> bool {
    let asks =
        |it: Node| it.is(Kind::Attribute) && !it.is_written() && api::ABOUT_GRADIENTS.contains(&it.name());
    let passes = class.method("forward").map(Node::reach).unwrap_or_default();
    let mut code = passes.into_iter().filter(|it| it.name() != "__init__").flat_map(Node::walk);
    class.walk().any(is_cache)
        || code.any(|it| asks(it) || is_cache(it) || it.stores().iter().any(outlives_call))
}

/// Whether a later call of this function may give what an earlier one computed, which would then have no graph.
fn memoises(def: Node<'_>) -> bool {
    let is_made_once = |store: &Store| {
        let mut tests = store.site.conditions().chain(store.site.exits_before());
        outlives_call(store)
            && (store.site.is_call(&["setdefault"])
                || tests.next().is_some()
                || store.site.ancestors().any(|it| it.is(Kind::Handler)))
    };
    def.walk().any(|it| is_cache(it) || it.stores().iter().any(is_made_once))
}

fn is_cache(node: Node<'_>) -> bool {
    node.role() == Role::Decorator && node.name().contains("cache")
}

/// Whether this keeps what may have a graph, in an attribute of its object or in an outer variable.
fn outlives_call(store: &Store<'_>) -> bool {
    let base = store.place.path().base;
    (base.is_self() || base.is(Kind::Name) && base.owner() != base.scope())
        && !store.value.is_scalar()
        && !store.value.ends_history()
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
