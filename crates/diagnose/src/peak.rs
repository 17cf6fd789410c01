//! What one moment of a memory is made of.

use std::collections::{BTreeMap, HashMap};

use whyoom_evidence::{Bytes, Device, Memory, Moment, OutOfMemory, Share, StackId};
use whyoom_knowledge::Activity;
use whyoom_knowledge::parts::{self, Sign};

use crate::Role;
use crate::context::Context;
use crate::thresholds::{share, total};

/// As many as a table shows at a glance.
const MOST_MODULES: usize = 12;
/// No model is worth splitting further down its tree of modules than this.
const MOST_DEPTH: usize = 7;

/// A backward pass is still at the loss while it holds no more than this many times what the loss saved.
const LOSS_GRADIENTS: Bytes = 3;
/// Smaller logits, as of a classifier, are activations like any other.
const LEAST_LOGITS_SHARE: f64 = 0.01;

pub struct Breakdown {
    by_role: BTreeMap<Role, Bytes>,
    /// What the censuses found in parameters, by the stack that made it.
    parameters: HashMap<StackId, Bytes>,
    /// For each stack that runs in the steps, whether it comes before the model does.
    before_model: HashMap<StackId, bool>,
}

impl Breakdown {
    pub fn of(cx: &Context, memory: &Memory, moment: &Moment) -> Self {
        let mut parameters: HashMap<StackId, Bytes> = HashMap::new();
        for block in cx
            .censuses
            .last()
            .into_iter()
            .flat_map(|census| &census.holdings)
            .flat_map(|holding| &holding.blocks)
        {
            if block.device == memory.device && block.parameters > 0 {
                let sum = parameters.entry(block.stack).or_default();
                *sum = sum.saturating_add(block.parameters);
            }
        }
        // Sites are in the order in which they first ran.
        let mut model_has_run: HashMap<u32, bool> = HashMap::new();
        let in_loop = |stack| cx.process.phases.iter().any(|phase| is_within(cx, stack, phase.stack));
        let in_steps = memory.sites.iter().filter(|site| site.last_step > 0 || in_loop(site.stack));
        let before_model = in_steps.map(|site| {
            let has_run = model_has_run.entry(site.phase).or_default();
            *has_run |= cx.is_doing(site.stack, Activity::Forward);
            (site.stack, !*has_run)
        });
        let mut breakdown =
            Breakdown { before_model: before_model.collect(), parameters, by_role: BTreeMap::new() };

        for part in &moment.shares {
            let in_parameters =
                breakdown.parameters.get(&part.stack).map_or(0, |&bytes| bytes.min(part.bytes));
            let role = breakdown.role_of(cx, memory.device, part.stack);
            // What was kept from earlier steps is no longer this step's input or activation.
            let piled = matches!(role, Role::Inputs | Role::Activations)
                && cx.site(memory.device, part.stack).is_some_and(|site| part.carried / 2 > site.each_step());
            let kept = if piled { part.carried.min(part.bytes - in_parameters) } else { 0 };
            for (role, bytes) in [
                (Role::Parameters, in_parameters),
                (Role::Other, kept),
                (role, part.bytes - in_parameters - kept),
            ] {
                let sum = breakdown.by_role.entry(role).or_default();
                *sum = sum.saturating_add(bytes);
            }
        }
        // Small stacks are not kept with a moment.
        let unlisted = moment.bytes.saturating_sub(total(moment.shares.iter().map(|part| part.bytes)));
        let other = breakdown.by_role.entry(Role::Other).or_default();
        *other = other.saturating_add(unlisted);
        breakdown.find_logits(cx, memory, moment);
        // A backward pass has one stack for all that it makes, but gradients are no larger than their weights.
        let weights = Some(breakdown.bytes(Role::Parameters)).filter(|&bytes| bytes > 0);
        if let Some(trained) = cx.run.workload.trained().or(weights) {
            let rest = breakdown.bytes(Role::Gradients).saturating_sub(trained);
            breakdown.transfer(rest, Role::Gradients, Role::BackwardTemporaries);
        }
        breakdown
    }

    /// The moment of a failure, as if its request had been granted.
    pub fn with_request(cx: &Context, memory: &Memory, oom: &OutOfMemory) -> Self {
        let mut moment = oom.moment.clone();
        moment.shares.push(Share { stack: moment.stack, bytes: oom.requested, carried: 0 });
        moment.bytes = moment.bytes.saturating_add(oom.requested);
        Breakdown::of(cx, memory, &moment)
    }

    fn transfer(&mut self, bytes: Bytes, from: Role, to: Role) {
        let bytes = bytes.min(self.bytes(from));
        self.by_role.insert(from, self.bytes(from) - bytes);
        self.by_role.insert(to, self.bytes(to).saturating_add(bytes));
    }

    /// Adds, to what the loss made, the last layer's output and the first gradients of a backward pass.
    fn find_logits(&mut self, cx: &Context, memory: &Memory, moment: &Moment) {
        let in_loss = self.bytes(Role::Logits);
        if share(in_loss, moment.bytes) < LEAST_LOGITS_SHARE {
            return self.transfer(in_loss, Role::Logits, Role::Activations);
        }
        let heads = named_modules(cx, moment).into_iter().filter(|(path, _)| parts::makes_logits(path));
        self.transfer(total(heads.map(|(_, bytes)| bytes)), Role::Activations, Role::Logits);
        let of_backward = moment.shares.iter().filter(|part| part.stack == moment.stack);
        let fresh = total(of_backward.map(|part| part.fresh()));
        if self.role_of(cx, memory.device, moment.stack) == Role::Gradients
            && fresh <= in_loss.saturating_mul(LOSS_GRADIENTS)
        {
            self.transfer(fresh, Role::Gradients, Role::Logits);
        }
    }

