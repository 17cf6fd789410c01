//! How far a job had come, from its progress bars and lines of metrics.

use std::sync::LazyLock;

use regex::Regex;
use whyoom_evidence::{Progress, Task};
use whyoom_knowledge::errors::progress as wordings;

use super::lines::Line;
use super::pattern;

/// Of each rank, only so many lines before the error are read, so that a long log takes no longer.
const LINES: usize = 5000;
/// What a program says of an error is within so many lines of it.
const AFTERWORDS: usize = 6;
/// Other ranks may print a few more steps after one has died.
const STEPS_SURVIVED: u64 = 16;

static BAR: LazyLock<Regex> = LazyLock::new(|| pattern(wordings::BAR));
static METRIC: LazyLock<Regex> = LazyLock::new(|| pattern(wordings::METRIC));
static EPOCH: LazyLock<Regex> = LazyLock::new(|| pattern(wordings::EPOCH));
static STEP: LazyLock<Regex> = LazyLock::new(|| pattern(wordings::STEP));
static LOADING_NODE: LazyLock<Regex> = LazyLock::new(|| pattern(wordings::LOADING_NODE));
static LOADING_BAR: LazyLock<Regex> = LazyLock::new(|| pattern(wordings::LOADING_BAR));
static FAILED_TO_LOAD: LazyLock<Regex> = LazyLock::new(|| pattern(wordings::FAILED_TO_LOAD));
static SCORING: LazyLock<Regex> = LazyLock::new(|| pattern(wordings::SCORING));
static RESUMED: LazyLock<Regex> = LazyLock::new(|| pattern(wordings::RESUMED));

/// The progress up to the line of that number. Often only one rank prints it, so all are read.
pub fn before<'a>(number: u64, ranks: impl Iterator<Item = &'a Vec<Line<'a>>>) -> Progress {
    let (mut recent, mut failed_to_load) = (Vec::new(), false);
    for lines in ranks {
        let end = lines.partition_point(|line| line.number <= number);
        recent.extend(&lines[end.saturating_sub(LINES)..end]);
        let mut around = lines[end.saturating_sub(1)..].iter().take(AFTERWORDS);
        failed_to_load |= around.any(|line| FAILED_TO_LOAD.is_match(&line.text.to_ascii_lowercase()));
    }
    recent.sort_by_key(|line| line.number);
    let (mut progress, mut untitled) = (Progress::default(), None);
    for line in recent {
        let text = line.text.to_ascii_lowercase();
        progress.resumed |= RESUMED.is_match(&text);
        match bar(&text) {
            // It may have been any loop at all, so it counts only if the error came while it ran.
            Some(Bar { title: "", done, finished }) => untitled = (!finished).then_some(done),
            Some(bar) => {
                untitled = None;
                read_bar(&bar, &mut progress);
            }
            None if METRIC.is_match(&text) => {
                let now = text.split(wordings::BEST).next().unwrap_or_default();
                advance(&mut progress, first(&EPOCH, now), first(&STEP, now))
            }
            None if text.contains(wordings::GATHERING) => progress.task = Some(Task::SavingModel),
            None if LOADING_NODE.is_match(&text) || LOADING_BAR.is_match(&text) => {
                progress.task = Some(Task::LoadingModel)
            }
            None if text.contains(wordings::SCORED) => progress.task = None,
            None if SCORING.is_match(&text) => progress.task = Some(Task::Evaluating),
            None => {}
        }
    }
    if untitled.is_some() {
        advance(&mut progress, None, untitled);
    }
    Progress { task: failed_to_load.then_some(Task::LoadingModel).or(progress.task), ..progress }
}

/// Whether the job got further than this by the end of its log.
pub fn went_beyond<'a>(then: &Progress, ranks: impl Iterator<Item = &'a Vec<Line<'a>>>) -> bool {
    let at_end = before(u64::MAX, ranks);
    at_end.epoch > then.epoch.or(Some(0)) || at_end.highest_step > then.highest_step + STEPS_SURVIVED
}

struct Bar<'a> {
    title: &'a str,
    done: u64,
    finished: bool,
}

fn bar(text: &str) -> Option<Bar<'_>> {
    let [title, done, total] = BAR.captures(text)?.extract().1;
    Some(Bar { title: title.trim(), done: done.parse().ok()?, finished: done == total })
}

fn read_bar(bar: &Bar, progress: &mut Progress) {
    let has = |word: &str| {
        bar.title.match_indices(word).any(|(at, _)| !bar.title[..at].ends_with(char::is_alphabetic))
    };
    match wordings::TITLES.iter().find(|(word, _)| has(word)) {
        Some((_, Task::Training)) => advance(progress, first(&EPOCH, bar.title), Some(bar.done)),
        Some(&(_, task)) => progress.task = (!bar.finished).then_some(task),
        None => {}
    }
}

fn first(wording: &Regex, text: &str) -> Option<u64> {
    wording.captures(text)?[1].parse().ok()
}

fn advance(progress: &mut Progress, epoch: Option<u64>, step: Option<u64>) {
    if epoch.is_some() || step.is_some() {
        // Another model has begun its training.
        if epoch.is_some_and(|epoch| epoch <= 1 && progress.epoch > Some(epoch + 1)) {
            progress.highest_step = 0;
        }
        progress.task = Some(Task::Training);
        progress.epoch = epoch.or(progress.epoch);
        progress.step = step;
        progress.highest_step = progress.highest_step.max(step.unwrap_or(0));
    }
}
