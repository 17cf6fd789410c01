//! What a log alone can tell. An error is one instant's figures, so it can show where the memory was, but
//! never that it was leaking. Only clear arithmetic, or an error with one meaning, makes a finding. The
//! rest of the log orders the guesses that are left, and rules some out.

mod circumstances;
mod device;
mod host;
mod model;
mod next;
#[cfg(test)]
mod tests;

use circumstances::{Circumstances, Reached};
pub use model::*;
use whyoom_evidence::{Backend, Crash, Expandable, Failure, FailureKind, Indirect, Unrelated};
use whyoom_knowledge::Activity;
use whyoom_knowledge::errors::{Stage, is_torch_load};
use whyoom_knowledge::frameworks::settings;

use crate::{Basis, Blame, CardKind, Diagnosis, Finding, How, Line, Location, MemoryId, Oom, ProcessKind};

/// What a message amounts to.
enum Reading {
    Certain(FromMessage),
    Open(Open, Guesses),
}

/// What the log does not rule out, likeliest first.
struct Guesses {
    all: Vec<Possibility>,
    /// Whether the log itself speaks for the first.
    has_lead: bool,
}

impl Guesses {
    fn led_by<const N: usize>(all: [Possibility; N]) -> Guesses {
        Guesses { all: all.into(), has_lead: true }
    }

    fn any_of<const N: usize>(all: [Possibility; N]) -> Guesses {
        Guesses { all: all.into(), has_lead: false }
    }

    fn lead_with(&mut self, first: Possibility) {
        self.all.retain(|&other| other != first);
        self.all.insert(0, first);
        self.has_lead = true;
    }
}

pub fn explain_crash(crash: &Crash) -> Diagnosis {
    let (failure, log) = (&crash.failure, Circumstances::of(crash));
    let reading = read(failure, &log);
    let (memory, how) = (memory(failure, &reading), how(failure, &reading));
    let asking = failure.traceback.iter().rfind(|(frame, _)| frame.user).map(|(frame, text)| Line {
        at: Location { file: frame.file.clone(), line: frame.line },
        text: text.clone(),
        columns: None,
    });
    let oom = oom(failure, memory, asking.as_ref()).filter(|_| how == How::Oom);
    let (mut findings, mut notes, mut likeliest) = (Vec::new(), Vec::new(), None);
    let summary = match reading {
        Reading::Certain(problem) => {
            findings.push(finding(crash, problem, memory, asking));
            let is_news = problem != FromMessage::LoadedOntoCard && problem != FromMessage::Pinned;
            let is_huge = matches!(problem, FromMessage::HugeRequest { .. });
            let reasons =
                log.costly_operation().into_iter().chain(log.costly_work().filter(|_| memory.is_card()));
            notes.extend(reasons.filter(|_| is_huge).map(Note::Possibility));
            notes.extend(log.seen_stage.filter(|_| is_news && how == How::Oom).map(Note::While));
            Summary::Read { line: failure.line }
        }
        Reading::Open(open, guesses) => {
            likeliest = guesses.all.first().copied().filter(|_| guesses.has_lead);
            notes.extend(guesses.all.into_iter().map(Note::Possibility));
            notes.extend(log.seen_stage.map(Note::While));
            let only_raises =
                |line: &Line| line.text.as_deref().is_some_and(|code| code.starts_with("raise"));
            let asking = asking.filter(|line| how == How::Oom && !only_raises(line));
            notes.extend(asking.map(|line| Note::AskedLast { at: line.at, code: line.text }));
            Summary::Open { memory, open, likeliest }
        }
    };
    notes.extend(remarks(crash, &log));
    notes.extend(next::next(crash, likeliest).into_iter().map(Note::Next));
    Diagnosis {
        summary: crate::Summary::Crash(summary),
        program: crash.log.clone(),
        how: Some(how),
        oom,
        findings,
        notes: notes.into_iter().map(crate::Note::Crash).collect(),
        ..Diagnosis::default()
    }
}

