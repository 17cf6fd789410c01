//! Lists of which the program reads only a few entries: the last, the first or the best. Dropping the rest
//! cannot change what it computes.

use whyoom_knowledge::api;
use whyoom_rules::rules::{graph_kept, growing_cat};
use whyoom_source::{Edit, How, Kind, Node, Role, Store};

use crate::advice::{Advice, Culprit};
use crate::lengths::{Length, head_read, length_compared, length_of, longest, tail_read};
use crate::matching::Match;
use crate::uses::{self, Uses};
use crate::{best, sight};

/// Code that did not run counts too, so that it would still work.
pub(crate) fn advise<'a>(found: &Match<'a, '_>) -> Option<Culprit<'a>> {
    let (store, container) = (&found.store, found.container());
    let all = Some(store).filter(|store| store.how != How::Set).and_then(Uses::of_container)?.nodes;
    let (adders, mut reads): (Vec<_>, Vec<_>) = all.into_iter().partition(|it| uses::adds(*it));
    reads.retain(|read| !uses::clears(*read));
    let at_the_end =
        adders.iter().all(|it| it.method_call().is_some_and(|call| call.is_call(&["append", "extend"])));
    let (advice, edit) = if at_the_end && let Some((count, edit)) = newest(store, &reads) {
        (Advice::KeepNewest { container, count }, edit)
    } else if at_the_end
        && adders.len() == 1
        && let Some((count, edit)) = since_reset(store, &reads)
    {
        (Advice::KeepNewest { container, count }, edit)
    } else if at_the_end && let Some((cursor, edit)) = behind_cursor(store, &reads) {
        (Advice::DropEntriesBehind { container, cursor }, edit)
    } else if at_the_end && let Some(edit) = both_ends(store, &reads) {
        (Advice::KeepEnds { container }, edit)
    } else if adders.len() == 1
        && let Some((count, edit)) = newest_keys(store, &reads)
    {
        (Advice::KeepNewest { container, count }, edit)
    } else if let Some((count, edit)) = first(store, &reads) {
        (Advice::KeepFirst { container, count }, edit)
    } else if let Some(edit) = best::extreme_key(store, &reads) {
        (Advice::KeepOneKey { container }, vec![edit])
    } else {
        (Advice::KeepBest { container }, best::keep(store, &reads, adders.len())?)
    };
    Some(Culprit::new(store.site, advice, Some(edit)))
}

fn newest(store: &Store<'_>, reads: &[Node<'_>]) -> Option<(String, Vec<Edit>)> {
    let is_counted = |read: &Node| uses::is_counted(*read) && length_compared(*read).is_none();
    let others = reads.iter().filter(|read| !is_counted(read));
    let mut lengths = others.map(|read| tail_read(*read, store.site)).collect::<Option<Vec<_>>>()?;
    if !reads.iter().any(is_counted) {
        let count = longest(lengths)?;
        let edits = keep_newest(store, &count).or_else(|| trim_before_reading(store, reads, &count));
        return edits.map(|edits| (count, edits));
    }
    // The length is read too, so the older entries give way to `None`.
    lengths.push(Length::Number(1));
    let (list, count) = (store.place.text(), longest(lengths)?);
    let index = count.parse::<u64>().map_or(format!("-{count} - 1"), |count| format!("-{}", count + 1));
    let lines = format!("if len({list}) > {count}:\n\t{list}[{index}] = None");
    let edit = after(store).map(|_| store.site.statement()).filter(|_| store.site.name() == "append")?;
    Some((count, vec![edit.followed_by(&lines)?]))
}

/// A hook that is a lambda has no room for a statement, but the `forward` that reads its list has.
fn trim_before_reading(store: &Store<'_>, reads: &[Node<'_>], count: &str) -> Option<Vec<Edit>> {
    let is_in_every_pass = |read: &&Node<'_>| {
        read.is_own_attribute()
            && read.class() == store.site.class()
            && read.statement().parent().is_some_and(|it| it.is(Kind::Def) && it.name() == "forward")
    };
    let read = reads.iter().find(is_in_every_pass).filter(|_| !is_deque(store))?;
    Some(vec![read.statement().preceded_by(&format!("del {}[:-{count}]", read.text()))?])
}

