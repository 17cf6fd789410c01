//! The patches: where `.detach()` goes, and in what form.

use whyoom_knowledge::api;
use whyoom_source::{Edit, Kind, Node, Role};

/// Detaches a tensor, or the tensors of a dict. Other containers have no patch.
pub(super) fn cut_whole(value: Node<'_>) -> Option<Vec<Edit>> {
    let is_any = |kinds: &[Kind]| value.identities().iter().any(|it| kinds.contains(&it.kind()));
    let has_keys = |read: &Node| {
        let key = read.under(Kind::Subscript, Role::Value).and_then(|entry| entry.child(Role::Index));
        key.is_some_and(|key| key.is(Kind::Text))
    };
    let made_by = |names: &[&str]| value.identities().iter().any(|it| it.is_call(names));
    if is_any(&[Kind::Dict]) || made_by(&["dict"]) || value.reads().iter().any(has_keys) {
        // The patch stores a plain dict, and a copy: a model's output may be of a class of its own.
        let is_output = value.identities().iter().any(|it| it.is_forward_pass() && it.targets().is_empty());
        let fills_later = |read: &Node| {
            let entry = read.under(Kind::Subscript, Role::Value);
            value.precedes(*read)
                && (entry.is_some_and(Node::is_written)
                    || read.method_call().is_some_and(|call| !call.stores().is_empty()))
        };
        if is_output || made_by(&["defaultdict", "Counter"]) || value.reads().iter().any(fills_later) {
            return None;
        }
        let (torch, mut edits) = value.importing("torch")?;
        let entries = value.suffixed(".items()").text;
        edits.push(
            value.replaced(format!("{{k: v.detach() if {torch}.is_tensor(v) else v for k, v in {entries}}}")),
        );
        return Some(edits);
    }
    let is_container = is_any(&[Kind::List, Kind::Tuple, Kind::Comprehension])
        || made_by(&["list", "tuple", "set", "OrderedDict", "defaultdict", "deque", "Counter"]);
    // A class of the program's own may add up records.
    let is_record = |it: &Node| {
        it.classes().iter().any(|class| class.method("__add__").is_some() || class.is_record_class())
    };
    let is_other_object = value.identities().iter().any(|it| {
        it.is(Kind::Call)
            && it.comes_from(&["torch.distributions", "torch.nn.utils.rnn"])
            && !it.is_call(&["kl_divergence", "pad_sequence"])
    });
    (!value.holds_loss() && !is_container && !is_other_object && !operands(value).iter().any(is_record))
        .then(|| cut_entries(value))
}

/// Detaches a value; or, in it, what may be a plain number: an entry of a dict, or a variable that is sometimes unwrapped.
fn cut_entries(value: Node<'_>) -> Vec<Edit> {
    let is_taken = |it: &Node| {
        it.is_written()
            && it.assignment().and_then(Node::value).is_some_and(|from| from.is_call(&["items", "values"]))
    };
    let mut entries = operands(value);
    let has_default = |it: &Node| it.is_call(&["get"]) && it.positional(1).is_some() && it.carries_graph();
    entries.retain(|it| {
        has_default(it)
            || it.is(Kind::Name)
                && !it.is_tensor()
                && it.identities().iter().any(|it| is_taken(it) || it.is_call(&["item"]))
    });
    if entries.is_empty() {
        vec![detached(value)]
    } else {
        entries.into_iter().map(detached_if_tensor).collect()
    }
}

/// Detaches a value; or, in a helper that is also given plain numbers, the arguments that have a graph.
pub fn cut(value: Node<'_>) -> Vec<Edit> {
    let given: Vec<_> = handovers(value, false).into_iter().flat_map(|(_, arguments)| arguments).collect();
    if !given.is_empty() {
        return given.into_iter().map(detached).collect();
    }
    // So may the entries of a table of metrics be.
    let may_be_number = |bound: &Node| match bound.assignment() {
        Some(each) => {
            matches!(each.kind(), Kind::For | Kind::Clause) && !each.is_step_loop() && !value.is_tensor()
        }
        None => bound.is(Kind::Param) && bound.parent().is_some_and(|helper| helper.callers().len() > 1),
    };
    let is_unsure = |it: Node| it.is(Kind::Name) && it.reaching().iter().any(may_be_number);
    let is_key = |it: Node| is_unsure(it) && it.reaching().iter().all(|bound| !bound.is(Kind::Param));
    let operands = operands(value);
    let total = value.statement().child(Role::Target).map(Node::text);
    let is_total = |it: &Node| it.is_call(&["get", "getattr"]) || Some(it.text()) == total;
    let (unsure, others): (Vec<_>, Vec<_>) = operands.into_iter().partition(|it| {
        is_unsure(*it) || it.child(Role::Index).is_some_and(is_key) && !it.walk().any(|it| it.is(Kind::Call))
    });
    if unsure.is_empty() || others.iter().any(|it| !is_total(it) && !it.is_scalar()) {
        return vec![detached(value)];
    }
    unsure.into_iter().map(detached_if_tensor).collect()
}

pub fn detached_if_tensor(variable: Node<'_>) -> Edit {
    variable.replaced(format!("({0}.detach() if hasattr({0}, \"detach\") else {0})", variable.text()))
}

pub(super) fn operands(value: Node<'_>) -> Vec<Node<'_>> {
    if value.is(Kind::Operation) { value.children().flat_map(operands).collect() } else { vec![value] }
}

/// The calls that give a graph to the helper that stores `value`, each with those arguments, if they are the
/// ones to change: the helper is also given plain numbers or, with `across_files`, is a utility of another file.
pub(super) fn handovers(value: Node<'_>, across_files: bool) -> Vec<(Node<'_>, Vec<Node<'_>>)> {
    let Some(helper) = value.function().filter(|def| def.results(Kind::Return).is_empty()) else {
        return Vec::new();
    };
    let parameters = parameters_in(value);
    if parameters.iter().any(|parameter| parameter.feeds_backward()) {
        return Vec::new();
    }
    let with_graph = |call| {
        let arguments = parameters.iter().filter_map(|parameter| parameter.argument_in(call));
        (call, arguments.filter(|argument| argument.carries_graph()).collect::<Vec<_>>())
    };
    let (plain, given): (Vec<_>, Vec<_>) =
        helper.callers().into_iter().map(with_graph).partition(|(_, arguments)| arguments.is_empty());
    let is_elsewhere = across_files && given.iter().all(|(call, _)| call.module() != helper.module());
    if is_elsewhere || !plain.is_empty() { given } else { Vec::new() }
}

/// The parameters of its own function that this value is made of.
pub(super) fn parameters_in(value: Node<'_>) -> Vec<Node<'_>> {
    let reads = value.walk().filter(|node| node.is(Kind::Name)).flat_map(Node::identities);
    reads
        .filter(|node| node.is(Kind::Param) && node.parent() == value.function() && !node.is_self())
        .collect()
}

pub fn detached(value: Node<'_>) -> Edit {
    value.suffixed(".detach()")
}

/// Detaches both factors of an in-place update that has two.
pub fn cut_factors(update: Node<'_>) -> Option<Vec<Edit>> {
    // In older code, a number comes before them.
    let given: Vec<_> = (0..).map_while(|at| update.positional(at)).collect();
    update
        .is_call(api::IN_PLACE_OF_TWO)
        .then(|| given.into_iter().rev().take(2).rev().map(detached).collect())
}
