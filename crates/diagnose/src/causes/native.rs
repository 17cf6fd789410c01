//! Host growth that no object accounts for: malloc's `fragmentation`, a `native` library, or `unexplained`.

use whyoom_evidence::units::{count, size};
use whyoom_evidence::{Bytes, Device, Site};
use whyoom_source::culprit::Rule;

use crate::scene::Scene;
use crate::thresholds::{share, total};
use crate::trend::{self, Shape, Trend};
use crate::{Cause, Finding, Setting};

/// Free space, or the heap in use, is the cause when it grew by this part of the growth.
const MAIN_SHARE: f64 = 0.5;
/// oneDNN maps each kernel that it generates; this many more mean that shapes keep changing.
const NEW_KERNELS: u64 = 32;
/// glibc's own threshold before it starts raising it. Fixing it keeps large blocks out of the heap.
const MMAP_THRESHOLD: &str = "131072";

fn setting(name: &str, value: &str) -> Setting {
    Setting { name: name.into(), value: value.into() }
}

/// `in_use` and `free` are how much malloc's two totals grew, tensors apart.
pub fn explain(scene: &Scene, trend: &Trend, in_use: Bytes, free: Bytes) -> Finding {
    let mut finding = scene.finding(Cause::Native, "host");
    let mappings =
        |census: Option<&&whyoom_evidence::Census>| census.map_or(0, |census| census.code_mappings);
    let kernels = mappings(scene.censuses.last()).saturating_sub(mappings(scene.censuses.first()));
    if scene.censuses.last().is_some_and(|census| census.profiling) {
        profiler(scene, &mut finding);
    } else if kernels >= NEW_KERNELS {
        kernel_cache(scene, &mut finding, kernels);
    } else if share(free, trend.bytes) >= MAIN_SHARE && free > in_use {
        fragmentation(scene, &mut finding, free);
    } else if share(in_use, trend.bytes) >= MAIN_SHARE {
        library(scene, &mut finding);
    } else {
        finding.cause = Cause::Unexplained;
        finding.details.push("Neither tensors, Python objects nor malloc account for it.".into());
        finding.advice = "run `whyoom isolate` on the program to find the part that grows".into();
    }
    finding.certain = finding.cause != Cause::Unexplained;
    finding
}

fn profiler(scene: &Scene, finding: &mut Finding) {
    finding.holder = Some("PyTorch's profiler, which is recording every operator".into());
    finding.advice = "give the profiler a `schedule`, or stop it after a few steps".into();
    match scene.program.by_rule(Rule::UnscheduledProfiler, &scene.step_loop(None)) {
        Some(answer) => scene.adopt(finding, answer),
        None => scene
            .program
            .calls(&["profile"])
            .iter()
            .take(1)
            .for_each(|spot| scene.mark(finding, spot, "the profiler", true)),
    }
}

fn kernel_cache(scene: &Scene, finding: &mut Finding, kernels: u64) {
    finding.holder = Some("oneDNN's cache of kernels (libtorch_cpu.so)".into());
    finding.details.push(format!(
        "oneDNN generates and keeps kernels for every new input shape: {} appeared.",
        count(kernels, "new one")
    ));
    finding.advice =
        "pad or bucket inputs to a few shapes, or turn the cache off with the settings below".into();
    finding.settings =
        vec![setting("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "0"), setting("LRU_CACHE_CAPACITY", "1")];
    let stack = scene
        .process
        .native
        .first()
        .map(|site| site.stack)
        .or_else(|| Some(scene.process.memories.first()?.summit.as_ref()?.stack));
    if let Some(stack) = stack {
        scene.allocated_at(finding, stack);
        if let Some((_, frame)) = scene.calls_into_model(stack).pop() {
            scene.mark_frame(finding, frame, "each new shape given here builds new kernels", true);
        }
    }
}

fn library(scene: &Scene, finding: &mut Finding) {
    let sites = &scene.process.native;
    let Some(largest) = sites.first() else {
        finding.details.push("The heap in use grows and no Python object accounts for it; the run was too short to see who allocates.".into());
        finding.advice = "run the program for longer, or run `whyoom isolate` on it".into();
        return;
    };
    let by_library =
        total(sites.iter().filter(|site| site.library == largest.library).map(|site| site.bytes));
    let percent = (100.0 * share(by_library, total(sites.iter().map(|site| site.bytes)))).round();
    finding.holder = Some(largest.library.clone());
    finding.details.push(format!(
        "{percent}% of the sampled memory that was never freed was allocated by {}.",
        largest.library
    ));
    finding.advice =
        "call the library's function that frees or closes what this call makes, or make it once and reuse it"
            .into();
    scene.allocated_at(finding, largest.stack);
    if let Some(frame) = scene.line_of(largest.stack) {
        scene.mark_frame(
            finding,
            frame,
            &format!("{} allocates here, and never frees it", largest.library),
            true,
        );
    }
}

fn fragmentation(scene: &Scene, finding: &mut Finding, free: Bytes) {
    finding.cause = Cause::Fragmentation;
    finding.details.push(format!(
        "Malloc's free space grew by {}: it is free, but in holes that can be neither reused nor returned.",
        size(free)
    ));
    finding.advice = "keep small results as Python numbers or in one preallocated tensor, or keep large blocks out of the heap with the setting below".into();
    finding.settings = vec![setting("MALLOC_MMAP_THRESHOLD_", MMAP_THRESHOLD)];

    let sites = || {
        scene
            .process
            .memories
            .iter()
            .filter(|memory| memory.device == Device::Cpu)
            .flat_map(|memory| &memory.sites)
    };
    let kept = |site: &&Site| {
        trend::of_track(&site.live, scene.process.steps).is_some_and(|trend| trend.shape == Shape::Growing)
    };
    let temporary = sites().filter(|site| !kept(site) && site.active_steps > 1).max_by_key(|site| site.total);
    if let Some((site, frame)) = temporary.and_then(|site| Some((site, scene.line_of(site.stack)?))) {
        scene.allocated_at(finding, site.stack);
        scene.mark_frame(
            finding,
            frame,
            &format!("large temporaries ({}) leave the holes", size(site.largest)),
            true,
        );
    }
    // The first small block after the temporary is the one that lands in its hole.
    let small = sites()
        .skip_while(|site| temporary.is_some_and(|large| large.stack != site.stack))
        .find(kept)
        .or_else(|| sites().find(kept));
    if let Some(frame) = small.and_then(|site| scene.line_of(site.stack)) {
        finding.marks.iter_mut().for_each(|mark| mark.primary = false);
        scene.mark_frame(finding, frame, "small results that are kept land in them", true);
    }
}
