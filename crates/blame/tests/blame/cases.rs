//! The holders that runs of `tests/cases` give, and the lines that their expectations name.

use whyoom_blame::Fault::{self, Cycle, Graph, Retained, Stale, View};
use whyoom_blame::{Answer, Basis, Executed, HiddenHolder, Program, Question, Symptom};
use whyoom_evidence::{HolderPath, Link, Root, Source};

use crate::case;
use crate::question::{ask, ask_having_seen, describe, files, path, program, stack};

#[rustfmt::skip]
const HOLDERS: &[(&str, Fault, &str, &[&str])] = &[
    ("batch-job-failure-report", Retained, "process/failures ** #1 .__traceback__ >forward/skip", &["skip = ", "areas[name]"]),
    ("click-model-journal", Retained, "main/journal:Journal .rows ** 'user", &[]),
    ("corpus-confidence-scoring", Stale, "main/logits", &["logits = "]),
    ("custom-activation-function", Cycle, "@SoftClipBackward(.result,~) .result", &["result = limit"]),
    ("dataset-keeps-image", Retained, "main/loader .dataset:Questions .questions ** 'image", &["picture = ", "in self.loader"]),
    ("denoiser-step-history", Graph, "train/history ** 'psnr ~ | train/restored", &["restored = "]),
    ("forecaster-average-loss", Graph, "main/loss ~ | main/total", &[]),
    ("handwritten-norm-layer", Graph, "net:KeywordNet .norm:ChannelNorm .running_var ~ | loss", &["self.conv(wave)"]),
    ("language-model-token-accuracy", Retained, "evaluate/evaluator:Evaluator .predictions", &["torch.cat", "= extend(self.pred"]),
    ("lightning-distillation-metric", Retained, "trainer .strategy ._lightning_module:Distiller .agreement:CosineSimilarity .preds **", &["agreement.update"]),
    ("module-chain-scratch", Retained, "?_SingleProcessDataLoaderIter ._dataset:Programs .items ** 'scene", &["item.update"]),
    ("nested-batch-inference", Cycle, "@visit(^visit) ^leaves **", &["\"front\""]),
    ("per-sample-grad-norms", Retained, "run/norms:SampleNorms .layer_inputs * **", &["accuracy = "]),
    ("resume-recommender", Stale, "checkpoint 'model *", &["checkpoint = "]),
    ("running-total-graph", Graph, "validate/total_loss ~", &["batch_loss = "]),
    ("segmentation-eval-workers", Retained, "main/targets **", &["enumerate(loader"]),
    ("sentence-embedding-export", View, "main/vectors **:ndarray", &["self.norm(", "hidden = encoder"]),
    ("stateful-rnn-stream", Graph, "loss ~ | prediction | hidden", &["chunk = "]),
    ("step-based-training-loop", Retained, "main/stream <itertools.cycle ** #0", &["yield images"]),
    ("two-phase-host-ram", Retained, "_worker_loop/dataset:Photos .records ** 'image", &["from_numpy", "= read_photo"]),
];

fn judge(name: &str, text: &str, answer: Option<Answer>) -> String {
    let line = answer.as_ref().expect(name).blame.line;
    let blamed = text.lines().nth(line as usize - 1).unwrap().trim();
    assert!(case(name, "expect.toml").replace('\\', "").contains(blamed), "{name}: {blamed}");
    format!("== {name}\n{}", describe(text, answer))
}

#[test]
fn each_holder_leads_to_the_expected_line() {
    let answers = HOLDERS.iter().map(|&(name, fault, holder, allocated)| {
        let text = case(name, "bad.py");
        judge(name, &text, ask(&text, fault, holder, allocated))
    });
    insta::assert_snapshot!(answers.collect::<String>());
}

#[test]
fn causes_without_a_holder() {
    let mut out = String::new();
    for (name, fault, line) in [
        ("force-matching", HiddenHolder::GradCycle, "coords = torch"),
        ("mixed-precision-saliency", HiddenHolder::AutocastCache, "spectra = "),
    ] {
        let text = case(name, "bad.py");
        let (found, answer) =
            program(&text).hidden_holder(&[stack(&text, &[line])], &stack(&text, &[line])).unwrap();
        assert_eq!(found, fault);
        out += &judge(name, &text, Some(answer));
        let mended = case(name, "good.py");
        assert_eq!(
            program(&mended).hidden_holder(&[stack(&mended, &[line])], &stack(&mended, &[line])),
            None
        );
    }
    for (name, rule) in
        [("cuda-in-dataset", Symptom::CudaInDataset), ("profiled-training-run", Symptom::Profiler)]
    {
        let text = case(name, "bad.py");
        out += &judge(name, &text, program(&text).by_symptom(rule, &[]));
    }
    insta::assert_snapshot!(out);
}

