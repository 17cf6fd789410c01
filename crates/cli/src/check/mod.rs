//! `whyoom check`: finds the files, has `whyoom-rules` review each, and prints or applies the result.

mod files;
mod formats;
mod settings;

use std::collections::HashMap;
use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use anyhow::{Context, anyhow};
use whyoom_rules::{Document, Mistake, Position, WithoutGradients, patch_for, settle};

use self::files::{Imports, Input};
use self::formats::Format;
use crate::output::{Stream, print_error};

/// Ample for code at the limit of nesting, in an unoptimised build too.
const STACK_BYTES: usize = 32 << 20;

#[derive(clap::Args)]
pub struct Options {
    /// Scripts, notebooks or folders, or - for standard input
    #[arg(value_name = "PATH", default_value = ".")]
    paths: Vec<PathBuf>,
    /// Apply the safe patches
    #[arg(long)]
    fix: bool,
    /// Print every patch, safe or not, and change nothing
    #[arg(long, conflicts_with_all = ["fix", "output_format"])]
    diff: bool,
    #[arg(long, value_name = "FORMAT", value_enum, default_value_t)]
    output_format: Format,
}

/// A file, or a part of one, that could not be checked.
struct Failure {
    at: Option<Position>,
    message: String,
}

/// What became of one file.
#[derive(Default)]
struct Outcome {
    name: String,
    mistakes: Vec<Mistake>,
    without_gradients: Vec<WithoutGradients>,
    failures: Vec<Failure>,
    fixed: usize,
    /// What goes to standard output in place of a report: a diff, or fixed standard input.
    product: Vec<u8>,
}

impl Outcome {
    fn failed(name: String, error: &anyhow::Error) -> Outcome {
        Outcome {
            name,
            failures: vec![Failure { at: None, message: format!("{error:#}") }],
            ..Outcome::default()
        }
    }
}

/// Returns the exit status: 0 if clean, 1 with findings, 2 after any error.
pub fn run(options: &Options) -> u8 {
    check(options).unwrap_or_else(|error| {
        print_error(&error);
        2
    })
}

fn check(options: &Options) -> anyhow::Result<u8> {
    let (inputs, unreadable) = files::find(&options.paths)?;
    let mut outcomes = examine_all(&inputs)?;
    if options.fix {
        outcomes = fix_all(&inputs, outcomes)?;
    } else if options.diff {
        for outcome in &mut outcomes {
            outcome.product =
                patch_for(&outcome.mistakes).unwrap_or_default().diff(|_| in_patch(&outcome.name));
        }
    }
    outcomes.extend(unreadable);
    outcomes.sort_by(|a, b| a.name.cmp(&b.name));
    let has_product = options.diff || options.fix && inputs.iter().any(Input::is_stdin);
    if has_product {
        let product: Vec<u8> = outcomes.iter().flat_map(|outcome| outcome.product.clone()).collect();
        print_product(&product)?;
    }
    let stream = if has_product { Stream::Stderr } else { Stream::Stdout };
    if !options.diff {
        stream.print(&options.output_format.render(&outcomes, stream.look()))?;
    }
    Stream::Stderr.print(&formats::summary(&outcomes, options))?;
    let any = |test: fn(&Outcome) -> bool| outcomes.iter().any(test);
    Ok(if any(|outcome| !outcome.failures.is_empty()) {
        2
    } else {
        any(|outcome| !outcome.mistakes.is_empty()).into()
    })
}

/// A pipe gets the bytes as they are; a terminal must not be commanded by them.
fn print_product(bytes: &[u8]) -> anyhow::Result<()> {
    if io::IsTerminal::is_terminal(&io::stdout()) {
        let lines: Vec<_> = String::from_utf8_lossy(bytes)
            .lines()
            .map(|line| whyoom_report::printable(line) + "\n")
            .collect();
        return Stream::Stdout.print(&lines.concat());
    }
    match io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(error).context("cannot write to standard output")
        }
        _ => Ok(()),
    }
}

/// A file's name in the header of a diff.
fn in_patch(name: &str) -> String {
    name.trim_start_matches('/').into()
}

