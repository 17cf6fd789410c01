//! How much of one end of a list a read can see.

use whyoom_source::{Kind, Node, Role};

use crate::uses;

/// How much of one end of a list is read.
#[derive(PartialEq)]
pub(crate) enum Length<'a> {
    Number(u64),
    /// An attribute that only the class or its constructor sets, an option or a parameter.
    Setting(&'a str),
}

/// A length from which on `len(list) > 2` and the like have the same answer.
pub(crate) fn length_compared(list: Node<'_>) -> Option<Length<'_>> {
    let length = list.passed_to().filter(|_| uses::is_counted(list))?;
    let [_, limit] = length.parent().filter(|it| it.is(Kind::Test))?.children().collect::<Vec<_>>()[..]
    else {
        return None;
    };
    limit.text().parse::<u64>().ok()?.checked_add(1).map(Length::Number)
}

/// `None` if this use of the list may see more than its end.
pub(crate) fn tail_read<'a>(list: Node<'a>, site: Node<'a>) -> Option<Length<'a>> {
    if uses::is_tested(list) {
        return Some(Length::Number(1));
    }
    let Some(part) = uses::copied(list).under(Kind::Subscript, Role::Value) else {
        return length_compared(list);
    };
    let index = part.child(Role::Index).filter(|_| !part.is_written())?;
    let from_end =
        if index.is(Kind::Slice) { index.value().filter(|_| index.text().ends_with(':'))? } else { index };
    let distance =
        from_end.value().filter(|_| from_end.text().starts_with('-') && from_end.children().count() == 1)?;
    length_of(distance, site)
}

/// `None` if this use of the list may see more than its start.
pub(crate) fn head_read<'a>(list: Node<'a>, site: Node<'a>) -> Option<Length<'a>> {
    if uses::is_tested(list) {
        return Some(Length::Number(1));
    }
    let Some(part) = list.under(Kind::Subscript, Role::Value) else { return length_compared(list) };
    let index = part.child(Role::Index).filter(|_| !part.is_written())?;
    match index.value().filter(|_| index.is(Kind::Slice)) {
        // A setting may be `None`, which means all.
        Some(end) => length_of(end, site).filter(|length| {
            (matches!(length, Length::Number(_)) || is_always_count(end))
                && index.text().strip_prefix(':').map(str::trim) == Some(end.text())
        }),
        None => index.text().parse::<u64>().ok()?.checked_add(1).map(Length::Number),
    }
}

/// Whether the source gives this setting nothing but numbers above zero.
pub(crate) fn is_always_count(setting: Node<'_>) -> bool {
    // A dataclass's field, and a parameter that `**options` may fill, can be given anything out of sight.
    let may_be_other = |value: &Node| match value.parent().filter(|_| value.is(Kind::Param)) {
        Some(def) => def.callers().is_empty() || def.callers().into_iter().any(Node::unpacks_arguments),
        None => value.scope().is(Kind::Class) && value.is(Kind::Name),
    };
    !setting.identities().iter().any(may_be_other)
        && written_numbers(setting).is_some_and(|all| all.iter().min() > Some(&0))
        && !setting
            .project
            .named(Kind::Attribute, setting.name())
            .any(|it| it.is_written() && !it.is_own_attribute())
}

/// The values that this expression is given, if all are written as whole numbers.
pub(crate) fn written_numbers(expression: Node<'_>) -> Option<Vec<u64>> {
    let is_traced = |node: &Node| {
        matches!(node.kind(), Kind::Name | Kind::Param | Kind::Attribute) && node.identities().len() > 1
    };
    let values = expression.identities().into_iter().filter(|node| !is_traced(node));
    values.map(|value| value.text().replace('_', "").parse().ok()).collect()
}

/// The most that this expression can be, in terms that mean the same at `site`.
pub(crate) fn length_of<'a>(distance: Node<'a>, site: Node<'a>) -> Option<Length<'a>> {
    let values = distance.identities();
    match written_numbers(distance) {
        _ if is_setting(distance, site) || is_fixed_length(distance, site) || is_option(distance, site) => {
            Some(Length::Setting(distance.text()))
        }
        _ if is_parameter(distance, site) => Some(Length::Setting(distance.text())),
        // The source shows a default, which a parser of arguments or a dataclass may replace out of sight.
        _ if values.iter().any(|it| it.is(Kind::Attribute) && it.imported_binding().is_none()) => None,
        numbers => numbers?.into_iter().max().filter(|count| *count > 0).map(Length::Number),
    }
}

/// Whether this is an attribute of `site`'s own object that only the class or its constructor sets.
fn is_setting<'a>(distance: Node<'a>, site: Node<'a>) -> bool {
    let is_of_class = || {
        let is_set = |it: Node| it.is_written() && it.scope().name() != "__init__";
        let is_default =
            |it: Node<'a>| it.is(Kind::Name) && it.is_written() && Some(it.scope()) == site.class();
        site.class().is_some_and(|class| class.find(distance.name()).any(is_default))
            && !distance.project.named(Kind::Attribute, distance.name()).any(is_set)
    };
    distance.is_own_attribute()
        && distance.class() == site.class()
        && (distance.mentions().iter().any(|it| it.is_written()) || is_of_class())
        && distance.mentions().iter().all(|it| !it.is_written() || it.scope().name() == "__init__")
}

