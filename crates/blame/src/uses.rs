//! Follows a container's contents forward, to the expressions that read one part of them.

use whyoom_source::{Kind, Node, Role, Step, Store};

use crate::holder::Reference;
use crate::sight;

/// Functions whose result has the items of their first argument, in the same order.
const SAME_ORDER: &[&str] = &["list", "tuple", "tqdm"];
/// A longer way than this, through variables and calls, is recursion.
const MOST_HOPS: usize = 24;

/// The expressions that may be one part of a container.
#[derive(Default)]
pub(crate) struct Uses<'a> {
    pub nodes: Vec<Node<'a>>,
    /// Whether some of them may also be something else, and so cannot be rewritten.
    pub are_shared: bool,
}

impl<'a> Uses<'a> {
    /// The uses of the very list or table that `store` adds to; `None` if there may be others.
    pub fn of_container(store: &Store<'a>) -> Option<Self> {
        let outermost = store.place.outermost();
        let steps = store.container()?.path().steps;
        let inward = steps.get(outermost.path().steps.len()..)?.iter().map(|step| match step {
            Step::Key(key) => Reference::Key(key),
            _ => Reference::Item,
        });
        let (named, to_entry) = named_by(outermost);
        let (reads, path) = match sight::all_reads(named) {
            Some(reads) => (reads, to_entry.into_iter().chain(inward).collect::<Vec<_>>()),
            None => (sight::reads_until_rebound(outermost)?, inward.collect()),
        };
        Uses { nodes: reads, are_shared: false }.inside(&path)
    }

    /// The uses of what `path` leads to from these; `None` if it may get out of sight.
    pub fn inside(&self, path: &[Reference<'_>]) -> Option<Self> {
        let mut found = Uses { nodes: Vec::new(), are_shared: self.are_shared };
        self.nodes.iter().try_for_each(|node| found.follow(*node, path, MOST_HOPS))?;
        found.nodes.sort();
        found.nodes.dedup();
        Some(found)
    }

    fn follow(&mut self, node: Node<'a>, path: &[Reference<'_>], hops: usize) -> Option<()> {
        let hops = hops.checked_sub(1)?;
        if let Some(target) = assigned_to(node) {
            return self.bind(target, path, hops);
        }
        if let Some((position, calls)) = returned_to(node) {
            let path = [Vec::from_iter(position.map(Reference::Index)), path.to_vec()].concat();
            return calls.into_iter().try_for_each(|call| self.follow(call, &path, hops));
        }
        let Some((&step, rest)) = path.split_first() else {
            self.nodes.push(node);
            return Some(());
        };
        let has_names = matches!(step, Reference::Key(_));
        let has_keys = || has_names || is_dict(node);
        if is_tested(node) || is_counted(node) || is_asked_for_key(node) && has_keys() {
            Some(())
        } else if let Some(attribute) = sole_target(node).filter(|it| has_names && it.is(Kind::Attribute)) {
            self.are_shared = true;
            sight::reads_of_value(attribute)?.into_iter().try_for_each(|read| self.follow(read, path, hops))
        } else if let Some(part) = node.under(Kind::Subscript, Role::Value) {
            self.subscript(part, path, hops)
        } else if let Some(call) = node.method_call() {
            self.method(call, path, hops)
        } else if let Some(field) = node.under(Kind::Attribute, Role::Value) {
            // A property may read any field.
            node.project.named(Kind::Def, field.name()).next().is_none().then_some(())?;
            match step {
                Reference::Attribute(name) if name == field.name() => self.follow(field, rest, hops),
                Reference::Attribute(_) => Some(()),
                _ => None,
            }
        } else if let Some(target) = loop_target(node).filter(|_| step == Reference::Item) {
            self.bind(target, rest, hops)
        } else {
            self.argument(node, node.passed_to()?, path, hops)
        }
    }

