//! Works a [`Place`] out from a stack's frames, once for each stack.

use std::hash::BuildHasher;
use std::sync::Arc;

use rustc_hash::FxBuildHasher;
use whyoom_evidence::{Frame, Loop, LoopForm, LoopTrait, StackId};
use whyoom_knowledge::{Activity, loops as known};

use crate::counter::{Counter, LoopVariable};
use crate::outline::{Outline, Written};
use crate::place::{Enclosing, Level, Place, PlaceId, Slot, bit};

/// Loops nested deeper than this, as in recursion, are details of those around them.
const DEEPEST_LOOP: usize = 24;

/// One running frame.
pub struct Call<'a> {
    pub frame: &'a Frame,
    /// The address of its code.
    pub code: usize,
    pub first_line: u32,
    pub is_generator: bool,
    /// Whether it is a function, rather than a module or a class.
    pub has_locals: bool,
    /// The lines and columns of the running expression, and the offset of its instruction.
    pub expression: [i32; 4],
    pub offset: u32,
    /// Finds one of its local variables.
    pub slot: &'a dyn Fn(&str) -> Option<Slot>,
}

/// What the recorder knows of stacks and files.
pub trait Stack {
    /// The stack that is `caller` and one more frame.
    fn extend(&mut self, caller: StackId, frame: &Frame) -> StackId;
    /// The outline of a frame's file; an empty one if it has none.
    fn outline(&mut self, frame: &Frame) -> Arc<Outline>;
}

/// Takes a stack's frames from the outermost in.
pub struct Resolver<'a, S> {
    counter: &'a mut Counter,
    stack: &'a mut S,
    /// Comprehensions have had no frame of their own since Python 3.12.
    inlines_comprehensions: bool,
    place: Place,
    /// How many levels lead to the innermost frame whose loops are known.
    known_levels: usize,
    /// Below a model, loader or backward call, loops and calls say nothing about steps.
    opaque: bool,
    /// The outermost module's `forward` has not been reached yet.
    before_forward: bool,
    in_fetch: bool,
    in_constructor: bool,
    in_generate: bool,
    /// A module that a transform or a metric calls is a part of that.
    serves_no_model: bool,
    task_follows: bool,
    /// Whether a caller has more to do afterwards, and whether any caller's file speaks of a model.
    work_follows: bool,
    model_mentioned: bool,
    training_mentioned: bool,
}

impl<'a, S: Stack> Resolver<'a, S> {
    pub fn new(counter: &'a mut Counter, stack: &'a mut S, inlines_comprehensions: bool) -> Self {
        Resolver {
            counter,
            stack,
            inlines_comprehensions,
            place: Place::default(),
            known_levels: 0,
            opaque: false,
            before_forward: true,
            in_fetch: false,
            in_constructor: false,
            in_generate: false,
            serves_no_model: false,
            task_follows: false,
            work_follows: false,
            model_mentioned: false,
            training_mentioned: false,
        }
    }

    pub fn enter(&mut self, call: &Call) {
        let (frame, activity) = (call.frame, Activity::of_call(call.frame));
        if activity == Some(Activity::WorkerLoop) {
            // A forked worker still has its parent's frames, which have nothing to do with it.
            self.place = Place { batch_at: (call.slot)(known::WORKER_BATCH), ..Place::default() };
            self.opaque = false;
            self.enter_loop(
                call,
                &Written { first_line: frame.line, form: LoopForm::Worker, ..Written::default() },
            );
        }
        let place = &mut self.place;
        if frame.function == known::MODULE_CALL.0 && activity.is_some() {
            place.module_at = (call.slot)(known::MODULE_CALL.1);
            place.model_at = place.model_at.or(place.module_at);
        }
        place.saves_random_state |= known::saves_random_state(frame);
        place.identity = FxBuildHasher.hash_one((place.identity, call.code, call.expression));
        // An optimizer may be given a closure that does the whole step, as in Lightning.
        if activity.is_some() && (!self.opaque || place.activity == Some(Activity::OptimizerStep)) {
            (self.opaque, place.activity, place.work, place.activity_code) =
                (true, activity, activity, call.code);
            place.in_optimizer |= activity == Some(Activity::OptimizerStep);
        }
        if self.opaque {
            self.enter_opaque(call)
        } else {
            self.enter_open(call)
        }
        self.place.stack = self.stack.extend(self.place.stack, frame);
    }

    pub fn finish(mut self) -> PlaceId {
        // One of torch's helpers, such as `clip_grad_norm_`, is a single call, whatever loops it has.
        self.place.levels.truncate(self.known_levels);
        self.place.innermost = self.place.loops.last().map(|innermost| innermost.id);
        self.place.work_bit = self.place.work.map_or(0, bit);
        self.counter.add_place(self.place)
    }

    fn enter_opaque(&mut self, call: &Call) {
        let (place, frame) = (&mut self.place, call.frame);
        let is_around = |each: &Written| each.scope_line == call.first_line && each.has_line(frame.line);
        if place.work == Some(Activity::Forward) && frame.function == "forward" && self.before_forward {
            self.before_forward = false;
            place.work = place.work.filter(|_| known::is_model(frame) && !self.serves_no_model);
        }
        place.in_closure |= place.in_optimizer && frame.user && frame.function != "step";
        place.in_sample |= self.in_fetch && known::makes_sample(frame);
        place.in_sampler |= known::is_sampler(frame);
        self.in_fetch |= known::fetches_samples(frame);
        place.in_inner_loop |=
            place.in_sample || (frame.user && self.stack.outline(frame).loops.iter().any(is_around));
    }

