use whyoom_source::{Kind, Node, Project, Role};

use super::{Finding, Page};
use crate::Fix;

pub(super) const PAGE: Page = Page {
    id: "cached-method",
    summary: "`lru_cache` or `cache` keeps a model, a dataset or a tensor alive, as one of its keys.",
    why: "The cache belongs to the class and its keys include `self`, so a model that has been deleted keeps its \
          weights. Tensors are hashed by identity, so a tensor argument never hits, and each call adds its \
          arguments and its result.",
    spared: "A cache with a `maxsize` below the default of 128, one that is cleared with `cache_clear()`, and a \
             function that takes no tensor and is no method of a module, a module's owner or a dataset.",
    patch: "Removes the decorator. Unsafe: results are computed again, and are no longer one shared object.",
    bad: r#"
import functools
import torch

class Attention(torch.nn.Module):
    @functools.cache
    def mask(self, length):
        return torch.ones(length, length).tril()
"#,
    good: r#"
import functools
import torch

class Attention(torch.nn.Module):
    @staticmethod
    @functools.lru_cache(maxsize=4)
    def mask(length):
        return torch.ones(length, length).tril()
"#,
};

/// The entries that `lru_cache` keeps unless it is told otherwise.
const DEFAULT_SIZE: u64 = 128;

pub(super) fn find(project: &Project) -> Vec<Finding<'_>> {
    let mut found = caches(project);
    found.retain(|cache| {
        let method = cache.statement();
        let is_small = |size: Node| {
            size.text() != "None" && !size.text().parse().is_ok_and(|size: u64| size >= DEFAULT_SIZE)
        };
        let bounded = cache.is(Kind::Call) && cache.argument(0, "maxsize").is_some_and(is_small);
        let has_model = |class: Node| {
            let mut attributes = class.walk().filter(|it| it.is_written() && it.is_own_attribute());
            // A dataset often caches its files on purpose.
            let is_unlimited =
                cache.name() == "cache" || cache.argument(0, "maxsize").is_some_and(|it| it.text() == "None");
            class.is_module_class()
                || is_unlimited && class.is_dataset_class()
                || attributes.any(Node::is_model)
        };
        let keeps_model = || {
            method.is_bound_method() && !method.is_decorated(&["classmethod"]) && has_model(method.scope())
        };
        let mut types = method.all(Role::Parameter).filter_map(|it| it.child(Role::Annotation)?.dotted());
        !bounded
            && (types.any(|name| name == "torch.Tensor") || keeps_model())
            && project.calls(&["cache_clear"]).is_empty()
    });
    found.into_iter().map(finding).collect()
}

/// The decorators that are `functools` caches.
pub fn caches(project: &Project) -> Vec<Node<'_>> {
    let is_cache =
        |node: &Node| matches!(node.dotted().as_deref(), Some("functools.lru_cache" | "functools.cache"));
    project.nodes().filter(|node| node.role() == Role::Decorator).filter(is_cache).collect()
}

pub fn finding(cache: Node<'_>) -> Finding<'_> {
    let function = cache.statement();
    let keys = if function.is_bound_method() && !function.is_decorated(&["classmethod"]) {
        "`self`, its arguments"
    } else {
        "its arguments"
    };
    let inspected = !cache.project.calls(&["cache_info", "cache_clear"]).is_empty();
    Finding {
        at: cache,
        message: format!("the cache on `{}` keeps {keys} and its results alive", function.name()),
        label: "this cache keeps every call's arguments and result",
        advice: format!("remove the cache from `{}`, or give it a small `maxsize`", function.name()),
        fix: (!inspected).then(|| Fix::unsure(vec![cache.lines_removed()])),
    }
}
