use whyoom_diagnose::causes::leak::Harmless;
use whyoom_diagnose::causes::stale::Stale;
use whyoom_diagnose::{Note, RanOut, Subject};
use whyoom_evidence::units::MIB;
use whyoom_evidence::{Device, Gap, Moment, OutOfMemory, PhaseKind};
use whyoom_knowledge::Activity;

use super::*;
use crate::fixtures::{leak, trial};

const SOURCE: &str = "a = 1\nb = 1\n";
const BACKWARD: (&str, &str) = ("torch/autograd/__init__.py", "backward");

fn patch(before: &str, after: &str) -> Patch {
    Patch::between("/home/my train.py", before.as_bytes(), after.as_bytes()).unwrap()
}

/// A run of `source` that leaks `rate` MiB a step through `holder`, and whose patch sets that to 0.
fn leaking(source: &str, holder: &str, rate: u64) -> Trial {
    let patch = Some(patch(source, &source.replace(&format!("{holder} = 1"), &format!("{holder} = 0"))));
    trial(100, |step| step * rate * MIB).finding(Finding { patch, ..leak(holder, rate * MIB, 100) })
}

fn flat(steps: Step) -> Trial {
    trial(steps, |_| 0)
}

/// A run that runs out of memory in `function`, in its last step, for a reason that has a setting.
fn running_out(mut trial: Trial, function: &str) -> Trial {
    let moment = Moment { stack: trial.stack("/home/model.py", function), ..Moment::default() };
    trial.run.processes[0].oom = Some(OutOfMemory { moment, ..OutOfMemory::default() });
    let finding = Finding {
        ran_out: Some(RanOut::default()),
        settings: vec![Setting { name: "A", value: "1" }],
        ..Finding::new(Stale::Checkpoint, Device::Cuda(0))
    };
    trial.finding(finding).raising("OutOfMemoryError")
}

fn running(mut trial: Trial, (file, function): (&str, &str)) -> Trial {
    trial.stack(file, function);
    trial
}

/// Verifies `first`, with exactly these reruns.
fn verify(first: Trial, reruns: Vec<Trial>) -> Verifier {
    let (mut verifier, mut reruns) = (Verifier::new(first, true), reruns.into_iter());
    verifier.run(&mut |_| reruns.next().ok_or("one rerun too many")).unwrap();
    assert_eq!(reruns.len(), 0);
    verifier
}

fn outcomes(verifier: &Verifier) -> Vec<Outcome> {
    verifier.proofs.iter().map(|proof| proof.verification.as_ref().unwrap().outcome()).collect()
}

fn verdict(first: Trial, reruns: Vec<Trial>) -> Verification {
    verify(first, reruns).proofs[0].verification.clone().unwrap()
}

fn outcome(reruns: Vec<Trial>) -> Outcome {
    verdict(leaking(SOURCE, "a", 1), reruns).outcome()
}

