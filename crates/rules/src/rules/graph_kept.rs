mod beside_the_loss;
mod detaching;
mod in_place;
mod lifetime;
mod module_state;
mod weight_average;

use whyoom_knowledge::api;
use whyoom_source::{How, Kind, Node, Project, Role, Store};

pub use self::detaching::{cut, cut_factors, detached, detached_if_tensor};
use self::detaching::{cut_whole, handovers, operands, parameters_in};
use self::lifetime::piles_up;
use super::{Finding, Page};
use crate::Fix;

pub(super) const PAGE: Page = Page {
    id: "graph-kept",
    summary: "A tensor with autograd history is added up, stored or folded into a buffer, step after step.",
    why: "A result of the model refers to the graph that made it. A running total, a list or a running average \
          of such results chains every step's graph together. Where `backward()` has not run through it, the \
          graph keeps its activations; where it has, the nodes alone still grow without end.",
    spared: "Values that are later backpropagated, such as a loss summed over several batches; values that are \
             detached, even under a condition, or made with gradients off; results that are named as counts; and \
             containers that are bounded, or made afresh in each step or for one step's micro-batches; and loops of at most 20 turns.",
    patch: "Adds `.detach()`. Safe when the value is known to be a tensor, and no later backward pass can \
            use what is stored.",
    bad: r#"
def train(model, loader, optimizer):
    total = 0
    for batch in loader:
        loss = model(batch)
        loss.backward()
        optimizer.step()
        total += loss
    print(total)
"#,
    good: r#"
def train(model, loader, optimizer):
    total = 0
    for batch in loader:
        loss = model(batch)
        loss.backward()
        optimizer.step()
        total += loss.detach()
    print(total)
"#,
};

pub(super) fn find(project: &Project) -> Vec<Finding<'_>> {
    let mut found = module_state::find(project);
    for (store, loop_node) in project.stores_per_step() {
        let values = kept_values(&store);
        if values.is_empty() || found.iter().any(|other| other.at == store.site) {
            continue;
        }
        // A rollout is kept for the agent to learn from.
        let escapes = store.place.escapes() || loop_node.acts() && store.place.is_handed_on();
        let done_with = loop_node.trains() && loop_node.find("create_graph").next().is_none()
            || !loop_node.evaluation_switches().is_empty();
        if piles_up(&store, loop_node)
            && !store.place.feeds_backward()
            && !is_state_of_result(&store)
            && (!escapes || done_with || loop_node.only_evaluates())
        {
            let is_private = || store.place.outermost().is(Kind::Name) && !store.place.is_handed_on();
            let mut is_safe = !escapes && (done_with || is_private());
            let mut places: Vec<_> = values.iter().flat_map(|value| handovers(*value, true)).collect();
            if places.is_empty() {
                places.push((store.site, values));
            } else {
                is_safe &= !values.into_iter().flat_map(parameters_in).any(Node::escapes);
            }
            for (at, values) in places {
                let tensors = values.iter().all(|value| value.is_tensor());
                let edits: Option<Vec<_>> = values.into_iter().map(cut_whole).collect();
                let edits = edits.filter(|_| tensors || store.how != How::Merge);
                let fix = edits.map(|edits| Fix { edits: edits.concat(), safe: tensors && is_safe });
                found.push(finding(at, store.place, store.how, fix));
            }
        }
    }
    for further in beside_the_loss::find(project)
        .into_iter()
        .chain(weight_average::find(project))
        .chain(in_place::find(project))
    {
        if found.iter().all(|other| other.at != further.at) {
            found.push(further);
        }
    }
    found
}

/// Whether a list's last entry goes into the pass that makes the next, and the function returns something else of
/// that pass. A learned optimizer's states are such, and its caller trains through them.
fn is_state_of_result(store: &Store<'_>) -> bool {
    let passes = store.value.identities().into_iter().filter_map(Node::given).map(|from| from.node);
    let mut passes = passes.filter(|pass| pass.is_forward_pass() && store.how == How::Add);
    passes.any(|pass| {
        let uses = || pass.dependents(Node::may_lead_to_backward).into_iter();
        store.place.reads().iter().any(|read| pass.contains(*read))
            && uses().any(|it| {
                it.is(Kind::Return)
                    && it.scope() == pass.scope()
                    && it.find(store.place.name()).next().is_none()
            })
    })
}