    /// Follows a value into the variable or the tuple of variables that it is given to.
    fn bind(&mut self, target: Node<'a>, path: &[Reference<'_>], hops: usize) -> Option<()> {
        if !matches!(target.kind(), Kind::Name | Kind::Param) {
            let (Reference::Index(at), rest) = path.split_first()? else { return None };
            let is_plain = target.is(Kind::Tuple) && !target.children().any(|it| it.is(Kind::Starred));
            return self.bind(target.children().nth(*at).filter(|_| is_plain)?, rest, hops);
        }
        if sight::is_variable_reflected(target) {
            return None;
        }
        for mention in target.mentions() {
            if mention.under(Kind::AugAssign, Role::Target).is_some() {
                return None;
            }
            let sources = if mention.is_written() { Vec::new() } else { mention.reaching() };
            if sources.contains(&target) || !mention.is_written() && mention.scope() != target.scope() {
                self.are_shared |= sources != [target];
                self.follow(mention, path, hops)?;
            }
        }
        Some(())
    }

    fn subscript(&mut self, part: Node<'a>, path: &[Reference<'_>], hops: usize) -> Option<()> {
        let index = part.child(Role::Index)?;
        if part.is_written() {
            let is_other =
                matches!(path[0], Reference::Key(key) if index.is(Kind::Text) && index.name() != key);
            return (is_other || part.under(Kind::AugAssign, Role::Target).is_none()).then_some(());
        }
        match path[0] {
            Reference::Item if index.is(Kind::Slice) => self.follow(part, path, hops),
            _ => self.entry(part, index, path, hops),
        }
    }

    /// Follows `entry`, which is taken out by `index`, unless that is another key or position.
    fn entry(&mut self, entry: Node<'a>, index: Node<'a>, path: &[Reference<'_>], hops: usize) -> Option<()> {
        match path[0] {
            Reference::Key(key) if index.is(Kind::Text) && index.name() != key => return Some(()),
            Reference::Key(_) => self.are_shared |= !index.is(Kind::Text),
            Reference::Index(at) if index.text().parse::<usize>().ok()? != at => return Some(()),
            Reference::Index(_) | Reference::Item => {}
            _ => return None,
        }
        self.follow(entry, &path[1..], hops)
    }

    fn method(&mut self, call: Node<'a>, path: &[Reference<'_>], hops: usize) -> Option<()> {
        let (step, rest) = path.split_first()?;
        if matches!(step, Reference::Attribute(_)) {
            return None;
        }
        match call.name() {
            "append" | "appendleft" | "extend" | "insert" | "clear" | "keys" => Some(()),
            "get" | "setdefault" => {
                self.are_shared |= call.positional(1).is_some_and(|default| !default.is_blank());
                self.entry(call, call.positional(0)?, path, hops)
            }
            "pop" if matches!(step, Reference::Key(_)) => self.entry(call, call.positional(0)?, path, hops),
            "update" if matches!(step, Reference::Key(_)) => {
                self.are_shared = true;
                Some(())
            }
            "pop" | "popleft" if *step == Reference::Item => self.follow(call, rest, hops),
            "sort" => self.key(call, path, hops),
            "values" | "items" => {
                self.are_shared |= *step != Reference::Item;
                let pair = (call.name() == "items").then_some(Reference::Index(1));
                self.follow(call, &[&[Reference::Item], pair.as_slice(), rest].concat(), hops)
            }
            _ => None,
        }
    }

    fn argument(
        &mut self,
        node: Node<'a>,
        call: Node<'a>,
        path: &[Reference<'_>],
        hops: usize,
    ) -> Option<()> {
        if let [function] = call.targets()[..] {
            let parameter = node.parameter_in(function)?;
            self.are_shared |= function.callers() != [call];
            return self.bind(parameter, path, hops);
        }
        if let Some(parameter) = bound_by_partial(call, node) {
            self.are_shared = true;
            return self.bind(parameter, path, hops);
        }
        let (Reference::Item, rest) = path.split_first()? else { return None };
        if call.dotted().as_deref() == Some("zip") && !call.arguments().any(|it| it.is(Kind::Starred)) {
            let position = Reference::Index(call.arguments().position(|it| it == node)?);
            return self.follow(call, &[&[Reference::Item, position], rest].concat(), hops);
        }
        if call.positional(0) != Some(node) || call.receiver().is_some() {
            return None;
        }
        match call.name() {
            name if name == "reversed" || SAME_ORDER.contains(&name) => self.follow(call, path, hops),
            "enumerate" => self.follow(call, &[&[Reference::Item, Reference::Index(1)], rest].concat(), hops),
            "sorted" => self.key(call, path, hops).and_then(|()| self.follow(call, path, hops)),
            "min" | "max" => self.key(call, path, hops).and_then(|()| self.follow(call, rest, hops)),
            _ => None,
        }
    }

    /// Without a key function, sorting compares every part.
    fn key(&mut self, call: Node<'a>, path: &[Reference<'_>], hops: usize) -> Option<()> {
        let function = call.keyword("key").filter(|key| key.is(Kind::Lambda))?;
        self.bind(function.child(Role::Parameter)?, &path[1..], hops)
    }
}

