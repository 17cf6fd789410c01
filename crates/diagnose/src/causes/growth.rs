//! Tensors that pile up: `retained`, `graph`, `view` and `cycle`. Each stack's live bytes say what
//! grows, and the census that saw most of them says who holds it.

use std::collections::{BTreeMap, HashMap};

use whyoom_evidence::units::{count, number, size};
use whyoom_evidence::{Activity, Bytes, Held, Holding, Link, Memory, Origin, PhaseKind, Site, StackId};
use whyoom_source::culprit::Fault;

use super::leak;
use crate::holders::{self, Holder};
use crate::scene::{Results, Scene};
use crate::thresholds::{
    FEWEST_STEPS, GROWTH, PILED_STEPS, SLOW_GROWTH, SUSPECT, WARM_UP, scale, share, total,
};
use crate::trend::{self, Shape, Trend};
use crate::{Cause, Finding, Note, NoteKind};

/// Holders that are looked for in the source; more would not fit a report.
const MOST_HOLDERS: usize = 24;
/// Growth that fills this part of a memory that then ran out is a finding at any size.
const FATAL_SHARE: f64 = 0.2;

/// One holder's part in one stack's trend.
#[derive(Clone)]
struct Claim<'a> {
    site: &'a Site,
    trend: Trend,
    /// How many steps' worth of the stack's blocks the census found it holding.
    steps_held: f64,
}

#[derive(Default)]
struct Suspect<'a> {
    holder: Holder<'a>,
    claims: Vec<Claim<'a>>,
}

impl<'a> Suspect<'a> {
    fn bytes(&self) -> Bytes {
        total(self.claims.iter().map(|claim| claim.trend.bytes))
    }

    fn largest(&self) -> &Claim<'a> {
        &self.claims[0]
    }

    /// The sum of the trends that have the prevailing shape.
    fn trend(&self) -> Trend {
        let of_shape =
            |shape| self.claims.iter().map(|claim| claim.trend).filter(move |trend| trend.shape == shape);
        let size = |shape| total(of_shape(shape).map(|trend| trend.bytes));
        let prevailing =
            [Shape::Levelled, Shape::Sawtooth, Shape::Growing].into_iter().max_by_key(|&shape| size(shape));
        let shape = prevailing.filter(|_| size(Shape::Growing) < GROWTH).unwrap_or(Shape::Growing);
        let until = of_shape(shape).map(|trend| trend.until).max().unwrap_or(0);
        Trend {
            shape,
            bytes: size(shape),
            per_step: of_shape(shape).map(|trend| trend.per_step).sum(),
            until,
        }
    }
}

pub fn find(scene: &Scene, memory: &Memory, results: &mut Results) {
    let suspects = suspects(scene, memory);
    let mut accused: Vec<(Finding, Trend)> = Vec::new();
    for suspect in suspects.iter().take(MOST_HOLDERS) {
        let (trend, mut finding) = (suspect.trend(), describe(scene, memory, suspect));
        leak::headline(&mut finding, &trend);
        if let Some(reason) = acquittal(scene, memory, suspect, &suspects, finding.cause) {
            if let Some(holder) =
                finding.holder.as_ref().filter(|_| trend.bytes >= SUSPECT && !reason.is_empty())
            {
                let message = format!("`{holder}` holds up to {}, but {reason}", size(trend.bytes));
                results.notes.push(Note {
                    kind: NoteKind::Bounded,
                    message,
                    bytes_per_step: None,
                    ..leak::note_on(&finding)
                });
            }
            continue;
        }
        // Containers that one line fills are one root cause. A snapshot cannot tell causes apart.
        let same =
            |other: &Finding| scene.is_snapshot() || (other.blame.is_some() && other.blame == finding.blame);
        match accused.iter_mut().find(|(other, _)| same(other)) {
            Some((other, sum)) => {
                (sum.bytes, sum.per_step) =
                    (sum.bytes.saturating_add(trend.bytes), sum.per_step + trend.per_step);
                let also = match (finding.holder, finding.allocated_at) {
                    (Some(holder), _) => Some(format!("The same line fills `{holder}`.")),
                    (None, at) => at.filter(|_| scene.is_snapshot()).map(|at| {
                        format!(
                            "{} per step of it is made at {}:{}.",
                            size(scale(1, trend.per_step)),
                            at.file,
                            at.line
                        )
                    }),
                };
                other
                    .details
                    .extend(also.filter(|_| other.details.len() < 3 && trend.bytes >= sum.bytes / 20));
            }
            None => accused.push((finding, trend)),
        }
    }

    let before = results.findings.len();
    for (mut finding, trend) in accused {
        leak::headline(&mut finding, &trend);
        let peak = memory.summit.as_ref().map_or(memory.last, |summit| summit.bytes);
        let beside = scene
            .process
            .host
            .last()
            .filter(|_| memory.peak_reserved.is_none())
            .map_or(0, |host| host.anonymous.saturating_sub(host.tensors));
        leak::forecast(scene, &mut finding, &trend, peak.saturating_add(beside), scene.capacity(memory));
        let fatal = scene.ran_out_of(memory.device) && share(trend.bytes, peak) >= FATAL_SHARE;
        let urgent = (finding.memory == "host" && describe_shared_memory(scene, &mut finding)) || fatal;
        if urgent
            || (scene.process.steps >= FEWEST_STEPS
                && (trend.shape == Shape::Growing || trend.bytes >= GROWTH))
        {
            leak::file(scene, finding, urgent, results);
        }
    }
    if results.findings.len() > before && !scene.process.worker {
        results.notes.extend(bounded_containers(scene, memory));
    }
}

