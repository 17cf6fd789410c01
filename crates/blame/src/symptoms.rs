//! Causes that are known by what the run showed and what the source switches on, with no holder.

use whyoom_knowledge::api;
use whyoom_rules::Rule;
use whyoom_rules::rules::{
    autocast_around_loop, backward_create_graph, eval_with_grad, graph_kept, unscheduled_profiler,
};
use whyoom_source::{Edit, Kind, Node, Role};

use crate::advice::{Advice, Culprit};
use crate::seen::Seen;
use crate::shortlist::Shortlist;
use crate::{HiddenHolder, Symptom, batches, broadcast, library, uses};

pub(crate) fn hidden_holder<'a>(seen: &Seen<'a>) -> Option<(HiddenHolder, Culprit<'a>)> {
    let as_holder = |holder, culprit: Option<Culprit<'a>>| Some((holder, culprit?));
    as_holder(HiddenHolder::GradCycle, grad_cycle(seen))
        .or_else(|| as_holder(HiddenHolder::SavedTensorHooks, pack_hook(seen)))
        .or_else(|| as_holder(HiddenHolder::AutocastCache, autocast_cache(seen)))
}

/// Every `backward(create_graph=True)` that the steps run makes such a cycle.
pub(crate) fn grad_cycle<'a>(seen: &Seen<'a>) -> Option<Culprit<'a>> {
    let mut passes = backward_create_graph::passes(seen.project).into_iter();
    let pass = passes.find(|pass| seen.allocates_in(*pass) || seen.is_in_step(*pass))?;
    let culprit = Culprit::of_rule(backward_create_graph::finding(pass), Advice::UseAutogradGrad);
    Some(Culprit { edits: culprit.edits.or_else(|| drop_gradients_after(pass)), ..culprit })
}

/// A function that zeroes a model's gradients, makes them with a graph and returns what it wanted of them: it
/// can drop them as it ends, if nothing goes on to use them.
fn drop_gradients_after(pass: Node<'_>) -> Option<Vec<Edit>> {
    let function = pass.function().filter(|def| !def.results(Kind::Return).is_empty())?;
    let zeroing = function.calls(&["zero_grad"]).into_iter().find(|call| call.always_runs_before(pass))?;
    let is_use =
        |node: Node<'_>| node.is_call(&["step"]) || node.is(Kind::Attribute) && node.name() == "grad";
    let is_used_after = |call: Node<'_>| {
        let later = call.scope().walk().filter(|node| call.precedes(*node) && node.scope() == call.scope());
        let mut later = later.take_while(|node| !node.is_call(&["zero_grad"]));
        later.any(|node| {
            is_use(node) || node.targets().into_iter().flat_map(Node::reach).flat_map(Node::walk).any(is_use)
        })
    };
    let callers = function.callers();
    let is_done = function.walk().any(|node| is_use(node) && pass.precedes(node))
        && function.reach().iter().all(|code| code.calls(&["step"]).is_empty())
        && !callers.is_empty()
        && !callers.into_iter().flat_map(Node::call_chain).any(is_used_after);
    let line = format!("{}.zero_grad(set_to_none=True)", zeroing.receiver()?.text());
    function.all(Role::Body).last().filter(|_| is_done)?.finished_with(&line)
}

/// A pack hook that returns the very tensor that it is given, or an object with it, around the allocating line.
pub(crate) fn pack_hook<'a>(seen: &Seen<'a>) -> Option<Culprit<'a>> {
    let covers_allocation = |call: &Node<'a>| {
        let blocks = call.call_chain().into_iter().map(Node::statement).filter(|it| it.is(Kind::With));
        // Where the context is entered by hand, no block shows what it covers.
        let is_entered = || call.may_run() && !seen.project.calls(&["__enter__"]).is_empty();
        call.comes_from(&["torch"])
            && (blocks.into_iter().any(|block| seen.allocates_in(block)) || is_entered())
    };
    let calls = seen.project.calls_of(&["saved_tensors_hooks"]).into_iter().filter(covers_allocation);
    let hooks = calls.filter_map(|call| call.argument(0, "pack_hook")).flat_map(Node::functions);
    let is_given =
        |value: &Node| value.is(Kind::Name) && value.reaching().iter().any(|bound| bound.is(Kind::Param));
    let returned: Vec<_> = hooks
        .flat_map(|hook| hook.results(Kind::Return))
        .flat_map(graph_kept::items)
        .flat_map(|result| [vec![result], wrapped_in(result)].concat())
        .filter(is_given)
        .collect();
    let edits = returned.iter().map(|value| graph_kept::detached(*value)).collect();
    Some(Culprit::new(returned.first()?.statement(), Advice::DetachPacked, Some(edits)))
}

/// What this object of one of the program's own classes was made with.
fn wrapped_in(object: Node<'_>) -> Vec<Node<'_>> {
    let is_made = |it: &Node| it.callee().and_then(Node::definition).is_some_and(|it| it.is(Kind::Class));
    let made = object.identities().into_iter().filter(|it| it.scope() == object.scope()).filter(is_made);
    made.flat_map(Node::arguments).collect()
}

/// The same, where a census found the objects that it returns, which only autograd refers to.
pub(crate) fn packed_in<'a>(seen: &Seen<'a>, class: &str) -> Option<Culprit<'a>> {
    pack_hook(seen).filter(|culprit| !culprit.at.calls(&[class]).is_empty())
}

