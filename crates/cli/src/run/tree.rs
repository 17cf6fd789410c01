//! The memory of the program's whole process tree, sampled from outside.

use whyoom_evidence::{Job, TreeSample};
use whyoom_system::{is_census, proportional, resident_of, tree};

const MOST_SAMPLES: usize = 512;

/// Adds a sample, unless this is a moment that would mislead: while a process starts or ends, or a
/// census child shares the program's pages, the shares do not add up.
pub fn sample(job: &mut Job, root: u32, seconds: f64) {
    let processes = tree(root);
    if processes.iter().any(|&pid| is_census(pid)) {
        return;
    }
    let mut sample = TreeSample { seconds, ..TreeSample::default() };
    // A lone process shares with nobody in the tree, so it is spared the walk over its page tables.
    let measure = if processes.len() == 1 { resident_of } else { proportional };
    for share in processes.iter().filter_map(|&pid| measure(pid)) {
        sample.bytes += share.anonymous + share.shared;
        sample.files += share.files;
        sample.processes += 1;
    }
    if sample.processes == 0 || tree(root) != processes {
        return;
    }
    job.tree_peak = job.tree_peak.max(Some(sample.bytes));
    job.tree.push(sample);
    if job.tree.len() > MOST_SAMPLES {
        let spacing = 2.0 * seconds / MOST_SAMPLES as f64;
        job.tree.dedup_by_key(|sample| (sample.seconds / spacing) as u64);
    }
}
