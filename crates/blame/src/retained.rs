//! Holders that keep ever more objects, or views of them.

use whyoom_evidence::HolderPath;
use whyoom_knowledge::api;
use whyoom_rules::rules::{exception_kept, hook_in_loop, slice_kept};
use whyoom_source::{How, Kind, Node};

use crate::advice::{Advice, Culprit};
use crate::holder::{Holder, Object, Reference};
use crate::matching::{self, Match};
use crate::seen::Seen;
use crate::shortlist::Shortlist;
use crate::values::narrowed;
use crate::{containers, library, records, tasks, uses};

pub(crate) fn objects<'a>(seen: &Seen<'a>, holder: &Holder<'a>) -> Option<Culprit<'a>> {
    culprit(seen, holder, advise)
}

pub(crate) fn views<'a>(
    seen: &Seen<'a>,
    holder: &Holder<'a>,
    siblings: &'a [HolderPath],
) -> Option<Culprit<'a>> {
    culprit(seen, holder, |found| {
        if found.indirect { advise(found) } else { views_side_by_side(seen, found, siblings) }
    })
}

/// `of_store` is for a plain store, which no library, task or registry makes.
fn culprit<'a>(
    seen: &Seen<'a>,
    holder: &Holder<'a>,
    of_store: impl FnOnce(&Match<'a, '_>) -> Culprit<'a>,
) -> Option<Culprit<'a>> {
    if let Some(culprit) = library::culprit(seen, holder) {
        return Some(culprit);
    }
    let found = matching::find(seen, holder);
    if found.as_ref().is_none_or(|found| found.indirect)
        && let Some(culprit) = tasks::unfinished(seen, holder)
    {
        return Some(culprit);
    }
    let found = found?;
    if let Some(registration) = repeated_hook(found.store.site) {
        return Some(Culprit::of_rule(hook_in_loop::finding(registration), Advice::RemoveHook));
    }
    let culprit = registration(seen, &found).unwrap_or_else(|| of_store(&found));
    let is_plain = culprit.edits.is_none() && matches!(culprit.advice, Advice::KeepLess { .. });
    let caller = is_plain.then(|| series_caller(seen, &found)).flatten();
    Some(Culprit { at: caller.unwrap_or(culprit.at), ..culprit })
}

/// A logger that keeps a series under each name serves all its callers. The one that names this series is the line to change.
fn series_caller<'a>(seen: &Seen<'a>, found: &Match<'a, '_>) -> Option<Node<'a>> {
    let method = found.store.site.function().filter(|def| def.callers().len() > 1)?;
    let Reference::Key(series) = found.holder.objects[found.at.checked_sub(1)?].via else { return None };
    let names_it = |code: Node| {
        code.walk().any(|it| matches!(it.kind(), Kind::Text | Kind::Keyword) && it.name() == series)
    };
    seen.caller_of(method).filter(|call| names_it(*call) && !names_it(method))
}

fn advise<'a>(found: &Match<'a, '_>) -> Culprit<'a> {
    match exception_kept::exception_in(found.store.value) {
        Some(error) if found.rest().iter().any(is_traceback) => Culprit::of_rule(
            exception_kept::finding(&found.store, error),
            Advice::DropTraceback { closes_cycle: false },
        ),
        _ => records::advise(found).unwrap_or_else(|| containers::advise(found)),
    }
}

/// The registration that makes the hook around this statement run more often on every step.
fn repeated_hook(site: Node<'_>) -> Option<Node<'_>> {
    site.scope().registrations().into_iter().find(|call| hook_in_loop::piles_up(*call))
}

/// A registry that keeps the functions it is given does its job: the line that gives it a new one on every
/// step is the one to change.
fn registration<'a>(seen: &Seen<'a>, found: &Match<'a, '_>) -> Option<Culprit<'a>> {
    let value = Some(found.store.value).filter(|value| value.is(Kind::Name))?;
    let [parameter] = value.reaching()[..] else { return None };
    let callers = parameter.parent().filter(|_| parameter.is(Kind::Param))?.callers();
    let call = callers.into_iter().find(|call| seen.saw(*call))?;
    let is_new = |function: &Node| function.is(Kind::Lambda) || function.scope().is(Kind::Def);
    let given = parameter.argument_in(call).filter(|given| !given.is(Kind::Call))?;
    let function = given.functions().into_iter().find(is_new)?;
    Some(Culprit::new(call, containers::closures(found, function)?, None))
}

