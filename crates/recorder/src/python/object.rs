//! Reading objects without running any of their code.

use std::ffi::{CStr, c_char, c_int, c_void};

use super::api;

/// The address of a live Python object.
///
/// Its methods are safe on the terms on which one is made: the object must stay alive and unchanged
/// while it is read. That holds for the code of this thread's running frames, for anything while
/// the GIL is held, and for everything in a census child.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Obj(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Type(pub Obj);

/// A C attribute of a type. Calling it directly passes over any override in a subclass.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Getter {
    name: *const c_char,
    get: Option<unsafe extern "C" fn(Obj, *mut c_void) -> Obj>,
    _set_and_doc: [usize; 2],
    closure: *mut c_void,
}

#[repr(C)]
struct Member {
    name: *const c_char,
    kind: c_int,
    offset: isize,
    _flags_and_doc: [usize; 2],
}

type Visit = unsafe extern "C" fn(Obj, *mut c_void) -> c_int;

impl Obj {
    pub fn some(self) -> Option<Obj> {
        (self.0 != 0).then_some(self)
    }

    /// The result of a call that returns null on error; the error is cleared.
    pub fn or_clear(self) -> Option<Obj> {
        if self.0 == 0 {
            // SAFETY: whoever made the call holds the GIL.
            unsafe { api::PyErr_Clear() };
        }
        self.some()
    }

    /// A field of the object's C structure, which the caller knows to be there.
    #[inline]
    pub fn field<T: Copy>(self, offset: usize) -> T {
        // SAFETY: the object is alive, and offsets come from its type's layout.
        unsafe { *((self.0 + offset) as *const T) }
    }

    #[inline]
    pub fn kind(self) -> Type {
        Type(self.field(8))
    }

    /// The length of a tuple, list, dict, deque, str or bytes.
    pub fn length(self) -> usize {
        self.field(16)
    }

    pub fn reference_count(self) -> usize {
        self.field::<u32>(0) as usize
    }

    /// The text of a `str`, cut to a length that any name or path fits.
    pub fn text(self) -> Option<String> {
        const LONGEST: isize = 4096;
        // SAFETY: it is a string, and the indices are within it.
        self.kind().has(Type::STR).then(|| unsafe {
            let codes =
                (0..api::PyUnicode_GetLength(self).min(LONGEST)).map(|at| api::PyUnicode_ReadChar(self, at));
            codes.map(|code| char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER)).collect()
        })
    }

    pub fn is_text(self, wanted: &str) -> bool {
        self.kind().has(Type::STR) && self.length() == wanted.len() && self.text().as_deref() == Some(wanted)
    }

    /// The value of an `int`. Needs the GIL.
    pub fn integer(self) -> Option<i64> {
        // SAFETY: it is an int, so no `__index__` is called.
        self.kind().has(Type::INT).then(|| unsafe {
            let value = api::PyLong_AsLongLong(self);
            (api::PyErr_Occurred().0 == 0 || Obj(0).or_clear().is_some()).then_some(value)
        })?
    }

    pub fn is_cell(self) -> bool {
        self.kind().name() == "cell" && !self.kind().has(Type::HEAP)
    }

    /// What is in a closure's cell.
    #[inline]
    pub fn cell_content(self) -> Option<Obj> {
        self.field::<Obj>(16).some()
    }

    /// The lowest digit of an `int`, read without the GIL. Zero may have no digit at all.
    pub fn small_integer(self) -> u32 {
        if self.length() == 0 { 0 } else { self.field(24) }
    }

    /// The items of a tuple; none for anything else.
    pub fn items(self, layout: &super::Layout) -> impl Iterator<Item = Obj> + use<> {
        let (length, start) =
            (if self.kind().has(Type::TUPLE) { self.length() } else { 0 }, layout.tuple_items);
        (0..length).filter_map(move |index| self.field::<Obj>(start + 8 * index).some())
    }

    /// The keys and values of a dict; none for anything else. Needs the GIL.
    pub fn entries(self) -> impl Iterator<Item = (Obj, Obj)> {
        let (mut position, mut key, mut value) = (0, Obj(0), Obj(0));
        // SAFETY: the function checks the type, and runs no Python code.
        std::iter::from_fn(move || unsafe {
            (api::PyDict_Next(self, &mut position, &mut key, &mut value) != 0).then_some((key, value))
        })
    }

    /// A dict's value for a string key, found without comparing keys in Python. Needs the GIL.
    pub fn entry(self, name: &str) -> Option<Obj> {
        self.entries().find(|(key, _)| key.is_text(name)).map(|(_, value)| value)
    }

    /// Calls `visit` with everything that the collector knows the object to refer to.
    pub fn traverse<F: FnMut(Obj)>(self, mut visit: F) {
        unsafe extern "C" fn each<F: FnMut(Obj)>(target: Obj, visit: *mut c_void) -> c_int {
            // SAFETY: `visit` is the closure below.
            target.some().into_iter().for_each(unsafe { &mut *visit.cast::<F>() });
            0
        }
        let kind = self.kind();
        let is_collected: Option<unsafe extern "C" fn(Obj) -> c_int> = kind.0.field(328);
        let traverse: Option<unsafe extern "C" fn(Obj, Visit, *mut c_void) -> c_int> = kind.0.field(184);
        // SAFETY: these are the calls that the collector makes, under the same conditions.
        unsafe {
            if let Some(traverse) = traverse
                && kind.has(Type::COLLECTED)
                && is_collected.is_none_or(|is_collected| is_collected(self) != 0)
            {
                traverse(self, each::<F>, (&raw mut visit).cast());
            }
        }
    }

    /// Gives up a reference that the recorder owns. Needs the GIL.
    pub fn release(self) {
        // SAFETY: the caller owns the reference.
        unsafe { api::Py_DecRef(self) }
    }

    /// Keeps the object alive for the rest of a census. Needs the GIL.
    pub fn keep(self) -> Obj {
        // SAFETY: the object is alive.
        unsafe { api::Py_IncRef(self) };
        self
    }
}

