//! Python stacks, stored as a tree so that common callers are kept once.

use serde::{Deserialize, Serialize};

/// A node of a [`Stacks`] tree. The default is the empty stack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct StackId(pub u32);

/// One line of one function.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Frame {
    pub file: String,
    pub line: u32,
    /// The plain name, as in a traceback: `forward`, `<module>`.
    pub function: String,
    /// Whether this is the user's own code rather than a library's.
    pub user: bool,
}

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

impl Frame {
    pub fn activity(&self) -> Option<Activity> {
        if self.user {
            return None;
        }
        let file = self.file.replace('\\', "/");
        let within = |part: &str| file.contains(part);
        Some(match self.function.as_str() {
            "_call_impl" if within("torch/nn/modules/module.py") => Activity::Forward,
            "__call__" if within("torch/_dynamo/eval_frame.py") => Activity::Forward,
            "backward" | "grad" if within("torch/autograd/__init__.py") => Activity::Backward,
            "_use_grad" | "step" | "_init_group" if within("torch/optim/") && !within("lr_scheduler") => {
                Activity::OptimizerStep
            }
            "wrapper" if within("torch/optim/optimizer.py") => Activity::OptimizerStep,
            "__next__" if within("torch/utils/data/dataloader.py") => Activity::NextBatch,
            "__iter__" if within("torch/utils/data/dataloader.py") => Activity::NewPass,
            "_worker_loop" if within("torch/utils/data/_utils/worker.py") => Activity::WorkerLoop,
            "load" if within("torch/serialization.py") => Activity::LoadCheckpoint,
            "load" | "load_file" if within("safetensors/torch.py") => Activity::LoadCheckpoint,
            "__init__" | "_apply" if within("torch/nn/modules/") => Activity::BuildModule,
            _ => return None,
        })
    }
}

/// Every stack of one process.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Stacks {
    pub frames: Vec<Frame>,
    /// `StackId(n)` is `nodes[n - 1]`: its caller, always an earlier node, and an index into `frames`.
    pub nodes: Vec<(StackId, u32)>,
}

impl Stacks {
    /// Adds the stack that is `caller` plus `frames[frame]`. The caller sees to it that it is new.
    pub fn push(&mut self, caller: StackId, frame: u32) -> StackId {
        self.nodes.push((caller, frame));
        StackId(self.nodes.len() as u32)
    }

    /// The frames of a stack from the innermost outwards, each with the stack that ends in it.
    /// A damaged table gives a short stack.
    pub fn walk(&self, mut stack: StackId) -> impl Iterator<Item = (StackId, &Frame)> {
        std::iter::from_fn(move || {
            let here = stack;
            let &(caller, frame) = self.nodes.get((here.0 as usize).checked_sub(1)?)?;
            stack = if caller < here { caller } else { StackId(0) };
            Some((here, self.frames.get(frame as usize)?))
        })
    }

    /// The frames of a stack from the innermost outwards.
    pub fn frames(&self, stack: StackId) -> impl Iterator<Item = &Frame> {
        self.walk(stack).map(|(_, frame)| frame)
    }

    /// The innermost frame of the user's own code.
    pub fn user_frame(&self, stack: StackId) -> Option<&Frame> {
        self.frames(stack).find(|frame| frame.user)
    }

    pub fn is_doing(&self, stack: StackId, activity: Activity) -> bool {
        self.frames(stack).any(|frame| frame.activity() == Some(activity))
    }
}
