//! Where a value comes from: through variables, tuples, attributes of `self`,
//! parameters and results.

use whyoom_knowledge::api::{COMMON_METHODS, PREPARE, SAME_OBJECT, WRAPPERS};

use super::closure;
use crate::syntax::{Kind, Node, Role};

/// Functions whose items are those of their first argument.
const SAME_ITEMS: &[&str] = &["tqdm", "iter", "list", "tuple", "sorted", "reversed", "islice", "cycle"];
/// Deeper nesting of containers than this is recursion in the program.
const MAX_PARTS: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Part {
    Position(usize),
    Item,
}

/// An expression, or the part of it that unpacking or iterating takes.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Origin<'a> {
    pub node: Node<'a>,
    pub parts: Vec<Part>,
}

impl<'a> Origin<'a> {
    pub fn whole(node: Node<'a>) -> Self {
        Origin { node, parts: Vec::new() }
    }

    fn of(node: Node<'a>, parts: &[Part]) -> Self {
        Origin { node, parts: parts.to_vec() }
    }

    /// Goes into displays, `zip` and the like, where the part can be pointed at.
    fn narrowed(self) -> Self {
        use Part::{Item, Position};
        let (node, name) = (self.node, self.node.name());
        let inner = match (node.kind(), &self.parts[..]) {
            (Kind::Tuple | Kind::List, [Position(at), rest @ ..])
                if !node.children().any(|n| n.is(Kind::Starred)) =>
            {
                node.children().nth(*at).map(|item| Origin::of(item, rest))
            }
            (Kind::Call, [Item, Position(at), rest @ ..])
                if matches!(name, "enumerate" | "zip" | "items") =>
            {
                let source = match (name, at) {
                    ("zip", _) => node.positional(*at),
                    ("enumerate", 1) => node.positional(0),
                    ("items", 1) => node.receiver(),
                    _ => None,
                };
                source.map(|source| Origin::of(source, &[&[Item], rest].concat()))
            }
            (Kind::Call, [Position(at), rest @ ..]) if name == PREPARE && node.arguments().count() > 1 => {
                node.positional(*at).map(|wrapped| Origin::of(wrapped, rest))
            }
            (Kind::Call, [Item, ..]) if name == "values" => {
                node.receiver().map(|n| Origin::of(n, &self.parts))
            }
            (Kind::Call, [Item, ..]) if SAME_ITEMS.contains(&name) => {
                node.positional(0).map(|source| Origin::of(source, &self.parts))
            }
            _ => None,
        };
        inner.map_or(self, Origin::narrowed)
    }

    /// One step back: the expressions that are this same value.
    pub fn sources(&self) -> Vec<Origin<'a>> {
        let node = self.node;
        let whole = |nodes: Vec<Node<'a>>| nodes.into_iter().map(Origin::whole).collect::<Vec<_>>();
        let mut parts = &self.parts[..];
        let found = match node.kind() {
            Kind::Name | Kind::Attribute | Kind::Subscript if node.is_written() => {
                match node.under(Kind::AugAssign, Role::Target) {
                    Some(update) if node.is(Kind::Name) => whole([vec![update], node.reaching()].concat()),
                    Some(update) => whole(vec![update]),
                    None => Vec::from_iter(node.given()),
                }
            }
            Kind::Name | Kind::Attribute if let Some(variable) = node.imported_binding() => {
                whole(variable.mentions().into_iter().filter(|mention| mention.is_written()).collect())
            }
            Kind::Name => whole(node.reaching()),
            Kind::Param if node.is_self() => Vec::new(),
            Kind::Param if node.text().starts_with('*') && parts.first() == Some(&Part::Item) => {
                parts = &parts[1..];
                let callers = node.parent().map(Node::callers).unwrap_or_default();
                let mut parameters = node.parent().into_iter().flat_map(|def| def.all(Role::Parameter));
                let takes_all =
                    node.text().starts_with("**") && parameters.all(|it| it == node || it.is_self());
                let is_spread = |it: &Node| it.is(Kind::Keyword) && it.name().is_empty();
                let spread = callers.iter().flat_map(|call| call.all(Role::Argument)).filter(is_spread);
                let spread = spread.filter(|_| takes_all).filter_map(Node::value);
                let given = callers.iter().flat_map(|call| node.further_arguments_in(*call));
                given.map(Origin::whole).chain(spread.map(|it| Origin::of(it, &[Part::Item]))).collect()
            }
            Kind::Param => {
                let callers = node.parent().map(Node::callers).unwrap_or_default();
                whole(
                    callers
                        .into_iter()
                        .filter_map(|call| node.argument_in(call))
                        .chain(node.value())
                        .collect(),
                )
            }
            Kind::Attribute => whole(node.attribute_sources()),
            Kind::Choice | Kind::Assign => whole(node.all(Role::Value).collect()),
            Kind::Comprehension | Kind::Generator | Kind::List if parts.first() == Some(&Part::Item) => {
                parts = &parts[1..];
                whole(node.all(Role::Value).collect())
            }
            Kind::Call => {
                let targets = node.targets();
                let results = |kind| targets.iter().flat_map(|def| def.results(kind)).collect::<Vec<_>>();
                let yields = results(Kind::Yield);
                if parts.first() == Some(&Part::Item) && !yields.is_empty() {
                    parts = &parts[1..];
                    whole(yields)
                } else {
                    whole(results(Kind::Return).into_iter().filter(|it| node.can_take(*it)).collect())
                }
            }
            _ => Vec::new(),
        };
        let joined =
            found.into_iter().map(|origin| Origin::of(origin.node, &[&origin.parts, parts].concat()));
        joined.map(Origin::narrowed).filter(|origin| origin.parts.len() <= MAX_PARTS).collect()
    }
}