impl Type {
    pub const MANAGED_DICT: u64 = 1 << 4;
    pub const HEAP: u64 = 1 << 9;
    pub const COLLECTED: u64 = 1 << 14;
    pub const INT: u64 = 1 << 24;
    pub const TUPLE: u64 = 1 << 26;
    pub const STR: u64 = 1 << 28;
    pub const DICT: u64 = 1 << 29;
    /// Where `tp_dealloc` is.
    pub const DEALLOC: usize = 48;

    #[inline]
    pub fn has(self, flag: u64) -> bool {
        self.0.field::<u64>(168) & flag != 0
    }

    /// `tp_name`: dotted for a native type, plain for a class written in Python.
    pub fn name(self) -> &'static str {
        // SAFETY: every type has a name, which lives as long as it does.
        unsafe { CStr::from_ptr(self.0.field(24)) }.to_str().unwrap_or("?")
    }

    pub fn basic_size(self) -> usize {
        self.0.field(32)
    }

    pub fn has_dict(self) -> bool {
        self.0.field::<isize>(288) != 0 || self.has(Self::MANAGED_DICT)
    }

    /// An entry of the dict of a class written in Python.
    pub fn attribute(self, name: &str) -> Option<Obj> {
        self.0.field::<Obj>(264).some()?.entry(name)
    }

    /// This type and the bases whose layout it extends.
    pub fn ancestry(self) -> impl Iterator<Item = Type> {
        std::iter::successors(Some(self), |kind| kind.0.field::<Obj>(256).some().map(Type))
    }

    /// The C attributes of this type and its bases.
    pub fn getters(self) -> impl Iterator<Item = (&'static str, Getter)> {
        let table = |kind: Type| named_rows(kind.0.field::<*const Getter>(248), |getter| getter.name);
        self.ancestry().flat_map(table).map(|(name, getter)| (name, *getter))
    }

    pub fn getter(self, name: &str) -> Option<Getter> {
        self.getters().find(|(found, _)| *found == name).map(|(_, getter)| getter)
    }

    /// The names and offsets of `__slots__`, and of native fields that hold objects.
    pub fn slots(self) -> impl Iterator<Item = (&'static str, usize)> {
        const OBJECT_KINDS: [c_int; 2] = [6, 16];
        let table = |kind: Type| named_rows(kind.0.field::<*const Member>(240), |member| member.name);
        let objects =
            self.ancestry().flat_map(table).filter(|(_, member)| OBJECT_KINDS.contains(&member.kind));
        objects.map(|(name, member)| (name, member.offset as usize))
    }
}

/// The rows of one of a type's tables, which ends at a row with no name.
fn named_rows<T: 'static>(
    table: *const T,
    name: fn(&T) -> *const c_char,
) -> impl Iterator<Item = (&'static str, &'static T)> {
    // SAFETY: the table is null or valid up to its last row, and lives as long as its type.
    (0..).map_while(move |index| unsafe {
        let row = table.as_ref().map(|_| &*table.add(index)).filter(|row| !name(row).is_null())?;
        Some((CStr::from_ptr(name(row)).to_str().unwrap_or("?"), row))
    })
}

impl Getter {
    /// A new reference to the attribute of `object`, which must be of the getter's type. Needs the GIL.
    pub fn of(&self, object: Obj) -> Option<Obj> {
        // SAFETY: this is the call that attribute access would make.
        unsafe { self.get?(object, self.closure) }.or_clear()
    }

    pub fn integer_of(&self, object: Obj) -> Option<i64> {
        let value = self.of(object)?;
        let number = value.integer();
        value.release();
        number
    }
}
