//! Counts the turns of a program's loops from the stacks of its allocations, so that nothing in the
//! program is wrapped, and says which loops' turns a user would call steps.
//!
//! [`Counter`] gathers the facts inside the program. [`choose`] is a pure function of those facts:
//! diagnosis asks it for the last word, and the counter asks it along the way, to know where to
//! sample memory and when `--steps` is reached. There is no I/O here, no clock and no interpreter.

mod choice;
mod counter;
mod decoding;
mod outline;
mod place;
mod resolve;

pub use choice::{Choice, StepLoop, choose};
pub use counter::{Change, Counter, Ended, Probe, Sighting, Value};
pub use outline::Outline;
pub use place::{LoopId, Place, PlaceId, Slot};
pub use resolve::{Call, Resolver, Stack};