/// The parts of a stored value that bring a graph into something that grows.
fn kept_values<'a>(store: &Store<'a>) -> Vec<Node<'a>> {
    let computed = |it: Node| it.is(Kind::Operation) || it.is(Kind::Call) && it.comes_from(&["torch"]);
    let is_total = |it: Node| computed(it) && is_sum_in(store, it);
    let mut values = match store.how {
        // Assigning to `.data` takes the values alone.
        _ if store
            .target()
            .is_some_and(|it| it.is(Kind::Attribute) && it.name() == "data" && !it.is_own_attribute()) =>
        {
            Vec::new()
        }
        // The program's own method has its own stores.
        _ if !store.site.targets().is_empty() => Vec::new(),
        _ if is_appended_by_class(store) => vec![store.value],
        How::Set | How::Add if adds_to_counter(store) => vec![store.value],
        How::Add if !is_sum(store) && keeps_nothing_more(store) => Vec::new(),
        How::Add if !is_sum(store) => items(store.value),
        How::Merge if store.site.name() != "update" => items(store.value),
        How::Merge if adds_to_counter(store) && store.value.is(Kind::Name) => vec![store.value],
        How::Merge if is_library_meter(store.place) && store.site.positional(0) == Some(store.value) => {
            vec![store.value]
        }
        How::Set | How::Add if store.site.gradients_are_off() => Vec::new(),
        How::Set | How::Add if store.site.is(Kind::AugAssign) => vec![store.value],
        How::Set | How::Add if is_total(store.value) => vec![store.value],
        // `mean = loss if mean is None else 0.9 * mean + 0.1 * loss`
        How::Set if store.value.is(Kind::Choice) && store.value.all(Role::Value).any(is_total) => {
            vec![store.value]
        }
        // `totals = {name: totals[name] + value for name, value in parts.items()}`
        How::Set if store.value.is(Kind::Comprehension) || store.value.is(Kind::Dict) => {
            items(store.value).into_iter().filter(|it| is_total(*it)).collect()
        }
        _ => Vec::new(),
    };
    values.retain(|value| value.carries_graph());
    values
}

/// Whether `table[key] = value` copies numbers into a tensor with gradients off, or replaces the entry of the last
/// step, as a dict's keys are the same each time.
fn keeps_nothing_more(store: &Store<'_>) -> bool {
    let Some(key) = store.target().and_then(|it| it.child(Role::Index)) else { return false };
    let is_of_dict = |bound: Node| {
        let source =
            bound.assignment().filter(|it| it.is(Kind::For) && !it.is_step_loop()).and_then(Node::value);
        source.is_some_and(|it| it.is_call(&["items", "keys"]) || it.name() == "__dict__")
    };
    let mut variables = key.walk().filter(|it| it.is(Kind::Name)).flat_map(Node::reaching).peekable();
    let table = store.place.outermost();
    match table.is_preallocated() {
        false if variables.peek().is_some() && variables.all(is_of_dict) => true,
        _ => store.site.gradients_are_off() && !table.identities().iter().any(|it| it.is_blank()),
    }
}

/// `series["loss"] = value`, where `__setitem__` adds the value to a list.
fn is_appended_by_class(store: &Store<'_>) -> bool {
    let object = store
        .target()
        .filter(|it| it.is(Kind::Subscript) && store.site.is(Kind::Assign))
        .and_then(Node::value);
    let appends = |def: Node| {
        let value = def.all(Role::Parameter).nth(2).map(|it| vec![it]);
        def.calls(&["append"]).iter().any(|call| {
            call.conditions().next().is_none()
                && call.positional(0).filter(|it| it.is(Kind::Name)).map(Node::reaching) == value
        })
    };
    object.is_some_and(|it| it.classes().iter().filter_map(|class| class.method("__setitem__")).any(appends))
}

