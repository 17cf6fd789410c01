//! Garbage that is kept by a reference cycle: which statement closes the loop.

use whyoom_evidence::{Link, Root};
use whyoom_knowledge::api::HOOK_REGISTRARS;
use whyoom_rules::Rule;
use whyoom_rules::rules::hook_cycle::hooked_tensor;
use whyoom_rules::rules::{exception_kept, output_on_ctx};
use whyoom_source::{Edit, Kind, Node, Role, Step, Store};

use crate::advice::{Advice, Culprit};
use crate::holder::{Holder, Reference, plain};
use crate::seen::Seen;
use crate::shortlist::Shortlist;
use crate::{retained, symptoms};

/// Parts of the names that an attribute pointing back to an owner usually has.
const BACK_REFERENCES: &[&str] = &["parent", "owner", "prev", "root"];

pub(crate) fn culprit<'a>(seen: &Seen<'a>, holder: &Holder<'a>) -> Option<Culprit<'a>> {
    let Root::Cycle { name, around: links, defined_at } = &holder.path.root else {
        return retained::objects(seen, holder);
    };
    let around: Vec<_> = links.iter().map(Reference::of).collect();
    let defined = defined_at.as_ref().and_then(|(file, line)| seen.project.statement_at(file, *line));
    let through_graph = links.contains(&Link::Graph)
        || name.ends_with("Backward")
        || around.contains(&Reference::Attribute("grad_fn"));
    if through_graph && let Some(finding) = in_autograd(seen, plain(name), &around) {
        return Some(finding);
    }
    let through_traceback = around
        .iter()
        .any(|via| matches!(via, Reference::Attribute("__traceback__") | Reference::Variable(_)));
    let caught = || caught_exception(seen, &around, defined).filter(|_| through_traceback);
    caught()
        .or_else(|| own_hook(seen, plain(name), &around))
        .or_else(|| recursive_function(seen, plain(name), &around, defined))
        .or_else(|| back_reference(seen, plain(name), &around))
        .or_else(|| own_namespace(seen, plain(name)))
        .or_else(|| own_frame(seen, plain(name)))
}

/// `frame = inspect.currentframe()`, in the function that the cycle is named after.
fn own_frame<'a>(seen: &Seen<'a>, name: &str) -> Option<Culprit<'a>> {
    let calls = seen.project.calls_of(&["currentframe", "_getframe"]).into_iter();
    let is_own =
        |call: &Node| call.scope().name() == name && call.arguments().all(|depth| depth.text() == "0");
    let statement = calls.filter(is_own).find_map(|call| call.under(Kind::Assign, Role::Value))?;
    let variable = statement.child(Role::Target).filter(|it| it.is(Kind::Name))?;
    let last = statement.onwards().filter(|later| later.find(variable.name()).next().is_some()).last()?;
    // Other uses, as of its variables or of all the frames around it, refer to it again.
    let only_looks = |read: &Node| {
        let field = read.under(Kind::Attribute, Role::Value).map_or("", Node::name);
        read.scope() == variable.scope()
            && !last.precedes(*read)
            && ["f_back", "f_code", "f_lineno"].contains(&field)
    };
    let leaves_early =
        statement.onwards().take_while(|it| *it < last).flat_map(Node::walk).any(|it| it.is(Kind::Return));
    let is_done = variable.reads().iter().all(only_looks) && !leaves_early;
    let edits = last.finished_with(&format!("del {}", variable.name())).filter(|_| is_done);
    Some(Culprit::new(statement, Advice::DeleteFrame { variable: variable.name().into() }, edits))
}