/// Whether this is the length of such an attribute, and the program only ever calls that, loops over it or looks into it.
fn is_fixed_length<'a>(distance: Node<'a>, site: Node<'a>) -> bool {
    let only_looks = |read: Node| {
        uses::is_counted(read)
            || read.role() == Role::Callee
            || uses::loop_target(read).is_some()
            || read.under(Kind::Subscript, Role::Value).is_some_and(|it| !it.is_written())
    };
    let items = distance.positional(0).filter(|_| distance.dotted().as_deref() == Some("len"));
    items.is_some_and(|it| {
        is_setting(it, site) && it.reads().into_iter().filter(|it| it.may_run()).all(only_looks)
    })
}

/// Whether this is a parameter that stays as it is for as long as the function's own list at `site` lasts.
fn is_parameter<'a>(distance: Node<'a>, site: Node<'a>) -> bool {
    let is_own = |name: Node| name.is(Kind::Name) && name.owner() == site.scope();
    is_own(distance)
        && site
            .receiver()
            .is_some_and(|list| is_own(list) && list.bindings().iter().all(|it| !it.is(Kind::Param)))
        && matches!(distance.bindings()[..], [it] if it.is(Kind::Param))
        && !distance.identities().iter().any(|it| it.text() == "None")
        && !distance.reads().into_iter().any(may_be_off)
}

/// Whether this read tests a setting, which may then be `None` or negative, and does not compare a length with it.
fn may_be_off(read: Node<'_>) -> bool {
    let is_limit = read.parent().is_some_and(|it| it.is(Kind::Test) && it.find("len").next().is_some());
    !is_limit && read.upwards().any(|it| it.role() == Role::Test)
}

/// Whether this is a command-line option that the program never changes, under a name that `site` has too.
fn is_option<'a>(option: Node<'a>, site: Node<'a>) -> bool {
    let Some(options) = option.value().filter(|it| option.is(Kind::Attribute) && it.is(Kind::Name)) else {
        return false;
    };
    let [binding] = options.bindings()[..] else { return false };
    let is_hidden =
        |scope: Node<'a>| scope.find(options.name()).any(|it| it.resolved() != options.resolved());
    options.identities().iter().any(|it| it.is_call(&["parse_args"]))
        && !option.project.named(Kind::Attribute, option.name()).any(may_be_off)
        && binding.owner().contains(site)
        && binding.module() == site.module()
        && (binding.precedes(site) || binding.scope() != site.scope())
        && !site.ancestors().filter(|it| it.is(Kind::Def)).any(is_hidden)
        && !option.project.named(Kind::Attribute, option.name()).any(Node::is_written)
}

/// The greatest of the lengths, as Python code.
pub(crate) fn longest(lengths: Vec<Length<'_>>) -> Option<String> {
    let number = lengths
        .iter()
        .filter_map(|length| if let Length::Number(count) = length { Some(*count) } else { None })
        .max();
    let mut settings = lengths
        .iter()
        .filter_map(|length| if let Length::Setting(name) = length { Some(*name) } else { None });
    match (settings.next(), number) {
        (None, number) => number.map(|count| count.to_string()),
        (Some(name), _) if settings.any(|other| other != name) => None,
        (Some(name), None | Some(0 | 1)) => Some(name.into()),
        (Some(name), Some(count)) => Some(format!("max({name}, {count})")),
    }
}
