//! Runs the static rules on a file together with what it imports, and honours suppression comments.

use std::collections::VecDeque;
use std::ops::{Range, RangeInclusive};

use whyoom_source::{Kind, Node, Project, Role, Unreadable, apply_edits};

use crate::Fix;
use crate::rules::cached_method::caches;
use crate::rules::metric_not_reset::collecting_metrics;
use crate::rules::{Finding, Rule};
use crate::unit_tests::is_in_unit_test;

/// Each fix is tried on the whole file, so only this many are offered at a time.
const MAX_FIXES: usize = 100;
/// Imports are followed, nearest first and unused ones last, until this much code has been read. That is all of a
/// usual training project, and keeps a check of a large library linear in its size.
const MAX_IMPORTED_BYTES: usize = 512 << 10;

/// One mistake.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diagnostic {
    pub rule: Rule,
    /// The checked file, or one that it imports.
    pub file: String,
    pub span: Range<usize>,
    pub message: String,
    /// A few words to put under the span.
    pub label: &'static str,
    pub advice: String,
    /// Its edits are all in that file.
    pub fix: Option<Fix>,
    /// Whether it takes gradients to be on, in a function whose callers are not in sight.
    pub assumes_gradients: bool,
}

/// The lines of an imported function that the checked file runs only with gradients off.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WithoutGradients {
    pub file: String,
    pub lines: RangeInclusive<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Checked {
    pub diagnostics: Vec<Diagnostic>,
    pub without_gradients: Vec<WithoutGradients>,
}

/// How to check.
#[derive(Clone, Copy)]
pub struct Checker<'a> {
    pub rules: &'a [Rule],
    /// Whether IPython's `%` and `!` lines are allowed.
    pub magics: bool,
    /// The text of the file at a path, if there is one that may be imported.
    pub open: &'a dyn Fn(&str) -> Option<String>,
}

impl Checker<'_> {
    /// The mistakes that running this file's code would make, in order.
    pub fn check(&self, path: &str, text: &str) -> Result<Checked, Unreadable> {
        let mut project = Project::default();
        project.add(path, text, self.magics)?;
        let alone = Checked { diagnostics: self.diagnostics(&project)?, ..Checked::default() };
        // Most files of a library have no loop over batches, and what they import cannot change that.
        let trains = || {
            !(project.step_loops().is_empty()
                && project.loaders().is_empty()
                && collecting_metrics(&project).is_empty())
        };
        // Whether a method's class is a module may be told only by its base.
        let caches_method = || {
            project.mentions("cache") && caches(&project).iter().any(|it| it.statement().is_bound_method())
        };
        if alone.diagnostics.is_empty() && !trains() && !caches_method() {
            return Ok(alone);
        }
        self.add_imports(&mut project);
        let Some(checked) = project.modules().next().filter(|_| project.files.len() > 1) else {
            return Ok(alone);
        };
        let statements = checked.walk().filter(|node| node.is_statement());
        project.assume_ran(&statements.chain(template_methods(checked)).collect::<Vec<_>>());
        let checked = |diagnostics| Checked { diagnostics, without_gradients: without_gradients(&project) };
        Ok(self.diagnostics(&project).map_or(alone, checked))
    }

    fn add_imports(&self, project: &mut Project) {
        let (mut next, mut bytes) = (0, 0);
        let (mut used, mut unused) = (VecDeque::new(), VecDeque::new());
        loop {
            for module in project.modules().skip(next) {
                for import in module.imported_files() {
                    if import.is_used { &mut used } else { &mut unused }.push_back(import.paths);
                }
            }
            next = project.files.len();
            let Some(paths) = used.pop_front().or_else(|| unused.pop_front()) else { return };
            let found = paths.iter().find_map(|path| Some((path, (self.open)(path)?)));
            let found = found.filter(|(path, _)| project.module_of(path).is_none());
            let Some((path, text)) = found else { continue };
            bytes += text.len();
            if bytes > MAX_IMPORTED_BYTES {
                return;
            }
            // A file that does not parse is reported when its own turn comes.
            let _ = project.add(path, &text, false);
        }
    }

    fn diagnostics(&self, project: &Project) -> Result<Vec<Diagnostic>, Unreadable> {
        let (mut diagnostics, mut fixes) = (Vec::new(), 0);
        for &rule in self.rules {
            let counts =
                |it: &Finding| it.at.may_run() && !is_in_unit_test(it.at) && !is_suppressed(it, rule);
            for finding in rule.find(project).into_iter().filter(counts) {
                let Finding { at, message, label, advice, fix } = finding;
                let fix = fix.filter(|_| fixes < MAX_FIXES).and_then(|fix| self.vetted(fix, at));
                fixes += usize::from(fix.is_some());
                diagnostics.push(Diagnostic {
                    rule,
                    file: at.file().path.clone(),
                    span: at.span(),
                    message,
                    label,
                    advice,
                    fix,
                    assumes_gradients: matches!(rule, Rule::EvalWithGrad | Rule::GraphKept)
                        && at.function().is_some_and(|def| def.callers().is_empty()),
                });
            }
        }
        if project.gave_up() {
            return Err(Unreadable::TooComplex);
        }
        diagnostics.sort_by(|a, b| (&a.file, a.span.start, a.rule).cmp(&(&b.file, b.span.start, b.rule)));
        diagnostics.dedup_by(|a, b| (&a.file, a.span.start, a.rule) == (&b.file, b.span.start, b.rule));
        Ok(diagnostics)
    }

    /// The fix, if it stays in the finding's file and leaves that parsing.
    fn vetted(&self, fix: Fix, at: Node<'_>) -> Option<Fix> {
        let is_local = fix.edits.iter().all(|edit| edit.file == at.file_index());
        let parses =
            || Project::default().add("", &apply_edits(&at.file().text, &fix.edits), self.magics).is_ok();
        // An imported file may have other users, who are not in sight.
        (is_local && parses())
            .then(|| Fix { safe: fix.safe && at.file_index() == 0, edits: fix.edits.clone() })
    }
}

