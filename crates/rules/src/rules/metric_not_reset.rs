use whyoom_knowledge::api;
use whyoom_source::{How, Kind, Node, Project, Role, closure};

use super::{Finding, Page};
use crate::Fix;

pub(super) const PAGE: Page = Page {
    id: "metric-not-reset",
    summary: "A metric, or a list of each step's outputs, is filled in every epoch and never emptied.",
    why: "Metrics such as torchmetrics' `AUROC` and `MeanAveragePrecision` keep every prediction and target until \
          `reset()`; `compute()` does not empty them. Lightning resets a metric only if the object itself is \
          logged, and a metric does not reset another that it holds. A list that a step fills for the end of the \
          epoch grows in the same way. Either way, each epoch's figure also counts all the earlier epochs.",
    spared: "Metrics whose state has a fixed size, such as `Accuracy` (unless it is `samplewise`) or any with `thresholds`; metrics that are \
             reset, logged, made afresh for each epoch or handed to code that is not in sight; a single pass over \
             a test set; and lists of plain numbers.",
    patch: "Empties it after its result is read. Unsafe: the figures no longer count earlier epochs.",
    bad: r#"
import torchmetrics

def fit(model, loader, epochs):
    auroc = torchmetrics.AUROC(task="binary")
    for epoch in range(epochs):
        for x, y in loader:
            auroc.update(model(x).detach(), y)
        print(auroc.compute())
"#,
    good: r#"
import torchmetrics

def fit(model, loader, epochs):
    auroc = torchmetrics.AUROC(task="binary")
    for epoch in range(epochs):
        for x, y in loader:
            auroc.update(model(x).detach(), y)
        print(auroc.compute())
        auroc.reset()
"#,
};

/// What can be done with a metric without emptying it, or letting it out of sight.
const KEEPS_STATE: &[&str] = &["update", "forward", "compute", "plot"];
/// Ways to reach a module's metrics without naming them.
const REFLECTION: &[&str] = &["getattr", "modules", "children", "named_modules", "named_children", "vars"];

pub(super) fn find(project: &Project) -> Vec<Finding<'_>> {
    collecting_metrics(project)
        .into_iter()
        .filter_map(never_reset)
        .chain(outputs_never_cleared(project))
        .collect()
}

/// The calls that make a metric whose state grows with every update.
pub fn collecting_metrics(project: &Project) -> Vec<Node<'_>> {
    let collects = |call: &Node| {
        let is_per_sample = || call.keyword("multidim_average").is_some_and(|it| it.name() == "samplewise");
        (api::is_collecting_metric(call.name()) || is_per_sample())
            && call.comes_from(&["torchmetrics"])
            && call.keyword("thresholds").or(call.keyword("")).is_none_or(|value| value.text() == "None")
    };
    if project.mentions("torchmetrics") {
        project.every(Kind::Call).filter(collects).collect()
    } else {
        Vec::new()
    }
}