/// Some reads are of the first entries, and the others of the last.
fn both_ends(store: &Store<'_>, reads: &[Node<'_>]) -> Option<Vec<Edit>> {
    let (mut heads, mut tails) = (Vec::new(), Vec::new());
    for read in reads {
        match tail_read(*read, store.site) {
            Some(length) => tails.push(length),
            None => heads.push(head_read(*read, store.site)?),
        }
    }
    let line = format!("del {}[{}:-{}]", store.place.text(), longest(heads)?, longest(tails)?);
    Some(vec![after(store).filter(|_| !is_deque(store))?.followed_by(&line)?])
}

/// The `table[key]` that this store assigns to, if the table is a dict.
pub(crate) fn dict_entry<'a>(store: &Store<'a>) -> Option<Node<'a>> {
    let entry =
        store.site.child(Role::Target).filter(|it| it.is(Kind::Subscript) && store.site.is(Kind::Assign))?;
    let is_dict = |made: &Node| made.is(Kind::Dict) || made.is_call(&["dict", "OrderedDict"]);
    entry.value()?.identities().iter().any(is_dict).then_some(entry)
}

/// A table by step, of which only `kept[step]` and `kept[step - n]` are read, just after the store.
fn newest_keys<'a>(store: &Store<'a>, reads: &[Node<'a>]) -> Option<(String, Vec<Edit>)> {
    let entry = dict_entry(store)?;
    let (table, key) = (entry.value()?, entry.child(Role::Index).filter(|it| counts_up(*it))?);
    let distance = |read: &Node<'a>| {
        let index = match read.method_call() {
            Some(call) => call.positional(0).filter(|_| call.name() == "get"),
            None => {
                read.under(Kind::Subscript, Role::Value).and_then(|it| it.child(Role::Index)).or_else(|| {
                    read.parent()
                        .filter(|it| it.is(Kind::Test) && it.text().contains(" in "))?
                        .children()
                        .next()
                })
            }
        };
        let index =
            index.filter(|_| read.scope() == key.scope() && read.loops().last() == key.loops().last())?;
        match index.text().strip_prefix(key.text())?.trim() {
            "" => store.site.always_runs_before(*read).then_some(Length::Number(0)),
            back => {
                let lag = index
                    .children()
                    .last()
                    .filter(|it| back.strip_prefix('-').map(str::trim) == Some(it.text()))?;
                length_of(lag, store.site)
            }
        }
    };
    let most = longest(reads.iter().map(distance).collect::<Option<_>>()?)?;
    let count = most.parse::<u64>().map_or(format!("{most} + 1"), |most| (most + 1).to_string());
    let (old, table, key) = (key.fresh_name("old"), table.text(), key.text());
    let lines =
        format!("for {old} in [{old} for {old} in {table} if {old} < {key} - {most}]:\n\tdel {table}[{old}]");
    Some((count, vec![store.site.followed_by(&lines)?]))
}

/// Whether this is the variable of an outermost `range` loop, or a counter that starts once and only goes up.
fn counts_up(key: Node<'_>) -> bool {
    let rises = |write: Node<'_>| match write.assignment() {
        Some(each) if each.is(Kind::For) => {
            each.value().is_some_and(|it| it.is_call(&["range"]) && it.positional(2).is_none())
                && each.loops().next().is_none()
        }
        Some(site) if site.is(Kind::AugAssign) => site.text().replace(' ', "").ends_with("+=1"),
        _ => write.given().is_some_and(|from| from.node.is(Kind::Constant)) && !write.repeats(),
    };
    let writes: Vec<_> = key.mentions().into_iter().filter(|it| it.is_written()).collect();
    (key.is(Kind::Name) || key.is_own_attribute()) && !writes.is_empty() && writes.into_iter().all(rises)
}

