//! `worker-copy`: a forked worker that only reads a Python object still writes its reference count,
//! and so gets its own copy of the page.

use whyoom_evidence::units::MIB;
use whyoom_evidence::{Bytes, Holding, HostSample, Link, Step};
use whyoom_knowledge::frameworks::usage;

use crate::context::{Context, Results};
use crate::thresholds::{SLOW_HOST_GROWTH, scale, total};
use crate::trend::{self, Shape};
use crate::{Finding, Holder, Line, MemoryId, holders};

/// A container of fewer objects cannot spread over many pages.
const MANY_OBJECTS: u64 = 1000;
/// The collector dirties every library's objects too, so up to this many times the dataset's are copied.
const BESIDE_DATASET: Bytes = 3;
/// With no growth to go by, the dataset's objects must be this part of what was copied, and that must be this much.
const DATASET_SHARE: f64 = 0.75;
const COPIED_AT_ONCE: Bytes = 48 * MIB;
/// A trend leaves out the first batches, which are too much of a worker that makes no more than these.
const FEW_BATCHES: Step = 8;

#[derive(Clone, Debug, PartialEq)]
pub struct WorkerCopy {
    /// The size of the objects, all of which each worker will copy in the end.
    pub whole: Bytes,
    pub read_at: Option<Line>,
    /// Whether the blamed line is the one that makes the objects, rather than `read_at`.
    pub blames_creation: bool,
}

pub(super) fn find(cx: &Context, results: &mut Results) {
    results.findings.extend(examine(cx));
}

/// What a worker had copied by the end of its first batch, as when each sample reads from all over the dataset: its
/// own pages, beyond what it had grown by since the fork.
fn copied_at_once(cx: &Context) -> Option<Bytes> {
    let (first, parent) = (cx.process.host.first()?, cx.parent()?);
    let is_before_fork = |sample: &&HostSample| parent.started + sample.seconds <= cx.process.started;
    let at_fork = parent.host.iter().rfind(is_before_fork).or(parent.host.first())?;
    let grown =
        first.anonymous.saturating_sub(at_fork.anonymous).max(first.tensors.saturating_sub(at_fork.tensors));
    first.private_dirty?.checked_sub(grown).filter(|&bytes| bytes >= COPIED_AT_ONCE)
}

/// What a worker of too few batches for a trend had copied from its start to its end, if each batch added to that.
fn copied_in_few_batches(copied: &[(Step, Bytes)]) -> Option<Bytes> {
    let ((_, first), (batches, last)) = (*copied.first()?, *copied.last()?);
    let always_rises = copied.is_sorted_by(|earlier, later| earlier.1 < later.1);
    last.checked_sub(first)
        .filter(|&bytes| batches <= FEW_BATCHES && always_rises && bytes >= SLOW_HOST_GROWTH)
}

