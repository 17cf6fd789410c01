//! Classes and calls: which of the program's own functions a call runs, and the reverse.

use whyoom_knowledge::api;

use super::closure;
use crate::syntax::{Kind, Node, Role};

/// Methods of builtin containers and files.
#[rustfmt::skip]
const BUILTIN_METHODS: &[&str] = &[
    "append", "extend", "add", "update", "get", "pop", "put", "insert", "items", "keys", "values", "clear", "copy",
    "write", "close", "__init__",
];

fn is_string(value: Node<'_>) -> bool {
    matches!(value.kind(), Kind::Text | Kind::Format) || value.is_call(&["str", "repr"])
}

/// Its `encode` and `decode` are not a model's.
fn is_tokenizer(value: Node<'_>) -> bool {
    value.name().ends_with("tokenizer")
}

impl<'a> Node<'a> {
    /// The program's own function or class that this expression names.
    pub fn definition(self) -> Option<Node<'a>> {
        let variable =
            Some(self).filter(|node| matches!(node.kind(), Kind::Name | Kind::Attribute))?.resolved()?;
        let bindings = if variable.is(Kind::Module) { Vec::new() } else { variable.bindings() };
        bindings.into_iter().rfind(|node| matches!(node.kind(), Kind::Def | Kind::Class))
    }

    fn bases(self) -> impl Iterator<Item = Node<'a>> {
        let written = self.all(Role::Argument).filter(|base| !base.is(Kind::Keyword));
        written.filter_map(|base| if base.is(Kind::Subscript) { base.value() } else { Some(base) })
    }

    /// This class and those of the program's own that it inherits from.
    pub fn mro(self) -> Vec<Node<'a>> {
        self.cached("mro", || closure(self, |class| class.bases().filter_map(Node::definition).collect()))
    }

    /// The classes whose methods may see the same `self` as this one's.
    pub fn related_classes(self) -> Vec<Node<'a>> {
        self.cached("related_classes", || {
            let subclasses = self.project.modules().flat_map(|module| {
                module.cached("classes", || module.walk().filter(|node| node.is(Kind::Class)).collect())
            });
            let subclasses = subclasses.filter(|&class| class != self && class.mro().contains(&self));
            self.mro().into_iter().chain(subclasses).collect()
        })
    }

    /// Whether this class inherits from a library's class whose dotted name passes `test`.
    pub fn inherits(self, test: impl Fn(&str) -> bool) -> bool {
        self.mro().into_iter().flat_map(Node::bases).filter_map(Node::dotted).any(|base| test(&base))
    }

    /// Whether this class is made from the values of its fields: a dataclass or a named tuple.
    pub fn is_record_class(self) -> bool {
        self.is(Kind::Class)
            && (self.is_decorated(&["dataclass"]) || self.inherits(|base| base == "typing.NamedTuple"))
            && ["__init__", "__post_init__"].iter().all(|name| self.method(name).is_none())
    }

    pub fn makes_record(self) -> bool {
        self.callee().and_then(Node::definition).is_some_and(Node::is_record_class)
    }

    pub fn method(self, name: &str) -> Option<Node<'a>> {
        let own = |class: Node<'a>| class.find(name).find(|node| node.is(Kind::Def) && node.scope() == class);
        self.mro().into_iter().find_map(own)
    }

    /// The methods by which this class's subclasses replace one of its own.
    fn overrides(self, name: &str) -> Vec<Node<'a>> {
        let replaces = |def: &Node<'a>| {
            let class = def.scope();
            class.is(Kind::Class) && class != self && class.mro().contains(&self) && def.may_run()
        };
        self.project.named(Kind::Def, name).filter(replaces).collect()
    }

    /// The `x` of `copy.deepcopy(x)`.
    pub fn copied_from(self) -> Option<Node<'a>> {
        self.positional(0).filter(|_| self.is_call(&["deepcopy", "copy"]) && self.comes_from(&["copy"]))
    }

    /// The program's own classes of which this expression may be an instance.
    pub fn classes(self) -> Vec<Node<'a>> {
        self.cached("instance of", || {
            let class_of = |node: Node<'a>| match node.kind() {
                _ if node.is_self() => node.class(),
                Kind::Call if node.name() == "super" => node.class()?.mro().get(1).copied(),
                Kind::Call => node.callee()?.definition(),
                Kind::Param => node.child(Role::Annotation)?.definition(),
                _ => None,
            };
            let identities = self.identities();
            let containers =
                identities.iter().filter(|node| node.is(Kind::Subscript)).filter_map(|item| item.value());
            let items = containers.flat_map(Node::identities).flat_map(|container| match container.kind() {
                Kind::Dict | Kind::List | Kind::Tuple | Kind::Comprehension => {
                    container.walk().filter(|node| node.role() == Role::Value).filter_map(class_of).collect()
                }
                Kind::Call if container.name() == "defaultdict" => {
                    Vec::from_iter(container.positional(0).and_then(Node::definition))
                }
                _ => Vec::new(),
            });
            let mut classes: Vec<_> = identities
                .iter()
                .copied()
                .filter_map(class_of)
                .chain(items)
                .chain(identities.iter().filter_map(|it| it.copied_from()).flat_map(Node::classes))
                .filter(|node| node.is(Kind::Class))
                .collect();
            classes.dedup();
            classes
        })
    }

    /// The program's own functions that this expression may be, or that calling it runs.
    pub fn functions(self) -> Vec<Node<'a>> {
        self.cached("functions", || {
            let name = self.name();
            if let Some(defined) = self.definition() {
                return if defined.is(Kind::Def) {
                    vec![defined]
                } else {
                    Vec::from_iter(defined.method("__init__"))
                };
            }
            if self.is(Kind::Lambda) {
                return vec![self];
            }
            if self.dotted().is_some() && !self.is(Kind::Call) {
                return Vec::new();
            }
            if let Some(object) = self.value().filter(|_| self.is(Kind::Attribute)) {
                if let Some(class) = object.definition() {
                    return Vec::from_iter(class.method(if name == "apply" { "forward" } else { name }));
                }
                let classes = object.classes();
                let mut methods: Vec<_> = classes.iter().filter_map(|class| class.method(name)).collect();
                if object.is_self() {
                    // A subclass that replaces the calling method as well never comes here.
                    let replaces_caller = |def: &Node<'a>| {
                        let own = self.function().and_then(|caller| def.scope().method(caller.name()));
                        own.is_some_and(|own| {
                            own.scope() == def.scope() && own.calls(&[own.name()]).is_empty()
                        })
                    };
                    methods.extend(
                        classes
                            .iter()
                            .flat_map(|class| class.overrides(name))
                            .filter(|def| !replaces_caller(def)),
                    );
                }
                // On an object of unknown class, a rare name is taken to be the project's own method.
                let is_common = BUILTIN_METHODS.contains(&name) || api::COMMON_METHODS.contains(&name);
                if classes.is_empty()
                    && !is_common
                    && !is_string(object)
                    && !is_tokenizer(object)
                    && object.resolved().is_none_or(|it| !it.is(Kind::Module))
                {
                    methods.extend(
                        self.project
                            .named(Kind::Def, name)
                            .filter(|def| def.is_bound_method() && def.may_run()),
                    );
                }
                if classes.is_empty() && methods.is_empty() {
                    methods.extend(object.method_of_meter(name));
                }
                if !methods.is_empty() {
                    return methods;
                }
            }
            let called = |class: Node<'a>| class.method("__call__").or_else(|| class.method("forward"));
            let named = self.identities().into_iter().filter_map(|node| match node.kind() {
                Kind::Def | Kind::Lambda => Some(node),
                Kind::Call if node.name() == "partial" => node.positional(0)?.functions().first().copied(),
                _ => None,
            });
            self.classes().into_iter().filter_map(called).chain(named).collect()
        })
    }

    /// An object that is named as a meter is of the program's meter class, if only one has this method.
    fn method_of_meter(self, name: &str) -> Option<Node<'a>> {
        let is_foreign = || {
            self.identities().iter().any(|it| {
                it.is(Kind::Dict)
                    || it.is(Kind::Call) && (it.is_blank() || it.dotted().is_some_and(|it| it.contains('.')))
            })
        };
        if !api::is_meter(self.outermost().name()) || is_foreign() {
            return None;
        }
        let mut methods = self
            .project
            .named(Kind::Def, name)
            .filter(|def| def.is_bound_method() && api::is_meter(def.scope().name()));
        methods.next().filter(|_| methods.next().is_none())
    }

    /// The program's own functions that this call, or this `+=`, may run.
    pub fn targets(self) -> Vec<Node<'a>> {
        if self.is(Kind::AugAssign) && self.project.named(Kind::Def, "__iadd__").next().is_some() {
            let classes = self.all(Role::Target).flat_map(Node::classes);
            return classes.filter_map(|class| class.method("__iadd__")).collect();
        }
        self.callee().map(Node::functions).unwrap_or_default()
    }

    /// The calls that may run this function.
    pub fn callers(self) -> Vec<Node<'a>> {
        self.cached("callers", || {
            let candidates = match (self.name(), self.class()) {
                ("forward" | "__call__", Some(_)) => self.project.every(Kind::Call).collect(),
                ("__iadd__", Some(_)) => self.project.every(Kind::AugAssign).collect(),
                ("__init__", Some(class)) => {
                    let names: Vec<_> =
                        class.related_classes().into_iter().map(Node::name).chain(["__init__"]).collect();
                    self.project.calls_of(&names)
                }
                (name, _) => self.project.calls_of(&[name]),
            };
            candidates.into_iter().filter(|call| call.targets().contains(&self)).collect()
        })
    }

    /// The argument that `call` gives to this parameter.
    pub fn argument_in(self, call: Node<'a>) -> Option<Node<'a>> {
        let function = self.parent()?;
        let position = function.all(Role::Parameter).position(|parameter| parameter == self)?;
        if call.is(Kind::AugAssign) {
            return call.child(if position == 0 { Role::Target } else { Role::Value });
        }
        let through_class = call.receiver().is_some_and(|object| object.definition().is_some());
        let bound = function.is_bound_method() && (!through_class || function.is_decorated(&["classmethod"]));
        match position.checked_sub(usize::from(bound || call.name() == "apply")) {
            Some(position) => call.argument(position, self.name()).filter(|node| !node.is(Kind::Starred)),
            None => call.receiver(),
        }
    }

    /// The parameter of `function` that this argument is given to.
    pub fn parameter_in(self, function: Node<'a>) -> Option<Node<'a>> {
        let call = self.passed_to()?;
        function.all(Role::Parameter).find(|it| it.argument_in(call) == Some(self))
    }

    /// The arguments that `call` gives to this `*args` or `**kwargs`.
    pub(super) fn further_arguments_in(self, call: Node<'a>) -> Vec<Node<'a>> {
        let parameters = self.parent().into_iter().flat_map(|def| def.all(Role::Parameter));
        let taken: Vec<_> =
            parameters.filter(|it| *it < self).filter_map(|it| it.argument_in(call)).collect();
        let given =
            call.all(Role::Argument).filter_map(|it| match (it.kind(), self.text().starts_with("**")) {
                (Kind::Keyword, true) if !it.name().is_empty() => it.value(),
                (Kind::Keyword | Kind::Starred, _) | (_, true) => None,
                _ => Some(it),
            });
        given.filter(|it| !taken.contains(it)).collect()
    }

    /// The values that this function returns, or with `Kind::Yield`, yields.
    pub fn results(self, kind: Kind) -> Vec<Node<'a>> {
        if self.is(Kind::Lambda) {
            return Vec::from_iter(self.value().filter(|_| kind == Kind::Return));
        }
        self.cached(if kind == Kind::Return { "returns" } else { "yields" }, || {
            self.walk().filter(|node| node.is(kind) && node.scope() == self).filter_map(Node::value).collect()
        })
    }

    /// This node, and the program's own functions that running it may run.
    pub fn reach(self) -> Vec<Node<'a>> {
        self.cached("reach", || {
            closure(self, |code| {
                code.walk()
                    .filter(|it| matches!(it.kind(), Kind::Call | Kind::AugAssign))
                    .flat_map(Node::targets)
                    .collect()
            })
        })
    }

    /// Whether running this node may run `other`.
    pub fn runs(self, other: Node<'a>) -> bool {
        self.contains(other) || self.reach().iter().any(|code| code.contains(other))
    }

    /// This node, and the calls through which it may come to run, nearest first.
    pub fn call_chain(self) -> Vec<Node<'a>> {
        closure(self, |node| node.function().map(Node::callers).unwrap_or_default())
    }
}
