//! One view or one history that keeps much memory, though nothing grows.

use whyoom_knowledge::api;
use whyoom_rules::rules::{graph_kept, slice_kept};
use whyoom_source::{Kind, Node, Role};

use crate::advice::{Advice, Culprit};
use crate::holder::Holder;
use crate::seen::Seen;
use crate::sharing::sharers;
use crate::shortlist::Shortlist;
use crate::{graph, retained, symptoms};

/// The one slice, taken before the steps, that the holder's value is computed from.
pub(crate) fn view<'a>(seen: &Seen<'a>, holder: &Holder<'a>) -> Option<Culprit<'a>> {
    let bindings = holder.objects.iter().flat_map(|object| &object.bindings);
    let is_slice = |node: &Node<'a>| {
        let index = node.child(Role::Index).filter(|_| node.is(Kind::Subscript) && !node.is_written());
        index.is_some_and(|index| index.walk().any(|it| it.is(Kind::Slice)))
            && node.may_run()
            && !seen.is_in_step(*node)
            && (bindings.clone().any(|it| it.identities().contains(node))
                || sharers(*node).any(|it| it.is_written() && bindings.clone().any(|bound| *bound == it)))
    };
    let mut slices: Vec<_> =
        bindings.clone().flat_map(|binding| binding.dependencies()).filter(is_slice).collect();
    // A weight's way through its optimizer has no names of the program's.
    if slices.is_empty() && holder.objects.last().is_some_and(|it| it.type_name == "Parameter") {
        let given = seen.project.calls_of(&["Parameter"]).into_iter().filter_map(|it| it.positional(0));
        let is_cut = |it: &Node| {
            it.is(Kind::Subscript)
                && it.may_run()
                && it.child(Role::Index).is_some_and(|it| it.is(Kind::Slice))
        };
        let slice = Shortlist::of(given.filter(is_cut)).sole()?;
        return Some(Culprit::of_rule(
            slice_kept::finding(slice, slice, false),
            Advice::CopyView { is_array: false },
        ));
    }
    slices.sort();
    slices.dedup();
    let slice = *slices.first()?;
    // The base stays while any of its slices does.
    let base = slice.value()?;
    if slices.iter().any(|other| {
        other.value().is_none_or(|it| it.text() != base.text()) || other.scope() != slice.scope()
    }) {
        return None;
    }
    let beside = slice.statement().walk().filter(|it| it.is(Kind::Subscript) && !slice.contains(*it));
    let is_sibling = |it: &Node<'a>| {
        it.value().is_some_and(|it| it.text() == base.text()) && it.parent() == slice.parent()
    };
    slices.extend(beside.filter(is_sibling).filter(|_| slice.parent().is_some_and(|it| it.is(Kind::Tuple))));
    let is_array = slice.is_array()
        || slice.passed_to().is_some_and(|call| call.name() == "from_numpy")
        || slice.value().is_some_and(|whole| whole.identities().iter().any(|it| it.comes_from(&["numpy"])));
    // A further cut may be the one that hides most.
    let cuts_again = |it: Node<'a>| {
        it != slice
            && it.targets().is_empty()
            && (it.is(Kind::Subscript) || it.is_call(api::GIVES_TUPLE) || it.is_call(&["narrow", "select"]))
            && bindings.clone().any(|binding| binding.dependencies().contains(&it))
    };
    if sharers(slice).any(cuts_again) {
        return None;
    }
    let is_dataset = slice
        .value()
        .is_some_and(|whole| whole.identities().iter().any(|it| it.comes_from(&["torch.utils"])));
    let is_held_itself = holder.objects.last().is_some_and(|last| {
        let moved = slice.method_call().filter(|call| call.is_call(api::SAME_OBJECT)).unwrap_or(slice);
        last.type_name == "Tensor" && last.bindings.iter().any(|it| it.identities().contains(&moved))
    });
    let is_of_tensor = slice.is_tensor() && !is_dataset
        || is_held_itself
        || slice.method_call().is_some_and(|call| call.name() == "numpy")
        || slice.value().is_some_and(Node::loads_checkpoint);
    let culprit =
        Culprit::of_rule(slice_kept::finding(slice, slice, is_array), Advice::CopyView { is_array });
    let copies = slices.iter().map(|it| Some(slice_kept::finding(*it, *it, is_array).fix?.edits));
    let edits = copies.collect::<Option<Vec<_>>>().map(|edits| edits.concat());
    Some(Culprit { edits: edits.filter(|_| is_array || is_of_tensor), ..culprit })
}

