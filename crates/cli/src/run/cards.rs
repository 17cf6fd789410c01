//! What `nvidia-smi` would show, where NVIDIA's management library is installed.

use std::collections::HashSet;

use nvml_wrapper::Nvml;
use nvml_wrapper::enums::device::UsedGpuMemory;
use whyoom_evidence::CardSample;

/// Short jobs may come and go beside a long one.
const MOST_PROCESSES: usize = 256;
/// A longer history is thinned to so many moments for each process.
const MOST_HISTORY: usize = 512;
const THINNED_MOMENTS: f64 = 48.0;

pub struct Cards(Nvml);

impl Cards {
    pub fn find() -> Option<Cards> {
        Nvml::init().ok().map(Cards)
    }

    /// Keeps the most that each card, and each process on it, has had so far.
    pub fn sample(&self, fullest: &mut Vec<CardSample>, root: u32, seconds: f64) {
        let job = whyoom_system::tree(root);
        for index in 0..self.0.device_count().unwrap_or(0) {
            fullest.resize_with(fullest.len().max(index as usize + 1), CardSample::default);
            if let Some(mut sample) = self.read(index) {
                let own = sample.processes.iter().filter(|(pid, bytes)| job.contains(pid) && *bytes > 0);
                sample.history = own.map(|&(pid, bytes)| (seconds, pid, bytes)).collect();
                merge(&mut fullest[index as usize], sample);
            }
        }
    }

    fn read(&self, index: u32) -> Option<CardSample> {
        let card = self.0.device_by_index(index).ok()?;
        let processes =
            card.running_compute_processes().unwrap_or_default().into_iter().filter_map(|process| {
                match process.used_gpu_memory {
                    UsedGpuMemory::Used(bytes) => Some((process.pid, bytes)),
                    UsedGpuMemory::Unavailable => None,
                }
            });
        let processes: Vec<_> = processes.collect();
        // Under MIG this takes privileges, and a card that shares the host's memory has no answer.
        let memory = card.memory_info().ok().map(|memory| (memory.total, memory.used));
        let (total, used) = memory.unwrap_or((0, processes.iter().map(|process| process.1).sum()));
        Some(CardSample {
            name: card.name().unwrap_or_default(),
            bus: card.pci_info().map(|pci| pci.bus_id).unwrap_or_default(),
            total,
            used,
            processes,
            history: Vec::new(),
        })
    }
}

/// The card may have been fullest before the program had all its memory, or had come at all.
fn merge(most: &mut CardSample, mut sample: CardSample) {
    for &(pid, bytes) in &most.processes {
        match sample.processes.iter_mut().find(|process| process.0 == pid) {
            Some(process) => process.1 = process.1.max(bytes),
            None => sample.processes.push((pid, bytes)),
        }
    }
    sample.processes.truncate(MOST_PROCESSES);
    let mut history = std::mem::take(&mut most.history);
    history.append(&mut sample.history);
    if history.len() > MOST_HISTORY {
        let (spacing, mut seen) = (history[MOST_HISTORY].0 / THINNED_MOMENTS, HashSet::new());
        history.retain(|&(seconds, pid, _)| seen.insert(((seconds / spacing) as u64, pid)));
        history.drain(..history.len().saturating_sub(MOST_HISTORY));
    }
    *most = CardSample { used: sample.used.max(most.used), history, ..sample };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_history_stays_short_and_spans_the_job() {
        let mut most = CardSample::default();
        for second in 1..=5000 {
            merge(
                &mut most,
                CardSample {
                    history: vec![(second.into(), 1, 1), (second.into(), 2, 1)],
                    ..CardSample::default()
                },
            );
        }
        assert!(most.history.len() <= MOST_HISTORY);
        assert_eq!(
            (&most.history[..2], most.history.last()),
            (&[(1.0, 1, 1), (1.0, 2, 1)][..], Some(&(5000.0, 2, 1)))
        );
    }

    #[test]
    fn a_process_that_comes_after_the_fullest_moment_is_kept() {
        let mut most = CardSample::default();
        for (used, processes) in [(900, vec![(1, 900)]), (300, vec![(2, 300)]), (200, vec![(2, 200)])] {
            merge(&mut most, CardSample { used, processes, ..CardSample::default() });
        }
        assert_eq!((most.used, most.processes), (900, vec![(2, 300), (1, 900)]));
    }
}
