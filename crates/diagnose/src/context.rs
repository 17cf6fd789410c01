//! One process under diagnosis, with the means to point into its source.

use std::collections::HashMap;

use whyoom_blame::{Answer, Program, Spot};
use whyoom_evidence::{
    Bytes, Census, Device, Frame, Memory, Moment, Occasion, Phase, PhaseKind, Process, Run, Site, StackId,
    Step,
};
use whyoom_knowledge::{Activity, ownership};

use crate::{Basis, Blame, Finding, Line, Location, MemoryId, Note, Problem, ProcessKind, When};

pub struct Context<'a> {
    pub run: &'a Run,
    pub process: &'a Process,
    pub program: &'a Program,
    /// Those that belong to the steps rather than to start-up, oldest first.
    pub censuses: Vec<&'a Census>,
    sites: HashMap<(Device, StackId), &'a Site>,
}

/// What the causes have found so far.
#[derive(Default)]
pub struct Results {
    pub findings: Vec<Finding>,
    pub notes: Vec<Note>,
}

impl<'a> Context<'a> {
    pub fn new(run: &'a Run, process: &'a Process, program: &'a Program) -> Self {
        let censuses =
            process.censuses.iter().filter(|census| census.numbering == process.numbering).collect();
        let sites = process
            .memories
            .iter()
            .flat_map(|memory| memory.sites.iter().map(|site| ((memory.device, site.stack), site)));
        Context { run, process, program, censuses, sites: sites.collect() }
    }

