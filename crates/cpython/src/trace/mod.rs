//! Events for each line of every thread. They do not show in `sys.gettrace()`, copy no frame's variables, and never
//! displace a debugger's.
//!
//! Nothing here but [`Tracer::install`] runs an audit hook. On one of the program's threads a hook could take a signal
//! that is meant for the program, or give up the GIL and let a thread end whose state is being changed.

mod monitoring;
mod threads;

use pyo3_ffi as ffi;

use crate::Gil;
use crate::raw::{self, TraceFunction};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The innermost frame has just been entered or resumed.
    Call,
    /// It is about to run a line.
    Line,
    /// It is about to return or yield.
    Return,
    Exception,
}

/// Whose trace functions some threads have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Status {
    /// All have this tracer's.
    Traced,
    /// Some have none, such as a thread that has just started.
    Untraced,
    /// A debugger, a coverage tool or another tracer has at least one.
    Taken,
}

pub struct Tracer(TraceFunction, ffi::PyCFunctionFast);

/// Receives the events.
pub trait Listener {
    fn on_event(gil: &mut Gil, event: Event);
}

/// # Safety
/// This thread must hold the GIL, and have no `Gil` in use.
unsafe fn deliver<L: Listener>(event: impl FnOnce() -> Option<Event>) {
    // A panic must not unwind into the interpreter.
    let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        // SAFETY: the caller's promise.
        event().zip(unsafe { Gil::assume() }).map(|(event, mut gil)| L::on_event(&mut gil, event))
    }));
}

fn has_monitoring(gil: &Gil) -> bool {
    gil.layout().minor >= 12
}

impl Tracer {
    /// Keep it in a `static`: a generic function need not have the same address twice.
    pub const fn new<L: Listener>() -> Tracer {
        Tracer(threads::trace::<L>, monitoring::callback::<L>)
    }

    fn is_monitoring(&self) -> bool {
        monitoring::owner() == Some(self.1 as usize)
    }

    fn status_of(&self, tracer: usize) -> Status {
        match tracer {
            0 if self.is_monitoring() => Status::Traced,
            0 if monitoring::owner().is_none() => Status::Untraced,
            _ if tracer == self.0 as usize => Status::Traced,
            _ => Status::Taken,
        }
    }

    pub fn status(&self, gil: &Gil) -> Status {
        gil.threads().map(|thread| self.status_of(thread.tracer())).max().unwrap_or(Status::Untraced)
    }

    /// Cheap enough to ask at every event.
    pub fn status_of_newest_thread(&self, gil: &Gil) -> Status {
        gil.threads().next().map_or(Status::Untraced, |thread| self.status_of(thread.tracer()))
    }

    /// Traces every thread; `false` if any has another's trace function, or an audit hook forbids it. The calling
    /// thread must not be one of the program's.
    pub fn install(&self, gil: &mut Gil) -> bool {
        // SAFETY: the GIL is held. Audit hooks run, but no object is borrowed.
        let is_allowed = || unsafe {
            raw::PySys_Audit(c"sys.settrace".as_ptr(), std::ptr::null()) == 0 || {
                ffi::PyErr_Clear();
                false
            }
        };
        self.status(gil) != Status::Taken
            && is_allowed()
            && (!has_monitoring(gil) || monitoring::start(gil, self.1).is_some())
            && self.extend(gil)
    }

    /// Once it is installed: traces the threads that have started since.
    pub fn extend(&self, gil: &mut Gil) -> bool {
        if !has_monitoring(gil) && self.status(gil) != Status::Taken {
            threads::replace(gil, 0, self.0 as usize);
        }
        self.status(gil) == Status::Traced
    }

    pub fn remove(&self, gil: &mut Gil) {
        if self.is_monitoring() {
            monitoring::stop(gil);
        } else if !has_monitoring(gil) {
            threads::replace(gil, self.0 as usize, 0);
        }
    }
}
