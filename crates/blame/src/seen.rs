//! Where in the source a run was stepping, allocating and storing.

use whyoom_evidence::Frame;
use whyoom_rules::rules::graph_kept::items;
use whyoom_source::{Kind, Node, Project, Role};

use crate::shortlist::Shortlist;

/// Smaller stacks add noise rather than evidence.
const STACKS_CONSIDERED: usize = 4;

pub(crate) struct Seen<'a> {
    pub project: &'a Project,
    pub step_loop: Option<Node<'a>>,
    /// For each allocating stack, the user's statements on it, innermost first.
    pub allocating: Vec<Vec<Node<'a>>>,
    /// Likewise for the stack on which the holder was seen to grow.
    storing: Vec<Node<'a>>,
    /// And for the stack of the step loop, which may itself be a library's.
    stepping: Vec<Node<'a>>,
}

/// How closely a value comes from what the run saw allocated.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Provenance {
    Unknown,
    /// It is computed from what an allocating line made.
    Derived,
    /// It is what a line of the largest allocating stack made.
    Allocated,
}

fn statements<'a>(project: &'a Project, stack: &[Frame]) -> Vec<Node<'a>> {
    stack.iter().filter_map(|frame| project.statement_at(&frame.file, frame.line)).collect()
}

impl<'a> Seen<'a> {
    pub fn new(project: &'a Project, allocations: &[Vec<Frame>], step_loop: &[Frame]) -> Seen<'a> {
        let own_loop = |statement: Node<'a>| {
            let mut heading = statement.children().filter(|part| !part.is_statement()).flat_map(Node::walk);
            let comprehension = heading.find(|node| {
                matches!(node.kind(), Kind::Comprehension | Kind::Generator) && node.is_step_loop()
            });
            Some(statement).filter(|_| matches!(statement.kind(), Kind::For | Kind::While)).or(comprehension)
        };
        let stepping = statements(project, step_loop);
        let step_loop = stepping.iter().find_map(|&statement| {
            own_loop(statement)
                .or(statement.loops().next())
                .or(statement.function().filter(|def| def.is_batch_hook()))
        });
        let stacks =
            allocations.iter().map(|stack| statements(project, stack)).filter(|stack| !stack.is_empty());
        Seen {
            project,
            step_loop,
            allocating: stacks.take(STACKS_CONSIDERED).collect(),
            storing: Vec::new(),
            stepping,
        }
    }

