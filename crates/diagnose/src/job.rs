//! Puts a job's diagnosis together: every process's findings, how it ended, and how much was seen.

use std::mem::discriminant;

use whyoom_blame::Program;
use whyoom_evidence::{Device, Origin, Phase, PhaseKind, Process, Run};

use crate::causes::host_full;
use crate::context::Context;
use crate::thresholds::FEWEST_STEPS;
use crate::{
    Chart, Diagnosis, Failure, Finding, How, Kill, Location, Loop, MemoryFigures, Note, Oom, Summary, causes,
    ending, memories, merge, snapshot, steps,
};

/// More would push the findings off the screen.
const MOST_NOTES_OF_A_KIND: usize = 4;
/// Charts are kept for this many memories; a thousand ranks' would only take up room.
const MOST_CHARTS: usize = 96;

/// Diagnoses one job: a run on one machine, or the runs of its several machines.
pub fn diagnose(runs: &[Run]) -> Diagnosis {
    if runs.iter().any(steps::is_uncounted) {
        let mut counted = runs.to_vec();
        counted.iter_mut().for_each(steps::count_steps);
        return diagnose(&counted);
    }
    let mut diagnosis = Diagnosis::default();
    runs.iter().for_each(|run| add_machine(run, &mut diagnosis));
    diagnosis.findings = merge::ranks(diagnosis.findings);
    diagnosis.notes.extend(merge::outliers(&diagnosis.memories));

    let lead = lead(runs);
    let Some(run) = lead.map(|(run, _)| run).or(runs.first()) else { return diagnosis };
    let process = lead.map(|(_, process)| process);
    (diagnosis.program, diagnosis.folder) = (run.job.program.clone(), run.job.folder.clone());
    (diagnosis.how, diagnosis.steps) = (ending::how(run, process), process.map(|process| process.steps));
    diagnosis.arguments = run.job.arguments.clone();
    diagnosis.running = runs.iter().any(|run| run.job.running);
    diagnosis.how = diagnosis.how.filter(|_| !diagnosis.running);
    diagnosis.seconds_per_step = process.and_then(seconds_per_step);
    // A job with no ending may still be running, and one that was interrupted has not failed.
    if run.job.ending.is_some() && diagnosis.how != Some(How::Stopped) {
        diagnosis.failure = Failure::of(run, diagnosis.how, diagnosis.steps.unwrap_or(0));
    }
    if let Some((run, kill)) = runs.iter().find_map(|run| Some((run, Kill::of(run)?))) {
        host_full::find(run, &mut diagnosis);
        diagnosis.notes.insert(0, Note::Killed(kill));
    }
    if let Some(process) = process {
        let program = Program::of(run);
        let cx = Context::new(run, process, &program);
        diagnosis.loops = loops(&cx);
        diagnosis.summary = summary(&diagnosis, process);
        if diagnosis.findings.is_empty() {
            diagnosis.notes.extend(crate::after_steps::note(&cx));
        }
        if run.job.attached {
            crate::attached::add_notes(&cx, &mut diagnosis);
        }
        if run.job.origin == Origin::Snapshot {
            snapshot::qualify(&cx, &mut diagnosis);
        }
    } else if let Some(gap) = diagnosis.blind_spot() {
        diagnosis.summary = Summary::Unseen(gap.clone());
    }
    diagnosis.room = crate::need::room(run, &diagnosis);
    tidy_notes(&mut diagnosis);
    diagnosis
}

/// The process that ran out of memory, or else the first of those that took the most steps.
fn lead(runs: &[Run]) -> Option<(&Run, &Process)> {
    let all = runs.iter().flat_map(|run| run.processes.iter().map(move |process| (run, process)));
    let mains = all.filter(|(_, process)| !process.worker);
    mains.rev().max_by_key(|(_, process)| (process.oom.is_some(), process.steps))
}

/// Over the later half of the run, which is past its warm-up.
fn seconds_per_step(process: &Process) -> Option<f64> {
    let (middle, last) = (process.host.get(process.host.len().checked_sub(1)? / 2)?, process.host.last()?);
    let steps = last.step.checked_sub(middle.step).filter(|&steps| steps > 0)?;
    Some((last.seconds - middle.seconds) / steps as f64).filter(|&seconds| seconds > 0.0)
}

