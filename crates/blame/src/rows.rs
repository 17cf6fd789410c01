//! Follows a large result forward, through work that treats each row alone, to where it has become small. All of
//! that can be done a few rows at a time.

use whyoom_knowledge::api::{self, ELEMENTWISE};
use whyoom_source::{Edit, Kind, Node, Role};

use crate::sight;

/// One expression, perhaps spread over several statements by variables that are read once.
pub(crate) struct Rowwise<'a> {
    /// For each of those statements, the part that is followed into it and the largest part that is row by row.
    pieces: Vec<(Node<'a>, Node<'a>)>,
    ending: Ending,
}

/// What the last of it gives.
#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Rows,
    /// A few columns of a sorted whole, which keep that whole unless they are copied.
    Columns,
    /// Values and indices, which are unpacked.
    Pair,
    /// One number for all the rows, by the call that follows it.
    Total,
}

impl<'a> Rowwise<'a> {
    /// This expression as it stands.
    pub fn of(whole: Node<'a>) -> Self {
        Rowwise { pieces: vec![(whole, whole)], ending: Ending::Rows }
    }

    /// From `start`, whose first dimension is its rows, to the first reduction. `None` if rows are mixed on the way.
    pub fn reduced(start: Node<'a>) -> Option<Self> {
        Self::until(start, reduction)
    }

    /// Likewise, and on through further reductions that name a dimension after the first. `start` has at least `rank` of them.
    pub fn reduced_fully(start: Node<'a>, rank: usize) -> Option<Self> {
        let (mut whole, mut left) = (Self::reduced(start)?, rank.saturating_sub(1));
        // The last dimension may by now be the only one.
        let counts_from_end = |next: &Self| {
            next.pieces.iter().any(|(first, piece)| {
                piece
                    .walk()
                    .any(|it| (it.text() == "-1" || it.is_call(&["topk", "kthvalue"])) && !first.contains(it))
            })
        };
        while whole.ending == Ending::Rows
            && let Some(next) = Self::reduced(whole.end()).filter(|next| left > 1 || !counts_from_end(next))
        {
            (whole, left) = (whole.then(next)?, left.saturating_sub(1));
        }
        Some(whole)
    }

    /// Through one reduction, which leaves a number for each pair of rows, and on to the total of those.
    pub fn reduced_and_totalled(start: Node<'a>) -> Option<Self> {
        let pairs = Self::reduced(start).filter(|it| it.ending == Ending::Rows)?;
        let total = Self::totalled(pairs.end())?;
        pairs.then(total)
    }

    /// With `next`, which starts at its end.
    fn then(mut self, mut next: Self) -> Option<Self> {
        next.pieces[0].0 = self.pieces.pop()?.0;
        Some(Rowwise { pieces: [self.pieces, next.pieces].concat(), ending: next.ending })
    }

    /// Likewise to a sum, mean or extreme of everything. A sum may then differ in its last digit.
    pub fn totalled(start: Node<'a>) -> Option<Self> {
        let is_total = |(call, _): &(Node<'a>, _)| {
            call.is_call(&["sum", "mean", "max", "min"])
                && call.arguments().count() == usize::from(call.comes_from(&["torch"]))
        };
        Self::until(start, |value| applied(value).filter(is_total).map(|_| (value, Ending::Total)))
    }

    fn until(start: Node<'a>, end: impl Fn(Node<'a>) -> Option<(Node<'a>, Ending)>) -> Option<Self> {
        let (mut pieces, mut first, mut inner) = (Vec::new(), start, start);
        loop {
            if let Some((whole, ending)) = end(inner) {
                pieces.push((first, whole));
                return Some(Rowwise { pieces, ending });
            }
            inner = match same_rows(inner) {
                Some(outer) => outer,
                None => {
                    pieces.push((first, inner));
                    first = only_read(inner)?;
                    first
                }
            };
        }
    }

