//! A set of addresses, as a sparse bitmap. Marking the objects themselves would copy their pages.

use rustc_hash::FxHashMap;

use crate::Object;

/// One bitmap covers this many bits of address: 1 MiB, an arena of Python's allocator.
const REGION_BITS: u32 = 20;
const WORDS: usize = (1 << REGION_BITS) / 8 / 64;

#[derive(Default)]
pub struct Visited {
    regions: FxHashMap<usize, usize>,
    words: Vec<u64>,
}

impl Visited {
    fn place(object: Object) -> (usize, u64) {
        let slot = (object & ((1 << REGION_BITS) - 1)) / 8;
        (slot / 64, 1 << (slot % 64))
    }

    /// Whether the object is new to the set.
    pub fn insert(&mut self, object: Object) -> bool {
        let start = *self.regions.entry(object >> REGION_BITS).or_insert_with(|| {
            self.words.resize(self.words.len() + WORDS, 0);
            self.words.len() - WORDS
        });
        let (word, bit) = Self::place(object);
        let word = &mut self.words[start + word];
        let new = *word & bit == 0;
        *word |= bit;
        new
    }

    pub fn contains(&self, object: Object) -> bool {
        let (word, bit) = Self::place(object);
        self.regions.get(&(object >> REGION_BITS)).is_some_and(|start| self.words[start + word] & bit != 0)
    }
}
