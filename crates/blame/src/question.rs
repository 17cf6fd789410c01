//! What diagnosis asks, and what it is told.

use std::ops::Range;

use whyoom_evidence::{Frame, HolderPath, Variable};
use whyoom_source::{Kind, Node, Patch};

use crate::Advice;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Retained,
    Graph,
    View,
    Cycle,
    Stale,
    /// Stale, in an attribute from set-up.
    Intermediate,
    /// Stale, in a variable from before the step loop.
    Leftover,
    /// The loss of a training loop that has ended, which is the step loop of the question.
    FinishedLoss,
    /// The model of a training loop that has ended, which only a signal's or an exit's handler leads to.
    FinishedInHandler,
    /// Stale, after the first steps have read it.
    UsedEarly,
    /// One view from before the step loop, of a base that nothing else keeps.
    LeftoverView,
    /// One value, from before the step loop or from a rare step, with a history that stays.
    LeftoverGraph,
}

/// What a run knows about one holder. Every stack has its innermost frame first.
#[derive(Clone, Copy)]
pub struct Question<'a> {
    pub fault: Fault,
    /// The full path to the bytes.
    pub holder: &'a HolderPath,
    /// The type's name at the root and after each link.
    pub types: &'a [String],
    /// Likewise, how many objects.
    pub counts: &'a [u64],
    /// The shape of the largest tensor or array there; it may be empty.
    pub sizes: &'a [i64],
    /// Likewise, its type of element.
    pub dtype: &'a str,
    /// Whether most of its bytes are a model's weights. The path to those of a deep model ends before them.
    pub is_weights: bool,
    /// Whether the run shows that nothing but the path's last reference leads to the data.
    pub is_sole: bool,
    /// Other variables that lead into the same autograd history.
    pub rivals: &'a [HolderPath],
    /// The paths to what else the same holder keeps.
    pub siblings: &'a [HolderPath],
    /// The stacks that made the held blocks, largest first.
    pub allocations: &'a [Vec<Frame>],
    /// The stack that ends in the step loop; it may be empty.
    pub step_loop: &'a [Frame],
    /// The stack that was running when the holder was seen to grow; it may be empty.
    pub stored_at: &'a [Frame],
}

/// What a run has shown without naming a holder.
#[derive(Clone, Copy, Debug)]
pub enum Symptom<'a> {
    CudaInDataset,
    OpenFigures,
    /// The stack drew on a canvas that has not been freed.
    ClosedFigures,
    Profiler,
    EvaluationWithGrad,
    /// One line made a peak, at which the running code had these tensors.
    Peak(&'a [Variable]),
    /// A peak is mostly autograd history, made by the innermost `rare` of the user's frames, which the usual step lacks.
    History {
        rare: usize,
    },
    /// The model was given many more samples at once than the `usual` step gives it.
    LargeBatch {
        usual: u64,
        variables: &'a [Variable],
    },
}

/// A holder that no Python object leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HiddenHolder {
    /// A cycle between a tensor and its own `.grad`.
    GradCycle,
    AutocastCache,
    /// A cycle between an output and the node that a pack hook has saved it in.
    SavedTensorHooks,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Answer {
    pub blame: Spot,
    pub basis: Basis,
    pub advice: Advice,
    pub patch: Option<Patch>,
    /// A rival that is the better holder.
    pub holder: Option<HolderPath>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Basis {
    /// The holder was seen to grow while this line ran.
    Observed,
    /// The source shows one way to the holder, and this line is on it.
    Inferred,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Spot {
    /// A key of the sources.
    pub file: String,
    pub line: u32,
    /// Bytes within that line.
    pub columns: Option<Range<usize>>,
}

impl Spot {
    pub(crate) fn of(node: Node<'_>) -> Spot {
        let span = if node.is(Kind::Def) { node.name_span() } else { node.span() };
        let (file, line) = (node.file(), node.file().line_around(span.start));
        let columns = span.start - line.start..span.end.min(line.end) - line.start;
        Spot { file: file.path.clone(), line: file.line_of(span.start), columns: Some(columns) }
    }
}

/// Something that the step loop does to free memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attempt {
    pub spot: Spot,
    pub code: String,
    pub kind: AttemptKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttemptKind {
    Delete,
    EmptyCache,
    Collect,
}
