//! Chooses, among the statements that store at a holder's path, the one that the run's evidence
//! points to.

use whyoom_evidence::{Frame, HolderPath};

use super::holder::{Holder, Hop, Stop};
use crate::analysis::flow::Origin;
use crate::analysis::places::{Path, Step};
use crate::analysis::stores::{How, Store};
use crate::rules::graph_kept;
use crate::syntax::{Code, Kind, Node, Role};

/// What each kind of evidence is worth, on the scale of [`Holder::agreement`].
const MADE_BY_ALLOCATING_LINE: u32 = 4;
const DERIVED_FROM_ALLOCATING_LINE: u32 = 2;
const IN_THE_STEP: u32 = 3;
const REPEATED: u32 = 4;
const WHERE_IT_GROWS: u32 = 2;
const FITS_THE_REST: u32 = 2;
const OUTERMOST_GROWTH: u32 = 8;
/// The program's own statement is a better answer than a call into a library.
const OWN_STORE: u32 = 6;
/// Smaller stacks add noise rather than evidence.
const STACKS_CONSIDERED: usize = 4;

/// Where in the source a run was stepping and allocating.
pub(super) struct Run<'a> {
    pub code: &'a Code,
    pub step_loop: Option<Node<'a>>,
    /// For each allocating stack, the user's statements on it, innermost first.
    pub allocating: Vec<Vec<Node<'a>>>,
}

/// A store that agrees with a holder.
pub(super) struct Match<'a, 'q> {
    pub store: Store<'a>,
    /// The stops after the stored object.
    pub rest: Vec<Stop<'q>>,
    /// Whether this is a call on a library's object, which does the storing itself.
    pub indirect: bool,
    pub score: u32,
    /// The type of the object that is changed, if the run gave it.
    pub container_type: &'q str,
    /// Whether that object is itself one of many in a container.
    pub in_record: bool,
}

impl<'a> Match<'a, '_> {
    pub fn new(store: Store<'a>, indirect: bool) -> Self {
        Match { store, rest: Vec::new(), indirect, score: 0, container_type: "", in_record: false }
    }
}

pub(super) fn statement_at<'a>(code: &'a Code, file: &str, line: u32) -> Option<Node<'a>> {
    let module = code.modules().find(|module| module.file().path == file)?;
    let span = module.file().line_span(line)?;
    module
        .walk()
        .rfind(|node| node.is_statement() && node.span().start < span.end && node.span().end > span.start)
}

/// The user's statements on a stack.
pub(super) fn statements<'a>(code: &'a Code, stack: &[Frame]) -> Vec<Node<'a>> {
    stack.iter().filter_map(|frame| statement_at(code, &frame.file, frame.line)).collect()
}

impl<'a> Run<'a> {
    pub fn new(code: &'a Code, allocations: &[Vec<Frame>], step_loop: &[Frame]) -> Run<'a> {
        let own_loop = |statement: Node<'a>| {
            let mut heading = statement.children().filter(|part| !part.is_statement()).flat_map(Node::walk);
            let comprehension = heading.find(|node| {
                matches!(node.kind(), Kind::Comprehension | Kind::Generator) && node.is_step_loop()
            });
            Some(statement).filter(|_| matches!(statement.kind(), Kind::For | Kind::While)).or(comprehension)
        };
        let step_loop = statements(code, step_loop).into_iter().find_map(|statement| {
            own_loop(statement)
                .or(statement.loops().next())
                .or(statement.function().filter(|def| def.is_batch_hook()))
        });
        let stacks =
            allocations.iter().map(|stack| statements(code, stack)).filter(|stack| !stack.is_empty());
        Run { code, step_loop, allocating: stacks.take(STACKS_CONSIDERED).collect() }
    }

    /// Whether an allocating stack passes through this code.
    pub fn allocates_in(&self, code: Node<'a>) -> bool {
        self.allocating.iter().flatten().any(|line| code.contains(*line) || *line == code.statement())
    }

    pub fn is_in_step(&self, node: Node<'a>) -> bool {
        self.step_loop.is_some_and(|cycle| cycle.runs(node)) || node.step_loop().is_some()
    }

