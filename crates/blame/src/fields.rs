//! Records that are stored whole, though only some of their fields are ever read.

use whyoom_source::{Kind, Node, Role, Step};

use crate::advice::{Advice, Culprit};
use crate::holder::Reference;
use crate::matching::Match;
use crate::parts::sole_filler;
use crate::uses;

/// Entries of which every read takes the same field, which is not the one that has the bytes.
pub(crate) fn one_field<'a>(found: &Match<'a, '_>) -> Option<Culprit<'a>> {
    let (store, heavy) = (&found.store, found.rest().first()?.via.name()?);
    let entries = sole_filler(store)?.inside(&[Reference::Item])?;
    let field = |entry: &Node<'a>| {
        let part = entry.parent().filter(|it| !it.is_written() && it.role() != Role::Callee)?;
        let (_, Step::Attribute(name) | Step::Key(name)) =
            part.last_step().filter(|_| entry.role() == Role::Value)?
        else {
            return None;
        };
        let is_plain = name != heavy && entry.project.named(Kind::Def, name).next().is_none();
        is_plain.then_some((part, part.text().strip_prefix(entry.text())?))
    };
    let fields = entries.nodes.iter().map(field).collect::<Option<Vec<_>>>()?;
    let &(first, suffix) = fields.first()?;
    // A record that the program fills itself may be given that field later.
    let is_final = store.value.identities().iter().any(|it| it.is(Kind::Call) && it.targets().is_empty())
        && store.value.project.named(Kind::Attribute, first.name()).all(|it| !it.is_written())
        && store.value.mentions().iter().all(|it| !store.site.precedes(*it));
    if entries.are_shared || !is_final || fields.iter().any(|field| field.1 != suffix) {
        return None;
    }
    let mut edits = vec![store.value.suffixed(suffix)];
    edits.extend(fields.iter().zip(&entries.nodes).map(|(field, entry)| field.0.replaced(entry.text())));
    let advice = Advice::ReduceBeforeStoring { container: found.container(), reduction: first.excerpt() };
    Some(Culprit::new(store.site, advice, Some(edits)))
}

/// Dicts that are only read by a few fixed keys, none of which has the bytes.
pub(crate) fn read_keys<'a>(found: &Match<'a, '_>) -> Option<Culprit<'a>> {
    let (store, record) = (&found.store, found.store.value);
    let Reference::Key(heavy) = found.rest().first()?.via else { return None };
    let key_of = |entry: &Node<'a>| {
        let key = match entry.method_call() {
            Some(call) => call.positional(0).filter(|_| call.name() == "get"),
            None if uses::is_asked_for_key(*entry) => entry.parent()?.children().next(),
            None => uses::index_read(*entry),
        };
        key.filter(|it| it.is(Kind::Text) && it.name() != heavy)
    };
    let entries = sole_filler(store)?.inside(&[Reference::Item])?.nodes;
    let mut keys = entries.iter().map(key_of).collect::<Option<Vec<_>>>()?;
    keys.sort_by_key(|key| key.name());
    keys.dedup_by_key(|key| key.name());
    // What is put into the record afterwards would not reach its copy.
    let is_set_later = |key: Node<'a>| {
        key.under(Kind::Subscript, Role::Index).is_some_and(Node::is_written)
            && !(key.scope() == record.scope() && key.precedes(record) || record.runs(key))
    };
    let is_changed = |mention: &Node<'a>| {
        let is_filled = mention.method_call().is_some()
            || mention.under(Kind::Subscript, Role::Value).is_some_and(Node::is_written)
            || mention.passed_to().is_some_and(|call| !call.targets().is_empty());
        record.precedes(*mention) && is_filled
    };
    let is_final = !keys.iter().flat_map(|key| record.project.texts(key.name())).any(is_set_later)
        && !record.mentions().iter().any(is_changed);
    if keys.is_empty() || !is_final || found.holder.objects[found.at].type_name != "dict" {
        return None;
    }
    let listed = keys.iter().map(|key| key.text()).collect::<Vec<_>>().join(", ");
    let items = record.suffixed(".items()").text;
    let edit = record.replaced(format!("{{key: item for key, item in {items} if key in [{listed}]}}"));
    let advice = Advice::KeepKeys { container: found.container(), keys: listed };
    Some(Culprit::new(store.site, advice, Some(vec![edit])))
}
