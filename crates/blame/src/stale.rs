//! One large value that outlives its use: whether `del` would be right, and where.

use whyoom_evidence::HolderPath;
use whyoom_knowledge::api::{MAY_SHARE_STORAGE, SHARES_STORAGE};
use whyoom_source::{Kind, Node, Role, closure};

use crate::advice::{Advice, Culprit};
use crate::holder::{Holder, Object, Reference};
use crate::seen::Seen;
use crate::stages::{finished_attributes, finished_stage, finished_weights};
use crate::{checkpoints, entries};

pub(crate) fn culprit<'a>(
    seen: &Seen<'a>,
    holder: Holder<'a>,
    siblings: &'a [HolderPath],
) -> Option<Culprit<'a>> {
    whole(seen, holder.clone())
        .or_else(|| entries::unread(seen, &holder, siblings))
        .or_else(|| checkpoints::out_of_view(seen, &holder))
        .or_else(|| finished_weights(seen, &holder, siblings))
}

fn whole<'a>(seen: &Seen<'a>, mut holder: Holder<'a>) -> Option<Culprit<'a>> {
    // A suspended generator's variable is one like any other.
    let is_variable = |object: &Object| matches!(object.via, Reference::Variable(_));
    holder.objects.drain(..holder.objects.iter().rposition(is_variable).unwrap_or(0));
    let mut bindings = holder.objects[0].bindings.clone();
    bindings.retain(|binding| binding.assignment().is_some_and(|site| site.is(Kind::Assign)));
    bindings.sort_by_key(|binding| !seen.allocates_in(binding.statement()));
    if let Some(variable) = bindings.iter().find(|binding| checkpoints::is_loaded(**binding)) {
        return checkpoints::in_variable(seen, *variable);
    }
    checkpoints::in_store(seen, &holder)
        .or_else(|| bindings.iter().copied().find_map(last_steps_result))
        .or_else(|| finished_stage(seen, &holder, *bindings.iter().max()?))
        .or_else(|| finished_attributes(seen, &holder))
        .or_else(|| replaced_attribute(seen, &holder))
        .or_else(|| replaced_entry(seen, &holder))
}

/// An attribute that each step replaces with something that does not depend on it.
fn replaced_attribute<'a>(seen: &Seen<'a>, holder: &Holder<'a>) -> Option<Culprit<'a>> {
    let last = holder.objects.iter().rfind(|object| matches!(object.via, Reference::Attribute(_)))?;
    let attribute = *last.bindings.iter().find(|node| seen.allocates_in(node.statement()))?;
    let statement = Some(attribute.statement()).filter(|site| site.is(Kind::Assign) && site.repeats())?;
    let value = statement.value()?;
    // Modules are called through torch, so which of their methods run cannot be told.
    let is_needed =
        |read: &Node| value.runs(*read) || read.function().is_some_and(|def| def.name() == "forward");
    if attribute.reads().iter().any(is_needed)
        || value.dependencies().iter().any(|node| node.text() == attribute.text())
    {
        return None;
    }
    Some(Culprit::new(
        statement,
        Advice::ClearBeforeReplacing { attribute: attribute.excerpt() },
        statement.preceded_by(&format!("{} = None", attribute.text())).map(|edit| vec![edit]),
    ))
}

/// An entry, under a fixed key, that each step replaces with something that does not depend on its table.
fn replaced_entry<'a>(seen: &Seen<'a>, holder: &Holder<'a>) -> Option<Culprit<'a>> {
    let Reference::Key(key) = holder.objects.last()?.via else { return None };
    let is_it = |entry: &Node<'a>| {
        entry.child(Role::Index).is_some_and(|it| it.is(Kind::Text) && it.name() == key) && entry.repeats()
    };
    let targets = seen.allocating.first()?.iter().filter(|line| line.all(Role::Target).count() == 1);
    let entry = targets
        .filter(|line| line.is(Kind::Assign))
        .filter_map(|line| line.child(Role::Target))
        .find(is_it)?;
    let (statement, table) = (entry.statement(), entry.value()?);
    let is_needed = |read: &Node| match read.scope() == entry.scope() {
        true => !entry.contains(*read) && !statement.precedes(*read),
        false => statement.runs(*read) || read.scope().name() == "forward",
    };
    // The table may have other names, and a property hides its call.
    let is_read_first = |spelled: Node| {
        !entry.contains(spelled) && (statement.runs(spelled) || spelled.scope().is_decorated(&["property"]))
    };
    let is_replaced = !table.reads().iter().any(is_needed) && !seen.project.texts(key).any(is_read_first);
    let edits = statement.preceded_by(&format!("{} = None", entry.text())).map(|edit| vec![edit]);
    is_replaced
        .then(|| Culprit::new(statement, Advice::ClearBeforeReplacing { attribute: entry.excerpt() }, edits))
}

