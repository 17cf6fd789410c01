//! The parts of the report that come from running the program again. Like the rest, they are public JSON.

use schemars::JsonSchema;
use serde::Serialize;
use whyoom_evidence::{Bytes, Step};

/// The outcome of rerunning the program with a finding's patch or settings.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
pub struct Verification {
    pub result: Outcome,
    /// One sentence, with the figures.
    pub summary: String,
    /// The steps over which the two runs were compared.
    pub steps: Option<Step>,
    pub before: Option<Figures>,
    pub after: Option<Figures>,
    /// Every loss, bit for bit.
    pub losses: Option<Sameness>,
    /// The numbers that the program prints, but for times, memory and rounding.
    pub printed: Option<Sameness>,
}

json_enum! {
    Outcome from whyoom_prove::verify::Outcome {
        Fixed,
        NoEffect,
        Broke,
        Inconclusive,
    }
}

/// The memory that a finding is about, over the steps that were compared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, JsonSchema)]
pub struct Figures {
    /// Steady growth; 0 where it cannot be told from noise.
    pub bytes_per_step: Bytes,
    pub peak: Bytes,
}

/// Whether a change left results as they were.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[schemars(rename = "Losses")]
pub enum Sameness {
    Same,
    Changed,
    /// They differ between runs even without the change.
    Nondeterministic,
}

/// One run of `whyoom isolate`.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
pub struct Experiment {
    pub name: Variant,
    pub result: Effect,
    pub steps: Step,
    pub bytes_per_step: Option<Bytes>,
    /// How the program failed, if it did.
    pub error: Option<String>,
}

json_enum! {
    /// What an experiment changes.
    Variant from whyoom_prove::isolate::Variant {
        Unchanged,
        OneBatch,
        LoaderAlone,
        NoWorkers,
        NoBackward,
        NoOptimizerStep,
        CollectGarbage,
        TrimMalloc,
        NoOnednnCache,
    }
}

json_enum! {
    /// What memory did in an experiment, against the unchanged program.
    Effect from whyoom_prove::isolate::Effect {
        Grows,
        Slower,
        /// Most or all of the growth is gone.
        Flat,
        Broke,
        /// It ran too few steps, or the program never did what the experiment changes.
        Inconclusive,
    }
}

/// What the experiments show together.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
pub struct Conclusion {
    pub place: Place,
    /// The memory whose growth the experiments give: `host` or a card.
    pub memory: String,
    pub summary: String,
}

/// Where the growth is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Place {
    /// Nothing grows.
    Nowhere,
    DataPipeline,
    Workers,
    Backward,
    Optimizer,
    Garbage,
    Malloc,
    Onednn,
    Unknown,
}

/// What `whyoom fit` found.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
pub struct Fit {
    pub result: FitResult,
    pub summary: String,
    /// The largest value that fits.
    pub value: Option<u64>,
    /// What PyTorch may use of the card, less the peak of the run that fits.
    pub headroom: Option<Bytes>,
    /// Whether that run evaluated the model between or after training steps.
    pub saw_validation: Option<bool>,
    /// In the order in which they ran.
    pub attempts: Vec<Attempt>,
    /// Labelled rows under the summary.
    #[serde(skip)]
    pub details: Vec<(&'static str, String)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum FitResult {
    /// `value` fits, and the next one up does not; with no `{}`, the report's `patch` makes the program fit.
    Found,
    /// `value` fits, and is the highest that was allowed or that makes a difference; with no `{}`, the
    /// program fits as it is.
    AllFit,
    NothingFits,
    Leaks,
    Crashed,
}

/// One value that `whyoom fit` tried.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
pub struct Attempt {
    pub value: u64,
    pub result: AttemptResult,
    pub steps: Step,
    /// The most that was allocated on the fullest card; where it ran out, with the request that failed.
    pub peak: Option<Bytes>,
}

json_enum! {
    AttemptResult from whyoom_prove::fit::AttemptResult {
        Fits,
        Oom,
        Leaks,
        Crashed,
    }
}

/// One set of changes that `whyoom fit` ran.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
pub struct TriedRemedy {
    /// The remedies' names, joined by `+`.
    pub name: String,
    pub result: RemedyResult,
    pub peak: Option<Bytes>,
    /// Whether a real card ran out before the peak, so that the program needs more than `peak`.
    pub is_lower_bound: bool,
    /// Whether the program computes something else, beyond rounding and the draws of dropout.
    pub changes_results: bool,
    /// All of the changes, as one unified diff against the user's files.
    pub patch: String,
    /// How the program failed, if it did.
    pub error: Option<String>,
    #[serde(skip)]
    pub label: String,
}

json_enum! {
    RemedyResult from whyoom_prove::remedies::Effect {
        Fits,
        /// The peak is lower, but not low enough.
        Helps,
        NoEffect,
        Broke,
    }
}
