use whyoom_source::{Kind, Node, Origin, Part, Project, Role, closure};

use super::{Finding, Page};
use crate::Fix;

pub(super) const PAGE: Page = Page {
    id: "output-on-ctx",
    summary: "A custom autograd Function stores its own output as an attribute of `ctx`.",
    why: "`ctx` is the output's `grad_fn`, so the two refer to each other. The step's output and the graph \
          behind it outlive the step. `save_for_backward` stores an output without the cycle.",
    spared: "Inputs, intermediate values and outputs marked non-differentiable; attributes that `backward` deletes.",
    patch: "Uses `save_for_backward`, which is unsafe only in that it raises if the output is later changed in \
            place. Where that is already in use, stores a detached alias, which is unsafe for double backward.",
    bad: r#"
import torch

class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        result = x.exp()
        ctx.result = result
        return result

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.result
"#,
    good: r#"
import torch

class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        result = x.exp()
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]
"#,
};

pub(super) fn find(project: &Project) -> Vec<Finding<'_>> {
    let methods = ["forward", "setup_context"].into_iter().flat_map(|name| project.named(Kind::Def, name));
    let methods = methods.filter(|def| def.scope().is(Kind::Class) && def.scope().is_autograd_function());
    let (forwards, set_ups): (Vec<_>, Vec<_>) = methods.partition(|def| def.name() == "forward");
    let on_ctx = |node: &Node| node.is_written() && is_on_ctx(*node);
    let mut attributes: Vec<_> =
        forwards.into_iter().flat_map(Node::walk).filter(|it| on_ctx(it) && is_returned(*it)).collect();
    for set_up in set_ups {
        let stored = set_up.reach().into_iter().flat_map(Node::walk).filter(on_ctx);
        attributes.extend(stored.filter(|it| is_given_as_output(*it, set_up)));
    }
    attributes.into_iter().filter(|it| !is_released(*it)).map(finding).collect()
}

/// Whether this is an attribute of its function's first parameter.
pub fn is_on_ctx(node: Node<'_>) -> bool {
    let ctx = node.function().and_then(|def| def.child(Role::Parameter));
    node.is(Kind::Attribute) && node.value().zip(ctx).is_some_and(|(object, ctx)| object.text() == ctx.name())
}

/// Whether this attribute gets the output that `setup_context` is given, or the first of several.
fn is_given_as_output<'a>(attribute: Node<'a>, set_up: Node<'a>) -> bool {
    let is_output = |origin: &Origin<'a>| {
        Some(origin.node) == set_up.all(Role::Parameter).nth(2)
            && matches!(origin.parts[..], [] | [Part::Position(0)])
    };
    closure(Origin::whole(attribute), Origin::sources).iter().any(is_output)
}

/// Whether another method deletes or replaces this attribute, or its value has no graph.
fn is_released(attribute: Node<'_>) -> bool {
    let (Some(method), Some(given)) = (attribute.function(), attribute.given()) else { return false };
    let (class, value) = (method.scope(), given.node);
    let released = class.find(attribute.name()).any(|other| {
        other.is(Kind::Attribute)
            && !method.contains(other)
            && (other.is_written() || other.method_call().is_some_and(|it| it.is_call(&["pop", "clear"])))
    });
    // One branch is for an old version of torch.
    let is_fallback = method.calls(&["save_for_backward"]).iter().any(|call| call.excludes(attribute));
    let is_nothing =
        value.identities().iter().all(|it| it.is(Kind::Name) || it.is(Kind::Constant) || it.is_scalar())
            && value.identities().iter().any(|it| it.is_scalar());
    let is_marked = |item: Node| {
        class.calls(&["mark_non_differentiable"]).iter().any(|call| call.find(item.name()).next().is_some())
    };
    let results: Vec<_> =
        method.results(Kind::Return).into_iter().flat_map(super::graph_kept::items).map(Node::text).collect();
    let stored = super::graph_kept::items(value);
    let constant = stored.iter().any(|it| is_marked(*it))
        && stored.into_iter().filter(|it| results.contains(&it.text())).all(is_marked);
    released || constant || is_fallback || is_nothing
}

fn is_returned(attribute: Node<'_>) -> bool {
    let (Some(method), Some(given)) = (attribute.function(), attribute.given()) else { return false };
    let mut results = method.results(Kind::Return).into_iter().flat_map(super::graph_kept::items);
    let twins: Vec<_> = attribute.statement().all(Role::Target).collect();
    // An input that is returned unchanged comes out as a new view, so there is no cycle.
    let stored = super::graph_kept::items(given.node);
    let same = |result: Node| match result.kind() {
        Kind::Name => bindings_of(result).iter().any(|bound| {
            !bound.is(Kind::Param)
                && (twins.contains(bound)
                    || stored.iter().any(|item| item.is(Kind::Name) && item.reaching().contains(bound)))
        }),
        _ => result.text() == attribute.text(),
    };
    results.any(same)
}

/// The bindings of this variable, and of those of which it is only another name.
fn bindings_of<'a>(variable: Node<'a>) -> Vec<Node<'a>> {
    let named = |bound: &Node<'a>| {
        let source = bound.given().filter(|from| from.parts.is_empty() && from.node.is(Kind::Name));
        source.map(|from| from.node.reaching()).unwrap_or_default()
    };
    variable.reaching().into_iter().flat_map(|bound| closure(bound, named)).collect()
}

pub fn finding(attribute: Node<'_>) -> Finding<'_> {
    Finding {
        at: attribute.statement(),
        message: format!(
            "{} is the output, whose `grad_fn` is this same context: they keep each other alive",
            attribute.quoted()
        ),
        label: "the output and its graph node now refer to each other",
        advice: "store tensors with `ctx.save_for_backward`, and read them from `ctx.saved_tensors`".into(),
        fix: fix(attribute),
    }
}

fn fix(attribute: Node<'_>) -> Option<Fix> {
    let (statement, method, value) = (attribute.statement(), attribute.function()?, attribute.given()?.node);
    let reads = method.scope().find(attribute.name()).filter(|node| is_on_ctx(*node) && !node.is_written());
    let (here, later): (Vec<_>, Vec<_>) = reads.partition(|read| method.contains(*read));
    if !here.is_empty() || !method.scope().is_autograd_function() || statement.all(Role::Target).count() > 1 {
        return None;
    }
    if matches!(value.kind(), Kind::Tuple | Kind::List | Kind::Dict) {
        let results: Vec<_> = method
            .results(Kind::Return)
            .into_iter()
            .flat_map(super::graph_kept::items)
            .map(Node::text)
            .collect();
        let outputs =
            super::graph_kept::items(value).into_iter().filter(|item| results.contains(&item.text()));
        return Some(Fix::unsure(outputs.map(super::graph_kept::detached).collect()));
    }
    if !method.scope().calls(&["save_for_backward"]).is_empty() || attribute.role() != Role::Target {
        return Some(Fix::unsure(vec![value.suffixed(".detach()")]));
    }
    let mut edits = vec![statement.replaced(format!(
        "{}.save_for_backward({})",
        attribute.value()?.text(),
        value.text()
    ))];
    edits.extend(
        later
            .iter()
            .filter_map(|read| Some(read.replaced(format!("{}.saved_tensors[0]", read.value()?.text())))),
    );
    Some(Fix::unsure(edits))
}
