//! A process beside the program that does nothing. A signal that it got too was sent to the whole group or job, or to
//! every process with the program's command line, so the program has it already.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use libc::{c_int, pid_t};

pub struct Witness(Child);

impl Witness {
    /// `words` are the program's, and `group` is its process group if that is not whyoom's.
    pub fn command(words: &[OsString], group: Option<pid_t>) -> Command {
        // It waits on a pipe, and so ends with whyoom however that ends. The words are only there for `pkill -f`.
        let mut command = Command::new("sh");
        command.args(["-c", "read line"]).args(words);
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        if let Some(group) = group {
            command.process_group(group);
        }
        command
    }

    /// `command` must block the signals that will be asked about.
    pub fn start(mut command: Command) -> Option<Witness> {
        command.spawn().ok().map(Witness)
    }

    pub fn got(&self, signals: impl IntoIterator<Item = c_int>) -> Option<bool> {
        whyoom_system::is_any_pending(self.0.id(), signals)
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
