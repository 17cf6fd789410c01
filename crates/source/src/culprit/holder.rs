//! Matches the paths written in the source with the path that the heap census found.

use whyoom_evidence::{HolderPath, Link, Root};

use crate::analysis::places::{Path, Step};
use crate::syntax::{Code, Kind, Node, Role};

/// What each kind of agreement between two paths is worth. Only their order matters much: a whole
/// path beats a class and a name, which beat a name alone.
const SAME_VARIABLE: u32 = 5;
const SAME_CLASS: u32 = 3;
const SAME_NAME: u32 = 3;
/// A variable here and an attribute there, or the like.
const SIMILAR_NAME: u32 = 1;
/// Fewer items than this may be one for each layer or each metric, rather than for each step.
const MANY: u64 = 8;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Hop<'q> {
    /// A variable; of this function, where that is known.
    Variable {
        name: &'q str,
        function: Option<&'q str>,
    },
    Attribute(&'q str),
    Key(&'q str),
    Index(usize),
    Item,
    /// A root without a name, or a reference inside a native object.
    Hidden,
}

impl<'q> Hop<'q> {
    pub fn name(self) -> Option<&'q str> {
        match self {
            Hop::Variable { name, .. } | Hop::Attribute(name) | Hop::Key(name) => Some(name),
            _ => None,
        }
    }

    pub fn is_hook_table(self) -> bool {
        self.name().is_some_and(|name| name.starts_with('_') && name.ends_with("_hooks"))
    }
}

/// One object on the way to the bytes.
#[derive(Clone, Copy)]
pub(super) struct Stop<'q> {
    pub hop: Hop<'q>,
    /// The type's name without its module; empty if unknown.
    pub type_name: &'q str,
    pub count: u64,
}

#[derive(Clone)]
pub(super) struct Holder<'q> {
    /// The root first. A last link into autograd history is left out.
    pub stops: Vec<Stop<'q>>,
}

pub(super) fn plain(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}

pub(super) fn hop(link: &Link) -> Hop<'_> {
    match link {
        Link::Attribute(name) => Hop::Attribute(name),
        Link::Key(key) => Hop::Key(key),
        Link::Index(index) => Hop::Index(*index as usize),
        Link::Item => Hop::Item,
        Link::Closure(name) => Hop::Variable { name, function: None },
        Link::Variable { function, name } => Hop::Variable { name, function: Some(plain(function)) },
        Link::Inside(_) | Link::Graph => Hop::Hidden,
    }
}

