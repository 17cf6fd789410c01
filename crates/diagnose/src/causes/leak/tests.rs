//! Each rule of `harmless`, on a recording to which it applies and on one to which it just does not.

use whyoom_blame::Program;
use whyoom_evidence::units::MIB;
use whyoom_evidence::{Change, HolderPath, Observation, OutOfMemory, PhaseKind, Root, Step, Store};

use super::*;
use crate::fixtures::{CARD, Recording};
use crate::{Basis, Verdict};

/// What the rules make of the largest candidate.
fn harmless(recording: Recording) -> Option<Harmless> {
    let run = recording.finished();
    let (process, program) = (&run.processes[0], Program::of(&run));
    let (cx, memory) = (Context::new(&run, process, &program), &process.memories[0]);
    let all = candidates(&cx, memory);
    let finding = &holder::of_tensors(&cx, memory, &all[0]);
    let (candidate, trend) = (&all[0], all[0].trend());
    let limit = Limit::of(None, &candidate.holder, holders::block_bytes, trend.bytes, room(&cx, memory));
    harmless::Growth { cx: &cx, memory, candidate, all: &all, finding, trend, limit }.harmless()
}

/// A list in which the census found `blocks` tensors.
fn list(mut recording: Recording, blocks: u64, mebibytes: impl Fn(Step) -> u64) -> Recording {
    recording.site(2, mebibytes);
    recording.held_in("kept", blocks);
    recording
}

fn growing() -> Recording {
    list(Recording::training(100), 40, |step| step)
}

fn changed(mut recording: Recording, change: impl FnOnce(&mut Holding)) -> Recording {
    change(&mut recording.process().censuses[0].holdings[0]);
    recording
}

fn as_history(recording: Recording) -> Recording {
    changed(recording, |holding| holding.path.links.push(Link::Graph))
}

#[test]
fn a_list_that_only_grows_is_a_leak_with_its_rate_and_forecast() {
    let diagnosis = growing().diagnosis();
    let finding = &diagnosis.findings[0];
    assert_eq!((finding.cause(), finding.bytes_per_step()), (Cause::Retained, Some(MIB)));
    assert_eq!((finding.bytes, finding.full_at_step), (Some(100 * MIB), Some(1025)));
    let blame = finding.blame.as_ref().unwrap();
    assert_eq!(
        (blame.line.at.file.as_str(), blame.line.at.line, blame.basis),
        ("train.py", 2, Basis::Allocation)
    );
}

#[test]
fn a_small_one_is_a_note() {
    let diagnosis = list(Recording::training(20), 10, |step| step).diagnosis();
    assert_eq!(diagnosis.verdict(), Verdict::Healthy);
    assert!(matches!(diagnosis.notes[..], [Note::SlowGrowth { per_step: MIB, .. }]));
}

#[test]
fn what_takes_the_place_of_something_else_is_harmless() {
    let with = |shrinks: u64| {
        let mut recording = growing();
        recording.site(3, |step| 100 - step * shrinks / 100);
        harmless(recording)
    };
    assert_eq!([with(90), with(50)], [Some(Harmless::Replaces), None]);
}

#[test]
fn a_table_that_two_lines_fill_is_full_when_their_sum_is() {
    let with = |yields: u64| {
        let mut recording = list(Recording::training(300), 40, |step| step.min(100) + step / 3);
        recording.site(3, |step| step.min(100) + step % 4 - step.saturating_sub(100) * yields / 3);
        recording.held_in("kept", 40);
        harmless(recording)
    };
    assert!(matches!([with(1), with(0)], [Some(Harmless::Levelled { .. }), None]));
}

#[test]
fn a_buffer_that_has_filled_is_harmless() {
    let filled = list(Recording::training(100), 40, |step| step.min(60));
    assert_eq!(harmless(filled), Some(Harmless::Levelled { until: 60 }));
}

#[test]
fn values_that_are_released_again_and_again_are_harmless() {
    let with = |blocks| harmless(list(Recording::training(200), blocks, |step| step % 50));
    assert_eq!([with(40), with(3)], [Some(Harmless::Released), Some(Harmless::ShortLived)]);
}

#[test]
fn history_and_garbage_are_leaks_even_if_they_are_released() {
    let released = |blocks| list(Recording::training(200), blocks, |step| step % 50);
    let as_garbage = |recording| {
        changed(recording, |it| {
            it.path.root = Root::Cycle { name: "node".into(), around: vec![], defined_at: None }
        })
    };
    assert_eq!(
        [4, 3].map(|blocks| harmless(as_history(released(blocks)))),
        [None, Some(Harmless::ShortLived)]
    );
    assert_eq!(
        [2, 1].map(|blocks| harmless(as_garbage(released(blocks)))),
        [None, Some(Harmless::ShortLived)]
    );
}

