//! Autograd history that piles up: which variable carries it from step to step, and where to cut.

use whyoom_evidence::{HolderPath, Root};
use whyoom_knowledge::api;
use whyoom_knowledge::frameworks::usage::is_tensor;
use whyoom_rules::Rule;
use whyoom_rules::rules::graph_kept::{self, detached};
use whyoom_rules::rules::state_not_detached;
use whyoom_source::{Edit, How, Kind, Node, Role, Store};

use crate::advice::{Advice, Culprit};
use crate::detaching::{cut, siblings};
use crate::holder::{Holder, Reference};
use crate::matching::{self, Match};
use crate::seen::Seen;
use crate::shortlist::Shortlist;
use crate::values::narrowed;
use crate::{library, parts, retained, symptoms};

/// The culprit, and the rival that carries the history if the holder does not.
pub(crate) fn culprit<'a>(
    seen: &Seen<'a>,
    holder: &Holder<'a>,
    rivals: &'a [HolderPath],
) -> Option<(Culprit<'a>, Option<&'a HolderPath>)> {
    if let Some(culprit) = library::culprit(seen, holder) {
        return Some((culprit, None));
    }
    // A kept exception has its frames' variables, with or without a history.
    if holder.objects.iter().any(|it| it.via == Reference::Attribute("__traceback__"))
        && let Some(culprit) = retained::objects(seen, holder)
        && matches!(culprit.advice, Advice::DropTraceback { .. })
    {
        return Some((culprit, None));
    }
    let rivals: Vec<_> = rivals.iter().map(|rival| Holder::new(seen.project, rival, &[], &[])).collect();
    let own = carrying_stores(seen, holder);
    let is_unplaced = own.is_empty();
    // A variable that every step rebinds is seen to change too, without carrying anything.
    let has_container = holder.objects.iter().any(|object| object.via == Reference::Item);
    let was_seen = |_: &Node| has_container || own.iter().any(|found| seen.saw(found.store.site));
    let own = match seen.store().filter(was_seen) {
        Some(statement) => matching::observed(seen, holder, statement, own),
        None => choose(seen, own),
    };
    let others = rivals.iter().filter_map(|rival| choose(seen, carrying_stores(seen, rival)));
    let carriers: Vec<_> = own.into_iter().chain(others).collect();
    let carrier = Shortlist::of(&carriers)
        .prefer(|found| !found.indirect || seen.saw(found.store.site))
        .prefer(|found| !starts_afresh_each_step(seen, &found.store))
        // A state that feeds the loss is the cause even if a total of the losses shares its graph.
        .prefer(|found| is_state(&found.store))
        .any();
    match carrier {
        Some(found) => {
            let culprit = in_inference(seen, found)
                .or_else(|| in_sampling(seen, found))
                .or_else(|| at_caller(seen, found))
                .unwrap_or_else(|| with_neighbours(seen, found, &carriers));
            Some((culprit, Some(found.holder.path).filter(|path| *path != holder.path)))
        }
        None if is_unplaced => Some((without_a_carrier(seen, holder)?, None)),
        None => None,
    }
}

/// The history stays while any variable carries it, so the patch also cuts the running figures beside this one.
fn with_neighbours<'a>(seen: &Seen<'a>, found: &Match<'a, '_>, carriers: &[Match<'a, '_>]) -> Culprit<'a> {
    let (mut culprit, statement) = (advise(seen, found), found.store.site.statement());
    let has_them_already = !is_state(&found.store) && !siblings(&found.store).is_empty();
    let is_beside = |other: &&Match<'a, '_>| {
        let (is_statistic, other) = (
            other.store.value.is(Kind::Operation) && is_fed_back(&other.store),
            other.store.site.statement(),
        );
        is_statistic && other != statement && other.parent() == statement.parent() && !has_them_already
    };
    let edits_of =
        |other: &Match<'a, '_>| match is_state(&found.store) && other.store.site.loops().next().is_none() {
            true => advise_on_state(other).edits,
            false => advise(seen, other).edits.filter(|_| !is_state(&other.store)),
        };
    for edit in carriers.iter().filter(is_beside).filter_map(edits_of).flatten() {
        if let Some(edits) = culprit.edits.as_mut().filter(|edits| !edits.contains(&edit)) {
            edits.push(edit);
        }
    }
    culprit
}