/// Where the metric, or a collection or copy of it, goes from this expression or binding. `None` if it
/// is reset there, or may be.
fn onwards(node: Node<'_>) -> Option<Vec<Node<'_>>> {
    if node.is_written() {
        return (!node.is(Kind::Subscript)).then(|| node.reads());
    }
    if let Some(call) = node.method_call().filter(|it| it.is_call(&["values", "items"])) {
        let each = call.under(Kind::For, Role::Value).or(call.under(Kind::Clause, Role::Value))?;
        return Some(Vec::from_iter(each.child(Role::Target)?.walk().next_back()));
    }
    if let Some(call) = node.method_call() {
        let is_same = call.is_call(api::SAME_OBJECT) || call.is_call(&["clone"]);
        return (is_same || call.is_call(KEEPS_STATE)).then(|| Vec::from_iter(is_same.then_some(call)));
    }
    let parent = node.parent()?;
    let collection =
        node.ancestors().find(|outer| !matches!(outer.kind(), Kind::List | Kind::Dict | Kind::Pair));
    if let Some(collection) = collection.filter(|outer| outer.is_call(&["MetricCollection", "ModuleDict"])) {
        return Some(vec![collection]);
    }
    if let Some(call) = node.passed_to() {
        let parameters = call.targets().into_iter().flat_map(|def| def.all(Role::Parameter));
        let taking: Vec<_> =
            parameters.filter(|parameter| parameter.argument_in(call) == Some(node)).collect();
        return (!taking.is_empty()).then_some(taking);
    }
    match (parent.kind(), node.role()) {
        (Kind::Assign, Role::Value) => Some(parent.all(Role::Target).collect()),
        (Kind::Pair | Kind::Dict | Kind::Subscript, Role::Value) => Some(vec![parent]),
        (Kind::Return, _) => node.function().filter(|def| !def.has_unseen_callers()).map(Node::callers),
        (Kind::Call, Role::Callee) | (Kind::Effect | Kind::Test, _) | (_, Role::Test) => Some(Vec::new()),
        _ => None,
    }
}

fn never_reset(made: Node<'_>) -> Option<Finding<'_>> {
    let mut is_lost = false;
    let uses = closure(made, |node| {
        let next = onwards(*node);
        is_lost |= next.is_none();
        next.unwrap_or_default()
    });
    let is_blind = |reset: &Node| {
        reset.receiver().is_some_and(|it| it.dependencies().iter().any(|node| node.is_call(REFLECTION)))
    };
    if is_lost || made.project.calls(&["reset"]).iter().any(is_blind) {
        return None;
    }
    let sent =
        |name| uses.iter().filter_map(|used| used.method_call()).filter(move |call| call.name() == name);
    let called = uses.iter().filter_map(|used| used.under(Kind::Call, Role::Callee));
    let update = sent("update").chain(called).find(|update| runs_in_every_epoch(*update, made))?;
    let metric = update.receiver().filter(|_| update.name() == "update").or(update.callee())?;
    let computed = sent("compute").filter(|compute| compute.module() == update.module()).max();
    let fix = computed.and_then(|last| emptied_after(last, last.receiver()?, "reset"));
    Some(Finding {
        at: update,
        message: format!("{} keeps what every batch gives it, and is never reset", metric.quoted()),
        label: "each batch is added to the metric's state here",
        advice: format!("call `{}.reset()` once an epoch's result has been computed", metric.excerpt()),
        fix,
    })
}

fn runs_in_every_epoch<'a>(update: Node<'a>, made: Node<'a>) -> bool {
    let is_made_once = made.function().is_some_and(|def| api::SET_UP.contains(&def.name()));
    let in_metric = update.function().is_some_and(|def| def.name() == "update")
        && update.class().is_some_and(|class| class.inherits(|base| base.starts_with("torchmetrics.")));
    match update.step_loop() {
        _ if in_metric => is_made_once,
        None if update.scope().name() == "forward" => is_made_once && update.scope().callers().is_empty(),
        Some(hook) if hook.is(Kind::Def) => is_made_once && api::EPOCH_HOOKS.contains(&hook.name()),
        Some(steps) => steps.call_chain().into_iter().flat_map(Node::loops).any(|epochs| !epochs.runs(made)),
        None => false,
    }
}

/// Lists of a Lightning module or callback that a step fills and the end of the epoch reads.
fn outputs_never_cleared(project: &Project) -> Vec<Finding<'_>> {
    let mut found: Vec<Finding> = Vec::new();
    for (store, hook) in project.stores_per_step() {
        let list = store.place;
        let collects = store.how != How::Set && store.step.is_some() && list.is_own_attribute();
        if !collects || !api::EPOCH_HOOKS.contains(&hook.name()) || store.site.class() != hook.class() {
            continue;
        }
        let is_in =
            |node: &Node, test: &dyn Fn(&str) -> bool| node.function().is_some_and(|def| test(def.name()));
        let (writes, reads): (Vec<_>, Vec<_>) =
            list.mentions().into_iter().filter(|it| *it != list).partition(|mention| mention.is_written());
        let Some(last) = reads.iter().rfind(|read| is_in(read, &|name| name.ends_with("_epoch_end"))) else {
            continue;
        };
        let is_new_list = |write: &Node| {
            is_in(write, &|name| api::SET_UP.contains(&name))
                && write.given().is_some_and(|from| from.node.is(Kind::List))
        };
        // Another name for the list may be the one by which it is cleared.
        let is_aliased = |read: &Node| {
            read.parent()
                .is_some_and(|it| matches!(it.kind(), Kind::Assign | Kind::Choice | Kind::Tuple | Kind::List))
                || read.passed_to().is_some_and(|call| {
                    let mut code = call.targets().into_iter().flat_map(Node::reach);
                    call.receiver().is_some_and(Node::is_self) && call.targets().is_empty()
                        || code.any(|def| !def.calls(&["clear"]).is_empty())
                })
        };
        let is_tensor = |value: Node| !value.identities().iter().any(|it| it.is_scalar());
        if !writes.is_empty()
            && writes.iter().all(is_new_list)
            && !list.is_bounded()
            && !reads.iter().any(is_aliased)
            && hook.class().is_some_and(|class| class.calls(&["getattr", "setattr"]).is_empty())
            && store.site.conditions().next().is_none()
            && super::graph_kept::items(store.value).into_iter().any(is_tensor)
            && found.iter().all(|other| other.at != store.site)
        {
            found.push(Finding {
                at: store.site,
                message: format!("{} gains every step's outputs, and is never cleared", list.quoted()),
                label: "added in every step of every epoch",
                advice: format!("call `{}.clear()` at the end of the epoch", list.excerpt()),
                fix: emptied_after(*last, list, "clear"),
            });
        }
    }
    found
}

/// Calls `method` once the function or loop body that reads the result is done with it.
fn emptied_after<'a>(read: Node<'a>, holder: Node<'a>, method: &str) -> Option<Fix> {
    // A result that is read in every step is a running figure.
    if read.step_loop().is_some_and(|steps| steps.is(Kind::Def) || steps.scope() == read.scope()) {
        return None;
    }
    let last = match method {
        "clear" => read.function()?.all(Role::Body).last()?,
        _ => read.statement(),
    };
    Some(Fix::unsure(last.finished_with(&format!("{}.{method}()", holder.text()))?))
}
