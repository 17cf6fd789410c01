//! Processes that do nothing, and show whom else a signal was sent to. One that is beside the program gets what is sent
//! to the whole group or job, or to every process with the program's command line.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use libc::{c_int, pid_t, sigset_t};

use super::signals::{passed_on, start_with_mask};

/// A signal that a witness has had for this long, and whyoom has not, says nothing about the next one.
const MEMORY: Duration = Duration::from_secs(1);

struct Witness(Child);

impl Drop for Witness {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn got(witness: &Option<Witness>, signals: impl IntoIterator<Item = c_int>) -> Option<bool> {
    whyoom_system::is_any_pending(witness.as_ref()?.0.id(), signals)
}

pub struct Witnesses {
    words: Vec<OsString>,
    /// The signals that they keep pending.
    mask: sigset_t,
    /// The program's process group, if it has left whyoom's.
    group: Option<pid_t>,
    beside_whyoom: Option<Witness>,
    in_that_group: Option<Witness>,
    /// When one was first seen to have a signal.
    since: Option<Instant>,
}

impl Witnesses {
    pub fn new(program: &Command, mask: sigset_t) -> Self {
        let words =
            [program.get_program()].into_iter().chain(program.get_args()).map(OsString::from).collect();
        let mut witnesses =
            Witnesses { words, mask, group: None, beside_whyoom: None, in_that_group: None, since: None };
        witnesses.replace(None);
        witnesses
    }

    fn start(&self, group: Option<pid_t>) -> Option<Witness> {
        // It waits on a pipe, and so ends with whyoom however that ends. The words are only there for `pkill -f`.
        let mut command = Command::new("sh");
        command.args(["-c", "read line"]).args(&self.words);
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        if let Some(group) = group {
            command.process_group(group);
        }
        start_with_mask(&mut command, self.mask);
        command.spawn().ok().map(Witness)
    }

    pub fn replace(&mut self, group: Option<pid_t>) {
        (self.beside_whyoom, self.in_that_group) = (self.start(None), group.and_then(|_| self.start(group)));
        (self.group, self.since) = (group, None);
    }

    /// Follows the program into its group, and forgets old signals.
    pub fn tend(&mut self, group: Option<pid_t>) {
        let has_signal =
            || [&self.beside_whyoom, &self.in_that_group].iter().any(|it| got(it, passed_on()) == Some(true));
        self.since = self.since.or_else(|| has_signal().then(Instant::now));
        if group != self.group || self.since.is_some_and(|since| since.elapsed() >= MEMORY) {
            self.replace(group);
        }
    }

    pub fn whyooms_group_got(&self, signal: c_int) -> Option<bool> {
        got(&self.beside_whyoom, [signal])
    }

    /// Whether a program that has left whyoom's group has been sent this.
    pub fn own_group_got(&self, signal: c_int) -> bool {
        got(&self.in_that_group, [signal]) == Some(true)
    }

    pub fn dismiss(&mut self) {
        (self.beside_whyoom, self.in_that_group) = (None, None);
    }
}
