//! What a user would call each reference.

use rustc_hash::FxHashMap;
use whyoom_evidence::Link;
use whyoom_heap::{Name, Object};

use super::kinds::Kind;
use super::objects::PythonHeap;
use crate::python::{Frame, Obj, api};

/// A dict with more keys than this is a collection, not a record; likewise a longer tuple.
const MOST_FIELDS: usize = 24;
const MOST_INDICES: usize = 8;
/// A longer key is data.
const LONGEST_KEY: usize = 48;
/// The dicts in which an `nn.Module` keeps what its users know as attributes.
const MODULE_DICTS: [&str; 3] = ["_modules", "_parameters", "_buffers"];

/// The context of a dict that holds attributes. Any other context but 0 is the address of the
/// function whose closure the object is.
const ATTRIBUTES: usize = 1;

pub fn code_of_function(function: Obj) -> Option<Obj> {
    let code = function.kind().getter("__code__")?.of(function)?;
    code.release();
    Some(code)
}

pub fn frame_of(heap: &mut PythonHeap, object: Obj) -> Option<Frame> {
    match heap.kind(object) {
        Kind::Frame => Some(heap.layout.frame_of_object(object)),
        Kind::Generator => heap.layout.frame_of_generator(object),
        _ => None,
    }
}

fn attribute(name: &str) -> Name {
    Name::Link(match name.parse() {
        // The children of a `Sequential` or `ModuleList`.
        Ok(index) => Link::Index(index),
        Err(_) => Link::Attribute(name.to_owned()),
    })
}

/// Adds the entries of a dict of attributes.
fn add_attributes(dict: Obj, known: &mut FxHashMap<Object, Name>) {
    for (key, value) in dict.entries() {
        let Some(name) = key.text() else { continue };
        let name = match attribute(&name) {
            _ if MODULE_DICTS.contains(&name.as_str()) => Name::Through(ATTRIBUTES),
            Name::Link(Link::Index(_)) if dict.length() > 4 * MOST_FIELDS => Name::Link(Link::Item),
            name => name,
        };
        known.entry(value.0).or_insert(name);
    }
}

pub fn of_references(heap: &mut PythonHeap, object: Obj, context: usize, targets: &[Object]) -> Vec<Name> {
    let (kind, class, layout) = (heap.kind(object), object.kind(), heap.layout);
    let mut known: FxHashMap<Object, Name> = FxHashMap::default();
    let mut otherwise = Name::Link(Link::Item);
    match kind {
        Kind::Dict if context == ATTRIBUTES => add_attributes(object, &mut known),
        Kind::Dict if object.length() <= MOST_FIELDS => {
            let field = |(key, value): (Obj, Obj)| {
                let key = key.text().filter(|key| key.len() <= LONGEST_KEY && !is_serial(key))?;
                Some((value.0, Name::Link(Link::Key(key))))
            };
            known.extend(object.entries().filter_map(field));
        }
        Kind::Tuple if context > ATTRIBUTES => {
            let names =
                code_of_function(Obj(context)).map(|code| layout.local_names(code)).unwrap_or_default();
            let free = &names[names.len().saturating_sub(object.length())..];
            known.extend(
                object
                    .items(&layout)
                    .zip(free)
                    .map(|(cell, name)| (cell.0, Name::Link(Link::Closure(name.clone())))),
            );
        }
        Kind::Tuple if object.length() <= MOST_INDICES => {
            known.extend(
                object.items(&layout).zip(0..).map(|(item, index)| (item.0, Name::Link(Link::Index(index)))),
            );
        }
        Kind::Dict | Kind::Tuple | Kind::List | Kind::Deque | Kind::Set | Kind::Array => {}
        Kind::Cell => otherwise = Name::Through(0),
        Kind::Class => otherwise = Name::Through(ATTRIBUTES),
        Kind::Traceback => otherwise = Name::Through(0),
        Kind::Frame | Kind::Generator => {
            otherwise = Name::Link(Link::Inside(class.name().to_owned()));
            if let Some(frame) = frame_of(heap, object) {
                let function = layout.describe(layout.code(frame)).function;
                let variable = |(name, value): (String, Obj)| {
                    (value.0, Name::Link(Link::Variable { function: function.clone(), name }))
                };
                known.extend(layout.variables(frame).into_iter().map(variable));
            }
            let frames = targets.iter().filter(|&&target| heap.kind(Obj(target)) == Kind::Frame);
            known.extend(frames.map(|&frame| (frame, Name::Through(0))).collect::<Vec<_>>());
        }
        _ => {
            let native = class.ancestry().find(|base| base.name().contains('.')).unwrap_or(class);
            otherwise = Name::Link(if kind == Kind::GraphNode {
                Link::Graph
            } else {
                Link::Inside(native.name().to_owned())
            });
            add_native_attributes(heap, object, kind, &mut known);
        }
    }
    if context != ATTRIBUTES && !matches!(kind, Kind::Class | Kind::Traceback) {
        for (name, offset) in class.slots() {
            let name = if name == "__closure__" { Name::Through(object.0) } else { attribute(name) };
            known.entry(object.field::<Obj>(offset).0).or_insert(name);
        }
        // SAFETY: a census holds the GIL, and the type has a dict; no Python code is run to get it.
        let dict = || unsafe { api::PyObject_GenericGetDict(object, std::ptr::null_mut()) }.or_clear();
        if let Some(dict) = class.has_dict().then(dict).flatten() {
            known.insert(dict.0, Name::Through(ATTRIBUTES));
            add_attributes(dict, &mut known);
        }
    }
    if known.is_empty() && otherwise == Name::Link(Link::Item) {
        return Vec::new();
    }
    let name = |&target: &Object| match known.get(&target) {
        Some(name) => name.clone(),
        None if target == class.0.0 => attribute("__class__"),
        None if kind == Kind::Tensor && heap.kind(Obj(target)) == Kind::GraphNode => Name::Link(Link::Graph),
        None => otherwise.clone(),
    };
    targets.iter().map(name).collect()
}

/// Adds the attributes that native types compute. Only ones known to be harmless are read.
fn add_native_attributes(
    heap: &mut PythonHeap,
    object: Obj,
    kind: Kind,
    known: &mut FxHashMap<Object, Name>,
) {
    let names: &[&str] = match kind {
        Kind::Exception => &["__traceback__", "__context__", "__cause__", "args"],
        Kind::Function => &["__defaults__", "__kwdefaults__"],
        Kind::Method => &["__self__"],
        Kind::Tensor if heap.tensors.history(object).is_none() => &["grad", "_backward_hooks"],
        Kind::Tensor => &["_backward_hooks"],
        _ => &[],
    };
    for name in names {
        known.extend(
            object
                .kind()
                .getter(name)
                .and_then(|getter| getter.of(object))
                .map(|value| (value.0, attribute(name))),
        );
    }
    if kind == Kind::GraphNode {
        // A custom Function's attributes are in a dict that its type does not always admit to.
        object.traverse(|target| {
            if heap.kind(target) == Kind::Dict {
                known.insert(target.0, Name::Through(ATTRIBUTES));
            }
        });
    }
}

/// Whether a key such as `step-17` is one of a series, and so no name at all.
fn is_serial(key: &str) -> bool {
    key.ends_with(|last: char| last.is_ascii_digit()) || key.chars().filter(char::is_ascii_digit).count() > 2
}