fn in_autograd<'a>(seen: &Seen<'a>, name: &str, around: &[Reference<'_>]) -> Option<Culprit<'a>> {
    let in_function = |node: &Node| node.class().is_some_and(Node::is_autograd_function);
    let on_loop = |node: &Node| around.contains(&Reference::Attribute(node.name()));
    let attributes = seen
        .project
        .every(Kind::Attribute)
        .filter(|node| node.is_written() && on_loop(node) && in_function(node));
    let is_named =
        |node: &Node| node.class().is_some_and(|class| name.strip_suffix("Backward") == Some(class.name()));
    let stored =
        Shortlist::of(attributes.filter(|node| output_on_ctx::is_on_ctx(*node))).prefer(is_named).any();
    let on_ctx = stored.map(|node| Culprit::of_rule(output_on_ctx::finding(node), Advice::SaveForBackward));
    on_ctx.or_else(|| symptoms::grad_cycle(seen)).or_else(|| symptoms::pack_hook(seen))
}

/// An exception that is saved where its own traceback can reach it.
fn caught_exception<'a>(
    seen: &Seen<'a>,
    around: &[Reference<'_>],
    defined: Option<Node<'a>>,
) -> Option<Culprit<'a>> {
    let stores =
        seen.project.stores().filter_map(|store| Some((exception_kept::exception_in(store.value)?, store)));
    let is_around =
        |store: &Store| around.iter().any(|via| via.name() == Some(store.place.outermost().name()));
    let in_frame = |store: &Store<'a>| defined.is_some_and(|def| def.contains(store.site));
    let (error, store) = Shortlist::of(stores.filter(|(_, store)| is_around(store) || in_frame(store)))
        .prefer(|(_, store)| is_around(store))
        .prefer(|(_, store)| in_frame(store))
        .prefer(|(_, store)| seen.allocates_in(store.site.scope()))
        .sole()?;
    Some(Culprit::of_rule(
        exception_kept::finding(&store, error),
        Advice::DropTraceback { closes_cycle: true },
    ))
}

/// A hook that refers to the module or tensor on which it is registered.
fn own_hook<'a>(seen: &Seen<'a>, name: &str, around: &[Reference<'_>]) -> Option<Culprit<'a>> {
    let table = around.iter().find(|via| via.is_hook_table())?.name()?;
    let hook = |call: Node<'a>| call.arguments().next();
    let closes_loop = |call: &Node<'a>| {
        let names = |def: &Node| {
            around.iter().filter_map(|via| via.name()).any(|name| def.find(name).next().is_some())
        };
        hook(*call).is_some_and(|hook| captures_self(hook) || hook.functions().iter().any(names))
    };
    let fills_table = |call: &Node| {
        ["forward", "_pre_"].iter().all(|kind| call.name().contains(kind) == table.contains(kind))
    };
    let call = Shortlist::of(seen.project.calls(HOOK_REGISTRARS).into_iter().filter(closes_loop))
        .prefer(fills_table)
        .prefer(|call| hook(*call).is_some_and(|hook| hook.functions().iter().any(|def| def.name() == name)))
        .any()?;
    let fix = hook(call).filter(|hook| captures_self(*hook)).and_then(weakened);
    Some(Culprit::new(call, Advice::WeakenHook, fix.or_else(|| with_detached_tensor(call))))
}

/// Gives a tensor's hook the values alone, as a default argument, in place of the tensor that it closes over.
fn with_detached_tensor(call: Node<'_>) -> Option<Vec<Edit>> {
    let tensor = hooked_tensor(call)?;
    let [hook] = call.positional(0)?.functions()[..] else { return None };
    let [gradient] = hook.all(Role::Parameter).collect::<Vec<_>>()[..] else { return None };
    let [binding] = tensor.reaching()[..] else { return None };
    let needs_history = |read: Node| {
        let field = read.under(Kind::Attribute, Role::Value).map_or("", Node::name);
        ["grad", "grad_fn", "requires_grad", "is_leaf"].contains(&field)
    };
    // A default is bound where the hook is defined, and a closure's variable when the hook runs.
    let is_settled = binding.precedes(hook) && tensor.bindings().iter().all(|it| it.precedes(hook));
    let name = tensor.name();
    (is_settled
        && hook.scope() == call.scope()
        && hook.find(name).next().is_some()
        && !hook.find(name).any(needs_history)
        && !gradient.text().starts_with('*')
        && !call.project.mentions("create_graph"))
    .then(|| vec![gradient.replaced(format!("{}, {name}={name}.detach()", gradient.text()))])
}

