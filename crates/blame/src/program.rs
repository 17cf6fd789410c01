//! The user's files as a run recorded them, and the questions that can be put to them.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};

use whyoom_evidence::{Frame, HolderPath, Link, Root, Run, Source};
use whyoom_knowledge::api;
use whyoom_source::{Edit, File, Kind, Node, Patch, Project, Role, Text, apply_edits};

use crate::advice::Culprit;
use crate::holder::{Holder, Reference, plain};
use crate::seen::Seen;
use crate::{Answer, Attempt, AttemptKind, Basis, Fault, HiddenHolder, Question, Spot, Symptom};
use crate::{cycle, graph, intended, lone, retained, set_up, shared_table, spoken, stale, symptoms};

/// The code that a run shows to have run.
#[derive(Default)]
pub struct Executed {
    lines: BTreeSet<(String, u32)>,
    /// Functions that had a frame, and classes that had an instance.
    names: BTreeSet<String>,
}

impl Executed {
    pub fn add_frames(&mut self, frames: &[Frame]) {
        let own = frames.iter().filter(|frame| frame.user);
        self.lines.extend(own.map(|frame| (frame.file.clone(), frame.line)));
    }

    pub fn add_path(&mut self, path: &HolderPath, types: &[String]) {
        let root = match &path.root {
            Root::Local { file, line, .. } => {
                self.lines.insert((file.clone(), *line));
                None
            }
            Root::Cycle { name, .. } | Root::Unnamed { type_name: name } => Some(name),
            _ => None,
        };
        let frames = path.links.iter().filter_map(|link| match link {
            Link::Variable { function, .. } => Some(function),
            _ => None,
        });
        let names = types.iter().chain(root).chain(frames).map(|name| plain(name));
        // The node of an autograd Function is named after it.
        self.names.extend(names.flat_map(|name| [name, name.trim_end_matches("Backward")]).map(String::from));
    }
}

pub struct Program {
    files: BTreeMap<String, (Text, File)>,
    executed: Executed,
    project: OnceCell<Project>,
}

impl Program {
    pub fn of(run: &Run) -> Program {
        let mut executed = Executed::default();
        for process in &run.processes {
            executed.add_frames(&process.stacks.frames);
            for holding in process.censuses.iter().flat_map(|census| &census.holdings) {
                executed.add_path(&holding.path, &holding.types);
            }
        }
        Program::new(&run.sources, executed)
    }

    /// The files are parsed when first needed. One that cannot be decoded or parsed is left out.
    pub fn new(sources: &BTreeMap<String, Source>, executed: Executed) -> Program {
        let files = sources.iter().filter_map(|(path, source)| {
            let text = Text::of(source).ok()?;
            let file = File::new(path, text.as_str());
            Some((path.clone(), (text, file)))
        });
        Program { files: files.collect(), executed, project: OnceCell::new() }
    }

    fn project(&self) -> &Project {
        let project = self.project.get_or_init(|| {
            let mut project = Project::default();
            for (path, (text, _)) in &self.files {
                let _ = project
                    .add(path, text.as_str(), false)
                    .or_else(|_| project.add(path, text.as_str(), true));
            }
            let Executed { lines, names } = &self.executed;
            let statements = lines.iter().filter_map(|(file, line)| project.statement_at(file, *line));
            // A frame on a `def` line is the one that defines the function, which shows nothing about it.
            let statements = statements.filter(|node| !node.is(Kind::Def) && !node.is(Kind::Class));
            let named = names
                .iter()
                .flat_map(|name| project.named(Kind::Class, name).chain(project.named(Kind::Def, name)));
            project.assume_ran(&statements.chain(named).collect::<Vec<_>>());
            project
        });
        project.reset_effort();
        project
    }

