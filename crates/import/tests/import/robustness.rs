//! Seeded property tests. Damaged input must not panic, and what is read of it must add up.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use whyoom_import::{Imported, read};

use crate::logs::{MESSAGE, TRACEBACK};
use crate::writer::{History, run};

fn damaged(whole: Vec<u8>) -> impl Strategy<Value = Vec<u8>> {
    vec((any::<Index>(), 0..3_usize, vec(any::<u8>(), 0..3)), 1..4).prop_map(move |edits| {
        let mut bytes = whole.clone();
        for (at, removed, added) in edits {
            let at = at.index(bytes.len() - removed);
            bytes.splice(at..at + removed, added);
        }
        bytes
    })
}

fn snapshot() -> Vec<u8> {
    let mut history = History::default();
    (0..3).for_each(|_| history.train());
    history.fail(1 << 30, &[]);
    history.snapshot().pickled()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_damaged_snapshot_is_refused_or_adds_up(bytes in damaged(snapshot())) {
        if let Ok(Imported::Snapshot(run)) = read("file", &bytes[..]) {
            for memory in &run.processes[0].memories {
                let summit = memory.summit.as_ref().unwrap();
                prop_assert_eq!(summit.shares.iter().map(|share| share.bytes).sum::<u64>(), summit.bytes);
                prop_assert!(Some(memory.last) <= memory.last_reserved);
            }
        }
    }

    #[test]
    fn a_damaged_log_is_refused_or_points_into_itself(bytes in damaged(format!("{TRACEBACK}{MESSAGE}").into_bytes())) {
        if let Ok(Imported::Log(crash)) = read("file", &bytes[..]) {
            prop_assert!(crash.failure.line as usize <= bytes.split(|&byte| byte == b'\n').count());
        }
    }

    #[test]
    fn the_peak_is_that_of_the_events_kept(moves in vec((1..5000_u64, any::<Option<Index>>()), 1..60), lost: Index) {
        let (mut history, mut live, mut levels) = (History::default(), Vec::new(), vec![0]);
        for (size, freed) in moves {
            match freed.filter(|_| !live.is_empty()) {
                Some(freed) => {
                    let (address, _) = live.remove(freed.index(live.len()));
                    history.free(address);
                }
                None => live.push((history.allocate(size, &[]), size)),
            }
            levels.resize(history.events.len() + 1, live.iter().map(|(_, size)| size).sum::<u64>());
        }
        history.allocate(0, &[]);
        let lost = lost.index(levels.len());
        history.events.drain(..lost);
        // With no request left to show that they are recorded, a completion counts as the free.
        prop_assume!(lost == 0 || levels[lost] != levels.get(lost + 1).copied().unwrap_or(u64::MAX));
        let peak = run(&history.snapshot()).processes[0].memories[0].peak_requested;
        prop_assert_eq!(peak, levels[lost..].iter().copied().max());
    }
}
