use whyoom_evidence::{Device, HostLimit};

use super::*;
use crate::Verdict;
use crate::fixtures::Recording;

/// Malloc's free space and its blocks in use grow by so many MiB in each step.
fn heap(steps: Step, free: u64, used: u64) -> Recording {
    let mut recording = Recording::training(steps);
    let sample = |step: Step| HostSample {
        step,
        anonymous: (300 + (free + used) * step) << 20,
        malloc_used: (100 + used * step) << 20,
        malloc_free: (free * step) << 20,
        ..HostSample::default()
    };
    recording.process().host = (0..steps).map(sample).collect();
    recording
}

fn causes(recording: Recording) -> Vec<Cause> {
    recording.diagnosis().findings.iter().map(Finding::cause).collect()
}

#[test]
fn holes_are_no_fragmentation_in_the_first_steps_unless_they_are_vast() {
    let found = [(10, 12), (60, 2), (10, 200)].map(|(steps, free)| causes(heap(steps, free, 0)));
    assert_eq!(found, [vec![], vec![Cause::Fragmentation], vec![Cause::Fragmentation]]);
}

#[test]
fn a_tensor_that_is_made_ever_larger_counts_as_what_a_step_uses() {
    let mut recording = heap(90, 1, 0);
    assert_eq!(causes(recording.clone()), [Cause::Fragmentation]);
    recording.memory().device = Device::Cpu;
    recording.site(2, |step| step / 3).largest = 30 << 20;
    assert_eq!(causes(recording), []);
}

#[test]
fn new_kernels_are_blamed_only_if_mallocs_blocks_grow_too() {
    let with_kernels = |used| {
        let mut recording = heap(30, 8, used);
        let census = |step| Census { step, generated_code: step << 20, ..Census::default() };
        recording.process().censuses = vec![census(2), census(28)];
        causes(recording)
    };
    assert_eq!([0, 2].map(with_kernels), [vec![], vec![Cause::Native]]);
}

/// The first finding's cause and rate, if one list has all the blocks in use.
fn with_holder(steps: Step, free: u64, used: u64) -> (Cause, Option<Bytes>) {
    held(heap(steps, free, used), used)
}

fn with_census(mut recording: Recording, used: u64) -> Recording {
    recording.site(2, |_| 0);
    let holding = recording.held_in("kept", 20);
    (holding.blocks, holding.array_bytes) = (Vec::new(), (20 * used) << 20);
    let censuses = &mut recording.process().censuses;
    censuses[0].step = 22;
    censuses.insert(0, Census { step: 2, ..Census::default() });
    recording
}

fn held(recording: Recording, used: u64) -> (Cause, Option<Bytes>) {
    let finding = with_census(recording, used).diagnosis().findings.remove(0);
    (finding.cause(), finding.bytes_per_step())
}

#[test]
fn a_mapping_under_a_tensor_is_no_numpy_array() {
    let largest_part = |kind: &str| {
        let mut recording = heap(30, 0, 2);
        recording.site(2, |_| 0);
        let holding = recording.held_in("kept", 20);
        (holding.blocks, holding.array_bytes) = (Vec::new(), 40 << 20);
        holding.types = vec!["list".into(), kind.into()];
        let censuses = &mut recording.process().censuses;
        censuses[0].step = 22;
        censuses.insert(0, Census { step: 2, ..Census::default() });
        let parts = recording.diagnosis().memories.into_iter().flat_map(|memory| memory.growth_parts);
        parts.max_by_key(|part| part.2).unwrap().1
    };
    assert_eq!(["Tensor", "numpy.ndarray"].map(largest_part), [HostPart::Borrowed, HostPart::Arrays]);
}

#[test]
fn a_leak_is_found_beneath_a_heap_that_is_settling() {
    assert_eq!(with_holder(30, 6, 2), (Cause::Retained, Some(2 << 20)));
}

#[test]
fn a_leak_is_found_while_it_fills_the_holes_of_a_heap_that_has_stopped_growing() {
    let mut recording = heap(60, 6, 2);
    let level = recording.process().host[25].anonymous;
    recording.process().host.iter_mut().for_each(|sample| sample.anonymous = sample.anonymous.min(level));
    assert_eq!(held(recording, 2), (Cause::Retained, Some(2 << 20)));
}

