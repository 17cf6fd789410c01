//! Renders made-up reports and compares what a user would read.

mod json;
mod samples;
mod terminal;