/// The inherited methods that call those of this file's classes, as a base trainer's loop calls its hooks.
fn template_methods(module: Node<'_>) -> impl Iterator<Item = Node<'_>> {
    module.children().filter(|it| it.is(Kind::Class)).flat_map(move |class| {
        let names: Vec<_> = class.all(Role::Body).filter(|it| it.is(Kind::Def)).map(Node::name).collect();
        let bases = class.mro().into_iter().filter(move |base| base.module() != module);
        let calls = bases.flat_map(move |base| base.calls(&names));
        calls.filter(|call| call.receiver().is_some_and(Node::is_self)).filter_map(Node::function)
    })
}

fn without_gradients(project: &Project) -> Vec<WithoutGradients> {
    let signs = project.calls(&["eval"]).into_iter().chain(project.step_loops());
    let evaluations = signs.filter(|it| it.file_index() > 0).filter_map(Node::function);
    let is_off =
        |def: &Node| !def.callers().is_empty() && def.callers().into_iter().all(Node::gradients_are_off);
    let place =
        |def: Node| WithoutGradients { file: def.file().path.clone(), lines: def.line()..=def.last_line() };
    evaluations.filter(is_off).map(place).collect()
}

fn is_suppressed(finding: &Finding<'_>, rule: Rule) -> bool {
    let (at, file) = (finding.at, finding.at.file());
    let applies = |line| (at.line()..=at.last_line()).contains(&line) || line == at.statement().line();
    let mut comments = at.project.comments[at.file_index()].iter();
    comments
        .any(|comment| applies(file.line_of(comment.start)) && suppresses(&file.text[comment.clone()], rule))
}

/// Whether a comment says `whyoom: ignore`, or `whyoom: ignore[a, b]` with this rule among those.
fn suppresses(comment: &str, rule: Rule) -> bool {
    let rest = comment.split_once("whyoom:").and_then(|(_, rest)| rest.trim_start().strip_prefix("ignore"));
    rest.is_some_and(|rest| match rest.trim_start().strip_prefix('[') {
        Some(list) => list.split(']').take(1).flat_map(|ids| ids.split(',')).any(|id| id.trim() == rule.id()),
        None => !rest.starts_with(char::is_alphanumeric),
    })
}
