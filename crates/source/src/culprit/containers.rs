//! What to do about a container that keeps growing, judged by how the program uses it.

use super::storing::Match;
use crate::analysis::stores::{How, Store};
use crate::edit::Fix;
use crate::rules::{Finding, growing_cat};
use crate::syntax::{Kind, Node, Role};

/// Enough for a memo table to serve repeated keys and for a queue to keep its reader busy, and few
/// enough to hold large values.
const ENTRIES: u32 = 16;

pub(super) fn advise<'a>(found: &Match<'a, '_>) -> Finding<'a> {
    let store = &found.store;
    let container = store.place.outermost();
    let unnamed = matches!(container.kind(), Kind::Comprehension | Kind::Generator);
    let name = if unnamed { "this list".into() } else { container.quoted() };
    let (label, advice, fix) = if store.site.is_call(&["put", "put_nowait"]) {
        let advice =
            format!("{name} fills faster than it is emptied: give it a `maxsize`, so that the loop waits");
        ("queued here", advice, bound_queue(store))
    } else if let Some((object, fix)) = reset_after_reading(found) {
        let advice = format!("reset {} once its result has been read", object.quoted());
        ("kept here, and nothing resets it", advice, Some(fix))
    } else if found.indirect {
        let advice = format!("{name} keeps what it is given: reset it regularly, or give it plain numbers");
        ("what is passed here is kept", advice, None)
    } else if growing_cat::addition(store).is_some() {
        return growing_cat::finding(store);
    } else if let Some(fix) = push_only_with_gradients(store) {
        let advice = format!(
            "only a backward pass takes entries out of {name}: add them only when `torch.is_grad_enabled()`"
        );
        ("added on every forward pass, with or without a backward pass", advice, Some(fix))
    } else if is_memo(store) {
        let advice = format!("{name} is a cache with no limit: bound it, or compute the value each time");
        (
            "cached here, and never evicted",
            advice,
            evict_oldest(store).filter(|_| found.container_type != "list"),
        )
    } else if let Some((count, fix)) = keep_newest(store) {
        let read = if count == 1 { "entry of {} is".into() } else { format!("{count} entries of {{}} are") };
        let advice = format!("only the last {} ever read: drop the older ones", read.replace("{}", &name));
        ("added here, and never removed", advice, Some(fix))
    } else if let Some(fix) = clear_each_epoch(store) {
        (
            "added here, and never cleared",
            format!("clear {name} once the epoch's results have been read"),
            Some(fix),
        )
    } else {
        ("stored here, and kept", general_advice(found, &name), None)
    };
    Finding::of_run(store.site, label, advice, fix)
}

fn general_advice(found: &Match<'_, '_>, name: &str) -> String {
    let store = &found.store;
    let is_link = store.how == How::Set && store.target().is_some_and(|target| !target.feedback().is_empty());
    match (store.place.removals().first(), found.rest.iter().find_map(|stop| stop.hop.name())) {
        (Some(removal), _) => format!(
            "{name} gains more entries than line {} takes out: remove each one once it is used",
            removal.line()
        ),
        _ if is_link => format!(
            "each new {name} refers to the one before it, so none is freed: keep only what is needed of the old one"
        ),
        _ if store.value.is_call(&["submit"]) => {
            format!("each future in {name} keeps its task's data: drop it once it is done")
        }
        (_, Some(variable)) if !store.value.functions().is_empty() && !store.value.is(Kind::Call) => {
            format!(
                "each function in {name} keeps `{variable}`: close over plain numbers instead, or drop the function once it has run"
            )
        }
        _ => format!(
            "keep less in {name}: reduce each value to what is needed later, write it to disk, or bound the container"
        ),
    }
}

fn bound_queue(store: &Store<'_>) -> Option<Fix> {
    let is_queue = |node: &Node| node.is_call(&["Queue"]) && node.arguments().next().is_none();
    let queue = store
        .place
        .identities()
        .into_iter()
        .find(is_queue)
        .filter(|queue| queue.module() == store.site.module())?;
    // With no reader on another thread, a full queue would stop the program for good.
    let threaded = !queue.code.calls_of(&["Thread"]).is_empty() && store.site.name() == "put";
    queue.with_keyword(&format!("maxsize={ENTRIES}")).filter(|_| threaded).map(|edit| Fix::unsure(vec![edit]))
}

