//! Puts a run's question to a program, from a short notation.

use std::collections::BTreeMap;

use whyoom_blame::{Answer, Executed, Fault, Program, Question};
use whyoom_evidence::{Frame, HolderPath, Link, Registry, Root, Source};

pub const FILE: &str = "/home/user/train.py";
const FOLDER: &str = "/home/user/";

/// The files of a project. The first is `train.py`, and a line `--- name.py` starts each of the others.
pub fn files(text: &str) -> Vec<(String, String)> {
    let mut sections = text.split("\n--- ");
    let first = ("train.py", sections.next().unwrap());
    let all =
        [first].into_iter().chain(sections.map(|section| section.split_once('\n').unwrap_or((section, ""))));
    all.map(|(name, code)| (format!("{FOLDER}{name}"), format!("{}\n", code.trim_end()))).collect()
}

fn program_that_ran(text: &str, executed: Executed) -> Program {
    let sources = files(text).into_iter().map(|(path, code)| (path, Source::Text(code)));
    Program::new(&BTreeMap::from_iter(sources), executed)
}

pub fn program(text: &str) -> Program {
    program_that_ran(text, Executed::default())
}

/// The first line that contains this text.
fn frame(files: &[(String, String)], part: &str) -> Option<Frame> {
    files.iter().find_map(|(file, code)| {
        let line = code.lines().position(|line| line.contains(part))? as u32 + 1;
        Some(Frame { file: file.clone(), line, user: true, ..Frame::default() })
    })
}

/// A stack through the first lines that contain each of these texts.
pub fn stack(text: &str, lines: &[&str]) -> Vec<Frame> {
    lines.iter().map(|part| frame(&files(text), part).expect(part)).collect()
}

fn link(word: &str) -> Link {
    let (sign, name) = word.split_at(1);
    match (sign, name.split_once('/')) {
        (".", _) => Link::Attribute(name.into()),
        ("'", _) => Link::Key(name.into()),
        ("#", _) => Link::Index(name.parse().unwrap()),
        ("*", _) => Link::Item,
        ("^", _) => Link::Closure(name.into()),
        (">", Some((function, name))) => Link::Variable { function: function.into(), name: name.into() },
        ("<", _) => Link::Inside(name.into()),
        ("~", _) => Link::Graph,
        _ => panic!("not a link: {word}"),
    }
}

/// Words such as `main/loader .dataset:Photos .rows ** 'image`. The root is `function/name`, a global's
/// name, `module.name`, `?Type`, `&signal`, or `@name(link,link)` for a cycle. `**` is the item link at which one object becomes
/// many, `*5` one at which it becomes five (of which one has a hook table), and `:Type` gives a type.
fn parse(files: &[(String, String)], notation: &str) -> (HolderPath, Vec<String>, Vec<u64>) {
    let (words, types): (Vec<_>, Vec<_>) =
        notation.split(' ').map(|word| word.split_once(':').unwrap_or((word, ""))).unzip();
    let root = match (words[0].split_at(1), words[0].split_once('/')) {
        (("?", name), _) => Root::Unnamed { type_name: name.into() },
        (("&", "signal"), _) => Root::Registered(Registry::Signal),
        (("@", cycle), _) => {
            let (name, around) = cycle.trim_end_matches(')').split_once('(').unwrap();
            Root::Cycle {
                name: name.into(),
                around: around.split_terminator(',').map(link).collect(),
                defined_at: None,
            }
        }
        (_, Some((function, name))) => {
            let def = frame(files, &format!("def {}(", function.rsplit('.').next().unwrap()));
            let (file, line) = def.map_or(("/library.py".into(), 1), |def| (def.file, def.line + 1));
            Root::Local { function: function.into(), file, line, name: name.into() }
        }
        _ if let Some((module, name)) = words[0].rsplit_once('.') => {
            let file = format!("{FOLDER}{}.py", module.replace('.', "/"));
            Root::Global { module: module.into(), file, name: name.into() }
        }
        _ => Root::Global { module: "__main__".into(), file: FILE.into(), name: words[0].into() },
    };
    let factor = |word: &&str| {
        if *word == "**" { 100 } else { word.strip_prefix('*').and_then(|it| it.parse().ok()).unwrap_or(1) }
    };
    let counts = (0..words.len())
        .map(|at| {
            if words[at].ends_with("_hooks") && !words[..at].contains(&"**") {
                1
            } else {
                words[..=at].iter().map(factor).rfind(|&count| count > 1).unwrap_or(1)
            }
        })
        .collect();
    let links = words[1..].iter().map(|word| link(word)).collect();
    (HolderPath { root, links }, types.into_iter().map(String::from).collect(), counts)
}

pub fn path(files: &[(String, String)], notation: &str) -> HolderPath {
    parse(files, notation).0
}

/// Asks about a holder; its rivals or siblings follow it, each after ` | `.
pub fn ask(text: &str, fault: Fault, notation: &str, allocated: &[&str]) -> Option<Answer> {
    ask_having_seen(text, fault, notation, allocated, &[])
}

/// Likewise, where the store was seen on a stack through the lines `stored`.
pub fn ask_having_seen(
    text: &str,
    fault: Fault,
    notation: &str,
    allocated: &[&str],
    stored: &[&str],
) -> Option<Answer> {
    let (files, mut paths) = (files(text), notation.split(" | "));
    let (holder, types, counts) = parse(&files, paths.next().unwrap());
    let others: Vec<_> = paths.map(|other| path(&files, other)).collect();
    let (allocations, stored_at) = ([stack(text, allocated)], stack(text, stored));
    let mut executed = Executed::default();
    executed.add_path(&holder, &types);
    executed.add_frames(&[&allocations[0][..], &stored_at].concat());
    let question = Question {
        fault,
        holder: &holder,
        types: &types,
        counts: &counts,
        sizes: &[64, 4],
        dtype: "float32",
        is_weights: false,
        is_sole: false,
        rivals: &others,
        siblings: &others,
        allocations: &allocations,
        step_loop: &Vec::from_iter(frame(&files, "# the steps")),
        stored_at: &stored_at,
    };
    program_that_ran(text, executed).culprit(&question)
}

pub fn blamed_line(text: &str, answer: &Answer) -> String {
    program(text).line(&answer.blame.file, answer.blame.line).unwrap().trim().into()
}

/// The blamed line, the advice and the patch's changed lines.
pub fn describe(text: &str, answer: Option<Answer>) -> String {
    let Some(answer) = answer else { return "no answer\n".into() };
    let mut out = format!("blame   {}\nadvice  {:?}\n", blamed_line(text, &answer), answer.advice);
    out.extend(answer.holder.map(|holder| format!("holder  {holder}\n")));
    let changed = answer.patch.iter().flat_map(|patch| patch.changed_lines());
    out.extend(changed.map(|(added, line)| format!("{}{line}\n", if added { '+' } else { '-' })));
    out
}