/// Many slices that were collected before the steps.
pub(crate) fn views<'a>(seen: &Seen<'a>, holder: &Holder<'a>) -> Option<Culprit<'a>> {
    let culprit = holder.first_many().and_then(|_| retained::views(seen, holder, &[]))?;
    (matches!(culprit.advice, Advice::CopyView { .. }) && !seen.is_in_step(culprit.at)).then_some(culprit)
}

/// The assignment that gives the holder a history which no backward pass can use. If that `is_shared` with other
/// variables, the pass that builds it.
pub(crate) fn graph<'a>(seen: &Seen<'a>, holder: &Holder<'a>, is_shared: bool) -> Option<Culprit<'a>> {
    let at = holder.objects.iter().rposition(|object| !object.bindings.is_empty())?;
    let is_computed = |target: &Node<'a>| {
        target.dependencies().iter().any(|it| it.is(Kind::Call) && seen.allocates_in(*it))
    };
    let target = Shortlist::of(holder.objects[at].bindings.iter().copied().filter(is_computed)).sole()?;
    let is_needed = |read: &Node<'a>| read.may_run() && graph::is_backpropagated(*read);
    if target.reads().iter().any(is_needed)
        || target.feeds_backward()
        || target.escapes()
        || seen.project.mentions("retain_graph")
    {
        return None;
    }
    let value = target.given().filter(|from| from.parts.is_empty() && at + 1 == holder.objects.len());
    let may_be_other = |it: &Node| matches!(it.kind(), Kind::Choice | Kind::Constant);
    if let Some(value) = value.filter(|it| !is_shared && !it.node.identities().iter().any(may_be_other)) {
        let advice = Advice::DetachStored { container: target.excerpt() };
        return Some(Culprit::new(target.statement(), advice, Some(vec![graph_kept::detached(value.node)])));
    }
    let pass = *seen.allocating.first()?.iter().find(|line| line.scope() == target.scope())?;
    Some(Culprit::new(
        pass,
        Advice::ComputeWithoutGradients,
        symptoms::without_gradients(pass).filter(|_| graph::needs_no_gradients(pass)),
    ))
}

/// The one place that hands on the tensor which the step loop backpropagates, and not just its value.
pub(crate) fn finished_loss<'a>(seen: &Seen<'a>, holder: &Holder<'a>) -> Option<Culprit<'a>> {
    let [pass] = seen.step_loop?.backward_passes()[..] else { return None };
    let loss = pass.positional(0).or(pass.receiver()).filter(|it| it.is(Kind::Name))?;
    let hands_on = |read: &Node<'a>| {
        let is_kept = |call: Node<'a>| {
            call.is_call(&["append", "dict"])
                || call.callee().and_then(Node::definition).is_some_and(|it| it.is(Kind::Class))
        };
        let is_stored = |it: Node| {
            matches!(it.kind(), Kind::Return | Kind::Assign | Kind::Tuple | Kind::List | Kind::Pair)
        };
        let is_held = |it: &Node<'a>| holder.objects.iter().any(|object| object.bindings.contains(it));
        read.may_run()
            && read.reaching() == loss.reaching()
            && read.dependents(|it| !it.ends_history()).iter().any(is_held)
            && (read.parent().is_some_and(is_stored) || read.passed_to().is_some_and(is_kept))
    };
    let read = Shortlist::of(loss.reads().into_iter().filter(hands_on)).sole()?;
    // A history cannot be backpropagated twice.
    let edits = (pass.precedes(read) && !seen.project.mentions("retain_graph"))
        .then(|| vec![graph_kept::detached(read)]);
    Some(Culprit::new(read, Advice::DetachFinishedLoss { loss: read.excerpt() }, edits))
}
