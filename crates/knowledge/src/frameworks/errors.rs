//! What PyTorch's exceptions say when memory, or a DataLoader worker, is the trouble.

use whyoom_evidence::{Exception, Frame};

use crate::ownership;

/// What an exception is a sign of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sign {
    Interrupted,
    /// PyTorch's allocator, CUDA or one of its libraries ran out.
    CardFull,
    /// One of the last two did.
    LibraryRefused,
    /// Shared memory or file descriptors ran out, both of which workers' batches use.
    SharedMemoryFull,
    CudaInForkedWorker,
    PinningCudaTensor,
    /// A worker or a rank got SIGKILL.
    ChildKilled,
    /// A worker no longer answers, and the loader had no signal to go by.
    WorkerLost,
}

impl Sign {
    pub fn is_in(self, exception: &Exception) -> bool {
        let says = |wordings: &[&str]| wordings.iter().any(|words| exception.message.contains(words));
        match self {
            Sign::Interrupted => exception.type_name == "KeyboardInterrupt",
            Sign::CardFull => says(&["CUDA out of memory"]) || Sign::LibraryRefused.is_in(exception),
            Sign::LibraryRefused => says(&["CUDA error: out of memory", "_STATUS_ALLOC_FAILED"]),
            Sign::SharedMemoryFull => says(&[
                "shared memory",
                "Too many open files",
                "received 0 items of ancdata",
                "No space left on device",
            ]),
            Sign::CudaInForkedWorker => {
                says(&["DataLoader worker process"])
                    && says(&[
                        "Cannot re-initialize CUDA in forked subprocess",
                        "CUDA error: initialization error",
                    ])
            }
            Sign::PinningCudaTensor => says(&["cannot pin"]) && says(&["cuda"]),
            Sign::ChildKilled => says(&["is killed by signal: Killed", "SIGKILL"]),
            Sign::WorkerLost => {
                says(&["exited unexpectedly"])
                    || exception.traceback.iter().any(|frame| frame.function == "rebuild_storage_fd")
            }
        }
    }
}

/// A worker's traceback, outermost first. The loader passes it on inside its own exception's message.
pub fn worker_traceback(exception: &Exception) -> Vec<Frame> {
    let frame = |text: &str| {
        let (file, rest) = text.trim_start().strip_prefix("File \"")?.rsplit_once("\", line ")?;
        let line = rest.split(',').next()?.parse().ok()?;
        Some(Frame { file: file.into(), line, user: ownership::seems_users(file), ..Frame::default() })
    };
    exception.message.lines().filter_map(frame).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_workers_error_has_its_sign_and_its_lines() {
        let message = "Caught RuntimeError in DataLoader worker process 0.\n\
            \x20 File \"/home/me/data.py\", line 12, in __getitem__\n\
            \x20 File \"/env/site-packages/torch/cuda/__init__.py\", line 305, in _lazy_init\n\
            RuntimeError: Cannot re-initialize CUDA in forked subprocess.";
        let error = Exception { message: message.into(), ..Exception::default() };
        assert!(Sign::CudaInForkedWorker.is_in(&error) && !Sign::CardFull.is_in(&error));
        let lines: Vec<_> = worker_traceback(&error).iter().map(|frame| (frame.line, frame.user)).collect();
        assert_eq!(lines, [(12, true), (305, false)]);
    }
}