#[test]
fn a_leak_in_a_first_stage_has_not_levelled_off_when_that_stage_ends() {
    let with = |full: Step| {
        let mut recording = Recording::of(&[(PhaseKind::Training, 60), (PhaseKind::Training, 90)]);
        recording.process().host = heap(150, 0, 2).process().host.clone();
        let level = recording.process().host[full as usize];
        for sample in &mut recording.process().host[full as usize..] {
            *sample = HostSample { step: sample.step, ..level };
        }
        recording
    };
    assert_eq!(held(with(60), 2), (Cause::Retained, Some(2 << 20)));
    assert_eq!(causes(with_census(with(30), 2)), []);
    let cache = "kept = {}\ndef sample(at):\n    if at not in kept:\n        kept[at] = load(at)\n    return kept[at]\n\
                 for at in loader:\n    model(sample(at)).backward()\n";
    for (passes, expected) in [(1, &[][..]), (3, &[Cause::Retained])] {
        let mut recording = with_census(with(60).with_source(cache), 2);
        recording.process().phases[0].passes = passes;
        assert_eq!(causes(recording), expected);
    }
}

#[test]
fn a_leak_of_tensors_comes_before_larger_holes() {
    let mut recording = heap(60, 8, 0);
    recording.site(3, |step| step);
    recording.held_in("kept", 40);
    assert_eq!(causes(recording), [Cause::Retained, Cause::Fragmentation]);
}

#[test]
fn a_parents_tensors_are_no_growth_in_its_worker() {
    let (mut parent, mut worker) = (Recording::training(10), Recording::training(10));
    for recording in [&mut parent, &mut worker] {
        recording.site(2, |_| 0);
        recording.held_in("model", 40);
    }
    let inherited = &mut worker.process().censuses[0].holdings[0];
    (inherited.blocks, inherited.array_bytes) = (Vec::new(), 40 << 20);
    let (parent, run) = (parent.finished(), worker.finished());
    let program = whyoom_blame::Program::of(&run);
    let cx = Context::new(&run, &run.processes[0], &program);
    assert_eq!(grown(&cx, &parent.processes[0].censuses[0], cx.censuses[0]).len(), 0);
    assert_eq!(grown(&cx, &Census::default(), cx.censuses[0]).len(), 1);
}

#[test]
fn holes_are_put_down_to_what_is_kept_if_that_is_a_leak_by_itself() {
    assert_eq!(with_holder(60, 6, 1), (Cause::Retained, Some(7 << 20)));
    assert_eq!(with_holder(33, 6, 1).0, Cause::Fragmentation);
}

#[test]
fn a_total_that_may_be_mapped_files_is_neither_a_leak_nor_healthy() {
    let verdict = |gaps: &[Gap], malloc_grows: bool| {
        let mut recording = Recording::training(60);
        let sample = |step: Step| HostSample {
            step,
            anonymous: (300 + 8 * step) << 20,
            malloc_used: (100 + 8 * step * u64::from(malloc_grows)) << 20,
            ..HostSample::default()
        };
        (recording.process().host, recording.process().gaps) = ((0..60).map(sample).collect(), gaps.into());
        recording.diagnosis().verdict()
    };
    assert_eq!(verdict(&[], false), Verdict::Problem);
    assert_eq!(verdict(&[Gap::HostOnlyTotal], false), Verdict::Inconclusive);
    assert_eq!(verdict(&[Gap::HostOnlyTotal], true), Verdict::Problem);
}

#[test]
fn what_is_imported_when_training_starts_late_is_not_growth() {
    let with = |first_loop| {
        let mut recording = Recording::of(&[(first_loop, 10), (PhaseKind::Training, 60)]);
        let start = recording.process().phases[1].first_step;
        let rises = [(start, 75), (49, 40), (50, 20)];
        let sample = |step: Step| {
            let risen = total(rises.iter().filter(|rise| rise.0 <= step).map(|rise| rise.1));
            HostSample {
                step,
                anonymous: (300 + risen) << 20,
                malloc_used: 100 << 20,
                ..HostSample::default()
            }
        };
        recording.process().host = (0..70).map(sample).collect();
        causes(recording)
    };
    assert_eq!([PhaseKind::Evaluation, PhaseKind::Training].map(with), [vec![], vec![Cause::Unexplained]]);
}

#[test]
fn the_holes_beside_a_holder_with_a_limit_stop_with_it() {
    let with = |limit, has_other_pile: bool| {
        let mut recording = heap(100, 1, 0);
        recording.site(2, |step| step);
        let holding = recording.held_in("window", 40);
        (holding.types[0], holding.limit) = ("collections.deque".into(), Some(limit));
        holding.blocks[0].device = Device::Cpu;
        recording.site(3, |_| 0).live =
            (0..=100).map(|step| (step, 4 * step * u64::from(has_other_pile))).collect();
        recording.memory().device = Device::Cpu;
        recording.run.job.limit = Some(HostLimit { bytes: 1000 << 20, cgroup: false });
        causes(recording)
    };
    // At the larger limit the tensors alone would fit.
    assert_eq!([with(150, false), with(400, false)], [vec![], vec![Cause::Fragmentation]]);
    assert_eq!(with(150, true), [Cause::Fragmentation]);
}
