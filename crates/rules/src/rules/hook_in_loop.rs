use whyoom_knowledge::api::HOOK_REGISTRARS;
use whyoom_source::{Kind, Node, Project, Role};

use super::{Finding, Page};
use crate::Fix;

pub(super) const PAGE: Page = Page {
    id: "hook-in-loop",
    summary: "A module hook is registered on every step and never removed.",
    why: "Registering adds a hook; it does not replace the last one. Each stays on the module with everything \
          its closure refers to, and all of them run on every later pass.",
    spared: "Hooks whose handle is used, hooks on a model that the step itself builds, registration under a \
             condition, and hooks on tensors.",
    patch: "Keeps the handle and removes the hook at the end of the step. Unsafe: later passes no longer run it.",
    bad: r#"
def features(model, loader):
    for batch in loader:
        seen = []
        model.encoder.register_forward_hook(lambda module, args, output: seen.append(output.detach()))
        model(batch)
        print(seen[0].mean())
"#,
    good: r#"
def features(model, loader):
    for batch in loader:
        seen = []
        handle = model.encoder.register_forward_hook(lambda module, args, output: seen.append(output.detach()))
        model(batch)
        print(seen[0].mean())
        handle.remove()
"#,
};

pub(super) fn find(project: &Project) -> Vec<Finding<'_>> {
    let mut calls = project.calls(HOOK_REGISTRARS);
    calls.retain(|call| call.name() != "register_hook" && is_never_removed(*call));
    calls.into_iter().map(finding).collect()
}

/// Whether a step's own code registers this hook each time. A constructor's hook fills its object, which may be mended instead.
pub fn piles_up(call: Node<'_>) -> bool {
    !is_in_constructor(call) && is_never_removed(call)
}

/// Whether every step registers this hook on the same object, and drops its handle.
fn is_never_removed(call: Node<'_>) -> bool {
    let statement = call.statement();
    let handle = statement.child(Role::Target).filter(|_| statement.value() == Some(call));
    let dropped = call.parent().is_some_and(|parent| parent.is(Kind::Effect))
        || handle.is_some_and(|n| n.is(Kind::Name) && n.reads().is_empty());
    let Some(owner) = call.receiver().filter(|_| dropped) else { return false };
    let Some(loop_node) = call.step_loop().or(call.function().filter(|def| def.name() == "forward")) else {
        return false;
    };
    let chooses_layer = |test: Node| {
        test.walk()
            .any(|node| node.is(Kind::Name) && node.name() == owner.path().base.name() && !node.is_self())
    };
    let chain = call.call_chain();
    let unconditional = chain
        .iter()
        .flat_map(|node| node.conditions())
        .filter(|test| loop_node.runs(*test))
        .all(chooses_layer);
    let builds = |node: &Node| {
        let constructs = node.name().starts_with(char::is_uppercase)
            || node.is_call(&["deepcopy", "from_pretrained", "create_model"]);
        let assigned = node.under(Kind::Assign, Role::Value).is_some()
            && node.callee().is_some_and(|callee| callee.is(Kind::Name))
            && !node.is_call(&["getattr", "list", "dict", "next"]);
        // A tensor that a step computes is a new one, with no hooks yet.
        let computes = call.name() == "register_hook"
            && !node.is_call(&["parameters", "named_parameters", "getattr", "list", "enumerate", "zip"]);
        node.is(Kind::Call)
            && (constructs || computes || assigned && node.targets().is_empty())
            && loop_node.runs(*node)
    };
    let cleared =
        call.project.nodes().any(|node| node.is(Kind::Attribute) && node.name().ends_with("_hooks"));
    unconditional
        && !cleared
        && !owner.dependencies().iter().any(builds)
        && (!is_in_constructor(call)
            || owner.dependencies().iter().any(|it| it.is(Kind::Param) && !it.is_self()))
}

