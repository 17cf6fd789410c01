//! Which code runs once per step.

use whyoom_knowledge::api::{self, BACKWARD, EVALUATION_HOOKS, TRAINING_HOOKS};

use crate::model::Store;
use crate::syntax::{Kind, Node, Project, Role};

/// A loop of no more turns than this is a demonstration or a measurement, and cannot leak much.
const SHORT_LOOP: u64 = 20;

impl Project {
    /// The loops over batches, and the functions that code out of sight calls for each batch.
    pub fn step_loops(&self) -> Vec<Node<'_>> {
        let steps = |node: &Node| match node.kind() {
            Kind::For | Kind::While | Kind::Comprehension => node.is_step_loop(),
            _ => node.is_batch_hook() || node.is_step_function(),
        };
        self.modules()
            .flat_map(|module| module.cached("step loops", || module.walk().filter(steps).collect()))
            .filter(|node| node.may_run())
            .collect()
    }

    /// The stores that some step makes, each with its innermost step loop.
    pub fn stores_per_step(&self) -> Vec<(Store<'_>, Node<'_>)> {
        let mut code: Vec<_> = self.step_loops().into_iter().flat_map(Node::reach).collect();
        code.sort();
        code.dedup_by(|inner, outer| outer.contains(*inner));
        let stores =
            code.into_iter().flat_map(Node::walk).take_while(|_| !self.gave_up()).flat_map(Node::stores);
        stores.filter_map(|store| store.site.step_loop().map(|loop_node| (store, loop_node))).collect()
    }
}

impl<'a> Node<'a> {
    /// Whether this call starts a backward pass.
    pub fn is_backward(self) -> bool {
        self.is_call(BACKWARD) || self.is_call(&["grad"]) && self.comes_from(&["torch.autograd"])
    }

