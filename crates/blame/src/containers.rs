//! What to do about a container that keeps growing, judged by how the program uses it.

use whyoom_knowledge::api;
use whyoom_rules::rules::growing_cat;
use whyoom_source::{Edit, How, Kind, Node, Role, Store};

use crate::advice::{Advice, Culprit};
use crate::holder::{Identity, Reference};
use crate::matching::Match;
use crate::{caches, capacity, graph, parts, queues, sight, unread, uses, window};

/// Enough for a cache to serve repeated keys and for a queue to keep its reader busy, and few enough
/// to hold large values.
pub(crate) const ENTRIES: u32 = 16;

pub(crate) fn advise<'a>(found: &Match<'a, '_>) -> Culprit<'a> {
    let (store, container) = (&found.store, found.container());
    let (advice, edits) = if store.site.is_call(queues::PUTS) {
        queues::advise(store, container)
    } else if let Some(culprit) = copy_constant(store.site.statement()) {
        return culprit;
    } else if let Some(advice) = capacity::advise(found) {
        (advice, None)
    } else if store.value.is_adder_callback() {
        (Advice::KeepLess { container }, None)
    } else if let Some((metric, edits)) = reset_after_reading(found) {
        (Advice::ResetMetric { metric: metric.excerpt() }, Some(edits))
    } else if found.indirect && found.identity == Identity::Unrelated {
        (Advice::KeepLess { container }, None)
    } else if found.indirect {
        (Advice::ResetLibraryObject { object: container }, None)
    } else if let Some((hook, edits)) = rename_removed_hook(store) {
        (Advice::RenameEpochHook { container, hook: hook.into() }, edits)
    } else if is_cut_elsewhere(store) {
        (Advice::CutFirstDimension { target: container }, None)
    } else if parts::copies_its_owner(store) {
        (Advice::UnlinkPrevious { variable: container }, parts::unlink_before_copying(store))
    } else if let Some(culprit) = window::concatenated(found) {
        return culprit;
    } else if growing_cat::addition(store).is_some() {
        let finding = growing_cat::finding(store);
        let advice = Advice::ReduceBeforeConcatenating {
            target: store.place.excerpt(),
            argmax: finding.fix.is_some(),
        };
        return Culprit::of_rule(finding, advice);
    } else if let Some(edits) = push_only_with_gradients(store) {
        (Advice::AddOnlyWithGradients { container }, Some(edits))
    } else if let Some(culprit) = caches::advise(found).or_else(|| drop_what_is_not_read(found)) {
        return culprit;
    } else if let Some((limit, edit)) = capacity::trim_in_loop(store) {
        (Advice::TrimInLoop { container, line: limit.line() }, Some(vec![edit]))
    } else if let Some((summary, edits)) = clear_each_epoch(store) {
        (Advice::ClearEachEpoch { container, summary: summary.into() }, Some(edits))
    } else {
        let advice = general_advice(found, container);
        let is_chain = matches!(advice, Advice::UnlinkPrevious { .. });
        (advice, is_chain.then(|| parts::unlink_older(found)).flatten())
    };
    Culprit::new(store.site, advice, edits)
}

fn drop_what_is_not_read<'a>(found: &Match<'a, '_>) -> Option<Culprit<'a>> {
    match unread::advise(found) {
        Some(culprit @ Culprit { advice: Advice::NeverRead { .. }, edits: Some(_), .. }) => Some(culprit),
        // These keep the readers that nothing calls working too.
        other => window::advise(found).or_else(|| parts::advise(found)).or(other),
    }
}

fn general_advice(found: &Match<'_, '_>, container: String) -> Advice {
    let store = &found.store;
    let is_link = store.how == How::Set && store.target().is_some_and(|target| !target.feedback().is_empty());
    let removal = store.place.removals().into_iter().find(|removal| removal.module() == store.site.module());
    let function = store.value.functions().into_iter().next().filter(|_| !store.value.is(Kind::Call));
    match (removal, function.and_then(|function| closures(found, function))) {
        (Some(removal), _) => Advice::RemoveEachEntry { container, line: removal.line() },
        _ if store.place == store.site => Advice::CollectLess,
        // A join copies the old value, whichever library's it is.
        _ if is_link && store.value.is_call(api::CONCATENATORS) => {
            Advice::ReduceBeforeConcatenating { target: container, argmax: false }
        }
        _ if is_link => Advice::UnlinkPrevious { variable: container },
        _ if store.value.is_call(&["submit"]) => Advice::DropFutures { container },
        (_, Some(advice)) => advice,
        _ if let Some(function) = uncalled_emptier(store) => {
            Advice::EmptierNeverCalled { container, function: function.name().into() }
        }
        _ => {
            let around = found.holder.container_name().filter(|_| found.is_in_record());
            Advice::KeepLess { container: around.map_or(container, String::from) }
        }
    }
}

/// A function that would empty the container, and that the program cannot reach.
fn uncalled_emptier<'a>(store: &Store<'a>) -> Option<Node<'a>> {
    let empties = |it: &Node| {
        uses::clears(*it) || it.is_written() && it.given().is_some_and(|from| from.node.is_blank())
    };
    let functions = store.container()?.mentions().into_iter().filter(|it| empties(it) && !it.may_run());
    functions
        .filter_map(Node::function)
        .find(|def| def.callers().is_empty() && !sight::may_be_looked_up(*def) && def.name() != "__init__")
}

