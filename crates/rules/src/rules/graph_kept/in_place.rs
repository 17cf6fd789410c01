//! A graph that is folded into a lasting tensor by a method such as `add_`.

use whyoom_knowledge::api;
use whyoom_source::{How, Kind, Node, Origin, Project, Role, closure};

use super::module_state::is_truncated;
use super::{cut_factors, detached, finding, update_of};
use crate::Fix;
use crate::rules::Finding;

pub(super) fn find(project: &Project) -> Vec<Finding<'_>> {
    let calls = project.calls(&[api::IN_PLACE, api::IN_PLACE_OF_TWO].concat());
    let folds = calls.into_iter().filter(|call| call.name() != "copy_" && !call.gradients_are_off());
    folds.filter_map(|call| in_step(call).or_else(|| in_optimizer(call))).collect()
}

/// The tensor that a chain of in-place calls changes, and what this one of them folds in.
fn operands(call: Node<'_>) -> Option<(Node<'_>, Node<'_>)> {
    let chain =
        std::iter::successors(call.receiver(), |it| it.receiver().filter(|_| it.name().ends_with('_')));
    let tensor = chain.last()?;
    update_of(tensor)
        .filter(|(site, _)| *site == call && !tensor.ends_history())
        .map(|(_, value)| (tensor, value))
}

/// `total.add_(loss)`, on a tensor that is made before the loop.
fn in_step(call: Node<'_>) -> Option<Finding<'_>> {
    let ((tensor, value), steps) = (operands(call)?, call.step_loop()?);
    let made: Vec<_> = tensor.outermost().identities().into_iter().filter(|it| it.is(Kind::Call)).collect();
    let lasts = !made.is_empty() && made.iter().all(|it| it.comes_from(&["torch"]) && !steps.runs(*it));
    let is_cut = || {
        tensor.outermost().reads().iter().any(|it| it.method_call().is_some_and(|it| it.name() == "detach_"))
    };
    (lasts
        && !steps.is_short_loop()
        && value.carries_graph()
        && !is_cut()
        && !is_truncated(tensor)
        && !tensor.feeds_backward()
        && !tensor.is_handed_on())
    .then(|| folded(call, tensor, value))
}

/// An optimizer's `step` that folds a weight, and not its `.data`, into a gradient or a running average.
fn in_optimizer(call: Node<'_>) -> Option<Finding<'_>> {
    let step = call.function().filter(|def| def.name() == "step")?;
    step.class().filter(|class| class.inherits(|base| base.starts_with("torch.optim.")))?;
    let (tensor, value) = operands(call)?;
    let is_weight = |it: Node| {
        let list = it
            .assignment()
            .filter(|each| each.is(Kind::For) && it.role() == Role::Target)
            .and_then(Node::value);
        it.is_written()
            && list.and_then(|list| list.child(Role::Index)).is_some_and(|key| key.name() == "params")
    };
    let origins = closure(Origin::whole(tensor), Origin::sources);
    let lasts = |it: &Origin| {
        it.node.is(Kind::Subscript) && !it.node.is_written() && it.node.outermost().name().contains("state")
            || it.node.name() == "grad" && it.node.is(Kind::Attribute)
    };
    // A differentiable optimizer keeps the graph on purpose.
    let is_meant =
        ["differentiable", "create_graph"].iter().any(|word| step.module().find(word).next().is_some());
    (origins.iter().any(lasts)
        && step.child(Role::Decorator).is_none()
        && !is_meant
        && value.carries_graph_given(is_weight))
    .then(|| folded(call, tensor, value))
}

fn folded<'a>(call: Node<'a>, tensor: Node<'a>, value: Node<'a>) -> Finding<'a> {
    finding(
        call,
        tensor,
        How::Set,
        Some(Fix::unsure(cut_factors(call).unwrap_or_else(|| vec![detached(value)]))),
    )
}
