//! Frames: the interpreter's own or, on 3.10, frame objects.

use std::marker::PhantomData;

use crate::raw::{self, read};
use crate::{Code, Gil, Layout, Name, Object, layout};

/// A frame that stands still for `'a`: it is the calling thread's own, or the GIL is held.
#[derive(Clone, Copy)]
pub struct Frame<'a> {
    address: usize,
    layout: &'a Layout,
    on_this_thread: PhantomData<*const ()>,
}

/// The addresses of a thread's frames, innermost first.
///
/// # Safety
/// `thread` must be 0, or a thread state whose frames stand still while the iterator is used.
#[inline(always)]
pub(crate) unsafe fn chain(layout: &Layout, thread: usize) -> impl Iterator<Item = usize> {
    // SAFETY: the caller's promise; each of these fields is null or points at the next structure.
    let follow = |from: usize, offset| Some(unsafe { read::<usize>(from, offset) }).filter(|&to| to != 0);
    let (first, hop) = layout.thread_frame;
    let newest = Some(thread).filter(|&thread| thread != 0).and_then(|thread| follow(thread, first));
    let newest = newest.and_then(|found| hop.map_or(Some(found), |hop| follow(found, hop)));
    // SAFETY: every frame has this field from 3.11 on.
    let owner = |frame: usize| unsafe { read::<u8>(frame, layout.frame_owner) };
    std::iter::successors(newest, move |&frame| follow(frame, layout.frame_previous))
        .filter(move |&frame| layout.minor < 12 || owner(frame) < layout::FIRST_NATIVE_OWNER)
}

impl<'a> Frame<'a> {
    /// # Safety
    /// `address` must be that of a frame that stands still for `'a`.
    #[inline]
    pub(crate) unsafe fn at(address: usize, layout: &'a Layout) -> Self {
        Frame { address, layout, on_this_thread: PhantomData }
    }

    /// It may be given to another frame once this one has ended.
    #[inline]
    pub fn address(self) -> usize {
        self.address
    }

    #[inline(always)]
    pub fn code(self) -> Code<'a> {
        // SAFETY: every frame has this field, and keeps its code alive.
        unsafe {
            Code::at(
                read::<usize>(self.address, self.layout.frame_code) & !self.layout.reference_tag,
                self.layout,
            )
        }
    }

    /// A number that is the same just when the code and the place in it are.
    #[inline(always)]
    pub fn position(self) -> usize {
        // SAFETY: every frame has this field: an index on 3.10, and later a pointer into the code.
        unsafe {
            if self.layout.minor == 10 {
                self.code().address()
                    ^ ((read::<u32>(self.address, self.layout.frame_instruction) as usize) << 47)
            } else {
                read(self.address, self.layout.frame_instruction)
            }
        }
    }

    /// The byte offset of the running instruction, unless the frame is still being set up.
    #[inline]
    pub fn offset(self) -> Option<u32> {
        let (layout, code) = (self.layout, self.code().address());
        // SAFETY: every frame and code object of that version has these fields.
        unsafe {
            if layout.minor == 10 {
                return u32::try_from(read::<i32>(self.address, layout.frame_instruction) * 2).ok();
            }
            let offset = self.position().checked_sub(code + layout.code_bytecode)? as u32;
            (offset >= read::<u32>(code, layout.code_first_traceable) * 2).then_some(offset)
        }
    }

    /// 0 while the frame is being set up.
    pub fn line(self) -> u32 {
        self.offset().map_or(0, |offset| self.code().line(offset))
    }

    /// The address in one of its slots; 0 if that is empty.
    ///
    /// # Safety
    /// The frame's code must have that slot.
    #[inline]
    pub(crate) unsafe fn slot(self, index: usize) -> usize {
        // SAFETY: the caller's promise.
        let bits: usize = unsafe { read(self.address, self.layout.frame_locals + 8 * index) };
        // Both bits set mark an integer kept in the word itself.
        if bits & 3 == 3 { 0 } else { bits & !self.layout.reference_tag }
    }

    /// The names of the variables that are set, with their values' addresses. In a frame that has ended
    /// or been cleared, an address may be stale.
    pub fn variable_addresses(self) -> Vec<(String, usize)> {
        let names = self.code().variable_names().into_iter().enumerate();
        // SAFETY: the code names that slot.
        names.map(|(index, name)| (name, unsafe { self.slot(index) })).filter(|(_, at)| *at != 0).collect()
    }

    /// The frame of a frame object, or of a generator or coroutine that has not finished. The variables
    /// of the first kind are known only by [`Self::variable_addresses`].
    pub fn of_object(gil: &'a Gil, object: Object<'a>) -> Option<Self> {
        if !object.is_exactly(&raw mut raw::PyFrame_Type) {
            return RunningFrame::of_generator(gil, object).map(|running| running.0);
        }
        // SAFETY: it is a frame object, which from 3.11 on points at its frame.
        unsafe {
            let is_itself = gil.layout().minor == 10;
            let address = object.address();
            Some(Frame::at(
                if is_itself { address } else { read(address, layout::FRAME_OBJECT_FRAME) },
                gil.layout(),
            ))
        }
    }
}

