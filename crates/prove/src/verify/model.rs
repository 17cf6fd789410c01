//! What a rerun showed about one finding.

use std::path::PathBuf;

use whyoom_diagnose::{Failure, Finding, Location, Loop, MemoryId};
use whyoom_evidence::{Bytes, Gap, Step};
use whyoom_knowledge::Activity;

use crate::Measure;

#[derive(Clone, Debug, PartialEq)]
pub struct Verification {
    pub judgement: Judgement,
    /// The steps over which the two runs were compared.
    pub steps: Option<Step>,
    pub figures: Option<Comparison>,
    /// Set if the finding had ended the first run, and the rerun got past that.
    pub past_failure: Option<PastFailure>,
    pub losses: Option<Losses>,
    /// `None` if the runs printed no results to compare.
    pub printed: Option<Printed>,
    pub tried: Tried,
}

impl Verification {
    /// One without figures.
    pub fn new(judgement: Judgement) -> Self {
        Verification {
            judgement,
            steps: None,
            figures: None,
            past_failure: None,
            losses: None,
            printed: None,
            tried: Tried::OwnFix,
        }
    }

    pub fn outcome(&self) -> Outcome {
        match self.judgement {
            Judgement::Gone => Outcome::Fixed,
            Judgement::FoundAgain | Judgement::NotLower | Judgement::StillFails(_) => Outcome::NoEffect,
            Judgement::Broke(_) => Outcome::Broke,
            _ => Outcome::Inconclusive,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Fixed,
    NoEffect,
    Broke,
    Inconclusive,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Judgement {
    /// The rerun did the same work, in the same loops, past where the problem showed, without it.
    Gone,
    FoundAgain,
    /// The memory did not measure lower by enough.
    NotLower,
    StillFails(Failure),
    Broke(Failure),
    EndedEarly {
        steps: Step,
        was_stopped: bool,
    },
    OtherWork(Missing),
    /// The rerun's recording has this gap, in which the problem could lie.
    Unseen(Gap),
    /// It got past the first failure to another, which its own diagnosis does not explain.
    FailedLater(Failure),
    NothingToCompare,
    /// The program fails in a rerun even without the change.
    CannotRerun(Failure),
    /// It is gone, but runs were allowed to write, and the losses do not show that they began alike.
    FilesMayDiffer,
    FileChanged(PathBuf),
    /// It does not go with the patches before it, in the error's own words.
    CannotPatch(String),
}

/// Work of the first run that the rerun did not do.
#[derive(Clone, Debug, PartialEq)]
pub enum Missing {
    /// It took only `taken` of this loop's steps.
    Steps {
        of: Loop,
        taken: u64,
    },
    Activity(Activity),
    /// It never reached the function of this line, where the first run failed.
    Place(Location),
    /// It put nothing in this memory.
    Memory(MemoryId),
}

/// The memory that a finding is about, over the steps that were compared.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Comparison {
    pub measure: Measure,
    pub before: Figures,
    pub after: Figures,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Figures {
    /// Steady growth; 0 where it cannot be told from noise.
    pub bytes_per_step: Bytes,
    pub peak: Bytes,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PastFailure {
    pub steps: Step,
    /// A later failure, of another cause.
    pub then: Option<Failure>,
}

/// Whether a change left every loss as it was, bit for bit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Losses {
    Same,
    Changed,
    /// They differ between runs even without the change.
    Nondeterministic,
    Simulated,
    NoBackwardPass,
    Incomparable,
}

/// Whether a change left the numbers that the program prints as they were, but for rounding.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Printed {
    Same,
    Changed(ChangedLine),
    /// Those that differ do so even without the change.
    Nondeterministic,
}

/// One line of output, without the change and with it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ChangedLine {
    pub before: String,
    pub after: String,
}

/// The change that the rerun had.
#[derive(Clone, Debug, PartialEq)]
pub enum Tried {
    /// The finding's only fix, or the user's patch.
    OwnFix,
    /// One of its two.
    Alone(FixKind),
    /// Another finding's.
    Other(Fix),
    /// Its own patch, and this one for what then kept the same memory.
    Together(Fix),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FixKind {
    Patch,
    Setting,
}

/// A change, known by what it is for.
#[derive(Clone, Debug, PartialEq)]
pub enum Fix {
    ForLine(Location),
    ForMemory(MemoryId),
    UsersPatch,
}

impl Fix {
    pub(super) fn of(finding: &Finding) -> Fix {
        finding.blamed_at().cloned().map_or(Fix::ForMemory(finding.memory), Fix::ForLine)
    }
}

/// What the reruns add to one finding.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Proof {
    pub verification: Option<Verification>,
    /// The change after which it first showed.
    pub uncovered_by: Option<Fix>,
}

/// Why a rerun is made.
#[derive(Clone, Debug, PartialEq)]
pub enum Purpose {
    Try(FixKind, Fix),
    /// To see whether the program repeats itself without the change.
    Control,
}