/// Every read is `kept[-count:]`, where the count goes up by one beside each `append`, and otherwise only starts again.
fn since_reset(store: &Store<'_>, reads: &[Node<'_>]) -> Option<(String, Vec<Edit>)> {
    let count_of = |read: &Node<'_>| {
        let index = uses::index_read(*read)?;
        index
            .text()
            .strip_prefix('-')?
            .strip_suffix(':')
            .filter(|_| index.is(Kind::Slice))
            .map(|it| it.trim().to_owned())
    };
    let (first, site) = (*reads.first()?, store.site.statement());
    let count = first.parent()?.child(Role::Index)?.value()?.value()?;
    let counter = if count.is_call(&["len"]) { count.positional(0)? } else { count };
    let mentions = sight::reads_of_value(counter).map(|reads| [reads, counter.mentions()].concat())?;
    let step_of = |it: &Node<'_>| match counter == count {
        true => it.under(Kind::AugAssign, Role::Target).is_some(),
        false => uses::adds(*it),
    };
    let mut steps: Vec<_> = mentions.iter().filter(|it| step_of(it)).map(|it| it.statement()).collect();
    steps.dedup();
    let [step] = steps[..] else { return None };
    let adds_one = step.text().replace(' ', "").ends_with("+=1")
        || step.value().is_some_and(|it| it.is_call(&["append"]));
    let starts_again = |it: &Node<'_>| it.given().is_some_and(|from| ["0", "[]"].contains(&from.node.text()));
    // A list's length must not be changed out of sight.
    let only_looks = |it: &Node<'_>| {
        counter == count || it.passed_to().is_some_and(|call| call.is_call(&["len", "sum", "mean"]))
    };
    let (earlier, later) = (site.min(step), site.max(step));
    let between = || earlier.onwards().take_while(|it| *it != later);
    let is_exact = reads
        .iter()
        .all(|read| count_of(read).as_deref() == Some(count.text()) && !between().any(|it| it.runs(*read)))
        && !between().flat_map(Node::walk).any(|it| matches!(it.kind(), Kind::Jump | Kind::Return))
        && (step.parent(), step.role()) == (site.parent(), site.role())
        && store.site.name() == "append"
        && adds_one
        && !is_deque(store)
        && mentions
            .iter()
            .all(|it| step_of(it) || if it.is_written() { starts_again(it) } else { only_looks(it) });
    let edit =
        later.followed_by(&format!("del {}[:-{}]", store.place.text(), count.text())).filter(|_| is_exact)?;
    Some((count.text().into(), vec![edit]))
}

/// Every read is `kept[done:]`, and `done` only ever moves to `len(kept)`. The entries before it give way to `None`.
fn behind_cursor(store: &Store<'_>, reads: &[Node<'_>]) -> Option<(String, Vec<Edit>)> {
    let others = reads.iter().filter(|read| !uses::is_counted(**read) && !uses::is_tested(**read));
    let slices = others.map(|read| uses::index_read(*read));
    let slices = slices.collect::<Option<Vec<_>>>()?;
    let cursor = slices.first()?.value().filter(|it| it.is_own_attribute() || it.is(Kind::Name))?;
    let (list, mentions) = (store.place.text(), cursor.mentions());
    let is_from_cursor = |slice: &Node<'_>| {
        slice.text().strip_suffix(':').map(str::trim) == Some(cursor.text())
            && slice.value().is_some_and(|it| mentions.contains(&it))
    };
    let is_start =
        |write: &Node<'_>| write.given().is_some_and(|from| from.node.text() == "0") && !write.repeats();
    let moves: Vec<_> = mentions.iter().filter(|it| it.is_written() && !is_start(it)).collect();
    let [to_end] = moves[..] else { return None };
    let length = to_end.given()?.node;
    let is_exact = slices.iter().all(is_from_cursor)
        && to_end.under(Kind::Assign, Role::Target).is_some()
        && length.text() == format!("len({list})")
        && reads.iter().any(|read| length.contains(*read))
        && cursor.is_own_attribute() == store.place.is_own_attribute()
        && (cursor.is_own_attribute() || store.place.is(Kind::Name) && cursor.owner() == store.place.owner())
        // Another thread might add an entry between the two lines.
        && !store.site.project.mentions("Thread")
        && !is_deque(store);
    let edit =
        to_end.statement().followed_by(&format!("{list}[:] = [None] * len({list})")).filter(|_| is_exact)?;
    Some((cursor.text().into(), vec![edit]))
}

