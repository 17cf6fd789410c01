//! Where a file's loops are, and what their source says of them.

use ruff_python_ast::visitor::{Visitor, walk_expr, walk_stmt};
use ruff_python_ast::{Expr, ExprCall, Stmt};
use ruff_text_size::{Ranged, TextRange};
use rustc_hash::FxHashMap;
use whyoom_evidence::{LoopForm, LoopTrait};
use whyoom_knowledge::loops as known;

use crate::decoding::feeds_tokens_back;

#[derive(Debug, Default)]
pub struct Outline {
    /// Outer ones first.
    pub(crate) loops: Vec<Written>,
    /// Whether any name in the file suggests a model.
    pub(crate) mentions_model: bool,
    pub(crate) trains: bool,
    /// For each scope's first line: the last line on which it calls other code, and how often it does there.
    last_calls: FxHashMap<u32, (u32, u32)>,
}

/// A loop in the source.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Written {
    pub first_line: u32,
    /// The line on which its body begins; what comes before is its header.
    pub body_line: u32,
    pub last_line: u32,
    /// For a comprehension of one `for`: the line and column at which its element starts, and ends.
    pub element: Option<[(i32, i32); 2]>,
    pub form: LoopForm,
    pub variable: Option<Variable>,
    /// The first line of the innermost function or class around it, decorators included; 0 if none.
    pub scope_line: u32,
    pub in_method: bool,
    /// `while True`, with no way out.
    pub endless: bool,
    pub traits: Vec<LoopTrait>,
}

/// A variable that a `for` statement binds, and that nothing else in the loop does.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Variable {
    pub name: String,
    /// Whether it goes up by one with each turn, and from what if that is written out.
    pub index: Option<Option<i64>>,
}

impl Written {
    /// Whether an instruction is one that fetches the next item. Python 3.10 knows no columns.
    pub fn is_in_header(&self, line: u32, [start_line, start, end_line, end]: [i32; 4]) -> bool {
        match self.element.filter(|_| end_line > 0) {
            Some([first, last]) => (start_line, start) < first || (end_line, end) > last,
            None => line < self.body_line,
        }
    }

    pub fn has_line(&self, line: u32) -> bool {
        (self.first_line..=self.last_line).contains(&line)
    }
}

impl Outline {
    /// What does not parse, such as a notebook's magics, is skipped.
    pub fn of(text: &str) -> Outline {
        let line_starts = [0].into_iter().chain(text.match_indices('\n').map(|(at, _)| at + 1)).collect();
        let mut finder = Finder { text, line_starts, scope: Scope::default(), found: Outline::default() };
        let parsed = ruff_python_parser::parse_unchecked_source(text, ruff_python_ast::PySourceType::Python);
        finder.visit_body(parsed.suite());
        finder.found
    }

    /// Whether a scope calls other code once the call on this line has returned.
    pub(crate) fn goes_on_after(&self, scope_line: u32, line: u32) -> bool {
        self.last_calls.get(&scope_line).is_some_and(|&last| last > (line, 1))
    }

    /// Likewise once a loop has ended.
    pub(crate) fn goes_on_beyond(&self, written: &Written) -> bool {
        self.last_calls.get(&written.scope_line).is_some_and(|&(line, _)| line > written.last_line)
    }
}

#[derive(Clone, Copy, Default)]
struct Scope {
    line: u32,
    in_class: bool,
    is_async: bool,
}

struct Finder<'a> {
    text: &'a str,
    line_starts: Vec<usize>,
    scope: Scope,
    found: Outline,
}

impl Finder<'_> {
    fn line(&self, offset: impl Into<usize>) -> u32 {
        let offset = offset.into();
        self.line_starts.partition_point(|&start| start <= offset) as u32
    }

    fn position(&self, offset: usize) -> (i32, i32) {
        let line = self.line(offset);
        (line as i32, (offset - self.line_starts[line as usize - 1]) as i32)
    }

    fn add(&mut self, range: TextRange, form: LoopForm) -> &mut Written {
        let (first_line, last_line) = (self.line(range.start()), self.line(range.end()));
        let (scope_line, in_method) = (self.scope.line, self.scope.in_class);
        let written = Written {
            first_line,
            body_line: first_line,
            last_line,
            form,
            scope_line,
            in_method,
            ..Written::default()
        };
        self.found.loops.push_mut(written)
    }

    fn add_statement(&mut self, statement: &Stmt, header: &Expr, body: &[Stmt]) -> &mut Written {
        let header = self.text[TextRange::new(statement.start(), header.end())].to_lowercase();
        let body_line = body.first().map_or(0, |first| self.line(first.start()));
        let traits = [
            (LoopTrait::NamesEpochs, header.contains(known::EPOCH)),
            (LoopTrait::FeedsTokensBack, feeds_tokens_back(statement, body)),
            (LoopTrait::CallsBackward, always_calls(body, &|call| called(call) == known::BACKWARD)),
            (
                LoopTrait::CallsOptimizer,
                always_calls(body, &|call| known::is_optimizer_step(&self.text[call.range()])),
            ),
        ];
        let written = self.add(statement.range(), LoopForm::Statement);
        written.body_line = body_line;
        written.traits = traits.into_iter().filter_map(|(found, is_so)| is_so.then_some(found)).collect();
        written
    }
}

