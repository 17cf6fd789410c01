//! A holder's path, made ready to be followed in the running program. It is followed afresh from its
//! root each time, so no object of the program's is kept alive, or read after it has been freed.

use std::cell::Cell;

use whyoom_cpython::{Gil, Name, Object, RunningFrame};
use whyoom_evidence::{HolderPath, Link, Registry, Root};
use whyoom_knowledge::objects::{Kind, torch};

use super::ring::Ring;
use crate::objects::{self, kind_of};

/// A key of a dict, and where it was last found.
pub struct Key(Name, Cell<isize>);

impl Key {
    fn new(gil: &Gil, text: &str) -> Option<Key> {
        Some(Key(Name::new(gil, text)?, Cell::new(0)))
    }

    #[inline]
    fn of<'py>(&self, dict: Object<'py>) -> Option<Object<'py>> {
        let mut hint = self.1.get();
        let value = dict.entry_near(self.0, &mut hint);
        self.1.set(hint);
        value
    }

    #[inline]
    fn searched_in<'py>(&self, dict: Object<'py>, visits: &mut u64) -> Option<Object<'py>> {
        let value = self.of(dict);
        *visits += value.map_or_else(|| dict.item_count().unwrap_or(0) as u64, |_| 1);
        value
    }
}

type Count = Box<dyn Fn(&Gil) -> Option<i64> + Send>;

pub enum Start {
    Module {
        module: Key,
        name: Key,
    },
    /// A global of a script that `exec` or `runpy` is running.
    Script {
        file: Name,
        name: Key,
    },
    Local {
        function: Name,
        file: Name,
        name: Name,
    },
    /// Entries that can be counted, and not reached.
    Counted(Count),
    Ring(Ring),
}

pub enum Hop {
    /// With the dicts in which an `nn.Module` may have it.
    Attribute(Key, [Name; 3]),
    /// An attribute that a native type may compute, such as a method's `__self__`.
    NativeAttribute(Name),
    Class,
    /// An item of a tuple, or a child of a `Sequential`.
    Index(usize, Box<Hop>),
    Key(Key),
    Closure(String),
    /// A variable of a suspended generator.
    Variable(Name),
    /// Every item of a container or, `inside` a native object, all that it refers to.
    Each {
        inside: bool,
    },
}

pub struct Route {
    pub start: Start,
    pub hops: Vec<Hop>,
    /// Whether what grows is the autograd history of the tensors at its end.
    pub into_history: bool,
}

impl Route {
    pub fn new(gil: &Gil, path: &HolderPath) -> Option<Route> {
        let name = |text: &str| Name::new(gil, text);
        let start = match &path.root {
            Root::Global { module, name: variable, .. } if gil.global(module, variable).is_some() => {
                Start::Module { module: Key::new(gil, module)?, name: Key::new(gil, variable)? }
            }
            Root::Global { file, name: variable, .. } => {
                Start::Script { file: name(file)?, name: Key::new(gil, variable)? }
            }
            Root::Local { function, file, name: variable, .. } => {
                Start::Local { function: name(function)?, file: name(file)?, name: name(variable)? }
            }
            Root::Registered(Registry::AtExit) => Start::Counted(Box::new(objects::exit_handler_count(gil)?)),
            Root::Cycle { name, around, .. } => Start::Ring(Ring::new(gil, name, around)),
            _ => return None,
        };
        let links = path.links.iter().take_while(|link| **link != Link::Graph);
        Some(Route {
            start,
            hops: links.map(|link| Hop::new(gil, link)).collect::<Option<_>>()?,
            into_history: path.links.contains(&Link::Graph),
        })
    }
}

