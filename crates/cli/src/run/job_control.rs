//! A shell makes its command the leader of a process group, so `setpgrp()` changes nothing for it. Under whyoom the
//! same call takes the program out of the shell's job, and `timeout` makes that call. It is then stopped and continued
//! with the job, and is given the terminal once it needs that.

#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsRawFd;

use libc::{SIGCONT, SIGTSTP, SIGTTIN, SIGTTOU, c_int, pid_t};

pub struct JobControl {
    program: pid_t,
    terminal: Option<File>,
    /// The program's group, once it has left whyoom's.
    group: Option<pid_t>,
}

impl JobControl {
    pub fn new(program: u32) -> Self {
        JobControl { program: program as pid_t, terminal: File::open("/dev/tty").ok(), group: None }
    }

    /// Keeps up with the program. Gives its group if that has left the job that whyoom leads.
    pub fn follow(&mut self) -> Option<pid_t> {
        // SAFETY: these calls only ask for ids.
        let (group, has_left) = unsafe {
            let group = libc::getpgid(self.program);
            let leads = libc::getpgrp() == libc::getpid();
            (group, leads && group == self.program && libc::getsid(self.program) == libc::getsid(0))
        };
        self.group = self.group.or(has_left.then_some(group));
        let (group, own) = (self.group?, std::process::id() as pid_t);
        hold_stops(libc::SIG_BLOCK);
        let stopped_by = self.stop_signal();
        if matches!(stopped_by, Some(SIGTTIN | SIGTTOU)) {
            self.pass_terminal(own, group);
        }
        let has_terminal = self.foreground() == Some(group);
        match stopped_by {
            Some(SIGTTIN | SIGTTOU) if has_terminal => {}
            Some(signal @ (SIGTTIN | SIGTTOU)) => send_to_group(own, signal),
            Some(SIGTSTP) if has_terminal => send_to_group(own, SIGTSTP),
            _ if whyoom_system::is_any_pending(own as u32, [SIGTSTP]) == Some(true) => {
                send_to_group(group, SIGTSTP)
            }
            _ => return Some(group),
        }
        // If the job was told to stop, whyoom waits here until the shell continues it.
        hold_stops(libc::SIG_UNBLOCK);
        hold_stops(libc::SIG_BLOCK);
        send_to_group(group, SIGCONT);
        Some(group)
    }

    /// The signal that has stopped the program since this was last asked.
    fn stop_signal(&self) -> Option<c_int> {
        // SAFETY: the structure is valid when zeroed. Without `WEXITED`, the program is not reaped.
        unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            libc::waitid(libc::P_PID, self.program as libc::id_t, &mut info, libc::WSTOPPED | libc::WNOHANG);
            (info.si_pid() == self.program).then(|| info.si_status())
        }
    }

    fn foreground(&self) -> Option<pid_t> {
        // SAFETY: the descriptor is open.
        self.terminal.as_ref().map(|terminal| unsafe { libc::tcgetpgrp(terminal.as_raw_fd()) })
    }

    fn pass_terminal(&self, from: pid_t, to: pid_t) {
        let Some(terminal) = self.terminal.as_ref().filter(|_| self.foreground() == Some(from)) else {
            return;
        };
        // SAFETY: the descriptor is open, and the action is put back. SIGTTOU would stop a caller in the background.
        unsafe {
            let before = libc::signal(SIGTTOU, libc::SIG_IGN);
            libc::tcsetpgrp(terminal.as_raw_fd(), to);
            libc::signal(SIGTTOU, before);
        }
    }
}

/// Blocks or unblocks Ctrl-Z.
fn hold_stops(how: c_int) {
    // SAFETY: the set is valid, and empty when zeroed.
    unsafe {
        let mut stops = std::mem::zeroed();
        libc::sigaddset(&mut stops, SIGTSTP);
        libc::pthread_sigmask(how, &stops, std::ptr::null_mut());
    }
}

pub fn send_to_group(group: pid_t, signal: c_int) {
    // SAFETY: sending a signal touches no memory.
    unsafe { libc::killpg(group, signal) };
}

impl Drop for JobControl {
    fn drop(&mut self) {
        self.group.iter().for_each(|&group| self.pass_terminal(group, std::process::id() as pid_t));
    }
}
