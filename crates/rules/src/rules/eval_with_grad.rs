use whyoom_knowledge::api;
use whyoom_source::{Kind, Node, Project, Role, closure};

use super::{Finding, Page};
use crate::Fix;

pub(super) const PAGE: Page = Page {
    id: "eval-with-grad",
    summary: "A model is evaluated after `.eval()` or `from_pretrained` with gradients still on.",
    why: "`.eval()` changes dropout and normalisation, not autograd. Every layer's activations are saved for a \
          backward pass that never comes, and the last batch's are still there while the next is computed.",
    spared: "Code under `no_grad`, `inference_mode` or `set_grad_enabled`, directly or through all its callers; \
             Lightning's evaluation hooks; frozen models; functions and models that take gradients, or give forces; and a single forward \
             pass in a test, a constructor or a file that does not train, unless a class detaches its result or carries it on. A decorator that cannot be read is taken to \
             turn gradients off.",
    patch: "Wraps the loop in `torch.no_grad()`. Safe when the loop calls the model itself, the model is built in the project \
            and has no attention layer of torch's (those switch kernels), nothing calls `autograd.grad`, and no \
            result leaves with its history.",
    bad: r#"
import torch

def accuracy(model, loader):
    model.eval()
    hits = 0
    for x, y in loader:
        hits += (model(x).argmax(1) == y).sum().item()
    return hits / len(loader.dataset)
"#,
    good: r#"
import torch

@torch.no_grad()
def accuracy(model, loader):
    model.eval()
    hits = 0
    for x, y in loader:
        hits += (model(x).argmax(1) == y).sum().item()
    return hits / len(loader.dataset)
"#,
};

pub(super) fn find(project: &Project) -> Vec<Finding<'_>> {
    let mut found: Vec<Finding> = Vec::new();
    for switch in project.calls(&["eval"]) {
        let Some(model) = switched_model(switch) else { continue };
        let (pass, block, is_direct) = match direct_pass(switch, model) {
            Some(pass) => (pass, block(pass, switch), true),
            None => match pass_in_helper(switch, model).or_else(|| pass_in_other_method(switch, model)) {
                Some((call, block)) => (call, block, false),
                None => continue,
            },
        };
        // One block has one cure, however many models it runs.
        if found.iter().all(|other| other.at != pass && !block.contains(other.at)) {
            let mut wasteful = finding(pass, block, model);
            // A helper may have other callers, and other work to do.
            wasteful.fix = wasteful.fix.map(|fix| Fix { safe: fix.safe && is_direct, ..fix });
            found.push(wasteful);
        }
    }
    for (pass, block, model) in project.step_loops().into_iter().filter_map(pass_in_inference) {
        if found.iter().all(|other| !block.contains(other.at) && !other.at.runs(pass)) {
            let mut wasteful = finding(pass, block, model);
            // Gradients may be on for the sake of a caller that is not in sight.
            wasteful.fix = wasteful.fix.map(|fix| Fix::unsure(fix.edits));
            found.push(wasteful);
        }
    }
    found
}

/// A pass through a model that was put in evaluation mode elsewhere, or came in it; its loop; and the model.
fn pass_in_inference(steps: Node<'_>) -> Option<(Node<'_>, Node<'_>, Node<'_>)> {
    let passes =
        steps.only_evaluates().then(|| steps.walk())?.filter(|it| it.is_forward_pass() && !is_in_test(*it));
    passes.filter_map(|pass| Some((pass, steps.statement(), pass.callee()?))).find(|&(pass, block, model)| {
        model.is_only_evaluated() && gives_graph(pass) && is_wasteful(pass, block, model)
    })
}

fn direct_pass<'a>(switch: Node<'a>, model: Node<'a>) -> Option<Node<'a>> {
    let calls = model.mentions().into_iter().filter_map(|read| read.under(Kind::Call, Role::Callee));
    let mut passes = calls.filter(|call| call.evaluation_switches().contains(&switch));
    passes.find(|pass| gives_graph(*pass) && is_wasteful(*pass, block(*pass, switch), model))
}

