//! The path that a census found, resolved in the source: which expressions are those very objects.

use whyoom_evidence::{HolderPath, Link, Root};
use whyoom_source::{How, Kind, Node, Path, Project, Role, Step, Store};

use crate::shortlist::Shortlist;

/// Fewer items than this may be one for each layer or each metric, rather than for each step.
pub(crate) const MANY: u64 = 8;
/// What has an optimizer is kept once for each fold or trial, so of that this is many.
const MANY_STAGES: u64 = 3;

/// How one object on the path is reached from the one before.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reference<'a> {
    /// A global, or a variable of a frame.
    Variable(&'a str),
    Closure(&'a str),
    Attribute(&'a str),
    Key(&'a str),
    Index(usize),
    Item,
    /// A root without a name, or a reference inside a native object.
    Hidden,
}

impl<'a> Reference<'a> {
    pub fn of(link: &'a Link) -> Self {
        match link {
            Link::Attribute(name) => Reference::Attribute(name),
            Link::Key(key) => Reference::Key(key),
            Link::Index(index) => Reference::Index(*index as usize),
            Link::Item => Reference::Item,
            Link::Closure(name) => Reference::Closure(name),
            Link::Variable { name, .. } => Reference::Variable(name),
            Link::Inside(_) | Link::Graph => Reference::Hidden,
        }
    }

    pub fn name(self) -> Option<&'a str> {
        match self {
            Self::Variable(name) | Self::Closure(name) | Self::Attribute(name) | Self::Key(name) => {
                Some(name)
            }
            _ => None,
        }
    }

    pub fn is_hook_table(self) -> bool {
        self.name().is_some_and(|name| name.starts_with('_') && name.ends_with("_hooks"))
    }
}

/// One object on the way to the bytes.
#[derive(Clone)]
pub(crate) struct Object<'a> {
    pub via: Reference<'a>,
    /// The type's name without its module; empty if unknown.
    pub type_name: &'a str,
    pub count: u64,
    /// Where the source binds that variable or assigns that attribute.
    pub bindings: Vec<Node<'a>>,
    /// The expressions that those may have been given.
    values: Vec<Node<'a>>,
}

/// What the source says of whether an expression is one of the holder's objects.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Identity {
    Unrelated,
    /// It is an attribute or entry of that name, on an object that cannot be traced.
    SameName,
    /// The name is the same, but the object is known to be another.
    Different,
    /// It is that variable, or that attribute of that class.
    Same,
}

#[derive(Clone)]
pub(crate) struct Holder<'a> {
    project: &'a Project,
    pub path: &'a HolderPath,
    /// The types' names as the run gave them.
    pub types: &'a [String],
    /// The root first. A last link into autograd history is left out.
    pub objects: Vec<Object<'a>>,
    /// The shape of what is at the end, if that is known.
    pub sizes: &'a [i64],
    pub dtype: &'a str,
    /// Whether it leads to a model's weights.
    pub is_weights: bool,
    /// How many objects there were at its end.
    pub entries: u64,
}

pub(crate) fn plain(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}

impl<'a> Holder<'a> {
    pub fn new(project: &'a Project, path: &'a HolderPath, types: &'a [String], counts: &[u64]) -> Self {
        let mut holder = Holder {
            project,
            path,
            types,
            objects: Vec::new(),
            sizes: &[],
            dtype: "",
            is_weights: types.iter().any(|name| name.ends_with("Parameter")),
            entries: counts.last().copied().unwrap_or(0),
        };
        let root = match &path.root {
            Root::Global { name, .. } | Root::Local { name, .. } => Reference::Variable(name),
            _ => Reference::Hidden,
        };
        let links = path.links.iter().take_while(|link| **link != Link::Graph);
        for (at, link) in [None].into_iter().chain(links.map(Some)).enumerate() {
            let mut bindings = link.map_or_else(|| holder.root_bindings(), |link| holder.link_bindings(link));
            bindings.retain(|binding| binding.may_run());
            let values = bindings.iter().flat_map(|binding| binding.identities());
            holder.objects.push(Object {
                via: link.map_or(root, Reference::of),
                type_name: types.get(at).map_or("", |name| plain(name)),
                count: counts.get(at).copied().unwrap_or(1).max(1),
                values: values.filter(|value| !value.is_self() && !value.is(Kind::Constant)).collect(),
                bindings,
            });
        }
        holder
    }