/// One statement may store several views, as in a tuple, and each keeps its base. A view of something lasting is left
/// alone, since it may be there to be written through.
fn views_side_by_side<'a>(seen: &Seen<'a>, found: &Match<'a, '_>, others: &'a [HolderPath]) -> Culprit<'a> {
    let (mut culprit, _) = view(found, found.holder);
    let shared = found.holder.path.links.get(..found.at);
    let is_of_result = |view: Node| {
        let base = view.viewed().and_then(Node::value).map(Node::identities).unwrap_or_default();
        base.iter().any(|it| it.is(Kind::Call) && !it.is_call(api::ALLOCATORS))
    };
    for path in others.iter().filter(|it| it.links.get(..found.at) == shared && it.links.len() > found.at) {
        let (other, value) = view(found, &Holder::new(seen.project, path, &[], &[]));
        if let Some(edits) = culprit.edits.as_mut().filter(|_| other.at == culprit.at && is_of_result(value))
        {
            let new: Vec<_> = other.edits.into_iter().flatten().filter(|it| !edits.contains(it)).collect();
            edits.extend(new);
        }
    }
    culprit
}

/// The culprit for one path of the holder, and the expression that gives its view.
fn view<'a>(found: &Match<'a, '_>, holder: &Holder<'a>) -> (Culprit<'a>, Node<'a>) {
    let (value, rest) = narrowed(found.store.value, &holder.objects[found.at + 1..]);
    let (value, rest) =
        result_of(value).filter(|_| !rest.is_empty()).map_or((value, rest), |result| narrowed(result, rest));
    let inner = sole_append(value, rest);
    let (site, (value, rest)) =
        inner.map_or((found.store.site, (value, rest)), |(call, item)| (call, narrowed(item, &rest[1..])));
    let is_none = |it: &Node| it.text() == "None";
    // Of `None if done else state[:, -1]`, only one branch can be copied.
    let branches = value.identities().into_iter().filter(|it| it.parent() == Some(value) && !is_none(it));
    let value = Shortlist::of(branches).sole().filter(|_| value.is(Kind::Choice)).unwrap_or(value);
    let is_base = |object: &Object| matches!(object.via, Reference::Attribute("base" | "_base"));
    // The holder's other views are of the same type.
    let kept = found.holder.objects.iter().take_while(|object| !is_base(object)).last();
    let is_array =
        kept.is_some_and(|it| it.type_name == "ndarray" || it.type_name.is_empty() && value.is_array());
    let mut culprit =
        Culprit::of_rule(slice_kept::finding(site, value, is_array), Advice::CopyView { is_array });
    let is_the_view = rest.iter().all(|object| is_base(object) || object.via == Reference::Hidden)
        && !value.is_adder_callback();
    // Rows of a batch are views of it, and of a copy of it: copying the batch is enough.
    let is_copied = found.store.how != How::Merge || value.viewed().is_some();
    culprit.edits =
        culprit.edits.filter(|_| is_the_view && is_copied && !value.identities().iter().any(is_none));
    (culprit, value)
}

/// Where the path goes on into the items of a local list: the one `append` that fills it, and what that is given.
fn sole_append<'a>(list: Node<'a>, rest: &[Object<'a>]) -> Option<(Node<'a>, Node<'a>)> {
    let is_local = list.is(Kind::Name) && list.owner().is(Kind::Def) && rest.first()?.via == Reference::Item;
    let [made] = list.bindings()[..] else { return None };
    let adder = Shortlist::of(list.reads().into_iter().filter(|read| uses::adds(*read))).sole()?;
    let call = adder.method_call().filter(|call| call.name() == "append")?;
    Some(call)
        .zip(call.positional(0))
        .filter(|_| is_local && made.given().is_some_and(|it| it.node.is_blank()))
}

/// What this call's function returns, if it has one result and no other caller.
fn result_of(call: Node<'_>) -> Option<Node<'_>> {
    let [function] = call.targets()[..] else { return None };
    let [result] = function.results(Kind::Return)[..] else { return None };
    (function.callers() == [call]).then_some(result)
}

fn is_traceback(object: &Object<'_>) -> bool {
    matches!(
        object.via,
        Reference::Attribute("__traceback__") | Reference::Variable(_) | Reference::Closure(_)
    ) || object.type_name == "traceback"
}