    /// The part of the first statement.
    pub fn start(&self) -> Node<'a> {
        self.pieces[0].1
    }

    pub fn is_one_statement(&self) -> bool {
        self.pieces.len() == 1
    }

    pub fn part_in(&self, statement: Node<'a>) -> Option<Node<'a>> {
        self.pieces.iter().map(|piece| piece.1).find(|part| part.statement() == statement)
    }

    pub fn end(&self) -> Node<'a> {
        self.pieces[self.pieces.len() - 1].1
    }

    /// All of it as one expression, with these edits to its start, and the edits that take out the statements before the last.
    fn inlined(&self, inner: &[Edit]) -> (String, Vec<Edit>) {
        let (mut text, mut edits) = (self.start().with_edits(inner), Vec::new());
        for (before, (read, piece)) in self.pieces.iter().zip(&self.pieces[1..]) {
            text = piece.with_edits(&[read.replaced(if is_atom(before.1) {
                text
            } else {
                format!("({text})")
            })]);
            edits.push(before.1.statement().removed());
        }
        (text, edits)
    }

    /// Computes it in a comprehension with this `for` clause. `inner` are the edits that make the start use its variables.
    pub fn in_parts(&self, inner: &[Edit], clause: &str) -> Option<Vec<Edit>> {
        let ((torch, imports), (each, removals)) = (self.start().importing("torch")?, self.inlined(inner));
        let joined = self.end().replaced(match self.ending {
            Ending::Pair => format!("map({torch}.cat, zip(*[{each} {clause}]))"),
            Ending::Rows => format!("{torch}.cat([{each} {clause}])"),
            Ending::Columns => format!("{torch}.cat([{each}.clone() {clause}])"),
            Ending::Total => {
                let name = applied(self.end())?.0.name();
                let by_row = if ["max", "min"].contains(&name) { format!("a{name}") } else { name.into() };
                let each = if is_atom(self.end()) { each } else { format!("({each})") };
                format!("{torch}.cat([{each}.flatten(1).{by_row}(1) {clause}])")
            }
        });
        Some([imports, removals, vec![joined]].concat())
    }

    /// The same work on `other`, if it would mean the same there, and the edits that leave only the value it started from.
    pub fn moved_to(&self, other: Node<'a>) -> Option<(String, Vec<Edit>)> {
        let value = self.pieces[0].0;
        let is_known = |(first, piece): &(Node<'a>, Node<'a>)| {
            let mut names = piece.walk().filter(|it| it.is(Kind::Name) && !first.contains(*it));
            names.all(|name| {
                name.comes_from(&["torch"])
                    && name.module() == other.module()
                    && name.owner().is(Kind::Module)
            })
        };
        let (text, mut edits) = self.inlined(&[value.replaced(other.suffixed("").text)]);
        edits.push(self.end().replaced(value.text()));
        let takes_many = self.end().walk().any(|it| it.is_call(&["topk"]));
        // It would overwrite a batch that the step still needs.
        let is_in_place = |it: Node| it.is(Kind::Call) && it.name().ends_with('_');
        (self.ending == Ending::Rows
            && !takes_many
            && !self.pieces.iter().any(|it| it.1.walk().any(is_in_place))
            && self.pieces.iter().all(is_known))
        .then_some((text, edits))
    }
}

fn is_atom(value: Node<'_>) -> bool {
    matches!(value.kind(), Kind::Call | Kind::Attribute | Kind::Subscript | Kind::Name)
}

/// The call of a method of this value, or of torch's function on it, with its other arguments by position.
fn applied(value: Node<'_>) -> Option<(Node<'_>, Vec<Node<'_>>)> {
    let of_torch = |call: &Node| call.comes_from(&["torch"]) && call.positional(0) == Some(value);
    let call = value.method_call().or(value.passed_to().filter(of_torch))?;
    let by_position = (0..).map_while(|at| call.positional(at)).filter(|it| *it != value).collect();
    let is_plain =
        |it: Node| it == value || it.walk().all(|it| !matches!(it.kind(), Kind::Call | Kind::Starred));
    (call.arguments().all(is_plain) && call.keyword("out").is_none()).then_some((call, by_position))
}

/// Whether this call works along one dimension, which is not the first.
fn is_along_rows(call: Node<'_>, by_position: &[Node<'_>]) -> bool {
    // These take another argument first.
    let at = usize::from(call.is_call(&["norm", "vector_norm", "topk", "kthvalue"]));
    match call.keyword("dim").or(by_position.get(at).copied()) {
        Some(dimension) => dimension.text().parse::<i64>().is_ok_and(|it| it > 0 || it == -1),
        None => call.is_call(&["topk", "kthvalue"]) && call.keyword("axis").is_none(),
    }
}

