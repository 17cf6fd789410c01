//! Work that a recorder asks for and cannot do under the lock. What takes long runs on short-lived
//! threads, so the program has no extra thread in between.

mod censuses;
mod checkpoints;
mod helpers;
mod sources;
mod stop;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

pub use censuses::take_census;
pub use checkpoints::{write_checkpoint, write_last_checkpoint};
pub use helpers::{GilPermit, wait_for_censuses, wait_until_gil_is_unwanted};
use sources::are_sources_wanted;
pub use sources::read_sources;
use whyoom_cpython::Gil;
use whyoom_steps::Value;

use crate::recorder::Tasks;
use crate::{malloc, object_stacks, os, state};

/// Whether a call of [`read_globals`], or of [`run_unlocked`] on the main thread, has yet to come.
static GLOBALS_ARE_DUE: AtomicBool = AtomicBool::new(false);
static RUN_IS_DUE: AtomicBool = AtomicBool::new(false);
/// How often the helper thread has been asked for since it began; 0 if there is none.
static HELPER_REQUESTS: AtomicU64 = AtomicU64::new(0);

/// Does all that the recorders ask for. The caller must hold no lock, whyoom's or an allocator's.
#[cold]
pub fn run_unlocked() {
    // One task can lead to another, as a sample leads to a census.
    while perform(|pending| (pending.take(), false)).0 {}
}

/// For a caller that holds the CUDA allocator's mutex. What reads files is left to the main thread's
/// next safe point or, since that thread may be waiting for this one, to a thread of its own.
#[cold]
pub fn run_in_allocator() {
    fn on_main_thread(gil: &mut Gil) {
        RUN_IS_DUE.store(false, Ordering::Relaxed);
        gil.released(run_unlocked);
    }
    if perform(|pending| pending.take_immediate()).1
        && !(os::is_main_thread() && call_once(&RUN_IS_DUE, on_main_thread))
    {
        run_on_helper_thread();
    }
}

/// One thread serves all that ask while it is at work.
fn run_on_helper_thread() {
    let serve = || {
        loop {
            let asked = HELPER_REQUESTS.load(Ordering::SeqCst);
            run_unlocked();
            if HELPER_REQUESTS.compare_exchange(asked, 0, Ordering::SeqCst, Ordering::SeqCst).is_ok() {
                break;
            }
        }
    };
    if HELPER_REQUESTS.fetch_add(1, Ordering::SeqCst) == 0 && !os::spawn(serve) {
        HELPER_REQUESTS.store(0, Ordering::SeqCst);
    }
}

/// Returns whether any recorder has asked for more meanwhile, and whether `take` has left any tasks.
fn perform(take: fn(&mut crate::recorder::Pending) -> (Tasks, bool)) -> (bool, bool) {
    let (mut has_more, mut has_left, mut next) = (false, false, 0);
    let take_next = |index: usize| {
        let of = |state: &mut state::State| {
            let recorder = state.recorders.get_mut(index)?;
            let (tasks, is_left) = take(&mut recorder.pending);
            Some((recorder.settings.folder.clone(), tasks, is_left))
        };
        state::while_recording(of).flatten()
    };
    while let Some((folder, tasks, is_left)) = take_next(next) {
        // A panic must not unwind into an allocator.
        has_more |= std::panic::catch_unwind(|| perform_for(&folder, next == 0, tasks)).unwrap_or(false);
        (has_left, next) = (has_left || is_left, next + 1);
    }
    (has_more, has_left)
}

/// Returns whether the recorder may now ask for more.
fn perform_for(folder: &std::path::Path, is_outermost: bool, tasks: Tasks) -> bool {
    let mut has_more = tasks.read_sources && read_sources();
    if let Some(query) = tasks.sample_host {
        let reading = query.read();
        let add = |state: &mut state::State| {
            let recorder = state.recorder(folder)?;
            recorder.add_host_reading(reading);
            Some(recorder.pending.any())
        };
        has_more |= state::while_recording(add) == Some(Some(true));
    }
    if let Some(thread) = tasks.stop.filter(|_| is_outermost) {
        stop::stop_program(thread);
        return false;
    }
    if tasks.measure_cards {
        crate::driver::measure_soon();
    }
    if tasks.read_globals {
        call_once(&GLOBALS_ARE_DUE, read_globals);
    }
    if tasks.watch_libraries && is_outermost {
        whyoom_cpython::call_soon(|gil| gil.released(object_stacks::watch_libraries));
    }
    if tasks.watch_malloc && is_outermost {
        os::spawn(malloc::watch);
    }
    match tasks.census {
        Some(request) => take_census(folder, request),
        None if tasks.checkpoint && is_outermost => checkpoints::write_in_background(),
        None => {}
    }
    has_more
}

/// Has the main thread call `work`, unless it is about to. Returns whether it will.
fn call_once(is_due: &AtomicBool, work: fn(&mut Gil)) -> bool {
    is_due.swap(true, Ordering::Relaxed) || whyoom_cpython::call_soon(work) || {
        is_due.store(false, Ordering::Relaxed);
        false
    }
}

/// Reads the global variables of the loops under way, which needs the GIL.
fn read_globals(gil: &mut Gil) {
    GLOBALS_ARE_DUE.store(false, Ordering::Relaxed);
    let read = |code: usize, name: &str| {
        let value = gil.this_thread().frames().find(|frame| frame.code().address() == code)?.variable(name);
        Some(
            value.map_or(Value::default(), |value| Value {
                address: value.address(),
                integer: value.integer(),
            }),
        )
    };
    if state::each(|recorder| recorder.read_loop_globals(&read)) {
        gil.released(run_unlocked);
    }
}

/// The threads that were at work do not exist in a forked child.
pub fn forget_after_fork() {
    helpers::forget_after_fork();
    checkpoints::forget_after_fork();
    HELPER_REQUESTS.store(0, Ordering::SeqCst);
    [&GLOBALS_ARE_DUE, &RUN_IS_DUE].into_iter().for_each(|is_due| is_due.store(false, Ordering::Relaxed));
}
