//! The model of a stage that has finished, while another trains.

use whyoom_evidence::HolderPath;
use whyoom_knowledge::api;
use whyoom_source::{Kind, Node, Role, closure};

use crate::advice::{Advice, Culprit};
use crate::holder::{Holder, Reference};
use crate::seen::Seen;
use crate::set_up::sets_up;
use crate::sight;

/// A module's methods that give its own tensors or layers.
pub(crate) const GIVES_WEIGHTS: &[&str] =
    &["state_dict", "parameters", "named_parameters", "modules", "children"];

/// A model or optimizer that nothing reads from the start of the step loop on.
pub(crate) fn finished_stage<'a>(
    seen: &Seen<'a>,
    holder: &Holder<'a>,
    variable: Node<'a>,
) -> Option<Culprit<'a>> {
    let statement = variable.statement();
    let (block, next_stage) = up_to_next_stage(seen, statement)?;
    let is_finished = |name: &Node<'a>| {
        let is_before = |it: &Node<'a>| it.scope() == variable.scope() && it.precedes(next_stage);
        name.is(Kind::Name) && name.loops().next().is_none() && name.mentions().iter().all(is_before)
    };
    let has_weights =
        holder.is_weights || variable.is_model() || variable.given()?.node.comes_from(&["torch.optim"]);
    let assigned =
        block.iter().filter(|later| later.is(Kind::Assign)).filter_map(|later| later.child(Role::Target));
    let assigned: Vec<_> = assigned.filter(is_finished).collect();
    let mut names = closure(variable, |known| {
        assigned.iter().copied().filter(|name| is_built_on(*name, *known)).collect()
    });
    names.sort();
    let mentions: Vec<_> = names.iter().flat_map(|name| name.mentions()).collect();
    let last = block.iter().rfind(|later| mentions.iter().any(|mention| later.contains(*mention)))?;
    let mut written: Vec<_> = Vec::new();
    for name in names {
        written.extend((!written.contains(&name.name())).then_some(name.name()));
    }
    let variables = written.join(", ");
    let edits = last.followed_by(&format!("del {variables}")).map(|edit| vec![edit]);
    (has_weights && is_finished(&variable))
        .then(|| Culprit::new(statement, Advice::DeleteFinishedStage { variables }, edits))
}

/// The rest of this statement's block, and the statement of that which runs the steps.
fn up_to_next_stage<'a>(seen: &Seen<'a>, statement: Node<'a>) -> Option<(Vec<Node<'a>>, Node<'a>)> {
    let step = seen.step_loop?;
    let block: Vec<_> = statement.rest_of_block().collect();
    // Two stages may share one function for their loops, and the holder's own comes first.
    let next_stage =
        *block.iter().rfind(|later| !later.is(Kind::Def) && !later.is(Kind::Class) && later.runs(step))?;
    Some((block, next_stage))
}

/// The weights of a model of which the next stage reads only plain numbers, such as its score.
pub(crate) fn finished_weights<'a>(
    seen: &Seen<'a>,
    holder: &Holder<'a>,
    siblings: &'a [HolderPath],
) -> Option<Culprit<'a>> {
    let [variable] = holder.objects[0].bindings[..] else { return None };
    let (block, next_stage) = up_to_next_stage(seen, variable.statement())?;
    let class = seen.project.named(Kind::Class, holder.objects[0].type_name).next()?;
    let is_number = |name: &str| {
        let values = seen.project.named(Kind::Attribute, name).filter(|it| it.is_written());
        let values: Vec<_> = values.map(|it| it.given().filter(|from| from.parts.is_empty())).collect();
        !values.is_empty()
            && class.method(name).is_none()
            && values
                .iter()
                .all(|it| it.as_ref().is_some_and(|it| it.node.is_scalar() || it.node.is(Kind::Constant)))
    };
    let reads = sight::reads_of_value(variable)?;
    let uses: Vec<_> = reads
        .into_iter()
        .filter(|it| {
            !it.under(Kind::Attribute, Role::Value)
                .is_some_and(|it| it.role() != Role::Callee && is_number(it.name()))
        })
        .collect();
    let is_finished = |read: &Node<'a>| {
        let calls_own = read.method_call().is_some_and(|call| {
            class.method(call.name()).is_some() && call.under(Kind::Effect, Role::Value).is_some()
        });
        read.scope() == variable.scope()
            && read.precedes(next_stage)
            && (calls_own || read.role() == Role::Callee)
    };
    let mut names: Vec<String> = Vec::new();
    for path in siblings.iter().chain([holder.path]) {
        let Some(Reference::Attribute(name)) = path.links.first().map(Reference::of) else { return None };
        names.extend((!names.iter().any(|it| it == name)).then(|| name.into()));
    }
    let last =
        block.iter().rfind(|it| it.contains(variable) || uses.iter().any(|read| it.contains(*read)))?;
    let attributes =
        names.iter().map(|name| format!("{}.{name}", variable.name())).collect::<Vec<_>>().join(", ");
    let edits = last.followed_by(&format!("del {attributes}")).map(|edit| vec![edit]);
    let is_unused = holder.is_weights
        && variable.statement().all(Role::Target).count() == 1
        && variable.given()?.node.find(class.name()).next().is_some()
        && variable.loops().next().is_none()
        && last.precedes(next_stage)
        && uses.iter().all(is_finished)
        && !sight::hands_self_on(class);
    is_unused.then(|| {
        Culprit::new(variable.statement(), Advice::DeleteFinishedAttributes { attributes, names }, edits)
    })
}

