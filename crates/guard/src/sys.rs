//! The way past this library's own functions: raw system calls, and the C library's originals.

use std::ffi::{CStr, c_int, c_long};

use whyoom_preload::CHECKED;

/// The error is an `errno`.
pub type Result<T> = std::result::Result<T, c_int>;

/// Exports one function under each of several names.
macro_rules! export {
    ($($(#[doc = $doc:literal])* fn $($name:ident)|+ ($($arguments:tt)*) -> $result:ty $body:block)*) => {
        $(export!(@each $($name)+; ($($arguments)*) -> $result $body);)*
    };
    (@each $($name:ident)+; $arguments:tt -> $result:ty $body:block) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name $arguments -> $result $body
    )+};
}

/// Calls the C library's own function. The caller answers for the arguments and their types.
macro_rules! original {
    ($name:ident($($argument:expr => $type:ty),*) -> $result:ty) => {{
        let function: unsafe extern "C" fn($($type),*) -> $result = std::mem::transmute(original!($name));
        function($($argument),*)
    }};
    ($name:ident) => {{
        use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
        static FOUND: AtomicPtr<std::ffi::c_void> = AtomicPtr::new(std::ptr::null_mut());
        if FOUND.load(Relaxed).is_null() {
            FOUND.store(libc::dlsym(libc::RTLD_NEXT, concat!(stringify!($name), "\0").as_ptr().cast()), Relaxed);
        }
        FOUND.load(Relaxed)
    }};
}

/// Makes a system call. Each pointer is either this library's own, or one that the program gave for
/// the same purpose, so the call is as sound as the program's.
macro_rules! syscall {
    ($name:ident $(, $argument:expr)*) => {
        $crate::sys::call(libc::$name, [$($argument as usize),*])
    };
}

/// Leaves `errno` alone. A call with fewer than six arguments is marked as checked for the seccomp
/// filter. The mark is wiped afterwards, or the program's next raw call might carry it by chance.
#[cfg(target_arch = "x86_64")]
pub fn call<const COUNT: usize>(number: c_long, arguments: [usize; COUNT]) -> Result<c_int> {
    let mut all = [0; 6];
    all[..COUNT].copy_from_slice(&arguments);
    let result: isize;
    // SAFETY: see `syscall!`, the only caller. The registers are those of the kernel's convention.
    unsafe {
        std::arch::asm!(
            "or r9, {mark}", "syscall", "xor r9d, r9d",
            mark = const if COUNT < 6 { CHECKED } else { 0 },
            inlateout("rax") number => result,
            in("rdi") all[0], in("rsi") all[1], in("rdx") all[2], in("r10") all[3], in("r8") all[4],
            inout("r9") all[5] => _, lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
    }
    if result < 0 { Err(-result as c_int) } else { Ok(result as c_int) }
}

#[cfg(not(target_arch = "x86_64"))]
pub fn call<const COUNT: usize>(number: c_long, arguments: [usize; COUNT]) -> Result<c_int> {
    let mut all = [0, 0, 0, 0, 0, CHECKED as usize];
    all[..COUNT].copy_from_slice(&arguments);
    let before = errno();
    // SAFETY: see `syscall!`, the only caller.
    let result = unsafe { libc::syscall(number, all[0], all[1], all[2], all[3], all[4], all[5]) };
    let error = errno();
    // SAFETY: this call does nothing but overwrite the registers.
    unsafe { libc::syscall(libc::SYS_getpid, 0, 0, 0, 0, 0, 0) };
    set_errno(before);
    if result < 0 { Err(error) } else { Ok(result as c_int) }
}

pub fn errno() -> c_int {
    // SAFETY: the location is this thread's own.
    unsafe { *libc::__errno_location() }
}

pub fn set_errno(error: c_int) {
    // SAFETY: the location is this thread's own.
    unsafe { *libc::__errno_location() = error };
}

/// Gives a result the C way: `failure`, with the reason in `errno`.
pub fn answer<T>(failure: T, work: impl FnOnce() -> Result<T>) -> T {
    work().unwrap_or_else(|error| {
        set_errno(error);
        failure
    })
}

/// Treats the failure `harmless` as success.
pub fn unless(harmless: c_int, result: Result<c_int>) -> Result<()> {
    result.map(drop).or_else(|error| if error == harmless { Ok(()) } else { Err(error) })
}

pub fn lstat(path: &CStr) -> Result<libc::stat> {
    // SAFETY: `stat` is plain numbers.
    let mut status: libc::stat = unsafe { std::mem::zeroed() };
    syscall!(SYS_newfstatat, libc::AT_FDCWD, path.as_ptr(), &raw mut status, libc::AT_SYMLINK_NOFOLLOW)?;
    Ok(status)
}

/// A descriptor that is closed when dropped.
pub struct Descriptor(pub c_int);

impl Descriptor {
    pub fn open(path: &CStr, flags: c_int, mode: libc::mode_t) -> Result<Self> {
        syscall!(SYS_openat, libc::AT_FDCWD, path.as_ptr(), flags | libc::O_CLOEXEC, mode).map(Self)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        let _ = syscall!(SYS_close, self.0);
    }
}
