//! Holders, and what they hold.

use whyoom_blame::HiddenHolder;
use whyoom_diagnose::{Contents, Holder, Items};
use whyoom_evidence::units::{count, number};
use whyoom_evidence::{HolderPath, Link, Root, Shape};
use whyoom_knowledge::frameworks::ipython::Kept;

use crate::Names;

pub fn holder(holder: &Holder, names: &Names) -> String {
    match holder {
        Holder::Path(path) => return names.path(path),
        Holder::Library(name) => name,
        Holder::Hidden(HiddenHolder::GradCycle) => {
            "a cycle between a tensor and its own .grad, inside autograd"
        }
        Holder::Hidden(HiddenHolder::AutocastCache) => "autocast's cache of cast tensors",
        Holder::Hidden(HiddenHolder::SavedTensorHooks) => {
            "a cycle between a tensor and its own autograd node, made by saved-tensor hooks"
        }
        Holder::OpenFigures => "matplotlib's open figures (matplotlib._pylab_helpers.Gcf.figs)",
        Holder::ClosedFigures => "matplotlib's closed figures, which wait for the garbage collector",
        Holder::Profiler => "PyTorch's profiler, which is recording every operator",
        Holder::KernelCache => "oneDNN's cache of kernels (libtorch_cpu.so)",
        Holder::NoObject => "<no Python object>",
    }
    .to_owned()
}

/// A path in pieces, each with what kind of reference it is.
pub fn references(holder: &Holder, names: &Names) -> Vec<(String, String)> {
    let Holder::Path(HolderPath { root, links }) = holder else { return Vec::new() };
    let text = |links: &[Link]| names.path(&HolderPath { root: root.clone(), links: links.to_vec() });
    let start = text(&[]);
    let first = match root {
        Root::Local { function, name, .. } => (name.clone(), format!("a variable of {function}()")),
        Root::Global { .. } => (start.clone(), "a global".into()),
        Root::Cycle { .. } => (start.clone(), "reached by nothing".into()),
        Root::Registered(_) => (start.clone(), "kept to be called later".into()),
        Root::Unnamed { .. } | Root::Unknown => (start.clone(), "no variable has it".into()),
    };
    let piece = |link: &Link| {
        let kind = match link {
            Link::Attribute(_) => "attribute",
            Link::Key(_) => "key",
            Link::Index(_) => "item",
            Link::Item => "any item",
            Link::Closure(_) => "closed over",
            Link::Variable { .. } => "a kept frame's variable",
            Link::Inside(_) => "inside a native object",
            Link::Graph => "autograd history",
        };
        (text(std::slice::from_ref(link))[start.len()..].trim_start_matches(" -> ").to_owned(), kind.into())
    };
    [first].into_iter().chain(links.iter().map(piece)).collect()
}

pub fn contents(contents: &Contents) -> String {
    let counted = |noun| count(contents.count, noun);
    let shaped = |noun, shape: &Option<Shape>| match shape {
        Some(shape) => format!("{}, {shape}", counted(noun)),
        None => counted(noun),
    };
    let what = match &contents.items {
        Items::GraphNodes { saved_tensors: 0 } => format!("autograd history: {}", counted("node")),
        Items::GraphNodes { saved_tensors } => {
            format!("autograd history: {} and {}", counted("node"), count(*saved_tensors, "saved tensor"))
        }
        Items::Tensors(shape) => shaped("tensor", shape),
        Items::Views(shape) => shaped("view", shape),
        Items::Arrays(shape) => shaped("array", shape),
        Items::Objects { type_name } => format!("{} of type {type_name}", counted("object")),
    };
    contents.step.map_or(what.clone(), |step| format!("{what} at step {}", number(step)))
}

/// How to make IPython let go.
pub fn release(kept: Kept) -> &'static str {
    match kept {
        Kept::Results => {
            "IPython keeps the result of every cell; `%whyoom release` drops them, and a `;` at the end of a \
             cell keeps its result out"
        }
        Kept::Traceback => {
            "IPython keeps the last traceback, with every variable of the calls that failed; `%whyoom release` \
             drops it"
        }
    }
}
