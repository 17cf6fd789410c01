//! Patches for peaks, and the look-alikes that must get none.

use whyoom_blame::Symptom;
use whyoom_evidence::{Shape, Variable};

use crate::question::{program, stack};

fn variable(function: &str, name: &str, sizes: &[i64]) -> Variable {
    let shape = Shape { dtype: "float32".into(), sizes: sizes.into() };
    Variable {
        function: function.into(),
        name: name.into(),
        shape,
        model_input: function == "_call_impl",
        requires_grad: None,
    }
}

/// The lines that the patch adds, for a symptom on the stack through these lines.
fn added(text: &str, symptom: Symptom, near: &[&str]) -> Option<Vec<String>> {
    let lines = program(text).by_symptom(symptom, &stack(text, near))?.patch?.changed_lines();
    Some(lines.into_iter().filter(|line| line.0).map(|line| line.1.trim().to_owned()).collect())
}

#[test]
fn all_pairs_are_compared_in_chunks_as_far_as_rows_stay_apart() {
    let patched = |body: &str, sizes: &[i64]| {
        let text = format!(
            "import torch\n@torch.no_grad()\ndef nearest(a, b):\n    {}\n",
            body.replace('\n', "\n    ")
        );
        let variables = [variable("nearest", "a", sizes), variable("nearest", "b", sizes)];
        added(&text, Symptom::Peak(&variables), &["d = "]).map(|lines| lines.join("\n"))
    };
    for (body, expected) in [
        (
            "d = torch.cdist(a, b)\nreturn d.argmin(1)",
            "return torch.cat([torch.cdist(rows, b).argmin(1) for rows in a.chunk(16)])",
        ),
        (
            "d = a @ b.T / 0.1\nbest, at = d.softmax(dim=-1).topk(5)",
            "best, at = map(torch.cat, zip(*[(rows @ b.T / 0.1).softmax(dim=-1).topk(5) for rows in a.chunk(16)]))",
        ),
        (
            "d = torch.cdist(a, b)\nreturn d.square_().div_(-2 * 0.5).exp_().mean()",
            "return torch.cat([torch.cdist(rows, b).square_().div_(-2 * 0.5).exp_().flatten(1).mean(1) for rows in a.chunk(16)]).mean()",
        ),
        (
            "d = a[:, None] - b\nreturn d.pow(2).sum(dim=-1)",
            "return torch.cat([(rows - b).pow(2).sum(dim=-1) for rows in a[:, None].chunk(16)])",
        ),
        (
            "d = a.mm(b.t())\nreturn d.argsort(1, descending=True)[:, 1:6]",
            "return torch.cat([rows.mm(b.t()).argsort(1, descending=True)[:, 1:6].clone() for rows in a.chunk(16)])",
        ),
        (
            "d = (a[:, None] - b).pow(2).sum(2)\nreturn torch.exp(-d / 0.5).mean(1)",
            "return torch.cat([torch.exp(-(rows - b).pow(2).sum(2) / 0.5).mean(1) for rows in a[:, None].chunk(16)])",
        ),
        (
            "d = torch.cdist(a, b).sum(1).mean(-1)",
            "d = torch.cat([torch.cdist(rows, b).sum(1) for rows in a.chunk(16)]).mean(-1)",
        ),
        (
            "d = torch.cdist(a, b).amin(1).topk(10).indices",
            "d = torch.cat([torch.cdist(rows, b).amin(1) for rows in a.chunk(16)]).topk(10).indices",
        ),
        (
            "d = (a[ids.unique()] @ b.t()).argmax(1)",
            "d = torch.cat([(rows @ b.t()).argmax(1) for rows in a[ids.unique()].chunk(16)])",
        ),
        (
            "d = a.mm(b.t()).max(1).values",
            "d = torch.cat([rows.mm(b.t()).max(1).values for rows in a.chunk(16)])",
        ),
    ] {
        assert_eq!(patched(body, &[900, 8]).as_deref(), Some(expected));
    }
    for body in [
        "d = torch.cdist(a, b)\nreturn d.argmin(0)",
        "d = torch.cdist(a, b)\nreturn d.argsort(1)[:, 1:]",
        "d = torch.cdist(a, b)\nreturn d.median()",
        "d = (clip.encode(a) @ b.T).argmax(-1)",
        "d = torch.cdist(a, b)\nreturn d.softmax(0).argmin(1)",
        "d = torch.cdist(a, b)\nd.fill_diagonal_(9)\nreturn d.argmin(1)",
        "d = torch.cdist(a, b)\na = a + 1\nreturn d.argmin(1)",
        "d = torch.cdist(a, b)\nreturn (d - d.mean()).argmin(1)",
        "d = torch.cdist(a, b)\nreturn (d * weights).argmin(1)",
        "d = torch.cdist(a, b)\nreturn [d.argmin(1) for a in others]",
    ] {
        assert_eq!(patched(body, &[900, 8]), None, "{body}");
    }
    let poses = "d = (a[:, None] - b[None]).norm(dim=-1).mean(dim=-1).mean(dim=-1).sum(-1)";
    let each = "(rows - b[None]).norm(dim=-1).mean(dim=-1).mean(dim=-1) for rows in a[:, None].chunk(16)";
    assert_eq!(patched(poses, &[900, 17, 3]), Some(format!("d = torch.cat([{each}]).sum(-1)")));
    let in_batches = |body| patched(body, &[8, 900, 8]);
    for (body, expected) in [
        (
            "d = torch.cdist(a, b).argmin(-1)",
            "torch.cdist(rows, others).argmin(-1) for rows, others in zip(a.chunk(16), b.chunk(16))",
        ),
        (
            "d = (a @ b.transpose(1, 2)).amax(2)",
            "(rows @ others).amax(2) for rows, others in zip(a.chunk(16), b.transpose(1, 2).chunk(16))",
        ),
        (
            "d = torch.linalg.vector_norm(a.unsqueeze(3) - a.unsqueeze(2), dim=1)",
            "torch.linalg.vector_norm(rows - others, dim=1) for rows, others in zip(a.unsqueeze(3).chunk(16), a.unsqueeze(2).chunk(16))",
        ),
    ] {
        assert_eq!(in_batches(body), Some(format!("d = torch.cat([{expected}])")));
    }
    for body in [
        "d = (a @ b.transpose(0, 2)).amax(2)",
        "d = torch.cdist(a, b).amin(0)",
        "d = torch.cdist(a, c).amin(2)",
    ] {
        assert_eq!(in_batches(body), None, "{body}");
    }
}

