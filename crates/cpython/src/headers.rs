//! Checks every offset against an interpreter's own headers, by having the C compiler assert them.
//!
//! `WHYOOM_TEST_PYTHONS` lists the interpreters, separated as in `PATH`; the default is `python3`.

use std::io::Write;
use std::process::{Command, Stdio};

use crate::layout::{self as at, Layout};

/// A C expression, and the value that this crate takes it to have.
type Claim = (String, usize);

fn field(structure: &str, name: &str, offset: usize) -> Claim {
    (format!("offsetof({structure}, {name})"), offset)
}

fn value(expression: &str, value: usize) -> Claim {
    (expression.to_owned(), value)
}

fn of_objects(minor: u32) -> Vec<Claim> {
    let class = |name, offset| field("PyTypeObject", name, offset);
    vec![
        field("PyObject", "ob_refcnt", 0),
        field("PyObject", "ob_type", at::OBJECT_TYPE),
        field("PyVarObject", "ob_size", at::OBJECT_LENGTH),
        field("PyDictObject", "ma_used", at::OBJECT_LENGTH),
        field("PyASCIIObject", "length", at::OBJECT_LENGTH),
        field("PySetObject", "used", at::SET_LENGTH),
        field("PyLongObject", if minor < 12 { "ob_digit" } else { "long_value.ob_digit" }, at::INT_DIGITS),
        field("PyCellObject", "ob_ref", at::CELL_CONTENT),
        field("PyFunctionObject", "func_code", at::FUNCTION_CODE),
        field("PyFunctionObject", "func_closure", at::FUNCTION_CLOSURE),
        class("tp_name", at::TYPE_NAME),
        class("tp_basicsize", at::TYPE_BASIC_SIZE),
        class("tp_dealloc", at::TYPE_DEALLOC),
        class("tp_flags", at::TYPE_FLAGS),
        class("tp_traverse", at::TYPE_TRAVERSE),
        class("tp_members", at::TYPE_MEMBERS),
        class("tp_getset", at::TYPE_GETTERS),
        class("tp_base", at::TYPE_BASE),
        class("tp_dict", at::TYPE_DICT),
        class("tp_descr_get", at::TYPE_DESCRIPTOR_GET),
        class("tp_dictoffset", at::TYPE_DICT_OFFSET),
        class("tp_is_gc", at::TYPE_IS_COLLECTED),
        value("sizeof(PyGC_Head)", at::GC_HEADER),
        value("sizeof(struct gc_generation)", at::GC_LIST),
        value("PyTrace_CALL == 0 && PyTrace_EXCEPTION == 1 && PyTrace_LINE == 2 && PyTrace_RETURN == 3", 1),
    ]
}

fn of_frames(layout: &Layout) -> Vec<Claim> {
    let minor = layout.minor;
    let frame =
        |name, offset| field(if minor == 10 { "PyFrameObject" } else { "_PyInterpreterFrame" }, name, offset);
    let code = |name, offset| field("PyCodeObject", name, offset);
    let (newest, previous, instruction, locals) = match minor {
        10 => ("frame", "f_back", "f_lasti", "f_localsplus"),
        11 | 12 => ("cframe", "previous", "prev_instr", "localsplus"),
        _ => ("current_frame", "previous", "instr_ptr", "localsplus"),
    };
    let mut claims = vec![
        field("PyThreadState", newest, layout.thread_frame.0),
        field("PyThreadState", "prev", at::THREAD_NEWER),
        field("PyThreadState", "c_tracefunc", layout.thread_tracer),
        frame(previous, layout.frame_previous),
        frame(if minor < 13 { "f_code" } else { "f_executable" }, layout.frame_code),
        frame(instruction, layout.frame_instruction),
        frame(locals, layout.frame_locals),
        frame("f_globals", layout.frame_globals),
        code("co_filename", layout.code_file),
        code("co_name", layout.code_name),
        code("co_flags", layout.code_flags),
        code("co_firstlineno", layout.code_first_line),
        value("GC_FIELD(permanent_generation) - GC_YOUNGEST", layout.frozen_list),
        value(if minor < 14 { "0" } else { "Py_INT_TAG" }, layout.reference_tag),
    ];
    claims.extend(layout.thread_frame.1.map(|hop| field("_PyCFrame", "current_frame", hop)));
    let names: &[&str] =
        if minor == 10 { &["co_varnames", "co_cellvars", "co_freevars"] } else { &["co_localsplusnames"] };
    assert_eq!(names.len(), layout.code_variables.len());
    claims.extend(names.iter().zip(layout.code_variables).map(|(name, &offset)| code(name, offset)));
    for (generator, prefix) in [("PyGenObject", "gi"), ("PyCoroObject", "cr"), ("PyAsyncGenObject", "ag")] {
        let member = |name, offset| field(generator, &format!("{prefix}_{name}"), offset);
        claims.push(member(if minor == 10 { "frame" } else { "iframe" }, layout.generator_frame));
        claims.extend(
            (minor > 10).then(|| member("frame_state", layout.generator_frame - at::GENERATOR_STATE_BEFORE)),
        );
    }
    if minor == 10 {
        claims.extend([
            field("PyThreadState", "cframe", at::tracing_310::NATIVE_FRAME),
            field("PyThreadState", "c_profilefunc", at::tracing_310::PROFILER),
            field("CFrame", "use_tracing", at::tracing_310::IS_ON),
        ]);
    } else {
        claims.extend([
            frame("owner", layout.frame_owner),
            code("co_code_adaptive", layout.code_bytecode),
            code("_co_firsttraceable", layout.code_first_traceable),
            field("PyFrameObject", "f_frame", at::FRAME_OBJECT_FRAME),
            value("FRAME_EXECUTING", layout.generator_running as usize),
            value("FRAME_OWNED_BY_FRAME_OBJECT + 1", at::FIRST_NATIVE_OWNER.into()),
            value("Py_TPFLAGS_MANAGED_DICT", at::MANAGED_DICT_FLAG as usize),
        ]);
    }
    claims
}

