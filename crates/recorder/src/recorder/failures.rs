//! Allocations that failed, and whether the program ever heard of it. cuDNN asks for a workspace and
//! does without if that fails, and `cudaMallocAsync` is tried again after a trim. So a failure on a card
//! counts only once torch has raised it in Python.

use whyoom_evidence::OutOfMemory;
use whyoom_knowledge::frameworks::pools::POOLS;

use super::Recorder;
use crate::schedule::{CensusRequest, Schedule};

#[derive(Default)]
pub struct Failures {
    /// The latest that the program has heard of.
    pub latest: Option<OutOfMemory>,
    /// A later one, and whether it has had a census.
    unheard: Option<(OutOfMemory, bool)>,
    /// How many there have been, heard of or not.
    count: u64,
}

impl Failures {
    /// The census comes at once, while the failing call still has all that it made.
    pub fn add(&mut self, failure: OutOfMemory) -> Option<CensusRequest> {
        self.count += 1;
        let census = Schedule::on_out_of_memory(self.count);
        self.unheard = Some((failure, census.is_some()));
        census
    }

    /// Returns a census if failures that nobody heard of have used up this one's.
    fn raise(&mut self) -> Option<CensusRequest> {
        let (failure, has_census) = self.unheard.take()?;
        let times = self.latest.as_ref().map_or(0, |earlier| earlier.times) + 1;
        self.latest = Some(OutOfMemory { times, ..failure });
        Schedule::on_out_of_memory(times).filter(|_| !has_census)
    }
}

/// The libraries that may have taken the room.
pub fn loaded_pools() -> Vec<String> {
    let is_mapped = whyoom_system::mapped_files();
    POOLS.iter().filter(|pool| is_mapped(pool.file)).map(|pool| pool.library.into()).collect()
}

impl Recorder {
    /// The latest failure has become an error in Python.
    pub fn raise_failure(&mut self) {
        if self.failures.unheard.is_some() {
            self.pending.add_census(self.failures.raise());
            // The program may be about to be ended, as a rank is when another fails.
            self.review_checkpoint(self.clock.elapsed());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn swallowed_failures_are_not_kept_and_leave_the_raised_one_its_census() {
        let mut failures = Failures::default();
        let censuses = (1..=100)
            .filter_map(|requested| failures.add(OutOfMemory { requested, ..OutOfMemory::default() }));
        assert_eq!(censuses.count(), 7);
        assert_eq!(failures.latest, None);
        assert!(failures.raise().is_some());
        assert_eq!(failures.latest.map(|latest| (latest.requested, latest.times)), Some((100, 1)));
    }
}