pub(crate) fn keep_newest(store: &Store<'_>, count: &str) -> Option<Vec<Edit>> {
    let list = store.place.text();
    let lines = match is_deque(store) {
        true => format!("while len({list}) > {count}:\n\t{list}.popleft()"),
        false => format!("del {list}[:-{count}]"),
    };
    let appends = store.site.is_call(&["append", "extend"]) || store.site.is(Kind::AugAssign);
    // A lambda has no room for a statement, but one that each step makes can be trimmed beside that.
    let lambda = Some(store.site.scope()).filter(|it| it.is(Kind::Lambda) && store.place.is_own_attribute());
    let beside = lambda
        .filter(|it| it.scope().is(Kind::Def) && !api::SET_UP.contains(&it.scope().name()) && it.repeats())
        .map(Node::statement);
    let statement = after(store).or(beside.filter(|it| it.is(Kind::Effect)));
    Some(vec![statement.filter(|_| appends)?.followed_by(&lines)?])
}

/// The list may be sorted after each entry is added.
fn first(store: &Store<'_>, reads: &[Node<'_>]) -> Option<(String, Vec<Edit>)> {
    let (list, mut last) = (store.place.text(), after(store).filter(|_| !is_deque(store))?);
    if !store.site.is_call(&["append", "extend", "insert"]) && !store.site.is(Kind::AugAssign) {
        return None;
    }
    let mut lengths = Vec::new();
    for read in reads {
        match read.method_call().filter(|call| call.name() == "sort") {
            Some(sort) if last.onwards().nth(1) == Some(sort.statement()) && best::has_fixed_order(sort) => {
                last = sort.statement();
            }
            _ => lengths.push(head_read(*read, store.site)?),
        }
    }
    let count = longest(lengths)?;
    let edit = last.followed_by(&format!("del {list}[{count}:]"))?;
    Some((count, vec![edit]))
}

/// `kept = torch.cat([kept, new])`, of which only the last rows are read, or none.
pub(crate) fn concatenated<'a>(found: &Match<'a, '_>) -> Option<Culprit<'a>> {
    let (store, container) = (&found.store, found.container());
    let (target, added) = (store.target()?, growing_cat::addition(store)?);
    let mut reads = sight::reads_of_value(target)?;
    let is_test =
        |read: &Node| read.parent().is_some_and(|it| it.is(Kind::Test) && it.text().ends_with("None"));
    let join = store.value.walk().find(|node| node.is_concatenation() && node.contains(added))?;
    let operands = graph_kept::items(join.positional(0)?);
    reads.retain(|read| !operands.contains(read) && !is_test(read));
    if store.site.all(Role::Target).count() > 1 || !store.site.is_statement() {
        return None;
    }
    if reads.is_empty() {
        let edit = join.replaced(added.text());
        return Some(Culprit::new(store.site, Advice::NeverRead { container }, Some(vec![edit])));
    }
    let is_by_rows = join.is_call(&["cat", "concat", "concatenate"])
        && join.arguments().skip(1).all(|dimension| dimension.text() == "0")
        && operands.last() == Some(&added);
    let count = longest(reads.iter().map(|read| tail_read(*read, store.site)).collect::<Option<_>>()?)?;
    let edit = Some(join.suffixed(&format!("[-{count}:]"))).filter(|_| is_by_rows)?;
    Some(Culprit::new(store.site, Advice::KeepNewest { container, count }, Some(vec![edit])))
}

pub(crate) fn is_deque(store: &Store<'_>) -> bool {
    let makes_one = |made: &Node| made.is(Kind::Call) && made.find("deque").next().is_some();
    let place = store.place.outermost();
    [place, uses::named_by(place).0].into_iter().flat_map(Node::identities).any(|it| makes_one(&it))
}

/// The statement after which the list can be trimmed. After a loop over one batch's samples, once is enough.
pub(crate) fn after<'a>(store: &Store<'a>) -> Option<Node<'a>> {
    let inner = store.site.loops().next().filter(|inner| {
        inner.is(Kind::For)
            && inner.all(Role::Body).count() == 1
            && inner.step_loop().is_some()
            && !inner.is_step_loop()
            && store.place == store.place.outermost()
    });
    (!store.site.scope().is(Kind::Lambda)).then(|| inner.unwrap_or(store.site.statement()))
}
