//! Calls that only look at a path.

use std::ffi::{c_char, c_int, c_long, c_uint, c_void};
use std::ptr::null_mut;

use libc::{AT_FDCWD, AT_SYMLINK_NOFOLLOW};

use crate::layer::{self, Found, Links, Place, to_read};
use crate::path::{Name, Path};
use crate::sys::{self, Result, answer};

fn status(folder: c_int, name: Name, out: *mut libc::stat, flags: c_int) -> Result<c_int> {
    let found = layer::find(folder, name, Links::from_flags(flags))?;
    let changes = match &found {
        Found::Layered(place) if place.is_mixed() => sys::lstat(place.written_path()?.c()).ok(),
        _ => None,
    };
    let found = found.settle(Place::current)?;
    syscall!(SYS_newfstatat, found.at().0, found.at().1, out, flags)?;
    // Python looks for new modules in a folder only once its time has changed.
    if let Some(changes) = changes {
        // SAFETY: the kernel has just filled it in.
        let out = unsafe { &mut *out };
        (out.st_mtime, out.st_mtime_nsec) =
            (out.st_mtime, out.st_mtime_nsec).max((changes.st_mtime, changes.st_mtime_nsec));
    }
    Ok(0)
}

fn may_access(folder: c_int, name: Name, mode: c_int, flags: c_int) -> Result<c_int> {
    let found = to_read(folder, name, Links::from_flags(flags))?;
    let (folder, path) = found.at();
    // SAFETY: the program's arguments, with another path.
    Ok(unsafe {
        original!(faccessat(folder => c_int, path => *const c_char, mode => c_int, flags => c_int) -> c_int)
    })
}

fn read_link(folder: c_int, name: Name, out: *mut c_char, room: usize) -> Result<isize> {
    let found = to_read(folder, name, Links::Keep)?;
    syscall!(SYS_readlinkat, found.at().0, found.at().1, out, room).map(|length| length as isize)
}

/// Copies `path` into `out`, which is allocated if it is null.
///
/// # Safety
/// `out` is null or has `room` bytes.
unsafe fn hand_back(path: &Path, out: *mut c_char, room: usize) -> Result<*mut c_char> {
    let text = path.c().to_bytes_with_nul();
    if text.len() > room && (room > 0 || !out.is_null()) {
        return Err(libc::ERANGE);
    }
    // SAFETY: `out` has room for the text, by the check above or by being allocated for it.
    unsafe {
        let out = if out.is_null() { libc::malloc(text.len().max(room)).cast() } else { out };
        if out.is_null() {
            return Err(libc::ENOMEM);
        }
        out.copy_from(text.as_ptr().cast(), text.len());
        Ok(out)
    }
}

fn working_folder() -> Result<Path> {
    let real = Path::of_folder(AT_FDCWD).ok_or(libc::ENOENT)?;
    crate::settings()
        .and_then(|guard| layer::visible(guard, real.bytes()))
        .map_or(Ok(real.clone()), |path| Path::join(&[path]))
}

/// # Safety
/// `out` is null or has `PATH_MAX` bytes.
unsafe fn canonical(name: Name, out: *mut c_char) -> Result<*mut c_char> {
    match layer::find(AT_FDCWD, name, Links::Follow)? {
        Found::Layered(place) if place.kind().is_none() => Err(libc::ENOENT),
        // SAFETY: the caller's promise.
        Found::Layered(place) => unsafe {
            hand_back(&place.path, out, if out.is_null() { 0 } else { libc::PATH_MAX as usize })
        },
        // SAFETY: the program's arguments, with another path.
        found => Ok(unsafe {
            original!(realpath(found.at().1 => *const c_char, out => *mut c_char) -> *mut c_char)
        }),
    }
}

/// Exports functions that read the path in their first argument, and need nothing but the real one.
macro_rules! forward {
    ($($links:ident $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        export! {
            fn $name(name: Name $(, $argument: $type)*) -> $result {
                answer(-1, || {
                    let found = to_read(AT_FDCWD, name, Links::$links)?;
                    // SAFETY: the program's arguments, with another path.
                    Ok(unsafe { original!($name(found.at().1 => *const c_char $(, $argument => $type)*) -> $result) })
                })
            }
        }
    )*};
}