fn autocast_cache<'a>(seen: &Seen<'a>) -> Option<Culprit<'a>> {
    let spans = |block: Node<'a>, step: Node<'a>| block.runs(step) && !step.runs(block);
    let spans_steps = |block| match seen.step_loop {
        Some(step) => spans(block, step),
        None => seen.allocating.iter().flatten().any(|line| line.loops().any(|step| spans(block, step))),
    };
    let mut blocks = autocast_around_loop::caching_blocks(seen.project).into_iter();
    let (call, _) = blocks
        .find(|&(_, block)| spans_steps(block) && (seen.allocating.is_empty() || seen.allocates_in(block)))?;
    Some(Culprit::of_rule(autocast_around_loop::finding(call), Advice::DisableAutocastCache))
}

/// The symptom's stack is the one allocating stack of `seen`.
pub(crate) fn culprit<'a>(seen: &Seen<'a>, symptom: Symptom) -> Option<Culprit<'a>> {
    match symptom {
        Symptom::OpenFigures => library::open_figure(seen),
        Symptom::ClosedFigures => library::closed_figure(seen),
        Symptom::CudaInDataset => {
            let found = Shortlist::of(
                Rule::CudaInDataset.find(seen.project).into_iter().filter(|it| it.at.may_run()),
            )
            .prefer(|found| seen.allocates_in(found.at.scope()));
            Some(Culprit::of_rule(found.any()?, Advice::MoveBatchInLoop))
        }
        Symptom::Profiler => {
            let flagged = Rule::UnscheduledProfiler.find(seen.project);
            let call = Shortlist::of(unscheduled_profiler::profilers(seen.project))
                .prefer(|call| seen.step_loop.is_some_and(|step| call.statement().runs(step)))
                .prefer(|call| flagged.iter().any(|found| found.at == *call))
                .sole()?;
            Some(Culprit::of_rule(unscheduled_profiler::finding(call), Advice::ScheduleProfiler))
        }
        Symptom::EvaluationWithGrad => evaluation_with_grad(seen),
        Symptom::Peak(variables) => broadcast::culprit(seen, variables),
        Symptom::History { rare } => unused_history(seen, rare),
        Symptom::LargeBatch { usual, variables } => batches::culprit(seen, usual, variables),
    }
}

pub(crate) fn evaluation_with_grad<'a>(seen: &Seen<'a>) -> Option<Culprit<'a>> {
    let flagged = Rule::EvalWithGrad.find(seen.project).into_iter().find(|found| seen.allocates_in(found.at));
    let found = flagged.or_else(|| eval_with_grad::among(seen.allocating.first()?))?;
    Some(Culprit::of_rule(found, Advice::EvaluateWithoutGradients))
}

/// The outermost statement that the usual step does not run, and none of whose history a backward pass can use.
fn unused_history<'a>(seen: &Seen<'a>, rare: usize) -> Option<Culprit<'a>> {
    // What is put into a caller's container is out of sight from there on.
    let is_given = |container: Node<'a>| {
        let mut bases = container.identities().into_iter().chain([container]).map(|it| it.path().base);
        bases.any(|base| !base.is_self() && base.identities().iter().any(|it| it.is(Kind::Param)))
    };
    let is_unused = |statement: &&Node<'a>| {
        let code = || statement.reach().into_iter().flat_map(Node::walk);
        let is_needed = |node: Node<'a>| {
            let is_own = statement.contains(node);
            let outlives = |place: &Node| is_own || !is_private(*place);
            let mut places = node.stores().into_iter().map(|store| store.place.outermost()).filter(outlives);
            node.is_backward()
                || api::ABOUT_GRADIENTS.contains(&node.name())
                || is_own && matches!(node.kind(), Kind::Return | Kind::Yield)
                || node.stores().iter().any(|store| store.container().is_some_and(is_given))
                || places.any(|place| place.feeds_backward() || place.escapes() || place.is_handed_on())
        };
        // What a library's function is given may be trained on there.
        let hands_on = |node: Node<'a>| {
            node.is(Kind::Call)
                && node.targets().is_empty()
                && !node.is_call(&["print", "append"])
                && !node.comes_from(&["torch"])
                && node
                    .arguments()
                    .any(|it| !it.ends_history() && it.walk().any(|it| !it.targets().is_empty()))
        };
        statement.child(Role::Body).is_none() && !code().any(is_needed) && !statement.walk().any(hands_on)
    };
    let statement = *seen.allocating.first()?.iter().take(rare).rfind(is_unused)?;
    let edits = without_gradients(statement);
    (!statement.gradients_are_off()).then(|| Culprit::new(statement, Advice::ComputeWithoutGradients, edits))
}

/// Whether something is put into this attribute, whose container may be another object's too.
fn is_filled(attribute: Node<'_>) -> bool {
    attribute.mentions().iter().any(|it| it.under(Kind::Subscript, Role::Value).is_some() || uses::adds(*it))
}

/// Whether this is a function's variable, or a field of a record that it has just made. Those matter only through what
/// it returns or stores.
fn is_private(place: Node<'_>) -> bool {
    let base = place.path().base;
    // A method could train on what its object has, or hand that on.
    let is_record = |class: Node| {
        class.is(Kind::Class)
            && class
                .related_classes()
                .iter()
                .flat_map(|it| it.all(Role::Body))
                .all(|it| !it.is(Kind::Def) || it.name() == "__init__")
    };
    if base.is_self() {
        return place.class().is_some_and(is_record) && !is_filled(place);
    }
    let is_new = |it: Node| {
        it.scope() == place.scope() && it.callee().and_then(Node::definition).is_some_and(is_record)
    };
    let is_made_here = || base.bindings().iter().all(|it| it.given().is_some_and(|from| is_new(from.node)));
    base.is(Kind::Name) && base.owner() == place.scope() && (base == place || is_made_here())
}

pub(crate) fn without_gradients(statement: Node<'_>) -> Option<Vec<Edit>> {
    let (torch, edits) = statement.importing("torch").filter(|_| !statement.suspends())?;
    Some([edits, statement.nested_in(&format!("with {torch}.no_grad():"))?].concat())
}
