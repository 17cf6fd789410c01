//! The few calls to the C library that the standard library has no safe form of.

#![allow(unsafe_code)]

use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use whyoom_evidence::Bytes;

/// Seconds since 1970.
pub fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

/// What `threading.get_ident()` gives. It is never 0, and a forked child keeps it.
#[inline]
pub fn thread_id() -> usize {
    // SAFETY: it has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

pub fn is_main_thread() -> bool {
    // SAFETY: it has no preconditions.
    unsafe { libc::syscall(libc::SYS_gettid) as u32 == std::process::id() }
}

/// A daemon closes descriptor 2, and its next file takes that number. Python marks each file that it opens to be
/// closed at `exec`, which a standard stream never is.
pub fn has_standard_error() -> bool {
    // SAFETY: it only reads the descriptor's flags.
    unsafe { libc::fcntl(libc::STDERR_FILENO, libc::F_GETFD) == 0 }
}

/// Starts a thread that takes none of the program's signals.
pub fn spawn(work: impl FnOnce() + Send + 'static) -> bool {
    // SAFETY: the sets are valid, and this thread's own mask is put back.
    unsafe {
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let started = std::thread::Builder::new().name("whyoom".into()).spawn(work).is_ok();
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        started
    }
}

/// Has every `fork` call these: before it, then in the parent, or in the child.
pub fn around_forks(before: extern "C" fn(), parent: extern "C" fn(), child: extern "C" fn()) {
    // SAFETY: they are safe functions, and the extension is never unloaded.
    unsafe { libc::pthread_atfork(Some(before), Some(parent), Some(child)) };
}

/// The page faults of all of this process's threads; 0 in a sandbox that does not count them.
pub fn page_faults() -> i64 {
    let usage = usage();
    usage.ru_minflt + usage.ru_majflt
}

pub fn most_resident() -> Bytes {
    usage().ru_maxrss as Bytes * 1024
}

fn usage() -> libc::rusage {
    // SAFETY: the structure is all integers, and is valid to write to.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage
    }
}

/// This thread's own time. The clock would charge its work for being preempted.
pub fn processor_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a valid structure.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// The bytes that malloc has handed out, and those that it keeps free; zeros before glibc 2.33, and where
/// another malloc has been preloaded without totals of its own. The first call takes the loader's lock.
pub fn malloc_totals() -> (Bytes, Bytes) {
    type Mallinfo = unsafe extern "C" fn() -> Totals;
    #[repr(C)]
    struct Totals([usize; 10]);
    // SAFETY: the names are C strings and the description is all pointers. `mallinfo2` returns ten sizes, and
    // a missing symbol is null, which is `None`.
    static MALLINFO: LazyLock<Option<Mallinfo>> = LazyLock::new(|| unsafe {
        let [totals, allocator] =
            [c"mallinfo2", c"posix_memalign"].map(|name| libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()));
        let library = |function| {
            let mut about: libc::Dl_info = std::mem::zeroed();
            libc::dladdr(function, &mut about);
            about.dli_fbase
        };
        std::mem::transmute::<*mut libc::c_void, Option<Mallinfo>>(totals)
            .filter(|_| library(totals) == library(allocator))
    });
    // SAFETY: it has no preconditions; the recorder is never entered from inside malloc itself.
    let [_, _, _, _, mapped, _, _, used, free, _] =
        MALLINFO.map_or([0; 10], |mallinfo| unsafe { mallinfo() }.0);
    ((mapped + used) as Bytes, free as Bytes)
}

pub fn descriptor_limit() -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the pointer is to a valid structure.
    (unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) } == 0).then_some(limit.rlim_cur)
}
