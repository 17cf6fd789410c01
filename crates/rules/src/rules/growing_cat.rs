use whyoom_knowledge::api;
use whyoom_source::{Kind, Node, Project, Role, Store};

use super::{Finding, Page};
use crate::Fix;

pub(super) const PAGE: Page = Page {
    id: "growing-cat",
    summary: "Results are collected by concatenating them onto one tensor on every step.",
    why: "Each step copies everything collected so far into a new, larger block. The peak is twice the total, \
          the time is quadratic, and no freed block is large enough to be used again.",
    spared: "A tensor that the loop goes on to use, such as the tokens of a generation loop; one that is cut \
             back to a fixed length; results that are neither named as features, images or the like nor cut down by `argmax` afterwards, which are mostly a few numbers for each sample; what is moved to the host first; and loops that are not over batches.",
    patch: "Where only the `argmax` of the last dimension is ever read, takes it before concatenating. Unsafe: \
            it assumes that the last dimension is not the one that grows.",
    bad: r#"
import torch

@torch.no_grad()
def predict(model, loader):
    scores = torch.empty(0)
    for batch in loader:
        scores = torch.cat([scores, model(batch)])
    return scores.argmax(-1)
"#,
    good: r#"
import torch

@torch.no_grad()
def predict(model, loader):
    return torch.cat([model(batch).argmax(-1) for batch in loader])
"#,
};

/// Shapes cannot be seen, so these words stand for a result that is large.
const WIDE_WORDS: &[&str] = &["feat", "embed", "hidden", "activation", "image", "img", "frame", "recon"];

pub(super) fn find(project: &Project) -> Vec<Finding<'_>> {
    let mut found: Vec<Finding> = Vec::new();
    for (store, loop_node) in project.stores_per_step() {
        let Some(target) = store.target().filter(|_| addition(&store).is_some_and(is_output)) else {
            continue;
        };
        let is_used = |read: &Node| {
            let tested =
                read.role() == Role::Test || read.parent().is_some_and(|parent| parent.is(Kind::Test));
            loop_node.runs(*read) && !store.site.contains(*read) && !tested
        };
        let beside_earlier = found.last().is_some_and(|other| other.at.parent() == store.site.parent());
        if !beside_earlier
            && is_wide(&store, target)
            && store.outlives_turn_of(loop_node)
            && !target.is_bounded()
            && !target.reads().iter().any(is_used)
            && !target.feeds_backward()
        {
            found.push(finding(&store));
        }
    }
    found
}

/// Whether there is any sign that each sample's result is more than a few numbers.
fn is_wide<'a>(store: &Store<'a>, target: Node<'a>) -> bool {
    let is_named = |value: Node| WIDE_WORDS.iter().any(|word| value.text().to_lowercase().contains(word));
    let is_reduced = |read: &Node| read.method_call().is_some_and(|call| call.is_call(api::GIVES_POSITION));
    is_named(target) || addition(store).is_some_and(is_named) || target.reads().iter().any(is_reduced)
}

/// Whether this comes from a model, or from something passed in to be called like one.
fn is_output(value: Node<'_>) -> bool {
    let is_given = |callee: Node| callee.identities().iter().any(|node| node.is(Kind::Param));
    let runs_model = |node: Node| node.is_forward_pass() || node.callee().is_some_and(is_given);
    // What is collected on the host is mostly a few numbers for each sample.
    let is_on_host = value
        .dependencies()
        .into_iter()
        .take_while(|it| !runs_model(*it))
        .any(|it| it.is_call(&["cpu", "numpy"]));
    let casts = std::iter::successors(Some(value), |it| {
        it.receiver().filter(|_| it.is_call(&["float", "long", "detach"]))
    });
    let is_one_number = casts.last().is_some_and(|it| {
        let column =
            it.child(Role::Index).filter(|it| it.is(Kind::Tuple)).and_then(|it| it.children().nth(1));
        it.is_call(api::GIVES_POSITION)
            || column.is_some_and(|it| it.text().parse::<i64>().is_ok() && it.onwards().count() == 1)
    });
    let is_from_model = |pass: Node| {
        runs_model(pass) && pass.dependents(|it| !["shape", "size"].contains(&it.name())).contains(&value)
    };
    !is_one_number && !is_on_host && value.dependencies().into_iter().any(is_from_model)
}