/// Whether this is a variable that an inner loop carries along, and that every step first sets to something new.
fn starts_afresh_each_step<'a>(seen: &Seen<'a>, store: &Store<'a>) -> bool {
    let (Some(steps), Some(inner)) = (seen.step_loop, store.site.loops().next()) else { return false };
    let resets = |bound: &Node<'a>| {
        bound.loops().next() == Some(steps)
            && bound.precedes(inner)
            && bound.always_runs_before(inner)
            && bound.given().is_some_and(|from| !from.node.dependencies().contains(&store.place))
    };
    store.how == How::Set && store.place.is(Kind::Name) && store.place.bindings().iter().any(resets)
}

/// The statements that add to the history that the holder has.
fn carrying_stores<'a, 'h>(seen: &Seen<'a>, holder: &'h Holder<'a>) -> Vec<Match<'a, 'h>> {
    matching::candidates(seen, holder)
        .into_iter()
        .chain(in_place_updates(seen, holder))
        .filter(|found| carries(found) && !is_given_itself(&found.store))
        .collect()
}

/// `model = model.train()`
fn is_given_itself(store: &Store<'_>) -> bool {
    let mut chain =
        std::iter::successors(Some(store.value), |it| it.receiver().filter(|_| it.is_call(api::SAME_OBJECT)));
    store.value.is(Kind::Call) && chain.any(|it| it.text() == store.place.text())
}

fn choose<'a, 'h>(seen: &Seen<'a>, found: Vec<Match<'a, 'h>>) -> Option<Match<'a, 'h>> {
    let likely = Shortlist::of(found)
        .prefer(|found| !found.indirect)
        // Of two lines that hand a value on, one may only pass it through.
        .prefer(|found| is_fed_back(&found.store) && seen.allocates_in(found.store.site))
        .prefer(|found| found.store.value.carries_graph());
    matching::choose(seen, likely.into_vec())
}

/// No variable that the run named carries the history from step to step.
fn without_a_carrier<'a>(seen: &Seen<'a>, holder: &Holder<'a>) -> Option<Culprit<'a>> {
    symptoms::grad_cycle(seen)
        .or_else(|| symptoms::pack_hook(seen))
        .or_else(|| in_comprehension(seen, holder))
        .or_else(|| matching::sole_collector(seen, holder).map(|found| advise(seen, &found)))
}

/// A list has no name while a comprehension is still filling it with results that nothing trains on.
fn in_comprehension<'a>(seen: &Seen<'a>, holder: &Holder<'a>) -> Option<Culprit<'a>> {
    let is_unnamed = matches!(&holder.path.root, Root::Unnamed { type_name } if type_name == "list");
    let statement = seen.allocating.first()?.iter().rfind(|line| {
        line.is(Kind::Assign) && line.value().is_some_and(|it| it.walk().any(|it| it.is(Kind::Comprehension)))
    })?;
    // A library's function may train, out of sight.
    let is_own =
        |call: Node| call.is_forward_pass() || call.is_call(api::MODEL_NAMES) || !call.targets().is_empty();
    let runs_model = statement.walk().any(is_own)
        || seen.call_of_model(seen.allocating.first()?).is_some_and(|it| statement.contains(it));
    (is_unnamed
        && runs_model
        && needs_no_gradients(*statement)
        && !statement.all(Role::Target).any(Node::escapes))
    .then(|| {
        Culprit::new(*statement, Advice::ComputeWithoutGradients, symptoms::without_gradients(*statement))
    })
}