    /// How closely this value comes from what the run saw allocated.
    fn provenance(&self, value: Node<'a>) -> u32 {
        let made = |nodes: Vec<Node<'a>>, stacks: &[Vec<Node<'a>>]| {
            let mut computed =
                nodes.into_iter().filter(|node| matches!(node.kind(), Kind::Call | Kind::Operation));
            computed.any(|node| stacks.iter().flatten().any(|line| *line == node.statement()))
        };
        let parts: Vec<_> = value.identities().into_iter().flat_map(graph_kept::items).collect();
        let unwrapped = |part: Node<'a>| {
            std::iter::successors(Some(part), |call| call.receiver()).flat_map(Node::identities)
        };
        let direct = parts.into_iter().flat_map(unwrapped).collect();
        if made(direct, &self.allocating[..self.allocating.len().min(1)]) {
            MADE_BY_ALLOCATING_LINE
        } else if made(value.ingredients(), &self.allocating) {
            DERIVED_FROM_ALLOCATING_LINE
        } else {
            0
        }
    }

    /// Whether the run or the source shows that steps run this statement.
    fn is_stepped(&self, site: Node<'a>) -> bool {
        let on_stack = site.function().is_some_and(|def| self.allocates_in(def) && def.name() != "__init__");
        self.is_in_step(site) || on_stack && site.repeats()
    }

    /// What speaks for a statement, whichever holder it stores at.
    pub fn evidence(&self, site: Node<'a>, value: Node<'a>) -> u32 {
        let repeats = if site.repeats() { REPEATED } else { u32::from(value.is(Kind::Comprehension)) };
        self.provenance(value) + u32::from(self.is_stepped(site)) * IN_THE_STEP + repeats
    }

    /// The stores at any point of the holder's path, best first.
    pub fn matches<'q>(&self, holder: &Holder<'q>) -> Vec<Match<'a, 'q>>
    where
        'a: 'q,
    {
        let spellings = holder.spellings(self.code);
        let own = self.code.stores().filter(|store| !store.value.is_blank() && !is_own_method(store.site));
        let handed = self.code.nodes().filter_map(as_store);
        let stores = own.map(|store| (store, false)).chain(handed.map(|store| (store, true)));
        let mut found: Vec<_> =
            stores.filter_map(|(store, indirect)| self.place(store, indirect, &spellings)).collect();
        found.sort_by_key(|found| std::cmp::Reverse(found.score));
        found
    }

    /// The stop that a store most likely makes.
    fn place<'q>(&self, store: Store<'a>, indirect: bool, spellings: &[Holder<'q>]) -> Option<Match<'a, 'q>> {
        let paths = paths(&store);
        let placings =
            spellings.iter().flat_map(|holder| (0..holder.stops.len()).map(move |at| (holder, at)));
        let scored = placings.filter_map(|(holder, at)| {
            let agreement =
                paths.iter().map(|path| holder.agreement(path, at)).max().filter(|score| *score > 0)?;
            Some((agreement + placing(&store, indirect, holder, at)?, holder, at))
        });
        let (score, holder, at) = scored.max_by_key(|(score, ..)| *score)?;
        // What is put into a new object matters less than what keeps that object.
        let keeps = !indirect && store.how != How::Set && holder.first_many() == Some(at);
        let keeps = keeps && self.is_stepped(store.site) && !store.place.is_bounded();
        Some(Match {
            score: score + self.evidence(store.site, store.value) + u32::from(keeps) * OUTERMOST_GROWTH,
            rest: holder.stops[at + 1..].to_vec(),
            container_type: at.checked_sub(1).map_or("", |before| holder.stops[before].type_name),
            in_record: holder.first_many().is_some_and(|many| many < at) && holder.stops[at].hop != Hop::Item,
            ..Match::new(store, indirect)
        })
    }

    /// For a holder whose names say nothing: the one place that collects what was allocated, or
    /// else the one call that hands it to a library.
    pub fn sole_collector<'q>(&self, holder: &Holder<'q>) -> Option<Match<'a, 'q>> {
        let collects =
            |store: &Store<'a>| store.how != How::Set && store.site.repeats() && !store.place.is_bounded();
        let is_filling = |node: &Node<'a>| {
            let consumed = node.is(Kind::Generator)
                && node.passed_to().is_some_and(|call| call.is_call(&["sum", "list", "tuple"]));
            (consumed || node.is(Kind::Comprehension))
                && self.step_loop.is_none_or(|cycle| cycle.contains(*node))
        };
        let filling = self.code.nodes().filter(is_filling).filter_map(|site| {
            Some(Store { site, how: How::Add, place: site, step: Some(Step::Item), value: site.value()? })
        });
        let is_allocated = |value: Node<'a>| self.provenance(value) == MADE_BY_ALLOCATING_LINE;
        let own: Vec<_> = self
            .code
            .stores()
            .filter(collects)
            .chain(filling)
            .filter(|store| is_allocated(store.value))
            .collect();
        let to_library = |call: &Node<'a>| {
            let is_builtin =
                call.receiver().is_none() && call.dotted().is_some_and(|name| !name.contains('.'));
            call.is(Kind::Call)
                && call.targets().is_empty()
                && !is_builtin
                && !call.comes_from(&["torch"])
                && self.is_stepped(*call)
        };
        let calls = self.code.every(Kind::Effect).filter_map(Node::value).filter(to_library);
        let handed = calls.filter(|call| call.arguments().any(is_allocated)).filter_map(as_store);
        let (indirect, candidates) = if own.is_empty() { (true, handed.collect()) } else { (false, own) };
        let [store] = <[Store; 1]>::try_from(candidates).ok()?;
        Some(Match { rest: holder.stops[holder.grows_at() + 1..].to_vec(), ..Match::new(store, indirect) })
    }
}

