//! The supervising loop: from starting the program until its recording is complete.

use std::ffi::OsStr;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Context;
use whyoom_evidence::units::GIB;
use whyoom_evidence::{CensusLoss, Ending, Gap, store};
use whyoom_system::{Limits, Living, is_census};

use super::job_control::JobControl;
use super::launch::Launch;
use super::sampler::Sampler;
use super::signals::{self, Signals};
use crate::guarded::GuardedRun;

/// A program that was asked to stop gets this long before SIGTERM, and as long again before SIGKILL.
const GRACE: Duration = Duration::from_secs(10);
/// How long the report waits for a census that is still running, for each GiB of the program and one more.
const CENSUS_PATIENCE: Duration = Duration::from_secs(10);

/// Runs the program to its end, and completes its recording. With `announce` it is the user's own run, no
/// rerun, and findings are printed on the way. It fails only if the program could not be started.
pub fn watch(launch: Launch, announce: bool) -> anyhow::Result<Ending> {
    let Launch { mut command, mut job, folder, limits, mut observer, exports } = launch;
    let host = Limits::of_this_process();
    let kills_before = host.oom_kills();
    job.limit = host.limit();
    store::write_job(&folder, &job).with_context(|| {
        format!("cannot write to {}; name another folder with --output", folder.display())
    })?;

    let reserve = super::folder::reserve_room(&folder);

    let mut signals = Signals::hold(&command, announce);
    signals.release_in(&mut command);
    let mut child = command.spawn().with_context(|| cannot_start(command.get_program()))?;

    let mut job_control = JobControl::new(child.id());
    job.lives_with = Living::find(child.id()).map(|program| program.id);
    let mut sampler = Sampler::new(&folder, announce, exports);
    let mut stopping: Option<(Instant, u32)> = None;
    let status = loop {
        signals.wait(child.id(), &mut job_control, sampler.patience());
        if let Some(status) = child.try_wait().context("lost track of the program")? {
            break status;
        }
        observer.iter_mut().for_each(|observe| observe(child.id()));
        sampler.tick(&mut job, child.id());

        // The recorder stops the program between steps. One that takes no steps, or goes on, is ended here.
        if stopping.is_none()
            && (limits.duration.is_some_and(|limit| sampler.elapsed() >= limit)
                || folder.join(store::STOPPED_MARKER).exists())
        {
            stopping = Some((Instant::now(), 1));
        }
        if let Some((since, tries)) =
            stopping.as_mut().filter(|(since, tries)| since.elapsed() >= GRACE * *tries)
        {
            let signal = if since.elapsed() < 2 * GRACE { libc::SIGTERM } else { libc::SIGKILL };
            whyoom_system::tree(child.id()).into_iter().for_each(|pid| signals::send(pid, signal));
            *tries += 1;
        }
    };

    let own_ending = status.signal().map_or(Ending::Exit(status.code().unwrap_or(0)), Ending::Signal);
    let signalled = stopping.is_some_and(|(_, tries)| tries > 1);
    let stopped_process = std::fs::read_to_string(folder.join(store::STOPPED_MARKER)).ok();
    let ending = if signalled || stopped_process.is_some() { Ending::Stopped } else { own_ending };
    // A launcher fails when its ranks stop one by one, but a stopped program's failure is its own.
    let failed_anyway =
        !signalled && own_ending != Ending::Exit(0) && stopped_process == Some(child.id().to_string());
    if signalled {
        job.gaps.push(Gap::EndedBySignal { grace_seconds: GRACE.as_secs() });
    } else if failed_anyway {
        job.gaps.push(Gap::FailedAfterStop(own_ending));
    }
    job.seconds = sampler.elapsed().as_secs_f64();
    job.oom_kills = host.oom_kills().zip(kills_before).map(|(now, before)| now.saturating_sub(before));
    job.ending = Some(ending);
    drop(reserve);
    let _ = store::write_job(&folder, &job);
    drop((job_control, signals));
    if !wait_for_censuses(&folder, CENSUS_PATIENCE * (1 + job.tree_peak.unwrap_or(0) / GIB).min(6) as u32) {
        job.gaps.push(Gap::CensusLost(CensusLoss::Unfinished));
        let _ = store::write_job(&folder, &job);
    }
    sampler.finish();
    Ok(if failed_anyway { own_ending } else { ending })
}

pub fn cannot_start(command: &OsStr) -> String {
    format!("cannot start {}; check that it is installed and on PATH", command.display())
}

/// Like [`watch`], for a guarded run. It also fails if the simulation refused the program's torch.
pub fn watch_guarded(mut launch: Launch, guarded: &GuardedRun, announce: bool) -> anyhow::Result<Ending> {
    let folder = launch.folder.clone();
    guarded.apply(&mut launch.command);
    launch.job.simulation = guarded.simulation();
    let ending = watch(launch, announce)?;
    if let Some(reason) = guarded.refusal() {
        anyhow::bail!(reason);
    }
    if ending != Ending::Exit(0) {
        let processes = store::read(&folder).map(|run| run.processes).unwrap_or_default();
        processes
            .iter()
            .flat_map(|process| &process.exception)
            .for_each(|error| guarded.consider_exception(&error.message));
    }
    if let Some(mut job) = store::read_job(&folder) {
        job.simulation = guarded.simulation();
        if job.simulation.is_none() {
            job.gaps.extend(guarded.remarks().into_iter().map(Gap::Remark));
        }
        let _ = store::write_job(&folder, &job);
    }
    Ok(ending)
}

/// A census child outlives a program that ends, or is killed, soon after it was forked. Returns
/// whether they all finished; the others are ended.
pub fn wait_for_censuses(folder: &Path, patience: Duration) -> bool {
    /// A marker is empty from just before the fork until the child has written its id.
    const STARTING: Duration = Duration::from_secs(1);
    let (start, mut finished) = (Instant::now(), true);
    let files = std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    for marker in
        files.filter(|path| path.extension().is_some_and(|extension| extension == store::PENDING_EXTENSION))
    {
        let is_running = |text: String| text.parse().map_or(start.elapsed() < STARTING, is_census);
        while std::fs::read_to_string(&marker).is_ok_and(is_running) && start.elapsed() < patience {
            std::thread::sleep(Duration::from_millis(5));
        }
        if let Some(stuck) = std::fs::read_to_string(&marker)
            .ok()
            .and_then(|text| text.parse().ok())
            .filter(|&pid| is_census(pid))
        {
            signals::send(stuck, libc::SIGKILL);
            finished = false;
        }
        let _ = std::fs::remove_file(marker);
    }
    finished
}
