//! The ways in which a program runs a model that it only evaluates.

use whyoom_knowledge::api;
use whyoom_source::{Kind, Node, Role, closure};

use super::need::{
    gives_graph, is_in_test, is_kept_for_backward, is_wasteful, keeps_history, mentions_gradients,
};

/// Words in the name of a function that evaluates a model.
const EVALUATION_WORDS: &[&str] = &[
    "eval",
    "evaluate",
    "evaluation",
    "valid",
    "validate",
    "validation",
    "test",
    "predict",
    "infer",
    "inference",
];

/// The same in the name of a loader.
const HELD_OUT_WORDS: &[&str] = &["val", "valid", "validation", "dev", "eval", "test"];

/// The calls of the model, or of its parts and methods, after the switch: the first, and those in further loops.
pub(super) fn direct_passes<'a>(switch: Node<'a>, model: Node<'a>) -> Vec<Node<'a>> {
    let callee_of = |read: Node<'a>| {
        std::iter::successors(Some(read), |it| it.under(Kind::Attribute, Role::Value)).last()
    };
    let calls = model.mentions().into_iter().filter_map(|read| {
        let call = callee_of(read)?.under(Kind::Call, Role::Callee)?;
        let counts = call.evaluation_switches().contains(&switch)
            && if call.callee() == Some(read) { gives_graph(call) } else { runs_layers(call) };
        counts.then_some(call)
    });
    let mut passes: Vec<_> = calls.filter(|pass| is_wasteful(*pass, block(*pass, switch), model)).collect();
    let first = passes.first().copied();
    passes.retain(|pass| Some(*pass) == first || block(*pass, switch) != pass.statement());
    passes
}

/// Whether this method or part of a model computes with its weights, and leaves gradients on.
fn runs_layers(call: Node<'_>) -> bool {
    let methods = call.targets();
    if call.is_forward_pass() || methods.is_empty() {
        return (is_learned(&call) || call.is_call(api::COMPUTING_METHODS)) && gives_graph(call);
    }
    let runs_one = |method: &Node| {
        let calls = closure(*method, |code| match code.kind() {
            Kind::Def => calls_with_gradients(*code).collect(),
            _ if code.is_forward_pass() => Vec::new(),
            _ => code.targets(),
        });
        method.class().is_some_and(Node::is_module_class)
            && calls.iter().any(is_learned)
            && !calls.iter().filter(|it| is_learned(it)).any(|pass| is_kept_for_backward(*pass))
            && !calls.into_iter().any(|it| it.is(Kind::Def) && mentions_gradients(it))
    };
    methods.iter().all(runs_one)
}

/// Whether this is a call of a layer that has weights to learn.
fn is_learned(pass: &Node<'_>) -> bool {
    let has_none = |made: &Node| {
        api::WEIGHTLESS_LAYERS.iter().any(|word| made.is(Kind::Call) && made.name().contains(word))
    };
    pass.is_forward_pass()
        && pass
            .callee()
            .is_some_and(|layer| !layer.may_be_frozen() && !layer.identities().iter().any(has_none))
}

