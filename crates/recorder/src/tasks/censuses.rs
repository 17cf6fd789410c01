//! Sees each census through, from the fork until its child has ended, and then starts the watch for
//! the stores of what it found growing.

use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use whyoom_cpython::{Gil, ThreadId};
use whyoom_evidence::{CensusLoss, Gap, Occasion, store};
use whyoom_system::log;

use super::helpers::{Counted, GilPermit, give_way};
use super::{are_sources_wanted, read_sources, write_checkpoint};
use crate::census::{Child, LARGEST_PREVIEW, Plan};
use crate::recorder::Recorder;
use crate::schedule::{CensusRequest, SETTLED, Watch};
use crate::settings::{self, Settings};
use crate::stores::{self, Candidate};
use crate::{object_stacks, os, state};

/// How long an allocation waits for a census to begin. The wait must end: another thread may hold
/// the GIL while it waits for the allocator's mutex, which this one holds.
const LONGEST_WAIT_TO_BEGIN: Duration = Duration::from_secs(2);
/// A census that deadlocks is begun this many times in all.
const ATTEMPTS: u32 = 4;
/// A process watches for stores after so many censuses of growth.
const MOST_WATCHES: u32 = 4;
/// A loop that has run for less than this may be over before its census is. So the program waits for
/// the answer, for so long and so many times, and never again once it has waited in vain.
const YOUNG_LOOP: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);
const MOST_PAUSES: u32 = 2;
/// Some jobs start short-lived processes without end. Once the recording has this many censuses, those
/// take none of an ordinary step, and later watch for no stores.
const JOB_USUAL_CENSUSES: usize = 3;
const JOB_WATCHED_CENSUSES: usize = 16;

/// One request, as its thread sees it through.
struct Job {
    folder: PathBuf,
    request: CensusRequest,
    /// The thread whose allocation asked for it.
    thread: ThreadId,
}

/// What the job needs to know of its recorder.
struct Context {
    settings: Settings,
    key: String,
    number: u32,
    is_helper_process: bool,
    /// The census to compare with.
    earlier_slot: Option<u32>,
    watches: bool,
    pauses: bool,
}

/// Takes a census for the recorder with that folder. Returns once the child has been forked.
pub fn take_census(folder: &Path, request: CensusRequest) {
    let (counted, Some(permit)) = (Counted::census(), GilPermit::new()) else { return };
    let job = Job { folder: folder.to_owned(), request, thread: ThreadId::current() };
    let Some(context) = job.recorder(|recorder| Context::begin(recorder, request)) else { return };
    let (begun, wait) = mpsc::channel::<()>();
    let started = os::spawn(move || {
        let result = job.run(context, permit, begun);
        log!("census: {:?}, in slot {}: {result:?}", request.occasion, request.slot);
        job.end(result);
        drop(counted);
    });
    if !started {
        Job { folder: folder.to_owned(), request, thread: ThreadId::default() }
            .end(Err(Gap::CensusLost(CensusLoss::NoThread)));
    } else if !whyoom_cpython::holds_gil() {
        let _ = wait.recv_timeout(LONGEST_WAIT_TO_BEGIN);
    } else if os::is_main_thread() {
        // A short loop could otherwise be over before the census has its turn.
        whyoom_cpython::call_soon(|gil| give_way(gil, LONGEST_WAIT_TO_BEGIN));
    }
}

impl Context {
    /// It is no process's key, so a preview that is left behind is never read as evidence.
    fn preview_key(&self) -> String {
        format!("preview-{}", self.key)
    }

    fn begin(recorder: &mut Recorder, request: CensusRequest) -> Context {
        let is_young = recorder.time_in_steps() < YOUNG_LOOP;
        let censuses = &mut recorder.schedule.censuses;
        let watches = request.watch != Watch::Never && censuses.watches < MOST_WATCHES;
        let pauses = watches && request.watch == Watch::AtOnce && is_young && censuses.pauses < MOST_PAUSES;
        censuses.begun += 1;
        censuses.running += 1;
        censuses.watches += u32::from(watches);
        censuses.pauses += u32::from(pauses);
        let (number, earlier_slot) = (censuses.begun, censuses.latest_slot);
        let is_helper_process = recorder.locator.is_worker
            || (recorder.process.forked && recorder.locator.spawned_rank.is_none());
        Context {
            settings: recorder.settings.clone(),
            key: recorder.key(),
            number,
            is_helper_process,
            earlier_slot,
            watches,
            pauses,
        }
    }
}

impl Job {
    fn recorder<T>(&self, work: impl FnOnce(&mut Recorder) -> T) -> Option<T> {
        state::lock()?.recorder(&self.folder).map(work)
    }

    /// Returns whether a census was written.
    fn run(&self, mut context: Context, permit: GilPermit, begun: mpsc::Sender<()>) -> Result<bool, Gap> {
        if context.is_helper_process {
            let taken = store::count_censuses(&self.folder);
            if self.request.occasion == Occasion::Usual
                && taken >= JOB_USUAL_CENSUSES
                && GilPermit::new().and_then(|permit| permit.with_gil(|_| settings::rank())?).is_none()
            {
                return Ok(false);
            }
            context.watches &= taken < JOB_WATCHED_CENSUSES;
        }
        let mut result = self.attempt(&context, permit, Some(begun));
        for _ in 1..ATTEMPTS {
            // Another thread held a lock at the moment of the fork, so another moment may do.
            let is_deadlocked = result == Err(Gap::CensusLost(CensusLoss::Deadlocked));
            let Some(permit) = is_deadlocked.then(GilPermit::new).flatten() else { break };
            result = self.attempt(&context, permit, None);
        }
        result.map(|()| true)
    }

