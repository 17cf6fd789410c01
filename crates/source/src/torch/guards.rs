//! What earlier code shows of a variable: a test of its type, or a change in place that ends its history.

use crate::syntax::{Kind, Node, Role};

const PLAIN_TYPES: &[&str] = &["int", "float", "bool", "str", "Number", "ndarray"];

impl<'a> Node<'a> {
    /// Whether this variable is read only once a test has shown that it is no tensor.
    pub(super) fn is_shown_plain(self) -> bool {
        let scope = self.scope();
        let is_in_branch = |statement: Node<'a>| {
            let test = statement.parent().filter(|it| it.is(Kind::If)).and_then(|it| it.child(Role::Test));
            test.is_some_and(|it| it.rules_out_tensor(self, statement.role() == Role::Body))
        };
        let statements = || self.upwards().take_while(|it| *it != scope).filter(|it| it.is_statement());
        let guards = || self.guards(&[Kind::Jump, Kind::Return, Kind::Raise]);
        let is_tested = || ["isinstance", "is_tensor"].iter().any(|name| scope.find(name).next().is_some());
        self.is(Kind::Name)
            && !self.is_written()
            && is_tested()
            && (statements().any(is_in_branch) || guards().any(|it| it.rules_out_tensor(self, false)))
    }

    /// Whether this variable is read after `x.detach_()`, or after `for key in x: x[key] = x[key].item()`.
    pub(super) fn is_cut_in_place(self) -> bool {
        let cut = |read: Node<'a>| {
            if let Some(call) = read.method_call() {
                let replaces = |new: Node| {
                    new.is(Kind::Comprehension)
                        && new.find(read.name()).next().is_some()
                        && new.value().is_some_and(|pair| pair.walk().any(Node::ends_history))
                };
                let cuts =
                    call.name() == "detach_" || call.name() == "update" && call.arguments().any(replaces);
                return call.under(Kind::Effect, Role::Value).filter(|_| cuts);
            }
            let entry = read.under(Kind::Subscript, Role::Value).filter(|it| it.is_written())?;
            let each =
                entry.loops().next().filter(|_| entry.given().is_some_and(|it| it.node.ends_history()))?;
            each.value()?.find(read.name()).next().map(|_| each)
        };
        let comes_first = |read: Node<'a>| {
            cut(read).is_some_and(|it| it.precedes(self) && it.always_runs_before(self))
                && read.is_same_variable(self)
        };
        self.is(Kind::Name)
            && !self.is_written()
            && self.scope().find(self.name()).take_while(|it| *it < self).any(comes_first)
    }

    /// Whether this test, with this outcome, shows that the variable is no tensor.
    fn rules_out_tensor(self, variable: Node<'a>, outcome: bool) -> bool {
        if self.is(Kind::Test) && self.children().count() == 1 {
            return self.children().any(|negated| negated.rules_out_tensor(variable, !outcome));
        }
        let types = || {
            self.positional(1)
                .into_iter()
                .flat_map(|it| it.children().filter(move |_| it.is(Kind::Tuple)).chain([it]))
        };
        let names = || types().filter(|it| !it.is(Kind::Tuple)).map(Node::name);
        let is_ours =
            || self.positional(0).is_some_and(|it| it.is(Kind::Name) && it.is_same_variable(variable));
        match self.name() {
            "is_tensor" => !outcome && is_ours(),
            "isinstance" if outcome => names().all(|name| PLAIN_TYPES.contains(&name)) && is_ours(),
            "isinstance" => names().any(|name| name == "Tensor") && is_ours(),
            _ => false,
        }
    }
}
