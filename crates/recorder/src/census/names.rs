//! What a user would call each reference.

use rustc_hash::FxHashMap;
use whyoom_cpython::{Frame, Gil, Object};
use whyoom_evidence::Link;
use whyoom_heap::{Name, Object as Address};
use whyoom_knowledge::objects::{Kind, torch};

use crate::objects::{self, Kinds, Tensors};

/// A dict with more keys than this is a collection, not a record; likewise a longer tuple.
const MOST_FIELDS: usize = 24;
const MOST_INDICES: usize = 8;
/// A longer key is data.
const LONGEST_KEY: usize = 48;

/// The context of a dict that holds attributes. Any other context but 0 is the address of the
/// function whose closure the object is.
const ATTRIBUTES: usize = 1;

type Known = FxHashMap<Address, Name>;

pub struct Namer<'a, 'py> {
    pub gil: &'py Gil,
    pub kinds: &'a mut Kinds<'py>,
    pub tensors: Option<&'a Tensors<'py>>,
}

fn attribute(name: &str) -> Name {
    Name::Link(match name.parse() {
        // The children of a `Sequential` or `ModuleList`.
        Ok(index) => Link::Index(index),
        Err(_) => Link::Attribute(name.to_owned()),
    })
}

/// Adds the entries of a dict of attributes.
fn add_attributes(dict: Object<'_>, known: &mut Known) {
    let named: Vec<_> = dict.entries().filter_map(|(key, value)| Some((key.text()?, value))).collect();
    let mut series: FxHashMap<&str, usize> = FxHashMap::default();
    if named.len() > MOST_FIELDS {
        named
            .iter()
            .filter_map(|(name, _)| stem(name))
            .for_each(|stem| *series.entry(stem).or_default() += 1);
    }
    for (name, value) in &named {
        let stem = stem(name).filter(|stem| series.get(stem) > Some(&MOST_FIELDS));
        let name = match attribute(name) {
            _ if let Some(stem) = stem => Name::Link(Link::Attribute(format!("{stem}*"))),
            _ if torch::MODULE_DICTS.contains(&name.as_str()) => Name::Through(ATTRIBUTES),
            Name::Link(Link::Index(_)) if dict.item_count() > Some(4 * MOST_FIELDS) => Name::Link(Link::Item),
            name => name,
        };
        known.entry(value.address()).or_insert(name);
    }
}

/// The `output_` of `output_17`.
fn stem(name: &str) -> Option<&str> {
    Some(name.trim_end_matches(|last: char| last.is_ascii_digit())).filter(|stem| ![name, ""].contains(stem))
}

/// Whether a key such as `step-17` or `photos/cat.jpg` is one of a series, and so no name at all.
fn is_serial(key: &str) -> bool {
    key.rsplit_once('/').is_some_and(|(_, file)| file.contains('.'))
        || key.ends_with(|last: char| last.is_ascii_digit())
        || key.chars().filter(char::is_ascii_digit).count() > 2
}

