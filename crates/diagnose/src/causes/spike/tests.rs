use whyoom_evidence::units::MIB;
use whyoom_evidence::{Census, Shape, Share, Variable};

use super::*;
use crate::fixtures::Recording;
use crate::{Cause, Role};

const EVALUATION: &str = "import torch
model = torch.nn.Linear(8, 8)
model(torch.ones(8)).sum().backward()
model.eval()
for x in batches:
    output = model(x)
    print(output.mean().item())
";

/// Step 21 of 40 rises by 200 MiB, in a library's function that line 6 calls.
fn rising_in(file: &str, function: &str) -> Recording {
    let mut recording = Recording::training(40);
    let line = recording.stack(6);
    let stack = recording.call(line, file, function);
    let (memory, bytes) = (recording.memory(), 200 * MIB);
    (memory.usual_rise, memory.tall_steps) =
        (vec![MIB], vec![TallStep { step: 21, peak: bytes, ..TallStep::default() }]);
    let shares = vec![Share { stack, bytes: bytes - MIB, carried: 0 }];
    memory.summit = Some(Moment { step: 21, bytes, stack, shares, ..Moment::default() });
    recording
}

fn made_by(recording: &mut Recording, stack: StackId) {
    let summit = recording.memory().summit.as_mut().unwrap();
    (summit.stack, summit.shares[0].stack) = (stack, stack);
}

#[test]
fn the_line_that_made_most_of_a_spike_is_blamed_and_not_the_last_straw() {
    let mut recording = rising_in("torch/functional.py", "cdist");
    recording.memory().summit.as_mut().unwrap().stack = recording.stack(7);
    assert_eq!(recording.diagnosis().findings[0].blamed_at().unwrap().line, 6);
}

#[test]
fn a_rare_branch_in_a_second_loop_is_told_from_that_loops_own_steps() {
    let with = |active_steps| {
        let mut recording = Recording::of(&[(PhaseKind::Training, 15), (PhaseKind::Evaluation, 12)]);
        let line = recording.stack(6);
        let model = recording.call(line, "torch/nn/modules/module.py", "_call_impl");
        let branch = recording.call(model, "model.py", "forward");
        recording.process().stacks.frames.last_mut().unwrap().user = true;
        for (stack, active_steps) in [(model, 12), (branch, active_steps)] {
            let site = recording.site(6, |_| 0);
            (site.stack, site.phase, site.active_steps) = (stack, 1, active_steps);
        }
        let (memory, bytes) = (recording.memory(), 200 * MIB);
        memory.usual_rise = vec![MIB; 2];
        memory.tall_steps = vec![TallStep { step: 21, phase: 1, peak: bytes, ..TallStep::default() }];
        memory.summit = Some(Moment { step: 21, bytes, stack: branch, ..Moment::default() });
        recording.diagnosis().findings[0].blamed_at().unwrap().file.clone()
    };
    assert_eq!([1, 12].map(with), ["model.py", "train.py"]);
}

#[test]
fn building_a_second_model_or_saving_one_is_no_spike() {
    let running = rising_in("torch/nn/modules/module.py", "_call_impl").diagnosis();
    assert_eq!(
        (running.findings[0].cause(), running.findings[0].blamed_at().unwrap().line),
        (Cause::Spike, 6)
    );
    assert_eq!(rising_in("torch/nn/modules/linear.py", "__init__").diagnosis().findings, []);
    let saving_on = |device| {
        let mut recording = rising_in("safetensors/torch.py", "save_file");
        recording.memory().device = device;
        recording.diagnosis().findings.len()
    };
    assert_eq!([Device::Cpu, Device::Cuda(0)].map(saving_on), [0, 1]);
}

#[test]
fn a_rare_branch_inside_the_model_is_blamed_unless_the_input_was_large() {
    let with = |largest: Bytes| {
        let mut recording = rising_in("torch/nn/modules/module.py", "_call_impl");
        let model = recording.memory().summit.as_ref().unwrap().stack;
        let branch = recording.call(model, "model.py", "forward");
        recording.process().stacks.frames.last_mut().unwrap().user = true;
        made_by(&mut recording, branch);
        let usual = recording.site(6, |_| 0);
        (usual.stack, usual.largest, usual.largest_step) = (model, largest, 21);
        recording.diagnosis().findings[0].blamed_at().unwrap().file.clone()
    };
    assert_eq!([MIB, 10 * MIB].map(with), ["model.py", "train.py"]);
}