/// An inner function that refers to itself, or to another that refers to it.
fn recursive_function<'a>(
    seen: &Seen<'a>,
    name: &str,
    around: &[Reference<'_>],
    defined: Option<Node<'a>>,
) -> Option<Culprit<'a>> {
    let closed: Vec<_> = around
        .iter()
        .filter_map(|via| if let Reference::Closure(name) = via { Some(*name) } else { None })
        .collect();
    let inner = closed.iter().chain([&name]).flat_map(|name| seen.project.named(Kind::Def, name));
    let inner = inner.filter(|def| def.scope().is(Kind::Def) && closed.contains(&def.name()));
    // Of functions that refer to each other, deleting any one opens the cycle.
    let function = Shortlist::of(inner.filter(|def| def.scope().may_run()))
        .prefer(|def| Some(*def) == defined)
        .prefer(|def| seen.allocates_in(def.scope()))
        .any()?;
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
    Some(Culprit::new(
        function,
        Advice::DeleteRecursiveFunction { function: name.into(), outer: outer.name().into() },
        last.and_then(|last| last.finished_with(&format!("del {name}"))),
    ))
}

/// The attribute that points back: to a parent, an owner, or the object's own method.
fn back_reference<'a>(seen: &Seen<'a>, name: &str, around: &[Reference<'_>]) -> Option<Culprit<'a>> {
    let on_loop = |store: &Store| {
        let mut steps = store.place.path().steps.into_iter().chain(store.step).rev();
        let named = steps.find_map(|step| {
            if let Step::Attribute(name) | Step::Key(name) = step { Some(name) } else { None }
        });
        named.is_some_and(|name| {
            around.contains(&Reference::Attribute(name)) || around.contains(&Reference::Key(name))
        })
    };
    let stores = seen.project.stores().filter(|store| !store.value.is_blank() && on_loop(store));
    let stores = Shortlist::of(stores)
        .prefer(|store| captures_self(store.value))
        // An object that is made here is owned, and would not survive a weak reference.
        .prefer(|store| !store.value.is(Kind::Call))
        .prefer(|store| BACK_REFERENCES.iter().any(|word| store.place.name().contains(word)))
        .prefer(|store| store.value.identities().iter().any(|node| node.is_self()))
        .prefer(|store| store.step.is_none())
        .prefer(|store| {
            store.site.class().is_some_and(|class| class.related_classes().iter().any(|it| it.name() == name))
        })
        .prefer(|store| seen.is_stepped(store.site))
        .into_vec();
    // Where two objects are given each other in one place, the second closes the loop. Which owns the other is not known.
    if let [first, second] = &stores[..]
        && first.site.scope() == second.site.scope()
        && first.place.value().is_some_and(|it| it.text() == second.value.text())
    {
        return Some(Culprit::new(
            second.site,
            Advice::WeakenReference { reference: second.target()?.excerpt() },
            None,
        ));
    }
    let store = Shortlist::of(stores).sole()?;
    let advice = match captures_self(store.value) {
        true => Advice::AvoidCapturingSelf { value: store.value.excerpt() },
        false => Advice::WeakenReference { reference: store.place.excerpt() },
    };
    let edits =
        weakened(store.value).filter(|_| !is_only_kept_by_its_parts(store.value) && !is_chain(&store));
    Some(Culprit::new(store.site, advice, edits))
}

/// Whether one line makes both the object and the earlier one that it refers to, as in `last = Frame(x, last)`. The
/// program may then keep only the newest, and reach the others by this very reference.
fn is_chain(store: &Store<'_>) -> bool {
    let earlier = store.value.identities();
    let owners = store.place.value().map(Node::identities).unwrap_or_default();
    let is_given_one =
        |call: &Node<'_>| call.arguments().any(|it| !it.is(Kind::Constant) && earlier.contains(&it));
    earlier.iter().filter(|it| it.is(Kind::Call)).any(|call| is_given_one(call) || owners.contains(call))
}

/// Whether the program makes such an object only to take a part of it, as in `Batch(x).scores`. It would be gone
/// before the part is used.
fn is_only_kept_by_its_parts(owner: Node<'_>) -> bool {
    let classes = owner.identities().into_iter().filter(|it| it.is_self()).filter_map(Node::class);
    let mut made = classes.flat_map(|class| class.project.calls_of(&[class.name()]));
    made.any(|call| call.under(Kind::Attribute, Role::Value).is_some_and(|part| part.role() != Role::Callee))
}

/// A hook on a graph node that closes over the node's own tensor. Only native code has the table of such hooks.
pub(crate) fn node_hook<'a>(seen: &Seen<'a>, holder: &Holder<'a>) -> Option<Culprit<'a>> {
    let variable = holder.objects.iter().find(|it| matches!(it.via, Reference::Closure(_)))?.via.name()?;
    let calls = Rule::HookCycle.find(seen.project).into_iter().map(|finding| finding.at);
    let call =
        Shortlist::of(calls.filter(|call| hooked_tensor(*call).is_some_and(|it| it.name() == variable)))
            .sole()?;
    Some(Culprit::new(call, Advice::WeakenHook, with_detached_tensor(call)))
}

/// `self.__dict__ = self`, which lets a dict's items be read as attributes.
fn own_namespace<'a>(seen: &Seen<'a>, name: &str) -> Option<Culprit<'a>> {
    let mut writes = seen.project.named(Kind::Attribute, "__dict__").filter(|it| it.is_own_attribute());
    let write = writes.find(|it| {
        it.given().is_some_and(|from| from.node.is_self())
            && it.class().is_some_and(|class| class.related_classes().iter().any(|it| it.name() == name))
    })?;
    Some(Culprit::new(write.statement(), Advice::ItemsAsAttributes, items_as_attributes(write)))
}

