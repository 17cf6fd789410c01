//! What `whyoom/_experiments.py` is told, and the files that it leaves beside the recording.

use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;

use whyoom_diagnose::{count_steps, diagnose};
use whyoom_evidence::{Process, Run, Step};
use whyoom_prove::isolate::{self, Variant};
use whyoom_prove::{LoaderSample, Trial};
use whyoom_report::model::{self, json_name};

/// An experiment's name and arguments.
pub const VARIABLE: &str = "WHYOOM_EXPERIMENT";

/// Asks for a description of the model.
pub const WORKLOAD: &str = "workload";

/// Asks for what the program prints, and for digests of the losses, which can be compared only with others made
/// for the same value.
pub fn results() -> String {
    let [high, low] = [0, 1].map(|_| RandomState::new().hash_one(()));
    format!("results {high:016x}{low:016x}")
}

pub fn of(variant: Variant, steps: Step) -> Option<String> {
    let name = json_name(model::Variant::from(variant));
    match variant {
        Variant::LoaderAlone => Some(format!("{name} {steps}")),
        Variant::Unchanged => None,
        _ => isolate::settings(variant).is_empty().then_some(name),
    }
}

/// Diagnoses a run, and takes the experiment's files out of its `folder`.
pub fn trial(mut run: Run, folder: &Path) -> Trial {
    count_steps(&mut run);
    let take = |kind: &str, process: &Process| {
        let path = folder.join(format!("{kind}-{}", process.pid));
        let bytes = fs::read(&path).unwrap_or_default();
        let _ = fs::remove_file(path);
        bytes
    };
    let mut processes = Vec::from_iter(&run.processes);
    processes.sort_by_key(|process| process.rank);
    let files = |kind: &str| -> Vec<Vec<u64>> {
        processes
            .iter()
            .map(|process| take(kind, process))
            .filter(|bytes| !bytes.is_empty())
            .map(|bytes| bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect())
            .collect()
    };
    let samples = files("loader").into_iter().max_by_key(Vec::len).unwrap_or_default();
    let mains = processes.iter().filter(|process| !process.worker);
    let text = |stream, process| String::from_utf8_lossy(&take(stream, process)).into_owned();
    let printed =
        mains.map(|it| ["printed-stdout", "printed-stderr"].map(|stream| text(stream, it))).collect();
    // Workers print in any order, and a helper process may not have been recorded.
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_name().as_encoded_bytes().starts_with(b"printed-") {
            let _ = fs::remove_file(entry.path());
        }
    }
    Trial {
        printed,
        diagnosis: diagnose(std::slice::from_ref(&run)),
        losses: files("losses"),
        applied: folder.join("applied").exists(),
        loader_samples: samples
            .as_chunks()
            .0
            .iter()
            .map(|&[step, host, card]| LoaderSample { step, host, card })
            .collect(),
        run,
    }
}
