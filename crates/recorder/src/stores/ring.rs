//! The references of a cycle, counted as they are made. No path leads to garbage, so they are found from the
//! variables of the running thread, which has each object while it links it.

use whyoom_cpython::{Code, Gil, Object};
use whyoom_evidence::Link;

use super::route::Hop;
use super::tally::Reading;

/// Of a container on the way round, only so many items are followed.
const MOST_ITEMS: u64 = 256;

pub struct Ring {
    /// The class or function at which the cycle starts and ends.
    name: String,
    /// `None` for a link that cannot be followed.
    hops: Vec<Option<Hop>>,
}

impl Ring {
    pub fn new(gil: &Gil, name: &str, around: &[Link]) -> Ring {
        Ring { name: name.to_owned(), hops: around.iter().map(|link| Hop::new(gil, link)).collect() }
    }

    /// Counts the cycle's first references, and the ways back to its start from each of its later ones.
    pub fn read(&self, gil: &Gil, visits: &mut u64) -> Reading {
        let thread = gil.this_thread();
        let mut objects: Vec<_> = thread.frames().flat_map(|frame| frame.values()).collect();
        // An object that is passed on is in several frames.
        objects.sort_unstable_by_key(|object| object.address());
        objects.dedup_by_key(|object| object.address());
        let mut count = 0;
        for object in objects {
            *visits += 1;
            if let Some(Some(first)) = self.hops.first().filter(|_| self.starts_at(gil, object)) {
                count += u64::from(first.follow(gil, object).is_some_and(|next| !next.is_none()));
            }
            // Any list at all would have to be searched for a way that begins with an item.
            for from in
                (1..self.hops.len()).filter(|&from| !matches!(self.hops[from], Some(Hop::Each { .. })))
            {
                count += self.ways_back(gil, object, &self.hops[from..], visits);
            }
        }
        Reading { owner: 1, count, ..Reading::default() }
    }

    fn starts_at(&self, gil: &Gil, object: Object<'_>) -> bool {
        match Code::of_function(gil, object) {
            Some(code) => code.function() == self.name,
            None => object.class().name() == self.name,
        }
    }

    fn ways_back<'py>(
        &self,
        gil: &'py Gil,
        object: Object<'py>,
        hops: &[Option<Hop>],
        visits: &mut u64,
    ) -> u64 {
        *visits += 1;
        match hops {
            [] => u64::from(self.starts_at(gil, object)),
            [None, ..] => 0,
            [Some(Hop::Each { .. }), rest @ ..] => {
                let (mut ways, mut items) = (0, 0);
                object.traverse_while(&mut |item| {
                    (ways, items) = (ways + self.ways_back(gil, item, rest, visits), items + 1);
                    items < MOST_ITEMS && *visits < super::measure::MOST_VISITS
                });
                ways
            }
            [Some(hop), rest @ ..] => {
                hop.follow(gil, object).map_or(0, |next| self.ways_back(gil, next, rest, visits))
            }
        }
    }
}
