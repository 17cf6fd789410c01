//! What set-up makes and only the first steps read, as a teacher that guides a warm-up.

use whyoom_knowledge::api;
use whyoom_source::{Kind, Node, Role};

use crate::advice::{Advice, Culprit};
use crate::holder::Holder;
use crate::seen::Seen;
use crate::set_up::{builds_weights, is_part_of_other};
use crate::{Spot, sight};

pub(crate) fn culprit<'a>(seen: &Seen<'a>, holder: &Holder<'a>) -> Option<Culprit<'a>> {
    holder.objects.iter().find_map(|object| {
        let [write] = object.bindings[..] else { return None };
        let value = write.given().filter(|from| from.parts.is_empty())?.node;
        let is_its_own = !seen.is_in_step(write)
            && (!is_part_of_other(value) || value.is(Kind::Subscript) && value.value()?.loads_checkpoint())
            && builds_weights(seen, holder, write);
        let (uses, others): (Vec<_>, Vec<_>) = sight::reads_of_value(write)
            .filter(|_| is_its_own)?
            .into_iter()
            .partition(|it| seen.is_in_step(*it));
        // As `teacher.eval()` does.
        let only_prepares = |read: &Node<'a>| {
            let calls = std::iter::successors(read.method_call(), |call| call.method_call());
            let methods = read.method_call().map(Node::targets).unwrap_or_default();
            read.scope() == write.scope()
                && !methods.into_iter().filter_map(Node::class).any(sight::hands_self_on)
                && calls.last().is_some_and(|call| call.under(Kind::Effect, Role::Value).is_some())
        };
        let only_looks = |read: &Node| {
            read.role() == Role::Callee
                || read.under(Kind::Subscript, Role::Value).is_some_and(|it| !it.is_written())
        };
        let tests = uses.iter().map(|read| early_test(*read)).collect::<Option<Vec<_>>>()?;
        let test = *tests.first()?;
        // With no allocation to show the last use, no unknown method may have handed the object to a hook.
        let is_settled = |read: &Node<'a>| {
            read.precedes(test) && read.method_call().is_some_and(|call| call.is_call(api::SAME_OBJECT))
        };
        let only_step = only_step(seen, test).filter(|_| {
            tests.iter().all(|it| *it == test)
                && write.is(Kind::Name)
                && write.scope() == test.scope()
                && others.iter().all(is_settled)
        });
        let last = test.statement().all(Role::Body).last().filter(|_| only_step.is_some());
        let edits = last.and_then(|it| it.finished_with(&format!("del {}", write.name())));
        let advice = Advice::DeleteAfterFirstSteps {
            variable: write.excerpt(),
            test: test.excerpt(),
            only_step,
            uses: uses.iter().map(|read| Spot::of(*read)).collect(),
        };
        (others.iter().all(only_prepares) && uses.iter().all(only_looks))
            .then(|| Culprit::new(write.statement(), advice, edits))
    })
}

/// A condition of this read that cannot come true again, as `step < warm_up` cannot.
fn early_test(read: Node<'_>) -> Option<Node<'_>> {
    let branches = read.upwards().take_while(|it| *it != read.scope()).filter(|it| it.role() == Role::Body);
    let mut tests = branches.filter_map(|it| it.parent().filter(|it| it.is(Kind::If))?.child(Role::Test));
    tests.find(|test| {
        let Some((counter, sign, limit)) = test.comparison() else { return false };
        let is_fixed = limit.is(Kind::Constant)
            || matches!(limit.kind(), Kind::Name | Kind::Attribute)
                && limit.mentions().iter().all(|it| !it.is_written() || !it.repeats());
        ["<", "<=", "=="].contains(&sign) && is_fixed && only_rises(counter)
    })
}

/// The latest step that a test such as `index == 0` can pick, if it runs once in each turn of the step loop.
fn only_step<'a>(seen: &Seen<'a>, test: Node<'a>) -> Option<u64> {
    let (counter, _, number) = test.comparison().filter(|it| it.1 == "==")?;
    let steps = seen.step_loop.filter(|it| test.loops().next() == Some(*it))?;
    let target = steps.child(Role::Target)?;
    let index = if target.is(Kind::Tuple) { target.children().next()? } else { target };
    number.text().parse::<u64>().ok().filter(|_| counter.bindings() == [index])?.checked_add(1)
}

/// Whether this counts the turns of an outermost loop, or is set once and then only added to.
fn only_rises(counter: Node<'_>) -> bool {
    let rises = |write: &Node| match write.statement() {
        each if each.is(Kind::For) => {
            let counts = each.value().is_some_and(|it| {
                it.is_call(&["range"]) && it.positional(2).is_none() || it.is_call(&["enumerate"])
            });
            counts && !each.repeats()
        }
        statement if statement.is(Kind::AugAssign) => statement.text().ends_with("+= 1"),
        statement => !statement.repeats(),
    };
    let writes = Vec::from_iter(counter.mentions().into_iter().filter(|it| it.is_written()));
    matches!(counter.kind(), Kind::Name | Kind::Attribute)
        && writes.iter().any(|it| matches!(it.statement().kind(), Kind::For | Kind::AugAssign))
        && writes.iter().all(rises)
}
