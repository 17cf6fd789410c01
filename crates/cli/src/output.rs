//! Where reports and errors go: the terminal, and the files that were asked for.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anstream::{AutoStream, ColorChoice};
use anyhow::{Context, bail};
use terminal_size::{Width, terminal_size_of};
use whyoom_diagnose::{Finding, Report};
use whyoom_report::terminal::{self, Look};
use whyoom_report::{html, json, printable};

/// For logs and pipes, which have no width of their own.
const DEFAULT_COLUMNS: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    Stdout,
    Stderr,
}

impl Stream {
    pub fn look(self) -> Look {
        let (size, choice) = match self {
            Stream::Stdout => (terminal_size_of(io::stdout()), AutoStream::choice(&io::stdout())),
            Stream::Stderr => (terminal_size_of(io::stderr()), AutoStream::choice(&io::stderr())),
        };
        let asked =
            std::env::var("COLUMNS").ok().and_then(|text| text.parse().ok()).filter(|&asked| asked > 0);
        let columns = asked.or(size.map(|(Width(columns), _)| columns.into())).unwrap_or(DEFAULT_COLUMNS);
        Look { columns, colour: choice != ColorChoice::Never }
    }

    /// Writes `text`. A reader that has gone away, as `head` does, is no error.
    pub fn print(self, text: &str) -> anyhow::Result<()> {
        let write = |out: &mut dyn Write| out.write_all(text.as_bytes()).and_then(|()| out.flush());
        let written = match self {
            Stream::Stdout => write(&mut anstream::stdout()),
            Stream::Stderr => write(&mut anstream::stderr()),
        };
        match written {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                Err(error).context("cannot print the report")
            }
            _ => Ok(()),
        }
    }
}

#[derive(clap::Args, Clone, Debug, Default)]
pub struct OutputOptions {
    /// Also write the report as JSON
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Also write the report as one page that opens offline
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
}

impl OutputOptions {
    /// Fails if a file could not be written later. It changes nothing on disk.
    pub fn check(&self) -> anyhow::Result<()> {
        if self.json.is_some() && self.json == self.html {
            bail!("--json and --html name the same file; give each its own");
        }
        self.json.iter().chain(&self.html).try_for_each(|path| probe(path).with_context(|| unwritable(path)))
    }

    /// Prints the report and writes its files. One that fails does not stop the others.
    pub fn deliver(&self, report: &Report, stream: Stream) -> anyhow::Result<()> {
        let printed = stream.print(&terminal::render(report, stream.look()));
        self.write_files(report).and(printed)
    }

    pub fn write_files(&self, report: &Report) -> anyhow::Result<()> {
        let write = |path: &Option<PathBuf>, render: fn(&Report) -> String| {
            path.iter().try_for_each(|path| fs::write(path, render(report)).with_context(|| unwritable(path)))
        };
        write(&self.json, json::render).and(write(&self.html, html::render))
    }
}

fn unwritable(path: &Path) -> String {
    format!("cannot write {}; name a file in a folder that exists and that you may write to", path.display())
}

fn probe(path: &Path) -> io::Result<()> {
    match fs::metadata(path) {
        Ok(found) if found.is_dir() => Err(io::ErrorKind::IsADirectory.into()),
        Ok(found) if found.is_file() => fs::File::options().append(true).open(path).map(drop),
        // Opening a pipe would wait for its reader, and closing it would end that reader.
        Ok(_) => Ok(()),
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        Err(error)
            if path.file_name().is_none() || path.to_string_lossy().ends_with(std::path::is_separator) =>
        {
            Err(error)
        }
        Err(_) => {
            let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
            tempfile::tempfile_in(folder.unwrap_or(Path::new(".")))
                .map(drop)
                .map_err(|error| error.kind().into())
        }
    }
}

/// One finding, laid out for standard error.
pub fn finding_text(finding: &Finding) -> String {
    terminal::finding(finding, Stream::Stderr.look())
}

/// Prints an error with its causes. Line breaks in a message are kept.
pub fn print_error(error: &anyhow::Error) {
    let lines = |text: String| text.lines().map(printable).collect::<Vec<_>>().join("\n");
    let mut text = format!("whyoom: error: {}\n", lines(error.to_string()));
    for cause in error.chain().skip(1).map(|cause| lines(cause.to_string())) {
        if !text.contains(&cause) {
            text += &format!("  because: {cause}\n");
        }
    }
    // With standard error gone there is nobody left to tell.
    let _ = Stream::Stderr.print(&text);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(path: PathBuf) -> anyhow::Result<()> {
        OutputOptions { json: Some(path), html: None }.check()
    }

    #[test]
    fn checking_leaves_the_folder_as_it_was() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("old.json"), "kept").unwrap();
        check(folder.path().join("old.json")).unwrap();
        check(folder.path().join("new.json")).unwrap();
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
        assert_eq!(fs::read_to_string(folder.path().join("old.json")).unwrap(), "kept");
    }

    #[test]
    fn unwritable_paths_fail_early() {
        let folder = tempfile::tempdir().unwrap();
        for name in ["", "missing/", "missing/report.json"] {
            let error = check(folder.path().join(name)).unwrap_err();
            assert!(error.to_string().starts_with("cannot write"), "{name}");
        }
    }
}
