//! The one place that knows how each version of CPython lays out its frames and code objects.
//! The offsets are those of 64-bit builds with the GIL.

use std::ffi::{CStr, c_int};

use super::{Obj, api};

/// `PyCode_Addr2Location`.
type Locate = unsafe extern "C" fn(Obj, c_int, *mut c_int, *mut c_int, *mut c_int, *mut c_int) -> c_int;

#[derive(Clone, Copy)]
pub struct Layout {
    pub minor: u32,
    pub tuple_items: usize,
    /// From the collector's youngest list to the one for frozen objects.
    pub frozen_list: usize,
    /// From a thread state to its newest frame, and the further hop that 3.11 and 3.12 need.
    thread_frame: (usize, Option<usize>),
    previous: usize,
    code: usize,
    instruction: usize,
    owner: usize,
    locals: usize,
    globals: usize,
    generator_frame: usize,
    bytecode: usize,
    first_traceable: usize,
    file: usize,
    flags: usize,
    first_line: usize,
    /// The bits that 3.14 uses to tag references in frames.
    tag: usize,
    locate: Option<Locate>,
}

const V310: Layout = Layout {
    minor: 10,
    tuple_items: 24,
    frozen_list: 80,
    thread_frame: (24, None),
    previous: 24,
    code: 32,
    instruction: 96,
    owner: 0,
    locals: 352,
    globals: 48,
    generator_frame: 16,
    bytecode: 0,
    first_traceable: 0,
    file: 104,
    flags: 36,
    first_line: 40,
    tag: 0,
    locate: None,
};
const V311: Layout = Layout {
    minor: 11,
    thread_frame: (56, Some(8)),
    previous: 48,
    instruction: 56,
    owner: 69,
    locals: 72,
    globals: 8,
    generator_frame: 80,
    bytecode: 184,
    first_traceable: 168,
    file: 112,
    flags: 48,
    first_line: 72,
    ..V310
};
const V312: Layout = Layout {
    minor: 12,
    thread_frame: (56, Some(0)),
    previous: 8,
    code: 0,
    owner: 70,
    globals: 24,
    generator_frame: 72,
    bytecode: 192,
    first_traceable: 176,
    first_line: 68,
    ..V311
};
const V313: Layout =
    Layout { minor: 13, thread_frame: (72, None), bytecode: 200, first_traceable: 184, ..V312 };
const V314: Layout = Layout {
    minor: 14,
    tuple_items: 32,
    frozen_list: 72,
    owner: 74,
    locals: 80,
    bytecode: 208,
    first_traceable: 192,
    tag: 3,
    ..V313
};

/// An interpreter frame; on 3.10, a frame object.
#[derive(Clone, Copy, PartialEq)]
pub struct Frame(Obj);

/// What a code object says of itself.
pub struct Code {
    pub file: String,
    pub function: String,
    pub first_line: u32,
    pub generator: bool,
    /// Module-level code keeps its variables in its globals.
    pub has_locals: bool,
}

impl Layout {
    /// The layout of the running interpreter, if it is known and agrees with the public API about
    /// the calling frame. Needs the GIL.
    pub fn detect() -> Option<Layout> {
        // SAFETY: the version is a static C string.
        let version = unsafe { CStr::from_ptr(api::Py_GetVersion()) }.to_string_lossy();
        let minor: u32 = version.strip_prefix("3.")?.split('.').next()?.parse().ok()?;
        let mut layout = [V310, V311, V312, V313, V314].into_iter().find(|layout| layout.minor == minor)?;
        // SAFETY: the function has this type, and a missing one is null, which is `None`.
        layout.locate = unsafe {
            std::mem::transmute::<*mut libc::c_void, Option<Locate>>(libc::dlsym(
                libc::RTLD_DEFAULT,
                c"PyCode_Addr2Location".as_ptr(),
            ))
        };
        // Pre-releases may differ, and a wrong offset cannot be tried safely.
        let release = version.split(' ').next()?.trim_end_matches('+');
        if version.contains("free-threading")
            || release.contains(char::is_alphabetic)
            || size_of::<usize>() != 8
        {
            return None;
        }
        // SAFETY: the caller holds the GIL; the frame keeps its code alive.
        let (code, line) = unsafe {
            let frame = api::PyEval_GetFrame().some()?;
            let code = api::PyFrame_GetCode(frame);
            code.release();
            (code, api::PyFrame_GetLineNumber(frame))
        };
        let frame = layout.frames(api::PyGILState_GetThisThreadState()).next()?;
        (layout.code(frame) == code && layout.line(frame) == line as u32).then_some(layout)
    }

    /// A thread's frames, innermost first. The thread must be this one, or not be running.
    #[inline]
    pub fn frames(&self, thread: api::ThreadState) -> impl Iterator<Item = Frame> {
        let (first, hop) = self.thread_frame;
        let newest = Obj(thread).some().and_then(|thread| thread.field::<Obj>(first).some());
        let newest = newest.and_then(|found| hop.map_or(Some(found), |hop| found.field::<Obj>(hop).some()));
        // Owners from 3 up mark entries from C, which have no code of their own.
        let is_real = |frame: &Obj| self.minor < 12 || frame.field::<u8>(self.owner) < 3;
        std::iter::successors(newest, |frame| frame.field::<Obj>(self.previous).some())
            .filter(is_real)
            .map(Frame)
    }