#[test]
fn history_that_a_backward_pass_frees_is_harmless() {
    let with = |freed| {
        let mut recording = as_history(list(Recording::training(200), 40, |step| step % 50));
        recording.memory().sites[0].freed_by_backward = freed * MIB;
        harmless(recording)
    };
    assert_eq!([with(190), with(20)], [Some(Harmless::Backpropagated), None]);
}

#[test]
fn one_result_that_gets_larger_is_harmless() {
    let with = |source: &str| {
        let recording = list(Recording::training(100).with_source(source), 1, |step| step);
        harmless(changed(recording, |holding| {
            (holding.path.links, holding.counts, holding.types) = (vec![], vec![1], vec!["Tensor".into()]);
        }))
    };
    assert_eq!(
        with("for n in range(100):\n    kept = make(n)\n    print(kept.sum())\n"),
        Some(Harmless::LatestResult)
    );
    assert_eq!(with("for n in range(100):\n    kept = torch.cat([kept, make(n)])\n"), None);
}

#[test]
fn a_scratch_tensor_that_rare_inputs_regrow_is_harmless_unless_the_old_one_is_copied_in() {
    let with = |then: &str, allocations| {
        let source = format!("for n in sizes:\n    kept = torch.empty(n)\n    {then}\n");
        let mut recording =
            list(Recording::training(100).with_source(&source), 1, |step| 20 * (1 + step / 20));
        let site = &mut recording.memory().sites[0];
        (site.largest, site.allocations, site.active_steps) = (120 * MIB, allocations, allocations);
        harmless(changed(recording, |it| it.path.links = vec![Link::Key("scratch".into())]))
    };
    assert_eq!(with("pass", 6), Some(Harmless::Regrown));
    assert_eq!([with("kept[:len(old)] = old", 6), with("pass", 100)], [None, None]);
    assert_eq!(with("pass\nkept[:len(old)] = old", 6), None, "after its block");
}

#[test]
fn garbage_piles_up_also_where_its_line_makes_many_temporaries() {
    let mut recording = list(Recording::training(100), 12, |step| 4 * (step % 16));
    let site = &mut recording.memory().sites[0];
    site.allocations = 7 * site.active_steps;
    let recording = changed(recording, |holding| {
        holding.path.root = Root::Cycle { name: "descend".into(), around: Vec::new(), defined_at: None };
        holding.blocks[0].bytes = 48 * MIB;
    });
    assert_eq!(Vec::from_iter(recording.diagnosis().findings.iter().map(Finding::cause)), [Cause::Cycle]);
}

#[test]
fn an_optimizers_state_is_harmless_while_the_parameters_stay_the_same() {
    let with = |later_parameters| {
        let mut recording = changed(growing(), |it| {
            it.path.links = vec![Link::Attribute("state".into()), Link::Item, Link::Key("exp_avg".into())];
            (it.counts, it.blocks[0].parameters) = (vec![1, 1, 40, 40], later_parameters * MIB);
        });
        let model =
            Holding { blocks: vec![Held { parameters: 50 * MIB, ..Held::default() }], ..Holding::default() };
        recording.process().censuses[0].step = 40;
        recording
            .process()
            .censuses
            .insert(0, whyoom_evidence::Census { holdings: vec![model], ..Default::default() });
        harmless(recording)
    };
    assert_eq!([with(50), with(90)], [Some(Harmless::FollowsParameters), None]);
}

#[test]
fn entries_that_replace_those_of_an_earlier_line_are_harmless() {
    let with = |earlier: fn(Step) -> u64| {
        let mut recording = list(Recording::training(200), 40, |step| step.saturating_sub(100));
        recording.memory().sites[0].first_step = 101;
        recording.site(3, earlier);
        recording.diagnosis().findings.len()
    };
    assert_eq!([with(|step| step.min(200 - step)), with(|step| step.min(100))], [0, 1]);
}

#[test]
fn a_collection_like_those_that_its_line_has_released_is_harmless() {
    let with_earlier_at = |line| {
        let mut recording = list(Recording::training(200), 40, |step| step.saturating_sub(140));
        recording.site(line, |step| if step < 140 { step % 35 } else { 0 });
        harmless(recording)
    };
    assert_eq!([with_earlier_at(2), with_earlier_at(3)], [Some(Harmless::ReleasedBefore), None]);
}

