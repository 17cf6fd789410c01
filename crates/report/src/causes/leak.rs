//! `retained`, `graph`, `view` and `cycle`, and tensors that grow with no known holder.

use whyoom_diagnose::causes::leak::{Harmless, Kind, Leak, Limit, Merged, NoHolder, Owner, SharedMemory};
use whyoom_diagnose::thresholds::GRAPH_NODE;
use whyoom_diagnose::{Basis, Holder, MemoryId, Shape};
use whyoom_evidence::units::{count, number, size};
use whyoom_evidence::{HolderPath, Root};
use whyoom_knowledge::frameworks::settings::Buffer;

use super::{Subject, Words};

pub fn words(leak: &Leak, subject: &Subject) -> Words {
    let basis = subject.finding.blame.as_ref().map(|blame| blame.basis);
    Words {
        title: if matches!(leak.kind, Kind::NoHolder(_)) { "growth" } else { "leak" },
        summary: summary(leak, subject),
        owner: match &leak.owner {
            Some(Owner::Instance { class, attribute }) => Some(format!(" (in {class}.{attribute})")),
            _ => None,
        },
        details: details(leak, subject),
        label: subject.label_or(match basis {
            Some(Basis::Observed) => "stored here",
            _ if leak.kind == Kind::NoHolder(NoHolder::Workspaces) => "each new pair takes one here",
            _ => "allocated here; the line that stores it was not found",
        }),
        other_lines: Vec::from_iter(leak.grew_at.clone().map(|line| (line, "seen to fill it here".into()))),
        basis: match basis {
            Some(Basis::Observed) if leak.grew_at.is_some() => {
                Some("observed: the holder grew in a call through the marked decorator")
            }
            Some(Basis::Observed) if leak.kind == Kind::Cycle => {
                Some("observed: a reference of the cycle was made while the marked line ran")
            }
            Some(Basis::Inferred) if leak.grew_at.is_some() => {
                Some("the filling was observed; the line that sets the holder up is inferred from the source")
            }
            Some(Basis::Observed) => Some("observed: the holder grew while the marked line ran"),
            Some(Basis::Inferred) => {
                Some("probably this line: it is inferred from the source, and the store was not seen")
            }
            Some(Basis::Allocation) | None => None,
        },
        advice: match leak.buffer {
            Some(buffer) if subject.finding.patch.is_none() => library_setting(buffer).into(),
            _ => subject.advice_or(advice(leak, subject)),
        },
        no_help: no_help(leak, subject),
        ..Words::default()
    }
}

/// "Never comes back" is only for what was still there at the end, with nothing seen to bound it.
fn summary(leak: &Leak, subject: &Subject) -> String {
    let Some(trend) = subject.finding.growth.filter(|trend| trend.shape == Shape::Growing) else {
        return subject.growth();
    };
    let so_far = format!("{} after {}", size(trend.bytes), count(trend.until, "step"));
    match leak.limit {
        Some(limit) => format!(
            "{} ({so_far}), and will not fit by the time it stops at {}, about {}",
            subject.grows(),
            count(limit.items, "item"),
            size(limit.bytes)
        ),
        None if leak.released_later => format!("{} for as long as its loop runs ({so_far})", subject.grows()),
        None => subject.growth(),
    }
}

pub(super) fn library_setting(buffer: Buffer) -> &'static str {
    match buffer {
        Buffer::TrainerPredictions => {
            "Trainer keeps every batch's logits for `compute_metrics`: reduce them first with \
             `preprocess_logits_for_metrics`, or move them off the card with `eval_accumulation_steps` in its arguments"
        }
        Buffer::LightningPredictions => {
            "Lightning keeps all that `predict_step` returns: pass `return_predictions=False` to `predict`, and write \
             each batch with a `BasePredictionWriter`"
        }
        Buffer::MetricState => {
            "the metric keeps its inputs until its `reset()`: call that after `compute()`; `compute_on_cpu=True` keeps \
             them off the card"
        }
    }
}

fn advice(leak: &Leak, subject: &Subject) -> &'static str {
    match leak.kind {
        _ if subject.finding.holder == Some(Holder::OpenFigures) => {
            "close each figure with `plt.close(figure)` once it is saved"
        }
        Kind::Retained => {
            "keep less in this holder: store a summary, bound its size, or empty it once it has been read"
        }
        Kind::Graph => "keep `.detach()` or `.item()` of this tensor, so that its history can be freed",
        Kind::View => {
            "keep a copy of the slice (`.clone()`, or `.copy()` for an array), not the slice itself"
        }
        Kind::Cycle => "break the cycle, with a weak reference or by clearing one of its links after use",
        Kind::NoHolder(NoHolder::Snapshot) => "run the program under `whyoom run` to find the holder",
        Kind::NoHolder(NoHolder::NoCensus) => "look for where the tensors made on this line are stored",
        Kind::NoHolder(NoHolder::Workspaces) => "make each thread and stream once, and use it again",
        Kind::NoHolder(NoHolder::NativeCode) => "run `whyoom isolate` on the program to narrow it down",
    }
}