fn examine(cx: &Context) -> Option<Finding> {
    let samples = Some(&cx.process.host).filter(|_| cx.process.worker && cx.process.forked)?;
    // Pages that become private without the worker growing are ones that it already had.
    let offset = samples.iter().map(|sample| sample.anonymous).max()?;
    let copied = samples.iter().filter_map(|sample| {
        Some((sample.step, sample.private_dirty?.saturating_add(offset - sample.anonymous)))
    });
    let copied: Vec<_> = copied.collect();
    let trend = trend::of_samples(copied.iter().copied())
        .filter(|trend| trend.shape != Shape::Sawtooth && trend.bytes >= SLOW_HOST_GROWTH);
    let (bytes, least_objects) = match trend {
        Some(trend) => (trend.bytes, trend.bytes / BESIDE_DATASET),
        None => copied_at_once(cx)
            .or_else(|| copied_in_few_batches(&copied))
            .map(|bytes| (bytes, scale(bytes, DATASET_SHARE)))?,
    };

    let census = cx.censuses.last().copied().or_else(|| cx.parent()?.censuses.last())?;
    let is_large = |holding: &&Holding| {
        !usage::is_source_cache(holding)
            && holding.path.links.contains(&Link::Item)
            && holding.counts.iter().any(|&count| count >= MANY_OBJECTS)
    };
    let weight = |group: &Vec<&Holding>| total(group.iter().map(|holding| holding.object_bytes));
    let groups = holders::by_key(census).into_values().filter(|group| group.iter().any(is_large));
    let group = groups.max_by_key(weight).filter(|group| weight(group) >= least_objects)?;
    let main = *group.iter().max_by_key(|holding| holding.object_bytes)?;

    let (read, created) = (cx.program.read_at(&main.path), cx.program.created_at(&main.path));
    // Pages become a worker's own in other ways too, so a level counts only against what its samples read.
    if trend.is_none() && read.is_none() {
        return None;
    }
    let copy = WorkerCopy {
        whole: weight(&group),
        read_at: read.as_ref().map(|spot| cx.line_at(spot)),
        blames_creation: created.is_some(),
    };
    Some(Finding {
        bytes: Some(bytes),
        growth: trend,
        holder: Some(Holder::Path(main.path.clone())),
        contents: holders::contents(main),
        blame: created.or(read).map(|spot| cx.blame_spot(&spot)),
        certain: true,
        ..cx.finding(copy, MemoryId::Host)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::Recording;

    #[test]
    fn a_worker_of_few_batches_has_copied_what_each_of_them_added() {
        let copied = |levels: &[Bytes]| {
            copied_in_few_batches(&Vec::from_iter((0..).zip(levels.iter().map(|it| it * MIB))))
        };
        assert_eq!(copied(&[5, 11, 16, 19, 23]), Some(18 * MIB));
        assert_eq!([copied(&[5, 23, 23, 23]), copied(&[5, 6, 7, 8])], [None; 2]);
    }

    fn in_worker(recording: Recording, host: Vec<HostSample>) -> Option<Finding> {
        let mut run = recording.finished();
        let parent = run.processes[0].pid;
        run.processes.push(whyoom_evidence::Process {
            pid: parent + 1,
            parent,
            worker: true,
            forked: true,
            host,
            ..Default::default()
        });
        let program = whyoom_blame::Program::of(&run);
        examine(&Context::new(&run, &run.processes[1], &program))
    }

    #[test]
    fn pythons_copy_of_source_files_is_no_dataset() {
        let is_blamed = |module: &str| {
            let mut recording = Recording::training(20);
            recording.site(2, |_| 0);
            let held = recording.held_in("cache", 5000);
            held.path.root = whyoom_evidence::Root::Global {
                module: module.into(),
                file: String::new(),
                name: "cache".into(),
            };
            held.object_bytes = 20 * MIB;
            let sample = |step| HostSample { step, private_dirty: Some(step * MIB), ..HostSample::default() };
            in_worker(recording, (0..30).map(sample).collect()).is_some()
        };
        assert_eq!([is_blamed("corpus"), is_blamed("linecache")], [true, false]);
    }

    #[test]
    fn a_worker_of_one_batch_has_copied_what_it_owns_beyond_its_growth() {
        let source = "import torch\npoints = read()\nclass Cloud(torch.utils.data.Dataset):\n    \
                      def __getitem__(self, at):\n        return points[at]\nCloud()\n";
        let copied = |name: &str, objects: Bytes, grown: Bytes| {
            let mut recording = Recording::training(20).with_source(source);
            recording.site(2, |_| 0);
            recording.held_in(name, 5000).object_bytes = objects * MIB;
            recording.process().host = vec![HostSample { anonymous: 400 * MIB, ..HostSample::default() }];
            let sample = HostSample {
                anonymous: (400 + grown) * MIB,
                private_dirty: Some(80 * MIB),
                ..HostSample::default()
            };
            in_worker(recording, vec![sample]).and_then(|finding| finding.bytes)
        };
        assert_eq!(copied("points", 70, 5), Some(75 * MIB));
        assert_eq!([copied("points", 70, 60), copied("points", 20, 5), copied("notes", 70, 5)], [None; 3]);
    }
}
