mod need;
mod passes;
mod patch;
mod shared_loop;

use whyoom_source::{Kind, Node, Project, Role};

use self::need::{is_unneeded, keeps_history};
use self::passes::{
    block, direct_passes, pass_in_evaluation, pass_in_helper, pass_in_inference, pass_in_other_method,
    pass_over_held_out_data, switched_model,
};
use self::patch::fix;
use super::{Finding, Page};
use crate::Fix;

pub(super) const PAGE: Page = Page {
    id: "eval-with-grad",
    summary: "A model is evaluated with gradients still on, after `.eval()`, `.train(False)` or `from_pretrained`, in a function or over a loader named for it, or in a loop that also trains.",
    why: "`.eval()` changes dropout and normalisation, not autograd. Every layer's activations are saved for a \
          backward pass that never comes, and the last batch's are still there while the next is computed. \
          `volatile=True` has had no effect since PyTorch 0.4.",
    spared: "Code under `no_grad`, `inference_mode` or `set_grad_enabled`, directly or through all its callers; \
             Lightning's evaluation hooks; frozen models; functions and models that take gradients, or give forces; and a single forward \
             pass in a test, a constructor or a file that does not train, unless a class detaches its result or carries it on. A decorator that cannot be read is taken to \
             turn gradients off.",
    patch: "Wraps the loop in `torch.no_grad()`, or only the pass where the loop also computes a loss to train on; a loop for both modes gets `set_grad_enabled`, never as a safe patch. \
            Safe when the loop calls a model that is built in the project, and nothing that cannot be followed; no \
            result leaves with its history; and the program has no hooks, no `autograd.grad`, no LSTM or attention \
            layer of torch's (those switch kernels), and no module, cache or pruning that keeps what it computes, and no module that asks about gradients.",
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
    for switch in project.calls(&["eval", "train"]).into_iter().filter(|it| it.switches_to_evaluation()) {
        let Some(model) = switched_model(switch) else { continue };
        let mut passes: Vec<_> =
            direct_passes(switch, model).into_iter().map(|it| (it, block(it, switch))).collect();
        if passes.is_empty() {
            passes.extend(pass_in_helper(switch, model).or_else(|| pass_in_other_method(switch, model)));
        }
        for (pass, block) in passes {
            // One block has one cure, however many models it runs.
            if found.iter().all(|other| other.at != pass && !block.contains(other.at)) {
                let mut wasteful = finding(pass, block, model);
                // A helper or a method may have other callers, and other work to do.
                let is_direct = pass.scope() == switch.scope()
                    && pass.callee().is_some_and(|it| it.text() == model.text());
                wasteful.fix = wasteful.fix.map(|fix| Fix { safe: fix.safe && is_direct, ..fix });
                found.push(wasteful);
            }
        }
    }
    let elsewhere = |steps| {
        pass_in_inference(steps)
            .or_else(|| pass_in_evaluation(steps))
            .or_else(|| pass_over_held_out_data(steps))
    };
    for (pass, block, model) in project.step_loops().into_iter().filter_map(elsewhere) {
        if found.iter().all(|other| !block.contains(other.at) && !other.at.runs(pass)) {
            let mut wasteful = finding(pass, block, model);
            if !model.is_only_evaluated() {
                wasteful.message = format!(
                    "{} is only evaluated here, but still saves its activations for a backward pass",
                    model.quoted()
                );
            }
            // Gradients may be on for the sake of a caller that is not in sight.
            wasteful.fix = wasteful.fix.map(|fix| Fix::unsure(fix.edits));
            found.push(wasteful);
        }
    }
    for shared in project.step_loops().into_iter().filter_map(shared_loop::finding) {
        if found.iter().all(|other| other.at != shared.at) {
            found.push(shared);
        }
    }
    found
}

/// A forward pass in one of these statements whose graph no backward pass uses, `.eval()` or not.
pub fn among<'a>(statements: &[Node<'a>]) -> Option<Finding<'a>> {
    let simple = statements.iter().filter(|statement| statement.child(Role::Body).is_none());
    simple.flat_map(|statement| statement.walk()).filter(|node| node.is_forward_pass()).find_map(|pass| {
        let block =
            pass.loops().take_while(|loop_node| !loop_node.trains()).last().unwrap_or(pass).statement();
        let model = pass.callee()?;
        // An object's table of loss terms may go by another name where it is backpropagated.
        let is_put_by = || {
            let mut uses =
                pass.dependents(keeps_history).into_iter().filter(|it| it.statement() == pass.statement());
            pass.evaluation_switches().is_empty()
                && uses.any(|it| it.is_written() && it.outermost().is(Kind::Attribute))
        };
        (is_unneeded(pass, block, model) && !is_put_by()).then(|| finding(pass, block, model))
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