/// The calls that get this value, with its position if they get a tuple. `None` unless it is the one result of a
/// plain function that is only ever called, and always by name.
fn returned_to(value: Node<'_>) -> Option<(Option<usize>, Vec<Node<'_>>)> {
    let tuple =
        value.parent().filter(|it| it.is(Kind::Tuple) && !it.children().any(|it| it.is(Kind::Starred)));
    let result = tuple.unwrap_or(value);
    let function =
        result.under(Kind::Return, Role::Value)?.function().filter(|def| def.scope().is(Kind::Module))?;
    let calls = function.callers();
    let is_called =
        |name: Node<'_>| name.role() == Role::Callee && name.parent().is_some_and(|it| calls.contains(&it));
    let mut names = [Kind::Name, Kind::Attribute]
        .into_iter()
        .flat_map(|kind| value.project.named(kind, function.name()))
        .chain(value.project.texts(function.name()).filter(|it| it.passed_to().is_some()))
        .filter(|name| !name.comes_from(&["torch", "numpy", "json", "pickle"]));
    let is_in_sight = function.results(Kind::Return) == [result]
        && !calls.is_empty()
        && calls.iter().all(|call| call.targets() == [function])
        && names.all(is_called)
        && function.all(Role::Decorator).all(|it| it.comes_from(&["torch"]))
        && !sight::may_be_looked_up(function);
    is_in_sight.then(|| (tuple.and_then(|it| it.children().position(|it| it == value)), calls))
}

/// The attribute or table for which this variable is only a short name, as after `kept = self.kept`, or else itself;
/// and the way to the entry, after `kept = table[name]` or `kept = table.setdefault(name, [])`.
pub(crate) fn named_by(place: Node<'_>) -> (Node<'_>, Option<Reference<'_>>) {
    let bindings = if place.is(Kind::Name) { place.reaching() } else { Vec::new() };
    let [binding] = bindings[..] else { return (place, None) };
    let from =
        binding.given().filter(|from| from.parts.is_empty() && assigned_to(from.node) == Some(binding));
    let Some(value) = from.map(|from| from.node) else { return (place, None) };
    let entry = match value.kind() {
        Kind::Subscript => value.value().zip(value.child(Role::Index).filter(|it| !it.is(Kind::Slice))),
        Kind::Call if value.name() == "setdefault" && value.positional(1).is_some_and(Node::is_blank) => {
            value.receiver().zip(value.positional(0))
        }
        _ => None,
    };
    match entry {
        Some((table, key)) if key.is(Kind::Text) => (table, Some(Reference::Key(key.name()))),
        Some((table, _)) => (table, Some(Reference::Item)),
        None if value.is_own_attribute() => (value, None),
        None => (place, None),
    }
}