fn is_library_meter(object: Node<'_>) -> bool {
    let is_made = |it: &Node| {
        it.is(Kind::Call) && it.dotted().is_some_and(|it| api::SUMMING_METERS.contains(&it.as_str()))
    };
    object.identities().iter().any(is_made)
}

/// A `Counter`'s `update` adds, where a dict's replaces.
fn adds_to_counter(store: &Store<'_>) -> bool {
    let is_counter = |it: &Node| it.is_call(&["Counter"]) && it.comes_from(&["collections"]);
    store.site.is_call(&["update"]) && store.place.identities().iter().any(is_counter)
}

/// Whether the new value is computed from the old one.
fn is_sum(store: &Store<'_>) -> bool {
    is_sum_in(store, store.value)
}

fn is_sum_in(store: &Store<'_>, value: Node<'_>) -> bool {
    store.target().is_some_and(|target| {
        let same = |node: Node| {
            node.text() == target.text()
                || node.is_call(&["get"]) && node.outermost().text() == target.outermost().text()
        };
        value.walk().any(|node| same(node) && hands_history_on(node))
    })
}

fn hands_history_on(read: Node<'_>) -> bool {
    !read.parent().is_some_and(Node::ends_history)
}

/// The items of a display, however deep; or else the value itself.
pub fn items(value: Node<'_>) -> Vec<Node<'_>> {
    match value.kind() {
        Kind::Tuple | Kind::List | Kind::Dict | Kind::Pair | Kind::Comprehension => {
            value.all(Role::Value).flat_map(items).collect()
        }
        Kind::Call if value.name() == "dict" => value.arguments().flat_map(items).collect(),
        _ => vec![value],
    }
}

/// The statement or in-place call that folds a value into this mention of a tensor, and that value.
pub fn update_of(tensor: Node<'_>) -> Option<(Node<'_>, Node<'_>)> {
    if tensor.is_written() {
        let (site, value) = (tensor.assignment()?, tensor.given()?.node);
        let is_old = |node: Node| node.text() == tensor.text() && hands_history_on(node);
        return (site.is(Kind::AugAssign) || value.walk().any(is_old)).then_some((site, value));
    }
    let mut chain = std::iter::successors(tensor.method_call(), |call| call.method_call())
        .take_while(|call| call.name().ends_with('_'));
    let folds = [api::IN_PLACE, api::IN_PLACE_OF_TWO, api::IN_PLACE_BY_INDEX];
    let call = chain.find(|call| folds.iter().any(|names| call.is_call(names)))?;
    // Older code gives a factor first: `add_(0.1, x)`, `addcmul_(0.1, x, y)`.
    let at = match call.name() {
        "add_" | "sub_" => usize::from(call.positional(1).is_some()),
        _ if call.is_call(api::IN_PLACE_BY_INDEX) => 2,
        _ if call.is_call(api::IN_PLACE_OF_TWO) && call.positional(2).is_some() => 2,
        _ => 0,
    };
    Some((call, call.positional(at)?))
}

pub fn finding<'a>(site: Node<'a>, place: Node<'a>, how: How, fix: Option<Fix>) -> Finding<'a> {
    let is_handed = !site.contains(place);
    let place = site.receiver().filter(|_| is_handed).unwrap_or(place.outermost()).quoted();
    let (label, verb) = match how {
        _ if is_handed => ("handed over here, with its autograd history", "given to"),
        How::Set => ("each step's graph is chained on here", "folded into"),
        How::Add | How::Merge => ("stored here, with its autograd history", "stored in"),
    };
    Finding {
        at: site,
        message: format!("{place} keeps the autograd history of every step"),
        label,
        advice: format!("detach what is {verb} {place}, with `.detach()`, or `.item()` for a number"),
        fix,
    }
}