#[test]
fn carried_state_is_not_stale() {
    assert_eq!(ask(&case("stateful-rnn-stream", "bad.py"), Stale, "hidden", &["prediction, hidden"]), None);
}

#[test]
fn futile_attempts_are_those_of_the_step_loop() {
    let text = case("dataset-keeps-image", "bad.py");
    let attempts = program(&text).futile_attempts(&stack(&text, &["in self.loader"]));
    let found: Vec<_> = attempts.iter().map(|attempt| (attempt.spot.line, attempt.code.as_str())).collect();
    assert_eq!(found, [(35, "del sample"), (36, "torch.cuda.empty_cache()")]);
}

#[test]
fn containers_and_calls_are_located() {
    let reviews = program(&case("review-corpus-workers", "bad.py"));
    let holder = path(&files(&case("review-corpus-workers", "bad.py")), "main/reviews .texts *");
    assert_eq!(reviews.created_at(&holder).unwrap().line, 11);
    assert_eq!(reviews.read_at(&holder).unwrap().line, 18);
    let optional = "points = None\nif path:\n    points = read(path)\n";
    assert_eq!(program(optional).created_at(&path(&files(optional), "points *")).unwrap().line, 3);
    assert_eq!(reviews.line(crate::question::FILE, 2), Some("import torch"));
    let renamed =
        program("from torch.profiler import profile as p\nimport cProfile\np()\ncProfile.profile()\n");
    assert_eq!(renamed.calls(&["profiler.profile"]).iter().map(|spot| spot.line).collect::<Vec<_>>(), [3]);
}

#[test]
fn an_evaluation_in_one_batch_is_split_where_rows_are_independent() {
    let text = case("validation-spike", "bad.py");
    let answer = |text: &str| {
        program(text).by_symptom(
            Symptom::LargeBatch { usual: 4, variables: &[] },
            &stack(text, &["self.down(x)", "val_loss = "]),
        )
    };
    let patch = answer(&text).unwrap().patch.unwrap();
    assert!(
        patch.changed_lines()[1]
            .1
            .contains("torch.cat([model(part) for part in val_images.to(device).split(4)])")
    );
    assert_eq!(answer(&text.replace("nn.ReLU()", "nn.BatchNorm2d(16)")).unwrap().patch, None);
}

#[test]
fn only_a_line_that_was_seen_is_observed() {
    let text = "kept = []\nfor x in loader:\n    kept.append(model(x))\nprint(kept)";
    let basis = |stored| ask_having_seen(text, Retained, "kept **", &[], stored).unwrap().basis;
    assert_eq!([basis(&["append"]), basis(&[])], [Basis::Observed, Basis::Inferred]);
}

#[test]
fn the_cells_of_a_notebook_share_their_variables() {
    let cells = [
        ("In[1]", "kept, other = [], []"),
        ("In[2]", "for x in xs:\n    other.append(x)\n    kept.append(x)"),
    ];
    let sources = cells.map(|(name, code)| (name.to_string(), Source::Text(code.into())));
    let root = Root::Global { module: "__main__".into(), file: String::new(), name: "kept".into() };
    let question = Question {
        fault: Retained,
        holder: &HolderPath { root, links: vec![Link::Item] },
        types: &[],
        counts: &[],
        sizes: &[],
        dtype: "float32",
        is_weights: false,
        is_sole: false,
        rivals: &[],
        siblings: &[],
        allocations: &[],
        step_loop: &[],
        stored_at: &[],
    };
    let answer = Program::new(&sources.into(), Executed::default()).culprit(&question).unwrap();
    // A later cell may read the list, so it is not patched away.
    assert_eq!((answer.blame.file.as_str(), answer.blame.line, answer.patch), ("In[2]", 3, None));
}

/// The answer for a holder that is stale while the loop on the line with `steps` runs.
fn stale(text: &str, holder: &str, steps: &str) -> Option<Answer> {
    during(text, Stale, holder, steps)
}

fn during(text: &str, fault: Fault, holder: &str, steps: &str) -> Option<Answer> {
    program(text).culprit(&Question {
        fault,
        holder: &path(&files(text), holder),
        types: &[],
        counts: &[],
        sizes: &[],
        dtype: "float32",
        is_weights: false,
        is_sole: false,
        rivals: &[],
        siblings: &[],
        allocations: &[],
        step_loop: &stack(text, &[steps]),
        stored_at: &[],
    })
}