impl<'py> Namer<'_, 'py> {
    /// The address of the function that a context stands for.
    pub fn function_in(context: usize) -> Option<Address> {
        (context > ATTRIBUTES).then_some(context)
    }

    /// Names the references from `object` to each of `targets`; none at all if every one is an item.
    pub fn name(
        &mut self,
        object: Object<'py>,
        context: usize,
        closure_of: Option<Object<'py>>,
        targets: &[Object<'py>],
    ) -> Vec<Name> {
        let (kind, class, mut known) = (self.kinds.of(object), object.class(), Known::default());
        let mut otherwise = Name::Link(Link::Item);
        match (kind, closure_of) {
            (Kind::Dict, _) if context == ATTRIBUTES => add_attributes(object, &mut known),
            (Kind::Dict, _) if object.item_count() <= Some(MOST_FIELDS) => {
                let field = |(key, value): (Object<'_>, Object<'_>)| {
                    let key = key.text().filter(|key| key.len() <= LONGEST_KEY && !is_serial(key))?;
                    Some((value.address(), Name::Link(Link::Key(key))))
                };
                known.extend(object.entries().filter_map(field));
            }
            (Kind::Tuple, Some(function)) => {
                let cells = objects::closure(self.gil, function).into_iter();
                known.extend(cells.map(|(name, cell)| (cell.address(), Name::Link(Link::Closure(name)))));
            }
            (Kind::Tuple, _) if object.item_count() <= Some(MOST_INDICES) => {
                let items = object.items().zip(0..);
                known.extend(items.map(|(item, index)| (item.address(), Name::Link(Link::Index(index)))));
            }
            (Kind::Dict | Kind::Tuple | Kind::List | Kind::Deque | Kind::Set | Kind::Array, _) => {}
            (Kind::Cell | Kind::Traceback, _) => otherwise = Name::Through(0),
            (Kind::Context, _) => {
                otherwise = Name::Through(0);
                let values = objects::context::entries(object).into_iter();
                known.extend(values.map(|(name, value)| (value.address(), Name::Link(Link::Key(name)))));
            }
            (Kind::Class, _) => otherwise = Name::Through(ATTRIBUTES),
            (Kind::Frame | Kind::Generator, _) => {
                otherwise = Name::Link(Link::Inside(class.name().to_owned()));
                self.add_variables(object, targets, &mut known);
            }
            _ => {
                let native = class.ancestry().find(|base| base.name().contains('.')).unwrap_or(class);
                let inside = || Link::Inside(native.name().to_owned());
                otherwise = Name::Link(if kind == Kind::GraphNode { Link::Graph } else { inside() });
                self.add_native_attributes(object, kind, &mut known);
            }
        }
        if context != ATTRIBUTES && !matches!(kind, Kind::Class | Kind::Traceback) {
            for (name, value) in object.slots() {
                let name =
                    if name == "__closure__" { Name::Through(object.address()) } else { attribute(name) };
                known.entry(value.address()).or_insert(name);
            }
            if let Some(dict) = object.instance_dict() {
                known.insert(dict.address(), Name::Through(ATTRIBUTES));
                add_attributes(dict, &mut known);
            }
        }
        if known.is_empty() && otherwise == Name::Link(Link::Item) {
            return Vec::new();
        }
        let name = |&target: &Object<'py>| match known.get(&target.address()) {
            Some(name) => name.clone(),
            None if target == class.object() => attribute("__class__"),
            None if kind == Kind::Tensor && self.kinds.of(target) == Kind::GraphNode => {
                Name::Link(Link::Graph)
            }
            None => otherwise.clone(),
        };
        targets.iter().map(name).collect()
    }

    fn add_variables(&mut self, object: Object<'py>, targets: &[Object<'py>], known: &mut Known) {
        if let Some(frame) = Frame::of_object(self.gil, object) {
            let function = frame.code().function();
            let variable = |name| Name::Link(Link::Variable { function: function.clone(), name });
            known.extend(frame.variable_addresses().into_iter().map(|(name, value)| (value, variable(name))));
        }
        let frames = targets.iter().filter(|&&target| self.kinds.of(target) == Kind::Frame);
        known.extend(frames.map(|frame| (frame.address(), Name::Through(0))));
    }

    /// Adds the attributes that native types compute. Only ones known to be harmless are read.
    fn add_native_attributes(&mut self, object: Object<'py>, kind: Kind, known: &mut Known) {
        let grad = self.tensors.filter(|_| kind == Kind::Tensor).and_then(|all| all.gradient(object));
        known.extend(grad.map(|grad| (grad.address(), attribute("grad"))));
        for name in kind.stored_attributes() {
            known.extend(
                objects::stored_natively(object, kind, name).map(|value| (value.address(), attribute(name))),
            );
        }
        if kind == Kind::GraphNode {
            // A custom Function's attributes are in a dict that its type does not always admit to.
            object.traverse(|target| {
                known.extend(target.is_dict().then(|| (target.address(), Name::Through(ATTRIBUTES))))
            });
        }
    }
}
