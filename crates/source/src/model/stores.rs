//! The statements that make one object refer to another.

use super::flow::{Origin, Part};
use super::places::Step;
use crate::syntax::{Kind, Node, Project, Role};

/// Methods that put their last argument, or its items, into a container.
pub(super) const ADDERS: &[&str] = &[
    "append",
    "appendleft",
    "add",
    "insert",
    "put",
    "put_nowait",
    "extend",
    "extendleft",
    "update",
    "setdefault",
];
/// Methods that take things out of a container, or start it afresh.
const REMOVERS: &[&str] = &["pop", "popleft", "popitem", "clear", "remove", "discard", "get_nowait", "reset"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum How {
    /// One more item: `append`, `d[key] = …`, `+= [x]`.
    Add,
    /// The items of another container: `extend`, `update`.
    Merge,
    /// A variable, an attribute or a fixed key gets a new value.
    Set,
}

#[derive(Clone)]
pub struct Store<'a> {
    /// The assignment or call.
    pub site: Node<'a>,
    pub how: How,
    /// The target of an assignment, or the object that a call changes.
    pub place: Node<'a>,
    /// The step from `place` to the value, if `place` is not the value's own place.
    pub step: Option<Step<'a>>,
    pub value: Node<'a>,
}

impl<'a> Store<'a> {
    /// The object that is changed, unless a variable is.
    pub fn container(&self) -> Option<Node<'a>> {
        if self.step.is_some() { Some(self.place) } else { self.place.last_step().map(|(object, _)| object) }
    }

    /// Whether what is stored is still there in the next turn of `loop_node`: nothing that the loop
    /// always runs makes the variable or container afresh.
    pub fn outlives_turn_of(&self, loop_node: Node<'a>) -> bool {
        let kept = self.place.outermost();
        let writes = kept.mentions().into_iter().filter(|node| node.is_written());
        let aliases = if kept.is_written() { Vec::new() } else { kept.identities() };
        let makings = writes.chain(aliases.into_iter().filter(|node| node.is_written()));
        let afresh = |write: Node<'a>| {
            let own = write.assignment().is_some_and(|site| site == self.site || site.is(Kind::AugAssign));
            let conditional = write.conditions().any(|test| loop_node.runs(test));
            !own && !conditional
                && loop_node.runs(write)
                && write.given().is_some_and(|from| from.node.is_made_here())
        };
        let bindings = if kept.is_written() { kept.bindings() } else { kept.reaching() };
        let local = kept.is(Kind::Name)
            && kept.imported_binding().is_none()
            && bindings.iter().all(|node| loop_node.runs(*node) && !node.is(Kind::Param));
        !local
            && !self.is_in_object_of_turn(loop_node)
            && !self.only_rebinds_parameter(loop_node)
            && !makings.into_iter().any(|write| afresh(write) || self.is_restarted_by(write, loop_node))
    }

    /// `if t == 0: whole = part`, where `t` counts the turns of an inner loop and this store is in the `else`.
    fn is_restarted_by(&self, write: Node<'a>, loop_node: Node<'a>) -> bool {
        let counts = |inner: Node<'a>| {
            let test = inner.child(Role::Target).map(|counter| format!("{} == 0", counter.text()));
            inner.is(Kind::For) && write.conditions().next().map(Node::text) == test.as_deref()
        };
        write.excludes(self.site)
            && write
                .loops()
                .next()
                .is_some_and(|inner| inner != loop_node && loop_node.runs(inner) && counts(inner))
    }

    /// Whether this sets an attribute of an object that each turn copies, or takes in its turn from a list.
    fn is_in_object_of_turn(&self, loop_node: Node<'a>) -> bool {
        let object = self.target().filter(|it| it.is(Kind::Attribute)).and_then(Node::value);
        let is_another = |bound: &Node<'a>| {
            let by_turn = |index: Node<'a>| {
                index.is(Kind::Name)
                    && index.reaching().iter().any(|it| it.assignment().is_some_and(|it| it.is(Kind::For)))
            };
            loop_node.runs(*bound)
                && bound.given().is_some_and(|from| {
                    from.node.is_call(&["copy", "deepcopy", "clone"])
                        || from.node.child(Role::Index).is_some_and(by_turn) && self.site.is(Kind::Assign)
                })
        };
        let bindings = object.filter(|it| it.is(Kind::Name)).map(Node::reaching).unwrap_or_default();
        !bindings.is_empty() && bindings.iter().all(is_another)
    }

    /// `x = f(x)` ends with its call, unless the loop passes the result in again.
    fn only_rebinds_parameter(&self, loop_node: Node<'a>) -> bool {
        let function = self.place.scope();
        let feeds_back = |call: &Node<'a>| {
            let mut targets = call.statement().all(Role::Target).flat_map(Node::walk);
            call.loops().next() == Some(loop_node)
                && targets.any(|it| it.is_written() && !it.feedback().is_empty())
        };
        (self.site.is(Kind::Assign) || self.how == How::Set)
            && self.place.is(Kind::Name)
            && self.place.is_written()
            && self.place.owner() == function
            && (function == loop_node || !function.contains(loop_node))
            && !function.callers().iter().any(feeds_back)
    }

    /// The target, if this is an assignment that replaces its value.
    pub fn target(&self) -> Option<Node<'a>> {
        (self.step.is_none()).then_some(self.place)
    }
}

