//! One loop for training and evaluation, in which the mode decides about the backward pass and not about gradients.

use whyoom_knowledge::api;
use whyoom_source::{Kind, Node, Role};

use super::need::{decides_about_gradients, gives_graph, keeps_history};
use crate::Fix;
use crate::rules::Finding;

/// Any of these names near the loop may be what looks after its gradients.
const SWITCHES: &[&str] =
    &["set_grad_enabled", "enable_grad", "requires_grad", "requires_grad_", "create_graph"];

pub(super) fn finding(steps: Node<'_>) -> Option<Finding<'_>> {
    let backward = steps.backward_passes();
    let mode = backward.first()?.conditions().find(|test| steps.contains(*test) && is_mode(*test, steps))?;
    let training = mode.parent().filter(|_| steps.is(Kind::For))?;
    let is_only_in_training = |call: &Node| training.all(Role::Body).any(|it| it.contains(*call));
    let is_in_both_modes = |pass: &Node| {
        pass.is_forward_pass()
            && pass.scope() == steps.scope()
            && pass.precedes(training)
            && pass.conditions().all(|test| !steps.contains(test))
            && pass.loops().next() == Some(steps)
    };
    let pass = steps.walk().find(is_in_both_modes)?;
    let model = pass.callee()?;
    let is_unseen_block = |block: Node| {
        block.is(Kind::With)
            && !block
                .all(Role::Part)
                .all(|it| ["autocast", "tqdm"].iter().any(|name| it.text().contains(name)))
    };
    let chain = steps.call_chain().into_iter().chain([pass]).chain(steps.scope().callers());
    let may_be_switched = |node: Node| {
        node.gradients_are_off()
            || node.ancestors().any(is_unseen_block)
            || SWITCHES.iter().any(|name| node.scope().find(name).any(|it| it.scope() == node.scope()))
            || node.function().is_some_and(|def| def.all(Role::Decorator).any(|it| !it.is_plain_decorator()))
    };
    let is_wasteful = backward.iter().all(is_only_in_training)
        && evaluates_too(mode)
        && !pass.dependents(keeps_history).iter().any(|it| it.is_backward() && !is_only_in_training(it))
        && !chain.into_iter().any(may_be_switched)
        && !model.may_be_frozen()
        && gives_graph(pass)
        && !decides_about_gradients(pass);
    is_wasteful.then(|| Finding {
        at: pass,
        message: format!(
            "{} saves its activations for a backward pass that comes only if {}",
            model.quoted(),
            mode.quoted()
        ),
        label: "runs with gradients on, in evaluation too",
        advice: "run the loop under `torch.set_grad_enabled(…)`, with the same condition".into(),
        fix: fix(steps, mode),
    })
}

/// Whether this test asks if the loop is training, and has one answer for all of its turns.
fn is_mode<'a>(test: Node<'a>, steps: Node<'a>) -> bool {
    let is_plain = |it: Node| matches!(it.kind(), Kind::Name | Kind::Attribute | Kind::Text | Kind::Test);
    let is_set_inside =
        |it: Node<'a>| it.mentions().iter().any(|other| other.is_written() && steps.contains(*other));
    let words =
        || test.text().split(|it: char| !it.is_alphanumeric() && !"!=".contains(it)).map(str::to_lowercase);
    let has = |all: &[&str]| words().any(|word| all.contains(&word.as_str()));
    let is_for_training = match test.text().strip_suffix(" is not None") {
        Some(optional) => optional.contains("opt") && !optional.contains(' '),
        None => {
            has(&["train", "training", "istrain", "optimizer"])
                && !has(&["not", "no", "!=", "and", "or", "none", "false"])
        }
    };
    is_for_training
        && test.walk().all(|it| is_plain(it) || it.text() == "None")
        && !test.walk().filter(|it| matches!(it.kind(), Kind::Name | Kind::Attribute)).any(is_set_inside)
}

/// Whether the program is seen to run the loop in the other mode as well: it has the variable take two values.
fn evaluates_too(mode: Node<'_>) -> bool {
    let varies = |bound: Node| match bound.parent().filter(|_| bound.is(Kind::Param)) {
        Some(def) => {
            let given =
                |call: &Node| bound.argument_in(*call).or(bound.value()).map(|it| it.text().to_owned());
            let values: Vec<_> = def.callers().iter().filter_map(given).collect();
            let is_literal =
                |it: &String| ["True", "False", "None"].contains(&it.as_str()) || it.starts_with(['"', '\'']);
            values.iter().any(|it| *it != values[0]) && values.iter().any(is_literal)
        }
        None => {
            bound.assignment().filter(|it| it.is(Kind::For)).and_then(Node::value).is_some_and(|phases| {
                phases
                    .identities()
                    .iter()
                    .any(|it| matches!(it.kind(), Kind::List | Kind::Tuple) && it.children().count() > 1)
            })
        }
    };
    let variables = mode
        .dependencies()
        .into_iter()
        .filter(|it| it.scope() == mode.scope() || it.parent() == Some(mode.scope()));
    variables
        .filter(|it| it.is(Kind::Param) && !it.is_self() || it.is(Kind::Name) && it.is_written())
        .any(varies)
        && !mode.scope().calls(&["eval", "train"]).is_empty()
        && api::NO_GRADIENTS
            .iter()
            .all(|name| mode.scope().find(name).all(|it| it.ancestors().any(|it| it.is(Kind::With))))
}

fn fix<'a>(steps: Node<'a>, mode: Node<'a>) -> Option<Fix> {
    let condition = if mode.is(Kind::Test) { mode.text().into() } else { format!("bool({})", mode.text()) };
    let (torch, mut edits) = steps.importing("torch")?;
    edits.extend(steps.nested_in(&format!("with {torch}.set_grad_enabled({condition}):"))?);
    (!steps.suspends()).then(|| Fix::unsure(edits))
}
