//! Holders that keep ever more objects: which statement, and what to do about this container.

use whyoom_evidence::{Link, Root};

use super::holder::{Holder, Hop, Stop};
use super::storing::{Match, Run, narrowed};
use super::{Fault, Question};
use crate::analysis::stores::{How, Store};
use crate::analysis::torch::HOOK_REGISTRARS;
use crate::edit::Fix;
use crate::rules::{Finding, cached_method, cycled_loader, dataset_keeps_sample, exception_kept};
use crate::rules::{figure_not_closed, graph_kept, growing_cat, hook_in_loop, slice_kept};
use crate::syntax::{Kind, Node, Role};

/// Enough entries for a memo table to serve repeated keys, few enough to hold large values.
const CACHE_ENTRIES: u32 = 16;

pub(super) fn culprit<'a>(run: &Run<'a>, question: &Question<'_>) -> Option<Finding<'a>> {
    let holder = Holder::new(question.holder, question.types, question.counts);
    if let Some(finding) = native_container(run, question, &holder) {
        return Some(finding);
    }
    let found = best_match(run, &holder)?;
    if let Some(registration) = repeated_hook(found.store.site) {
        return Some(hook_in_loop::finding(registration));
    }
    if question.fault == Fault::View && !found.indirect {
        return Some(view(&found, &holder));
    }
    Some(advise(&found))
}

pub(super) fn best_match<'a: 'q, 'q>(run: &Run<'a>, holder: &Holder<'q>) -> Option<Match<'a, 'q>> {
    run.matches(holder).into_iter().next().or_else(|| {
        let rest = holder.stops.get(holder.grows_at() + 1..)?.to_vec();
        Some(Match { store: run.sole_collector()?, rest, indirect: false, score: 0 })
    })
}

/// Containers that no statement of the program fills: `cycle`, `lru_cache`, hooks and figures.
pub(super) fn native_container<'a>(
    run: &Run<'a>,
    question: &Question<'_>,
    holder: &Holder<'_>,
) -> Option<Finding<'a>> {
    let path = question.holder;
    let inside =
        path.links.iter().filter_map(|link| if let Link::Inside(name) = link { Some(name) } else { None });
    let root = if let Root::Unnamed { type_name } = &path.root { Some(type_name) } else { None };
    let types: Vec<_> = inside.chain(root).chain(question.types).collect();
    let has = |name: &str| types.iter().any(|found| found.ends_with(name));
    let named = |node: Node| {
        let is = |name: &str| !name.is_empty() && node.name() == name;
        holder.stops.iter().any(|stop| matches!(stop.hop, Hop::Variable { name, .. } | Hop::Attribute(name) | Hop::Key(name) if is(name)))
    };
    let best = |nodes: Vec<Node<'a>>, score: &dyn Fn(Node<'a>) -> u32| {
        nodes.into_iter().rev().max_by_key(|node| score(*node))
    };
    if has("itertools.cycle") {
        let score = |call: Node<'a>| {
            let bound =
                call.consequences(|_| true).into_iter().take(8).any(|node| node.is_written() && named(node));
            2 * u32::from(bound) + u32::from(call.positional(0).is_some_and(Node::is_loader))
        };
        return best(cycled_loader::cycles(run.code), &score).map(cycled_loader::finding);
    }
    if has("_lru_cache_wrapper") {
        let score = |cache: Node<'a>| {
            2 * u32::from(named(cache.statement())) + u32::from(run.allocates_in(cache.statement()))
        };
        return best(cached_method::caches(run.code), &score)
            .filter(|cache| score(*cache) > 0)
            .map(cached_method::finding);
    }
    if has("FigureManagerBase")
        || has("Gcf")
        || matches!(&path.root, Root::Global { module, .. } if module.starts_with("matplotlib"))
    {
        let score = |call: Node<'a>| {
            2 * u32::from(call.repeats()) + u32::from(call.scope().calls(&["close"]).is_empty())
        };
        return best(figure_not_closed::figures(run.code), &score).map(figure_not_closed::finding);
    }
    let table = holder.stops.iter().position(|stop| matches!(stop.hop, Hop::Attribute(name) | Hop::Variable { name, .. } if name.starts_with('_') && name.ends_with("_hooks")))?;
    let mut registrations = run.code.calls(HOOK_REGISTRARS);
    registrations.retain(|call| call.repeats() && holder.grows_at() == table + 1);
    let score = |call: Node<'a>| {
        2 * u32::from(hook_in_loop::piles_up(call))
            + u32::from(run.is_in_step(call))
            + u32::from(call.receiver().is_some_and(named))
    };
    best(registrations, &score).map(hook_in_loop::finding)
}