/// Calls such as `average.mul_(0.9).add_(x)` on the holder, and assignments to a part of it.
fn in_place_updates<'a, 'h>(seen: &Seen<'a>, holder: &'h Holder<'a>) -> Vec<Match<'a, 'h>> {
    let tensors =
        seen.project.every(Kind::Call).filter(|call| call.name().ends_with('_')).filter_map(Node::receiver);
    let calls = tensors.filter_map(|place| Some((place, graph_kept::update_of(place)?)));
    let is_tensor = holder.objects.last().is_some_and(|last| is_tensor(last.type_name));
    let parts =
        seen.project.every(Kind::Subscript).filter(|part| is_tensor && part.is_written() && part.may_run());
    let writes = parts.filter_map(|part| Some((part.value()?, (part.assignment()?, part.given()?.node))));
    let writes = writes.filter(|(_, (_, value))| !value.is_blank());
    let updates = calls.chain(writes).filter(|(_, (site, _))| !site.gradients_are_off());
    let updates = updates.filter_map(|(place, (site, value))| {
        let (store, at) = (Store { site, how: How::Set, place, step: None, value }, holder.objects.len() - 1);
        Some(Match { store, holder, at, identity: holder.identity(&place.aliases(), at)?, indirect: false })
    });
    updates.collect()
}

/// Whether the store adds to what earlier steps left, rather than replacing it.
fn carries(found: &Match<'_, '_>) -> bool {
    let (store, holder) = (&found.store, found.holder);
    let many = holder.objects.iter().any(|object| object.via == Reference::Item);
    let value = narrowed(store.value, found.rest()).0;
    let is_start = store.how == How::Set && value.is_call(api::ALLOCATORS) && !store.site.repeats();
    let is_part = store.site.all(Role::Target).any(|part| part.value() == Some(store.place));
    !value.ends_history()
        && !value.is_scalar()
        && !is_start
        && !ends_with_call(store, holder)
        && (store.how != How::Set
            || many
            || is_part
            || store.site.is(Kind::Call)
            || store.site.is(Kind::AugAssign)
            || is_fed_back(store))
}

/// Whether this adds up a variable that each call starts afresh, for its caller or for one step's loss.
fn ends_with_call(store: &Store<'_>, holder: &Holder<'_>) -> bool {
    let (variable, scope) = (store.place, store.site.scope());
    let starts_afresh = |bound: &Node| {
        bound.loops().next().is_none() && bound.given().is_some_and(|from| from.node.is_blank())
    };
    let is_elsewhere = holder.objects.iter().flat_map(|it| &it.bindings).all(|it| it.scope() != scope);
    let is_for_this_step = || !store.site.loops().any(Node::is_step_loop) && variable.feeds_backward();
    store.how == How::Set
        && variable.is(Kind::Name)
        && scope.is(Kind::Def)
        && variable.owner() == scope
        && (is_elsewhere || is_for_this_step())
        && holder.objects.iter().all(|it| it.via != Reference::Item)
        && variable.bindings().iter().any(starts_afresh)
}

fn is_fed_back(store: &Store<'_>) -> bool {
    let Some(target) = store.target().filter(|target| target.is_written()) else { return false };
    let read_back =
        |node: &Node| node.is_call(&["get"]) && node.outermost().text() == target.outermost().text();
    !target.feedback().is_empty() || store.value.walk().any(|node| read_back(&node))
}

/// Whether the carried value is an input of the model, as a recurrent state is.
fn is_state(store: &Store<'_>) -> bool {
    let Some(target) = store.target().filter(|target| target.is_written() && store.site.is(Kind::Assign))
    else {
        return false;
    };
    let may_be_model = |call: Node| {
        let called = call.callee().filter(|callee| callee.is(Kind::Name) || callee.is_own_attribute());
        call.is_forward_pass()
            || called.is_some_and(|callee| callee.dotted().is_none()) && call.targets().is_empty()
    };
    let into_model = |read: &Node| read.ancestors().take_while(|node| !node.is_statement()).any(may_be_model);
    let feedback = target.feedback();
    let unpacked = target.given().is_some_and(|from| !from.parts.is_empty());
    !feedback.is_empty() && (unpacked || feedback.iter().any(into_model) || needs_gradient_now(store))
}

