//! Whose code a file is, judged from its name alone: the file may be on another machine.

use whyoom_evidence::Frame;

/// Where installers put packages.
pub const PACKAGE_FOLDERS: [&str; 2] = ["site-packages", "dist-packages"];
const STANDARD_LIBRARY: &str = "/lib/python3";
/// Code that torch generates.
const GENERATED: &str = "/torchinductor_";
/// What gives a library away when the interpreter's own folders are not known: the standard
/// library, a source build of torch, and a debugger.
const USUAL_LIBRARIES: [&str; 19] = [
    STANDARD_LIBRARY,
    "/lib/python2",
    "/lib64/python3",
    "/lib/runpy.py",
    "/lib/threading.py",
    "/lib/contextlib.py",
    "/lib/multiprocessing/",
    "/lib/concurrent/",
    "/lib/asyncio/",
    "/lib/importlib/",
    "/lib/queue.py",
    "/torch/_",
    "/torch/nn/",
    "/torch/autograd/",
    "/torch/optim/",
    "/torch/utils/",
    "/torch/cuda/",
    "/torch/distributed/",
    "/debugpy/",
];
/// Code with no file that the user typed all the same.
const TYPED: [&str; 4] = ["<stdin>", "<ipython-input", "<python-input", "<command-"];

/// With forward slashes, and one in front.
fn normalised(file: &str) -> String {
    format!("/{}", file.replace('\\', "/"))
}

/// The installed package that a file belongs to.
pub fn package(file: &str) -> Option<&str> {
    let mut parts = file.split(['/', '\\']).skip_while(|part| !PACKAGE_FOLDERS.contains(part));
    parts.nth(1).map(|name| name.trim_end_matches(".py"))
}

/// Whether a library's file has this part in its path. The folders above the installed packages do not count:
/// people name their environments after the library that they are for.
pub fn has_part(file: &str, part: &str) -> bool {
    let path = normalised(file);
    let starts = PACKAGE_FOLDERS.iter().filter_map(|folder| path.rfind(folder));
    path[starts.chain(path.rfind(STANDARD_LIBRARY)).max().unwrap_or(0)..].contains(part)
}

pub fn is_torch(file: &str) -> bool {
    has_part(file, "/torch/") || file == Frame::WORKSPACE
}

/// Whether a file of a running interpreter is the user's. `library_folders` are that interpreter's
/// own, such as the standard library's, and may name single modules.
pub fn is_users(file: &str, library_folders: &[String]) -> bool {
    if file.starts_with('<') {
        return TYPED.iter().any(|start| file.starts_with(start));
    }
    let is_inside =
        |folder: &String| matches!(file.strip_prefix(folder).map(str::as_bytes), Some([] | [b'/', ..]));
    package(file).is_none() && !file.contains(GENERATED) && !library_folders.iter().any(is_inside)
}

/// Whether a file that a log or a snapshot names is likely to be the user's.
pub fn seems_users(file: &str) -> bool {
    let path = normalised(file).to_ascii_lowercase();
    // A file with no extension in `bin` is a launcher that pip wrote, such as torchrun.
    let is_launcher = path.contains("/bin/") && !path.ends_with(".py") && !path.ends_with(".ipynb");
    // In a traceback this is mostly `python -c`; in a live process, a dataclass's generated methods.
    file == "<string>"
        || (is_users(file, &[]) && !is_launcher && !USUAL_LIBRARIES.iter().any(|part| path.contains(part)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packages_are_named_on_any_system() {
        let files =
            ["/env/site-packages/timm/layers.py", r"C:\env\Lib\site-packages\six.py", "/my-packages/a.py"];
        assert_eq!(files.map(package), [Some("timm"), Some("six"), None]);
    }

    #[test]
    fn an_environment_named_torch_holds_other_libraries_too() {
        let inside = |file| is_torch(&format!("/opt/conda/envs/torch/lib/python3.12/{file}"));
        assert!(inside("site-packages/torch/nn/init.py") && is_torch("/src/pytorch/torch/nn/init.py"));
        assert!(!inside("site-packages/lightning/pytorch/loops/loop.py") && !inside("copy.py"));
    }

    #[test]
    fn the_users_code_is_what_no_library_claims() {
        let folders = ["/usr/lib/python3.12".to_owned()];
        for file in ["/home/me/train.py", "/usr/lib/python3.12-notes/a.py", "<stdin>"] {
            assert!(is_users(file, &folders), "{file}");
        }
        for file in ["/usr/lib/python3.12/copy.py", "/env/site-packages/a/b.py", "<frozen runpy>", "<string>"]
        {
            assert!(!is_users(file, &folders), "{file}");
        }
        assert!(seems_users("train.py") && !seems_users("/opt/conda/bin/torchrun"));
        assert!(!seems_users("/src/pytorch/torch/nn/functional.py"));
    }
}