/// A constructor's hook is for its object's own layers, unless the layer is handed to it.
fn is_in_constructor(call: Node<'_>) -> bool {
    call.function().is_some_and(|def| def.name() == "__init__")
}

pub fn finding(call: Node<'_>) -> Finding<'_> {
    let is_in_forward = call.name() == "register_hook" && runs_once_in_forward(call.scope());
    Finding {
        at: call,
        message: "a new hook is registered on every step, and none is ever removed".into(),
        label: "one more hook is added here each time",
        advice:
            "register the hook once, before the loop, or keep its handle and call `.remove()` after the pass"
                .into(),
        fix: if is_in_forward {
            replacing_the_last(call)
        } else {
            fix(call).filter(|_| !is_in_constructor(call))
        },
    }
}

/// Whether this is `forward`, or a method that only one line of that calls, outside any loop.
fn runs_once_in_forward(method: Node<'_>) -> bool {
    let is_once = |call: Node| call.scope().name() == "forward" && call.loops().next().is_none();
    method.name() == "forward"
        || method.is_bound_method() && matches!(method.callers()[..], [call] if is_once(call))
}

/// A gradient's hook must outlast `forward`, so the next call removes it.
fn replacing_the_last(call: Node<'_>) -> Option<Fix> {
    let method = call.function().filter(|_| call.loops().next().is_none())?;
    // A handle is pickled with its hooks, which a lambda cannot be.
    let mut saved =
        call.project.calls(&["save", "dump", "dumps"]).into_iter().filter_map(|it| it.positional(0));
    let statement = call.under(Kind::Effect, Role::Value).filter(|_| !saved.any(Node::is_model))?;
    let (owner, name) = (method.child(Role::Parameter)?.name(), call.fresh_name("_last_hook"));
    // One handle serves only if every call hooks the same weight.
    call.receiver().filter(|weight| {
        weight.path().base.is_self() && weight.walk().all(|it| !it.is(Kind::Name) || it.is_self())
    })?;
    let removal = format!("if hasattr({owner}, \"{name}\"):\n\t{owner}.{name}.remove()");
    let kept = call.replaced(format!("{owner}.{name} = {}", call.text()));
    Some(Fix::unsure(vec![statement.preceded_by(&removal)?, kept]))
}

fn fix(call: Node<'_>) -> Option<Fix> {
    let statement = call.statement();
    // The statement that registers: the call's own, or a loop over layers around it.
    let runs_model = |node: Node| {
        node.walk().any(|inner| {
            inner.is(Kind::Call) && !call.contains(inner) && (inner.is_forward_pass() || inner.is_backward())
        })
    };
    let over_layers =
        call.loops().take_while(|loop_node| !loop_node.is_step_loop() && !runs_model(*loop_node)).last();
    let first = over_layers.unwrap_or(statement);
    let rest: Vec<_> = first.onwards().skip(1).filter(|later| later.role() == first.role()).collect();
    let last =
        *rest.last().filter(|_| rest.iter().any(|later| later.walk().any(|node| node.is(Kind::Call))))?;
    let (mut edits, removal) = match (over_layers, statement.child(Role::Target)) {
        (None, Some(handle)) => (Vec::new(), format!("{}.remove()", handle.text())),
        (None, None) if statement.value() == Some(call) => {
            let handle = call.fresh_name("handle");
            (vec![call.replaced(format!("{handle} = {}", call.text()))], format!("{handle}.remove()"))
        }
        (Some(_), None) if statement.value() == Some(call) => {
            let (handles, handle) = (call.fresh_name("handles"), call.fresh_name("handle"));
            let edits = vec![
                first.preceded_by(&format!("{handles} = []"))?,
                call.wrapped(&format!("{handles}.append")),
            ];
            (edits, format!("for {handle} in {handles}:\n\t{handle}.remove()"))
        }
        _ => return None,
    };
    edits.extend(last.finished_with(&removal)?);
    Some(Fix::unsure(edits))
}
