use whyoom_source::{Edit, Kind, Node, Project, Role};

use super::{Finding, Page};
use crate::Fix;

pub(super) const PAGE: Page = Page {
    id: "state-not-detached",
    summary: "A recurrent state is carried from one training step to the next without being detached.",
    why: "The state's graph leads back through every earlier step. The second `backward()` raises, and \
          `retain_graph=True` silences that by keeping the activations of the whole stream.",
    spared: "State that is detached, replaced or made afresh in each step, and state carried over the time steps \
             of one sequence before a single `backward()`.",
    patch: "Detaches the state after the backward pass and drops `retain_graph`. Unsafe: gradients stop at the \
            start of the step, which is truncated backpropagation through time.",
    bad: r#"
import torch

def train(model: torch.nn.Module, chunks, hidden):
    for chunk in chunks:
        loss, hidden = model(chunk, hidden)
        loss.backward(retain_graph=True)
"#,
    good: r#"
import torch

def train(model: torch.nn.Module, chunks, hidden):
    for chunk in chunks:
        loss, hidden = model(chunk, hidden)
        loss.backward()
        hidden = hidden.detach()
"#,
};

pub(super) fn find(project: &Project) -> Vec<Finding<'_>> {
    let mut found: Vec<Finding> = Vec::new();
    for (store, loop_node) in project.stores_per_step() {
        let Some(state) = store.target().filter(|_| store.value.is(Kind::Call) && loop_node.trains()) else {
            continue;
        };
        let fed = store
            .value
            .arguments()
            .flat_map(super::graph_kept::items)
            .any(|input| input.text() == state.text());
        if !fed || found.iter().any(|other| other.at == store.site) || !store.value.is_forward_pass() {
            continue;
        }
        let mut uses = state
            .mentions()
            .into_iter()
            .chain(state.reads())
            // The module's owner may reset it from outside.
            .chain(
                project
                    .named(Kind::Attribute, state.name())
                    .filter(|it| state.is_own_attribute() && it.is_written() && !it.is_own_attribute()),
            )
            .filter(|other| !store.site.contains(*other) && loop_node.runs(*other));
        let handled = |other: Node| {
            other.is_written()
                || other
                    .statement()
                    .walk()
                    .any(|node| node.name().contains("detach") || node.name() == "data")
        };
        let inside =
            store.value.targets().iter().flat_map(|def| def.reach()).any(|def| def.text().contains("detach"));
        // An entry of an argument may be in a new object on every call.
        let base = state.path().base;
        let is_given = !base.is_self() && base.reaching().iter().any(|bound| bound.is(Kind::Param));
        let per_batch = !state.is(Kind::Name) && !is_given && store.outlives_turn_of(loop_node)
            || state.is(Kind::Name)
                && state.owner().contains(loop_node)
                && state.bindings().iter().any(|bound| !loop_node.contains(*bound));
        if per_batch
            && !loop_node.is_short_loop()
            && !inside
            && !uses.any(handled)
            && !store.site.gradients_are_off()
            && !state.feedback().is_empty()
        {
            found.push(finding(state, is_pair(state)));
        }
    }
    found
}

/// Whether the state is an LSTM's pair of tensors.
pub fn is_pair(state: Node<'_>) -> bool {
    let from_lstm = |node: &Node| {
        node.callee()
            .is_some_and(|layer| layer.identities().iter().any(|made| made.is_call(&["LSTM", "LSTMCell"])))
    };
    let unpacked = state.ancestors().take_while(|node| node.is(Kind::Tuple)).count() > 1;
    let starts = state.mentions().into_iter().filter_map(Node::given).any(|from| from.node.is(Kind::Tuple));
    starts
        || !unpacked
            && state.statement().value().is_some_and(|call| call.dependencies().iter().any(from_lstm))
}

/// Whether a backward pass of the step around this node is told to keep its graph.
pub fn retains_graph(node: Node<'_>) -> bool {
    let passes = node.step_loop().unwrap_or(node.module()).backward_passes();
    passes.iter().any(|call| call.keyword("retain_graph").is_some())
}

