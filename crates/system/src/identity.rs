//! Which process an id stands for, and how it began.

use whyoom_evidence::ProcessId;

/// The kernel counts a process's start in these, whatever its own clock.
const TICKS_PER_SECOND: f64 = 100.0;
/// `PF_FORKNOEXEC`.
const FORKED: u64 = 0x40;
const SIGKILL: i32 = 9;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Living {
    pub id: ProcessId,
    pub parent: u32,
    /// Whether it is still a copy of its parent, rather than a program of its own.
    pub is_fork: bool,
}

impl Living {
    /// `None` if there is no such process, or only its exit status is left.
    pub fn find(pid: u32) -> Option<Living> {
        let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let fields: Vec<&str> = stat.rsplit_once(") ")?.1.split(' ').collect();
        let number = |index: usize| fields.get(index)?.parse::<u64>().ok();
        let (id, parent) = (ProcessId { pid, born: number(19)? }, number(1)? as u32);
        let is_fork = number(6)? & FORKED != 0;
        (!["Z", "X"].contains(&fields[0])).then_some(Living { id, parent, is_fork })
    }

    /// In seconds.
    pub fn age(&self) -> f64 {
        let uptime = std::fs::read_to_string("/proc/uptime").unwrap_or_default();
        let now = uptime.split(' ').next().and_then(|seconds| seconds.parse().ok()).unwrap_or(f64::MAX);
        now - self.id.born as f64 / TICKS_PER_SECOND
    }
}

/// A killed process is not alive, though the kernel may take seconds to free its memory. Its SIGKILL stays
/// pending until it is reaped.
pub fn is_alive(id: ProcessId) -> bool {
    is_any_pending(id.pid, [SIGKILL]) != Some(true)
        && Living::find(id.pid).is_some_and(|found| found.id == id)
}

/// Whether the process as a whole was sent one of these signals, and has not handled it.
pub fn is_any_pending(pid: u32, signals: impl IntoIterator<Item = i32>) -> Option<bool> {
    let status = std::fs::read(format!("/proc/{pid}/status")).ok()?;
    let pending = String::from_utf8_lossy(&status)
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("ShdPnd:")?.trim(), 16).ok())?;
    Some(signals.into_iter().any(|signal| pending >> (signal - 1) & 1 == 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_is_dead_from_the_moment_it_is_killed() {
        for _ in 0..50 {
            let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
            let id = Living::find(child.id()).unwrap().id;
            let before = is_alive(id);
            child.kill().unwrap();
            let after = is_alive(id);
            child.wait().unwrap();
            assert_eq!((before, after), (true, false));
        }
    }
}
