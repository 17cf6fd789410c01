//! Where a census starts: every module's globals and every thread's variables.

use rustc_hash::FxHashSet;
use whyoom_evidence::{Root, Variable};
use whyoom_heap::{Heap, Object, Roots};

use super::kinds::Kind;
use super::module_dict;
use super::objects::PythonHeap;
use crate::python::{Frame, Layout, Obj, api, unwrap_cell};
use crate::settings::Settings;

const MOST_VARIABLES: usize = 96;

#[derive(Default)]
pub struct Found {
    pub roots: Roots,
    pub user_files: Vec<String>,
    namespaces: FxHashSet<Obj>,
}

impl Found {
    /// The variables of a module, unless they have been given already.
    fn globals(&mut self, dict: Obj, module: &str, file: &str) -> Vec<(Root, Object)> {
        if !self.namespaces.insert(dict) {
            return Vec::new();
        }
        self.roots.closed.push(dict.0);
        let root = |name| Root::Global { module: module.to_owned(), file: file.to_owned(), name };
        dict.entries().filter_map(|(name, value)| Some((root(name.text()?), value.0))).collect()
    }
}

/// A thread's frames that have begun to run, outermost first.
fn running(layout: &Layout, thread: api::ThreadState) -> Vec<Frame> {
    let mut frames: Vec<Frame> =
        layout.frames(thread).filter(|&frame| layout.offset(frame).is_some()).collect();
    frames.reverse();
    frames
}

/// Every thread, newest first.
pub fn threads() -> Vec<api::ThreadState> {
    // SAFETY: a census holds the GIL, and no thread comes or goes in the child.
    unsafe {
        let first = api::PyInterpreterState_ThreadHead(api::PyInterpreterState_Get());
        let threads = std::iter::successors(Some(first), |&thread| {
            Some(api::PyThreadState_Next(thread)).filter(|&next| next != 0)
        });
        threads.collect()
    }
}

pub fn gather(layout: &Layout, settings: &Settings) -> Found {
    // SAFETY: a census holds the GIL.
    let (modules, mut threads) = (unsafe { api::PyImport_GetModuleDict() }, threads());
    // The main thread is the oldest, and last.
    threads.reverse();
    let mut found = Found::default();
    found.roots.closed.push(modules.0);

    let (mut user_modules, mut library_modules) = (Vec::new(), Vec::new());
    let mut main = Vec::new();
    let mut modules: Vec<_> =
        modules.entries().filter_map(|(name, module)| Some((name.text()?, module_dict(module)?))).collect();
    modules.sort_by_key(|(name, _)| name != "__main__");
    for (name, dict) in modules {
        let file = dict.entry("__file__").and_then(Obj::text);
        let user = file
            .as_deref()
            .map_or(name == "__main__", |file| file.ends_with(".py") && settings.is_users(file));
        let variables = found.globals(dict, &name, file.as_deref().unwrap_or_default());
        match name.as_str() {
            "__main__" | "__mp_main__" if user => main.extend(variables),
            _ if user => user_modules.extend(variables),
            _ => library_modules.extend(variables),
        }
        found.user_files.extend(file.filter(|_| user));
    }

    let (mut user_frames, mut library_frames) = (Vec::new(), Vec::new());
    for frame in threads.into_iter().flat_map(|thread| running(layout, thread)) {
        let (code, line) = (layout.describe(layout.code(frame)), layout.line(frame));
        let root =
            |name| Root::Local { function: code.function.clone(), file: code.file.clone(), line, name };
        let variables = layout.variables(frame).into_iter().map(|(name, value)| (root(name), value.0));
        if settings.is_users(&code.file) {
            // A script run by `exec` or `runpy` has globals that are no module's.
            main.extend(found.globals(layout.globals(frame), "__main__", &code.file));
            user_frames.push(variables.collect());
        } else if !code.file.ends_with("whyoom/_api.py") {
            library_frames.push(variables.collect());
        }
    }

    // `_`, and a notebook's other names for past results, are the last that anyone would use.
    let is_private = |(root, _): &(Root, Object)| matches!(root, Root::Global { name, .. } if name.starts_with('_') || name == "Out");
    // These lead into IPython's shell, and through it to everything.
    let is_shell = |(root, _): &(Root, Object)| matches!(root, Root::Global { name, .. } if ["get_ipython", "exit", "quit"].contains(&name.as_str()));
    let (shell, main): (Vec<_>, Vec<_>) = main.into_iter().partition(is_shell);
    let is_last_error = |(root, _): &mut (Root, Object)| matches!(root, Root::Global { module, name, .. } if module == "sys" && name == "last_traceback");
    let last_error = library_modules.extract_if(.., is_last_error).collect();
    let (mut private, public): (Vec<_>, Vec<_>) = main.into_iter().partition(is_private);
    private.sort_by_key(|(root, _)| !matches!(root, Root::Global { name, .. } if name == "Out"));
    found.roots.user = [vec![public], user_frames, vec![user_modules]].concat();
    found.roots.user.extend(private.into_iter().map(|root| vec![root]));
    found.roots.library = [vec![last_error, shell], library_frames, vec![library_modules]].concat();
    found
}

/// The tensors that `thread` has in the user's variables, and those that it gave to its model.
pub fn variables(heap: &mut PythonHeap, settings: &Settings, thread: api::ThreadState) -> Vec<Variable> {
    let (layout, mut found, mut in_model) = (heap.layout, Vec::new(), false);
    for frame in running(&layout, thread) {
        let code = layout.describe(layout.code(frame));
        let model_input = code.function == "_call_impl" && !std::mem::replace(&mut in_model, true);
        let named = |(name, value): (Obj, Obj)| Some((name.text()?, value));
        let values: Vec<(String, Obj)> = if model_input {
            let [positional, keywords] = ["args", "kwargs"].map(|name| layout.variable(frame, name));
            let positional = positional.into_iter().flat_map(|tuple| tuple.items(&layout));
            let positional = positional.zip(1..).map(|(value, index)| (format!("input {index}"), value));
            positional.chain(keywords.into_iter().flat_map(Obj::entries).filter_map(named)).collect()
        } else if !settings.is_users(&code.file) {
            continue;
        } else if code.has_locals {
            layout
                .variables(frame)
                .into_iter()
                .filter_map(|(name, value)| Some((name, unwrap_cell(value)?)))
                .collect()
        } else {
            layout.globals(frame).entries().filter_map(named).collect()
        };
        for (name, value) in values {
            if let Some(shape) = (heap.kind(value) == Kind::Tensor).then(|| heap.shape(value.0)).flatten() {
                found.push(Variable { function: code.function.clone(), name, shape, model_input });
            }
        }
    }
    found.sort_by_key(|variable| !variable.model_input);
    found.truncate(MOST_VARIABLES);
    found
}
