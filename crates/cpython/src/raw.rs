//! Reading memory, and the functions that `pyo3-ffi` leaves out because they are not in the stable ABI.

use std::ffi::{CStr, c_int, c_void};
use std::sync::OnceLock;

use pyo3_ffi::{PyInterpreterState, PyObject, PyThreadState, PyTypeObject};

pub type TraceFunction = unsafe extern "C" fn(*mut PyObject, *mut PyObject, c_int, *mut PyObject) -> c_int;

// Every version from 3.10 has these.
unsafe extern "C" {
    pub static mut PyCode_Type: PyTypeObject;
    pub static mut PyCell_Type: PyTypeObject;
    pub static mut PyFrame_Type: PyTypeObject;
    pub static mut PyFunction_Type: PyTypeObject;
    pub static mut PyGen_Type: PyTypeObject;
    pub static mut PyCoro_Type: PyTypeObject;
    pub static mut PyAsyncGen_Type: PyTypeObject;

    pub safe fn PyGILState_Check() -> c_int;
    pub fn PyCode_Addr2Line(code: *mut PyObject, offset: c_int) -> c_int;
    pub fn PyInterpreterState_ThreadHead(interpreter: *mut PyInterpreterState) -> *mut PyThreadState;
    pub fn PyThreadState_Next(thread: *mut PyThreadState) -> *mut PyThreadState;
    pub fn PySys_Audit(event: *const std::ffi::c_char, format: *const std::ffi::c_char, ...) -> c_int;
}

type Place = *mut c_int;

/// Functions that some versions lack, or that are private. Linking to them could keep the extension
/// from loading at all.
pub struct Optional {
    pub locate: Option<unsafe extern "C" fn(*mut PyObject, c_int, Place, Place, Place, Place) -> c_int>,
    pub enter_tracing: Option<unsafe extern "C" fn(*mut PyThreadState)>,
    pub leave_tracing: Option<unsafe extern "C" fn(*mut PyThreadState)>,
    pub class_lookup: Option<unsafe extern "C" fn(*mut PyObject, *mut PyObject) -> *mut PyObject>,
    pub plain_attribute:
        Option<unsafe extern "C" fn(*mut PyObject, *mut PyObject, *mut PyObject, c_int) -> *mut PyObject>,
}

/// The first call takes the loader's lock, so `detect` makes it.
pub fn optional() -> &'static Optional {
    unsafe fn find<F>(name: &CStr) -> Option<F> {
        // SAFETY: the caller gives the function's type, and a missing one is null, which is `None`.
        unsafe { std::mem::transmute_copy::<*mut c_void, _>(&libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr())) }
    }
    static FOUND: OnceLock<Optional> = OnceLock::new();
    // SAFETY: the types are those of CPython's headers.
    FOUND.get_or_init(|| unsafe {
        Optional {
            locate: find(c"PyCode_Addr2Location"),
            enter_tracing: find(c"PyThreadState_EnterTracing"),
            leave_tracing: find(c"PyThreadState_LeaveTracing"),
            class_lookup: find(c"_PyType_Lookup"),
            plain_attribute: find(c"_PyObject_GenericGetAttrWithDict"),
        }
    })
}

/// # Safety
/// A live structure at `address` must have a field of type `T` at `offset`.
#[inline(always)]
pub unsafe fn read<T: Copy>(address: usize, offset: usize) -> T {
    // SAFETY: the caller's promise.
    unsafe { *((address + offset) as *const T) }
}

/// Runs `work` with the collector off. Up to 3.11, making any container may start a collection, which
/// frees objects and runs the program's finalisers.
///
/// # Safety
/// This thread must hold the GIL.
pub unsafe fn without_collection<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: the caller's promise.
    let was_on = unsafe { pyo3_ffi::PyGC_Disable() } != 0;
    let result = work();
    if was_on {
        // SAFETY: as above.
        unsafe { pyo3_ffi::PyGC_Enable() };
    }
    result
}

/// The text of a `str`, cut to a length that any name or path fits. It needs no GIL, as the string
/// never changes.
///
/// # Safety
/// `string` must be a live `str`.
pub unsafe fn text(string: usize) -> String {
    const LONGEST: isize = 4096;
    let string = string as *mut PyObject;
    // SAFETY: the caller's promise, and the indices are within it.
    let codes = unsafe {
        (0..pyo3_ffi::PyUnicode_GetLength(string).min(LONGEST))
            .map(move |at| pyo3_ffi::PyUnicode_ReadChar(string, at))
    };
    codes.map(|code| char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER)).collect()
}

/// The addresses of a tuple's items. It needs no GIL, as the tuple never changes.
///
/// # Safety
/// `tuple` must be a tuple that outlives the iterator.
pub unsafe fn tuple_items(tuple: usize) -> impl Iterator<Item = usize> {
    // SAFETY: the caller's promise, and the indices are within it.
    unsafe {
        (0..read::<isize>(tuple, crate::layout::OBJECT_LENGTH))
            .map(move |index| pyo3_ffi::PyTuple_GetItem(tuple as *mut PyObject, index) as usize)
    }
}
