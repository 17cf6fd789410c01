//! A census child, as its parent waits for it.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use whyoom_evidence::units::MIB;
use whyoom_evidence::{Bytes, CensusLoss, Gap};
use whyoom_system::Limits;

/// How often a child is looked in on.
const POLL: Duration = Duration::from_millis(10);
/// Each page that the program writes to is copied while the child lives, as a whole array is by an update in place. The
/// child is ended when only this much room is left, which is what can be copied between a few looks.
const LAST_ROOM: Bytes = 32 * MIB;

pub struct Child {
    pid: c_int,
    /// Tells the supervisor to wait for this census.
    marker: PathBuf,
    is_deadlocked: bool,
    headroom: Box<dyn Fn() -> Option<Bytes> + Send>,
}

impl Child {
    /// `pid` must be a child of this thread, on which all signals are blocked.
    pub(super) fn new(pid: c_int, marker: PathBuf) -> Self {
        let limits = Limits::of_this_process();
        Child { pid, marker, is_deadlocked: false, headroom: Box::new(move || limits.headroom()) }
    }

    pub fn end(self) {
        // SAFETY: the child has not been reaped, so the id is still its own.
        unsafe { libc::kill(self.pid, libc::SIGKILL) };
        let _ = self.wait();
    }

    pub fn wait(mut self) -> Result<(), Gap> {
        self.wait_for(Duration::MAX).unwrap_or(Ok(()))
    }

    /// `None` if it is still at work after that long. Once it has ended, it must not be waited for again.
    pub fn wait_for(&mut self, patience: Duration) -> Option<Result<(), Gap>> {
        let (start, mut status) = (Instant::now(), 0);
        let is_reaped = loop {
            // SAFETY: the pointer is to a valid integer.
            match unsafe { libc::waitpid(self.pid, &mut status, libc::__WALL | libc::WNOHANG) } {
                0 if start.elapsed() >= patience => return None,
                0 => std::thread::sleep(POLL),
                pid => break pid == self.pid,
            }
            // The child has one thread, so nobody will release a lock that it waits for.
            self.is_deadlocked |= whyoom_system::waits_for_a_lock(self.pid as u32);
            if self.is_deadlocked || (self.headroom)().is_some_and(|room| room < LAST_ROOM) {
                // SAFETY: the child has not been reaped, so the id is still its own.
                unsafe { libc::kill(self.pid, libc::SIGKILL) };
            }
        };
        let _ = std::fs::remove_file(&self.marker);
        let fate = match libc::WIFSIGNALED(status).then(|| libc::WTERMSIG(status)) {
            _ if !is_reaped || status == 0 => return Some(Ok(())),
            _ if self.is_deadlocked => CensusLoss::Deadlocked,
            Some(libc::SIGALRM) => CensusLoss::TimedOut,
            Some(libc::SIGKILL) => CensusLoss::Killed,
            Some(_) => CensusLoss::Crashed,
            None => CensusLoss::Failed,
        };
        Some(Err(Gap::CensusLost(fate)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_child_is_ended_before_the_program_runs_out_of_room() {
        let pid = std::process::Command::new("sleep").arg("60").spawn().map(|it| it.id()).unwrap();
        let mut child = Child::new(pid as c_int, PathBuf::new());
        child.headroom = Box::new(|| Some(LAST_ROOM));
        assert_eq!(child.wait_for(5 * POLL), None);
        child.headroom = Box::new(|| Some(LAST_ROOM - 1));
        assert_eq!(child.wait(), Err(Gap::CensusLost(CensusLoss::Killed)));
    }
}
