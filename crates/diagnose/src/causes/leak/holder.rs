//! From what grows to a finding: the holder, what it holds, and the line that fills it.

use whyoom_blame::{Advice, Answer, Attempt, AttemptKind, Fault, HiddenHolder, Question, Symptom};
use whyoom_evidence::units::KIB;
use whyoom_evidence::{
    Bytes, Census, Ending, Frame, HolderPath, Holding, Link, Memory, Phase, PhaseKind, Root, Site, StackId,
    Step,
};
use whyoom_knowledge::frameworks::settings::Buffer;
use whyoom_knowledge::frameworks::usage::{self, calls};
use whyoom_knowledge::ownership;

use super::candidates::Candidate;
use super::{Kind, Leak, NoHolder, Owner, amend};
use crate::context::Context;
use crate::holders::{self, Holdings};
use crate::thresholds::{share, total};
use crate::{Basis, Blame, Contents, Finding, Holder, Items, MemoryId};

/// The stacks that the source is asked about; the smaller ones add nothing.
const MOST_STACKS: usize = 8;
/// As many as fit a line.
const MOST_ATTEMPTS: usize = 4;
/// A collection that has outlived this many passes of its loop is not about to be released.
const CERTAIN_PASSES: u32 = 3;
/// One line is named as allocating if it made this part of what was sampled.
const MAIN_LINE_SHARE: f64 = 0.4;
/// A last, smaller batch keeps a queue that nothing reads from gaining quite a block each step.
const UNREAD_SHARE: f64 = 0.9;
/// Python reuses up to a hundred or so floats, lists and dicts that another line allocated. So a sample of
/// objects is believed only where each step keeps this much.
const MORE_THAN_RECYCLED: Bytes = 16 * KIB;

/// The finding for tensors that grow.
pub(super) fn of_tensors(cx: &Context, memory: &Memory, candidate: &Candidate) -> Finding {
    let site = candidate.largest().site;
    let memory = if site.mapped { MemoryId::Host } else { memory.device.into() };
    let allocations: Vec<_> =
        candidate.sites.iter().take(MOST_STACKS).map(|part| cx.frames(part.site.stack)).collect();
    let step_loop = cx.step_loop(Some(site.phase));

    let main = candidate.holder.main();
    let may_be_hidden = !cx.censuses.is_empty() && (main.is_none() || candidate.holder.is_inside_autograd());
    let hidden = may_be_hidden.then(|| cx.program.hidden_holder(&allocations, &step_loop)).flatten();
    let mut finding = if let Some((holder, answer)) = hidden {
        let kind = if holder == HiddenHolder::AutocastCache { Kind::Retained } else { Kind::Cycle };
        let mut finding = cx.finding(Leak { kind, ..Leak::default() }, memory);
        finding.holder = Some(Holder::Hidden(holder));
        cx.adopt(&mut finding, answer);
        finding
    } else if let Some(main) = main {
        let has_it = |census: &&&Census| census.holdings.iter().any(|holding| std::ptr::eq(holding, main));
        let step = cx.censuses.iter().find(has_it).map(|census| census.step);
        held(cx, memory, &candidate.holder, step, &allocations, &step_loop)
    } else {
        let why = match cx.censuses.iter().all(|census| census.step < site.first_step) {
            _ if cx.is_snapshot() => NoHolder::Snapshot,
            _ if cx.process.stacks.is_workspace(site.stack) => NoHolder::Workspaces,
            true => NoHolder::NoCensus,
            false => NoHolder::NativeCode,
        };
        cx.finding(Leak { kind: Kind::NoHolder(why), ..Leak::default() }, memory)
    };
    if let Some(Advice::BoundQueue { queue }) = &finding.advice
        && gains_one_each_step(site)
    {
        (finding.advice, finding.patch) = (Some(Advice::QueueNotRead { queue: queue.clone() }), None);
    }
    finding.allocated_at = cx.line_of(site.stack);
    // A snapshot has only the line that allocates, which is rarely the line to change.
    if finding.blame.is_none() && !cx.is_snapshot() {
        finding.blame = cx.frame_of(site.stack).map(|frame| cx.blame_frame(frame));
    }
    add_loop(cx, &mut finding, cx.phase(site.phase), &step_loop);
    finding
}

/// Whether each step of the later half kept a whole block, so that a queue's reader may be taking none.
fn gains_one_each_step(site: &Site) -> bool {
    let gained =
        site.live.at(site.last_step).saturating_sub(site.live.at(site.first_step.midpoint(site.last_step)));
    share(gained, site.largest.saturating_mul(site.active_steps / 2)) >= UNREAD_SHARE
}