    pub fn with_store(self, stack: &[Frame]) -> Seen<'a> {
        Seen { storing: statements(self.project, stack), ..self }
    }

    /// The statement that was seen to store: the innermost that does more than dispatch to a callback.
    pub fn store(&self) -> Option<Node<'a>> {
        self.storing.iter().find(|statement| !dispatches(**statement)).or(self.storing.first()).copied()
    }

    /// The call by which this function was running while the holder grew.
    pub fn caller_of(&self, function: Node<'a>) -> Option<Node<'a>> {
        let mut outwards = self.storing.iter().skip_while(|line| line.scope() != function);
        let [call] = outwards.nth(1)?.calls(&[function.name()])[..] else { return None };
        Some(call)
    }

    /// Whether this node's statement was running while the holder grew.
    pub fn saw(&self, node: Node<'a>) -> bool {
        self.storing.contains(&node.statement())
    }

    /// Whether the steps ran, or may have run, inside this function. Two stages may share one loop, so a whole stack decides.
    pub fn steps_in(&self, function: Node<'a>) -> bool {
        let is_whole = self.stepping.last().is_some_and(|line| line.scope().is(Kind::Module));
        self.stepping.iter().any(|line| function.contains(*line))
            || !is_whole && self.step_loop.is_some_and(|steps| function.runs(steps))
    }

    /// The outermost loop or other statement of this function or module that was running the steps.
    pub fn start_of_steps_in(&self, scope: Node<'a>) -> Option<Node<'a>> {
        let line = *self.stepping.iter().find(|line| line.scope() == scope)?;
        Some(line.loops().last().unwrap_or(line))
    }

    /// Whether the way to this function, which was running the steps, is through no loop, and has no other call beside it.
    pub fn enters_once(&self, function: Node<'a>) -> bool {
        let outwards = || self.stepping.iter().skip_while(|line| line.scope() != function);
        let is_called_once = |def: Node<'a>| {
            let names = [Kind::Name, Kind::Attribute]
                .into_iter()
                .flat_map(|kind| self.project.named(kind, def.name()));
            !def.is(Kind::Def) || names.filter(|it| !it.is_written()).count() == 1
        };
        outwards().all(|line| is_called_once(line.scope()))
            && outwards().skip(1).all(|line| line.loops().next().is_none())
    }

    /// The call by which this stack enters its outermost `forward`, if the line has only one that could.
    pub fn call_of_model(&self, stack: &[Node<'a>]) -> Option<Node<'a>> {
        let line = *stack.get(stack.iter().rposition(|line| line.scope().name() == "forward")? + 1)?;
        let may_be_model = |call: &Node<'a>| {
            let callee = call.callee().filter(|it| it.is(Kind::Name) || it.is_own_attribute());
            callee.is_some_and(|it| it.dotted().is_none())
                && call.targets().iter().all(|def| def.name() == "forward")
        };
        let calls = line.walk().filter(|node| node.statement() == line).filter(may_be_model);
        Shortlist::of(calls).prefer(|call| call.is_forward_pass()).sole()
    }

    /// Whether an allocating stack passes through this code.
    pub fn allocates_in(&self, code: Node<'a>) -> bool {
        self.allocating.iter().flatten().any(|line| code.contains(*line) || *line == code.statement())
    }

    pub fn is_in_step(&self, node: Node<'a>) -> bool {
        self.step_loop.is_some_and(|step| step.runs(node)) || node.step_loop().is_some()
    }

    /// Whether a step runs this, or a dataset does to make the step's samples.
    pub fn is_for_steps(&self, node: Node<'a>) -> bool {
        self.is_in_step(node) || node.runs_for_samples()
    }

    /// Whether the source shows that steps run this statement, or the run does.
    pub fn is_stepped(&self, site: Node<'a>) -> bool {
        let on_stack = site.function().is_some_and(|def| self.allocates_in(def) && def.name() != "__init__");
        self.is_in_step(site) || on_stack && site.repeats()
    }

    pub fn provenance(&self, value: Node<'a>) -> Provenance {
        let made = |nodes: Vec<Node<'a>>, stacks: &[Vec<Node<'a>>]| {
            let mut computed =
                nodes.into_iter().filter(|node| matches!(node.kind(), Kind::Call | Kind::Operation));
            computed.any(|node| stacks.iter().flatten().any(|line| *line == node.statement()))
        };
        let parts = value.identities().into_iter().flat_map(items);
        let unwrapped = |part: Node<'a>| {
            std::iter::successors(Some(part), |call| call.receiver()).flat_map(Node::identities)
        };
        // The project's own function may allocate much that it does not return.
        let results =
            parts.flat_map(unwrapped).filter(|node| !node.is(Kind::Call) || node.targets().is_empty());
        if made(results.collect(), &self.allocating[..self.allocating.len().min(1)]) {
            Provenance::Allocated
        } else if made(value.dependencies(), &self.allocating) {
            Provenance::Derived
        } else {
            Provenance::Unknown
        }
    }
}

/// Whether this statement only hands its function's arguments on, as `listener(value)` does. Such a
/// line serves every listener, so its caller is the one to change.
fn dispatches(statement: Node<'_>) -> bool {
    let is_parameter = |argument: Node| {
        let name = if argument.is(Kind::Starred) { argument.value() } else { Some(argument) };
        name.is_some_and(|name| {
            name.is(Kind::Name) && name.reaching().iter().all(|bound| bound.is(Kind::Param))
        })
    };
    statement.value().is_some_and(|call| {
        call.is(Kind::Call)
            && statement.child(Role::Target).is_none()
            && call.callee().is_some_and(|callee| !callee.is(Kind::Attribute) && callee.dotted().is_none())
            && call.arguments().next().is_some()
            && call.arguments().all(is_parameter)
    })
}
