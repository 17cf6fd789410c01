//! The `whyoom` command. This crate parses arguments, starts and supervises programs, and moves
//! data between the other crates; it judges nothing itself. Each subcommand is a module.

#[cfg(target_os = "linux")]
mod attach;
mod check;
mod explain;
#[cfg(target_os = "linux")]
mod export;
#[cfg(target_os = "linux")]
pub mod guarded;
pub mod output;
mod recording;
mod report;
#[cfg(target_os = "linux")]
mod rerun;
#[cfg(target_os = "linux")]
pub mod run;
#[cfg(target_os = "linux")]
mod top;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{CommandFactory, Parser, Subcommand};

/// The exit status of `run` when whyoom could not start the program.
const NOT_STARTED: u8 = 125;

/// Where the wheel is installed.
#[derive(Clone, Debug)]
pub struct Installation {
    /// The interpreter that runs the user's scripts.
    pub python: PathBuf,
    /// The folder of the `whyoom` Python package.
    pub package: PathBuf,
}

/// Find out why a PyTorch program leaks or runs out of memory.
#[derive(Parser)]
#[command(name = "whyoom", bin_name = "whyoom", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a program, and say what leaks or peaks, who holds it and which line to change
    #[cfg(target_os = "linux")]
    Run(run::Arguments),
    /// Do the same for a job that is already running, and leave it as it was
    #[cfg(target_os = "linux")]
    Attach(attach::Arguments),
    /// Follow a running job's memory, holders and findings in the terminal
    #[cfg(target_os = "linux")]
    Top(top::Arguments),
    /// Rerun a program with parts taken away, to find the one that grows
    #[cfg(target_os = "linux")]
    Isolate(rerun::isolate::Arguments),
    /// Find the changes, or the largest batch size, with which a program fits on a GPU
    #[cfg(target_os = "linux")]
    Fit(rerun::fit::Arguments),
    /// Report again on a run that was recorded, or compare two
    Report(report::Arguments),
    /// Explain a crash that already happened, from its error message, its log or a memory snapshot
    Explain(explain::Arguments),
    /// Find memory mistakes in source code, without running it
    Check(check::Options),
    #[cfg(target_os = "linux")]
    #[command(hide = true)]
    Guarded(guarded::command::Arguments),
    /// Print the script that completes whyoom's arguments in a shell
    Completions { shell: clap_complete::Shell },
    #[cfg(not(target_os = "linux"))]
    #[command(external_subcommand)]
    Other(Vec<OsString>),
}

/// Runs `command_line`, program name included, and returns the exit status.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
pub fn main(command_line: Vec<OsString>, installation: &Installation) -> u8 {
    let command_line = with_module_apart(command_line);
    match Arguments::try_parse_from(&command_line) {
        Ok(arguments) => match arguments.command {
            #[cfg(target_os = "linux")]
            Command::Run(options) => run::main(options, &command_line, installation),
            #[cfg(target_os = "linux")]
            Command::Attach(options) => status(attach::main(options, installation)),
            #[cfg(target_os = "linux")]
            Command::Top(options) => status(top::main(options, installation)),
            #[cfg(target_os = "linux")]
            Command::Isolate(options) => {
                rerun::status(rerun::isolate::main(options, &command_line, installation))
            }
            #[cfg(target_os = "linux")]
            Command::Fit(options) => rerun::status(rerun::fit::main(options, &command_line, installation)),
            Command::Report(options) => status(report::main(options)),
            Command::Explain(options) => status(explain::main(options)),
            #[cfg(target_os = "linux")]
            Command::Guarded(options) => guarded::command::main(options, &command_line, installation),
            Command::Check(options) => check::run(&options),
            Command::Completions { shell } => status(completions(shell)),
            #[cfg(not(target_os = "linux"))]
            Command::Other(words) => status(Err(anyhow::anyhow!(
                "there is no `whyoom {}` here: running programs needs Linux or WSL; `check`, `explain` and `report` work everywhere",
                words[0].to_string_lossy()
            ))),
        },
        Err(error) => {
            let _ = error.print();
            let is_run = command_line.get(1).is_some_and(|word| word == "run");
            if is_run && error.use_stderr() { NOT_STARTED } else { error.exit_code() as u8 }
        }
    }
}

/// Splits `-mNAME`, after which clap would take the module's options for whyoom's own.
fn with_module_apart(mut words: Vec<OsString>) -> Vec<OsString> {
    let names_module = |words: &[OsString]| {
        let parsed = Arguments::command().ignore_errors(true).try_get_matches_from(words);
        parsed.is_ok_and(|it| {
            it.subcommand().is_some_and(|(_, it)| it.try_contains_id("module").unwrap_or(false))
        })
    };
    let joined = words.iter().enumerate().find_map(|(at, word)| {
        let name = word.to_str()?.strip_prefix("-m").filter(|name| !name.is_empty())?;
        (names_module(&words[..=at]) && !names_module(&words[..at])).then(|| (at, OsString::from(name)))
    });
    if let Some((at, name)) = joined {
        words.splice(at..=at, ["-m".into(), name]);
    }
    words
}

fn completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "whyoom", &mut script);
    output::Stream::Stdout.print(&String::from_utf8_lossy(&script))
}

/// The exit status of a command that either does its job or fails.
fn status(outcome: anyhow::Result<()>) -> u8 {
    outcome.inspect_err(output::print_error).map_or(2, |()| 0)
}