#[test]
fn what_is_prepared_for_the_main_loop_is_harmless() {
    let with = |first, then| harmless(list(Recording::of(&[(first, 100), then]), 40, |step| step.min(100)));
    assert_eq!(with(PhaseKind::Evaluation, (PhaseKind::Training, 50)), Some(Harmless::FilledBeforeMainLoop));
    assert_eq!(with(PhaseKind::Evaluation, (PhaseKind::Training, 10)), None, "it was the main work itself");
    assert_eq!(with(PhaseKind::Training, (PhaseKind::Evaluation, 50)), None);
}

#[test]
fn a_holder_with_a_limit_is_judged_by_where_it_will_stop() {
    let with = |limit| {
        harmless(changed(growing(), |it| (it.types[0], it.limit) = ("collections.deque".into(), Some(limit))))
    };
    assert_eq!(
        [with(300), with(5000)],
        [Some(Harmless::WillStop(Limit { items: 300, bytes: 300 * MIB, fits: true })), None]
    );
}

#[test]
fn a_limit_does_not_excuse_items_that_grow() {
    let deque = changed(growing(), |it| (it.types[0], it.limit) = ("collections.deque".into(), Some(40)));
    assert_eq!(harmless(deque), None);
}

#[test]
fn a_collection_that_is_made_once_and_then_dropped_is_harmless_unless_it_is_trainings() {
    let with = |kind, left| {
        let recording = Recording::of(&[(kind, 100), (PhaseKind::Evaluation, 10)]);
        list(recording, 40, move |step| if step <= 100 { step } else { left })
    };
    assert_eq!(harmless(with(PhaseKind::Evaluation, 0)), Some(Harmless::UsedOnce));
    assert_eq!(harmless(with(PhaseKind::Evaluation, 100)), None);
    let problem = with(PhaseKind::Training, 0).diagnosis().findings.remove(0).problem;
    assert!(matches!(problem, Problem::Leak(Leak { released_later: true, .. })));
}

#[test]
fn history_is_noted_however_small_and_short_the_run() {
    let mut recording = as_history(list(Recording::training(5), 3, |step| step));
    recording.memory().sites[0].live = (0..=5).map(|step| (step, 512 * step)).collect();
    assert!(matches!(recording.diagnosis().notes[..], [Note::SlowGrowth { is_history: true, .. }]));
}

#[test]
fn history_that_each_epoch_drops_is_noted_however_small() {
    let notes = as_history(list(Recording::training(100), 8, |step| step % 10)).diagnosis().notes;
    assert!(matches!(notes[..], [Note::SlowGrowth { is_history: true, .. }]));
}

#[test]
fn a_tensor_that_passes_between_two_callers_of_its_line_is_judged_as_one() {
    for steps in [120, 24_000] {
        let with = |size: &dyn Fn(Step) -> u64| {
            let (mut recording, is_validating) = (Recording::training(steps), |step| step % 30 >= 20);
            for validates in [false, true] {
                recording.site(2, |step| if is_validating(step) == validates { size(step) } else { 0 });
                recording.held_in("kept", 1);
            }
            Vec::from_iter(recording.diagnosis().findings.iter().map(Finding::bytes_per_step))
        };
        let rate = with(&|step| step)[0].unwrap();
        assert!((0.97..1.03).contains(&share(rate, MIB)), "{rate}");
        assert_eq!(with(&|step| 10 * (step % 30)), []);
    }
}

fn holders_of(recording: Recording) -> Vec<String> {
    let path = |finding: Finding| match finding.holder {
        Some(Holder::Path(path)) => path.to_string(),
        other => panic!("{other:?}"),
    };
    recording.diagnosis().findings.into_iter().map(path).collect()
}

fn observe(recording: &mut Recording, holder: HolderPath, change: Change, line: u32) {
    let stores = vec![Store { stack: recording.stack(line), change, times: 1 }];
    let after = if change == Change::Added { 17 } else { 16 };
    recording.process().observations.push(Observation { holder, before: 16, after, stores });
}

#[test]
fn growth_after_an_early_census_goes_to_the_holder_that_was_still_gaining() {
    let mut recording = list(Recording::training(200), 18, |step| step);
    let ring = recording.held_in("ring", 16).path.clone();

    let mut by_census = recording.clone();
    let mut earlier = by_census.process().censuses[0].clone();
    earlier.holdings.remove(0);
    by_census.process().censuses.insert(0, earlier);
    assert_eq!(holders_of(by_census), ["kept[*]"]);

    observe(&mut recording, ring, Change::Replaced, 3);
    assert_eq!(holders_of(recording), ["kept[*]"]);
}

