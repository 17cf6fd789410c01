//! A model that is given far more samples at once than in the usual step.

use whyoom_evidence::Variable;
use whyoom_knowledge::api;
use whyoom_source::{Edit, Kind, Node, Role};

use crate::advice::{Advice, Culprit};
use crate::rows::Rowwise;
use crate::seen::Seen;
use crate::symptoms::evaluation_with_grad;

/// The outermost call of a model on the stack, where no backward pass needs the whole batch.
pub(crate) fn culprit<'a>(seen: &Seen<'a>, size: u64, variables: &[Variable]) -> Option<Culprit<'a>> {
    let simple =
        seen.allocating.first()?.iter().rev().filter(|statement| statement.child(Role::Body).is_none());
    let known = simple.flat_map(|statement| statement.walk()).find(|node| node.is_forward_pass());
    let pass = seen.call_of_model(seen.allocating.first()?).or(known)?;
    let has_gradients = !pass.gradients_are_off();
    let without_gradients = if has_gradients { evaluation_with_grad(seen)?.edits } else { Some(Vec::new()) };
    let edits = match (in_batches(seen, pass, size, variables), without_gradients) {
        (Some(batched), Some(wrapped)) => Some([wrapped, batched].concat()),
        (None, Some(wrapped)) if !wrapped.is_empty() => {
            return Some(Culprit::new(pass, Advice::EvaluateInBatchesByHand { size }, Some(wrapped)));
        }
        (_, wrapped) => wrapped,
    };
    Some(Culprit::new(pass, Advice::EvaluateInBatches { size, has_gradients }, edits))
}

/// Runs the model on a few rows at a time, if it treats each row alone and one tensor is taken from it.
fn in_batches<'a>(seen: &Seen<'a>, pass: Node<'a>, size: u64, variables: &[Variable]) -> Option<Vec<Edit>> {
    let (project, model) = (pass.project, pass.callee()?);
    // Where the source does not show which model it is, as when a configuration names it, the stack does.
    let inner = seen.allocating.first()?.iter().take_while(|statement| !statement.contains(pass));
    let called =
        inner.last().and_then(|statement| statement.function()).filter(|def| def.name() == "forward");
    let forwards = called.map_or_else(|| pass.targets(), |def| vec![def]);
    let code: Vec<_> = forwards.iter().copied().flat_map(Node::reach).collect();
    let is_sequential = model.identities().iter().any(|made| made.is_call(&["Sequential"]));
    let is_several = |result: &Node| {
        result.identities().iter().any(|it| matches!(it.kind(), Kind::Tuple | Kind::Dict | Kind::List))
    };
    let gives_several = forwards.iter().flat_map(|def| def.results(Kind::Return)).any(|it| is_several(&it));
    let reduces_rows = |call: Node| {
        call.is(Kind::Call)
            && call
                .arguments()
                .filter(|it| !["True", "False"].contains(&it.text()))
                .last()
                .into_iter()
                .chain(call.keyword("dim"))
                .any(|it| it.text() == "0")
            && !call.is_call(api::GIVES_SCALAR)
            || call.is_call(&["mean", "sum", "std"]) && call.arguments().next().is_none()
    };
    let callers = seen.allocating.first()?.iter().skip_while(|statement| !statement.contains(pass));
    let mut callers =
        callers.take_while(|line| line.contains(pass) || pass.scope().calls(&["train"]).is_empty()).take(2);
    let is_evaluating = callers.any(|line| !line.evaluation_switches().is_empty());
    let mixes_rows = code.iter().flat_map(|def| def.walk()).any(reduces_rows)
        || project
            .calls(api::SEQUENCE_LAYERS)
            .iter()
            .any(|layer| layer.keyword("batch_first").is_none_or(|it| it.text() != "True"))
        || !is_evaluating && !project.calls(api::DEPEND_ON_MODE).is_empty();
    let inputs: Vec<_> = pass.arguments().collect();
    let is_one_tensor = |input: &Node| !is_several(input);
    // What the run saw the model given says whether each of several inputs has the same rows.
    let rows: Vec<_> =
        variables.iter().filter(|it| it.model_input).map(|it| it.shape.sizes.first()).collect();
    let are_batches = inputs.len() == 1
        || rows.len() == inputs.len() && rows.iter().all(|it| it.is_some() && *it == rows[0]);
    // Two inputs may be compared row with row, or be a sample and its label.
    let pairs_inputs = |node: Node| {
        node.is_call(&["matmul", "mm", "spmm", "einsum", "cdist", "cross_entropy"])
            || node.is(Kind::Call) && (node.is_loss_function() || node.name().ends_with("loss"))
            || node.operator() == "@"
    };
    let mixes_rows =
        mixes_rows || inputs.len() > 1 && code.iter().flat_map(|def| def.walk()).any(pairs_inputs);
    if pass.unpacks_arguments()
        || inputs.is_empty()
        || !inputs.iter().all(is_one_tensor)
        || !are_batches
        || mixes_rows
        || size == 0
    {
        return None;
    }
    // Joining a language model's logits would take as much again, so they must be reduced first.
    let logits = pass.under(Kind::Attribute, Role::Value).filter(|it| it.name() == "logits");
    let is_unpacked = pass
        .under(Kind::Assign, Role::Value)
        .is_some_and(|it| it.all(Role::Target).any(|it| it.is(Kind::Tuple)));
    // The stack may be in a model that is called for the input, which would still run on every row.
    if inputs.iter().flat_map(|input| input.walk()).any(|it| {
        it.is_forward_pass() || it.is(Kind::Call) && it.callee().is_some_and(Node::is_own_attribute)
    }) {
        return None;
    }
    let whole = match logits {
        Some(logits) if is_evaluating => Rowwise::reduced(logits).filter(Rowwise::is_one_statement)?,
        _ if code.is_empty() && !is_sequential || gives_several || is_unpacked => return None,
        _ => Rowwise::of(pass),
    };
    let name =
        |at: usize| pass.fresh_name(&if inputs.len() == 1 { "part".into() } else { format!("part_{at}") });
    let names: Vec<_> = (1..=inputs.len()).map(name).collect();
    let split: Vec<_> = inputs.iter().map(|input| input.suffixed(&format!(".split({size})")).text).collect();
    let parts = if let [only] = &split[..] { only.clone() } else { format!("zip({})", split.join(", ")) };
    let inner: Vec<_> = inputs.iter().zip(&names).map(|(input, name)| input.replaced(name)).collect();
    whole.in_parts(&inner, &format!("for {} in {parts}", names.join(", ")))
}
