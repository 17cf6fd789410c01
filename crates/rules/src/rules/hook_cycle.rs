use whyoom_source::{Kind, Node, Project, Role};

use super::{Finding, Page};

const REGISTRARS: &[&str] = &["register_hook", "register_prehook"];

pub(super) const PAGE: Page = Page {
    id: "hook-cycle",
    summary: "A hook on a tensor, or on its `grad_fn`, refers back to that tensor or to the object that keeps it.",
    why: "The tensor keeps its graph node, the node keeps its hooks, and the hook keeps the tensor. That cycle \
          runs through C++, so the tensor and its whole graph are freed late by the garbage collector, or never.",
    spared: "Hooks whose handle is used; hooks on parameters; and a hook that refers to a module, or to an object \
             that keeps no tensor.",
    patch: "None. Give the hook a `weakref` to the object, or the detached tensor.",
    bad: r#"
def watch(activation, scores):
    activation.register_hook(lambda gradient: scores.append((activation * gradient).sum().item()))
"#,
    good: r#"
def watch(activation, scores):
    values = activation.detach()
    activation.register_hook(lambda gradient: scores.append((values * gradient).sum().item()))
"#,
};

pub(super) fn find(project: &Project) -> Vec<Finding<'_>> {
    let dropped = |call: &Node| call.under(Kind::Effect, Role::Value).is_some();
    let calls = project.calls(REGISTRARS).into_iter().filter(dropped);
    calls.filter_map(|call| Some(finding(call, closes_cycle(call)?))).collect()
}

/// The `x` of `x.register_hook(…)` or `x.grad_fn.register_prehook(…)`.
pub fn hooked_tensor(call: Node<'_>) -> Option<Node<'_>> {
    let hooked = call.receiver().filter(|_| call.is_call(REGISTRARS))?;
    let tensor = hooked.value().filter(|_| hooked.is(Kind::Attribute) && hooked.name() == "grad_fn");
    tensor.or(Some(hooked)).filter(|it| it.is(Kind::Name))
}

/// The variable by which the hook leads back to the tensor.
fn closes_cycle(call: Node<'_>) -> Option<Node<'_>> {
    let tensor = hooked_tensor(call)?;
    let is_on_node = call.receiver() != Some(tensor);
    let is_weight =
        |it: &Node| it.is_call(&["parameters", "named_parameters", "Parameter"]) || it.name() == "weight";
    if !is_on_node && tensor.dependencies().iter().any(is_weight) {
        return None;
    }
    captured(call.positional(0)?).into_iter().find(|variable| {
        variable.name() == tensor.name()
            && variable.owner() == tensor.owner()
            && variable.owner().is(Kind::Def)
            || is_on_node && variable.is_self() && keeps_tensors(call)
    })
}

/// The variables whose objects a lambda, an inner function, a bound method or a `partial` keeps.
fn captured(hook: Node<'_>) -> Vec<Node<'_>> {
    let kept = hook.identities().into_iter().filter(|it| it.scope() == hook.scope()).flat_map(|it| match it
        .kind()
    {
        Kind::Lambda | Kind::Def => {
            let body = it.children().filter(|part| part.role() != Role::Decorator);
            body.flat_map(Node::walk).filter(|name| !is_detached_default(*name)).collect()
        }
        Kind::Call if it.name() == "partial" => {
            // Of the attributes, only the first can be known for a bound method.
            it.arguments().chain(it.positional(0).and_then(Node::value)).collect()
        }
        Kind::Attribute => Vec::from_iter(it.value()),
        _ => Vec::new(),
    });
    kept.filter(|node| node.is(Kind::Name)).collect()
}

/// `lambda gradient, x=x.detach(): …`
fn is_detached_default(name: Node<'_>) -> bool {
    name.ancestors().any(|it| it.is(Kind::Param)) && name.parent().is_some_and(Node::ends_history)
}

/// Whether the object whose method makes this call stores what it computes, and is no module, which would last anyway.
fn keeps_tensors(call: Node<'_>) -> bool {
    let Some(class) = call.class().filter(|class| !class.is_module_class()) else { return false };
    let is_cached = |def: Node| def.all(Role::Decorator).any(|it| it.name().contains("cache"));
    let stores = |node: Node| {
        node.is_written()
            && node.is_own_attribute()
            && node.scope().name() != "__init__"
            && node.given().is_some_and(|from| !from.node.is_blank() && !from.node.ends_history())
    };
    class.walk().any(|node| is_cached(node) || stores(node))
}

fn finding<'a>(call: Node<'a>, variable: Node<'a>) -> Finding<'a> {
    let name = variable.quoted();
    Finding {
        at: call,
        message: format!("this hook refers to {name}, which keeps the hook's own graph node alive"),
        label: "the hook and its tensor now refer to each other",
        advice: format!("give the hook a `weakref` to {name}, or only the detached values that it needs"),
        fix: None,
    }
}