/// The variable, or the tuple of them, that this value is given to.
fn assigned_to(value: Node<'_>) -> Option<Node<'_>> {
    sole_target(value).filter(|it| matches!(it.kind(), Kind::Name | Kind::Tuple))
}

/// What this value is given to, by an assignment with one target.
fn sole_target(value: Node<'_>) -> Option<Node<'_>> {
    let assignment = value.under(Kind::Assign, Role::Value).filter(|it| it.is_statement())?;
    let [target] = assignment.all(Role::Target).collect::<Vec<_>>()[..] else { return None };
    Some(target)
}

/// The parameter of the program's own function to which `functools.partial` gives this argument.
pub(crate) fn bound_by_partial<'a>(call: Node<'a>, argument: Node<'a>) -> Option<Node<'a>> {
    let callee = call.positional(0).filter(|_| call.dotted().as_deref() == Some("functools.partial"))?;
    let [function] = callee.functions()[..] else { return None };
    let mut parameters = function.all(Role::Parameter).skip(usize::from(function.is_bound_method()));
    let parameter = match argument.under(Kind::Keyword, Role::Value) {
        Some(keyword) => parameters.find(|it| it.name() == keyword.name()),
        None => parameters.nth((1..).map_while(|at| call.positional(at)).position(|it| it == argument)?),
    };
    parameter.filter(|it| !it.text().starts_with('*') && !call.arguments().any(|it| it.is(Kind::Starred)))
}

fn is_dict(table: Node<'_>) -> bool {
    table
        .identities()
        .iter()
        .any(|made| made.is(Kind::Dict) || made.is_call(&["dict", "OrderedDict", "defaultdict"]))
}

/// `"name" in table`
pub(crate) fn is_asked_for_key(table: Node<'_>) -> bool {
    let test = table.parent().filter(|it| it.is(Kind::Test) && it.children().count() == 2);
    test.and_then(|it| it.text().strip_suffix(table.text())).is_some_and(|start| start.ends_with(" in "))
}

pub(crate) fn loop_target(items: Node<'_>) -> Option<Node<'_>> {
    items.under(Kind::For, Role::Value).or(items.under(Kind::Clause, Role::Value))?.child(Role::Target)
}

/// Whether this only asks if the container is empty, as `if kept and kept[-1] > x` does.
pub(crate) fn is_tested(container: Node<'_>) -> bool {
    let joins_tests =
        |node: &Node| node.is(Kind::Choice) || node.is(Kind::Test) && node.text().starts_with("not");
    std::iter::successors(Some(container), |node| node.parent().filter(joins_tests))
        .any(|node| node.role() == Role::Test)
}

/// The `index` of a `container[index]` that is read.
pub(crate) fn index_read(container: Node<'_>) -> Option<Node<'_>> {
    container.under(Kind::Subscript, Role::Value).filter(|it| !it.is_written())?.child(Role::Index)
}

pub(crate) fn is_counted(container: Node<'_>) -> bool {
    container.passed_to().is_some_and(|call| call.name() == "len")
}

/// The copy, if this container is only turned into a list or the like.
pub(crate) fn copied(container: Node<'_>) -> Node<'_> {
    container.passed_to().filter(|call| call.is_call(SAME_ORDER)).unwrap_or(container)
}

/// Whether this use of a container only puts something into it.
pub(crate) fn adds(container: Node<'_>) -> bool {
    container
        .method_call()
        .is_some_and(|call| call.is_call(&["append", "appendleft", "insert", "extend", "add"]))
        || container
            .under(Kind::Subscript, Role::Value)
            .is_some_and(|item| item.under(Kind::Assign, Role::Target).is_some())
}

pub(crate) fn clears(container: Node<'_>) -> bool {
    container.method_call().is_some_and(|call| call.name() == "clear")
}

/// The uses of the list that only this `append` or `extend` fills, apart from those that add, clear or ask if it is empty.
pub(crate) fn readers_of_list<'a>(store: &Store<'a>) -> Option<Vec<Node<'a>>> {
    let all = Uses::of_container(store)
        .filter(|it| !it.are_shared && store.site.is_call(&["append", "extend"]))?
        .nodes;
    let (adders, mut reads): (Vec<_>, Vec<_>) = all.into_iter().partition(|it| adds(*it));
    reads.retain(|it| !clears(*it) && !is_tested(*it));
    let has_items = |write: &Node| {
        write.given().is_some_and(|from| {
            !from.node.is_blank() && (!from.node.is(Kind::Call) || from.node.makes_list())
        })
    };
    (adders.len() == 1 && !store.place.outermost().mentions().iter().any(has_items)).then_some(reads)
}

/// How many of this value's first rows are read, by `value[:n]` or `value[n]`.
pub(crate) fn leading_rows(value: Node<'_>) -> Option<i64> {
    let index = index_read(value)?;
    let first = if index.is(Kind::Tuple) { index.children().next()? } else { index }.text();
    let count = first
        .strip_prefix(':')
        .map_or_else(|| first.parse::<u32>().ok()?.checked_add(1), |end| end.parse().ok())?;
    (count > 0).then_some(count.into())
}
