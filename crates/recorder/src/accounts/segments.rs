//! What the caching allocator has taken from the driver, and how full each piece gets.

use std::collections::BTreeMap;

use whyoom_evidence::{Block, Bytes, Device, Segment, StackId};

use super::Ledger;

/// Blocks of one segment that are listed apart; the rest are merged into their neighbours.
const MOST_BLOCKS: usize = 12;

/// A call that PyTorch has made to the driver.
#[derive(Clone, Copy)]
pub enum DriverCall {
    Map {
        address: usize,
        size: Bytes,
        stream: u64,
    },
    /// One page of an expandable segment. Blocks lie across pages, so it is told whose it is.
    MapPage {
        address: usize,
        size: Bytes,
        stream: u64,
        by: (Device, StackId),
    },
    Unmap {
        address: usize,
    },
    UnmapPages {
        address: usize,
        size: Bytes,
    },
    /// Of a CUDA graph.
    BeginCapture,
    EndCapture,
}

#[derive(Default)]
struct Extent {
    size: Bytes,
    /// Known from its first block.
    opened: Option<(Device, StackId)>,
    used: Bytes,
    /// The most used in this window of steps, and in the one before.
    peaks: [Bytes; 2],
    stream: u64,
    pool: u32,
    /// What was used when the capture under way began.
    before_capture: Bytes,
}

#[derive(Default)]
pub struct Segments {
    whole: BTreeMap<usize, Extent>,
    pages: BTreeMap<usize, Extent>,
    /// How many captures have begun, and how many are under way.
    captures: u32,
    capturing: u32,
    /// Whether any was given back without ever having had a block.
    was_unused: bool,
    /// Whether any has come or gone since they were last described.
    pub have_changed: bool,
}

/// The address, size and stack of each live block, by address.
struct Blocks(Vec<(usize, Bytes, StackId)>);

impl Blocks {
    fn of(ledger: &Ledger) -> Blocks {
        let mut blocks: Vec<_> =
            ledger.blocks.iter().map(|(&at, block)| (at, block.size, ledger.stack_of(block))).collect();
        blocks.sort_unstable();
        Blocks(blocks)
    }

    /// Those that have a part in this range.
    fn within(&self, start: usize, size: Bytes) -> &[(usize, Bytes, StackId)] {
        let from = self.0.partition_point(|block| block.0 + block.1 as usize <= start);
        let to = self.0.partition_point(|block| block.0 < start + size as usize);
        self.0.get(from..to).unwrap_or_default()
    }

    fn segment(&self, start: usize, size: Bytes, first: &Extent, recent_peak: Bytes) -> Segment {
        let inside = self.within(start, size);
        let merge = |run: &[(usize, Bytes, StackId)]| Block {
            offset: run[0].0.saturating_sub(start) as Bytes,
            size: run.iter().map(|block| block.1).sum(),
            stack: run[0].2,
        };
        Segment {
            size,
            opened_by: first.opened.unwrap_or_default().1,
            recent_peak,
            blocks: inside.chunks(inside.len().div_ceil(MOST_BLOCKS).max(1)).map(merge).collect(),
            stream: first.stream,
            pool: first.pool,
        }
    }
}

impl Extent {
    fn is_on(&self, device: Device) -> bool {
        self.opened.is_some_and(|(on, _)| on == device)
    }
}

impl Segments {
    #[cold]
    pub fn apply(&mut self, call: DriverCall) {
        self.have_changed = true;
        let pool = if self.capturing > 0 { self.captures } else { 0 };
        match call {
            DriverCall::Map { address, size, stream } => {
                self.whole.insert(address, Extent { size, stream, pool, ..Extent::default() });
            }
            DriverCall::MapPage { address, size, stream, by } => {
                self.pages
                    .insert(address, Extent { size, stream, pool, opened: Some(by), ..Extent::default() });
            }
            DriverCall::Unmap { address } => {
                self.was_unused |= self.whole.remove(&address).is_some_and(|extent| extent.opened.is_none());
            }
            DriverCall::UnmapPages { address, size } => {
                self.pages.extract_if(address..address + size as usize, |_, _| true).for_each(drop);
            }
            DriverCall::BeginCapture => {
                self.mark_captured();
                (self.captures, self.capturing) = (self.captures + 1, self.capturing + 1);
                for extent in self.whole.values_mut() {
                    extent.peaks = [extent.used, extent.peaks[0].max(extent.peaks[1])];
                    extent.before_capture = extent.used;
                }
            }
            DriverCall::EndCapture => {
                self.mark_captured();
                self.capturing = self.capturing.saturating_sub(1);
            }
        }
    }

    /// A capture allocates only from a private pool, which may have got its segments in a warm-up.
    fn mark_captured(&mut self) {
        for extent in self.whole.values_mut().filter(|_| self.capturing > 0) {
            if extent.pool == 0 && extent.peaks[0] > extent.before_capture {
                extent.pool = self.captures;
            }
        }
    }

    /// Takes in a segment from before the recording began.
    pub fn inherit(&mut self, address: usize, size: Bytes, device: Device) {
        self.whole.insert(address, Extent { size, opened: Some((device, StackId(0))), ..Extent::default() });
    }

