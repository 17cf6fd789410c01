//! What is worth knowing, but is not a problem.

use whyoom_evidence::{Bytes, Device, Gap, Step};
use whyoom_knowledge::frameworks::ipython::Kept;

use crate::causes::leak::Harmless;
use crate::{Finding, Holder, Kill, Location, MemoryId, ProcessKind, crash, snapshot};

#[derive(Clone, Debug, PartialEq)]
pub enum Note {
    /// It grows steadily, but has not grown much.
    SlowGrowth {
        subject: Subject,
        per_step: Bytes,
        /// Whether it is autograd history, which is never wanted.
        is_history: bool,
    },
    /// It grew, and there is a reason not to mind.
    Harmless {
        subject: Subject,
        reason: Harmless,
    },
    /// A container that every step writes to and that does not grow, beside one that does.
    ConstantContainer(Subject),
    /// A checkpoint that the steps never use, kept off the card.
    CheckpointOnHost(Subject),
    /// A variable that only the code before the steps reads, and that is too small a part of the peak for a finding.
    Leftover(Subject),
    /// What set-up made that is most of the peak, and no weights. Whether the steps need it is not known.
    FromSetUp(Subject),
    /// NumPy arrays that one line made and freed a single time, far above the usual level.
    ArraysOnce(Subject),
    /// A workspace of cuDNN's that is most of the peak.
    Workspace(Subject),
    /// The run's highest step, which is above the usual one by too little for a spike.
    HighStep {
        subject: Subject,
        step: Step,
        usual_peak: Bytes,
    },
    /// Gradients and optimizer state of the training loop that ended at this step, which stay through the next.
    TrainingState {
        subject: Subject,
        ended: Step,
    },
    KeptByIpython {
        subject: Subject,
        kept: Kept,
    },
    /// The recording began in the middle of the job.
    Attached,
    /// One of the largest holders that such a recording's last census found.
    Held(Subject),
    StartupPeak {
        device: Device,
        peak: Bytes,
        since: Bytes,
    },
    /// The host's peak came after the last step, and is not of tensors.
    HostRoseAfterSteps {
        peak: Bytes,
        before: Bytes,
    },
    /// `memory` is the kind of memory, with no card's number.
    RankStandsOut {
        rank: u32,
        memory: MemoryId,
        peak: Bytes,
        typical: Bytes,
    },
    Killed(Kill),
    Gap(Gap),
    /// A difference from a real run, in the simulator's own words.
    SimulationRemark(String),
    /// Lines whose results depend on values, which a simulation does not compute.
    ValueLines(Vec<Location>),
    /// A shape that depends on values was guessed here. So much of the peak was then allocated by that function.
    GuessedShape {
        at: Location,
        bytes: Bytes,
    },
    Snapshot(snapshot::Note),
    Crash(crash::Note),
}

/// The memory that a note is about.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Subject {
    pub memory: MemoryId,
    pub process: ProcessKind,
    pub holder: Option<Holder>,
    pub bytes: Bytes,
    pub at: Option<Location>,
}

impl Subject {
    pub(crate) fn of(finding: &Finding) -> Subject {
        Subject {
            memory: finding.memory,
            process: finding.process,
            holder: finding.holder.clone(),
            bytes: finding.bytes.unwrap_or(0),
            at: finding.blamed_at().or(finding.allocated_at.as_ref().map(|line| &line.at)).cloned(),
        }
    }
}

impl Note {
    pub fn subject(&self) -> Option<&Subject> {
        match self {
            Note::SlowGrowth { subject, .. }
            | Note::Harmless { subject, .. }
            | Note::ConstantContainer(subject)
            | Note::CheckpointOnHost(subject)
            | Note::Held(subject)
            | Note::KeptByIpython { subject, .. } => Some(subject),
            _ => None,
        }
    }
}

/// What a gap kept out of sight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hidden {
    /// Growth could have gone unseen in any memory,
    Everything,
    /// or in this one.
    Memory(MemoryId),
    /// Growth would have been seen, if not always its holder.
    Details,
}

impl Hidden {
    pub fn by(gap: &Gap) -> Hidden {
        match gap {
            Gap::UnknownPython | Gap::RecorderFailed | Gap::NotWritten(_) | Gap::DamagedFile(_) => {
                Hidden::Everything
            }
            Gap::NotAttached { .. } => Hidden::Everything,
            Gap::OtherDevice(_) | Gap::CardRefused => Hidden::Everything,
            Gap::TorchNotHooked => Hidden::Memory(MemoryId::Cpu),
            Gap::SharedMemoryNotHooked | Gap::HostNotSeen => Hidden::Memory(MemoryId::Host),
            Gap::CudaNotHooked | Gap::CudaMallocAsync | Gap::Rocm | Gap::CacheSwitchedOff => {
                Hidden::Memory(Device::Cuda(0).into())
            }
            Gap::XpuNotHooked => Hidden::Memory(Device::Xpu(0).into()),
            Gap::CardGrows { device, .. } => Hidden::Memory((*device).into()),
            _ => Hidden::Details,
        }
    }
}
