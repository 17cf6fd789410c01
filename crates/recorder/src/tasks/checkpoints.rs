//! Writes what is known so far, so that a killed program leaves its evidence.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use whyoom_evidence::{Gap, Process, Source, store};
use whyoom_system::log;

use super::read_sources;
use crate::settings::{self, Settings};
use crate::{os, spare, state};

/// Past this many files, a worker with nothing to tell leaves none, and past four times as many no
/// worker does: some programs start new ones for ever.
const CROWDED_FOLDER: usize = 128;
/// How long to wait for another checkpoint, which a signal handler's `_exit` may have interrupted.
const PATIENCE: Duration = Duration::from_secs(2);

static WRITING: AtomicBool = AtomicBool::new(false);

/// A copy of the outermost recorder's evidence.
struct Checkpoint {
    settings: Settings,
    key: String,
    process: Process,
    sources: Vec<(String, Source)>,
    has_censuses: bool,
}

pub fn forget_after_fork() {
    WRITING.store(false, Ordering::Relaxed);
}

pub fn write_in_background() {
    if !WRITING.load(Ordering::Relaxed) {
        os::spawn(write_checkpoint);
    }
}

pub fn write_checkpoint() {
    write(false);
}

/// Ends the recording. Safe in a signal handler's `_exit` and in a `vfork` child: it gives up.
pub fn write_last_checkpoint() {
    write(true);
}

fn write(is_last: bool) {
    if !state::is_owner() || state::lock().is_none() {
        return;
    }
    let start = Instant::now();
    while WRITING.swap(true, Ordering::Acquire) {
        if start.elapsed() > PATIENCE {
            return;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    let _ = std::panic::catch_unwind(|| {
        // Events may be waiting for files. The caller that stops the program has none waiting.
        if is_last {
            read_sources();
        }
        Checkpoint::take(is_last).map(Checkpoint::save)
    });
    WRITING.store(false, Ordering::Release);
}

impl Checkpoint {
    fn take(is_last: bool) -> Option<Checkpoint> {
        let (rank, mut state) = (settings::rank(), state::lock()?);
        let is_attached = state.attached;
        let recorder = state.recorders.first_mut().filter(|recorder| !recorder.process.finished)?;
        if is_last {
            state::set_recording(false);
            recorder.process.finished = true;
        }
        if spare::was_needed() {
            recorder.add_gap(Gap::RecorderFailed);
        }
        // A helper process that never touched a tensor has nothing to tell.
        let is_asked_for = recorder.settings.block.is_some_and(|block| block.is_attached);
        if !(is_attached || is_asked_for) || (recorder.process.forked && recorder.accounts.allocations == 0) {
            return None;
        }
        recorder.process.rank = rank.or(recorder.locator.spawned_rank).or(recorder.process.rank);
        Some(Checkpoint {
            settings: recorder.settings.clone(),
            key: recorder.key(),
            process: recorder.snapshot(),
            sources: std::mem::take(&mut recorder.locator.tables.sources.unsaved),
            has_censuses: recorder.schedule.censuses.begun > 0,
        })
    }

    fn save(self) {
        let (folder, process) = (&self.settings.folder, self.process);
        log!("recorder: checkpoint at tick {}, finished: {}", process.steps, process.finished);
        let files = || std::fs::read_dir(folder).map_or(0, |files| files.count());
        if process.finished
            && process.worker
            && files() > CROWDED_FOLDER * if self.has_censuses { 4 } else { 1 }
        {
            return store::remove_process(folder, &self.key);
        }
        let sources =
            self.sources.iter().try_for_each(|(file, text)| store::write_source(folder, file, text));
        let Err(error) = sources.and_then(|()| store::write_process(folder, &self.key, process)) else {
            return;
        };
        state::set_recording(false);
        if let Some(outermost) = state::lock().as_mut().and_then(|state| state.recorders.first_mut()) {
            outermost.process.finished = true;
        }
        // A worker can outlive the block that it was forked in, and that block's folder.
        if self.settings.block.is_some() && !folder.exists() {
            return;
        }
        store::note_unwritten(folder, &error);
        let message = format!(
            "whyoom: recording has stopped, and the program goes on: cannot write to {}: {error}\n",
            folder.display()
        );
        if crate::os::has_standard_error() {
            let _ = std::io::stderr().write_all(message.as_bytes());
        }
    }
}
