//! What is kept of a device's steps, in bounded space: a timeline, the tallest steps, and each phase's usual rise.

use whyoom_evidence::{Bytes, Memory, Span, TallStep};

pub const MOST_SPANS: usize = 512;
const MOST_TALL_STEPS: usize = 48;
/// Steps' rises that are kept for each phase's median.
const MOST_RISES: usize = 128;

#[derive(Default)]
pub struct History {
    /// The furthest that an earlier step rose, with its workspaces: a block is not yet known for one as it comes.
    pub tallest_rise: Bytes,
    tallest_own_rise: Bytes,
    /// No tall step that is kept rose less than this.
    lowest_tall_rise: Bytes,
    coarseness: u32,
    /// For each phase: how many steps it has had, and an even sample of their rises.
    rises: Vec<(u64, Vec<Bytes>)>,
}

impl History {
    /// Puts a step that has ended into the memory's timeline and, if it is among them, its tall steps.
    pub fn add(&mut self, ended: TallStep, reserved: Bytes, memory: &mut Memory) {
        let TallStep { step, epoch, phase, peak, workspaces, after, .. } = ended;
        let span = Span { step, epoch, phase, floor: after, peak: peak + workspaces, reserved };
        let timeline = &mut memory.timeline;
        let merge = |later: &mut Span, earlier: &mut Span, shift: u32| {
            let same = later.step >> shift == earlier.step >> shift;
            if same {
                *earlier = Span { peak: earlier.peak.max(later.peak), ..*later };
            }
            same
        };
        if !timeline.last_mut().is_some_and(|last| merge(&mut { span }, last, self.coarseness)) {
            timeline.push(span);
        }
        if timeline.len() > MOST_SPANS {
            self.coarseness += 1;
            timeline.dedup_by(|later, earlier| merge(later, earlier, self.coarseness));
        }

        let rise = ended.rise();
        self.rises.resize(self.rises.len().max(phase as usize + 1), Default::default());
        let (seen, sample) = &mut self.rises[phase as usize];
        *seen += 1;
        // Reservoir sampling, with a hash for chance: a fixed stride could fall in with the epochs.
        let slot = (seen.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 20) % *seen;
        if sample.len() < MOST_RISES {
            sample.push(rise);
        } else if let Some(slot) = sample.get_mut(slot as usize) {
            *slot = rise;
        }

        let tall = &mut memory.tall_steps;
        if tall.len() < MOST_TALL_STEPS {
            tall.push(ended);
        } else if rise > self.lowest_tall_rise.max(self.tallest_own_rise / 2)
            && let Some(lowest) = (0..tall.len()).rev().min_by_key(|&index| tall[index].rise())
        {
            self.lowest_tall_rise = tall[lowest].rise();
            if self.lowest_tall_rise < rise {
                tall.remove(lowest);
                tall.push(ended);
            }
        }
        self.tallest_rise = self.tallest_rise.max(TallStep { peak: span.peak, ..ended }.rise());
        self.tallest_own_rise = self.tallest_own_rise.max(rise);
    }

    /// The median for each phase.
    pub fn usual_rises(&self) -> Vec<Bytes> {
        let median = |(_, sample): &(u64, Vec<Bytes>)| {
            let mut sample = sample.clone();
            sample.sort_unstable();
            sample.get(sample.len().saturating_sub(1) / 2).copied().unwrap_or(0)
        };
        self.rises.iter().map(median).collect()
    }
}