fn is_own_method(site: Node<'_>) -> bool {
    site.is(Kind::Call)
        && site
            .receiver()
            .is_some_and(|object| object.classes().iter().any(|class| class.method(site.name()).is_some()))
}

/// A call that hands something to an object, which may keep it.
fn as_store(call: Node<'_>) -> Option<Store<'_>> {
    let value = call.is(Kind::Call).then(|| call.arguments().find(|value| !value.is_blank()))??;
    let is_object = |callee: &Node| !callee.is(Kind::Attribute) || callee.identities().len() > 1;
    let place = call.callee().filter(is_object).or(call.receiver())?;
    Some(Store { site: call, how: How::Add, place, step: None, value })
}

fn paths<'a>(store: &Store<'a>) -> Vec<Path<'a>> {
    let (object, step) = match store.step {
        None if store.site.is(Kind::Call) => (store.place, None),
        None => store.place.last_step().map_or((store.place, None), |(object, step)| (object, Some(step))),
        step => (store.place, step),
    };
    let mut paths = object.aliases();
    paths.iter_mut().for_each(|path| path.steps.extend(step));
    paths
}

/// What speaks for a store being the one that makes the stop `at`; `None` if it cannot be.
fn placing(store: &Store<'_>, indirect: bool, holder: &Holder<'_>, at: usize) -> Option<u32> {
    let (grows_at, rest) = (holder.grows_at(), &holder.stops[at + 1..]);
    if indirect {
        let inside = matches!(rest.first()?.hop, Hop::Attribute(_) | Hop::Hidden) && at < grows_at;
        return (inside && store.site.repeats()).then_some(at as u32);
    }
    // A variable that a kept traceback or closure holds is bound as any other is.
    let in_traceback = holder.stops[..=at].iter().any(|stop| stop.hop == Hop::Attribute("__traceback__"));
    if in_traceback || at > grows_at && store.target().is_some_and(|target| target.is(Kind::Name)) {
        return None;
    }
    let constructs = store.place.is_own_attribute() && store.site.scope().name() == "__init__";
    if constructs && at > grows_at && holder.first_many().is_some() {
        return None;
    }
    let replaces_container = at < grows_at && store.how == How::Set;
    let builds = store.value.is(Kind::Comprehension) || store.value.is_call(&["list", "tuple"]);
    if replaces_container && !builds && store.target().is_none_or(|target| target.feedback().is_empty()) {
        return None;
    }
    let (inner, unexplained) = narrowed(store.value, rest);
    let is_display = matches!(inner.kind(), Kind::Dict | Kind::Tuple) || inner.is_blank();
    if is_display
        && store.how != How::Merge
        && unexplained.first().is_some_and(|stop| matches!(stop.hop, Hop::Key(_)))
        && inner == store.value
    {
        return None;
    }
    let explains = unexplained.is_empty() && !rest.is_empty();
    Some(OWN_STORE + u32::from(at >= grows_at) * WHERE_IT_GROWS + u32::from(explains) * FITS_THE_REST)
}

