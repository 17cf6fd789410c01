//! The questions that need to know PyTorch. What is known of its API is in `whyoom_knowledge::api`.

mod autograd;
mod frozen;
mod guards;
mod history;
mod losses;
mod objects;
mod steps;
mod tensors;
