use whyoom_source::{Kind, Node, Project, Role};

use super::{Finding, Page};
use crate::Fix;

pub(super) const PAGE: Page = Page {
    id: "autocast-around-loop",
    summary: "One `autocast` block spans a loop that makes new inputs with `requires_grad`.",
    why: "Autocast caches the low-precision copy of every leaf tensor that requires a gradient, taking it for \
          a weight, and empties the cache only when the outermost block ends. Each step's input and its copy \
          stay until then, and no Python object refers to them.",
    spared: "A block with `cache_enabled`, a loop that calls `torch.clear_autocast_cache()`, and a loop whose \
             inputs need no gradient.",
    patch: "Adds `cache_enabled=False`. Unsafe: the cache also hides updates of the weights from the forward \
            pass, and a weight that is used twice gets a gradient that is rounded otherwise.",
    bad: r#"
import torch

def saliency(model, images):
    with torch.autocast("cuda"):
        for image in images:
            image = image.cuda().requires_grad_()
            yield torch.autograd.grad(model(image).max(), image)[0].abs().sum().item()
"#,
    good: r#"
import torch

def saliency(model, images):
    with torch.autocast("cuda", cache_enabled=False):
        for image in images:
            image = image.cuda().requires_grad_()
            yield torch.autograd.grad(model(image).max(), image)[0].abs().sum().item()
"#,
};

pub(super) fn find(project: &Project) -> Vec<Finding<'_>> {
    let makes_leaf = |node: Node| match (node.kind(), node.name()) {
        (Kind::Keyword, "requires_grad") => node.value().is_some_and(|value| value.text() == "True"),
        (Kind::Attribute, "requires_grad") => node.given().is_some_and(|from| from.node.text() == "True"),
        (Kind::Call, "requires_grad_") => node.arguments().all(|value| value.text() == "True"),
        _ => false,
    };
    let leaks = |&(_, block): &(Node, Node)| {
        let loops = block.walk().filter(|node| matches!(node.kind(), Kind::For | Kind::While));
        let over_weights =
            |loop_node: &Node| loop_node.value().is_some_and(|source| source.text().contains("parameters"));
        loops
            .filter(|loop_node| !over_weights(loop_node))
            .any(|loop_node| loop_node.trains() && loop_node.walk().any(makes_leaf))
    };
    caching_blocks(project).into_iter().filter(leaks).map(|(call, _)| finding(call)).collect()
}

/// Each `autocast` call whose cache is on and never cleared, with the block or function that it covers.
pub fn caching_blocks(project: &Project) -> Vec<(Node<'_>, Node<'_>)> {
    let mut calls = project.calls_of(&["autocast"]);
    calls.retain(|call| {
        let off = |name| call.keyword(name).is_some_and(|value| value.text() != "True");
        call.comes_from(&["torch"])
            && !off("cache_enabled")
            && call.keyword("enabled").is_none_or(|n| n.text() != "False")
    });
    let blocks = calls.into_iter().flat_map(|call| {
        let stored =
            call.under(Kind::Assign, Role::Value).and_then(|assignment| assignment.child(Role::Target));
        let uses = stored.map_or_else(|| vec![call], Node::reads);
        let block = |used: Node<'_>| {
            used.under(Kind::WithItem, Role::Value).is_some() || used.role() == Role::Decorator
        };
        uses.into_iter().filter(move |used| block(*used)).map(move |used| (call, used.statement()))
    });
    let cleared = project.calls(&["clear_autocast_cache"]);
    blocks.filter(|(_, block)| !cleared.iter().any(|call| block.runs(*call))).collect()
}

pub fn finding(call: Node<'_>) -> Finding<'_> {
    let edit = match call.keyword("cache_enabled") {
        Some(value) => Some(value.replaced("False")),
        None => call.with_keyword("cache_enabled=False"),
    };
    Finding {
        at: call,
        message: "this autocast block spans the whole loop, and its cache keeps every input that requires a gradient".into(),
        label: "its cast cache is emptied only when this block ends",
        advice: "pass `cache_enabled=False`, or enter autocast inside the loop, once per step".into(),
        fix: edit.map(|edit| Fix::unsure(vec![edit])),
    }
}