fn read(failure: &Failure, log: &Circumstances) -> Reading {
    use FailureKind as Kind;
    use Possibility::*;
    use Reading::Certain;
    let figures = &failure.figures;
    let reading = match failure.kind {
        Kind::Allocator(backend) => device::read(backend, figures, log),
        Kind::AllocatorInBrief(_) => Reading::Open(Open::CutShort { requested: None }, log.why_full()),
        Kind::AsyncAllocator => Reading::Open(Open::AsyncAllocator, log.why_full()),
        Kind::OtherDevice => Reading::Open(Open::OtherDevice, log.why_full()),
        Kind::Driver(_) if log.stage == Some(Stage::Pinning) => Certain(FromMessage::Pinned),
        Kind::Driver(_) => Reading::Open(Open::NoFigures, log.why_driver_failed()),
        Kind::Indirect(error) => Reading::Open(Open::Indirect(error), log.why_indirect(error)),
        Kind::ImpossibleSize => Reading::Open(Open::ImpossibleSize, log.why_impossible()),
        Kind::KvCache => {
            Certain(FromMessage::KvCache { wanted: figures.tokens_wanted, possible: figures.tokens_possible })
        }
        Kind::NotFreeAtStart => device::taken_before_start(figures)
            .map_or(Reading::Open(Open::NoFigures, Guesses::led_by([OtherProcess])), Certain),
        Kind::WeightsRefused => Certain(FromMessage::WeightsRefused),
        Kind::Host => host::refused(figures.requested, log),
        Kind::Pinned => Certain(FromMessage::Pinned),
        Kind::PageFile => {
            let in_worker = failure.traceback.iter().any(|(frame, _)| frame.function == "spawn_main");
            Certain(FromMessage::PageFile { in_worker })
        }
        Kind::TensorMapping => host::unmapped(figures.requested, true),
        Kind::FileMapping => host::unmapped(figures.requested, false),
        Kind::Descriptors => Reading::Open(Open::Descriptors, Guesses::led_by([KeptBatches])),
        Kind::SharedMemory => Certain(FromMessage::SharedMemory),
        Kind::ObjectStore => Certain(FromMessage::ObjectStore),
        Kind::CudaInWorker => Certain(FromMessage::CudaInWorker),
        Kind::OomKilled(by) => host::oom_killed(by, &failure.host, log),
        Kind::WorkerKilled => host::killed(true, log),
        Kind::Killed => host::killed(false, log),
        Kind::Vanished if log.is_deepspeed => {
            Reading::Open(Open::Vanished, Guesses::any_of([HostFull, Offload, NativeCrash]))
        }
        Kind::Vanished => Reading::Open(Open::Vanished, Guesses::any_of([HostFull, NativeCrash])),
        Kind::BusError => Reading::Open(Open::BusError, Guesses::led_by([SharedMemoryFull, TruncatedFile])),
        Kind::Unfamiliar => Reading::Open(Open::Unfamiliar { line: failure.line }, Guesses::any_of([])),
        Kind::Unrelated(what) => Reading::Open(Open::Unrelated(what), Guesses::any_of([])),
    };
    match &reading {
        Reading::Open(_, guesses) if guesses.all.first() == Some(&Checkpoint) && loads_unmapped(failure) => {
            Certain(FromMessage::LoadedOntoCard)
        }
        _ => reading,
    }
}

/// Whether the user's last line is a whole call of `torch.load` that names no device.
fn loads_unmapped(failure: &Failure) -> bool {
    let line = failure.traceback.iter().rfind(|(frame, _)| frame.user && !is_torch_load(frame));
    let arguments = line.and_then(|(_, code)| code.as_ref()?.split_once("torch.load(")).map(|(_, rest)| rest);
    arguments
        .is_some_and(|rest| rest.contains(')') && !rest.contains("map_location") && !rest.contains("device"))
}