    fn attempt(
        &self,
        context: &Context,
        permit: GilPermit,
        begun: Option<mpsc::Sender<()>>,
    ) -> Result<(), Gap> {
        let plan = |name: &str| {
            let marker = format!("{name}-{}.{}", context.number, store::PENDING_EXTENSION);
            Plan::new(self.request, self.thread, self.folder.join(marker))
        };
        let pauses = context.watches && context.pauses;
        let preview = pauses.then(|| plan(&context.preview_key()).only_preview(context.preview_key()));
        let whole = plan(&context.key);
        // With the GIL, no other thread is in the middle of changing an object.
        let forked = permit.with_gil(|gil| {
            settings::note_rank();
            // The program may have run on into a file that has not been read. The thread that asked may
            // hold the CUDA allocator's mutex, so it does not wait for that.
            let begun = begun.filter(|_| !are_sources_wanted());
            if begun.is_none() {
                read_sources();
            }
            let child = whole.fork(gil, &self.folder);
            let preview =
                preview.filter(|_| child.is_ok()).and_then(|plan| plan.fork(gil, &self.folder).ok());
            drop(begun);
            if pauses { self.pause(gil, context, child?, preview) } else { child.map(Some) }
        });
        object_stacks::watch_libraries();
        // The census names stacks, which the checkpoint must have.
        write_checkpoint();
        let Some(child) = forked.unwrap_or(Err(Gap::CensusLost(CensusLoss::Failed)))? else { return Ok(()) };
        child.wait()?;
        if let Some(permit) = context.watches.then(GilPermit::new).flatten() {
            let (candidates, _) = self.candidates(context, &context.key);
            if candidates.iter().any(|candidate| candidate.is_awaited) {
                permit.with_gil(|gil| watch(gil, context, &candidates));
            }
        }
        Ok(())
    }

    /// Keeps the GIL, and so the program waiting, until it is known what to watch. Returns the child if
    /// that is still at work.
    fn pause(
        &self,
        gil: &mut Gil,
        context: &Context,
        mut whole: Child,
        preview: Option<Child>,
    ) -> Result<Option<Child>, Gap> {
        let start = Instant::now();
        // The program could be killed meanwhile.
        write_checkpoint();
        let mut previewed = Vec::new();
        if let Some(mut preview) = preview {
            if preview.wait_for(LONGEST_PAUSE).is_none() {
                preview.end();
            }
            let (candidates, is_enough) = self.candidates(context, &context.preview_key());
            store::remove_process(&self.folder, &context.preview_key());
            log!("census: the preview took {:?}, and is enough: {is_enough}", start.elapsed());
            if is_enough {
                watch(gil, context, &candidates);
                return Ok(Some(whole));
            }
            // A preview may reach old objects by another path, and take them for growth. So these are
            // watched only if the whole census has no answer in time.
            previewed = candidates;
        }
        let Some(result) = whole.wait_for(LONGEST_PAUSE.saturating_sub(start.elapsed())) else {
            self.recorder(|recorder| recorder.schedule.censuses.pauses = MOST_PAUSES);
            watch(gil, context, &previewed);
            return Ok(Some(whole));
        };
        result?;
        watch(gil, context, &self.candidates(context, &context.key).0);
        Ok(None)
    }

    /// What has grown and has not been seen to yet, by the census under `key`, and whether that census
    /// explains the growth.
    fn candidates(&self, context: &Context, key: &str) -> (Vec<Candidate>, bool) {
        let Some(latest) = store::read_census(&self.folder, key, self.request.slot) else {
            return (Vec::new(), false);
        };
        let known = |recorder: &mut Recorder| {
            (recorder.schedule.censuses.latest_slot, recorder.accounts.grown_stacks(SETTLED))
        };
        let (latest_slot, grown) = self.recorder(known).unwrap_or_default();
        // An earlier census may have ended only after this one began.
        let earlier = context.earlier_slot.or(latest_slot).filter(|&slot| slot != self.request.slot);
        let earlier = earlier.and_then(|slot| store::read_census(&self.folder, &context.key, slot));
        let mut candidates = stores::candidates(earlier.as_ref(), &latest, &grown);
        // The whole census of so large a heap would take too long to wait for.
        let is_enough =
            latest.objects > LARGEST_PREVIEW || stores::explains_growth(&latest, &candidates, &grown);
        self.recorder(|recorder| {
            let seen = |candidate: &Candidate| recorder.process.observation_of(&candidate.holding.path);
            candidates.retain(|candidate| seen(candidate).is_none_or(|seen| seen.growth().next().is_none()));
        });
        (candidates, is_enough)
    }

    fn end(&self, result: Result<bool, Gap>) {
        self.recorder(|recorder| {
            let censuses = &mut recorder.schedule.censuses;
            censuses.running = censuses.running.saturating_sub(1);
            match result {
                Ok(true) => censuses.latest_slot = Some(self.request.slot),
                Ok(false) => {}
                Err(gap) => recorder.add_gap(gap),
            }
        });
    }
}

fn watch(gil: &mut Gil, context: &Context, candidates: &[Candidate]) {
    if candidates.iter().any(Candidate::is_pile_of_objects) {
        object_stacks::watch_objects(gil);
    }
    // A fault in the watch must not lose the census.
    if candidates.iter().any(|candidate| candidate.is_awaited) {
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            stores::begin(gil, &context.settings, candidates)
        }));
    }
}