impl<'q> Holder<'q> {
    pub fn new(path: &'q HolderPath, types: &'q [String], counts: &[u64]) -> Holder<'q> {
        let root = match &path.root {
            Root::Global { name, .. } => Hop::Variable { name, function: Some("") },
            Root::Local { name, function, .. } => Hop::Variable { name, function: Some(plain(function)) },
            _ => Hop::Hidden,
        };
        let hops =
            [root].into_iter().chain(path.links.iter().take_while(|link| **link != Link::Graph).map(hop));
        let stops = hops.enumerate().map(|(at, hop)| Stop {
            hop,
            type_name: types.get(at).map_or("", |name| plain(name)),
            count: counts.get(at).copied().unwrap_or(1).max(1),
        });
        Holder { stops: stops.collect() }
    }

    /// The stop at which one object becomes many, or else the last.
    pub fn grows_at(&self) -> usize {
        let factor = |at: &usize| self.stops[*at].count / self.stops[at - 1].count;
        let last_item = || self.stops.iter().rposition(|stop| stop.hop == Hop::Item);
        let widest = (1..self.stops.len()).max_by_key(factor).filter(|at| factor(at) > 1);
        widest.or_else(last_item).unwrap_or(self.stops.len() - 1)
    }

    /// The first stop at which a container has many items.
    pub fn first_many(&self) -> Option<usize> {
        (1..self.stops.len()).find(|&at| {
            self.stops[at].hop == Hop::Item && self.stops[at].count / self.stops[at - 1].count >= MANY
        })
    }

    /// The bindings of the root variable.
    pub fn root_bindings<'a>(&self, code: &'a Code) -> Vec<Node<'a>> {
        let Hop::Variable { name, function } = self.stops[0].hop else { return Vec::new() };
        let bound = code.named(Kind::Name, name).chain(code.named(Kind::Param, name));
        bound.filter(|node| node.is_written() && is_variable_of(*node, function)).collect()
    }

    /// This holder, and the same with its root variable spelled as each path that it stands for.
    pub fn spellings(&self, code: &'q Code) -> Vec<Holder<'q>> {
        let given = self
            .root_bindings(code)
            .into_iter()
            .filter_map(Node::given)
            .filter(|origin| origin.parts.is_empty());
        let paths = given.flat_map(|origin| origin.node.aliases()).filter(|path| path.base.is(Kind::Name));
        let respelled = paths.map(|path| {
            let root = Hop::Variable { name: path.base.name(), function: Some(path.base.owner().name()) };
            let hops = [root].into_iter().chain(path.steps.iter().map(|step| match *step {
                Step::Attribute(name) => Hop::Attribute(name),
                Step::Key(key) => Hop::Key(key),
                Step::Item | Step::AnyAttribute => Hop::Item,
            }));
            let mut stops: Vec<_> = hops.map(|hop| Stop { hop, type_name: "", count: 1 }).collect();
            stops.extend(&self.stops[1..]);
            Holder { stops }
        });
        [self.clone()].into_iter().chain(respelled).chain(self.as_parameter(code)).collect()
    }

    /// A function's default value, spelled as the parameter that has it.
    fn as_parameter(&self, code: &'q Code) -> Option<Holder<'q>> {
        let at = self
            .stops
            .iter()
            .position(|stop| matches!(stop.hop, Hop::Attribute("__defaults__" | "__kwdefaults__")))?;
        let function = self.stops[..at].last()?.hop.name()?;
        let parameters = code.named(Kind::Def, function).flat_map(|def| def.all(Role::Parameter));
        let mut mutable = parameters.filter(|parameter| {
            parameter
                .value()
                .is_some_and(|value| value.is_blank() && !matches!(value.kind(), Kind::Constant | Kind::Text))
        });
        let mut stops = self.stops.get(at + 1..)?.to_vec();
        stops.first_mut()?.hop = Hop::Variable { name: mutable.next()?.name(), function: Some(function) };
        Some(Holder { stops })
    }

    /// How well `path` agrees with this holder up to the stop `end`; 0 if not at all.
    pub fn agreement(&self, path: &Path<'_>, end: usize) -> u32 {
        let (mut score, mut at) = (0, end);
        for (taken, step) in path.steps.iter().rev().enumerate() {
            let hop = self.stops[at].hop;
            score += match (*step, hop) {
                (Step::Attribute(ours) | Step::Key(ours), Hop::Attribute(theirs) | Hop::Key(theirs))
                    if same_name(ours, theirs) =>
                {
                    SAME_NAME
                }
                (Step::Item, Hop::Item | Hop::Index(_) | Hop::Key(_)) | (Step::Key(_), Hop::Item) => 0,
                (Step::AnyAttribute, Hop::Attribute(_) | Hop::Item) => 0,
                (Step::Attribute(ours), Hop::Variable { name, .. }) if ours == name && taken > 0 => {
                    return score + SIMILAR_NAME;
                }
                // The two reach the same object by different ways.
                _ => return score.min(SAME_NAME),
            };
            let Some(earlier) = at.checked_sub(1) else { return score };
            at = earlier;
        }
        let (base, stop) = (path.base, self.stops[at]);
        let is_class = |class: &Node| class.name() == stop.type_name;
        let classes = if base.is(Kind::Name) { base.classes() } else { Vec::new() };
        let same_class = classes.iter().any(|class| class.family().iter().any(is_class));
        match stop.hop {
            Hop::Variable { name, function }
                if base.name() == name
                    && !base.is(Kind::Call)
                    && !base.is_self()
                    && is_variable_of(base, function) =>
            {
                score + SAME_VARIABLE
            }
            _ if same_class
                && !path.steps.is_empty()
                && (score > 0 || path.steps[0] == Step::AnyAttribute) =>
            {
                score + SAME_CLASS
            }
            // `self` in a class of the program's, which is known not to be this object's.
            _ if base.is_self() && base.code.named(Kind::Class, stop.type_name).next().is_some() => 0,
            Hop::Variable { name, .. } | Hop::Attribute(name) | Hop::Key(name)
                if base.name() == name && !base.is_self() =>
            {
                score + SIMILAR_NAME
            }
            _ => score,
        }
    }
}

/// Allows for the mangling of private names: `self.__x` is `_Class__x`.
fn same_name(written: &str, found: &str) -> bool {
    written == found || written.starts_with("__") && found.starts_with('_') && found.ends_with(written)
}

fn is_variable_of(variable: Node<'_>, function: Option<&str>) -> bool {
    let owner = variable.owner();
    match function {
        None => owner.is(Kind::Def) || owner.is(Kind::Lambda) || variable.role() == Role::Parameter,
        Some("" | "<module>") => owner.is(Kind::Module),
        // A closure's variable shows among the locals of the inner function too.
        Some(function) => {
            owner.name() == function || variable.function().is_some_and(|def| def.name() == function)
        }
    }
}
