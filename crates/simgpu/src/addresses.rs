//! Device addresses. Nothing is mapped at them, so they cost no host memory, and a program that
//! reads one from the host crashes as it would with a real card. They are handed out lowest first:
//! PyTorch's allocator breaks ties by address, and two runs should agree.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ops::Range;
use std::sync::Mutex;

use crate::abi::lock;

/// 16 TiB that Linux leaves alone: programs load above it and mappings grow down from far above.
const DEVICE: Range<usize> = 0x4000_0000_0000..0x5000_0000_0000;

/// The size of the driver's pages.
pub const GRANULE: usize = 2 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    pub start: usize,
    pub size: usize,
    pub device: c_int,
}

#[derive(Default)]
pub struct Regions(BTreeMap<usize, Region>);

pub static DEVICE_REGIONS: Mutex<Regions> = Mutex::new(Regions::new());

pub fn on_device(address: usize) -> bool {
    DEVICE.contains(&address)
}

pub fn reserve(size: usize, device: c_int) -> Option<usize> {
    lock(&DEVICE_REGIONS).reserve(size, device)
}

impl Regions {
    pub const fn new() -> Self {
        Self(BTreeMap::new())
    }

    fn reserve(&mut self, size: usize, device: c_int) -> Option<usize> {
        let mut start = DEVICE.start;
        for region in self.0.values() {
            if region.start - start >= size {
                break;
            }
            start = (region.start + region.size).next_multiple_of(GRANULE);
        }
        (size <= DEVICE.end - start).then(|| {
            self.insert(Region { start, size, device });
            start
        })
    }

    pub fn insert(&mut self, region: Region) {
        self.0.insert(region.start, region);
    }

    pub fn remove(&mut self, start: usize) -> Option<Region> {
        self.0.remove(&start)
    }

    pub fn containing(&self, address: usize) -> Option<Region> {
        let (_, region) = self.0.range(..=address).next_back()?;
        (address - region.start < region.size).then_some(*region)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_gap_that_fits_is_used_again() {
        let mut regions = Regions::new();
        let [first, second] = [GRANULE, 1].map(|size| regions.reserve(size, 0).unwrap());
        regions.remove(first);
        assert_eq!(regions.reserve(2 * GRANULE, 0), Some(second + GRANULE));
        assert_eq!(regions.reserve(GRANULE, 1), Some(first));
        assert_eq!(regions.containing(first + 5).map(|region| region.device), Some(1));
        assert_eq!(regions.containing(second + 1), None);
        assert_eq!(regions.reserve(usize::MAX, 0), None);
    }
}
