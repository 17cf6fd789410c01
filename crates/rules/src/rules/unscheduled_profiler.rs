use whyoom_source::{Kind, Node, Project, Role};

use super::{Finding, Page};
use crate::Fix;

pub(super) const PAGE: Page = Page {
    id: "unscheduled-profiler",
    summary: "A profiler with no `schedule` stays on for a whole loop over batches.",
    why: "It records every operator of every step in native buffers, and frees nothing until it stops. Python's \
          memory tools do not see those buffers.",
    spared: "Profilers with a schedule or an `enabled` flag, loops of at most 20 turns, and loops that `break`.",
    patch: "Adds a schedule of three recorded steps, and `step()` if it is missing. Unsafe: the profile covers \
            only those steps.",
    bad: r#"
import torch

def train(model, loader):
    with torch.profiler.profile() as profiler:
        for batch in loader:
            model(batch).backward()
"#,
    good: r#"
import torch

def train(model, loader):
    with torch.profiler.profile(schedule=torch.profiler.schedule(wait=1, warmup=1, active=3, repeat=1)) as profiler:
        for batch in loader:
            model(batch).backward()
            profiler.step()
"#,
};

pub(super) fn find(project: &Project) -> Vec<Finding<'_>> {
    let is_long = |loop_node: &Node| {
        !loop_node.is_short_loop()
            && !loop_node.walk().any(|node| node.is(Kind::Jump) && node.text() == "break")
    };
    let mut calls = profilers(project);
    calls.retain(|call| call.keyword("enabled").is_none() && covered_loops(*call).iter().any(is_long));
    calls.into_iter().map(finding).collect()
}

/// The calls that make a profiler with no schedule.
pub fn profilers(project: &Project) -> Vec<Node<'_>> {
    let mut calls = project.calls_of(&["profile"]);
    let scheduled = |call: &Node| {
        call.keyword("schedule").or(call.keyword("")).is_some_and(|value| value.text() != "None")
    };
    calls.retain(|call| call.comes_from(&["torch.profiler", "torch.autograd.profiler"]) && !scheduled(call));
    calls
}

fn variable(call: Node<'_>) -> Option<Node<'_>> {
    call.parent().filter(|parent| matches!(parent.kind(), Kind::Assign | Kind::WithItem))?.child(Role::Target)
}

/// The step loops that run while the profiler is on.
fn covered_loops(call: Node<'_>) -> Vec<Node<'_>> {
    let uses: Vec<_> =
        [call].into_iter().chain(variable(call).map(Node::reads).unwrap_or_default()).collect();
    let sent = |names: &'static [&str]| {
        uses.iter().filter_map(|used| used.method_call()).filter(move |call| call.is_call(names))
    };
    let mut code: Vec<_> =
        uses.iter().filter_map(|used| used.under(Kind::WithItem, Role::Value)?.parent()).collect();
    for start in sent(&["start", "__enter__"]) {
        let running = |statement: &Node| !sent(&["stop", "__exit__"]).any(|stop| statement.contains(stop));
        code.extend(start.statement().onwards().take_while(running));
    }
    call.project
        .step_loops()
        .into_iter()
        .filter(|loop_node| code.iter().any(|block| block.runs(*loop_node)))
        .collect()
}

pub fn finding(call: Node<'_>) -> Finding<'_> {
    Finding {
        at: call,
        message: "this profiler has no schedule, so it keeps every operator of every step".into(),
        label: "with no schedule, it records the whole run",
        advice: "give the profiler a `schedule` of a few steps, or profile a short run".into(),
        fix: fix(call),
    }
}

fn fix(call: Node<'_>) -> Option<Fix> {
    let profiler = variable(call)
        .filter(|_| call.comes_from(&["torch.profiler"]) && call.keyword("schedule").is_none())?;
    let (torch, mut edits) = call.importing("torch")?;
    edits.push(call.with_keyword(&format!(
        "schedule={torch}.profiler.schedule(wait=1, warmup=1, active=3, repeat=1)"
    ))?);
    let mut steps: Vec<_> = profiler.reads().into_iter().filter_map(Node::method_call).collect();
    steps.retain(|call| call.name() == "step");
    // A schedule counts these calls, and between rare ones it records as much as ever.
    let is_rare = |step: &Node| {
        let is_skipped = |it: &Node| {
            let is_nearest = |test: Node| it.loops().next().is_none_or(|each| each.contains(test));
            it.conditions().any(|test| test.is_periodic() && is_nearest(test))
        };
        step.call_chain().iter().any(is_skipped)
    };
    if steps.iter().any(is_rare) {
        return None;
    }
    if steps.is_empty() {
        let loop_node =
            covered_loops(call).into_iter().rfind(|loop_node| loop_node.scope() == call.scope())?;
        edits.push(loop_node.all(Role::Body).last()?.followed_by(&format!("{}.step()", profiler.text()))?);
    }
    Some(Fix::unsure(edits))
}
