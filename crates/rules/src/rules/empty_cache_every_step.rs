use whyoom_source::{Kind, Node, Project, Role};

use super::{Finding, Page};
use crate::Fix;

pub(super) const PAGE: Page = Page {
    id: "empty-cache-every-step",
    summary: "`torch.cuda.empty_cache()` is called on every step.",
    why: "It returns only blocks that no tensor uses, which PyTorch would have reused, and releases by itself \
          before it reports that memory is out. It cannot cure a leak, and it makes each step wait for the GPU \
          and allocate its memory again.",
    spared: "A call under a condition or in an `except` clause, and one between epochs.",
    patch: "Removes the call. Safe: no value changes, although `nvidia-smi` will show the cache.",
    bad: r#"
import torch

def train(model, loader):
    for batch in loader:
        model(batch).backward()
        torch.cuda.empty_cache()
"#,
    good: r#"
def train(model, loader):
    for batch in loader:
        model(batch).backward()
"#,
};

pub(super) fn find(project: &Project) -> Vec<Finding<'_>> {
    let every_step = |call: &Node| {
        let Some(loop_node) = call.loops().next().or(call.function().filter(|def| def.is_batch_hook()))
        else {
            return false;
        };
        let mut between = call.ancestors().take_while(|node| *node != loop_node);
        let steps = project.step_loops();
        !between.any(|node| matches!(node.kind(), Kind::If | Kind::Handler))
            && steps.contains(&loop_node)
            && loop_node.child(Role::Target).is_none_or(|counter| !counter.name().contains("epoch"))
            && !steps.iter().any(|inner| *inner != loop_node && loop_node.runs(*inner))
    };
    let calls = project.calls_of(&["empty_cache"]).into_iter().filter(|call| call.comes_from(&["torch"]));
    let finding =
        |call: Node<'_>| Fix::safe(Vec::from_iter(call.under(Kind::Effect, Role::Value).map(Node::removed)));
    calls
        .filter(every_step)
        .map(|call| Finding {
            at: call,
            message: "`empty_cache()` on every step slows the loop, and frees nothing that a tensor holds"
                .into(),
            label: "called on every step",
            advice: "remove it; if memory grows, `whyoom run` names what holds it".into(),
            fix: Some(finding(call)).filter(|fix| !fix.edits.is_empty()),
        })
        .collect()
}