forward! {
    Follow statfs(out: *mut c_void) -> c_int;
    Follow statfs64(out: *mut c_void) -> c_int;
    Follow statvfs(out: *mut c_void) -> c_int;
    Follow statvfs64(out: *mut c_void) -> c_int;
    Follow pathconf(setting: c_int) -> c_long;
    Follow getxattr(key: Name, out: *mut c_void, room: usize) -> isize;
    Keep lgetxattr(key: Name, out: *mut c_void, room: usize) -> isize;
    Follow listxattr(out: *mut c_void, room: usize) -> isize;
    Keep llistxattr(out: *mut c_void, room: usize) -> isize;
}

export! {
    fn stat | stat64(name: Name, out: *mut libc::stat) -> c_int {
        answer(-1, || status(AT_FDCWD, name, out, 0))
    }

    fn lstat | lstat64(name: Name, out: *mut libc::stat) -> c_int {
        answer(-1, || status(AT_FDCWD, name, out, AT_SYMLINK_NOFOLLOW))
    }

    fn fstatat | fstatat64(folder: c_int, name: Name, out: *mut libc::stat, flags: c_int) -> c_int {
        answer(-1, || status(folder, name, out, flags))
    }

    /// What `stat` compiled to before glibc 2.33, and so what most wheels call.
    fn __xstat | __xstat64(_version: c_int, name: Name, out: *mut libc::stat) -> c_int {
        answer(-1, || status(AT_FDCWD, name, out, 0))
    }

    fn __lxstat | __lxstat64(_version: c_int, name: Name, out: *mut libc::stat) -> c_int {
        answer(-1, || status(AT_FDCWD, name, out, AT_SYMLINK_NOFOLLOW))
    }

    fn __fxstatat | __fxstatat64(_version: c_int, folder: c_int, name: Name, out: *mut libc::stat, flags: c_int) -> c_int {
        answer(-1, || status(folder, name, out, flags))
    }

    fn statx(folder: c_int, name: Name, flags: c_int, wanted: c_uint, out: *mut c_void) -> c_int {
        answer(-1, || {
            let found = to_read(folder, name, Links::from_flags(flags))?;
            syscall!(SYS_statx, found.at().0, found.at().1, flags, wanted, out)
        })
    }

    fn access(name: Name, mode: c_int) -> c_int {
        answer(-1, || {
            let found = to_read(AT_FDCWD, name, Links::Follow)?;
            syscall!(SYS_faccessat, AT_FDCWD, found.at().1, mode)
        })
    }

    fn eaccess | euidaccess(name: Name, mode: c_int) -> c_int {
        answer(-1, || may_access(AT_FDCWD, name, mode, libc::AT_EACCESS))
    }

    fn faccessat(folder: c_int, name: Name, mode: c_int, flags: c_int) -> c_int {
        answer(-1, || may_access(folder, name, mode, flags))
    }

    fn readlink | __readlink_chk(name: Name, out: *mut c_char, room: usize) -> isize {
        answer(-1, || read_link(AT_FDCWD, name, out, room))
    }

    fn readlinkat | __readlinkat_chk(folder: c_int, name: Name, out: *mut c_char, room: usize) -> isize {
        answer(-1, || read_link(folder, name, out, room))
    }

    fn chdir(name: Name) -> c_int {
        answer(-1, || syscall!(SYS_chdir, to_read(AT_FDCWD, name, Links::Follow)?.at().1))
    }

    fn getcwd | __getcwd_chk(out: *mut c_char, room: usize) -> *mut c_char {
        // SAFETY: the program's buffer has `room` bytes.
        answer(null_mut(), || unsafe { hand_back(&working_folder()?, out, room) })
    }

    fn get_current_dir_name() -> *mut c_char {
        // SAFETY: there is no buffer.
        answer(null_mut(), || unsafe { hand_back(&working_folder()?, null_mut(), 0) })
    }

    fn realpath | __realpath_chk(name: Name, out: *mut c_char) -> *mut c_char {
        // SAFETY: the program's buffer has `PATH_MAX` bytes.
        answer(null_mut(), || unsafe { canonical(name, out) })
    }

    fn canonicalize_file_name(name: Name) -> *mut c_char {
        // SAFETY: there is no buffer.
        answer(null_mut(), || unsafe { canonical(name, null_mut()) })
    }

    fn inotify_add_watch(watcher: c_int, name: Name, events: u32) -> c_int {
        answer(-1, || syscall!(SYS_inotify_add_watch, watcher, to_read(AT_FDCWD, name, Links::Follow)?.at().1, events))
    }
}