#[test]
fn a_finished_stage_is_deleted_with_its_optimizer_unless_it_teaches() {
    let stages = |target: &str| {
        format!(
            "first = build()\noptimizer = Adam(first.parameters())\nfor x in warm:\n    first(x).backward()\n    \
             optimizer.step()\nsecond = build()\nfor x in loader:\n    loss(second(x), {target}).backward()"
        )
    };
    let answer = |text: &str| stale(text, "first .weight", "in loader");
    let patch = answer(&stages("x")).unwrap().patch.unwrap();
    assert_eq!(patch.changed_lines(), [(true, "del first, optimizer".into())]);
    assert_eq!(answer(&stages("first(x)")), None);
}

#[test]
fn a_stage_that_a_method_trained_is_deleted_from_its_object_unless_another_reads_it() {
    let patched = |then: &str, target: &str| {
        let text = format!(
            "class Trainer:\n    def warm_up(self):\n        self.first = build()\n        \
             self.adam = Adam(self.first.parameters())\n        for x in warm:\n            self.first(x).backward()\n        \
             {then}\n    def fit(self):\n        for x in loader:\n            loss(second(x), {target}).backward()\n\
             trainer = Trainer()\ntrainer.warm_up()\ntrainer.fit()"
        );
        Some(stale(&text, "trainer .adam .state", "in loader")?.patch?.changed_lines())
    };
    assert_eq!(
        patched("self.first.eval()", "x").unwrap(),
        [(true, "        del self.first, self.adam".into())]
    );
    assert_eq!(patched("pass", "self.first(x)"), None);
    assert_eq!(patched("self.teacher = self.first.eval()", "self.teacher(x)"), None);
}

#[test]
fn a_model_that_only_the_stack_shows_is_evaluated_in_batches() {
    let text = "import torch\nclass Net(torch.nn.Module):\n    def forward(self, x):\n        return self.conv(x)\n\
                model = registry[name]()\nmodel.parameters()\nmodel.eval()\nwith torch.no_grad():\n    out = model(images)";
    let patch = |text: &str| {
        let near = stack(text, &["self.conv", "out = "]);
        program(text).by_symptom(Symptom::LargeBatch { usual: 4, variables: &[] }, &near).unwrap().patch
    };
    assert!(patch(text).unwrap().changed_lines()[1].1.contains("for part in images.split(4)"));
    assert_eq!(patch(&text.replace("self.conv(x)", "self.conv(x - x.mean(0))")), None);
}

#[test]
fn gradients_with_a_graph_are_dropped_unless_a_step_follows() {
    let text = |after: &str| {
        format!(
            "def curvature(net):\n    net.zero_grad()\n    net(x).backward(create_graph=True)\n    \
             return trace([p.grad for p in net.parameters()])\nfor x in loader:\n    print(curvature(net))\n    {after}"
        )
    };
    let patch =
        |text: &str| program(text).hidden_holder(&[stack(text, &["create_graph"])], &[]).unwrap().1.patch;
    let lines = patch(&text("pass")).unwrap().changed_lines();
    assert!(lines.iter().any(|(_, line)| line.trim() == "net.zero_grad(set_to_none=True)"));
    assert_eq!(patch(&text("optimizer.step()")), None);
    assert_eq!(patch(&format!("def update():\n    optimizer.step()\n{}", text("update()"))), None);
}

#[test]
fn a_broadcast_is_chunked_where_no_backward_pass_keeps_it() {
    let patched = |table: &str, line: &str| {
        let text = format!("import torch\na = {table}\nresult = {line}\n");
        let answer = program(&text).by_symptom(Symptom::Peak(&[]), &stack(&text, &["result = "]))?;
        Some(answer.patch.map(|patch| patch.changed_lines().last().unwrap().1.to_string()))
    };
    let distances = "((a[:, None] - a[None]) ** 2).sum(-1)";
    let chunked = "result = torch.cat([((rows - a[None]) ** 2).sum(-1) for rows in a[:, None].chunk(16)])";
    assert_eq!(patched("net.weight.detach()", distances), Some(Some(chunked.into())));
    assert_eq!(patched("net.weight", distances), Some(None));
    let cosines = patched("net.weight.detach()", "torch.cosine_similarity(a[:, None], a[None], dim=-1)");
    assert!(cosines.flatten().unwrap().contains("cosine_similarity(rows, a[None], dim=-1) for rows in"));
    assert_eq!(patched("net(x).numpy()\ntorch.set_grad_enabled(False)", distances), Some(None));
    for other in
        ["(a[:, None] - a[None]).sum(0)", "(a[:, None] - a[None]).softmax(0).sum(-1)", "(a - a).sum(-1)"]
    {
        assert_eq!(patched("net.weight.detach()", other), None, "{other}");
    }
}

