//! The words for what is wrong at a blamed line, and for what to do about it.

use whyoom_blame::Advice::{self, *};

use crate::names::Names;

/// A few words to put under the line.
pub fn label(advice: &Advice) -> &'static str {
    match advice {
        KeepLess { .. } | CollectLess | RemoveEachEntry { .. } | TrimInLoop { .. } => "stored here, and kept",
        LowerCapacity { .. } => "stored here, until the list is full",
        CancelTasks { .. } => "started here, and not finished",
        CopyConstant { .. } => "extended in place here",
        EmptierNeverCalled { .. } | UnlinkPrevious { .. } | DropFutures { .. } | DropClosures { .. } => {
            "stored here, and kept"
        }
        NeverRead { .. } | ReaderNeverCalled { .. } => "stored here, and never read",
        KeepNewest { .. }
        | KeepFirst { .. }
        | KeepFirstRows { .. }
        | KeepSum { .. }
        | KeepBest { .. }
        | KeepOneKey { .. }
        | KeepEnds { .. } => "added here, and never removed",
        PartNeverRead { .. } | KeepKeys { .. } | ReduceBeforeStoring { .. } | ReturnNothing { .. } => {
            "stored here, and kept"
        }
        ClearEachEpoch { .. } | KeepLessInEpoch { .. } | RenameEpochHook { .. } => {
            "added here, and never cleared"
        }
        ResetMetric { .. } => "kept here, and nothing resets it",
        ResetLibraryObject { .. } => "what is passed here is kept",
        BoundQueue { .. } | QueueNotRead { .. } => "queued here",
        BoundCache { .. } => "cached here, and never evicted",
        RemoveFunctionCache { .. } => "this cache keeps every call's arguments and result",
        UncacheProperty { .. } => "cached here, on every object that is read",
        AddOnlyWithGradients { .. } => "added on every forward pass, with or without a backward pass",
        ReduceBeforeConcatenating { .. } => "grows here, by concatenation",
        CopyRecord { in_dataset: true } => "stored here, in the dataset's own record",
        CopyRecord { in_dataset: false } => "stored here, in a record that is kept",
        CopyView { .. } => "a view is stored here, and keeps its whole base",
        DropTraceback { closes_cycle: false } => "the exception is stored here, with its traceback",
        DropTraceback { closes_cycle: true } => {
            "the exception is saved here, and its traceback refers back to this frame"
        }
        RestartLoader => "`cycle` saves every item, to replay it",
        ReadTeeTogether => "`tee` saves every item until its slowest iterator has had it",
        CutFirstDimension { .. } => "grows here, by concatenation",
        DropEntriesBehind { .. } => "added here, and never removed",
        DeleteFrame { .. } => "this makes the function's frame refer to itself",
        RemoveHook => "one more hook is added here each time",
        ResetMock => "a mock keeps the arguments of every call",
        NewOptimizer => "one more group is added here each time",
        CopyKeys => "a view of the keys keeps the whole dict",
        DropUncalledClosure { .. } | DropClosureAfterSetUp { .. } => "loaded here, and never let go",
        KeepDigests { .. } => "added here, and never removed",
        Unregister { .. } => "registered here each time, with all that it refers to",
        RestoreSignalHandler { .. } => "each handler installed here keeps the one before it",
        EndHandlerWithStage { .. } => "registered here, and now the only way to that model",
        UnregisterExitHandler { .. } => "registered here, and kept until the program exits",
        CloseFigure => "pyplot keeps this figure until it is closed",
        CollectFigures => "a closed figure is a reference cycle, and keeps its canvas",
        DetachStored { .. } | DetachCollected => "stored here, with its autograd history",
        DetachFolded { .. } | BackwardEachStep { .. } => "each step's graph is chained on here",
        DetachState { .. } => "carried into the next step here, with its history",
        UseAutogradGrad => "each `.grad` made here refers back to its own tensor",
        SaveForBackward => "the output and its graph node now refer to each other",
        DetachPacked => "an output that is packed here refers to the node that holds it",
        WeakenHook => "this hook closes the cycle",
        ItemsAsAttributes => "this makes the dict refer to itself",
        DeleteRecursiveFunction { .. } => {
            "this function refers to itself, and to everything that it closes over"
        }
        AvoidCapturingSelf { .. } | WeakenReference { .. } => "this reference closes the cycle",
        DeleteCheckpoint { .. }
        | ClearCheckpoint { .. }
        | UncacheLoader { .. }
        | ClearFunctionCache { .. }
        | ClearLoadedFiles { .. }
        | DeleteCheckpointEntries { .. } => "loaded here, and never let go",
        DeleteAfterStep { .. } | ClearBeforeReplacing { .. } => {
            "the last step's value is still bound while this one is made"
        }
        DeleteFinishedStage { .. } | DeleteFinishedAttributes { .. } => {
            "made here, and kept after its stage has ended"
        }
        DetachFinishedLoss { .. } => "kept with its history, which leads to every weight and gradient",
        DeleteAfterFirstSteps { .. } => "made here, and read only in the first steps",
        DeleteIntermediate { .. } => "made here, and read only in this function",
        DeleteLeftover { .. } | DeleteEntry { .. } => "made here, and read only before the loop",
        DisableAutocastCache => "its cast cache is emptied only when this block ends",
        ScheduleProfiler => "with no schedule, it records the whole run",
        MoveBatchInLoop => "CUDA is used here, while a sample is made",
        EvaluateWithoutGradients | ComputeWithoutGradients => "runs with gradients on",
        BroadcastInChunks => "broadcasts every row against every other",
        PairsInChunks => "compares every row with every other at once",
        EvaluateInBatches { .. } | EvaluateInBatchesByHand { .. } | EvaluateInParts => {
            "evaluates everything as one batch"
        }
    }
}

