//! Gives each stack a number, keeping common callers once.

use rustc_hash::FxHashMap;
use whyoom_evidence::{Frame, StackId, Stacks};
use whyoom_knowledge::Activity;
use whyoom_knowledge::objects::libraries::Workspace;

/// Runaway recursion or generated code can make new stacks for ever. Past this many, new ones end at
/// their deepest known caller.
const MOST_STACKS: usize = 200_000;

#[derive(Default)]
pub struct StackTable {
    pub stacks: Stacks,
    frames: FxHashMap<Frame, u32>,
    nodes: FxHashMap<(StackId, u32), StackId>,
    workspaces: FxHashMap<(StackId, Workspace), StackId>,
}

impl StackTable {
    /// The stack that is `caller` and one more frame.
    pub fn extend(&mut self, caller: StackId, frame: &Frame) -> StackId {
        let is_full = self.stacks.nodes.len() >= MOST_STACKS;
        let index = match self.frames.get(frame) {
            Some(&index) => index,
            None if is_full => return caller,
            None => {
                self.stacks.frames.push(frame.clone());
                *self.frames.entry(frame.clone()).or_insert(self.stacks.frames.len() as u32 - 1)
            }
        };
        match self.nodes.get(&(caller, index)) {
            Some(&stack) => stack,
            None if is_full => caller,
            None => *self.nodes.entry((caller, index)).or_insert(self.stacks.push(caller, index)),
        }
    }

    /// The stack of the workspaces that are taken under `caller`, unless the table is full.
    pub fn workspace_of(&mut self, caller: StackId, of: Workspace) -> Option<StackId> {
        if let Some(&known) = self.workspaces.get(&(caller, of)) {
            return Some(known);
        }
        let frame =
            Frame { file: Frame::WORKSPACE.into(), function: of.library().into(), ..Frame::default() };
        let stack = Some(self.extend(caller, &frame)).filter(|&stack| stack != caller)?;
        Some(*self.workspaces.entry((caller, of)).or_insert(stack))
    }

    /// `frames` come outermost first. A forked worker still has its parent's, which are left out.
    pub fn intern<'a>(&mut self, frames: impl IntoIterator<Item = &'a Frame>) -> StackId {
        frames.into_iter().fold(StackId(0), |caller, frame| {
            let starts_worker = Activity::of(frame) == Some(Activity::WorkerLoop);
            self.extend(if starts_worker { StackId(0) } else { caller }, frame)
        })
    }
}