/// Whether no read of this variable sees what an earlier turn of the loop bound.
fn is_dead_between_turns<'a>(variable: Node<'a>, loop_node: Node<'a>) -> bool {
    let writes: Vec<_> =
        variable.bindings().into_iter().filter(|bound| bound.scope() == variable.scope()).collect();
    let is_fresh = |read: &Node| {
        read.scope() == variable.scope()
            && (!loop_node.contains(*read) || read.reached_by(&writes).1.is_empty())
    };
    variable.reads().iter().all(is_fresh)
}

/// The variable of which this one is given a part or a view.
fn shared_with(variable: Node<'_>) -> Option<&str> {
    let whole = |node: &Node<'_>| match node.kind() {
        Kind::Call => node.is_call(SHARES_STORAGE) || node.is_call(MAY_SHARE_STORAGE),
        kind => matches!(kind, Kind::Subscript | Kind::Attribute) && !node.ends_history(),
    };
    let chain = std::iter::successors(Some(variable.given()?.node), |node| {
        node.receiver().or(node.value()).filter(|_| whole(node))
    });
    chain.last().filter(|base| base.is(Kind::Name)).map(Node::name)
}

/// A variable that each turn of a loop binds anew, without reading what the last turn left.
fn last_steps_result(variable: Node<'_>) -> Option<Culprit<'_>> {
    let loop_node =
        variable.loops().next().filter(|loop_node| is_dead_between_turns(variable, *loop_node))?;
    let assigned =
        |node: &Node| node.is(Kind::Name) && node.assignment().is_some_and(|site| site.is(Kind::Assign));
    let bound: Vec<_> = loop_node
        .walk()
        .filter(|node| {
            assigned(node) && node.scope() == variable.scope() && is_dead_between_turns(*node, loop_node)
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
            && !loop_node.contains(*read)
            && read.reaching().iter().any(|bound| loop_node.contains(*bound))
    });
    // A value that only one branch makes and reads goes in that branch.
    let mentions_it = |code: &Node| mentions.iter().any(|mention| code.contains(*mention));
    let branch: Vec<_> = statement.rest_of_block().collect();
    let is_local =
        mentions.iter().all(|it| !loop_node.contains(*it) || branch.iter().any(|line| line.contains(*it)));
    let is_in_branch = is_local && statement.parent().is_some_and(|it| it.is(Kind::If));
    let block = if is_in_branch { branch } else { loop_node.all(Role::Body).collect() };
    let last = block.iter().copied().rfind(mentions_it)?;
    let is_certain = |sharer: &Node| {
        let is_inside = |test: Node| block.iter().any(|line| line.contains(test));
        sharer.always_runs_before(last) && !sharer.conditions().any(is_inside)
    };
    // Where the value is wanted after the loop, or may be unbound, it goes just before its successor is made.
    let edit = if !read_later && sharers.iter().all(is_certain) {
        last.followed_by(&format!("del {}", names.join(", ")))
    } else {
        let feeds_itself =
            names.iter().any(|name| statement.value().is_some_and(|value| value.find(name).next().is_some()));
        statement.preceded_by(&format!("{} = None", names.join(" = "))).filter(|_| !feeds_itself)
    };
    let advice = Advice::DeleteAfterStep { variables: names.join(", ") };
    Some(Culprit::new(statement, advice, edit.map(|edit| vec![edit])))
}
