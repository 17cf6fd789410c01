//! The arithmetic of a device's out-of-memory message.

use whyoom_evidence::units::{GIB, MIB, size};
use whyoom_evidence::{Backend, Bytes, Figures};

use super::{Reading, certain};
use crate::{Cause, Setting};

/// A context, its libraries and a desktop together can take this much on a healthy machine.
const USUAL_OVERHEAD: Bytes = 2 * GIB;
/// Memory that PyTorch cannot use is the cause from this part of the device. A busy program wastes
/// a tenth with nothing wrong, and getting that back would only put the failure off.
const DECISIVE_SHARE: f64 = 0.2;
/// Stranded cache below this is a few segments, whatever the size of the device.
const LEAST_FRAGMENTATION: Bytes = GIB;
/// One request of this part of the device is a problem whatever else is there.
const HUGE_SHARE: f64 = 0.5;
/// With tensors holding this part, nothing else about the device matters.
const FULL_SHARE: f64 = 0.8;
/// The allocator asks the driver for up to this much more than it was asked for.
const SEGMENT_ROUNDING: Bytes = 20 * MIB;

const CAUSES_OF_FULL: [&str; 3] = [
    "a leak, if it ran for many steps first and a smaller batch only puts the failure off",
    "a spike, if it always fails at the same point: validation, an unusually long batch, loading a checkpoint",
    "a model or batch that is too big, if it fails within the first two steps",
];

/// A message's figures, with what follows from them.
struct Sums<'a> {
    figures: &'a Figures,
    name: &'a str,
    requested: Bytes,
    capacity: Bytes,
    /// Reserved by PyTorch, and in no tensor.
    cached: Option<Bytes>,
    /// In use, and not by PyTorch's allocator in this process.
    outside: Option<Bytes>,
}

pub(super) fn read(backend: Backend, figures: &Figures, name: &str) -> Reading {
    let (Some(requested), Some(capacity)) = (figures.requested, figures.capacity.or(figures.allowed)) else {
        return match (backend, figures.requested) {
            (Backend::Mps, Some(requested)) if figures.allocated.is_none() => huge(
                requested,
                format!("one request of {} is more than {name} allows in one piece", size(requested)),
            ),
            _ => without_figures(name),
        };
    };
    let cached =
        figures.reserved.zip(figures.allocated).map(|(reserved, used)| reserved.saturating_sub(used));
    let outside = (figures.free.zip(figures.reserved))
        .map(|(free, reserved)| capacity.saturating_sub(free).saturating_sub(reserved));
    let sums = Sums { figures, name, requested, capacity, cached, outside };
    (sums.limit().or_else(|| sums.huge()))
        .or_else(|| sums.crowded(backend))
        .or_else(|| sums.fragmented(backend))
        .unwrap_or_else(|| sums.open())
}

pub(super) fn without_figures(name: &str) -> Reading {
    let possibilities = [
        "another process fills the device; `nvidia-smi` lists them, and this is likely if it fails at start-up",
        "the program's own tensors and cache left no room for a library such as cuBLAS, cuDNN or NCCL",
        "every rank or DataLoader worker opens the same device, each with a context of its own",
        "too much host memory is pinned, which is reported in the same words",
    ];
    Reading::Open {
        summary: format!("{name} ran out of memory, and this message does not have the figures to tell why"),
        possibilities: possibilities.map(String::from).into(),
    }
}

pub(super) fn huge(requested: Bytes, summary: String) -> Reading {
    certain(
        Cause::TooBig,
        Some(requested),
        summary,
        "the message cannot tell whether every step asks for this much, or only an unusual one",
        "check the shapes at the line that asks: a whole data set as one batch, attention over a long \
         sequence or an unintended broadcast; then work in smaller pieces",
    )
}