#[test]
fn several_inputs_are_split_together_if_each_has_the_batch() {
    let text = "import torch\nclass Net(torch.nn.Module):\n    def forward(self, x, mask):\n        return self.conv(x) * mask\n\
                model = Net()\nmodel.eval()\nwith torch.no_grad():\n    out = model(images, mask=masks)";
    let patched = |rows| {
        let variables =
            &[variable("_call_impl", "input 1", &[900, 3]), variable("_call_impl", "mask", &[rows, 3])];
        added(text, Symptom::LargeBatch { usual: 4, variables }, &["self.conv", "out = "])
    };
    let split = "out = torch.cat([model(part_1, mask=part_2) for part_1, part_2 in zip(images.split(4), masks.split(4))])";
    assert_eq!(patched(900).unwrap(), [split]);
    assert_eq!(patched(1), None);
    let variables =
        &[variable("_call_impl", "input 1", &[900, 3]), variable("_call_impl", "mask", &[900, 3])];
    for (old, new) in [
        ("* mask", "@ mask.T"),
        ("* mask", "* mask.mean(0, keepdim=True)"),
        ("images, mask=masks", "**batch"),
        ("    out = ", "    _, out = "),
        ("(images,", "(model(images, masks),"),
    ] {
        let symptom = Symptom::LargeBatch { usual: 4, variables };
        assert_eq!(added(&text.replace(old, new), symptom, &["self.conv", "out = "]), None, "{new}");
    }
}

#[test]
fn a_graph_is_left_unbuilt_only_if_no_backward_pass_can_use_it() {
    let patched = |line: &str| {
        let text = format!(
            "import torch\ndef spread(net, x):\n    return torch.stack([net(x) for _ in range(99)]).std()\n\
             def add(terms, term):\n    terms[0] = term\n\
             for x in loader:\n    loss = net(x).sum()\n    if rare():\n        {line}\n    loss.backward()"
        );
        added(&text, Symptom::History { rare: 2 }, &["torch.stack", line])
    };
    assert_eq!(patched("print(spread(net, x).item())").unwrap()[0], "with torch.no_grad():");
    for line in [
        "loss = loss + spread(net, x)",
        "spread(net, x).backward()",
        "engine.add_loss(spread(net, x))",
        "add(terms, spread(net, x))",
    ] {
        assert_eq!(patched(line), None, "{line}");
    }
}

#[test]
fn a_result_object_is_not_the_one_that_training_backpropagates() {
    let is_patched = |made: &str| {
        let text = format!(
            "import torch\nclass Output:\n    def __init__(self):\n        self.loss = 0\nshared = Output()\n\
             def decode(x):\n    result = {made}\n    result.loss += net(x).sum()\n    return result\n\
             for x in loader:\n    out = decode(x)\n    if rare():\n        print(decode(many).loss.item())\n    \
             out.loss.backward()"
        );
        added(&text, Symptom::History { rare: 2 }, &["+= net", "print("]).is_some()
    };
    assert_eq!(["Output()", "shared"].map(is_patched), [true, false]);
}

