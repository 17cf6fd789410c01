//! Finds the library and the Python line behind growth that is neither tensors nor objects, from a
//! sample of the calls to malloc. It also says when such growth is suspected, and sampling should begin.

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};
use whyoom_evidence::units::{KIB, MIB};
use whyoom_evidence::{Bytes, HostSample, NativeSite, StackId};
use whyoom_knowledge::objects::libraries::{allocates_for_others, keeps_plans};

use crate::schedule::{JUMP, MOST_JUMPS, SETTLED};

/// On average one allocation is looked at in every this many bytes.
pub const INTERVAL: Bytes = 64 * KIB;
/// Suspicion takes this much growth, reached in at least this many separate rises.
const SUSPECT_GROWTH: Bytes = 8 * MIB;
const SUSPECT_RISES: u32 = 6;
const MOST_SITES: usize = 24;
/// Past this many live samples the picture is clear enough.
const MOST_SAMPLES: usize = 200_000;

#[derive(Default)]
pub struct NativeSampler {
    /// What was live when the most was, largest first.
    pub at_highest: Vec<NativeSite>,
    highest: Bytes,
    /// The addresses and name of each library.
    pub libraries: Vec<(Range<usize>, String)>,
    blocks: FxHashMap<usize, ((usize, StackId), Bytes)>,
    sites: FxHashMap<(usize, StackId), Bytes>,
    /// Malloc's use apart from tensors: at first, at its highest, and how often that has risen.
    growth: Option<(Bytes, Bytes, u32)>,
    suspected: bool,
    /// The samples of CUDA's own since the last review, and how often they have been forgotten.
    of_cuda: FxHashSet<usize>,
    jumps: u32,
}

impl NativeSampler {
    /// What CUDA takes all at once is kernels that it has loaded, and would outweigh a leak's samples.
    fn forget_kernels(&mut self) {
        let recent = std::mem::take(&mut self.of_cuda);
        let bytes: Bytes = recent.iter().filter_map(|address| Some(self.blocks.get(address)?.1)).sum();
        if bytes < JUMP || self.jumps == MOST_JUMPS {
            return;
        }
        self.jumps += 1;
        for address in recent {
            if let Some((site, bytes)) = self.blocks.get_mut(&address) {
                self.sites.entry(*site).and_modify(|sum| *sum -= std::mem::take(bytes));
            }
        }
    }

    /// Takes in the end of a step. Returns whether sampling should now begin.
    pub fn review(&mut self, sample: &HostSample) -> bool {
        self.forget_kernels();
        let live: Bytes = self.sites.values().sum();
        if live > self.highest {
            let mut sites: Vec<_> = self.sites.iter().filter(|(_, bytes)| **bytes > 0).collect();
            sites.sort_unstable_by_key(|(_, bytes)| std::cmp::Reverse(**bytes));
            let describe = |(&(library, stack), &bytes): (&(usize, StackId), &Bytes)| NativeSite {
                library: self.libraries[library].1.clone(),
                stack,
                bytes,
            };
            (self.highest, self.at_highest) =
                (live, sites.into_iter().take(MOST_SITES).map(describe).collect());
        }
        if self.suspected || sample.step < SETTLED {
            return false;
        }
        // Another malloc, or an old glibc, gives no totals.
        let used = if sample.malloc_used == 0 { sample.anonymous } else { sample.malloc_used };
        let used = used.saturating_sub(sample.tensors);
        let (first, highest, rises) = self.growth.get_or_insert((used, used, 0));
        if used > *highest + INTERVAL {
            (*highest, *rises) = (used, *rises + 1);
        }
        self.suspected = *highest - *first >= SUSPECT_GROWTH && *rises >= SUSPECT_RISES;
        self.suspected
    }

    /// Takes in a sampled block at an address that has none, and returns whether it was kept.
    pub fn add(&mut self, address: usize, bytes: Bytes, callers: &[usize], stack: StackId) -> bool {
        let library_of = |caller: &usize| self.libraries.iter().position(|(range, _)| range.contains(caller));
        let is_client = |&library: &usize| !allocates_for_others(&self.libraries[library].1);
        let library = callers.iter().filter_map(library_of).find(is_client);
        let Some(library) = library.filter(|_| self.blocks.len() < MOST_SAMPLES) else { return false };
        self.blocks.insert(address, ((library, stack), bytes));
        *self.sites.entry((library, stack)).or_default() += bytes;
        self.of_cuda.extend(keeps_plans(&self.libraries[library].1).then_some(address));
        true
    }

    /// Returns whether a sampled block was there.
    pub fn remove(&mut self, address: usize) -> bool {
        self.of_cuda.remove(&address);
        let removed = self.blocks.remove(&address);
        removed.inspect(|&(site, bytes)| *self.sites.entry(site).or_default() -= bytes).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernels_that_cuda_loads_at_once_do_not_outweigh_a_leak() {
        let libraries = vec![(0..10, "libcuda.so.1".to_owned()), (10..20, "libleaky.so".to_owned())];
        let mut sampler = NativeSampler { libraries, ..NativeSampler::default() };
        for (address, (caller, bytes)) in [(15, 4), (5, 200), (15, 4), (5, 1)].into_iter().enumerate() {
            sampler.add(address, bytes * MIB, &[caller], StackId(1));
            sampler.review(&HostSample::default());
        }
        let sites =
            Vec::from_iter(sampler.at_highest.iter().map(|site| (&site.library[..], site.bytes / MIB)));
        assert_eq!(sites, [("libleaky.so", 8), ("libcuda.so.1", 1)]);
        assert!(sampler.remove(1));
    }
}
