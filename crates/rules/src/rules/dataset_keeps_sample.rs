use whyoom_knowledge::api;
use whyoom_source::{Edit, Kind, Node, Origin, Part, Path, Project, Role, Step, Store, closure};

use super::{Finding, Page};
use crate::Fix;

pub(super) const PAGE: Page = Page {
    id: "dataset-keeps-sample",
    summary: "`__getitem__` writes what it loads into the dataset's own record.",
    why: "`self.records[index]` is the dataset's own object, not a copy. An image stored in it stays as long as \
          the dataset does, so memory grows with every new sample, in every worker. Neither `del` nor \
          `empty_cache()` in the loop can free it.",
    spared: "A record that is copied first, one that comes from another dataset, a store that is guarded by a \
             test for its entry or by an option (a deliberate cache), and values that are not tensors, arrays or images.",
    patch: "Copies the record. Safe when the dataset makes the records, nothing else reads or writes them, no sampler may draw one twice, and no entry \
            is meant to last from one visit to the next.",
    bad: r#"
import torch
from torch.utils.data import Dataset

class Photos(Dataset):
    def __init__(self, paths):
        self.records = [{"path": path} for path in paths]

    def __getitem__(self, index):
        record = self.records[index]
        record["image"] = torch.load(record["path"])
        return record
"#,
    good: r#"
import torch
from torch.utils.data import Dataset

class Photos(Dataset):
    def __init__(self, paths):
        self.records = [{"path": path} for path in paths]

    def __getitem__(self, index):
        record = dict(self.records[index])
        record["image"] = torch.load(record["path"])
        return record
"#,
};

pub(super) fn find(project: &Project) -> Vec<Finding<'_>> {
    let makers = api::SAMPLE_METHODS.iter().flat_map(|name| project.named(Kind::Def, name));
    let mut found: Vec<Finding> = Vec::new();
    for maker in makers.filter(|def| def.makes_samples()) {
        let stores = maker.reach().into_iter().flat_map(Node::walk).flat_map(Node::stores);
        let into_records = stores.filter_map(|store| Some((record_path(&store)?, store)));
        let first = into_records.into_iter().find(|(path, store)| {
            is_lasting_in(maker, path)
                && !is_guarded(store)
                && !overwrites(store)
                && is_stored_plainly(path)
                && is_made_by(maker, store.value)
        });
        if let Some((path, store)) =
            first.filter(|(_, store)| found.iter().all(|other| other.at != store.site))
        {
            found.push(finding(&store, &path, false));
        }
    }
    found
}

/// Whether the path starts at the dataset itself, and not at a sample or helper, in a container that keeps its items.
fn is_lasting_in<'a>(maker: Node<'a>, path: &Path<'a>) -> bool {
    let is_dataset = path
        .base
        .class()
        .zip(maker.class())
        .is_some_and(|(ours, theirs)| theirs.related_classes().contains(&ours));
    let is_emptied = |record: Node| !record.removals().is_empty();
    let variable =
        path.taken_at.and_then(|(taken, _)| taken.under(Kind::Assign, Role::Value)?.child(Role::Target));
    is_dataset && !variable.is_some_and(|it| maker.name() == "__iter__" && is_emptied(it))
}

/// Whether this is data that is loaded or computed for each sample, and not one object that all of them share.
fn is_made_by<'a>(maker: Node<'a>, value: Node<'a>) -> bool {
    let loads =
        |node: Node| ["transform", "load", "read", "decode"].iter().any(|word| node.name().contains(word));
    let small = value.is_call(&["len", "int", "float", "str", "bool", "item"])
        || value.ends_history() && !value.is(Kind::Call);
    !small
        && value.dependencies().into_iter().any(|node| {
            node.is(Kind::Call) && (node.comes_from(api::DATA_PACKAGES) || loads(node)) && maker.runs(node)
        })
}

/// `points[:, 0] = …` changes an array's numbers, and keeps nothing more.
fn overwrites(store: &Store<'_>) -> bool {
    let index = store.target().and_then(|target| target.child(Role::Index));
    index.is_some_and(|index| index.walk().any(|part| part.is(Kind::Slice)))
}

/// Whether the store is a deliberate cache: made only for what is missing, or under an option.
fn is_guarded(store: &Store<'_>) -> bool {
    let is_option = |node: Node| node.is_own_attribute() && node.name().to_lowercase().contains("cache");
    let record = store.container().map_or("", Node::text);
    let missing = format!(" not in {}", store.place.outermost().text());
    let asks = |test: Node| test.text().contains(record) || test.walk().any(is_option);
    let is_missing = |test: Node| test.text().contains(&missing) || test.text().contains(" is None");
    store.site.conditions().any(|test| asks(test) || is_missing(test)) || store.site.exits_before().any(asks)
}

/// The path by which the changed object is an item of one of an object's own containers.
pub fn record_path<'a>(store: &Store<'a>) -> Option<Path<'a>> {
    let own = |path: &Path| {
        path.base.is_self()
            && matches!(
                path.steps[..],
                [Step::Attribute(_), .., Step::Item] | [Step::Attribute(_), Step::Item, ..]
            )
    };
    store.container()?.aliases().into_iter().find(own)
}

