//! Garbage that is kept by a reference cycle: which statement closes the loop.

use whyoom_evidence::{Link, Root};

use super::Question;
use super::holder::{Hop, hop, plain};
use super::storing::{Run, statement_at};
use crate::analysis::places::Step;
use crate::analysis::stores::Store;
use crate::analysis::torch::HOOK_REGISTRARS;
use crate::edit::{Edit, Fix};
use crate::rules::{Finding, backward_create_graph, exception_kept, output_on_ctx};
use crate::syntax::{Kind, Node, Role};

pub(super) fn culprit<'a>(run: &Run<'a>, question: &Question<'_>) -> Option<Finding<'a>> {
    let Root::Cycle { name, around, defined_at } = &question.holder.root else {
        return super::retained::culprit(run, question);
    };
    let hops: Vec<_> = around.iter().map(hop).collect();
    let defined = defined_at.as_ref().and_then(|(file, line)| statement_at(run.code, file, *line));
    let through_graph = around.contains(&Link::Graph)
        || name.ends_with("Backward")
        || hops.contains(&Hop::Attribute("grad_fn"));
    if through_graph && let Some(finding) = in_autograd(run, plain(name), &hops) {
        return Some(finding);
    }
    let through_traceback = hops
        .iter()
        .any(|hop| matches!(hop, Hop::Attribute("__traceback__") | Hop::Variable { function: Some(_), .. }));
    let caught = || caught_exception(run, &hops, defined).filter(|_| through_traceback);
    caught()
        .or_else(|| own_hook(run, &hops))
        .or_else(|| recursive_function(run, plain(name), &hops, defined))
        .or_else(|| back_reference(run, plain(name), &hops))
}

fn in_autograd<'a>(run: &Run<'a>, name: &str, hops: &[Hop<'_>]) -> Option<Finding<'a>> {
    let in_function = |node: &Node| node.class().is_some_and(Node::is_autograd_function);
    let on_loop = |node: &Node| hops.contains(&Hop::Attribute(node.name()));
    let attributes = run
        .code
        .every(Kind::Attribute)
        .filter(|node| node.is_written() && on_loop(node) && in_function(node));
    let is_named =
        |node: &Node| node.class().is_some_and(|class| name.strip_suffix("Backward") == Some(class.name()));
    let stored = attributes.filter(|node| output_on_ctx::is_on_ctx(*node)).min_by_key(|node| !is_named(node));
    let pass =
        || backward_create_graph::passes(run.code).into_iter().next().map(backward_create_graph::finding);
    stored.map(output_on_ctx::finding).or_else(pass)
}

/// An exception that is saved where its own traceback can reach it.
fn caught_exception<'a>(run: &Run<'a>, hops: &[Hop<'_>], defined: Option<Node<'a>>) -> Option<Finding<'a>> {
    let stores =
        run.code.stores().filter_map(|store| Some((exception_kept::exception_in(store.value)?, store)));
    let score = |(_, store): &(Node<'a>, Store<'a>)| {
        let name = store.place.outermost().name();
        let on_loop = hops
            .iter()
            .any(|hop| matches!(*hop, Hop::Variable { name: n, .. } | Hop::Attribute(n) if n == name));
        (!on_loop, !defined.is_some_and(|def| def.contains(store.site)))
    };
    let (error, store) = stores.min_by_key(score)?;
    let mut finding = exception_kept::finding(&store, error);
    finding.label = "the exception is saved here, and its traceback refers back to this frame";
    Some(finding)
}

/// A hook that refers to the module or tensor on which it is registered.
fn own_hook<'a>(run: &Run<'a>, hops: &[Hop<'_>]) -> Option<Finding<'a>> {
    hops.iter().find(|hop| hop.is_hook_table())?;
    let hook = |call: Node<'a>| call.arguments().next();
    let closes_loop = |call: &Node<'a>| {
        let names =
            |def: &Node| hops.iter().filter_map(|hop| hop.name()).any(|name| def.find(name).next().is_some());
        hook(*call).is_some_and(|hook| captures_self(hook) || hook.functions().iter().any(names))
    };
    let call = run.code.calls(HOOK_REGISTRARS).into_iter().find(closes_loop)?;
    let advice = "the hook refers to the object that holds it: remove it with its handle, or refer to the object through `weakref`";
    let fix = hook(call).filter(|hook| captures_self(*hook)).and_then(weakened).map(Fix::unsure);
    Some(Finding::of_run(call, "this hook closes the cycle", advice.into(), fix))
}

