//! Entries that are read, but not for the part that holds their bytes.

use whyoom_rules::rules::graph_kept;
use whyoom_source::{Edit, How, Kind, Node, Role, Store};

use crate::advice::{Advice, Culprit};
use crate::holder::Reference;
use crate::matching::Match;
use crate::uses::{self, Uses};
use crate::values::{may_act, narrowed};
use crate::{fields, joined, reduction, sight, summed};

pub(crate) fn advise<'a>(found: &Match<'a, '_>) -> Option<Culprit<'a>> {
    in_entry(found)
        .or_else(|| joined::advise(found))
        .or_else(|| summed::advise(found))
        .or_else(|| fields::one_field(found))
        .or_else(|| fields::read_keys(found))
        .or_else(|| reduction::reduce_entry(found, &sole_filler(&found.store)?.inside(&[Reference::Item])?))
        .or_else(|| digests(found))
        .or_else(|| unread_result(found))
        .or_else(|| unread_attribute(found))
}

/// The expressions that read the very part of an entry that the holder leads to, if all are in sight.
pub(crate) fn reads<'a>(found: &Match<'a, '_>) -> Option<Uses<'a>> {
    let list = sole_filler(&found.store)?;
    let path = [Reference::Item].into_iter().chain(found.rest().iter().map(|object| object.via));
    list.inside(&path.collect::<Vec<_>>())
}

/// The uses of the container, if this store alone decides what its entries are.
pub(crate) fn sole_filler<'a>(store: &Store<'a>) -> Option<Uses<'a>> {
    // `setdefault` hands the entry back, which is a read.
    let only_adds = |store: &&Store| store.how == How::Add && store.site.name() != "setdefault";
    let mut uses = Some(store).filter(only_adds).and_then(Uses::of_container)?;
    // A loop over a table, or `sorted` of it, reads its keys.
    let reads_entries = |table: &Node| {
        table.method_call().is_some()
            || table.under(Kind::Subscript, Role::Value).is_some()
            || uses::is_counted(*table)
    };
    let (container, _) = uses::named_by(store.place.outermost());
    let others =
        container.project.named(Kind::Attribute, container.name()).filter(|_| container.is(Kind::Attribute));
    let starts_empty = |write: Node| {
        write.statement() == store.site
            || write.given().is_some_and(|from| graph_kept::items(from.node).into_iter().all(Node::is_blank))
    };
    uses.are_shared |=
        !container.mentions().into_iter().chain(others).filter(|it| it.is_written()).all(starts_empty);
    uses.are_shared |= store.step.is_none() && !uses.nodes.iter().all(reads_entries);
    uses.nodes.iter().all(|node| !uses::adds(*node) || store.site.contains(*node)).then_some(uses)
}

fn in_entry<'a>(found: &Match<'a, '_>) -> Option<Culprit<'a>> {
    let (store, container) = (&found.store, found.container());
    let (part, []) = narrowed(store.value, found.rest()) else { return None };
    let mut around = part.ancestors().take_while(|node| !node.is_statement() && *node != store.site);
    let reads = reads(found).filter(|_| around.all(|node| !node.is(Kind::Call) || only_stores(node)))?;
    if !reads.nodes.is_empty() {
        return reduction::reduce_first(found, part, &reads)
            .or_else(|| reduction::first_rows(found, part, &reads))
            .or_else(|| joined::of_records(found, part, &reads));
    }
    let edit = match part.parent().filter(|parent| parent.is(Kind::Pair)) {
        Some(pair) if pair.parent()?.children().count() > 1 => pair.item_removed(),
        _ => part.replaced("None"),
    };
    let edits = unread_beside(found, part).into_iter().map(|it| it.replaced("None")).chain([edit]).collect();
    let advice = Advice::PartNeverRead { container, part: part.excerpt() };
    (!may_act(part)).then(|| Culprit::new(store.site, advice, Some(edits)))
}

/// The other tensors in this part's display that nothing reads either. One line is one finding, so its patch must have them all.
fn unread_beside<'a>(found: &Match<'a, '_>, part: Node<'a>) -> Vec<Node<'a>> {
    let display = part.ancestors().find(|it| !it.is(Kind::Pair));
    let members = display
        .filter(|it| matches!(it.kind(), Kind::Dict | Kind::Tuple))
        .into_iter()
        .flat_map(Node::children);
    let unread = |(at, member): (usize, Node<'a>)| {
        let (via, value) = match member.is(Kind::Pair) {
            true => (
                Reference::Key(member.child(Role::Index).filter(|it| it.is(Kind::Text))?.name()),
                member.value()?,
            ),
            false => (Reference::Index(at), member),
        };
        let outer = found.rest().split_last()?.1.iter().map(|object| object.via);
        let path: Vec<_> = [Reference::Item].into_iter().chain(outer).chain([via]).collect();
        let may_be_large = value.is_tensor() || value.is(Kind::Call) && !value.is_scalar();
        let is_unread = sole_filler(&found.store)?.inside(&path)?.nodes.is_empty();
        (value != part && may_be_large && is_unread && !may_act(value)).then_some(value)
    };
    members.enumerate().filter_map(unread).collect()
}