/// What this store concatenates onto its target's old value, directly or through a helper.
pub fn addition<'a>(store: &Store<'a>) -> Option<Node<'a>> {
    let target = store.target()?;
    let mut branches =
        store.value.all(Role::Value).filter(|_| store.value.is(Kind::Choice)).chain([store.value]);
    branches.find_map(|call| {
        let joins = |node: Node| node.identities().into_iter().any(Node::is_concatenation);
        let operands: Vec<_> = call.arguments().flat_map(super::graph_kept::items).collect();
        let grows = operands.iter().any(|operand| is_old_value(*operand, target)) && joins(call);
        operands.into_iter().find(|operand| !is_old_value(*operand, target)).filter(|_| grows)
    })
}

/// Whether this is the target, or a variable that has been given it, as by `old = table.get(key, empty)`.
fn is_old_value<'a>(operand: Node<'a>, target: Node<'a>) -> bool {
    let entry = |table: Option<Node<'a>>, key: Option<Node<'a>>| {
        table.zip(key).map(|(table, key)| (table.text(), key.text()))
    };
    let is_target = |it: Node<'a>| {
        it.text() == target.text()
            || it.is_call(&["get"])
                && target.is(Kind::Subscript)
                && entry(it.receiver(), it.positional(0)) == entry(target.value(), target.child(Role::Index))
    };
    let given =
        || operand.reaching().into_iter().filter_map(Node::given).filter(|from| from.parts.is_empty());
    is_target(operand) || operand.is(Kind::Name) && given().any(|from| is_target(from.node))
}

pub fn finding<'a>(store: &Store<'a>) -> Finding<'a> {
    let (target, fix) = (store.place.quoted(), reduce_first(store));
    let advice = match fix {
        Some(_) => format!(
            "only the `argmax` of {target} is ever read: take it for each batch, before keeping the result"
        ),
        None => format!(
            "reduce each batch to what is needed, collect those in a list and build {target} once, after the loop"
        ),
    };
    Finding {
        at: store.site,
        message: format!("{target} is copied into a larger block on every step"),
        label: "grows here, by concatenation",
        advice,
        fix,
    }
}

fn reduce_first(store: &Store<'_>) -> Option<Fix> {
    let (added, target) = (addition(store)?, store.target()?);
    let is_test = |read: &Node| {
        read.parent().is_some_and(|parent| parent.is(Kind::Test) && parent.text().ends_with("None"))
    };
    let reads: Vec<_> =
        target.reads().into_iter().filter(|read| !store.site.contains(*read) && !is_test(read)).collect();
    let mut edits = Vec::new();
    for read in &reads {
        let call =
            read.method_call().filter(|call| call.name() == "argmax" && call.module() == target.module())?;
        let [dimension] = call.arguments().collect::<Vec<_>>()[..] else { return None };
        (dimension.text() == "-1").then(|| edits.push(call.replaced(read.text())))?;
    }
    for other in target.mentions().into_iter().filter(|other| other.is_written() && *other != target) {
        let value = other.given()?.node;
        if value.is_call(&["empty", "tensor", "Tensor"]) && value.arguments().count() == 1 {
            edits.push(value.suffixed(".long()"));
        } else if value.text() == added.text() {
            edits.push(value.suffixed(".argmax(-1)"));
        } else if !value.is_blank() {
            return None;
        }
    }
    let copies = store.value.walk().filter(|node| node.text() == added.text() && node.kind() == added.kind());
    edits.extend(copies.map(|copy| copy.suffixed(".argmax(-1)")));
    (!reads.is_empty()).then(|| Fix::unsure(edits))
}
