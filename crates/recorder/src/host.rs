//! Samples the process's own memory at the ends of steps, within a budget of time and space.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use whyoom_evidence::{Bytes, HostSample, Step};

const MOST_SAMPLES: usize = 256;
/// Sampling may take this long, so that a short run gets its samples,
const ALLOWANCE: Duration = Duration::from_millis(40);
/// and beyond that one part in this many of the run.
const SHARE: u32 = 200;
/// A worker walks its page tables for each sample, and the training loop rarely waits for it.
const WORKER_FACTOR: u32 = 8;

#[derive(Default)]
pub struct HostSampler {
    pub samples: Vec<HostSample>,
    /// Samples are this many binary digits of steps apart.
    coarseness: u32,
    spent: Duration,
}

impl HostSampler {
    pub fn is_due(&self, step: Step, elapsed: Duration, worker: bool) -> bool {
        let budget = (ALLOWANCE + elapsed / SHARE) * if worker { WORKER_FACTOR } else { 1 };
        self.samples.last().is_none_or(|last| step >> self.coarseness > last.step >> self.coarseness)
            && self.spent < budget
    }

    /// Completes `sample` and keeps it. `private` asks for the costly count of unshared pages.
    pub fn take(&mut self, mut sample: HostSample, private: bool) -> Option<HostSample> {
        let start = Instant::now();
        let resident = whyoom_system::resident();
        (sample.malloc_used, sample.malloc_free) = malloc_totals();
        sample.descriptors = whyoom_system::open_descriptors();
        sample.private_dirty = private.then(whyoom_system::private_dirty).flatten();
        self.spent += start.elapsed();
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