/// Every holder of a stack that has a trend, largest first.
fn suspects<'a>(scene: &Scene<'a>, memory: &'a Memory) -> Vec<Suspect<'a>> {
    // For each stack: its blocks and their holdings, in the census that saw most of them.
    let mut seen: HashMap<StackId, Vec<(Option<&Holding>, &Held)>> = HashMap::new();
    for census in &scene.censuses {
        let mut here: HashMap<StackId, Vec<_>> = HashMap::new();
        let held = census
            .holdings
            .iter()
            .flat_map(|holding| holding.blocks.iter().map(move |block| (Some(holding), block)));
        for entry in held
            .chain(census.unheld.iter().map(|block| (None, block)))
            .filter(|entry| entry.1.device == memory.device)
        {
            here.entry(entry.1.stack).or_default().push(entry);
        }
        let bytes = |entries: &[(Option<&Holding>, &Held)]| total(entries.iter().map(|entry| entry.1.bytes));
        for (stack, entries) in here {
            let best = seen.entry(stack).or_default();
            if bytes(&entries) >= bytes(best) {
                *best = entries;
            }
        }
    }

    let mut by_holder: BTreeMap<Result<String, String>, Suspect> = BTreeMap::new();
    for site in &memory.sites {
        let last_end =
            scene.process.steps.saturating_sub(1).max(site.live.points.last().map_or(0, |point| point.step));
        let end = scene.phase(site.phase).map_or(last_end, |phase| phase.last_step.min(last_end));
        // What is released as its loop ends shows in the end of the loop's last step.
        let released = site.live.at(end) < site.live.at(end.saturating_sub(1));
        let Some(trend) = trend::of_track(&site.live, end - u64::from(released)) else { continue };
        let entries = seen.remove(&site.stack).unwrap_or_default();
        // A variable that has the newest block is not the holder.
        let most = entries.iter().map(|entry| entry.1.bytes).max().unwrap_or(0);
        let entries: Vec<_> = entries.into_iter().filter(|entry| entry.1.bytes >= most / 4).collect();
        let whole = total(entries.iter().map(|entry| entry.1.bytes));
        let per_step = share(site.allocations, site.active_steps).max(1.0);
        // With no holder, one line is one suspect.
        let unknown = || {
            Err(scene
                .line_of(site.stack)
                .filter(|_| scene.censuses.is_empty())
                .map(|line| scene.place(line))
                .unwrap_or_default())
        };
        for (holding, block) in &entries {
            let (part, key) = (share(block.bytes, whole), holding.and_then(holders::key));
            let trend = Trend { bytes: scale(trend.bytes, part), per_step: trend.per_step * part, ..trend };
            let suspect = by_holder.entry(key.clone().map_or_else(unknown, Ok)).or_default();
            holding
                .filter(|_| key.is_some())
                .into_iter()
                .for_each(|holding| suspect.holder.add(holding, trend.bytes));
            suspect.claims.push(Claim { site, trend, steps_held: block.count as f64 / per_step });
        }
        if entries.is_empty() {
            by_holder.entry(unknown()).or_default().claims.push(Claim { site, trend, steps_held: 0.0 });
        }
    }

    // Some nodes do not show what they have saved; it goes with the history that can be seen.
    if let Some(hidden) = by_holder.remove(&Err(String::new())) {
        let history = |suspect: &&mut Suspect| {
            matches!(suspect.holder.cause(), Cause::Graph | Cause::Cycle)
                && suspect.bytes() >= hidden.bytes() / 8
        };
        match by_holder.values_mut().filter(history).max_by_key(|suspect| suspect.bytes()) {
            Some(suspect) => suspect.claims.extend(hidden.claims),
            None => drop(by_holder.insert(Err(String::new()), hidden)),
        }
    }
    let mut suspects: Vec<Suspect> =
        by_holder.into_values().filter(|suspect| suspect.bytes() >= SLOW_GROWTH).collect();
    suspects
        .iter_mut()
        .for_each(|suspect| suspect.claims.sort_by_key(|claim| std::cmp::Reverse(claim.trend.bytes)));
    suspects.sort_by_key(|suspect| std::cmp::Reverse(suspect.bytes()));
    suspects
}