fn add_machine(run: &Run, diagnosis: &mut Diagnosis) {
    let program = Program::of(run);
    let contexts: Vec<Context> =
        run.processes.iter().map(|process| Context::new(run, process, &program)).collect();
    let mut in_workers = Vec::new();
    for cx in &contexts {
        let results = causes::examine(cx);
        diagnosis
            .notes
            .extend(results.notes.into_iter().chain(cx.process.gaps.iter().cloned().map(Note::Gap)));
        let unseen = cx.process.censuses.iter().find_map(|census| census.unseen_device.clone());
        diagnosis.notes.extend(unseen.map(whyoom_evidence::Gap::OtherDevice).map(Note::Gap));
        if cx.process.worker {
            in_workers.extend(results.findings.into_iter().map(|finding| (finding, cx.process)));
            continue;
        }
        let is_drawn = diagnosis.memories.len() < MOST_CHARTS || !results.findings.is_empty();
        diagnosis.findings.extend(results.findings);
        diagnosis.memories.extend(devices(cx, is_drawn));
        diagnosis.oom = diagnosis.oom.take().or_else(|| out_of_memory(cx));
    }
    diagnosis.findings.extend(merge::workers(in_workers, &mut diagnosis.notes));
    diagnosis.memories.extend(memories::of_host(run, &contexts));
    diagnosis.notes.extend(run.damage.iter().chain(&run.job.gaps).cloned().map(Note::Gap));
    if let Some(simulation) = &run.job.simulation {
        diagnosis.simulated = true;
        diagnosis.notes.extend(simulation.remarks.iter().cloned().map(Note::SimulationRemark));
        let lines = simulation.value_lines.iter();
        let lines: Vec<_> =
            lines.map(|frame| Location::within(&run.job.folder, &frame.file, frame.line)).collect();
        diagnosis.notes.extend((!lines.is_empty()).then_some(Note::ValueLines(lines)));
        diagnosis.notes.extend(crate::guesses::notes(run.unlimited.as_deref().unwrap_or(run)));
    }
}

/// The figures of the devices that a process used, cards first.
fn devices(cx: &Context, is_drawn: bool) -> Vec<MemoryFigures> {
    // A launcher imports torch and does nothing with it.
    let is_idle = cx.process.steps == 0
        && cx.process.oom.is_none()
        && cx.run.processes.iter().any(|other| other.steps > 0);
    let all = cx.process.memories.iter().rev();
    let used = all.filter(|memory| !is_idle && (memory.device == Device::Cpu || memory.peak != Some(0)));
    let figures = used.map(|memory| memories::of_device(cx, memory));
    figures
        .map(|it| {
            if is_drawn {
                it
            } else {
                MemoryFigures { chart: Chart::default(), peak_stacks: Vec::new(), ..it }
            }
        })
        .collect()
}

fn loops(cx: &Context) -> Vec<Loop> {
    let counted = |phase: &Phase| Loop {
        kind: phase.kind,
        at: cx.frame_of(phase.stack).map(|frame| cx.location(frame)),
        steps: phase.steps,
        epochs: phase.passes,
    };
    cx.process.phases.iter().filter(|phase| phase.steps > 0).map(counted).collect()
}

fn out_of_memory(cx: &Context) -> Option<Oom> {
    let oom = cx.process.oom.as_ref()?;
    Some(Oom {
        memory: oom.device.into(),
        rank: cx.rank(),
        requested: Some(oom.requested),
        capacity: oom.capacity,
        free: oom.free,
        allocated: Some(oom.moment.bytes),
        reserved: oom.reserved,
        need: crate::oom::need(cx),
        at: cx.frame_of(oom.moment.stack).map(|frame| cx.location(frame)),
    })
}