fn of_arrays() -> Vec<Claim> {
    let array = |name, offset| field("PyArrayObject_fields", name, offset);
    vec![
        array("data", at::ARRAY_DATA),
        array("nd", at::ARRAY_RANK),
        array("dimensions", at::ARRAY_SIZES),
        array("base", at::ARRAY_BASE),
        array("descr", at::ARRAY_DTYPE),
        array("flags", at::ARRAY_FLAGS),
        value("NPY_ARRAY_OWNDATA", at::ARRAY_OWNS_DATA as usize),
        value("NPY_ARRAY_C_CONTIGUOUS | NPY_ARRAY_F_CONTIGUOUS", at::ARRAY_CONTIGUOUS as usize),
        field("PyArray_Descr", "typeobj", at::DTYPE_SCALAR),
        field("PyArray_Descr", "kind", at::DTYPE_KIND),
    ]
}

const PYTHON_HEADERS: &str = r#"
#define Py_BUILD_CORE
#include <Python.h>
#include <stddef.h>
#include <frameobject.h>
#include <internal/pycore_interp.h>
#if PY_MINOR_VERSION >= 11
#include <internal/pycore_frame.h>
#endif
#if PY_MINOR_VERSION >= 14
#include <internal/pycore_interpframe.h>
#include <internal/pycore_stackref.h>
#endif
#define GC_FIELD(name) offsetof(struct _gc_runtime_state, name)
/* The first releases of 3.14 gave the lists other names, so they are found by what comes before. */
#define GC_YOUNGEST ((GC_FIELD(debug) + sizeof(int) + 7) / 8 * 8)
"#;

/// One line for each expression, as an interpreter prints them.
fn ask(python: &std::path::Path, imports: &str, expressions: &str) -> Option<Vec<String>> {
    let program = format!("import {imports}; print({expressions}, sep='\\n')");
    let output = Command::new(python).args(["-c", &program]).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).lines().map(Into::into).collect())
}

/// The compiler's complaints, if it has any.
fn check(folders: &[String], headers: &str, claims: &[Claim]) -> Result<(), String> {
    let mut source = headers.to_owned();
    for (expression, value) in claims {
        source += &format!("_Static_assert(({expression}) == {value}, \"{expression} is not {value}\");\n");
    }
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-w", "-x", "c", "-"])
        .args(folders.iter().flat_map(|folder| ["-I", folder]))
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .expect("a C compiler named cc, which Rust links with too");
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    let output = compiler.wait_with_output().unwrap();
    if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into()) }
}

#[test]
fn every_offset_is_what_the_headers_say() {
    let pythons = std::env::var_os("WHYOOM_TEST_PYTHONS").unwrap_or("python3".into());
    for python in std::env::split_paths(&pythons) {
        let about =
            ask(&python, "sys, sysconfig", "sys.version.replace('\\n', ''), sysconfig.get_path('include')")
                .unwrap_or_else(|| panic!("cannot run {}", python.display()));
        let (version, mut folders) = (&about[0], about[1..].to_vec());
        let layout = at::of_version(version).unwrap_or_else(|| panic!("there is no layout for {version}"));
        let has_headers = std::path::Path::new(&folders[0]).join("Python.h").exists();
        assert!(has_headers, "{} has no Python.h; install Python's headers (python3-dev)", folders[0]);

        let claims = [of_objects(layout.minor), of_frames(layout)].concat();
        check(&folders, PYTHON_HEADERS, &claims).unwrap_or_else(|errors| panic!("{version}:\n{errors}"));
        let wrong = [field("PyObject", "ob_type", at::OBJECT_TYPE + 8)];
        assert!(check(&folders, "#include <Python.h>\n#include <stddef.h>\n", &wrong).is_err());
        println!("{} claims hold for {version}", claims.len());

        // The environment of `make test` has NumPy; a bare interpreter has no arrays to get wrong.
        if let Some(numpy) = ask(&python, "numpy", "numpy.get_include()") {
            folders.extend(numpy);
            let headers = "#include <Python.h>\n#include <stddef.h>\n#include <numpy/ndarraytypes.h>\n";
            check(&folders, headers, &of_arrays()).unwrap_or_else(|errors| panic!("NumPy:\n{errors}"));
            println!("and those about NumPy");
        }
    }
}
