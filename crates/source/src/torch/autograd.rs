//! Which values carry an autograd graph.

use whyoom_knowledge::api::{self, EVALUATION_HOOKS};

use crate::model::{Origin, Part, closure};
use crate::syntax::{Kind, Node, Role};

/// Builtins that hand their argument's history on.
const KEEPS_HISTORY: &[&str] = &["sum", "abs", "dict", "list", "tuple"];

impl<'a> Node<'a> {
    fn is_gradient_switch(self) -> bool {
        let off = |node: Node<'a>| match node.true_name().as_str() {
            name if api::NO_GRADIENTS.contains(&name) => true,
            "set_grad_enabled" => node.arguments().next().is_none_or(|mode| mode.text() != "True"),
            _ => false,
        };
        off(self)
            || self.is(Kind::Call) && self.callee().is_some_and(|n| n.identities().into_iter().any(off))
            || self.is(Kind::Name) && self.identities().into_iter().any(off)
    }

    /// Whether this is one of the program's own decorators or context managers, and turns gradients off.
    fn wraps_gradient_switch(self) -> bool {
        let named = self.callee().unwrap_or(self);
        let code = named.definition().into_iter().chain(named.functions()).flat_map(Node::reach);
        let mut switches = code.flat_map(|code| {
            [api::NO_GRADIENTS, &["set_grad_enabled"]]
                .concat()
                .into_iter()
                .flat_map(move |name| code.find(name))
        });
        switches.any(Node::is_gradient_switch)
    }

    /// `evaluate = torch.no_grad()(evaluate)`
    fn is_wrapped_in_switch(self) -> bool {
        let switches = self.project.calls(api::NO_GRADIENTS).into_iter();
        let mut wrapped = switches.filter_map(|it| it.under(Kind::Call, Role::Callee)?.positional(0));
        wrapped.any(|it| it.name() == self.name())
    }

    /// Whether this `with` statement or function runs, or may run, its body with gradients off.
    pub fn turns_gradients_off(self) -> bool {
        match self.kind() {
            Kind::With => {
                let mut managers = self.all(Role::Part).filter_map(Node::value);
                // A switch that depends on a mode is on wherever its block trains.
                let trains = || !self.calls(api::BACKWARD).is_empty();
                managers.any(|manager| {
                    manager.is_call(api::NO_GRADIENTS)
                        || (manager.is_gradient_switch() || manager.wraps_gradient_switch()) && !trains()
                })
            }
            Kind::Def => {
                // A decorator that is not in sight may do anything, but not to a function that trains.
                let is_unknown = |decorator: Node<'a>| {
                    decorator.dotted().is_some_and(|name| name.contains('.'))
                        && !decorator.is_plain_decorator()
                        && !decorator.comes_from(api::NEUTRAL_DECORATOR_PACKAGES)
                        && self.backward_passes().is_empty()
                };
                self.all(Role::Decorator)
                    .any(|it| it.is_gradient_switch() || it.wraps_gradient_switch() || is_unknown(it))
                    || self.is_wrapped_in_switch()
                    || EVALUATION_HOOKS.contains(&self.name())
                    || api::EVALUATION_HOOK_PREFIXES.iter().any(|start| self.name().starts_with(start))
                    || self.class().is_some_and(Node::is_autograd_function)
            }
            _ => false,
        }
    }

    /// Whether gradients are, or may well be, off whenever this node runs.
    pub fn gradients_are_off(self) -> bool {
        let enables = |node: Node<'a>| {
            let switches = node.all(Role::Decorator).chain(node.all(Role::Part).filter_map(Node::value));
            switches.into_iter().any(|switch| switch.name() == "enable_grad")
        };
        if let Some(switch) = self.ancestors().find(|&node| node.turns_gradients_off() || enables(node)) {
            return !enables(switch);
        }
        let for_good = |call: &Node<'a>| {
            // As a statement, `no_grad()` does nothing.
            let plain = call.under(Kind::Effect, Role::Value).is_some() && !call.is_call(api::NO_GRADIENTS)
                || call.passed_to().is_some()
                || call.method_call().is_some_and(|it| it.name() == "__enter__");
            let scope = call.scope();
            let sets_up = !scope.is(Kind::Def)
                || matches!(scope.name(), "main" | "__init__")
                || !scope.callers().is_empty();
            let in_force = if scope == self.scope() { call.precedes(self) } else { sets_up };
            plain && in_force && call.is_gradient_switch()
        };
        self.project.calls(&[api::NO_GRADIENTS, &["set_grad_enabled"]].concat()).iter().any(for_good)
            || self.function().is_some_and(|def| {
                def.cached_flag("called without gradients", || {
                    let callers = def.callers();
                    !callers.is_empty() && callers.into_iter().all(Node::gradients_are_off)
                })
            })
    }

    /// Whether this is a call of a model.
    pub fn is_forward_pass(self) -> bool {
        let called = if self.name() == "forward" { self.receiver() } else { self.callee() };
        self.is(Kind::Call) && called.is_some_and(|model| model.dotted().is_none() && model.is_model())
    }

    /// Whether this expression's result has none of its operands' history.
    pub fn ends_history(self) -> bool {
        match self.kind() {
            Kind::Call if self.name() == "float" => self.receiver().is_none(),
            Kind::Call if self.name() == "grad" => self.keyword("create_graph").is_none(),
            Kind::Call | Kind::Attribute => {
                api::ENDS_HISTORY.contains(&self.name()) || api::GIVES_SCALAR.contains(&self.name())
            }
            Kind::Test | Kind::Format => true,
            _ => false,
        }
    }

    /// Whether this expression is a plain number, truth value or string.
    pub fn is_scalar(self) -> bool {
        match self.kind() {
            Kind::Constant | Kind::Text | Kind::Format => true,
            Kind::Call if self.is_call(&["float", "int", "bool"]) => self.receiver().is_none(),
            Kind::Call => self.is_call(api::GIVES_SCALAR),
            Kind::Operation => self.children().all(Node::is_scalar),
            _ => false,
        }
    }

    /// Whether this variable is sent `.backward()`, which shows that it has a graph.
    fn is_backpropagated(self) -> bool {
        let starts = |read: Node<'a>| {
            let trained_on =
                read.under(Kind::Return, Role::Value).is_some() && read.scope().name() == "training_step";
            // In `accelerator.backward(loss)` the graph is the argument's.
            let own =
                read.method_call().filter(|call| call.name() == "backward" && call.positional(0).is_none());
            let call = own.or(read.passed_to().filter(|call| call.positional(0) == Some(read)));
            trained_on && read.name().contains("loss")
                || call.is_some_and(|call| {
                    call.is_backward()
                        || call.name() == "scale" && call.method_call().is_some_and(Node::is_backward)
                })
        };
        self.is(Kind::Name)
            && self.reads().into_iter().any(|read| starts(read) && read.reaching().contains(&self))
    }

    /// Whether this expression is, or holds, a tensor with a graph. It is true only on evidence: the
    /// value comes from a model with gradients on, or is backpropagated.
    pub fn carries_graph(self) -> bool {
        self.holds_loss() || self.carries_graph_given(|_| false) || self.is_record_with_graph()
    }

    /// This is asked only of the whole, since a part that is taken from it may be a number.
    fn is_record_with_graph(self) -> bool {
        let is_changed = |read: &Node| read.parent().is_some_and(Node::is_written);
        let has_one = |made: &Node| {
            (made.makes_record() || made.is_call(&["OrderedDict"]))
                && made.arguments().any(|it| it.carries_graph_given(|_| false))
        };
        self.identities().iter().any(has_one) && !self.reads().iter().any(is_changed)
    }

    /// Like [`Node::carries_graph`], where the nodes that pass `assumed` are known to carry one.
    pub fn carries_graph_given(self, assumed: impl Fn(Node<'a>) -> bool) -> bool {
        let mut found = false;
        closure(Origin::whole(self), |origin| {
            let node = origin.node;
            if node.is_shown_plain() || node.is_cut_in_place() {
                return Vec::new();
            }
            found |= node.is_written() && node.is_backpropagated() || node.is_activation() || assumed(node);
            found |= node.is_written() && origin.parts.is_empty() && node.is_trained_output();
            found |= matches!(origin.parts[..], [] | [Part::Item]) && node.is_loss_term();
            found |= origin.parts == [Part::Item] && node.holds_loss();
            let computes = matches!(node.kind(), Kind::Call | Kind::Operation | Kind::Subscript);
            if found
                || node.ends_history()
                || node.detaches_if_tensor()
                || node.is_bookkeeping()
                || computes && node.gradients_are_off()
            {
                return Vec::new();
            }
            let operands: Vec<_> = match node.kind() {
                // `values, indices = x.max(1)`
                Kind::Call
                    if node.is_call(api::GIVES_INDICES)
                        && !matches!(origin.parts[..], [] | [Part::Position(0)]) =>
                {
                    Vec::new()
                }
                Kind::Subscript if node.value().is_some_and(|n| n.is_call(api::GIVES_INDICES)) => {
                    Vec::from_iter(
                        node.value().filter(|_| node.child(Role::Index).is_some_and(|it| it.text() == "0")),
                    )
                }
                Kind::Name if node.is_written() && node.scope().is_record_class() => node.given_to_field(),
                Kind::Name if let Some(unwrapping) = node.unwrapping() => vec![unwrapping],
                // Of several results, any may be a plain number. The first of a model's is its output.
                Kind::Call
                    if matches!(origin.parts.first(), Some(Part::Position(_)))
                        && node.is_forward_pass()
                        && !node.targets().is_empty() =>
                {
                    let is_frozen = node.callee().is_some_and(Node::may_be_frozen);
                    return if is_frozen { Vec::new() } else { origin.sources() };
                }
                Kind::Call
                    if matches!(origin.parts.first(), Some(Part::Position(1..)))
                        && node.is_forward_pass() =>
                {
                    Vec::new()
                }
                // The parts of a loss, returned beside it.
                Kind::Call
                    if !origin.parts.is_empty() && node.targets().is_empty() && node.is_loss_function() =>
                {
                    found =
                        node.statement().all(Role::Target).flat_map(Node::walk).any(Node::is_backpropagated);
                    Vec::new()
                }
                Kind::Call if node.is_forward_pass() => {
                    found = !node.callee().is_some_and(Node::may_be_frozen)
                        && !node.gives_number()
                        && !node.targets().into_iter().any(Node::turns_gradients_off);
                    Vec::new()
                }
                Kind::Call if node.applies_autograd_function() => node.arguments().collect(),
                Kind::Call if !node.targets().is_empty() => return node.results_with_graph(origin),
                Kind::Call
                    if node.comes_from(api::DIFFERENTIABLE_PACKAGES)
                        || node.is_call(KEEPS_HISTORY)
                        || node.is_loss_function() =>
                {
                    node.arguments().chain(node.receiver()).collect()
                }
                Kind::Call => Vec::from_iter(node.receiver().filter(|_| {
                    origin.parts.is_empty()
                        || origin.parts == [Part::Item] && node.is_call(api::GIVES_TENSOR)
                        || node.is_call(api::GIVES_TUPLE)
                        || node.is_call(api::GIVES_INDICES)
                })),
                Kind::Attribute if !node.is_written() && origin.sources().is_empty() => {
                    Vec::from_iter(node.value())
                }
                Kind::Subscript if node.is_written() => return origin.sources(),
                Kind::Subscript => return node.entry_sources(),
                Kind::Operation
                | Kind::AugAssign
                | Kind::Tuple
                | Kind::List
                | Kind::Dict
                | Kind::Pair
                | Kind::Starred
                | Kind::Comprehension
                | Kind::Generator => node.all(Role::Value).collect(),
                _ => return [origin.sources(), origin.fillings()].concat(),
            };
            operands.into_iter().map(Origin::whole).collect()
        });
        found
    }

    /// Whether each of the program's own functions that this call may run returns a plain number, or a sum of such.
    fn gives_number(self) -> bool {
        let is_plain = |it: Node| {
            it.is(Kind::Name)
                || it.is_scalar()
                || it.is(Kind::AugAssign) && it.value().is_some_and(Node::is_scalar)
        };
        let is_number = |result: Node| {
            let values = result.identities();
            values.iter().any(|it| it.is_scalar()) && values.into_iter().all(is_plain)
        };
        let results: Vec<_> = self.targets().into_iter().flat_map(|def| def.results(Kind::Return)).collect();
        !results.is_empty() && results.into_iter().all(is_number)
    }

    /// For `record["key"]`, the value under that key where the dict is in sight; else the whole.
    fn entry_sources(self) -> Vec<Origin<'a>> {
        let (Some(whole), Some(key)) = (self.value(), self.child(Role::Index)) else { return Vec::new() };
        let is_set = |entry: &Node<'a>| entry.is_written() && entry.precedes(self) && key.is(Kind::Text);
        if let Some(entry) = self.mentions().into_iter().rfind(is_set) {
            return vec![Origin::whole(entry)];
        }
        let by_keyword = whole.identities().into_iter().find(|it| it.is_call(&["dict"]));
        if let Some(value) = by_keyword.filter(|_| key.is(Kind::Text)).and_then(|it| it.keyword(key.name())) {
            return vec![Origin::whole(value)];
        }
        let displays: Vec<_> = whole.identities().into_iter().filter(|node| node.is(Kind::Dict)).collect();
        if displays.is_empty() {
            return vec![Origin::whole(whole)];
        }
        let pairs = displays.into_iter().flat_map(Node::children);
        let same =
            pairs.filter(|pair| pair.child(Role::Index).is_some_and(|other| other.name() == key.name()));
        same.filter_map(Node::value).map(Origin::whole).collect()
    }

    /// A helper's results. Its parameters stand for the arguments of all its callers, so a helper
    /// that runs no model is entered only if this call hands it a graph, or gets a loss from it.
    fn results_with_graph(self, origin: &Origin<'a>) -> Vec<Origin<'a>> {
        let shared = self
            .targets()
            .iter()
            .any(|def| def.callers().len() > 1 && !def.walk().any(Node::is_forward_pass));
        let handed = || self.cached_flag("is handed a graph", || self.arguments().any(Node::carries_graph));
        let gives_loss = || {
            let targets =
                self.under(Kind::Assign, Role::Value).into_iter().flat_map(|it| it.all(Role::Target));
            targets.flat_map(Node::walk).any(|it| it.is_written() && it.is_loss_term())
        };
        if !shared || handed() || gives_loss() { origin.sources() } else { Vec::new() }
    }

    /// `x.detach() if torch.is_tensor(x) else x`, or `x.item() if ready else x`, where `x` may be a number.
    fn detaches_if_tensor(self) -> bool {
        let asks_type = |test: Node| test.is_call(&["is_tensor", "isinstance", "hasattr"]);
        let unwraps = |arm: Node<'a>| {
            let tensor = arm.receiver().filter(|_| arm.name() == "item");
            tensor.is_some_and(|tensor| self.all(Role::Value).any(|other| other.text() == tensor.text()))
        };
        self.is(Kind::Choice)
            && (self.child(Role::Test).is_some_and(|test| test.walk().any(asks_type))
                || self.all(Role::Value).any(unwraps))
            && self.all(Role::Value).any(|value| value.walk().any(Node::ends_history))
    }

    /// For a variable that is read after `if …: x = x.item()`, that binding: whether it is skipped is not known.
    fn unwrapping(self) -> Option<Node<'a>> {
        let unwraps = |bound: &Node<'a>| {
            let is_cut = |value: Node<'a>| match value.kind() {
                Kind::Comprehension => value
                    .value()
                    .is_some_and(|item| item.all(Role::Value).chain([item]).any(Node::ends_history)),
                _ => std::iter::successors(Some(value), |it| it.receiver().or(it.value()))
                    .any(Node::ends_history),
            };
            bound
                .given()
                .is_some_and(|from| is_cut(from.node) && from.node.find(self.name()).next().is_some())
                && !bound
                    .conditions()
                    .any(|test| test.is_periodic() && !test.parent().is_some_and(|it| it.contains(self)))
        };
        let bindings = if self.is_written() { Vec::new() } else { self.reaching() };
        bindings.into_iter().filter(|bound| bound.precedes(self)).max().filter(unwraps)
    }

    fn applies_autograd_function(self) -> bool {
        let class = self.receiver().filter(|_| self.name() == "apply").and_then(Node::definition);
        class.is_some_and(|class| class.is(Kind::Class) && class.is_autograd_function())
    }

    pub fn is_loss_function(self) -> bool {
        let made = |node: Node<'a>| match node.kind() {
            Kind::Call => node.name().ends_with("Loss"),
            _ => api::LOSS_FUNCTIONS.contains(&node.name()),
        };
        self.callee().is_some_and(|callee| callee.identities().into_iter().any(made))
    }

    /// Whether this parameter is what a forward hook is shown of a layer's output.
    fn is_activation(self) -> bool {
        let Some(hook) = self.parent().filter(|_| self.is(Kind::Param)) else { return false };
        hook.all(Role::Parameter).last() == Some(self)
            && hook.registrations().iter().any(|call| call.name() == "register_forward_hook")
            && !self.project.calls(&["backward"]).is_empty()
    }
}
