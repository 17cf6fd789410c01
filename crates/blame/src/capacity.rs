//! Lists that the program itself keeps to a length, as a replay buffer is. One that is still filling looks like a leak.

use whyoom_source::{Edit, How, Kind, Node, Role, Store};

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
    let limit = only_while_short(statement, adder).or_else(|| trimmed_beside(statement, adder));
    let limit = limit.filter(|it| matches!(it.kind(), Kind::Name | Kind::Attribute | Kind::Constant))?;
    let items =
        written_numbers(limit).filter(|_| is_always_count(limit)).and_then(|all| all.into_iter().max());
    let is_changed = limit.mentions().iter().any(|it| it.under(Kind::AugAssign, Role::Target).is_some());
    (!is_changed).then(|| Advice::LowerCapacity {
        container: found.container(),
        limit: limit.excerpt(),
        items,
    })
}

/// What the list's length is compared with in this `if` or `while`, by one of these signs.
fn compared<'a>(guard: Node<'a>, list: Node<'a>, signs: &[&str]) -> Option<Node<'a>> {
    let (length, sign, limit) = guard.child(Role::Test)?.comparison()?;
    (length.text() == format!("len({})", list.text()) && signs.contains(&sign)).then_some(limit)
}

/// `if len(kept) < limit: kept.append(x)`
fn only_while_short<'a>(append: Node<'a>, list: Node<'a>) -> Option<Node<'a>> {
    compared(append.parent().filter(|it| it.is(Kind::If) && append.role() == Role::Body)?, list, &["<", "<="])
}

/// `if len(kept) > limit: kept.pop(0)`, just before or after.
fn trimmed_beside<'a>(append: Node<'a>, list: Node<'a>) -> Option<Node<'a>> {
    let block: Vec<_> = append.parent()?.all(append.role()).collect();
    let at = block.iter().position(|it| *it == append)?;
    let beside = [at.checked_sub(1), Some(at + 1)].into_iter().flatten().filter_map(|at| block.get(at));
    let removes =
        |it: Node| drops_oldest(it, list) || it.text().starts_with(&format!("{}.pop(", list.text()));
    let mut trims =
        beside.filter(|it| matches!(it.kind(), Kind::If | Kind::While) && it.all(Role::Body).any(removes));
    trims.find_map(|it| compared(*it, list, &[">", ">=", "=="]))
}

fn drops_oldest(statement: Node<'_>, list: Node<'_>) -> bool {
    let list = list.text();
    [format!("{list}.pop(0)"), format!("{list}.popleft()"), format!("del {list}[0]")]
        .iter()
        .any(|it| it == statement.text())
}

/// Such an `if` that is the only removal and follows several additions, and the edit that makes it a loop.
pub(crate) fn trim_in_loop<'a>(store: &Store<'a>) -> Option<(Node<'a>, Edit)> {
    let [removal] = store.place.removals()[..] else { return None };
    let trim = removal.statement().parent().filter(|it| it.is(Kind::If) && it.children().count() == 2)?;
    // With one entry for each test, it is a buffer that is still filling.
    let adds_several =
        store.how == How::Merge || store.site.loops().next().is_some_and(|it| !it.contains(trim));
    let is_meant_as_limit = adds_several
        && compared(trim, store.place, &[">"]).is_some()
        && drops_oldest(removal.statement(), store.place)
        && trim.text().starts_with("if")
        && trim.role() != Role::Else
        && store.site.precedes(trim)
        && store.site.scope() == trim.scope();
    let start = trim.span().start;
    let edit = Edit { file: trim.file_index(), span: start..start + "if".len(), text: "while".into() };
    is_meant_as_limit.then_some((trim, edit))
}
