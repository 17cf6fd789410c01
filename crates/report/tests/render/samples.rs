//! Reports of each shape.

use whyoom_diagnose::causes::leak::Leak;
use whyoom_diagnose::{CardKind, Diagnosis, MemoryId};
use whyoom_evidence::units::{GIB, KIB, MIB};
use whyoom_evidence::{Bytes, Span, Step, TallStep};
use whyoom_report::describe;
use whyoom_report::model::*;

/// Would end a script element, close a code span, clear a screen and reverse a line.
pub const HOSTILE: &str = "</script><img src=x>```|\u{1b}[2J\u{9b}\u{202e}\r\n";

pub fn at(file: &str, line: u32) -> Location {
    Location { file: file.into(), line }
}

pub fn card(index: u32) -> MemoryId {
    MemoryId::Card(CardKind::Cuda, Some(index))
}

/// A leak on the first card, of which nothing is said yet.
fn blank() -> Finding {
    let findings = vec![whyoom_diagnose::Finding::new(Leak::default(), card(0))];
    describe(&Diagnosis { findings, ..Diagnosis::default() }).findings.remove(0)
}

fn changes(removed: &str, added: &str) -> Vec<ChangedLine> {
    [(false, removed), (true, added)]
        .map(|(is_added, text)| ChangedLine { is_added, text: text.into() })
        .into()
}

fn parts(parts: &[(&str, Bytes)]) -> Vec<Part> {
    parts.iter().map(|&(name, bytes)| Part { name: name.into(), bytes }).collect()
}

fn mark(at: Location, text: &str, label: &str, primary: bool) -> Mark {
    Mark { at, text: text.into(), columns: None, label: label.into(), primary }
}

/// A memory whose floor and peak at each step are given by `levels`.
pub fn memory(name: MemoryId, steps: Step, levels: impl Fn(Step) -> (Bytes, Bytes)) -> MemoryReport {
    let span = |step| {
        let (floor, peak) = levels(step);
        Span { step, epoch: (step / 100) as u32, floor, peak, ..Span::default() }
    };
    let timeline: Vec<Span> = (1..=steps).map(span).collect();
    MemoryReport {
        name,
        peak: timeline.iter().map(|span| span.peak).max(),
        last: Some(levels(steps).0),
        chart: Chart { timeline, ..Chart::default() },
        ..MemoryReport::default()
    }
}

pub fn healthy() -> Report {
    let peak_parts = parts(&[("parameters", 100 * MIB), ("activations", 300 * MIB), ("inputs", 0)]);
    Report {
        verdict: Verdict::Healthy,
        summary: "600 steps of evaluate.py were watched".into(),
        program: "evaluate.py".into(),
        ended: Ended { how: Some(How::Exit), step: Some(600) },
        memories: vec![
            MemoryReport {
                peak_parts,
                has_known_parts: true,
                ..memory(card(0), 600, |_| (100 * MIB, 400 * MIB))
            },
            memory(MemoryId::Cpu, 600, |_| (0, KIB)),
        ],
        ..describe(&Diagnosis::default())
    }
}