    pub fn site(&self, device: Device, stack: StackId) -> Option<&'a Site> {
        self.sites.get(&(device, stack)).copied()
    }

    /// What cuBLAS keeps from step to step. It differs from card to card, so it is no part of a step's own size.
    pub fn workspaces(&self, memory: &Memory, step: Step) -> Bytes {
        let sites = memory.sites.iter().filter(|site| self.process.stacks.is_workspace(site.stack));
        crate::thresholds::total(sites.map(|site| site.live.at(step)))
    }

    pub fn without_workspaces(&self, moment: &Moment) -> Bytes {
        let parts = moment.shares.iter().filter(|part| self.process.stacks.is_workspace(part.stack));
        moment.bytes.saturating_sub(crate::thresholds::total(parts.map(|part| part.bytes)))
    }

    pub fn census(&self, occasion: Occasion) -> Option<&'a Census> {
        self.censuses.iter().copied().rfind(|census| census.occasion == occasion)
    }

    /// The index of the loop that does the program's main work.
    pub fn main_phase(&self) -> Option<usize> {
        let phases = self.process.phases.iter().enumerate().filter(|(_, phase)| phase.steps > 0);
        phases.max_by_key(|(_, phase)| (phase.kind, phase.steps)).map(|(index, _)| index)
    }

    /// The last whole census from after the warm-up.
    pub fn settled_census(&self) -> Option<&'a Census> {
        self.censuses
            .iter()
            .copied()
            .rfind(|census| census.step >= crate::thresholds::WARM_UP && !census.partial)
    }

    /// Whether most steps of its loop allocate at this site.
    pub fn is_usual(&self, site: &Site) -> bool {
        site.active_steps >= self.phase(site.phase).map_or(2, |phase| phase.steps / 2).max(1)
    }

    pub fn phase(&self, index: u32) -> Option<&'a Phase> {
        self.process.phases.get(index as usize).filter(|phase| phase.steps > 0)
    }

    pub fn trains(&self) -> bool {
        self.process.phases.iter().any(|phase| phase.kind == PhaseKind::Training)
    }

    /// The stack of the loop with this index, or else of the main one.
    pub fn step_loop(&self, phase: Option<u32>) -> Vec<Frame> {
        let phase =
            phase.and_then(|index| self.phase(index)).or_else(|| self.phase(self.main_phase()? as u32));
        phase.map(|phase| self.frames(phase.stack)).unwrap_or_default()
    }

    /// A stack, innermost frame first.
    pub fn frames(&self, stack: StackId) -> Vec<Frame> {
        self.process.stacks.frames(stack).cloned().collect()
    }

    pub fn is_doing(&self, stack: StackId, activity: Activity) -> bool {
        activity.is_in(&self.process.stacks, stack)
    }

    /// The user's innermost line; in a program that is all library, the innermost outside torch.
    pub fn frame_of(&self, stack: StackId) -> Option<&'a Frame> {
        let stacks = &self.process.stacks;
        stacks
            .user_frame(stack)
            .or_else(|| stacks.frames(stack).find(|frame| !ownership::is_torch(&frame.file)))
    }

    /// The user's frames from the outermost in, as far as the call of the model.
    pub fn calls_into_model(&self, stack: StackId) -> Vec<(StackId, &'a Frame)> {
        let mut frames: Vec<_> = self.process.stacks.walk(stack).collect();
        frames.reverse();
        let outside =
            frames.into_iter().take_while(|(_, frame)| Activity::of(frame) != Some(Activity::Forward));
        outside.filter(|(_, frame)| frame.user).collect()
    }

    pub fn location(&self, frame: &Frame) -> Location {
        Location::within(&self.run.job.folder, &frame.file, frame.line)
    }

    /// A moment of the run. A census of that step may have seen the program's own count of epochs.
    pub fn when(step: Step, pass: u32, census: Option<&Census>) -> When {
        let outermost =
            census.filter(|census| census.step == step).and_then(|census| census.counters.first());
        When {
            step,
            pass,
            counter: outermost.filter(|(name, _)| name.to_lowercase().contains("epoch")).cloned(),
        }
    }

    /// What the memory could hold at most.
    pub fn capacity(&self, memory: &Memory) -> Option<Bytes> {
        match (memory.device, &self.run.job.simulation) {
            (Device::Cpu | Device::Pinned, _) => self.run.job.limit.as_ref().map(|limit| limit.bytes),
            (_, Some(simulation)) => Some(simulation.capacity),
            _ => memory.capacity,
        }
    }

    pub fn is_snapshot(&self) -> bool {
        self.run.job.origin == whyoom_evidence::Origin::Snapshot
    }

    pub fn ran_out_of(&self, device: Device) -> bool {
        self.process.oom.as_ref().is_some_and(|oom| oom.device == device)
    }

    pub fn process_kind(&self) -> ProcessKind {
        if self.process.worker { ProcessKind::Worker } else { ProcessKind::Main }
    }

    pub fn finding(&self, problem: impl Into<Problem>, memory: impl Into<MemoryId>) -> Finding {
        let ranks = self.rank().into_iter().collect();
        let pids = self.telling_pid().into_iter().collect();
        Finding { process: self.process_kind(), ranks, pids, ..Finding::new(problem, memory) }
    }

    /// A spawned worker's rank is its parent's.
    pub fn rank(&self) -> Option<u32> {
        self.process.rank.or_else(|| self.parent().filter(|_| self.process.worker)?.rank)
    }

    /// The process's id, where nothing else tells it from others that take steps, as among Ray's workers.
    pub fn telling_pid(&self) -> Option<u32> {
        let is_alike = |other: &&Process| !other.worker && other.rank.is_none() && other.steps > 0;
        let has_twin = || self.run.processes.iter().filter(is_alike).nth(1).is_some();
        (is_alike(&self.process) && has_twin()).then_some(self.process.pid)
    }

    pub fn parent(&self) -> Option<&'a Process> {
        self.run.processes.iter().find(|other| other.pid == self.process.parent && !other.worker)
    }

    pub fn line_at(&self, spot: &Spot) -> Line {
        Line {
            at: Location::within(&self.run.job.folder, &spot.file, spot.line),
            text: self.program.line(&spot.file, spot.line).map(str::to_owned),
            columns: spot.columns.clone(),
        }
    }

    pub fn line(&self, frame: &Frame) -> Line {
        self.line_at(&Spot { file: frame.file.clone(), line: frame.line, columns: None })
    }

    /// The line of [`Self::frame_of`].
    pub fn line_of(&self, stack: StackId) -> Option<Line> {
        self.frame_of(stack).map(|frame| self.line(frame))
    }

    /// Blames a line of a stack that allocated.
    pub fn blame_frame(&self, frame: &Frame) -> Blame {
        Blame { line: self.line(frame), basis: Basis::Allocation }
    }

    /// Blames a line that was found in the source.
    pub fn blame_spot(&self, spot: &Spot) -> Blame {
        Blame { line: self.line_at(spot), basis: Basis::Inferred }
    }

    /// Takes over what the source says: the line, the advice and the patch.
    pub fn adopt(&self, finding: &mut Finding, answer: Answer) {
        let basis = match answer.basis {
            whyoom_blame::Basis::Observed => Basis::Observed,
            whyoom_blame::Basis::Inferred => Basis::Inferred,
        };
        finding.blame = Some(Blame { line: self.line_at(&answer.blame), basis });
        (finding.advice, finding.patch) = (Some(answer.advice), answer.patch);
    }
}
