//! The static rules against their own pages and against `tests/cases`.

use std::path::PathBuf;

use whyoom_rules::{Checker, Diagnostic, Rule};
use whyoom_source::{Unreadable, apply_edits};

fn repository() -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../..")
}

fn case(name: &str, file: &str) -> String {
    std::fs::read_to_string(repository().join("tests/cases").join(name).join(file)).unwrap()
}

const MARK: &str = "  # <-";

fn programs(file: &str) -> impl Iterator<Item = (&str, &str)> {
    file.split("\n=== ").skip(1).map(|section| section.split_once('\n').unwrap())
}

/// Checks `train.py`. A line `--- name.py` ends it, and starts a file that it may import.
fn check(text: &str) -> Result<Vec<Diagnostic>, Unreadable> {
    let mut files = text.split("\n--- ");
    let first = files.next().unwrap();
    let others: Vec<_> = files.map(|file| file.split_once('\n').unwrap()).collect();
    let open = |path: &str| {
        others.iter().find(|(name, _)| path == format!("/{name}")).map(|(_, code)| code.to_string())
    };
    Checker { rules: Rule::ALL, magics: false, open: &open }
        .check("/train.py", first)
        .map(|checked| checked.diagnostics)
}

/// Where the file of a diagnostic starts in such a text.
fn start_of(text: &str, found: &Diagnostic) -> usize {
    let heading = format!("\n--- {}\n", &found.file[1..]);
    text.find(&heading).map_or(0, |at| at + heading.len())
}

/// The text with one fix after another applied, until none is left.
fn fixed(text: &str, unsafe_too: bool) -> String {
    let mut text = text.to_string();
    for _ in 0..20 {
        let has_fix = |found: &Diagnostic| found.fix.as_ref().is_some_and(|fix| fix.safe || unsafe_too);
        let Some(found) = check(&text).unwrap().into_iter().find(has_fix) else { return text };
        let (before, file) = text.split_at(start_of(&text, &found));
        text = before.to_owned() + &apply_edits(file, &found.fix.unwrap().edits);
    }
    panic!("the fixes do not converge:\n{text}");
}

fn rules_found(text: &str) -> Vec<&'static str> {
    check(text).unwrap().iter().map(|diagnostic| diagnostic.rule.id()).collect()
}

#[test]
fn each_example_shows_its_rule_and_its_patch_cures_it() {
    let mut wrong = Vec::new();
    for &rule in Rule::ALL {
        let (bad, good) = rule.examples();
        let patched = fixed(bad, true);
        let found = [bad, good, &patched].map(rules_found);
        let left = if rule.explanation().contains("## Patch\n\nNone.") { vec![rule.id()] } else { vec![] };
        if found != [vec![rule.id()], vec![], left] {
            wrong.push((rule, found));
        }
    }
    assert_eq!(wrong, []);
}

const FLAGGED: &[&str] = &[
    "batch-job-failure-report",
    "cuda-in-dataset",
    "custom-activation-function",
    "dataset-keeps-image",
    "denoiser-step-history",
    "force-matching",
    "forecaster-average-loss",
    "handwritten-norm-layer",
    "language-model-token-accuracy",
    "mixed-precision-saliency",
    "module-chain-scratch",
    "profiled-training-run",
    "resume-recommender",
    "running-total-graph",
    "sentence-embedding-export",
    "stateful-rnn-stream",
    "step-based-training-loop",
    "two-phase-host-ram",
];

#[test]
fn cases_are_flagged_on_an_expected_line_and_not_once_patched() {
    for name in FLAGGED {
        let (text, expected) = (case(name, "bad.py"), case(name, "expect.toml").replace('\\', ""));
        let line_at = |offset: usize| text.lines().nth(text[..offset].matches('\n').count()).unwrap().trim();
        let found = check(&text).unwrap();
        assert!(found.iter().any(|diagnostic| expected.contains(line_at(diagnostic.span.start))), "{name}");
        let patched = fixed(&text, true);
        assert_eq!(rules_found(&patched), [""; 0], "{name}");
    }
}

#[test]
fn healthy_cases_are_not_flagged() {
    let folders = std::fs::read_dir(repository().join("tests/cases")).unwrap();
    let names = folders.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let healthy: Vec<_> = names.filter(|name| name.starts_with("healthy-")).collect();
    assert!(healthy.len() >= 7);
    for name in healthy {
        assert_eq!(rules_found(&case(&name, "good.py")), [""; 0], "{name}");
    }
}

#[test]
fn a_comment_suppresses_its_rules() {
    let with = |comment: &str| {
        rules_found(&Rule::GraphKept.examples().0.replace("+= loss", &format!("+= loss{comment}")))
    };
    for comment in ["  # whyoom: ignore", " # why: so  # whyoom:ignore[slice-kept, graph-kept]"] {
        assert_eq!(with(comment), [""; 0]);
    }
    for comment in ["  # whyoom: ignore[slice-kept]", " # whyoom: ignored", "; print('# whyoom: ignore')"] {
        assert_eq!(with(comment), ["graph-kept"]);
    }
}