fn how(failure: &Failure, reading: &Reading) -> How {
    use FailureKind::*;
    match failure.kind {
        _ if matches!(reading, Reading::Open(Open::ImpossibleSize, _)) => How::Exception,
        CudaInWorker | Indirect(_) | Descriptors => How::Exception,
        Unrelated(
            self::Unrelated::OnChipMemory
            | self::Unrelated::KernelFault
            | self::Unrelated::NcclCall
            | self::Unrelated::OwnError
            | self::Unrelated::LaterError
            | self::Unrelated::MissingLibrary,
        ) => How::Exception,
        Killed | WorkerKilled | OomKilled(_) | Vanished | BusError | Unrelated(_) => How::Killed,
        _ => How::Oom,
    }
}

/// The request that failed, unless not even its memory is known.
fn oom(failure: &Failure, memory: MemoryId, asking: Option<&Line>) -> Option<Oom> {
    let figures = &failure.figures;
    (!matches!(failure.kind, FailureKind::Unfamiliar | FailureKind::OtherDevice)).then(|| Oom {
        memory,
        rank: failure.rank,
        requested: figures.requested,
        capacity: figures.capacity,
        free: figures.free,
        allocated: figures.allocated,
        reserved: figures.reserved,
        need: None,
        at: asking.map(|line| line.at.clone()),
    })
}

fn finding(crash: &Crash, problem: FromMessage, memory: MemoryId, asking: Option<Line>) -> Finding {
    let mut finding =
        Finding { ranks: crash.ranks.clone(), bytes: problem.bytes(), ..Finding::new(problem, memory) };
    // In all but these cases, the line that asked merely came last.
    let blame = asking.map(|line| Blame { line, basis: Basis::Allocation });
    match problem {
        FromMessage::HugeRequest { .. } | FromMessage::LoadedOntoCard => finding.blame = blame,
        FromMessage::CudaInWorker => {
            let mut activities = crash.failure.traceback.iter().map(|(frame, _)| Activity::of(frame));
            finding.process = ProcessKind::Worker;
            finding.blame = blame.filter(|_| activities.any(|it| it == Some(Activity::WorkerLoop)));
        }
        FromMessage::Fragmentation { backend, expandable: Expandable::Off, .. } => {
            finding.settings = vec![settings::expandable_segments(backend)]
        }
        FromMessage::Fragmentation { backend, expandable: Expandable::Unavailable, .. } => {
            finding.settings = vec![settings::max_split_size(backend)]
        }
        _ => {}
    }
    finding
}

fn memory(failure: &Failure, reading: &Reading) -> MemoryId {
    use FailureKind as Kind;
    let kind = match failure.kind {
        _ if matches!(reading, Reading::Certain(FromMessage::Pinned)) => return MemoryId::Host,
        Kind::Allocator(backend) | Kind::AllocatorInBrief(backend) | Kind::Driver(backend) => match backend {
            Backend::Cuda | Backend::Hip => CardKind::Cuda,
            Backend::Mps => CardKind::Mps,
            Backend::Xpu => CardKind::Xpu,
        },
        Kind::Indirect(Indirect::XpuResources) => CardKind::Xpu,
        Kind::AsyncAllocator
        | Kind::Indirect(_)
        | Kind::KvCache
        | Kind::NotFreeAtStart
        | Kind::WeightsRefused
        | Kind::CudaInWorker => CardKind::Cuda,
        _ => return MemoryId::Host,
    };
    MemoryId::Card(kind, failure.figures.device)
}

/// What else the log says, whatever the cause.
fn remarks(crash: &Crash, log: &Circumstances) -> impl Iterator<Item = Note> {
    let (failure, progress) = (&crash.failure, crash.progress);
    let reached = Note::Reached { progress, fitted: log.reached == Reached::ManySteps };
    let repeated =
        Note::Repeated { errors: crash.errors, ranks: crash.ranks.len() as u64, line: failure.line };
    [
        progress.epoch.or(progress.step).map(|_| reached),
        failure.host.largest.as_ref().and_then(|process| process.name.clone()).map(Note::LargestProcess),
        failure.host.cgroup.clone().map(Note::Cgroup),
        // A kill is one event, however many lines tell of it.
        (crash.errors > 1 && !matches!(failure.kind, FailureKind::OomKilled(_))).then_some(repeated),
    ]
    .into_iter()
    .flatten()
}
