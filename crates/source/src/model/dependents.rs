//! Where a value goes: into what is computed from it, containers, parameters and results.

use whyoom_knowledge::api::{IN_PLACE, IN_PLACE_OF_TWO};

use super::closure;
use super::stores::ADDERS;
use crate::syntax::{Kind, Node, Role};

impl<'a> Node<'a> {
    /// The expressions and variables that may be computed from this one. The search does not go
    /// beyond an expression for which `passes` is false. One that is reached in two ways may come twice.
    pub fn dependents(self, passes: impl Fn(Node<'a>) -> bool) -> Vec<Node<'a>> {
        // What a function returns of an argument goes back to that call alone, which is a dependent already.
        // So each node comes with whether it is such an argument, and has not been stored on the way.
        let found = closure((self, false), |&(node, is_argument)| {
            if node.is_written() && node.is(Kind::Name) {
                let is_local = node.owner() == node.scope();
                let uses = node.uses().into_iter();
                return uses.map(|it| (it, is_argument && is_local && it.scope() == node.scope())).collect();
            }
            if node.is_written() {
                let place = if node.is(Kind::Subscript) { node.value() } else { Some(node) };
                let is_local =
                    is_argument && (node.is(Kind::Param) || place.is_some_and(Node::is_own_container));
                let outside = node.value().map(Node::reads_by_callers).unwrap_or_default();
                let reads = place
                    .map(Node::reads)
                    .unwrap_or_default()
                    .into_iter()
                    .chain(outside.into_iter().filter(|_| node.is(Kind::Subscript)));
                return reads.map(|it| (it, is_local && it.scope() == node.scope())).collect();
            }
            let Some(parent) = node.parent().filter(|_| passes(node)) else { return Vec::new() };
            let written = |n: &Node<'a>| n.is_written() && n.assignment() == Some(parent);
            let next = match parent.kind() {
                _ if matches!(node.role(), Role::Test | Role::Index) => Vec::new(),
                Kind::Assign | Kind::AugAssign | Kind::For | Kind::Clause | Kind::WithItem => {
                    let takes = |n: &Node<'a>| {
                        n.given().is_none_or(|from| from.node.contains(node) || !node.is(Kind::Tuple))
                    };
                    parent.all(Role::Target).flat_map(Node::walk).filter(written).filter(takes).collect()
                }
                Kind::Return | Kind::Yield if is_argument => vec![parent],
                Kind::Return | Kind::Yield => {
                    [vec![parent], node.function().map(Node::callers).unwrap_or_default()].concat()
                }
                Kind::Tuple => [vec![parent], node.unpacked_into()].concat(),
                _ if parent.is_statement() => Vec::new(),
                _ => vec![parent],
            };
            let mut next: Vec<_> = next.into_iter().map(|it| (it, is_argument)).collect();
            if let Some(call) = node.passed_to() {
                next.extend(node.parameters_taking(call).into_iter().map(|it| (it, true)));
                let fills = [ADDERS, IN_PLACE, IN_PLACE_OF_TWO].iter().any(|names| call.is_call(names));
                if let Some(container) = call.receiver().filter(|_| fills) {
                    let is_local = is_argument && container.is_own_container();
                    let reads = container.reads().into_iter().chain(container.reads_by_callers());
                    next.extend(reads.map(|it| (it, is_local && it.scope() == node.scope())));
                }
            }
            next
        });
        found.into_iter().map(|(node, _)| node).collect()
    }

    /// The parameters that may be given this argument. What is spread by `*` or `**` may go to any.
    fn parameters_taking(self, call: Node<'a>) -> Vec<Node<'a>> {
        let is_spread = self.is(Kind::Starred)
            || self.parent().is_some_and(|it| it.is(Kind::Keyword) && it.name().is_empty());
        let takes = |parameter: &Node<'a>| match parameter.text().starts_with('*') {
            _ if is_spread => !parameter.is_self(),
            true => parameter.further_arguments_in(call).contains(&self),
            false => parameter.argument_in(call) == Some(self),
        };
        call.targets().into_iter().flat_map(|def| def.all(Role::Parameter)).filter(takes).collect()
    }

    /// For a container that its function is given, where the callers read it.
    fn reads_by_callers(self) -> Vec<Node<'a>> {
        let bindings = if self.is(Kind::Name) && !self.is_self() { self.reaching() } else { Vec::new() };
        let given = bindings.into_iter().filter(|it| it.is(Kind::Param)).flat_map(|parameter| {
            parameter.scope().callers().into_iter().filter_map(move |call| parameter.argument_in(call))
        });
        given.flat_map(Node::reads).collect()
    }

    /// For an item on the right of `a, b = x, y`, its target.
    fn unpacked_into(self) -> Vec<Node<'a>> {
        let assignment = self.ancestors().find(|it| !it.is(Kind::Tuple)).filter(|it| it.is(Kind::Assign));
        let targets = assignment.into_iter().flat_map(|it| it.all(Role::Target)).flat_map(Node::walk);
        targets.filter(|it| it.is_written() && it.given().is_some_and(|from| from.node == self)).collect()
    }

    /// Whether this is a variable for a list or dict that each call of its function makes afresh.
    fn is_own_container(self) -> bool {
        let is_new = |bound: &Node<'a>| bound.given().is_some_and(|from| from.node.is_blank());
        self.is(Kind::Name) && self.owner() == self.scope() && self.bindings().iter().all(is_new)
    }

    /// The mentions of a variable that may see the value that this binding gave it.
    fn uses(self) -> Vec<Node<'a>> {
        self.cached("uses", || {
            let reads =
                |node: &Node| !node.is_written() || node.under(Kind::AugAssign, Role::Target).is_some();
            let sees = |read: &Node<'a>| read.scope() != self.scope() || read.reaching().contains(&self);
            self.mentions().into_iter().filter(reads).filter(sees).collect()
        })
    }
}
