//! What a backward pass shows of the values before it: its loss has a graph, and so have the terms
//! that the loss is added up from, whatever made them.

use whyoom_knowledge::api;

use crate::model::{Origin, Part, Step, closure};
use crate::syntax::{Kind, Node, Project, Role};

/// Functions and methods that reduce or convert one tensor, or add up the tensors of one container.
const REDUCTIONS: &[&str] = &["sum", "mean", "stack", "list", "values", "float", "to", "scale"];
/// Words in the name of a factor that is not the loss, though it may be named after it.
const WEIGHT_WORDS: &[&str] = &["weight", "coef", "lambda", "scale", "factor", "rate", "ratio", "mask", "w_"];
/// Words in the name of a result that only counts, places or describes the results beside it.
#[rustfmt::skip]
const BOOKKEEPING_WORDS: &[&str] = &[
    "target", "label", "mask", "len", "length", "size", "n", "num", "count", "correct", "idx", "index", "indice", "id",
    "logging", "acc", "accuracy",
];

impl Project {
    /// The terms of every loss that is backpropagated, here or by the framework that a hook returns it to.
    fn loss_terms(&self) -> impl Iterator<Item = Node<'_>> {
        // In `accelerator.backward(loss)` the graph is the argument's.
        let passed =
            self.calls(api::BACKWARD).into_iter().filter_map(|it| it.argument(0, "loss").or(it.receiver()));
        let hooks = api::RETURNS_LOSS.iter().flat_map(|name| self.named(Kind::Def, name));
        let results = hooks.filter(|def| def.is_batch_hook()).flat_map(|def| def.results(Kind::Return));
        let returned = results.filter(|result| result.is(Kind::Name) && result.name().contains("loss"));
        passed.chain(returned).flat_map(Node::loss_terms)
    }
}

impl<'a> Node<'a> {
    /// Whether this binding, attribute or entry is a loss that is backpropagated, a term of one, or a
    /// container of nothing but such terms.
    pub(super) fn is_loss_term(self) -> bool {
        let mut terms = self.project.loss_terms();
        match self.kind() {
            // Another record of that class may have a number there.
            _ if self.scope().is(Kind::Class) => false,
            _ if self.is_written() => terms.any(|term| term == self),
            Kind::Attribute | Kind::Subscript => terms.any(|term| term.is_same_entry(self)),
            _ => false,
        }
    }

    /// Whether this is one of a call's several results, or an entry of a record, and is named as a count or the like.
    pub(super) fn is_bookkeeping(self) -> bool {
        let is_unpacked = self.is_written()
            && self.parent().is_some_and(|it| it.is(Kind::Tuple))
            && self.given().is_some_and(|from| from.node.is(Kind::Call) && from.parts != [Part::Position(0)]);
        let name = match self.last_step() {
            Some((_, Step::Key(key))) if !self.is_written() => key,
            _ if is_unpacked => self.name(),
            _ => return false,
        };
        !["loss", "pred", "logit"].iter().any(|word| name.contains(word))
            && name.split('_').any(|word| BOOKKEEPING_WORDS.contains(&word.trim_end_matches('s')))
    }

