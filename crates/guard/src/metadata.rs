//! Changing a file's mode, owner, times, length or extended attributes. Landlock does not cover most
//! of these, so the seccomp filter refuses them unless they come through here.

use std::ffi::{c_int, c_void};

use libc::{AT_FDCWD, AT_SYMLINK_NOFOLLOW, gid_t, mode_t, timespec, timeval, uid_t};

use crate::changes::{self, Contents};
use crate::layer::{self, Found, Links};
use crate::path::{Name, Path};
use crate::sys::{Result, answer};

const NO_NAME: Name = Name(std::ptr::null());

/// The real file to change, with the flags to use on it. Without a name, `folder` is the file itself.
fn target(folder: c_int, name: Name, flags: c_int) -> Result<(Found, c_int)> {
    let own_copy = |found: Found| found.settle(|place| changes::take_over(place, Contents::Keep));
    let by_descriptor = name.0.is_null() || (name.bytes().is_empty() && flags & libc::AT_EMPTY_PATH != 0);
    let (found, flags) = if by_descriptor {
        (Found::Real(Path::of_descriptor(folder)?), 0)
    } else {
        (layer::to_change(folder, name, Links::from_flags(flags))?, flags & AT_SYMLINK_NOFOLLOW)
    };
    // A descriptor that was opened for reading still stands for the user's own file.
    if let Found::Real(link) = &found
        && flags == 0
        && let Ok(behind) = Path::link_target(link.c())
        && behind.names_a_file()
        && crate::settings().is_some_and(|guard| layer::visible(guard, behind.bytes()).is_none())
        && let original @ Found::Layered(_) = layer::to_change(AT_FDCWD, Name(behind.ptr()), Links::Keep)?
    {
        return Ok((own_copy(original)?, AT_SYMLINK_NOFOLLOW));
    }
    Ok((own_copy(found)?, flags))
}

fn set_mode(folder: c_int, name: Name, mode: mode_t, flags: c_int) -> c_int {
    answer(-1, || {
        let (found, flags) = target(folder, name, flags)?;
        let (folder, path) = found.at();
        // The system call always follows links, and a link has no mode to change.
        if flags != 0 && syscall!(SYS_readlinkat, folder, path, [0_u8].as_mut_ptr(), 1).is_ok() {
            return Err(libc::EOPNOTSUPP);
        }
        syscall!(SYS_fchmodat, folder, path, mode)
    })
}

fn set_owner(folder: c_int, name: Name, user: uid_t, group: gid_t, flags: c_int) -> c_int {
    answer(-1, || {
        let (found, flags) = target(folder, name, flags)?;
        syscall!(SYS_fchownat, found.at().0, found.at().1, user, group, flags)
    })
}

fn set_times(folder: c_int, name: Name, times: Option<&[timespec; 2]>, flags: c_int) -> c_int {
    answer(-1, || {
        let (found, flags) = target(folder, name, flags)?;
        syscall!(
            SYS_utimensat,
            found.at().0,
            found.at().1,
            times.map_or(std::ptr::null(), |times| times.as_ptr()),
            flags
        )
    })
}

fn set_coarse_times(folder: c_int, name: Name, times: Option<&[timeval; 2]>, flags: c_int) -> c_int {
    let fine = |time: timeval| timespec { tv_sec: time.tv_sec, tv_nsec: time.tv_usec.saturating_mul(1000) };
    set_times(folder, name, times.map(|times| times.map(fine)).as_ref(), flags)
}

/// A value, its size and the flags for setting it.
type Attribute = (*const c_void, usize, c_int);

/// Sets an extended attribute, or with no value removes it.
fn set_attribute(folder: c_int, name: Name, flags: c_int, key: Name, value: Option<Attribute>) -> c_int {
    answer(-1, || {
        let (found, flags) = target(folder, name, flags)?;
        let path = found.at().1;
        match (value, flags) {
            (Some((value, size, how)), 0) => syscall!(SYS_setxattr, path, key.0, value, size, how),
            (Some((value, size, how)), _) => syscall!(SYS_lsetxattr, path, key.0, value, size, how),
            (None, 0) => syscall!(SYS_removexattr, path, key.0),
            (None, _) => syscall!(SYS_lremovexattr, path, key.0),
        }
    })
}