/// A metric that is asked for its result again and again, and the edit that resets it each time.
fn reset_after_reading<'a>(found: &Match<'a, '_>) -> Option<(Node<'a>, Fix)> {
    let store = &found.store;
    let (metric, readers) = if found.indirect {
        (store.place.outermost(), vec!["compute"])
    } else {
        let (list, method) = (store.place.outermost(), store.site.function()?);
        let reset = method.class()?.method("reset")?;
        list.mentions().into_iter().find(|mention| list.is_own_attribute() && reset.contains(*mention))?;
        let readers =
            list.reads().into_iter().filter_map(Node::function).filter(|def| ![method, reset].contains(def));
        let call = *method.callers().first()?;
        (
            call.receiver().filter(|_| call.name() == method.name()).or(call.callee())?,
            readers.map(Node::name).collect(),
        )
    };
    let calls: Vec<_> = metric.reads().into_iter().filter_map(Node::method_call).collect();
    let last = calls
        .iter()
        .rfind(|call| call.is_call(&readers) && call.repeats() && call.module() == store.site.module())?;
    let edits = last.statement().finished_with(&format!("{}.reset()", last.receiver()?.text()))?;
    calls.iter().all(|call| call.name() != "reset").then(|| (metric, Fix::unsure(edits)))
}

fn push_only_with_gradients(store: &Store<'_>) -> Option<Fix> {
    let registered =
        |node: Node, word: &str| node.scope().registrations().iter().any(|call| call.name().contains(word));
    let popped_in_backward =
        store.place.removals().into_iter().any(|removal| registered(removal, "backward"));
    if !popped_in_backward || !registered(store.site, "forward") {
        return None;
    }
    let (torch, mut edits) = store.site.importing("torch")?;
    edits.extend(store.site.statement().nested_in(&format!("if {torch}.is_grad_enabled():"))?);
    Some(Fix::unsure(edits))
}

/// Whether this is `table[key] = value` in a function that first looks for the key.
fn is_memo(store: &Store<'_>) -> bool {
    let Some(table) = store.container().filter(|_| store.how == How::Add && store.site.is(Kind::Assign))
    else {
        return false;
    };
    let looks = |read: &Node| {
        let tested = read.ancestors().take(2).any(|test| test.is(Kind::Test)) && read.passed_to().is_none();
        read.scope() == store.site.scope()
            && *read < store.site
            && (tested || read.method_call().is_some_and(|call| call.name() == "get"))
    };
    table.reads().iter().any(looks)
}

fn evict_oldest(store: &Store<'_>) -> Option<Fix> {
    let table = store.container()?;
    let is_counted = |read: &Node| read.passed_to().is_some_and(|call| call.name() == "len");
    let private = table.reads().iter().all(|read| read.scope() == store.site.scope() || is_counted(read));
    let lines = format!("if len({0}) >= {ENTRIES}:\n\tdel {0}[next(iter({0}))]", table.text());
    store.site.preceded_by(&lines).filter(|_| private).map(|edit| Fix::unsure(vec![edit]))
}

/// If every read of a list takes only its end, how much of it, and the edit that drops the rest.
fn keep_newest(store: &Store<'_>) -> Option<(u64, Fix)> {
    let list = Some(store.place)
        .filter(|list| store.site.is_call(&["append", "extend"]) && *list == list.outermost())?;
    let mut needed = None;
    for read in list.reads() {
        if read.method_call().is_some_and(|call| call.is_call(&["append", "extend"])) {
            continue;
        }
        let index = read.under(Kind::Subscript, Role::Value)?.child(Role::Index)?;
        let from_end = if index.is(Kind::Slice) {
            index.value().filter(|_| index.text().ends_with(':'))?
        } else {
            index
        };
        let distance = from_end.value().filter(|_| from_end.text().starts_with('-'))?;
        for value in distance
            .identities()
            .into_iter()
            .filter(|node| !matches!(node.kind(), Kind::Name | Kind::Param | Kind::Attribute))
        {
            needed = needed.max(Some(value.text().replace('_', "").parse::<u64>().ok()?));
        }
    }
    let count = needed.filter(|count| *count > 0)?;
    // After a loop over one batch's samples, once is enough.
    let inner = store.site.loops().next().filter(|cycle| {
        cycle.is(Kind::For)
            && cycle.all(Role::Body).count() == 1
            && cycle.step_loop().is_some()
            && !cycle.is_step_loop()
    });
    Some((
        count,
        Fix::unsure(vec![
            inner
                .unwrap_or(store.site.statement())
                .followed_by(&format!("del {}[:-{count}]", list.text()))?,
        ]),
    ))
}

/// A list that batch hooks fill and an end-of-epoch hook reads.
fn clear_each_epoch(store: &Store<'_>) -> Option<Fix> {
    let list = Some(store.place).filter(|list| list.is_own_attribute() && list.removals().is_empty())?;
    let readers: Vec<_> =
        list.reads().into_iter().filter_map(Node::function).filter(|def| !def.contains(store.site)).collect();
    let summary =
        readers.first().filter(|def| def.name().ends_with("epoch_end") && def.module() == list.module())?;
    let edits = summary.all(Role::Body).last()?.finished_with(&format!("{}.clear()", list.text()))?;
    readers.iter().all(|def| def == summary).then(|| Fix::unsure(edits))
}