    #[inline]
    pub fn code(&self, frame: Frame) -> Obj {
        Obj(frame.0.field::<usize>(self.code) & !self.tag)
    }

    /// A number that is the same just when the code and the place in it are.
    #[inline]
    pub fn position(&self, frame: Frame) -> usize {
        if self.minor == 10 {
            self.code(frame).0 ^ ((frame.0.field::<u32>(self.instruction) as usize) << 47)
        } else {
            frame.0.field(self.instruction)
        }
    }

    /// The byte offset of the running instruction, unless the frame is still being set up.
    pub fn offset(&self, frame: Frame) -> Option<u32> {
        if self.minor == 10 {
            return u32::try_from(frame.0.field::<i32>(self.instruction) * 2).ok();
        }
        let code = self.code(frame);
        let offset = frame.0.field::<usize>(self.instruction).checked_sub(code.0 + self.bytecode)? as u32;
        (offset >= code.field::<u32>(self.first_traceable) * 2).then_some(offset)
    }

    pub fn line(&self, frame: Frame) -> u32 {
        // SAFETY: the frame keeps its code alive, and the function only reads its line table.
        let line = |offset: u32| unsafe { api::PyCode_Addr2Line(self.code(frame), offset as i32) };
        self.offset(frame).map_or(0, |offset| line(offset).max(0) as u32)
    }

    /// The lines and columns of the expression that is running. Unlike the offset, they stay the same
    /// when the interpreter specialises a call, which 3.10 does not do.
    pub fn expression(&self, frame: Frame, offset: u32) -> [c_int; 4] {
        let mut span = [offset as c_int, 0, 0, 0];
        if let Some(locate) = self.locate {
            let [line, column, end_line, end_column] = &mut span;
            // SAFETY: the frame keeps its code alive, and the function only reads its line table.
            unsafe { locate(self.code(frame), offset as c_int, line, column, end_line, end_column) };
        }
        span
    }

    pub fn globals(&self, frame: Frame) -> Obj {
        frame.0.field(self.globals)
    }

    /// The variable in one of a frame's slots. In a finished frame the address may be stale.
    #[inline]
    pub fn local(&self, frame: Frame, slot: usize) -> Option<Obj> {
        let bits: usize = frame.0.field(self.locals + 8 * slot);
        // Both bits set mark an integer kept in the word itself.
        Obj(bits & !self.tag).some().filter(|_| bits & 3 != 3)
    }

    fn names(&self, code: Obj) -> impl Iterator<Item = Obj> {
        let tuples: &[usize] = if self.minor == 10 { &[72, 88, 80] } else { &[96] };
        tuples.iter().flat_map(move |&offset| code.field::<Obj>(offset).items(self))
    }

    /// The names of a code object's variables, by slot.
    pub fn local_names(&self, code: Obj) -> Vec<String> {
        self.names(code).map(|name| name.text().unwrap_or_default()).collect()
    }

    pub fn describe(&self, code: Obj) -> Code {
        const OPTIMIZED: u32 = 1;
        const GENERATORS: u32 = 0x20 | 0x200;
        let text = |offset| code.field::<Obj>(offset).text().unwrap_or_default();
        let flags: u32 = code.field(self.flags);
        Code {
            file: text(self.file),
            function: text(self.file + 8),
            first_line: code.field(self.first_line),
            generator: flags & GENERATORS != 0,
            has_locals: flags & OPTIMIZED != 0,
        }
    }

    pub fn frame_of_object(&self, object: Obj) -> Frame {
        Frame(if self.minor == 10 { object } else { object.field(24) })
    }

    /// The frame of a generator or coroutine that has not finished.
    pub fn frame_of_generator(&self, generator: Obj) -> Option<Frame> {
        const CLEARED: i8 = 4;
        if self.minor == 10 {
            return generator.field::<Obj>(self.generator_frame).some().map(Frame);
        }
        let state: i8 = generator.field(self.generator_frame - 5);
        (state < CLEARED).then_some(Frame(Obj(generator.0 + self.generator_frame)))
    }

    /// The value of a running frame's variable. Needs the GIL.
    pub fn variable(&self, frame: Frame, name: &str) -> Option<Obj> {
        // On 3.10 an argument that an inner function shares has two slots, and the first is empty.
        match self.names(self.code(frame)).enumerate().filter(|(_, found)| found.is_text(name)).last() {
            Some((slot, _)) => self.local(frame, slot).and_then(unwrap_cell),
            None => self.globals(frame).entry(name),
        }
    }

    /// The named variables of a running frame.
    pub fn variables(&self, frame: Frame) -> Vec<(String, Obj)> {
        let names = self.local_names(self.code(frame)).into_iter().enumerate();
        names.filter_map(|(slot, name)| Some((name, self.local(frame, slot)?))).collect()
    }
}

/// What is in a closure's cell, or else the object itself.
pub fn unwrap_cell(object: Obj) -> Option<Obj> {
    if object.is_cell() { object.cell_content() } else { Some(object) }
}