/// What to do, as a sentence without its full stop.
#[rustfmt::skip]
pub fn advice(advice: &Advice, names: &Names) -> String {
    const KEEP_LESS: &str = "reduce each value to what is needed later, write it to disk, or bound the container";
    const DETACH: &str = "with `.detach()`, or `.item()` for a number";
    let code = |text: &str| names.code(text);
    let number = |count: &String| if count.parse::<u64>().is_ok() { count.clone() } else { code(count) };
    let del = |text: &str| names.code(&format!("del {text}"));
    match advice {
        KeepLess { container } => format!("keep less in {}: {KEEP_LESS}", code(container)),
        CollectLess => format!("keep less in this list: {KEEP_LESS}"),
        RemoveEachEntry { container, line } => format!(
            "{} gains more entries than line {line} takes out: remove each one once it is used", code(container)),
        LowerCapacity { container, limit, .. } => format!(
            "{} is still filling, and stops at {} entries: if so many will not fit, lower that or store less in each",
            code(container), code(limit)),
        TrimInLoop { container, line } => format!(
            "line {line} takes one entry out of {} where several were added: make it a `while`; what reads them all \
             then gets only as many as that limit", code(container)),
        CancelTasks { function } => format!(
            "each task that runs {} keeps its variables until it ends: cancel it once it is not needed, or limit how \
             many run at once", code(function)),
        CopyConstant { variable, constant } => format!(
            "{} is the very list {}, so it keeps what every call adds: start from a copy; later calls then no longer \
             see earlier ones' entries", code(variable), code(constant)),
        NeverRead { container } => format!("no code that ran reads {}: stop storing into it, or keep only the newest entry", code(container)),
        EmptierNeverCalled { container, function } => format!(
            "{} would empty {}, and this program never calls it: call it now and then", code(function), code(container)),
        ReaderNeverCalled { container, function } => format!(
            "{} is read only by {}, which this program never calls: keep only the newest entry, unless another \
             program needs them all", code(container), code(function)),
        KeepNewest { container, count } if count == "1" =>
            format!("only the last entry of {} is ever read: drop the older ones", code(container)),
        KeepNewest { container, count } =>
            format!("only the last {} entries of {} are ever read: drop the older ones", number(count), code(container)),
        KeepFirst { container, count } if count == "1" =>
            format!("only the first entry of {} is ever read: drop the others", code(container)),
        KeepFirst { container, count } =>
            format!("only the first {} entries of {} are ever read: drop the others", number(count), code(container)),
        KeepFirstRows { container, count } =>
            format!("only the first {count} rows of what {} collects are ever read: drop the later batches", code(container)),
        KeepSum { container } => format!("the entries of {} are only ever added up: keep a running sum", code(container)),
        KeepEnds { container } =>
            format!("only the first and last entries of {} are ever read: drop those between", code(container)),
        KeepOneKey { container } => format!("only the entry at one end of the keys of {} is ever read: drop the others", code(container)),
        KeepBest { container } =>
            format!("only the best of {} is ever read: choose it as each entry comes, and drop the others", code(container)),
        PartNeverRead { container, part } =>
            format!("each entry of {} keeps {}, which nothing reads from there: leave it out", code(container), code(part)),
        KeepKeys { container, keys } =>
            format!("of each entry of {}, the program reads only {}: leave the rest out", code(container), code(keys)),
        ReduceBeforeStoring { container, reduction } =>
            format!("of each entry of {}, only {} is ever read: store that instead", code(container), code(reduction)),
        ReturnNothing { container, function } => format!(
            "each future in {} keeps what {} returns, which nothing reads: return nothing", code(container), code(function)),
        KeepLessInEpoch { container } => format!(
            "one epoch added all this, so keep less in {}: {KEEP_LESS}. For more epochs, also clear it after each", code(container)),
        ClearEachEpoch { container, .. } => format!(
            "clear {} once the epoch's results have been read; they then no longer count earlier epochs", code(container)),
        DetachFinishedLoss { loss } => format!("keep {} without its history, by `.detach()` or `.item()`", code(loss)),
        DeleteAfterFirstSteps { variable, test, only_step: Some(_), .. } =>
            format!("{} at the end of the block under {}", del(variable), code(test)),
        DeleteAfterFirstSteps { variable, test, .. } =>
            format!("set {} to `None` once {} no longer holds", code(variable), code(test)),
        DeleteIntermediate { attribute, .. } => format!("make it a local variable, or end the function with {}", del(attribute)),
        DeleteLeftover { variable } => format!("{} after its last use, or move that code into a function", del(variable)),
        DeleteEntry { entry, .. } => format!("{} after its last use", del(entry)),
        RenameEpochHook { container, hook } => format!(
            "only `on_epoch_end` empties {}, and Lightning 2 does not call that: name it `{hook}`", code(container)),
        ResetMetric { metric } => format!("reset {} once its result has been read", code(metric)),
        ResetLibraryObject { object } =>
            format!("{} keeps what it is given: reset it regularly, or give it plain numbers", code(object)),
        QueueNotRead { queue } =>
            format!("{} gains an entry or more each step: see whether its reader is stuck or has died, and if it is only \
                     slow, give the queue a `maxsize`", code(queue)),
        BoundQueue { queue } =>
            format!("{} fills faster than it is emptied: give it a `maxsize`, so that the loop waits", code(queue)),
        BoundCache { cache } =>
            format!("{} is a cache with no limit: bound it, or compute the value each time", code(cache)),
        RemoveFunctionCache { function } =>
            format!("remove the cache from {}, or give it a small `maxsize`", code(function)),
        UncacheProperty { property } =>
            format!("make {} a plain `@property`: each object keeps its value for good", code(property)),
        AddOnlyWithGradients { container } => format!(
            "only a backward pass takes entries out of {}: add them only when `torch.is_grad_enabled()`",
            code(container)),
        UnlinkPrevious { variable } => format!(
            "each new {} refers to the one before it, so none is freed: keep only what is needed of the old one",
            code(variable)),
        DropFutures { container } =>
            format!("each future in {} keeps its task's data: drop it once it is done", code(container)),
        DropClosures { container, variable } => format!(
            "each function in {} keeps {}: close over plain numbers instead, or drop the function once it has run",
            code(container), code(variable)),
        ReduceBeforeConcatenating { target, argmax: true } => format!(
            "only the `argmax` of {} is ever read: take it for each batch, before keeping the result", code(target)),
        ReduceBeforeConcatenating { target, argmax: false } => format!(
            "reduce each batch to what is needed, collect those in a list and build {} once, after the loop",
            code(target)),
        CopyRecord { .. } => "copy the record before changing it".into(),
        CopyView { is_array } => format!(
            "store a copy of the slice, with `{}`, or write it into one result allocated before the loop",
            if *is_array { ".copy()" } else { ".clone()" }),
        DropTraceback { .. } =>
            "store the message or `traceback.format_exc()`: an exception keeps every frame that it passed through"
                .into(),
        RestartLoader => "start the loader again for each pass, instead of using `itertools.cycle`".into(),
        ReadTeeTogether =>
            "one of its iterators falls ever further behind: advance them together, or give each a source of its own".into(),
        CutFirstDimension { target } => format!(
            "{} grows along its first dimension, but is cut back along another: slice the first, as in `[-n:]`", code(target)),
        DropEntriesBehind { container, cursor } =>
            format!("no entry of {} before {} is read again: drop those", code(container), code(cursor)),
        DeleteFrame { variable } => format!("{} before the function returns", del(variable)),
        RemoveHook =>
            "register the hook once, before the loop, or keep its handle and call `.remove()` after the pass".into(),
        ResetMock => "use a plain wrapper, or call `reset_mock()` once its record has been read".into(),
        NewOptimizer => "make a new optimizer for new parameters: this one keeps all the old ones, with their state".into(),
        CopyKeys => "keep a copy of the keys".into(),
        DropClosureAfterSetUp { function, variable } =>
            format!("{} keeps {}, and no step calls it: let go of the function once set-up is done", code(function), code(variable)),
        DropUncalledClosure { function, variable } =>
            format!("{} keeps {}, and this program never calls it: compute what it needs now, or load that when it is called", code(function), code(variable)),
        KeepDigests { container } => format!("{} is only asked what it has: keep a digest of each entry", code(container)),
        Unregister { undo } => format!("undo this with {} once the work is done, or register something that does not refer to the object", code(undo)),
        RestoreSignalHandler { undo } => format!("put the earlier handler back with {} once the work is done", code(undo)),
        EndHandlerWithStage { is_signal: true } => "put the earlier handler back with `signal.signal` when the stage ends".into(),
        EndHandlerWithStage { is_signal: false } => "when the stage ends, call the handler and take it off with `atexit.unregister`".into(),
        UnregisterExitHandler { handler } =>
            format!("call {} once the object is done with", code(&format!("atexit.unregister({handler})"))),
        CloseFigure => "call `plt.close(figure)` once it is saved; only the garbage collector then frees it".into(),
        CollectFigures => "call `gc.collect()` once the figures are closed, or draw into the same figure each time".into(),
        DetachStored { container } => format!("detach what is stored in {}, {DETACH}", code(container)),
        DetachFolded { total } => format!("detach what is folded into {}, {DETACH}", code(total)),
        DetachCollected => "detach each value that this collects, or compute them under `torch.no_grad()`".into(),
        DetachState { state, retains_graph } => format!(
            "detach {} between steps{}", code(state), if *retains_graph { ", and drop `retain_graph=True`" } else { "" }),
        BackwardEachStep { total } => format!(
            "{} keeps every step's activations until its own backward pass: call `backward()` on each step's loss, \
             which adds up the same gradients", code(total)),
        UseAutogradGrad =>
            "get the gradient from `torch.autograd.grad(…, create_graph=True)`, or set `.grad = None` after use".into(),
        SaveForBackward => "store tensors with `ctx.save_for_backward`, and read them from `ctx.saved_tensors`".into(),
        DetachPacked => "have the pack hook return `.detach()` of its tensor, never the tensor itself".into(),
        ItemsAsAttributes => "give the class a `__getattr__` and a `__setattr__` that use its items instead, or use \
                              `types.SimpleNamespace`".into(),
        WeakenHook => "the hook refers to the object that holds it: remove it with its handle, or refer to the \
                       object through `weakref`".into(),
        DeleteRecursiveFunction { function, outer } => format!(
            "{} after its last call, or move it out of {} and pass it what it needs", del(function), code(outer)),
        AvoidCapturingSelf { value } => format!(
            "{} refers back to `self`: call the method directly, or hold `self` through `weakref`", code(value)),
        WeakenReference { reference } => format!(
            "make {} a weak reference (`weakref.proxy`), or clear it when the object is done with", code(reference)),
        DeleteCheckpoint { variable } => format!(
            "{} once the state is restored; `map_location=\"cpu\"` also keeps it off the card", del(variable)),
        ClearCheckpoint { attribute } => format!("set {} to `None` once the state is restored", code(attribute)),
        UncacheLoader { function } => format!("remove the cache from {}: only set-up calls it", code(function)),
        ClearFunctionCache { function } =>
            format!("call {} once set-up is over: the steps never ask for it", code(&format!("{function}.cache_clear()"))),
        ClearLoadedFiles { table } => format!("empty {} once set-up is over: the steps never read it", code(table)),
        DeleteCheckpointEntries { entries, needs_size: true, .. } =>
            format!("the steps need only a size from {}: note that once, and let the rest go", code(entries)),
        DeleteCheckpointEntries { entries, .. } =>
            format!("{} once the state is restored: the steps read only the other entries", del(entries)),
        DeleteFinishedStage { variables } | DeleteFinishedAttributes { attributes: variables, .. } => format!("{} before the next stage starts", del(variables)),
        DeleteAfterStep { variables } =>
            format!("{} once the step has finished with it, or move the step into a function", del(variables)),
        ClearBeforeReplacing { attribute } => format!("set {} to `None` before making its next value", code(attribute)),
        DisableAutocastCache => "pass `cache_enabled=False`, or enter autocast inside the loop, once per step".into(),
        ScheduleProfiler => "give the profiler a `schedule` of a few steps, or profile a short run".into(),
        MoveBatchInLoop => "return CPU tensors from the dataset, and move each batch to the GPU in the loop".into(),
        EvaluateWithoutGradients => "evaluate under `torch.no_grad()`; `.eval()` alone does not turn autograd off".into(),
        EvaluateInParts => "do this on smaller batches or crops, under `torch.no_grad()`: one layer's results are most of the peak".into(),
        BroadcastInChunks => "reduce a few rows at a time, or use `torch.cdist` or a matrix product".into(),
        PairsInChunks => "compare a few rows at a time, and keep only what each is reduced to".into(),
        ComputeWithoutGradients => "do this under `torch.no_grad()`: no backward pass uses its graph".into(),
        EvaluateInBatches { size, has_gradients: false } =>
            format!("do this in batches of about {size}, as the usual step does"),
        EvaluateInBatchesByHand { size } => format!(
            "do this under `torch.no_grad()`, in batches of about {size}. The patch does only the first, which may not be \
             enough: the source does not show that smaller batches give the same result"
        ),
        EvaluateInBatches { size, has_gradients: true } =>
            format!("do this under `torch.no_grad()`, in batches of about {size}"),
    }
}
