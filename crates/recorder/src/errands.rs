//! Work that a hook asks for and cannot do under the lock: checkpoints, censuses, and calls into
//! Python. It runs on short-lived threads, so the program has no extra thread in between.

use std::ffi::{c_int, c_void};
use std::io::Write;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use whyoom_evidence::store;

use crate::python::api;
use crate::recorder::{RECORDER, RECORDING, with};
use crate::schedule::Order;
use crate::{census, native, settings};

/// How long an allocation waits for a census to begin. The wait must end: another thread may hold
/// the GIL while it waits for the allocator's mutex, which this one holds.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// A census that deadlocks is begun this many times in all.
const ATTEMPTS: u32 = 4;
/// Past this many files, a worker with nothing to tell leaves none, and past four times as many no
/// worker does: some programs start new ones for ever.
const CROWDED_FOLDER: usize = 128;

/// Censuses under way, and those of them that may still ask for the GIL.
static CENSUSES: AtomicU32 = AtomicU32::new(0);
static NEEDING_GIL: AtomicU32 = AtomicU32::new(0);
static WRITING: AtomicBool = AtomicBool::new(false);
static COUNTING_EPOCH: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, Default)]
pub struct Chores {
    pub census: Option<Order>,
    pub checkpoint: bool,
    pub count_epoch: bool,
    pub watch_malloc: bool,
    pub stop: bool,
}

impl Chores {
    #[inline]
    pub fn is_empty(self) -> bool {
        !(self.census.is_some() | self.checkpoint | self.count_epoch | self.watch_malloc | self.stop)
    }

    pub fn run(self) {
        if self.stop {
            return stop_program();
        }
        if self.count_epoch && !COUNTING_EPOCH.swap(true, Ordering::Relaxed) {
            // SAFETY: any thread may ask for a call at the main thread's next safe point.
            let refused = unsafe { api::Py_AddPendingCall(count_epoch, std::ptr::null_mut()) } != 0;
            COUNTING_EPOCH.fetch_and(!refused, Ordering::Relaxed);
        }
        if self.watch_malloc {
            spawn(native::watch_malloc);
        }
        match self.census {
            Some(order) => take_census_at(0, order),
            None if self.checkpoint && !WRITING.load(Ordering::Relaxed) => drop(spawn(write_checkpoint)),
            None => {}
        }
    }
}

pub fn censuses_running() -> u32 {
    CENSUSES.load(Ordering::Relaxed)
}

/// The threads that these counted do not exist in a forked child.
pub fn forget_after_fork() {
    [&CENSUSES, &NEEDING_GIL].into_iter().for_each(|count| count.store(0, Ordering::Relaxed));
    [&WRITING, &COUNTING_EPOCH].into_iter().for_each(|flag| flag.store(false, Ordering::Relaxed));
}

/// Starts a thread that takes none of the program's signals.
fn spawn(work: impl FnOnce() + Send + 'static) -> bool {
    // SAFETY: the sets are valid, and this thread's own mask is put back.
    unsafe {
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let started = std::thread::Builder::new().name("whyoom".into()).spawn(work).is_ok();
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        started
    }
}

/// Counts one thread for as long as it lives.
struct Counted(&'static AtomicU32);

impl Counted {
    fn new(count: &'static AtomicU32) -> Self {
        count.fetch_add(1, Ordering::SeqCst);
        Counted(count)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::SeqCst);
    }
}

/// Takes a census for the recorder at `depth` in the chain.
pub fn take_census_at(depth: usize, order: Order) {
    let (running, needing_gil) = (Counted::new(&CENSUSES), Counted::new(&NEEDING_GIL));
    // Checked after counting, since closing waits for the count: a thread that asks for the GIL of
    // a finalised interpreter is killed.
    if !RECORDING.load(Ordering::SeqCst) {
        return;
    }
    let (begun, wait) = mpsc::channel::<()>();
    let thread = api::PyGILState_GetThisThreadState();
    let started = spawn(move || {
        let attempt = |needing_gil: Counted, begun: Option<mpsc::Sender<()>>| {
            let child = census::begin(depth, order, thread, || drop(begun));
            drop(needing_gil);
            // The census names stacks, which the checkpoint must have.
            write_checkpoint();
            child.map_err(census::Loss::from).and_then(census::Child::wait)
        };
        let mut result = attempt(needing_gil, Some(begun));
        for _ in 1..ATTEMPTS {
            let needing_gil = Counted::new(&NEEDING_GIL);
            if result.as_ref().is_err_and(|loss| loss.by_chance) && RECORDING.load(Ordering::SeqCst) {
                result = attempt(needing_gil, None);
            }
        }
        if let Err(census::Loss { reason, .. }) = result {
            RECORDER
                .lock()
                .iter_mut()
                .flat_map(|r| r.at_depth(depth))
                .for_each(|r| r.add_gap(reason.clone()));
        }
        drop(running);
    });
    if !started {
        with(|recorder| recorder.add_gap("a census was lost, because no thread could be started".into()));
    } else if api::PyGILState_Check() == 0 {
        let _ = wait.recv_timeout(LONGEST_PAUSE);
    }
}

