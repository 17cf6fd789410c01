use whyoom_source::{How, Kind, Node, Origin, Project, Role, closure};

use super::graph_kept::items;
use super::{Finding, Page};
use crate::Fix;

pub(super) const PAGE: Page = Page {
    id: "slice-kept",
    summary: "One position of each batch's output is kept as a view, without a copy.",
    why: "`hidden[:, 0]` shares the storage of `hidden`, and `.detach()`, `.numpy()` and, on the CPU, `.cpu()` \
          share it too. Keeping one token's vector keeps the whole sequence.",
    spared: "Slices that are copied or computed with; `.cpu()` of the slice, in a file that uses CUDA; and slices not known \
             to drop a sequence dimension, such as one column of two scores.",
    patch: "Adds `.clone()`, or `.copy()` for an array. Safe unless the base or the view may be changed in place.",
    bad: r#"
import torch

@torch.no_grad()
def embed(model: torch.nn.Module, loader):
    vectors = []
    for tokens in loader:
        vectors.append(model(tokens).last_hidden_state[:, 0])
    return torch.cat(vectors)
"#,
    good: r#"
import torch

@torch.no_grad()
def embed(model: torch.nn.Module, loader):
    vectors = []
    for tokens in loader:
        vectors.append(model(tokens).last_hidden_state[:, 0].clone())
    return torch.cat(vectors)
"#,
};

/// Shapes cannot be seen, so a two-part index counts only on something named like a sequence.
const SEQUENCE_WORDS: &[&str] = &["hidden", "sequence", "token", "encoded", "embedding", "states"];

pub(super) fn find(project: &Project) -> Vec<Finding<'_>> {
    let mut found = Vec::new();
    for (store, loop_node) in project.stores_per_step() {
        let collects = store.how == How::Add && store.step.is_some();
        let Some(view) =
            items(store.value).into_iter().find(|value| collects && is_thin_view(*value, loop_node))
        else {
            continue;
        };
        if store.outlives_turn_of(loop_node) && !store.place.is_bounded() && !store.place.feeds_backward() {
            let mut kept = finding(
                store.site,
                view,
                view.is_array() || way_to(view).iter().any(|it| it.is_call(&["numpy"])),
            );
            kept.fix = kept.fix.map(|fix| Fix {
                safe: (view.is_array() || is_from_model(view)) && !may_differ_from_copy(view),
                ..fix
            });
            found.push(kept);
        }
    }
    found
}

/// Whether the base or the view may be written into, which a copy would not show, or is only sometimes an array.
fn may_differ_from_copy(view: Node<'_>) -> bool {
    let Some(slice) = view.viewed() else { return true };
    let changes = |mention: &Node| {
        let parts = std::iter::successors(Some(*mention), |it| it.under(Kind::Subscript, Role::Value));
        let part = parts.last().unwrap_or(*mention);
        let is_handed_on = |call: Node| {
            slice.precedes(call)
                && call.stores().is_empty()
                && (!call.is_pure() || call.keyword("inplace").is_some())
        };
        part.under(Kind::AugAssign, Role::Target).is_some()
            || part != *mention && part.is_written()
            || part.method_call().is_some_and(|call| call.name().ends_with('_'))
            || part.passed_to().is_some_and(is_handed_on)
    };
    let variables = [slice.outermost(), view]
        .into_iter()
        .flat_map(Node::walk)
        .filter(|it| it.is(Kind::Name) && !it.is_self());
    let mut variables = variables
        .filter(|it| it.role() != Role::Callee && it.passed_to().is_none_or(|call| !call.is_forward_pass()));
    variables.any(|it| it.reaching().len() > 1 || it.mentions().iter().any(changes))
}

/// Whether this is a part of a model's result, with no call on the way that may have made an array of it.
fn is_from_model(view: Node<'_>) -> bool {
    let is_known =
        |node: &Node| node.is_forward_pass() || node.is_tensor() || node.is_pure() && node.name() != "numpy";
    way_to(view).iter().filter(|node| node.is(Kind::Call)).all(is_known)
}

/// What decides whether this is a tensor or an array.
fn way_to(view: Node<'_>) -> Vec<Node<'_>> {
    closure(view, |node| match node.kind() {
        Kind::Operation => node.children().collect(),
        Kind::Call => Vec::from_iter(node.receiver().filter(|_| node.is_pure())),
        Kind::Subscript | Kind::Attribute if !node.is_written() => Vec::from_iter(node.value()),
        _ => Origin::whole(*node).sources().into_iter().map(|origin| origin.node).collect(),
    })
}

fn is_thin_view<'a>(value: Node<'a>, loop_node: Node<'a>) -> bool {
    let Some((slice, whole)) = value.viewed().and_then(|slice| Some((slice, slice.value()?))) else {
        return false;
    };
    let index: Vec<_> = slice
        .child(Role::Index)
        .filter(|index| index.is(Kind::Tuple))
        .into_iter()
        .flat_map(Node::children)
        .collect();
    let [batch, position, rest @ ..] = &index[..] else { return false };
    let named = SEQUENCE_WORDS.iter().any(|word| whole.text().contains(word));
    // A slice of what is already on the CPU is a view of that.
    let moves_slice = |node: &Node| node.is_call(&["cpu"]) && node.viewed() == Some(slice);
    let moved = value.dependencies().iter().any(moves_slice) && value.module().text().contains("cuda");
    batch.text() == ":"
        && matches!(position.text(), "0" | "-1")
        && (named || !rest.is_empty())
        && !moved
        && whole.dependencies().into_iter().any(|node| loop_node.runs(node) && node.is_forward_pass())
}

pub fn finding<'a>(site: Node<'a>, view: Node<'a>, is_array: bool) -> Finding<'a> {
    let copy = if is_array { ".copy()" } else { ".clone()" };
    Finding {
        at: site,
        message: format!("{} is a view, and keeps the whole tensor that it was cut from", view.quoted()),
        label: "a view is stored here, and keeps its whole base",
        advice: format!(
            "store a copy of the slice, with `{copy}`, or write it into one result allocated before the loop"
        ),
        fix: Some(Fix::safe(vec![view.suffixed(copy)])),
    }
}
