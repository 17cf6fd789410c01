//! From a log's bytes to the lines that the program wrote, without what launchers and loggers add.

use std::sync::LazyLock;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use regex::Regex;

use super::pattern;

pub struct Line<'a> {
    /// From 1, as an editor counts.
    pub number: u64,
    pub rank: Option<u32>,
    pub text: &'a str,
}

/// Colours, cursor movements and hyperlinks; also as they look once a viewer has shown the escape.
static ESCAPES: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"(?:\x1b|\^\[|␛|\\u001b|\\x1b|\\033|#033)\[[0-9;?]*[A-Za-z]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)")
});

/// A file's name, as it is copied from a traceback in Colab.
static COLAB_LINK: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"\[([^\s\[\]]+)\]\(https://localhost:8080/#\)"));

static HTML_BREAK: LazyLock<Regex> = LazyLock::new(|| pattern("<br ?/?>"));

/// Where the lines of a traceback began, before a web page ran them together.
static RUN_TOGETHER: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r#" +(?<heading>File "[^"]+", line [0-9]+, in [\w<>.]+) +| +(?<error>[\w.]*(?:Error|Exception): )"#,
    )
});

/// torchrun, mpirun, srun and Lightning.
static RANK: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"^(?:\[(?:rank|default|Rank|RANK):? ?([0-9]+)\]:?|\[[0-9]+,([0-9]+)\]<std(?:err|out)>:|([0-9]{1,5}):(?: |$))",
    )
});

static DECORATION: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"(?x)^(?:
            # Timestamps, then glog's, dmesg's and Kaggle's.
            \[?(?:[0-9]{2,4}[-/][0-9]{2}(?:[-/][0-9]{2,4})?[T\ ])?[0-9]{2}:[0-9]{2}:[0-9]{2}(?:[.,][0-9]+)?
                (?:Z|[+-][0-9]{2}:?[0-9]{2})?\]?:?
          | [A-Z][a-z]{2}\ +[0-9]{1,2}\ [0-9:]{8}\ \S+\ \S+:
          | \[?[IWEF][0-9]{4}\ [0-9:.]+\ (?:[0-9]+\ )?\S+\]
          | \[\ *[0-9]+\.[0-9]+\]
          | \[[A-Z][a-z]{2}\ [A-Z][a-z]{2}\ +[0-9]{1,2}\ [0-9:]{8}\ [0-9]{4}\]
          | [0-9]+\.[0-9]s\s+[0-9]+\s
            # Levels, loggers and processes.
          | \[?(?:DEBUG|INFO|WARN|WARNING|ERROR|CRITICAL|FATAL)(?:\]|:[\w.]+:|:|\s|$)
          | \[[\w./\-]+(?::[0-9]+)?\]:?
          | \((?:[^()]*pid=[0-9]+|raylet)[^()]*\)
          | std(?:err|out)(?::|\ [FP]\ )
          | (?:STDERR|STDOUT|SUBPROCESS):
            # Docker Compose, pdsh, pytest, quotations, comments and the frames of boxes.
          | [\w.\-]+\s+\|(?:\s|$)
          | [a-z][a-z.\-]*[0-9][a-z0-9.\-]*:\s
          | E\s{3}
          | [>\#|│┃]+
          | -\s
        )",
    )
});

/// More prefixes than this on one line are its text.
const MOST_PREFIXES: usize = 8;

/// The encoding of a file that starts with `head`, or `None` if it is not text.
pub fn encoding(head: &[u8]) -> Option<&'static Encoding> {
    let zeros = |parity: usize| head.iter().skip(parity).step_by(2).filter(|&&byte| byte == 0).count();
    let controls = head.iter().filter(|byte| matches!(byte, 1..=6 | 14..=26 | 28..=31)).count();
    // In UTF-16, which PowerShell writes, every other byte of mostly Latin text is zero.
    let most = head.len() / 4;
    match Encoding::for_bom(head) {
        Some((encoding, _)) => Some(encoding),
        None if controls > head.len() / 32 => None,
        None if zeros(1) > most && zeros(0) <= most => Some(UTF_16LE),
        None if zeros(0) > most && zeros(1) <= most => Some(UTF_16BE),
        None => Some(UTF_8),
    }
}

/// The text without terminal escapes, and with `\r` where a line is broken inside a quoted string.
pub fn plain(text: &str) -> String {
    let text = ESCAPES.replace_all(text, "");
    let text = COLAB_LINK.replace_all(&text, "$1");
    let text = HTML_BREAK.replace_all(&text, "\r");
    let mut plain = String::with_capacity(text.len());
    for line in text.split_inclusive('\n') {
        // JSON logs and notebooks hold a traceback as one string.
        if line.contains(r#"File \""#) || (line.trim_start().starts_with(['{', '"']) && line.contains(r"\n"))
        {
            let pieces = line.split(r"\\").map(|piece| piece.replace(r"\n", "\r").replace(r#"\""#, "\""));
            plain += &pieces.collect::<Vec<_>>().join(r"\");
        } else if line.contains(r#"(most recent call last): File ""#) {
            plain += &RUN_TOGETHER.replace_all(line, "\r$heading\r$error");
        } else {
            plain += line;
        }
    }
    plain
}

/// Gives `each` every line that has text. A line with no rank may be the rest of a wrapped one, so it
/// keeps the rank of the line before until a blank line or a new traceback.
pub fn split<'a>(text: &'a str, mut each: impl FnMut(Line<'a>)) {
    let mut rank = None;
    for (number, line) in (1..).zip(text.split(if text.contains('\n') { '\n' } else { '\r' })) {
        for piece in line.split('\r') {
            let (named, text) = undecorated(piece);
            let fresh = text.starts_with("Traceback") || (text.is_empty() && line.trim().is_empty());
            rank = named.or(rank.filter(|_| !fresh));
            if !text.is_empty() {
                each(Line { number, rank, text });
            }
        }
    }
}

fn undecorated(line: &str) -> (Option<u32>, &str) {
    let (mut rank, mut text) = (None, line.trim_start());
    for _ in 0..MOST_PREFIXES {
        let end = if let Some(found) = RANK.find(text) {
            let mut numbers = found.as_str().rsplit(|c: char| !c.is_ascii_digit());
            rank = numbers.find(|digits| !digits.is_empty()).and_then(|digits| digits.parse().ok());
            found.end()
        } else if let Some(found) = DECORATION.find(text) {
            found.end()
        } else {
            break;
        };
        text = text[end..].trim_start();
    }
    (rank, text.trim_end_matches(|c: char| c.is_whitespace() || c == '│' || c == '┃'))
}
