//! One large value that outlives its use: whether `del` would be right, and where.

use super::Question;
use super::holder::{Holder, Hop, Stop};
use super::storing::Run;
use crate::analysis::closure;
use crate::analysis::torch::SHARES_STORAGE;
use crate::edit::Fix;
use crate::rules::{Finding, checkpoint_kept};
use crate::syntax::{Kind, Node, Role};

pub(super) fn culprit<'a>(run: &Run<'a>, question: &Question<'_>) -> Option<Finding<'a>> {
    let mut holder = Holder::new(question.holder, question.types, question.counts);
    // A suspended generator's variable is one like any other.
    let is_variable = |stop: &Stop| matches!(stop.hop, Hop::Variable { function: Some(_), .. });
    holder.stops.drain(..holder.stops.iter().rposition(is_variable).unwrap_or(0));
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
        return if in_use {
            unread_entry(run, &holder, *variable)
        } else {
            Some(checkpoint_kept::finding(*variable))
        };
    }
    kept_on_object(run, &holder)
        .or_else(|| bindings.into_iter().find_map(last_steps_result))
        .or_else(|| replaced_attribute(run, &holder))
}

/// An attribute that each step replaces with something that does not depend on it.
fn replaced_attribute<'a>(run: &Run<'a>, holder: &Holder<'_>) -> Option<Finding<'a>> {
    let Hop::Attribute(name) = holder.stops.last()?.hop else { return None };
    let is_made_here = |node: &Node<'a>| node.is_written() && run.allocates_in(node.statement());
    let attribute = run.code.named(Kind::Attribute, name).find(is_made_here)?;
    let statement = Some(attribute.statement()).filter(|site| site.is(Kind::Assign))?;
    let value = statement.value()?;
    // Modules are called through torch, so which of their methods run cannot be told.
    let is_needed =
        |read: &Node| value.runs(*read) || read.function().is_some_and(|def| def.name() == "forward");
    if attribute.reads().iter().any(is_needed)
        || value.ingredients().iter().any(|node| node.text() == attribute.text())
    {
        return None;
    }
    Some(Finding::of_run(
        statement,
        "the last step's value is still bound while this one is made",
        format!("set {} to `None` before making its next value", attribute.quoted()),
        statement.preceded_by(&format!("{} = None", attribute.text())).map(|edit| Fix::unsure(vec![edit])),
    ))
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
        return unread_entry(run, holder, attribute);
    }
    let statement = attribute.statement();
    let last = statement
        .onwards()
        .filter(|later| *later == statement || reads.iter().any(|read| later.contains(*read)))
        .last()?;
    let all_here = reads.iter().all(|read| statement.parent().is_some_and(|block| block.contains(*read)));
    Some(Finding::of_run(
        statement,
        "loaded here, and never let go",
        format!("set {} to `None` once the state is restored", attribute.quoted()),
        last.finished_with(&format!("{} = None", attribute.text())).filter(|_| all_here).map(Fix::unsure),
    ))
}

/// A checkpoint whose other entries, such as its settings, the steps do read.
fn unread_entry<'a>(run: &Run<'a>, holder: &Holder<'_>, checkpoint: Node<'a>) -> Option<Finding<'a>> {
    let mut below = holder.stops.iter().skip_while(|stop| stop.hop.name() != Some(checkpoint.name()));
    let Hop::Key(key) = below.nth(1)?.hop else { return None };
    let entry_of = |read: Node<'a>| {
        let index = match read.method_call() {
            Some(call) => call.positional(0).filter(|_| call.name() == "get"),
            None => read.under(Kind::Subscript, Role::Value)?.child(Role::Index),
        };
        index.filter(|index| index.is(Kind::Text))
    };
    let mut reads = checkpoint.reads();
    reads.retain(|read| entry_of(*read).is_none_or(|entry| entry.name() == key));
    if reads.iter().any(|read| run.is_in_step(*read)) {
        return None;
    }
    let statement = checkpoint.statement();
    let entry = format!("{}[{key:?}]", checkpoint.text());
    let all_here = reads.iter().all(|read| statement.parent().is_some_and(|block| block.contains(*read)));
    let last = statement.onwards().filter(|later| reads.iter().any(|read| later.contains(*read))).last();
    let edits = last.filter(|last| all_here && last.backward_passes().is_empty());
    Some(Finding::of_run(
        statement,
        "loaded here, and never let go",
        format!("`del {entry}` once the state is restored: the steps read only the other entries"),
        edits.and_then(|last| last.finished_with(&format!("del {entry}"))).map(Fix::unsure),
    ))
}

