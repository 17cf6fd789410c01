//! Named shared memory and semaphores. Both are files in `/dev/shm`, which the C library opens
//! behind this library's back, and where people also keep data of their own.

use std::ffi::{c_int, c_uint};

use libc::{AT_FDCWD, O_CLOEXEC, O_CREAT, O_EXCL, O_NOFOLLOW, O_RDWR, mode_t, sem_t};

use crate::entries::{make_link, remove_at};
use crate::open::{open_at, temporary_file};
use crate::path::{Name, Path};
use crate::sys::{Descriptor, Result, answer, errno};

fn file(prefix: &[u8], name: Name) -> Result<Path> {
    let name = name.bytes();
    let name = &name[name.iter().position(|&byte| byte != b'/').ok_or(libc::EINVAL)?..];
    if name.contains(&b'/') { Err(libc::EINVAL) } else { Path::join(&[b"/dev/shm/", prefix, name]) }
}

fn map(file: &Descriptor) -> Result<*mut sem_t> {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: a new mapping disturbs nothing.
    let start =
        unsafe { libc::mmap(std::ptr::null_mut(), size_of::<sem_t>(), access, libc::MAP_SHARED, file.0, 0) };
    if start == libc::MAP_FAILED { Err(errno()) } else { Ok(start.cast()) }
}

fn unmap(semaphore: *mut sem_t) -> Result<c_int> {
    syscall!(SYS_munmap, semaphore, size_of::<sem_t>())
}

/// The semaphore is set up under another name, so that nobody sees it half made.
fn create_semaphore(name: Name, mode: mode_t, value: c_uint) -> Result<*mut sem_t> {
    let mut template = *b"/dev/shm/sem.XXXXXX\0";
    let file = Descriptor(temporary_file(template.as_mut_ptr().cast(), 0, O_CLOEXEC)?);
    let draft = Name(template.as_ptr().cast());
    let set_up = || {
        syscall!(SYS_ftruncate, file.0, size_of::<sem_t>())?;
        syscall!(SYS_fchmod, file.0, mode)?;
        let semaphore = map(&file)?;
        // SAFETY: the mapping is new and has room for one semaphore.
        let made = if unsafe { libc::sem_init(semaphore, 1, value) } == 0 { Ok(()) } else { Err(errno()) };
        let named = made.and_then(|()| make_link(AT_FDCWD, draft, AT_FDCWD, name, 0));
        named.map(|_| semaphore).inspect_err(|_| _ = unmap(semaphore))
    };
    let semaphore = set_up();
    let _ = remove_at(AT_FDCWD, draft, 0);
    semaphore
}

export! {
    fn shm_open(name: Name, flags: c_int, mode: mode_t) -> c_int {
        answer(-1, || open_at(AT_FDCWD, Name(file(b"", name)?.ptr()), flags | O_NOFOLLOW | O_CLOEXEC, mode))
    }

    fn shm_unlink(name: Name) -> c_int {
        answer(-1, || remove_at(AT_FDCWD, Name(file(b"", name)?.ptr()), 0))
    }

    fn sem_open(name: Name, flags: c_int, mode: mode_t, value: c_uint) -> *mut sem_t {
        answer(libc::SEM_FAILED, || {
            let path = file(b"sem.", name)?;
            if flags & O_CREAT != 0 {
                match create_semaphore(Name(path.ptr()), mode, value) {
                    Err(libc::EEXIST) if flags & O_EXCL == 0 => {}
                    outcome => return outcome,
                }
            }
            map(&Descriptor(open_at(AT_FDCWD, Name(path.ptr()), O_RDWR | O_NOFOLLOW | O_CLOEXEC, 0)?))
        })
    }

    fn sem_close(semaphore: *mut sem_t) -> c_int {
        answer(-1, || unmap(semaphore))
    }

    fn sem_unlink(name: Name) -> c_int {
        answer(-1, || remove_at(AT_FDCWD, Name(file(b"sem.", name)?.ptr()), 0))
    }
}
