//! A model in an attribute that only runs before the steps, as a teacher that labels the data once.

use whyoom_source::{How, Kind, Node, Role};

use crate::advice::{Advice, Culprit};
use crate::holder::{Holder, Reference};
use crate::seen::Seen;
use crate::set_up::{builds_weights, is_lazy, is_part_of_other, sets_up};
use crate::sharing::{may_be_kept, receiving_parameter};
use crate::sight;
use crate::stages::GIVES_WEIGHTS;

/// So many calls may lie between the function that runs the steps and the one that runs the model.
const MOST_CALLS: usize = 3;

pub(crate) fn culprit<'a>(seen: &Seen<'a>, holder: &Holder<'a>) -> Option<Culprit<'a>> {
    let field = holder.objects.get(1).filter(|it| matches!(it.via, Reference::Attribute(_)))?;
    let [write] = field.bindings[..] else { return None };
    let (class, reads) = (write.function()?.class()?, sight::reads_of_value(write)?);
    let is_only_run = |read: &Node<'a>| match read.method_call() {
        Some(call) if call.under(Kind::Effect, Role::Value).is_some() => true,
        _ if read.role() == Role::Callee => read.gradients_are_off(),
        _ if receiving_parameter(*read).is_some_and(only_measures) => true,
        // Its weights are copied.
        _ => read.gradients_are_off() && !may_be_kept(*read),
    };
    let is_new = |value: Node<'a>| match value.reaching()[..] {
        [given] if value.is(Kind::Name) && given.is(Kind::Param) => {
            let is_made_for_it =
                |call: &Node<'a>| given.argument_in(*call).is_some_and(|it| !is_part_of_other(it));
            given.reads() == [value] && matches!(&given.scope().callers()[..], [call] if is_made_for_it(call))
        }
        _ => !is_part_of_other(value),
    };
    let is_its_own = write.is_own_attribute()
        && holder.is_weights
        && sets_up(seen, write.scope())
        && builds_weights(seen, holder, write)
        && write.statement().all(Role::Target).count() == 1
        && write.given().is_some_and(|from| from.parts.is_empty() && is_new(from.node))
        && write.mentions().iter().all(|it| !it.is_written() || *it == write)
        // A module saves its children, and a library's class may.
        && !class.inherits(|base| !["object", "abc.ABC"].contains(&base))
        && !sight::hands_self_on(class)
        && reads.iter().all(|read| read.is_own_attribute() && !is_lazy(*read) && is_only_run(read));
    if !is_its_own {
        return None;
    }
    let method = write.scope();
    if !reads.is_empty() && reads.iter().all(|read| read.scope() == method && write.precedes(*read)) {
        let edits = method.all(Role::Body).last()?.finished_with(&format!("del {}", write.text()));
        let is_always_made =
            write.statement().parent() == Some(method) && method.walk().all(|it| !it.is(Kind::Return));
        let advice = Advice::DeleteFinishedAttributes {
            attributes: write.excerpt(),
            names: vec![write.name().into()],
        };
        let is_run = reads.iter().any(|read| read.role() == Role::Callee);
        return (is_always_made && is_run).then(|| Culprit::new(write.statement(), advice, edits));
    }
    // Each use, as seen from the function that goes on to run the steps.
    let mut uses = Vec::new();
    for read in reads.into_iter().filter(|read| read.scope() != write.scope()) {
        uses.extend(from_the_steps(seen, read, MOST_CALLS)?);
    }
    let last = *uses.iter().max()?;
    let owner_of = |used: Node<'a>| used.receiver().or(used.value());
    let (function, owner) = (last.scope(), owner_of(last)?);
    let steps = seen.start_of_steps_in(function)?;
    let is_before = |it: &Node<'a>| {
        it.scope() == function
            && it.precedes(steps)
            && owner_of(*it).is_some_and(|it| it.text() == owner.text())
    };
    let statement = function.all(Role::Body).find(|it| it.contains(last)).filter(|it| it.precedes(steps))?;
    let attributes = format!("{}.{}", owner.text(), write.name());
    let edits = statement.followed_by(&format!("del {attributes}")).map(|edit| vec![edit]);
    let advice = Advice::DeleteFinishedAttributes { attributes, names: vec![write.name().into()] };
    (owner.is(Kind::Name) && uses.iter().all(is_before) && seen.enters_once(function))
        .then(|| Culprit::new(write.statement(), advice, edits))
}

/// Whether this parameter's function only goes through the model's weights to work a number out, such as their count.
fn only_measures(model: Node<'_>) -> bool {
    let function = model.scope();
    let lists_weights = |read: &Node| {
        let clause = read.method_call().filter(|call| call.is_call(GIVES_WEIGHTS)).and_then(Node::parent);
        let items = clause.filter(|it| it.is(Kind::Clause)).and_then(Node::parent);
        items.and_then(Node::passed_to).is_some_and(|call| call.name() == "sum")
    };
    model.reads().iter().all(lists_weights)
        && function.walk().all(|it| {
            it.targets().is_empty()
                && it.stores().iter().all(|store| store.how == How::Set && store.place.is(Kind::Name))
        })
}

/// The uses, or the calls that lead to them, in the functions that were running the steps.
fn from_the_steps<'a>(seen: &Seen<'a>, used: Node<'a>, calls_left: usize) -> Option<Vec<Node<'a>>> {
    if seen.start_of_steps_in(used.scope()).is_some() {
        return Some(vec![used]);
    }
    let calls = sight::all_calls(used.scope()).filter(|_| calls_left > 0 && sets_up(seen, used.scope()))?;
    let each = calls.into_iter().map(|call| from_the_steps(seen, call, calls_left - 1));
    Some(each.collect::<Option<Vec<_>>>()?.concat())
}
