//! A size that a rare branch overrides, before the line that makes a tensor of it.

use whyoom_knowledge::api;
use whyoom_source::{Kind, Node, Role};

use crate::shortlist::Shortlist;

/// The one assignment that now and then replaces a usual value of a size that this statement makes a tensor with.
pub(crate) fn assignment(statement: Node<'_>) -> Option<Node<'_>> {
    let is_occasional = |test: Node| {
        is_beside(test, statement)
            && (test.is_periodic() || test.walk().any(|it| it.is(Kind::Call) && it.is_random()))
    };
    let is_rare =
        |bound: &Node| bound.statement().role() == Role::Body && bound.conditions().any(is_occasional);
    let calls = statement.calls(api::TAKES_SIZES).into_iter();
    let sizes = calls
        .flat_map(|call| call.all(Role::Argument).filter(|it| !it.is(Kind::Keyword) || it.name() == "size"));
    let reads = sizes.flat_map(|size| size.dependencies_up_to(|it| it.scope() != statement.scope()));
    let overrides = reads.filter(|it| it.is(Kind::Name) && !it.is_written()).flat_map(|read| {
        let (rare, usual): (Vec<_>, Vec<_>) = read.reaching().into_iter().partition(is_rare);
        rare.into_iter().filter(move |it| !usual.is_empty() && it.scope() == statement.scope())
    });
    let mut overrides: Vec<_> = overrides.map(Node::statement).collect();
    overrides.sort();
    overrides.dedup();
    Shortlist::of(overrides).sole()
}

/// Whether `branch` is under a condition that `statement` is not, and gives a value that `statement` computes with.
pub(crate) fn feeds<'a>(branch: Node<'a>, statement: Node<'a>) -> bool {
    branch.conditions().any(|test| is_beside(test, statement))
        && statement
            .value()
            .is_some_and(|value| value.dependencies().iter().any(|it| it.statement() == branch))
}

/// Whether `statement` is outside the branches of this condition.
fn is_beside(test: Node<'_>, statement: Node<'_>) -> bool {
    !test.parent().is_some_and(|branch| branch.contains(statement))
}
