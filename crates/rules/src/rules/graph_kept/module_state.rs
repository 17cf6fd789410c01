//! A module's running statistics, queues and banks that are updated from its activations. No loop need be in sight.

use whyoom_source::{How, Kind, Node, Project, Role};

use super::{cut_factors, detached, finding, hands_history_on, update_of};
use crate::Fix;
use crate::rules::Finding;

pub(super) fn find(project: &Project) -> Vec<Finding<'_>> {
    let mut found: Vec<Finding> = Vec::new();
    let buffers = buffers(project);
    for state in buffers.iter().copied().chain(lasting_attributes(project)) {
        let Some((site, value)) = update_of(state).or_else(|| write_into(state)) else { continue };
        let is_learned =
            |weight: &Node| weight.argument(1, "requires_grad").is_none_or(|it| it.text() != "False");
        let learns = || state.class().is_some_and(|class| class.calls(&["Parameter"]).iter().any(is_learned));
        let is_input = |node: Node| {
            node.is(Kind::Param)
                && !node.is_self()
                && node.parent().is_some_and(|def| def.name() == "forward")
                && learns()
        };
        if found.iter().all(|other| other.at != site)
            && !site.gradients_are_off()
            && !is_truncated(state)
            && value.carries_graph_given(is_input)
        {
            let may_need_it = |read: &Node| match site.scope().contains(*read) {
                // What is read before the update is the last call's, with its history.
                true => {
                    !site.contains(*read)
                        && !read.excludes(site)
                        && (site.precedes(*read) || hands_history_on(*read))
                }
                false => hands_history_on(*read),
            };
            // Code that is not in sight may train on a plain attribute, or on a bank of activations.
            let is_statistic = buffers.contains(&state) && update_of(state).is_some();
            let safe = is_statistic
                && !state.reads().iter().any(may_need_it)
                && value.is_tensor()
                && project.calls(&["buffers", "named_buffers"]).is_empty();
            let edits = cut_factors(site).unwrap_or_else(|| vec![detached(value)]);
            found.push(finding(site, state, How::Set, Some(Fix { edits, safe })));
        }
    }
    found
}

/// The mentions of registered buffers.
fn buffers(project: &Project) -> Vec<Node<'_>> {
    let mentions = project.calls(&["register_buffer"]).into_iter().filter_map(|registration| {
        let name = registration.positional(0).filter(|name| name.is(Kind::Text))?;
        Some(registration.class()?.find(name.name()).filter(|node| node.is_own_attribute()))
    });
    mentions.flatten().collect()
}

/// The mentions, in what `forward` runs, of the attributes that nothing starts afresh.
fn lasting_attributes(project: &Project) -> Vec<Node<'_>> {
    let passes =
        project.named(Kind::Def, "forward").filter(|def| def.class().is_some_and(Node::is_module_class));
    let methods =
        passes.flat_map(|pass| pass.reach().into_iter().filter(move |it| it.scope() == pass.scope()));
    let lasts = |state: &Node| {
        let is_carried = |write: Node| {
            write.scope().name() == "__init__"
                || write.scope() == state.scope()
                    && (!write.feedback().is_empty()
                        || write.conditions().any(|test| is_first_call(test, write)))
        };
        project.named(Kind::Attribute, state.name()).filter(|it| it.is_written()).all(is_carried)
    };
    // A layer's new state is `state-not-detached`'s to report.
    let is_recurrent = |state: &Node| state.given().is_some_and(|from| from.node.is_forward_pass());
    let is_updated =
        |state: &Node| state.is_own_attribute() && update_of(*state).or(write_into(*state)).is_some();
    methods.flat_map(Node::walk).filter(|it| is_updated(it) && !is_recurrent(it) && lasts(it)).collect()
}

/// Whether the program cuts the state's history off somewhere.
pub(super) fn is_truncated(state: Node<'_>) -> bool {
    state.is(Kind::Attribute)
        && state.project.named(Kind::Attribute, state.name()).any(|mention| {
            let old = mention.given().filter(|from| from.node.ends_history()).map(|from| from.node);
            old.is_some_and(|old| {
                old.receiver().or(old.value()).is_some_and(|it| it.text() == mention.text())
            }) || mention.method_call().is_some_and(|call| call.name() == "detach_")
        })
}

fn is_first_call(test: Node<'_>, state: Node<'_>) -> bool {
    test.text() == format!("{} is None", state.text())
}

/// `queue[start:end] = keys`. A cache of keys and values is written so too, but only in inference.
fn write_into(tensor: Node<'_>) -> Option<(Node<'_>, Node<'_>)> {
    let part = tensor.under(Kind::Subscript, Role::Value).filter(|part| part.is_written())?;
    let is_cache = tensor.name().to_lowercase().contains("cache");
    Some((part.assignment()?, part.given()?.node)).filter(|_| !is_cache && tensor.is_preallocated())
}