/// The part of a stored value that the stops lead to, as far as displays and constructors show it,
/// and the stops that are left.
pub(super) fn narrowed<'a, 's, 'q>(value: Node<'a>, stops: &'s [Stop<'q>]) -> (Node<'a>, &'s [Stop<'q>]) {
    let Some((first, rest)) = stops.split_first() else { return (value, stops) };
    let part_of = |whole: Node<'a>| match (whole.kind(), first.hop) {
        _ if whole.children().any(|part| part.is(Kind::Starred)) => None,
        (Kind::Tuple | Kind::List, Hop::Index(at)) => whole.children().nth(at),
        (Kind::Dict, Hop::Key(key)) => {
            whole.children().find(|pair| pair.child(Role::Index).is_some_and(|n| n.name() == key))?.value()
        }
        (Kind::Comprehension | Kind::Generator, Hop::Item | Hop::Key(_)) => {
            whole.value().map(|n| n.value().filter(|_| n.is(Kind::Pair)).unwrap_or(n))
        }
        (Kind::Call, Hop::Key(name) | Hop::Attribute(name)) if is_record(whole) => {
            whole.keyword(name).or_else(|| whole.positional(field_position(whole, name)?))
        }
        (Kind::Call, Hop::Index(at)) if is_record(whole) => whole.arguments().nth(at),
        _ => None,
    };
    // Only a variable that nothing else reads may be changed where it is made.
    let sole = |name: &Node<'a>| name.is(Kind::Name) && name.reads().len() == 1;
    let made = Some(value)
        .filter(sole)
        .map(|name| name.reaching())
        .and_then(|bound| bound.first().filter(|_| bound.len() == 1)?.given());
    let whole = made.filter(|origin: &Origin| origin.parts.is_empty()).map_or(value, |origin| origin.node);
    part_of(whole).map_or((value, stops), |part| narrowed(part, rest))
}

fn is_record(call: Node<'_>) -> bool {
    call.name() == "dict" || call.name().starts_with(char::is_uppercase) && !call.comes_from(&["torch"])
}

/// The position of the constructor's argument that becomes this attribute.
fn field_position(call: Node<'_>, name: &str) -> Option<usize> {
    let class = call.callee()?.definition()?;
    match class.method("__init__") {
        Some(init) => init.all(Role::Parameter).skip(1).position(|parameter| parameter.name() == name),
        None => class
            .all(Role::Body)
            .filter_map(|field| field.child(Role::Target))
            .position(|field| field.name() == name),
    }
}

/// The assignment that makes the holder's last named object.
pub(super) fn creation<'a>(code: &'a Code, path: &HolderPath) -> Option<Store<'a>> {
    let holder = Holder::new(path, &[], &[]);
    let named = holder.stops.iter().take_while(|stop| stop.hop != Hop::Item).count().checked_sub(1)?;
    let scored = code.stores().filter(|store| store.how == How::Set).filter_map(|store| {
        let score = paths(&store)
            .iter()
            .map(|path| holder.agreement(path, named))
            .max()
            .filter(|score| *score > 0)?;
        Some((std::cmp::Reverse(score), store))
    });
    scored.min_by_key(|(score, _)| *score).map(|(_, store)| store)
}
