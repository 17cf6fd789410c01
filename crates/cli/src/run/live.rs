//! Tells a finding while the program is still running, once, as soon as it is certain.

use std::collections::HashSet;
use std::io::IsTerminal;
use std::path::Path;

use whyoom_diagnose::{Cause, Finding, Location, diagnose};
use whyoom_evidence::store;

use crate::output::{Stream, finding_text};

#[derive(Default)]
pub struct Announcer {
    /// What the last look found, and what has been told.
    seen: HashSet<(Cause, Option<Location>)>,
    told: HashSet<(Cause, Option<Location>)>,
}

impl Announcer {
    pub fn look(&mut self, folder: &Path) {
        let diagnosed = std::panic::catch_unwind(|| store::read(folder).map(|run| diagnose(&[run])));
        let Ok(Ok(report)) = diagnosed else { return };
        let key = |finding: &Finding| (finding.cause, finding.blame.clone());
        let steps = report.ended.step.unwrap_or(0);
        for finding in report.findings.iter().filter(|finding| self.seen.contains(&key(finding))) {
            // A collection might yet be released, but not if the memory will be full first.
            let is_pressing = finding.full_at_step.is_some_and(|full| full <= steps.saturating_mul(4));
            if (finding.certain || is_pressing) && self.told.insert(key(finding)) {
                // A progress bar redraws its line from the start, so its line is cleared and left to it.
                let clear = if std::io::stderr().is_terminal() { "\r\x1b[K" } else { "\n" };
                let _ = std::io::Write::write_all(&mut std::io::stderr(), clear.as_bytes());
                let _ = Stream::Stderr
                    .print(&format!("whyoom, while the program runs:\n{}\n", finding_text(finding)));
            }
        }
        self.seen = report.findings.iter().map(key).collect();
    }
}
