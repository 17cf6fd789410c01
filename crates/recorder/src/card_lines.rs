//! Seeing which line takes a card's memory outside PyTorch. Libraries such as CuPy, NCCL and TensorRT
//! carry their own runtime, so their calls cannot be redirected. Instead, once such growth is suspected,
//! a trace function asks the driver what is free after each of the user's lines, for a few steps.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use whyoom_cpython::trace::{Event, Listener, Tracer};
use whyoom_cpython::{Gil, RunningFrame, ThreadId};
use whyoom_evidence::{Bytes, Device, Frame, OutsideLine, Step};
use whyoom_system::log;

use crate::driver::{self, RUNTIMES, Runtime};
use crate::lock::Lock;
use crate::settings::Settings;
use crate::tasks::GilPermit;
use crate::{os, state};

/// What one watch may cost, in events: a second or two. A question to the driver costs this many.
const BUDGET: u64 = 4_000_000;
const QUESTION_COST: u64 = 200;
/// It ends once a line has taken memory this often.
const ENOUGH_RISES: u64 = 8;

static TRACER: Tracer = Tracer::new::<Events>();
/// Only a thread that holds the GIL takes this.
static WATCH: Lock<Option<Watch>> = Lock::new(None);
/// The runtime and the card to watch, as `256 * runtime + card`.
static WANTED: AtomicUsize = AtomicUsize::new(0);

/// The address of a line's code, and its number.
type Key = (usize, u32);

struct Line {
    frame: Frame,
    seen: OutsideLine,
    time: Duration,
}

/// The card when a thread last went on to one of the user's lines.
struct Reading {
    thread: ThreadId,
    line: Key,
    free: Bytes,
    /// PyTorch's own calls to the driver so far.
    changes: u64,
    at: Instant,
}

struct Watch {
    /// A forked child has its parent's trace function, and no card.
    pid: u32,
    runtime: &'static Runtime,
    card: u8,
    settings: Settings,
    /// By the address of a file's name.
    is_users: FxHashMap<usize, bool>,
    lines: FxHashMap<Key, Line>,
    last: Option<Reading>,
    start: Instant,
    spent: u64,
    /// What has grown a few times in so many steps should do so again within a few times as many.
    last_step: Step,
}

/// Has a card watched soon after the main thread's next safe point. It needs no GIL.
pub fn watch_soon(runtime: usize, card: u8) {
    WANTED.store(256 * runtime + usize::from(card), Ordering::Relaxed);
    // The caller may hold the allocator's mutex, and the tracer is not installed from one of the program's threads.
    whyoom_cpython::call_soon(|_| {
        GilPermit::new().map(|permit| os::spawn(|| permit.with_gil(begin).unwrap_or_default()));
    });
}

fn begin(gil: &mut Gil) {
    let (wanted, pid) = (WANTED.load(Ordering::Relaxed), std::process::id());
    let (runtime, card) = (&RUNTIMES[wanted / 256], wanted as u8);
    let about = state::with(|recorder| {
        let is_known =
            recorder.accounts.ledger(Device::Cuda(card)).memory.outside_lines.iter().any(is_enough);
        (!is_known).then(|| (recorder.settings.clone(), recorder.step()))
    });
    let Some((settings, step)) = about.filter(|_| WATCH.lock().is_some_and(|watch| watch.is_none())) else {
        return;
    };
    if !TRACER.install(gil) {
        return log!("card: not watched, since another trace function is set or none may be");
    }
    log!("card: cuda:{card} grows outside PyTorch, so its lines are watched");
    let (is_users, lines, start) = (FxHashMap::default(), FxHashMap::default(), Instant::now());
    let last_step = 4 * step + ENOUGH_RISES;
    let watch =
        Watch { pid, runtime, card, settings, is_users, lines, last: None, start, spent: 0, last_step };
    WATCH.lock().map(|mut slot| slot.replace(watch));
}

fn is_enough(line: &OutsideLine) -> bool {
    line.rises >= ENOUGH_RISES
}

struct Events;

impl Listener for Events {
    fn on_event(gil: &mut Gil, event: Event) {
        // A panic leaves no watch, so the next event ends the tracing.
        let mut watch = WATCH.try_lock().and_then(|mut slot| slot.take());
        if state::is_recording() && watch.as_mut().is_some_and(|watch| watch.on_event(gil, event)) {
            WATCH.lock().map(|mut slot| std::mem::replace(&mut *slot, watch));
        } else {
            TRACER.remove(gil);
        }
    }
}

impl Watch {
    fn is_users(&mut self, frame: RunningFrame) -> bool {
        frame.file().is_some_and(|file| {
            let ask = || file.text().is_some_and(|file| self.settings.is_users(&file));
            *self.is_users.entry(file.address()).or_insert_with(ask)
        })
    }

    /// Returns whether to go on.
    fn on_event(&mut self, gil: &Gil, event: Event) -> bool {
        let thread = gil.this_thread();
        self.spent += 1;
        let Some(frame) = thread.frames().next().filter(|&frame| self.is_users(frame)) else {
            return self.spent < BUDGET;
        };
        if self.pid != std::process::id() {
            return false;
        }
        self.spent += QUESTION_COST;
        // Another card may have no context, and asking would make one.
        let may_ask = !driver::is_capturing() && self.runtime.card() == Some(self.card);
        let free = may_ask.then(|| self.runtime.memory()).flatten().map(|(free, _)| free);
        let (changes, at) = (driver::changes(), Instant::now());

        let is_own = |last: &Reading| last.thread == thread.id() && last.changes == changes;
        let mut has_enough = false;
        if let Some((last, free)) = self.last.take().filter(is_own).zip(free)
            && let Some(line) = self.lines.get_mut(&last.line)
        {
            line.time += at - last.at;
            line.seen.given_back += free.saturating_sub(last.free);
            if free < last.free {
                (line.seen.rises, line.seen.bytes) =
                    (line.seen.rises + 1, line.seen.bytes + last.free - free);
                has_enough = is_enough(&line.seen);
            }
            if free != last.free {
                self.publish();
            }
        }

        let next = match event {
            Event::Return => thread.callers().find(|&caller| self.is_users(caller)),
            _ => Some(frame),
        };
        if let Some((next, free)) = next.zip(free) {
            let (code, number) = (next.code(), next.line());
            self.lines.entry((code.address(), number)).or_insert_with(|| Line {
                frame: self.settings.frame(code.file(), code.function(), number),
                seen: OutsideLine::default(),
                time: Duration::ZERO,
            });
            let line = (code.address(), number);
            self.last = Some(Reading { thread: thread.id(), line, free, changes, at: Instant::now() });
        }
        !has_enough && self.spent < BUDGET && state::with(|recorder| recorder.step()) <= self.last_step
    }

    fn publish(&self) {
        state::each(|recorder| {
            let changed = self.lines.values().filter(|line| line.seen.bytes + line.seen.given_back > 0);
            let describe = |line: &Line| OutsideLine {
                stack: recorder.locator.tables.stacks.intern([&line.frame]),
                time_share: line.time.div_duration_f64(self.start.elapsed()),
                ..line.seen
            };
            let lines = changed.map(describe).collect();
            recorder.accounts.ledger(Device::Cuda(self.card)).memory.outside_lines = lines;
        });
    }
}
