use whyoom_source::{Kind, Node, Project, Role};

use super::{Finding, Page};
use crate::Fix;

pub(super) const PAGE: Page = Page {
    id: "predictions-kept",
    summary: "Lightning's `predict` collects every batch's result, and the program drops the list.",
    why: "Unless it is told otherwise, `Trainer.predict` keeps all that `predict_step` returns until the last batch, to \
          return it. A program that writes its results as it goes then holds the whole data set's as well.",
    spared: "A result that is used, or shown by a notebook; a `predict_step` that returns nothing; a callback that gets \
             the results at the end; a strategy that spawns; and programs that neither write from a callback nor have a `predict_step`.",
    patch: "Passes `return_predictions=False`. Unsafe: a callback that is not in sight may read the list.",
    bad: r#"
import lightning as L

def export(model, loader, writer):
    trainer = L.Trainer(callbacks=[writer])
    trainer.predict(model, loader)
"#,
    good: r#"
import lightning as L

def export(model, loader, writer):
    trainer = L.Trainer(callbacks=[writer])
    trainer.predict(model, loader, return_predictions=False)
"#,
};

/// `return_predictions` comes after this many parameters.
const OPTION_POSITION: usize = 3;

pub(super) fn find(project: &Project) -> Vec<Finding<'_>> {
    let mut calls = project.calls(&["predict"]);
    calls.retain(|call| {
        call.under(Kind::Effect, Role::Value).is_some()
            && !call.file().is_cell()
            && call.argument(OPTION_POSITION, "return_predictions").is_none()
            && !call.unpacks_arguments()
            && call.receiver().is_some_and(is_lightning_trainer)
    });
    let steps: Vec<_> = project.named(Kind::Def, "predict_step").collect();
    let gives_nothing = |step: &Node| step.results(Kind::Return).iter().all(|it| it.text() == "None");
    let is_spared = || match steps.is_empty() {
        true => !project.mentions("callbacks"),
        false => steps.iter().all(gives_nothing),
    };
    if calls.is_empty() || is_spared() || are_taken_at_the_end(project) || spawns(project) {
        return Vec::new();
    }
    calls.into_iter().map(finding).collect()
}

fn are_taken_at_the_end(project: &Project) -> bool {
    // Lightning 1 gives them to this hook, as a last parameter.
    let takes_them = |hook: Node| {
        hook.all(Role::Parameter)
            .last()
            .is_some_and(|it| !["self", "pl_module", "module"].contains(&it.name()))
    };
    let mut intervals = project.named(Kind::Keyword, "write_interval").filter_map(Node::value);
    project.mentions("write_on_epoch_end")
        || project.mentions(".predictions")
        || project.named(Kind::Def, "on_predict_epoch_end").any(takes_them)
        || intervals.any(|it| it.name() != "batch")
}

/// With these strategies Lightning collects nothing.
fn spawns(project: &Project) -> bool {
    let mut strategies = project.named(Kind::Keyword, "strategy");
    strategies.any(|it| ["spawn", "fork", "notebook"].iter().any(|word| it.text().contains(word)))
}

fn is_lightning_trainer(object: Node<'_>) -> bool {
    let is_it =
        |class: Node| class.name() == "Trainer" && class.comes_from(&["lightning", "pytorch_lightning"]);
    let annotation = |it: Node<'_>| {
        let declared =
            it.child(Role::Annotation).or(it.assignment().and_then(|it| it.child(Role::Annotation)));
        declared.is_some_and(is_it)
    };
    object.identities().into_iter().any(|it| it.is(Kind::Call) && is_it(it) || annotation(it))
}

fn finding(call: Node<'_>) -> Finding<'_> {
    Finding {
        at: call,
        message: "`predict` keeps every batch's result to return it, and nothing takes that".into(),
        label: "all the results are collected here",
        advice: "pass `return_predictions=False`".into(),
        fix: call.with_keyword("return_predictions=False").map(|edit| Fix::unsure(vec![edit])),
    }
}