    /// The allocator gives back its free segments before it fails, except during a capture. So those that
    /// are left belong to private pools.
    pub fn note_failure(&mut self, ledger: &Ledger) {
        let blocks = Blocks::of(ledger);
        for (&start, extent) in self.whole.iter_mut().chain(&mut self.pages).filter(|_| self.capturing == 0) {
            if extent.pool == 0
                && extent.is_on(ledger.memory.device)
                && blocks.within(start, extent.size).is_empty()
            {
                extent.pool = Segment::UNKNOWN_POOL;
            }
        }
    }

    pub fn are_expandable(&self, device: Device) -> bool {
        self.pages.values().any(|page| page.is_on(device))
    }

    /// Whether memory is taken from the driver and no block is reported in it. A segment gets its first block
    /// at once, so no more can be waiting for theirs than there are allocations `under_way`.
    pub fn are_bypassed(&self, under_way: usize) -> bool {
        let waiting = self.whole.values().filter(|extent| extent.opened.is_none()).count();
        self.was_unused || waiting > under_way
    }

    #[inline]
    fn around(&mut self, address: usize) -> Option<&mut Extent> {
        let (start, extent) = self.whole.range_mut(..=address).next_back()?;
        (((address - start) as Bytes) < extent.size).then_some(extent)
    }

    #[inline]
    pub fn allocate(&mut self, address: usize, size: Bytes, device: Device, stack: StackId) {
        if let Some(extent) = self.around(address) {
            extent.opened.get_or_insert((device, stack));
            extent.used += size;
            extent.peaks[0] = extent.peaks[0].max(extent.used);
        }
    }

    #[inline]
    pub fn free(&mut self, address: usize, size: Bytes) {
        if let Some(extent) = self.around(address) {
            extent.used = extent.used.saturating_sub(size);
        }
    }

    pub fn next_window(&mut self) {
        self.mark_captured();
        self.whole.values_mut().for_each(|extent| extent.peaks = [extent.used, extent.peaks[0]]);
    }

    pub fn layout(&self, ledger: &Ledger) -> Vec<Segment> {
        let is_ours = |(_, extent): &(&usize, &Extent)| extent.is_on(ledger.memory.device);
        if !self.whole.iter().chain(&self.pages).any(|entry| is_ours(&entry)) {
            return Vec::new();
        }
        let blocks = Blocks::of(ledger);
        let whole = self.whole.iter().filter(is_ours).map(|(&start, extent)| {
            blocks.segment(start, extent.size, extent, extent.peaks[0].max(extent.peaks[1]))
        });
        // A free page can be given back by itself, so a run of pages in use is what a segment is otherwise.
        let is_free = |(&start, page): (&usize, &Extent)| blocks.within(start, page.size).is_empty();
        let pages: Vec<_> = self.pages.iter().filter(is_ours).collect();
        let runs = pages.chunk_by(|&one, &next| {
            one.0 + one.1.size as usize == *next.0
                && is_free(one) == is_free(next)
                && one.1.pool == next.1.pool
        });
        let runs = runs.map(|run| {
            let size = run.iter().map(|(_, page)| page.size).sum();
            // Their use is not followed, so all of it may have been.
            blocks.segment(*run[0].0, size, run[0].1, size)
        });
        whole.chain(runs).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::accounts::{Accounts, Allocation, BlockKind};

    const CARD: Device = Device::Cuda(0);

    fn allocate(accounts: &mut Accounts, address: usize, size: Bytes) {
        accounts.allocate(
            Allocation { device: CARD, address, size, kind: BlockKind::Tensor },
            StackId(1),
            0,
            0,
            0,
        );
    }

    fn layout(accounts: &mut Accounts) -> Vec<(Bytes, Bytes, u32)> {
        accounts.describe_segments();
        let segments = accounts.ledger(CARD).memory.segments.iter();
        segments.map(|segment| (segment.size, segment.used(), segment.pool)).collect()
    }

    #[test]
    fn a_segment_that_a_capture_uses_is_private_whenever_it_was_opened() {
        let mut accounts = Accounts::default();
        let open = |accounts: &mut Accounts, address| {
            accounts.segments.apply(DriverCall::Map { address, size: 100, stream: 0 });
            allocate(accounts, address, 10);
        };
        open(&mut accounts, 100);
        open(&mut accounts, 200);
        accounts.segments.apply(DriverCall::BeginCapture);
        allocate(&mut accounts, 210, 10);
        open(&mut accounts, 300);
        accounts.segments.apply(DriverCall::EndCapture);
        open(&mut accounts, 400);
        assert_eq!(layout(&mut accounts), [(100, 10, 0), (100, 20, 1), (100, 10, 1), (100, 10, 0)]);
    }

    #[test]
    fn pages_are_joined_into_runs_that_are_in_use_or_free() {
        let mut accounts = Accounts::default();
        for address in (100..800).step_by(100) {
            let by = (CARD, StackId(1));
            accounts.segments.apply(DriverCall::MapPage { address, size: 100, stream: 0, by });
        }
        allocate(&mut accounts, 150, 100);
        allocate(&mut accounts, 700, 5);
        accounts.segments.apply(DriverCall::UnmapPages { address: 500, size: 200 });
        assert_eq!(layout(&mut accounts), [(200, 100, 0), (200, 0, 0), (100, 5, 0)]);
    }
}
