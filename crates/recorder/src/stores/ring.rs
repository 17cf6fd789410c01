//! The references of a cycle, counted as they are made. No path leads to garbage, so they are found from the
//! variables of the running thread, which has each object while it links it.

use std::cell::{Cell, RefCell};

use rustc_hash::FxHashMap;
use whyoom_cpython::{Code, Gil, Object};
use whyoom_evidence::Link;

use super::measure::MOST_VISITS;
use super::route::Hop;
use super::tally::Reading;

/// Of a container on the way round, only so many items are followed.
const MOST_ITEMS: u64 = 256;

pub struct Ring {
    /// The class or function at which the cycle starts and ends.
    name: String,
    /// `None` for a link that cannot be followed.
    hops: Vec<Option<Hop>>,
    /// By its address, the references that each variable's object had at the last reading.
    known: RefCell<FxHashMap<usize, u64>>,
    made: Cell<u64>,
}

impl Ring {
    pub fn new(gil: &Gil, name: &str, around: &[Link]) -> Ring {
        let hops = around.iter().map(|link| Hop::new(gil, link)).collect();
        Ring { name: name.to_owned(), hops, known: RefCell::default(), made: Cell::new(0) }
    }

    /// Counts the references that objects have gained while a variable had them. An object that a variable is only
    /// given has gained none, unless it is a function, which is made with its closure.
    pub fn read(&self, gil: &Gil, visits: &mut u64) -> Reading {
        let (before, mut now) = (self.known.take(), FxHashMap::default());
        for object in gil.this_thread().frames().flat_map(|frame| frame.values()) {
            *visits += 1;
            if *visits >= MOST_VISITS {
                break;
            }
            now.entry(object.address()).or_insert_with(|| {
                let count = self.references(gil, object, visits);
                let had = before.get(&object.address()).copied().or(object.closure().map(|_| 0));
                self.made.set(self.made.get() + count.saturating_sub(had.unwrap_or(count)));
                count
            });
        }
        self.known.replace(now);
        Reading { owner: 1, count: self.made.get(), ..Reading::default() }
    }

    /// The cycle's first reference, if this object has it, and its ways back to the start from each place on the cycle.
    fn references<'py>(&self, gil: &'py Gil, object: Object<'py>, visits: &mut u64) -> u64 {
        let is_start = self.starts_at(gil, object);
        let first = self.hops.first().and_then(Option::as_ref).filter(|_| is_start);
        let has_first =
            first.and_then(|hop| hop.follow_counted(gil, object, visits)).is_some_and(|it| !it.is_none());
        // Any list or dict at all would have to be searched for a way that begins with an item.
        let may_be_at = |&place: &usize| match place {
            0 => is_start,
            _ => !matches!(self.hops[place], Some(Hop::Each { .. } | Hop::Key(_))),
        };
        let places = (0..self.hops.len()).filter(may_be_at);
        u64::from(has_first)
            + places.map(|place| self.ways_back(gil, object, &self.hops[place..], visits)).sum::<u64>()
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
                    items < MOST_ITEMS && *visits < MOST_VISITS
                });
                ways
            }
            [Some(hop), rest @ ..] => hop
                .follow_counted(gil, object, visits)
                .map_or(0, |next| self.ways_back(gil, next, rest, visits)),
        }
    }
}
