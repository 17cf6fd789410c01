//! Where a file's loops are. The recorder finds steps by watching stacks go round them.

use ruff_python_ast::visitor::{Visitor, walk_expr, walk_stmt};
use ruff_python_ast::{Expr, Stmt};
use ruff_text_size::{Ranged, TextRange};

#[derive(Clone, Debug, PartialEq)]
pub struct Loop {
    pub first_line: u32,
    pub last_line: u32,
    /// The first variable that a `for` statement binds.
    pub counter: Option<String>,
    pub comprehension: bool,
    /// A call such as `map` or `min(key=…)`, whose loop is in native code.
    pub native: bool,
    /// The first line of the innermost function or class around it, decorators included; 0 if none.
    pub scope_line: u32,
}

struct Finder {
    line_starts: Vec<usize>,
    scope_line: u32,
    loops: Vec<Loop>,
}

impl Finder {
    fn line(&self, offset: usize) -> u32 {
        self.line_starts.partition_point(|&start| start <= offset) as u32
    }

    fn add(&mut self, range: TextRange, mut target: Option<&Expr>, comprehension: bool) -> &mut Loop {
        while let Some(Expr::Tuple(tuple)) = target {
            target = tuple.elts.first();
        }
        self.loops.push_mut(Loop {
            first_line: self.line(range.start().into()),
            last_line: self.line(range.end().into()),
            counter: target.and_then(Expr::as_name_expr).map(|name| name.id.to_string()),
            comprehension,
            native: false,
            scope_line: self.scope_line,
        })
    }
}

impl Visitor<'_> for Finder {
    fn visit_stmt(&mut self, statement: &Stmt) {
        let outer = self.scope_line;
        match statement {
            Stmt::For(each) => _ = self.add(each.range(), Some(&each.target), false),
            Stmt::While(_) => _ = self.add(statement.range(), None, false),
            Stmt::FunctionDef(_) | Stmt::ClassDef(_) => self.scope_line = self.line(statement.start().into()),
            _ => {}
        }
        walk_stmt(self, statement);
        self.scope_line = outer;
    }

    fn visit_expr(&mut self, expression: &Expr) {
        if matches!(expression, Expr::ListComp(_) | Expr::SetComp(_) | Expr::DictComp(_) | Expr::Generator(_))
        {
            self.add(expression.range(), None, true);
        } else if calls_back(expression) {
            self.add(expression.range(), None, false).native = true;
        }
        walk_expr(self, expression);
    }
}

/// Whether this calls, or takes items from, something that calls a function for each item.
fn calls_back(expression: &Expr) -> bool {
    let Expr::Call(call) = expression else { return false };
    let name = match &*call.func {
        Expr::Name(name) => name.id.as_str(),
        Expr::Attribute(attribute) => attribute.attr.as_str(),
        _ => "",
    };
    matches!(name, "map" | "starmap" | "filter" | "reduce" | "accumulate")
        || (matches!(name, "min" | "max" | "sorted") && call.arguments.find_keyword("key").is_some())
        || call.arguments.args.iter().any(calls_back)
}

/// The loops of a file, outer ones first. What does not parse, such as a notebook's magics, is skipped.
pub fn loops(text: &str) -> Vec<Loop> {
    let line_starts = [0].into_iter().chain(text.match_indices('\n').map(|(at, _)| at + 1)).collect();
    let mut finder = Finder { line_starts, scope_line: 0, loops: Vec::new() };
    let parsed = ruff_python_parser::parse_unchecked_source(text, ruff_python_ast::PySourceType::Python);
    finder.visit_body(parsed.suite());
    finder.loops
}

#[cfg(test)]
mod tests {
    #[test]
    fn loops_know_their_lines_counters_and_scopes() {
        let text =
            "for epoch, _ in x:\n    @wrap\n    def f():\n        while a:\n            [b for b in c]\n";
        let found: Vec<_> =
            super::loops(text).into_iter().map(|l| (l.first_line, l.counter, l.scope_line)).collect();
        assert_eq!(found, [(1, Some("epoch".into()), 0), (4, None, 2), (5, None, 2)]);
    }
}