/// A frame that is running or suspended, seen with the GIL, so that its variables are live objects.
#[derive(Clone, Copy)]
pub struct RunningFrame<'py>(pub(crate) Frame<'py>);

impl<'py> std::ops::Deref for RunningFrame<'py> {
    type Target = Frame<'py>;
    fn deref(&self) -> &Frame<'py> {
        &self.0
    }
}

impl<'py> RunningFrame<'py> {
    /// The frame of a generator or coroutine that has not finished.
    pub fn of_generator(gil: &'py Gil, generator: Object<'py>) -> Option<Self> {
        let kinds = [&raw mut raw::PyGen_Type, &raw mut raw::PyCoro_Type, &raw mut raw::PyAsyncGen_Type];
        kinds.into_iter().find(|&kind| generator.is_exactly(kind))?;
        let (layout, address) = (gil.layout(), generator.address());
        // SAFETY: the three types share these fields. On 3.10 the frame is an object of its own.
        unsafe {
            let frame = if layout.minor == 10 {
                generator.reference(layout.generator_frame)?.address()
            } else {
                let state: i8 = read(address, layout.generator_frame - layout::GENERATOR_STATE_BEFORE);
                (state <= layout.generator_running).then_some(address + layout.generator_frame)?
            };
            Some(RunningFrame(Frame::at(frame, layout)))
        }
    }

    fn object(self, address: usize) -> Option<Object<'py>> {
        // SAFETY: callers pass only what this frame or its code refers to, and the GIL is held.
        unsafe { Object::at(address) }
    }

    pub fn globals(self) -> Option<Object<'py>> {
        // SAFETY: every frame has this field.
        self.object(unsafe { read(self.0.address, self.0.layout.frame_globals) })
    }

    /// The name of its code's file, as the `str` that the code has.
    #[inline]
    pub fn file(self) -> Option<Object<'py>> {
        self.object(self.code().file_address())
    }

    #[inline]
    pub fn runs(self, function: Name) -> bool {
        self.object(self.code().function_address()).is_some_and(|name| function.is(name))
    }

    /// The variables that are set. One that an inner function shares is a cell.
    pub fn variables(self) -> Vec<(String, Object<'py>)> {
        self.variable_addresses()
            .into_iter()
            .filter_map(|(name, at)| Some((name, self.object(at)?)))
            .collect()
    }

    /// The values of the variables that are set.
    pub fn values(self) -> impl Iterator<Item = Object<'py>> {
        (0..self.code().slot_names().count()).filter_map(move |index| self.value(index))
    }

    /// The slot of a name. On 3.10 an argument that an inner function shares has two, and the first is empty.
    fn slot_of(self, is_wanted: impl Fn(Object<'py>) -> bool) -> Option<usize> {
        let names = self.code().slot_names().enumerate();
        names.filter(|(_, name)| self.object(*name).is_some_and(&is_wanted)).last().map(|(index, _)| index)
    }

    fn value(self, index: usize) -> Option<Object<'py>> {
        // SAFETY: callers pass only the index of one of `slot_names`.
        self.object(unsafe { self.slot(index) })?.through_cell()
    }

    /// The value of a local variable.
    pub fn local(self, name: Name) -> Option<Object<'py>> {
        self.value(self.slot_of(|found| name.is(found))?)
    }

    /// The value of a local variable or, if the code has none of that name, of a global one.
    pub fn variable(self, name: &str) -> Option<Object<'py>> {
        match self.slot_of(|found| found.is_text(name)) {
            Some(index) => self.value(index),
            None => self.globals()?.entry(name),
        }
    }
}