impl<'a> Node<'a> {
    /// What this target is given by its assignment, loop or `with`.
    pub fn given(self) -> Option<Origin<'a>> {
        let assignment = self.assignment()?;
        let mut parts = Vec::new();
        for node in self.upwards().take_while(|node| node.role() != Role::Target) {
            if let Some(tuple) = node.parent().filter(|parent| !parent.is(Kind::Starred)) {
                parts.insert(0, Part::Position(tuple.children().position(|item| item == node)?));
            }
        }
        if matches!(assignment.kind(), Kind::For | Kind::Clause) {
            parts.insert(0, Part::Item);
        }
        Some(Origin { node: assignment.value()?, parts }.narrowed())
    }

    /// What a record class's one call gives to this field of it. Of several, any may give a number.
    pub fn given_to_field(self) -> Vec<Node<'a>> {
        let class = self.scope();
        let fields = class.all(Role::Body).filter_map(|it| it.child(Role::Target));
        let position = fields.take_while(|it| *it != self).count();
        let given = |call: Node<'a>| {
            call.keyword(self.name()).or_else(|| call.positional(position).filter(|_| class.mro().len() == 1))
        };
        let calls = self.project.calls_of(&[class.name()]).into_iter();
        let calls: Vec<_> =
            calls.filter(|call| call.callee().and_then(Node::definition) == Some(class)).collect();
        let is_set_later = self.project.named(Kind::Attribute, self.name()).any(Node::is_written);
        Vec::from_iter(calls.first().filter(|_| calls.len() == 1 && !is_set_later).and_then(|it| given(*it)))
    }

    /// False if this call is unpacked, and that result of its function is a tuple of another length.
    fn can_take(self, result: Node<'a>) -> bool {
        let length = |tuple: Node<'a>| {
            let is_fixed = tuple.is(Kind::Tuple) && !tuple.children().any(|it| it.is(Kind::Starred));
            is_fixed.then(|| tuple.children().count())
        };
        let targets = self.under(Kind::Assign, Role::Value).and_then(|it| it.child(Role::Target));
        targets.and_then(length).zip(length(result)).is_none_or(|(wanted, given)| wanted == given)
    }

    /// The assignments to an attribute of one of the program's own objects, or a property's results.
    fn attribute_sources(self) -> Vec<Node<'a>> {
        let classes = match self.value() {
            Some(object) if object.is_self() => Vec::from_iter(self.class()),
            Some(object) => object.classes(),
            None => Vec::new(),
        };
        if classes.is_empty() {
            let mut writes = self.mentions();
            writes.retain(|mention| mention.is_written() && mention.may_run());
            return writes;
        }
        let named =
            classes.into_iter().flat_map(Node::related_classes).flat_map(|class| class.find(self.name()));
        let sources = named.flat_map(|node| match node.kind() {
            Kind::Attribute if node.is_written() && node.is_own_attribute() => vec![node],
            Kind::Name if node.is_written() && node.scope().is(Kind::Class) => vec![node],
            Kind::Def if node.is_decorated(&["property", "cached_property"]) => node.results(Kind::Return),
            _ => Vec::new(),
        });
        sources.filter(|source| source.may_run()).collect()
    }

    /// The expressions and bindings that may be this very object, this one first.
    pub fn identities(self) -> Vec<Node<'a>> {
        self.cached("identities", || {
            let found = closure(Origin::whole(self), |origin| {
                let node = origin.node;
                let inner = match node.kind() {
                    Kind::Call if SAME_OBJECT.contains(&node.name()) => node.receiver(),
                    Kind::Call if WRAPPERS.contains(&node.name()) => node.positional(0),
                    _ => None,
                };
                inner.map_or_else(|| origin.sources(), |inner| vec![Origin::of(inner, &origin.parts)])
            });
            found.into_iter().filter(|origin| origin.parts.is_empty()).map(|origin| origin.node).collect()
        })
    }

    /// The expressions from which this one is computed, nearest first.
    pub fn dependencies(self) -> Vec<Node<'a>> {
        self.dependencies_up_to(|_| false)
    }

    /// Likewise, but not what lies behind an expression for which `is_given` is true.
    pub fn dependencies_up_to(self, is_given: impl Fn(Node<'a>) -> bool) -> Vec<Node<'a>> {
        let found = closure(Origin::whole(self), |origin| {
            let node = origin.node;
            if is_given(node) {
                return Vec::new();
            }
            let operands =
                node.children().filter(|_| !matches!(node.kind(), Kind::Def | Kind::Class | Kind::Param));
            let operands = operands.filter(|child| !matches!(child.role(), Role::Test | Role::Parameter));
            origin.sources().into_iter().chain(operands.map(Origin::whole)).collect()
        });
        found.into_iter().map(|origin| origin.node).collect()
    }

    /// Where this variable or attribute is read; for an attribute of `self`, from outside its class too.
    pub fn reads(self) -> Vec<Node<'a>> {
        let mut found = self.mentions();
        if let Some(class) = self.class().filter(|_| self.is_own_attribute()) {
            let may_be_ours = |object: Node<'a>| {
                let classes = object.classes();
                !object.is_self()
                    && (classes.is_empty()
                        || classes.iter().any(|other| class.related_classes().contains(other)))
            };
            // `tensor.sum()` does not read a meter's `sum`.
            let is_method =
                |node: &Node| node.role() == Role::Callee && COMMON_METHODS.contains(&node.name());
            let named = self.project.named(Kind::Attribute, self.name()).filter(|node| !is_method(node));
            found.extend(
                named.filter(|node| node.resolved().is_none() && node.value().is_some_and(may_be_ours)),
            );
        }
        found.retain(|node| !node.is_written());
        found
    }

    /// The reads of this target from which its new value is computed, as in `x = f(x)`, where they
    /// may see the value of an earlier turn of a loop or an earlier call.
    pub fn feedback(self) -> Vec<Node<'a>> {
        let Some(assignment) = self.assignment() else { return Vec::new() };
        let mentions = self.mentions();
        let scope = self.scope();
        let writes: Vec<_> =
            mentions.iter().copied().filter(|n| n.is_written() && n.scope() == scope).collect();
        let outlives_call = !self.is(Kind::Name) || self.owner() != scope;
        let sees_old = |read: &Node<'a>| {
            let (earlier, carried) = read.reached_by(&writes);
            carried.contains(&self)
                || outlives_call && !earlier.iter().any(|write| write.always_runs_before(*read))
        };
        let Some(value) = self.given().map(|origin| origin.node) else { return Vec::new() };
        let inputs = closure(value, |node| match node.kind() {
            _ if node.is_written() => {
                let given = node.given().map(|origin| origin.node);
                given
                    .into_iter()
                    .chain(
                        node.under(Kind::AugAssign, Role::Target).into_iter().flat_map(|_| node.reaching()),
                    )
                    .collect()
            }
            _ if mentions.contains(node) && sees_old(node) => Vec::new(),
            Kind::Name => {
                node.reaching().into_iter().filter(|write| write.scope() == scope && write < node).collect()
            }
            _ => node.children().filter(|child| child.role() != Role::Test).collect(),
        });
        let reads = inputs.into_iter().filter(|node| !node.is_written() && mentions.contains(node));
        let own = assignment.is(Kind::AugAssign).then_some(self);
        own.into_iter().chain(reads).filter(sees_old).collect()
    }
}
