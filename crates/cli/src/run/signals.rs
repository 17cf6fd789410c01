//! Signals reach the program once, as if whyoom were not there.

#![allow(unsafe_code)]

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Duration;

use libc::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, c_int, sigset_t};

use super::job_control::{JobControl, send_to_group};
use super::witness::Witnesses;

/// A scheduler signals a job's processes one by one; this is long enough for it to reach them all.
const SPREAD: Duration = Duration::from_millis(40);
/// Signals that keep coming are held back for at most this many of those waits.
const LONGEST_BURST: u32 = 5;

/// The signals that ask whyoom itself to end, and the latest of them to have come.
const INTERRUPTING: [c_int; 4] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM];
static INTERRUPTION: AtomicI32 = AtomicI32::new(0);

/// Every signal that would end whyoom and leave the program behind, but for SIGKILL and whyoom's own
/// faults; and those that whyoom would ignore and the program may await, such as a scheduler's SIGURG.
pub(super) fn passed_on() -> impl Iterator<Item = c_int> {
    use libc::{SIGABRT, SIGALRM, SIGIO, SIGPROF, SIGPWR, SIGUSR1, SIGUSR2, SIGVTALRM, SIGXCPU};
    let others = [SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU, SIGABRT, SIGVTALRM, SIGPROF, SIGIO, SIGPWR];
    let ignored = [libc::SIGURG, libc::SIGWINCH];
    INTERRUPTING.into_iter().chain(others).chain(ignored).chain(libc::SIGRTMIN()..=libc::SIGRTMAX())
}

extern "C" fn note(signal: c_int) {
    if INTERRUPTING.contains(&signal) {
        INTERRUPTION.store(signal, Ordering::Relaxed);
    }
}

/// From now on a signal that would end whyoom is only noted, so that it can tidy up first.
pub fn defer_interruptions() {
    only_note(INTERRUPTING);
}

fn only_note(signals: impl IntoIterator<Item = c_int>) {
    for signal in signals {
        // SAFETY: the handler only stores to an atomic. Programs start with handlers reset.
        unsafe {
            if libc::signal(signal, note as extern "C" fn(c_int) as libc::sighandler_t) == libc::SIG_IGN {
                libc::signal(signal, libc::SIG_IGN);
            }
        }
    }
}

/// Undoes [`defer_interruptions`] for Ctrl-C. One that has come is still noted.
pub fn end_at_interruptions() {
    if set_action(SIGINT, libc::SIG_DFL) == libc::SIG_IGN {
        set_action(SIGINT, libc::SIG_IGN);
    }
}

/// The signal that has asked whyoom to end, if one has. One that is ignored, as under `nohup`, has not.
pub fn interruption() -> Option<c_int> {
    let signal = Some(INTERRUPTION.load(Ordering::Relaxed)).filter(|&signal| signal != 0)?;
    // SAFETY: with no new action this only reads the present one, into a valid structure.
    let action = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action
    };
    (action.sa_sigaction != libc::SIG_IGN).then_some(signal)
}

/// Holds signals back from this process for as long as it lives.
pub struct Signals {
    waited: sigset_t,
    before: sigset_t,
    /// What SIGCHLD did before. While it is ignored, the kernel throws away the program's exit status.
    on_child: libc::sighandler_t,
    witnesses: Witnesses,
    /// Whether what the program sends to its parent goes on to whyoom's.
    tells_parent: bool,
}

impl Signals {
    pub fn hold(program: &Command, tells_parent: bool) -> Self {
        // SAFETY: the sets are valid, and empty when zeroed.
        let (waited, before) = unsafe {
            let (mut waited, mut before) = (std::mem::zeroed(), std::mem::zeroed());
            for signal in passed_on().chain([SIGCHLD]) {
                libc::sigaddset(&mut waited, signal);
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, &waited, &mut before);
            (waited, before)
        };
        let on_child = set_action(SIGCHLD, libc::SIG_DFL);
        Signals { waited, before, on_child, witnesses: Witnesses::new(program, waited), tells_parent }
    }

    /// Has `command` start with the signals that whyoom started with.
    pub fn release_in(&self, command: &mut Command) {
        start_with_mask(command, self.before);
        if self.on_child == libc::SIG_IGN {
            // SAFETY: ignoring a signal is safe between fork and exec.
            unsafe { command.pre_exec(|| Ok(_ = set_action(SIGCHLD, libc::SIG_IGN))) };
        }
    }

