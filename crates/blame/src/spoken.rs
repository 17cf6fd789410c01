//! A holder's path as a person would say it, where the source knows names that the run did not see.

use whyoom_evidence::{HolderPath, Link, Root};
use whyoom_source::{Kind, Node, Project, Role, Step};

use crate::holder::Holder;
use crate::shortlist::Shortlist;

/// `None` if that is the run's own path. `site` is the blamed statement.
pub(crate) fn path<'a>(holder: &Holder<'a>, site: Node<'a>) -> Option<HolderPath> {
    let mut named = holder.path.clone();
    for (link, owner) in named.links.iter_mut().zip(&holder.objects) {
        if let Link::Index(at) = link
            && let Some(field) = field_name(site.project, owner.type_name, *at as usize)
        {
            *link = Link::Attribute(field);
        }
    }
    let renamed = with_named_default(holder, &named).or_else(|| through_attribute(holder, &named, site));
    renamed.or(Some(named)).filter(|path| path != holder.path)
}

/// The field at this position of one of the program's named tuples.
fn field_name(project: &Project, type_name: &str, at: usize) -> Option<String> {
    if let Some(class) = Shortlist::of(project.named(Kind::Class, type_name)).sole() {
        let is_named_tuple = class.all(Role::Argument).any(|base| base.name() == "NamedTuple");
        let mut fields = class.all(Role::Body).filter_map(|field| field.child(Role::Target));
        return fields.nth(at).filter(|_| is_named_tuple).map(|field| field.name().into());
    }
    let makes_it = |call: &Node| call.positional(0).is_some_and(|name| name.name() == type_name);
    let made = Shortlist::of(project.calls_of(&["namedtuple"]).into_iter().filter(makes_it)).sole()?;
    match made.argument(1, "field_names")? {
        all if all.is(Kind::Text) => {
            all.name().split([',', ' ']).filter(|it| !it.is_empty()).nth(at).map(String::from)
        }
        all => all
            .children()
            .nth(at)
            .filter(|_| all.children().all(|it| it.is(Kind::Text)))
            .map(|it| it.name().into()),
    }
}

/// The path with a function's default argument under its parameter's name, if it goes through one.
fn with_named_default(holder: &Holder<'_>, path: &HolderPath) -> Option<HolderPath> {
    let at =
        path.links.iter().position(|link| matches!(link, Link::Attribute(name) if name == "__defaults__"))?;
    let Link::Index(position) = *path.links.get(at + 1)? else { return None };
    let function = holder.objects.get(at + 2)?.bindings.iter().find(|it| it.is(Kind::Param))?.parent()?;
    let parameter = function.all(Role::Parameter).filter(|it| it.value().is_some()).nth(position as usize)?;
    let mut path = path.clone();
    (path.links[at], path.links[at + 1]) =
        (Link::Inside("default argument".into()), Link::Attribute(parameter.name().into()));
    Some(path)
}

/// The path through the attribute that `site` fills, if the root is only another name for that, as after
/// `errors = model.errors`.
fn through_attribute<'a>(holder: &Holder<'a>, path: &HolderPath, site: Node<'a>) -> Option<HolderPath> {
    let [variable] = holder.objects[0].bindings[..] else { return None };
    let value = variable.given().filter(|from| from.parts.is_empty() && from.node.is(Kind::Attribute))?.node;
    let written = value.path();
    let attribute = |step: &Step| {
        if let Step::Attribute(name) = step { Some(Link::Attribute((*name).into())) } else { None }
    };
    let links: Vec<_> = written.steps.iter().map(attribute).collect::<Option<_>>()?;
    let mut path = HolderPath { root: path.root.clone(), links: [&links[..], &path.links].concat() };
    let (Root::Global { name, .. } | Root::Local { name, .. }) = &mut path.root else { return None };
    *name = written.base.name().into();
    let is_filled_there = site.find(value.name()).any(|it| it.is(Kind::Attribute));
    (is_filled_there && written.base.is(Kind::Name) && written.base.owner() == variable.owner())
        .then_some(path)
}
