//! What the code before the steps makes, uses up, and leaves in a variable or on its object.

use whyoom_knowledge::api;
use whyoom_knowledge::frameworks::usage::{DATA_MODULE_FIELDS, is_data_hook, is_data_module};
use whyoom_source::{Kind, Node, Role};

use crate::advice::{Advice, Culprit};
use crate::holder::{Holder, Object, Reference};
use crate::seen::Seen;
use crate::sharing::{is_new, may_be_kept, receiving_parameter, sharers};
use crate::{sight, uses};

/// What PyTorch's own datasets read.
const DATASET_FIELDS: &[&str] = &["tensors", "dataset", "datasets", "indices"];
const WRAP_ARRAYS: &[&str] = &["from_numpy", "as_tensor"];
const CHILDREN: &[&str] = &["children", "named_children", "modules", "named_modules", "_modules"];

/// An attribute of one of the program's own objects that one function makes and then reads, and nothing else does.
pub(crate) fn intermediate<'a>(seen: &Seen<'a>, holder: &Holder<'a>, is_sole: bool) -> Option<Culprit<'a>> {
    let fields = holder.objects.iter().filter(|object| matches!(object.via, Reference::Attribute(_)));
    let only_write = |field: &Object<'a>| {
        let (first, rest) = field.bindings.split_first()?;
        let updates =
            |it: &Node| it.scope() == first.scope() && it.under(Kind::AugAssign, Role::Target).is_some();
        rest.iter().all(updates).then_some(*first)
    };
    // The run shows that no use kept the data only if the attribute is the last reference to it.
    let last = holder.objects.last().filter(|_| is_sole && !holder.is_weights).and_then(only_write);
    fields
        .filter_map(only_write)
        .filter(|write| builds_weights(seen, holder, *write))
        .find_map(|write| used_up(seen, write, last == Some(write) && !uses_addresses(write)))
}

fn used_up<'a>(seen: &Seen<'a>, write: Node<'a>, is_sole: bool) -> Option<Culprit<'a>> {
    let (method, reads) = (write.function()?, sight::reads_of_value(write)?);
    let class = if write.is_own_attribute() { method.class()? } else { *write.value()?.classes().first()? };
    // The work may be spread over helpers that only one method calls.
    let caller_of = |helper: Node<'a>| {
        let [call] = sight::all_calls(helper)?[..] else { return None };
        let is_hook = class.inherits(is_data_module) && is_data_hook(helper.name());
        (call.receiver()?.is_self() && call.loops().next().is_none() && !is_hook).then_some(call)
    };
    let is_spread = write.is_own_attribute() && reads.iter().any(|read| read.scope() != method);
    let outer = caller_of(method).filter(|_| is_spread && method.name() != "__init__");
    let (own, made, method) = (method, outer.unwrap_or(write), outer.map_or(method, Node::scope));
    let comes_later = |read: &Node<'a>| match read.scope() {
        scope if scope == own => write.statement().precedes(*read),
        scope if scope == method => made.statement().precedes(*read),
        scope => caller_of(scope).is_some_and(|call| {
            call.scope() == method && made.statement().precedes(call) && sets_up(seen, scope)
        }),
    };
    // Any other method may be a thread's or a task's, whose loop goes on beside the steps.
    let waits_for_it = |call: &Node<'a>| {
        (call.scope().name() == "__init__" || seen.start_of_steps_in(call.scope()).is_some())
            && call.under(Kind::Effect, Role::Value).is_some()
    };
    let returns_first = |def: Node<'a>| {
        def.name() == "__init__" || sight::all_calls(def).is_some_and(|calls| calls.iter().all(waits_for_it))
    };
    let is_used_up = |read: &Node<'a>| {
        read.text() == write.text()
            && comes_later(read)
            && !is_lazy(*read)
            && (returns_first(method) || !read.loops().any(|each| each.is(Kind::While)))
            && (is_sole || fills(*read) || is_only_run(*read) || !may_be_kept(*read))
    };
    // A module saves its buffers, parameters and children, and no other attribute.
    let is_saved = |made: &Node| made.is(Kind::Call) && made.comes_from(&["torch.nn"]) || made.is_model();
    let is_in_checkpoint = class.is_module_class() && write.identities().iter().any(is_saved);
    let may_read_it = |base: &str| match base {
        "object" | "abc.ABC" => false,
        _ if is_data_module(base) => DATA_MODULE_FIELDS.contains(&write.name()),
        "torch.nn.Module" => is_in_checkpoint && !only_lends_weights(seen, class, &reads),
        _ => !base.starts_with("torch.utils.data.") || DATASET_FIELDS.contains(&write.name()),
    };
    let is_other_name = |node: &Node<'a>| {
        *node != write
            && node.scope() == own
            && matches!(node.kind(), Kind::Name | Kind::Param | Kind::Attribute)
    };
    // It is deleted where its block ends, so a branch must have all its uses.
    let block: Vec<_> = outside_with(made).rest_of_block().collect();
    let is_in_block = |it: &Node<'a>| block.iter().any(|statement| statement.contains(*it));
    let is_in_branch =
        !is_spread && write.loops().next().is_none() && write.mentions().iter().all(is_in_block);
    let is_unused = reads.iter().any(|read| !fills(*read))
        && reads.iter().all(is_used_up)
        && (is_in_branch
            || outside_with(write).parent() == Some(own) && outside_with(made).parent() == Some(method))
        && !own.walk().any(|it| it.is(Kind::Return) && it.precedes(write))
        && sets_up(seen, method)
        && !write
            .identities()
            .iter()
            .any(|it| is_other_name(it) || it.is_call(WRAP_ARRAYS) && is_part_of_other(*it))
        && !class.inherits(may_read_it);
    let advice = Advice::DeleteIntermediate { attribute: write.excerpt(), name: write.name().into() };
    let edits = block.last()?.finished_with(&format!("del {}", write.text()));
    let edits = edits.filter(|_| !is_in_checkpoint);
    // An empty container is not what takes the room.
    let is_empty = write.given().is_some_and(|from| from.node.is_blank());
    let filled = reads.iter().copied().find(|read| is_empty && uses::adds(*read));
    is_unused.then(|| Culprit::new(filled.unwrap_or(write).statement(), advice, edits))
}

