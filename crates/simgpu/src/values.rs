//! The few values on the device that are known: small uploads, until the next kernel runs, since
//! any kernel may have changed them. Libraries send sizes and indices on such round trips.
//! Everything else reads as zeros.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::abi::lock;

/// Enough for the shapes and strides of several thousand parameters, which DDP checks this way.
const LARGEST_UPLOAD: usize = 256 << 10;
/// Enough for one value from each rank. With the above, it bounds the host memory used to 16 MiB.
const MOST_UPLOADS: usize = 64;

#[derive(Default)]
struct Known(VecDeque<(usize, Vec<u8>)>);

static KNOWN: Mutex<Known> = Mutex::new(Known(VecDeque::new()));
/// Spares each kernel launch the lock.
static ANY_KNOWN: AtomicBool = AtomicBool::new(false);

impl Known {
    fn forget(&mut self, start: usize, size: usize) {
        self.0.retain(|(at, bytes)| at + bytes.len() <= start || start.saturating_add(size) <= *at);
    }

    fn read(&self, start: usize, size: usize) -> Option<&[u8]> {
        self.0.iter().find_map(|(at, bytes)| bytes.get(start.checked_sub(*at)?..)?.get(..size))
    }
}

pub fn forget_all() {
    if ANY_KNOWN.swap(false, Ordering::Relaxed) {
        lock(&KNOWN).0.clear();
    }
}

/// Records a write of `size` bytes. `contents` is asked only for a small one.
pub fn write(start: usize, size: usize, contents: impl FnOnce() -> Option<Vec<u8>>) {
    let contents = (size <= LARGEST_UPLOAD).then(contents).flatten();
    let mut known = lock(&KNOWN);
    known.forget(start, size);
    if let Some(contents) = contents {
        known.0.truncate(MOST_UPLOADS - 1);
        known.0.push_front((start, contents));
        ANY_KNOWN.store(true, Ordering::Relaxed);
    }
}

pub fn read(start: usize, size: usize) -> Option<Vec<u8>> {
    lock(&KNOWN).read(start, size).map(<[u8]>::to_vec)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_known_only_whole_and_unchanged() {
        let mut known = Known([(100, vec![1, 2, 3, 4]), (104, vec![5])].into());
        assert_eq!(known.read(101, 2), Some(&[2, 3][..]));
        assert_eq!([known.read(99, 2), known.read(103, 2)], [None, None]);
        known.forget(103, 1);
        assert_eq!([known.read(100, 1), known.read(104, 1)], [None, Some(&[5][..])]);
    }
}