#[test]
fn a_constructor_may_keep_a_graph_for_a_backward_pass() {
    for (rest, line) in [
        (
            "self.value = net(many).sum()\n    def apply(self):\n        self.value.backward()",
            "term = Term(losses)",
        ),
        ("self.terms = losses.terms\n        self.terms['prior'] = net(many).sum()", "Term(losses)"),
    ] {
        let text = format!(
            "import torch\nclass Term:\n    def __init__(self, losses):\n        {rest}\n\
             for x in loader:\n    if rare():\n        {line}  # here\n    sum(losses.terms.values()).backward()"
        );
        assert_eq!(added(&text, Symptom::History { rare: 2 }, &["net(many)", "# here"]), None, "{rest}");
    }
}

#[test]
fn chunks_are_offered_where_the_run_saw_no_history() {
    let text = "import torch\ndef nearest(a):\n    return torch.cdist(a, a).argmin(1)";
    let is_patched = |requires_grad| {
        let variables = [Variable { requires_grad, ..variable("nearest", "a", &[900, 8]) }];
        added(text, Symptom::Peak(&variables), &["cdist"]).is_some()
    };
    assert_eq!([Some(false), Some(true), None].map(is_patched), [true, false, false]);
}

#[test]
fn a_slice_of_a_table_of_embeddings_has_two_dimensions() {
    let patched = |layer: &str| {
        let text = format!(
            "import torch\ntable = torch.nn.{layer}\n@torch.no_grad()\ndef nearest(a):\n    \
             d = (a.unsqueeze(1) - table.weight[:-1]).norm(dim=2)\n"
        );
        added(&text, Symptom::Peak(&[variable("nearest", "a", &[96, 8])]), &["d = "])
    };
    let chunked =
        "d = torch.cat([(rows - table.weight[:-1]).norm(dim=2) for rows in a.unsqueeze(1).chunk(16)])";
    assert_eq!(patched("Embedding(900, 8)"), Some(vec![chunked.into()]));
    assert_eq!(patched("Conv1d(1, 96, 8)"), None);
}

#[test]
fn a_size_is_traced_to_a_branch_only_if_that_is_rare_and_replaces_a_usual_value() {
    let line = |usual: &str, test: &str| {
        let text = format!(
            "import random, torch\ndef batch(step, long, gain):\n    {usual}\n    if {test}:\n        length = 80\n        gain = 2\n    \
             rows = length + 1\n    return torch.zeros(rows, 8) * gain\n"
        );
        program(&text).rare_size(&stack(&text, &["zeros"])[0]).map(|spot| spot.line)
    };
    assert_eq!(
        [line("length = 8", "step % 25 == 0"), line("length = 8", "random.random() < 0.1")],
        [Some(5); 2]
    );
    assert_eq!([line("length = 8", "long"), line("pass", "step % 25 == 0")], [None; 2]);
}

#[test]
fn closed_figures_are_collected_unless_the_program_keeps_them() {
    let patched = |rest: &str| {
        let text = format!(
            "import matplotlib.pyplot as plt\nkept = []\nfor x in loader:\n    figure, axes = plt.subplots()\n    \
             figure.savefig(name)\n    plt.close(figure)\n    {rest}\n"
        );
        added(&text, Symptom::ClosedFigures, &["savefig"])
    };
    assert_eq!(patched("kept.append(x)").unwrap(), ["import gc", "gc.collect()"]);
    for rest in [
        "kept.append((x, figure))",
        "kept.append(figure.canvas.buffer_rgba())",
        "import gc; gc.collect()",
        "plt.figure()",
    ] {
        assert_eq!(patched(rest), None, "{rest}");
    }
}

#[test]
fn distances_between_points_in_a_plane_are_totalled_before_they_are_joined() {
    let text = "import torch\n@torch.no_grad()\ndef spread(a):\n    d = (a[:, None] - a[None]).norm(dim=-1).mean()\n";
    let patched = |sizes| added(text, Symptom::Peak(&[variable("spread", "a", sizes)]), &["d = "]).unwrap();
    let with = |each| [format!("d = torch.cat([{each} for rows in a[:, None].chunk(16)]).mean()")];
    assert_eq!(patched(&[900, 2]), with("(rows - a[None]).norm(dim=-1).flatten(1).mean(1)"));
    assert_eq!(patched(&[900, 64]), with("(rows - a[None]).norm(dim=-1)"));
}
