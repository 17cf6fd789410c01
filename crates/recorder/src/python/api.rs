//! The few functions of CPython's C API that the recorder calls. The interpreter that loads the
//! extension provides them.

use std::ffi::{c_char, c_int, c_void};

use super::Obj;

pub type ThreadState = usize;

unsafe extern "C" {
    pub static mut PyCode_Type: u8;
    pub static PyExc_SystemExit: Obj;

    // These need no GIL.
    pub safe fn PyGILState_GetThisThreadState() -> ThreadState;
    pub safe fn PyGILState_Check() -> c_int;
    pub safe fn Py_GetVersion() -> *const c_char;
    pub fn Py_AddPendingCall(
        function: unsafe extern "C" fn(*mut c_void) -> c_int,
        argument: *mut c_void,
    ) -> c_int;
    // These only read an immutable object, which the caller keeps alive.
    pub fn PyCode_Addr2Line(code: Obj, offset: c_int) -> c_int;
    pub fn PyUnicode_GetLength(text: Obj) -> isize;
    pub fn PyUnicode_ReadChar(text: Obj, index: isize) -> u32;

    pub fn PyGILState_Ensure() -> c_int;
    pub fn PyGILState_Release(state: c_int);
    pub fn PyEval_GetFrame() -> Obj;
    pub fn PyFrame_GetCode(frame: Obj) -> Obj;
    pub fn PyFrame_GetLineNumber(frame: Obj) -> c_int;
    pub fn PyInterpreterState_Get() -> usize;
    pub fn PyInterpreterState_ThreadHead(interpreter: usize) -> ThreadState;
    pub fn PyThreadState_Next(thread: ThreadState) -> ThreadState;
    pub fn PyImport_GetModuleDict() -> Obj;
    pub fn PyModule_GetDict(module: Obj) -> Obj;
    pub fn PyDict_Next(dict: Obj, position: *mut isize, key: *mut Obj, value: *mut Obj) -> c_int;
    pub fn PyObject_GenericGetDict(object: Obj, context: *mut c_void) -> Obj;
    pub fn PyObject_GetAttrString(object: Obj, name: *const c_char) -> Obj;
    pub fn PyObject_CallFunctionObjArgs(callable: Obj, ...) -> Obj;
    pub fn PyList_New(length: isize) -> Obj;
    pub fn PyLong_AsLongLong(number: Obj) -> i64;
    pub fn PyErr_Occurred() -> Obj;
    pub fn PyErr_Clear();
    pub fn PyErr_SetNone(kind: Obj);
    pub fn PyGC_Disable() -> c_int;
    pub fn Py_GetRecursionLimit() -> c_int;
    pub fn Py_SetRecursionLimit(limit: c_int);
    pub fn Py_IncRef(object: Obj);
    pub fn Py_DecRef(object: Obj);
}
