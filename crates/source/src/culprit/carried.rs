//! Autograd history that piles up: which variable carries it from step to step, and where to cut.

use std::cmp::Reverse;

use whyoom_evidence::HolderPath;

use super::Question;
use super::holder::{Holder, Hop};
use super::native;
use super::storing::{Match, Run, narrowed};
use crate::analysis::places::Step;
use crate::analysis::stores::{How, Store};
use crate::edit::{Edit, Fix};
use crate::rules::graph_kept::{self, detached};
use crate::rules::{Finding, Rule, backward_create_graph, state_not_detached};
use crate::syntax::{Kind, Node, Role};

/// What it is worth, on the scale of a match's score, that the source shows the value to have a graph.
const SEEN_TO_CARRY: u32 = 5;

pub(super) fn culprit<'a, 'q>(
    run: &Run<'a>,
    question: &Question<'q>,
) -> Option<(Finding<'a>, Option<&'q HolderPath>)> {
    let holder = Holder::new(question.holder, question.types, question.counts);
    if let Some(finding) = native::culprit(run, question, &holder) {
        return Some((finding, None));
    }
    let rivals = question.rivals.iter().map(|rival| (Holder::new(rival, &[], &[]), Some(rival)));
    let mut carriers = Vec::new();
    for (holder, rival) in [(holder.clone(), None)].into_iter().chain(rivals) {
        let matches = run.matches(&holder).into_iter().chain(in_place_updates(run, &holder));
        let best = matches.filter(|found| carries(found, &holder)).min_by_key(|found| {
            (
                found.indirect,
                Reverse(found.score + u32::from(found.store.value.carries_graph()) * SEEN_TO_CARRY),
            )
        });
        carriers.extend(best.map(|found| (found, holder, rival)));
    }
    // A state that feeds the loss is the cause even if a total of the losses shares its graph.
    let rank = |(found, ..): &(Match, Holder, _)| (found.indirect, !is_state(&found.store));
    if let Some((found, holder, rival)) = carriers.into_iter().min_by_key(rank) {
        return Some((advise(&found, &holder), rival));
    }
    let in_step = |node: Node<'a>| run.is_in_step(node) || run.allocates_in(node);
    let pass = backward_create_graph::passes(run.code).into_iter().find(|pass| in_step(*pass));
    let by_rule = || {
        [Rule::StateNotDetached, Rule::GraphKept]
            .into_iter()
            .find_map(|rule| rule.find(run.code).into_iter().next())
    };
    let collected = || run.sole_collector(&holder).map(|found| advise(&found, &holder));
    Some((pass.map(backward_create_graph::finding).or_else(by_rule).or_else(collected)?, None))
}

/// Calls such as `average.mul_(0.9).add_(x)` on the holder.
fn in_place_updates<'a, 'q>(run: &Run<'a>, holder: &Holder<'q>) -> Vec<Match<'a, 'q>> {
    let tensors =
        run.code.every(Kind::Call).filter(|call| call.name().ends_with('_')).filter_map(Node::receiver);
    let updates = tensors.filter_map(|place| {
        let (site, value) = graph_kept::update_of(place).filter(|(site, _)| !site.gradients_are_off())?;
        let agreement = place
            .aliases()
            .iter()
            .map(|path| holder.agreement(path, holder.stops.len() - 1))
            .max()
            .filter(|score| *score > 0)?;
        let store = Store { site, how: How::Set, place, step: None, value };
        Some(Match { score: agreement + run.evidence(site, value), ..Match::new(store, false) })
    });
    updates.collect()
}

/// Whether the store adds to what earlier steps left, rather than replacing it.
fn carries(found: &Match<'_, '_>, holder: &Holder<'_>) -> bool {
    let store = &found.store;
    let many = holder.stops.iter().any(|stop| stop.hop == Hop::Item);
    let cut = narrowed(store.value, &found.rest).0.ends_history();
    !cut && (store.how != How::Set
        || many
        || store.site.is(Kind::Call)
        || store.site.is(Kind::AugAssign)
        || is_fed_back(store))
}

fn is_fed_back(store: &Store<'_>) -> bool {
    let Some(target) = store.target().filter(|target| target.is_written()) else { return false };
    let read_back =
        |node: &Node| node.is_call(&["get"]) && node.outermost().text() == target.outermost().text();
    !target.feedback().is_empty() || store.value.walk().any(|node| read_back(&node))
}

/// Whether the carried value is an input of the model, as a recurrent state is.
fn is_state(store: &Store<'_>) -> bool {
    let Some(target) = store.target().filter(|target| target.is_written() && store.site.is(Kind::Assign))
    else {
        return false;
    };
    let may_be_model = |call: Node| {
        let called = call.callee().filter(|callee| callee.is(Kind::Name) || callee.is_own_attribute());
        call.is_forward_pass()
            || called.is_some_and(|callee| callee.dotted().is_none()) && call.targets().is_empty()
    };
    let into_model = |read: &Node| read.ancestors().take_while(|node| !node.is_statement()).any(may_be_model);
    let feedback = target.feedback();
    let unpacked = target.given().is_some_and(|from| !from.parts.is_empty());
    !feedback.is_empty() && (unpacked || feedback.iter().any(into_model) || needs_gradient_now(store))
}

