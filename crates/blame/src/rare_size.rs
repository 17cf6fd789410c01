//! A size that a rare branch overrides, before the line that makes a tensor of it.

use whyoom_source::{Kind, Node, Role};

use crate::shortlist::Shortlist;

/// The one assignment that now and then replaces a usual value on which this statement depends.
pub(crate) fn assignment(statement: Node<'_>) -> Option<Node<'_>> {
    let is_occasional = |test: Node| {
        !test.parent().is_some_and(|branch| branch.contains(statement))
            && (test.text().contains('%') || test.walk().any(|it| it.is(Kind::Call) && it.is_random()))
    };
    let is_rare =
        |bound: &Node| bound.statement().role() == Role::Body && bound.conditions().any(is_occasional);
    let reads = statement.value()?.dependencies_up_to(|it| it.scope() != statement.scope());
    let overrides = reads.into_iter().filter(|it| it.is(Kind::Name) && !it.is_written()).flat_map(|read| {
        let (rare, usual): (Vec<_>, Vec<_>) = read.reaching().into_iter().partition(is_rare);
        rare.into_iter().filter(move |it| !usual.is_empty() && it.scope() == statement.scope())
    });
    let mut overrides: Vec<_> = overrides.map(Node::statement).collect();
    overrides.sort();
    overrides.dedup();
    Shortlist::of(overrides).sole()
}
