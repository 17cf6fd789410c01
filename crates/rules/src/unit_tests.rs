//! Which code is a project's unit tests. Those run on toy sizes, and often keep things in order to look at them.

use whyoom_source::{Kind, Node, Role};

const RUNNERS: &[&str] = &["pytest", "unittest"];

/// A name alone does not tell: `test_net.py` and `test_epoch` usually evaluate a model on its test set.
pub(crate) fn is_in_unit_test(node: Node<'_>) -> bool {
    let path = node.file().path.replace('\\', "/");
    let (folder, file) = path.rsplit_once('/').unwrap_or(("", &path));
    let is_named = file.starts_with("test_") || file.starts_with("testing") || file.ends_with("_test.py");
    let is_case = |def: Node| {
        let takes_nothing = || def.all(Role::Parameter).all(Node::is_self);
        def.is(Kind::Def)
            && (def.name().starts_with("_test_")
                || is_named && def.name().starts_with("test") && takes_nothing())
    };
    let mut imports = node.module().walk().filter_map(Node::imported).filter(|name| !name.contains("mock"));
    is_named && folder.split('/').any(|name| matches!(name, "test" | "tests"))
        || node.ancestors().any(|it| is_case(it) || it.is(Kind::Class) && it.name().ends_with("TestCase"))
        || imports.any(|name| RUNNERS.contains(&name.split('.').next().unwrap_or(name)))
}
