//! One large value that outlives its use: whether `del` would be right, and where.

use whyoom_evidence::HolderPath;
use whyoom_knowledge::api::{MAY_SHARE_STORAGE, SHARES_STORAGE};
use whyoom_rules::rules::checkpoint_kept;
use whyoom_source::{Edit, Kind, Node, Role, closure};

use crate::advice::{Advice, Culprit};
use crate::holder::{Holder, Object, Reference};
use crate::seen::Seen;
use crate::shortlist::Shortlist;
use crate::stages::{finished_attributes, finished_stage, finished_weights};
use crate::{entries, library, sharing, sight};

pub(crate) fn culprit<'a>(
    seen: &Seen<'a>,
    holder: Holder<'a>,
    siblings: &'a [HolderPath],
) -> Option<Culprit<'a>> {
    whole(seen, holder.clone())
        .or_else(|| entries::unread(seen, &holder, siblings))
        .or_else(|| behind_keys(seen, &holder))
        .or_else(|| in_uncalled_closure(seen, &holder))
        .or_else(|| in_closure_of_set_up(seen, &holder))
        .or_else(|| finished_weights(seen, &holder, siblings))
}

fn whole<'a>(seen: &Seen<'a>, mut holder: Holder<'a>) -> Option<Culprit<'a>> {
    // A suspended generator's variable is one like any other.
    let is_variable = |object: &Object| matches!(object.via, Reference::Variable(_));
    holder.objects.drain(..holder.objects.iter().rposition(is_variable).unwrap_or(0));
    let mut bindings = holder.objects[0].bindings.clone();
    bindings.retain(|binding| binding.assignment().is_some_and(|site| site.is(Kind::Assign)));
    bindings.sort_by_key(|binding| !seen.allocates_in(binding.statement()));
    if let Some(variable) = bindings.iter().find(|binding| is_loaded(**binding)) {
        let in_use =
            variable.reads().into_iter().any(|read| seen.is_in_step(read) && !seen.is_in_step(*variable));
        let advice = Advice::DeleteCheckpoint { variable: variable.name().into() };
        let culprit = Culprit::of_rule(checkpoint_kept::finding(*variable), advice);
        let edits = || sight::reads_of_value(*variable).and_then(|reads| cleared(*variable, &reads));
        return (!in_use).then(|| Culprit { edits: culprit.edits.clone().or_else(edits), ..culprit });
    }
    in_function_cache(seen, &holder)
        .or_else(|| in_table_of_files(seen))
        .or_else(|| kept_on_object(seen, &holder))
        .or_else(|| bindings.iter().copied().find_map(last_steps_result))
        .or_else(|| finished_stage(seen, &holder, *bindings.iter().max()?))
        .or_else(|| finished_attributes(seen, &holder))
        .or_else(|| replaced_attribute(seen, &holder))
        .or_else(|| replaced_entry(seen, &holder))
}

/// Whether this is given a checkpoint, or a part of one.
fn is_loaded<'a>(binding: Node<'a>) -> bool {
    let same_data = |node: Node<'a>| {
        std::iter::successors(Some(node), |node| node.last_step().map(|(whole, _)| whole))
            .flat_map(Node::identities)
    };
    binding.identities().into_iter().flat_map(same_data).any(Node::loads_checkpoint)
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

/// A checkpoint in the cache of the function that loads it, which no step calls.
fn in_function_cache<'a>(seen: &Seen<'a>, holder: &Holder<'a>) -> Option<Culprit<'a>> {
    let culprit =
        holder.passes_through("_lru_cache_wrapper").then(|| library::function_cache(seen, holder))??;
    let function = culprit.at.statement();
    (function.walk().any(Node::loads_checkpoint)
        && !function.child(Role::Body)?.repeats()
        && !seen.is_in_step(function.child(Role::Body)?))
    .then_some(culprit)
}

/// A checkpoint in a dict of what has been loaded, which loads it again if need be, and which no step reads.
fn in_table_of_files<'a>(seen: &Seen<'a>) -> Option<Culprit<'a>> {
    let load = entries::load(seen)?;
    let table = load
        .under(Kind::Assign, Role::Value)?
        .child(Role::Target)
        .filter(|it| it.is(Kind::Subscript))?
        .value()?;
    let is_cache = load.conditions().any(|test| test.text().ends_with(&format!(" not in {}", table.text())));
    let reads = sight::reads_of_value(table)?;
    if !is_cache || reads.iter().any(|read| read.scope() != load.scope() || seen.is_for_steps(*read)) {
        return None;
    }
    let is_ours =
        |line: &&Node<'a>| line.module() == load.module() && !seen.is_in_step(**line) && !line.trains();
    let last = seen.allocating.first()?.iter().rfind(is_ours).filter(|line| line.scope() != load.scope());
    let is_in_reach = table.is(Kind::Name) && table.owner().is(Kind::Module);
    let edit = last
        .map(|it| it.loops().last().unwrap_or(*it))
        .filter(|it| is_in_reach && !it.trains())
        .and_then(|it| it.finished_with(&format!("{}.clear()", table.text())));
    Some(Culprit::new(load.statement(), Advice::ClearLoadedFiles { table: table.excerpt() }, edit))
}

