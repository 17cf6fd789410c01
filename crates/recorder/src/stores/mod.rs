//! Seeing which line makes a holder grow. Once a census has named some that do, a native trace
//! function reads them again after each line of each thread, for about one step.
//!
//! Until then this costs nothing, and then only as much as its budget. It gives way to any other trace
//! function, runs none of the program's code, and has no reference to any of its objects.

mod candidates;
mod holder;
mod lines;
mod measure;
mod pacing;
mod ring;
mod route;
mod tally;

pub use candidates::{Candidate, candidates, explains_growth};
use holder::{Holder, Purpose};
use lines::{Lines, Moment};
use tally::Doubt;
use whyoom_cpython::Gil;
use whyoom_cpython::trace::{Event, Listener, Status, Tracer};
use whyoom_evidence::{Change, HolderPath, Step};
use whyoom_knowledge::loops::launches_thread;
use whyoom_system::log;

use crate::lock::Lock;
use crate::objects::Torch;
use crate::settings::Settings;
use crate::state;

/// What one watch may cost, in visits to objects: a second or so. Time would not do, since on a busy
/// machine it runs out with nothing seen.
const BUDGET: u64 = 20_000_000;
/// What an event costs in the same unit.
const EVENT_COST: u64 = 10;
/// A holder that has been seen to grow is watched until one whole step has passed, so that every line
/// that changes it in a step is seen, or for this many changes.
const WHOLE_STEP: Step = 2;
const ENOUGH_CHANGES: u64 = 128;
/// Each is read again at every line.
const MOST_HOLDERS: usize = 24;
/// The step is looked up once in this many events.
const BETWEEN_REVIEWS: u32 = 64;

static TRACER: Tracer = Tracer::new::<Events>();
/// Only a thread that holds the GIL takes this.
static WATCH: Lock<Option<Watch>> = Lock::new(None);

struct Watch {
    /// A forked child has its parent's trace function, and holders of its own.
    pid: u32,
    settings: Settings,
    torch: Option<Torch>,
    holders: Vec<Holder>,
    lines: Lines,
    budget: Budget,
}

struct Budget {
    events: u32,
    spent: u64,
    first_step: Step,
    /// What has grown in so many steps should grow again within twice as many.
    last_step: Step,
    /// The latest step in which a holder was awaited.
    awaited_step: Step,
}

/// Starts to watch these holders, besides any that are being watched.
pub fn begin(gil: &mut Gil, settings: &Settings, candidates: &[Candidate]) {
    let step = state::with(|recorder| recorder.step());
    if !TRACER.install(gil) {
        return log!("stores: not watched, since another trace function is set or none may be");
    }
    let Some(mut guard) = WATCH.lock() else { return };
    let pid = std::process::id();
    let mut holders = guard.take().filter(|watch| watch.pid == pid).map_or(Vec::new(), |watch| watch.holders);
    let mut torch = Torch::find(gil);
    let tensors = torch.as_mut().and_then(|torch| torch.tensors(gil));
    let mut wanted: Vec<_> =
        candidates.iter().flat_map(|it| Holder::all(gil, tensors.as_ref(), it)).collect();
    wanted.sort_by_key(|holder| holder.purpose == Purpose::Beside);
    for new in wanted {
        if holders.len() < MOST_HOLDERS && !holders.iter().any(|old| is_same(&old.path, &new.path)) {
            log!("stores: watching {}, at {:?}", new.path, new.tally.first);
            holders.push(new);
        }
    }
    drop(tensors);
    let budget = Budget {
        events: 0,
        spent: 0,
        first_step: step,
        last_step: 3 * step + WHOLE_STEP,
        awaited_step: step,
    };
    *guard = Some(Watch { pid, settings: settings.clone(), torch, holders, lines: Lines::default(), budget });
}

fn is_same(one: &HolderPath, other: &HolderPath) -> bool {
    one.links.len() == other.links.len() && one.starts_with(other)
}

struct Events;