/// Whether this step's backward pass goes through the new value.
fn needs_gradient_now(store: &Store<'_>) -> bool {
    let same_call = |read: &Node| {
        read.scope() == store.site.scope() && !read.excludes(store.site) && !store.site.contains(*read)
    };
    let reads = store.place.outermost().reads().into_iter().filter(same_call);
    let passes = |node: Node| !node.ends_history() || node.name() == "backward";
    reads
        .flat_map(|read| read.consequences(passes))
        .any(|node| node.is_backward() || node.is(Kind::Return) && node.scope().name() == "forward")
}

fn advise<'a>(found: &Match<'a, '_>, holder: &Holder<'_>) -> Finding<'a> {
    let store = &found.store;
    let is_sum = store.site.is(Kind::AugAssign) || store.site.is(Kind::Call) || !is_state(store);
    if !is_sum {
        let pair = found.rest.first().is_some_and(|stop| matches!(stop.hop, Hop::Index(_) | Hop::Item));
        return state_not_detached::finding(
            store.place,
            pair || holder.stops.iter().all(|stop| stop.type_name.is_empty())
                && state_not_detached::is_pair(store.place),
        );
    }
    let how = if is_fed_back(store) { How::Set } else { store.how };
    let mut finding = graph_kept::finding(store.site, store.place, how, None);
    if store.place == store.site {
        finding.advice =
            "detach each value that this collects, or compute them under `torch.no_grad()`".into();
    }
    if !found.indirect && store.place.outermost().reads().iter().any(|read| is_backpropagated(*read)) {
        finding.advice = format!(
            "{} keeps every step's activations until its own backward pass: call `backward()` on each step's loss, which adds up the same gradients",
            store.place.outermost().quoted()
        );
        return finding;
    }
    finding.fix = cut(found, holder).map(|mut edits| {
        edits.extend(siblings(store));
        Fix::unsure(edits)
    });
    finding
}

fn is_backpropagated(read: Node<'_>) -> bool {
    let passes = |node: Node| !node.is(Kind::Return) && (!node.ends_history() || node.name() == "backward");
    read.consequences(passes).into_iter().any(Node::is_backward)
}

/// Detaches the tensors in the stored value.
fn cut(found: &Match<'_, '_>, holder: &Holder<'_>) -> Option<Vec<Edit>> {
    let store = &found.store;
    if found.indirect {
        let edits: Vec<_> =
            store.site.arguments().filter(|value| value.carries_graph()).map(detached).collect();
        return (!edits.is_empty()).then_some(edits);
    }
    let (value, rest) = narrowed(store.value, &found.rest);
    let others = graph_kept::items(store.value)
        .into_iter()
        .filter(|item| !item.contains(value) && !value.contains(*item));
    let mut edits: Vec<_> =
        others.filter(|item| graph_kept::is_tensor(*item) && item.carries_graph()).map(detached).collect();
    let merges_dict =
        store.how == How::Merge && store.step == Some(Step::Item) && store.site.name() == "update";
    let spread = value.children().find(|part| part.is(Kind::Starred)).and_then(Node::value);
    let each_of = |value: Node, template: &str| {
        let (torch, mut edits) = value.importing("torch")?;
        let item = format!("v.detach() if {torch}.is_tensor(v) else v");
        edits.push(value.replaced(template.replace("ITEM", &item).replace("WHOLE", value.text())));
        Some(edits)
    };
    let each = |template: &str| each_of(value, template);
    // Rebuilding a named tuple or a model's output as a plain one would lose its fields.
    let is_plain =
        |name: &str| [name, ""].contains(&holder.stops[holder.stops.len().saturating_sub(2)].type_name);
    edits.extend(match rest.iter().map(|stop| stop.hop).collect::<Vec<_>>()[..] {
        [_] if let Some(arguments) = spread => each_of(arguments, "(ITEM for v in WHOLE)")?,
        [Hop::Key(_)] if is_plain("dict") => each("{k: ITEM for k, v in WHOLE.items()}")?,
        [] if merges_dict => each("{k: ITEM for k, v in WHOLE.items()}")?,
        [] if store.how == How::Merge
            && matches!(value.kind(), Kind::List | Kind::Comprehension | Kind::Generator) =>
        {
            value.all(Role::Value).map(detached).collect()
        }
        [] if store.how == How::Merge => each("[ITEM for v in WHOLE]")?,
        [] => graph_kept::cut(value),
        [Hop::Index(_)] if is_plain("tuple") => each("tuple(ITEM for v in WHOLE)")?,
        [Hop::Item] if is_plain("list") => each("[ITEM for v in WHOLE]")?,
        _ => return None,
    });
    Some(edits)
}

/// The same cut for the neighbouring statements that do the same: a mean beside a variance.
fn siblings(store: &Store<'_>) -> Vec<Edit> {
    let block = store.site.statement().parent();
    let found = Rule::GraphKept.find(store.site.code).into_iter();
    let beside = found.filter(|other| other.at != store.site && other.at.statement().parent() == block);
    beside.filter_map(|other| other.fix).flat_map(|fix| fix.edits).collect()
}
