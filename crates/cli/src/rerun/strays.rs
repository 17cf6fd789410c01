//! Processes that outlive the rerun which started them, and would hold on to memory and ports.

use rustix::process::{Pid, WaitOptions, getpid, set_child_subreaper, waitpid};
use whyoom_system::tree;

use crate::run::signals;

/// A stray may be starting others, so they are looked for again, but not for ever.
const MOST_ROUNDS: usize = 16;

pub struct Strays {
    /// A shell can leave whyoom with children of its own, as in `2> >(tee log)`.
    inherited: Vec<u32>,
}

impl Strays {
    /// Makes orphans whyoom's own children, so that they can be found.
    pub fn adopt() -> Strays {
        let _ = set_child_subreaper(Some(getpid()));
        Strays {
            inherited: tree(std::process::id())
                .into_iter()
                .filter(|&pid| pid != std::process::id())
                .collect(),
        }
    }

    pub fn end(&self) {
        for _ in 0..MOST_ROUNDS {
            let spared: Vec<u32> =
                self.inherited.iter().flat_map(|&pid| tree(pid)).chain([std::process::id()]).collect();
            let strays: Vec<u32> =
                tree(std::process::id()).into_iter().filter(|pid| !spared.contains(pid)).collect();
            if strays.is_empty() {
                return;
            }
            strays.iter().for_each(|&pid| signals::send(pid, libc::SIGKILL));
            for pid in strays.into_iter().filter_map(|pid| Pid::from_raw(pid as i32)) {
                let _ = waitpid(Some(pid), WaitOptions::empty());
            }
        }
    }
}
