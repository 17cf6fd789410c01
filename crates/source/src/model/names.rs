//! What a name refers to: its scope, the bindings that reach it, and the import behind it.

use whyoom_knowledge::api;

use crate::syntax::{Kind, Node, Role};

/// Aliases of aliases of an import are followed this far.
const ALIAS_DEPTH: u32 = 4;
/// A variable bound more often than this is in generated code, and only its nearest bindings count.
const NEAREST_BINDINGS: usize = 64;

#[rustfmt::skip]
const PLAIN_DECORATORS: &[&str] = &[
    "staticmethod", "classmethod", "property", "cached_property", "abstractmethod", "override", "dataclass",
    "contextmanager", "wraps", "cache", "lru_cache",
];

impl<'a> Node<'a> {
    pub(crate) fn binds(self) -> bool {
        self.is_written() && !matches!(self.kind(), Kind::Attribute | Kind::Subscript)
    }

    /// The comprehension, function, class or module whose variable this name is.
    pub fn owner(self) -> Node<'a> {
        self.cached_owner(|| self.find_owner())
    }

    fn find_owner(self) -> Node<'a> {
        let name = self.name();
        let own = self.scope();
        let owns = |scope: &Node<'a>| match scope.kind() {
            Kind::Comprehension | Kind::Generator => {
                let mut targets = scope.all(Role::Part).filter_map(|clause| clause.child(Role::Target));
                targets.any(|target| target.find(name).next().is_some())
            }
            Kind::Class if *scope != own => false,
            Kind::Def | Kind::Lambda | Kind::Class => {
                let mut here = scope.find(name).filter(|node| node != scope && node.scope() == *scope);
                let in_clause = |node: Node| node.ancestors().any(|above| above.is(Kind::Clause));
                here.find(|node| node.is(Kind::Outer) || node.binds() && !in_clause(*node))
                    .is_some_and(|first| first.binds())
            }
            _ => false,
        };
        self.ancestors().find(owns).unwrap_or_else(|| self.module())
    }

    /// Every occurrence of this variable, bindings included.
    pub fn occurrences(self) -> impl Iterator<Item = Node<'a>> {
        let owner = self.owner();
        let same = move |node: &Node<'a>| (node.is(Kind::Name) || node.binds()) && node.owner() == owner;
        let first = owner.find(self.name()).find(same);
        first.into_iter().flat_map(move |first| {
            first.cached("occurrences", || owner.find(self.name()).filter(same).collect())
        })
    }

    /// Every place where this variable is bound or deleted.
    pub fn bindings(self) -> Vec<Node<'a>> {
        let owner = self.owner();
        let Some(first) = owner.find(self.name()).find(|node| node.binds() && node.owner() == owner) else {
            return Vec::new();
        };
        first.cached("bindings", || {
            owner.find(self.name()).filter(|node| node.binds() && node.owner() == owner).collect()
        })
    }

    /// The assignment, loop or `with` item of which this is a target, or part of one.
    pub fn assignment(self) -> Option<Node<'a>> {
        let packs = |node: &Node| matches!(node.kind(), Kind::Tuple | Kind::List | Kind::Starred);
        let target = self.ancestors().take_while(packs).last().unwrap_or(self);
        target.parent().filter(|_| target.role() == Role::Target)
    }

    /// The node after which a binding has happened.
    fn takes_effect(self) -> Node<'a> {
        self.assignment().filter(|node| matches!(node.kind(), Kind::Assign | Kind::AugAssign)).unwrap_or(self)
    }

    /// Whether this node always runs on the way from the top of the block they share to `later`.
    pub fn always_runs_before(self, later: Node<'a>) -> bool {
        for node in self.upwards() {
            let Some(parent) = node.parent() else { break };
            if parent.contains(later) {
                let branch = later.upwards().find(|other| other.parent() == Some(parent));
                return !node.is_statement() || branch.is_none_or(|branch| branch.role() == node.role());
            }
            if node.is_statement() && !parent.completes(node.role()) || parent.is(Kind::For) {
                break;
            }
        }
        false
    }

    /// Whether the code after this statement is reached only once all of that block of it has run.
    fn completes(self, block: Role) -> bool {
        let leaves = |handler: Node| {
            let last = handler.all(Role::Body).last();
            last.is_some_and(|it| matches!(it.kind(), Kind::Raise | Kind::Return | Kind::Jump))
        };
        match self.kind() {
            Kind::With => !self.all(Role::Part).filter_map(Node::value).any(|it| it.is_call(&["suppress"])),
            Kind::Try => block == Role::Finally || self.all(Role::Part).all(leaves),
            _ => false,
        }
    }

    /// Whether every way through this statement makes one of these bindings.
    fn always_makes_one_of(self, writes: &[Node<'a>]) -> bool {
        let covers = |role| self.all(role).any(|inner| inner.always_makes_one_of(writes));
        match self.kind() {
            Kind::If => covers(Role::Body) && covers(Role::Else),
            Kind::With => covers(Role::Body),
            Kind::Assign => writes.iter().any(|write| write.assignment() == Some(self)),
            _ => false,
        }
    }

    /// Whether the two are in different branches of one `if`.
    pub fn excludes(self, other: Node<'a>) -> bool {
        let Some(shared) = self.ancestors().find(|node| node.contains(other)) else { return false };
        let side = |node: Node<'a>| node.upwards().find(|n| n.parent() == Some(shared)).map(Node::role);
        let sides = [side(self), side(other)];
        shared.is(Kind::If) && sides.contains(&Some(Role::Body)) && sides.contains(&Some(Role::Else))
    }

    /// Those of `writes`, all of one variable in this function, whose value may be there at this
    /// node: the ones from this turn of the loops around it, and the ones from an earlier turn.
    pub fn reached_by(self, writes: &[Node<'a>]) -> (Vec<Node<'a>>, Vec<Node<'a>>) {
        let mut earlier = Vec::new();
        let mut certain = None;
        let before =
            writes[..writes.partition_point(|&write| write < self)].iter().rev().take(NEAREST_BINDINGS);
        for &write in before {
            if (write.takes_effect().precedes(self) || write.is(Kind::Handler)) && !write.excludes(self) {
                earlier.push(write);
                let is_covered = |branch: Node<'a>| {
                    branch.is(Kind::If)
                        && branch.child(Role::Else).is_some()
                        && branch.always_runs_before(self)
                        && branch.always_makes_one_of(&earlier)
                };
                if write.always_runs_before(self)
                    || write.ancestors().take_while(|it| !it.contains(self)).any(is_covered)
                {
                    certain = Some(write);
                    break;
                }
            }
        }
        let mut carried = Vec::new();
        for loop_node in
            self.loops().take_while(|loop_node| certain.is_none_or(|write| !loop_node.contains(write)))
        {
            let Some(last) = loop_node.all(Role::Body).last() else { continue };
            for &write in
                writes.iter().rev().filter(|&&write| loop_node.contains(write)).take(NEAREST_BINDINGS)
            {
                if !earlier.contains(&write) && !carried.contains(&write) {
                    carried.push(write);
                }
                if write.always_runs_before(last) && write.conditions().all(|test| !loop_node.contains(test))
                {
                    break;
                }
            }
        }
        (earlier, carried)
    }

    /// The bindings whose value this name may have here.
    pub fn reaching(self) -> Vec<Node<'a>> {
        let bindings = self.bindings();
        let scope = self.scope();
        if self.owner() != scope {
            return bindings;
        }
        let (local, nested): (Vec<_>, Vec<_>) = bindings.into_iter().partition(|node| node.scope() == scope);
        let (earlier, carried) = self.reached_by(&local);
        [earlier, carried, nested].concat()
    }

    /// The dotted name of a thing from outside the project, such as `torch.nn.functional.relu` for `F.relu`. For a
    /// call, that of what is called. A builtin has its plain name.
    pub fn dotted(self) -> Option<String> {
        let node = if self.is(Kind::Call) { self.callee()? } else { self };
        node.dotted_within(ALIAS_DEPTH)
    }

    fn dotted_within(self, depth: u32) -> Option<String> {
        match self.kind() {
            Kind::Attribute if self.resolved().is_none() => {
                Some(format!("{}.{}", self.value()?.dotted_within(depth)?, self.name()))
            }
            Kind::Name | Kind::Attribute => {
                let Some(variable) = self.resolved() else { return Some(self.name().into()) };
                match variable.kind() {
                    Kind::Import => variable.imported().map(String::from),
                    // A file of the project may only seem to be the library of the same name.
                    Kind::Module => self.bindings().iter().find_map(|it| it.imported()).map(String::from),
                    Kind::Name if variable.bindings().len() == 1 => variable
                        .under(Kind::Assign, Role::Target)?
                        .value()?
                        .dotted_within(depth.checked_sub(1)?),
                    _ => None,
                }
            }
            _ => None,
        }
    }

    /// Whether this is, or calls, something imported from one of these packages or modules.
    pub fn comes_from(self, packages: &[&str]) -> bool {
        self.dotted().is_some_and(|dotted| {
            packages
                .iter()
                .any(|package| dotted.strip_prefix(package).is_some_and(|rest| rest.starts_with('.')))
        })
    }

    /// The last part of the dotted name, which sees through `import … as`.
    pub fn true_name(self) -> String {
        let dotted = self.dotted();
        dotted.as_deref().and_then(|dotted| dotted.rsplit('.').next()).unwrap_or(self.name()).into()
    }

    /// Whether this is the first parameter of a method, or a use of it.
    pub fn is_self(self) -> bool {
        matches!(self.kind(), Kind::Name | Kind::Param) && {
            let method = self.owner();
            method.is_bound_method() && method.child(Role::Parameter).is_some_and(|p| p.name() == self.name())
        }
    }

    pub fn is_bound_method(self) -> bool {
        self.is(Kind::Def) && self.scope().is(Kind::Class) && !self.is_decorated(&["staticmethod"])
    }

    pub fn is_decorated(self, names: &[&str]) -> bool {
        self.all(Role::Decorator).any(|decorator| names.contains(&decorator.true_name().as_str()))
    }

    /// Whether this decorator is known not to register what it decorates, for someone else to call.
    pub fn is_plain_decorator(self) -> bool {
        let name = self.true_name();
        PLAIN_DECORATORS.contains(&name.as_str()) || api::DECORATORS.contains(&name.as_str())
    }

    /// Whether this is `self.something`.
    pub fn is_own_attribute(self) -> bool {
        self.is(Kind::Attribute) && self.value().is_some_and(Node::is_self)
    }

    /// Every mention of this variable, attribute or item, spelled the same way and meaning the same.
    pub fn mentions(self) -> Vec<Node<'a>> {
        if let Some(variable) = self.imported_binding() {
            return variable.mentions();
        }
        match self.kind() {
            Kind::Attribute if self.is_own_attribute() => {
                let related_classes = self.class().map(Node::related_classes).unwrap_or_default();
                let named = related_classes.into_iter().flat_map(|class| class.find(self.name()));
                named.filter(|node| node.is_own_attribute()).collect()
            }
            Kind::Attribute | Kind::Subscript => {
                let bases = self.value().map(Node::mentions).unwrap_or_default();
                let whole = bases.into_iter().filter_map(|base| base.under(self.kind(), Role::Value));
                let index = |node: Node<'a>| node.child(Role::Index).map(Node::text);
                whole.filter(|&node| node.name() == self.name() && index(node) == index(self)).collect()
            }
            Kind::Name | Kind::Param | Kind::Def => self.occurrences().chain(self.uses_elsewhere()).collect(),
            _ => Vec::new(),
        }
    }
}

impl crate::syntax::Project {
    /// The calls of anything that has one of these names where it is defined, whatever it is imported as.
    pub fn calls_of<'a>(&'a self, names: &[&str]) -> Vec<Node<'a>> {
        let renamed = self.renaming_imports().filter(|import| {
            let original = import.imported().and_then(|dotted| dotted.rsplit('.').next());
            original
                .into_iter()
                .chain(import.imported_binding().map(Node::name))
                .any(|name| names.contains(&name))
        });
        let spellings: Vec<&str> = names.iter().copied().chain(renamed.map(Node::name)).collect();
        let mut calls = self.calls(&spellings);
        calls.dedup();
        calls
    }
}
