//! Where recordings go, and how many are kept.

use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Context;
use whyoom_evidence::store;

const DEFAULT: &str = crate::report::DEFAULT_FOLDER;
const KEPT: usize = 20;

pub fn node() -> String {
    fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default().trim().to_owned()
}

/// Makes a new folder for one run, which only its owner can read, and gives its absolute path.
pub fn create(parent: Option<&Path>) -> anyhow::Result<PathBuf> {
    let place = parent.unwrap_or(Path::new(DEFAULT));
    let make = || {
        fs::create_dir_all(place)?;
        if parent.is_none() {
            fs::write(place.join(".gitignore"), "*\n")?;
        }
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace(':', "");
        let name = format!("{time}-{}-{}", node().replace('/', "_"), std::process::id());
        // Containers on different machines can agree in both name and process id.
        for attempt in 0.. {
            let folder = place.join(if attempt == 0 { name.clone() } else { format!("{name}-{attempt}") });
            match fs::DirBuilder::new().mode(0o700).create(&folder) {
                Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => {}
                made => return made.and_then(|()| folder.canonicalize()),
            }
        }
        Err(std::io::ErrorKind::AlreadyExists.into())
    };
    make().with_context(|| {
        format!(
            "cannot keep a recording in {}; name a folder that you may write to with --output",
            place.display()
        )
    })
}

/// Removes the oldest finished runs from the default folder. A run whose supervisor was killed is
/// not finished, and stays.
pub fn prune() {
    let folders = fs::read_dir(DEFAULT).into_iter().flatten().flatten().map(|entry| entry.path());
    let finished = |folder: PathBuf| {
        store::read_job(&folder).filter(|job| job.ending.is_some()).map(|job| (job.started, folder))
    };
    let mut runs: Vec<_> = folders.filter_map(finished).collect();
    runs.sort_by(|a, b| b.0.total_cmp(&a.0));
    for (_, folder) in runs.into_iter().skip(KEPT) {
        let _ = fs::remove_dir_all(folder);
    }
}