impl<'a> Origin<'a> {
    /// For a variable that is bound to a new dict or list: what its function goes on to put into that, and leaves there.
    pub fn fillings(&self) -> Vec<Origin<'a>> {
        let variable = self.node;
        let is_new = |made: Node| {
            let is_dict = |class: Node| class.inherits(|base| base.to_lowercase().ends_with("dict"));
            matches!(made.kind(), Kind::Dict | Kind::List)
                || made.is(Kind::Call)
                    && (made.is_blank() || made.callee().and_then(Node::definition).is_some_and(is_dict))
        };
        let is_container = variable.is(Kind::Name) && variable.given().is_some_and(|from| is_new(from.node));
        let (true, [] | [Part::Item]) = (is_container, &self.parts[..]) else { return Vec::new() };
        let is_ours =
            |read: &Node<'a>| read.scope() == variable.scope() && read.reaching().contains(&variable);
        let filled = |read: Node<'a>| {
            let site = read.method_call().or_else(|| read.under(Kind::Subscript, Role::Value)?.assignment());
            site.map(Node::stores).unwrap_or_default()
        };
        let stores: Vec<_> = variable.reads().into_iter().filter(is_ours).flat_map(filled).collect();
        // A later store may be to the same entry, if the key is the same or is a variable.
        let is_replaced = |store: &Store<'a>| {
            let may_be_same = |later: &Store<'a>| {
                later.place.text() == store.place.text()
                    || later.place.child(Role::Index).is_some_and(|key| key.is(Kind::Name))
            };
            let mut later =
                stores.iter().filter(|it| store.site.precedes(it.site) && it.site.is(Kind::Assign));
            later.any(may_be_same)
        };
        stores.iter().filter(|store| !is_replaced(store)).map(|store| Origin::whole(store.value)).collect()
    }
}

impl Project {
    pub fn stores(&self) -> impl Iterator<Item = Store<'_>> {
        self.nodes().flat_map(Node::stores)
    }
}

