use whyoom_source::{How, Kind, Node, Project, Role, Store};

use super::{Finding, Page};
use crate::Fix;

pub(super) const PAGE: Page = Page {
    id: "kept-in-forward",
    summary: "A module's `forward`, or a hook on it, adds a tensor to a list that nothing empties.",
    why: "The list is made once, with the module, and gains an entry on every call for as long as the module \
          lives. While gradients are on, each entry keeps that call's autograd history too.",
    spared: "A store behind a condition other than `self.training` or a layer's type, such as an option for debugging; a hook that \
             no training follows; plain numbers; and a list that is \
             bounded, emptied, made afresh, or given to other code. A file that imports the module and empties \
             the list is not seen.",
    patch: "Makes the list afresh at the start of `forward`. Unsafe: earlier calls' entries can no longer be read.",
    bad: r#"
from torch import nn

class Encoder(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self.features = []

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
            self.features.append(x)
        return x
"#,
    good: r#"
from torch import nn

class Encoder(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x):
        self.features = []
        for block in self.blocks:
            x = block(x)
            self.features.append(x)
        return x
"#,
};

pub(super) fn find(project: &Project) -> Vec<Finding<'_>> {
    let passes =
        project.named(Kind::Def, "forward").filter(|def| def.class().is_some_and(Node::is_module_class));
    let stores = passes.chain(training_hooks(project)).flat_map(|def| {
        let stores = def.reach().into_iter().flat_map(|code| code.calls(&["append"])).flat_map(Node::stores);
        stores.filter(move |store| adds_on_every_call(store, def) && is_never_emptied(store.place))
    });
    stores
        .map(|store| Finding {
            at: store.site,
            message: format!("{} gains a tensor on every call, and nothing empties it", store.place.quoted()),
            label: "added on every call of the module",
            advice: format!(
                "make {} afresh for each forward pass, or empty it once it has been read",
                store.place.quoted()
            ),
            fix: made_afresh(store.place),
        })
        .collect()
}

/// The forward hooks that are there while the program trains, and are not removed.
fn training_hooks<'a>(project: &'a Project) -> Vec<Node<'a>> {
    let mut registrations = project.calls(&["register_forward_hook"]);
    registrations.retain(|call| call.under(Kind::Effect, Role::Value).is_some());
    let comes_before = |training: Node<'a>, call: Node<'a>| {
        let pairs = |first: Node<'a>| call.call_chain().into_iter().map(move |second| (first, second));
        let mut pairs = training.call_chain().into_iter().flat_map(pairs);
        !training.is(Kind::Def)
            && pairs.any(|(first, second)| first.scope() == second.scope() && first.precedes(second))
    };
    let trains_after =
        |call: &Node<'a>| project.step_loops().into_iter().any(|it| it.trains() && !comes_before(it, *call));
    let hooks = registrations.into_iter().filter(trains_after).filter_map(|call| call.positional(0));
    hooks.flat_map(|hook| hook.identities()).flat_map(Node::functions).filter(|it| it.is(Kind::Def)).collect()
}

fn adds_on_every_call<'a>(store: &Store<'a>, pass: Node<'a>) -> bool {
    let is_input = |node: &Node| node.is(Kind::Param) && !node.is_self() && node.parent() == Some(pass);
    // `isinstance(layer, nn.MaxPool1d)` chooses among the layers, and not among the calls.
    let chooses_layer = |test: Node| {
        test.is_call(&["isinstance"])
            && test.positional(1).is_some_and(|class| class.comes_from(&["torch.nn"]))
    };
    let always = |node: Node| {
        node.conditions().all(|test| test.text() == "self.training" || chooses_layer(test))
            && node.exits_before().all(|test| test.text() == "not self.training")
    };
    let is_called =
        |call: &Node<'a>| call.scope() == pass && call.receiver().is_some_and(Node::is_self) && always(*call);
    let method = store.site.scope();
    store.how == How::Add
        && (method == pass || method.callers().iter().any(is_called))
        && always(store.site)
        && !store.value.identities().iter().any(|value| value.is_scalar() || value.name() == "shape")
        && store.value.dependencies().iter().any(is_input)
}

fn is_never_emptied(list: Node<'_>) -> bool {
    let project = list.project;
    let mentions = match list.kind() {
        Kind::Name if list.owner().is(Kind::Module) => list.mentions(),
        Kind::Attribute if list.is_own_attribute() => {
            let in_classes = project.named(Kind::Name, list.name()).filter(|it| it.scope().is(Kind::Class));
            project.named(Kind::Attribute, list.name()).chain(in_classes).collect()
        }
        _ => Vec::new(),
    };
    let (writes, reads): (Vec<_>, Vec<_>) = mentions.into_iter().partition(|mention| mention.is_written());
    let starts_empty = |write: &Node| {
        let scope = write.scope();
        (scope.name() == "__init__" || !scope.is(Kind::Def) && write.loops().next().is_none())
            && write.given().is_some_and(|from| from.node.text() == "[]")
    };
    // Whoever else has the list may empty it.
    let stays = |read: &Node| {
        read.method_call().is_some()
            || read.under(Kind::Return, Role::Value).is_some() && read.scope().is_decorated(&["property"])
            || read.under(Kind::Subscript, Role::Value).is_some()
            || read.passed_to().is_some_and(|call| call.name() == "len" || call.comes_from(&["torch"]))
    };
    !writes.is_empty() && writes.iter().all(starts_empty) && reads.iter().all(stays) && !list.is_bounded()
}

fn made_afresh(list: Node<'_>) -> Option<Fix> {
    let is_docstring = |statement: &Node| {
        statement.is(Kind::Effect) && statement.value().is_some_and(|it| it.is(Kind::Text))
    };
    let pass = Some(list.scope()).filter(|def| def.name() == "forward" && list.is_own_attribute())?;
    let first = pass.all(Role::Body).find(|statement| !is_docstring(statement))?;
    Some(Fix::unsure(vec![first.preceded_by(&format!("{} = []", list.text()))?]))
}
