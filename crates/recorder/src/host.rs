//! Samples the process's own memory at the ends of steps, within a budget of time and space.

use std::sync::LazyLock;
use std::time::Duration;

use whyoom_evidence::units::KIB;
use whyoom_evidence::{Bytes, HostSample, Step};
use whyoom_system::Resident;

use crate::schedule::SETTLED;

const MOST_SAMPLES: usize = 256;
/// Sampling takes one part in this many of a long run.
const SHARE: f64 = 200.0;
/// A short run needs more for its samples, so that share is reached only once this much has been spent.
const ALLOWANCE: Duration = Duration::from_millis(40);
/// A worker walks its page tables for each sample, and the training loop rarely waits for it.
const WORKER_FACTOR: f64 = 8.0;
/// Resident memory grows by page faults. With none, and malloc's total still within this much, the last
/// reading stands, for this many samples: pages may yet have been returned or merged in other ways.
const STILL: Bytes = 16 * KIB;
const MOST_REUSES: u32 = 7;

/// What the kernel last said, and what has to change before it is asked again.
struct Reading {
    resident: Resident,
    faults: i64,
    heap: Bytes,
    reuses: u32,
}

#[derive(Default)]
pub struct HostSampler {
    pub samples: Vec<HostSample>,
    /// Samples are this many binary digits of steps apart.
    coarseness: u32,
    spent: Duration,
    /// When the next sample can be afforded. Even gaps matter more to a trend than a dense start.
    next: Duration,
    reading: Option<Reading>,
}

impl HostSampler {
    pub fn is_due(&self, step: Step, elapsed: Duration) -> bool {
        let is_new = |last: &HostSample| step >> self.coarseness > last.step >> self.coarseness;
        step <= SETTLED || (elapsed >= self.next && self.samples.last().is_none_or(is_new))
    }

    /// Completes `sample` and keeps it. `private` asks for the costly count of unshared pages.
    pub fn take(&mut self, mut sample: HostSample, worker: bool, private: bool) -> Option<HostSample> {
        let start = processor_time();
        (sample.malloc_used, sample.malloc_free) = malloc_totals();
        let resident = self.resident(sample.malloc_used + sample.malloc_free);
        sample.descriptors = whyoom_system::open_descriptors();
        sample.private_dirty = private.then(whyoom_system::private_dirty).flatten();
        let (cost, factor) =
            (processor_time().saturating_sub(start), if worker { WORKER_FACTOR } else { 1.0 });
        self.spent += cost;
        let used = (self.spent.div_duration_f64(ALLOWANCE) / factor).min(1.0);
        self.next = Duration::from_secs_f64(sample.seconds) + cost.mul_f64(used * SHARE / factor);
        let resident = resident?;
        (sample.anonymous, sample.shared, sample.files) =
            (resident.anonymous, resident.shared, resident.files);

        self.samples.push(sample);
        while self.samples.len() > MOST_SAMPLES {
            self.coarseness += 1;
            self.samples.dedup_by_key(|sample| sample.step >> self.coarseness);
        }
        Some(sample)
    }

    /// Reading `/proc` is most of a sample's cost, so a process that stands still is spared it.
    fn resident(&mut self, heap: Bytes) -> Option<Resident> {
        let faults = page_faults();
        match &mut self.reading {
            Some(last)
                if last.faults == faults
                    && faults > 0
                    && last.heap.abs_diff(heap) < STILL
                    && last.reuses < MOST_REUSES =>
            {
                last.reuses += 1
            }
            last => {
                *last =
                    whyoom_system::resident().map(|resident| Reading { resident, faults, heap, reuses: 0 })
            }
        }
        self.reading.as_ref().map(|reading| reading.resident)
    }
}

/// The page faults of all of this process's threads; 0 in a sandbox that does not count them.
fn page_faults() -> i64 {
    // SAFETY: the structure is all integers, and is valid to write to.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage
    };
    usage.ru_minflt + usage.ru_majflt
}

/// This thread's own time. The clock would charge a sample for being preempted.
fn processor_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a valid structure.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// The bytes that glibc's malloc has handed out, and those that it keeps free; zeros before 2.33.
fn malloc_totals() -> (Bytes, Bytes) {
    type Mallinfo = unsafe extern "C" fn() -> Totals;
    #[repr(C)]
    struct Totals([usize; 10]);
    // SAFETY: `mallinfo2` returns ten sizes, and a missing symbol is null, which is `None`.
    static MALLINFO: LazyLock<Option<Mallinfo>> = LazyLock::new(|| unsafe {
        std::mem::transmute(libc::dlsym(libc::RTLD_DEFAULT, c"mallinfo2".as_ptr()))
    });
    // SAFETY: it has no preconditions; the recorder is never entered from inside malloc itself.
    let [_, _, _, _, mapped, _, _, used, free, _] =
        MALLINFO.map_or([0; 10], |mallinfo| unsafe { mallinfo() }.0);
    ((mapped + used) as Bytes, free as Bytes)
}

/// Resolves what sampling needs. The loader's lock must not be taken under the recorder's.
pub fn prepare() {
    malloc_totals();
}

pub fn descriptor_limit() -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the pointer is to a valid structure.
    (unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) } == 0).then_some(limit.rlim_cur)
}