impl Visitor<'_> for Finder<'_> {
    fn visit_stmt(&mut self, statement: &Stmt) {
        let outer = self.scope;
        match statement {
            Stmt::For(each) => {
                // Coroutines take turns in one loop, each with a variable of its own.
                let variable = variable(&each.target, &each.iter, &each.body).filter(|_| !outer.is_async);
                self.add_statement(statement, &each.iter, &each.body).variable = variable;
            }
            Stmt::While(each) => {
                let endless = each.test.is_literal_expr() && !Contents::of(&each.body).leaves;
                self.add_statement(statement, &each.test, &each.body).endless = endless;
            }
            Stmt::FunctionDef(function) => {
                self.scope =
                    Scope { line: self.line(statement.start()), is_async: function.is_async, ..outer }
            }
            Stmt::ClassDef(_) => {
                self.scope = Scope { line: self.line(statement.start()), in_class: true, ..outer }
            }
            _ => {}
        }
        walk_stmt(self, statement);
        self.scope = outer;
    }

    fn visit_expr(&mut self, expression: &Expr) {
        match expression {
            Expr::ListComp(list) if list.generators.len() == 1 => {
                let (each, ends) = (&list.generators[0], [list.elt.start(), list.elt.end()]);
                let element = Some(ends.map(|offset| self.position(offset.into())));
                let written = self.add(list.range(), LoopForm::Comprehension);
                (written.variable, written.element) = (variable(&each.target, &each.iter, &[]), element);
            }
            Expr::ListComp(_) | Expr::SetComp(_) | Expr::DictComp(_) | Expr::Generator(_) => {
                self.add(expression.range(), LoopForm::Comprehension);
            }
            Expr::Call(call) => {
                self.found.trains |= known::starts_training(&self.text[call.func.range()]);
                if calls_back(expression) {
                    self.add(expression.range(), LoopForm::Native);
                }
                if !known::TIDYING.contains(&called(call)) {
                    let line = self.line(call.start());
                    let last = self.found.last_calls.entry(self.scope.line).or_default();
                    *last = (*last).max((line, if last.0 == line { last.1 + 1 } else { 1 }));
                }
            }
            Expr::Name(name) => self.found.mentions_model |= known::suggests_model(&name.id),
            Expr::Attribute(attribute) => self.found.mentions_model |= known::suggests_model(&attribute.attr),
            _ => {}
        }
        walk_expr(self, expression);
    }
}

/// The last name of what a call calls.
pub(crate) fn called(call: &ExprCall) -> &str {
    match &*call.func {
        Expr::Name(name) => name.id.as_str(),
        Expr::Attribute(attribute) => attribute.attr.as_str(),
        _ => "",
    }
}

/// Whether this calls, or takes items from, something that calls a function for each item.
fn calls_back(expression: &Expr) -> bool {
    let Expr::Call(call) = expression else { return false };
    let name = called(call);
    matches!(name, "map" | "starmap" | "filter" | "reduce" | "accumulate")
        || (matches!(name, "min" | "max" | "sorted") && call.arguments.find_keyword("key").is_some())
        || call.arguments.args.iter().any(calls_back)
}

/// Whether such a call is a statement of the block, under no condition and in no loop.
fn always_calls(block: &[Stmt], is_wanted: &dyn Fn(&ExprCall) -> bool) -> bool {
    block.iter().any(|statement| match statement {
        Stmt::Expr(expression) => expression.value.as_call_expr().is_some_and(is_wanted),
        Stmt::With(with) => always_calls(&with.body, is_wanted),
        _ => false,
    })
}