    fn enter_open(&mut self, call: &Call) {
        let (frame, around) = (call.frame, self.place.loops.len());
        if let Some(caller) = self.place.loops.last().filter(|_| frame.user) {
            self.counter.note_call_of_user(caller.id);
        }
        self.serves_no_model |= !known::is_model(frame);
        self.in_constructor |= frame.function == "__init__";
        self.in_generate |= known::is_generate(frame) && !frame.user;
        let whole = |form| Written { first_line: call.first_line, form, ..Written::default() };
        if known::starts_thread(frame) {
            // A thread that serves one request is one turn of a loop that is somewhere else.
            self.enter_loop(call, &whole(LoopForm::Thread));
        } else if frame.file == "<stdin>" && !call.has_locals {
            // Typed or piped code has no text to find loops in.
            self.enter_loop(call, &whole(LoopForm::Statement));
        } else if known::may_hold_steps(frame) {
            self.enter_written_loops(call);
        }
        let (code, expression, offset, generator) =
            (call.code, call.expression, call.offset, call.is_generator);
        if known::may_hold_steps(frame) {
            self.known_levels = self.place.levels.len() + 1;
        }
        self.place.levels.push(Level {
            code,
            expression,
            offset,
            generator,
            is_task: std::mem::replace(&mut self.task_follows, known::runs_task(frame)),
            around,
            within: self.place.loops.len(),
        });
    }

    fn enter_written_loops(&mut self, call: &Call) {
        let (frame, outline) = (call.frame, self.stack.outline(call.frame));
        let own_frame = frame.is_comprehension();
        let scope_line = if call.has_locals { call.first_line } else { 0 };
        let followed = self.work_follows;
        self.model_mentioned |= frame.user && outline.mentions_model;
        self.training_mentioned |= frame.user && outline.trains;
        for written in outline.loops.iter().filter(|written| written.has_line(frame.line)) {
            let is_comprehension = written.form == LoopForm::Comprehension;
            let ours = match own_frame {
                true => is_comprehension && written.first_line == call.first_line,
                false => {
                    written.scope_line == scope_line && (!is_comprehension || self.inlines_comprehensions)
                }
            };
            // Within a written loop, `map` and its like are details of that loop's turn.
            let is_detail = written.form == LoopForm::Native && !(self.place.loops.is_empty() && frame.user);
            self.place.in_callback |= ours && is_detail;
            if ours && !is_detail {
                // A function of that name that nothing repeats may well be the program's main loop.
                let is_repeated = written.in_method || !self.place.loops.is_empty();
                self.in_generate |= known::is_generate(frame) && is_repeated;
                self.work_follows = followed || outline.goes_on_beyond(written);
                self.enter_loop(call, written);
            }
        }
        self.work_follows = followed || (frame.user && outline.goes_on_after(scope_line, frame.line));
    }

    fn enter_loop(&mut self, call: &Call, written: &Written) {
        if self.place.loops.len() == DEEPEST_LOOP {
            return;
        }
        let stack =
            self.stack.extend(self.place.stack, &Frame { line: written.first_line, ..call.frame.clone() });
        // Trials on several threads run at once, and have no figures of their own.
        let in_thread = self.place.loops.iter().any(|around| around.form == LoopForm::Thread);
        let traits = [
            (LoopTrait::Sweep, known::runs_trials(call.frame) && !in_thread),
            (LoopTrait::OverTasks, known::is_event_loop(call.frame)),
            (LoopTrait::User, call.frame.user),
            (LoopTrait::InGenerator, call.is_generator),
            (LoopTrait::InConstructor, self.in_constructor),
            (LoopTrait::InGenerate, self.in_generate),
            (LoopTrait::BeforeTraining, call.frame.user && self.work_follows && self.training_mentioned),
            (
                LoopTrait::Last,
                call.frame.user && (written.endless || !self.work_follows || !self.model_mentioned),
            ),
        ];
        let traits = traits.into_iter().filter_map(|(found, is_so)| is_so.then_some(found));
        let found = Loop {
            stack,
            parent: self.place.loops.last().map(|parent| parent.id.0 as u32),
            form: written.form,
            traits: traits.chain(written.traits.iter().copied()).collect(),
            ..Loop::default()
        };
        // A generator's loop is left and taken up again in the middle of a pass.
        let variable = written.variable.as_ref().filter(|_| !call.is_generator);
        let slot = variable
            .filter(|_| call.has_locals || written.element.is_some())
            .and_then(|variable| (call.slot)(&variable.name));
        let variable = variable.map(|variable| LoopVariable {
            code: call.code,
            name: variable.name.clone(),
            index: variable.index,
        });
        if let Some(id) = self.counter.add_loop(found, variable) {
            let in_header = written.is_in_header(call.frame.line, call.expression);
            self.place.loops.push(Enclosing { id, form: written.form, in_header, slot });
        }
    }
}