pub fn leak() -> Report {
    let made = "        picture = torch.from_numpy(pixels).to(device).float()";
    let finding = Finding {
        cause: Cause::Retained,
        summary: "cuda:0 grows 450 KiB per step and never comes back (264 MiB after 600 steps)".into(),
        bytes: Some(276_480_000),
        bytes_per_step: Some(460_800),
        holder: Some(r#"main(): loader.dataset.questions[*]["image"]"#.into()),
        contents: Some("600 tensors, float32[3, 160, 240]".into()),
        allocated_at: Some(at("evaluate.py", 18)),
        blame: Some(at("evaluate.py", 19)),
        advice: "copy the record before changing it".into(),
        no_help: Some("`del sample` (line 35): the dataset still refers to them".into()),
        patch: Some(
            "--- a/evaluate.py\n+++ b/evaluate.py\n@@ -15,2 +15,2 @@\n     def __getitem__(self, index):\n\
             -        record = self.questions[index]\n+        record = dict(self.questions[index])\n"
                .into(),
        ),
        changes: changes(
            "        record = self.questions[index]",
            "        record = dict(self.questions[index])",
        ),
        full_at_step: Some(2330),
        marks: vec![
            mark(
                at("evaluate.py", 19),
                r#"        record["image"] = picture"#,
                "stored here, in the dataset's own record",
                true,
            ),
            Mark { columns: Some(18..61), ..mark(at("evaluate.py", 18), made, "allocated here", false) },
        ],
        ..blank()
    };
    let growing = memory(card(0), 600, |step| (step * 460_800, step * 460_800 + MIB));
    Report {
        verdict: Verdict::Problem,
        findings: vec![finding],
        memories: vec![MemoryReport { capacity: Some(GIB), ..growing }],
        ..healthy()
    }
}

/// Eight simulated ranks, one of which ran out of memory.
pub fn spike() -> Report {
    let rank = |rank: u32| {
        let levels =
            |step| (GIB, if step % 250 == 0 { 7 * GIB } else { 2 * GIB } + u64::from(rank) * 64 * MIB);
        let mut memory = MemoryReport {
            rank: Some(rank),
            capacity: Some(8 * GIB),
            peak_parts: parts(&[("parameters", GIB), ("activations", 6 * GIB)]),
            has_known_parts: true,
            peak_modules: parts(&["a", "b", "c", "d", "e", "f"].map(|name| (name, GIB))),
            card_parts: parts(&[("tensors", 7 * GIB), ("cache", 300 * MIB)]),
            ..memory(card(rank), 500, levels)
        };
        let tall = |step| TallStep { step, before: GIB, peak: 7 * GIB, after: GIB, ..TallStep::default() };
        memory.chart.spikes = vec![tall(250), tall(500)];
        memory
    };
    let finding = Finding {
        cause: Cause::Spike,
        title: "spike",
        memory: card(2),
        ranks: vec![7, 0, 1, 2, 3, 5],
        summary: "cuda:2 rises 6 GiB within step 500, 6 times the usual step".into(),
        bytes: Some(6 * GIB),
        blame: Some(at("train.py", 120)),
        details: vec![
            "it comes every 250 steps".into(),
            "`x` is float32[9000, 64], not float32[32, 64]".into(),
        ],
        advice: "validate in batches".into(),
        remedies: vec![Remedy { change: "validate under `torch.no_grad()`".into(), saves: Some(4 * GIB) }],
        settings: vec![Setting {
            name: "PYTORCH_ALLOC_CONF".into(),
            value: "expandable_segments:True".into(),
        }],
        verification: Some(Verification {
            result: Outcome::Fixed,
            summary: "the peak fell to 2 GiB".into(),
            steps: None,
            before: None,
            after: None,
            losses: None,
            printed: None,
        }),
        marks: vec![
            mark(at("model.py", 7), "\treturn self.层(x)", "allocated here", false),
            mark(at("train.py", 120), "    scores = model(held_out)", "the whole set at once", true),
            mark(at("train.py", 98), "held_out = load()", "", false),
        ],
        ..blank()
    };
    let oom = Oom {
        memory: card(2),
        rank: Some(2),
        requested: Some(2 * GIB),
        capacity: Some(8 * GIB),
        free: Some(700 * MIB),
        allocated: Some(7 * GIB),
        reserved: None,
        at: Some(at("model.py", 7)),
        ..Oom::default()
    };
    let note = Note {
        kind: NoteKind::Bounded,
        shown: "a buffer stopped growing at 12 MiB (held by replay.items[*])".into(),
        ..Note::default()
    };
    Report {
        verdict: Verdict::Problem,
        summary: "500 steps of train.py were watched".into(),
        program: "train.py".into(),
        ended: Ended { how: Some(How::Oom), step: Some(500) },
        simulated: true,
        memories: (0..8).map(rank).collect(),
        oom: Some(oom),
        findings: vec![finding],
        notes: vec![note],
        ..healthy()
    }
}

pub fn host_growth() -> Report {
    let part =
        |process: &str, name: &str, bytes| GrowthPart { process: process.into(), name: name.into(), bytes };
    let growth_parts = vec![
        part("workers", "copied pages", 3 << 30),
        part("main", "tensors", -(1 << 20)),
        part("main", "Python objects", 5 << 20),
    ];
    let finding = Finding {
        cause: Cause::WorkerCopy,
        title: "workers",
        memory: MemoryId::Host,
        process: Process::Worker,
        summary: "host grows 3 GiB as workers copy the parent's pages".into(),
        contents: Some("2,000,000 strings".into()),
        blame: Some(at("data.py", 12)),
        advice: "keep the records in a NumPy array".into(),
        ..blank()
    };
    let mut report = Report { verdict: Verdict::Problem, findings: vec![finding], ..healthy() };
    let host = memory(MemoryId::Host, 600, |step| (GIB + step * 5 * MIB, GIB + step * 5 * MIB));
    report.memories.push(MemoryReport { growth_parts, ..host });
    report
}

/// A report with [`HOSTILE`] wherever a program's own text can reach.
pub fn hostile() -> Report {
    let text = || HOSTILE.to_owned();
    let mut report = leak();
    report.findings[0] = Finding {
        summary: text(),
        holder: Some(text()),
        contents: Some(text()),
        blame: Some(at(HOSTILE, u32::MAX)),
        details: vec![text()],
        advice: text(),
        no_help: Some(text()),
        path: vec![(text(), text())],
        patch: Some(format!("--- a\n+++ b\n@@ -1 +1 @@\n-{HOSTILE}+{HOSTILE}")),
        changes: changes(HOSTILE, HOSTILE),
        marks: vec![Mark { columns: Some(29..400), ..mark(at(HOSTILE, 1), HOSTILE, HOSTILE, true) }],
        ..blank()
    };
    report.memories[0].peak_parts = parts(&[(HOSTILE, MIB)]);
    report.memories[0].has_known_parts = true;
    report.memories[0].peak_modules = parts(&[(HOSTILE, MIB)]);
    report.memories[0].chart.peak_stacks =
        vec![PeakStack { bytes: MIB, frames: vec![text()], own: Some(text()) }];
    let mut tree = Tree::default();
    tree.add(&[(text(), true)], MIB);
    let instant = Instant { phase: "", at: Some(at(HOSTILE, 1)), parts: parts(&[(HOSTILE, MIB)]), high: MIB };
    report.memories[0].chart.anatomy = Anatomy {
        kinds: vec![text()],
        instants: vec![instant; 2],
        by_line: tree.clone(),
        by_module: tree,
        ..Anatomy::default()
    };
    report.arguments = vec![text()];
    report.memories[0].chart.lines = vec![(text(), vec![(1, 0), (2, 5)])];
    let notes = vec![Note { shown: text(), command: Some(text()), ..Note::default() }];
    report.failure = Some(text());
    Report { summary: text(), program: text(), notes, ..report }
}