    fn root_bindings(&self) -> Vec<Node<'a>> {
        let variable = match &self.path.root {
            Root::Global { file, module, name } => {
                let cells =
                    self.project.modules().filter(|cell| module == "__main__" && cell.file().is_cell());
                self.project.module_of(file).into_iter().chain(cells).find_map(|module| module.member(name))
            }
            Root::Local { file, line, name, .. } => self
                .project
                .statement_at(file, *line)
                .and_then(|statement| variable_of(statement.scope(), name)),
            _ => None,
        };
        variable.map(bindings_of).unwrap_or_default()
    }

    /// The bindings behind the link that leads on from the objects so far.
    fn link_bindings(&self, link: &'a Link) -> Vec<Node<'a>> {
        let project = self.project;
        let mut variables: Vec<_> = match (link, &self.objects[..]) {
            (Link::Variable { function, name }, _) => {
                project.named(Kind::Def, plain(function)).filter_map(|def| variable_of(def, name)).collect()
            }
            (Link::Closure(name), _) => {
                let is_captured =
                    |node: &Node| node.owner() != node.scope() && !node.owner().is(Kind::Module);
                project.named(Kind::Name, name).filter(is_captured).filter_map(Node::resolved).collect()
            }
            (Link::Attribute(name), [.., owner]) => return self.assignments(name, owner.type_name),
            (_, [.., function, defaults])
                if matches!(defaults.via.name(), Some("__defaults__" | "__kwdefaults__")) =>
            {
                let is_mutable = |value: Node| value.is_blank() && !value.is_scalar();
                let defs = project.named(Kind::Def, function.via.name().unwrap_or_default());
                defs.flat_map(|def| def.all(Role::Parameter))
                    .filter(|it| it.value().is_some_and(is_mutable))
                    .collect()
            }
            _ => Vec::new(),
        };
        variables.dedup();
        variables.into_iter().flat_map(bindings_of).collect()
    }

    /// Where an attribute is assigned, on objects that may be of this type.
    fn assignments(&self, name: &str, type_name: &str) -> Vec<Node<'a>> {
        let fits =
            |classes: Vec<Node<'a>>| self.compare_classes(&classes, type_name) != Some(Identity::Different);
        let on_objects = self.project.named(Kind::Attribute, name).filter(|node| {
            node.is_written()
                && node.resolved().is_none()
                && node.value().is_some_and(|it| fits(it.classes()))
        });
        let in_classes = self
            .project
            .named(Kind::Name, name)
            .filter(|node| node.is_written() && node.scope().is(Kind::Class) && fits(vec![node.scope()]));
        on_objects.chain(in_classes).collect()
    }

    /// `None` unless both the expression's classes and the object's are the project's own.
    fn compare_classes(&self, classes: &[Node<'a>], type_name: &str) -> Option<Identity> {
        let actual: Vec<_> = self.project.named(Kind::Class, type_name).flat_map(Node::mro).collect();
        let is_same = classes.iter().any(|class| actual.contains(class));
        (!classes.is_empty() && !actual.is_empty()).then_some(if is_same {
            Identity::Same
        } else {
            Identity::Different
        })
    }

    /// The position at which one object becomes many, or else the last.
    pub fn grows_at(&self) -> usize {
        let factor = |at: &usize| self.factor(*at);
        let last_item = || self.objects.iter().rposition(|object| object.via == Reference::Item);
        let widest = (1..self.objects.len()).max_by_key(factor).filter(|at| factor(at) > 1);
        widest.or_else(last_item).unwrap_or(self.objects.len() - 1)
    }

    /// The first position at which a container has many items.
    pub fn first_many(&self) -> Option<usize> {
        (1..self.objects.len())
            .find(|&at| self.objects[at].via == Reference::Item && self.factor(at) >= self.many_at(at))
    }

    /// How many objects are at this position for each one before. A table counts as one entry if only that leads on to
    /// a hook table that grows, as an optimizer's state does through the one weight that is hooked.
    fn factor(&self, at: usize) -> u64 {
        let is_the_collector =
            |pair: &[Object]| pair[0].via.is_hook_table() && pair[0].count == 1 && pair[1].count >= MANY;
        match self.objects[at + 1..].windows(2).any(is_the_collector) {
            true => 1,
            false => self.objects[at].count / self.objects[at - 1].count,
        }
    }

    /// How many of the objects at this position are many.
    pub fn many_at(&self, at: usize) -> u64 {
        let inside = self.objects.get(at + 1..).unwrap_or_default();
        let has_optimizer = inside.windows(2).any(|pair| {
            matches!(pair[0].via, Reference::Attribute(_))
                && matches!(pair[1].via, Reference::Attribute("state" | "param_groups"))
                && pair[0]
                    .bindings
                    .iter()
                    .flat_map(|it| it.identities())
                    .any(|it| it.comes_from(&["torch.optim"]))
        });
        if has_optimizer { MANY_STAGES } else { MANY }
    }

    /// The last name on the way to the container that grows.
    pub fn container_name(&self) -> Option<&'a str> {
        self.objects[..=self.grows_at()].iter().rev().find_map(|object| object.via.name())
    }

    /// Whether the run met an object of this type on the way.
    pub fn passes_through(&self, type_name: &str) -> bool {
        let inside = self
            .path
            .links
            .iter()
            .filter_map(|link| if let Link::Inside(name) = link { Some(name) } else { None });
        let root = if let Root::Unnamed { type_name } = &self.path.root { Some(type_name) } else { None };
        inside.chain(root).chain(self.types).any(|found| found.ends_with(type_name))
    }

    /// Whether an expression, which these paths all spell, is the object at this position.
    pub fn identity(&self, paths: &[Path<'a>], position: usize) -> Option<Identity> {
        let identity = paths.iter().map(|path| self.compare(path, position)).max()?;
        matches!(identity, Identity::Same | Identity::SameName).then_some(identity)
    }

    /// Follows both paths backwards for as long as they agree, then compares what they start from.
    fn compare(&self, path: &Path<'a>, mut at: usize) -> Identity {
        let mut so_far = Identity::Unrelated;
        for step in path.steps.iter().rev() {
            match (*step, self.objects[at].via) {
                (
                    Step::Attribute(ours) | Step::Key(ours),
                    Reference::Attribute(theirs) | Reference::Key(theirs),
                ) if same_name(ours, theirs) => so_far = Identity::SameName,
                (Step::Item, Reference::Item | Reference::Index(_) | Reference::Key(_))
                | (Step::Key(_), Reference::Item)
                | (Step::AnyAttribute, Reference::Attribute(_) | Reference::Item) => {}
                _ => return so_far,
            }
            let Some(earlier) = at.checked_sub(1) else { return so_far };
            at = earlier;
        }
        let (base, object) = (path.base, &self.objects[at]);
        let is_variable = base
            .resolved()
            .is_some_and(|variable| object.bindings.iter().any(|it| it.resolved() == Some(variable)));
        if is_variable && !base.is_self() {
            return Identity::Same;
        }
        if object.values.contains(&base) {
            // Binding another variable to the same object does not change the holder's.
            let only_binds = path.steps.is_empty() && base.is_written();
            return if only_binds { Identity::SameName } else { Identity::Same };
        }
        let is_new = |node: &Node| matches!(node.kind(), Kind::Dict | Kind::List | Kind::Comprehension);
        let is_untraced = base.is(Kind::Param) && !base.is_self() && base.identities().len() == 1;
        match self.compare_classes(&base.classes(), object.type_name).filter(|_| !path.steps.is_empty()) {
            Some(identity) => identity,
            None if is_new(&base) && object.values.iter().any(is_new) => Identity::Different,
            None if is_untraced && object.via.name() == Some(base.name()) => Identity::SameName,
            None => so_far,
        }
    }

    /// The assignment that makes the last named object.
    pub fn creation(&self) -> Option<Store<'a>> {
        let named =
            self.objects.iter().take_while(|object| object.via != Reference::Item).count().checked_sub(1)?;
        let sets = self.project.stores().filter(|store| store.how == How::Set);
        let found = sets.filter_map(|store| Some((self.identity(&paths(&store), named)?, store)));
        Shortlist::of(found)
            .prefer_most(|(identity, _)| *identity)
            .prefer(|(_, store)| !store.value.is(Kind::Constant))
            .any()
            .map(|(_, store)| store)
    }
}