    /// The next signal, if one comes within `patience`.
    fn next(&self, patience: Duration) -> Option<libc::siginfo_t> {
        let time =
            libc::timespec { tv_sec: patience.as_secs() as _, tv_nsec: patience.subsec_nanos().into() };
        // SAFETY: all three pointers are to valid structures.
        unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            (libc::sigtimedwait(&self.waited, &mut info, &time) > 0).then_some(info)
        }
    }

    /// Waits for a child to end or for `patience` to pass. Signals meant for `program` are passed on.
    pub fn wait(&mut self, program: u32, job: &mut JobControl, patience: Duration) {
        let is_for_program = |info: &libc::siginfo_t| info.si_signo != SIGCHLD;
        let (first, group) = (self.next(patience).filter(is_for_program), job.follow());
        // With the terminal, the program alone gets Ctrl-C.
        if self.witnesses.own_group_got(SIGINT) {
            note(SIGINT);
        }
        let Some(first) = first else { return self.witnesses.tend(group) };
        // A new witness would not know of the signals that come meanwhile, so they are taken together.
        let mut burst = vec![first];
        for _ in 0..LONGEST_BURST {
            std::thread::sleep(SPREAD);
            let before = burst.len();
            burst.extend(std::iter::from_fn(|| self.next(Duration::ZERO)).filter(is_for_program));
            if burst.len() == before {
                break;
            }
        }
        for info in burst {
            let signal = info.si_signo;
            let from_terminal = info.si_code == libc::SI_KERNEL && signal != SIGHUP;
            let is_for_job = self.witnesses.whyooms_group_got(signal).unwrap_or(from_terminal);
            let is_shared = if group.is_some() { self.witnesses.own_group_got(signal) } else { is_for_job };
            // SAFETY: a signal that `kill` sent has its sender's id.
            let is_from_program = info.si_code == libc::SI_USER && unsafe { info.si_pid() } as u32 == program;
            if is_from_program && self.witnesses.whyooms_group_got(signal) == Some(false) {
                self.tells_parent.then(|| send(std::os::unix::process::parent_id(), signal));
                continue;
            }
            note(signal);
            match group.filter(|_| is_for_job) {
                _ if is_shared => {}
                Some(group) => send_to_group(group, signal),
                None => send(program, signal),
            }
        }
        self.witnesses.replace(group);
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        self.witnesses.dismiss();
        // A scheduler's warning may also come after the program has ended.
        only_note(passed_on().filter(|signal| !INTERRUPTING.contains(signal)));
        // What is still pending was meant for the program, and must not cost the report.
        while let Some(info) = self.next(Duration::ZERO) {
            note(info.si_signo);
        }
        set_action(SIGCHLD, self.on_child);
        // SAFETY: the set is valid.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.before, std::ptr::null_mut()) };
    }
}

pub(super) fn start_with_mask(command: &mut Command, mask: sigset_t) {
    // SAFETY: setting the mask is safe between fork and exec.
    unsafe {
        command.pre_exec(move || Ok(_ = libc::sigprocmask(libc::SIG_SETMASK, &mask, std::ptr::null_mut())))
    };
}

/// Returns the action that it replaces. `action` is the default, ignoring, or one that this returned.
fn set_action(signal: c_int, action: libc::sighandler_t) -> libc::sighandler_t {
    // SAFETY: no new handler is installed.
    unsafe { libc::signal(signal, action) }
}

/// Python ignores SIGXFSZ in whyoom's own process, and a program would inherit that.
pub fn restore_in(command: &mut Command) {
    // SAFETY: resetting a signal is safe between fork and exec.
    unsafe { command.pre_exec(|| Ok(_ = set_action(libc::SIGXFSZ, libc::SIG_DFL))) };
}

pub fn send(pid: u32, signal: c_int) {
    // SAFETY: sending a signal touches no memory.
    unsafe { libc::kill(pid as libc::pid_t, signal) };
}

/// Ends whyoom as the program ended, so that its parent sees the same status.
pub fn die_of(signal: c_int) -> u8 {
    // SAFETY: these calls only prepare this process's own end, without a core file of its own.
    unsafe {
        libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
    128 + signal as u8
}
