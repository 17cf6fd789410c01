use whyoom_evidence::LoopTrait::{self, *};
use whyoom_evidence::PhaseKind::*;

use super::*;

/// A user's loop that ran whole passes.
fn each(parent: Option<u32>, passes: u64, turns: u64) -> Loop {
    let counts = Counts { passes, turns, whole: turns, ..Counts::default() };
    Loop { parent, counts, traits: vec![User], ..Loop::default() }
}

fn running(mut found: Loop) -> Loop {
    found.counts.forward = found.counts.turns;
    found
}

fn training(mut found: Loop) -> Loop {
    found.counts.backward = found.counts.turns;
    running(found)
}

fn over_a_loader(mut found: Loop) -> Loop {
    (found.counts.batches, found.counts.loader_passes) = (found.counts.turns, found.counts.passes);
    found
}

fn with(traits: &[LoopTrait], found: Loop) -> Loop {
    Loop { traits: traits.to_vec(), ..found }
}

fn steps(loops: &[Loop]) -> Vec<(usize, PhaseKind, Step)> {
    choose(loops).0.iter().map(|it| (it.id.0, it.kind, it.steps(|id| &loops[id.0].counts))).collect()
}

#[test]
fn a_short_inner_training_loop_is_part_of_the_step_and_a_long_one_is_not() {
    let outer = || training(each(None, 1, 60));
    assert_eq!(steps(&[outer(), training(each(Some(0), 60, 300))]), [(0, Training, 60)]);
    assert_eq!(
        steps(&[outer(), training(each(Some(0), 60, 6000))]),
        [(0, Training, 60), (1, Training, 6000)]
    );
    let over_data = over_a_loader(training(each(Some(0), 60, 300)));
    assert_eq!(steps(&[outer(), over_data]), [(0, Training, 60), (1, Training, 300)]);
}

#[test]
fn accumulation_is_one_step_unless_it_is_an_epoch() {
    let pieces = || training(each(Some(0), 10, 400));
    assert_eq!(steps(&[with(&[User, CallsOptimizer], each(None, 1, 10)), pieces()]), [(0, Training, 10)]);
    let epochs = with(&[User, CallsOptimizer, NamesEpochs], each(None, 1, 10));
    assert_eq!(steps(&[epochs, pieces()]), [(1, Training, 400)]);
}

#[test]
fn calls_before_each_backward_pass_are_a_sequence_and_rare_ones_are_validation() {
    let inner = |passes| [training(each(None, 1, 100)), running(each(Some(0), passes, passes * 30))];
    assert_eq!(steps(&inner(100)), [(0, Training, 100)]);
    assert_eq!(steps(&inner(2)), [(0, Training, 100), (1, Evaluation, 60)]);
}

#[test]
fn an_epochs_single_batch_of_validation_is_a_step() {
    let mut epochs = each(None, 1, 100);
    epochs.counts.forward = 2;
    assert_eq!(steps(&[epochs, training(each(Some(0), 100, 300))]), [(0, Evaluation, 2), (1, Training, 300)]);
}

#[test]
fn a_frameworks_inner_loops_belong_to_its_batch() {
    let mut batches = with(&[], training(each(Some(0), 3, 120)));
    batches.counts.batches = 120;
    let mut epochs = with(&[], each(None, 1, 3));
    epochs.counts.forward = 3;
    let callbacks = with(&[CallsUser], running(each(Some(1), 120, 240)));
    assert_eq!(steps(&[epochs, batches, callbacks]), [(1, Training, 120)]);
}

#[test]
fn a_loader_counts_unless_it_feeds_a_model() {
    let thread = Loop { form: LoopForm::Thread, ..with(&[], each(None, 1, 1)) };
    let loader = over_a_loader(each(Some(0), 1, 50));
    assert_eq!(steps(&[thread.clone(), loader.clone()]), [(1, Data, 50)]);
    assert_eq!(steps(&[thread, loader, training(each(None, 1, 50))]), [(2, Training, 50)]);
}

#[test]
fn loading_all_the_data_as_one_batch_is_no_step() {
    let whole = over_a_loader(each(None, 1, 1));
    assert_eq!(steps(&[whole, training(each(None, 1, 50))]), [(1, Training, 50)]);
}

#[test]
fn of_plain_loops_the_outer_counts_unless_the_inner_is_long() {
    assert_eq!(steps(&[each(None, 1, 20), each(Some(0), 20, 60)]), [(0, Plain, 20)]);
    assert_eq!(steps(&[each(None, 1, 3), each(Some(0), 3, 600)]), [(1, Plain, 600)]);
    assert_eq!(steps(&[with(&[User, InConstructor], each(None, 1, 12))]), []);
}

#[test]
fn a_loop_that_is_its_own_parent_is_not_followed_for_ever() {
    assert_eq!(steps(&[training(each(Some(0), 1, 5))]), [(0, Training, 5)]);
}

#[test]
fn a_loop_over_two_optimizers_is_part_of_the_step_unless_it_is_an_epoch() {
    let inner = || training(each(Some(0), 100, 200));
    assert_eq!(steps(&[each(None, 1, 100), inner()]), [(0, Training, 100)]);
    assert!(steps(&[with(&[User, NamesEpochs], each(None, 1, 100)), inner()]).contains(&(1, Training, 200)));
}

#[test]
fn tokens_are_steps_only_while_there_are_few_replies() {
    let replies = |count| {
        [each(None, 1, count), with(&[User, FeedsTokensBack], running(each(Some(0), count, count * 50)))]
    };
    assert_eq!(steps(&replies(40)), [(0, Evaluation, 40)]);
    assert_eq!(steps(&replies(2)), [(1, Evaluation, 100)]);
}

#[test]
fn a_single_update_before_a_tasks_own_pass_is_not_another_step() {
    let (task, update) = (|| running(each(None, 1, 100)), || training(each(Some(0), 100, 100)));
    assert_eq!(steps(&[task(), update()]), [(0, Training, 100)]);
    assert!(steps(&[with(&[User, NamesEpochs], task()), update()]).contains(&(1, Training, 100)));
}

#[test]
fn a_helpers_loop_that_never_turns_twice_is_part_of_the_step_that_calls_it() {
    let helper = |turns| running(each(Some(0), 12, turns));
    assert_eq!(steps(&[each(None, 1, 12), helper(12), helper(12)]), [(0, Evaluation, 12)]);
    assert_eq!(steps(&[each(None, 1, 12), helper(96)]), [(1, Evaluation, 96)]);
}
