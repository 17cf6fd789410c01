//! `--verify`: try each finding's fix on top of those that worked, until none is left to try.

mod judge;
mod model;
mod printed;
#[cfg(test)]
mod tests;
mod work;

use std::path::Path;

use judge::{is_same, judge, successor};
pub use model::*;
pub use whyoom_blame::Patch;
use whyoom_diagnose::{Diagnosis, Finding, Setting};
use whyoom_evidence::Step;

use crate::Trial;

/// Each fix may uncover another problem; this many findings are tried in all.
const MOST_FIXES: usize = 8;
/// A change that splits a batch adds steps. If those use up a rerun's limit, it is made again with this
/// many times the steps that it seems to need.
const SPARE_STEPS: f64 = 1.5;

/// The patches and settings that a rerun gets.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Change {
    pub patch: Patch,
    pub settings: Vec<Setting>,
}

/// A rerun to make.
pub struct Request<'a> {
    pub purpose: Purpose,
    pub change: &'a Change,
    /// Where to stop it, if before its end.
    pub steps: Option<Step>,
}

/// The work so far, which stands even if a rerun is interrupted.
pub struct Verifier {
    /// The first run's, with the findings that fixes uncovered.
    pub diagnosis: Diagnosis,
    /// One for each of those findings.
    pub proofs: Vec<Proof>,
    /// The fixes that worked.
    pub proven: Change,
    /// Whether a file still has these bytes, and so can be patched.
    pub is_intact: fn(&Path, &[u8]) -> bool,
    /// The run with those fixes, and another like it if one has been needed.
    current: Trial,
    control: Option<Trial>,
    same_files: bool,
}

type Rerun<'a, E> = &'a mut dyn FnMut(Request) -> Result<Trial, E>;

impl Verifier {
    /// `same_files` is whether every run is kept from changing the files that the next one finds.
    pub fn new(first: Trial, same_files: bool) -> Verifier {
        Verifier {
            diagnosis: first.diagnosis.clone(),
            proofs: vec![Proof::default(); first.diagnosis.findings.len()],
            proven: Change::default(),
            is_intact: |_, _| true,
            current: first,
            control: None,
            same_files,
        }
    }

    /// Tries the findings' own fixes.
    pub fn run<E>(&mut self, rerun: Rerun<E>) -> Result<(), E> {
        for _ in 0..MOST_FIXES {
            let Some((index, finding)) = self.next() else { break };
            self.try_fixes(index, &finding, rerun)?;
        }
        Ok(())
    }

    /// Tries the user's own patch, and judges every finding by that one rerun.
    pub fn run_patch<E>(&mut self, patch: &Patch, rerun: Rerun<E>) -> Result<(), E> {
        let findings = self.diagnosis.findings.clone();
        let Some(first) = findings.first() else { return Ok(()) };
        let change = match self.with_patch(patch) {
            Ok(change) => change,
            Err(judgement) => {
                self.proofs[0].verification = Some(Verification::new(judgement));
                return Ok(());
            }
        };
        let after = self.rerun_with(&change, Purpose::Try(FixKind::Patch, Fix::UsersPatch), first, rerun)?;
        for (index, finding) in findings.iter().enumerate() {
            self.proofs[index].verification = Some(self.weigh(finding, &after, rerun)?);
        }
        if self.proofs.iter().flat_map(|proof| &proof.verification).any(|it| it.outcome() == Outcome::Fixed) {
            self.accept(change, after, &Fix::UsersPatch);
        }
        Ok(())
    }

    /// The first untried finding that has a fix: its place in the diagnosis, and how the latest run shows it.
    fn next(&self) -> Option<(usize, Finding)> {
        self.current.diagnosis.findings.iter().filter(|finding| finding.has_fix()).find_map(|finding| {
            let mut known = self.diagnosis.findings.iter().zip(&self.proofs);
            let index =
                known.position(|(known, proof)| proof.verification.is_none() && is_same(known, finding))?;
            Some((index, finding.clone()))
        })
    }

    /// What has been proved so far, and `patch`.
    fn with_patch(&self, patch: &Patch) -> Result<Change, Judgement> {
        let patch =
            self.proven.patch.then(patch).map_err(|error| Judgement::CannotPatch(error.to_string()))?;
        for (file, rewrite) in patch.files() {
            let path = Path::new(&self.current.run.job.folder).join(file);
            if !(self.is_intact)(&path, rewrite.before()) {
                return Err(Judgement::FileChanged(path));
            }
        }
        Ok(Change { patch, settings: self.proven.settings.clone() })
    }