    /// The statement that makes the holder keep the memory. For [`Fault::Stale`] there is an answer
    /// only if letting go of the value would be right.
    pub fn culprit(&self, question: &Question) -> Option<Answer> {
        let project = self.project();
        let seen =
            Seen::new(project, question.allocations, question.step_loop).with_store(question.stored_at);
        let mut holder = Holder::new(project, question.holder, question.types, question.counts);
        (holder.sizes, holder.dtype) = (question.sizes, question.dtype);
        holder.is_weights |= question.is_weights;
        // An array may have been handed to C by its address.
        let is_sole = question.is_sole && !project.mentions("ctypes");
        let (culprit, rival) = match question.fault {
            Fault::Graph => graph::culprit(&seen, &holder, question.rivals)?,
            Fault::Stale => (stale::culprit(&seen, holder.clone(), question.siblings)?, None),
            Fault::Intermediate => (set_up::intermediate(&seen, &holder, is_sole)?, None),
            Fault::Leftover => {
                let found = set_up::leftover(&seen, &holder, is_sole && question.holder.links.is_empty())
                    .or_else(|| shared_table::leftover(&seen, &holder))
                    .or_else(|| {
                        holder.is_weights.then(|| crate::checkpoints::in_function_cache(&seen, &holder))?
                    });
                (found.or_else(|| crate::idle_model::culprit(&seen, &holder))?, None)
            }
            Fault::LeftoverView => {
                (lone::view(&seen, &holder).or_else(|| lone::views(&seen, &holder))?, None)
            }
            Fault::LeftoverGraph => (lone::graph(&seen, &holder, !question.rivals.is_empty())?, None),
            // Another result with the same history would keep it too.
            Fault::FinishedLoss if question.rivals.iter().any(|it| !it.links.contains(&Link::Graph)) => {
                return None;
            }
            Fault::FinishedLoss => (lone::finished_loss(&seen, &holder)?, None),
            Fault::FinishedInHandler => (crate::library::finished_handler(&seen, &holder)?, None),
            Fault::UsedEarly => (crate::early::culprit(&seen, &holder)?, None),
            Fault::Cycle => (cycle::culprit(&seen, &holder)?, None),
            Fault::View => (retained::views(&seen, &holder, question.siblings)?, None),
            Fault::Retained => (retained::objects(&seen, &holder)?, None),
        };
        let spoken = spoken::path(&holder, culprit.at.statement());
        let basis = if seen.saw(culprit.at) { Basis::Observed } else { Basis::Inferred };
        Some(Answer { basis, holder: rival.cloned().or(spoken), ..self.answer(culprit)? })
    }

    /// Growth that no Python object holds, known by where it was made and what is switched on.
    pub fn hidden_holder(
        &self,
        allocations: &[Vec<Frame>],
        step_loop: &[Frame],
    ) -> Option<(HiddenHolder, Answer)> {
        let (holder, culprit) = symptoms::hidden_holder(&Seen::new(self.project(), allocations, step_loop))?;
        Some((holder, self.answer(culprit)?))
    }

    /// The pack hook that gives autograd objects of this class, with their tensors' history.
    pub fn packer_of(&self, class: &str, allocations: &[Vec<Frame>]) -> Option<Answer> {
        self.answer(symptoms::packed_in(&Seen::new(self.project(), allocations, &[]), class)?)
    }

    /// The hook that this holder, which only native code refers to, is the table of.
    pub fn node_hook(&self, holder: &HolderPath) -> Option<Answer> {
        let project = self.project();
        self.answer(cycle::node_hook(&Seen::new(project, &[], &[]), &Holder::new(project, holder, &[], &[]))?)
    }

    /// The cause of a symptom that showed on this stack.
    pub fn by_symptom(&self, symptom: Symptom, near: &[Frame]) -> Option<Answer> {
        self.answer(symptoms::culprit(&Seen::new(self.project(), &[near.to_vec()], near), symptom)?)
    }

    /// The `del`, `empty_cache()` and `gc.collect()` of the step loop.
    pub fn futile_attempts(&self, step_loop: &[Frame]) -> Vec<Attempt> {
        let Some(step) = Seen::new(self.project(), &[], step_loop).step_loop else { return Vec::new() };
        let attempt = |node: Node| {
            let kind = match node.kind() {
                Kind::Delete if step.contains(node) && node.children().all(|it| it.is(Kind::Name)) => {
                    AttemptKind::Delete
                }
                Kind::Call if node.name() == "empty_cache" => AttemptKind::EmptyCache,
                Kind::Call if node.dotted().as_deref() == Some("gc.collect") => AttemptKind::Collect,
                _ => return None,
            };
            node.may_run().then(|| Attempt { spot: Spot::of(node), code: node.excerpt(), kind })
        };
        let mut nodes: Vec<_> = step.reach().into_iter().flat_map(Node::walk).collect();
        nodes.sort();
        nodes.dedup();
        nodes.into_iter().filter_map(attempt).collect()
    }

    /// Whether the source has the step loop, and that runs no function of this name.
    pub fn is_outside_steps(&self, function: &str, step_loop: &[Frame]) -> bool {
        let step = Seen::new(self.project(), &[], step_loop).step_loop;
        step.is_some_and(|step| step.reach().iter().all(|code| code.name() != function))
    }

