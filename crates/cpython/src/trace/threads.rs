//! Up to Python 3.11: a native trace function in each thread's state. It is written there directly, since the
//! interpreter's own call for that runs audit hooks.

use std::ffi::c_int;

use pyo3_ffi::PyObject;

use super::{Event, Listener, deliver};
use crate::layout::tracing_310;
use crate::{Gil, raw};

pub(super) extern "C" fn trace<L: Listener>(
    _: *mut PyObject,
    _: *mut PyObject,
    what: c_int,
    _: *mut PyObject,
) -> c_int {
    if let Some(&event) = [Event::Call, Event::Exception, Event::Line, Event::Return].get(what as usize) {
        // SAFETY: a trace function runs with the GIL, called by Python code.
        unsafe { deliver::<L>(|| Some(event)) };
    }
    0
}

/// Gives `new` to every thread whose trace function is `old`. 0 is none.
pub(super) fn replace(gil: &mut Gil, old: usize, new: usize) {
    let layout = gil.layout();
    for state in gil.threads().filter(|thread| thread.tracer() == old).map(|thread| thread.id().0) {
        // SAFETY: the GIL is held, so no thread runs or ends, and these are the fields that `sys.settrace` sets.
        unsafe {
            *((state + layout.thread_tracer) as *mut usize) = new;
            if let Some((enter, leave)) = raw::optional().enter_tracing.zip(raw::optional().leave_tracing) {
                // Leaving works out afresh whether the thread's frames are traced.
                enter(state as *mut _);
                leave(state as *mut _);
            } else {
                let is_on = new != 0 || raw::read::<usize>(state, tracing_310::PROFILER) != 0;
                let native_frame = raw::read::<usize>(state, tracing_310::NATIVE_FRAME);
                *((native_frame + tracing_310::IS_ON) as *mut c_int) = is_on.into();
            }
        }
    }
}
