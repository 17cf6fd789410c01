//! A moving average of a model's weights that is updated with gradients on. No loop need be in sight.

use whyoom_source::{Kind, Node, Project, Role, Store};

use super::{detached, finding, is_sum, operands};
use crate::Fix;
use crate::rules::Finding;

pub(super) fn find(project: &Project) -> Vec<Finding<'_>> {
    let calls = project.calls(&["named_parameters", "parameters"]).into_iter();
    let loops = calls
        .filter_map(|call| Some(call.statement()).filter(|it| it.is(Kind::For) && it.value() == Some(call)));
    loops.filter_map(averaged).collect()
}

fn averaged(over_weights: Node<'_>) -> Option<Finding<'_>> {
    let weight = over_weights.child(Role::Target)?.walk().next_back()?;
    let is_lasting = |store: &Store| {
        store.place.is(Kind::Subscript)
            && store.place.outermost().is_own_attribute()
            && (store.site.is(Kind::AugAssign) || is_sum(store))
            && !store.site.gradients_are_off()
            && store.outlives_turn_of(over_weights.scope())
            && !store.place.feeds_backward()
            && !store.place.is_handed_on()
            && !store
                .place
                .outermost()
                .reads()
                .iter()
                .any(|it| it.passed_to().is_some_and(|call| call.name() == "functional_call"))
            && !store.site.conditions().any(|test| test.text().starts_with("not "))
            && !store
                .site
                .statement()
                .rest_of_block()
                .skip(1)
                .flat_map(Node::walk)
                .any(|it| it.is_call(&["detach", "detach_"]))
            && !over_weights.value().and_then(Node::receiver).is_some_and(Node::may_be_frozen)
    };
    over_weights.walk().flat_map(Node::stores).filter(is_lasting).find_map(|store| {
        let mut terms = operands(store.value).into_iter();
        let term = terms.find(|it| it.is(Kind::Name) && it.reaching() == [weight])?;
        Some(finding(store.site, store.place, store.how, Some(Fix::unsure(vec![detached(term)]))))
    })
}
