//! Whether two runs printed the same numbers. Losses say nothing of an evaluation or a summary, and those are what a
//! patch most often touches.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::LazyLock;

use regex::Regex;
use whyoom_knowledge::printed::{DECORATION, LABEL_OF_A_COST, UNIT_OF_A_COST};

use super::{ChangedLine, Printed};
use crate::Trial;

/// Sums in another order or precision differ by less than this part.
const ROUNDING: f64 = 1e-4;
/// A number of this many of its last digit seldom repeats by chance.
const PRECISE: f64 = 100.0;
/// The characters that are kept of a line that differs.
const SHOWN: usize = 200;

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the patterns are tested")
}

static DECORATIONS: LazyLock<Regex> = LazyLock::new(|| pattern(DECORATION));
static COST_LABEL: LazyLock<Regex> = LazyLock::new(|| pattern(LABEL_OF_A_COST));
static COST_UNIT: LazyLock<Regex> = LazyLock::new(|| pattern(UNIT_OF_A_COST));
static NUMBER: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"-?\b(?:[0-9]+(?:\.([0-9]*))?(?:e([-+]?[0-9]{1,3}))?|nan\b|inf\b)"));

#[derive(Clone, Copy)]
struct Number {
    value: f64,
    /// What its last digit is worth; 0 for a count.
    digit: f64,
}

impl Number {
    fn is_precise(self) -> bool {
        self.value.abs() >= PRECISE * if self.digit > 0.0 { self.digit } else { 1.0 }
    }

    fn agrees_with(self, other: Number) -> bool {
        let (a, b, digit) = (self.value, other.value, self.digit.max(other.digit));
        let slack = if digit > 0.0 { 1.01 * digit + ROUNDING * a.abs().min(b.abs()) } else { 0.0 };
        a == b || (a - b).abs() <= slack || (a.is_nan() && b.is_nan())
    }
}

struct Line<'a> {
    text: &'a str,
    /// Its letters outside numbers and their units, by which the lines of one `print` are known.
    words: String,
    /// Its numbers, without times and sizes of memory.
    results: Vec<Number>,
}

