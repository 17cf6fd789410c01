//! Follows a route, and measures what is at its end.

use whyoom_cpython::{Array, Gil, Object};
use whyoom_knowledge::objects::Kind;

use super::route::{Hop, Route, Start};
use super::tally::Reading;
use crate::objects::{self, Tensors, kind_of};

/// So many objects are looked at one by one. Of more, only the number counts.
const FEW: u64 = 32;
/// A reading gives up after visiting this many objects.
pub const MOST_VISITS: u64 = 200_000;

pub struct Measure<'a, 'py> {
    gil: &'py Gil,
    tensors: Option<&'a Tensors<'py>>,
    route: &'a Route,
    /// Whether the last containers are made at their full length, with `None` for what is to come.
    has_placeholders: bool,
    pub reading: Reading,
    /// How much work the reading took.
    pub visits: u64,
}

impl<'a, 'py> Measure<'a, 'py> {
    pub fn take(
        gil: &'py Gil,
        tensors: Option<&'a Tensors<'py>>,
        route: &'a Route,
        has_placeholders: bool,
    ) -> Self {
        let mut measure =
            Measure { gil, tensors, route, has_placeholders, reading: Reading::default(), visits: 0 };
        if let Start::Counted(count) = &route.start {
            measure.reading =
                Reading { owner: 1, count: count(gil).unwrap_or(0) as u64, ..Reading::default() };
        } else if let Start::Ring(ring) = &route.start {
            measure.reading = ring.read(gil, &mut measure.visits);
        } else if let Some((owner, value)) = route.start.find(gil, &mut measure.visits) {
            measure.enter(owner, value);
        }
        measure
    }

    /// Follows the hops that lead to a single object, to find the reading's owner.
    fn enter(&mut self, mut owner: usize, mut value: Option<Object<'py>>) {
        let mut hops = &self.route.hops[..];
        while let [hop, rest @ ..] = hops {
            let Some(object) = value else { return };
            owner = object.address();
            if matches!(hop, Hop::Each { .. }) {
                break;
            }
            (value, hops) = (self.follow(hop, object), rest);
        }
        self.reading.owner = owner;
        value.into_iter().for_each(|object| self.walk(object, hops));
    }

    fn follow(&mut self, hop: &Hop, object: Object<'py>) -> Option<Object<'py>> {
        hop.follow_counted(self.gil, object, &mut self.visits)
    }

    fn walk(&mut self, object: Object<'py>, hops: &[Hop]) {
        self.visits += 1;
        match hops {
            [] => self.count_one(object),
            [Hop::Each { inside: false }, ..]
                if object.item_count().is_none() && Array::of(object).is_none() => {}
            [Hop::Each { .. }] => self.count_items(object),
            [Hop::Each { .. }, rest @ ..] => self.each(object, |measure, item| measure.walk(item, rest)),
            [hop, rest @ ..] => self.follow(hop, object).into_iter().for_each(|next| self.walk(next, rest)),
        }
    }

    fn each(&mut self, container: Object<'py>, mut visit: impl FnMut(&mut Self, Object<'py>)) {
        let mut go_on = |item| {
            visit(self, item);
            self.visits < MOST_VISITS
        };
        match (!container.class().is_collected()).then(|| Array::of(container)).flatten() {
            Some(array) => _ = array.objects().all(go_on),
            None => container.traverse_while(&mut go_on),
        }
    }

    fn count_items(&mut self, container: Object<'py>) {
        match container.item_count().map(|length| length as u64) {
            Some(length) if length > FEW && !self.has_placeholders => self.reading.count += length,
            // Its keys would count as well, in some dicts and not in others.
            _ if container.is_dict() => {
                for (_, value) in container.entries() {
                    self.walk(value, &[]);
                    if self.visits >= MOST_VISITS {
                        break;
                    }
                }
            }
            _ => self.each(container, |measure, item| measure.walk(item, &[])),
        }
    }

    fn count_one(&mut self, object: Object<'py>) {
        let (reading, mut identity) = (&mut self.reading, object.address() as u64);
        if object.is_none() {
            return;
        }
        if reading.count < FEW {
            // Asking torch costs as much as visiting this many objects.
            self.visits += 8;
            let tensors = self.tensors.filter(|tensors| tensors.is_tensor(object));
            if self.route.into_history {
                let Some(tensors) = tensors.filter(|tensors| tensors.requires_grad(object)) else { return };
                identity ^= (tensors.version(object).unwrap_or(0) as u64) << 48;
            } else {
                let bytes = tensors.map_or_else(|| own_bytes(object), |all| all.visible_bytes(object));
                reading.bytes += bytes.unwrap_or(0);
            }
        }
        reading.count += 1;
        reading.identity =
            reading.identity.wrapping_add(identity.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29));
    }
}

/// The size of an object that keeps its data itself, and is no tensor.
fn own_bytes(object: Object<'_>) -> Option<u64> {
    let is_buffer = || kind_of(object.class()) == Kind::Buffer;
    let length = object.text_length().or_else(|| is_buffer().then(|| objects::buffer_bytes(object))?);
    length.map(|length| length as u64).or_else(|| Array::of(object)?.bytes())
}
