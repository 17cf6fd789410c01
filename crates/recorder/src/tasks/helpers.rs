//! Counts the recorder's own threads, so that the interpreter is not finalised under them.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use whyoom_cpython::Gil;

use crate::state;

static CENSUSES: AtomicU32 = AtomicU32::new(0);
static WANTING_GIL: AtomicU32 = AtomicU32::new(0);

/// Counts one thread for as long as it lives.
pub struct Counted(&'static AtomicU32);

impl Counted {
    fn new(count: &'static AtomicU32) -> Self {
        count.fetch_add(1, Ordering::SeqCst);
        Counted(count)
    }

    pub fn census() -> Self {
        Counted::new(&CENSUSES)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::SeqCst);
    }
}

/// Leave for one of the recorder's threads to take the GIL. A thread that asks for the GIL of a
/// finalised interpreter is killed, so the recording's end waits until none of these is left.
pub struct GilPermit(#[expect(dead_code, reason = "it counts until it is dropped")] Counted);

impl GilPermit {
    /// `None` once the recording has ended.
    pub fn new() -> Option<Self> {
        // Checked after counting, since the end clears the flag and then waits for the count.
        Some(GilPermit(Counted::new(&WANTING_GIL))).filter(|_| state::is_recording())
    }

    /// For a thread that the recorder has started. `None` if the interpreter's layout is not known.
    #[allow(unsafe_code)]
    pub fn with_gil<T>(self, work: impl FnOnce(&mut Gil) -> T) -> Option<T> {
        // SAFETY: the interpreter is not finalised while a permit lives, and such a thread has no `Gil`.
        unsafe { Gil::with(work) }
    }
}

fn wait_for(count: &AtomicU32) {
    while count.load(Ordering::SeqCst) > 0 {
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Must be called without the GIL.
pub fn wait_until_gil_is_unwanted() {
    wait_for(&WANTING_GIL);
}

/// Lets the recorder's threads that want the GIL have it, for so long at most.
pub fn give_way(gil: &mut Gil, longest: Duration) {
    let start = Instant::now();
    gil.released(|| {
        while WANTING_GIL.load(Ordering::SeqCst) > 0 && start.elapsed() < longest {
            std::thread::sleep(Duration::from_millis(1));
        }
    });
}

/// Must be called without the GIL.
pub fn wait_for_censuses() {
    wait_for(&CENSUSES);
}

pub fn forget_after_fork() {
    [&CENSUSES, &WANTING_GIL].into_iter().for_each(|count| count.store(0, Ordering::Relaxed));
}