/// Whether this step's backward pass goes through the new value.
fn needs_gradient_now(store: &Store<'_>) -> bool {
    let same_call = |read: &Node| {
        read.scope() == store.site.scope() && !read.excludes(store.site) && !store.site.contains(*read)
    };
    let reads = store.place.outermost().reads().into_iter().filter(same_call);
    reads
        .flat_map(|read| read.dependents(Node::may_lead_to_backward))
        .any(|node| node.is_backward() || node.is(Kind::Return) && node.scope().name() == "forward")
}

/// A model that writes into its own buffers, as into a cache of keys, in a program that never takes a gradient: the
/// model is as it should be, and its caller has left gradients on.
fn in_inference<'a>(seen: &Seen<'a>, found: &Match<'a, '_>) -> Option<Culprit<'a>> {
    let (store, project) = (&found.store, seen.project);
    let is_written_into = store.site.all(Role::Target).any(|part| part.value() == Some(store.place));
    let takes_gradients = project.every(Kind::Call).any(|call| {
        (call.is_backward() || call.is_call(&["fit", "train", "step"]) && call.targets().is_empty())
            && call.may_run()
    });
    // Every pass is seen to write into the buffer, but only this one has left activations there.
    let pass =
        seen.call_of_model(seen.allocating.first()?).filter(|_| is_written_into && !takes_gradients)?;
    let statement = Some(pass.statement()).filter(|it| it.child(Role::Body).is_none())?;
    Some(Culprit::new(pass, Advice::ComputeWithoutGradients, symptoms::without_gradients(statement)))
}

/// A function's loop that feeds an evaluated model its own result, as in denoising. Detaching would still leave one turn's
/// history, which nothing needs either.
fn in_sampling<'a>(seen: &Seen<'a>, found: &Match<'a, '_>) -> Option<Culprit<'a>> {
    let store = Some(&found.store).filter(|it| is_state(it) && it.site.function().is_some())?;
    let (turns, pass) = (store.site.loops().next()?, Rule::EvalWithGrad.find(seen.project));
    let pass = pass.into_iter().find(|it| turns.contains(it.at) && seen.allocates_in(it.at))?;
    // Another caller may train through it, and then neither this nor detaching will do.
    // The program's own `sample` is no distribution's, and keeps the history.
    let passes = |node: Node| node.may_lead_to_backward() || !node.targets().is_empty();
    let trains = |call: Node| call.dependents(passes).into_iter().any(Node::is_backward);
    let is_shared = store.site.scope().callers().into_iter().any(trains);
    let edits = Culprit::of_rule(pass, Advice::EvaluateWithoutGradients).edits.filter(|_| !is_shared);
    Some(Culprit::new(store.site, Advice::EvaluateWithoutGradients, edits))
}

/// The call that hands a graph to a meter which others use too, perhaps for plain numbers.
fn at_caller<'a>(seen: &Seen<'a>, found: &Match<'a, '_>) -> Option<Culprit<'a>> {
    let store = Some(&found.store).filter(|_| found.rest().is_empty())?;
    let helper = store.site.function().filter(|def| def.results(Kind::Return).is_empty())?;
    // In `total += value * count`, the first.
    let term = store.value.walk().find(|it| !it.is(Kind::Operation)).filter(|it| it.is(Kind::Name))?;
    let [parameter] = term.reaching()[..] else { return None };
    let with_graph =
        |call: &Node<'a>| call.may_run() && parameter.argument_in(*call).is_some_and(Node::carries_graph);
    let call = match seen.saw(store.site) {
        true => seen.caller_of(helper),
        false => Shortlist::of(helper.callers().into_iter().filter(with_graph)).sole(),
    };
    let call = call.filter(|_| parameter.parent() == Some(helper))?;
    if term != store.value && !parameter.argument_in(call)?.carries_graph() {
        return None;
    }
    let is_shared =
        helper.callers().iter().any(|other| *other != call && !other.arguments().any(Node::carries_graph));
    let is_needed = parameter.reads().into_iter().any(is_backpropagated);
    let argument = parameter.argument_in(call).filter(|_| is_shared && !is_needed)?;
    let advice =
        Advice::DetachStored { container: call.receiver().map_or_else(|| found.container(), Node::excerpt) };
    Some(Culprit::new(call, advice, Some(vec![detached(argument)])))
}

