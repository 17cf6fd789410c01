use whyoom_knowledge::api;
use whyoom_source::{Edit, Kind, Node, Project, Role};

use super::{Finding, Page};
use crate::Fix;

pub(super) const PAGE: Page = Page {
    id: "cuda-in-dataset",
    summary: "A Dataset or `collate_fn` makes CUDA tensors for a DataLoader with workers or `pin_memory`.",
    why: "A forked worker cannot use CUDA and raises. A spawned one creates a CUDA context and an allocator cache \
          of its own, which the main process neither counts nor can empty. Pinning a CUDA tensor raises too.",
    spared: "A dataset whose loaders have neither workers nor `pin_memory`, or are not among the files that are checked.",
    patch: "Makes the tensor on the CPU and moves the batch in the loop. Where the loop is not in sight, turns \
            workers and pinning off. Unsafe: code between the two places runs on another device, or more slowly.",
    bad: r#"
import torch
from torch.utils.data import DataLoader, Dataset

class Noise(Dataset):
    def __getitem__(self, index):
        return torch.rand(64).cuda(), index

for noise, index in DataLoader(Noise(), num_workers=4):
    print(noise.sum())
"#,
    good: r#"
import torch
from torch.utils.data import DataLoader, Dataset

class Noise(Dataset):
    def __getitem__(self, index):
        return torch.rand(64), index

for noise, index in DataLoader(Noise(), num_workers=4):
    noise = noise.to("cuda", non_blocking=True)
    print(noise.sum())
"#,
};

pub(super) fn find(project: &Project) -> Vec<Finding<'_>> {
    let mut found: Vec<Finding> = Vec::new();
    for loader in project.loaders().into_iter().filter(|loader| !settings(*loader).is_empty()) {
        let parts = loader.argument(0, "dataset").map(Node::dependencies).unwrap_or_default();
        let classes = parts
            .into_iter()
            .filter_map(|node| node.callee()?.definition())
            .filter(|node| node.is(Kind::Class));
        let makers = classes.flat_map(|class| api::SAMPLE_METHODS.iter().map(move |name| class.method(name)));
        for maker in
            makers.flatten().chain(loader.keyword("collate_fn").map(Node::functions).unwrap_or_default())
        {
            let moves: Vec<_> = maker
                .reach()
                .into_iter()
                .flat_map(Node::walk)
                .filter(|node| gpu_of(*node).is_some())
                .collect();
            if let Some(&at) = moves.first().filter(|&&at| found.iter().all(|earlier| earlier.at != at)) {
                let edits = move_in_loop(loader, maker, &moves).unwrap_or_else(|| settings(loader));
                let fix = Some(Fix::unsure(edits));
                found.push(Finding {
                    at,
                    message: format!("this makes a CUDA tensor for the DataLoader of line {}, which has workers or pins memory", loader.line()),
                    label: "CUDA is used here, while a sample is made",
                    advice: "return CPU tensors from the dataset, and move each batch to the GPU in the loop".into(),
                    fix,
                });
            }
        }
    }
    found
}

/// The edits that turn off a loader's workers and pinning; none if it has neither.
fn settings(loader: Node<'_>) -> Vec<Edit> {
    let on = |name, off: &str| {
        loader.keyword(name).filter(|value| value.identities().iter().all(|n| n.text() != off))
    };
    let mut edits = Vec::from_iter(on("num_workers", "0").map(|value| value.replaced("0")));
    edits.extend(on("pin_memory", "False").map(|value| value.replaced("False")));
    if !edits.is_empty() {
        edits.extend(on("persistent_workers", "False").map(|value| value.replaced("False")));
        let needing_workers = ["prefetch_factor", "multiprocessing_context"].map(|name| on(name, "None"));
        edits.extend(needing_workers.into_iter().flatten().map(|value| value.replaced("None")));
    }
    edits
}

/// The expression that sends this call's result to a GPU, if there is one.
fn gpu_of(call: Node<'_>) -> Option<Node<'_>> {
    // A helper that is told the device, or follows its input's, is on the GPU only for some of its callers.
    let follows_input = |device: &Node| {
        let inputs = device.value().filter(|_| device.is(Kind::Attribute)).unwrap_or(*device).identities();
        let is_shared = |it: &Node| {
            !it.is_self()
                && it.parent().is_some_and(|def| def.name() != "__init__" && def.callers().len() > 1)
        };
        inputs.iter().any(|it| it.is(Kind::Param) && is_shared(it))
    };
    let is_gpu = |device: &Node| device.names_gpu() && !follows_input(device);
    match call.name() {
        _ if !call.is(Kind::Call) => None,
        "cuda" => call.receiver().map(|_| call),
        "to" => call.argument(0, "device").filter(is_gpu),
        _ => call.keyword("device").filter(is_gpu),
    }
}

fn move_in_loop<'a>(loader: Node<'a>, maker: Node<'a>, moves: &[Node<'a>]) -> Option<Vec<Edit>> {
    let [result] = maker.results(Kind::Return)[..] else { return None };
    let draws = |loop_node: &Node<'a>| {
        loop_node.value().is_some_and(|source| source.dependencies().contains(&loader))
    };
    let loops: Vec<_> = loader
        .project
        .every(Kind::For)
        .filter(|loop_node| draws(loop_node) && loop_node.value().is_some_and(Node::is_loader))
        .collect();
    if loops.is_empty() || loader.project.loaders().len() > 1 || result.is(Kind::Dict) {
        return None;
    }
    let fields: Vec<_> = if result.is(Kind::Tuple) { result.children().collect() } else { vec![result] };
    let mut edits = Vec::new();
    for call in moves {
        edits.push(match (call.name(), gpu_of(*call)) {
            ("cuda", _) => call.replaced(call.receiver()?.text()),
            (_, device) => device?.replaced("\"cpu\""),
        });
    }
    for loop_node in loops {
        let mut batch = loop_node.child(Role::Target)?;
        if loop_node.value()?.is_call(&["enumerate"]) {
            batch = batch.children().nth(1)?;
        }
        let variables: Vec<_> = if batch.is(Kind::Tuple) { batch.children().collect() } else { vec![batch] };
        if variables.len() != fields.len() || variables.iter().any(|variable| !variable.is(Kind::Name)) {
            return None;
        }
        let moved = variables
            .iter()
            .zip(&fields)
            .filter(|(_, field)| field.dependencies().iter().any(|n| moves.contains(n)));
        let lines: Vec<_> = moved
            .map(|(variable, _)| format!("{0} = {0}.to(\"cuda\", non_blocking=True)", variable.name()))
            .collect();
        if lines.is_empty() {
            return None;
        }
        edits.push(loop_node.child(Role::Body)?.preceded_by(&lines.join("\n"))?);
    }
    Some(edits)
}
