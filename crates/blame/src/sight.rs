//! Whether the source shows every use of a container, so that what it does not show can be ruled out.

use whyoom_knowledge::api;
use whyoom_source::{File, Kind, Node, Role};

/// Functions that read all of an object's attributes without naming them.
const READS_ATTRIBUTES: &[&str] = &["vars", "asdict", "astuple"];
/// Functions that write out all of an object.
const SERIALISES: &[&str] = &["dump", "dumps", "save"];
/// Classes whose objects only carry what the program puts on them.
const NAMESPACES: &[&str] = &["local", "SimpleNamespace"];

/// Every place that reads the container; `None` if there may be others.
pub(crate) fn all_reads(container: Node<'_>) -> Option<Vec<Node<'_>>> {
    let (writes, reads) = writes_and_reads(container)?;
    writes.into_iter().all(is_made_here).then_some(reads)
}

/// Likewise for a function's variable that later names something else, as after `kept = torch.cat(kept)`.
pub(crate) fn reads_until_rebound(container: Node<'_>) -> Option<Vec<Node<'_>>> {
    let mut reads = reads_of_value(container).filter(|_| container.is(Kind::Name))?;
    let [made] = container.reaching()[..] else { return None };
    let is_plain =
        |it: &Node<'_>| it.scope() == made.scope() && it.under(Kind::AugAssign, Role::Target).is_none();
    reads.retain(|read| read.reaching().contains(&made));
    let is_sure =
        container.mentions().iter().all(is_plain) && reads.iter().all(|read| read.reaching() == [made]);
    (is_sure && is_made_here(made)).then_some(reads)
}

/// Likewise for a variable or attribute that is only ever replaced, so that other names for its value do not
/// matter.
pub(crate) fn reads_of_value(place: Node<'_>) -> Option<Vec<Node<'_>>> {
    writes_and_reads(place).map(|(_, reads)| reads)
}

fn writes_and_reads(container: Node<'_>) -> Option<(Vec<Node<'_>>, Vec<Node<'_>>)> {
    let project = container.project;
    let is_variable = container.is(Kind::Name) || container.imported_binding().is_some();
    let (mut writes, reads) = if is_variable || container.is_own_attribute() {
        (container.mentions(), container.reads())
    } else if container.is(Kind::Attribute) && container.value().is_some_and(is_namespace) {
        // The object may go by any name, so every attribute of that name counts.
        project.named(Kind::Attribute, container.name()).partition(|node| node.is_written())
    } else {
        return None;
    };
    writes.retain(|mention| mention.is_written());
    let mut reads = reads;
    if !is_variable {
        let in_classes = project.named(Kind::Name, container.name()).filter(|it| it.scope().is(Kind::Class));
        let is_ours = |name: &Node<'_>| !container.is_own_attribute() || is_related(container, name.scope());
        for name in in_classes.filter(is_ours) {
            if name.is_written() { writes.push(name) } else { reads.push(name) }
        }
    }
    let is_hidden =
        if is_variable { is_variable_reflected(container) } else { is_owner_reflected(container) };
    // A buffer is read by whatever saves its module.
    let by_name =
        project.calls(&["getattr", "hasattr", "register_buffer"]).into_iter().flat_map(Node::arguments);
    let by_name = by_name.filter(|name| name.is(Kind::Text));
    let is_in_sight = !writes.is_empty()
        && !is_hidden
        && !by_name.into_iter().any(|name| name.name() == container.name())
        // A cell that has yet to run may read anything.
        && !project.files.iter().any(File::is_cell);
    is_in_sight.then_some((writes, reads))
}

/// Whether no library has a use of its own for this object's attributes.
fn is_namespace(object: Node<'_>) -> bool {
    let classes = object.classes();
    let is_plain =
        !classes.is_empty() && !classes.iter().any(|class| class.inherits(|base| base != "object"));
    is_plain
        || object.definition().is_some()
        || object.identities().iter().any(|made| made.is_call(NAMESPACES))
}

/// Whether this binding is given a new container, and is its only name.
fn is_made_here(write: Node<'_>) -> bool {
    let is_new = |value: Node| {
        value.is_blank()
            || value.makes_list() && write.statement().is(Kind::AugAssign)
            || matches!(value.kind(), Kind::Dict | Kind::List | Kind::Comprehension)
    };
    if write.is(Kind::Param) {
        let is_passed = |def: Node<'_>| def.callers().iter().any(|call| write.argument_in(*call).is_some());
        return write.value().is_some_and(|default| is_new(default) && !default.is(Kind::Constant))
            && !write.parent().is_some_and(is_passed);
    }
    write.given().is_some_and(|from| is_new(from.node)) && write.statement().all(Role::Target).count() == 1
}

fn is_related<'a>(attribute: Node<'a>, class: Node<'a>) -> bool {
    attribute.class().is_some_and(|own| own.related_classes().contains(&class))
}

/// The objects whose attributes are all read at once.
fn reflected<'a>(near: Node<'a>) -> impl Iterator<Item = Node<'a>> {
    let of_calls = near.project.calls(READS_ATTRIBUTES).into_iter().filter_map(|call| call.positional(0));
    // `self.__dict__.update(options)` reads none.
    let reads = |table: &Node| table.method_call().is_none_or(|call| call.name() != "update");
    let of_dicts = near.project.named(Kind::Attribute, "__dict__").filter(reads).filter_map(Node::value);
    of_calls.chain(of_dicts).filter(|object| object.may_run())
}