/// The advice for a container of such functions, which names the variable or default that each one keeps.
pub(crate) fn closures(found: &Match<'_, '_>, function: Node<'_>) -> Option<Advice> {
    let variable = match found.rest() {
        [defaults, value, ..]
            if let ("__defaults__", Reference::Index(at)) = (defaults.via.name()?, value.via) =>
        {
            function.all(Role::Parameter).filter(|it| it.value().is_some()).nth(at)?.name()
        }
        rest => rest.iter().find_map(|object| object.via.name())?,
    };
    Some(Advice::DropClosures { container: found.container(), variable: variable.into() })
}

/// A metric that is asked for its result again and again, and the edit that resets it each time.
fn reset_after_reading<'a>(found: &Match<'a, '_>) -> Option<(Node<'a>, Vec<Edit>)> {
    let store = &found.store;
    let (metric, readers) = if found.indirect {
        (store.place.outermost(), vec!["compute"])
    } else {
        let (list, method) = (store.place.outermost(), store.site.function()?);
        let reset = method.class()?.method("reset")?;
        list.mentions().into_iter().find(|mention| list.is_own_attribute() && reset.contains(*mention))?;
        let readers =
            list.reads().into_iter().filter_map(Node::function).filter(|def| ![method, reset].contains(def));
        // Of several metrics of one class, it is the one on the holder's path.
        let object = |call: Node<'a>| match call.kind() {
            Kind::AugAssign => call.child(Role::Target),
            _ => call.receiver().filter(|_| call.name() == method.name()).or(call.callee()),
        };
        let mut objects: Vec<_> = method.callers().into_iter().filter_map(object).collect();
        let is_holder = |object: &Node<'a>| {
            (0..found.at).any(|at| found.holder.identity(&object.aliases(), at).is_some())
        };
        if objects.iter().any(|other| other.text() != objects[0].text()) {
            objects.retain(is_holder);
        }
        (*objects.first()?, readers.map(Node::name).collect())
    };
    let calls: Vec<_> =
        metric.reads().into_iter().filter(|read| read.may_run()).filter_map(Node::method_call).collect();
    let last = calls.iter().rfind(|call| call.is_call(&readers) && call.repeats())?;
    // A result that is read on every batch is a running one, which resetting would change.
    let is_running = last
        .loops()
        .next()
        .is_some_and(|inner| inner.contains(metric) && metric.loops().next() == Some(inner))
        && !last.excludes(metric);
    let edits = last.statement().finished_with(&format!("{}.reset()", last.receiver()?.text()))?;
    (!is_running && calls.iter().all(|call| call.name() != "reset")).then_some((metric, edits))
}

/// A list that one of Lightning's hooks fills, and only a hook that it no longer has would empty. The name of that now.
fn rename_removed_hook(store: &Store<'_>) -> Option<(&'static str, Option<Vec<Edit>>)> {
    let (filler, removals) = (store.site.function()?, store.place.removals());
    let class = filler.class().filter(|class| class.inherits(|base| base.contains("lightning")))?;
    let old = class.method(api::REMOVED_EPOCH_HOOK).filter(|def| def.callers().is_empty())?;
    let hook = match filler.name() {
        name if api::TRAINING_HOOKS.contains(&name) => "on_train_epoch_end",
        name if api::EPOCH_HOOKS.contains(&name) => "on_validation_epoch_end",
        _ => return None,
    };
    let edit = Edit { file: old.file_index(), span: old.name_span(), text: hook.into() };
    // It has never run, and must be right for this kind of epoch alone.
    let is_of_other_kind = |def: Node| {
        def.is_batch_hook()
            && api::TRAINING_HOOKS.contains(&def.name()) != api::TRAINING_HOOKS.contains(&filler.name())
    };
    let mut mentions = old.walk().filter(|it| it.is_own_attribute()).flat_map(Node::mentions);
    let is_shared = mentions.any(|it| uses::adds(it) && it.function().is_some_and(is_of_other_kind));
    let is_alone = !is_shared && old.calls(&["super", "step"]).is_empty() && class.method(hook).is_none();
    let edits = is_alone.then(|| vec![edit]);
    (!removals.is_empty() && removals.iter().all(|it| old.contains(*it))).then_some((hook, edits))
}