    /// The calls that may have run whose dotted name, with imports resolved, ends with one of these.
    pub fn calls(&self, names: &[&str]) -> Vec<Spot> {
        let last_parts: Vec<_> = names.iter().map(|name| plain(name)).collect();
        let matches = |call: &Node| {
            let dotted =
                call.dotted().or(call.callee().map(|callee| callee.text().into())).unwrap_or_default();
            let ends_with =
                |name| dotted.strip_suffix(name).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
            names.iter().any(ends_with)
        };
        self.project().calls_of(&last_parts).into_iter().filter(matches).map(Spot::of).collect()
    }

    /// Whether this stack is in the statement at `spot` or, if that is a decorator, in a call of what it wraps.
    pub fn is_running(&self, spot: &Spot, stack: &[Frame]) -> bool {
        let project = self.project();
        let Some(statement) = project.statement_at(&spot.file, spot.line) else { return false };
        let is_decorator = statement.all(Role::Decorator).any(|it| it.line() == spot.line);
        let is_there = |line: Node| match is_decorator {
            true => line.find(statement.name()).any(|it| it.statement() == line && !it.is_written()),
            false => line == statement,
        };
        stack.iter().filter_map(|frame| project.statement_at(&frame.file, frame.line)).any(is_there)
    }

    /// Where a rare branch sets a size that this line then makes a tensor of.
    pub fn rare_size(&self, frame: &Frame) -> Option<Spot> {
        crate::rare_size::assignment(self.project().statement_at(&frame.file, frame.line)?).map(Spot::of)
    }

    /// Whether the line `from` is a branch, with a value that the line `to` computes with.
    pub fn is_branch_before(&self, from: &Frame, to: &Frame) -> bool {
        let [from, to] = [from, to].map(|frame| self.project().statement_at(&frame.file, frame.line));
        from.zip(to).is_some_and(|(from, to)| crate::rare_size::feeds(from, to))
    }

    /// Whether one of these lines runs only every so many turns, and so will run again.
    pub fn is_periodic(&self, stack: &[Frame]) -> bool {
        let mut lines = stack.iter().filter_map(|frame| self.project().statement_at(&frame.file, frame.line));
        lines.any(|line| line.repeats() && line.conditions().any(Node::is_periodic))
    }

    pub fn is_loop_header(&self, frame: &Frame) -> bool {
        self.project().statement_at(&frame.file, frame.line).is_some_and(|it| it.is(Kind::For))
    }

    pub fn stores_a_number(&self, frame: &Frame) -> bool {
        let line = self.project().statement_at(&frame.file, frame.line);
        line.filter(|it| matches!(it.kind(), Kind::Assign | Kind::AugAssign))
            .and_then(Node::value)
            .is_some_and(Node::is_scalar)
    }

    /// Whether this line is a simple statement that reads the variable.
    pub fn reads(&self, frame: &Frame, variable: &str) -> bool {
        let line =
            self.project().statement_at(&frame.file, frame.line).filter(|it| it.child(Role::Body).is_none());
        line.is_some_and(|line| line.find(variable).any(|it| it.is(Kind::Name) && !it.is_written()))
    }

    /// Whether this line makes an empty tensor that its function neither returns nor copies into, as it would a growing buffer.
    pub fn starts_blank(&self, frame: &Frame) -> bool {
        let line = self.project().statement_at(&frame.file, frame.line).filter(|it| it.is(Kind::Assign));
        line.is_some_and(|line| {
            let mut later = line.scope().walk().filter(|it| line.precedes(*it));
            let may_copy = |it: Node| {
                let is_new = |node: Node| line.all(Role::Target).any(|new| node.text() == new.text());
                // It may have another name by then.
                let is_filled = it.is_written()
                    && it.child(Role::Index).is_some_and(|it| it.walk().any(|it| it.is(Kind::Slice)));
                let may_fill = it.is(Kind::Call)
                    && (it.name().contains("copy")
                        || !it.targets().is_empty()
                        || it.keyword("out").is_some());
                is_filled || (may_fill || it.is(Kind::Return)) && it.walk().any(is_new)
            };
            line.value().is_some_and(|it| it.is_call(api::ALLOCATORS)) && !later.any(may_copy)
        })
    }

    /// Whether what this stack made for the holder owes nothing to what the holder had before.
    pub fn is_made_afresh(&self, holder: &HolderPath, stack: &[Frame]) -> bool {
        let lines = stack
            .iter()
            .filter_map(|frame| Some((frame, self.project().statement_at(&frame.file, frame.line)?)));
        let (frames, lines): (Vec<_>, Vec<_>) = lines.unzip();
        // The last value may come by any name, so nothing may be joined or copied into it.
        let may_extend = |(frame, line): (&&Frame, &Node)| {
            line.walk().any(|it| it.is_call(api::CONCATENATORS))
                || line.value().is_some_and(|it| it.is_call(api::ALLOCATORS)) && !self.starts_blank(frame)
        };
        !frames.first().zip(lines.first()).is_none_or(may_extend)
            && intended::is_made_afresh(&Holder::new(self.project(), holder, &[], &[]), &lines)
    }