pub(crate) fn is_variable_reflected<'a>(variable: Node<'a>) -> bool {
    let binding = variable.imported_binding().or(variable.resolved()).unwrap_or(variable);
    let is_global = binding.owner().is(Kind::Module);
    let lists_it = |call: &Node<'_>| match call.name() {
        "globals" => is_global && call.module() == binding.module(),
        _ => binding.owner().contains(*call) && (!is_global || call.scope().is(Kind::Module)),
    };
    let calls = variable.project.calls(&["locals", "globals", "vars"]);
    // A script may list its settings before it binds the variable.
    let is_earlier = |call: Node<'a>| {
        let statement = call.statement();
        statement.parent() == Some(binding.owner())
            && statement.child(Role::Body).is_none()
            && (call.method_call().is_some() || call.under(Kind::Subscript, Role::Value).is_some())
            && !call.ancestors().any(|it| matches!(it.kind(), Kind::Lambda | Kind::Generator))
            && binding.bindings().iter().all(|it| it.scope() == binding.owner() && statement.precedes(*it))
    };
    calls
        .iter()
        .filter(|call| call.may_run() && call.arguments().next().is_none() && !is_earlier(**call))
        .any(lists_it)
        || is_global && reflected(variable).any(|module| module.dotted().is_some())
}

fn is_owner_reflected<'a>(attribute: Node<'a>) -> bool {
    let Some(owner) = attribute.value() else { return true };
    let is_owner = |object: Node<'a>| match attribute.is_own_attribute() {
        true if object.is_self() => object.class().is_some_and(|class| is_related(attribute, class)),
        true => object.classes().into_iter().any(|class| is_related(attribute, class)),
        false => {
            let classes = if object.is_self() { Vec::from_iter(object.class()) } else { object.classes() };
            object.identities().iter().any(|it| owner.identities().contains(it))
                || owner
                    .classes()
                    .into_iter()
                    .flat_map(Node::related_classes)
                    .any(|class| classes.contains(&class))
        }
    };
    // A parameter that no caller is seen to fill may be given anything.
    let is_untraced = |object: Node<'a>| {
        let is_open = |it: &Node<'a>| it.is(Kind::Param) && !it.is_self() && it.identities().len() == 1;
        !object.is_self() && object.identities().iter().any(is_open)
    };
    let calls = attribute.project.calls(SERIALISES).into_iter().filter(|call| call.may_run());
    let saved = calls.filter_map(|call| call.positional(0)).flat_map(whyoom_rules::rules::graph_kept::items);
    // `dict(self.__dict__, cache=[])`
    let leaves_it_out = |object: &Node<'a>| {
        let copy = object.parent().and_then(Node::passed_to).filter(|call| call.name() == "dict");
        copy.is_some_and(|call| call.keyword(attribute.name()).is_some())
    };
    let (partly, wholly): (Vec<_>, Vec<_>) = reflected(attribute).partition(leaves_it_out);
    let is_not_saved =
        partly.iter().any(|it| it.scope().name() == "__getstate__" && it.class() == attribute.class());
    // An optimizer or scheduler cannot be what `getattr(trainer, stage)()` calls.
    let is_callable = attribute.given().is_none_or(|from| !from.node.comes_from(&["torch.optim"]));
    let computes_name = |call: &Node| {
        call.may_run()
            && call.positional(1).is_some_and(|name| !name.is(Kind::Text))
            && (is_callable || call.role() != Role::Callee)
    };
    let looked_up = attribute.project.calls(&["getattr"]).into_iter().filter(computes_name);
    looked_up.filter_map(|call| call.positional(0)).any(is_owner)
        || wholly.into_iter().any(|object| is_owner(object) || is_untraced(object))
        || !is_not_saved && saved.into_iter().any(is_owner)
}

