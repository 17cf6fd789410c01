use whyoom_source::{Kind, Node, Path, Project, Role, Step, Store};

use super::dataset_keeps_sample::{fix, is_stored_plainly};
use super::{Finding, Page};
use crate::Fix;

pub(super) const PAGE: Page = Page {
    id: "record-left-on-gpu",
    summary: "A step takes one record from a collection, and moves its data to the GPU in place.",
    why: "`frames[index]` is the collection's own object, not a copy. What is written into it stays there, so the card \
          gains a record on every step until it has them all.",
    spared: "A record that is copied first, may come from a dataset or a loader, is on the card already, or is also changed or dropped; a loop that only loads \
             all of them onto the card; a move behind a condition; and a model or an optimizer's state.",
    patch: "Copies the record. Unsafe: other code may count on the record being on the GPU.",
    bad: r#"
import torch

def train(model, optimizer, paths):
    frames = [{"image": torch.load(path)} for path in paths]
    for step in range(30000):
        frame = frames[step % len(frames)]
        frame["image"] = frame["image"].cuda()
        model(frame["image"]).backward()
        optimizer.step()
"#,
    good: r#"
import torch

def train(model, optimizer, paths):
    frames = [{"image": torch.load(path)} for path in paths]
    for step in range(30000):
        frame = dict(frames[step % len(frames)])
        frame["image"] = frame["image"].cuda()
        model(frame["image"]).backward()
        optimizer.step()
"#,
};

pub(super) fn find(project: &Project) -> Vec<Finding<'_>> {
    let moves = project.calls(&["to", "cuda"]).into_iter().filter(|call| goes_to_device(*call));
    let assignments = moves.filter_map(|call| call.under(Kind::Assign, Role::Value));
    let mut found: Vec<(Node, Finding)> = Vec::new();
    for store in assignments.flat_map(Node::stores).filter(is_in_place) {
        let paths = store.container().map(Node::aliases).unwrap_or_default();
        let Some((taken, path)) = paths.iter().find_map(|path| Some((taken_for_step(path)?, path))) else {
            continue;
        };
        if !is_tended(&store, taken) && found.iter().all(|(other, _)| *other != taken) {
            found.push((taken, finding(&store, path, taken)));
        }
    }
    found.into_iter().map(|(_, finding)| finding).collect()
}

fn goes_to_device(call: Node<'_>) -> bool {
    // A parameter's default says nothing of its callers.
    let says_cpu =
        |it: &Node| it.is(Kind::Text) && it.name() == "cpu" && !it.ancestors().any(|it| it.is(Kind::Param));
    let is_host = |it: Node| it.dependencies().iter().any(says_cpu);
    let is_device = |it: Node| it.names_gpu() || it.name() == "device" && !it.is(Kind::Call) && !is_host(it);
    call.name() == "cuda" || call.argument(0, "device").is_some_and(is_device)
}

fn is_in_place(store: &Store<'_>) -> bool {
    let entry = store.target().filter(|it| it.is(Kind::Subscript));
    entry.is_some_and(|it| Some(it.text()) == store.value.receiver().map(Node::text) && !it.is_model())
        && store.site.conditions().next().is_none()
}

/// The expression that takes the record out of a collection which outlives the step, by a position that changes.
fn taken_for_step<'a>(path: &Path<'a>) -> Option<Node<'a>> {
    let (taken, _) = path.taken_at.filter(|(taken, depth)| taken.is(Kind::Subscript) && *depth == 0)?;
    let (records, index) = (taken.value()?, taken.child(Role::Index)?);
    let outlives = match (&path.steps[..], taken.step_loop()) {
        ([Step::Attribute(name), Step::Item], _) if path.base.is_self() => {
            !name.contains("state")
                && is_stored_plainly(path)
                && taken.scope().name() != "__init__"
                && !records.identities().iter().any(|it| it.is(Kind::Param))
        }
        ([Step::Item], Some(steps)) => {
            let is_list = |it: &Node| it.is(Kind::Comprehension) || it.is_blank() || it.makes_list();
            let made = records.identities();
            made.iter().any(is_list) && !made.iter().any(|it| *it != records && steps.runs(*it))
        }
        _ => false,
    };
    let is_inside_step = taken.loops().next().is_some_and(|it| !it.is_step_loop());
    let is_of_step = |it: &Node<'a>| {
        it.is_written() && taken.step_loop().is_some_and(|steps| steps.runs(*it) || steps.contains(*it))
    };
    let changes = index.dependencies().iter().any(|it| is_drawn(it) || is_of_step(it));
    let is_on_card = records.identities().into_iter().flat_map(Node::walk).any(is_made_on_card);
    (outlives && changes && !is_inside_step && !is_on_card).then_some(taken)
}

fn is_drawn(index: &Node<'_>) -> bool {
    index.is_call(&["pop", "next", "randint", "randrange", "choice"])
}

fn is_made_on_card(value: Node<'_>) -> bool {
    value.is_call(&["cuda", "to"]) || value.is(Kind::Call) && value.keyword("device").is_some()
}

/// Whether the program may do more to the record than move it: move it back, empty it, drop it or keep state in it.
fn is_tended<'a>(store: &Store<'a>, taken: Node<'a>) -> bool {
    let is_changed = |read: &Node<'a>| {
        let is_replaced = |entry: Node<'a>| {
            let is_move = |it: &Store| is_in_place(it) && goes_to_device(it.value);
            entry.under(Kind::Delete, Role::Target).is_some()
                || entry.is_written() && !entry.statement().stores().iter().any(is_move)
        };
        let is_helper =
            |call: Node| call.under(Kind::Effect, Role::Value).is_some() && !call.targets().is_empty();
        read.under(Kind::Subscript, Role::Value).is_some_and(is_replaced)
            || read.method_call().is_some_and(|call| call.is_call(&["pop", "clear", "update"]))
            || read.passed_to().is_some_and(is_helper)
    };
    let reads = store.container().into_iter().chain(taken.value()).flat_map(Node::reads);
    reads.filter(|it| it.scope() == store.site.scope()).any(|it| is_changed(&it))
}

fn finding<'a>(store: &Store<'a>, path: &Path<'a>, taken: Node<'a>) -> Finding<'a> {
    let records = taken.value().map(Node::quoted).unwrap_or_default();
    Finding {
        at: store.site,
        message: format!(
            "this writes into a record of {records}, so each record that is used stays on the GPU"
        ),
        label: "moved here, in the collection's own record",
        advice: "copy the record before changing it".into(),
        fix: fix(store, path, false).map(|fix| Fix::unsure(fix.edits)),
    }
}