/// The finding for objects, arrays or autograd nodes of which `census` found more than an earlier one.
pub(crate) fn of_objects(cx: &Context, holdings: &Holdings, census: &Census) -> Finding {
    let step_loop = cx.step_loop(None);
    let stack = allocating_stack(cx, holdings, census);
    let allocations: Vec<_> = stack.map(|stack| cx.frames(stack)).into_iter().collect();
    let mut finding = held(cx, MemoryId::Host, holdings, Some(census.step), &allocations, &step_loop);
    let made_at = stack.and_then(|stack| cx.frame_of(stack));
    finding.allocated_at = made_at.map(|frame| cx.line(frame));
    finding.blame = finding.blame.or(made_at.map(|frame| cx.blame_frame(frame)));
    if holds_figures(holdings) {
        amend(&mut finding, |leak| (leak.kind, leak.owner) = (Kind::Retained, None));
        (finding.holder, finding.contents, finding.advice) = (Some(Holder::OpenFigures), None, None);
        if let Some(answer) = cx.program.by_symptom(Symptom::OpenFigures, &step_loop) {
            adopt(cx, &mut finding, holdings, answer);
        }
    }
    amend(&mut finding, |leak| leak.only_nodes = leak.kind == Kind::Graph);
    add_loop(cx, &mut finding, cx.main_phase().map(|index| &cx.process.phases[index]), &step_loop);
    finding
}

/// Takes over an answer, which is observed if any part of the holder grew while its line ran. Where the line
/// only sets up a library's container, the one that filled it is kept too.
fn adopt(cx: &Context, finding: &mut Finding, holdings: &Holdings, mut answer: Answer) {
    let rival = answer.holder.clone().map(HolderPath::into_history);
    let paths: Vec<_> = holdings.0.iter().map(|(holding, _)| &holding.path).chain(&rival).collect();
    if holders::grew_at(cx, &paths, &answer.blame) {
        answer.basis = whyoom_blame::Basis::Observed;
    }
    let stack = holders::observed_store(cx, holdings);
    let is_set_up = match answer.advice {
        Advice::RemoveFunctionCache { .. } | Advice::UncacheProperty { .. } => true,
        // One line may both make an iterator and read it.
        Advice::RestartLoader | Advice::ReadTeeTogether => answer.basis == whyoom_blame::Basis::Inferred,
        _ => false,
    };
    let grew_at = stack.iter().find(|frame| frame.user).filter(|_| is_set_up);
    amend(finding, |leak| leak.grew_at = grew_at.map(|frame| cx.line(frame)));
    cx.adopt(finding, answer);
}

/// A stack of the line that made most of a holder's arrays, images or objects, if one line did.
fn allocating_stack(cx: &Context, holdings: &Holdings, census: &Census) -> Option<StackId> {
    let main = holdings.main()?;
    if main.object_bytes > main.array_bytes && main.object_bytes / census.step.max(1) < MORE_THAN_RECYCLED {
        return None;
    }
    let samples = || holdings.0.iter().flat_map(|(holding, _)| &holding.sampled);
    let largest = samples().max_by_key(|sample| sample.bytes)?.stack;
    let of_line = samples().filter(|sample| cx.frame_of(sample.stack) == cx.frame_of(largest));
    let (its, all) = (total(of_line.map(|sample| sample.bytes)), total(samples().map(|sample| sample.bytes)));
    (share(its, all) >= MAIN_LINE_SHARE).then_some(largest)
}

pub(crate) fn holds_figures(holdings: &Holdings) -> bool {
    holdings.0.iter().any(|(holding, _)| usage::is_open_figure(holding))
}