#[test]
fn a_rare_branch_is_followed_into_the_helper_that_only_it_calls() {
    let mut recording = rising_in("torch/nn/modules/module.py", "_call_impl");
    let model = recording.memory().summit.as_ref().unwrap().stack;
    let mut stack = model;
    for file in ["model.py", "ranking.py"] {
        stack = recording.call(stack, file, "run");
        recording.process().stacks.frames.last_mut().unwrap().user = true;
    }
    made_by(&mut recording, stack);
    recording.site(6, |_| 0).stack = model;
    assert_eq!(recording.diagnosis().findings[0].blamed_at().unwrap().file, "ranking.py");
}

#[test]
fn the_parts_of_a_peak_add_up_to_it() {
    let mut run = rising_in("torch/nn/modules/module.py", "_call_impl").finished();
    let memory = &mut run.processes[0].memories[0];
    (memory.peak, memory.startup_peak) = (Some(230 * MIB), 230 * MIB);
    let parts = [(Role::Activations, 199 * MIB), (Role::Other, MIB), (Role::StartUp, 30 * MIB)];
    assert_eq!(crate::diagnose(&[run]).memories[0].peak_parts, parts);
}

#[test]
fn an_evaluation_that_stays_high_is_a_spike_if_it_builds_a_graph() {
    let with = |source: &str| {
        let loops = [(PhaseKind::Training, 30), (PhaseKind::Evaluation, 4)];
        let mut recording = Recording::of(&loops).with_source(source);
        let line = recording.stack(6);
        let stack = recording.call(line, "torch/nn/modules/module.py", "_call_impl");
        recording.site(3, |step| if step > 30 { 100 } else { 10 });
        recording.memory().summit = Some(Moment { step: 32, bytes: 200 * MIB, stack, ..Moment::default() });
        recording.diagnosis().findings
    };
    let found = with(EVALUATION);
    assert!(builds_history(&found[0]) && found[0].patch.is_some() && found[0].bytes == Some(190 * MIB));
    assert_eq!(
        with(&EVALUATION.replace("for x in batches:\n    output", "with torch.no_grad():\n    output")),
        []
    );
}

#[test]
fn a_peak_of_many_layers_at_once_is_a_history_and_is_blamed_on_their_call() {
    let source = "import torch\ndef sample(z):\n    z = first(z)\n    print(z.detach())\n\nsample(noise)\n";
    let with = |layers: u64| {
        let mut recording = rising_in("torch/nn/modules/module.py", "_call_impl").with_source(source);
        let call = recording.stack(6);
        let inner = recording.call(call, crate::fixtures::FILE, "sample");
        let frame = recording.process().stacks.frames.last_mut().unwrap();
        (frame.user, frame.line) = (true, 3);
        let layer = |_| {
            let stack = recording.call(inner, "torch/nn/modules/module.py", "_call_impl");
            Share { stack, bytes: 199 * MIB / layers, carried: 0 }
        };
        let shares: Vec<_> = (0..layers).map(layer).collect();
        let summit = recording.memory().summit.as_mut().unwrap();
        (summit.stack, summit.shares) = (shares[0].stack, shares);
        let found = recording.diagnosis().findings.remove(0);
        (found.blamed_at().unwrap().line, found.patch.is_some())
    };
    assert_eq!([with(8), with(2)], [(6, true), (3, false)]);
}

#[test]
fn gradients_are_not_switched_off_for_a_peak_that_one_layer_needs_anyway() {
    let with = |blocks: u64| {
        let mut recording = rising_in("torch/nn/modules/module.py", "_call_impl").with_source(EVALUATION);
        let stack = recording.memory().summit.as_ref().unwrap().stack;
        let site = recording.site(6, |_| 0);
        (site.stack, site.active_steps, site.largest) = (stack, 1, 199 * MIB / blocks);
        let found = recording.diagnosis().findings.remove(0);
        (found.advice == Some(whyoom_blame::Advice::EvaluateInParts), found.patch.is_some())
    };
    assert_eq!([with(3), with(8)], [(true, false), (false, true)]);
}

#[test]
fn the_highest_step_gets_a_note_with_its_line_if_it_is_too_low_for_a_spike() {
    let with = |usual: Bytes| {
        let mut recording = rising_in("torch/functional.py", "cdist");
        recording.memory().usual_rise = vec![usual * MIB];
        recording.diagnosis()
    };
    let [spike, high, ordinary] = [70, 100, 135].map(with);
    assert_eq!((spike.findings.len(), spike.notes.len()), (1, 0));
    assert_eq!((high.findings.len(), ordinary.findings.len(), ordinary.notes.len()), (0, 0, 0));
    let [Note::HighStep { subject, step: 21, usual_peak }] = &high.notes[..] else {
        panic!("{:?}", high.notes)
    };
    assert_eq!((subject.bytes, *usual_peak, subject.at.as_ref().unwrap().line), (100 * MIB, 100 * MIB, 6));
}