impl<'a> Node<'a> {
    /// The stores that this very node makes.
    pub fn stores(self) -> Vec<Store<'a>> {
        match self.kind() {
            Kind::Assign | Kind::AugAssign => {
                let targets = self.all(Role::Target).flat_map(Node::walk);
                targets
                    .filter(|n| n.is_written() && n.assignment() == Some(self))
                    .filter_map(|n| self.store_in(n))
                    .collect()
            }
            Kind::Call => self.stores_of_call().unwrap_or_default(),
            _ => Vec::new(),
        }
    }

    fn store_in(self, place: Node<'a>) -> Option<Store<'a>> {
        let value = place.given()?.node;
        let store = |how, step, value| Some(Store { site: self, how, place, step, value });
        let display = |node: &Node| matches!(node.kind(), Kind::List | Kind::Tuple | Kind::Comprehension);
        // `table |= {key: x}`
        if let [pair] = value.children().collect::<Vec<_>>()[..]
            && self.is(Kind::AugAssign)
            && value.is(Kind::Dict)
            && let Some(key) = pair.child(Role::Index).filter(|it| !it.is(Kind::Text))
        {
            return store(How::Add, Some(Step::key(key)), pair.value()?);
        }
        // `xs += [x]`, `xs = xs + [x]` and `xs = [*xs, x]`
        let added = match value.kind() {
            _ if self.is(Kind::AugAssign) => Some(value).filter(|it| display(it) || it.makes_list()),
            Kind::Operation if value.children().any(|side| side.text() == place.text()) => {
                value.children().find(display)
            }
            Kind::List | Kind::Tuple => Some(value)
                .filter(|_| value.children().any(|item| item.text().strip_prefix('*') == Some(place.text()))),
            _ => None,
        };
        match added {
            Some(items) if items.is(Kind::Comprehension) || items.makes_list() => {
                store(How::Merge, Some(Step::Item), items)
            }
            Some(items) => {
                store(How::Add, Some(Step::Item), items.children().find(|item| !item.is(Kind::Starred))?)
            }
            None if self.is(Kind::Assign) && matches!(place.last_step(), Some((_, Step::Item))) => {
                store(How::Add, None, value)
            }
            None => store(How::Set, None, value),
        }
    }

    fn stores_of_call(self) -> Option<Vec<Store<'a>>> {
        let store = |how, place, step, value| Store { site: self, how, place, step: Some(step), value };
        let last = || self.arguments().last();
        Some(match self.name() {
            "append" | "appendleft" | "add" | "insert" => {
                vec![store(How::Add, self.receiver()?, Step::Item, last()?)]
            }
            "put" | "put_nowait" => vec![store(How::Add, self.receiver()?, Step::Item, self.positional(0)?)],
            "extend" | "extendleft" => vec![store(How::Merge, self.receiver()?, Step::Item, last()?)],
            "heappush" | "insort" => {
                vec![store(How::Add, self.positional(0)?, Step::Item, self.positional(1)?)]
            }
            "setdefault" | "__setitem__" => {
                vec![store(How::Add, self.receiver()?, Step::key(self.positional(0)?), self.positional(1)?)]
            }
            "setattr" => {
                vec![store(How::Set, self.positional(0)?, Step::attribute(self.positional(1)?), last()?)]
            }
            "register_buffer" => {
                vec![store(
                    How::Set,
                    self.receiver()?,
                    Step::attribute(self.positional(0)?),
                    self.positional(1)?,
                )]
            }
            "update" => {
                let place = self.receiver()?;
                let entries = self
                    .all(Role::Argument)
                    .flat_map(|n| if n.is(Kind::Dict) { n.children().collect() } else { vec![n] });
                let stores =
                    entries.map(|entry| match (entry.kind(), entry.child(Role::Index), entry.value()) {
                        (Kind::Keyword, _, Some(value)) if !entry.name().is_empty() => {
                            store(How::Set, place, Step::Key(entry.name()), value)
                        }
                        (Kind::Pair, Some(key), Some(value)) => store(
                            if key.is(Kind::Text) { How::Set } else { How::Add },
                            place,
                            Step::key(key),
                            value,
                        ),
                        _ => store(How::Merge, place, Step::Item, entry),
                    });
                stores.collect()
            }
            _ => return None,
        })
        .filter(|_| {
            self.receiver()
                .is_none_or(|object| !object.comes_from(&["torch", "numpy"]) && !object.is_library())
        })
    }

    /// Whether this is a container's method such as `scores.append`, handed over for others to call.
    pub fn is_adder_callback(self) -> bool {
        self.is(Kind::Attribute)
            && !self.is_written()
            && self.role() != Role::Callee
            && ADDERS.contains(&self.name())
    }

    /// `f(*values)` or `f(**options)`
    pub fn unpacks_arguments(self) -> bool {
        self.all(Role::Argument)
            .any(|it| it.is(Kind::Starred) || it.is(Kind::Keyword) && it.name().is_empty())
    }

    /// `list(…)`
    pub fn makes_list(self) -> bool {
        self.is(Kind::Call) && self.dotted().as_deref() == Some("list")
    }

    fn is_made_here(self) -> bool {
        !matches!(self.kind(), Kind::Name | Kind::Attribute | Kind::Subscript)
    }

    fn is_library(self) -> bool {
        self.dotted().is_some_and(|dotted| matches!(dotted.as_str(), "torch" | "numpy"))
    }

    /// Whether this is an empty container, a constant or a tensor of zeros: a start, not a result.
    pub fn is_blank(self) -> bool {
        match self.kind() {
            Kind::Constant | Kind::Text => true,
            Kind::List | Kind::Tuple | Kind::Dict | Kind::Operation => self.children().all(Node::is_blank),
            Kind::Call => match self.name() {
                "list" | "dict" | "set" | "tuple" | "OrderedDict" => self.arguments().next().is_none(),
                "deque" => self.positional(0).is_none_or(Node::is_blank),
                name => matches!(name, "defaultdict" | "Queue" | "Counter"),
            },
            _ => false,
        }
    }

    /// The places that may run where things are taken out of this container, or out of one inside it.
    pub fn removals(self) -> Vec<Node<'a>> {
        let removal = |mention: Node<'a>| {
            let inner = std::iter::successors(Some(mention), |node| node.under(Kind::Subscript, Role::Value))
                .last()?;
            let is_slice = inner.child(Role::Index).is_some_and(|index| index.is(Kind::Slice));
            let sliced = is_slice && inner.is_written() && !mention.is_preallocated();
            let deleted = inner.under(Kind::Delete, Role::Target).is_some();
            (sliced || deleted).then_some(inner).or(inner.method_call().filter(|call| call.is_call(REMOVERS)))
        };
        self.outermost().reads().into_iter().filter(|read| read.may_run()).filter_map(removal).collect()
    }

    /// Whether this container has a limit, or the program takes things out of it.
    pub fn is_bounded(self) -> bool {
        let limited = |node: &Node| {
            node.is_call(&["deque", "Queue"]) && (node.positional(1).is_some() || node.text().contains("max"))
        };
        let trimmed = |node: Node<'a>| {
            let value = node.given().map(|origin| origin.node);
            value.is_some_and(|value| {
                value.is(Kind::Subscript) && value.value().is_some_and(|n| n.text() == node.text())
            })
        };
        self.identities().iter().any(limited)
            || !self.removals().is_empty()
            || self.mentions().into_iter().any(trimmed)
    }
}
