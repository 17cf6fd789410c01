//! Containers that no statement of the program fills: `cycle`, caches, hooks and figures.

use whyoom_evidence::{Link, Root};

use super::Question;
use super::holder::{Holder, Hop};
use super::storing::Run;
use crate::analysis::torch::HOOK_REGISTRARS;
use crate::edit::Fix;
use crate::rules::{Finding, cached_method, cycled_loader, figure_not_closed, hook_in_loop};
use crate::syntax::{Kind, Node, Role};

/// How far from its call an iterator is looked for under a name.
const NEARBY_USES: usize = 8;

pub(super) fn culprit<'a>(
    run: &Run<'a>,
    question: &Question<'_>,
    holder: &Holder<'_>,
) -> Option<Finding<'a>> {
    let path = question.holder;
    let inside =
        path.links.iter().filter_map(|link| if let Link::Inside(name) = link { Some(name) } else { None });
    let root = if let Root::Unnamed { type_name } = &path.root { Some(type_name) } else { None };
    let types: Vec<_> = inside.chain(root).chain(question.types).collect();
    let has = |name: &str| types.iter().any(|found| found.ends_with(name));
    let named = |node: Node| holder.stops.iter().any(|stop| stop.hop.name() == Some(node.name()));
    let best = |nodes: Vec<Node<'a>>, score: &dyn Fn(Node<'a>) -> u32| {
        nodes.into_iter().rev().max_by_key(|node| score(*node))
    };
    if has("itertools.cycle") {
        let score = |call: Node<'a>| {
            let bound = call
                .consequences(|_| true)
                .into_iter()
                .take(NEARBY_USES)
                .any(|node| node.is_written() && named(node));
            2 * u32::from(bound) + u32::from(call.positional(0).is_some_and(Node::is_loader))
        };
        return best(cycled_loader::cycles(run.code), &score).map(cycled_loader::finding);
    }
    if has("_lru_cache_wrapper") {
        let score = |cache: Node<'a>| {
            2 * u32::from(named(cache.statement())) + u32::from(run.allocates_in(cache.statement()))
        };
        return best(cached_method::caches(run.code), &score)
            .filter(|cache| score(*cache) > 0)
            .map(cached_method::finding);
    }
    let mut properties = run.code.every(Kind::Def).filter(|def| def.is_decorated(&["cached_property"]));
    let is_filled = |def: &Node| {
        holder.stops.iter().skip(holder.grows_at()).any(|stop| stop.hop == Hop::Attribute(def.name()))
    };
    // Objects that the steps go on making are the leak themselves, whatever they cache.
    let is_collected = || run.matches(holder).first().is_some_and(|found| run.is_in_step(found.store.site));
    if let Some(def) = properties.find(is_filled).filter(|_| !is_collected()) {
        let advice =
            format!("make `{}` a plain `@property`: each object keeps its value for good", def.name());
        let decorator = def.all(Role::Decorator).find(|node| node.true_name() == "cached_property")?;
        let fix = Fix::unsure(vec![decorator.replaced("property".to_owned())]);
        return Some(Finding::of_run(
            decorator,
            "cached here, on every object that is read",
            advice,
            Some(fix),
        ));
    }
    if has("FigureManagerBase")
        || has("Gcf")
        || matches!(&path.root, Root::Global { module, .. } if module.starts_with("matplotlib"))
    {
        let score = |call: Node<'a>| {
            2 * u32::from(call.repeats()) + u32::from(call.scope().calls(&["close"]).is_empty())
        };
        return best(figure_not_closed::figures(run.code), &score).map(figure_not_closed::finding);
    }
    let table = holder.stops.iter().position(|stop| stop.hop.is_hook_table())?;
    let mut registrations = run.code.calls(HOOK_REGISTRARS);
    registrations.retain(|call| call.repeats() && holder.grows_at() == table + 1);
    let score = |call: Node<'a>| {
        2 * u32::from(hook_in_loop::piles_up(call))
            + u32::from(run.is_in_step(call))
            + u32::from(call.receiver().is_some_and(named))
    };
    best(registrations, &score).map(hook_in_loop::finding)
}