    /// Whether this variable is given a result of a model that is not in sight, and a loss is differentiated through it.
    pub(super) fn is_trained_output(self) -> bool {
        let is_model = |call: Node<'a>| {
            call.is(Kind::Call)
                && (call.is_forward_pass() || call.is_call(api::MODEL_NAMES))
                && call.targets().is_empty()
                && !call.gradients_are_off()
                && !call.callee().is_some_and(Node::may_be_frozen)
        };
        let is_divisor = |node: Node<'a>| {
            node.parent().is_some_and(|it| it.is(Kind::Operation) && it.operator() == "/")
                && node.onwards().count() == 1
        };
        // What is taken from a record says nothing of its other entries.
        let is_record = |node: Node<'a>| {
            let part = node.under(Kind::Subscript, Role::Value).or(node.under(Kind::Attribute, Role::Value));
            node.is(Kind::Name)
                && node.name() == self.name()
                && part.is_some_and(|it| it.role() != Role::Callee)
        };
        // Later arguments are as often targets, lengths and masks.
        let passes = |node: Node<'a>| {
            node.may_lead_to_backward()
                && !is_divisor(node)
                && !is_record(node)
                && node.passed_to().is_none_or(|call| call.argument(0, "loss") == Some(node))
        };
        let name = self.name().to_lowercase();
        self.is(Kind::Name)
            && self.given().is_some_and(|from| is_model(from.node))
            && !self.is_bookkeeping()
            && !WEIGHT_WORDS.iter().any(|word| name.contains(word))
            && self
                .cached_flag("is trained on", || self.dependents(passes).into_iter().any(Node::is_backward))
    }

    /// Whether this is a record of which one entry is backpropagated, as in `output["loss"].backward()`.
    pub fn holds_loss(self) -> bool {
        let holds = |entry: Node<'a>| {
            let record = entry.value().filter(|record| record.is(Kind::Name) && !record.is_self());
            let is_replaced = || entry.mentions().iter().any(|other| other.is_written());
            matches!(entry.kind(), Kind::Attribute | Kind::Subscript)
                && record.is_some_and(|record| record.is_same_variable(self))
                && !is_replaced()
        };
        self.is(Kind::Name) && self.project.loss_terms().any(holds)
    }

    /// Whether the two names are one variable, with the same bindings reaching them.
    pub fn is_same_variable(self, other: Node<'a>) -> bool {
        self.name() == other.name() && self.scope() == other.scope() && self.reaching() == other.reaching()
    }

    fn is_same_entry(self, other: Node<'a>) -> bool {
        let records = self.value().zip(other.value());
        self.text() == other.text()
            && records.is_some_and(|(ours, theirs)| ours.is(Kind::Name) && ours.is_same_variable(theirs))
            && !self.mentions().iter().any(|mention| mention.is_written())
    }

    /// For a loss.
    fn loss_terms(self) -> Vec<Node<'a>> {
        self.cached("loss terms", || {
            let origins = closure(Origin::whole(self), Origin::terms);
            let whole = origins.into_iter().filter(|origin| matches!(origin.parts[..], [] | [Part::Item]));
            let is_plain = |node: Node| node.is_scalar() || node.ends_history() || node.gradients_are_off();
            let has_graph = |term: &Node<'a>| {
                !is_plain(*term)
                    && term.given().is_none_or(|from| !is_plain(from.node) && !from.node.is_blank())
            };
            whole.map(|origin| origin.node).filter(has_graph).collect()
        })
    }

    /// The operands of this arithmetic that have a graph if it has.
    fn operands_with_graph(self) -> Vec<Node<'a>> {
        let operands: Vec<_> = self.children().filter(|operand| !operand.is_scalar()).collect();
        let [left, _] = self.children().collect::<Vec<_>>()[..] else { return operands };
        let is_loss = |factor: &Node| {
            let text = factor.text().to_lowercase();
            text.contains("loss") && !WEIGHT_WORDS.iter().any(|word| text.contains(word))
        };
        match self.operator() {
            "+" | "-" => operands,
            "*" if operands.len() == 1 => operands,
            "*" => operands.into_iter().filter(is_loss).collect(),
            "/" => operands.into_iter().filter(|operand| *operand == left).collect(),
            _ => Vec::new(),
        }
    }
}

impl<'a> Origin<'a> {
    /// One step back from a loss, to what must have a graph for it to have one.
    fn terms(&self) -> Vec<Origin<'a>> {
        let node = self.node;
        let is_shared =
            || node.parent().is_some_and(|def| def.callers().len() > 1 && def.backward_passes().is_empty());
        let inner = match node.kind() {
            _ if node.ends_history() => Vec::new(),
            // The other callers of a helper may hand it anything.
            Kind::Param if is_shared() => Vec::new(),
            Kind::Operation | Kind::AugAssign => node.operands_with_graph(),
            Kind::Call if node.is_call(REDUCTIONS) && node.targets().is_empty() => {
                let is_function =
                    node.receiver().is_none() || node.comes_from(&["torch"]) || node.name() == "scale";
                Vec::from_iter(if is_function { node.positional(0) } else { node.receiver() })
            }
            // A filter may leave out the very items that are plain numbers.
            Kind::Comprehension | Kind::Generator => {
                let is_filtered = node.all(Role::Part).any(|clause| clause.child(Role::Test).is_some());
                Vec::from_iter(node.value().filter(|_| !is_filtered))
            }
            _ => return self.sources(),
        };
        inner.into_iter().map(Origin::whole).collect()
    }
}
