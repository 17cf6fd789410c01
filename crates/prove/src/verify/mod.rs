//! `--verify`: try each finding's fix on top of those that worked, until none is left to try.

mod change;
mod judge;
#[cfg(test)]
mod tests;

use std::path::Path;

pub use change::{Change, Rewrite};
use judge::{is_same, judge};
use whyoom_diagnose::{Finding, Losses, Outcome, Report, Verification};
use whyoom_evidence::Step;

use crate::Trial;

/// Each fix may uncover another problem; this many findings are tried in all.
const MOST_FIXES: usize = 8;

/// A rerun to make.
pub struct Request<'a> {
    pub purpose: String,
    pub change: &'a Change,
    /// Where to stop it, if before its end.
    pub steps: Option<Step>,
}

/// The work so far, which stands even if a rerun is interrupted.
pub struct Verifier {
    /// The first run's report, with verifications and the findings that fixes uncovered.
    pub report: Report,
    /// The fixes that worked.
    pub proven: Change,
    /// Whether a file still has this text, byte for byte, and so can be patched.
    pub is_intact: fn(&Path, &str) -> bool,
    /// The run with those fixes, and another like it if one has been needed.
    current: Trial,
    control: Option<Trial>,
    same_files: bool,
}

type Rerun<'a, E> = &'a mut dyn FnMut(Request) -> Result<Trial, E>;

impl Verifier {
    /// `same_files` is whether every run is kept from changing the files that the next one finds.
    pub fn new(first: Trial, same_files: bool) -> Verifier {
        let report = first.report.clone();
        Verifier {
            report,
            proven: Change::default(),
            is_intact: |_, _| true,
            current: first,
            control: None,
            same_files,
        }
    }

    pub fn run<E>(&mut self, rerun: Rerun<E>) -> Result<(), E> {
        for _ in 0..MOST_FIXES {
            let Some((index, finding)) = self.next() else { break };
            self.try_fixes(index, &finding, rerun)?;
        }
        Ok(())
    }

    /// The first untried finding that has a fix: its place in the report, and how the latest run shows it.
    fn next(&self) -> Option<(usize, Finding)> {
        let has_fix = |finding: &&Finding| finding.patch.is_some() || !finding.settings.is_empty();
        self.current.report.findings.iter().filter(has_fix).find_map(|finding| {
            let is_open = |known: &Finding| known.verification.is_none() && is_same(known, finding);
            Some((self.report.findings.iter().position(is_open)?, finding.clone()))
        })
    }

    fn try_fixes<E>(&mut self, index: usize, finding: &Finding, rerun: Rerun<E>) -> Result<(), E> {
        let patched = finding.patch.as_ref().map(|patch| {
            let change = self.proven.with_patch(patch, &self.current.run)?;
            match change.files.iter().find(|(path, file)| !(self.is_intact)(path, &file.original)) {
                Some((path, _)) => Err(format!(
                    "cannot patch {}: it has changed since the program read it, or is not UTF-8",
                    path.display()
                )),
                None => Ok(change),
            }
        });
        let set = (!finding.settings.is_empty()).then(|| Ok(self.proven.with_settings(finding)));
        let has_both = patched.is_some() && set.is_some();
        let at =
            finding.blame.as_ref().map_or(finding.memory.clone(), |at| format!("{}:{}", at.file, at.line));
        for (kind, change) in [("patch", patched), ("setting", set)] {
            let change = match change {
                None => continue,
                Some(Ok(change)) => change,
                Some(Err(reason)) => {
                    self.report.findings[index].verification =
                        Some(Verification::new(Outcome::Inconclusive, reason));
                    continue;
                }
            };
            let (purpose, steps) = (format!("with the {kind} for {at}"), judge::reach(&self.current));
            let after = rerun(Request { purpose, change: &change, steps })?;
            let mut verification = self.weigh(finding, &after, rerun)?;
            if has_both {
                verification.summary = format!("with the {kind} alone, {}", verification.summary);
            }
            let fixed = verification.result == Outcome::Fixed;
            self.report.findings[index].verification = Some(verification);
            if fixed {
                self.accept(change, after, &at);
                break;
            }
        }
        Ok(())
    }

    /// Judges a rerun. Before the change is blamed for a failure or for other losses, the program is
    /// run once more without it.
    fn weigh<E>(&mut self, finding: &Finding, after: &Trial, rerun: Rerun<E>) -> Result<Verification, E> {
        let mut verification = judge(finding, &self.current, after);
        let agree = judge::losses_agree(&self.current, after);
        let (fixed, broke) = (verification.result == Outcome::Fixed, verification.result == Outcome::Broke);
        if self.control.is_none() && (broke || (fixed && agree == Some(false))) {
            let purpose = "without it, to see whether the program repeats itself".into();
            let steps = judge::reach(&self.current);
            self.control = Some(rerun(Request { purpose, change: &self.proven, steps })?);
        }
        let control = self.control.as_ref();
        let fails_anyway = |control: &&Trial| {
            control.whole_steps() < self.current.whole_steps() || (control.failed() && !self.current.failed())
        };
        if let Some(failure) = control.filter(fails_anyway).and_then(Trial::failure).filter(|_| broke) {
            let summary = format!("the program cannot be rerun: without the change too, it {failure}");
            return Ok(Verification::new(Outcome::Inconclusive, summary));
        }
        if fixed {
            let repeats = control.and_then(|control| judge::losses_agree(&self.current, control));
            verification.losses = match agree {
                Some(true) => Some(Losses::Same),
                Some(false) => {
                    repeats.map(|same| if same { Losses::Changed } else { Losses::Nondeterministic })
                }
                None => None,
            };
            verification.summary +=
                &format!("; {}", judge::describe_losses(verification.losses, &self.current));
            if !self.same_files && verification.losses != Some(Losses::Same) {
                verification.result = Outcome::Inconclusive;
                verification.summary +=
                    "; with --allow-writes, the runs may have started from different files";
            }
        }
        Ok(verification)
    }

    fn accept(&mut self, change: Change, after: Trial, at: &str) {
        for known in self.report.findings.iter_mut().filter(|known| known.verification.is_none()) {
            let seen = self.current.report.findings.iter().find(|finding| is_same(known, finding));
            known.verification = seen
                .map(|finding| judge(finding, &self.current, &after))
                .filter(|verification| verification.result == Outcome::Fixed)
                .map(|it| Verification { summary: format!("by the fix for {at}, {}", it.summary), ..it });
        }
        for finding in &after.report.findings {
            if !self.report.findings.iter().any(|known| is_same(known, finding)) {
                let mut finding = finding.clone();
                finding.details.insert(0, format!("This showed in the rerun with the fix for {at}."));
                self.report.findings.push(finding);
            }
        }
        (self.proven, self.current, self.control) = (change, after, None);
    }
}
