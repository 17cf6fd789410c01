//! What is done beside a running job, for `run` and `attach` alike: sampling it from outside, saving that,
//! and looking at the recording so far. Each has a clock of its own, which slows down as it gets costly.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use whyoom_evidence::{Job, store};

use super::cards::Cards;
use super::live::Announcer;
use super::tree;
use crate::export::Exports;

/// Sampling the tree stalls the program's own `mmap` calls, so it gets one part in this many of the time.
const SAMPLING_SHARE: u32 = 200;
/// Diagnosing takes only a processor, and gets more.
const LOOKING_SHARE: u32 = 50;
const SAMPLE_GAP: Duration = Duration::from_millis(200);
/// The first look for findings; later ones come after a quarter more of the run each time.
const FIRST_LOOK: Duration = Duration::from_secs(8);
/// The job's file and the exports are written this far apart at first, and at most.
const SAVE_GAPS: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));
const EXPORT_GAPS: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(15));

pub struct Sampler {
    folder: PathBuf,
    start: Instant,
    /// `None` until they have been looked for.
    cards: Option<Option<Cards>>,
    announcer: Option<Announcer>,
    exports: Option<Exports>,
    next_sample: Duration,
    next_cards: Duration,
    next_save: Duration,
    next_look: Duration,
    next_export: Duration,
}

impl Sampler {
    /// With `announce`, findings are printed on the way.
    pub fn new(folder: &Path, announce: bool, exports: Option<Exports>) -> Sampler {
        Sampler {
            folder: folder.to_owned(),
            start: Instant::now(),
            cards: None,
            announcer: announce.then(Announcer::default),
            exports,
            next_sample: SAMPLE_GAP,
            next_cards: Duration::ZERO,
            next_save: Duration::ZERO,
            next_look: FIRST_LOOK,
            next_export: Duration::ZERO,
        }
    }

    pub fn elapsed(&self) -> Duration {
        self.start.elapsed()
    }

    /// How long [`Self::tick`] can wait.
    pub fn patience(&self) -> Duration {
        self.next_sample.saturating_sub(self.elapsed()).min(Duration::from_secs(1))
    }

    /// Does whatever is due. `root` is the job's first process.
    pub fn tick(&mut self, job: &mut Job, root: u32) {
        let (start, now) = (self.start, self.elapsed());
        let spent = || start.elapsed() - now;
        if now >= self.next_sample {
            tree::sample(job, root, now.as_secs_f64());
            self.next_sample = now + SAMPLE_GAP.max(spent() * SAMPLING_SHARE);
        }
        if job.simulation.is_none() && now >= self.next_cards {
            let cards = self.cards.get_or_insert_with(Cards::find);
            // Finding them takes long, once.
            let asked = start.elapsed();
            cards.iter().for_each(|cards| cards.sample(&mut job.cards, root, asked.as_secs_f64()));
            let gap = (now / 30).clamp(SAMPLE_GAP, SAVE_GAPS.1);
            self.next_cards = now + gap.max((start.elapsed() - asked) * LOOKING_SHARE).min(SAVE_GAPS.1);
        }
        if now >= self.next_save {
            job.seconds = now.as_secs_f64();
            // If this fails so does the recorder, which says so.
            let _ = store::write_job(&self.folder, job);
            self.next_save = now + (now / 10).clamp(SAVE_GAPS.0, SAVE_GAPS.1);
        }
        if let Some(announcer) = self.announcer.as_mut().filter(|_| now >= self.next_look) {
            announcer.look(&self.folder);
            self.next_look = now + (now / 4).max(spent() * LOOKING_SHARE);
        }
        if let Some(exports) = self.exports.as_mut().filter(|_| now >= self.next_export) {
            let before = spent();
            exports.update(&self.folder);
            let gap = (now / 10).clamp(EXPORT_GAPS.0, EXPORT_GAPS.1);
            self.next_export = now + gap.max((spent() - before) * LOOKING_SHARE);
        }
    }

    /// For when the recording is complete.
    pub fn finish(mut self) {
        self.exports.iter_mut().for_each(|exports| exports.update(&self.folder));
    }
}
