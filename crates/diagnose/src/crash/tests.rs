use whyoom_evidence::Figures;
use whyoom_evidence::units::{GIB, MIB};

use super::*;

/// A card's figures, in MiB.
fn card(requested: u64, capacity: u64, free: u64, allocated: u64, reserved: u64) -> Figures {
    let [requested, capacity, free, allocated, reserved] =
        [requested, capacity, free, allocated, reserved].map(|mebibytes| Some(mebibytes * MIB));
    Figures { device: Some(0), requested, capacity, free, allocated, reserved, ..Figures::default() }
}

fn explained(failure: Failure) -> Report {
    explain_crash(&Crash { log: "log".into(), failure, ranks: Vec::new(), errors: 1 })
}

fn on_cuda(figures: Figures) -> Failure {
    Failure { kind: FailureKind::Allocator(Backend::Cuda), figures, ..Failure::default() }
}

fn cause(figures: Figures) -> Option<Cause> {
    explained(on_cuda(figures)).findings.first().map(|finding| finding.cause)
}

#[test]
fn clear_arithmetic_makes_a_finding() {
    assert_eq!(cause(card(20_000, 16_000, 14_000, 1000, 1200)), Some(Cause::TooBig));
    assert_eq!(cause(card(500, 16_000, 100, 10_000, 15_400)), Some(Cause::Fragmentation));
    assert_eq!(cause(card(20, 16_000, 10, 3000, 3100)), Some(Cause::CrowdedOut));
    assert_eq!(
        cause(Figures { allowed: Some(GIB), ..card(2, 16_000, 14_000, 1000, 1020) }),
        Some(Cause::CrowdedOut)
    );
}

#[test]
fn this_process_under_another_id_is_not_another_process() {
    let figures = |processes| Figures { processes, ..card(20, 16_000, 10, 3000, 3100) };
    assert_eq!(cause(figures(vec![(7, 15_900 * MIB)])), Some(Cause::Native));
    let shared = explained(on_cuda(figures(vec![(7, 3500 * MIB), (8, 12 * GIB)])));
    assert!(shared.findings[0].details[0].ends_with("process 8 has 12 GiB"));
}

#[test]
fn a_full_card_and_mild_waste_are_inconclusive() {
    let full = explained(on_cuda(card(200, 24_000, 100, 23_000, 23_300)));
    assert!(full.verdict == Verdict::Inconclusive && full.summary.starts_with("cuda:0 is full"));
    let mild = explained(on_cuda(card(400, 6000, 200, 3700, 4300)));
    let maybe: Vec<_> = mild.notes.iter().filter(|note| note.kind == NoteKind::Possibility).collect();
    assert!(mild.verdict == Verdict::Inconclusive && mild.findings.is_empty());
    assert!(
        ["a spike", "fragmentation"]
            .iter()
            .all(|word| maybe.iter().any(|note| note.message.starts_with(word)))
    );
}

#[test]
fn exactly_nothing_free_does_not_show_another_process() {
    assert_eq!(cause(card(7000, 16_000, 0, 3000, 3100)), None);
}

#[test]
fn cache_that_could_not_have_held_the_request_is_not_blamed() {
    assert_eq!(cause(card(7000, 16_000, 100, 11_000, 15_400)), None);
}

#[test]
fn only_a_huge_request_blames_the_line_and_the_command_is_safe_to_paste() {
    let frame =
        Frame { file: "my job/$(reboot).py".into(), line: 4, function: "<module>".into(), user: true };
    let report = |figures| {
        explained(Failure { traceback: vec![(frame.clone(), Some("f(x)".into()))], ..on_cuda(figures) })
    };
    let huge = report(card(20_000, 16_000, 14_000, 1000, 1200));
    assert_eq!(
        (huge.findings[0].blame.as_ref().unwrap().line, huge.findings[0].marks[0].text.as_str()),
        (4, "f(x)")
    );
    assert!(huge.notes.last().unwrap().message.ends_with("\nwhyoom run 'my job/$(reboot).py'"));
    let crowded = report(card(20, 16_000, 10, 3000, 3100));
    assert_eq!((&crowded.findings[0].blame, crowded.oom.unwrap().at.unwrap().line), (&None, 4));
}