pub fn finding(state: Node<'_>, is_pair: bool) -> Finding<'_> {
    let also = if retains_graph(state) { ", and drop `retain_graph=True`" } else { "" };
    Finding {
        at: state.statement(),
        message: format!("{} carries its autograd history from each step into the next", state.quoted()),
        label: "carried into the next step here, with its history",
        advice: format!("detach {} between steps{also}", state.quoted()),
        fix: fix(state, is_pair),
    }
}

fn fix(state: Node<'_>, is_pair: bool) -> Option<Fix> {
    let site = state.statement();
    let detach = |part: Node| match part.text() {
        name if is_pair && part == state => format!("{name} = tuple(part.detach() for part in {name})"),
        name if is_differentiated(part) => format!("{name} = {name}.detach().requires_grad_()"),
        name => format!("{name} = {name}.detach()"),
    };
    let targets = site.all(Role::Target).flat_map(Node::walk).filter(|node| node.is_written());
    let carried = targets.filter(|target| *target == state || !target.feedback().is_empty());
    let lines = carried.map(detach).collect::<Vec<_>>().join("\n");
    let training = site.loops().find(|loop_node| loop_node.trains());
    // A sampler's loop may follow the training inside an epoch, with a state of its own.
    let only_samples = |inner: &Node| {
        let starts_afresh = |write: Node| write.precedes(*inner) && write.feedback().is_empty();
        training.is_some_and(|outer| {
            let passes = outer.backward_passes();
            let mut later = outer.walk().filter(|it| it.is(Kind::Call) && !it.precedes(*inner));
            state.is(Kind::Name)
                && state.bindings().into_iter().any(|it| outer.contains(it) && starts_afresh(it))
                && !passes.is_empty()
                && !later.any(|call| passes.iter().any(|pass| call.runs(*pass)))
        })
    };
    let loop_node = (site.loops().next().filter(only_samples).or(training))
        .or(site.loops().last().filter(|_| state.is(Kind::Name)));
    let edit = match loop_node {
        Some(loop_node) => {
            let passes = loop_node.backward_passes();
            let involved = |statement: &Node| {
                // A leaf that requires a gradient cannot be changed in place.
                let uses_leaf =
                    is_differentiated(state) && state.mentions().iter().any(|it| statement.contains(*it));
                statement.contains(site) || uses_leaf || passes.iter().any(|pass| statement.runs(*pass))
            };
            let last = loop_node.all(Role::Body).filter(involved).last()?;
            // Where `backward()` runs only now and then, the state must keep its history in between.
            let pass = passes.iter().rfind(|pass| {
                last.contains(**pass)
                    && site.precedes(**pass)
                    && pass.conditions().any(|test| loop_node.contains(test))
            });
            pass.map_or(last, |pass| pass.statement()).followed_by(&lines)?
        }
        None => after_last_use(state, &lines)?,
    };
    let mut edits = vec![edit];
    let step = loop_node.or(site.step_loop());
    if let [pass] = step.map(Node::backward_passes).unwrap_or_default()[..] {
        edits.extend(pass.without_keyword("retain_graph"));
    }
    Some(Fix::unsure(edits))
}

/// Whether the program asks for a gradient with respect to the state itself, as an attack does of its perturbation.
fn is_differentiated(state: Node<'_>) -> bool {
    state.reads().into_iter().any(|read| {
        let inputs = read.parent().filter(|it| matches!(it.kind(), Kind::List | Kind::Tuple)).unwrap_or(read);
        inputs
            .passed_to()
            .is_some_and(|call| call.name() == "grad" && call.argument(1, "inputs") == Some(inputs))
    })
}

/// Detaches an attribute or global once its function has finished with it.
fn after_last_use(state: Node<'_>, lines: &str) -> Option<Edit> {
    let function = state.function()?;
    let uses: Vec<_> = state.mentions().into_iter().filter(|mention| function.contains(*mention)).collect();
    let last = function
        .all(Role::Body)
        .filter(|statement| uses.iter().any(|used| statement.contains(*used)))
        .last()?;
    if !last.is(Kind::Return) {
        return last.followed_by(lines);
    }
    // The result is computed from the state, so the cut is made when the next call begins.
    let first =
        function.all(Role::Body).find(|statement| uses.iter().any(|used| statement.contains(*used)))?;
    first.preceded_by(&format!("if {} is not None:\n\t{}", state.text(), lines.replace('\n', "\n\t")))
}
