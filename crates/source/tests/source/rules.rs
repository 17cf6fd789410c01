//! The static rules against their own pages and against `tests/cases`.

use whyoom_source::{Checker, Rule};

use crate::{case, repository};

pub const CHECKER: Checker = Checker { rules: Rule::ALL, magics: false };

pub fn rules_found(text: &str) -> Vec<&'static str> {
    CHECKER.check(text).unwrap().iter().map(|diagnostic| diagnostic.rule.id()).collect()
}

#[test]
fn each_example_shows_its_rule_and_its_patch_cures_it() {
    let mut wrong = Vec::new();
    for &rule in Rule::ALL {
        let (bad, good) = rule.examples();
        let (patched, _) = CHECKER.fix(bad, true).unwrap();
        let found = [bad, good, &patched].map(rules_found);
        if found != [vec![rule.id()], vec![], vec![]] {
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
        let found = CHECKER.check(&text).unwrap();
        assert!(found.iter().any(|diagnostic| expected.contains(line_at(diagnostic.span.start))), "{name}");
        let (patched, _) = CHECKER.fix(&text, true).unwrap();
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
