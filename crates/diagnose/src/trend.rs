//! What a quantity does over the steps: grows for good, fills and levels off, or saws up and down.

use whyoom_evidence::{Bytes, Point, Step, Track};

use crate::thresholds::{HOST_NOISE, WARM_UP, scale, share};

/// Growth comes in at least this many rises; fewer are things being set up.
const FEWEST_RISES: usize = 3;
/// A fall is a release if it gives back half of a climb, and that climb was this part of the whole.
const TOOTH_SHARE: f64 = 0.125;
/// Growth has all but stopped when the last third of the steps brings less than this part of it.
const LAST_THIRD_SHARE: f64 = 0.08;
/// Resident memory that goes on growing passes the first third's highest level by this part of its growth.
const RECORDS_SHARE: f64 = 0.2;
/// Growth is even if each quarter of the run brings this part of it.
const QUARTER_SHARE: f64 = 0.125;
/// The last of the growth, up to this part of it, does not show that it goes on.
const CREEP_SHARE: f64 = 0.03;
/// Growth has stopped after a quiet stretch of twice its longest pause, if that is also one part in
/// this many of the run. Resident memory pauses for longer than counted bytes do.
const QUIET_EXACT: Step = 50;
const QUIET_NOISY: Step = 5;
/// One rise of this many times the usual size is something being loaded, not part of a trend.
const JUMP: Bytes = 4;
/// One stack's rises have a usual size only from this many. Fewer are stages, such as the trials of a sweep,
/// which may each keep a model of another size.
const MANY_RISES: usize = 12;
/// Stairs are alike if none is less than this part of another, in height or in length.
const ALIKE_STAIRS: f64 = 0.5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Shape {
    /// It grew, and then stopped.
    Levelled,
    /// It is collected and released.
    Sawtooth,
    Growing,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Trend {
    pub shape: Shape,
    /// How far it grew; for a sawtooth, the tallest tooth.
    pub bytes: Bytes,
    /// How fast, while it was growing.
    pub per_step: f64,
    /// The last step at which it was seen to grow.
    pub until: Step,
}

/// How exact a series is.
#[derive(Clone, Copy, PartialEq)]
pub enum Precision {
    Exact,
    /// Resident memory, which moves in fits and starts.
    Noisy,
}

/// The steps of a run up to `end` that are left out as warm-up: fewer, in a very short one.
pub fn warm_up(end: Step) -> Step {
    WARM_UP.min(end / 4)
}

/// The trend of a track up to `end`, or `None` if it has none.
pub fn of_track(track: &Track, end: Step) -> Option<Trend> {
    // In a long run the warm-up shares its point with the steps after it.
    let warm_up = warm_up(end);
    let shared = track
        .points
        .iter()
        .find(|point| point.step.checked_shr(track.coarseness) == warm_up.checked_shr(track.coarseness));
    let start = shared.map_or(warm_up, |point| point.step);
    let first = Point { step: start, value: track.at(start), ..Point::default() };
    let later: Vec<Point> =
        track.points.iter().filter(|point| point.step > start && point.step <= end).copied().collect();
    let Some(mut trend) = of_points(first, &later, end, Precision::Exact) else {
        return staircase(first, &later, end);
    };
    // What the warm-up steps kept at the same rate is part of it.
    let before = shared
        .filter(|_| start > warm_up)
        .map_or(track.at(0), |point| point.low.saturating_sub(scale(1, trend.per_step)));
    let early = first.value.saturating_sub(before);
    trend.bytes = trend.bytes.saturating_add(early.min(scale(start, trend.per_step)));
    Some(trend)
}

/// The trend of samples of resident memory.
pub fn of_samples(samples: impl IntoIterator<Item = (Step, Bytes)>) -> Option<Trend> {
    let points = settled(samples);
    let (first, later) = points.split_first()?;
    let end = later.last()?.step;
    let trend = of_points(*first, later, end, Precision::Noisy)?;
    // Malloc trims its heap now and then, which can make a level look like a slow climb from below.
    let highest = |high: &mut Bytes, point: &Point| {
        *high = point.value.max(*high);
        Some(Point { value: *high, ..*point })
    };
    let highs: Vec<Point> = later.iter().scan(first.value, highest).collect();
    let early = highs.iter().take_while(|point| point.step <= end / 3).last().unwrap_or(first);
    let sets_records = share(highs.last()?.value.saturating_sub(early.value), trend.bytes) >= RECORDS_SHARE
        && steady(*first, &highs, end, Precision::Noisy).is_some_and(|highs| highs.shape == Shape::Growing);
    Some(if trend.shape == Shape::Growing && !sets_records {
        Trend { shape: Shape::Levelled, ..trend }
    } else {
        trend
    })
}

/// The growth of what samples never give back, if that is over twice the most that they ever did; or is more than
/// that, and comes in every quarter of the run, as the last tooth of a collection does not.
pub fn beneath(samples: impl IntoIterator<Item = (Step, Bytes)>) -> Option<Trend> {
    let points = settled(samples);
    let (first, later) = points.split_first()?;
    let fall = |high: &mut Bytes, point: &Point| {
        *high = point.value.max(*high);
        Some(*high - point.value)
    };
    let deepest = points.iter().scan(0, fall).max()?;
    let end = later.last()?.step;
    let kept_from =
        |step: Step| points.iter().filter(|it| it.step >= step).map(|it| it.value).min().unwrap_or(0);
    let gains = [0, 1, 2, 3].map(|at| kept_from(end / 4 * (at + 1)) - kept_from(end / 4 * at));
    let is_even = |bytes| bytes > deepest && gains.iter().all(|&gain| share(gain, bytes) >= QUARTER_SHARE);
    steady(*first, later, end, Precision::Noisy)
        .filter(|trend| trend.shape == Shape::Growing && (trend.bytes / 2 > deepest || is_even(trend.bytes)))
}

fn settled(samples: impl IntoIterator<Item = (Step, Bytes)>) -> Vec<Point> {
    let settled = samples.into_iter().filter(|(step, _)| *step >= WARM_UP);
    settled.map(|(step, value)| Point { step, value, low: value, high: value }).collect()
}

fn of_points(first: Point, later: &[Point], end: Step, precision: Precision) -> Option<Trend> {
    let whole = later.iter().map(|point| point.high).max()?.checked_sub(first.value)?;
    // Each trough that follows a release, with its place in `later`.
    let mut troughs: Vec<(usize, Point)> = Vec::new();
    let (mut trough, mut crest) = (first, first);
    let mut tallest: Option<Trend> = None;
    for (index, point) in later.iter().enumerate() {
        let (climb, low) = (crest.value.saturating_sub(trough.value), Point { value: point.low, ..*point });
        if share(climb, whole) >= TOOTH_SHARE && crest.value.saturating_sub(point.low) >= climb.div_ceil(2) {
            let per_step = share(climb, steps_of_climb(trough, crest, later));
            let tooth = Trend { shape: Shape::Sawtooth, bytes: climb, per_step, until: crest.step };
            tallest = tallest.filter(|tallest| tallest.bytes >= climb).or(Some(tooth));
            troughs.push((index, low));
            (trough, crest) = (low, *point);
        } else if point.high > crest.value {
            crest = Point { value: point.high, ..*point };
        } else if point.low < trough.value {
            troughs.last_mut().into_iter().for_each(|last| *last = (index, low));
            (trough, crest) = (low, *point);
        }
    }
    let (Some(tooth), Some(&(last_release, last_trough))) = (tallest, troughs.last()) else {
        return steady(first, later, end, precision);
    };

    // A leak may lie under the teeth, or follow a small one such as a sanity check's.
    let lows: Vec<Point> = troughs.iter().map(|(_, low)| *low).collect();
    let beneath = steady(first, &lows, end, precision)
        .filter(|trend| trend.shape == Shape::Growing && trend.bytes >= tooth.bytes / 2);
    let after = steady(last_trough, &later[last_release..], end, precision)
        .filter(|trend| trend.bytes / 2 > tooth.bytes);
    beneath.or(after).or(Some(tooth))
}

/// How long a tooth took to climb, without the wait before it, as when another loop ran first.
fn steps_of_climb(trough: Point, crest: Point, points: &[Point]) -> Step {
    let between = |step| points.partition_point(|point| point.step <= step);
    let climb = points.get(between(trough.step)..between(crest.step)).unwrap_or_default();
    let whole = crest.step.saturating_sub(trough.step);
    match climb {
        [first, second, _, ..] => {
            whole.min(crest.step.saturating_sub(first.step) + second.step.saturating_sub(first.step))
        }
        _ => whole,
    }
}

/// The trend of a series that is not released on the way.
fn steady(first: Point, later: &[Point], end: Step, precision: Precision) -> Option<Trend> {
    let (noise, quiet_share) =
        if precision == Precision::Noisy { (HOST_NOISE, QUIET_NOISY) } else { (0, QUIET_EXACT) };
    // Only what is never given back counts.
    let mut floor = Bytes::MAX;
    let mut kept: Vec<(Step, Bytes)> = later
        .iter()
        .rev()
        .map(|point| {
            (point.step, {
                floor = floor.min(point.value);
                floor
            })
        })
        .collect();
    kept.reverse();
    // Each rise has its step, its size, and the steps that it may be spread over because nobody looked.
    let (mut level, mut seen, mut rises) = (first.value, first.step, Vec::new());
    for (step, value) in kept {
        let unseen = step.saturating_sub(std::mem::replace(&mut seen, step)).max(1);
        if value > level.saturating_add(noise) {
            rises.push((step, value - level, if precision == Precision::Noisy { unseen } else { 1 }));
            level = value;
        }
    }
    let third_largest = |measure: fn(&(Step, Bytes, Step)) -> Bytes| {
        let mut sizes: Vec<Bytes> = rises.iter().map(measure).collect();
        sizes.sort_unstable_by(|a, b| b.cmp(a));
        sizes.get(FEWEST_RISES - 1).copied()
    };
    let (usual, usual_rate) = (third_largest(|rise| rise.1)?, third_largest(|rise| rise.1 / rise.2)?);
    let is_jump = |rise: &&mut (Step, Bytes, Step)| rise.1 / JUMP > usual && rise.1 / rise.2 > usual_rate;
    let are_stages = precision == Precision::Exact && rises.len() < MANY_RISES;
    rises.iter_mut().filter(is_jump).for_each(|rise| rise.1 = usual);

    let (bytes, until) = (rises.iter().map(|rise| rise.1).sum::<Bytes>(), rises.last()?.0);
    // The end of the rises, less the last `creep` bytes, and the longest pause between them.
    let course = |creep: Bytes| {
        let mut left = bytes;
        let is_main = |rise: &&(Step, Bytes, Step)| {
            let before = left;
            left -= rise.1;
            before > creep
        };
        let main = &rises[..rises.iter().take_while(is_main).count().max(FEWEST_RISES)];
        Some((main.last()?.0, main.windows(2).map(|pair| pair[1].0.saturating_sub(pair[0].0)).max()?))
    };
    // Resident memory creeps on a little after whatever filled it has stopped, and so does a full
    // buffer that evicts items of uneven sizes.
    let without_creep = course(scale(bytes, CREEP_SHARE))?;
    let evicts =
        later.windows(2).any(|pair| pair[0].step >= without_creep.0 && pair[1].value < pair[0].value);
    let (main_end, longest_gap) = if precision == Precision::Noisy { without_creep } else { course(0)? };
    // Growth that began late is judged over its own stretch, which includes any steps that nobody saw.
    let start = first.step.max(rises[0].0.saturating_sub(longest_gap.max(rises[0].2)));
    let span = end.saturating_sub(start);
    let late: Bytes = rises.iter().filter(|rise| rise.0 > end - span / 3).map(|rise| rise.1).sum();
    let is_over = |(last, gap): (Step, Step), quiet: Step| {
        end.saturating_sub(last) > gap.saturating_mul(2).max(span / quiet)
    };
    let is_full = precision == Precision::Exact && evicts && is_over(without_creep, QUIET_NOISY);
    let has_slowed = share(late, bytes) < LAST_THIRD_SHARE && longest_gap < span / 3;
    let has_stopped = is_full || has_slowed || is_over((main_end, longest_gap), quiet_share);
    let swept = swept_since(later, end, span / 3, bytes).filter(|_| precision == Precision::Exact);
    let (shape, until) = (
        if has_stopped || swept.is_some() { Shape::Levelled } else { Shape::Growing },
        if is_full { without_creep.0 } else { swept.unwrap_or(until) },
    );
    let bytes = if are_stages { level - first.value } else { bytes };
    Some(Trend { shape, bytes, per_step: share(bytes, until.saturating_sub(start)), until })
}

/// A table that is swept now and then seems to keep all that came since the last sweep. It has filled if it goes on
/// falling back, and gets no higher in the last third of the steps than in the one before. The step by which it had.
pub fn swept_since(points: &[Point], end: Step, third: Step, grown: Bytes) -> Option<Step> {
    let from = |steps: Step| points.partition_point(|point| point.step <= end.saturating_sub(steps));
    let (middle, last) = (points.get(from(2 * third)..from(third))?, points.get(from(third)..)?);
    let top = |points: &[Point]| points.iter().map(|point| point.value).max();
    let (level, slack) = (top(middle)?, scale(grown, LAST_THIRD_SHARE));
    let sweeps = last.windows(2).filter(|pair| pair[1].low < pair[0].value).count();
    let filled = points.iter().find(|point| point.value.saturating_add(slack) >= level)?;
    (sweeps >= FEWEST_RISES && top(last)?.abs_diff(level) < slack).then_some(filled.step)
}

/// Three stages of about one length, such as folds, that each keep about as much as the first. That is
/// one rise too few for [`steady`], since the first stage's is start-up.
fn staircase(first: Point, later: &[Point], end: Step) -> Option<Trend> {
    let [second, third] = later else { return None };
    let stairs =
        [first.value, second.value.checked_sub(first.value)?, third.value.checked_sub(second.value)?];
    let stages = [second.step, third.step.checked_sub(second.step)?, end.checked_sub(third.step)?];
    let are_alike =
        |sizes: [u64; 3]| sizes.iter().all(|&a| sizes.iter().all(|&b| share(a, b) >= ALIKE_STAIRS));
    (are_alike(stairs) && are_alike(stages)).then(|| {
        let bytes = third.value - first.value;
        Trend { shape: Shape::Growing, bytes, per_step: share(bytes, third.step), until: third.step }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shape(steps: Step, value: impl Fn(Step) -> Bytes) -> Option<Shape> {
        of_track(&(0..=steps).map(|step| (step, value(step))).collect(), steps).map(|trend| trend.shape)
    }

    #[test]
    fn steady_growth_has_its_rate_and_size() {
        let trend = of_track(&(0..=600).map(|step| (step, 100 * step)).collect(), 600).unwrap();
        assert_eq!((trend.shape, trend.bytes, trend.per_step), (Shape::Growing, 60_000, 100.0));
    }

    #[test]
    fn a_tooth_has_the_rate_of_its_climb() {
        let track = (0..240).map(|step: Step| (step, 100 * (step % 60).saturating_sub(39))).collect();
        let trend = of_track(&track, 240).unwrap();
        assert_eq!((trend.shape, trend.bytes, trend.per_step), (Shape::Sawtooth, 2000, 100.0));
    }

    #[test]
    fn leaks_of_other_forms_are_growing() {
        for steps in [120, 1_000_000] {
            let epoch = steps / 6;
            assert_eq!(shape(steps, |step| step / epoch * 50), Some(Shape::Growing), "stairs");
            assert_eq!(shape(steps, |step| step + step % epoch * 2), Some(Shape::Growing), "under teeth");
            assert_eq!(shape(steps, |step| step.saturating_sub(steps * 3 / 4)), Some(Shape::Growing), "late");
        }
    }

    #[test]
    fn growth_shows_beneath_a_tooth_that_is_large_only_at_first() {
        let swells = |step: Step| if step % 35 > 30 { 36 } else { 0 };
        let samples = |rate: Step| (0..135).map(move |step| (step, (400 + rate * step + swells(step)) << 20));
        assert!(beneath(samples(1)).is_some_and(|trend| (120..140).contains(&(trend.bytes >> 20))));
        assert_eq!(beneath(samples(0)), None);
        assert_eq!(beneath((0..135).map(|step| (step, (step % 70) << 20))), None, "two epochs' collections");
        let bump = |step: Step| if (85..97).contains(&step) { 175 } else { 0 };
        assert!(beneath((0..300).map(|step| (step, (step + bump(step)) << 20))).is_some());
        let longer = |step: Step| if step < 120 { step } else { step - 120 };
        assert_eq!(
            beneath((0..300).map(|step| (step, longer(step) << 20))),
            None,
            "a longer second collection"
        );
    }

    #[test]
    fn a_gap_between_samples_is_not_a_jump() {
        let steps = (0..80).chain([220]);
        let trend = of_samples(steps.clone().map(|step| (step, step << 20))).unwrap();
        assert_eq!((trend.shape, trend.bytes >> 20), (Shape::Growing, 218));
        let loaded = of_samples(steps.map(|step| (step, (step.min(9) << 18) + (step / 220 * (900 << 20)))));
        assert!(loaded.unwrap().bytes < 4 << 20);
    }

    #[test]
    fn a_gap_before_the_first_rise_does_not_raise_the_rate() {
        let trend = of_samples([2].into_iter().chain(14..60).map(|step| (step, step << 21))).unwrap();
        assert_eq!(trend.per_step, f64::from(1 << 21));
    }

    #[test]
    fn a_full_buffer_is_not_kept_growing_by_a_little_creep() {
        let samples = (0..700).map(|step| (step, (step.min(125) << 20) + (step / 450 * (300 << 10))));
        assert_eq!(of_samples(samples).unwrap().shape, Shape::Levelled);
    }

    #[test]
    fn three_folds_that_each_keep_a_model_are_a_staircase() {
        assert_eq!(shape(120, |step| (step.min(119) / 40 + 1) * 1000), Some(Shape::Growing));
        assert_eq!(shape(120, |step| (step.min(20) / 10 + 1) * 1000), None, "set up early, and then flat");
        assert_eq!(shape(120, |step| 9000 + step.min(119) / 40 * 1000), None, "small additions");
    }

    #[test]
    fn a_tall_stair_counts_in_full_among_few_and_is_a_jump_among_many() {
        let bytes = |stairs: &[Bytes]| {
            let end = 10 * stairs.len() as Step - 1;
            let track = (0..=end).map(|step| (step, stairs[..=step as usize / 10].iter().sum())).collect();
            of_track(&track, end).filter(|trend| trend.shape == Shape::Growing).map(|trend| trend.bytes)
        };
        assert_eq!(bytes(&[16, 1, 64, 4]), Some(69));
        assert_eq!(bytes(&[&[1; 10][..], &[64], &[1; 10]].concat()), Some(20));
    }

    #[test]
    fn a_buffer_that_evicts_items_of_uneven_sizes_has_levelled_where_it_filled() {
        let uneven = |step: Step| step * step * 7919 % 13 * 100;
        let with = |full: Step| {
            let track = (0..=280).map(|step: Step| (step, 1000 * step.min(full) + uneven(step))).collect();
            of_track(&track, 280).unwrap()
        };
        assert!(
            with(183).shape == Shape::Levelled && (170..190).contains(&with(183).until),
            "{:?}",
            with(183)
        );
        assert_eq!(with(280).shape, Shape::Growing);
    }

    #[test]
    fn a_table_that_is_swept_has_levelled_wherever_the_run_ends() {
        for end in 310..330 {
            let kept = |step: Step| step.min(80 + step % 10);
            let trend = of_track(&(0..=end).map(|step| (step, 1000 * kept(step))).collect(), end).unwrap();
            assert!(trend.shape == Shape::Levelled && (75..90).contains(&trend.until), "{end}: {trend:?}");
            assert_eq!(shape(end, |step| 1000 * kept(step) + 200 * step), Some(Shape::Growing), "some stay");
        }
    }

    #[test]
    fn a_heap_that_wobbles_below_an_early_height_has_levelled() {
        let with = |creep: Step| {
            let level = |step: Step| match step {
                ..48 => step,
                432 => 55,
                479 => 48,
                _ => 28 + step / 48 % 3 * 2 + step / 60 + 8 * u64::from(step % 48 > 40),
            };
            of_samples((0..480).map(|step| (step, (400 + level(step) + creep * step / 4) << 20)))
                .unwrap()
                .shape
        };
        assert_ne!(with(0), Shape::Growing);
        assert_eq!(with(1), Shape::Growing);
    }

    #[test]
    fn healthy_forms_are_not() {
        for steps in [120, 1_000_000] {
            let epoch = steps / 5 + 1;
            assert_eq!(shape(steps, |step| step.min(steps * 9 / 10)), Some(Shape::Levelled), "buffer");
            assert_eq!(shape(steps, |step| step % epoch), Some(Shape::Sawtooth), "epochs");
            assert_eq!(shape(steps, |step| step % (steps / 2 + 1)), Some(Shape::Sawtooth), "two epochs");
            assert_eq!(shape(steps, |step| 1000 * u64::from(step > 50)), None, "lazy state");
        }
        assert_eq!(shape(1_000_000, |step| step % 100), Some(Shape::Sawtooth), "teeth finer than the track");
    }
}