/// A checkpoint that only a view of its keys leads to.
fn behind_keys<'a>(seen: &Seen<'a>, holder: &Holder<'a>) -> Option<Culprit<'a>> {
    let load = entries::load(seen).filter(|_| holder.passes_through("dict_keys"))?;
    let of_checkpoint = |call: &Node<'a>| call.dependencies().contains(&load) && sharing::may_be_kept(*call);
    let call = Shortlist::of(seen.project.calls(&["keys"]).into_iter().filter(of_checkpoint)).sole()?;
    let is_read_whole = |read: &Node<'a>| read.scope() != call.scope() || seen.is_in_step(*read);
    call.receiver().filter(|table| !table.reads().iter().any(is_read_whole))?;
    // Still a view, with the operators of a set.
    let edit = call.receiver()?.wrapped("dict.fromkeys");
    Some(Culprit::new(call, Advice::CopyKeys, Some(vec![edit])))
}

/// A checkpoint that a lambda closes over, where only code that cannot run calls that.
fn in_uncalled_closure<'a>(seen: &Seen<'a>, holder: &Holder<'a>) -> Option<Culprit<'a>> {
    let at = holder.objects.iter().position(|it| matches!(it.via, Reference::Closure(_)))?;
    let ([place], load) = (&holder.objects[..at].last()?.bindings[..], entries::load(seen)?) else {
        return None;
    };
    let is_dead = |read: &Node| !read.may_run() && !read.function().is_some_and(sight::may_be_looked_up);
    let (function, calls) = (place.given()?.node, sight::reads_of_value(*place)?);
    let is_uncalled = function.is(Kind::Lambda)
        && !calls.is_empty()
        && calls.iter().all(is_dead)
        && function
            .find(holder.objects[at].via.name()?)
            .next()?
            .reads()
            .iter()
            .all(|it| function.contains(*it));
    let advice = Advice::DropUncalledClosure {
        function: place.excerpt(),
        variable: holder.objects[at].via.name()?.into(),
    };
    is_uncalled.then(|| Culprit::new(load.statement(), advice, None))
}

/// A checkpoint that an inner function closes over, where that function never comes within a step's reach.
fn in_closure_of_set_up<'a>(seen: &Seen<'a>, holder: &Holder<'a>) -> Option<Culprit<'a>> {
    let name = holder.objects.iter().find(|it| matches!(it.via, Reference::Closure(_)))?.via.name()?;
    let statement = entries::load(seen)?.under(Kind::Assign, Role::Value)?;
    let variable = statement.child(Role::Target).filter(|it| it.is(Kind::Name) && it.name() == name)?;
    let reads = sight::reads_of_value(variable)?;
    let function =
        Some(reads.first()?.scope()).filter(|it| it.is(Kind::Def) && it.scope() == variable.scope())?;
    let stays_in_set_up = |node: Node<'a>| {
        let is_followed = |call: Node| !call.targets().is_empty() || !call.stores().is_empty();
        let leaves = match node.kind() {
            Kind::Return => node.scope().has_unseen_callers(),
            // Torch and other libraries call an object's attributes unseen.
            Kind::Attribute => node.is_written(),
            _ => false,
        };
        !leaves && !seen.is_for_steps(node) && node.passed_to().is_none_or(is_followed)
    };
    let mut ways =
        function.reads().into_iter().flat_map(|read| read.dependents(|it| it.role() != Role::Callee));
    let is_unused = reads.iter().all(|read| read.scope() == function)
        && function.child(Role::Decorator).is_none()
        && function.results(Kind::Yield).is_empty()
        && ways.all(stays_in_set_up);
    let advice = Advice::DropClosureAfterSetUp { function: function.name().into(), variable: name.into() };
    is_unused.then(|| Culprit::new(statement, advice, None))
}

/// A checkpoint in an attribute that no step reads.
fn kept_on_object<'a>(seen: &Seen<'a>, holder: &Holder<'a>) -> Option<Culprit<'a>> {
    let attributes =
        holder.objects.iter().flat_map(|object| &object.bindings).filter(|node| node.is(Kind::Attribute));
    let attribute = attributes.copied().find(|node| is_loaded(*node))?;
    let reads = attribute.reads();
    if reads.iter().any(|read| seen.is_for_steps(*read)) {
        return None;
    }
    let advice = Advice::ClearCheckpoint { attribute: attribute.excerpt() };
    let edits = cleared(attribute, &reads).or_else(|| cleared_by_owner(attribute));
    Some(Culprit::new(attribute.statement(), advice, edits))
}

/// For a constructor's attribute: clears it where the object is made, if only that block uses the object.
fn cleared_by_owner(attribute: Node<'_>) -> Option<Vec<Edit>> {
    let constructor =
        attribute.function().filter(|def| def.name() == "__init__" && attribute.is_own_attribute())?;
    let class = constructor.class().filter(|class| !class.inherits(|base| base != "object"))?;
    // Nothing of the object may run later, as a generator, a callback or under another name.
    let is_closed = !sight::hands_self_on(class)
        && !class.walk().any(|it| matches!(it.kind(), Kind::Yield | Kind::Generator));
    let [made] = constructor.callers()[..] else { return None };
    let statement = made.under(Kind::Assign, Role::Value).filter(|it| it.all(Role::Target).count() == 1)?;
    let owner = statement.child(Role::Target)?;
    let reads = sight::reads_of_value(owner)?;
    let last = sight::last_use(statement, &reads)
        .filter(|_| is_closed && reads.iter().all(|it| sharing::is_only_used(*it)))?;
    last.finished_with(&format!("{}.{} = None", owner.text(), attribute.name()))
}

/// Sets this place to `None` after the last of its reads, if the block that fills it has them all.
fn cleared<'a>(place: Node<'a>, reads: &[Node<'a>]) -> Option<Vec<Edit>> {
    sight::last_use(place.statement(), reads)?.finished_with(&format!("{} = None", place.text()))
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
