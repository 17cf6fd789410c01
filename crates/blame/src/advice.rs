//! What is wrong at the blamed line, and so what to do about it.

use whyoom_rules::rules::Finding;
use whyoom_source::{Edit, Node};

use crate::Spot;

/// Every string is a short piece of the user's code.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Advice {
    // Containers that grow.
    KeepLess {
        container: String,
    },
    /// A comprehension or generator, which has no name.
    CollectLess,
    /// Code that ran takes entries out on this line, but too few.
    RemoveEachEntry {
        container: String,
        line: u32,
    },
    /// The program keeps it to `limit` entries, which is `items` if the source shows the number.
    LowerCapacity {
        container: String,
        limit: String,
        items: Option<u64>,
    },
    /// The `if` on this line is meant to keep it to a length, and takes out only one entry.
    TrimInLoop {
        container: String,
        line: u32,
    },
    NeverRead {
        container: String,
    },
    /// Only a function that the program cannot reach reads it.
    ReaderNeverCalled {
        container: String,
        function: String,
    },
    /// Only such a function empties it.
    EmptierNeverCalled {
        container: String,
        function: String,
    },
    KeepNewest {
        container: String,
        count: String,
    },
    KeepFirst {
        container: String,
        count: String,
    },
    /// Only the first entries and the last are read.
    KeepEnds {
        container: String,
    },
    KeepOneKey {
        container: String,
    },
    /// Only the least, the greatest or the first few in some order are read.
    KeepBest {
        container: String,
    },
    /// Of all its batches joined.
    KeepFirstRows {
        container: String,
        count: i64,
    },
    /// Only the sum or mean of its entries is read.
    KeepSum {
        container: String,
    },
    /// It is read only from this position on, which moves to its end.
    DropEntriesBehind {
        container: String,
        cursor: String,
    },
    PartNeverRead {
        container: String,
        part: String,
    },
    /// Its entries are dicts, of which only these keys are read.
    KeepKeys {
        container: String,
        keys: String,
    },
    ReduceBeforeStoring {
        container: String,
        reduction: String,
    },
    /// Futures keep what this function returns.
    ReturnNothing {
        container: String,
        function: String,
    },
    /// The method `summary` reads it after each epoch.
    ClearEachEpoch {
        container: String,
        summary: String,
    },
    /// Likewise, but there was only one epoch.
    KeepLessInEpoch {
        container: String,
    },
    /// Only `on_epoch_end` empties it, which should be called `hook`.
    RenameEpochHook {
        container: String,
        hook: String,
    },
    ResetMetric {
        metric: String,
    },
    /// A library's object keeps what it is given.
    ResetLibraryObject {
        object: String,
    },
    /// Perhaps nothing is taken out, and then a limit would stop the program for good.
    QueueNotRead {
        queue: String,
    },
    BoundQueue {
        queue: String,
    },
    BoundCache {
        cache: String,
    },
    RemoveFunctionCache {
        function: String,
    },
    UncacheProperty {
        property: String,
    },
    AddOnlyWithGradients {
        container: String,
    },
    UnlinkPrevious {
        variable: String,
    },
    /// Tasks that run this coroutine are started faster than they end.
    CancelTasks {
        function: String,
    },
    /// The variable is only another name for the constant, which is extended through it.
    CopyConstant {
        variable: String,
        constant: String,
    },
    DropFutures {
        container: String,
    },
    DropClosures {
        container: String,
        variable: String,
    },
    /// `argmax` is whether nothing else of the result is read.
    ReduceBeforeConcatenating {
        target: String,
        argmax: bool,
    },
    CopyRecord {
        in_dataset: bool,
    },
    CopyView {
        is_array: bool,
    },
    DropTraceback {
        closes_cycle: bool,
    },
    RestartLoader,
    ReadTeeTogether,
    /// What is concatenated along its first dimension is cut back along another.
    CutFirstDimension {
        target: String,
    },
    RemoveHook,
    ResetMock,
    NewOptimizer,
    CopyKeys,
    DropUncalledClosure {
        function: String,
        variable: String,
    },
    /// Only the code before the steps calls the function, which closes over the variable.
    DropClosureAfterSetUp {
        function: String,
        variable: String,
    },
    KeepDigests {
        container: String,
    },
    Unregister {
        undo: &'static str,
    },
    EndHandlerWithStage {
        is_signal: bool,
    },
    RestoreSignalHandler {
        undo: String,
    },
    UnregisterExitHandler {
        handler: String,
    },
    CloseFigure,
    CollectFigures,
    // Autograd history.
    DetachStored {
        container: String,
    },
    DetachFolded {
        total: String,
    },
    DetachCollected,
    DetachState {
        state: String,
        retains_graph: bool,
    },
    BackwardEachStep {
        total: String,
    },
    UseAutogradGrad,
    // Reference cycles.
    SaveForBackward,
    DetachPacked,
    WeakenHook,
    /// A function has its own frame in this variable.
    DeleteFrame {
        variable: String,
    },
    /// A dict that is its own `__dict__`.
    ItemsAsAttributes,
    DeleteRecursiveFunction {
        function: String,
        outer: String,
    },
    AvoidCapturingSelf {
        value: String,
    },
    WeakenReference {
        reference: String,
    },
    // Values that outlive their use.
    DeleteCheckpoint {
        variable: String,
    },
    ClearCheckpoint {
        attribute: String,
    },
    /// A cached loader that only set-up calls.
    UncacheLoader {
        function: String,
    },
    /// The same, in a loop.
    ClearFunctionCache {
        function: String,
    },
    /// A dict of loaded files that only set-up reads.
    ClearLoadedFiles {
        table: String,
    },
    DeleteCheckpointEntries {
        entries: String,
        keys: Vec<String>,
        needs_size: bool,
    },
    DeleteFinishedStage {
        variables: String,
    },
    /// The same, where a method trained them and left them on its object.
    DeleteFinishedAttributes {
        attributes: String,
        names: Vec<String>,
    },
    /// Its history leads to the weights.
    DetachFinishedLoss {
        loss: String,
    },
    DeleteIntermediate {
        /// As it is written, with its object.
        attribute: String,
        name: String,
    },
    DeleteEntry {
        entry: String,
        key: String,
    },
    DeleteLeftover {
        variable: String,
    },
    /// It is read only at these places, and only while `test` holds.
    DeleteAfterFirstSteps {
        variable: String,
        test: String,
        uses: Vec<Spot>,
        /// The step by which that has been, where the test picks one turn of the step loop by its number, and the variable
        /// can be deleted there.
        only_step: Option<u64>,
    },
    DeleteAfterStep {
        variables: String,
    },
    ClearBeforeReplacing {
        attribute: String,
    },
    // Settings and peaks.
    DisableAutocastCache,
    ScheduleProfiler,
    MoveBatchInLoop,
    EvaluateWithoutGradients,
    /// Gradients are on, but the peak is one layer's, which it would need without them too.
    EvaluateInParts,
    /// Every pair of two sets' rows is made, only to be reduced.
    BroadcastInChunks,
    /// Likewise their distances or products.
    PairsInChunks,
    /// A graph that no backward pass uses makes a peak, outside any loop that evaluates.
    ComputeWithoutGradients,
    EvaluateInBatches {
        size: u64,
        has_gradients: bool,
    },
    /// The same with gradients on, where the patch can only turn those off.
    EvaluateInBatchesByHand {
        size: u64,
    },
}

/// An answer in terms of the tree.
pub(crate) struct Culprit<'a> {
    pub at: Node<'a>,
    pub advice: Advice,
    pub edits: Option<Vec<Edit>>,
}

impl<'a> Culprit<'a> {
    pub fn new(at: Node<'a>, advice: Advice, edits: Option<Vec<Edit>>) -> Self {
        Culprit { at, advice, edits }
    }

    /// The place and the fix of a static rule.
    pub fn of_rule(finding: Finding<'a>, advice: Advice) -> Self {
        Culprit { at: finding.at, advice, edits: finding.fix.map(|fix| fix.edits) }
    }
}
