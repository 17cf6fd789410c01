//! Where "healthy" ends, and why there. These are the thresholds that several parts share; one that
//! only one cause has is at the top of that cause's module.

use whyoom_evidence::units::{KIB, MIB};
use whyoom_evidence::{Bytes, Step};

/// Steady growth is a finding from here, however large the base: 1% an epoch of a few GiB gets
/// there within an epoch or two, and a curve of losses never does.
pub const GROWTH: Bytes = 32 * MIB;
/// Less is a note, from here.
pub const SLOW_GROWTH: Bytes = 64 * KIB;
/// A process's resident memory wanders by a few MiB, so its notes start higher,
pub const SLOW_HOST_GROWTH: Bytes = 8 * MIB;
/// and a change smaller than this is not a rise.
pub const HOST_NOISE: Bytes = 128 * KIB;
/// Memory that does no harm is worth a note from this size, at which someone might suspect it.
pub const NOTEWORTHY: Bytes = 8 * MIB;

/// Optimizers and caches build their state in the first steps; growth is measured from after them.
pub const WARM_UP: Step = 2;
/// With fewer steps than this, a leak cannot be told from start-up.
pub const FEWEST_STEPS: Step = 6;
/// What comes in at most one step in this many is rare.
pub const RARE_EVERY: Step = 8;

/// A peak that stands out, from the other steps or the other ranks, does so by at least this much.
pub const SPIKE: Bytes = 64 * MIB;
/// A peak is cured when it falls by this part of the excess: another moment may then be the highest.
pub const PEAK_CURED: f64 = 0.5;

/// Host memory behind one autograd node whose saved tensors are gone, as measured on a GRU's graph.
pub const GRAPH_NODE: Bytes = 710;

/// `part` as a share of `whole`.
pub fn share(part: Bytes, whole: Bytes) -> f64 {
    part as f64 / whole.max(1) as f64
}

pub fn scale(bytes: Bytes, factor: f64) -> Bytes {
    (bytes as f64 * factor).round() as Bytes
}

/// A sum that a damaged recording cannot overflow.
pub fn total(sizes: impl IntoIterator<Item = Bytes>) -> Bytes {
    sizes.into_iter().fold(0, Bytes::saturating_add)
}