    pub fn role_of(&self, cx: &Context, device: Device, stack: StackId) -> Role {
        let activities: Vec<Activity> = cx.process.stacks.frames(stack).filter_map(Activity::of).collect();
        let doing = |activity| activities.contains(&activity);
        let has_model = cx.site(device, stack).is_none() || self.before_model.values().any(|before| !before);
        // A checkpointed block runs its forward pass again inside the backward pass.
        let pass =
            activities.iter().find(|activity| matches!(activity, Activity::Forward | Activity::Backward));
        let shows = |sign: Sign| sign.is_in(cx.process.stacks.frames(stack));
        // An optimizer's state outlasts the step that made it.
        let is_state = || match cx.site(device, stack).filter(|site| site.first_step < cx.process.steps) {
            Some(site) => site.live.last() > 0 || site.live.at(site.first_step) > 0,
            None => shows(Sign::OptimizerState) || !shows(Sign::OptimizerUpdate),
        };
        match self.before_model.get(&stack) {
            _ if cx.process.stacks.is_workspace(stack) => Role::Workspaces,
            _ if shows(Sign::Gathering) => Role::GatheredParameters,
            _ if shows(Sign::Shard) => Role::Parameters,
            _ if shows(Sign::MasterWeights) => Role::Optimizer,
            _ if shows(Sign::Buckets) && !doing(Activity::OptimizerStep) => Role::Buckets,
            _ if pass == Some(&Activity::Backward) || shows(Sign::Reduction) => Role::Gradients,
            _ if shows(Sign::KvCache) => Role::KvCache,
            _ if shows(Sign::Loss) => Role::Logits,
            _ if doing(Activity::Forward) => Role::Activations,
            // Lightning's closure runs the whole of `training_step` inside the optimizer's step.
            _ if doing(Activity::OptimizerStep) && shows(Sign::Closure) => Role::Activations,
            _ if doing(Activity::OptimizerStep) && is_state() => Role::Optimizer,
            _ if doing(Activity::OptimizerStep) => Role::OptimizerTemporaries,
            _ if doing(Activity::BuildModule) => Role::Parameters,
            _ if doing(Activity::NextBatch) => Role::Inputs,
            Some(true) if has_model => Role::Inputs,
            Some(false) if cx.trains() => Role::Activations,
            _ => Role::Other,
        }
    }

    pub fn bytes(&self, role: Role) -> Bytes {
        self.by_role.get(&role).copied().unwrap_or(0)
    }

    /// How much of what `stack` has made is parameters.
    pub fn parameters_of(&self, stack: StackId) -> Bytes {
        self.parameters.get(&stack).copied().unwrap_or(0)
    }

    pub fn parts(&self) -> Vec<(Role, Bytes)> {
        self.by_role.iter().map(|(&role, &bytes)| (role, bytes)).filter(|(_, bytes)| *bytes > 0).collect()
    }
}

/// Whether `stack` runs in the function that has the loop `step_loop`, on or after its first line.
fn is_within(cx: &Context, stack: StackId, step_loop: StackId) -> bool {
    let Some(head) = cx.process.stacks.frames(step_loop).next() else { return false };
    cx.process
        .stacks
        .frames(stack)
        .any(|frame| frame.file == head.file && frame.function == head.function && frame.line >= head.line)
}

fn named_modules<'a>(cx: &Context<'a>, moment: &Moment) -> Vec<(&'a str, Bytes)> {
    let names: HashMap<u64, &str> = cx
        .censuses
        .iter()
        .flat_map(|census| &census.modules)
        .map(|(address, path)| (*address, path.as_str()))
        .collect();
    moment.modules.iter().filter_map(|(address, bytes)| Some((*names.get(address)?, *bytes))).collect()
}

/// A moment's activations by module, largest first, at the finest depth that still fits a few lines.
pub fn modules(cx: &Context, moment: &Moment) -> Vec<(String, Bytes)> {
    let named = named_modules(cx, moment);
    let at_depth = |depth: usize| {
        let mut sums: BTreeMap<&str, Bytes> = BTreeMap::new();
        for (path, bytes) in &named {
            let path = path.rsplit("(): ").next().unwrap_or(path);
            let cut = path.match_indices(['.', '[']).nth(depth).map_or(path.len(), |(at, _)| at);
            sums.entry(&path[..cut]).and_modify(|sum| *sum = total([*sum, *bytes])).or_insert(*bytes);
        }
        sums
    };
    let sums = (1..=MOST_DEPTH)
        .map(at_depth)
        .take_while(|sums| sums.len() <= MOST_MODULES)
        .last()
        .unwrap_or_else(|| at_depth(1));
    let mut parts: Vec<(String, Bytes)> =
        sums.into_iter().map(|(name, bytes)| (name.into(), bytes)).collect();
    parts.sort_by_key(|(_, bytes)| std::cmp::Reverse(*bytes));
    parts.truncate(MOST_MODULES);
    parts
}
