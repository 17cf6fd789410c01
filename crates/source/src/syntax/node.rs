//! A handle on one node of the tree.

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};
use std::ops::Range;

use super::modules::Import;
use super::{Entry, File, Kind, Project, Role};

/// Questions that lead to further questions stop here, which bounds the stack.
const MAX_OPEN_QUESTIONS: u32 = 24;

/// Nodes are ordered as they start in the source, parents first.
#[derive(Clone, Copy)]
pub struct Node<'a> {
    pub project: &'a Project,
    pub(super) id: u32,
}

impl<'a> Node<'a> {
    fn entry(self) -> &'a Entry {
        &self.project.entries[self.id as usize]
    }

    pub fn kind(self) -> Kind {
        self.entry().kind
    }

    pub fn is(self, kind: Kind) -> bool {
        self.kind() == kind
    }

    pub fn role(self) -> Role {
        self.entry().role
    }

    pub fn is_written(self) -> bool {
        self.entry().written
    }

    pub fn file(self) -> &'a File {
        &self.project.files[self.entry().file as usize]
    }

    pub fn span(self) -> Range<usize> {
        self.entry().span.start as usize..self.entry().span.end as usize
    }

    pub fn name_span(self) -> Range<usize> {
        self.entry().name.start as usize..self.entry().name.end as usize
    }

    pub fn text(self) -> &'a str {
        &self.file().text[self.span()]
    }

    /// The identifier that the node bears, or a plain string's contents; otherwise empty.
    pub fn name(self) -> &'a str {
        &self.file().text[self.name_span()]
    }

    /// The dotted name that an import stands for.
    pub fn imported(self) -> Option<&'a str> {
        self.import().map(|import| import.dotted.as_str())
    }

    pub(crate) fn import(self) -> Option<&'a Import> {
        self.project.imports.get(&self.id)
    }

    /// The position of its file in the project.
    pub fn file_index(self) -> usize {
        self.entry().file as usize
    }

    /// False only of code that [`Project::assume_ran`] has ruled out.
    pub fn may_run(self) -> bool {
        let dead = self.project.dead_code.borrow();
        dead.is_empty() || !self.upwards().any(|node| dead.contains(&node.id))
    }

    pub fn line(self) -> u32 {
        self.file().line_of(self.span().start)
    }

    pub fn last_line(self) -> u32 {
        self.file().line_of(self.span().end)
    }

    pub fn parent(self) -> Option<Node<'a>> {
        (!self.is(Kind::Module)).then(|| self.project.node(self.entry().parent))
    }

    /// The parent, if it is of this kind and this node has that role in it.
    pub fn under(self, kind: Kind, role: Role) -> Option<Node<'a>> {
        self.parent().filter(|parent| parent.is(kind) && self.role() == role)
    }

    pub fn ancestors(self) -> impl Iterator<Item = Node<'a>> {
        self.upwards().skip(1)
    }

    /// This node and then its ancestors.
    pub fn upwards(self) -> impl Iterator<Item = Node<'a>> {
        std::iter::successors(Some(self), |node| node.parent())
    }

    /// This node and then its later siblings.
    pub fn onwards(self) -> impl Iterator<Item = Node<'a>> {
        let end = self.parent().map_or(0, |parent| parent.entry().after);
        std::iter::successors(Some(self), move |node| {
            node.project
                .charged(&[node.entry().after])
                .first()
                .copied()
                .filter(|&id| id < end)
                .map(|id| node.project.node(id))
        })
    }

    /// This statement and the later ones of its block, without an `else` or the like that follows.
    pub fn rest_of_block(self) -> impl Iterator<Item = Node<'a>> {
        self.onwards().filter(move |later| later.role() == self.role())
    }

    pub fn children(self) -> impl Iterator<Item = Node<'a>> {
        let first = (self.id + 1 < self.entry().after).then(|| self.project.node(self.id + 1));
        first.into_iter().flat_map(Node::onwards)
    }

    pub fn all(self, role: Role) -> impl Iterator<Item = Node<'a>> {
        self.children().filter(move |child| child.role() == role)
    }

    pub fn child(self, role: Role) -> Option<Node<'a>> {
        self.all(role).next()
    }

    pub fn value(self) -> Option<Node<'a>> {
        self.child(Role::Value)
    }

    /// This node and everything in it.
    pub fn walk(self) -> impl DoubleEndedIterator<Item = Node<'a>> {
        (self.id..self.entry().after).map(move |id| self.project.node(id))
    }

    /// Everything in this node that bears a name.
    pub fn find(self, name: &str) -> impl DoubleEndedIterator<Item = Node<'a>> + use<'a> {
        let ids = self.project.ids_named(name);
        let (from, to) =
            (ids.partition_point(|&id| id < self.id), ids.partition_point(|&id| id < self.entry().after));
        self.project.charged(&ids[from..to]).iter().map(move |&id| self.project.node(id))
    }

    /// The calls in this node of anything with one of these names.
    pub fn calls(self, names: &[&str]) -> Vec<Node<'a>> {
        let mut calls: Vec<_> =
            names.iter().flat_map(|name| self.find(name)).filter(|n| n.is(Kind::Call)).collect();
        calls.sort();
        calls
    }

    pub fn contains(self, other: Node<'_>) -> bool {
        (self.id..self.entry().after).contains(&other.id)
    }

    /// Whether this node ends before the other starts.
    pub fn precedes(self, other: Node<'_>) -> bool {
        self.entry().after <= other.id
    }

    pub fn is_statement(self) -> bool {
        matches!(self.role(), Role::Body | Role::Else | Role::Finally)
    }

    pub fn statement(self) -> Node<'a> {
        self.upwards().find(|node| node.is_statement()).unwrap_or(self)
    }

    /// The function, lambda, class or module whose code this node is part of.
    pub fn scope(self) -> Node<'a> {
        self.project.node(self.entry().scope)
    }

    pub fn module(self) -> Node<'a> {
        std::iter::successors(Some(self), |node| (!node.is(Kind::Module)).then(|| node.scope()))
            .last()
            .unwrap_or(self)
    }

    pub fn function(self) -> Option<Node<'a>> {
        self.ancestors().find(|node| node.is(Kind::Def))
    }

    pub fn class(self) -> Option<Node<'a>> {
        self.ancestors().find(|node| node.is(Kind::Class))
    }

    /// The loops of its own function that repeat this node, innermost first.
    pub fn loops(self) -> impl Iterator<Item = Node<'a>> {
        let scope = self.scope();
        self.upwards().take_while(move |&node| node != scope).filter_map(|node| {
            let parent = node.parent()?;
            let repeats = match parent.kind() {
                Kind::For => matches!(node.role(), Role::Body | Role::Target),
                Kind::While => node.role() != Role::Else,
                Kind::Comprehension | Kind::Generator => node.role() == Role::Value,
                _ => false,
            };
            repeats.then_some(parent)
        })
    }

    /// The conditions of the `if` statements around this node, in its own function.
    pub fn conditions(self) -> impl Iterator<Item = Node<'a>> {
        let scope = self.scope();
        let branches =
            self.ancestors().take_while(move |&node| node != scope).filter(|node| node.is(Kind::If));
        branches.filter_map(|branch| branch.child(Role::Test))
    }

    /// The conditions under which its function returns, or its loop goes on, before this node is reached.
    pub fn exits_before(self) -> impl Iterator<Item = Node<'a>> {
        self.guards(&[Kind::Jump, Kind::Return])
    }

    /// The conditions of the `if` statements before this node whose bodies end in one of these ways.
    pub(crate) fn guards(self, endings: &'static [Kind]) -> impl Iterator<Item = Node<'a>> {
        let scope = self.scope();
        let statements = self.upwards().take_while(move |&node| node != scope).filter(|it| it.is_statement());
        let earlier = statements.flat_map(|statement| {
            let block = statement.parent().into_iter().flat_map(move |it| it.all(statement.role()));
            block.take_while(move |it| *it < statement)
        });
        let leaves = |branch: &Node| {
            let last = branch.all(Role::Body).last().filter(|_| branch.is(Kind::If));
            last.is_some_and(|it| endings.contains(&it.kind()))
        };
        earlier.filter(leaves).filter_map(|branch| branch.child(Role::Test))
    }

    /// The two sides of a comparison, and the sign between them.
    pub fn comparison(self) -> Option<(Node<'a>, &'a str, Node<'a>)> {
        let [left, right] = self.children().collect::<Vec<_>>()[..] else { return None };
        let sign = self.text().strip_prefix(left.text())?.strip_suffix(right.text())?.trim();
        self.is(Kind::Test).then_some((left, sign, right))
    }

    /// The sign between the two operands of this arithmetic, as `+` of `a + b` and of `a += b`; otherwise empty.
    pub fn operator(self) -> &'a str {
        let is_arithmetic = matches!(self.kind(), Kind::Operation | Kind::AugAssign);
        let mut operands = self.children().filter(|_| is_arithmetic);
        let Some((left, right)) = operands.next().zip(operands.next()) else { return "" };
        let between = self.file().text.get(left.span().end..right.span().start).unwrap_or_default();
        let code = between.lines().filter_map(|line| line.split('#').next());
        code.map(|it| it.trim_matches([' ', '\t', '\\', '(', ')', '=']))
            .find(|it| !it.is_empty())
            .unwrap_or_default()
    }

    /// Whether this condition takes a remainder, as `step % 100 == 0` does.
    pub fn is_periodic(self) -> bool {
        let formats = |operation: Node<'_>| operation.children().next().is_some_and(|it| it.is(Kind::Text));
        self.walk().any(|it| it.operator() == "%" && !formats(it))
    }

    pub fn callee(self) -> Option<Node<'a>> {
        self.child(Role::Callee)
    }

    /// The `x` of a call `x.f()`.
    pub fn receiver(self) -> Option<Node<'a>> {
        self.callee().filter(|callee| callee.is(Kind::Attribute))?.value()
    }

    /// The call `self.f()`, if this node is the receiver of one.
    pub fn method_call(self) -> Option<Node<'a>> {
        self.under(Kind::Attribute, Role::Value)?.under(Kind::Call, Role::Callee)
    }

    /// The call of which this is an argument, by position or by keyword.
    pub fn passed_to(self) -> Option<Node<'a>> {
        self.under(Kind::Keyword, Role::Value).unwrap_or(self).under(Kind::Call, Role::Argument)
    }

    pub fn is_call(self, names: &[&str]) -> bool {
        self.is(Kind::Call) && names.contains(&self.name())
    }

    pub fn positional(self, position: usize) -> Option<Node<'a>> {
        self.all(Role::Argument).filter(|argument| !argument.is(Kind::Keyword)).nth(position)
    }

    pub fn keyword(self, name: &str) -> Option<Node<'a>> {
        self.all(Role::Argument)
            .find(|argument| argument.is(Kind::Keyword) && argument.name() == name)?
            .value()
    }

    pub fn argument(self, position: usize, name: &str) -> Option<Node<'a>> {
        self.keyword(name).or_else(|| self.positional(position))
    }

    /// The values of all of a call's arguments.
    pub fn arguments(self) -> impl Iterator<Item = Node<'a>> {
        self.all(Role::Argument)
            .filter_map(|node| if node.is(Kind::Keyword) { node.value() } else { Some(node) })
    }

    /// Nearly every question starts with a name's owner, so each node has room for it.
    pub(crate) fn cached_owner(self, find: impl FnOnce() -> Node<'a>) -> Node<'a> {
        let id = self.entry().owner.get().unwrap_or_else(|| find().id);
        self.entry().owner.set(Some(id).filter(|_| !self.project.gave_up()));
        self.project.node(id)
    }

    /// Likewise for what it resolves to, which holds until another file is added.
    pub(crate) fn cached_resolution(self, find: impl FnOnce() -> Option<Node<'a>>) -> Option<Node<'a>> {
        let (files, (files_then, known)) = (self.project.files.len() as u32, self.entry().resolved.get());
        let id = if files == files_then { known } else { find().map(|node| node.id) };
        // Deep in other questions, the answer may have been cut short.
        if !self.project.gave_up() && self.project.open_questions.get() < MAX_OPEN_QUESTIONS / 2 {
            self.entry().resolved.set((files, id));
        }
        id.map(|id| self.project.node(id))
    }

    /// Answers a question about this node once. A question that depends on itself gets no nodes.
    pub fn cached(self, question: &'static str, answer: impl FnOnce() -> Vec<Node<'a>>) -> Vec<Node<'a>> {
        let (project, key) = (self.project, (question, self.id));
        if let Some(ids) = project.answers.borrow().get(&key) {
            return project.charged(ids).iter().map(|&id| project.node(id)).collect();
        }
        let open = project.open_questions.get();
        if open >= MAX_OPEN_QUESTIONS {
            return Vec::new();
        }
        project.answers.borrow_mut().insert(key, Vec::new());
        project.open_questions.set(open + 1);
        let nodes = answer();
        project.open_questions.set(open);
        project.answers.borrow_mut().insert(key, nodes.iter().map(|node| node.id).collect());
        nodes
    }

    /// Like [`Node::cached`], for a question of yes or no.
    pub fn cached_flag(self, question: &'static str, answer: impl FnOnce() -> bool) -> bool {
        !self.cached(question, || if answer() { vec![self] } else { Vec::new() }).is_empty()
    }
}

impl PartialEq for Node<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for Node<'_> {}

impl PartialOrd for Node<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Node<'_> {
    fn cmp(&self, other: &Self) -> Ordering {
        self.id.cmp(&other.id)
    }
}

impl Hash for Node<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}