/// A call that a loop repeats after the switch, and that leads to a pass through the model; and that loop.
fn pass_in_helper<'a>(switch: Node<'a>, model: Node<'a>) -> Option<(Node<'a>, Node<'a>)> {
    let models = model.outermost().mentions();
    let is_model = |it: Node<'a>| it.outermost().identities().iter().any(|same| models.contains(same));
    let runs_model = |call: Node<'a>| match call.name() {
        "forward" => call.receiver().is_some_and(is_model),
        _ => call.callee().is_some_and(is_model),
    };
    let calls_in = |scope: Node<'a>| {
        let calls = scope.walk().filter(move |node| node.is(Kind::Call) && node.scope() == scope);
        calls.filter(|call| !call.ancestors().any(Node::turns_gradients_off))
    };
    let later = calls_in(switch.scope()).filter(|call| switch.precedes(*call) && !call.targets().is_empty());
    let mut firsts = later.filter(|call| call.evaluation_switches().contains(&switch)).chain(
        calls_in(switch.scope())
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
            calls_in(helper).map(|inner| (inner, in_loop(inner).or(repeated))).collect()
        });
        let wants_gradients = first.reach().into_iter().any(mentions_gradients) || first.trains();
        ways.into_iter().filter(|(pass, _)| runs_model(*pass) && !wants_gradients).find_map(
            |(pass, repeated)| {
                let (call, loop_node) = (repeated?, block(repeated?, switch));
                // What a helper returns is judged at the call, since its other callers may train on it.
                let stays =
                    |node: Node<'a>| keeps_history(node) && node.under(Kind::Return, Role::Value).is_none();
                let is_trained_on = pass.dependents(stays).iter().any(|node| node.is_backward());
                let is_wasted = !is_trained_on && gives_graph(pass) && is_wasteful(call, loop_node, model);
                (is_wasted && !first.gradients_are_off() && !pass.gradients_are_off())
                    .then_some((call, loop_node))
            },
        )
    })
}

/// A class that keeps its model in evaluation mode, and detaches what it gives, which with gradients off there would
/// have been no need to; or gives it to the next pass as a state.
fn pass_in_other_method<'a>(switch: Node<'a>, model: Node<'a>) -> Option<(Node<'a>, Node<'a>)> {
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

fn mentions_gradients(code: Node<'_>) -> bool {
    api::ABOUT_GRADIENTS.iter().any(|name| code.find(name).next().is_some())
}

fn keeps_history(node: Node<'_>) -> bool {
    !node.ends_history() || node.is_backward() || node.name() == "backward"
}

/// A forward pass in one of these statements whose graph no backward pass uses, `.eval()` or not.
pub fn among<'a>(statements: &[Node<'a>]) -> Option<Finding<'a>> {
    let simple = statements.iter().filter(|statement| statement.child(Role::Body).is_none());
    simple.flat_map(|statement| statement.walk()).filter(|node| node.is_forward_pass()).find_map(|pass| {
        let block =
            pass.loops().take_while(|loop_node| !loop_node.trains()).last().unwrap_or(pass).statement();
        let model = pass.callee()?;
        is_unneeded(pass, block, model).then(|| finding(pass, block, model))
    })
}

fn finding<'a>(pass: Node<'a>, block: Node<'a>, model: Node<'a>) -> Finding<'a> {
    Finding {
        at: pass,
        message: format!(
            "{} is in evaluation mode, but still saves its activations for a backward pass",
            model.quoted()
        ),
        label: "runs with gradients on",
        advice: "evaluate under `torch.no_grad()`; `.eval()` alone does not turn autograd off".into(),
        fix: fix(pass, block, model),
    }
}

/// Where several results are unpacked, one that is used must be known to have a graph.
fn gives_graph(pass: Node<'_>) -> bool {
    let targets = pass.under(Kind::Assign, Role::Value).and_then(|assignment| assignment.child(Role::Target));
    targets.filter(|targets| targets.is(Kind::Tuple)).is_none_or(|targets| {
        targets.children().any(|target| !target.reads().is_empty() && target.carries_graph())
    })
}

fn is_in_test(pass: Node<'_>) -> bool {
    let file = pass.file().path.rsplit(['/', '\\']).next().unwrap_or_default();
    file.starts_with("test_") || file.ends_with("_test.py") || pass.scope().name().starts_with("test_")
}