    /// Says of a stack whether it is in a loop that runs each of the holder's models in turn.
    pub fn ensemble_loops(&self, holder: &HolderPath, is_weights: bool) -> impl Fn(&[Frame]) -> bool + use<> {
        let project = self.project();
        let lines = |it: Node| (Spot::of(it).file, it.line()..=it.last_line());
        let loops = Vec::from_iter(
            intended::ensemble_loops(&Holder::new(project, holder, &[], &[]), is_weights)
                .into_iter()
                .map(lines),
        );
        move |stack| {
            stack.iter().any(|frame| {
                loops.iter().any(|(file, lines)| *file == frame.file && lines.contains(&frame.line))
            })
        }
    }

    /// Whether the program may zero its gradients in place, so that old ones are still in use.
    pub fn reuses_gradients(&self) -> bool {
        let project = self.project();
        let is_kept = |call: &Node| call.argument(0, "set_to_none").is_some_and(|it| it.text() != "True");
        let is_gradient = |call: &Node| call.receiver().is_some_and(|it| it.find("grad").next().is_some());
        project.calls(&["zero_grad"]).iter().any(is_kept)
            || project.calls(&["zero_", "fill_"]).iter().any(is_gradient)
    }

    /// Where the holder's container is made.
    pub fn created_at(&self, holder: &HolderPath) -> Option<Spot> {
        Holder::new(self.project(), holder, &[], &[]).creation().map(|store| Spot::of(store.site))
    }

    /// Whether the program takes things out of the holder's container, or cuts it back.
    pub fn trims(&self, holder: &HolderPath) -> bool {
        Holder::new(self.project(), holder, &[], &[]).creation().is_some_and(|store| store.place.is_bounded())
    }

    /// Whether the last attribute on this path is one that a class of the program's makes.
    pub fn declares(&self, container: &HolderPath) -> bool {
        let objects = Holder::new(self.project(), container, &[], &[]).objects;
        let last = objects.iter().rfind(|object| matches!(object.via, Reference::Attribute(_)));
        last.is_some_and(|attribute| attribute.bindings.iter().any(|binding| binding.is_own_attribute()))
    }

    /// Where a dataset reads the holder's container to make a sample.
    pub fn read_at(&self, holder: &HolderPath) -> Option<Spot> {
        let reads = Holder::new(self.project(), holder, &[], &[]).creation()?.place.outermost().reads();
        let in_sample = |read: &Node| read.may_run() && read.runs_for_samples();
        reads
            .into_iter()
            .filter(in_sample)
            .find_map(|read| {
                read.under(Kind::Subscript, Role::Value)
                    .or(read.passed_to().filter(|call| call.name() != "len"))
            })
            .map(Spot::of)
    }

    /// One line of a file, without its ending.
    pub fn line(&self, file: &str, line: u32) -> Option<&str> {
        let (_, file) = self.files.get(file)?;
        file.text.get(file.line_span(line)?)
    }

    fn answer(&self, culprit: Culprit) -> Option<Answer> {
        let Culprit { at, advice, edits } = culprit;
        let patch = edits.and_then(|edits| self.patch(at.project, &edits));
        let answer = Answer { blame: Spot::of(at), basis: Basis::Inferred, advice, patch, holder: None };
        (!at.project.gave_up()).then_some(answer)
    }

    /// `None` unless the edits change something, none is lost in another, and every file still parses.
    fn patch(&self, project: &Project, edits: &[Edit]) -> Option<Patch> {
        let swallows = |outer: &Edit, inner: &Edit| {
            outer.file == inner.file
                && inner.span.is_empty()
                && outer.span.start < inner.span.start
                && inner.span.start < outer.span.end
        };
        if edits.iter().any(|outer| edits.iter().any(|inner| swallows(outer, inner))) {
            return None;
        }
        let mut patch = Patch::default();
        for index in edits.iter().map(|edit| edit.file).collect::<BTreeSet<_>>() {
            let file = &project.files[index];
            let after = apply_edits(&file.text, edits.iter().filter(|edit| edit.file == index));
            Project::default().add("", &after, true).ok()?;
            patch = patch.then(&Patch::of_file(&file.path, &self.files.get(&file.path)?.0, after)?).ok()?;
        }
        (!patch.is_empty()).then_some(patch)
    }
}
