//! Holders that grow because the program means them to.

use whyoom_source::{Kind, Node, Role};

use crate::holder::{Holder, Reference};
use crate::uses;

/// Whether each new value of this variable or attribute is made with no look at the last, as a growing `cat` would take.
/// `stack` has the statements that made it.
pub(crate) fn is_made_afresh<'a>(holder: &Holder<'a>, stack: &[Node<'a>]) -> bool {
    let Some(last) = holder.objects.last() else { return false };
    match last.via {
        Reference::Variable(_) => {
            let is_drawn = |it: &Node| {
                it.statement().is(Kind::For)
                    && it.statement().value().is_some_and(|from| from.find(it.name()).next().is_none())
            };
            !last.bindings.is_empty() && last.bindings.iter().all(is_drawn)
        }
        Reference::Attribute(name) => {
            let assigns = |line: &&Node<'a>| {
                line.is(Kind::Assign) && last.bindings.iter().any(|it| it.statement() == **line)
            };
            let reads = |code: Node<'a>| code.find(name).any(|it| it.is(Kind::Attribute) && !it.is_written());
            stack
                .iter()
                .find(assigns)
                .and_then(|line| line.function())
                .is_some_and(|def| !def.reach().into_iter().any(reads))
        }
        _ => false,
    }
}

/// The loops that run every one of the holder's models, or load every set of weights into one.
pub(crate) fn ensemble_loops<'a>(holder: &Holder<'a>, has_models: bool) -> Vec<Node<'a>> {
    let is_run = |member: &Node| {
        has_models && member.role() == Role::Callee
            || member.passed_to().is_some_and(|call| call.name() == "load_state_dict")
    };
    let may_stop_early = |turns: &Node| {
        turns.is(Kind::For)
            && turns.walk().any(|it| it.is(Kind::Return) || it.is_statement() && it.text() == "break")
    };
    let reads = holder.creation().map(|store| store.place.outermost().reads()).unwrap_or_default();
    let members = reads.into_iter().filter_map(uses::loop_target).filter(|it| it.is(Kind::Name));
    let loops = members.filter(|member| member.reads().iter().any(is_run)).map(Node::statement);
    loops.filter(|it| !may_stop_early(it)).collect()
}