#[test]
fn what_the_steps_of_its_own_method_read_is_no_intermediate() {
    let text = "import torch\nclass Solver:\n    def train(self):\n        self.table = torch.ones(8, 8)\n        \
                for x in loader:\n            model(x @ self.table).backward()\n        self.table.fit()\nsolver = Solver()\nsolver.train()\n\
                for x in others:\n    model(x).backward()";
    let is_stale = |steps: &str| stale(text, "solver .table", steps).is_some();
    assert_eq!(["in loader", "self.table.fit()", "in others"].map(is_stale), [false, false, true]);
}

#[test]
fn a_variable_that_only_set_up_reads_is_deleted() {
    let patched = |set_up: &str, step: &str| {
        let text = format!("import torch\nraw = load()\n{set_up}\nfor x in loader:\n    {step}\n");
        Some(during(&text, Fault::Leftover, "raw", "in loader")?.patch?.changed_lines())
    };
    assert_eq!(patched("data = (raw - raw.mean()) / 2", "train(x)").unwrap(), [(true, "del raw".into())]);
    for (set_up, step) in [
        ("data = raw * 2", "train(x, raw)"),
        ("data = raw * 2", "train(x)\nprint(raw.sum())"),
        ("data = raw[:100]", "train(x, data)"),
        ("data = Dataset(raw)", "train(x)"),
        ("data = (raw * it for it in scales)", "train(next(data))"),
        ("def sample():\n    return raw * 2", "train(sample())"),
        ("data = raw * 2", "train(globals()[x])"),
        ("model.load_state_dict(raw, assign=True)", "train(x)"),
        ("pass", "train(x)"),
    ] {
        assert_eq!(patched(set_up, step), None, "{set_up}, {step}");
    }
}

#[test]
fn a_model_in_an_attribute_that_only_runs_before_the_steps_is_deleted() {
    let text = "import torch\nclass Distiller:\n    def __init__(self):\n        self.teacher = build()\n    \
                @torch.no_grad()\n    def label(self, x):\n        return self.teacher(x)\n    def fit(self, data):\n        \
                targets = self.label(data)\n        for x in loader:\n            step(x)\nDistiller().fit(images)\n";
    let patched = |text: &str| {
        let (holder, types) = (
            path(&files(text), "fit/self .teacher .weight"),
            ["Distiller", "Net", "Parameter"].map(String::from),
        );
        let step_loop = stack(text, &["in loader", "fit(images)"]);
        let question = Question {
            fault: Fault::Leftover,
            holder: &holder,
            types: &types,
            counts: &[],
            sizes: &[],
            dtype: "float32",
            is_weights: false,
            is_sole: false,
            rivals: &[],
            siblings: &[],
            allocations: &[],
            step_loop: &step_loop,
            stored_at: &[],
        };
        Some(program(text).culprit(&question)?.patch?.changed_lines())
    };
    assert_eq!(patched(text).unwrap(), [(true, "        del self.teacher".into())]);
    for (old, new) in [
        ("step(x)", "step(self.label(x))"),
        ("step(x)", "step(x)\n        self.label(data)"),
        ("step(x)", "step(self)"),
        ("Distiller().fit(images)", "it = Distiller()\nfor _ in folds:\n    it.fit(images)"),
        ("Distiller().fit(images)", "it = Distiller()\nit.fit(images)\nit.fit(more)"),
        ("Distiller().fit(images)", "it = Distiller()\nit.fit(images)\nit.label(more)"),
        ("Distiller().fit(images)", "it = Distiller()\nit.fit(images)\nsave(it.teacher)"),
        ("class Distiller:", "class Distiller(torch.nn.Module):"),
        ("@torch.no_grad()\n    ", ""),
        ("= build()", "= models.teacher"),
    ] {
        assert_eq!(patched(&text.replace(old, new)), None, "{new}");
    }
}

#[test]
fn data_sets_that_are_added_up_are_still_in_use() {
    let text = "first = load()\nboth = first + second\nfor x in loader(both):\n    train(x)";
    assert_eq!(during(text, Fault::Leftover, "first .tensors #0", "in loader"), None);
}

#[test]
fn a_slice_from_set_up_is_copied() {
    let text = "import numpy as np\ndef first(n):\n    pool = np.ones((9000, 9))\n    return pool[:n]\n\
                data = first(9)\nfor x in loader:\n    train(data[:2])";
    let patch = during(text, Fault::LeftoverView, "data", "in loader").unwrap().patch.unwrap();
    assert_eq!(patch.changed_lines()[1], (true, "    return pool[:n].copy()".into()));
    assert_eq!(
        during(&text.replace("pool[:n]", "pool[:n] * 2"), Fault::LeftoverView, "data", "in loader"),
        None
    );
}