/// Whether code may find this function by a name that it computes or is given, and so call it unseen.
pub(crate) fn may_be_looked_up(function: Node<'_>) -> bool {
    let is_method = function.scope().is(Kind::Class);
    let finds_it = |call: &Node<'_>| match call.name() {
        "getattr" => {
            let in_module = call.positional(0).is_some_and(|it| it.dotted().is_some());
            let in_torch = call.positional(0).is_some_and(|it| it.comes_from(&["torch", "numpy"]));
            let in_other_class = call.positional(0).is_some_and(Node::is_self)
                && call.class().is_some_and(|class| {
                    class.related_classes().iter().all(|it| !it.mro().contains(&function.scope()))
                });
            let is_elsewhere = is_method && in_module || in_torch || in_other_class;
            call.positional(1).is_some_and(|name| !name.is(Kind::Text)) && !is_elsewhere
        }
        "globals" | "eval" => !is_method && call.receiver().is_none() && call.module() == function.module(),
        _ => true,
    };
    let calls = function.project.calls(&["getattr", "globals", "eval", "Fire", "methodcaller"]);
    calls.iter().filter(|call| call.may_run()).any(finds_it)
}

/// The last statement of this one's block that has one of these reads, if the block has them all and that takes no gradient.
pub(crate) fn last_use<'a>(statement: Node<'a>, reads: &[Node<'a>]) -> Option<Node<'a>> {
    let is_here = |read: &Node<'a>| {
        read.scope() == statement.scope() && statement.rest_of_block().any(|it| it.contains(*read))
    };
    let last = statement
        .rest_of_block()
        .filter(|it| *it == statement || reads.iter().any(|read| it.contains(*read)))
        .last()?;
    (reads.iter().all(is_here) && last.backward_passes().is_empty()).then_some(last)
}

/// The calls of a method that runs only when it is called by name, and then at once.
pub(crate) fn all_calls(method: Node<'_>) -> Option<Vec<Node<'_>>> {
    let name = method.name();
    let is_plain = method.is_bound_method()
        && method.results(Kind::Yield).is_empty()
        && !name.ends_with("__")
        && !api::CALLED_BY_TORCH.contains(&name)
        && !may_be_looked_up(method)
        && method.project.texts(name).next().is_none();
    let is_lazy = |call: &Node| call.ancestors().any(|it| it.is(Kind::Generator));
    let mentions = method.project.named(Kind::Attribute, name);
    let calls = mentions.map(|it| it.under(Kind::Call, Role::Callee).filter(|call| !is_lazy(call)));
    calls.collect::<Option<Vec<_>>>().filter(|calls| is_plain && !calls.is_empty())
}

/// Whether an object of this class may give itself away, as an argument, a bound method or in a closure, and so be run
/// under another name.
pub(crate) fn hands_self_on(class: Node<'_>) -> bool {
    let gets_out = |own: Node<'_>| {
        own.scope().scope() != own.class().unwrap_or(class)
            || match own.under(Kind::Attribute, Role::Value) {
                Some(member) => class.method(member.name()).is_some() && member.role() != Role::Callee,
                None => {
                    own.role() != Role::Callee
                        && own.under(Kind::Return, Role::Value).is_none()
                        && own.passed_to().is_none_or(|call| call.name() != "super")
                }
            }
    };
    class.mro().into_iter().flat_map(Node::walk).any(|it| it.is_self() && !it.is(Kind::Param) && gets_out(it))
}
