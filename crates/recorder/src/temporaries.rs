//! The peak, in each tick, of the large NumPy arrays that the tick itself has made.

use whyoom_evidence::units::MIB;
use whyoom_evidence::{Bytes, StackId, Step, Temporaries, TemporarySite};

/// Smaller arrays are not all sampled, and few programs have enough at once to matter.
const LARGE: Bytes = MIB;
/// Bounds the searches of both lists.
const MOST_ENTRIES: usize = 256;

#[derive(Default)]
pub struct TemporaryCounter {
    tick: Step,
    /// This tick's live arrays: address, size and stack.
    live: Vec<(usize, Bytes, StackId)>,
    /// The most of them that there was when one was freed.
    peak: Option<(Bytes, StackId)>,
    /// The tick after the latest peak, and that peak's stack.
    latest: Option<(Step, StackId)>,
    sites: Vec<TemporarySite>,
}

impl TemporaryCounter {
    pub fn made(&mut self, tick: Step, address: usize, bytes: Bytes, stack: StackId) {
        if bytes >= LARGE {
            self.move_to(tick);
            self.live.extend((self.live.len() < MOST_ENTRIES).then_some((address, bytes, stack)));
        }
    }

    pub fn freed(&mut self, tick: Step, address: usize) {
        self.move_to(tick);
        let Some(at) = self.live.iter().position(|array| array.0 == address) else { return };
        let (level, largest) =
            (self.live.iter().map(|array| array.1).sum(), self.live.iter().rev().max_by_key(|array| array.1));
        self.peak = self.peak.filter(|peak| peak.0 >= level).or(largest.map(|array| (level, array.2)));
        self.live.remove(at);
    }

    fn move_to(&mut self, tick: Step) {
        let ended = std::mem::replace(&mut self.tick, tick);
        if ended == tick {
            return;
        }
        let kept: Bytes = self.live.drain(..).map(|array| array.1).sum();
        let Some((bytes, stack)) = self.peak.take() else { return };
        let (bytes, follows) =
            (bytes.saturating_sub(kept), self.latest.replace((ended + 1, stack)) == Some((ended, stack)));
        if let Some(site) = self.sites.iter_mut().find(|site| site.stack == stack) {
            (site.bytes, site.ticks) = (site.bytes.max(bytes), site.ticks + 1);
            site.in_a_row += Step::from(follows);
        } else if self.sites.len() < MOST_ENTRIES {
            self.sites.push(TemporarySite { stack, bytes, ticks: 1, in_a_row: 0 });
        }
    }

    /// With this tick as far as it has come, since the last never ends.
    pub fn summary(&self, tick: Step, most_resident: Bytes) -> Temporaries {
        let mut ended = TemporaryCounter { live: self.live.clone(), sites: self.sites.clone(), ..*self };
        ended.move_to(tick + 1);
        match ended.sites.is_empty() {
            true => Temporaries::default(),
            false => Temporaries { sites: ended.sites, ticks: tick, most_resident },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_a_tick_makes_and_frees_counts() {
        let mut counter = TemporaryCounter::default();
        counter.made(1, 10, 500 * MIB, StackId(1));
        for tick in [3, 6, 7] {
            counter.made(tick, 40, 8 * MIB, StackId(4));
            counter.made(tick, 20, 64 * MIB, StackId(2));
            counter.made(tick, 30, 16 * MIB, StackId(3));
            [30, 20, 10].into_iter().for_each(|address| counter.freed(tick, address));
        }
        let site = |ticks, in_a_row| [TemporarySite { stack: StackId(2), bytes: 80 * MIB, ticks, in_a_row }];
        assert_eq!(counter.summary(7, 0).sites, site(3, 1));
        assert_eq!(counter.summary(8, 0).sites, site(3, 1));
    }
}
