//! The edits that keep a stored value's history out of its container.

use whyoom_knowledge::api;
use whyoom_rules::Rule;
use whyoom_rules::rules::graph_kept::{self, detached};
use whyoom_source::{Edit, How, Kind, Node, Role, Step, Store};

use crate::graph::is_backpropagated;
use crate::holder::Reference;
use crate::matching::Match;
use crate::seen::Seen;
use crate::values::{is_record, narrowed};

/// Detaches the tensors in the stored value.
pub(crate) fn cut<'a>(seen: &Seen<'a>, found: &Match<'a, '_>) -> Option<Vec<Edit>> {
    let (store, holder) = (&found.store, found.holder);
    if store.value.is_adder_callback() {
        return None;
    }
    if found.indirect {
        // Whatever is called must not be what trains: no backward pass may lie beyond it, or use its result.
        let callers: Vec<_> = store.site.call_chain().into_iter().map(Node::scope).collect();
        let may_train =
            |pass: &Node| store.site.runs(*pass) || !callers.iter().any(|scope| scope.runs(*pass));
        if store.site.project.calls(api::BACKWARD).iter().any(may_train) || is_backpropagated(store.site) {
            return None;
        }
        return cut_each(store.site.arguments());
    }
    if let Some(edits) = graph_kept::cut_factors(store.site) {
        return Some(edits);
    }
    // The rest of the path starts at one of the entries that are added together.
    if store.how == How::Merge
        && store.site.name() == "extend"
        && let [first, ..] = found.rest()
    {
        return match (store.value.kind(), first.via) {
            (Kind::Comprehension | Kind::Generator, _) if found.rest().len() == 1 => {
                cut_each(parts_of(store.value.value()?)?)
            }
            (_, Reference::Index(at)) if store.value.is_call(&["zip"]) => {
                let is_batch = |it: &Node| it.is_tensor() || it.is_call(api::SAME_OBJECT);
                Some(vec![detached(store.value.positional(at).filter(is_batch)?)])
            }
            _ => None,
        };
    }
    let (value, rest) = narrowed(store.value, found.rest());
    let others = graph_kept::items(store.value)
        .into_iter()
        .filter(|item| !item.contains(value) && !value.contains(*item));
    // The run has seen what such an item's statement made stay alive.
    let is_kept_too = |item: Node<'a>| {
        item.is(Kind::Name)
            && !store.place.feeds_backward()
            && item.reaching().iter().any(|bound| {
                seen.allocates_in(bound.statement())
                    && bound.given().is_some_and(|from| {
                        from.parts.is_empty() && !from.node.walk().any(Node::ends_history)
                    })
            })
    };
    let cut_other = |item: Node<'a>| match item.is_tensor() && item.carries_graph() {
        true => Some(detached(item)),
        false => is_kept_too(item).then(|| graph_kept::detached_if_tensor(item)),
    };
    let mut edits: Vec<_> = others.filter_map(cut_other).collect();
    let merges_dict =
        store.how == How::Merge && store.step == Some(Step::Item) && store.site.name() == "update";
    // A function computes from its arguments, where a record only keeps them.
    let is_computed = value.is(Kind::Call) && !is_record(value);
    let spread = value.children().find(|part| part.is(Kind::Starred) && !is_computed).and_then(Node::value);
    let each_of = |value: Node, template: &str| {
        let (torch, mut edits) = value.importing("torch")?;
        let item = format!("v.detach() if {torch}.is_tensor(v) else v");
        edits.push(value.replaced(template.replace("ITEM", &item).replace("WHOLE", value.text())));
        Some(edits)
    };
    let each = |template: &str| each_of(value, template);
    // Rebuilding a named tuple or a model's output as a plain one would lose its fields.
    let is_plain =
        |name: &str| [name, ""].contains(&holder.objects[holder.objects.len().saturating_sub(2)].type_name);
    edits.extend(match rest.iter().map(|object| object.via).collect::<Vec<_>>()[..] {
        [_] if let Some(arguments) = spread => each_of(arguments, "(ITEM for v in WHOLE)")?,
        [Reference::Key(_)] if is_plain("dict") => each("{k: ITEM for k, v in WHOLE.items()}")?,
        [] if merges_dict => each("{k: ITEM for k, v in WHOLE.items()}")?,
        [] if store.how == How::Merge
            && matches!(value.kind(), Kind::List | Kind::Comprehension | Kind::Generator) =>
        {
            value.all(Role::Value).map(detached).collect()
        }
        [] if store.how == How::Merge => each("[ITEM for v in WHOLE]")?,
        [] => graph_kept::cut(value),
        [Reference::Index(_)] if is_plain("tuple") => each("tuple(ITEM for v in WHOLE)")?,
        [Reference::Item] if is_plain("list") => each("[ITEM for v in WHOLE]")?,
        _ => cut_each(parts_of(value)?)?,
    });
    Some(edits)
}

/// Detaches those of these values, or of the values that they are made of, that carry a graph.
fn cut_each<'a>(values: impl IntoIterator<Item = Node<'a>>) -> Option<Vec<Edit>> {
    let mut edits = Vec::new();
    for value in values {
        match parts_of(value) {
            Some(parts) => edits.extend(cut_each(parts).unwrap_or_default()),
            None if !value.carries_graph() => {}
            None if value.identities().into_iter().any(|it| parts_of(it).is_some()) => return None,
            None if value.holds_loss() => return None,
            // A model may give a tuple of outputs.
            None if value.is(Kind::Name) && !value.is_tensor() => {
                edits.push(graph_kept::detached_if_tensor(value))
            }
            None => edits.push(detached(value)),
        }
    }
    (!edits.is_empty()).then_some(edits)
}

/// What a display, a partial call or a lambda's defaults put together.
fn parts_of(value: Node<'_>) -> Option<Vec<Node<'_>>> {
    let parts: Vec<_> = match value.kind() {
        Kind::Tuple | Kind::List => value.children().collect(),
        Kind::Dict => {
            value.children().map(|it| if it.is(Kind::Pair) { it.value().unwrap_or(it) } else { it }).collect()
        }
        Kind::Lambda => value.all(Role::Parameter).filter_map(Node::value).collect(),
        Kind::Call if value.is_call(&["partial", "dict"]) => value.arguments().collect(),
        _ => return None,
    };
    let is_unpacked =
        |it: &Node| it.is(Kind::Starred) || it.file().text[..it.span().start].trim_end().ends_with("**");
    Some(parts.into_iter().filter(|it| !is_unpacked(it)).collect())
}

/// The same cut for the neighbouring statements that do the same: a mean beside a variance.
pub(crate) fn siblings(store: &Store<'_>) -> Vec<Edit> {
    let block = store.site.statement().parent();
    let found = Rule::GraphKept.find(store.site.project).into_iter();
    let beside = found.filter(|other| other.at != store.site && other.at.statement().parent() == block);
    beside.filter_map(|other| other.fix).flat_map(|fix| fix.edits).collect()
}