export! {
    fn truncate | truncate64(name: Name, length: i64) -> c_int {
        answer(-1, || syscall!(SYS_truncate, target(AT_FDCWD, name, 0)?.0.at().1, length))
    }

    fn chmod(name: Name, mode: mode_t) -> c_int {
        set_mode(AT_FDCWD, name, mode, 0)
    }

    fn lchmod(name: Name, mode: mode_t) -> c_int {
        set_mode(AT_FDCWD, name, mode, AT_SYMLINK_NOFOLLOW)
    }

    fn fchmod(file: c_int, mode: mode_t) -> c_int {
        set_mode(file, NO_NAME, mode, 0)
    }

    fn fchmodat(folder: c_int, name: Name, mode: mode_t, flags: c_int) -> c_int {
        set_mode(folder, name, mode, flags)
    }

    fn chown(name: Name, user: uid_t, group: gid_t) -> c_int {
        set_owner(AT_FDCWD, name, user, group, 0)
    }

    fn lchown(name: Name, user: uid_t, group: gid_t) -> c_int {
        set_owner(AT_FDCWD, name, user, group, AT_SYMLINK_NOFOLLOW)
    }

    fn fchown(file: c_int, user: uid_t, group: gid_t) -> c_int {
        set_owner(file, NO_NAME, user, group, 0)
    }

    fn fchownat(folder: c_int, name: Name, user: uid_t, group: gid_t, flags: c_int) -> c_int {
        set_owner(folder, name, user, group, flags)
    }

    fn utime(name: Name, seconds: Option<&[libc::time_t; 2]>) -> c_int {
        let times = seconds.map(|seconds| seconds.map(|tv_sec| timespec { tv_sec, tv_nsec: 0 }));
        set_times(AT_FDCWD, name, times.as_ref(), 0)
    }

    fn utimes(name: Name, times: Option<&[timeval; 2]>) -> c_int {
        set_coarse_times(AT_FDCWD, name, times, 0)
    }

    fn lutimes(name: Name, times: Option<&[timeval; 2]>) -> c_int {
        set_coarse_times(AT_FDCWD, name, times, AT_SYMLINK_NOFOLLOW)
    }

    fn futimes(file: c_int, times: Option<&[timeval; 2]>) -> c_int {
        set_coarse_times(file, NO_NAME, times, 0)
    }

    fn futimesat(folder: c_int, name: Name, times: Option<&[timeval; 2]>) -> c_int {
        set_coarse_times(folder, name, times, 0)
    }

    fn futimens(file: c_int, times: Option<&[timespec; 2]>) -> c_int {
        set_times(file, NO_NAME, times, 0)
    }

    fn utimensat(folder: c_int, name: Name, times: Option<&[timespec; 2]>, flags: c_int) -> c_int {
        set_times(folder, name, times, flags)
    }

    fn setxattr(name: Name, key: Name, value: *const c_void, size: usize, how: c_int) -> c_int {
        set_attribute(AT_FDCWD, name, 0, key, Some((value, size, how)))
    }

    fn lsetxattr(name: Name, key: Name, value: *const c_void, size: usize, how: c_int) -> c_int {
        set_attribute(AT_FDCWD, name, AT_SYMLINK_NOFOLLOW, key, Some((value, size, how)))
    }

    fn fsetxattr(file: c_int, key: Name, value: *const c_void, size: usize, how: c_int) -> c_int {
        set_attribute(file, NO_NAME, 0, key, Some((value, size, how)))
    }

    fn removexattr(name: Name, key: Name) -> c_int {
        set_attribute(AT_FDCWD, name, 0, key, None)
    }

    fn lremovexattr(name: Name, key: Name) -> c_int {
        set_attribute(AT_FDCWD, name, AT_SYMLINK_NOFOLLOW, key, None)
    }

    fn fremovexattr(file: c_int, key: Name) -> c_int {
        set_attribute(file, NO_NAME, 0, key, None)
    }
}
