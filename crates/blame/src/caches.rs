//! A table that a function fills with what it has computed, so as not to compute it again.

use whyoom_knowledge::api;
use whyoom_rules::rules::graph_kept;
use whyoom_source::{Edit, How, Kind, Node, Role, Store};

use crate::advice::{Advice, Culprit};
use crate::containers::ENTRIES;
use crate::matching::Match;

/// A cache of large values gets fewer entries, so that it is no leak itself while it fills.
const MOST_ELEMENTS: i64 = 1 << 20;

pub(crate) fn advise<'a>(found: &Match<'a, '_>) -> Option<Culprit<'a>> {
    let store = &found.store;
    let table = store.container().filter(|_| store.how == How::Add && store.site.is(Kind::Assign))?;
    let reads = table.reads();
    reads
        .iter()
        .find(|read| read.scope() == store.site.scope() && **read < store.site && looks_up(**read))?;
    let is_counted = |read: &Node| read.passed_to().is_some_and(|call| call.name() == "len");
    let is_private =
        reads.iter().all(|read| read.scope() == store.site.scope() || is_counted(read) || !read.may_run());
    // Computing a value again must give the same value.
    // A variable that is part of the key is the same whenever the key is, however it was drawn.
    let key = store.place.child(Role::Index).map(Node::identities).unwrap_or_default();
    let parts: Vec<_> = key
        .into_iter()
        .flat_map(graph_kept::items)
        .filter(|it| it.is(Kind::Name) && !it.is_written())
        .collect();
    let mut made = store
        .value
        .dependencies_up_to(|it| it.is(Kind::Name) && parts.iter().any(|part| it.is_same_variable(*part)));
    made.retain(|it| it.scope() == store.site.scope());
    let is_seeded_here = |draw: &Node| {
        let sources = draw.keyword("generator").map(Node::identities).unwrap_or_default();
        sources.iter().any(|it| it.is_call(api::SEEDS) && it.statement().parent() == store.site.parent())
    };
    let is_repeatable =
        !made.iter().any(|node| node.is(Kind::Call) && node.is_random() && !is_seeded_here(node));
    let edits = if found.container_type() == "list" { drop_cache(store) } else { evict_oldest(found, table) };
    let advice = Advice::BoundCache { cache: found.container() };
    Some(Culprit::new(store.site, advice, edits.filter(|_| is_private && is_repeatable)))
}

/// Whether this read of a table asks whether it has a key.
fn looks_up(read: Node<'_>) -> bool {
    let is_tested = read.ancestors().take(2).any(|test| test.is(Kind::Test)) && read.passed_to().is_none();
    let catches = |handler: Node| handler.child(Role::Test).is_some_and(|error| error.name() == "KeyError");
    is_tested
        || read.method_call().is_some_and(|call| call.name() == "get")
        || read
            .statement()
            .under(Kind::Try, Role::Body)
            .is_some_and(|attempt| attempt.all(Role::Part).any(catches))
}

fn evict_oldest(found: &Match<'_, '_>, table: Node<'_>) -> Option<Vec<Edit>> {
    let elements = found.holder.sizes.iter().fold(1, |all, &size| size.saturating_mul(all));
    let (store, entries) = (&found.store, (MOST_ELEMENTS / elements.max(1)).clamp(2, ENTRIES.into()));
    let lines = format!("if len({0}) >= {entries}:\n\tdel {0}[next(iter({0}))]", table.text());
    // A function that fills several entries and then reads them all needs every one.
    let fills_one = store.site.loops().next().is_none_or(Node::is_step_loop);
    // So may one that reads other entries than the one that it has just made.
    let key = |entry: Node<'_>| entry.child(Role::Index).map(|index| index.text().to_owned());
    let mut entries = table.reads().into_iter().filter_map(|read| read.under(Kind::Subscript, Role::Value));
    let reads_one = entries.all(|entry| !entry.may_run() || key(entry) == key(store.place));
    store.site.preceded_by(&lines).filter(|_| fills_one && reads_one).map(|edit| vec![edit])
}

/// A list has a slot for every key, so the value goes into a variable instead:
/// `if slots[i] is None: slots[i] = load(i)` becomes `sample = load(i)`.
fn drop_cache(store: &Store<'_>) -> Option<Vec<Edit>> {
    let (slot, function) = (store.target()?, store.site.function()?);
    let test = store.site.under(Kind::If, Role::Body).filter(|test| test.parent() == Some(function))?;
    let is_simple =
        test.children().count() == 2 && test.child(Role::Test)?.text() == format!("{} is None", slot.text());
    let later = slot.mentions().into_iter().filter(|it| function.contains(*it) && test.precedes(*it));
    let name = slot.fresh_name("sample");
    let mut edits: Vec<_> = later.map(|read| read.replaced(&name)).collect();
    edits.push(test.replaced(format!("{name} = {}", store.value.text())));
    (is_simple && edits.len() > 1).then_some(edits)
}