/// The result that is small.
fn reduction(value: Node<'_>) -> Option<(Node<'_>, Ending)> {
    let (call, _) = applied(value).filter(|(call, others)| is_along_rows(*call, others))?;
    if call.is_call(api::REDUCES_DIMENSION) {
        return Some((call, Ending::Rows));
    }
    if call.is_call(&["argsort"]) {
        let columns = same_rows(call).filter(|it| it.is(Kind::Subscript))?;
        let last = columns.child(Role::Index)?.children().last()?;
        let has_end = !last.text().ends_with(':') && !last.text().contains('-');
        return has_end.then_some((columns, Ending::Columns));
    }
    let outer = call.parent().filter(|_| call.is_call(api::SELECTS_ALONG_DIMENSION))?;
    let is_pair = |target: Node| target.is(Kind::Tuple) && !target.children().any(|it| it.is(Kind::Starred));
    match outer.kind() {
        Kind::Attribute if ["values", "indices"].contains(&outer.name()) => Some((outer, Ending::Rows)),
        Kind::Subscript if ["0", "1"].contains(&outer.child(Role::Index)?.text()) => {
            Some((outer, Ending::Rows))
        }
        Kind::Assign if matches!(outer.all(Role::Target).collect::<Vec<_>>()[..], [it] if is_pair(it)) => {
            Some((call, Ending::Pair))
        }
        _ => None,
    }
}

/// The expression around this value, if each of its rows comes from the same row of that and from no other.
fn same_rows(value: Node<'_>) -> Option<Node<'_>> {
    if let Some((call, others)) = applied(value) {
        // In place too, since nothing else reads the value.
        let name = call.name().trim_end_matches('_');
        let is_elementwise = (ELEMENTWISE.contains(&name) || api::ARITHMETIC.contains(&name))
            && call.arguments().all(|it| it == value || is_number(it));
        let is_softmax = call.is_call(&["softmax", "log_softmax"]) && is_along_rows(call, &others);
        return (is_elementwise || is_softmax).then_some(call);
    }
    let outer = value.parent()?;
    let keeps_rows = match outer.kind() {
        Kind::Operation => outer.children().all(|it| it == value || is_number(it)),
        // Only slices: one position would take a dimension away.
        Kind::Subscript => outer.child(Role::Index).is_some_and(|index| {
            let is_fixed = |it: Node| it.is(Kind::Slice) && it.children().all(|end| is_number(end));
            index.is(Kind::Tuple)
                && !outer.is_written()
                && index.children().next().is_some_and(|first| first.text() == ":")
                && index.children().all(is_fixed)
        }),
        _ => false,
    };
    keeps_rows.then_some(outer)
}

/// Whether this is a plain number on every way that it can get its value.
fn is_number(value: Node<'_>) -> bool {
    let is_literal = |it: Node| it.text().parse::<f64>().is_ok();
    let is_traced = |it: Node| matches!(it.kind(), Kind::Name | Kind::Param) && it.identities().len() > 1;
    match value.kind() {
        Kind::Operation => value.children().all(is_number),
        _ => value.identities().into_iter().all(|it| is_literal(it) || is_traced(it)),
    }
}

/// The one read of the variable that is given this value, if the value could as well be computed there.
fn only_read(value: Node<'_>) -> Option<Node<'_>> {
    let statement = value.under(Kind::Assign, Role::Value).filter(|it| it.is_statement())?;
    let [variable] = statement.all(Role::Target).collect::<Vec<_>>()[..] else { return None };
    let [read] = sight::reads_of_value(variable).filter(|_| variable.is(Kind::Name))?[..] else {
        return None;
    };
    let next =
        statement.onwards().nth(1).filter(|it| it.role() == statement.role() && *it == read.statement())?;
    let is_evaluated_once = |node: Node| {
        !matches!(
            node.kind(),
            Kind::Lambda | Kind::Comprehension | Kind::Generator | Kind::Choice | Kind::Format
        )
    };
    // What the statement calls first might change the operands.
    let acts_first = |node: Node| node.is(Kind::Call) && node.precedes(read) && !node.is_pure();
    (variable.bindings() == [variable]
        && next.child(Role::Body).is_none()
        && read.ancestors().take_while(|it| *it != next).all(is_evaluated_once)
        && !next.walk().any(acts_first))
    .then_some(read)
}