impl Listener for Events {
    fn on_event(gil: &mut Gil, event: Event) {
        // Threads that have just started are traced from their first line.
        let newest = TRACER.status_of_newest_thread(gil);
        let mut goes_on = state::is_recording() && (newest == Status::Traced || TRACER.extend(gil));
        // Only a forked child can find it taken: no thread gives up the GIL while it has the lock.
        let Some(mut guard) = WATCH.try_lock() else { return TRACER.remove(gil) };
        // A panic leaves no watch, so the next event ends the tracing.
        let mut watch = guard.take();
        goes_on = goes_on && watch.as_mut().is_some_and(|watch| watch.on_event(gil, event, newest));
        if goes_on {
            *guard = watch;
            return;
        }
        drop(guard);
        TRACER.remove(gil);
        if let Some(Watch { budget, .. }) = watch {
            log!("stores: the watch has ended, after {} events and {} visits", budget.events, budget.spent);
        }
    }
}

impl Watch {
    /// Returns whether to go on.
    fn on_event(&mut self, gil: &Gil, event: Event, newest: Status) -> bool {
        let mut moment = self.lines.at_event(gil, &self.settings, event);
        moment.after_other_thread |= newest != Status::Traced;
        if self.torch.as_ref().is_some_and(|torch| torch.is_tracing(gil)) {
            self.holders.iter_mut().for_each(Holder::pass_over);
            self.budget.spent += EVENT_COST;
            return self.budget.spent < BUDGET;
        }
        let tensors = self.torch.as_mut().and_then(|torch| torch.tensors(gil));
        let spent = &mut self.budget.spent;
        let poll = |(index, holder): (usize, &mut Holder)| {
            Some((index, holder.poll(gil, tensors.as_ref(), moment.next, spent)?))
        };
        let changes: Vec<_> = self.holders.iter_mut().enumerate().filter_map(poll).collect();
        drop(tensors);

        let is_review = !changes.is_empty() || self.budget.events.is_multiple_of(BETWEEN_REVIEWS);
        // A thread that a debugger has taken could have made the change unseen.
        if is_review && (self.pid != std::process::id() || TRACER.status(gil) == Status::Taken) {
            return false;
        }
        if !changes.is_empty() {
            self.lines.note_store();
            self.record(gil, moment, &changes);
        }
        self.budget.events += 1;
        self.budget.spent += EVENT_COST;
        self.budget.spent < BUDGET && (!is_review || self.review())
    }

    fn record(&mut self, gil: &Gil, moment: Moment, changes: &[(usize, (Change, Doubt))]) {
        let Some(stack) = moment.stack(gil, &self.settings) else { return };
        // The new thread has no trace function until the next event, and may have run and ended by then.
        if stack.last().is_some_and(launches_thread) {
            return;
        }
        let least = if moment.after_other_thread { Doubt::OtherThread } else { Doubt::None };
        for &(index, (change, doubt)) in changes {
            let Holder { path, tally, .. } = &mut self.holders[index];
            tally.add(&stack, change, doubt.max(least));
            let believed = tally.believed();
            let stores: Vec<_> =
                believed.iter().map(|seen| (&seen.stack[..], seen.change, seen.times)).collect();
            state::each(|recorder| {
                recorder.note_stores(path, (tally.first.count, tally.last.count), &stores)
            });
        }
    }

    /// Lets go of the holders of which enough has been seen. Returns whether any is worth going on for.
    fn review(&mut self) -> bool {
        let step = state::with(|recorder| recorder.step());
        // The count begins again when what came before proves to be start-up.
        self.budget.first_step = self.budget.first_step.min(step);
        let has_seen_a_step = step >= self.budget.first_step + WHOLE_STEP;
        if self.holders.iter().any(|holder| holder.purpose == Purpose::Awaited) {
            self.budget.awaited_step = step;
        }
        self.holders.retain(|holder| {
            let has_served = match holder.purpose {
                Purpose::Awaited => holder.tally.has_seen_growth(),
                Purpose::Minor => true,
                Purpose::Beside => holder.tally.has_seen_growth() || step > self.budget.awaited_step,
            };
            let is_done = holder.tally.changes() >= ENOUGH_CHANGES || has_seen_a_step && has_served;
            !is_done && !holder.has_outgrown_reading()
        });
        !self.holders.is_empty() && (!has_seen_a_step || step <= self.budget.last_step)
    }
}
