//! The `whyoom` command. This crate parses arguments, starts and supervises programs, and moves
//! data between the other crates; it judges nothing itself. Each subcommand is a module.

mod check;
mod explain;
pub mod output;
#[cfg(target_os = "linux")]
pub mod rehearsal;
mod report;
#[cfg(target_os = "linux")]
pub mod run;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Parser, Subcommand};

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
    /// Report again on a run that was recorded, or compare two
    Report(report::Arguments),
    /// Explain a crash that already happened, from its error message, its log or a memory snapshot
    Explain(explain::Arguments),
    /// Find memory mistakes in source code, without running it
    Check(check::Options),
}

/// Runs `command_line`, program name included, and returns the exit status.
pub fn main(command_line: Vec<OsString>, installation: &Installation) -> u8 {
    match Arguments::try_parse_from(&command_line) {
        Ok(arguments) => match arguments.command {
            #[cfg(target_os = "linux")]
            Command::Run(options) => run::main(options, &command_line, installation),
            Command::Report(options) => status(report::main(options)),
            Command::Explain(options) => status(explain::main(options)),
            Command::Check(options) => check::run(&options),
        },
        Err(error) => {
            let _ = error.print();
            error.exit_code() as u8
        }
    }
}

/// The exit status of a command that either does its job or fails.
fn status(outcome: anyhow::Result<()>) -> u8 {
    outcome.inspect_err(output::print_error).map_or(2, |()| 0)
}