#[test]
fn steps_that_become_tall_and_stay_so_are_no_spike() {
    let with = |last_tall: Step| {
        let mut recording = rising_in("torch/functional.py", "cdist");
        let tall = |step| TallStep { step, peak: 200 * MIB, ..TallStep::default() };
        recording.memory().tall_steps = (21..=last_tall).map(tall).collect();
        let mut run = recording.finished();
        let timeline = &mut run.processes[0].memories[0].timeline;
        timeline
            .iter_mut()
            .filter(|span| (21..=last_tall).contains(&span.step))
            .for_each(|span| span.peak = 200 * MIB);
        let diagnosis = crate::diagnose(&[run]);
        (diagnosis.findings.len(), diagnosis.notes.iter().any(|note| matches!(note, Note::HighStep { .. })))
    };
    assert_eq!([40, 24].map(with), [(0, true), (1, false)]);
}

#[test]
fn a_spike_names_the_lines_that_made_it_and_the_tensors_that_they_read() {
    let source = "import torch\n\n\n\nsmall = a.sum()\npairs = a[:, None] - b\nloss = pairs.pow(2)\n";
    let mut recording = rising_in("torch/functional.py", "cdist").with_source(source);
    let (small, squares) = (recording.stack(5), recording.stack(7));
    let shares = &mut recording.memory().summit.as_mut().unwrap().shares;
    shares[0].bytes = 70 * MIB;
    shares.push(Share { stack: small, bytes: 500 * MIB, carried: 499 * MIB });
    shares.push(Share { stack: squares, bytes: 129 * MIB, carried: 0 });
    let variable = |name: &str, rows| Variable {
        function: "<module>".into(),
        name: name.into(),
        shape: Shape { dtype: "float32".into(), sizes: vec![rows, 8] },
        ..Variable::default()
    };
    let variables = vec![variable("a", 900), variable("data", 90_000), variable("b", 5000)];
    recording.process().censuses.push(Census {
        occasion: Occasion::Peak,
        step: 21,
        variables,
        ..Census::default()
    });
    let Problem::Spike(Spike { makeup, .. }) = recording.diagnosis().findings.remove(0).problem else {
        panic!()
    };
    assert_eq!(
        Vec::from_iter(makeup.lines.iter().map(|(at, bytes)| (at.line, bytes / MIB))),
        [(7, 129), (6, 70)]
    );
    assert_eq!(makeup.operands, [variable("b", 5000), variable("a", 900)]);
}

#[test]
fn a_far_larger_batch_may_be_padded_to_another_length() {
    let batches = |odd: [i64; 2]| {
        let with = |sizes: [i64; 2]| Variable {
            shape: Shape { sizes: sizes.into(), ..Shape::default() },
            ..Variable::default()
        };
        OddTensor { odd: with(odd), usual: with([16, 31]) }.batches()
    };
    assert_eq!(
        [[32, 31], [320, 40], [32, 40], [320, 400]].map(batches),
        [Some((32, 16)), Some((320, 16)), None, None]
    );
}

#[test]
fn a_loop_of_tall_steps_is_a_spike_though_it_keeps_its_batch_and_a_collection_is_not() {
    let with = |steps: &[Step], kept: Bytes, rise: Bytes| {
        let mut recording = Recording::of(&[(PhaseKind::Training, 30), (PhaseKind::Evaluation, 4)]);
        let stack = recording.site(6, |_| 10).stack;
        let (memory, floor) = (recording.memory(), (10 + kept) * MIB);
        let tall = |&step| TallStep {
            step,
            phase: 1,
            before: floor,
            after: floor,
            peak: floor + rise * MIB,
            ..TallStep::default()
        };
        (memory.usual_rise, memory.tall_steps) = (vec![10 * MIB; 2], steps.iter().map(tall).collect());
        memory.summit = Some(Moment { step: 33, bytes: floor + rise * MIB, stack, ..Moment::default() });
        recording.diagnosis().findings.first().map(|it| (it.cause(), it.bytes.unwrap() / MIB))
    };
    assert_eq!(with(&[32, 33, 34], 80, 150), Some((Cause::Spike, 220)));
    assert_eq!(
        [with(&[33], 80, 150), with(&[32, 33, 34], 150, 150), with(&[32, 33, 34], 30, 60)],
        [None, None, None]
    );
}
