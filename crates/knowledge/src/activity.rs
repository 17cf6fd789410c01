//! Which of PyTorch's own functions show what a program is doing.

use whyoom_evidence::{Frame, StackId, Stacks};

use crate::ownership::has_part;

/// What a frame of PyTorch's own says the program is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    Forward,
    Backward,
    OptimizerStep,
    /// A DataLoader is producing a batch.
    NextBatch,
    /// A DataLoader is starting a pass over its data.
    NewPass,
    /// The main loop of a DataLoader worker.
    WorkerLoop,
    /// `torch.load`, or safetensors' equivalent.
    LoadCheckpoint,
    /// A module is being built or moved.
    BuildModule,
}

/// A function's name, a part of its file's path, and what it does.
const FUNCTIONS: [(&str, &str, Activity); 17] = [
    ("_call_impl", "torch/nn/modules/module.py", Activity::Forward),
    ("__call__", "torch/_dynamo/eval_frame.py", Activity::Forward),
    ("replay", "torch/cuda/graphs.py", Activity::Forward),
    ("backward", "torch/autograd/__init__.py", Activity::Backward),
    ("grad", "torch/autograd/__init__.py", Activity::Backward),
    ("_use_grad", "torch/optim/", Activity::OptimizerStep),
    ("step", "torch/optim/", Activity::OptimizerStep),
    ("_init_group", "torch/optim/", Activity::OptimizerStep),
    ("wrapper", "torch/optim/optimizer.py", Activity::OptimizerStep),
    ("__next__", "torch/utils/data/dataloader.py", Activity::NextBatch),
    ("__iter__", "torch/utils/data/dataloader.py", Activity::NewPass),
    ("_worker_loop", "torch/utils/data/_utils/worker.py", Activity::WorkerLoop),
    ("load", "torch/serialization.py", Activity::LoadCheckpoint),
    ("load", "safetensors/torch.py", Activity::LoadCheckpoint),
    ("load_file", "safetensors/torch.py", Activity::LoadCheckpoint),
    ("__init__", "torch/nn/modules/", Activity::BuildModule),
    ("_apply", "torch/nn/modules/", Activity::BuildModule),
];

impl Activity {
    pub fn of(frame: &Frame) -> Option<Activity> {
        // A scheduler has a `step` too, in the optimizers' folder.
        if frame.user || frame.file.ends_with("lr_scheduler.py") {
            return None;
        }
        let known =
            FUNCTIONS.iter().find(|(name, part, _)| frame.function == *name && has_part(&frame.file, part));
        known.map(|(_, _, activity)| *activity)
    }

    /// Like [`Self::of`], but a model's `forward` may also be called directly, or stand behind a
    /// wrapper that is not torch's.
    pub fn of_call(frame: &Frame) -> Option<Activity> {
        Activity::of(frame).or((frame.function == "forward").then_some(Activity::Forward))
    }

    /// Whether any frame of the stack does this.
    pub fn is_in(self, stacks: &Stacks, stack: StackId) -> bool {
        stacks.frames(stack).any(|frame| Activity::of(frame) == Some(self))
    }
}