/// `ids = HEADER` and then `ids += more`, where nothing else changes or reads `HEADER`.
fn copy_constant(statement: Node<'_>) -> Option<Culprit<'_>> {
    let extended = match statement.kind() {
        Kind::AugAssign => statement.child(Role::Target),
        _ => statement.value()?.receiver().filter(|it| uses::adds(*it)),
    };
    let variable = extended.filter(|it| it.is(Kind::Name) && it.owner().is(Kind::Def))?;
    let mut given = variable.bindings().into_iter().filter_map(|it| it.under(Kind::Assign, Role::Target));
    let constant = given.next()?.value().filter(|_| given.next().is_none())?;
    let mut others = [Kind::Name, Kind::Attribute]
        .into_iter()
        .flat_map(|kind| statement.project.named(kind, constant.name()));
    let is_constant = matches!(constant.kind(), Kind::Name | Kind::Attribute)
        && !constant.name().contains(char::is_lowercase)
        && constant
            .identities()
            .iter()
            .any(|it| it.is(Kind::List) && it.children().next().is_some() && it.function().is_none())
        && others.all(|it| it == constant || it.is_written() && it.function().is_none());
    let advice = Advice::CopyConstant { variable: variable.name().into(), constant: constant.excerpt() };
    is_constant.then(|| Culprit::new(statement, advice, Some(vec![constant.suffixed(".copy()")])))
}

/// `kept = torch.cat([kept, new])[:, -n:]`
fn is_cut_elsewhere(store: &Store<'_>) -> bool {
    let index = store.value.child(Role::Index).filter(|it| it.is(Kind::Tuple) && store.how == How::Set);
    let parts: Vec<_> = index.into_iter().flat_map(Node::children).map(Node::text).collect();
    let grows_by_rows = |it: &Node<'_>| {
        it.is_concatenation()
            && it.arguments().skip(1).all(|dimension| dimension.text() == "0")
            && it.walk().any(|operand| operand.text() == store.place.text())
    };
    matches!(parts[..], [":" | "...", last] if last.starts_with('-') && last.ends_with(':'))
        && store.value.value().is_some_and(|whole| whole.identities().iter().any(grows_by_rows))
}

fn push_only_with_gradients(store: &Store<'_>) -> Option<Vec<Edit>> {
    let registered =
        |node: Node, word: &str| node.scope().registrations().iter().any(|call| call.name().contains(word));
    let popped_in_backward =
        store.place.removals().into_iter().any(|removal| registered(removal, "backward"));
    if !popped_in_backward || !registered(store.site, "forward") {
        return None;
    }
    let (torch, mut edits) = store.site.importing("torch")?;
    edits.extend(store.site.statement().nested_in(&format!("if {torch}.is_grad_enabled():"))?);
    Some(edits)
}

/// Lists that steps fill side by side, and that are summed up after each pass over the batches. The method that does so.
fn clear_each_epoch<'a>(store: &Store<'a>) -> Option<(&'a str, Vec<Edit>)> {
    let statement = store.site.statement();
    let beside = statement.parent()?.all(statement.role()).filter_map(Node::value).flat_map(Node::stores);
    let others =
        beside.filter(|other| other.site != store.site && other.how != How::Set).map(|other| other.place);
    let last = summary_of(store.place, store.site)?;
    let is_read_there = |list: &Node| list.reads().iter().any(|read| read.scope() == last.scope());
    // Lists that are read together must stay the same length.
    let lists: Vec<_> = [store.place].into_iter().chain(others.filter(is_read_there)).collect();
    let lines: Vec<_> = lists.iter().map(|list| format!("{}.clear()", list.text())).collect();
    let is_alike = lists.iter().all(|list| summary_of(*list, store.site) == Some(last));
    Some(last.scope().name()).zip(last.finished_with(&lines.join("\n"))).filter(|_| is_alike)
}

/// The last statement of the one method that reads this list, if that runs after the steps of every epoch.
fn summary_of<'a>(list: Node<'a>, site: Node<'a>) -> Option<Node<'a>> {
    let list = Some(list).filter(|list| list.is_own_attribute() && list.removals().is_empty())?;
    let reads: Vec<_> = list.reads().into_iter().filter(|read| !uses::adds(*read)).collect();
    let summary = reads.first()?.function().filter(|def| reads.iter().all(|read| read.scope() == *def))?;
    let last = summary.all(Role::Body).last()?;
    if summary.name().ends_with("epoch_end") {
        return (!summary.contains(site)).then_some(last);
    }
    // Elsewhere the list may be meant as a history: one that is indexed, drawn, saved or trained on.
    let steps = site.step_loop()?;
    let is_summed = |read: &Node<'a>| {
        let is_whole = read.role() == Role::Value
            && read.parent().is_some_and(|it| it.is(Kind::For) || it.is(Kind::Clause))
            || read
                .passed_to()
                .is_some_and(|call| call.is_concatenation() || call.is_call(&["zip", "len", "stack"]));
        is_whole && !steps.runs(*read) && !graph::is_backpropagated(*read)
    };
    let keeps_history = |call: Node| {
        call.is(Kind::Call) && (call.name().starts_with("save") || call.is_call(&["dump", "plot", "imshow"]))
    };
    let follows_steps = |call: Node<'a>| {
        let with_steps =
            call.upwards().take_while(|node| *node != call.scope()).flat_map(|node| node.parent());
        let earlier = with_steps.flat_map(Node::children).filter(|node| node.precedes(call));
        call.repeats() && earlier.into_iter().any(|node| node.runs(steps))
    };
    (reads.iter().all(is_summed)
        && !summary.walk().any(keeps_history)
        && reads[0].call_chain().into_iter().take(2).any(follows_steps))
    .then_some(last)
}