#[test]
fn a_store_that_was_seen_is_blamed_even_with_no_source() {
    let mut recording = growing();
    let holder = recording.process().censuses[0].holdings[0].path.clone();
    observe(&mut recording, holder, Change::Added, 7);
    let blame = recording.diagnosis().findings.remove(0).blame.unwrap();
    assert_eq!((blame.line.at.line, blame.basis), (7, Basis::Observed));
}

#[test]
fn a_loop_stores_nothing_in_its_own_variable() {
    let basis = |line: &str| {
        let recording = growing().with_source(&format!("while True:\n    pass\n{line}\n    pass\n"));
        let mut recording = changed(recording, |it| it.path.links = vec![Link::Graph]);
        let holder = recording.process().censuses[0].holdings[0].path.clone();
        observe(&mut recording, holder, Change::Added, 3);
        recording.diagnosis().findings.remove(0).blame.unwrap().basis
    };
    assert_eq!(
        ["for kept in totals:", "if kept := more():"].map(basis),
        [Basis::Allocation, Basis::Observed]
    );
}

#[test]
fn a_container_inside_an_item_is_known_by_that_items_class() {
    let recording = changed(growing(), |it| {
        it.path.links = vec![Link::Item, Link::Attribute("outputs".into()), Link::Item];
        (it.counts, it.types) =
            (vec![1, 1, 1, 40], ["list", "Logger", "list", "Tensor"].map(String::from).into());
    });
    let owner = Some(Owner::Instance { class: "Logger".into(), attribute: "outputs".into() });
    assert_eq!(recording.diagnosis().findings[0].problem, Leak { owner, ..Leak::default() }.into());
}

#[test]
fn nothing_excuses_growth_that_filled_the_memory() {
    let mut recording =
        changed(growing(), |it| (it.types[0], it.limit) = ("collections.deque".into(), Some(300)));
    recording.process().oom = Some(OutOfMemory { device: CARD, ..OutOfMemory::default() });
    assert_eq!(harmless(recording), None);
}

#[test]
fn garbage_is_as_large_as_it_ever_is_at_once() {
    // The young is collected every 20 steps, and what survives that once in 60.
    let with = |young: u64| {
        let garbage = list(Recording::training(240), 8, |step| step % 20 * young + step % 60 / 20 * 9);
        let cycle = Root::Cycle { name: "node".into(), around: vec![], defined_at: None };
        let diagnosis = changed(garbage, |it| it.path.root = cycle).diagnosis();
        (diagnosis.findings.len(), diagnosis.notes.len())
    };
    assert_eq!([with(1), with(0)], [(1, 0), (0, 1)]);
}

#[test]
fn a_queue_is_given_a_limit_only_if_its_reader_takes_something() {
    let source = "import queue, threading; kept = queue.Queue(); threading.Thread(target=write).start()\n\
                  for x in loader: kept.put(model(x))\n";
    let with = |size: u64| {
        let mut recording = list(Recording::training(100).with_source(source), 40, |step| step);
        recording.memory().sites[0].largest = size * MIB;
        let recording = changed(recording, |it| it.path.links.insert(0, Link::Attribute("queue".into())));
        let finding = recording.diagnosis().findings.remove(0);
        (matches!(finding.advice, Some(whyoom_blame::Advice::QueueNotRead { .. })), finding.patch.is_some())
    };
    assert_eq!([with(1), with(2)], [(true, false), (false, true)]);
}

#[test]
fn a_second_stage_that_no_census_saw_fills_the_holder_of_the_first() {
    let stages = Recording::of(&[(PhaseKind::Training, 50); 2]);
    let mut recording = list(stages, 40, |step| step.min(50));
    let later = recording.site(2, |step| 2 * step.saturating_sub(50));
    (later.phase, later.first_step, later.last_step) = (1, 51, 100);
    let found = recording.diagnosis().findings;
    assert_eq!(found.iter().map(Finding::cause).collect::<Vec<_>>(), [Cause::Retained]);
    assert!(found[0].bytes > Some(140 * MIB), "{:?}", found[0].bytes);
}