fn advise<'a>(seen: &Seen<'a>, found: &Match<'a, '_>) -> Culprit<'a> {
    let (store, name) = (&found.store, found.container());
    if is_state(store) {
        return advise_on_state(found);
    }
    let is_needed = |read: &Node| read.may_run() && is_backpropagated(*read);
    let reads = parts::reads(found).map_or_else(|| store.place.outermost().reads(), |reads| reads.nodes);
    if !found.indirect && reads.iter().any(is_needed) {
        return Culprit::new(store.site, Advice::BackwardEachStep { total: name }, None);
    }
    let advice = match store.how {
        _ if store.place == store.site && !found.indirect => Advice::DetachCollected,
        How::Add | How::Merge if !is_fed_back(store) => Advice::DetachStored { container: name },
        _ => Advice::DetachFolded { total: name },
    };
    let edits = cut(seen, found).map(|edits| [edits, siblings(store)].concat());
    if edits.is_none()
        && let Some(edits) = built_without_gradients(seen, found)
    {
        return Culprit::new(store.site, Advice::ComputeWithoutGradients, Some(edits));
    }
    Culprit::new(store.site, advice, edits)
}

fn advise_on_state<'a>(found: &Match<'a, '_>) -> Culprit<'a> {
    let store = &found.store;
    let is_pair =
        found.rest().first().is_some_and(|next| matches!(next.via, Reference::Index(_) | Reference::Item))
            || found.holder.types.iter().all(String::is_empty) && state_not_detached::is_pair(store.place);
    let advice = Advice::DetachState {
        state: store.place.excerpt(),
        retains_graph: state_not_detached::retains_graph(store.site),
    };
    Culprit::of_rule(state_not_detached::finding(store.place, is_pair), advice)
}

/// Where the storing statement's own call builds the history, and nothing trains through what that computes.
fn built_without_gradients<'a>(seen: &Seen<'a>, found: &Match<'a, '_>) -> Option<Vec<Edit>> {
    let (value, statement) = (found.store.value, found.store.site.statement());
    let is_built_here = !found.indirect
        && !value.targets().is_empty()
        && seen.allocating.first()?.contains(&statement)
        && !value.arguments().any(Node::carries_graph);
    symptoms::without_gradients(statement).filter(|_| is_built_here && needs_no_gradients(statement))
}

/// Whether this simple statement takes no gradient, and leaves nothing behind that a backward pass needs.
pub(crate) fn needs_no_gradients(statement: Node<'_>) -> bool {
    let takes_gradients = |node: Node| node.is_backward() || api::ABOUT_GRADIENTS.contains(&node.name());
    let may_train =
        |call: Node| call.is_call(&["update", "step", "learn", "fit"]) && call.targets().is_empty();
    let code: Vec<_> = statement.reach().into_iter().flat_map(Node::walk).collect();
    let is_needed = |store: Store| store.place.outermost().reads().into_iter().any(is_backpropagated);
    statement.child(Role::Body).is_none()
        && !code.iter().any(|it| takes_gradients(*it) || may_train(*it))
        && !code
            .iter()
            .flat_map(|it| it.stores())
            .filter(|it| it.how != How::Set || !it.place.is(Kind::Name))
            .any(is_needed)
        && !statement.walk().any(|it| it.is_written() && it.feeds_backward())
}

pub(crate) fn is_backpropagated(read: Node<'_>) -> bool {
    let passes = |node: Node| !node.is(Kind::Return) && node.may_lead_to_backward();
    read.dependents(passes).into_iter().any(Node::is_backward)
}
