//! A peak from combining every row of one tensor with every row of another, only to reduce each row's results.

use whyoom_evidence::Variable;
use whyoom_source::{Kind, Node, Origin, Role, closure};

use crate::advice::{Advice, Culprit};
use crate::rows::Rowwise;
use crate::seen::Seen;
use crate::values::may_act;

/// The peak falls by as much, at the cost of so many calls.
const CHUNKS: u32 = 16;
/// With fewer, chunks would not halve the peak with room to spare.
const FEWEST_ROWS: i64 = 4;
/// Reducing a shorter dimension, as of points in a plane, leaves a result that is itself much of the peak.
const NARROW: i64 = 8;

/// `(a[:, None] - b[None]).norm(dim=-1)` or `torch.cdist(a, b).argmin(1)`, from the line that allocated.
pub(crate) fn culprit<'a>(seen: &Seen<'a>, variables: &[Variable]) -> Option<Culprit<'a>> {
    let stack = seen.allocating.first()?;
    let statement = *stack.first()?;
    // The peak may come only with the reduction, a line later.
    let before = statement.parent()?.all(statement.role()).take_while(|it| *it != statement).last();
    let own = |statement: Node<'a>| statement.walk().filter(move |it| it.statement() == statement);
    own(statement).chain(before.into_iter().flat_map(own)).find_map(|operation| {
        let (rows, other, by_sample) = operands(operation, variables)?;
        // A call among the operands may itself be what made the peak.
        let is_other_work = |it: Node| {
            it.is(Kind::Call) && !it.is_pure() && !it.comes_from(&["torch"]) && it.role() != Role::Index
        };
        let source = new_dimension(rows).map_or(rows, |(_, source)| source);
        let count = sizes(source, variables).and_then(|it| it.first());
        if rows.walk().chain(other.walk()).any(is_other_work)
            || count.is_some_and(|count| *count < FEWEST_ROWS)
        {
            return None;
        }
        let is_similarity = operation.is_call(&["cosine_similarity"]);
        let is_narrow = new_dimension(rows).is_some()
            && sizes(source, variables).is_some_and(|it| matches!(it, [_, .., last] if *last < NARROW));
        let least_rank = batch_of(rows, variables)
            .filter(|_| operation.operator() != "@" && operation.is(Kind::Operation))
            .map_or(0, |it| it.1);
        let whole = match is_similarity {
            true => operation.argument(2, "dim").filter(is_last).map(|_| Rowwise::of(operation))?,
            false if is_narrow && let Some(whole) = Rowwise::reduced_and_totalled(operation) => whole,
            false => {
                Rowwise::reduced_fully(operation, least_rank).or_else(|| Rowwise::totalled(operation))?
            }
        };
        // A backward pass would keep every chunk's intermediate results.
        let has_no_graph = stack.iter().any(|line| line.gradients_are_off())
            || starts_detached(rows, variables) && starts_detached(other, variables);
        let is_tensor = rows.is_call(&["unsqueeze"])
            || operation.comes_from(&["torch"])
            || whole.start().keyword("dim").is_some()
            || is_known_tensor(rows)
            || other.is_call(&["t"])
            || rank(source, variables).is_some();
        let [part, others] = ["rows", "others"].map(|name| operation.fresh_name(name));
        let [chunks, of_other] = [rows, other].map(|it| it.suffixed(&format!(".chunk({CHUNKS})")).text);
        let edits = match by_sample {
            true => whole.in_parts(
                &[rows.replaced(&part), other.replaced(&others)],
                &format!("for {part}, {others} in zip({chunks}, {of_other})"),
            ),
            false => whole.in_parts(&[rows.replaced(&part)], &format!("for {part} in {chunks}")),
        };
        let advice = match new_dimension(rows) {
            Some(_) => Advice::BroadcastInChunks,
            None => Advice::PairsInChunks,
        };
        let edits = edits.filter(|_| is_tensor && has_no_graph && !may_act(other));
        Some(Culprit::new(whole.part_in(statement)?, advice, edits))
    })
}

