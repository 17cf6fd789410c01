//! A report without the names that a user may not want to publish: dict keys, hosts and folders.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex::Regex;
use whyoom_diagnose::{Location, Report};

const QUOTED: &str = r#""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"#;
/// A key as a holder's path or a line of code has it.
static KEY: LazyLock<Regex> = LazyLock::new(|| pattern(&format!(r"\[\s*(?:{QUOTED})\s*\]")));
/// Code quoted in a sentence.
static CODE: LazyLock<Regex> = LazyLock::new(|| pattern("`[^`]*`"));
/// What in a line of code can hold any name at all: a string, perhaps unfinished, or a comment.
static FREE_TEXT: LazyLock<Regex> = LazyLock::new(|| pattern(&format!(r#"{QUOTED}|["'#].*"#)));
/// The folders before a file's name.
static FOLDERS: LazyLock<Regex> =
    LazyLock::new(|| pattern(r#"(?:[A-Za-z]:)?(?:[^\s"'`()\[\]:,;]*[/\\])+([^\s/\\]+\.[A-Za-z]\w*)"#));

fn pattern(source: &str) -> Regex {
    Regex::new(source).expect("the pattern is tested")
}

pub fn redact(report: &mut Report) {
    let mut folders = BTreeSet::new();
    let mut shorten = |path: &mut String| {
        if let Some(last) = path.rfind(['/', '\\']) {
            folders.insert(path.drain(..=last).collect::<String>());
        }
    };
    report.patch = None;
    shorten(&mut report.program);
    locations(report).into_iter().for_each(|at| shorten(&mut at.file));
    for memory in &mut report.memories {
        // A frame is `file:line function`, and a function's name has no slash.
        memory.chart.peak_stacks.iter_mut().flat_map(|(_, frames)| frames).for_each(&mut shorten);
    }
    // A folder's name may have spaces, which only knowing it can get past.
    let mut folders: Vec<String> = folders.into_iter().filter(|folder| folder.contains(' ')).collect();
    folders.sort_by_key(|folder| std::cmp::Reverse(folder.len()));

    let nodes: BTreeSet<String> = report.memories.iter().filter_map(|memory| memory.node.clone()).collect();
    let aliases: Vec<(Regex, String)> = (nodes.iter().zip(1..))
        .filter(|(node, _)| !node.is_empty())
        .filter_map(|(node, n)| {
            Some((Regex::new(&format!(r"\b{}\b", regex::escape(node))).ok()?, format!("node#{n}")))
        })
        .collect();
    for node in report.memories.iter_mut().filter_map(|memory| memory.node.as_mut()) {
        *node = format!("node#{}", nodes.iter().take_while(|other| *other != node).count() + 1);
    }

    for text in sentences(report) {
        *text = folders.iter().fold(text.clone(), |text, folder| text.replace(folder, ""));
        *text = FOLDERS.replace_all(text, "$1").into_owned();
        *text = KEY.replace_all(text, r#"["…"]"#).into_owned();
        *text = CODE
            .replace_all(text, |code: &regex::Captures| format!("`{}`", mask(code[0].trim_matches('`'))))
            .into_owned();
        for (node, alias) in &aliases {
            *text = node.replace_all(text, alias).into_owned();
        }
    }
    for finding in &mut report.findings {
        finding.marks.iter_mut().for_each(|mark| mark.text = mask(&mark.text));
        // It would no longer apply, so only its changed lines are kept, to be read.
        finding.patch = finding.patch.as_deref().map(|patch| {
            crate::wording::patch_changes(patch)
                .iter()
                .map(|(sign, line)| format!("{sign}{}\n", mask(line)))
                .collect()
        });
    }
}

/// A line of code with its strings and comment starred out. Its length stays, for the underlines.
fn mask(line: &str) -> String {
    let stars = |found: &regex::Captures| {
        let (open, rest) = found[0].split_at(1);
        let inside = rest.strip_suffix(open).unwrap_or(rest);
        format!("{open}{}{}", "*".repeat(inside.len()), &rest[inside.len()..])
    };
    FREE_TEXT.replace_all(line, stars).into_owned()
}

fn locations(report: &mut Report) -> Vec<&mut Location> {
    let mut all: Vec<&mut Location> = report.loops.iter_mut().filter_map(|turn| turn.at.as_mut()).collect();
    all.extend(report.oom.iter_mut().filter_map(|oom| oom.at.as_mut()));
    all.extend(report.notes.iter_mut().filter_map(|note| note.at.as_mut()));
    for finding in &mut report.findings {
        all.extend(finding.allocated_at.iter_mut().chain(&mut finding.blame));
        all.extend(finding.marks.iter_mut().map(|mark| &mut mark.at));
    }
    all
}

/// Every text into which diagnosis may have put a name.
fn sentences(report: &mut Report) -> Vec<&mut String> {
    let mut all = vec![&mut report.summary];
    all.extend(report.experiments.iter_mut().filter_map(|experiment| experiment.error.as_mut()));
    all.extend(report.conclusion.iter_mut().map(|conclusion| &mut conclusion.summary));
    all.extend(report.fit.iter_mut().map(|fit| &mut fit.summary));
    for memory in &mut report.memories {
        all.extend(memory.peak_modules.iter_mut().chain(&mut memory.card_parts).map(|part| &mut part.name));
        all.extend(memory.growth_parts.iter_mut().map(|part| &mut part.name));
        all.extend(memory.chart.lines.iter_mut().map(|(name, _)| name));
    }
    for note in &mut report.notes {
        all.extend([&mut note.message].into_iter().chain(&mut note.holder));
    }
    for finding in &mut report.findings {
        all.extend([&mut finding.summary, &mut finding.advice]);
        all.extend(finding.holder.iter_mut().chain(&mut finding.contents).chain(&mut finding.no_help));
        all.extend(&mut finding.details);
        all.extend(finding.remedies.iter_mut().map(|remedy| &mut remedy.change));
        all.extend(finding.verification.iter_mut().map(|verification| &mut verification.summary));
        all.extend(finding.marks.iter_mut().map(|mark| &mut mark.label));
    }
    all
}
