//! Which loops' turns are steps. A step is what the user would count: a batch through the model or,
//! with no model, a turn of the program's own working loop.
//!
//! Every loop that runs a model or a backward pass is a loop of steps, unless a rule in [`parts`] makes
//! it part of a step around it. Loops that only take batches count where they feed no model. Plain
//! loops count only in a program that has neither.

mod parts;
#[cfg(test)]
mod tests;
mod tree;

use whyoom_evidence::LoopTrait::{InConstructor, InGenerate, InGenerator, User};
use whyoom_evidence::{Counts, Loop, LoopForm, PhaseKind, Step};

use self::tree::Tree;
use crate::LoopId;

/// A plain loop with fewer turns to a pass than this is a detail of the loop around it.
const FEWEST_PLAIN_TURNS: u64 = 16;
/// A loop's turns can change the choice at these counts: once past each limit, and at each doubling.
pub(crate) fn is_worth_choosing_at(turns: u64) -> bool {
    turns > 1 && (turns.is_power_of_two() || (turns - 1).is_power_of_two())
}

/// The loops whose turns are steps, in the order of their indices.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Choice(pub Vec<StepLoop>);

#[derive(Clone, Debug, PartialEq)]
pub struct StepLoop {
    pub id: LoopId,
    pub kind: PhaseKind,
    pub(crate) measure: Measure,
}

/// Which of a loop's turns are steps.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Measure {
    Every,
    /// All but a last one that did no work.
    Whole,
    /// Steps run inside it, so only the turns in which it, or one of these parts of it, ran a model as
    /// well: an epoch's single batch of validation.
    Own(Vec<LoopId>),
}

impl StepLoop {
    /// Its steps, by whichever of the loops' counts `counts` gives.
    pub fn steps<'a>(&self, counts: impl Fn(LoopId) -> &'a Counts) -> Step {
        let own = counts(self.id);
        match &self.measure {
            Measure::Every => own.turns,
            Measure::Whole => own.whole,
            Measure::Own(parts) => {
                let by_parts = parts.iter().map(|&part| counts(part).passes);
                by_parts.fold(own.forward.max(own.backward), u64::max).min(own.turns)
            }
        }
    }
}

impl Choice {
    pub fn steps<'a>(&self, counts: impl Fn(LoopId) -> &'a Counts) -> Step {
        self.0.iter().fold(0, |sum, each| each.steps(&counts).saturating_add(sum))
    }

    pub fn get(&self, id: LoopId) -> Option<&StepLoop> {
        self.0.iter().find(|each| each.id == id)
    }

    pub(crate) fn is_plain(&self) -> bool {
        self.0.iter().all(|each| each.kind == PhaseKind::Plain)
    }
}

pub fn choose(loops: &[Loop]) -> Choice {
    if let Some(given) = given(loops) {
        return Choice(vec![given]);
    }
    let mut tree = Tree::new(loops);
    parts::fold(&mut tree);
    let mut chosen = with_model(&tree);
    chosen.extend(with_data(&tree, &chosen));
    if chosen.is_empty() {
        chosen = plain(&tree);
    }
    chosen.sort_by_key(|each| each.id.0);
    Choice(chosen)
}

fn kind_of_work(forward: u64, backward: u64) -> Option<PhaseKind> {
    (backward > 0).then_some(PhaseKind::Training).or((forward > 0).then_some(PhaseKind::Evaluation))
}

/// The steps that the program marks itself, or else a worker's batches.
fn given(loops: &[Loop]) -> Option<StepLoop> {
    let of_form = |form| loops.iter().position(|each| each.form == form);
    let index = of_form(LoopForm::Marked).or(of_form(LoopForm::Worker))?;
    let Loop { form, counts, .. } = &loops[index];
    let otherwise = if *form == LoopForm::Worker { PhaseKind::Data } else { PhaseKind::Plain };
    let kind = kind_of_work(counts.forward, counts.backward).unwrap_or(otherwise);
    Some(StepLoop { id: LoopId(index), kind, measure: Measure::Every })
}

fn with_model(tree: &Tree) -> Vec<StepLoop> {
    let mut chosen: Vec<StepLoop> = Vec::new();
    for id in tree.ids().rev().filter(|&id| !tree[id].is_part) {
        let node = &tree[id];
        let Some(kind) = kind_of_work(node.forward, node.backward) else { continue };
        let has_steps_inside = chosen.iter().any(|inner| inner.kind >= kind && tree.encloses(id, inner.id));
        match has_steps_inside {
            false => chosen.push(StepLoop { id, kind, measure: Measure::Whole }),
            true if node.facts.is(User) => {
                chosen.push(StepLoop { id, kind, measure: Measure::Own(node.parts.clone()) })
            }
            // What a framework does between its steps is bookkeeping.
            true => {}
        }
    }
    chosen
}

/// The user's loops over batches that no model gets. One that turns only once loads the data, as a whole.
fn with_data(tree: &Tree, with_model: &[StepLoop]) -> Vec<StepLoop> {
    let takes_them = |id: &LoopId| {
        let facts = tree[*id].facts;
        facts.is(User) && (facts.form == LoopForm::Comprehension || !facts.is(InGenerator))
    };
    let feeds_a_model = |id: LoopId| {
        with_model.iter().any(|model| {
            tree.encloses(model.id, id)
                || tree.encloses(id, model.id)
                || tree.thread(id) != tree.thread(model.id)
        })
    };
    let mut found: Vec<LoopId> = (tree.ids().filter(|&id| tree[id].facts.counts.batches > 0))
        .filter_map(|id| tree.chain(id).find(takes_them))
        .filter(|&id| !feeds_a_model(id) && (with_model.is_empty() || tree[id].facts.counts.turns > 1))
        .collect();
    found.sort_by_key(|id| id.0);
    found.dedup();
    let is_innermost = |id: &&LoopId| !found.iter().any(|inner| inner != *id && tree.encloses(**id, *inner));
    let step_loop = |&id| StepLoop { id, kind: PhaseKind::Data, measure: Measure::Every };
    found.iter().filter(is_innermost).map(step_loop).collect()
}

/// The user's outermost loops that have turned, unless they only repeat a long loop.
fn plain(tree: &Tree) -> Vec<StepLoop> {
    let is_candidate = |id: &LoopId| {
        let (facts, counts) = (tree[*id].facts, &tree[*id].facts.counts);
        let seen = counts.turns.saturating_sub(counts.unseen);
        let builds = facts.is(InConstructor) || counts.building.saturating_mul(2) >= seen;
        facts.is(User) && !facts.is(InGenerator) && !facts.is(InGenerate) && !builds && seen > counts.passes
    };
    let mut chosen: Vec<LoopId> = Vec::new();
    for id in tree.ids().rev().filter(is_candidate) {
        let is_long =
            |inner: &LoopId| tree.encloses(id, *inner) && !tree[*inner].has_at_most(FEWEST_PLAIN_TURNS - 1);
        if !chosen.iter().any(is_long) {
            chosen.retain(|&inner| !tree.encloses(id, inner));
            chosen.push(id);
        }
    }
    chosen.into_iter().map(|id| StepLoop { id, kind: PhaseKind::Plain, measure: Measure::Every }).collect()
}