/// The operand that gives the result its first dimension, the other, and whether that has the same one, as in a batch
/// of sets.
fn operands<'a>(operation: Node<'a>, variables: &[Variable]) -> Option<(Node<'a>, Node<'a>, bool)> {
    let both: Vec<_> = match operation.kind() {
        Kind::Operation => operation.children().collect(),
        Kind::Call if operation.comes_from(&["torch"]) => {
            (0..2).map_while(|at| operation.positional(at)).collect()
        }
        Kind::Call => operation.receiver().into_iter().chain(operation.positional(0)).collect(),
        _ => return None,
    };
    let [left, right] = both[..] else { return None };
    let batch = batch_of(left, variables).filter(|it| it.1 > 2 && Some(*it) == batch_of(right, variables));
    if operation.operator() == "@"
        || operation.is_call(&["cdist", "matmul", "mm", "bmm"]) && operation.targets().is_empty()
    {
        let is_foreign = operation.dotted().is_some() && !operation.comes_from(&["torch"]);
        let is_matrix = operation.name() == "mm" || rank(right, variables) == Some(2);
        let has_rows = batch.is_some() || is_matrix && rank(left, variables) != Some(1);
        return (has_rows && !is_foreign).then_some((left, right, batch.is_some()));
    }
    let broadcasts = operation.is(Kind::Operation)
        || operation.is_call(&["cosine_similarity"]) && operation.comes_from(&["torch"]);
    if batch.is_some() && new_dimension(left).zip(new_dimension(right)).is_some_and(|(a, b)| a.0 != b.0) {
        return operation.is(Kind::Operation).then_some((left, right, true));
    }
    let mut sides = [(left, right, false), (right, left, false)].into_iter();
    sides.find(|&(rows, other, _)| broadcasts && spreads_over(rows, other, variables))
}

/// The size of this tensor's first dimension and how many it has, by the variables that the run saw at the peak.
fn batch_of(value: Node<'_>, variables: &[Variable]) -> Option<(i64, usize)> {
    if let Some((at, source)) = new_dimension(value) {
        let added = value.child(Role::Index).map_or(1, |index| index.text().matches("None").count());
        return batch_of(source, variables).filter(|_| at > 0).map(|(size, rank)| (size, rank + added));
    }
    if value.is_call(&["transpose"]) {
        let keeps_first = value.arguments().all(|it| ["1", "2", "-1", "-2"].contains(&it.text()));
        return batch_of(value.receiver()?, variables).filter(|it| keeps_first && it.1 > 2);
    }
    sizes(value, variables).and_then(|sizes| Some((*sizes.first()?, sizes.len())))
}

fn sizes<'v>(value: Node<'_>, variables: &'v [Variable]) -> Option<&'v [i64]> {
    seen_as(value, variables).map(|it| &it.shape.sizes[..])
}

/// What the run saw in this variable at the peak.
fn seen_as<'v>(value: Node<'_>, variables: &'v [Variable]) -> Option<&'v Variable> {
    let function = value.function().map_or("<module>", Node::name);
    let is_it = |it: &&Variable| it.name == value.name() && it.function.rsplit('.').next() == Some(function);
    variables.iter().rfind(is_it).filter(|_| value.is(Kind::Name))
}

/// How many dimensions this tensor has, by the variables that the run saw at the peak.
fn rank(value: Node<'_>, variables: &[Variable]) -> Option<usize> {
    match value.kind() {
        Kind::Name => sizes(value, variables).map(<[_]>::len),
        Kind::Attribute if value.name() == "T" => rank(value.value()?, variables).or(Some(2)),
        Kind::Attribute if value.name() == "weight" => {
            value.value()?.identities().iter().any(|it| it.is_call(&["Embedding", "Linear"])).then_some(2)
        }
        Kind::Subscript if value.child(Role::Index)?.is(Kind::Slice) => rank(value.value()?, variables),
        Kind::Call if value.name() == "t" => Some(2),
        Kind::Call if value.is_call(&["detach", "float", "cpu", "transpose"]) => {
            rank(value.receiver()?, variables)
        }
        _ => None,
    }
}

