//! Lists that the program itself keeps to a length, as a replay buffer is. One that is still filling looks like a leak.

use whyoom_source::{Kind, Node, Role};

use crate::advice::Advice;
use crate::lengths::{is_always_count, written_numbers};
use crate::matching::Match;
use crate::{sight, uses};

pub(crate) fn advise(found: &Match<'_, '_>) -> Option<Advice> {
    let place = found.store.place;
    let list = if place.is(Kind::Subscript) && place.is_written() { place.value() } else { Some(place) };
    let list = list.filter(|_| found.container_type() == "list" && !found.indirect)?;
    let reads = sight::all_reads(list).filter(|_| found.at == found.holder.grows_at())?;
    let lengthens = |read: &Node| uses::adds(*read) && read.under(Kind::Subscript, Role::Value).is_none();
    let [adder] = reads.into_iter().filter(lengthens).collect::<Vec<_>>()[..] else { return None };
    let statement =
        adder.method_call().filter(|call| call.name() == "append")?.under(Kind::Effect, Role::Value)?;
    let limit = only_while_short(statement, adder).or_else(|| trimmed_beside(statement, adder))?;
    let items =
        written_numbers(limit).filter(|_| is_always_count(limit)).and_then(|all| all.into_iter().max());
    let is_changed = limit.mentions().iter().any(|it| it.under(Kind::AugAssign, Role::Target).is_some());
    (!is_changed).then(|| Advice::LowerCapacity {
        container: found.container(),
        limit: limit.excerpt(),
        items,
    })
}

/// What the list's length is compared with, by one of these signs.
fn compared<'a>(test: Node<'a>, list: Node<'a>, signs: &[&str]) -> Option<Node<'a>> {
    let [length, limit] = test.children().collect::<Vec<_>>()[..] else { return None };
    let sign = test.text().strip_prefix(length.text())?.strip_suffix(limit.text())?.trim();
    let is_plain = matches!(limit.kind(), Kind::Name | Kind::Attribute | Kind::Constant);
    (length.text() == format!("len({})", list.text()) && signs.contains(&sign) && is_plain).then_some(limit)
}

/// `if len(kept) < limit: kept.append(x)`
fn only_while_short<'a>(append: Node<'a>, list: Node<'a>) -> Option<Node<'a>> {
    let guard = append.parent().filter(|it| it.is(Kind::If) && append.role() == Role::Body)?;
    compared(guard.child(Role::Test)?, list, &["<", "<="])
}

/// `if len(kept) > limit: kept.pop(0)`, just before or after.
fn trimmed_beside<'a>(append: Node<'a>, list: Node<'a>) -> Option<Node<'a>> {
    let block: Vec<_> = append.parent()?.all(append.role()).collect();
    let at = block.iter().position(|it| *it == append)?;
    let beside = [at.checked_sub(1), Some(at + 1)].into_iter().flatten().filter_map(|at| block.get(at));
    let removes = |it: Node| {
        [format!("{}.pop(", list.text()), format!("del {}[0]", list.text())]
            .iter()
            .any(|start| it.text().starts_with(start))
    };
    let mut trims =
        beside.filter(|it| matches!(it.kind(), Kind::If | Kind::While) && it.all(Role::Body).any(removes));
    trims.find_map(|it| compared(it.child(Role::Test)?, list, &[">", ">=", "=="]))
}
