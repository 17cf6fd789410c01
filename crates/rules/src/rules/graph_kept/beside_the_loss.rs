//! A method that returns a loss to train on, and also adds it to its object's statistics. No loop need be in sight.

use whyoom_knowledge::api;
use whyoom_source::{How, Kind, Node, Project, Store};

use super::{detached, finding, is_sum, items, piles_up};
use crate::Fix;
use crate::rules::Finding;

pub(super) fn find(project: &Project) -> Vec<Finding<'_>> {
    let methods =
        api::RETURNS_LOSS.iter().chain(api::COMPUTES_LOSS).flat_map(|name| project.named(Kind::Def, name));
    let methods = methods.filter(|def| def.is_bound_method() && def.uses_torch());
    let stores = methods.flat_map(Node::walk).flat_map(Node::stores).filter(accumulates_on_self);
    let kept = stores.filter_map(|store| {
        let loss = super::operands(store.value).into_iter().find(|it| is_returned_loss(*it))?;
        let fix = Fix::unsure(vec![detached(loss)]);
        is_only_reported(&store).then(|| finding(store.site, store.place, store.how, Some(fix)))
    });
    kept.collect()
}

fn accumulates_on_self(store: &Store<'_>) -> bool {
    let adds =
        store.site.is(Kind::AugAssign) || is_sum(store) || store.how == How::Add && store.step.is_some();
    adds && store.place.outermost().is_own_attribute() && store.site.targets().is_empty()
}

/// Whether this variable is a tensor that its function returns as the loss, or in a record with it.
fn is_returned_loss<'a>(value: Node<'a>) -> bool {
    let is_same = |result: Node<'a>| result.is(Kind::Name) && result.is_same_variable(value);
    let is_computed =
        |it: &Node| it.is(Kind::Call) && (it.is_loss_function() || it.is_tensor()) && !it.ends_history();
    value.is(Kind::Name)
        && value.name().contains("loss")
        && value.scope().results(Kind::Return).into_iter().flat_map(items).any(is_same)
        && (value.carries_graph() || value.identities().iter().any(is_computed))
        && !value.gradients_are_off()
}

/// Whether the statistics outlast the call, and nothing trains on them.
fn is_only_reported(store: &Store<'_>) -> bool {
    let statistics = store.place.outermost();
    piles_up(store, store.site.scope())
        && !store.site.conditions().any(|test| test.text().contains("not self.training"))
        && !statistics.feeds_backward()
        && !statistics.escapes()
}
