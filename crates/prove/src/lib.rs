//! Judges reruns, and chooses the next one: whether a fix worked, which part of a program grows, and
//! which value fits. It starts nothing and reads no files. Each search is given a function that makes
//! a [`Trial`], so it is tested on made-up ones.

pub mod fit;
mod gauge;
pub mod isolate;
#[cfg(test)]
mod made_up;
mod trial;
pub mod verify;

pub use trial::{LoaderSample, Trial};
