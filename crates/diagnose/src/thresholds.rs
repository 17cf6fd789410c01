//! Where "healthy" ends, and why there.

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
/// A buffer or a list that is emptied is worth clearing of suspicion from this size.
pub const SUSPECT: Bytes = 8 * MIB;

/// Optimizers and caches build their state in the first steps; growth is measured from after them.
pub const WARM_UP: Step = 2;
/// With fewer steps than this, a leak cannot be told from start-up.
pub const FEWEST_STEPS: Step = 6;
/// History is piling up when it holds what this many steps allocate.
pub const PILED_STEPS: f64 = 3.5;

/// A spike stands this far above the usual step's peak,
pub const SPIKE: Bytes = 64 * MIB;
/// and reaches this many times that peak. Copying the model, or what was collected, only doubles it.
pub const SPIKE_RATIO: f64 = 2.5;
/// Over a large base no step can multiply the peak; there a tensor of unusual shape, a rise of this
/// many times the usual one and a peak this much higher will do.
pub const SPIKE_RISE_RATIO: f64 = 4.0;
pub const SPIKE_RATIO_OVER_BASE: f64 = 1.5;

/// The last step's results are `stale` when they are this large, and this part of the peak.
pub const STALE_RESULT: Bytes = 48 * MIB;
pub const STALE_SHARE: f64 = 0.3;

/// Free space in split segments is `fragmentation` from this size and part of what is reserved.
pub const STRANDED: Bytes = 64 * MIB;
pub const STRANDED_SHARE: f64 = 0.25;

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
