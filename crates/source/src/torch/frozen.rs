//! Which models have no weights to learn.

use crate::syntax::{Kind, Node, Role};

impl<'a> Node<'a> {
    /// Whether the program freezes the weights of this model, or of some model that may be this one.
    pub fn may_be_frozen(self) -> bool {
        let originals =
            self.identities().into_iter().filter_map(Node::copied_from).flat_map(Node::identities);
        let models: Vec<_> = self
            .identities()
            .into_iter()
            .chain(originals)
            .map(Node::name)
            .filter(|name| !name.is_empty())
            .collect();
        let calls = self.project.calls(&["requires_grad_", "freeze"]).into_iter();
        let calls =
            calls.filter(|call| call.name() == "freeze" || call.arguments().any(|n| n.text() == "False"));
        let flags = self.project.named(Kind::Attribute, "requires_grad");
        let flags = flags.filter(|flag| {
            let is_off = |value: Node| value.text() == "False";
            // A constructor's option, which is off unless a caller says otherwise.
            let is_off_by_default = |value: Node| {
                value.is(Kind::Name)
                    && value.reaching().iter().any(|it| it.is(Kind::Param) && it.value().is_some_and(is_off))
            };
            let is_ours = || flag.class().is_some_and(|class| self.classes().contains(&class));
            flag.may_run()
                && flag
                    .given()
                    .is_some_and(|from| is_off(from.node) || is_off_by_default(from.node) && is_ours())
        });
        let says_so = |it: Node| it.is(Kind::Keyword) && it.value().is_some_and(|it| it.text() == "False");
        let is_built_frozen = |class: &Node| {
            class
                .find("requires_grad")
                .any(|it| says_so(it) && it.parent().is_some_and(|call| !call.targets().is_empty()))
        };
        let switches = ["requires_grad", "requires_grad_"]
            .into_iter()
            .flat_map(|name| self.project.named(Kind::Attribute, name));
        let is_of_weights =
            |call: &Node| call.loops().next().is_some_and(|each| !each.calls(&["parameters"]).is_empty());
        let calls = calls.chain(self.project.calls(&["detach_"]).into_iter().filter(is_of_weights));
        self.classes().iter().any(is_built_frozen)
            || switches.flat_map(Node::frozen_arguments).any(|given| models.contains(&given.name()))
            || calls.chain(flags).any(|freezing| {
                let statement = freezing.loops().next().unwrap_or(freezing.statement());
                let is_of_all = |call: &Node| call.receiver().is_some_and(Node::is_self);
                freezing.function().is_some_and(|def| def.name().contains("freeze"))
                    || statement.calls(&["parameters"]).iter().any(is_of_all)
                        && freezing.scope().name() == "__init__"
                        && self.classes().contains(&freezing.scope().scope())
                    || statement.walk().any(|node| {
                        node.is_written() && models.contains(&node.name()) && node.role() != Role::Target
                    })
                    || models
                        .iter()
                        .any(|&name| name != "self" && name != "to" && statement.find(name).next().is_some())
            })
    }

    /// For a `requires_grad` that a helper sets: the models that its callers give it to freeze, and never to thaw.
    fn frozen_arguments(self) -> Vec<Node<'a>> {
        let set = self.under(Kind::Call, Role::Callee).and_then(|call| call.arguments().next());
        let Some(value) = set.or(self.given().map(|from| from.node)) else { return Vec::new() };
        let parameters = |code: Node<'a>| {
            let reads = code.walk().filter(|it| it.is(Kind::Name) && !it.is_self());
            reads.flat_map(Node::reaching).filter(|it| it.is(Kind::Param)).collect::<Vec<_>>()
        };
        let is_off = |call: &Node<'a>| {
            let flag = parameters(value).first().and_then(|it| it.argument_in(*call).or(it.value()));
            flag.unwrap_or(value).text() == "False"
        };
        let models = parameters(self.loops().last().and_then(Node::value).unwrap_or(self));
        let given = |calls: Vec<Node<'a>>| {
            Vec::from_iter(
                calls.into_iter().flat_map(|call| models.iter().filter_map(move |it| it.argument_in(call))),
            )
        };
        let (off, on) = self.function().map(Node::callers).unwrap_or_default().into_iter().partition(is_off);
        let thawed = given(on);
        given(off)
            .into_iter()
            .filter(|model| thawed.iter().all(|other| other.text() != model.text()))
            .collect()
    }
}
