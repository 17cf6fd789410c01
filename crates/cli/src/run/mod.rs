//! `whyoom run`: start a program with the recorder in it, watch it from outside, and report.

mod cards;
pub mod folder;
mod job_control;
pub mod launch;
mod live;
pub mod sampler;
pub mod signals;
mod tree;
pub mod watch;
mod witness;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::time::Duration;

use whyoom_diagnose::{count_steps, diagnose};
use whyoom_evidence::{Ending, store};
use whyoom_report::{Verdict, describe, printable};

use crate::export::ExportOptions;
use crate::guarded::{GuardOptions, GuardedRun};
use crate::output::{OutputOptions, Stream, print_error};
use crate::rerun::need;
use crate::rerun::verify::Verify;
use crate::{Installation, NOT_STARTED};
use launch::{Launch, Limits, Program, Target};

const STRICT_PROBLEM: u8 = 3;
const STRICT_INCONCLUSIVE: u8 = 4;

#[derive(clap::Args)]
#[command(
    override_usage = "whyoom run [OPTIONS] (SCRIPT | -m MODULE) [ARGS]...\n       whyoom run [OPTIONS] -- COMMAND..."
)]
pub struct Arguments {
    #[command(flatten)]
    reports: OutputOptions,
    #[command(flatten)]
    exports: ExportOptions,
    /// Keep the recording in a new folder under DIR; several machines may share it [default: .whyoom]
    #[arg(long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// If the program succeeds, exit 3 on a problem and 4 if inconclusive
    #[arg(long)]
    strict: bool,
    /// Stop the program after N steps
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    steps: Option<u64>,
    /// Stop the program after this long, such as 90s, 10m or 1h30m
    #[arg(long = "for", value_name = "DURATION", value_parser = parse_duration)]
    duration: Option<Duration>,
    /// Rerun the program with each fix, and report whether it works; none of your files changes
    #[arg(long)]
    verify: bool,
    /// With --verify: prove this unified diff of your own, in place of whyoom's fixes
    #[arg(long, value_name = "FILE", requires = "verify")]
    patch: Option<PathBuf>,
    #[command(flatten)]
    guards: GuardOptions,
    #[command(flatten)]
    target: Target,
}

pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let seconds = text.parse::<f64>().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let duration = seconds.or_else(|| humantime::parse_duration(text).ok());
    duration
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| "give a length of time such as 90s, 10m or 1h30m".into())
}

impl Arguments {
    /// Whether the program would do just the same without whyoom.
    fn only_watches(&self) -> bool {
        !(self.strict
            || self.verify
            || self.guards.simulates()
            || self.steps.is_some()
            || self.duration.is_some())
    }
}

/// Becomes the program, since a job matters more than its recording. It returns only if that fails.
fn run_unwatched(program: &Program, reason: &anyhow::Error) -> anyhow::Error {
    let reason = printable(&format!("{reason:#}"));
    let _ = Stream::Stderr.print(&format!("whyoom: the program runs unwatched: {reason}\n"));
    anyhow::Error::from(program.command().exec()).context(watch::cannot_start(&program.words[0]))
}

/// `command_line` is the whole of it, since only that shows whether `--` came before the program.
pub fn main(arguments: Arguments, command_line: &[OsString], installation: &Installation) -> u8 {
    let start = || {
        arguments.reports.check()?;
        let program = arguments.target.resolve(command_line, installation)?;
        let verify = arguments
            .verify
            .then(|| Verify::new(&program, arguments.patch.as_deref(), &arguments.guards, installation));
        let verify = verify.transpose()?;
        let exports = arguments.exports.prepare(&arguments.reports)?;
        let folder = match folder::create(arguments.output.as_deref()) {
            Err(error)
                if arguments.only_watches() && (arguments.output.is_none() || folder::is_full(&error)) =>
            {
                return Err(run_unwatched(&program, &error));
            }
            made => made?,
        };
        let limits = Limits { steps: arguments.steps, duration: arguments.duration };
        let mut launch = Launch::new(&program, &folder, limits, installation);
        launch.exports = exports;
        verify.iter().for_each(|verify| verify.prepare(&mut launch));
        let ending = if arguments.guards.simulates() || arguments.verify {
            GuardedRun::prepare(&arguments.guards, installation, &folder)
                .and_then(|guarded| watch::watch_guarded(launch, &guarded, true))
        } else {
            watch::watch(launch, true)
        };
        let ending = ending.inspect_err(|_| drop(std::fs::remove_dir_all(&folder)))?;
        anyhow::Ok((program, folder, ending, verify))
    };
    let (program, folder, ending, verify) = match start() {
        Ok(ended) => ended,
        Err(error) => {
            print_error(&error);
            return NOT_STARTED;
        }
    };

    // From here on, whatever goes wrong with the report, the exit status is the program's.
    let report = || {
        let mut run = store::read(&folder)
            .map_err(|error| anyhow::anyhow!("the recording was lost, so there is no report: {error}"))?;
        count_steps(&mut run);
        if let Some(verify) = verify {
            return Ok(verify.report(run, &folder, &arguments.reports));
        }
        need::measure(&mut run, &folder, &program, &arguments.guards, installation).unwrap_or_else(|error| {
            print_error(&error.context("how much the program needs was not measured"))
        });
        let report = describe(&diagnose(&[run]));
        let _ = Stream::Stderr.print("\n");
        arguments.reports.deliver(&report, Stream::Stderr).unwrap_or_else(|error| print_error(&error));
        anyhow::Ok(report.verdict)
    };
    let verdict = std::panic::catch_unwind(std::panic::AssertUnwindSafe(report))
        .ok()
        .and_then(|made| made.inspect_err(print_error).ok());
    if arguments.output.is_none() {
        folder::prune();
    }
    match (ending, verdict.unwrap_or(Verdict::Inconclusive)) {
        (Ending::Signal(signal), _) => signals::die_of(signal),
        (Ending::Exit(status @ 1..), _) => status as u8,
        (_, Verdict::Problem) if arguments.strict => STRICT_PROBLEM,
        (_, Verdict::Inconclusive) if arguments.strict => STRICT_INCONCLUSIVE,
        _ => 0,
    }
}
