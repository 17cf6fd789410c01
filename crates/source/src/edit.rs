//! Changes to source text, made from the nodes that they change.

use std::ops::Range;

use crate::syntax::{Kind, Node, Role};

/// Text to put in place of some bytes of a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Edit {
    /// Its position among the project's files.
    pub file: usize,
    pub span: Range<usize>,
    pub text: String,
}

/// `text` after the edits. One that repeats or overlaps an earlier one is left out.
pub fn apply_edits<'e>(text: &str, edits: impl IntoIterator<Item = &'e Edit>) -> String {
    let mut sorted: Vec<&Edit> = Vec::new();
    for edit in edits {
        if !sorted.iter().any(|other| (&other.span, &other.text) == (&edit.span, &edit.text)) {
            sorted.push(edit);
        }
    }
    sorted.sort_by_key(|edit| (edit.span.start, edit.span.end));
    let (mut result, mut done) = (String::with_capacity(text.len()), 0);
    for edit in sorted {
        if let Some(kept) = text.get(done..edit.span.start) {
            result.extend([kept, &edit.text]);
            done = edit.span.end;
        }
    }
    result + text.get(done..).unwrap_or_default()
}

impl Node<'_> {
    fn edit(self, span: Range<usize>, text: impl Into<String>) -> Edit {
        Edit { file: self.file_index(), span, text: text.into() }
    }

    pub fn replaced(self, text: impl Into<String>) -> Edit {
        self.edit(self.span(), text)
    }

    /// This node's text after these edits, which are all inside it.
    pub fn with_edits(self, edits: &[Edit]) -> String {
        let text = apply_edits(&self.file().text[..self.span().end], edits);
        text[self.span().start..].to_owned()
    }

    pub fn wrapped(self, function: &str) -> Edit {
        self.replaced(format!("{function}({})", self.text()))
    }

    /// This expression followed by `suffix`, such as `.detach()`, in brackets if it needs them.
    pub fn suffixed(self, suffix: &str) -> Edit {
        match self.kind() {
            Kind::Name | Kind::Attribute | Kind::Subscript | Kind::Call => {
                self.replaced(format!("{}{suffix}", self.text()))
            }
            _ => self.replaced(format!("({}){suffix}", self.text())),
        }
    }

    /// This call with one more keyword argument.
    pub fn with_keyword(self, keyword: &str) -> Option<Edit> {
        let close = self.span().end - 1;
        let Some(last) = self.all(Role::Argument).max_by_key(|argument| argument.span().end) else {
            return Some(self.edit(close..close, keyword));
        };
        // After an argument in brackets of its own, the place is not at its end.
        let tail = &self.file().text[last.span().end..close];
        (!tail.contains(')')).then(|| self.edit(last.span().end..last.span().end, format!(", {keyword}")))
    }

    /// This call without one of its keyword arguments.
    pub fn without_keyword(self, name: &str) -> Option<Edit> {
        Some(self.keyword(name)?.parent()?.item_removed())
    }

    /// Takes out this argument or this item of a display, with its comma.
    pub fn item_removed(self) -> Edit {
        let (text, span) = (&self.file().text, self.span());
        let after = text[span.end..]
            .trim_start()
            .strip_prefix(',')
            .map(|rest| text.len() - rest.trim_start_matches(' ').len());
        let before = text[..span.start].trim_end_matches(' ').strip_suffix(',').map(str::len);
        let span = after.map(|end| span.start..end).or(before.map(|start| start..span.end)).unwrap_or(span);
        let line = self.file().line_around(span.start);
        let is_alone = text.get(line.clone()).is_some_and(|line| line.trim() == text[span.clone()].trim());
        let next = self.file().line_span(self.line() + 1).filter(|_| is_alone);
        self.edit(next.map_or(span, |next| line.start..next.start), "")
    }

    /// The indentation of a statement that has its lines to itself.
    fn indentation(self) -> Option<String> {
        let (file, span) = (self.file(), self.span());
        let before = &file.text[file.line_around(span.start).start.min(span.start)..span.start];
        let after = file.text.get(span.end..file.line_around(span.end).end)?.trim_start();
        let alone = before.trim().is_empty() && (after.is_empty() || after.starts_with('#'));
        (alone && !self.text().starts_with("elif")).then(|| before.into())
    }

    /// One level of indentation, as this file writes it.
    fn indent_unit(self) -> String {
        // A file may have tabs in one function and spaces in another.
        let own = self.module().all(Role::Body).find(|block| block.contains(self));
        let blocks = own.into_iter().chain(self.module().all(Role::Body));
        blocks
            .filter_map(|block| block.child(Role::Body)?.indentation())
            .find(|unit| !unit.is_empty())
            .unwrap_or_else(|| "    ".into())
    }

    /// `lines` at this statement's indentation, where a tab stands for one more level.
    fn laid_out(self, lines: &str) -> Option<Vec<String>> {
        let (indent, unit) = (self.indentation()?, self.indent_unit());
        let indented = |line: &str| {
            if line.is_empty() { String::new() } else { format!("{indent}{}", line.replace('\t', &unit)) }
        };
        Some(lines.lines().map(indented).collect())
    }

    pub fn followed_by(self, lines: &str) -> Option<Edit> {
        let (end, newline) = (self.file().line_around(self.span().end).end, self.file().newline());
        Some(self.edit(end..end, format!("{newline}{}", self.laid_out(lines)?.join(newline))))
    }

    pub fn preceded_by(self, lines: &str) -> Option<Edit> {
        let (start, newline) = (self.file().line_around(self.span().start).start, self.file().newline());
        Some(self.edit(start..start, format!("{}{newline}", self.laid_out(lines)?.join(newline))))
    }

    /// This statement as the body of `header`, such as `with torch.no_grad():`.
    pub fn nested_in(self, header: &str) -> Option<Vec<Edit>> {
        // Indenting the lines of a string would change it.
        if self
            .walk()
            .any(|node| matches!(node.kind(), Kind::Text | Kind::Format) && node.line() != node.last_line())
        {
            return None;
        }
        let (mut edits, unit) = (vec![self.preceded_by(header)?], self.indent_unit());
        let lines = (self.line()..=self.last_line()).filter_map(|line| self.file().line_span(line));
        edits.extend(
            lines.filter(|line| !line.is_empty()).map(|line| self.edit(line.start..line.start, unit.clone())),
        );
        // This changes nothing, but shows that a line which another patch adds at the block's end would be left outside.
        let end = self.file().line_around(self.span().end).end;
        edits.push(self.edit(end..end, String::new()));
        Some(edits)
    }

    /// Runs `lines` once this statement is done, even if it returns.
    pub fn finished_with(self, lines: &str) -> Option<Vec<Edit>> {
        if self.is(Kind::Jump) {
            return Some(vec![self.preceded_by(lines)?]);
        }
        if !self.walk().any(|node| node.is(Kind::Return) && node.scope() == self.scope()) {
            return Some(vec![self.followed_by(lines)?]);
        }
        let mut edits = self.nested_in("try:")?;
        edits.push(self.followed_by(&format!("finally:\n\t{}", lines.replace('\n', "\n\t")))?);
        Some(edits)
    }

    /// Takes out the lines of this node, which must be alone on them, but for a comment.
    pub fn lines_removed(self) -> Edit {
        let file = self.file();
        let (first, last) = (file.line_around(self.span().start), file.line_around(self.span().end));
        let comment = file.text[self.span().end..last.end].trim_start();
        if comment.starts_with('#') {
            let indent = file.text[first.clone()].len() - file.text[first.clone()].trim_start().len();
            return self.edit(first.start + indent..last.end - comment.len(), "");
        }
        let end = file.line_span(self.last_line() + 1).map_or(last.end, |next| next.start);
        self.edit(first.start..end, "")
    }

    /// Takes out this statement, leaving `pass` if its block would be empty.
    pub fn removed(self) -> Edit {
        let alone = self.parent().is_some_and(|block| block.all(self.role()).count() == 1);
        if alone || self.indentation().is_none() { self.replaced("pass") } else { self.lines_removed() }
    }

    /// The name by which this file knows a top-level module, and the import to add if it has none.
    pub fn importing(self, module: &str) -> Option<(String, Vec<Edit>)> {
        let top = self.module();
        let imports = || top.all(Role::Body).flat_map(Node::children).filter(|node| node.is(Kind::Import));
        if let Some(import) = imports().find(|import| import.imported() == Some(module) && *import < self) {
            return (!self.may_lose(import)).then(|| (import.name().into(), Vec::new()));
        }
        if top.find(module).any(|node| node.is_written() && !node.is(Kind::Attribute)) {
            return None;
        }
        let first =
            imports().find(|import| import.imported().is_some_and(|name| !name.starts_with("__future__")));
        let is_preamble = |statement: &Node| {
            statement.text().starts_with("from __future__")
                || statement.value().is_some_and(|value| statement.is(Kind::Effect) && value.is(Kind::Text))
        };
        let first = first
            .map(Node::statement)
            .filter(|first| *first < self)
            .or_else(|| top.all(Role::Body).find(|statement| !is_preamble(statement)))?;
        Some((module.into(), vec![first.preceded_by(&format!("import {module}"))?]))
    }

    /// Whether that import's name may mean something else here, or nothing yet: a function's later `import torch.onnx`
    /// makes `torch` a variable of that function.
    fn may_lose(self, import: Node<'_>) -> bool {
        let is_same = |other: &Node| other.is(Kind::Import) && other.imported() == import.imported();
        let mut bindings =
            self.module().find(import.name()).filter(|it| it.binds() && it.scope().contains(self));
        let is_own = |it: &Node| it.binds() && !it.scope().is(Kind::Module) && it.scope().contains(self);
        let first_own = self.module().find(import.name()).find(is_own);
        bindings.any(|it| !is_same(&it)) || first_own.is_some_and(|it| !it.precedes(self))
    }

    /// Whether other code may run while this node is under way, with any switch that is put around it.
    pub fn suspends(self) -> bool {
        self.walk().any(|it| {
            it.is(Kind::Yield) || ["await ", "async "].iter().any(|word| it.text().starts_with(word))
        })
    }

    /// A variable name that this file does not use yet.
    pub fn fresh_name(self, wanted: &str) -> String {
        let numbered = (2..).map(|number| format!("{wanted}{number}"));
        let mut names = [wanted.to_string()].into_iter().chain(numbered);
        names.find(|name| self.module().find(name).next().is_none()).unwrap_or_default()
    }

    /// This node's text, short enough for a sentence.
    pub fn excerpt(self) -> String {
        const LONGEST: usize = 48;
        let text = self.text().split_whitespace().collect::<Vec<_>>().join(" ");
        match text.char_indices().nth(LONGEST) {
            Some((cut, _)) => format!("{}…", &text[..cut]),
            None => text,
        }
    }

    /// The excerpt in backticks.
    pub fn quoted(self) -> String {
        format!("`{}`", self.excerpt())
    }
}
