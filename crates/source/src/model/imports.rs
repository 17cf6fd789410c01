//! What a name means across files: imports, relative or not, renamed, starred or exported again.

use rustc_hash::FxHashSet;

use crate::syntax::modules::{candidates, module_path};
use crate::syntax::{Kind, Node, Project, Role};

/// A module that a file imports.
pub struct ImportedFile {
    /// The files that it may be, likeliest first.
    pub paths: Vec<String>,
    /// False of what a package only exports again, while none of the project's files asks for it.
    pub is_used: bool,
}

impl Project {
    fn module_at(&self, path: &str) -> Option<Node<'_>> {
        self.module_paths.get(path).map(|&id| self.node(id))
    }

    /// The module that was parsed from this file.
    pub fn module_of(&self, file: &str) -> Option<Node<'_>> {
        self.module_at(&module_path(file))
    }
}

impl<'a> Node<'a> {
    /// The project's module that this node's file gets by importing `dotted`.
    fn find_module(self, level: u32, dotted: &str) -> Option<Node<'a>> {
        let project = self.project;
        let nearby = candidates(&self.file().path, level, dotted);
        if level > 0 {
            return project.module_at(nearby.first()?);
        }
        let tail = module_path(&dotted.replace('.', "/"));
        let is_top_level =
            |path: &&String| path.strip_suffix(&tail).is_some_and(|root| project.module_at(root).is_none());
        let other = |path: &String| project.module_at(path).filter(|found| *found != self.module());
        // A folder such as `src` is on the path without being above the importer.
        let installed = || match project.module_paths.keys().filter(is_top_level).collect::<Vec<_>>()[..] {
            [only] => other(only),
            _ => None,
        };
        // A package's own folder is on the path only for a script that is run from it, so it comes last.
        nearby
            .iter()
            .filter(is_top_level)
            .find_map(other)
            .or_else(installed)
            .or_else(|| nearby.iter().find_map(other))
    }

    /// What `name` is in this module: see [`Node::resolved`].
    pub fn member(self, name: &str) -> Option<Node<'a>> {
        let own = self.find(name).find(|node| node.binds() && node.owner() == self);
        let submodule = || self.project.module_at(&format!("{}/{name}", module_path(&self.file().path)));
        match own {
            // `from . import name` in a package's `__init__` asks this very question.
            Some(binding) => binding.resolved().filter(|found| *found != binding).or_else(submodule).or(own),
            None => self.starred(name).or_else(submodule),
        }
    }

    /// What this module gets as `name` from its `from … import *` statements.
    fn starred(self, name: &str) -> Option<Node<'a>> {
        self.find("*").next()?;
        let mut modules =
            crate::closure(self, |module| module.find("*").filter_map(Node::import_target).collect());
        modules.retain(|module| *module != self && module.exports(name));
        let binding =
            |module: Node<'a>| module.find(name).find(|node| node.binds() && node.owner() == module);
        modules.into_iter().find_map(binding)?.resolved()
    }

    fn exports(self, name: &str) -> bool {
        let lists: Vec<_> =
            self.find("__all__").filter(|node| node.is_written()).map(Node::statement).collect();
        let lists_it = |list: &Node| list.walk().any(|item| item.is(Kind::Text) && item.name() == name);
        if lists.is_empty() { !name.starts_with('_') } else { lists.iter().any(lists_it) }
    }

    /// What this import binds, if it is in the project; for `*`, the module.
    fn import_target(self) -> Option<Node<'a>> {
        let import = self.import().filter(|_| self.project.files.len() > 1)?;
        let found = self.cached("import target", || {
            let (parent, name) = import.dotted.rsplit_once('.').unwrap_or(("", &import.dotted));
            let parent = import.is_from.then(|| self.find_module(import.level, parent)).flatten();
            let member =
                parent.and_then(|module| if name == "*" { Some(module) } else { module.member(name) });
            Vec::from_iter(member.or_else(|| self.find_module(import.level, &import.dotted)))
        });
        found.first().copied()
    }

    /// What this name, binding or attribute of a module stands for, wherever it is defined: a module,
    /// or the first binding of a variable, function or class, or else an import from a library. Two
    /// nodes mean the same variable if this is equal.
    pub fn resolved(self) -> Option<Node<'a>> {
        // A binding is asked while circular imports are being followed, when the answer is not final.
        if self.binds() { self.resolve() } else { self.cached_resolution(|| self.resolve()) }
    }

    fn resolve(self) -> Option<Node<'a>> {
        match self.kind() {
            Kind::Attribute if self.project.files.len() > 1 => {
                let object = self.value()?.resolved();
                match object {
                    Some(module) if module.is(Kind::Module) => module.member(self.name()),
                    // A folder with no `__init__.py` is a package too, but has no node.
                    _ => {
                        let (import, dotted) = self.spelled_import()?;
                        let found = self.cached("module", || {
                            Vec::from_iter(
                                import.find_module(import.import().map_or(0, |it| it.level), &dotted),
                            )
                        });
                        found.first().copied()
                    }
                }
            }
            Kind::Name | Kind::Param | Kind::Def | Kind::Class | Kind::Import | Kind::Handler => {
                let in_cell = (self.project.files.len() > 1).then(|| self.in_any_cell()).flatten();
                let bindings = in_cell.unwrap_or(self).bindings();
                match bindings.iter().find(|binding| binding.is(Kind::Import)) {
                    Some(import) => import.import_target().or(Some(*import)),
                    None => bindings.first().copied().or_else(|| self.module().starred(self.name())),
                }
            }
            _ => None,
        }
    }

    /// For a global of a notebook, its first binding in any cell.
    fn in_any_cell(self) -> Option<Node<'a>> {
        let is_global = |node: Node| node.file().is_cell() && node.owner().is(Kind::Module);
        let mut cells = is_global(self).then(|| self.project.modules())?;
        cells.find_map(|cell| cell.find(self.name()).find(|node| node.binds() && is_global(*node)))
    }

    /// The modules that this one imports.
    pub fn imported_files(self) -> Vec<ImportedFile> {
        let is_used = |import: Node<'a>| {
            let has = |kind| self.project.named(kind, import.name()).any(|it| it != import);
            !self.file().path.ends_with("__init__.py")
                || import.name() == "*"
                || [Kind::Name, Kind::Attribute, Kind::Import].into_iter().any(has)
        };
        let mut modules = Vec::new();
        for (node, import) in self.walk().filter_map(|node| Some((node, node.import()?))) {
            let written = node.text().split_whitespace().next().filter(|_| !import.is_from);
            let dotted = written.unwrap_or(&import.dotted);
            let parent = dotted.rsplit_once('.').map_or("", |(parent, _)| parent);
            let names = [parent, dotted].into_iter().filter(|name| !name.ends_with('*'));
            modules.extend(
                names
                    .filter(|name| import.level > 0 || !name.is_empty())
                    .map(|name| (import.level, name, is_used(node))),
            );
        }
        let mut seen = FxHashSet::default();
        modules.retain(|module| seen.insert(*module));
        let files = |(level, dotted, is_used): (u32, &str, bool)| {
            let path = &self.file().path;
            let in_src = if level == 0 { candidates(path, 0, &format!("src.{dotted}")) } else { Vec::new() };
            let modules = candidates(path, level, dotted).into_iter().chain(in_src);
            let paths = modules.flat_map(|module| [format!("{module}/__init__.py"), format!("{module}.py")]);
            ImportedFile { paths: paths.collect(), is_used }
        };
        modules.into_iter().map(files).collect()
    }

    /// For `a.b.c` where `a` is imported from outside the project, that import and the dotted name.
    fn spelled_import(self) -> Option<(Node<'a>, String)> {
        if self.is(Kind::Attribute) {
            let (import, dotted) = self.value()?.spelled_import()?;
            return Some((import, format!("{dotted}.{}", self.name())));
        }
        let import = self.resolved()?;
        Some((import, import.imported()?.into()))
    }

    /// The project's own variable, function or class that this node takes from another module.
    pub fn imported_binding(self) -> Option<Node<'a>> {
        let is_own = |found: &Node| !matches!(found.kind(), Kind::Module | Kind::Import);
        self.resolved()
            .filter(|found| is_own(found) && (self.is(Kind::Attribute) || found.module() != self.module()))
    }

    /// The places where other modules use this module-level variable.
    pub(super) fn uses_elsewhere(self) -> Vec<Node<'a>> {
        let is_shared = |variable: &Node| self.project.files.len() > 1 && variable.owner().is(Kind::Module);
        let Some(variable) = self.resolved().filter(is_shared) else { return Vec::new() };
        variable.cached("uses elsewhere", || {
            let renamed =
                self.project.renaming_imports().filter(|import| import.resolved() == Some(variable));
            let mut names: Vec<_> = renamed.chain([variable]).map(Node::name).collect();
            names.sort_unstable();
            names.dedup();
            let named = names.into_iter().flat_map(|name| {
                self.project.named(Kind::Name, name).chain(self.project.named(Kind::Attribute, name))
            });
            named.filter(|node| node.imported_binding() == Some(variable)).collect()
        })
    }

    /// Whether this is the test of `if __name__ == "__main__":`, in a module that another imports.
    pub(super) fn is_unused_main_guard(self) -> bool {
        let is_imported = || {
            let mut imports = self.project.every(Kind::Import).filter(|node| node.module() != self.module());
            imports.any(|import| import.import_target().is_some_and(|found| found.module() == self.module()))
        };
        self.role() == Role::Test
            && self.text().starts_with("__name__ ==")
            && self.text().contains("__main__")
            && is_imported()
    }
}

impl Project {
    /// The imports that say `as`.
    pub(super) fn renaming_imports(&self) -> impl Iterator<Item = Node<'_>> {
        let renames =
            |node: &Node| node.is(Kind::Import) && node.text() != node.name() && node.text().contains(" as ");
        self.modules().flat_map(move |module| {
            module.cached("renaming imports", || module.walk().filter(renames).collect())
        })
    }
}