/// A run is healthy only if every memory was seen, over enough real steps to have shown growth.
fn summary(diagnosis: &Diagnosis, lead: &Process) -> Summary {
    let only_set_up =
        diagnosis.how == Some(How::Exception) && diagnosis.loops.iter().all(|it| it.kind == PhaseKind::Plain);
    match diagnosis.blind_spot() {
        _ if !diagnosis.findings.is_empty() => Summary::Watched,
        Some(gap) => Summary::Unseen(gap.clone()),
        None if lead.steps == 0 || only_set_up => Summary::NoSteps,
        None if lead.steps < FEWEST_STEPS => Summary::TooFewSteps,
        None => Summary::Watched,
    }
}

/// Drops notes that repeat each other or a finding, and those of which there can be too many.
fn tidy_notes(diagnosis: &mut Diagnosis) {
    let holder = |note: &Note| note.subject().and_then(|subject| subject.holder.clone());
    let mut kept: Vec<Note> = Vec::new();
    for note in std::mem::take(&mut diagnosis.notes) {
        let repeats =
            |other: &Note| *other == note || (holder(&note).is_some() && holder(other) == holder(&note));
        let is_part_of = |finding: &Finding| matches!(&note, Note::SlowGrowth { subject, .. } if subject.at.is_some() && finding.blamed_at() == subject.at.as_ref());
        let is_one_too_many = (note.subject().is_some() || matches!(note, Note::StartupPeak { .. }))
            && kept.iter().filter(|other| discriminant(*other) == discriminant(&note)).count()
                >= MOST_NOTES_OF_A_KIND;
        if !(is_one_too_many || kept.iter().any(repeats) || diagnosis.findings.iter().any(is_part_of)) {
            kept.push(note);
        }
    }
    diagnosis.notes = kept;
}

#[cfg(test)]
mod tests {
    use whyoom_evidence::{Ending, Exception, Gap};

    use crate::fixtures::Recording;
    use crate::{FailureKind, Summary, Verdict};

    #[test]
    fn a_run_is_not_healthy_while_a_memory_went_unseen() {
        let with = |gaps: &[Gap]| {
            let mut recording = Recording::training(100);
            recording.process().gaps = gaps.into();
            recording.diagnosis()
        };
        assert_eq!(with(&[]).verdict(), Verdict::Healthy);
        assert_eq!(with(&[Gap::CensusSkipped { needed: 1 }]).verdict(), Verdict::Healthy);
        for gap in [Gap::CudaMallocAsync, Gap::Rocm, Gap::CudaNotHooked, Gap::RecorderFailed] {
            let diagnosis = with(std::slice::from_ref(&gap));
            assert_eq!(
                (diagnosis.verdict(), diagnosis.summary),
                (Verdict::Inconclusive, Summary::Unseen(gap))
            );
        }
    }

    #[test]
    fn processes_without_ranks_are_told_apart_by_their_ids() {
        let mut run = Recording::training(100).run;
        let pids = |run: &whyoom_evidence::Run| {
            Vec::from_iter(crate::diagnose(std::slice::from_ref(run)).memories.iter().filter_map(|it| it.pid))
        };
        run.processes[0].pid = 7;
        assert!(pids(&run).is_empty());
        run.processes.push(whyoom_evidence::Process { pid: 8, ..run.processes[0].clone() });
        assert_eq!(std::collections::BTreeSet::from_iter(pids(&run)), [7, 8].into());
    }

    #[test]
    fn a_recording_that_could_not_be_written_is_the_reason_for_seeing_nothing() {
        let (mut run, gap) = (Recording::training(0).run, Gap::NotWritten("No space left on device".into()));
        (run.processes, run.job.gaps) = (Vec::new(), vec![gap.clone()]);
        assert_eq!(crate::diagnose(&[run]).summary, Summary::Unseen(gap));
    }

    #[test]
    fn an_exception_is_a_failure_and_an_interruption_is_not() {
        let raising = |type_name: &str| {
            let mut recording = Recording::training(100);
            recording.run.job.ending = Some(Ending::Exit(1));
            recording.process().exception =
                Some(Exception { type_name: type_name.into(), ..Exception::default() });
            recording.diagnosis().failure.map(|failure| failure.kind)
        };
        assert_eq!(raising("KeyError"), Some(FailureKind::Raised { type_name: "KeyError".into(), at: None }));
        assert_eq!(raising("KeyboardInterrupt"), None);
    }
}
