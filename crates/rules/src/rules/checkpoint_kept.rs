use whyoom_source::{Kind, Node, Project, Role};

use super::{Finding, Page};
use crate::Fix;

pub(super) const PAGE: Page = Page {
    id: "checkpoint-kept",
    summary: "A checkpoint is loaded onto the GPU, and its variable lives on through the loop that follows.",
    why: "`load_state_dict` copies the tensors. While the variable is bound, a second set of weights occupies \
          the card.",
    spared: "A checkpoint that is loaded to the CPU or with no `map_location`, which leaves its device unknown; one that is deleted, rebound, adopted with `assign=True` or read during \
             or after the loop; and one whose function returns before the loop starts.",
    patch: "Deletes the variable after its last use. Safe, unless it is a global that another file could import.",
    bad: r#"
import torch

def resume(model, loader):
    saved = torch.load("last.pt", map_location="cuda")
    model.load_state_dict(saved["model"])
    for batch in loader:
        model(batch).backward()
"#,
    good: r#"
import torch

def resume(model, loader):
    saved = torch.load("last.pt", map_location="cuda")
    model.load_state_dict(saved["model"])
    del saved
    for batch in loader:
        model(batch).backward()
"#,
};

pub(super) fn find(project: &Project) -> Vec<Finding<'_>> {
    let loads =
        project.calls(&["load"]).into_iter().filter(|call| call.comes_from(&["torch"]) && is_onto_gpu(*call));
    let targets = loads.flat_map(variables_given);
    let idles = |variable: &Node| {
        let Some(last) = last_use(*variable) else { return false };
        let copies = |call: &Node| call.keyword("assign").is_none();
        let restores = variable.scope().calls(&["load_state_dict"]);
        let later = variable
            .scope()
            .all(Role::Body)
            .flat_map(Node::walk)
            .filter(|node| node.is_statement() && last.precedes(*node));
        let steps = project.step_loops();
        !restores.is_empty()
            && restores.iter().all(copies)
            && variable.bindings().iter().all(|other| other <= variable || other.excludes(*variable))
            && later.filter(|node| !node.is(Kind::Def) && !node.is(Kind::Class)).any(|node| {
                steps.iter().any(|cycle| node.runs(*cycle))
                    || node.value().is_some_and(|call| call.is_call(&["fit"]))
            })
    };
    let mut idle: Vec<_> = targets.filter(idles).collect();
    idle.sort();
    idle.dedup();
    idle.into_iter().map(finding).collect()
}

fn is_onto_gpu(load: Node<'_>) -> bool {
    // A dict maps each saved device to the one to load onto.
    let devices = load.argument(1, "map_location").map(super::graph_kept::items).unwrap_or_default();
    devices.into_iter().any(Node::names_gpu)
}

/// The variables that get what this call loads, or an entry of that, directly or from a helper that only returns it.
fn variables_given<'a>(load: Node<'a>) -> Vec<Node<'a>> {
    let variable_of = |value: Node<'a>| {
        let part = value.under(Kind::Subscript, Role::Value).unwrap_or(value);
        let variable =
            part.under(Kind::Assign, Role::Value)?.child(Role::Target).filter(|it| it.is(Kind::Name))?;
        // An entry, or what a helper gives, may be any data.
        let restores = |read: Node| {
            read.ancestors()
                .any(|it| it.is_call(&["load_state_dict"]) && it.arguments().any(|it| it.contains(read)))
        };
        (part == load || sharers(variable).into_iter().flat_map(Node::reads).any(restores))
            .then_some(variable)
    };
    let returns_it = |def: &Node| matches!(def.results(Kind::Return)[..], [result] if result.identities().contains(&load) && (result == load || result.reaching().len() == 1));
    match load.function().filter(returns_it) {
        Some(helper) => helper.callers().into_iter().filter_map(variable_of).collect(),
        None => Vec::from_iter(variable_of(load)),
    }
}