impl<'a> Line<'a> {
    fn read(text: &'a str) -> Line<'a> {
        // A progress bar is drawn as often as the clock says, so only its last state counts.
        let text = text.rsplit('\r').find(|state| !state.trim().is_empty()).unwrap_or_default().trim();
        let lower = text.to_lowercase();
        let plain = DECORATIONS.replace_all(&lower, " ");
        let (mut words, mut results, mut end, mut is_cost) = (String::new(), Vec::new(), 0, false);
        for found in NUMBER.captures_iter(&plain) {
            let whole = found.get_match();
            // A unit may have taken in what looks like a number.
            let Some(label) = plain.get(end..whole.start()) else { continue };
            words += label;
            // In `Time 0.5 (0.4)` one label serves both.
            if label.contains(char::is_alphabetic) {
                is_cost = COST_LABEL.is_match(label);
            }
            let unit = COST_UNIT.find(&plain[whole.end()..]);
            end = whole.end() + unit.map_or(0, |unit| unit.len());
            if let (false, None, Ok(value)) = (is_cost, unit, whole.as_str().parse()) {
                let decimals = found.get(1).map(|digits| digits.len().min(400) as i32);
                let power = found.get(2).and_then(|power| power.as_str().parse().ok()).unwrap_or(0);
                // `2.0` may be exact, and is then not `2.1` rounded otherwise.
                let digit = decimals.map_or(0.0, |decimals| 10f64.powi(power - decimals.max(2)));
                results.push(Number { value, digit });
            }
        }
        words += &plain[end..];
        words.retain(char::is_alphabetic);
        Line { text, words, results }
    }
}

/// One of the numbers of one `print`, and the first lines in which it differs.
pub struct Difference {
    /// A hash of the stream, the line's words and the number's column.
    place: u64,
    lines: ChangedLine,
    is_precise: bool,
}

/// What a change did, given the differences with it and, if the program repeats itself at all, those without it.
pub fn blame(found: Vec<Difference>, anyway: Option<Vec<Difference>>) -> Printed {
    if found.is_empty() {
        return Printed::Same;
    }
    let varying: Option<HashSet<_>> = anyway.map(|all| all.into_iter().map(|it| it.place).collect());
    // Where some numbers vary, a coarse one can come out the same twice by chance.
    let own = varying.and_then(|varying| {
        found.into_iter().find(|it| !varying.contains(&it.place) && (it.is_precise || varying.is_empty()))
    });
    own.map_or(Printed::Nondeterministic, |it| Printed::Changed(it.lines))
}

/// Where the results that two runs printed differ; `None` if there are none to compare.
pub fn differences(before: &Trial, after: &Trial) -> Option<Vec<Difference>> {
    let both_ended = [before, after].iter().all(|trial| !trial.failed() && !trial.was_stopped());
    let (mut found, mut places, mut has_compared) = (Vec::new(), HashSet::new(), false);
    let streams = before.printed.iter().flatten().zip(after.printed.iter().flatten());
    for (stream, (before, after)) in streams.enumerate() {
        let mut note = |line: &Line, twin: &Line, column: usize| {
            let place =
                BuildHasherDefault::<DefaultHasher>::default().hash_one((stream, &line.words, column));
            if places.insert(place) {
                let lines = ChangedLine { before: excerpt(line.text), after: excerpt(twin.text) };
                let is_precise = line.results.get(column).is_some_and(|it| it.is_precise());
                found.push(Difference { place, lines, is_precise });
            }
        };
        let (mut twins, mut lone) = (HashMap::<String, Vec<Line>>::new(), None);
        for line in whole_lines(after).rev() {
            twins.entry(line.words.clone()).or_default().push(line);
        }
        for line in whole_lines(before) {
            let Some(twin) = twins.get_mut(&line.words).and_then(Vec::pop) else {
                lone.get_or_insert(line);
                continue;
            };
            has_compared = true;
            let agrees = |column: &usize| {
                let both = line.results.get(*column).zip(twin.results.get(*column));
                both.is_some_and(|(a, b)| a.agrees_with(*b))
            };
            let columns = 0..line.results.len().max(twin.results.len());
            columns.filter(|it| !agrees(it)).for_each(|column| note(&line, &twin, column));
        }
        // Its words changed too, as from `PASS` to `FAIL`. Standard error has warnings, which a patch may silence or cause.
        let other = twins.values().flatten().min_by_key(|it| it.text.as_ptr());
        if let Some((line, other)) = lone.zip(other).filter(|_| both_ended && stream % 2 == 0) {
            has_compared = true;
            note(&line, other, 0);
        }
    }
    has_compared.then_some(found)
}

fn excerpt(line: &str) -> String {
    line.chars().take(SHOWN).collect()
}

/// Those that have results. A run that was stopped may have cut its last line short.
fn whole_lines(text: &str) -> impl DoubleEndedIterator<Item = Line<'_>> {
    let whole = text.rsplit_once('\n').map_or("", |(whole, _)| whole);
    whole.split('\n').map(Line::read).filter(|line| !line.results.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn differ(before: &str, after: &str) -> Option<bool> {
        let ended = crate::fixtures::trial(1, |_| 0);
        let [before, after] = [before, after]
            .map(|text| Trial { printed: vec![[format!("{text}\n"), String::new()]], ..ended.clone() });
        differences(&before, &after).map(|found| !found.is_empty())
    }

    #[test]
    fn a_result_that_changes_is_a_difference() {
        for (before, after) in [
            ("epoch 1: acc 0.91, 3.2 s", "epoch 1: acc 0.72, 3.2 s"),
            ("Time 0.5 (0.4) Acc 91.2 (90.0)", "Time 0.5 (0.4) Acc 91.2 (80.0)"),
            ("took 3s, mean 0.5", "took 3s, mean 0.6"),
            ("kept 100000 items", "kept 100001 items"),
            ("peak accuracy 5.29", "peak accuracy 4.84"),
            ("test data accuracy: 5.29", "test data accuracy: 4.84"),
            ("mean error 5.29 m", "mean error 4.84 m"),
            ("score 5.29 PASS", "score 4.84 FAIL"),
            ("mean 2.0", "mean 2.1"),
            ("loss 1.5e-07", "loss 2.5e-07"),
            ("loss 0.5", "loss nan"),
            ("loss 0.5", "loss inf"),
            ("[0.5, 0.25]", "[0.5]"),
            ("a 1\nb 2\na 3", "a 1\nnew 7\na 4\nb 2"),
        ] {
            assert_eq!(differ(before, after), Some(true), "{before}");
        }
    }

    #[test]
    fn costs_rounding_and_decoration_are_no_difference() {
        for (before, after) in [
            ("loss 0.5, 3.2s, 120 img/s, 12 ms", "loss 0.5, 4.1s, 98 img/s, 15 ms"),
            ("Time 0.5 (0.4) Data 0.1 Loss 2", "Time 0.6 (0.5) Data 0.2 Loss 2"),
            ("step 3 max mem: 812, rss=1.2 GiB", "step 3 max mem: 90, rss=0.3 GiB"),
            (
                "2027-01-04 13:00:01,123 [train.py:57] acc 0.5",
                "2027-01-05 00:10:09,456 [train.py:58] acc 0.5",
            ),
            ("total tensor(12.3457, grad_fn=<AddBackward0>)", "total 12.345678329467773"),
            ("step 3, cuda memory_usage: 0.059", "step 3, cuda memory_usage: 0.001"),
            ("step 3 GPU memory in use so far: 60, 1m 3s", "step 3 GPU memory in use so far: 1, 2m 9s"),
            ("mean 0.2502", "mean 0.2501"),
            ("loss nan, 3 4/s", "loss nan, 3 5/s"),
            ("\r1/9 loss=3.0\r9/9 [00:01<00:00, 8.1it/s] loss=2.0", "\r9/9 [00:02<00:00, 1.2s/it] loss=2.0"),
            ("a 1\na 2", "a 1\na 2\na 3"),
        ] {
            assert_eq!(differ(before, after), Some(false), "{before}");
        }
    }

    #[test]
    fn nothing_is_claimed_without_results_to_compare() {
        assert_eq!(differ("done in 3.2 s", "done in 3.9 s"), None);
        assert_eq!(differ("resnet50 is ready", "resnet50 is ready"), None);
    }
}