/// Its statement, or the `with` blocks around that, unless one swallows errors.
fn outside_with(node: Node<'_>) -> Node<'_> {
    let is_plain = |block: &Node| block.is(Kind::With) && block.calls(&["suppress"]).is_empty();
    std::iter::successors(Some(node.statement()), |it| it.parent().filter(is_plain)).last().unwrap_or(node)
}

/// Whether this use is in a generator, which looks its variables up only when it runs.
pub(crate) fn is_lazy(read: Node<'_>) -> bool {
    read.ancestors().any(|node| node.is(Kind::Generator) && !node.passed_to().is_some_and(is_new))
}

/// Whether this use calls a model whose result then has no history that leads back to it.
fn is_only_run(read: Node<'_>) -> bool {
    read.role() == Role::Callee && read.gradients_are_off()
}

/// Whether the weights that the run found were allocated for this variable or attribute. Otherwise it may only name a part of
/// another model, as after `encoder = model.get_encoder()`.
pub(crate) fn builds_weights<'a>(seen: &Seen<'a>, holder: &Holder<'a>, write: Node<'a>) -> bool {
    let is_given = write.given().is_some_and(|from| from.node.is(Kind::Name));
    let calls = write.function().filter(|_| is_given).map(Node::callers).unwrap_or_default();
    let is_list = write.given().is_some_and(|from| matches!(from.node.kind(), Kind::List | Kind::Tuple));
    !holder.is_weights
        || is_list
        || seen.allocating.is_empty()
        || write.mentions().into_iter().chain(calls).any(|it| seen.allocates_in(it.statement()))
}

/// Whether these reads copy from a module's child, which no pass can reach by going through all the children.
/// The constructor may, to initialise them.
fn only_lends_weights<'a>(seen: &Seen<'a>, class: Node<'a>, reads: &[Node<'a>]) -> bool {
    let is_copied = |read: &Node| {
        let mut calls = read.ancestors().filter(|it| it.is_call(&["copy_", "load_state_dict"]));
        calls.any(|call| call.arguments().any(|it| it.contains(*read)))
            || read.ancestors().any(|it| it.is_call(&["clone"]))
    };
    let related = class.related_classes();
    let mut lists = CHILDREN.iter().flat_map(|name| class.project.named(Kind::Attribute, name));
    let is_of_class =
        |list: Node| list.value().is_some_and(|it| it.classes().iter().any(|it| related.contains(it)));
    let is_constructor = |def: Node<'a>| def.name() == "__init__" && sets_up(seen, def);
    let initialises = |list: Node<'a>| {
        let is_its_helper = |calls: Vec<Node<'a>>| calls.iter().all(|call| is_constructor(call.scope()));
        let target = list.under(Kind::Call, Role::Callee).and_then(uses::loop_target);
        target.is_some_and(|it| {
            it.reads().iter().all(|read| {
                read.under(Kind::Attribute, Role::Value).is_some()
                    || read.passed_to().is_some_and(|call| call.name() == "isinstance")
            })
        }) && (is_constructor(list.scope()) || sight::all_calls(list.scope()).is_some_and(is_its_helper))
    };
    reads.iter().any(is_copied) && lists.all(|list| !is_of_class(list) || initialises(list))
}

