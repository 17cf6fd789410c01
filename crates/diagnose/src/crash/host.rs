//! Errors about the machine's own memory, and kills. They have few figures or none.

use whyoom_evidence::units::{GIB, MIB};
use whyoom_evidence::{Bytes, Enforcer, HostFigures};
use whyoom_knowledge::errors::{Stage, WORKER_NAME};

use super::Possibility::*;
use super::circumstances::{Circumstances, Reached};
use super::{FromMessage, Guesses, Kill, Open, Reading, Victim};

/// The message does not say how much the machine has. As on a card, half of it in one request is a problem
/// whatever else is there, and this is half of an ordinary machine.
const HUGE_REQUEST: Bytes = 8 * GIB;
/// A batch is rarely so large; a whole data set or a pairwise matrix is.
const LARGE_REQUEST: Bytes = 2 * GIB;
/// Linux grants a mapping below this size however full it is, unless the process has too many.
const SMALL_MAPPING: Bytes = 256 * MIB;
/// A process that has imported PyTorch and opened a GPU takes about this much before any work.
const SMALL_PROCESS: Bytes = 2 * GIB;
/// A victim with less than one part in this many of a node's memory did not fill it alone.
const MINOR_VICTIM: Bytes = 4;

/// The system refused a request.
pub(super) fn refused(requested: Option<Bytes>, log: &Circumstances) -> Reading {
    let mut guesses = why_full(log);
    match requested {
        Some(requested @ HUGE_REQUEST..) => {
            return Reading::Certain(FromMessage::HugeRequest { requested, capacity: None, oddity: None });
        }
        Some(requested @ LARGE_REQUEST..) if !guesses.has_lead => guesses.lead_with(LargeRequest(requested)),
        _ => {}
    }
    if log.is_on_windows {
        guesses.all.retain(|&it| it != LowLimit);
        guesses.all.insert(usize::from(guesses.has_lead), SmallPageFile);
    }
    Reading::Open(Open::HostFull { requested }, guesses)
}

pub(super) fn unmapped(requested: Option<Bytes>, is_tensor: bool) -> Reading {
    match requested {
        Some(requested @ ..SMALL_MAPPING) if is_tensor => {
            Reading::Certain(FromMessage::MapCount { requested })
        }
        _ => Reading::Open(Open::Unmapped { requested }, Guesses::led_by([AddressSpace])),
    }
}

pub(super) fn oom_killed(by: Enforcer, figures: &HostFigures, log: &Circumstances) -> Reading {
    let victim = figures.victim.as_ref().map(|process| Victim {
        is_worker: process.name.as_deref() == Some(WORKER_NAME),
        private: process.private,
        shared: process.shared,
    });
    let mut guesses = why_full(log);
    match by {
        Enforcer::Machine | Enforcer::Eviction | Enforcer::Ray => guesses.all.retain(|&it| it != LowLimit),
        _ if !guesses.all.contains(&LowLimit) => guesses.all.push(LowLimit),
        _ => {}
    }
    if by == Enforcer::Ray {
        guesses.all.insert(usize::from(guesses.has_lead), ManyTasks);
    }
    match victim {
        Some(Victim { private, shared, .. }) if shared > private => {
            guesses.all.retain(|&it| it == LowLimit);
            guesses.lead_with(SharedBatches(shared));
        }
        Some(Victim { is_worker: true, .. }) => guesses.lead_with(Workers),
        // The kernel kills the largest process.
        Some(Victim { private: ..SMALL_PROCESS, .. }) if by == Enforcer::Cgroup => {
            guesses.lead_with(LowLimit)
        }
        _ => {}
    }
    if let (Some(largest), Some(victim)) = (&figures.largest, &figures.victim)
        && largest.id != victim.id
        && largest.private > victim.private.saturating_mul(2)
    {
        guesses.all.retain(|&it| it != Workers);
        guesses.lead_with(AnotherProcess { id: largest.id, bytes: largest.private });
    } else if let (Some(largest), None, Some(used)) = (&figures.largest, victim, figures.used)
        && largest.private > used / 2
    {
        guesses.lead_with(LargestProcess(largest.private));
    } else if let (Enforcer::Ray, Some(used), Some(victim)) = (by, figures.used, victim)
        && victim.private < used / MINOR_VICTIM
    {
        guesses.all.retain(|&it| it != ManyTasks);
        guesses.lead_with(OtherWorkers(used - victim.private));
    }
    if by == Enforcer::Eviction && figures.request.is_none_or(|request| figures.used > Some(request)) {
        guesses.all.push(LowRequest);
        if !guesses.has_lead && figures.used.is_some() && figures.request.unwrap_or(0) == 0 {
            guesses.lead_with(LowRequest);
        }
    }
    let HostFigures { used, limit, request, .. } = *figures;
    Reading::Open(Open::OomKilled(Kill { by, used, limit, request, victim }), guesses)
}

/// SIGKILL, from nobody knows whom.
pub(super) fn killed(is_worker: bool, log: &Circumstances) -> Reading {
    let mut guesses = why_full(log);
    // The kernel kills the largest process, which need not be the one that grew.
    if is_worker {
        guesses.all.retain(|&it| it != Workers);
        guesses.all.insert(usize::from(guesses.has_lead), Workers);
    }
    guesses.all.push(NotMemory);
    Reading::Open(if is_worker { Open::WorkerKilled } else { Open::Killed }, guesses)
}

fn why_full(log: &Circumstances) -> Guesses {
    let is_loading = matches!(log.stage, Some(Stage::PlacingModel | Stage::LoadingCheckpoint));
    let mut guesses = match log.reached {
        _ if log.stage == Some(Stage::SavingCheckpoint) => return Guesses::led_by([Saving, HostLeak]),
        _ if log.reruns_script => return Guesses::led_by([ScriptRunsAgain, Workers]),
        _ if matches!(log.stage, Some(Stage::Evaluating | Stage::JoiningPredictions))
            && log.reached != Reached::Unknown =>
        {
            return Guesses::led_by([EvaluationResults, HostLeak, Workers]);
        }
        Reached::ManySteps if log.stage == Some(Stage::Forking) => {
            return Guesses::led_by([HostLeak, LargeParent]);
        }
        _ if log.stage == Some(Stage::Forking) => return Guesses::led_by([LargeParent, HostLeak]),
        Reached::ManySteps => return Guesses::led_by([HostLeak, Workers]),
        _ if log.stage == Some(Stage::LoadingBatch) => Guesses::led_by([Workers, HostLeak, LowLimit]),
        _ if log.stage == Some(Stage::MakingImages) => Guesses::led_by([ModelsOnHost, LowLimit]),
        _ if is_loading && log.has_many_ranks => Guesses::led_by([EachRankLoads, LoadingModel, LowLimit]),
        _ if is_loading && log.has_ranks => Guesses::led_by([LoadingModel, EachRankLoads, LowLimit]),
        _ if is_loading => Guesses::led_by([LoadingModel, LowLimit]),
        _ if log.is_preparing_data => return Guesses::led_by([TooMuchData, LowLimit]),
        Reached::FirstSteps => Guesses::any_of([Workers, TooMuchData, LowLimit]),
        Reached::SomeSteps => Guesses::any_of([HostLeak, Workers, LowLimit]),
        Reached::Unknown if log.has_ranks => Guesses::any_of([EachRankLoads, TooMuchData, HostLeak, Workers]),
        Reached::Unknown => Guesses::any_of([TooMuchData, HostLeak, Workers, LowLimit]),
    };
    if log.is_deepspeed {
        // The launcher does not show whether offload is on.
        guesses.all.insert(1, Offload);
    }
    guesses
}