/// Methods that do the same for a plain `dict`, in a program that never takes an attribute for one of its methods' names.
fn items_as_attributes(write: Node<'_>) -> Option<Vec<Edit>> {
    const METHODS: &str = "def __getattr__(self, name):\n\ttry:\n\t\treturn self[name]\n\texcept KeyError:\n\t\t\
                           raise AttributeError(name) from None\n\n__setattr__ = dict.__setitem__\n\
                           __delattr__ = dict.__delitem__\n\n";
    let (class, project) = (write.class()?, write.project);
    let members = || class.related_classes().into_iter().flat_map(|it| it.all(Role::Body));
    let is_plain = |member: Node| {
        member.is(Kind::Effect) || member.is(Kind::Def) && member.text().starts_with("def __init__")
    };
    // An item comes before a method of the same name now, and would come after it.
    let may_be_item = |name: &str| {
        let is_field =
            |it: Node| it.role() != Role::Callee && it.value().is_some_and(|it| it.dotted().is_none());
        project.named(Kind::Attribute, name).any(is_field)
    };
    let is_alike = class.all(Role::Argument).map(Node::text).eq(["dict"])
        && members().all(is_plain)
        && project.named(Kind::Attribute, "__dict__").all(|it| it == write || !it.may_run())
        && project
            .calls(&["vars"])
            .iter()
            .all(|call| !call.arguments().any(|it| it.classes().contains(&class)))
        && !["items", "keys", "values", "update", "copy", "get", "pop", "clear"].into_iter().any(may_be_item);
    let added = write.function()?.preceded_by(METHODS).filter(|_| is_alike)?;
    Some(vec![write.statement().removed(), added])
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
    if value.is_call(&["MethodType"]) {
        edits.push(value.positional(1)?.wrapped(&format!("{weakref}.proxy")));
        // Only a method that is kept on its own object is sure not to outlive it.
        let owner = value.statement().child(Role::Target)?.value()?;
        // A proxy cannot be hashed, and a copy of the owner would not be the copied method's.
        let [function] = value.positional(0)?.functions()[..] else { return None };
        let only_attributes = (function.child(Role::Parameter)?.reads().iter())
            .all(|read| read.under(Kind::Attribute, Role::Value).is_some());
        let is_copied = value
            .project
            .calls(&["deepcopy"])
            .iter()
            .any(|copy| !copy.precedes(value) || copy.scope() != value.scope());
        return (owner.text() == value.positional(1)?.text() && only_attributes && !is_copied)
            .then_some(edits);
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