#[test]
fn the_pages_in_the_docs_are_current() {
    let folder = repository().join("docs/rules");
    let row = |rule: &Rule| format!("| [{0}]({0}.md) | {1} |\n", rule.id(), rule.summary());
    let index = format!(
        "# Rules of `whyoom check`\n\nThese pages are generated from `crates/rules/src/rules`.\n\n| rule | mistake |\n|---|---|\n{}",
        Rule::ALL.iter().map(row).collect::<String>()
    );
    let pages = Rule::ALL.iter().map(|rule| (rule.id(), rule.explanation())).chain([("README", index)]);
    for (name, page) in pages {
        let path = folder.join(format!("{name}.md"));
        if std::env::var_os("UPDATE_DOCS").is_some() {
            std::fs::write(&path, &page).unwrap();
        }
        assert_eq!(std::fs::read_to_string(path).unwrap_or_default(), page, "run with UPDATE_DOCS=1");
    }
    assert_eq!(std::fs::read_dir(folder).unwrap().count(), Rule::ALL.len() + 1, "a page has no rule");
}

#[test]
fn a_name_used_without_end_is_refused() {
    let text =
        Rule::GraphKept.examples().0.replace("print(total)", &format!("print({})", "total, ".repeat(20_000)));
    assert_eq!(check(&text), Err(Unreadable::TooComplex));
}

#[test]
fn safe_patches_do_not_break_the_program() {
    let training = |body: &str| {
        format!(
            "import torch\nimport torch.nn.functional as F\nmodel = torch.nn.Linear(2, 2)\ntotal, kept = 0, []\n\
             for x, y in loader:\n    model(x).sum().backward()\n    {body}\n"
        )
    };
    let float_or_tensor =
        "extra = 0.0\n    if y:\n        extra = F.mse_loss(model(x), y)\n    total += extra";
    for body in
        [float_or_tensor, "kept.append(torch.topk(model(x), 5))", "kept.append(torch.max(model(x), 1))"]
    {
        assert_eq!(fixed(&training(body), false), training(body), "{body}");
    }
    let array = training("kept.append(model(x).hidden[:, 0].detach().numpy().squeeze())");
    assert!(fixed(&array, false).contains(".squeeze().copy()"));
    let converted = training("hidden = to_array(model(x))\n    kept.append(hidden[:, 0])");
    assert!(!fixed(&converted, false).contains(".clone()"));
    let resumed = "import torch\nif resume:\n    saved = torch.load(path, map_location='cuda')\n    \
                   model.load_state_dict(saved['model'])\nstart = saved['epoch'] if resume else 0\n\
                   for x in loader:\n    model(x).backward()\n";
    assert!(!fixed(resumed, false).contains("del saved"));
}

#[test]
fn programs_that_a_patch_would_change_are_left_alone() {
    const START: &str = "import torch, torch.nn as nn, torch.nn.functional as F\n\
                         from torch.utils.data import DataLoader, Dataset, TensorDataset\n\
                         loader = DataLoader(TensorDataset(torch.randn(120, 8), torch.randint(0, 2, (120,))))\n";
    let whole =
        programs(include_str!("programs/unsafe.txt")).map(|(name, text)| (name, START.to_owned() + text));
    let changed: Vec<_> =
        whole.filter(|(_, text)| fixed(text, false) != *text).map(|(name, _)| name).collect();
    assert_eq!(changed, [""; 0]);
}

#[test]
fn rules_flag_the_marked_lines_and_patches_cure_them() {
    let (mut patches, mut wrong) = (String::new(), Vec::new());
    for (name, text) in [include_str!("programs/rules.txt"), include_str!("programs/flows.txt")]
        .into_iter()
        .flat_map(programs)
    {
        let marks =
            text.lines().enumerate().filter_map(|(index, line)| Some((index, line.split_once(MARK)?.1)));
        let mut marked: Vec<_> =
            marks.flat_map(|(index, ids)| ids.split(',').map(move |id| (index, id.trim()))).collect();
        let diagnostics = check(text).unwrap();
        let mut found: Vec<_> = diagnostics
            .iter()
            .map(|found| {
                (text[..start_of(text, found) + found.span.start].matches('\n').count(), found.rule.id())
            })
            .collect();
        found.sort();
        marked.sort();
        let patched = fixed(text, true);
        let is_cured =
            if name.starts_with("no patch") { patched == text } else { rules_found(&patched).is_empty() };
        if found != marked || !is_cured {
            wrong.push((name, found, rules_found(&patched)));
        }
        let added = patched.lines().filter(|line| !text.lines().any(|old| old == *line));
        patches.extend(added.map(|line| format!("{name}: {}\n", line.split(MARK).next().unwrap())));
    }
    insta::assert_snapshot!(patches);
    assert_eq!(wrong, []);
}