/// An inner function that refers to itself, or to another that refers to it.
fn recursive_function<'a>(
    run: &Run<'a>,
    name: &str,
    hops: &[Hop<'_>],
    defined: Option<Node<'a>>,
) -> Option<Finding<'a>> {
    let closed: Vec<_> = hops
        .iter()
        .filter_map(|hop| if let Hop::Variable { name, function: None } = hop { Some(*name) } else { None })
        .collect();
    let inner = closed.iter().chain([&name]).flat_map(|name| run.code.named(Kind::Def, name));
    let inner = inner.filter(|def| def.scope().is(Kind::Def) && closed.contains(&def.name()));
    let function = inner.min_by_key(|def| (Some(*def) != defined, !run.allocates_in(def.scope())))?;
    let (outer, name) = (function.scope(), function.name());
    let is_called = |read: &Node| read.role() == Role::Callee;
    let uses = |statement: &Node| {
        !statement.is(Kind::Def) && closed.iter().any(|name| statement.find(name).next().is_some())
    };
    let last = outer
        .all(Role::Body)
        .filter(uses)
        .last()
        .filter(|_| function.parent() == Some(outer) && function.reads().iter().all(is_called));
    Some(Finding::of_run(
        function,
        "this function refers to itself, and to everything that it closes over",
        format!(
            "`del {name}` after its last call, or move it out of `{}` and pass it what it needs",
            outer.name()
        ),
        last.and_then(|last| last.finished_with(&format!("del {name}"))).map(Fix::unsure),
    ))
}

/// The attribute that points back: to a parent, an owner, or the object's own method.
fn back_reference<'a>(run: &Run<'a>, name: &str, hops: &[Hop<'_>]) -> Option<Finding<'a>> {
    let on_loop = |store: &Store| {
        let mut steps = store.place.path().steps.into_iter().chain(store.step).rev();
        let named = steps.find_map(|step| {
            if let Step::Attribute(name) | Step::Key(name) = step { Some(name) } else { None }
        });
        named.is_some_and(|name| hops.contains(&Hop::Attribute(name)) || hops.contains(&Hop::Key(name)))
    };
    let stores = run.code.stores().filter(|store| !store.value.is_blank() && on_loop(store));
    let score = |store: &Store<'a>| {
        let is_self = store.value.identities().iter().any(|node| node.is_self());
        let points_up =
            ["parent", "owner", "prev", "root"].iter().any(|word| store.place.name().contains(word));
        let of_class =
            store.site.class().is_some_and(|class| class.family().iter().any(|class| class.name() == name));
        let made_here = store.value.is(Kind::Call) && weakened(store.value).is_none();
        std::cmp::Reverse((
            captures_self(store.value),
            !made_here,
            points_up,
            is_self,
            store.step.is_none(),
            of_class,
        ))
    };
    let store = stores.min_by_key(score)?;
    let advice = match captures_self(store.value) {
        true => format!(
            "{} refers back to `self`: call the method directly, or hold `self` through `weakref`",
            store.value.quoted()
        ),
        false => format!(
            "make {} a weak reference (`weakref.proxy`), or clear it when the object is done with",
            store.place.quoted()
        ),
    };
    let fix = weakened(store.value).map(Fix::unsure);
    Some(Finding::of_run(store.site, "this reference closes the cycle", advice, fix))
}

/// Whether this is a bound method of `self`, or a function that closes over it.
fn captures_self(value: Node<'_>) -> bool {
    let is_method = |node: Node| {
        node.is_own_attribute()
            && node.role() != Role::Callee
            && node.class().is_some_and(|class| class.method(node.name()).is_some())
    };
    let closes = |def: &Node| {
        (def.is(Kind::Lambda) || def.scope().is(Kind::Def)) && def.walk().any(|node| node.is_self())
    };
    value.walk().any(|node| is_method(node) || node.is(Kind::Lambda) && closes(&node))
        || value.definition().as_ref().is_some_and(closes)
}

fn weakened(value: Node<'_>) -> Option<Vec<Edit>> {
    let (weakref, mut edits) = value.importing("weakref")?;
    let proxy = |object: &str| format!("{weakref}.proxy({object})");
    if captures_self(value) {
        for node in value.walk() {
            if node.is(Kind::Lambda) {
                let object = node.walk().find(|inner| inner.is_self())?.name();
                edits.push(node.replaced(format!("(lambda {object}: {})({})", node.text(), proxy(object))));
            } else if node.is_own_attribute()
                && node.scope() == value.scope()
                && node.class()?.method(node.name()).is_some()
            {
                let object = node.value()?.name();
                edits.push(node.replaced(format!(
                    "type({object}).{}.__get__({})",
                    node.name(),
                    proxy(object)
                )));
            }
        }
        return (!value.is(Kind::Name)).then_some(edits);
    }
    let may_be_none = value.identities().iter().any(|node| node.text() == "None");
    let (text, weak) = (value.text(), proxy(value.text()));
    edits.push(value.replaced(if may_be_none {
        format!("None if {text} is None else {weak}")
    } else {
        weak
    }));
    matches!(value.kind(), Kind::Name | Kind::Attribute).then_some(edits)
}
