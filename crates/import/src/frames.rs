//! Whose code a frame is, judged from its file's name alone: the file is on another machine.

use whyoom_evidence::Frame;

/// Installed packages, the standard library, a source build of torch, and code that torch generates.
const LIBRARIES: [&str; 18] = [
    "/site-packages/",
    "/dist-packages/",
    "/lib/python3",
    "/lib/python2",
    "/lib64/python3",
    "/lib/runpy.py",
    "/lib/threading.py",
    "/lib/contextlib.py",
    "/lib/multiprocessing/",
    "/torchinductor_",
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
const TYPED: [&str; 5] = ["<stdin>", "<string>", "<ipython-input", "<python-input", "<command-"];

/// Snapshots mix Python's frames with those of C++ and of the interpreter itself.
pub fn is_python(file: &str) -> bool {
    file.ends_with(".py") || file.ends_with(".ipynb") || file.starts_with('<')
}

pub fn frame(file: &str, line: u32, function: &str) -> Frame {
    let path = format!("/{}", file.replace('\\', "/").to_ascii_lowercase());
    let user = match file.starts_with('<') {
        true => TYPED.iter().any(|start| file.starts_with(start)),
        // A file with no extension in `bin` is a launcher that pip wrote, such as torchrun.
        false if path.contains("/bin/") && !is_python(file) => false,
        false => !LIBRARIES.iter().any(|part| path.contains(part)),
    };
    Frame { file: file.to_owned(), line, function: function.to_owned(), user }
}