/// Where this expression puts in a dimension of size one, and the tensor that it is given.
fn new_dimension(value: Node<'_>) -> Option<(usize, Node<'_>)> {
    if value.is_call(&["unsqueeze"]) {
        return Some((value.argument(0, "dim")?.text().parse().ok()?, value.receiver()?));
    }
    let index = value.child(Role::Index)?;
    let parts: Vec<_> = if index.is(Kind::Tuple) { index.children().collect() } else { vec![index] };
    let at = parts.iter().position(|part| part.text() == "None")?;
    parts.iter().all(|part| [":", "None"].contains(&part.text())).then_some((at, value.value()?))
}

/// Whether the first dimension of the result is that of `rows` alone.
fn spreads_over<'a>(rows: Node<'a>, other: Node<'a>, variables: &[Variable]) -> bool {
    match (new_dimension(rows), new_dimension(other)) {
        (Some((1, _)), Some((0, _))) => true,
        (Some((at @ 1.., source)), None) if let Some(lower) = rank(other, variables) => {
            (1..=rank(source, variables).unwrap_or(at)).contains(&lower)
        }
        // A layer's weight has two dimensions, and `rows` then at least four.
        (Some((2.., _)), None) => other.is(Kind::Attribute) && other.name() == "weight",
        _ => false,
    }
}

fn is_last(dimension: &Node<'_>) -> bool {
    ["-1", "2"].contains(&dimension.text())
}

/// An array can be indexed and summed in the same words, but has no `chunk`.
fn is_known_tensor(rows: Node<'_>) -> bool {
    let is_named = |names: &[&str]| {
        rows.dependencies().iter().any(|it| !it.is(Kind::Name) && names.contains(&it.name()))
    };
    rows.is_tensor() || is_named(&["detach"]) && !is_named(&["numpy", "array", "asarray"])
}

/// Whether this value has no history, by what it is computed from.
fn starts_detached(value: Node<'_>, variables: &[Variable]) -> bool {
    let mut is_detached = true;
    closure(Origin::whole(value), |origin| {
        let node = origin.node;
        let from = match node.kind() {
            _ if node.ends_history() || node.is_call(&["from_numpy"]) || node.is_scalar() => {
                return Vec::new();
            }
            _ if seen_as(node, variables).is_some_and(|it| it.requires_grad == Some(false)) => {
                return Vec::new();
            }
            // It hands on the history of a tensor, and is given an array.
            Kind::Call
                if node.is_call(&["as_tensor"]) && node.positional(0).is_some_and(is_annotated_array) =>
            {
                return Vec::new();
            }
            Kind::Call if node.is_call(&["normalize"]) && node.comes_from(&["torch"]) => {
                Vec::from_iter(node.positional(0))
            }
            Kind::Call if node.is_pure() && node.arguments().all(Node::is_scalar) => {
                Vec::from_iter(node.receiver())
            }
            Kind::Subscript => Vec::from_iter(node.value()),
            Kind::Attribute if node.name() == "T" => Vec::from_iter(node.value()),
            Kind::Operation => node.children().collect(),
            Kind::Name | Kind::Param => {
                is_detached &= !origin.sources().is_empty();
                return origin.sources();
            }
            _ => Vec::new(),
        };
        is_detached &= !from.is_empty();
        from.into_iter().map(Origin::whole).collect()
    });
    is_detached
}

fn is_annotated_array(value: Node<'_>) -> bool {
    let says_so = |it: &Node| it.child(Role::Annotation).is_some_and(|note| note.name() == "ndarray");
    value.is_array() || value.is(Kind::Name) && value.reaching().iter().all(says_so)
}
