//! What `nvidia-smi` would show, where NVIDIA's management library is installed.

use nvml_wrapper::Nvml;
use nvml_wrapper::enums::device::UsedGpuMemory;
use whyoom_evidence::CardSample;

/// Short jobs may come and go beside a long one.
const MOST_PROCESSES: usize = 256;

pub struct Cards(Nvml);

impl Cards {
    pub fn find() -> Option<Cards> {
        Nvml::init().ok().map(Cards)
    }

    /// Keeps the most that each card, and each process on it, has had so far.
    pub fn sample(&self, fullest: &mut Vec<CardSample>) {
        for index in 0..self.0.device_count().unwrap_or(0) {
            fullest.resize_with(fullest.len().max(index as usize + 1), CardSample::default);
            if let Some(sample) = self.read(index) {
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
    *most = CardSample { used: sample.used.max(most.used), ..sample };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_that_comes_after_the_fullest_moment_is_kept() {
        let mut most = CardSample::default();
        for (used, processes) in [(900, vec![(1, 900)]), (300, vec![(2, 300)]), (200, vec![(2, 200)])] {
            merge(&mut most, CardSample { used, processes, ..CardSample::default() });
        }
        assert_eq!((most.used, most.processes), (900, vec![(2, 300), (1, 900)]));
    }
}