/// Whether no read of this variable sees what an earlier turn of the loop bound.
fn is_dead_between_turns<'a>(variable: Node<'a>, cycle: Node<'a>) -> bool {
    let writes: Vec<_> =
        variable.bindings().into_iter().filter(|bound| bound.scope() == variable.scope()).collect();
    let is_fresh = |read: &Node| {
        read.scope() == variable.scope() && (!cycle.contains(*read) || read.reached_by(&writes).1.is_empty())
    };
    variable.reads().iter().all(is_fresh)
}

/// The variable of which this one is given a part or a view.
fn shared_with(variable: Node<'_>) -> Option<&str> {
    let whole = |node: &Node<'_>| match node.kind() {
        Kind::Call => node.is_call(SHARES_STORAGE) || node.is_call(&["reshape", "flatten", "float"]),
        kind => matches!(kind, Kind::Subscript | Kind::Attribute) && !node.ends_history(),
    };
    let chain = std::iter::successors(Some(variable.given()?.node), |node| {
        node.receiver().or(node.value()).filter(|_| whole(node))
    });
    chain.last().filter(|base| base.is(Kind::Name)).map(Node::name)
}

/// A variable that each turn of a loop binds anew, without reading what the last turn left.
fn last_steps_result(variable: Node<'_>) -> Option<Finding<'_>> {
    let cycle = variable.loops().next().filter(|cycle| is_dead_between_turns(variable, *cycle))?;
    let assigned =
        |node: &Node| node.is(Kind::Name) && node.assignment().is_some_and(|site| site.is(Kind::Assign));
    let bound: Vec<_> = cycle
        .walk()
        .filter(|node| {
            assigned(node) && node.scope() == variable.scope() && is_dead_between_turns(*node, cycle)
        })
        .collect();
    // The storage stays while any view of it is bound.
    let mut sharers = closure(variable, |known| {
        let shares = |other: &Node| {
            shared_with(*other) == Some(known.name()) || shared_with(*known) == Some(other.name())
        };
        bound.iter().copied().filter(shares).collect()
    });
    sharers.sort();
    let statement = sharers[0].statement();
    let mut names: Vec<_> = Vec::new();
    for name in sharers.iter().map(|sharer| sharer.name()) {
        names.extend((!names.contains(&name)).then_some(name));
    }
    let mentions: Vec<_> = sharers.iter().flat_map(|sharer| sharer.mentions()).collect();
    let read_later = mentions.iter().any(|read| {
        !read.is_written()
            && !cycle.contains(*read)
            && read.reaching().iter().any(|bound| cycle.contains(*bound))
    });
    let last =
        cycle.all(Role::Body).filter(|turn| mentions.iter().any(|mention| turn.contains(*mention))).last()?;
    let is_certain = |sharer: &Node| {
        sharer.always_runs_before(last) && sharer.conditions().all(|test| !cycle.contains(test))
    };
    // Where the value is wanted after the loop, or may be unbound, it goes just before its successor is made.
    let edit = if !read_later && sharers.iter().all(is_certain) {
        last.followed_by(&format!("del {}", names.join(", ")))
    } else {
        let feeds_itself =
            names.iter().any(|name| statement.value().is_some_and(|value| value.find(name).next().is_some()));
        statement.preceded_by(&format!("{} = None", names.join(" = "))).filter(|_| !feeds_itself)
    };
    let advice = format!(
        "`del {}` once the step has finished with it, or move the step into a function",
        names.join(", ")
    );
    let label = "the last step's value is still bound while this one is made";
    Some(Finding::of_run(statement, label, advice, edit.map(|edit| Fix::unsure(vec![edit]))))
}