/// The calls that this function or module makes outside any switch.
fn calls_with_gradients(scope: Node<'_>) -> impl Iterator<Item = Node<'_>> {
    let calls = scope.walk().filter(move |node| node.is(Kind::Call) && node.scope() == scope);
    calls.filter(|call| !call.ancestors().any(Node::turns_gradients_off))
}

/// The outermost loop that repeats the pass but not the switch; a loop over batches that does nothing but switch
/// and evaluate; or else the pass's statement.
pub(super) fn block<'a>(pass: Node<'a>, switch: Node<'a>) -> Node<'a> {
    let only_evaluates = |steps: &Node| {
        steps.is(Kind::For)
            && switch.statement().parent() == Some(*steps)
            && steps.value().is_some_and(Node::is_loader)
            && !may_train(*steps)
    };
    let inside = pass.loops().filter(|loop_node| !loop_node.contains(switch)).last();
    inside.or(pass.loops().next().filter(only_evaluates)).unwrap_or(pass).statement()
}

/// Whether this code trains, or has a call that may do so out of sight.
fn may_train(code: Node<'_>) -> bool {
    let suggests = |call: Node| api::TRAINING_WORDS.iter().any(|word| call.name().contains(word));
    code.trains() || code.walk().any(|it| it.is(Kind::Call) && suggests(it))
}

/// A pass, its loop and its model, in a function that is named as an evaluation and has no `.eval()` of its own.
pub(super) fn pass_in_evaluation(steps: Node<'_>) -> Option<(Node<'_>, Node<'_>, Node<'_>)> {
    let def =
        steps.function().filter(|_| steps.is(Kind::For) && steps.value().is_some_and(Node::is_loader))?;
    let is_named = def.name().split('_').any(|word| EVALUATION_WORDS.contains(&word));
    // With no switch to go by, nothing may be out of sight: not its callers, what a context manager does,
    // or which weights are frozen.
    let is_in_sight = || {
        !def.has_unseen_callers()
            && !steps.project.mentions(".requires_grad")
            && def.walk().all(|it| !it.is(Kind::With))
    };
    if !is_named
        || may_train(def)
        || !def.calls(&["eval"]).is_empty()
        || !is_in_sight()
        || steps.project.calls(api::BACKWARD).is_empty()
    {
        return None;
    }
    wasteful_pass_in(steps)
}

/// Likewise in a loop over validation or test data, which follows the loop that trains, with no switch between them.
pub(super) fn pass_over_held_out_data(steps: Node<'_>) -> Option<(Node<'_>, Node<'_>, Node<'_>)> {
    let source = steps.value().filter(|it| steps.is(Kind::For) && it.is_loader())?;
    let is_held_out = |it: Node| {
        let name = it.name().to_lowercase();
        let kind = name.strip_suffix("loader").unwrap_or_default();
        HELD_OUT_WORDS.contains(&kind.trim_end_matches('_').trim_end_matches("data").trim_end_matches('_'))
    };
    let epochs = steps.loops().next().filter(|_| source.walk().any(is_held_out))?;
    let trains_before = |it: Node| it.is(Kind::For) && it.precedes(steps) && it.trains();
    if may_train(steps)
        || !epochs.walk().any(trains_before)
        || !steps.scope().calls(&["eval"]).is_empty()
        || steps.ancestors().chain(steps.walk()).any(|it| it.is(Kind::With))
    {
        return None;
    }
    wasteful_pass_in(steps)
}

fn wasteful_pass_in(steps: Node<'_>) -> Option<(Node<'_>, Node<'_>, Node<'_>)> {
    let passes = calls_with_gradients(steps.scope()).filter(|it| steps.contains(*it) && it.is_forward_pass());
    passes
        .filter_map(|pass| Some((pass, steps, pass.callee()?)))
        .find(|&(pass, block, model)| gives_graph(pass) && is_wasteful(pass, block, model))
}

/// A pass through a model that was put in evaluation mode elsewhere, or came in it; its loop; and the model.
pub(super) fn pass_in_inference(steps: Node<'_>) -> Option<(Node<'_>, Node<'_>, Node<'_>)> {
    let passes =
        steps.only_evaluates().then(|| steps.walk())?.filter(|it| it.is_forward_pass() && !is_in_test(*it));
    passes.filter_map(|pass| Some((pass, steps.statement(), pass.callee()?))).find(|&(pass, block, model)| {
        model.is_only_evaluated() && gives_graph(pass) && is_wasteful(pass, block, model)
    })
}

/// A call that a loop repeats after the switch, and that leads to a pass through the model; and that loop.
pub(super) fn pass_in_helper<'a>(switch: Node<'a>, model: Node<'a>) -> Option<(Node<'a>, Node<'a>)> {
    let models = model.outermost().mentions();
    let is_model = |it: Node<'a>| it.outermost().identities().iter().any(|same| models.contains(same));
    let runs_model = |call: Node<'a>| match call.name() {
        "forward" => call.receiver().is_some_and(is_model),
        _ => call.callee().is_some_and(is_model),
    };

    let later = calls_with_gradients(switch.scope())
        .filter(|call| switch.precedes(*call) && !call.targets().is_empty());
    let mut firsts = later.filter(|call| call.evaluation_switches().contains(&switch)).chain(
        calls_with_gradients(switch.scope())
            .filter(|call| runs_model(*call) && call.evaluation_switches().contains(&switch)),
    );
    firsts.find_map(|first| {
        let in_loop =
            |call: Node<'a>| call.loops().any(|loop_node| !loop_node.contains(switch)).then_some(call);
        // Each call that may follow, with the nearest call on the way to it that a loop repeats.
        let ways = closure((first, in_loop(first)), |&(call, repeated)| {
            let [helper] = call.targets()[..] else { return Vec::new() };
            if runs_model(call) || !helper.calls(&["train", "eval"]).is_empty() {
                return Vec::new();
            }
            calls_with_gradients(helper).map(|inner| (inner, in_loop(inner).or(repeated))).collect()
        });
        let wants_gradients = first.reach().into_iter().any(mentions_gradients) || first.trains();
        ways.into_iter().filter(|(pass, _)| runs_model(*pass) && !wants_gradients).find_map(
            |(pass, repeated)| {
                let (call, loop_node) = (repeated?, block(repeated?, switch));
                // What a helper returns is judged at the call, since its other callers may train on it.
                let stays =
                    |node: Node<'a>| keeps_history(node) && node.under(Kind::Return, Role::Value).is_none();
                // A training loop that calls the same helper backpropagates its own pass.
                let has_its_own = |backward: Node<'a>| {
                    let mut calls = backward.loops().next().into_iter().flat_map(Node::walk);
                    !loop_node.runs(backward)
                        && calls.any(|it| {
                            it.is(Kind::Call)
                                && it.precedes(backward)
                                && it.always_runs_before(backward)
                                && it.targets() == [pass.scope()]
                        })
                };
                let is_trained_on =
                    pass.dependents(stays).into_iter().any(|it| it.is_backward() && !has_its_own(it));
                let is_wasted = !is_trained_on && gives_graph(pass) && is_wasteful(call, loop_node, model);
                (is_wasted && !first.gradients_are_off() && !pass.gradients_are_off())
                    .then_some((call, loop_node))
            },
        )
    })
}

