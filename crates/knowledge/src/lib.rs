//! What is known of PyTorch and the frameworks around it, kept as data, and the one answer to "is
//! this the user's code?". It does no I/O and keeps no state, so every other part may ask it.

mod activity;
pub mod api;
pub mod cards;
pub mod errors;
pub mod frameworks;
pub mod loops;
pub mod objects;
pub mod ownership;
pub mod parts;
pub mod printed;

pub use activity::Activity;