/// The paths to the value that a store puts in place; for a call on a library's object, to that object.
pub(crate) fn paths<'a>(store: &Store<'a>) -> Vec<Path<'a>> {
    let (object, step) = match store.step {
        None if store.site.is(Kind::Call) => (store.place, None),
        None => store.place.last_step().map_or((store.place, None), |(object, step)| (object, Some(step))),
        step => (store.place, step),
    };
    let mut paths = object.aliases();
    paths.iter_mut().for_each(|path| path.steps.extend(step));
    paths
}

/// The variable that a function's frame shows under this name, be it its own or closed over.
fn variable_of<'a>(scope: Node<'a>, name: &str) -> Option<Node<'a>> {
    let mentions = scope.find(name).filter(|node| node.is(Kind::Name) || node.is(Kind::Param));
    Shortlist::of(mentions).prefer(|node| node.scope() == scope).any()?.resolved()
}

fn bindings_of(variable: Node<'_>) -> Vec<Node<'_>> {
    let mut bindings = variable.mentions();
    bindings.retain(|mention| mention.is_written());
    if bindings.is_empty() { vec![variable] } else { bindings }
}

/// Allows for the mangling of private names: `self.__x` is `_Class__x`.
fn same_name(written: &str, found: &str) -> bool {
    written == found || written.starts_with("__") && found.starts_with('_') && found.ends_with(written)
}
