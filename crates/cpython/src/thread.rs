//! The interpreter's threads.

use pyo3_ffi as ffi;

use crate::frame::{Frame, RunningFrame, chain};
use crate::layout::THREAD_NEWER;
use crate::{Gil, raw};

/// Names a thread's Python state. A later thread may be given the same one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct ThreadId(pub(crate) usize);

impl ThreadId {
    /// The default if the calling thread has no Python state. It needs no GIL.
    #[inline(always)]
    pub fn current() -> ThreadId {
        // SAFETY: it only reads a thread-local value.
        ThreadId(unsafe { ffi::PyGILState_GetThisThreadState() } as usize)
    }
}

/// A thread that cannot run or end, since this one holds the GIL.
#[derive(Clone, Copy)]
pub struct Thread<'py> {
    state: usize,
    gil: &'py Gil,
}

impl Gil {
    /// Every thread, newest first.
    pub fn threads(&self) -> impl Iterator<Item = Thread<'_>> {
        // SAFETY: a state is deleted only with the GIL, and new ones are added at the head.
        unsafe {
            let newest = self.newest_whole_state() as *mut ffi::PyThreadState;
            let some = |state: *mut ffi::PyThreadState| (!state.is_null()).then_some(state);
            let states =
                std::iter::successors(some(newest), move |&state| some(raw::PyThreadState_Next(state)));
            states.map(|state| Thread { state: state as usize, gil: self })
        }
    }

    /// A native thread makes its state without the GIL, and Python 3.11 puts it at the head of the list before filling
    /// it in. Until then it has no successor, and giving it a trace function crashes. So the head is found from behind.
    fn newest_whole_state(&self) -> usize {
        let layout = self.layout();
        // SAFETY: a state is deleted only with the GIL, and starts as zeros.
        unsafe {
            if layout.minor != 11 {
                return raw::PyInterpreterState_ThreadHead(ffi::PyInterpreterState_Get()) as usize;
            }
            let is_whole =
                |&state: &usize| state != 0 && raw::read::<usize>(state, layout.thread_frame.0) != 0;
            let newer = |&state: &usize| Some(raw::read::<usize>(state, THREAD_NEWER)).filter(is_whole);
            let own = self.this_thread().state;
            std::iter::successors(Some(own), newer).last().unwrap_or(own)
        }
    }

    pub fn thread(&self, id: ThreadId) -> Option<Thread<'_>> {
        self.threads().find(|thread| thread.id() == id)
    }

    pub fn this_thread(&self) -> Thread<'_> {
        // SAFETY: the thread that holds the GIL has a state.
        Thread { state: unsafe { ffi::PyThreadState_Get() } as usize, gil: self }
    }
}

impl<'py> Thread<'py> {
    pub fn id(self) -> ThreadId {
        ThreadId(self.state)
    }

    /// Its frames that have begun to run, innermost first.
    pub fn frames(self) -> impl Iterator<Item = RunningFrame<'py>> {
        self.frames_after(0)
    }

    /// The same without the innermost frame, whether or not that has begun.
    pub fn callers(self) -> impl Iterator<Item = RunningFrame<'py>> {
        self.frames_after(1)
    }

    fn frames_after(self, skipped: usize) -> impl Iterator<Item = RunningFrame<'py>> {
        let layout = self.gil.layout();
        // SAFETY: no frame comes or goes while the GIL is held.
        let frames = unsafe { chain(layout, self.state).map(|frame| RunningFrame(Frame::at(frame, layout))) };
        frames.skip(skipped).filter(|frame| frame.offset().is_some())
    }

    /// The address of its trace function; 0 if it has none.
    pub(crate) fn tracer(self) -> usize {
        // SAFETY: every thread state has this field.
        unsafe { raw::read(self.state, self.gil.layout().thread_tracer) }
    }
}
