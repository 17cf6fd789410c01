//! What one stage of a pipeline makes, uses up, and leaves in the dict that all stages are given.

use whyoom_source::{Kind, Node, Role, closure};

use crate::advice::{Advice, Culprit};
use crate::holder::{Holder, Reference};
use crate::seen::Seen;
use crate::set_up::sets_up;
use crate::sharing::may_be_kept;
use crate::uses;

/// An entry whose key only one function spells, which makes it afresh and is over before the steps.
pub(crate) fn leftover<'a>(seen: &Seen<'a>, holder: &Holder<'a>) -> Option<Culprit<'a>> {
    let [root, entry, ..] = &holder.objects[..] else { return None };
    let (Reference::Variable(name), Reference::Key(key)) = (root.via, entry.via) else { return None };
    let spelled = seen.project.texts(key).map(|it| it.under(Kind::Subscript, Role::Index));
    let (writes, reads): (Vec<_>, Vec<_>) =
        spelled.collect::<Option<Vec<_>>>()?.into_iter().partition(|it| it.is_written());
    let [write] = writes[..] else { return None };
    let (statement, stage) = (write.statement(), write.function()?);
    let table = write.value().filter(|it| it.is(Kind::Name))?;
    let is_used_up = |read: &Node<'a>| {
        let is_called = read.role() == Role::Callee && read.gradients_are_off();
        read.scope() == stage
            && read.text() == write.text()
            && statement.precedes(*read)
            && !read.ancestors().any(|it| it.is(Kind::Generator) && it.passed_to().is_none())
            && (is_called || !may_be_kept(*read))
    };
    let is_unused = !reads.is_empty()
        && reads.iter().all(is_used_up)
        && statement.parent() == Some(stage)
        && statement.all(Role::Target).count() == 1
        && statement.value().is_some_and(|it| it.is(Kind::Call))
        && seen.allocates_in(statement)
        && sets_up(seen, stage)
        && !seen.is_in_step(statement)
        && [name, table.name()].into_iter().all(|name| is_read_by_key(seen, name));
    let last = statement.rest_of_block().filter(|it| reads.iter().any(|read| it.contains(*read))).last()?;
    let advice = Advice::DeleteEntry { entry: write.excerpt(), key: key.into() };
    is_unused.then(|| Culprit::new(statement, advice, last.finished_with(&format!("del {}", write.text()))))
}

/// Whether every variable of this name is only asked for keys that are spelled out, or handed to a stage that does so.
fn is_read_by_key(seen: &Seen<'_>, name: &str) -> bool {
    let mut is_in_sight = true;
    for variable in seen.project.named(Kind::Name, name).filter(|it| !it.is_written()) {
        closure(variable, |read| {
            let lookup = read.method_call().filter(|it| it.is_call(&["get", "setdefault", "pop"]));
            let item = read.under(Kind::Subscript, Role::Value).and_then(|it| it.child(Role::Index));
            let key = item.or(lookup.and_then(|it| it.positional(0)));
            let parameters = parameters_given(*read);
            is_in_sight &= key.is_some_and(|it| it.is(Kind::Text))
                || uses::is_asked_for_key(*read)
                || parameters.is_some();
            parameters.into_iter().flatten().flat_map(Node::reads).collect()
        });
    }
    is_in_sight
}

/// The parameters that may get this argument; `None` unless it goes to the program's own functions.
fn parameters_given(argument: Node<'_>) -> Option<Vec<Node<'_>>> {
    let call = argument.passed_to().filter(|call| !call.unpacks_arguments())?;
    if call.callee()?.is(Kind::Subscript) && call.targets().is_empty() {
        // A table of stages may call any function that nothing calls by name.
        let decorates =
            |def: &Node| def.project.named(Kind::Name, def.name()).any(|it| it.role() == Role::Decorator);
        let is_stage =
            |def: &Node| !def.scope().is(Kind::Class) && def.callers().is_empty() && !decorates(def);
        let position = call.arguments().position(|it| it == argument)?;
        let stages = call.project.every(Kind::Def).filter(is_stage);
        return Some(stages.filter_map(|def| def.all(Role::Parameter).nth(position)).collect());
    }
    let given = |def| argument.parameter_in(def);
    call.targets().into_iter().map(given).collect::<Option<Vec<_>>>().filter(|all| !all.is_empty())
}
