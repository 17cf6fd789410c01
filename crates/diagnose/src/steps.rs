//! Decides which loops' turns are steps, and renumbers a process's samples from ticks to those steps.

use whyoom_evidence::{Memory, Phase, Process, Run, Span, Step, TallStep, Track};
use whyoom_steps::{Choice, StepLoop, choose};

/// Fills in `steps` and `phases` from the loops' counters, which are used up. A process without them,
/// as of format 1 or from a snapshot, has its steps already.
pub fn count_steps(run: &mut Run) {
    run.processes.iter_mut().filter(|process| !process.loops.is_empty()).for_each(count);
    run.unlimited.iter_mut().for_each(|unlimited| count_steps(unlimited));
}

/// Whether [`count_steps`] has anything left to do.
pub(crate) fn is_uncounted(run: &Run) -> bool {
    run.processes.iter().any(|process| !process.loops.is_empty())
        || run.unlimited.as_deref().is_some_and(is_uncounted)
}

fn count(process: &mut Process) {
    let (loops, waypoints) = (std::mem::take(&mut process.loops), std::mem::take(&mut process.waypoints));
    let mut choice = choose(&loops);
    choice.0.retain(|each| each.steps(|id| &loops[id.0].counts) > 0);

    let steps = choice.steps(|id| &loops[id.0].counts);
    let at_waypoint = |tick| (tick, choice.steps(|id| loops[id.0].counts_at(tick)));
    let scale = Scale::new(waypoints.iter().copied().map(at_waypoint), (process.steps, steps));

    let phase = |each: &StepLoop| {
        let (facts, own) = (&loops[each.id.0], each.steps(|id| &loops[id.0].counts));
        // Its first turns may have gone by before they were known to be steps.
        let had_begun =
            |tick: &Step| *tick < facts.ticks.0 && each.steps(|id| loops[id.0].counts_at(*tick)) > 0;
        let first_step = if waypoints.first().is_some_and(had_begun) { 1 } else { scale.step(facts.ticks.0) };
        let last_step = scale.step(facts.ticks.1).clamp(own.min(steps), steps);
        Phase {
            kind: each.kind,
            stack: facts.stack,
            steps: own,
            passes: facts.counts.passes.try_into().unwrap_or(u32::MAX),
            first_step: first_step.clamp(1, last_step.saturating_sub(own).saturating_add(1)),
            last_step,
        }
    };
    choice.0.sort_by_cached_key(|each| phase(each).first_step);
    (process.steps, process.phases) = (steps, choice.0.iter().map(phase).collect());

    // A sample from a loop that proved to be part of a step belongs to that step.
    let phase_of = |index: u32| {
        let parent =
            |&index: &usize| loops.get(index)?.parent.map(|parent| parent as usize).filter(|&p| p < index);
        let mut chain = std::iter::successors(Some(index as usize), parent);
        chain.find_map(|index| choice.0.iter().position(|each| each.id.0 == index)).unwrap_or(0) as u32
    };
    for memory in &mut process.memories {
        renumber(memory, &scale, &phase_of, &choice);
    }
    process.oom.iter_mut().for_each(|oom| scale.apply([&mut oom.moment.step]));
    scale.apply(process.host.iter_mut().map(|sample| &mut sample.step));
    scale.apply(process.censuses.iter_mut().map(|census| &mut census.step));
}

/// The step of each tick.
struct Scale(Vec<(Step, Step)>);

impl Scale {
    fn new(waypoints: impl Iterator<Item = (Step, Step)>, end: (Step, Step)) -> Scale {
        let mut points = vec![(0, 0)];
        // A step with validation inside it is counted a little before it gets its tick.
        let snap = |(tick, step): (Step, Step)| {
            (tick, if end.0 == end.1 && step.abs_diff(tick) == 1 { tick } else { step })
        };
        for (tick, step) in waypoints.map(snap).chain([end]) {
            let last = points[points.len() - 1];
            if tick > last.0 && tick <= end.0 {
                points.push((tick, step.min(end.1).max(last.1)));
            }
        }
        Scale(points)
    }

    fn step(&self, tick: Step) -> Step {
        let later = self.0.partition_point(|point| point.0 < tick);
        let (from, first) = self.0[later.saturating_sub(1)];
        let Some(&(to, last)) = self.0.get(later).filter(|_| tick > 0) else {
            return first.saturating_add(tick - from);
        };
        first + (u128::from(tick - from) * u128::from(last - first)).div_ceil(u128::from(to - from)) as Step
    }

    fn apply<'a>(&self, ticks: impl IntoIterator<Item = &'a mut Step>) {
        ticks.into_iter().for_each(|tick| *tick = self.step(*tick));
    }
}

