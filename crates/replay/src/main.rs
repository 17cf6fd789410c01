//! Tests by replay: every case, and the fixture of every released format, is diagnosed from a
//! recording that is kept in the repository. They assert on the public JSON and run no Python.
//!
//! `cargo test -p whyoom-replay NAME` runs some of them; `make recordings` records the cases again.

mod cases;
mod codec;
mod expect;
mod formats;
mod patch;
mod real_card;
mod recording;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};

fn main() -> ExitCode {
    whyoom_source::set_codec(&codec::Utf8OrGbk);
    let trials = cases::trials().into_iter().chain(formats::trials()).chain(real_card::trials()).collect();
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn trial(name: String, check: impl FnOnce() -> anyhow::Result<()> + Send + 'static) -> Trial {
    Trial::test(name, || check().map_err(|error| format!("{error:#}").into()))
}

/// A path under the repository's `tests`.
fn tests(path: impl AsRef<Path>) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests").join(path)
}

/// What a folder has, in order.
fn entries(folder: &Path) -> Vec<PathBuf> {
    let listing = folder.read_dir().unwrap_or_else(|error| panic!("{}: {error}", folder.display()));
    let mut paths: Vec<_> = listing.map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap().to_string_lossy().into_owned()
}