impl Start {
    /// The address of the frame or dict that has the variable, and its value if it is set. Each frame and
    /// key that is searched adds to `visits`.
    #[inline]
    pub fn find<'py>(&self, gil: &'py Gil, visits: &mut u64) -> Option<(usize, Option<Object<'py>>)> {
        // As in a census, the outermost frame of the oldest thread gives a variable its name.
        let mut outermost = |is_wanted: &dyn Fn(&RunningFrame<'py>) -> bool| {
            gil.threads()
                .flat_map(|thread| thread.frames())
                .inspect(|_| *visits += 1)
                .filter(is_wanted)
                .last()
        };
        let is_in = |frame: &RunningFrame<'py>, file: &Name| frame.file().is_some_and(|found| file.is(found));
        let (dict, name) = match self {
            Start::Module { module, name } => {
                (module.searched_in(gil.modules()?, visits)?.module_dict()?, name)
            }
            Start::Script { file, name } => (outermost(&|frame| is_in(frame, file))?.globals()?, name),
            Start::Local { function, file, name } => {
                let frame = outermost(&|frame| frame.runs(*function) && is_in(frame, file))?;
                return Some((frame.address(), frame.local(*name)));
            }
            Start::Counted(_) | Start::Ring(_) => return None,
        };
        Some((dict.address(), name.searched_in(dict, visits)))
    }
}

impl Hop {
    pub fn new(gil: &Gil, link: &Link) -> Option<Hop> {
        let name = |text: &str| Name::new(gil, text);
        let [modules, parameters, buffers] = torch::MODULE_DICTS.map(name);
        let dicts = [modules?, parameters?, buffers?];
        let attribute = |text: &str| Some(Hop::Attribute(Key::new(gil, text)?, dicts));
        match link {
            Link::Attribute(text) if text == "__class__" => Some(Hop::Class),
            Link::Attribute(text) if Kind::is_stored_attribute(text) => name(text).map(Hop::NativeAttribute),
            Link::Attribute(text) => attribute(text),
            Link::Index(index) => Some(Hop::Index(*index as usize, Box::new(attribute(&index.to_string())?))),
            Link::Key(text) => Key::new(gil, text).map(Hop::Key),
            Link::Closure(text) => Some(Hop::Closure(text.clone())),
            Link::Variable { name: text, .. } => name(text).map(Hop::Variable),
            Link::Item | Link::Inside(_) => Some(Hop::Each { inside: *link != Link::Item }),
            Link::Graph => None,
        }
    }

    /// As [`Hop::follow`], and adds to `visits` if a whole dict was searched for a key that is missing.
    #[inline]
    pub fn follow_counted<'py>(
        &self,
        gil: &'py Gil,
        object: Object<'py>,
        visits: &mut u64,
    ) -> Option<Object<'py>> {
        let found = self.follow(gil, object);
        if found.is_none() && object.is_dict() {
            *visits += object.item_count().unwrap_or(0) as u64;
        }
        found
    }

    /// Where any hop but [`Hop::Each`] leads from `object`.
    #[inline]
    pub fn follow<'py>(&self, gil: &'py Gil, object: Object<'py>) -> Option<Object<'py>> {
        let found = match self {
            Hop::Attribute(key, dicts) => object.stored_attribute(key.0).or_else(|| {
                dicts.iter().map_while(|&dict| object.stored_attribute(dict)).find_map(|dict| key.of(dict))
            }),
            Hop::NativeAttribute(name) => {
                objects::stored_natively(object, kind_of(object.class()), name.text())
                    .or_else(|| object.stored_attribute(*name))
            }
            Hop::Class => Some(object.class().object()),
            Hop::Index(index, _) if object.is_tuple() => object.items().nth(*index),
            Hop::Index(_, child) => child.follow(gil, object),
            Hop::Key(key) => key.of(object).or_else(|| objects::context::value(object, key.0.text())),
            Hop::Closure(name) => objects::closure(gil, object)
                .into_iter()
                .find(|(found, _)| found == name)
                .map(|(_, cell)| cell),
            Hop::Variable(name) => RunningFrame::of_generator(gil, object)?.local(*name),
            Hop::Each { .. } => None,
        };
        found?.through_cell()
    }
}
