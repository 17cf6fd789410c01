//! One large value that outlives its use: whether `del` would be right, and where.

use super::Question;
use super::holder::{Holder, Hop};
use super::storing::Run;
use crate::edit::Fix;
use crate::rules::{Finding, checkpoint_kept};
use crate::syntax::{Kind, Node, Role};

pub(super) fn culprit<'a>(run: &Run<'a>, question: &Question<'_>) -> Option<Finding<'a>> {
    let holder = Holder::new(question.holder, question.types, question.counts);
    let mut bindings = holder.root_bindings(run.code);
    bindings.retain(|binding| binding.assignment().is_some_and(|site| site.is(Kind::Assign)));
    bindings.sort_by_key(|binding| !run.allocates_in(binding.statement()));
    let loaded = |binding: &Node<'a>| {
        let same_data = |node: Node<'a>| {
            std::iter::successors(Some(node), |node| node.last_step().map(|(whole, _)| whole))
                .flat_map(Node::identities)
        };
        binding.identities().into_iter().flat_map(same_data).any(checkpoint_kept::is_load)
    };
    if let Some(variable) = bindings.iter().find(|binding| loaded(binding)) {
        let in_use =
            variable.reads().into_iter().any(|read| run.is_in_step(read) && !run.is_in_step(*variable));
        return (!in_use).then(|| checkpoint_kept::finding(*variable));
    }
    kept_on_object(run, &holder).or_else(|| bindings.into_iter().find_map(last_steps_result))
}

/// A checkpoint in an attribute that no step reads.
fn kept_on_object<'a>(run: &Run<'a>, holder: &Holder<'_>) -> Option<Finding<'a>> {
    let names = holder
        .stops
        .iter()
        .filter_map(|stop| if let Hop::Attribute(name) = stop.hop { Some(name) } else { None });
    let mut attributes = names.flat_map(|name| run.code.named(Kind::Attribute, name));
    let attribute = attributes
        .find(|node| node.is_written() && node.identities().into_iter().any(checkpoint_kept::is_load))?;
    let reads = attribute.reads();
    if reads.iter().any(|read| run.is_in_step(*read)) {
        return None;
    }
    let statement = attribute.statement();
    let last = statement
        .onwards()
        .filter(|later| *later == statement || reads.iter().any(|read| later.contains(*read)))
        .last()?;
    let all_here = reads.iter().all(|read| statement.parent().is_some_and(|block| block.contains(*read)));
    Some(Finding {
        at: statement,
        message: String::new(),
        label: "loaded here, and never let go",
        advice: format!("set {} to `None` once the state is restored", attribute.quoted()),
        fix: last
            .finished_with(&format!("{} = None", attribute.text()))
            .filter(|_| all_here)
            .map(Fix::unsure),
    })
}

/// A variable that each turn of a loop binds anew, without reading what the last turn left.
fn last_steps_result(variable: Node<'_>) -> Option<Finding<'_>> {
    let cycle = variable.loops().next()?;
    let (name, statement) = (variable.name(), variable.statement());
    let writes: Vec<_> =
        variable.bindings().into_iter().filter(|bound| bound.scope() == variable.scope()).collect();
    let reads = variable.reads();
    let sees_last_turn =
        |read: &Node| read.scope() != variable.scope() || !read.reached_by(&writes).1.is_empty();
    if reads
        .iter()
        .filter(|read| cycle.contains(**read) || read.scope() != variable.scope())
        .any(sees_last_turn)
    {
        return None;
    }
    let read_later = reads
        .iter()
        .any(|read| !cycle.contains(*read) && read.reaching().iter().any(|bound| cycle.contains(*bound)));
    let last = cycle
        .all(Role::Body)
        .filter(|turn| turn.contains(variable) || reads.iter().any(|read| turn.contains(*read)))
        .last()?;
    // Where the value is wanted after the loop, or may be unbound, it goes just before its successor is made.
    let plain = !read_later
        && variable.always_runs_before(last)
        && variable.conditions().all(|test| !cycle.contains(test));
    let edit = if plain {
        last.followed_by(&format!("del {name}"))
    } else {
        statement.preceded_by(&format!("{name} = None"))
    };
    let feeds_itself = statement.value()?.find(name).next().is_some();
    Some(Finding {
        at: statement,
        message: String::new(),
        label: "the last step's value is still bound while this one is made",
        advice: format!("`del {name}` once the step has finished with it, or move the step into a function"),
        fix: edit.filter(|_| plain || !feeds_itself).map(|edit| Fix::unsure(vec![edit])),
    })
}