/// A variable that is made and used up before the step loop starts, in a function or module that lasts as long as that loop.
/// With `is_sole`, the run has shown that none of its uses kept it.
pub(crate) fn leftover<'a>(seen: &Seen<'a>, holder: &Holder<'a>, is_sole: bool) -> Option<Culprit<'a>> {
    let at = holder.objects.iter().rposition(|object| matches!(object.via, Reference::Variable(_)))?;
    let variable = *holder.objects[at].bindings.iter().min()?;
    let (statement, scope) = (variable.statement(), variable.scope());
    // A suspended generator's steps are the turns of its own loop.
    let yields = || scope.results(Kind::Yield).first()?.loops().last();
    let steps = if at == 0 { seen.start_of_steps_in(scope) } else { yields() }?;
    let block: Vec<_> = statement.rest_of_block().collect();
    let is_list_of_models = holder.objects[at].type_name == "list" && holder.is_weights;
    let is_used_up = |read: &Node<'a>| {
        let is_other_name =
            |node: Node| node.is_written() && node.assignment().is_some_and(|it| it.is(Kind::Assign));
        // A sum or a copy of containers has the same items.
        let shares_items = holder.objects.len() > at + 1
            && (read.parent().is_some_and(|it| it.is(Kind::Operation))
                || read.method_call().or(read.passed_to()).is_some_and(|call| call.name() == "copy"));
        read.scope() == scope
            && !shares_items
            && read.precedes(steps)
            && block.iter().any(|later| later.contains(*read))
            && !is_lazy(*read)
            && (is_only_run(*read)
                || is_sole
                || fills(*read)
                || is_list_of_models && only_runs_each(*read)
                || !may_be_kept(*read)
                    && !sharers(*read).any(|node| is_other_name(node) || !node.precedes(steps)))
    };
    let reads = sight::reads_of_value(variable)?;
    let is_unused = variable.is(Kind::Name)
        && !uses_addresses(variable)
        && builds_weights(seen, holder, variable)
        && variable.owner() == scope
        && variable.loops().next().is_none()
        && variable.bindings().iter().all(|it| block.contains(&it.statement()) && it.precedes(steps) && it.assignment().is_some())
        && statement.all(Role::Target).count() == 1
        // Its value must have no older name either.
        && (is_sole || variable.given().is_some_and(|from| from.parts.is_empty() && !is_part_of_other(from.node)))
        // What nothing reads at all may be there to take up room.
        && reads.iter().any(|read| !fills(*read))
        && reads.iter().all(is_used_up);
    let mentions = variable.mentions();
    let last = block.iter().rfind(|later| mentions.iter().any(|mention| later.contains(*mention)))?;
    let edit = last.followed_by(&format!("del {}", variable.name())).filter(|_| last.precedes(steps));
    let advice = Advice::DeleteLeftover { variable: variable.name().into() };
    is_unused.then(|| Culprit::new(statement, advice, edit.map(|edit| vec![edit])))
}

/// Whether this use only calls each of a list's models with gradients off in the function that it is given to.
fn only_runs_each(models: Node<'_>) -> bool {
    let runs_each = |list: &Node| {
        let model = uses::loop_target(*list).filter(|it| it.is(Kind::Name));
        model.is_some_and(|it| it.reads().into_iter().all(is_only_run))
    };
    let may_wait =
        |read: &Node| read.ancestors().any(|it| matches!(it.kind(), Kind::Generator | Kind::Lambda));
    receiving_parameter(models).is_some_and(|it| {
        it.reads().iter().all(|read| read.scope() == it.scope() && runs_each(read) && !may_wait(read))
    })
}

/// Whether this use only puts something into a container, or counts something up in it.
fn fills(container: Node<'_>) -> bool {
    let item = container.under(Kind::Subscript, Role::Value);
    uses::adds(container) || item.is_some_and(|it| it.under(Kind::AugAssign, Role::Target).is_some())
}

/// Whether the program may read a tensor by its address alone, as the replay of a CUDA graph does.
fn uses_addresses(near: Node<'_>) -> bool {
    !near.project.calls(api::TAKES_ADDRESSES).is_empty()
}

pub(crate) fn is_part_of_other(value: Node<'_>) -> bool {
    let shares = [api::SHARES_STORAGE, api::MAY_SHARE_STORAGE, api::SAME_OBJECT];
    match value.kind() {
        Kind::Call if value.is_call(WRAP_ARRAYS) => {
            value.positional(0).is_some_and(|it| is_part_of_other(it.outermost()))
        }
        Kind::Call => {
            shares.iter().any(|it| value.is_call(it)) && value.receiver().is_some_and(is_part_of_other)
        }
        kind => matches!(kind, Kind::Name | Kind::Attribute | Kind::Subscript | Kind::Choice),
    }
}

/// Whether this method is over before the steps, and all the code that shares its `self` is in sight.
pub(crate) fn sets_up<'a>(seen: &Seen<'a>, method: Node<'a>) -> bool {
    let classes = method.class().map(Node::related_classes).unwrap_or_default();
    let mixes_in = |class: &Node<'a>| Some(*class) != method.class() && class.all(Role::Argument).count() > 1;
    !seen.steps_in(method)
        && !uses_addresses(method)
        && method.results(Kind::Yield).is_empty()
        && !classes.iter().any(mixes_in)
}
