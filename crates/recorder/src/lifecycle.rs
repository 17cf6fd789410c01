//! The beginning and the end of a recording, and what happens to it at a fork.

use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Once, RwLockWriteGuard};

use dlmalloc::Dlmalloc;
use whyoom_evidence::{Exception, Source};
use whyoom_interpose::Patch;
use whyoom_knowledge::objects::torch::tells_of_failure;
use whyoom_system::log;
use whyoom_system::log::Panics;

use crate::allocator::HEAP;
use crate::locator::Parsed;
use crate::lock::Guard;
use crate::patches::PATCHES;
use crate::recorder::Recorder;
use crate::settings::Settings;
use crate::state::{self, State};
use crate::{hooks, os, spare, tasks};

static IS_NEW_CHILD: AtomicBool = AtomicBool::new(false);

/// Prepares to record this process; `false` if that is already so. Needs the GIL.
pub fn start(settings: Settings) -> bool {
    static PREPARED: Once = Once::new();
    PREPARED.call_once(|| {
        // A panic is reported as a gap in the evidence. The command has said so if there can be no log.
        let _ = log::start(Panics::OnlyLogged);
        // This first call takes the loader's lock, which no hook may wait for.
        os::malloc_totals();
        spare::set_aside();
        os::around_forks(before_fork, after_fork, after_fork_in_child);
    });
    let (layout, folder) = (whyoom_cpython::detect(), settings.folder.clone());
    let Some(mut state) = state::lock() else { return false };
    if state.recorders.first().is_some_and(|outermost| !outermost.process.finished) {
        return false;
    }
    *state = State { recorders: vec![Recorder::new(settings, layout)], attached: false };
    drop(state);
    state::take_ownership();
    state::set_recording(true);
    log!("recorder: recording into {}; the layout is known: {}", folder.display(), layout.is_some());
    true
}

/// Hooks torch, which has just been imported. Needs the GIL.
pub fn attach() {
    if state::while_recording(|state| std::mem::replace(&mut state.attached, true)) == Some(false) {
        let gaps = hooks::install();
        log!("recorder: torch is hooked, with the gaps {gaps:?}");
        state::each(|recorder| recorder.process.gaps.extend(gaps.clone()));
        tasks::write_checkpoint();
    }
}

/// Gives the text of code that has no file, such as a notebook's cell.
pub fn add_source(file: String, text: String) {
    let parsed = Parsed::new(file, Some(Source::Text(text)), true);
    state::each(|recorder| recorder.add_source(&parsed));
}

/// Notes the exception that is ending the program or the innermost block. Whether each frame is the
/// user's is filled in here.
pub fn note_exception(mut exception: Exception) {
    state::while_recording(|state| {
        let recorder = state.recorders.last_mut()?;
        exception.traceback.iter_mut().for_each(|frame| frame.user = recorder.settings.is_users(&frame.file));
        // An extension that was built apart from torch raises its errors by itself.
        if tells_of_failure(&exception.message) {
            recorder.raise_failure();
        }
        recorder.process.exception.replace(exception)
    });
}

/// Ends the recording. Censuses under way finish by themselves. Must be called without the GIL.
pub fn finish() {
    tasks::wait_until_gil_is_unwanted();
    tasks::write_last_checkpoint();
    state::set_recording(false);
    tasks::wait_until_gil_is_unwanted();
}

/// The locks that a thread holds while it forks, so that the child finds each whole and free. One is
/// missing if the fork is made by a signal handler that has interrupted its holder.
struct HeldLocks {
    _heap: Option<Guard<'static, Dlmalloc>>,
    _state: Option<Guard<'static, State>>,
    _patches: Option<Guard<'static, Vec<Patch>>>,
    _listing: Option<RwLockWriteGuard<'static, ()>>,
}

thread_local! {
    // With no destructor to register, the first use allocates nothing.
    static HELD: RefCell<std::mem::ManuallyDrop<Option<HeldLocks>>> = const { RefCell::new(std::mem::ManuallyDrop::new(None)) };
}

extern "C" fn before_fork() {
    let held = HeldLocks {
        _listing: whyoom_interpose::pause_listing(),
        _patches: PATCHES.lock(),
        _state: state::lock(),
        _heap: HEAP.lock(),
    };
    HELD.with_borrow_mut(|slot| slot.replace(held));
}

extern "C" fn after_fork() {
    HELD.with_borrow_mut(|slot| slot.take());
}

/// A forked child is a process of its own, with accounts of its own.
extern "C" fn after_fork_in_child() {
    let has_state = HELD.with_borrow_mut(|slot| slot.take()).is_some_and(|held| held._state.is_some());
    tasks::forget_after_fork();
    let Some(mut state) = has_state.then(state::lock).flatten() else { return state::set_recording(false) };
    let Some(parent) = state.recorders.first().filter(|parent| !parent.process.finished) else { return };
    let mut child = Recorder::new(parent.settings.clone(), whyoom_cpython::detected());
    (child.process.forked, child.process.rank) = (true, parent.process.rank);
    // Freeing the parent's accounts would copy their pages.
    std::mem::forget(std::mem::replace(&mut state.recorders, vec![child]));
    state::take_ownership();
    IS_NEW_CHILD.store(true, Ordering::Relaxed);
}

/// The rest of a forked child's start, which only one that makes tensors needs. No lock may be held.
pub(crate) fn after_fork_at_first_task() {
    if IS_NEW_CHILD.swap(false, Ordering::Relaxed) {
        crate::blocks::attached::watch_lease();
    }
}
