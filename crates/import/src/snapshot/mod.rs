//! PyTorch's memory snapshots, as the evidence that a recording of the same run would hold.

mod layout;
mod replay;
mod stacks;
mod steps;

use whyoom_evidence::{Job, Origin, Process, Run, Stacks};

use crate::Error;
use crate::pickle::Pickle;

pub fn read(name: &str, pickle: Pickle) -> Result<Run, Error> {
    let snapshot = layout::read(&pickle)?;
    drop(pickle);
    let busiest = snapshot.devices.values().max_by_key(|device| device.events.len());
    let busiest = busiest.ok_or(Error::BlankSnapshot)?;
    let steps = steps::find(busiest, &snapshot);

    let mut process = Process { finished: true, steps: steps.starts.len() as u64, ..Process::default() };
    for (&index, device) in &snapshot.devices {
        let starts =
            if std::ptr::eq(device, busiest) { steps.starts.clone() } else { steps.by_time(busiest, device) };
        let (memory, oom) = replay::replay(index, device, &starts);
        process.memories.push(memory);
        process.oom = oom.or(process.oom);
    }
    process.phases = steps.phases;
    process.stacks = snapshot.stacks;
    let folder = script_folder(&process.stacks);
    let job = Job { origin: Origin::Snapshot, program: name.to_owned(), folder, ..Job::default() };
    Ok(Run { job, processes: vec![process], ..Run::default() })
}

/// A snapshot does not say where the program ran. The main script's folder serves to shorten paths.
fn script_folder(stacks: &Stacks) -> String {
    let script = stacks.frames.iter().find(|frame| frame.user);
    script.and_then(|frame| frame.file.rsplit_once(['/', '\\'])).map_or("", |(folder, _)| folder).to_owned()
}