/// Waits, without the GIL, until no thread will ask for it, and if `finished` until all are done.
pub fn wait_for_censuses(finished: bool) {
    let count = if finished { &CENSUSES } else { &NEEDING_GIL };
    while count.load(Ordering::SeqCst) > 0 {
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub fn write_checkpoint() {
    write(false);
}

/// Ends the recording. Safe in a signal handler's `_exit` and in a `vfork` child: it gives up.
pub fn write_last_checkpoint() {
    write(true);
}

fn write(last: bool) {
    const PATIENCE: Duration = Duration::from_secs(2);
    let is_ours = |recorder: &crate::recorder::Recorder| {
        recorder.process.pid == std::process::id() && !recorder.process.finished
    };
    if !RECORDER.lock_within(PATIENCE).is_some_and(|guard| guard.as_ref().is_some_and(is_ours)) {
        return;
    }
    let start = Instant::now();
    while WRITING.swap(true, Ordering::Acquire) {
        if start.elapsed() > PATIENCE {
            return;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    let _ = std::panic::catch_unwind(|| {
        let mut guard = RECORDER.lock();
        let Some(recorder) = guard.as_mut().filter(|recorder| is_ours(recorder)) else { return };
        if last {
            RECORDING.store(false, Ordering::SeqCst);
            recorder.process.finished = true;
        }
        // A helper process that never touched a tensor has nothing to tell.
        if !recorder.attached || (recorder.process.forked && recorder.allocations == 0) {
            return;
        }
        recorder.process.rank = settings::rank().or(recorder.stacks.spawned_rank).or(recorder.process.rank);
        let (process, sources) = (recorder.snapshot(), std::mem::take(&mut recorder.stacks.unsaved));
        let (folder, key, eventful) =
            (recorder.settings.folder.clone(), recorder.key.clone(), recorder.censuses > 0);
        let of_block = recorder.settings.block.is_some();
        drop(guard);

        let files = || std::fs::read_dir(&folder).map_or(0, |files| files.count());
        if last && process.worker && files() > CROWDED_FOLDER * if eventful { 4 } else { 1 } {
            return store::remove_process(&folder, &key);
        }
        let sources = sources.iter().try_for_each(|(file, text)| store::write_source(&folder, file, text));
        if let Err(error) = sources.and_then(|()| store::write_process(&folder, &key, process)) {
            RECORDING.store(false, Ordering::SeqCst);
            RECORDER.lock().iter_mut().for_each(|recorder| recorder.process.finished = true);
            // A worker can outlive the block that it was forked in, and that block's folder.
            if of_block && !folder.exists() {
                return;
            }
            let message = format!(
                "whyoom: recording has stopped, and the program goes on: cannot write to {}: {error}\n",
                folder.display()
            );
            let _ = std::io::stderr().write_all(message.as_bytes());
        }
    });
    WRITING.store(false, Ordering::Release);
}

/// Ends the recording, and has the main thread exit as by `sys.exit()`, so that `finally` blocks
/// run and output is flushed. The supervisor sees the marker, and ends a program that goes on.
fn stop_program() {
    unsafe extern "C" fn raise_exit(_: *mut c_void) -> c_int {
        // SAFETY: pending calls run with the GIL.
        unsafe { api::PyErr_SetNone(api::PyExc_SystemExit) };
        -1
    }
    let folder = with(|recorder| recorder.settings.folder.clone());
    write_last_checkpoint();
    let _ = store::write_marker(&folder.join(store::STOPPED_MARKER), "");
    // SAFETY: any thread may ask for a call at the main thread's next safe point.
    unsafe { api::Py_AddPendingCall(raise_exit, std::ptr::null_mut()) };
}

/// Reads the variable of the loop around the steps, which needs the GIL.
unsafe extern "C" fn count_epoch(_: *mut c_void) -> c_int {
    COUNTING_EPOCH.store(false, Ordering::Relaxed);
    with(|recorder| {
        let (layout, (code, name)) = (recorder.layout.as_ref()?, recorder.steps.epoch_counter()?);
        let frame = layout
            .frames(api::PyGILState_GetThisThreadState())
            .find(|&frame| layout.code(frame).0 == *code)?;
        let value = layout.variable(frame, name)?;
        recorder.steps.count_epoch(value.0);
        Some(())
    });
    0
}
