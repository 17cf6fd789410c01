//! A quantity over steps, in bounded space however long the run.

use serde::{Deserialize, Serialize};

use crate::{Bytes, Step};

/// The value at the end of `step`, and its range since the point before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "[u64; 4]", into = "[u64; 4]")]
pub struct Point {
    pub step: Step,
    pub value: Bytes,
    pub low: Bytes,
    pub high: Bytes,
}

impl From<[u64; 4]> for Point {
    fn from([step, value, low, high]: [u64; 4]) -> Self {
        Point { step, value, low, high }
    }
}

impl From<Point> for [u64; 4] {
    fn from(point: Point) -> Self {
        [point.step, point.value, point.low, point.high]
    }
}

impl Point {
    fn absorb(&mut self, later: Point) {
        *self = Point { low: self.low.min(later.low), high: self.high.max(later.high), ..later };
    }
}

/// The points at which a quantity changed. It keeps its value from one point to the next.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Track {
    pub points: Vec<Point>,
    /// Steps that agree after this many binary digits are dropped share a point.
    pub coarseness: u32,
}

impl Track {
    /// Enough to tell a trend from a sawtooth, and few enough to keep one for every stack.
    pub const MOST_POINTS: usize = 128;

    /// Notes the value at the end of `step`. Steps must not go backwards.
    pub fn push(&mut self, step: Step, value: Bytes) {
        let point = Point { step, value, low: value, high: value };
        match self.points.last_mut() {
            Some(last) if last.value == value => {}
            Some(last) if last.step >> self.coarseness == step >> self.coarseness => last.absorb(point),
            _ => self.points.push(point),
        }
        while self.points.len() > Self::MOST_POINTS {
            self.coarseness += 1;
            let shift = self.coarseness;
            self.points.dedup_by(|later, earlier| {
                let same = later.step >> shift == earlier.step >> shift;
                if same {
                    earlier.absorb(*later);
                }
                same
            });
        }
    }

    /// The value at the end of `step`, as nearly as it is known.
    pub fn at(&self, step: Step) -> Bytes {
        self.points.iter().rfind(|point| point.step <= step).map_or(0, |point| point.value)
    }

    pub fn last(&self) -> Bytes {
        self.points.last().map_or(0, |point| point.value)
    }
}

impl FromIterator<(Step, Bytes)> for Track {
    fn from_iter<I: IntoIterator<Item = (Step, Bytes)>>(values: I) -> Self {
        let mut track = Track::default();
        values.into_iter().for_each(|(step, value)| track.push(step, value));
        track
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_million_steps_stay_small_and_keep_their_extremes() {
        let track: Track = (1..=1_000_000).map(|step| (step, step % 1000)).collect();
        assert!(track.points.len() <= Track::MOST_POINTS);
        assert!(track.points[1..track.points.len() - 1].iter().all(|p| (p.low, p.high) == (0, 999)));
    }

    #[test]
    fn a_constant_is_one_point() {
        let track: Track = (1..100).map(|step| (step, 7)).collect();
        assert_eq!((track.points.len(), track.at(0), track.at(50)), (1, 0, 7));
    }
}
