//! Which code is a project's unit tests. Those run on toy sizes, and often keep things in order to look at them.

use whyoom_source::{Kind, Node, Role};

const RUNNERS: &[&str] = &["pytest", "unittest"];

/// A name alone does not tell: `test_net.py` and `test_epoch` usually evaluate a model on its test set.
pub(crate) fn is_in_unit_test(node: Node<'_>) -> bool {
    let path = node.file().path.replace('\\', "/");
    let (folder, file) = path.rsplit_once('/').unwrap_or(("", &path));
    let is_named = file.starts_with("test_") || file.starts_with("testing") || file.ends_with("_test.py");
    let is_case = |def: Node| {
        let is_self_contained = || def.all(Role::Parameter).all(Node::is_self);
        let is_own_check =
            def.name().starts_with("_test_") && def.scope().is(Kind::Module) && is_self_contained();
        is_own_check
            || is_named && def.name().starts_with("test") && is_self_contained() && def.callers().is_empty()
    };
    let module = node.module();
    let has_runner = || {
        let is_runner =
            |name: &str| RUNNERS.contains(&name.split('.').next().unwrap_or(name)) && !name.contains("mock");
        let is_test = |it: Node| it.is(Kind::Def) && it.name().starts_with("test") && it.callers().is_empty();
        module.walk().filter_map(Node::imported).any(is_runner) && module.walk().any(is_test)
    };
    is_named && folder.split('/').any(|name| matches!(name, "test" | "tests"))
        || node.ancestors().any(|it| {
            it.is(Kind::Def) && is_case(it) || it.is(Kind::Class) && it.name().ends_with("TestCase")
        })
        || module.cached_flag("has a test runner", has_runner)
}
