//! Which values are sure to be tensors. A patch that calls a tensor's method is safe only on those.

use whyoom_knowledge::api;

use crate::model::Origin;
use crate::syntax::{Kind, Node};

impl Origin<'_> {
    fn is_tensor(&self) -> bool {
        let node = self.node;
        let sources_are = || {
            let sources = self.sources();
            let is_tensor = |source: &Origin| match source.parts[..] {
                [] => source.node.is_tensor(),
                _ => source.node.cached_flag("has tensor part", || source.is_tensor()),
            };
            !sources.is_empty() && sources.iter().all(is_tensor)
        };
        let is_shown = || {
            let is_sent =
                |read: &Node| read.method_call().is_some_and(|call| call.is_call(&["backward", "item"]));
            let always = |read: &Node| read.conditions().count() <= node.conditions().count();
            let is_ours = |read: &Node| read.reaching() == [node] && always(read);
            node.is(Kind::Name)
                && node.is_written()
                && node.reads().iter().any(|it| is_sent(it) && is_ours(it))
        };
        match node.kind() {
            // Callers that are not in sight may pass anything.
            Kind::Param => false,
            _ if !self.parts.is_empty() => sources_are(),
            Kind::Operation => node.children().any(Node::is_tensor),
            Kind::AugAssign => node.value().is_some_and(Node::is_tensor),
            Kind::Subscript if !node.is_written() => node.value().is_some_and(Node::is_tensor),
            Kind::Call if node.targets().is_empty() => node.gives_tensor(),
            _ => is_shown() || sources_are(),
        }
    }
}

impl Node<'_> {
    /// Whether this is sure to be one tensor, on every way that it can get its value.
    pub fn is_tensor(self) -> bool {
        self.cached_flag("is tensor", || Origin::whole(self).is_tensor())
    }

    /// Whether this is a registered buffer, or a tensor that torch has made to be written into.
    pub fn is_preallocated(self) -> bool {
        let names_it = |call: &Node| call.positional(0).is_some_and(|name| name.name() == self.name());
        let is_made = |node: &Node| node.is_call(api::ALLOCATORS) && node.comes_from(&["torch"]);
        self.identities().iter().any(is_made)
            || self.is_own_attribute() && self.project.calls(&["register_buffer"]).iter().any(names_it)
    }

    /// For a call into a library.
    fn gives_tensor(self) -> bool {
        let gives_other = self.is_call(api::GIVES_TUPLE)
            || self.is_call(api::GIVES_SCALAR)
            || self.is_call(api::GIVES_INDICES) && self.arguments().count() > 1
            || self.is_call(&["load"]);
        let is_method = self.is_call(api::GIVES_TENSOR)
            && self.receiver().is_some_and(|it| it.is_tensor() || it.is_forward_pass());
        let calls_layer = || {
            self.callee().is_some_and(|callee| callee.identities().into_iter().any(Node::makes_plain_layer))
        };
        let is_function = self.dotted().is_some_and(|it| api::gives_tensors(&it));
        !gives_other && (is_function || is_method || calls_layer())
    }

    /// Whether this call makes one of torch's layers that gives one tensor.
    fn makes_plain_layer(self) -> bool {
        let is_other =
            |it: Node| it.is_call(api::TUPLE_LAYERS) || it.is(Kind::Call) && !it.targets().is_empty();
        self.is(Kind::Call)
            && self.comes_from(&["torch.nn"])
            && !self.is_call(api::WRAPPERS)
            && !self.is_call(api::TUPLE_LAYERS)
            && !(self.is_call(&["Sequential"])
                && self.arguments().last().into_iter().flat_map(Node::walk).any(is_other))
    }
}