/// The finding for a holder that the census of `step` found.
fn held(
    cx: &Context,
    memory: MemoryId,
    holdings: &Holdings,
    step: Option<Step>,
    allocations: &[Vec<Frame>],
    step_loop: &[Frame],
) -> Finding {
    let (fault, main) = (holdings.fault(), holdings.main());
    let kind = match fault {
        Fault::Graph | Fault::LeftoverGraph | Fault::FinishedLoss => Kind::Graph,
        Fault::View | Fault::LeftoverView => Kind::View,
        Fault::Cycle => Kind::Cycle,
        Fault::Retained
        | Fault::Stale
        | Fault::Intermediate
        | Fault::Leftover
        | Fault::FinishedInHandler
        | Fault::UsedEarly => Kind::Retained,
    };
    let Some(main) = main else { return cx.finding(Leak { kind, ..Leak::default() }, memory) };
    if let Root::Unnamed { type_name } = &main.path.root
        && let Some(answer) =
            cx.program.packer_of(type_name, allocations).or_else(|| cx.program.node_hook(&main.path))
    {
        let mut finding = cx.finding(Leak { kind: Kind::Cycle, ..Leak::default() }, memory);
        finding.holder = Some(holders::told(&main.path, &main.types));
        cx.adopt(&mut finding, answer);
        return finding;
    }
    let library = library(cx, main);
    let buffer = library.and_then(|library| Buffer::of(library, &main.path));
    let leak =
        Leak { kind, library: library.map(str::to_owned), buffer, owner: owner(main), ..Leak::default() };
    let mut finding = cx.finding(leak, memory);
    let stored_at = &holders::observed_store(cx, holdings);
    let question = Question { stored_at, ..holders::question(main, fault, allocations, step_loop) };
    let siblings = &if fault == Fault::View { holdings.views_like(main) } else { Vec::new() };
    let answer = cx.program.culprit(&Question { siblings, ..question });
    // The store stands even if the source cannot be read, or makes nothing of it.
    let store = stored_at.iter().find(|frame| frame.user).or(stored_at.first());
    finding.blame = store.map(|frame| Blame { line: cx.line(frame), basis: Basis::Observed });
    let path = answer.as_ref().and_then(|answer| answer.holder.as_ref()).unwrap_or(&main.path);
    // The types are those of the run's own path.
    let types = if path.links.len() == main.path.links.len() { &main.types[..] } else { &[] };
    finding.holder = Some(holders::told(path, types));
    finding.contents = match main.counts.last() {
        Some(&count) if kind == Kind::View && !holders::is_history(main) => {
            Some(Contents { items: Items::Views(main.example.clone()), count, step })
        }
        _ => holders::contents(main).map(|contents| Contents { step, ..contents }),
    };
    answer.into_iter().for_each(|answer| adopt(cx, &mut finding, holdings, answer));
    finding
}

fn owner(holding: &Holding) -> Option<Owner> {
    let way = holding.path.links.get(..holders::collector(holding))?;
    let in_item = way.windows(3).enumerate().rev().find_map(|(index, pair)| match pair {
        // A census keeps one type for each place, which need not be the right one among several items.
        [Link::Item | Link::Index(_), Link::Attribute(attribute), Link::Item]
            if holding.counts.get(index + 1) == Some(&1) =>
        {
            Some(Owner::Instance {
                class: holding.types.get(index + 1)?.clone(),
                attribute: attribute.clone(),
            })
        }
        _ => None,
    });
    let last_attribute = way.iter().rposition(|link| matches!(link, Link::Attribute(_)));
    let of_class =
        last_attribute.and_then(|index| holding.types.get(index)).is_some_and(|name| usage::is_class(name));
    if of_class { Some(Owner::Class) } else { in_item }
}

/// The library whose container this is. A program may also hang one of its own on a library's object.
fn library<'a>(cx: &Context, holding: &'a Holding) -> Option<&'a str> {
    let of_root = match &holding.path.root {
        Root::Global { file, .. } | Root::Local { file, .. } => ownership::package(file),
        _ => None,
    };
    let library = holding.library.as_deref().or(of_root).filter(|name| *name != usage::TORCH);
    let links = holding.path.links[..holders::collector(holding)].to_vec();
    let container = HolderPath { root: holding.path.root.clone(), links };
    library.filter(|_| cx.program.created_at(&holding.path).is_none() && !cx.program.declares(&container))
}

/// Adds what the loop tries in vain, and what its unseen passes might have changed.
fn add_loop(cx: &Context, finding: &mut Finding, phase: Option<&Phase>, step_loop: &[Frame]) {
    let passes = phase.map_or(0, |phase| phase.passes);
    let evaluates = phase.is_some_and(|phase| phase.kind == PhaseKind::Evaluation);
    // A run that was stopped stands for a longer one.
    if let Some(Advice::ClearEachEpoch { container, summary }) = &finding.advice
        && passes == 1
        && cx.run.job.ending != Some(Ending::Stopped)
        && cx.program.is_outside_steps(summary, step_loop)
    {
        (finding.advice, finding.patch) =
            (Some(Advice::KeepLessInEpoch { container: container.clone() }), None);
    }
    let mut certain = true;
    amend(finding, |leak| {
        let kind = leak.kind;
        let is_futile = |attempt: &Attempt| match kind {
            Kind::Cycle => attempt.kind != AttemptKind::Collect,
            Kind::NoHolder(_) => false,
            _ => true,
        };
        let attempts = cx.program.futile_attempts(step_loop).into_iter();
        leak.futile = attempts.filter(is_futile).take(MOST_ATTEMPTS).collect();
        leak.loop_unfinished =
            kind == Kind::Retained && passes <= 1 && cx.run.job.ending != Some(Ending::Exit(0));
        // Such a history is not needed at all, or is for a backward pass after the loop.
        leak.no_backward_seen = kind == Kind::Graph
            && evaluates
            && !leak.only_nodes
            && !cx.program.calls(&[calls::BACKWARD]).is_empty();
        certain = if kind == Kind::Retained {
            passes >= CERTAIN_PASSES
        } else {
            !leak.no_backward_seen || passes > 1
        };
    });
    finding.certain = certain;
}
