//! `worker-copy`.

use whyoom_diagnose::causes::worker_copy::WorkerCopy;
use whyoom_evidence::units::size;

use super::{Subject, Words};

const READ: &str = "read here, in every worker";

pub fn words(copy: &WorkerCopy, subject: &Subject) -> Words {
    let finding = subject.finding;
    let summary = match finding.growth {
        Some(trend) => format!(
            "a DataLoader worker copies {} of its parent's memory per batch, only by reading it ({} so far)",
            size(finding.bytes_per_step().unwrap_or(0)),
            size(trend.bytes)
        ),
        None => format!(
            "DataLoader workers copy {} of their parent's memory with their first batches, only by reading it",
            size(finding.bytes.unwrap_or(0))
        ),
    };
    Words {
        title: "workers",
        summary,
        details: vec![format!(
            "Reading an object changes its reference count, so each worker ends up with its own copy of all {}.",
            size(copy.whole)
        )],
        label: if copy.blames_creation { "made here, as separate Python objects" } else { READ }.into(),
        other_lines: Vec::from_iter(copy.read_at.clone().map(|line| (line, READ.into()))),
        advice: "keep this data in one NumPy array, tensor or Arrow table, which has no reference count for each item"
            .into(),
        ..Words::default()
    }
}
