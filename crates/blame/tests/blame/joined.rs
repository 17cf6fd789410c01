//! Batches that are collected to be joined and reduced.

use whyoom_blame::{Fault, Question};

use crate::question::{files, path, program};

/// The lines that the patch adds, where `evaluate` ends in these and its batches are tensors of 64 by 1,000.
fn added(end: &str, caller: &str) -> Option<String> {
    let text = format!(
        "import torch, numpy as np\ndef evaluate():\n    outs = []\n    for x in loader:\n        \
         outs.append(model(x))\n    {}\n{caller}\n",
        end.replace('\n', "\n    ")
    );
    let answer = program(&text).culprit(&Question {
        fault: Fault::Retained,
        holder: &path(&files(&text), "evaluate/outs **"),
        types: &["list".into(), "Tensor".into()],
        counts: &[1, 100],
        sizes: &[64, 1000],
        dtype: "float32",
        is_weights: false,
        is_sole: false,
        rivals: &[],
        siblings: &[],
        allocations: &[],
        step_loop: &[],
        stored_at: &[],
    });
    let lines = answer?.patch?.changed_lines();
    Some(lines.iter().filter(|line| line.0).map(|line| line.1.trim()).collect::<Vec<_>>().join("; "))
}

#[test]
fn what_is_taken_of_every_row_is_taken_of_each_batch() {
    for (end, stored, read) in [
        ("return torch.cat(outs).argmax(1)", ".argmax(1)", "return torch.cat(outs)"),
        ("outs = torch.cat(outs).numpy()\nreturn np.argmax(outs, axis=-1)", ".argmax(-1)", "return outs"),
        ("_, best = torch.max(torch.cat(outs), 1)\nreturn best", ".max(1).indices", "best = torch.cat(outs)"),
        (
            "return torch.cat(outs, dim=0).topk(5).indices",
            ".topk(5, -1).indices",
            "return torch.cat(outs, dim=0)",
        ),
        (
            "return torch.cat(outs).argmax(1, keepdim=True)",
            ".argmax(1, keepdim=True)",
            "return torch.cat(outs)",
        ),
        ("return torch.cat(outs)[:, 1]", "[:, 1].clone()", "return torch.cat(outs)"),
    ] {
        assert_eq!(added(end, "print(evaluate())"), Some(format!("outs.append(model(x){stored}); {read}")));
    }
    let in_caller = added("return torch.cat(outs), 0", "scores, _ = evaluate()\nprint(scores.argmax(1))");
    assert_eq!(in_caller.unwrap(), "outs.append(model(x).argmax(1)); print(scores)");
}

#[test]
fn any_other_use_of_the_whole_keeps_it() {
    for end in [
        "return torch.cat(outs).argmax(0)",
        "return torch.cat(outs).argmax()",
        "return torch.cat(outs, dim=1).argmax(1)",
        "return torch.stack(outs).argmax(1)",
        "return torch.cat(outs).topk(500).indices",
        "return torch.cat(outs).topk(5, largest=False).indices",
        "every = torch.cat(outs)\nreturn every.argmax(1), loss(every)",
        "top, best = torch.cat(outs).max(dim=1)\nreturn top, best",
        "return torch.cat(outs)",
    ] {
        assert_eq!(added(end, "save(evaluate())"), None, "{end}");
    }
    assert_eq!(added("return torch.cat(outs)", "print(evaluate().argmax(1))\nschedule(evaluate)"), None);
}

#[test]
fn a_chain_of_work_on_rows_moves_to_each_batch() {
    let moved = added("every = torch.cat(outs).softmax(1)\nreturn every.amax(dim=1).mean()", "evaluate()");
    assert_eq!(moved.unwrap(), "outs.append(model(x).softmax(1).amax(dim=1)); return torch.cat(outs).mean()");
    assert_eq!(added("return torch.cat(outs).norm(p=order, dim=1)", "evaluate()"), None);
}

#[test]
fn what_is_only_added_up_is_kept_as_a_sum() {
    let running = "if len(outs) > 1:; outs[0], outs[-1] = outs[0] + outs[-1], None";
    for (end, read) in [
        ("return torch.stack(outs).mean(0)", "return (outs[0] / len(outs))"),
        ("return sum(outs) / len(outs)", "return sum(outs[:1]) / len(outs)"),
    ] {
        assert_eq!(added(end, "evaluate()"), Some(format!("{running}; {read}")));
    }
    for end in [
        "return torch.stack(outs).std(0)",
        "return torch.stack(outs, 1).mean(0)",
        "return sum(outs), outs[3]",
        "return np.mean(outs, axis=0)",
    ] {
        assert_eq!(added(end, "evaluate()"), None, "{end}");
    }
}

#[test]
fn only_the_rows_that_are_read_are_kept() {
    assert_eq!(
        added("return torch.cat(outs)[:16]", "evaluate()").unwrap(),
        "if sum(map(len, outs)) - len(outs[-1]) >= 16:; outs.pop()"
    );
    assert_eq!(added("return torch.cat(outs)[:16], len(outs)", "evaluate()"), None);
    assert_eq!(
        added("return [out[0] for out in outs]", "evaluate()").unwrap(),
        "outs.append(model(x)[:1].clone())"
    );
    assert_eq!(added("return torch.cat(outs)[:6000]", "evaluate()"), None);
    assert_eq!(added("return [out[-1] for out in outs]", "evaluate()"), None);
}
