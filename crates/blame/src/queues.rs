//! A queue that is filled faster than it is emptied, or never emptied.

use whyoom_source::{Edit, Kind, Node, Store};

use crate::advice::Advice;
use crate::containers::ENTRIES;
use crate::sight;

pub(crate) const PUTS: &[&str] = &["put", "put_nowait"];

pub(crate) fn advise(store: &Store<'_>, queue: String) -> (Advice, Option<Vec<Edit>>) {
    without_reader(store, &queue).unwrap_or_else(|| (Advice::BoundQueue { queue }, bound_queue(store)))
}

/// No code that can run takes anything out, so only the newest entry need stay. Among threads, trimming would be a race.
fn without_reader(store: &Store<'_>, container: &str) -> Option<(Advice, Option<Vec<Edit>>)> {
    let mut reads = sight::reads_of_value(store.place)?;
    reads.retain(|read| !read.method_call().is_some_and(|call| call.is_call(PUTS)));
    let is_made = |write: &Node| {
        let is_plain = |made: Node| made.comes_from(&["queue"]) && made.is_call(&["Queue", "SimpleQueue"]);
        write.given().is_some_and(|from| is_plain(from.node)) && write.statement().children().count() == 2
    };
    let writes = store.place.identities().into_iter().filter(|it| it.is_written()).collect::<Vec<_>>();
    if writes.is_empty()
        || store.site.project.mentions("Thread")
        || !writes.iter().all(is_made)
        || reads.iter().any(|read| read.may_run() || read.function().is_some_and(sight::may_be_looked_up))
    {
        return None;
    }
    let advice = match reads.first().and_then(|read| read.function()) {
        Some(reader) => {
            Advice::ReaderNeverCalled { container: container.into(), function: reader.name().into() }
        }
        None => Advice::NeverRead { container: container.into() },
    };
    let statement = store.site.parent().filter(|it| it.is(Kind::Effect));
    let lines = format!("while {0}.qsize() > 1:\n\t{0}.get_nowait()", store.place.text());
    Some((advice, statement.and_then(|it| Some(vec![it.followed_by(&lines)?]))))
}

fn bound_queue(store: &Store<'_>) -> Option<Vec<Edit>> {
    let is_queue = |node: &Node| node.is_call(&["Queue"]) && node.arguments().next().is_none();
    let queue = store.place.identities().into_iter().find(is_queue)?;
    // With no reader on another thread, a full queue would stop the program for good.
    let threaded = !queue.project.calls_of(&["Thread"]).is_empty() && store.site.name() == "put";
    queue.with_keyword(&format!("maxsize={ENTRIES}")).filter(|_| threaded).map(|edit| vec![edit])
}
