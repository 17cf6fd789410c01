//! Which expressions may share a value's memory, and whether one of them outlives its function.

use whyoom_knowledge::api;
use whyoom_source::{Kind, Node, Role, closure};

use crate::uses;

/// Functions that hand on the items of their arguments, and keep nothing.
const ITERATORS: &[&str] = &["zip", "enumerate", "reversed", "sorted", "tqdm", "list", "dict"];
/// Calls that keep nothing of their arguments or receiver, and give nothing of them back.
const CONSUMERS: &[&str] = &["copy_", "load_state_dict", "print", "deepcopy", "tensor"];

/// Whether this expression's result shares nothing with its operands.
pub(crate) fn is_new(node: Node<'_>) -> bool {
    let calls = [api::REDUCTIONS, api::COMPUTES, api::ELEMENTWISE, CONSUMERS];
    matches!(node.kind(), Kind::Operation | Kind::Test)
        || node.is_scalar()
        || node.is(Kind::Attribute) && node.name() == "shape"
        || node.is_call(api::LINEAR_ALGEBRA) && node.comes_from(&["torch", "numpy"])
        || calls.iter().any(|names| node.is_call(names))
            && node.name() != "float"
            && node.keyword("assign").is_none()
}

/// The expressions and variables that may be this value, or a part or view of it.
pub(crate) fn sharers(read: Node<'_>) -> impl Iterator<Item = Node<'_>> {
    read.dependents(|node| !is_new(node)).into_iter().filter(|node| !is_new(*node))
}

/// Whether this value, or a part or view of it, may outlive its function.
pub(crate) fn may_be_kept(read: Node<'_>) -> bool {
    // A method may hand its object to anything, as a hook or to a thread.
    let may_register = |call: Node| {
        let is_known = is_new(call) || call.is_call(api::SAME_OBJECT) || call.name().ends_with('_');
        !is_known && (call.under(Kind::Effect, Role::Value).is_some() || !call.targets().is_empty())
    };
    // One of torch's layers, or its function, saves its input only for a backward pass.
    let only_computes = |call: Node| {
        let made = call.callee().map(Node::identities).unwrap_or_default();
        let mut layers = made.iter().filter(|it| it.is(Kind::Call)).peekable();
        let is_layer = layers.peek().is_some()
            && layers.all(|it| it.comes_from(&["torch.nn"]) && it.name() != "Sequential");
        (is_layer || call.comes_from(&["torch.nn.functional"])) && call.gradients_are_off()
    };
    sharers(read).any(|node| {
        matches!(node.kind(), Kind::Return | Kind::Yield)
            || node.is_written() && (!node.is(Kind::Name) || !read.scope().contains(node.owner()))
            || node
                .passed_to()
                .is_some_and(|call| !is_new(call) && !call.is_call(ITERATORS) && !only_computes(call))
            || node.method_call().is_some_and(may_register)
            || node.scope() != read.scope()
    })
}

/// Whether this object is only asked for something, here or in the functions that it is passed to, and so gets no lasting name.
pub(crate) fn is_only_used(object: Node<'_>) -> bool {
    let gives_itself = |def: &Node| def.results(Kind::Return).iter().any(|it| it.is_self());
    let mut is_in_sight = true;
    closure(object, |read| {
        let is_asked = match read.method_call() {
            Some(call) => {
                call.parent().is_some_and(|it| it.is(Kind::Effect))
                    || !call.targets().iter().any(gives_itself)
            }
            None => read.under(Kind::Subscript, Role::Value).is_some() || uses::is_counted(*read),
        };
        let parameter = receiving_parameter(*read);
        let is_lazy = read.is(Kind::Name) && read.scope() != read.owner()
            || read.ancestors().any(|it| it.is(Kind::Generator));
        is_in_sight &= !is_lazy && (is_asked || parameter.is_some() || !may_be_kept(*read));
        parameter.map(Node::reads).unwrap_or_default()
    });
    is_in_sight
}

/// The parameter that gets this argument, in the one function that is called, if that is over when the call is.
pub(crate) fn receiving_parameter(argument: Node<'_>) -> Option<Node<'_>> {
    let [function] = argument.passed_to()?.targets()[..] else { return None };
    argument.parameter_in(function).filter(|_| function.results(Kind::Yield).is_empty())
}