/// Whether this call makes a record, and does nothing else with its arguments.
fn only_stores(call: Node<'_>) -> bool {
    let is_plain = |class: Node| {
        class.is(Kind::Class)
            && class.mro().iter().all(|base| base.all(Role::Body).all(|member| !member.is(Kind::Def)))
            && !class.inherits(|base| !base.ends_with("NamedTuple") && base != "object")
    };
    call.is_call(&["dict", "SimpleNamespace"])
        || call.callee().is_some_and(|maker| {
            maker.definition().is_some_and(is_plain)
                || maker.identities().iter().any(|it| it.is_call(&["namedtuple"]))
        })
}

/// A set of bytes that is only asked how many it has, and whether it has some.
fn digests<'a>(found: &Match<'a, '_>) -> Option<Culprit<'a>> {
    let (store, is_bytes) = (&found.store, found.holder.objects.last()?.type_name == "bytes");
    let all = sole_filler(store)
        .filter(|it| !it.are_shared && is_bytes && found.rest().is_empty() && store.site.name() == "add")?;
    let entry_of = |read: &Node<'a>| match read.method_call() {
        Some(call) => call.positional(0).filter(|_| call.is_call(&["add", "discard", "remove"])),
        None => read.parent().filter(|_| uses::is_asked_for_key(*read))?.children().next(),
    };
    let others = all.nodes.iter().filter(|it| !uses::is_counted(**it) && !uses::clears(**it));
    let entries = others.map(entry_of).collect::<Option<Vec<_>>>()?;
    let (hashlib, mut edits) = store.site.importing("hashlib")?;
    let is_alike = |entry: &Node<'a>| {
        entry.module() == store.site.module()
            && entry
                .identities()
                .iter()
                .all(|it| it.is_call(&["tobytes"]) || it.is(Kind::Name) && it.identities().len() > 1)
    };
    edits.extend(entries.iter().map(|it| it.replaced(format!("{hashlib}.sha256({}).digest()", it.text()))));
    let advice = Advice::KeepDigests { container: found.container() };
    entries.iter().all(is_alike).then(|| Culprit::new(store.site, advice, Some(edits)))
}

/// A task that returns its data to a future which is only asked whether it went well.
fn unread_result<'a>(found: &Match<'a, '_>) -> Option<Culprit<'a>> {
    let store = &found.store;
    let task = Some(store.value).filter(|value| value.is_call(&["submit"]))?.positional(0)?;
    let [function] = task.functions()[..] else { return None };
    let ignores_result = |future: &Node| {
        future.method_call().is_some_and(|call| {
            call.is_call(&["done", "exception", "cancel"])
                || call.name() == "result" && call.under(Kind::Effect, Role::Value).is_some()
        })
    };
    let mentions = [Kind::Name, Kind::Attribute].map(|kind| task.project.named(kind, function.name()));
    let results = function.results(Kind::Return);
    let is_unread = sole_filler(store)?.inside(&[Reference::Item])?.nodes.iter().all(ignores_result)
        && mentions.into_iter().flatten().all(|mention| mention == task)
        && found.rest().first().is_some_and(|next| next.via == Reference::Attribute("_result"))
        && function.is(Kind::Def)
        && !results.iter().any(|result| may_act(*result));
    let is_last = |statement: Node| function.all(Role::Body).last() == Some(statement);
    let edits = results.iter().map(|result| result.statement());
    let edits = edits.map(|it| if is_last(it) { it.removed() } else { it.replaced("return") }).collect();
    let advice = Advice::ReturnNothing { container: found.container(), function: function.name().into() };
    is_unread.then(|| Culprit::new(store.site, advice, Some(edits)))
}

