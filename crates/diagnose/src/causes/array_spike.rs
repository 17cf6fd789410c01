//! `spike`, of NumPy arrays that a few steps make and free.

use whyoom_evidence::{Bytes, Step, TemporarySite};
use whyoom_knowledge::api::JOINS_ARRAYS;

use crate::context::{Context, Results};
use crate::thresholds::{FEWEST_STEPS, SPIKE, share, total};
use crate::{Finding, MemoryId, Note, Subject};

/// It matters from this part of what the process has between steps.
const RESIDENT_SHARE: f64 = 0.25;
/// A step with this part of it is one of its kind,
const ALIKE_SHARE: f64 = 0.4;
/// and those must be at most this part of all. One alone may be a stage's set-up, and gets a note, unless it is periodic.
const RARE_SHARE: f64 = 0.25;

#[derive(Clone, Debug, PartialEq)]
pub struct ArraySpike {
    pub times: Step,
    pub resident: Bytes,
}

pub(super) fn find(cx: &Context, results: &mut Results) {
    if results.findings.is_empty() && !cx.process.worker && cx.process.steps >= FEWEST_STEPS {
        let recurs = |site: &TemporarySite| {
            site.ticks > 1 || site.bytes >= SPIKE && cx.program.is_periodic(&cx.frames(site.stack))
        };
        results.findings.extend(largest(cx, recurs));
        let once = results.findings.is_empty().then(|| largest(cx, |site| site.ticks == 1)).flatten();
        results.notes.extend(once.map(|finding| Note::ArraysOnce(Subject::of(&finding))));
    }
}

fn largest(cx: &Context, is_as_often: impl Fn(&TemporarySite) -> bool) -> Option<Finding> {
    let (seen, samples) = (&cx.process.temporaries, &cx.process.host);
    let site = seen.sites.iter().filter(|site| is_as_often(site)).max_by_key(|site| site.bytes)?;
    let alike =
        total(seen.sites.iter().filter(|it| share(it.bytes, site.bytes) >= ALIKE_SHARE).map(|it| it.ticks));
    let resident = samples.iter().map(|it| it.anonymous).max()?;
    // Zeros that are never written take no room.
    let with_files = samples.iter().map(|it| total([it.anonymous, it.shared, it.files])).max()?;
    let blame = cx.blame_frame(cx.frame_of(site.stack)?);
    let joins =
        blame.line.text.as_ref().is_some_and(|code| JOINS_ARRAYS.iter().any(|call| code.contains(call)));
    let is_spike = site.bytes >= SPIKE
        && share(site.bytes, resident) >= RESIDENT_SHARE
        && share(alike, seen.ticks) <= RARE_SHARE
        // It may be the usual step of a short loop, such as evaluation.
        && share(site.in_a_row, site.ticks) <= RARE_SHARE
        && seen.most_resident.saturating_sub(with_files) >= site.bytes / 2
        && !joins;
    is_spike.then(|| Finding {
        bytes: Some(site.bytes),
        blame: Some(blame),
        ..cx.finding(ArraySpike { times: site.ticks, resident }, MemoryId::Host)
    })
}