/// Why a suspect is not a problem; an empty reason is not worth telling.
fn acquittal(
    scene: &Scene,
    memory: &Memory,
    suspect: &Suspect,
    all: &[Suspect],
    cause: Cause,
) -> Option<String> {
    let (trend, Claim { site, steps_held, .. }) = (suspect.trend(), suspect.largest());
    let fatal = scene.ran_out_of(memory.device) && trend.shape == Shape::Growing;
    let floors = || {
        memory.timeline.iter().filter(|span| span.step >= WARM_UP.min(trend.until / 4)).map(|span| span.floor)
    };
    let overall = floors().max().unwrap_or(0).saturating_sub(floors().min().unwrap_or(0));
    if overall < trend.bytes / 3 {
        // It only takes the place of something else.
        return Some(String::new());
    }
    match cause {
        Cause::Graph if !fatal && site.freed_by_backward >= site.total / 3 => {
            return Some("a backward pass uses it".into());
        }
        Cause::Graph | Cause::Cycle if trend.shape == Shape::Growing || *steps_held >= PILED_STEPS => {
            return None;
        }
        Cause::Cycle if *steps_held >= 2.0 => return None,
        _ => {}
    }
    match trend.shape {
        Shape::Levelled => return Some(format!("it stopped growing at step {}", number(trend.until))),
        Shape::Sawtooth if *steps_held < PILED_STEPS => return Some(String::new()),
        Shape::Sawtooth => return Some("it is released again and again".into()),
        Shape::Growing if fatal => return None,
        Shape::Growing => {}
    }

    // The last call of a function that has released its collection before, as a test after validations.
    let line = scene.line_of(site.stack);
    let is_twin = |claim: &Claim| {
        claim.trend.shape == Shape::Sawtooth
            && claim.trend.bytes >= suspect.largest().trend.bytes / 4
            && scene.line_of(claim.site.stack) == line
    };
    if all.iter().flat_map(|other| &other.claims).any(is_twin) {
        return Some(String::new());
    }
    if let Some(phase) =
        scene.phase(site.phase).filter(|phase| phase.kind != PhaseKind::Training && phase.passes <= 1)
        && cause != Cause::View
        && scene.process.steps.saturating_sub(phase.last_step) >= (phase.steps / 4).max(FEWEST_STEPS)
        && scene.process.phases.iter().any(|later| {
            later.first_step > phase.last_step && (later.kind > phase.kind || phase.kind == PhaseKind::Plain)
        })
    {
        return Some("it was filled once, before the main loop".into());
    }
    let main =
        suspect.holder.main().filter(|main| main.types.iter().any(|name| name == "collections.deque"))?;
    let place = main.types.iter().position(|name| name == "collections.deque")?;
    let (limit, items) = (main.limit?, *main.counts.get(place + 1)?);
    let full =
        scale(total(suspect.holder.0.iter().map(|entry| holders::block_bytes(entry.0))), share(limit, items));
    let fits = scene.capacity(memory).is_none_or(|capacity| full < capacity / 2);
    fits.then(|| {
        format!("it is still filling, and will stop at {}, about {}", count(limit, "item"), size(full))
    })
}