fn renumber(memory: &mut Memory, scale: &Scale, phase_of: &dyn Fn(u32) -> u32, choice: &Choice) {
    for span in &mut memory.timeline {
        (span.step, span.phase) = (scale.step(span.step), phase_of(span.phase));
    }
    memory.timeline.retain(|span| span.step > 0);
    merge(
        &mut memory.timeline,
        |span| span.step,
        |earlier, later| Span { peak: earlier.peak.max(later.peak), ..later },
    );
    for tall in &mut memory.tall_steps {
        (tall.step, tall.phase) = (scale.step(tall.step), phase_of(tall.phase));
    }
    let whole = |earlier: TallStep, later: TallStep| TallStep {
        peak: earlier.peak.max(later.peak),
        workspaces: if earlier.peak >= later.peak { earlier } else { later }.workspaces,
        after: later.after,
        ..earlier
    };
    merge(&mut memory.tall_steps, |tall| tall.step, whole);
    scale.apply(memory.summit.iter_mut().map(|summit| &mut summit.step));
    scale.apply(memory.profile.iter_mut().map(|profile| &mut profile.step));
    scale.apply(memory.trials.iter_mut().flat_map(|trial| [&mut trial.steps.0, &mut trial.steps.1]));
    scale.apply(memory.outside.iter_mut().map(|sample| &mut sample.0));
    merge(&mut memory.outside, |sample| sample.0, |_, later| later);
    let rises = std::mem::take(&mut memory.usual_rise);
    memory.usual_rise = choice.0.iter().map(|each| rises.get(each.id.0).copied().unwrap_or(0)).collect();
    for site in &mut memory.sites {
        scale.apply([&mut site.first_step, &mut site.last_step, &mut site.largest_step]);
        site.active_steps =
            site.active_steps.min(site.last_step.saturating_sub(site.first_step).saturating_add(1));
        site.phase = phase_of(site.phase);
        let Track { points, .. } = &mut site.live;
        scale.apply(points.iter_mut().map(|point| &mut point.step));
        // What a step held part of the way through is not what it kept.
        merge(points, |point| point.step, |_, later| later);
    }
}

/// Joins neighbours that have come to be in the same step.
fn merge<T: Copy>(items: &mut Vec<T>, step: impl Fn(&T) -> Step, join: impl Fn(T, T) -> T) {
    items.dedup_by(|later, earlier| {
        let same = step(later) == step(earlier);
        if same {
            *earlier = join(*earlier, *later);
        }
        same
    });
}

#[cfg(test)]
mod tests {
    use whyoom_evidence::{Counts, Loop, LoopTrait, PhaseKind, Site};

    use super::*;

    #[test]
    fn ticks_within_a_step_become_that_step() {
        // Ten batches of validation, and then a first step whose 30 tokens were ticks of their own.
        let user = |parent, counts, ticks, earlier| Loop {
            parent,
            counts,
            ticks,
            earlier,
            traits: vec![LoopTrait::User],
            ..Loop::default()
        };
        let counts = |passes, turns, forward, backward| Counts {
            passes,
            turns,
            whole: turns,
            forward,
            backward,
            ..Counts::default()
        };
        let loops = vec![
            user(None, counts(1, 10, 10, 0), (1, 10), vec![]),
            user(
                None,
                counts(1, 20, 0, 20),
                (41, 60),
                vec![(10, Counts::default()), (41, counts(1, 1, 0, 1))],
            ),
            user(Some(1), counts(20, 600, 600, 0), (11, 40), vec![]),
        ];
        let live = (1..=60).map(|tick| (tick, tick * 100)).collect();
        let memory = Memory { sites: vec![Site { live, phase: 2, ..Site::default() }], ..Memory::default() };
        let process = Process {
            steps: 60,
            loops,
            waypoints: vec![10, 41],
            memories: vec![memory],
            ..Process::default()
        };
        let mut run = Run { processes: vec![process], ..Run::default() };
        count_steps(&mut run);

        let process = &run.processes[0];
        let phases: Vec<_> = process.phases.iter().map(|it| (it.kind, it.first_step, it.last_step)).collect();
        assert_eq!(phases, [(PhaseKind::Evaluation, 1, 10), (PhaseKind::Training, 11, 30)]);
        let site = &process.memories[0].sites[0];
        assert_eq!(([10, 11, 30].map(|step| site.live.at(step)), site.phase), ([1000, 4100, 6000], 1));
        let counted = run.clone();
        count_steps(&mut run);
        assert_eq!(run, counted);
    }
}
