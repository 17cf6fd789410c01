use whyoom_knowledge::api::PYPLOT;
use whyoom_source::{Edit, Kind, Node, Project, Role};

use super::{Finding, Page};
use crate::Fix;

pub(super) const PAGE: Page = Page {
    id: "figure-not-closed",
    summary: "A pyplot figure is made again and again, and never closed.",
    why: "pyplot keeps every figure that it has made until `close` is called, with its canvas and the arrays it \
          shows. `savefig`, `clf` and `del` do not release it.",
    spared: "Figures that a `plt.close` may reach, or that are shown, numbered or given to TensorBoard's \
             `add_figure` or the like; one that is made only for want of the caller's axes or of an earlier one, or for a notebook to show; loops of at most 20 turns, or one pass over a test set that draws every so many batches; and programs that do not import PyTorch.",
    patch: "Closes the figure after its last use. Unsafe: a notebook no longer displays it.",
    bad: r#"
import matplotlib.pyplot as plt
import torch

def save(images: torch.Tensor):
    for number, image in enumerate(images):
        figure, axes = plt.subplots()
        axes.imshow(image)
        figure.savefig(f"{number}.png")
"#,
    good: r#"
import matplotlib.pyplot as plt
import torch

def save(images: torch.Tensor):
    for number, image in enumerate(images):
        figure, axes = plt.subplots()
        axes.imshow(image)
        figure.savefig(f"{number}.png")
        plt.close(figure)
"#,
};

pub(super) fn find(project: &Project) -> Vec<Finding<'_>> {
    let mut figures = figures(project);
    let made = figures.clone();
    let mut releases = project.calls(&["close", "show", "add_figure"]);
    releases.retain(|call| call.name() == "add_figure" || call.comes_from(PYPLOT));
    figures.retain(|call| {
        let long = |loop_node: Node| !loop_node.is_short_loop();
        let in_hook = |node: Node| {
            node.function().is_some_and(|def| {
                def.is_batch_hook() || def.name().ends_with("_epoch_end") || def.name() == "on_validation_end"
            })
        };
        let chain = call.call_chain();
        // A function that makes a figure and closes one is taken to close its own.
        let is_for_another = |release: &Node| {
            let scope = release.scope();
            scope.is(Kind::Def)
                && release.name() != "show"
                && release.arguments().all(|which| which.name() != "all")
                && made.iter().any(|other| other.scope() == scope)
                && chain.iter().all(|node| node.scope() != scope)
        };
        let names_another = |release: &Node| {
            let which = release.positional(0).filter(|it| it.is(Kind::Name) && release.name() == "close");
            let bindings = which.map(Node::reaching).unwrap_or_default();
            let is_another = |bound: &Node| {
                bound.given().is_some_and(|from| from.node != *call && made.contains(&from.node))
            };
            !bindings.is_empty()
                && bindings.iter().all(is_another)
                && call.conditions().eq(release.conditions())
        };
        // Nor does a function that the figure's makers never run, and that is given no figure.
        let is_out_of_reach = |release: &Node| {
            release.scope().is(Kind::Def)
                && release.arguments().next().is_none()
                && chain.iter().all(|node| !node.scope().runs(*release))
        };
        let repeats = || chain.iter().any(|&node| node.loops().any(long) || in_hook(node));
        (chain.iter().any(|node| node.uses_torch()) && repeats() || is_for_a_logger(*call))
            && !is_optional(*call)
            && !is_made_once(*call)
            && !is_shown_inline(*call)
            && !is_a_sample_of_one_pass(&chain)
            && !is_given_away(*call)
            && releases
                .iter()
                .all(|release| is_for_another(release) || names_another(release) || is_out_of_reach(release))
    });
    figures.into_iter().map(finding).collect()
}

