//! The names of a memory's parts.

use whyoom_diagnose::{Call, CardPart, HostPart, MemoryFigures, ProcessKind, ProcessLine, Role};
use whyoom_evidence::Bytes;

use crate::Names;
use crate::model::{Chart, GrowthPart, MemoryReport, Part, PeakStack, Trial};

pub fn memory(memory: &MemoryFigures, names: &Names) -> MemoryReport {
    let growth = |&(process, part, bytes): &(ProcessKind, HostPart, i64)| GrowthPart {
        process: if process == ProcessKind::Worker { "workers" } else { "main" }.into(),
        name: host_part(part).into(),
        bytes,
    };
    let line = |line: &ProcessLine| match line.kind {
        ProcessKind::Main => ("main".into(), line.points.clone()),
        ProcessKind::Worker => (format!("worker {}", line.pid), line.points.clone()),
    };
    MemoryReport {
        name: memory.id,
        rank: memory.rank,
        pid: memory.pid,
        node: memory.node.as_ref().map(|node| names.node(node)),
        capacity: memory.capacity,
        peak: memory.peak,
        last: memory.last,
        peak_requested: memory.peak_requested,
        peak_reserved: memory.peak_reserved,
        final_reserved: memory.last_reserved,
        peak_parts: parts(&memory.peak_parts, |it| role(*it).into()),
        peak_modules: parts(&memory.peak_modules, |path| names.text(path)),
        card_parts: parts(&memory.card_parts, |it| card_part(*it).into()),
        growth_parts: memory.growth_parts.iter().map(growth).collect(),
        trials: (memory.trials.iter())
            .map(|it| Trial { steps: it.steps.1.saturating_sub(it.steps.0), start: it.start, peak: it.peak })
            .collect(),
        has_known_parts: memory.peak_parts.iter().any(|(role, _)| *role < Role::Other),
        chart: Chart {
            timeline: memory.chart.timeline.clone(),
            by_event: memory.chart.by_event,
            lines: memory.chart.processes.iter().map(line).collect(),
            spikes: memory.chart.spikes.clone(),
            anatomy: super::anatomy::anatomy(&memory.chart.anatomy, names),
            peak_stacks: memory
                .peak_stacks
                .iter()
                .map(|(bytes, calls)| stack(*bytes, calls, names))
                .collect(),
            segments: memory.chart.segments.clone(),
        },
    }
}

fn parts<T>(parts: &[(T, Bytes)], name: impl Fn(&T) -> String) -> Vec<Part> {
    parts.iter().map(|(part, bytes)| Part { name: name(part), bytes: *bytes }).collect()
}

pub fn stack(bytes: Bytes, calls: &[Call], names: &Names) -> PeakStack {
    let frame = |call: &Call| format!("{} {}", names.at(&call.at), call.function);
    PeakStack {
        bytes,
        frames: calls.iter().map(frame).collect(),
        own: calls.iter().find(|call| call.user).map(frame),
    }
}

pub fn role(role: Role) -> &'static str {
    match role {
        Role::Parameters => "parameters",
        Role::Gradients => "gradients",
        Role::Optimizer => "optimizer state",
        Role::OptimizerTemporaries => "optimizer temporaries",
        Role::Buckets => "gradient buckets",
        Role::GatheredParameters => "gathered parameters",
        Role::Activations => "activations",
        Role::Logits => "logits",
        Role::KvCache => "KV cache",
        Role::BackwardTemporaries => "backward temporaries",
        Role::Inputs => "inputs",
        Role::Other => "other",
        Role::Workspaces => "workspaces",
        Role::StartUp => "more at start-up",
        Role::Unattributed => "more at another moment",
    }
}

fn card_part(part: CardPart) -> &'static str {
    match part {
        CardPart::Tensors => "tensors",
        CardPart::ReusableCache => "reusable cache",
        CardPart::StrandedCache => "stranded cache",
        CardPart::PrivatePools => "private pools",
        CardPart::Outside => "context, libraries and other processes",
        CardPart::Context => "context and libraries",
        CardPart::OtherProcesses => "other processes",
    }
}

fn host_part(part: HostPart) -> &'static str {
    match part {
        HostPart::Tensors => "tensors",
        HostPart::CopiedPages => "pages copied from the parent",
        HostPart::Arrays => "NumPy arrays",
        HostPart::Borrowed => "buffers under tensors",
        HostPart::Objects => "Python objects",
        HostPart::GraphNodes => "autograd nodes",
        HostPart::SharedMemory => "shared memory",
        HostPart::MallocFree => "malloc's free space",
        HostPart::NativeHeap => "native heap",
        HostPart::Unexplained => "unexplained",
        HostPart::MappedFiles => "mapped files",
    }
}
