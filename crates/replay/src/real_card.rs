//! Recordings from a real card, of what the simulated one never does.

use std::collections::BTreeMap;
use std::fs;

use anyhow::Result;
use libtest_mimic::Trial;
use serde::Deserialize;

use crate::recording::Replay;
use crate::{tests, trial};

/// A table of `expect.toml`, which has the keys' meanings.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Expect {
    causes: Vec<String>,
    says: Vec<String>,
}

pub fn trials() -> Vec<Trial> {
    let text = fs::read_to_string(tests("fixtures/h100/expect.toml")).unwrap();
    let tables: BTreeMap<String, Expect> = toml::from_str(&text).unwrap();
    tables
        .into_iter()
        .map(|(name, expect)| trial(format!("h100-{name}"), move || check(&name, &expect)))
        .collect()
}

fn check(name: &str, expect: &Expect) -> Result<()> {
    let replay = Replay::of(&tests(format!("fixtures/h100/{name}.tar.gz")))?;
    let findings = replay.report["findings"].as_array().unwrap();
    let causes: Vec<&str> = findings.iter().filter_map(|finding| finding["cause"].as_str()).collect();
    let mut faults = Vec::from_iter((causes != expect.causes).then(|| format!("the causes are {causes:?}")));
    let text = replay.text.split_whitespace().collect::<Vec<_>>().join(" ");
    let unsaid = expect.says.iter().filter(|words| !text.contains(*words));
    faults.extend(unsaid.map(|words| format!("it does not say {words:?}")));
    replay.conclude(faults)
}