/// A class that keeps its model in evaluation mode, and detaches what it gives, which with gradients off there would
/// have been no need to; or gives it to the next pass as a state.
pub(super) fn pass_in_other_method<'a>(switch: Node<'a>, model: Node<'a>) -> Option<(Node<'a>, Node<'a>)> {
    let class = switch.class().filter(|_| model.is_own_attribute())?;
    if class.is_module_class() || mentions_gradients(class) || !class.calls(&["train", "backward"]).is_empty()
    {
        return None;
    }
    let passes = model.mentions().into_iter().filter_map(|read| read.under(Kind::Call, Role::Callee));
    let mut passes = passes.filter(|pass| pass.scope() != switch.scope() && !is_in_test(*pass));
    let pass = passes.find(|pass| {
        let in_method = |node: &Node<'a>| node.scope() == pass.scope();
        let uses = pass.dependents(|node| keeps_history(node) && in_method(&node));
        let is_detached = uses.iter().any(|node| node.is(Kind::Attribute) && node.name() == "detach")
            && !uses.iter().any(|node| node.is(Kind::Return) && in_method(node));
        let is_state = |node: &Node<'a>| {
            let is_given =
                |read: &Node<'a>| in_method(read) && (read.precedes(*pass) || pass.contains(*read));
            node.is_written()
                && node.is_own_attribute()
                && node
                    .reads()
                    .into_iter()
                    .filter(is_given)
                    .any(|read| read.dependents(keeps_history).contains(pass))
        };
        (is_detached || uses.iter().any(is_state)) && !pass.gradients_are_off() && !model.may_be_frozen()
    })?;
    Some((pass, pass.statement()))
}

/// The variable of `model.eval()` or `model = Net().eval()`.
pub(super) fn switched_model(switch: Node<'_>) -> Option<Node<'_>> {
    let statement = switch.statement();
    let mut model = if statement.is(Kind::Assign) { statement.children().next()? } else { switch };
    while model.is(Kind::Call) {
        model = model.receiver()?;
    }
    Some(model)
}