impl Sums<'_> {
    fn share(&self, bytes: Bytes) -> f64 {
        bytes as f64 / self.capacity as f64
    }

    fn is_decisive(&self, bytes: Bytes, least: Bytes) -> bool {
        let room = bytes.saturating_add(self.figures.free.unwrap_or(0));
        bytes >= least && self.share(bytes) >= DECISIVE_SHARE && room >= self.requested
    }

    fn limit(&self) -> Option<Reading> {
        let allowed = self.figures.allowed.filter(|&allowed| allowed < self.capacity)?;
        let held = self.figures.reserved.or(self.figures.allocated)?;
        let over = held.saturating_add(self.requested).saturating_add(SEGMENT_ROUNDING) > allowed;
        let free = self.figures.free.filter(|&free| over && free >= self.requested)?;
        Some(certain(
            Cause::CrowdedOut,
            Some(self.capacity - allowed),
            format!("a limit of {} was set on {}, which has {} free", size(allowed), self.name, size(free)),
            &format!("PyTorch had {} and wanted {} more", size(held), size(self.requested)),
            "raise or remove the limit: `torch.cuda.set_per_process_memory_fraction()`, or \
             `per_process_memory_fraction` in PYTORCH_ALLOC_CONF",
        ))
    }

    fn huge(&self) -> Option<Reading> {
        let (requested, name, capacity) = (size(self.requested), self.name, size(self.capacity));
        let summary = if self.requested > self.capacity {
            format!("one request of {requested} is more than all {capacity} of {name}")
        } else {
            let percent = 100.0 * self.share(self.requested);
            format!("one request of {requested} is {percent:.0}% of the {capacity} of {name}")
        };
        let mut reading =
            (self.share(self.requested) >= HUGE_SHARE).then(|| huge(self.requested, summary))?;
        if let Reading::Certain(finding) = &mut reading {
            finding.details.extend(self.oddity());
        }
        Some(reading)
    }

    /// Figures that seem impossible, and what they mean.
    fn oddity(&self) -> Option<String> {
        if let Some(allocated) = self.figures.allocated.filter(|&allocated| allocated > self.capacity) {
            let allocated = size(allocated);
            return Some(format!(
                "{allocated} was already allocated: the driver had spilled into system memory"
            ));
        }
        let free =
            size(self.figures.free.filter(|&free| free >= self.requested.saturating_add(SEGMENT_ROUNDING))?);
        Some(format!(
            "{free} was free, so the driver refused for another reason: a limit on one allocation, or on \
             Windows too little system memory or page file"
        ))
    }

    fn crowded(&self, backend: Backend) -> Option<Reading> {
        let (figures, name, capacity) = (self.figures, self.name, size(self.capacity));
        let ours = figures.reserved.or(figures.allocated)?;
        // A process named by id is this one if it is the smallest that could hold PyTorch's part.
        let candidates = figures.processes.iter().map(|&(_, bytes)| bytes).filter(|&bytes| bytes >= ours);
        let this_process = figures.this_process.or(candidates.min());
        let native = this_process.map_or(0, |bytes| bytes.saturating_sub(ours));
        let others = self.outside.unwrap_or(0).saturating_sub(native);
        let tensors = format!("PyTorch had {} and wanted {} more", size(ours), size(self.requested));
        // Windows' driver can report that nothing is free after a large request, whoever has the memory.
        let credible = figures.free != Some(0) || this_process.is_some();
        if credible && self.is_decisive(others, USUAL_OVERHEAD) && others >= native {
            let who =
                if this_process.is_some() { "by other processes" } else { "by something other than PyTorch" };
            let named = figures.processes.iter().filter(|&&(_, bytes)| Some(bytes) != this_process);
            let detail = match named.max_by_key(|(_, bytes)| bytes) {
                Some((id, bytes)) => format!("{tensors}; process {id} has {}", size(*bytes)),
                None if this_process.is_some() => tensors,
                None => {
                    format!("{tensors}; the message cannot tell another process from a library in this one")
                }
            };
            let tool = match backend {
                Backend::Hip => "rocm-smi --showpids",
                Backend::Xpu => "xpu-smi ps",
                Backend::Cuda | Backend::Mps => "nvidia-smi",
            };
            return Some(certain(
                Cause::CrowdedOut,
                Some(others),
                format!("{} of the {capacity} of {name} is taken {who}", size(others)),
                &detail,
                &format!(
                    "see who is there with `{tool}`: a notebook or an earlier run still alive, or ranks that all use this device"
                ),
            ));
        }
        let advice = match backend {
            Backend::Mps => {
                "if input shapes vary, a compiled graph is kept for each: pad inputs to a few fixed shapes, and call `torch.mps.empty_cache()` between steps"
            }
            _ => {
                "look for another library on the device in this process, such as TensorFlow, JAX, ONNX Runtime or NCCL, and limit what it takes"
            }
        };
        (self.is_decisive(native, USUAL_OVERHEAD) && native > self.cached.unwrap_or(0)).then(|| {
            let summary = format!(
                "this process has {} of the {capacity} of {name} outside PyTorch's tensors",
                size(native)
            );
            certain(Cause::Native, Some(native), summary, &tensors, advice)
        })
    }

    fn fragmented(&self, backend: Backend) -> Option<Reading> {
        // What CUDA graphs' pools keep free is reported as cache too, and no setting returns it.
        let pooled = self.figures.private_pools.is_some();
        let cached =
            self.cached.filter(|&cached| !pooled && self.is_decisive(cached, LEAST_FRAGMENTATION))?;
        let mut reading = certain(
            Cause::Fragmentation,
            Some(cached),
            format!(
                "{} of {} is reserved and unused, but in pieces too small for {}",
                size(cached),
                self.name,
                size(self.requested)
            ),
            "the message cannot tell whether the program would fit for good with that memory back",
            "let the allocator grow its segments (on Linux); `empty_cache()` cannot help, since PyTorch did that before it gave up",
        );
        if let Reading::Certain(finding) = &mut reading {
            // Every release reads these names, and only recent ones PYTORCH_ALLOC_CONF.
            let name = match backend {
                Backend::Cuda => "PYTORCH_CUDA_ALLOC_CONF",
                Backend::Hip => "PYTORCH_HIP_ALLOC_CONF",
                Backend::Mps | Backend::Xpu => "PYTORCH_ALLOC_CONF",
            };
            finding.settings.push(Setting { name: name.into(), value: "expandable_segments:True".into() });
        }
        Some(reading)
    }

    /// No one figure decides it.
    fn open(&self) -> Reading {
        let Some(allocated) = self.figures.allocated else { return without_figures(self.name) };
        let (name, capacity) = (self.name, size(self.capacity));
        let mut possibilities: Vec<String> = self.oddity().into_iter().collect();
        possibilities.extend(CAUSES_OF_FULL.map(String::from));
        if self.share(allocated.saturating_add(self.requested)) >= FULL_SHARE {
            let summary = format!(
                "{name} is full: tensors hold {} of its {capacity}, and {} more was wanted. A message cannot tell why",
                size(allocated),
                size(self.requested)
            );
            return Reading::Open { summary, possibilities };
        }
        let lacking = self.requested.saturating_sub(self.figures.free.unwrap_or(0));
        if let Some(cached) = self.cached.filter(|&cached| cached >= lacking.max(1)) {
            possibilities.push(format!(
                "fragmentation: {} is reserved and unused; but some always is, and getting it back may only put the failure off",
                size(cached)
            ));
        }
        match (self.outside, self.figures.free) {
            (Some(outside), _) if outside >= lacking.max(1) => possibilities.push(format!(
                "too little room: {} goes to contexts, a desktop or other processes",
                size(outside)
            )),
            (None, Some(free)) => {
                let unknown = self.capacity.saturating_sub(free).saturating_sub(allocated);
                let text = format!(
                    "another process, or the allocator's own pool: {} is not accounted for",
                    size(unknown)
                );
                possibilities.insert(0, text);
            }
            _ => {}
        }
        let summary = format!(
            "tensors hold {} of the {capacity} of {name}, and no one figure explains the failure",
            size(allocated)
        );
        Reading::Open { summary, possibilities }
    }
}
