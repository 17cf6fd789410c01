//! From Python 3.12: a tool of `sys.monitoring`. Its events come from every thread, and turning them on or off runs no
//! audit hook.

use std::ffi::{CStr, c_int, c_long};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering};

use pyo3_ffi::{self as ffi, PyObject};

use super::{Event, Listener, deliver};
use crate::{Code, Gil, Owned};

/// The ids that Python has set aside for no kind of tool.
const SPARE_TOOLS: [c_int; 2] = [4, 3];
const NO_TOOL: c_int = -1;
/// Like a trace function's, with a jump for each turn of a loop that is all on one line.
const EVENTS: [(&CStr, Option<Event>); 9] = [
    (c"PY_START", Some(Event::Call)),
    (c"PY_RESUME", Some(Event::Call)),
    (c"PY_THROW", Some(Event::Call)),
    (c"LINE", Some(Event::Line)),
    (c"JUMP", None),
    (c"PY_RETURN", Some(Event::Return)),
    (c"PY_YIELD", Some(Event::Return)),
    (c"PY_UNWIND", Some(Event::Return)),
    (c"RAISE", Some(Event::Exception)),
];

/// They change only with the GIL. One tracer at a time has the tool, and is known by its callback's address.
static TOOL: AtomicI32 = AtomicI32::new(NO_TOOL);
static OWNER: AtomicUsize = AtomicUsize::new(0);

pub(super) fn owner() -> Option<usize> {
    (TOOL.load(Ordering::Relaxed) != NO_TOOL).then(|| OWNER.load(Ordering::Relaxed))
}

/// Registering a callback runs audit hooks.
pub(super) fn start(_: &mut Gil, callback: ffi::PyCFunctionFast) -> Option<()> {
    if let Some(owner) = owner() {
        return (owner == callback as usize).then_some(());
    }
    // SAFETY: the GIL is held, each format matches its arguments, and a function's definition is never freed.
    unsafe {
        let monitoring = monitoring()?;
        let take = |&tool: &c_int| {
            let taken = ffi::PyObject_CallMethod(
                monitoring,
                c"use_tool_id".as_ptr(),
                c"is".as_ptr(),
                tool,
                c"whyoom".as_ptr(),
            );
            Owned::of_result(taken).is_some()
        };
        let tool = SPARE_TOOLS.into_iter().find(take)?;
        let definition = Box::leak(Box::new(ffi::PyMethodDef {
            ml_name: c"whyoom".as_ptr(),
            ml_meth: ffi::PyMethodDefPointer { PyCFunctionFast: callback },
            ml_flags: ffi::METH_FASTCALL,
            ml_doc: std::ptr::null(),
        }));
        let register = |(position, (name, _)): (usize, &(&CStr, _))| {
            let events = Owned::of_result(ffi::PyObject_GetAttrString(monitoring, c"events".as_ptr()))?;
            let event = Owned::of_result(ffi::PyObject_GetAttrString(pointer(&events), name.as_ptr()))?;
            let position = Owned::of_result(ffi::PyLong_FromSize_t(position))?;
            let function =
                Owned::of_result(ffi::PyCFunction_NewEx(definition, pointer(&position), null_mut()))?;
            let (method, format) = (c"register_callback".as_ptr(), c"iOO".as_ptr());
            Owned::of_result(ffi::PyObject_CallMethod(
                monitoring,
                method,
                format,
                tool,
                pointer(&event),
                pointer(&function),
            ))?;
            // From 3.14, giving the id back drops the callbacks, and one of them is running then.
            std::mem::forget(function);
            event.get().integer()
        };
        let events: Option<i64> = EVENTS.iter().enumerate().map(register).sum();
        // A hook may have let another thread start meanwhile.
        if events
            .filter(|_| owner().is_none())
            .and_then(|events| set_events(tool, events as c_long))
            .is_none()
        {
            release(tool);
            return (owner() == Some(callback as usize)).then_some(());
        }
        TOOL.store(tool, Ordering::Relaxed);
        OWNER.store(callback as usize, Ordering::Relaxed);
        Some(())
    }
}

pub(super) fn stop(_: &mut Gil) {
    // SAFETY: the GIL is held.
    unsafe { release(TOOL.swap(NO_TOOL, Ordering::Relaxed)) };
}

/// Its `self` is a position in [`EVENTS`].
pub(super) unsafe extern "C" fn callback<L: Listener>(
    position: *mut PyObject,
    arguments: *mut *mut PyObject,
    count: isize,
) -> *mut PyObject {
    // SAFETY: Python code calls it, with the GIL. A jump's arguments are its code and two offsets in that.
    unsafe {
        let jumps_back_on_its_line = || {
            let &[code, from, to] = std::slice::from_raw_parts(arguments, count as usize) else {
                return None;
            };
            let (from, to) = (ffi::PyLong_AsLong(from) as u32, ffi::PyLong_AsLong(to) as u32);
            let code = Code::at(code as usize, crate::detected()?);
            (to <= from && code.line(to) == code.line(from)).then_some(Event::Line)
        };
        // Up to 3.13, the next tool to have that id inherits the callbacks.
        if owner().is_some() {
            deliver::<L>(|| EVENTS.get(ffi::PyLong_AsSize_t(position))?.1.or_else(jumps_back_on_its_line));
        }
        ffi::Py_NewRef(ffi::Py_None())
    }
}

fn pointer(object: &Owned<'_>) -> *mut PyObject {
    object.get().address() as *mut PyObject
}

/// # Safety
/// Like the two below, it needs the GIL.
unsafe fn monitoring() -> Option<*mut PyObject> {
    // SAFETY: the caller's promise; `sys` keeps the module alive.
    Some(unsafe { ffi::PySys_GetObject(c"monitoring".as_ptr()) }).filter(|found| !found.is_null())
}

unsafe fn set_events(tool: c_int, events: c_long) -> Option<()> {
    // SAFETY: the caller's promise, and the format matches the arguments.
    unsafe {
        Owned::of_result(ffi::PyObject_CallMethod(
            monitoring()?,
            c"set_events".as_ptr(),
            c"il".as_ptr(),
            tool,
            events,
        ))
        .map(drop)
    }
}

unsafe fn release(tool: c_int) -> Option<()> {
    let tool = Some(tool).filter(|&tool| tool != NO_TOOL)?;
    // SAFETY: as above.
    unsafe {
        set_events(tool, 0);
        Owned::of_result(ffi::PyObject_CallMethod(
            monitoring()?,
            c"free_tool_id".as_ptr(),
            c"i".as_ptr(),
            tool,
        ))
        .map(drop)
    }
}