/// Whether indexing gives the stored object, as a list does; another dataset makes a new one.
pub(super) fn is_stored_plainly(path: &Path<'_>) -> bool {
    let Some(container) = path.base.parent() else { return false };
    let makes_items = |node: &Node| {
        let name = node.name().to_lowercase();
        let called = node.is(Kind::Call)
            && (!node.classes().is_empty()
                || node.comes_from(&["datasets", "pandas", "h5py", "torch", "numpy"]));
        called
            || ["dataset", "reader", "parser", "loader"].iter().any(|word| name.contains(word))
            || matches!(&*name, "ds" | "base" | "df" | "subset")
    };
    !path.steps.iter().any(|step| matches!(step, Step::Attribute("iloc" | "loc")))
        && !container.identities().iter().any(makes_items)
}

/// `is_dict` says that a run has seen the record to be a plain dict.
pub fn finding<'a>(store: &Store<'a>, path: &Path<'a>, is_dict: bool) -> Finding<'a> {
    let container = path.base.parent().map(Node::quoted).unwrap_or_default();
    Finding {
        at: store.site,
        message: format!(
            "this writes into a record of {container}, so the dataset keeps every sample that it has made"
        ),
        label: "stored here, in the dataset's own record",
        advice: "copy the record before changing it".into(),
        fix: fix(store, path, is_dict),
    }
}

/// The function that makes a shallow copy of a record, and the import that it needs.
pub fn copier(near: Node<'_>, is_dict: bool) -> Option<(String, Vec<Edit>)> {
    if is_dict && !near.module().find("dict").any(Node::is_written) {
        return Some(("dict".into(), Vec::new()));
    }
    near.importing("copy").map(|(copy, edits)| (format!("{copy}.copy"), edits))
}

pub fn fix<'a>(store: &Store<'a>, path: &Path<'a>, is_dict: bool) -> Option<Fix> {
    let Some((taken, depth)) = path.taken_at else { return copy_into_variable(store, is_dict) };
    let items = closure(Origin { node: taken.value()?, parts: vec![Part::Item] }, Origin::sources);
    let is_dict = is_dict || items.iter().any(|item| item.parts.is_empty() && item.node.is(Kind::Dict));
    let (copy, mut edits) = copier(taken, is_dict && depth == 0)?;
    edits.push(taken.wrapped(&if depth == 0 { copy } else { copy.replace(".copy", ".deepcopy") }));
    let reads = path.base.parent()?.reads();
    let only_counted =
        |read: &Node| taken.contains(*read) || read.passed_to().is_some_and(|call| call.is_call(&["len"]));
    // An entry that is computed from its old value differs from the second epoch on.
    let is_reread =
        store.target().is_some_and(|entry| entry.reads().iter().any(|read| !store.site.precedes(*read)));
    Some(Fix {
        edits,
        safe: depth == 0
            && !is_reread
            && !may_come_twice(taken)
            && !has_lasting_entries(store)
            && !is_used_outside(path.base.parent()?)
            && !is_guarded(store)
            && reads.iter().all(only_counted),
    })
}

/// A record that is twice in one batch has the later sample in both places, which a copy changes.
fn may_come_twice(taken: Node<'_>) -> bool {
    let is_given = |index: Node| index.is(Kind::Name) && index.reaching().iter().all(|it| it.is(Kind::Param));
    !taken.child(Role::Index).is_some_and(is_given) || taken.project.mentions("ampler")
}

/// Whether other code may have the records: it gave the list to the dataset, or writes into what may be a sample.
fn is_used_outside(records: Node<'_>) -> bool {
    let writes_into = |entry: Node| {
        let is_own =
            |it: &Node| it.is(Kind::Dict) || it.is(Kind::Call) && it.is_blank() || it.is_preallocated();
        let is_elsewhere = entry.is_written() && entry.class() != records.class();
        is_elsewhere && entry.value().is_some_and(|whole| !whole.identities().iter().any(is_own))
    };
    records.identities().iter().any(|it| it.is(Kind::Param))
        || records.project.every(Kind::Subscript).any(writes_into)
}

/// Whether the record may carry anything from one visit to the next: it is asked what it has, or an entry is
/// written under a condition or from its old value.
fn has_lasting_entries(store: &Store<'_>) -> bool {
    let carries = |read: Node| match read
        .under(Kind::Subscript, Role::Value)
        .or(read.under(Kind::Attribute, Role::Value))
    {
        Some(entry) if entry.is_written() => {
            entry.statement().is(Kind::AugAssign)
                || entry.conditions().next().is_some()
                || entry.reads().iter().any(|it| !entry.statement().precedes(*it))
        }
        Some(entry) => entry.role() == Role::Callee,
        None => read.parent().is_some_and(|it| it.is(Kind::Test)) || read.passed_to().is_some(),
    };
    store.container().is_none_or(|record| record.reads().into_iter().any(carries))
}

/// For `self.records[i]["image"] = …`, where the record has no variable yet.
fn copy_into_variable(store: &Store<'_>, is_dict: bool) -> Option<Fix> {
    let (record, method) = (store.container()?, store.site.function()?);
    let mut uses = record.mentions();
    uses.retain(|mention| method.contains(*mention));
    let first = method.all(Role::Body).find(|statement| uses.iter().any(|used| statement.contains(*used)))?;
    let is_fixed = |node: Node| !node.is(Kind::Name) || node.reaching().iter().all(|bound| *bound < first);
    if !record.is(Kind::Subscript) || !record.walk().all(is_fixed) {
        return None;
    }
    let ((copy, mut edits), name) = (copier(record, is_dict)?, record.fresh_name("record"));
    edits.push(first.preceded_by(&format!("{name} = {copy}({})", record.text()))?);
    edits.extend(uses.iter().map(|used| used.replaced(&name)));
    Some(Fix::unsure(edits))
}
