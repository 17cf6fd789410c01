//! `whyoom run --verify`.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use whyoom_evidence::Run;
use whyoom_prove::verify::{ChangedLine, Losses, Outcome, Patch, Printed, Request, Verification, Verifier};
use whyoom_report::{Verdict, describe, printable};

use super::patch::{name_in, offer, quoted, root_of};
use super::{Condition, Reruns, experiment, patience, value_of};
use crate::Installation;
use crate::guarded::GuardOptions;
use crate::output::{OutputOptions, Stream, print_error};
use crate::run::launch::{Launch, Limits, Program};
use crate::run::signals;

const PATCH_FILE: &str = "fix.patch";

pub struct Verify {
    program: Program,
    reruns: Reruns,
    /// The experiment that notes results; a simulated GPU computes none.
    results: Option<String>,
    /// The user's own change, to try in place of whyoom's.
    patch: Option<Patch>,
}

impl Verify {
    pub fn new(
        program: &Program,
        patch: Option<&Path>,
        options: &GuardOptions,
        installation: &Installation,
    ) -> Result<Verify> {
        let patch = patch.map(read_patch).transpose()?;
        let mut reruns = Reruns::new(program, options, installation)?;
        reruns.count = 1;
        Ok(Verify {
            program: program.clone(),
            reruns,
            patch,
            results: (!options.simulates()).then(experiment::results),
        })
    }

    /// Readies the first run, which the user watches as usual.
    pub fn prepare(&self, launch: &mut Launch) {
        launch.command.envs(self.results.as_ref().map(|value| (experiment::VARIABLE, value)));
        if !self.reruns.options.allow_writes {
            let _ = Stream::Stderr
                .print("whyoom: with --verify, what the program writes to files is thrown away\n");
        }
    }

    /// Tries the fixes for the first run, which was recorded in `folder`, and delivers the report.
    pub fn report(mut self, first: Run, folder: &Path, reports: &OutputOptions) -> Verdict {
        self.reruns.strays.end();
        let (duration, was_interrupted) =
            (Some(patience(first.job.seconds)), signals::interruption().is_some());
        let mut verifier = Verifier::new(experiment::trial(first, folder), !self.reruns.options.allow_writes);
        verifier.is_intact = |path, before| fs::read(path).is_ok_and(|bytes| bytes == before);
        let mut rerun = |Request { purpose, change, steps }: Request| {
            let condition = Condition {
                purpose: describe::verify::purpose(&purpose),
                change: change.clone(),
                experiment: self.results.clone(),
                limits: Limits { steps, duration },
                ..Condition::default()
            };
            self.reruns.run(&self.program, condition)
        };
        let finished = match &self.patch {
            Some(patch) => verifier.run_patch(patch, &mut rerun),
            None => verifier.run(&mut rerun),
        };
        let (patch, root) = (&verifier.proven.patch, root_of(&verifier.proven.patch));
        let mut report = describe::verify::report(&verifier.diagnosis, &verifier.proofs);
        report.patch = (!patch.is_empty()).then(|| patch.text(|file| name_in(&root, file)));

        let _ = Stream::Stderr.print("\n");
        reports.deliver(&report, Stream::Stderr).unwrap_or_else(|error| print_error(&error));
        match closing_words(&verifier, self.patch.is_some(), &root, folder) {
            Ok(text) => drop(Stream::Stderr.print(&text)),
            Err(error) => print_error(&error),
        }
        if let Err(error) = finished {
            print_error(&error.context("not every fix was tried"));
        }
        if let Some(signal) = signals::interruption().filter(|_| !was_interrupted) {
            signals::die_of(signal);
        }
        report.verdict
    }
}

/// Reads a diff whose paths start from the working folder.
fn read_patch(path: &Path) -> Result<Patch> {
    let name = path.display();
    let diff = fs::read(path)
        .with_context(|| format!("cannot read {name}; give --patch a file made by `git diff`"))?;
    let patch =
        Patch::from_diff(&diff, |file| fs::read(file).ok()).with_context(|| format!("cannot use {name}"))?;
    ensure!(!patch.is_empty(), "{name} changes nothing; give --patch a file made by `git diff`");
    Ok(patch)
}

/// What was proved, and how to take it up.
fn closing_words(verifier: &Verifier, is_users_patch: bool, root: &Path, folder: &Path) -> Result<String> {
    let (proven, findings) = (&verifier.proven, &verifier.diagnosis.findings);
    let mut text = String::new();
    if !proven.settings.is_empty() {
        text += "\nproved: run the program with\n\n";
        for setting in &proven.settings {
            text += &format!("  export {}={}\n", setting.name, quoted(&value_of(setting)));
        }
    }
    if !proven.patch.is_empty() {
        text += &offer(&proven.patch, root, &folder.join(PATCH_FILE))?;
        let reruns = verifier.proofs.iter().filter_map(|proof| proof.verification.as_ref());
        text.extend(reruns.filter(|it| it.outcome() == Outcome::Fixed).find_map(warning));
    }
    if is_users_patch && findings.is_empty() {
        text += "\nnothing was rerun: the program shows no problem without the patch, so there is none for it to fix\n";
    } else if !is_users_patch && !findings.is_empty() && !findings.iter().any(|finding| finding.has_fix()) {
        text += "\nnothing was rerun: no finding has a patch or a setting to try\n";
    }
    Ok(text)
}

/// What a proved patch changed besides memory. The program's output may hold values, so no report keeps it.
fn warning(verification: &Verification) -> Option<String> {
    let (what, lines) = match (verification.losses, &verification.printed) {
        (Some(Losses::Changed), _) => ("the losses", String::new()),
        (_, Some(Printed::Changed(ChangedLine { before, after }))) => (
            "the output",
            format!("\n  without it: {}\n  with it:    {}\n", printable(before), printable(after)),
        ),
        _ => return None,
    };
    Some(format!(
        "\nonly the memory is proved: {what} changed, so read the patch before you apply it\n{lines}"
    ))
}
