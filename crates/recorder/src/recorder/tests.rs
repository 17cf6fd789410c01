//! A recorder that is fed made-up stacks, with no interpreter.

use std::sync::Arc;

use whyoom_evidence::{Device, Source};

use super::*;
use crate::accounts::{Allocation, BlockKind};
use crate::locator::{Call, CodeInfo, Parsed, Snapshot};

const PROGRAM: &str = "for _ in range(9):\n    a = make()\n    b = make()\n";

fn at_line(line: u32) -> Snapshot {
    let first = Frame { file: "train.py".into(), line: 1, function: "<module>".into(), user: true };
    let frame = Frame { line, ..first.clone() };
    let code =
        Arc::new(CodeInfo { address: 8, first, is_generator: false, has_locals: false, variables: vec![] });
    let call = Call { depth: 0, code, frame, offset: line, expression: [line as i32; 4], values: vec![] };
    Snapshot { calls: vec![call], hash: line.into(), generation: 0, thread: 1, is_time_up: false }
}

/// The evidence of nine turns that each keep one block, with the file coming after `late` of them.
fn record(late: usize) -> Process {
    let mut recorder = Recorder::new(Settings::default(), None);
    let parsed = Parsed::new("train.py".into(), Some(Source::Text(PROGRAM.into())), true);
    let device = Device::Cuda(0);
    for turn in 0..9 {
        if turn == late {
            assert_eq!(recorder.pending.take().read_sources, late > 0);
            recorder.add_source(&parsed);
        }
        for (line, address) in [(2, 1000 + turn), (3, 1)] {
            let block = Allocation { device, address, size: 100, kind: BlockKind::Tensor };
            recorder.enqueue(Event::Allocate(block), Some(at_line(line)));
        }
        recorder.enqueue(Event::Free { device, address: 1, by_backward: false }, None);
    }
    let loops = recorder.locator.steps.now().tick;
    let mut process = Process {
        steps: loops,
        memories: recorder.accounts.snapshot(recorder.locator.steps.now()),
        ..Process::default()
    };
    recorder.locator.steps.write_to(&mut process);
    process
}

#[test]
fn a_file_that_comes_late_changes_nothing() {
    let prompt = record(0);
    assert_eq!((prompt.steps, prompt.memories[1].last), (9, 800));
    assert_eq!(record(1), prompt);
    assert_eq!(record(8), prompt);
}

#[test]
fn a_file_that_never_comes_loses_no_block() {
    let mut recorder = Recorder::new(Settings::default(), None);
    for address in 1..=5000 {
        let block = Allocation { device: Device::Cpu, address, size: 1, kind: BlockKind::Tensor };
        recorder.enqueue(Event::Allocate(block), Some(at_line(2)));
    }
    assert!(recorder.backlog.len() < 1000);
    recorder.work_off_backlog(true);
    assert_eq!(recorder.accounts.live_bytes(), 5000);
}