    fn try_fixes<E>(&mut self, index: usize, finding: &Finding, rerun: Rerun<E>) -> Result<(), E> {
        let patched = finding.patch.as_ref().map(|patch| (FixKind::Patch, self.with_patch(patch)));
        let set = (!finding.settings.is_empty()).then(|| {
            let settings = [&self.proven.settings[..], &finding.settings].concat();
            (FixKind::Setting, Ok(Change { settings, patch: self.proven.patch.clone() }))
        });
        let (has_both, fix) = (patched.is_some() && set.is_some(), Fix::of(finding));
        for (kind, change) in patched.into_iter().chain(set) {
            let mut change = match change {
                Ok(change) => change,
                Err(judgement) => {
                    self.proofs[index].verification = Some(Verification::new(judgement));
                    continue;
                }
            };
            let mut after = self.rerun_with(&change, Purpose::Try(kind, fix.clone()), finding, rerun)?;
            let tried = if has_both { Tried::Alone(kind) } else { Tried::OwnFix };
            let mut verification = Verification { tried, ..self.weigh(finding, &after, rerun)? };
            if kind == FixKind::Patch
                && verification.judgement == Judgement::NotLower
                && let Some((next, rest)) = successor(finding, &after)
                && let Ok(patch) = change.patch.then(rest)
                && let Some(Ok(shown)) = finding.patch.as_ref().map(|own| own.then(rest))
            {
                let (both, next) = (Change { patch, settings: change.settings.clone() }, Fix::of(next));
                let again = self.rerun_with(&both, Purpose::Try(kind, next.clone()), finding, rerun)?;
                let together = self.weigh(finding, &again, rerun)?;
                if together.outcome() == Outcome::Fixed {
                    self.diagnosis.findings[index].patch = Some(shown);
                    verification = Verification { tried: Tried::Together(next), ..together };
                    (change, after) = (both, again);
                }
            }
            let fixed = verification.outcome() == Outcome::Fixed;
            self.proofs[index].verification = Some(verification);
            if fixed {
                self.accept(change, after, &fix);
                break;
            }
        }
        Ok(())
    }

    fn rerun_with<E>(
        &self,
        change: &Change,
        purpose: Purpose,
        finding: &Finding,
        rerun: Rerun<E>,
    ) -> Result<Trial, E> {
        let steps = judge::reach(&self.current);
        let after = rerun(Request { purpose: purpose.clone(), change, steps })?;
        match (steps, work::missing(finding, &self.current, &after)) {
            (Some(limit), Some(Missing::Steps { of, taken: taken @ 1.. }))
                if after.was_stopped()
                    && after.steps() >= limit
                    && work::has_new_loop(&self.current, &after) =>
            {
                let steps = limit as f64 * SPARE_STEPS * of.steps as f64 / taken as f64;
                rerun(Request { purpose, change, steps: Some(steps as Step) })
            }
            _ => Ok(after),
        }
    }

    /// Judges a rerun. Before the change is blamed for a failure or for other results, the program is
    /// run once more without it.
    fn weigh<E>(&mut self, finding: &Finding, after: &Trial, rerun: Rerun<E>) -> Result<Verification, E> {
        let mut verification = judge(finding, &self.current, after);
        let agree = judge::losses_agree(&self.current, after);
        let (fixed, broke) =
            (verification.outcome() == Outcome::Fixed, verification.outcome() == Outcome::Broke);
        let reprinted = fixed.then(|| printed::differences(&self.current, after)).flatten();
        let differs = agree == Some(false) || reprinted.as_ref().is_some_and(|found| !found.is_empty());
        if self.control.is_none() && (broke || (fixed && differs)) {
            let steps = judge::reach(&self.current);
            self.control = Some(rerun(Request { purpose: Purpose::Control, change: &self.proven, steps })?);
        }
        let control = self.control.as_ref();
        let fails_anyway = |control: &&Trial| {
            control.whole_steps() < self.current.whole_steps() || (control.failed() && !self.current.failed())
        };
        if let Some(failure) = control.filter(fails_anyway).and_then(Trial::failure).filter(|_| broke) {
            return Ok(Verification::new(Judgement::CannotRerun(failure)));
        }
        if fixed {
            let repeats = control.and_then(|control| judge::losses_agree(&self.current, control));
            let losses = match (agree, repeats) {
                (Some(true), _) => Losses::Same,
                (Some(false), Some(true)) => Losses::Changed,
                (Some(false), Some(false)) => Losses::Nondeterministic,
                _ if self.current.diagnosis.simulated => Losses::Simulated,
                _ if self.current.losses.is_empty() => Losses::NoBackwardPass,
                _ => Losses::Incomparable,
            };
            verification.losses = Some(losses);
            verification.printed = reprinted.map(|found| {
                // Where the losses vary, a coarse result can come out the same twice by chance.
                let anyway = control.filter(|_| repeats != Some(false));
                printed::blame(found, anyway.and_then(|control| printed::differences(&self.current, control)))
            });
            if !self.same_files && losses != Losses::Same {
                verification.judgement = Judgement::FilesMayDiffer;
            }
        }
        Ok(verification)
    }

    /// Makes `after` the run to build on, and notes what else its change cured or uncovered.
    fn accept(&mut self, change: Change, after: Trial, fix: &Fix) {
        let known = self.diagnosis.findings.iter().zip(&mut self.proofs);
        for (known, proof) in known.filter(|(_, proof)| proof.verification.is_none()) {
            let seen = self.current.diagnosis.findings.iter().find(|finding| is_same(known, finding));
            proof.verification = seen
                .map(|finding| judge(finding, &self.current, &after))
                .filter(|verification| verification.outcome() == Outcome::Fixed)
                .map(|verification| Verification { tried: Tried::Other(fix.clone()), ..verification });
        }
        for finding in &after.diagnosis.findings {
            if !self.diagnosis.findings.iter().any(|known| is_same(known, finding)) {
                self.diagnosis.findings.push(finding.clone());
                self.proofs.push(Proof { verification: None, uncovered_by: Some(fix.clone()) });
            }
        }
        (self.proven, self.current, self.control) = (change, after, None);
    }
}
