//! What a test's markers ask of a report.

use whyoom_diagnose::{Cause, Finding, MemoryReport, NoteKind, Report, Verdict};
use whyoom_evidence::units::size;
use whyoom_evidence::{Bytes, Device};

/// A block's report, and what each card held before the block.
pub struct Outcome {
    pub report: Report,
    pub(crate) before: Vec<(Device, Bytes)>,
}

fn is_leak(finding: &Finding) -> bool {
    finding.bytes_per_step.is_some() || matches!(finding.cause, Cause::Cycle | Cause::WorkerCopy)
}

impl Outcome {
    /// The report with only its leaks, if it has any.
    pub fn leaks(&self) -> Option<Report> {
        let findings: Vec<Finding> = self.report.findings.iter().filter(|f| is_leak(f)).cloned().collect();
        (!findings.is_empty()).then(|| Report { findings, ..self.report.clone() })
    }

    /// Why growth could not be judged, if it could not.
    pub fn doubt(&self) -> Option<String> {
        (self.report.verdict == Verdict::Inconclusive).then(|| {
            format!(
                "no_leaks cannot judge this test: {}. Repeat its work in a loop, ten times or so, and call \
                 `whyoom.step()` in that loop if it makes no tensors",
                self.report.summary
            )
        })
    }

    /// Why a peak may have gone unmeasured, if it may.
    pub fn blind_spot(&self) -> Option<String> {
        let mut gaps = self.report.notes.iter().filter(|note| note.kind == NoteKind::Missing);
        let gap = gaps.find(|gap| gap.message.contains("not seen") || gap.message.contains("stopped"))?;
        Some(format!("memory_limit cannot judge this test: {}", gap.message))
    }

    /// A sentence on each device whose tensors rose more than `limit` above where they began.
    pub fn excesses(&self, limit: Bytes) -> Vec<String> {
        let excess = |memory: &MemoryReport| {
            let on_it = self.before.iter().filter(|(device, _)| device.to_string() == memory.name);
            let rise = memory.peak?.saturating_sub(on_it.map(|(_, bytes)| bytes).sum());
            (rise > limit).then(|| {
                let (name, rise, limit, over) = (&memory.name, size(rise), size(limit), size(rise - limit));
                let mut text = format!("{name} peaked at {rise}, which is {over} over the limit of {limit}");
                for (bytes, stack) in memory.chart.peak_stacks.iter().take(MOST_LINES) {
                    let own = stack.iter().find(|frame| !frame.contains("-packages/"));
                    text.extend(own.map(|frame| format!("\n  {:>9}  allocated at {frame}", size(*bytes))));
                }
                text
            })
        };
        self.report.memories.iter().filter(|memory| memory.name != "host").filter_map(excess).collect()
    }
}

/// The stacks of a peak that a failure names.
const MOST_LINES: usize = 3;