#[test]
fn failures_that_have_paused_are_no_buffer_that_is_full() {
    let paused = || list(Recording::training(100), 40, |step| step.min(40));
    assert_eq!(harmless(paused()), Some(Harmless::Levelled { until: 40 }));
    let errors = changed(paused(), |it| it.path.links.push(Link::Attribute("__traceback__".into())));
    assert_eq!(harmless(errors), None);
    let capped = paused().with_source("kept = []\nfor x in loader: kept.append(x); del kept[:-5]\n");
    let errors = changed(capped, |it| it.path.links.push(Link::Attribute("__traceback__".into())));
    assert_eq!(harmless(errors), Some(Harmless::Levelled { until: 40 }));
}

#[test]
fn rare_growth_has_not_stopped_if_its_line_runs_again_at_the_end() {
    let with = |last_step: Step, total: u64| {
        let mut recording = list(Recording::training(100), 40, |step| step.min(40) / 10 * 20);
        let site = &mut recording.memory().sites[0];
        (site.active_steps, site.last_step, site.total) = (5, last_step, total * MIB);
        harmless(recording)
    };
    let levelled = Some(Harmless::Levelled { until: 40 });
    assert_eq!([with(100, 100), with(40, 80), with(100, 300)], [None, levelled, levelled]);
}

#[test]
fn a_list_is_cleared_after_each_epoch_only_if_there_are_more_epochs() {
    const SOURCE: &str = "class Scores:
    def __init__(self): self.rows = []
    def add(self, x): self.rows.append(x)
    def on_epoch_end(self):
        print(sorted(self.rows))
scores = Scores()
for epoch in range(epochs):
    for x in batches:
        scores.add(model(x))
    scores.on_epoch_end()
";
    let is_patched = |step_line, passes, ending| {
        let mut recording = Recording::training(100).with_source(SOURCE);
        recording.site(9, |step| step);
        let holding = recording.held_in("scores", 40);
        holding.path.links.insert(0, whyoom_evidence::Link::Attribute("rows".into()));
        holding.types.insert(0, "Scores".into());
        holding.counts.insert(0, 1);
        let stack = recording.stack(step_line);
        let phase = &mut recording.process().phases[0];
        (phase.stack, phase.passes) = (stack, passes);
        recording.run.job.ending = Some(ending);
        recording.diagnosis().findings[0].patch.is_some()
    };
    let (ended, stopped) = (whyoom_evidence::Ending::Exit(0), whyoom_evidence::Ending::Stopped);
    assert!(!is_patched(8, 1, ended));
    assert!(is_patched(8, 4, ended) && is_patched(8, 1, stopped));
    // Here each epoch is a step.
    assert!(is_patched(7, 1, ended));
}

#[test]
fn a_history_that_a_census_saw_early_in_a_short_loop_is_a_leak_if_it_was_seen_to_be_chained() {
    let source = "for batch in loader:\n    loss = model(batch)\n    kept += loss\n";
    let short_loop = |is_seen: bool| {
        let mut recording =
            as_history(list(Recording::training(200).with_source(source), 2, |step| step % 8));
        let holder = recording.process().censuses[0].holdings[0].path.clone();
        if is_seen {
            observe(&mut recording, holder, Change::Replaced, 3);
        }
        harmless(recording)
    };
    assert_eq!([true, false].map(short_loop), [None, Some(Harmless::ShortLived)]);
}

#[test]
fn a_path_is_one_finding_whichever_of_its_containers_seemed_to_collect() {
    let mut recording = Recording::training(100);
    for (line, counts) in [(2, vec![1, 1, 40]), (3, vec![1, 10, 40])] {
        recording.site(line, |step| step);
        let holding = recording.held_in("probes", 40);
        holding.path.links.push(Link::Item);
        (holding.counts, holding.types) = (counts, ["list", "dict", "Tensor"].map(String::from).into());
    }
    let findings = recording.diagnosis().findings;
    assert_eq!(Vec::from_iter(findings.iter().map(Finding::bytes_per_step)), [Some(2 * MIB)]);
}

#[test]
fn garbage_counts_with_its_teeth_where_the_level_beneath_them_grows() {
    let in_cycle = |holding: &mut Holding| {
        holding.path.root = Root::Cycle { name: "Record".into(), around: Vec::new(), defined_at: None };
    };
    let recording = list(Recording::training(60), 30, |step| step % 10 * 3 + step / 10 * 5);
    let findings = changed(recording, in_cycle).diagnosis().findings;
    assert_eq!(Vec::from_iter(findings.iter().map(Finding::cause)), [Cause::Cycle]);
}
