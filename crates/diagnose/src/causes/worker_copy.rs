//! `worker-copy`: a forked worker that only reads a Python object still writes its reference count,
//! and so gets its own copy of the page.

use whyoom_evidence::units::size;
use whyoom_evidence::{Holding, Link};

use crate::holders;
use crate::scene::{Results, Scene};
use crate::thresholds::{SLOW_HOST_GROWTH, scale};
use crate::trend::{self, Shape};
use crate::{Cause, Finding};

/// A container of fewer objects cannot spread over many pages.
const MANY_OBJECTS: u64 = 1000;

pub fn find(scene: &Scene, results: &mut Results) {
    results.findings.extend(examine(scene));
}

fn examine(scene: &Scene) -> Option<Finding> {
    let samples = Some(&scene.process.host).filter(|_| scene.process.worker && scene.process.forked)?;
    // Pages that become private without the worker growing are ones that it already had.
    let offset = samples.iter().map(|sample| sample.anonymous).max()?;
    let copied = samples.iter().filter_map(|sample| {
        Some((sample.step, sample.private_dirty?.saturating_add(offset - sample.anonymous)))
    });
    let trend = trend::of_samples(copied)
        .filter(|trend| trend.shape != Shape::Sawtooth && trend.bytes >= SLOW_HOST_GROWTH)?;

    let census = scene.censuses.last().copied().or_else(|| scene.parent()?.censuses.last())?;
    let is_large = |holding: &&Holding| {
        holding.path.links.contains(&Link::Item) && holding.counts.iter().any(|&count| count >= MANY_OBJECTS)
    };
    let weight = |group: &Vec<&Holding>| group.iter().map(|holding| holding.object_bytes).sum::<u64>();
    let groups = holders::by_key(census).into_values().filter(|group| group.iter().any(is_large));
    // The collector dirties every library's objects too; that is not the dataset's doing.
    let group = groups.max_by_key(weight).filter(|group| weight(group) >= trend.bytes / 3)?;
    let main = *group.iter().max_by_key(|holding| holding.object_bytes)?;

    let mut finding = scene.finding(Cause::WorkerCopy, "host");
    (finding.bytes, finding.bytes_per_step) = (Some(trend.bytes), Some(scale(1, trend.per_step)));
    finding.summary = format!(
        "a DataLoader worker copies {} of its parent's memory per batch, only by reading it ({} so far)",
        size(scale(1, trend.per_step)),
        size(trend.bytes)
    );
    (finding.holder, finding.contents) =
        (Some(main.path.to_string()), holders::contents(main, Cause::Retained));
    finding.details.push(format!(
        "Reading an object changes its reference count, so each worker ends up with its own copy of all {}.",
        size(weight(&group))
    ));
    finding.advice = "keep this data in one NumPy array, tensor or Arrow table, which has no reference count for each item".into();
    finding.certain = true;
    if let Some(spot) = scene.program.read_at(&main.path) {
        scene.mark(&mut finding, &spot, "read here, in every worker", true);
    }
    if let Some(spot) = scene.program.created_at(&main.path) {
        finding.marks.iter_mut().for_each(|mark| mark.primary = false);
        scene.mark(&mut finding, &spot, "made here, as separate Python objects", true);
    }
    Some(finding)
}
