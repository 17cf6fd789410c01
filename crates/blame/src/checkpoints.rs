//! What keeps a loaded checkpoint that the steps do not use, and where it can be let go.

use whyoom_rules::rules::{checkpoint_kept, graph_kept};
use whyoom_source::{Edit, Kind, Node, Role};

use crate::advice::{Advice, Culprit};
use crate::holder::{Holder, Reference};
use crate::seen::Seen;
use crate::shortlist::Shortlist;
use crate::{entries, library, sharing, sight};

/// Whether this is given a checkpoint, or a part of one.
pub(crate) fn is_loaded<'a>(binding: Node<'a>) -> bool {
    let same_data = |node: Node<'a>| {
        std::iter::successors(Some(node), |node| node.last_step().map(|(whole, _)| whole))
            .flat_map(Node::identities)
    };
    binding.identities().into_iter().flat_map(same_data).any(Node::loads_checkpoint)
}

pub(crate) fn in_variable<'a>(seen: &Seen<'a>, variable: Node<'a>) -> Option<Culprit<'a>> {
    // An object may have been given all of it. A library calls some methods out of sight.
    let is_ongoing = |read: &Node<'a>| {
        let is_hook = |def: Node| def.name() != "__init__" && def.callers().is_empty();
        read.may_run() && (seen.is_for_steps(*read) || read.function().is_some_and(is_hook))
    };
    let fields = seen.project.stores().filter(|it| it.place.is_own_attribute() && it.value.is(Kind::Name));
    let fields: Vec<_> = fields.filter(|it| it.value.identities().contains(&variable)).collect();
    let in_use = !seen.is_in_step(variable)
        && (variable.reads().into_iter().any(|read| seen.is_in_step(read))
            || fields.iter().flat_map(|it| it.place.reads()).any(|read| is_ongoing(&read)));
    let advice = Advice::DeleteCheckpoint { variable: variable.name().into() };
    let culprit = Culprit::of_rule(checkpoint_kept::finding(variable), advice);
    let edits = || sight::reads_of_value(variable).and_then(|reads| cleared(variable, &reads));
    (!in_use).then(|| Culprit {
        edits: culprit.edits.clone().or_else(edits).filter(|_| fields.is_empty()),
        ..culprit
    })
}

/// In a cache, a table or an attribute.
pub(crate) fn in_store<'a>(seen: &Seen<'a>, holder: &Holder<'a>) -> Option<Culprit<'a>> {
    in_function_cache(seen, holder)
        .or_else(|| in_table_of_files(seen))
        .or_else(|| kept_on_object(seen, holder))
        .or_else(|| in_cached_property(seen, holder))
}

/// A checkpoint that a `cached_property` loads, and only set-up asks for.
fn in_cached_property<'a>(seen: &Seen<'a>, holder: &Holder<'a>) -> Option<Culprit<'a>> {
    let property =
        crate::entries::load(seen)?.function().filter(|def| def.is_decorated(&["cached_property"]))?;
    let reads: Vec<_> = seen.project.named(Kind::Attribute, property.name()).collect();
    let is_unused = holder.objects.iter().any(|it| it.via.name() == Some(property.name()))
        && seen.project.texts(property.name()).next().is_none()
        && !reads.iter().any(|read| read.is_written() || seen.is_for_steps(*read));
    let decorator = property.all(Role::Decorator).find(|node| node.true_name() == "cached_property")?;
    // Each read would load it again, and get a copy of its own.
    let is_read_once = matches!(reads[..], [read] if !read.repeats());
    let edits = is_read_once.then(|| vec![decorator.replaced("property")]);
    is_unused
        .then(|| Culprit::new(decorator, Advice::UncacheProperty { property: property.name().into() }, edits))
}

/// Behind something that is not written as a reference to it.
pub(crate) fn out_of_view<'a>(seen: &Seen<'a>, holder: &Holder<'a>) -> Option<Culprit<'a>> {
    behind_keys(seen, holder)
        .or_else(|| in_uncalled_closure(seen, holder))
        .or_else(|| in_closure_of_set_up(seen, holder))
}

/// A checkpoint or a model in the cache of the function that makes it, which no step calls.
pub(crate) fn in_function_cache<'a>(seen: &Seen<'a>, holder: &Holder<'a>) -> Option<Culprit<'a>> {
    let culprit =
        holder.passes_through("_lru_cache_wrapper").then(|| library::function_cache(seen, holder))??;
    let function = culprit.at.statement();
    let body = function.child(Role::Body)?;
    let is_idle = match holder.is_weights {
        true => is_made_and_used_up(seen, function),
        false => function.walk().any(Node::loads_checkpoint),
    };
    if !is_idle || seen.is_in_step(body) {
        return None;
    }
    if !body.repeats() {
        return Some(Culprit {
            advice: Advice::UncacheLoader { function: function.name().into() },
            ..culprit
        });
    }
    // Set-up asks for it again and again, so the cache is of use until that is over.
    let calls = function.callers();
    let is_set_up = |node: &Node<'a>| {
        let scope = node.scope();
        let is_called_unseen = scope.is(Kind::Lambda)
            || scope.is(Kind::Def) && (scope.name() == "forward" || scope.callers().is_empty());
        !is_called_unseen && !seen.is_for_steps(*node) && !node.loops().any(Node::trains)
    };
    if calls.is_empty() || !calls.iter().flat_map(|call| call.call_chain()).all(|it| is_set_up(&it)) {
        return None;
    }
    let last = calls.iter().max().filter(|last| calls.iter().all(|it| it.scope() == last.scope()));
    let edits = last.filter(|_| !function.is_random()).and_then(|call| {
        let line = format!("{}.cache_clear()", call.callee()?.text());
        call.loops().last().unwrap_or(call.statement()).finished_with(&line)
    });
    let advice = Advice::ClearFunctionCache { function: function.name().into() };
    Some(Culprit::new(culprit.at, advice, edits))
}

/// The run does not show whether a model has other users. A second call would build one with other random weights.
fn is_made_and_used_up<'a>(seen: &Seen<'a>, function: Node<'a>) -> bool {
    let mentions = [Kind::Name, Kind::Attribute].map(|kind| seen.project.named(kind, function.name()));
    let mention = Shortlist::of(mentions.into_iter().flatten().filter(|it| !it.is_written())).sole();
    mention.and_then(|it| it.under(Kind::Call, Role::Callee)).is_some_and(|call| {
        !call.repeats()
            && call.call_chain().iter().all(|it| it.function().is_none_or(|def| def.callers().len() == 1))
            && !sharing::may_be_kept(call)
            && !sharing::sharers(call).any(|it| seen.is_for_steps(it))
    })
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
    let has_it = |node: &Node<'a>| {
        // A library reads its own objects' records unseen.
        let is_ours = node.is_own_attribute() || node.value().is_some_and(|it| !it.classes().is_empty());
        let parts =
            node.given().filter(|_| is_ours).into_iter().flat_map(|from| graph_kept::items(from.node));
        parts.chain([*node]).any(is_loaded)
    };
    let attribute = attributes.copied().find(has_it)?;
    // Another's object goes by other names elsewhere.
    let reads = match attribute.is_own_attribute() {
        true => attribute.reads(),
        false => {
            seen.project.named(Kind::Attribute, attribute.name()).filter(|it| !it.is_written()).collect()
        }
    };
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
