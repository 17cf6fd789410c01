//! What a recorder wants done, and cannot do under the lock.

use crate::host::HostQuery;
use crate::schedule::CensusRequest;

#[derive(Default)]
pub struct Tasks {
    /// These three touch files, which the CUDA allocator must not be kept waiting for.
    pub read_sources: bool,
    pub sample_host: Option<HostQuery>,
    pub stop: Option<SteppingThread>,
    pub census: Option<CensusRequest>,
    pub checkpoint: bool,
    pub measure_cards: bool,
    pub read_globals: bool,
    pub watch_malloc: bool,
    pub watch_libraries: bool,
}

/// The thread that took the last step.
#[derive(Clone, Copy)]
pub struct SteppingThread {
    pub id: usize,
    pub is_main: bool,
}

/// Tasks that have yet to be taken. There are nearly always none, which one flag tells.
#[derive(Default)]
pub struct Pending {
    any: bool,
    tasks: Tasks,
}

impl Pending {
    #[inline(always)]
    pub fn any(&self) -> bool {
        self.any
    }

    pub(super) fn add(&mut self) -> &mut Tasks {
        self.any = true;
        &mut self.tasks
    }

    pub(super) fn add_census(&mut self, census: Option<CensusRequest>) {
        if census.is_some() {
            self.add().census = census;
        }
    }

    pub(super) fn is_sampling_host(&self) -> bool {
        self.tasks.sample_host.is_some()
    }

    pub fn take(&mut self) -> Tasks {
        std::mem::take(self).tasks
    }

    /// Takes the tasks that read no file, and says whether others are left for a later [`Self::take`].
    pub fn take_immediate(&mut self) -> (Tasks, bool) {
        let mut tasks = self.take();
        self.tasks.read_sources = std::mem::take(&mut tasks.read_sources);
        self.tasks.sample_host = tasks.sample_host.take();
        self.tasks.stop = tasks.stop.take();
        if self.tasks.stop.is_some() {
            tasks = Tasks::default();
        }
        (tasks, self.tasks.read_sources || self.tasks.sample_host.is_some() || self.tasks.stop.is_some())
    }
}
