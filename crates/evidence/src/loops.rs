//! What each of a process's loops did. Which of them are steps is not decided here.
//!
//! The recorder has to sample memory somewhere, so it does so at the ends of the turns that seem to be
//! steps at the time. It numbers those as *ticks*, and diagnosis turns ticks into steps.

use serde::{Deserialize, Serialize};

use crate::{StackId, Step, is_default};

/// A loop, reached by one chain of calls.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Loop {
    /// The stack that ends at its first line.
    pub stack: StackId,
    /// The index of the loop around it, always an earlier one.
    #[serde(skip_serializing_if = "is_default")]
    pub parent: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub form: LoopForm,
    #[serde(skip_serializing_if = "is_default")]
    pub traits: Vec<LoopTrait>,
    pub counts: Counts,
    /// The first and last ticks that it worked in.
    #[serde(skip_serializing_if = "is_default")]
    pub ticks: (Step, Step),
    /// Its counts at the ends of the process's `waypoints`, where they changed before the next one.
    #[serde(skip_serializing_if = "is_default")]
    pub earlier: Vec<(Step, Counts)>,
}

impl Loop {
    pub fn is(&self, wanted: LoopTrait) -> bool {
        self.traits.contains(&wanted)
    }

    /// Its counts at the end of one of the process's waypoints.
    pub fn counts_at(&self, waypoint: Step) -> &Counts {
        self.earlier.iter().find(|(tick, _)| *tick >= waypoint).map_or(&self.counts, |(_, counts)| counts)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LoopForm {
    /// `for` or `while`.
    #[default]
    Statement,
    Comprehension,
    /// A call such as `map`, whose loop is in native code.
    Native,
    /// Each turn is a thread, as when a server starts one for each request.
    Thread,
    /// A DataLoader worker's loop over its batches.
    Worker,
    /// Each turn ends with `whyoom.step()`.
    Marked,
}

/// What a loop's source and stack show.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LoopTrait {
    /// It is in the user's code.
    User,
    /// It is a library's, and calls the user's code, as a server calls a handler.
    CallsUser,
    InGenerator,
    /// It runs during an `__init__`.
    InConstructor,
    /// It runs during a model's `generate`.
    InGenerate,
    /// Each turn picks a token from a call's result, for the next turn's call.
    FeedsTokensBack,
    /// Its first line speaks of epochs.
    NamesEpochs,
    /// Its own body calls `backward` in every turn.
    CallsBackward,
    /// Its own body calls an optimizer's `step` in every turn.
    CallsOptimizer,
    /// No other work can follow it, so it is not start-up.
    Last,
    /// Other work follows it, in a script that trains.
    BeforeTraining,
    /// Each turn is a trial of a sweep.
    Sweep,
    /// Each turn goes on with one of asyncio's tasks, and is a step only if that runs a model.
    OverTasks,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counts {
    /// How many times it was started.
    pub passes: u64,
    pub turns: u64,
    /// The turns that allocated nothing, and are known from the loop's variable alone.
    #[serde(skip_serializing_if = "is_default")]
    pub unseen: u64,
    /// The turns that ran a model or a backward pass at any depth, or that another turn followed.
    /// This leaves out a last turn that only finds that it is time to stop.
    #[serde(skip_serializing_if = "is_default")]
    pub whole: u64,
    /// The turns that called a model, outside any inner loop; and likewise for the next four.
    #[serde(skip_serializing_if = "is_default")]
    pub forward: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub backward: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub optimizer: u64,
    /// Took a batch from a DataLoader.
    #[serde(skip_serializing_if = "is_default")]
    pub batches: u64,
    /// Built a module, or loaded a checkpoint.
    #[serde(skip_serializing_if = "is_default")]
    pub building: u64,
    /// The passes that were over a DataLoader.
    #[serde(skip_serializing_if = "is_default")]
    pub loader_passes: u64,
    /// The turns whose first model was not that of the turn before.
    #[serde(skip_serializing_if = "is_default")]
    pub other_model: u64,
}
