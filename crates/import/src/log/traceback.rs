//! The traceback that leads to an error, as Python, IPython, Rich or pytest print it.

use std::sync::LazyLock;

use regex::Regex;
use whyoom_evidence::Frame;

use super::lines::Line;
use super::pattern;
use crate::{frames, limits};

const START: &str = "Traceback (most recent call last)";
/// A frame's heading is at most this many lines from the next, or from the message.
const FRAME_LINES: usize = 16;
/// A traceback that follows its message starts within this many lines.
const STRAY_LINES: usize = 4;
/// A heading may have been wrapped over this many lines.
const WRAPPED_LINES: usize = 4;
/// The user's line, and those of `Module.__call__` and a layer below it.
const LAST_FRAMES: usize = 5;

static HEADINGS: LazyLock<[Regex; 6]> = LazyLock::new(|| {
    [
        r#"^File ?["“](?<file>[^"”]+)["”], ?line ?(?<line>[0-9]+), ?in ?(?<function>[\w<>.]+)"#,
        r"^(?:File )?(?<file>\S.*\.py):(?<line>[0-9]+)[,:]? in (?:\w+\.)*(?<function>[\w<>]+)",
        r"^(?:Cell|Input) (?<file>In ?\[[0-9]+\]),(?: line (?<line>[0-9]+))?(?:,? in (?:\w+\.)*(?<function>[\w<>]+))?",
        r"^(?<file>\S+\.py|<ipython-input-[^>]+>) in (?<function>[\w<>]+)",
        r"^File (?<file>\S+\.py):(?<line>[0-9]+)$",
        r"^in (?<function>[\w<>]+):(?<line>[0-9]+)$(?<file>)",
    ]
    .map(pattern)
});
/// Built-in errors that a lack of memory is never raised as.
static OTHER_ERROR: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"^(?:Attribute|Name|UnboundLocal|Type|Key|Index|Assertion|FileNotFound|ZeroDivision)Error|^OSError: \[Errno 28\]",
    )
});
/// The running line, among those that IPython and Rich show around it.
static ARROW: LazyLock<Regex> = LazyLock::new(|| pattern(r"^(?:-+>|❱) *([0-9]+)[ │]*(.*)"));

/// The frames of the message on the line at `index`, outermost first. A program that logs an error
/// prints its traceback after it.
pub fn of(lines: &[Line], index: usize) -> Vec<(Frame, Option<String>)> {
    let frames = before(&lines[..=index]);
    let later = &lines[index + 1..];
    // Where a paste ends in a traceback, it is most likely another rank's for the same error.
    let has_no_error =
        || !later.iter().any(|line| line.text.contains("Error") || line.text.contains("Exception"));
    let start = later.iter().take(STRAY_LINES).position(|line| line.text.starts_with(START));
    let later = &later[start.filter(|_| has_no_error()).unwrap_or(0)..];
    if !frames.is_empty() || !later.first().is_some_and(|line| line.text.starts_with(START)) {
        return frames;
    }
    // A second traceback is another error's.
    let rest = later[1..].iter().take(limits::STACK_DEPTH * 3).take_while(|line| !line.text.contains(START));
    let headings = (1..).zip(rest).filter(|(_, line)| HEADINGS[0].is_match(line.text)).map(|(at, _)| at);
    let mut starts: Vec<usize> = Vec::new();
    for at in headings {
        if at - starts.last().unwrap_or(&0) > FRAME_LINES {
            break;
        }
        starts.push(at);
    }
    // A program that has caught the error may go on to fail of another.
    let ending = later.iter().skip(starts.last().map_or(0, |last| last + 1)).take(STRAY_LINES);
    if ending.into_iter().any(|line| OTHER_ERROR.is_match(line.text)) {
        return frames;
    }
    // The last frame has at most its line of source.
    let ends = starts.iter().skip(1).copied().chain(starts.last().map(|last| later.len().min(last + 2)));
    starts.iter().zip(ends).filter_map(|(&start, end)| frame(&later[start..end])).collect()
}

/// Whether these lines end with an error that a lack of memory is never raised as.
pub fn ends_with_other_error(lines: &[Line]) -> bool {
    lines.last().is_some_and(|line| OTHER_ERROR.is_match(line.text))
}

/// The source lines of the last frames, innermost first. Where no heading could be read, what looks like source
/// in the last of the `earlier` lines.
pub fn last_code(frames: &[(Frame, Option<String>)], earlier: &[Line]) -> Vec<String> {
    let framed: Vec<_> = frames.iter().rev().take(LAST_FRAMES).filter_map(|(_, code)| code.clone()).collect();
    if !framed.is_empty() {
        return framed;
    }
    let near = || earlier.iter().rev().take(FRAME_LINES);
    let marked = near().find_map(|line| Some(ARROW.captures(line.text)?[2].to_owned()));
    let last = || near().find(|line| !is_underline(line)).map(|line| line.text.to_owned());
    Vec::from_iter(marked.or_else(last))
}

/// The frames before the message on the last of `lines`.
fn before(lines: &[Line]) -> Vec<(Frame, Option<String>)> {
    let mut found = Vec::new();
    let mut end = lines.len() - 1;
    for index in (0..lines.len() - 1).rev() {
        let began = lines[index].text.contains(START);
        if began || end - index > FRAME_LINES || found.len() == limits::STACK_DEPTH {
            break;
        }
        if let Some(frame) = frame(&lines[index..end]) {
            found.push(frame);
            end = index;
        }
    }
    found.reverse();
    found
}

/// The frame whose heading starts `lines`, with its source line.
fn frame(lines: &[Line]) -> Option<(Frame, Option<String>)> {
    let wrapped = if lines[0].text.starts_with("File") { WRAPPED_LINES } else { 1 };
    let mut heading = String::new();
    for (index, line) in lines.iter().enumerate().take(wrapped) {
        heading += line.text;
        let ends_the_name = |next: &Line| next.text.chars().all(|c| c.is_alphanumeric() || "_<>".contains(c));
        if index + 1 < wrapped && index + 2 < lines.len() && ends_the_name(&lines[index + 1]) {
            continue;
        }
        let Some((style, found)) =
            HEADINGS.iter().enumerate().find_map(|(at, h)| Some((at, h.captures(&heading)?)))
        else {
            continue;
        };
        let part = |name| found.name(name).map(|part| part.as_str()).filter(|part| !part.is_empty());
        let body = &lines[index + 1..];
        let arrow = body.iter().find_map(|line| ARROW.captures(line.text));
        let number = part("line").or(arrow.as_ref().and_then(|arrow| Some(arrow.get(1)?.as_str())))?;
        let file = part("file").unwrap_or("<stdin>");
        let frame = frames::frame(file, number.parse().ok()?, part("function").unwrap_or("<module>"));
        let source = match arrow {
            Some(arrow) => Some(arrow[2].to_owned()),
            // Only a line that stands alone, but for its underline, is surely the whole source line.
            None if style <= 1 && body.iter().skip(1).all(is_underline) => {
                body.first().map(|l| l.text.to_owned())
            }
            None => None,
        };
        return Some((frame, source));
    }
    None
}

fn is_underline(line: &Line) -> bool {
    line.text.chars().all(|letter| matches!(letter, '^' | '~'))
}