/// The registration that makes the hook around this statement run more often on every step.
fn repeated_hook(site: Node<'_>) -> Option<Node<'_>> {
    site.scope().registrations().into_iter().find(|call| hook_in_loop::piles_up(*call))
}

fn view<'a>(found: &Match<'a, '_>, holder: &Holder<'_>) -> Finding<'a> {
    let (value, rest) = narrowed(found.store.value, &found.rest);
    let pins = |stop: &Stop| matches!(stop.hop, Hop::Attribute("base" | "_base") | Hop::Hidden);
    let whole = rest.iter().all(pins) && found.store.how != How::Merge;
    let kept =
        holder.stops.iter().take_while(|stop| !matches!(stop.hop, Hop::Attribute("base" | "_base"))).last();
    let is_array =
        kept.is_some_and(|stop| stop.type_name == "ndarray" || stop.type_name.is_empty() && value.is_array());
    let mut finding = slice_kept::finding(found.store.site, value, is_array);
    // Rows of a batch are views of it, and of a copy of it: copying the batch is enough.
    let rows = found.store.how == How::Merge && rest.iter().all(pins) && value.viewed().is_some();
    finding.fix = finding.fix.filter(|_| whole || rows);
    finding
}

fn advise<'a>(found: &Match<'a, '_>) -> Finding<'a> {
    let store = &found.store;
    let container = store.place.outermost();
    let name = if container.is(Kind::Comprehension) { "this list".into() } else { container.quoted() };
    let finding =
        |label, advice: String, fix| Finding { at: store.site, message: String::new(), label, advice, fix };
    if found.indirect {
        return match reset_after_reading(container, "reset").filter(|_| !container.reads().is_empty()) {
            Some(fix) => finding(
                "each call is kept, and nothing resets it",
                format!("call `.reset()` on {name} once its result has been read"),
                Some(fix),
            ),
            None => finding(
                "what is passed here is kept",
                format!("{name} keeps what it is given: reset it regularly, or give it plain numbers"),
                None,
            ),
        };
    }
    if let Some(error) =
        exception_kept::exception_in(store.value).filter(|_| found.rest.iter().any(is_traceback))
    {
        return exception_kept::finding(store, error);
    }
    if let Some(path) = dataset_keeps_sample::record_path(store)
        .filter(|_| store.how == How::Set || store.site.name() == "update")
    {
        let mut record = dataset_keeps_sample::finding(store, &path);
        if !path
            .base
            .class()
            .is_some_and(|class| class.method("__getitem__").is_some() || class.is_dataset_class())
        {
            record.label = "stored here, in a record that is kept";
        }
        return record;
    }
    if growing_cat::addition(store).is_some() {
        return growing_cat::finding(store);
    }
    if let Some(fix) = push_only_with_gradients(store) {
        let advice = format!(
            "only a backward pass takes entries out of {name}: add them only when `torch.is_grad_enabled()`"
        );
        return finding("added on every forward pass, with or without a backward pass", advice, Some(fix));
    }
    if is_memo(store) {
        let advice = format!("{name} is a cache with no limit: bound it, or compute the value each time");
        return finding("cached here, and never evicted", advice, evict_oldest(store));
    }
    if let Some((count, fix)) = keep_newest(store) {
        let advice = format!(
            "only the last {count} of {name} are ever read: drop the older entries, or use a `deque` with `maxlen`"
        );
        return finding("added here, and never removed", advice, Some(fix));
    }
    if let Some(fix) = clear_each_epoch(store) {
        return finding(
            "added here, and never cleared",
            format!("clear {name} once the epoch's results have been read"),
            Some(fix),
        );
    }
    let advice = match container.removals().first() {
        Some(removal) => format!(
            "{name} gains more entries than line {} takes out: remove each one once it is used",
            removal.line()
        ),
        None if graph_kept::items(store.value)
            .iter()
            .all(|item| item.ends_history() && !item.is_call(&["detach", "numpy"])) =>
        {
            format!("bound {name}, or write its entries to a file as they come")
        }
        None => format!(
            "keep less in {name}: reduce each value to what is needed later, write it to disk, or bound the container"
        ),
    };
    finding("stored here, and kept", advice, None)
}

fn is_traceback(stop: &Stop<'_>) -> bool {
    matches!(stop.hop, Hop::Attribute("__traceback__") | Hop::Variable { .. })
        || stop.type_name == "traceback"
}

/// Resets an object after the last statement that asks it for its result.
fn reset_after_reading(object: Node<'_>, reset: &str) -> Option<Fix> {
    let calls: Vec<_> = object.reads().into_iter().filter_map(Node::method_call).collect();
    let last = calls.iter().rfind(|call| call.name() == "compute" && call.module() == object.module())?;
    let resets = calls.iter().any(|call| call.name() == reset);
    let line = format!("{}.{reset}()", last.receiver()?.text());
    last.statement().finished_with(&line).filter(|_| !resets && last.repeats()).map(Fix::unsure)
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
        let tested = read.parent().is_some_and(|test| test.is(Kind::Test) && test.text().contains(" in "));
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
    let lines = format!("if len({0}) >= {CACHE_ENTRIES}:\n\tdel {0}[next(iter({0}))]", table.text());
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
