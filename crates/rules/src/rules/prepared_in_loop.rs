use whyoom_knowledge::api;
use whyoom_source::{Kind, Node, Project, Role};

use super::{Finding, Page};

pub(super) const PAGE: Page = Page {
    id: "prepared-in-loop",
    summary: "One `Accelerator` prepares a new model, optimizer or DataLoader in every turn of a loop.",
    why: "An `Accelerator` keeps everything that it has prepared, in order to save its state, until `free_memory()`. \
          So each fold's model and optimizer state stay on the GPU, and each epoch's loader keeps its data set and its \
          persistent workers.",
    spared: "A program that calls `free_memory` or `clear` on it, or changes its lists; an accelerator that is made in \
             each turn; objects that are made before the loop, or are all used after it; and a loader without persistent \
             workers whose data the loop does not make.",
    patch: "None. `free_memory()` also forgets what was prepared before the loop, so where to call it depends on the program.",
    bad: r#"
import torch
from accelerate import Accelerator

accelerator = Accelerator()
for fold in folds:
    model = accelerator.prepare(torch.nn.Linear(8, 2))
    train(model, fold)
"#,
    good: r#"
import torch
from accelerate import Accelerator

accelerator = Accelerator()
for fold in folds:
    model = accelerator.prepare(torch.nn.Linear(8, 2))
    train(model, fold)
    accelerator.free_memory()
"#,
};

pub(super) fn find(project: &Project) -> Vec<Finding<'_>> {
    let calls = preparations(project);
    if calls.is_empty() || is_ever_emptied(project) {
        return Vec::new();
    }
    calls.into_iter().filter(|call| piles_up(*call)).map(finding).collect()
}

fn preparations(project: &Project) -> Vec<Node<'_>> {
    let mut calls = project.calls(api::PREPARERS);
    calls.retain(|call| !accelerators(*call).is_empty());
    calls
}

/// The calls that make the object on which this method is called.
fn accelerators(call: Node<'_>) -> Vec<Node<'_>> {
    let mut made = call.receiver().map(Node::identities).unwrap_or_default();
    made.retain(|it| it.is_call(&["Accelerator"]) && it.comes_from(&["accelerate"]));
    made
}

fn is_ever_emptied(project: &Project) -> bool {
    !project.calls(&["free_memory"]).is_empty()
        || project.calls(&["clear"]).into_iter().any(|call| !accelerators(call).is_empty())
        || api::PREPARED_LISTS.iter().any(|name| project.named(Kind::Attribute, name).next().is_some())
}

fn piles_up(call: Node<'_>) -> bool {
    let chain = call.call_chain();
    let is_guarded = |each: Node| {
        chain
            .iter()
            .flat_map(|it| it.conditions())
            .any(|test| each.runs(test) && ["None", "=="].iter().any(|sign| test.text().contains(sign)))
            || each.all(Role::Body).any(|it| it.text() == "break")
    };
    // A loop over the parts of one job, such as its encoders or test sets, collects what it prepares.
    let is_collected = || {
        call.passed_to().is_some()
            || !call.dependents(|it| !it.is(Kind::Call) || it == call).iter().all(stays_in_variable)
    };
    chain.iter().flat_map(|node| node.loops()).any(|each| {
        matches!(each.kind(), Kind::For | Kind::While)
            && !accelerators(call).into_iter().any(|made| each.runs(made))
            && !is_guarded(each)
            && call.arguments().any(|argument| is_large_and_new(argument, each))
            && !is_collected()
    })
}

fn stays_in_variable(node: &Node<'_>) -> bool {
    !(node.is_written() && node.is(Kind::Subscript))
        && node.passed_to().is_none_or(|call| call.stores().is_empty())
}

/// Whether each turn of the loop makes this model, optimizer or loader, with memory of its own.
fn is_large_and_new<'a>(argument: Node<'a>, each: Node<'a>) -> bool {
    let makings = |value: Node<'a>| {
        value
            .identities()
            .into_iter()
            .filter(move |it| it.is(Kind::Call) && !it.is_call(api::SAME_OBJECT) && each.runs(*it))
    };
    let has_own_data = |dataset: Node<'a>| {
        let is_new =
            |it: Node<'a>| each.runs(it) && (it.is(Kind::List) || it.is(Kind::Call) && it.is_tensor());
        let mut parts = dataset.arguments().flat_map(Node::identities);
        match dataset.name() {
            "TensorDataset" => parts.any(|it| it.is(Kind::Call) && each.runs(it)),
            name => name != "Subset" && name != "ConcatDataset" && parts.any(is_new),
        }
    };
    makings(argument).any(|made| match made.true_name().as_str() {
        "DataLoader" => {
            made.keyword("persistent_workers").is_some_and(|it| it.text() == "True")
                || made.argument(0, "dataset").is_some_and(|data| makings(data).any(has_own_data))
        }
        _ => {
            made.comes_from(&["torch.optim"]) && !made.comes_from(&["torch.optim.lr_scheduler"])
                || made.is_model()
        }
    })
}

fn finding(call: Node<'_>) -> Finding<'_> {
    let accelerator = call.receiver().unwrap_or(call);
    Finding {
        at: call,
        message: format!("{} keeps what it prepares here in every turn of a loop", accelerator.quoted()),
        label: "the accelerator keeps each of these",
        advice: format!(
            "prepare it once, before the loop, or call `{}.free_memory()` when a turn's objects are done with",
            accelerator.excerpt()
        ),
        fix: None,
    }
}
