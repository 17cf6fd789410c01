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

impl Frame {
    /// The file of the frame on top of the stack of a library's workspace. Its function is the library's name.
    pub const WORKSPACE: &str = "<workspace>";

    /// Whether it is the frame of a comprehension or a generator expression.
    pub fn is_comprehension(&self) -> bool {
        self.function.ends_with("comp>") || self.function == "<genexpr>"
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

    pub fn is_workspace(&self, stack: StackId) -> bool {
        self.frames(stack).next().is_some_and(|frame| frame.file == Frame::WORKSPACE)
    }

    /// The innermost frame of the user's own code.
    pub fn user_frame(&self, stack: StackId) -> Option<&Frame> {
        self.frames(stack).find(|frame| frame.user)
    }
}