fn details(leak: &Leak, subject: &Subject) -> Vec<String> {
    let mut details: Vec<String> = Vec::new();
    if let Kind::NoHolder(why) = leak.kind {
        details.push(no_holder(why).into());
    }
    if let Some(Holder::Path(HolderPath { root: Root::Unnamed { type_name }, .. })) = &subject.finding.holder
    {
        details
            .push(format!("No variable names this {type_name}: a running `for` loop or native code has it."));
    }
    if subject.finding.memory == MemoryId::Pinned {
        let made_by = "as `pin_memory` and `.to(\"cpu\", non_blocking=True)` make";
        details.push(format!("It is host memory that cannot be swapped out, {made_by}."));
    }
    if leak.owner == Some(Owner::Class) {
        details.push("It is an attribute of the class, which all its instances share.".into());
    }
    details.extend(leak.library.as_ref().map(|library| format!("The holder is inside {library}.")));
    if leak.only_nodes {
        details.push(format!(
            "`backward()` frees the saved tensors, but each node stays, at about {}.",
            size(GRAPH_NODE)
        ));
    }
    if leak.loop_unfinished {
        details
            .push("The loop did not reach its end, so it was not seen whether this is released then.".into());
    }
    if leak.no_backward_seen {
        let unused = "No backward pass was seen to use this history.";
        details.push(format!("{unused} If none does, run the loop under `torch.no_grad()`."));
    }
    details.extend(leak.merged.iter().map(|merged| match merged {
        Merged::Holder(holder) => format!("The same line fills `{}`.", subject.holder(holder)),
        Merged::Line { at, per_step } => {
            format!("{} per step of it is made at {}.", size(*per_step), subject.names.at(at))
        }
    }));
    details.extend(leak.shared_memory.iter().flat_map(shared_memory));
    if leak.kind == Kind::NoHolder(NoHolder::Snapshot) {
        details.push("Nor does it say whether the program would have released this later.".into());
    }
    details
}

fn no_holder(why: NoHolder) -> &'static str {
    match why {
        NoHolder::Snapshot => "A snapshot does not say who holds memory.",
        NoHolder::NoCensus => "No census was taken while they were there, so the holder is not known.",
        NoHolder::Workspaces => {
            "PyTorch keeps a workspace for cuBLAS for every pair of a thread and a stream that it has used."
        }
        NoHolder::NativeCode => "No Python object leads to these tensors, so native code keeps them.",
    }
}

fn shared_memory(shared: &SharedMemory) -> Vec<String> {
    let batches =
        "These are workers' batches, which live in shared memory (/dev/shm) for as long as they are kept.";
    let mut details = vec![batches.to_owned()];
    if shared.ran_out {
        details.push("This is why the program ran out of shared memory or of file descriptors.".into());
    }
    details.extend(shared.descriptors.map(|it| {
        let [open, limit, step] = [it.open, it.limit, it.run_out_at].map(number);
        format!("Each also keeps a file descriptor: {open} of {limit} are open, and they run out near step {step}.")
    }));
    details
}

fn no_help(leak: &Leak, subject: &Subject) -> Option<String> {
    let attempts =
        leak.futile.iter().map(|it| format!("{} (line {})", subject.names.code(&it.code), it.spot.line));
    let holder = match leak.kind {
        Kind::Graph => "the history",
        Kind::Cycle => "the cycle",
        _ => "the holder above",
    };
    (!leak.futile.is_empty())
        .then(|| format!("{}: {holder} still refers to them", Vec::from_iter(attempts).join(", ")))
}

/// Why growth is not a leak, to follow "but".
pub fn harmless(reason: Harmless) -> String {
    match reason {
        Harmless::Replaces => "it only takes the place of something else".into(),
        Harmless::Backpropagated => "a backward pass uses it".into(),
        Harmless::Levelled { until } => format!("it stopped growing at step {}", number(until)),
        Harmless::ShortLived | Harmless::Released => "it is released again and again".into(),
        Harmless::LatestResult => "it is only the latest step's result".into(),
        Harmless::Regrown => "it is one tensor, which is replaced only when a larger one is needed".into(),
        Harmless::FollowsParameters => "it will stop once all of the model's parameters are trained".into(),
        Harmless::LargerModel => "each model is larger than the last, which was freed".into(),
        Harmless::Ensemble => "its models were all run in the end, as an ensemble".into(),
        Harmless::ReleasedBefore => "the same line's collection was released before".into(),
        Harmless::FilledBeforeMainLoop => "it was filled once, before the main loop".into(),
        Harmless::UsedOnce => "it was made once, and released when it had been used".into(),
        Harmless::WillStop(Limit { items, bytes, .. }) => {
            format!("it is still filling, and will stop at {}, about {}", count(items, "item"), size(bytes))
        }
    }
}