/// A model and its optimizer that one method makes, trains and leaves on its object, before the step loop.
pub(crate) fn finished_attributes<'a>(seen: &Seen<'a>, holder: &Holder<'a>) -> Option<Culprit<'a>> {
    let fields = holder.objects.iter().skip(1).take_while(|it| matches!(it.via, Reference::Attribute(_)));
    let mut writes = fields.filter_map(|field| field.bindings.first().filter(|_| field.bindings.len() == 1));
    writes.find_map(|write| left_on_object(seen, *write))
}

fn left_on_object<'a>(seen: &Seen<'a>, write: Node<'a>) -> Option<Culprit<'a>> {
    let method = write.function().filter(|def| !def.backward_passes().is_empty())?;
    // A module saves its children, and a library's class may.
    if !sets_up(seen, method)
        || seen.is_in_step(write)
        || method.class()?.inherits(|base| !["object", "abc.ABC"].contains(&base))
    {
        return None;
    }
    let assigned =
        method.all(Role::Body).filter(|it| it.is(Kind::Assign)).filter_map(|it| it.child(Role::Target));
    // A scheduler keeps its optimizer, also when the object has let go of that.
    let is_let_go = |target: &Node<'a>| {
        let drops = |it: &Node<'a>| {
            it.under(Kind::Delete, Role::Target).is_some() || it.is_written() && it.scope() != method
        };
        target.precedes(write) && target.mentions().iter().any(drops)
    };
    let assigned: Vec<_> =
        assigned.filter(|target| target.is(Kind::Attribute) && !is_let_go(target)).collect();
    let mut group = closure(write, |known| {
        let is_tied = |other: &Node<'a>| is_built_on(*other, *known) || is_built_on(*known, *other);
        assigned.iter().copied().filter(is_tied).collect()
    });
    group.sort();
    let is_finished = |attribute: &Node<'a>| {
        let is_used_here = |read: &Node<'a>| {
            let keeps_nothing = |call: Node<'a>| {
                let gives_weights = call.is_call(api::SAME_OBJECT) || call.is_call(GIVES_WEIGHTS);
                !gives_weights
                    || call.under(Kind::Effect, Role::Value).is_some()
                    || call.passed_to().is_some_and(|to| {
                        to.comes_from(&["torch"]) && to.statement().is(Kind::Effect)
                            || group.iter().any(|member| member.statement().value() == Some(to))
                    })
            };
            let is_called_here = |calls: Vec<Node<'a>>| calls.iter().all(|call| call.scope() == method);
            (read.scope() == method || sight::all_calls(read.scope()).is_some_and(is_called_here))
                && (read.role() == Role::Callee || read.method_call().is_some_and(keeps_nothing))
        };
        attribute.is_own_attribute()
            && attribute.mentions().iter().all(|it| !it.is_written() || it == attribute)
            && sight::reads_of_value(*attribute).is_some_and(|reads| reads.iter().all(is_used_here))
    };
    if !assigned.contains(&write) || !group.iter().all(is_finished) {
        return None;
    }
    let names = group.iter().map(|it| it.name().into()).collect();
    let attributes = group.iter().map(|it| it.text()).collect::<Vec<_>>().join(", ");
    let edits = method.all(Role::Body).last()?.finished_with(&format!("del {attributes}"));
    Some(Culprit::new(group[0].statement(), Advice::DeleteFinishedAttributes { attributes, names }, edits))
}

/// An optimizer refers to its model's weights, and a scheduler to its optimizer.
fn is_built_on(target: Node<'_>, other: Node<'_>) -> bool {
    target.given().is_some_and(|from| {
        from.node.is(Kind::Call)
            && from.node.name().starts_with(char::is_uppercase)
            && from.node.find(other.name()).next().is_some()
    })
}