fn describe(scene: &Scene, memory: &Memory, suspect: &Suspect) -> Finding {
    let site = suspect.largest().site;
    let name = if site.mapped { "host".to_owned() } else { memory.device.to_string() };
    let mut finding = scene.finding(suspect.holder.cause(), name);
    let allocations: Vec<_> =
        suspect.claims.iter().take(8).map(|claim| scene.frames(claim.site.stack)).collect();
    let step_loop = scene.step_loop(Some(site.phase));
    scene.allocated_at(&mut finding, site.stack);

    let has_holder = !suspect.holder.0.is_empty();
    let hidden = (!has_holder || suspect.holder.is_inside_autograd())
        .then(|| scene.program.hidden_holder(&allocations, &step_loop));
    match hidden.flatten().filter(|_| !scene.censuses.is_empty()) {
        Some((fault, holder, answer)) => {
            (finding.cause, finding.holder) =
                (if fault == Fault::Cycle { Cause::Cycle } else { Cause::Retained }, Some(holder));
            scene.adopt(&mut finding, answer);
        }
        None if has_holder => suspect.holder.describe(scene, &mut finding, &allocations, &step_loop),
        None => {
            finding.cause = Cause::Unexplained;
            let (detail, advice) = match (scene.run.job.origin, scene.censuses.is_empty()) {
                (Origin::Snapshot, _) => (
                    "A snapshot does not say who holds memory.",
                    "run the program under `whyoom run` to find the holder",
                ),
                (_, true) => (
                    "No census was taken, so the holder is not known.",
                    "look for where the tensors made on this line are stored",
                ),
                _ => (
                    "No Python object leads to these tensors, so native code keeps them.",
                    "run `whyoom isolate` on the program to narrow it down",
                ),
            };
            finding.details.push(detail.into());
            finding.advice = advice.into();
        }
    }
    if let Some(frame) = scene.line_of(site.stack).filter(|_| finding.blame.is_none()) {
        scene.mark_frame(&mut finding, frame, "allocated here; the line that stores it was not found", true);
    }
    let when = scene.censuses.iter().find(|census| {
        census.holdings.iter().any(|h| suspect.holder.main().is_some_and(|main| std::ptr::eq(h, main)))
    });
    if let (Some(contents), Some(census)) = (&mut finding.contents, when) {
        *contents += &format!(" at step {}", number(census.step));
    }
    leak::futile_attempts(scene, &mut finding, &step_loop);
    leak::caveat(scene, &mut finding, scene.phase(site.phase).map_or(0, |phase| phase.passes));
    finding
}

/// Says what else kept batches use up. Returns whether descriptors are running out.
fn describe_shared_memory(scene: &Scene, finding: &mut Finding) -> bool {
    let (Some(first), Some(last)) = (scene.process.host.get(WARM_UP as usize), scene.process.host.last())
    else {
        return false;
    };
    finding.details.push(
        "These are workers' batches, which live in shared memory (/dev/shm) for as long as they are kept."
            .into(),
    );
    let (more, steps) =
        (last.descriptors.saturating_sub(first.descriptors), last.step.saturating_sub(first.step));
    let Some(limit) = scene.process.descriptor_limit.filter(|_| more >= (steps / 4).max(16)) else {
        return false;
    };
    let left = scale(limit.saturating_sub(last.descriptors), share(steps, more));
    finding.details.push(format!(
        "Each also keeps a file descriptor: {} of {} are open, and they run out near step {}.",
        number(last.descriptors),
        number(limit),
        number(last.step.saturating_add(left))
    ));
    last.descriptors >= limit / 2
}

/// Containers of tensors that every step writes to and that do not grow: the usual wrong suspects.
fn bounded_containers(scene: &Scene, memory: &Memory) -> Vec<Note> {
    let is_bounded = |block: &Held| {
        let site = scene.site(block.device, block.stack).filter(|_| block.device == memory.device);
        site.is_some_and(|site| {
            site.active_steps >= scene.process.steps / 8
                && scene.is_doing(site.stack, Activity::Forward)
                && site.live.points.iter().all(|point| point.high <= site.largest.saturating_mul(16))
        })
    };
    let is_container = |holding: &&Holding| {
        let links = &holding.path.links;
        links.len() >= 2
            && matches!(links.last(), Some(Link::Item | Link::Key(_)))
            && holding.counts.last() < Some(&16)
    };
    let holdings = scene.censuses.last().into_iter().flat_map(|census| &census.holdings).filter(is_container);
    let bounded =
        holdings.filter(|holding| !holding.blocks.is_empty() && holding.blocks.iter().all(is_bounded));
    let note = |holding: &Holding| {
        let (holder, bytes) = (holding.path.to_string(), holders::block_bytes(holding));
        let message =
            format!("`{holder}` also keeps tensors ({}), but it is bounded: it does not grow", size(bytes));
        Note {
            kind: NoteKind::Bounded,
            message,
            memory: Some(memory.device.to_string()),
            holder: Some(holder),
            bytes: Some(bytes),
            ..Note::default()
        }
    };
    bounded.take(2).map(note).collect()
}