/// The variable, and those that are given a part of it in order to restore from that.
fn sharers(variable: Node<'_>) -> Vec<Node<'_>> {
    let restored = |part: &Node| {
        part.is(Kind::Name)
            && part
                .reads()
                .iter()
                .any(|read| read.passed_to().is_some_and(|call| call.is_call(&["load_state_dict"])))
    };
    let statements =
        variable.reads().into_iter().map(Node::statement).filter(|statement| statement.is(Kind::Assign));
    let parts = statements.filter_map(|statement| statement.child(Role::Target)).filter(restored);
    let mut all: Vec<_> =
        [variable].into_iter().chain(parts.filter(|part| part.name() != variable.name())).collect();
    all.dedup_by_key(|node| node.name());
    all
}

/// The statement after which the variable is not needed, if only its own function reads it.
fn last_use(variable: Node<'_>) -> Option<Node<'_>> {
    let uses: Vec<_> = sharers(variable).into_iter().flat_map(Node::mentions).collect();
    // A generator reads it only when it is run.
    let is_put_off = |it: Node| {
        it.is(Kind::Generator)
            && it.passed_to().is_none_or(|call| call.is_call(&["map", "zip", "filter", "enumerate", "iter"]))
    };
    if uses.iter().any(|node| node.scope() != variable.scope() || node.ancestors().any(is_put_off))
        || variable.owner() != variable.scope()
    {
        return None;
    }
    // A later turn of a loop may need what an earlier one loaded, and `locals()` reads every variable.
    let is_carried = |bound: Node| {
        let is_old = |read: &Node| {
            read.loops().any(|each| each.contains(bound))
                && (!bound.statement().precedes(*read) || !bound.always_runs_before(*read))
        };
        bound.reads().iter().any(is_old)
    };
    let reads_by_name = |call: &Node| {
        variable.precedes(*call)
            && call.receiver().is_none()
            && (call.name() != "vars" || call.positional(0).is_none())
    };
    if sharers(variable).into_iter().any(is_carried)
        || variable.scope().calls(&["locals", "globals", "vars", "eval", "exec"]).iter().any(reads_by_name)
    {
        return None;
    }
    let last = uses.into_iter().max()?;
    let outer_loop = last.loops().filter(|cycle| !cycle.contains(variable)).last();
    let mut statement = outer_loop.unwrap_or(last).statement();
    // Step out of conditions on the checkpoint's contents, so that it is deleted either way.
    while let Some(outer) = statement.parent().filter(|outer| {
        outer.is_statement() && variable.always_runs_before(*outer) && !outer.contains(variable)
    }) {
        statement = outer;
    }
    (!statement.is(Kind::Return)).then_some(statement)
}

pub fn finding(variable: Node<'_>) -> Finding<'_> {
    let name = variable.name();
    let fix = last_use(variable).filter(|last| last.backward_passes().is_empty()).and_then(|last| {
        let bound = |part: &Node| *part == variable || part.always_runs_before(last) || *part == last;
        let is_deleted =
            |part: &Node| part.mentions().iter().any(|it| it.under(Kind::Delete, Role::Target).is_some());
        let names: Vec<_> = sharers(variable)
            .into_iter()
            .filter(|it| bound(it) && (*it == variable || !is_deleted(it)))
            .map(Node::name)
            .collect();
        let certain = variable.always_runs_before(last) || variable.statement() == last;
        let line = if certain {
            format!("del {}", names.join(", "))
        } else {
            format!("{} = None", names.join(" = "))
        };
        let is_private =
            variable.scope().is(Kind::Def) || variable.conditions().any(|it| it.text().contains("__name__"));
        Some(Fix { edits: vec![last.followed_by(&line)?], safe: is_private })
    });
    Finding {
        at: variable.statement(),
        message: format!("`{name}` keeps a second copy of the weights on the GPU for the rest of the run"),
        label: "loaded here, and never let go",
        advice: format!(
            "`del {name}` once the state is restored; `map_location=\"cpu\"` also keeps it off the card"
        ),
        fix,
    }
}