/// An outcome for each input, in order. A mistake goes to the file that it is in, whichever file's
/// loop showed it.
fn examine_all(inputs: &[Input]) -> anyhow::Result<Vec<Outcome>> {
    let imports = Imports::default();
    let mut outcomes = in_parallel(inputs, |input| examine(input, &imports))?;
    let positions: HashMap<_, _> =
        inputs.iter().enumerate().map(|(at, input)| (input.location.as_str(), at)).collect();
    let mut mistakes: Vec<_> =
        outcomes.iter_mut().flat_map(|outcome| std::mem::take(&mut outcome.mistakes)).collect();
    let functions: Vec<_> = outcomes.iter().flat_map(|outcome| &outcome.without_gradients).collect();
    mistakes.retain(|mistake| !functions.iter().any(|function| mistake.is_refuted_by(function)));
    for mistake in mistakes {
        let at = positions
            .get(mistake.document.path.as_str())
            .filter(|&&at| inputs[at].rules.contains(&mistake.rule));
        if let Some(&at) = at {
            outcomes[at].mistakes.push(mistake);
        }
    }
    outcomes.iter_mut().for_each(|outcome| settle(&mut outcome.mistakes));
    Ok(outcomes)
}

fn in_parallel(
    inputs: &[Input],
    examine: impl Fn(&Input) -> anyhow::Result<Outcome> + Sync,
) -> anyhow::Result<Vec<Outcome>> {
    let next = AtomicUsize::new(0);
    let work = || {
        let claimed = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        let examined = claimed.map_while(|at| Some((at, inputs.get(at)?))).map(|(at, input)| {
            let outcome = catch_unwind(AssertUnwindSafe(|| examine(input)));
            let outcome = outcome.unwrap_or_else(|_| {
                Err(anyhow!("whyoom failed on this file, which is a bug; please report it"))
            });
            (at, outcome.unwrap_or_else(|error| Outcome::failed(input.name.clone(), &error)))
        });
        examined.collect::<Vec<_>>()
    };
    let count = thread::available_parallelism().map_or(1, usize::from).min(inputs.len());
    let mut numbered: Vec<_> = thread::scope(|scope| {
        let spawned =
            (0..count).map(|_| thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work));
        let workers: Vec<_> = spawned.collect::<io::Result<_>>().context("cannot start a thread")?;
        let joined = workers.into_iter().map(|worker| worker.join().map_err(|_| anyhow!("a thread failed")));
        anyhow::Ok(joined.collect::<anyhow::Result<Vec<_>>>()?.into_iter().flatten().collect())
    })?;
    numbered.sort_by_key(|(at, _)| *at);
    Ok(numbered.into_iter().map(|(_, outcome)| outcome).collect())
}

fn examine(input: &Input, imports: &Imports) -> anyhow::Result<Outcome> {
    let (bytes, is_notebook) = input.read()?;
    let document =
        Document::read(&input.location, &bytes, is_notebook).map_err(|error| anyhow!("{error}"))?;
    let review = Arc::new(document).review(&input.rules, &|path| imports.open(input, path));
    let failures = review.failures.into_iter().map(|(at, error)| Failure { at, message: error.to_string() });
    Ok(Outcome {
        name: input.name.clone(),
        mistakes: review.mistakes,
        without_gradients: review.without_gradients,
        failures: failures.collect(),
        ..Outcome::default()
    })
}

/// Applies exactly the patches that were found safe, and says what is left.
fn fix_all(inputs: &[Input], found: Vec<Outcome>) -> anyhow::Result<Vec<Outcome>> {
    let fix = |(input, outcome): (&Input, &Outcome)| {
        let safe: Vec<_> =
            outcome.mistakes.iter().filter(|mistake| mistake.is_safe() == Some(true)).collect();
        let Some(patch) = patch_for(safe.iter().copied()) else { return Ok(0) };
        patch
            .files()
            .try_for_each(|(_, file)| input.replace(file.before(), file.after()))
            .map(|()| safe.len())
    };
    let results: Vec<_> = inputs.iter().zip(&found).map(fix).collect();
    let has_changed = results.iter().any(|result| matches!(result, Ok(1..)));
    let mut left = if has_changed { examine_all(inputs)? } else { found };
    for ((input, outcome), result) in inputs.iter().zip(&mut left).zip(results) {
        match result {
            Ok(count) => outcome.fixed = count,
            Err(error) => {
                outcome.failures.push(Failure { at: None, message: format!("not fixed: {error:#}") })
            }
        }
        // Standard input comes back whole, even if it is not Python or needs no fixing.
        let piped = input.is_stdin().then(|| input.read()).and_then(Result::ok);
        let whole = piped.filter(|(bytes, is_notebook)| bytes.len() <= Document::limit(*is_notebook));
        outcome.product = whole.map(|(bytes, _)| bytes).unwrap_or_default();
    }
    Ok(left)
}