/// An attribute of the kept objects that no code reads once the method that sets it has returned.
fn unread_attribute<'a>(found: &Match<'a, '_>) -> Option<Culprit<'a>> {
    let objects = found.holder.objects.get(found.holder.first_many()?..)?;
    let (class, field) = objects.first().zip(objects.get(1))?;
    let Reference::Attribute(name) = field.via else { return None };
    let writes = found.store.site.project.named(Kind::Attribute, name).filter(|it| {
        it.is_written()
            && it.is_own_attribute()
            && it.class().is_some_and(|own| own.name() == class.type_name)
    });
    let [write] =
        writes.filter(|it| !it.given().is_some_and(|from| from.node.is_blank())).collect::<Vec<_>>()[..]
    else {
        return None;
    };
    let (statement, method) = (write.statement(), write.function()?);
    let reads = sight::reads_of_value(write)?;
    let is_local = |read: &Node<'a>| {
        read.is_own_attribute()
            && read.scope() == method
            && write.always_runs_before(*read)
            && statement.precedes(*read)
    };
    // A library's base class may have its own use for the attribute.
    if !reads.iter().all(is_local) || write.class()?.inherits(|base| base != "object") {
        return None;
    }
    // Whatever is given the whole container, to save it say, may read any attribute.
    let container = found.holder.container_name()?;
    let mentions = [Kind::Name, Kind::Attribute].map(|kind| write.project.named(kind, container));
    let nodes = mentions.into_iter().flatten().filter(|it| !it.is_written()).collect();
    Uses { nodes, are_shared: true }.inside(&[Reference::Item, field.via])?;
    let local = write.fresh_name(name.trim_start_matches('_'));
    let edits: Vec<Edit> = match statement.value().filter(|_| statement.is(Kind::Assign))? {
        value if reads.is_empty() && !may_act(value) && write.role() == Role::Target => {
            vec![statement.removed()]
        }
        _ => reads.iter().chain([&write]).map(|mention| mention.replaced(&local)).collect(),
    };
    let advice = Advice::PartNeverRead { container: container.into(), part: write.excerpt() };
    Some(Culprit::new(found.store.site, advice, Some(edits)))
}

/// `last = Link(x, last)`, where no code looks further back than one link.
pub(crate) fn unlink_older(found: &Match<'_, '_>) -> Option<Vec<Edit>> {
    let (store, link) = (&found.store, found.rest().first()?.via.name()?);
    let class = store.value.callee()?.definition().filter(|class| class.is(Kind::Class))?;
    let own = class.find(link).find(|it| it.is_written() && it.is_own_attribute())?;
    let looks_back_once = |read: &Node| match read.under(Kind::Attribute, Role::Value) {
        Some(field) => field.name() != link && class.method(field.name()).is_none(),
        None => uses::is_tested(*read) || read.parent().is_some_and(|it| it.is(Kind::Test)),
    };
    // An older link that is still in use under another name may be asked for its own predecessor.
    let is_only_name = store.place.reads().into_iter().all(|read| {
        store.site.contains(read)
            || uses::is_tested(read)
            || read.parent().is_some_and(|it| matches!(it.kind(), Kind::Attribute | Kind::Test))
    });
    let before = format!("{}.{link}", store.target()?.text());
    let edit = store.site.followed_by(&format!("if {before} is not None:\n\t{before}.{link} = None"))?;
    (is_only_name && sight::reads_of_value(own)?.iter().all(looks_back_once)).then(|| vec![edit])
}

/// `self.old = deepcopy(self)`, which copies the last `self.old` too.
pub(crate) fn copies_its_owner(store: &Store<'_>) -> bool {
    let mut owners = std::iter::successors(store.target(), |part| Some(part.last_step()?.0)).skip(1);
    let mut calls = std::iter::successors(Some(store.value), |call| call.receiver());
    let copied = calls.find(|call| call.is_call(&["deepcopy"])).and_then(|call| call.positional(0));
    copied.is_some_and(|copied| owners.any(|owner| owner.text() == copied.text()))
}

/// Lets go of the last copy first, if no code looks further back than one.
pub(crate) fn unlink_before_copying(store: &Store<'_>) -> Option<Vec<Edit>> {
    let target = store.target().filter(|it| it.is_own_attribute())?;
    let (class, reads) = (target.class()?, sight::reads_of_value(target)?);
    let is_unaware = |name: &str| {
        let mut methods = class.related_classes().into_iter().filter_map(|class| class.method(name));
        !methods.any(|def| reads.iter().any(|read| def.runs(*read)))
    };
    let looks_back_once = |read: &Node| match read.under(Kind::Attribute, Role::Value) {
        Some(field) => field.name() != target.name() && is_unaware(field.name()),
        None if read.role() == Role::Callee => is_unaware("forward") && is_unaware("__call__"),
        None => uses::is_tested(*read) || read.parent().is_some_and(|it| it.is(Kind::Test)),
    };
    let edit = store.site.preceded_by(&format!("{} = None", target.text()))?;
    reads.iter().all(looks_back_once).then(|| vec![edit])
}