    /// The backward passes that running this node may start.
    pub fn backward_passes(self) -> Vec<Node<'a>> {
        let mut passes = self.project.calls(&[BACKWARD, &["grad"]].concat());
        passes.retain(|&call| call.is_backward() && self.runs(call));
        passes
    }

    /// Whether this is a method that a training framework calls for every batch.
    pub fn is_batch_hook(self) -> bool {
        self.is(Kind::Def) && (self.is_training_hook() || EVALUATION_HOOKS.contains(&self.name()))
    }

    fn is_training_hook(self) -> bool {
        let in_trainer = || self.scope().is(Kind::Class) && self.scope().inherits(api::is_trainer_base);
        TRAINING_HOOKS.contains(&self.name()) || self.name() == api::TRAINER_LOSS && in_trainer()
    }

    /// Whether this function trains on one batch, for a loop that is not in sight: an agent's `update`, say.
    fn is_step_function(self) -> bool {
        let runs_once = || api::SET_UP.contains(&self.name()) || self.name().starts_with("test");
        let has_no_loop = |pass: Node<'a>| {
            pass.is_call(BACKWARD) && pass.call_chain().iter().all(|node| node.loops().next().is_none())
        };
        self.is(Kind::Def)
            && self.project.mentions("backward")
            && self.cached_flag("is step function", || {
                self.name() != "backward"
                    && self.name() != "main"
                    && !runs_once()
                    && self.backward_passes().into_iter().any(has_no_loop)
                    && self.callers().is_empty()
            })
    }

    /// Whether each turn of this loop, or each call of this function, trains on a batch.
    pub fn trains(self) -> bool {
        match self.kind() {
            Kind::Def => self.is_training_hook() || self.is_step_function(),
            _ => self.cached_flag("trains", || !self.backward_passes().is_empty()),
        }
    }

    /// `model.eval()` or `model.train(False)`
    pub fn switches_to_evaluation(self) -> bool {
        match self.arguments().collect::<Vec<_>>()[..] {
            [] => self.is_call(&["eval"]),
            [mode] => self.is_call(&["train"]) && mode.text() == "False",
            _ => false,
        }
    }

    /// The calls `model.eval()` that are still in force at this node, as far as its function shows.
    pub fn evaluation_switches(self) -> Vec<Node<'a>> {
        let scope = self.scope();
        let mut switches = scope.calls(&["eval", "train"]);
        switches.retain(|call| call.scope() == scope && call.receiver().is_some() && call.precedes(self));
        let last_train =
            switches.iter().rposition(|call| call.name() == "train" && !call.switches_to_evaluation());
        switches.drain(..last_train.map_or(0, |at| at + 1));
        switches.retain(|call| {
            // `for network in networks: network.eval()`
            let over_models = call
                .loops()
                .next()
                .filter(|each| !each.contains(self) && call.conditions().all(|test| !each.contains(test)));
            call.switches_to_evaluation() && over_models.unwrap_or(*call).always_runs_before(self)
        });
        switches
    }

    /// Whether this loop is seen to have only a few turns.
    pub fn is_short_loop(self) -> bool {
        let is_small = |count: Node| {
            count
                .identities()
                .iter()
                .any(|node| node.text().parse().is_ok_and(|count: u64| count <= SHORT_LOOP))
        };
        let is_short = |source: &Node| match source.kind() {
            Kind::List | Kind::Tuple => source.children().next().is_some(),
            _ => {
                source.is_call(&["range"])
                    && source.positional(1).or(source.positional(0)).is_some_and(is_small)
            }
        };
        let sources = self.value().filter(|_| self.is(Kind::For)).map(Node::identities).unwrap_or_default();
        let stops_at_once = self.all(Role::Body).any(|it| it.text() == "break")
            && !self.walk().any(|it| it.text() == "continue");
        (stops_at_once || sources.iter().any(is_short)) && self.loops().all(Node::is_short_loop)
    }

    /// Whether this code steps an agent's environment.
    pub fn acts(self) -> bool {
        let mut steps = self.calls(&["step"]).into_iter().filter_map(Node::receiver);
        steps.any(|object| api::ENVIRONMENTS.contains(&object.name()))
    }

    /// Whether this is a long loop that runs a model which the program never trains.
    pub fn only_evaluates(self) -> bool {
        self.cached_flag("only evaluates", || {
            let mut passes = self.walk().filter(|it| it.is_forward_pass()).filter_map(Node::callee);
            // Another file may train on a loss that is computed through a fixed model.
            let names_loss = |it: Node| it.name().to_lowercase().contains("loss");
            self.uses_torch()
                && !self.is(Kind::Def)
                && !self.is_short_loop()
                && passes.any(|model| !self.contains_making_of(model) && model.is_only_evaluated())
                && !self.function().is_some_and(|def| def.walk().chain(def.class()).any(names_loss))
        })
    }

    /// Whether each turn of this loop has a model of its own, as a loop over layers or over an ensemble has.
    fn contains_making_of(self, model: Node<'a>) -> bool {
        model.path().base.reaching().into_iter().any(|bound| self.contains(bound))
    }

    /// Whether this loop goes over batches, rather than over layers, time or the like.
    pub fn is_step_loop(self) -> bool {
        self.cached_flag("is step loop", || {
            let source =
                if self.is(Kind::For) { self.value() } else { self.child(Role::Part).and_then(Node::value) };
            let switched =
                || !self.evaluation_switches().is_empty() || self.ancestors().any(Node::turns_gradients_off);
            let in_model = self.class().is_some_and(Node::is_module_class);
            // `range(0, len(data), batch_size)`
            let slices_batches = |range: Node| {
                range.is_call(&["range"]) && range.positional(2).is_some_and(|it| it.name().contains("batch"))
            };
            let is_over_data =
                || switched() || source.is_some_and(slices_batches) || self.acts() || self.only_evaluates();
            self.trains()
                || self.project.mentions_loaders() && source.is_some_and(Node::is_loader)
                || !in_model && is_over_data() && self.walk().any(Node::is_forward_pass)
        })
    }

    /// The innermost step loop, or framework hook, for each step of which this node runs.
    pub fn step_loop(self) -> Option<Node<'a>> {
        self.call_chain().into_iter().find_map(|node| {
            node.loops()
                .find(|loop_node| loop_node.is_step_loop())
                .or(node.function().filter(|def| def.is_batch_hook() || def.is_step_function()))
        })
    }

    /// Whether this node may run many times: in a loop, or in a function that a loop or a library calls.
    pub fn repeats(self) -> bool {
        let called_back = |def: Node<'a>| {
            let once = matches!(def.name(), "__init__" | "__post_init__" | "setup" | "main" | "prepare_data");
            !once && def.callers().is_empty() || def.name() == "forward"
        };
        self.call_chain().into_iter().any(|node| {
            node.loops().next().is_some()
                || node.scope().is(Kind::Lambda)
                || node.function().is_some_and(called_back)
        })
    }
}