/// The variable of `model.eval()` or `model = Net().eval()`.
fn switched_model(switch: Node<'_>) -> Option<Node<'_>> {
    let statement = switch.statement();
    let mut model = if statement.is(Kind::Assign) { statement.children().next()? } else { switch };
    while model.is(Kind::Call) {
        model = model.receiver()?;
    }
    Some(model)
}

/// The outermost loop that repeats the pass but not the switch, or else the pass's statement.
fn block<'a>(pass: Node<'a>, switch: Node<'a>) -> Node<'a> {
    pass.loops().filter(|loop_node| !loop_node.contains(switch)).last().unwrap_or(pass).statement()
}

/// Without a run to show its size, a single pass is worth telling of only where it comes on top of training.
fn is_wasteful<'a>(pass: Node<'a>, block: Node<'a>, model: Node<'a>) -> bool {
    let is_beside_training = || {
        !is_in_test(pass)
            && pass.scope().name() != "__init__"
            && !pass.module().calls(&["backward"]).is_empty()
    };
    // A potential's forces are the gradient of its energy, which its model takes.
    let gives_forces = || {
        let uses = pass.dependents(keeps_history).into_iter().filter(|it| it.scope() == pass.scope());
        uses.flat_map(Node::walk)
            .any(|it| it.name().contains("forces") || it.is(Kind::Text) && it.name().ends_with("_grad"))
    };
    let is_other_framework =
        || !pass.uses_torch() && pass.module().walk().filter_map(Node::imported).any(api::is_other_framework);
    (pass.loops().any(|loop_node| block.contains(loop_node) && !loop_node.is_short_loop())
        || is_beside_training())
        && !gives_forces()
        && !is_other_framework()
        && is_unneeded(pass, block, model)
}

/// Whether this pass builds a graph that nothing uses.
fn is_unneeded<'a>(pass: Node<'a>, block: Node<'a>, model: Node<'a>) -> bool {
    let repeated = pass.loops().any(|loop_node| block.contains(loop_node));
    let differentiates = || {
        let uses = pass.dependents(keeps_history);
        mentions_gradients(block)
            || block.trains()
            || uses.iter().any(|node| node.is_backward() || node.is(Kind::Return) && !repeated)
    };
    let in_training = pass.function().is_some_and(|def| def.name() == "forward" || def.is_batch_hook());
    !in_training
        && !pass.gradients_are_off()
        && !model.may_be_frozen()
        && !differentiates()
        && !decides_about_gradients(pass)
}

/// Whether the model's own code turns gradients off, or takes one: a force as that of an energy, say.
fn decides_about_gradients(pass: Node<'_>) -> bool {
    let switches = |def: &Node| {
        def.turns_gradients_off()
            || def.all(Role::Body).any(|it| {
                it.turns_gradients_off() && it.onwards().all(|it| it.is(Kind::With) || it.is(Kind::Return))
            })
    };
    let takes_one = |code: &Node| code.calls(&["grad"]).into_iter().any(Node::is_backward);
    pass.targets().iter().any(switches) || pass.reach().iter().any(takes_one)
}

fn fix<'a>(pass: Node<'a>, block: Node<'a>, model: Node<'a>) -> Option<Fix> {
    // A generator that is suspended inside the block would leave gradients off for its caller.
    if block.walk().any(|node| node.is(Kind::Yield)) {
        return None;
    }
    let (torch, mut edits) = pass.importing("torch")?;
    edits.extend(block.nested_in(&format!("with {torch}.no_grad():"))?);
    let built_here = !model.classes().is_empty()
        || model.identities().iter().any(|node| node.is(Kind::Call) && node.comes_from(&["torch.nn"]));
    let leaves = pass
        .dependents(|node| !node.ends_history())
        .iter()
        .any(|node| node.is(Kind::Return) && node.scope() == pass.scope());
    Some(Fix {
        edits,
        safe: built_here
            && !leaves
            && pass.project.calls(&[api::FAST_PATH_LAYERS, &["grad"]].concat()).is_empty(),
    })
}
