//! The simulated machine as this process sees it: its cards, and which one each thread is using.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use whyoom_preload::{MAX_GPUS, Note, SIMULATE_VARIABLE, Simulator};

use crate::abi::{INVALID_DEVICE, NO_DEVICE, NOT_INITIALIZED, Status};

/// A card's place in the machine. `CUDA_VISIBLE_DEVICES` maps a process's device numbers to these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Card(pub usize);

impl Card {
    pub fn uuid(self) -> [u8; 16] {
        let mut uuid = *b"whyoom-simulate\0";
        uuid[15] = self.0 as u8;
        uuid
    }

    pub fn uuid_text(self) -> String {
        let hex = format!("{:032x}", u128::from_be_bytes(self.uuid()));
        format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
    }

    pub fn bus(self) -> c_int {
        self.0 as c_int + 1
    }

    pub fn bus_text(self) -> String {
        format!("0000:{:02X}:00.0", self.bus())
    }
}

pub struct Machine {
    pub settings: &'static Simulator,
    visible: Vec<Card>,
    /// A bit for each device that has a context.
    contexts: AtomicU32,
}

static FORKED: AtomicBool = AtomicBool::new(false);

thread_local!(static CURRENT: Cell<c_int> = const { Cell::new(0) });

pub fn settings() -> Option<&'static Simulator> {
    static SETTINGS: OnceLock<Option<Simulator>> = OnceLock::new();
    SETTINGS
        .get_or_init(|| {
            Simulator::decode(&std::env::var_os(SIMULATE_VARIABLE)?)
                .filter(|settings| settings.gpus <= MAX_GPUS)
        })
        .as_ref()
}

pub fn note(note: &Note) {
    if let Some(settings) = settings() {
        note.leave(&settings.scratch);
    }
}

/// Whether this process is a fork of one that had started CUDA.
pub fn forked() -> bool {
    FORKED.load(Ordering::Relaxed)
}

/// Starts CUDA. As with the real driver, children forked from then on cannot use it.
pub fn start() -> Result<&'static Machine, Status> {
    static MACHINE: OnceLock<Machine> = OnceLock::new();
    extern "C" fn in_child() {
        FORKED.store(true, Ordering::Relaxed);
    }
    if forked() {
        return Err(NOT_INITIALIZED);
    }
    let settings = settings().ok_or(NO_DEVICE)?;
    let machine = MACHINE.get_or_init(|| {
        // SAFETY: the handler only stores a flag, and a preloaded library is never unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        let wanted = std::env::var("CUDA_VISIBLE_DEVICES").ok();
        let visible = visible_cards(wanted.as_deref(), settings.gpus as usize);
        if let Some(wanted) = wanted.filter(|wanted| visible.is_empty() && !matches!(&**wanted, "" | "-1")) {
            let remedy = "raise --gpus, or choose another";
            note(&Note::Remark(format!("CUDA_VISIBLE_DEVICES={wanted} names no simulated GPU; {remedy}")));
        }
        Machine { settings, visible, contexts: AtomicU32::new(0) }
    });
    if machine.visible.is_empty() { Err(NO_DEVICE) } else { Ok(machine) }
}

/// As in CUDA, the list ends at the first entry that names no card.
fn visible_cards(wanted: Option<&str>, count: usize) -> Vec<Card> {
    let all = (0..count).map(Card);
    let Some(wanted) = wanted else { return all.collect() };
    let named = |name: &str| all.clone().find(|card| name.parse() == Ok(card.0) || name == card.uuid_text());
    wanted.split(',').map_while(|name| named(name.trim())).take(count).collect()
}

impl Machine {
    pub fn count(&self) -> c_int {
        self.visible.len() as c_int
    }

    pub fn card(&self, device: c_int) -> Result<Card, Status> {
        usize::try_from(device).ok().and_then(|index| self.visible.get(index)).copied().ok_or(INVALID_DEVICE)
    }

    pub fn current(&self) -> c_int {
        CURRENT.get()
    }

    /// Makes `device` this thread's, with a context.
    pub fn select(&self, device: c_int) -> Result<Card, Status> {
        let card = self.card(device)?;
        CURRENT.set(device);
        self.contexts.fetch_or(1 << device, Ordering::Relaxed);
        Ok(card)
    }

    pub fn has_context(&self, device: c_int) -> bool {
        self.card(device).is_ok() && self.contexts.load(Ordering::Relaxed) & (1 << device) != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn visible_devices_follow_cudas_rules() {
        assert_eq!(visible_cards(None, 2), [Card(0), Card(1)]);
        assert_eq!(visible_cards(Some("2, 0,7,1"), 4), [Card(2), Card(0)]);
        assert_eq!(visible_cards(Some(&Card(1).uuid_text()), 2), [Card(1)]);
        assert_eq!(visible_cards(Some(""), 2), []);
    }
}