/// Whether the only loop on the way to the figure goes once over a loader, trains nothing, and draws every so often.
fn is_a_sample_of_one_pass(chain: &[Node<'_>]) -> bool {
    let loops: Vec<_> = chain.iter().flat_map(|node| node.loops()).filter(|it| !it.is_short_loop()).collect();
    let skips = |each: Node| {
        chain.iter().flat_map(|node| node.conditions()).any(|test| each.contains(test) && test.is_periodic())
    };
    matches!(loops[..], [each] if !each.trains() && each.value().is_some_and(Node::is_loader) && skips(each))
}

/// `if not self.window:`, where the same branch sets that attribute.
fn is_made_once(call: Node<'_>) -> bool {
    let sets = |tested: Node| {
        let mut targets =
            call.statement().rest_of_block().flat_map(|it| it.all(Role::Target)).flat_map(Node::walk);
        tested.is_own_attribute() && targets.any(|it| it.text() == tested.text())
    };
    call.conditions().flat_map(Node::walk).any(sets)
}

/// A notebook shows and closes its figures when a cell ends.
fn is_shown_inline(call: Node<'_>) -> bool {
    call.module().text().contains("%matplotlib inline") && call.scope().calls(&["savefig"]).is_empty()
}

/// Whether the figure is made only for a caller that brings no axes of its own, or under an option that is off.
fn is_optional(call: Node<'_>) -> bool {
    let decides = |parameter: Node| {
        let is_given =
            || parameter.scope().callers().iter().any(|call| parameter.argument_in(*call).is_some());
        match parameter.value().map(Node::text) {
            Some("None") => ["ax", "fig"].iter().any(|word| parameter.name().contains(word)),
            Some("False") => !is_given(),
            _ => false,
        }
    };
    let choice = call.under(Kind::Choice, Role::Value).and_then(|it| it.child(Role::Test));
    let variables = call.conditions().chain(choice).flat_map(Node::walk).filter(|it| it.is(Kind::Name));
    variables.flat_map(Node::reaching).any(|it| it.is(Kind::Param) && decides(it))
}

/// Whether the figure is returned to code that closes it, or hands it to a logger's method for figures.
fn is_given_away(call: Node<'_>) -> bool {
    let takes = |taker: Node| {
        taker.name() == "close"
            || taker.name().contains("figure") && taker.targets().is_empty() && !taker.comes_from(PYPLOT)
    };
    call.dependents(|_| true).into_iter().filter_map(Node::passed_to).any(takes)
}

/// Whether a function that only others call turns this figure into pixels, as for a logger, and lets go of it.
fn is_for_a_logger(call: Node<'_>) -> bool {
    let def = call.scope();
    let figure = call.statement().all(Role::Target).flat_map(Node::walk).find(|it| it.is_written());
    let stays = |read: &Node| read.under(Kind::Attribute, Role::Value).is_some();
    def.is(Kind::Def)
        && def.callers().is_empty()
        && !def.calls(&["tostring_rgb", "tostring_argb", "buffer_rgba", "BytesIO"]).is_empty()
        && (call.uses_torch() || !def.calls(&["detach", "cpu"]).is_empty())
        && figure.is_none_or(|it| it.is(Kind::Name) && it.reads().iter().all(stays))
}

/// The calls that make a new figure each time.
pub fn figures(project: &Project) -> Vec<Node<'_>> {
    let mut calls = project.calls(&["figure", "subplots", "subplot_mosaic"]);
    let numbered = |call: &Node| {
        call.keyword("num").is_some() || call.name() == "figure" && call.positional(0).is_some()
    };
    calls.retain(|call| call.comes_from(PYPLOT) && !numbered(call));
    calls
}

pub fn finding(call: Node<'_>) -> Finding<'_> {
    Finding {
        at: call,
        message: "each figure made here stays in pyplot's registry, since nothing closes it".into(),
        label: "pyplot keeps this figure until it is closed",
        advice: "call `plt.close(figure)` once it is saved".into(),
        fix: closing(call, "").map(|edit| Fix::unsure(vec![edit])),
    }
}

/// Closes the figure after its last use, and `then` follows that.
pub fn closing(call: Node<'_>, then: &str) -> Option<Edit> {
    let (pyplot, statement) = (call.receiver()?.text(), call.statement());
    let variables: Vec<_> = statement
        .all(Role::Target)
        .flat_map(Node::walk)
        .filter(|node| node.is(Kind::Name) && node.is_written())
        .collect();
    let draws = |later: &Node| {
        later.walk().any(|node| {
            node.is(Kind::Name) && variables.iter().any(|v| v.name() == node.name())
                || node.is(Kind::Call) && node.comes_from(PYPLOT)
        })
    };
    let last = statement.rest_of_block().filter(draws).last()?;
    let figure = variables.first().map(|variable| variable.name()).filter(|name| *name != "_");
    let close = format!("{pyplot}.close({}){then}", figure.unwrap_or_default());
    if last.is(Kind::Return) { last.preceded_by(&close) } else { last.followed_by(&close) }
}
