//! The `whyoom` command. This crate parses arguments, starts and supervises programs, and moves
//! data between the other crates; it judges nothing itself. Each subcommand is a module.

mod check;
pub mod output;
#[cfg(target_os = "linux")]
pub mod rehearsal;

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
    /// Find memory mistakes in source code, without running it
    Check(check::Options),
}

/// Runs the command line `arguments`, program name included, and returns the exit status.
pub fn main(arguments: Vec<OsString>, _installation: &Installation) -> u8 {
    match Arguments::try_parse_from(arguments) {
        Ok(arguments) => match arguments.command {
            Command::Check(options) => check::run(&options),
        },
        Err(error) => {
            let _ = error.print();
            error.exit_code() as u8
        }
    }
}
