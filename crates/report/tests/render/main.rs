//! Renders made-up reports and compares what a user would read.

mod html;
mod json;
mod samples;
mod sharing;
mod terminal;