fn missing(first: Trial, rerun: Trial) -> Missing {
    let verifier = verify(first, vec![rerun]);
    assert_eq!(verifier.proven, Change::default());
    match verifier.proofs[0].verification.clone().unwrap().judgement {
        Judgement::OtherWork(missing) => missing,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_holder_that_is_given_a_limit_is_cured_once_it_has_been_seen_full() {
    let filling = |until: Step, holder: &str| {
        let mut rerun = trial(100, |step| step.min(until) * MIB);
        let subject = Subject { holder: leak(holder, MIB, 100).holder, ..Subject::default() };
        rerun.diagnosis.notes.push(Note::Harmless { subject, reason: Harmless::Levelled { until } });
        outcome(vec![rerun])
    };
    assert_eq!(filling(55, "a"), Outcome::Fixed);
    assert_eq!([filling(80, "a"), filling(55, "b")], [Outcome::NoEffect; 2]);
}

#[test]
fn a_limit_of_two_rare_items_is_a_cure_though_two_rises_make_no_trend() {
    let stairs = |most: Step| outcome(vec![trial(100, |step| (step / 22).min(most) * 22 * MIB)]);
    assert_eq!([2, 4].map(stairs), [Outcome::Fixed, Outcome::NoEffect]);
    assert_eq!(outcome(vec![trial(100, |step| (step / 60 + 1) * 40 * MIB)]), Outcome::NoEffect, "only rarer");
}

#[test]
fn a_pile_that_comes_and_goes_is_judged_without_the_steps_own_rise() {
    let piling = |tooth: Step| {
        let mut run = trial(100, |step| (step - 1) % 10 * tooth * MIB);
        run.run.processes[0].memories[0].timeline.iter_mut().for_each(|span| span.peak += 40 * MIB);
        run
    };
    let mut finding = Finding { patch: Some(patch(SOURCE, "a = 0\n")), ..leak("a", 10 * MIB, 10) };
    finding.growth.iter_mut().for_each(|trend| trend.shape = whyoom_diagnose::Shape::Sawtooth);
    let with = |tooth| verdict(piling(6).finding(finding.clone()), vec![piling(tooth)]).outcome();
    assert_eq!([0, 3].map(with), [Outcome::Fixed, Outcome::NoEffect]);
}

#[test]
fn a_cure_comes_with_its_figures() {
    let verification = verdict(leaking(SOURCE, "a", 1), vec![flat(100)]);
    assert_eq!((verification.outcome(), verification.steps), (Outcome::Fixed, Some(100)));
    let figures = verification.figures.unwrap();
    assert_eq!(figures.before, Figures { bytes_per_step: MIB, peak: 101 * MIB });
    assert_eq!(figures.after, Figures { bytes_per_step: 0, peak: MIB });
}

#[test]
fn a_leak_that_only_escapes_the_diagnosis_is_not_fixed() {
    assert_eq!(outcome(vec![leaking(SOURCE, "a", 1)]), Outcome::NoEffect);
    assert_eq!(outcome(vec![leaking(SOURCE, "b", 1)]), Outcome::NoEffect, "moved to another holder");
    assert_eq!(outcome(vec![trial(100, |step| step * MIB * 3 / 10)]), Outcome::NoEffect, "only slower");
}

#[test]
fn a_rerun_must_run_every_step() {
    assert_eq!(outcome(vec![flat(99)]), Outcome::Inconclusive);
    assert_eq!(outcome(vec![flat(3).raising("TypeError"), flat(100)]), Outcome::Broke);
    assert_eq!(outcome(vec![flat(100).raising("TypeError"), flat(100)]), Outcome::Broke, "after the loop");
}

#[test]
fn a_change_is_not_blamed_for_a_program_that_cannot_be_rerun() {
    assert_eq!(
        outcome(vec![flat(0).raising("EOFError"), flat(0).raising("EOFError")]),
        Outcome::Inconclusive
    );
}

#[test]
fn a_rerun_must_get_past_the_step_that_ran_out_of_memory() {
    let first = running_out(flat(50), "forward");
    assert!(judge::reach(&first) > Some(50));
    let outcome = |rerun| verdict(first.clone(), vec![rerun]).outcome();
    assert_eq!(outcome(first.clone()), Outcome::NoEffect);
    assert_eq!(outcome(flat(49).stopped()), Outcome::Inconclusive);
    assert_eq!(outcome(flat(52).raising("TypeError")), Outcome::Inconclusive);
    assert_eq!(outcome(running(flat(62).stopped(), ("/home/model.py", "forward"))), Outcome::Fixed);
    assert_eq!(verify(first, vec![flat(62)]).proven.settings.len(), 1);
}

#[test]
fn a_rerun_that_is_stopped_in_start_up_proves_nothing() {
    let building = || flat(15).with_loop("__init__", PhaseKind::Plain, 15).stopped();
    let trained = running_out(flat(3).with_loop("train", PhaseKind::Training, 3), "forward");
    assert!(matches!(missing(trained, building()), Missing::Steps { of, taken: 0 } if of.steps == 3));

    let at_once = running_out(flat(0), "forward");
    assert!(matches!(missing(at_once.clone(), building()), Missing::Place(at) if at.file == "model.py"));
    assert_eq!(verdict(at_once, vec![flat(0).stopped()]).outcome(), Outcome::Inconclusive);
}

#[test]
fn as_many_steps_in_another_loop_are_not_the_same_work() {
    let with = |trial: Trial, training, evaluation| {
        trial.with_loop("main", PhaseKind::Training, training).with_loop(
            "main",
            PhaseKind::Evaluation,
            evaluation,
        )
    };
    let first = with(leaking(SOURCE, "a", 1), 80, 20);
    assert!(matches!(missing(first.clone(), with(flat(100), 20, 80)), Missing::Steps { taken: 20, .. }));
    assert_eq!(verdict(first, vec![with(flat(100), 80, 20)]).outcome(), Outcome::Fixed);
}

#[test]
fn steps_that_move_into_a_comprehension_of_their_function_are_the_same_work() {
    let first = leaking(SOURCE, "a", 1).with_loop("main", PhaseKind::Evaluation, 100);
    let within = |function| {
        let mut rerun = flat(100).with_loop("<listcomp>", PhaseKind::Evaluation, 100);
        let caller = rerun.stack("/home/train.py", function);
        let process = &mut rerun.run.processes[0];
        let comprehension = process.stacks.frames.iter().position(|it| it.is_comprehension()).unwrap();
        process.phases[0].stack = process.stacks.push(caller, comprehension as u32);
        verdict(first.clone(), vec![rerun]).outcome()
    };
    assert_eq!([within("main"), within("other")], [Outcome::Fixed, Outcome::Inconclusive]);
}

#[test]
fn steps_that_move_into_a_new_loop_of_a_function_that_they_call_are_the_same_work() {
    let first = leaking(SOURCE, "a", 1).with_loop("main", PhaseKind::Evaluation, 100);
    let called_by = |function| {
        let mut rerun = flat(100).with_loop("score", PhaseKind::Evaluation, 100);
        let caller = rerun.stack("/home/train.py", function);
        let process = &mut rerun.run.processes[0];
        let helper = process.stacks.frames.iter().position(|it| it.function == "score").unwrap();
        process.phases[0].stack = process.stacks.push(caller, helper as u32);
        verdict(first.clone(), vec![rerun]).outcome()
    };
    assert_eq!([called_by("main"), called_by("other")], [Outcome::Fixed, Outcome::Inconclusive]);
}

#[test]
fn a_rerun_that_leaves_out_the_backward_pass_or_the_card_is_not_the_same_work() {
    let first = running(leaking(SOURCE, "a", 1), BACKWARD);
    assert_eq!(missing(first.clone(), flat(100)), Missing::Activity(Activity::Backward));
    let mut on_cpu = running(flat(100), BACKWARD);
    on_cpu.run.processes[0].memories[0].peak = Some(0);
    assert_eq!(missing(first, on_cpu), Missing::Memory(Device::Cuda(0).into()));
}

#[test]
fn a_rerun_whose_memory_went_unseen_proves_nothing() {
    let with = |gap| {
        let mut rerun = flat(100);
        rerun.diagnosis.notes.push(Note::Gap(gap));
        outcome(vec![rerun])
    };
    assert_eq!([with(Gap::RecorderFailed), with(Gap::CudaMallocAsync)], [Outcome::Inconclusive; 2]);
    assert_eq!(with(Gap::CensusSkipped { needed: MIB }), Outcome::Fixed);
}

#[test]
fn a_change_that_adds_steps_is_given_more() {
    let first = leaking(SOURCE, "a", 1).with_loop("train", PhaseKind::Training, 100).stopped();
    let mut verifier = Verifier::new(first, true);
    let mut limits = Vec::new();
    let mut rerun = |request: Request| {
        let steps = request.steps.unwrap();
        limits.push(steps);
        let trained = flat(steps).with_loop("train", PhaseKind::Training, steps / 2);
        Ok::<_, ()>(trained.with_loop("validate", PhaseKind::Evaluation, steps / 2).stopped())
    };
    verifier.run(&mut rerun).unwrap();
    assert_eq!((limits, outcomes(&verifier)), (vec![100, 300], vec![Outcome::Fixed]));
}

#[test]
fn losses_are_said_to_change_only_in_a_program_that_repeats_itself() {
    let with = |trial: Trial, last| Trial { losses: vec![vec![1, 2, last]], ..trial };
    let losses = |reruns| verdict(with(leaking(SOURCE, "a", 1), 3), reruns).losses.unwrap();
    assert_eq!(losses(vec![with(flat(100), 3)]), Losses::Same);
    assert_eq!(losses(vec![with(flat(100), 4), with(flat(100), 3)]), Losses::Changed);
    assert_eq!(losses(vec![with(flat(100), 4), with(flat(100), 5)]), Losses::Nondeterministic);
    assert_eq!(losses(vec![flat(100)]), Losses::Incomparable);
}

#[test]
fn a_printed_number_is_said_to_change_only_if_it_repeats_without_the_change() {
    let with =
        |trial: Trial, text: &str| Trial { printed: vec![[format!("{text}\n"), String::new()]], ..trial };
    let printed = |reruns: &[&str]| {
        let reruns = reruns.iter().map(|text| with(flat(100), text)).collect();
        verdict(with(leaking(SOURCE, "a", 1), "7 0.912"), reruns).printed
    };
    assert_eq!(printed(&["7 0.912"]), Some(Printed::Same));
    assert_eq!(printed(&["8 0.912", "6 0.912"]), Some(Printed::Nondeterministic));
    let lines = ChangedLine { before: "7 0.912".into(), after: "8 0.72".into() };
    assert_eq!(printed(&["8 0.72", "6 0.912"]), Some(Printed::Changed(lines)));
    assert_eq!(printed(&["8 0.912", "7 0.5"]), Some(Printed::Nondeterministic), "7 may repeat by chance");
    assert_eq!(printed(&["done"]), None);
}

#[test]
fn runs_that_may_have_started_from_different_files_prove_nothing() {
    let mut verifier = Verifier::new(leaking(SOURCE, "a", 1), false);
    verifier.run(&mut |_| Ok::<_, ()>(flat(100))).unwrap();
    assert_eq!((outcomes(&verifier), verifier.proven), (vec![Outcome::Inconclusive], Change::default()));
}

#[test]
fn a_problem_that_a_fix_uncovers_is_fixed_on_top_of_it() {
    let verifier = verify(leaking(SOURCE, "a", 10), vec![leaking("a = 0\nb = 1\n", "b", 1), flat(100)]);
    assert_eq!(outcomes(&verifier), [Outcome::Fixed; 2]);
    assert!(verifier.proofs[1].uncovered_by.is_some());
    let files = verifier.proven.patch.files().map(|(_, file)| (file.before_text(), file.after_text()));
    assert_eq!(files.collect::<Vec<_>>(), [(SOURCE, "a = 0\nb = 0\n")]);
}

#[test]
fn a_file_that_cannot_be_patched_is_inconclusive() {
    let mut verifier = Verifier::new(leaking(SOURCE, "a", 1), true);
    verifier.is_intact = |_, _| false;
    verifier.run(&mut |_| Err("no rerun is needed")).unwrap();
    assert_eq!(outcomes(&verifier), [Outcome::Inconclusive]);
}

#[test]
fn the_users_patch_is_judged_for_every_finding_and_no_other_is_tried() {
    let both = trial(100, |step| step * 2 * MIB).finding(leak("a", MIB, 100)).finding(leak("b", MIB, 100));
    let (mut verifier, own) = (Verifier::new(both, true), patch(SOURCE, "a = 2\nb = 1\n"));
    let mut reruns = vec![leaking(SOURCE, "b", 1)];
    verifier.run_patch(&own, &mut |_| reruns.pop().ok_or("one rerun too many")).unwrap();
    assert_eq!(outcomes(&verifier), [Outcome::Fixed, Outcome::NoEffect]);
    assert_eq!(verifier.proven.patch.text(str::to_owned), own.text(str::to_owned));
}

#[test]
fn memory_with_two_holders_is_proved_by_both_patches_together() {
    let second = || leaking("a = 0\nb = 1\n", "b", 1);
    let verifier = verify(leaking(SOURCE, "a", 1), vec![second(), flat(100)]);
    let both = patch(SOURCE, "a = 0\nb = 0\n");
    assert_eq!(outcomes(&verifier), [Outcome::Fixed]);
    assert_eq!((verifier.diagnosis.findings[0].patch.as_ref(), &verifier.proven.patch), (Some(&both), &both));
    assert_eq!(outcome(vec![second(), second()]), Outcome::NoEffect);
}

#[test]
fn a_finished_stage_is_judged_by_the_steps_after_it() {
    let stage = Finding {
        bytes: Some(100 * MIB),
        patch: Some(patch(SOURCE, "a = 0\nb = 1\n")),
        ..Finding::new(Stale::FinishedStage { ended: 10 }, Device::Cuda(0))
    };
    let keeping = |later: u64| trial(100, |step| if step <= 10 { 200 * MIB } else { later * MIB });
    let with = |later| verdict(keeping(120).finding(stage.clone()), vec![keeping(later)]).outcome();
    assert_eq!([20, 110].map(with), [Outcome::Fixed, Outcome::NoEffect]);
}

#[test]
fn growth_is_read_in_its_own_steps_if_the_peak_has_moved() {
    let rising = |step: Step| if step <= 20 { step * 10 * MIB } else { 0 };
    let mut finding = Finding { patch: Some(patch(SOURCE, "a = 0\nb = 1\n")), ..leak("a", 10 * MIB, 20) };
    finding.growth.as_mut().unwrap().until = 20;
    let outcome = |after: fn(Step) -> u64| {
        verdict(trial(100, rising).finding(finding.clone()), vec![trial(100, after)]).outcome()
    };
    assert_eq!(outcome(|step| if step == 60 { 150 * MIB } else { 0 }), Outcome::Fixed);
    assert_eq!(outcome(|step| if step <= 20 { step * 7 * MIB } else { 0 }), Outcome::NoEffect);
}

#[test]
fn a_leak_into_the_holes_of_a_heap_is_judged_by_mallocs_blocks() {
    let using = |rate: u64| {
        let mut trial = flat(100);
        trial.run.processes[0].host.iter_mut().for_each(|it| it.malloc_used = it.step * rate * MIB);
        trial
    };
    let patch = Some(patch(SOURCE, "a = 0\n"));
    let first =
        using(1).finding(Finding { patch, memory: whyoom_diagnose::MemoryId::Host, ..leak("a", MIB, 100) });
    assert_eq!(verdict(first.clone(), vec![using(0)]).outcome(), Outcome::Fixed);
    assert_eq!(verdict(first, vec![using(1)]).outcome(), Outcome::NoEffect);
}