fn variable(target: &Expr, iterable: &Expr, body: &[Stmt]) -> Option<Variable> {
    let rebound = Contents::of(body).bound;
    let targets = target.as_tuple_expr().map_or(std::slice::from_ref(target), |tuple| &tuple.elts);
    targets.iter().enumerate().find_map(|(position, each)| {
        let name = each.as_name_expr()?.id.to_string();
        let index = index(iterable, target.is_tuple_expr()).filter(|_| position == 0);
        (!rebound.contains(&name)).then_some(Variable { name, index })
    })
}

/// Whether the items, or the first parts of unpacked ones, go up by one; and from what, if that is written out.
fn index(iterable: &Expr, unpacked: bool) -> Option<Option<i64>> {
    let call = iterable.as_call_expr()?;
    let literal = |start: &Expr| start.as_number_literal_expr()?.value.as_int()?.as_i64();
    let start = |position| call.arguments.find_argument_value("start", position).map_or(Some(0), literal);
    match (called(call), &*call.arguments.args) {
        (_, arguments) if arguments.iter().any(Expr::is_starred_expr) => None,
        ("range" | "trange", [_]) => Some(Some(0)),
        ("range" | "trange", [first, _]) => Some(literal(first)),
        ("count", [] | [_]) if call.arguments.find_keyword("step").is_none() => Some(start(0)),
        ("enumerate", _) if unpacked => Some(start(1)),
        (name, [inner, ..]) if known::PROGRESS_BARS.contains(&name) => index(inner, unpacked),
        _ => None,
    }
}

/// What a block has, at any depth.
#[derive(Default)]
struct Contents {
    bound: Vec<String>,
    leaves: bool,
}

impl Contents {
    fn of(block: &[Stmt]) -> Contents {
        let mut contents = Contents::default();
        contents.visit_body(block);
        contents
    }
}

impl Visitor<'_> for Contents {
    fn visit_stmt(&mut self, statement: &Stmt) {
        self.leaves |= matches!(statement, Stmt::Break(_) | Stmt::Return(_) | Stmt::Raise(_));
        walk_stmt(self, statement);
    }

    fn visit_expr(&mut self, expression: &Expr) {
        let bound = expression.as_name_expr().filter(|name| !name.ctx.is_load());
        self.bound.extend(bound.map(|name| name.id.to_string()));
        walk_expr(self, expression);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn variable_of(text: &str) -> Option<(String, Option<Option<i64>>)> {
        Outline::of(text).loops[0].variable.clone().map(|variable| (variable.name, variable.index))
    }

    #[test]
    fn loops_know_their_lines_and_scopes() {
        let text =
            "for epoch, _ in x:\n    @wrap\n    def f():\n        while a:\n            [b for b in c]\n";
        let found: Vec<_> = Outline::of(text).loops.iter().map(|l| (l.first_line, l.scope_line)).collect();
        assert_eq!(found, [(1, 0), (4, 2), (5, 2)]);
    }

    #[test]
    fn a_variable_counts_turns_only_if_the_loop_alone_sets_it() {
        assert_eq!(variable_of("for i in tqdm(range(1, n)): f()"), Some(("i".into(), Some(Some(1)))));
        assert_eq!(variable_of("for i, x in enumerate(xs, start=k): f()"), Some(("i".into(), Some(None))));
        assert_eq!(variable_of("for i in range(0, n, 32): f()"), Some(("i".into(), None)));
        assert_eq!(variable_of("for x, y in loader: x = x.cuda()"), Some(("y".into(), None)));
        assert_eq!(variable_of("for _ in range(2):\n    for _ in range(24): f()"), None);
    }

    #[test]
    fn only_what_every_turn_does_is_a_trait() {
        let traits = |text: &str| Outline::of(text).loops[0].traits.clone();
        assert_eq!(traits("while go:\n    scaler.step(optimizer)"), [LoopTrait::CallsOptimizer]);
        assert_eq!(traits("for e in range(args.epochs):\n    scheduler.step()"), [LoopTrait::NamesEpochs]);
        assert_eq!(traits("for x in xs:\n    if x: loss.backward()"), []);
    }

    #[test]
    fn printing_is_no_further_work() {
        let outline = Outline::of("load()\ntrain(prepare())\nprint(len(x))\n");
        assert_eq!([1, 2, 3].map(|line| outline.goes_on_after(0, line)), [true, true, false]);
    }
}
