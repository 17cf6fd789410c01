//! Code objects. What is read here never changes, so it needs no GIL.

use std::ffi::c_int;
use std::marker::PhantomData;

use crate::raw::{self, read};
use crate::{Gil, Layout, Object, layout};

const OPTIMIZED: u32 = 1;
const GENERATORS: u32 = 0x20 | 0x200;

/// A code object that stays alive for `'a`.
#[derive(Clone, Copy)]
pub struct Code<'a> {
    address: usize,
    layout: &'a Layout,
    on_this_thread: PhantomData<*const ()>,
}

impl<'a> Code<'a> {
    /// # Safety
    /// `address` must be that of a code object that stays alive for `'a`.
    #[inline]
    pub(crate) unsafe fn at(address: usize, layout: &'a Layout) -> Self {
        Code { address, layout, on_this_thread: PhantomData }
    }

    pub fn of_function(gil: &'a Gil, function: Object<'a>) -> Option<Self> {
        // SAFETY: it is a function, and keeps its code alive.
        (function.is_exactly(&raw mut raw::PyFunction_Type))
            .then(|| unsafe { Code::at(read(function.address(), layout::FUNCTION_CODE), gil.layout()) })
    }

    /// It may be given to other code once this has been freed.
    #[inline]
    pub fn address(self) -> usize {
        self.address
    }

    pub(crate) fn file_address(self) -> usize {
        // SAFETY: every code object has this field.
        unsafe { read(self.address, self.layout.code_file) }
    }

    pub(crate) fn function_address(self) -> usize {
        // SAFETY: every code object has this field.
        unsafe { read(self.address, self.layout.code_name) }
    }

    pub fn file(self) -> String {
        // SAFETY: it is a string, which the code keeps alive.
        unsafe { raw::text(self.file_address()) }
    }

    /// The plain name, as in a traceback.
    pub fn function(self) -> String {
        // SAFETY: it is a string, which the code keeps alive.
        unsafe { raw::text(self.function_address()) }
    }

    pub fn first_line(self) -> u32 {
        // SAFETY: every code object has this field.
        unsafe { read(self.address, self.layout.code_first_line) }
    }

    fn has(self, flags: u32) -> bool {
        // SAFETY: every code object has this field.
        unsafe { read::<u32>(self.address, self.layout.code_flags) & flags != 0 }
    }

    pub fn is_generator(self) -> bool {
        self.has(GENERATORS)
    }

    /// Module-level code keeps its variables in its globals.
    pub fn has_locals(self) -> bool {
        self.has(OPTIMIZED)
    }

    /// The addresses of the strings that name a frame's slots.
    pub(crate) fn slot_names(self) -> impl Iterator<Item = usize> {
        // SAFETY: each of these fields is a tuple, which the code keeps alive.
        let tuple = move |&offset: &usize| unsafe { raw::tuple_items(read(self.address, offset)) };
        self.layout.code_variables.iter().flat_map(tuple)
    }

    #[inline(always)]
    pub(crate) fn has_slot(self, index: usize) -> bool {
        // SAFETY: each of these fields is a tuple, which the code keeps alive.
        let length =
            |&offset: &usize| unsafe { read::<usize>(read(self.address, offset), layout::OBJECT_LENGTH) };
        match self.layout.code_variables {
            [only] => index < length(only),
            several => index < several.iter().map(length).sum(),
        }
    }

    /// The names of its variables, by slot. Those that it closes over come last.
    pub fn variable_names(self) -> Vec<String> {
        // SAFETY: they are strings, which the code keeps alive.
        self.slot_names().map(|name| unsafe { raw::text(name) }).collect()
    }

    /// The line of the instruction at a byte offset; 0 if it has none.
    pub fn line(self, offset: u32) -> u32 {
        // The function below then also reads tables that a thread with the GIL may be building.
        if self.layout.minor >= 13 {
            return self.expression(offset)[0].max(0) as u32;
        }
        // SAFETY: the function only searches the line table, and accepts an offset past its end.
        unsafe { raw::PyCode_Addr2Line(self.address as *mut _, offset as c_int) }.max(0) as u32
    }

    /// The lines and columns of the expression at a byte offset. Unlike the offset, they stay the same
    /// when the interpreter specialises a call. 3.10 does not do that, and gives the offset.
    pub fn expression(self, offset: u32) -> [i32; 4] {
        let mut span = [offset as c_int, 0, 0, 0];
        if let Some(locate) = raw::optional().locate {
            let [line, column, end_line, end_column] = &mut span;
            // SAFETY: the function only searches the line table.
            unsafe { locate(self.address as *mut _, offset as c_int, line, column, end_line, end_column) };
        }
        span
    }
}
