//! Making, removing and renaming entries of folders.

use std::ffi::{c_int, c_uint};

use libc::{AT_FDCWD, AT_REMOVEDIR, dev_t, mode_t};

use crate::changes::{self, Contents};
use crate::layer::{self, Found, Links};
use crate::path::Name;
use crate::sys::{Result, answer};

pub fn to_create(folder: c_int, name: Name) -> Result<Found> {
    layer::to_change(folder, name, Links::Keep)?.settle(changes::create)
}

pub fn make_folder(folder: c_int, name: Name, mode: mode_t) -> Result<c_int> {
    let found = to_create(folder, name)?;
    syscall!(SYS_mkdirat, found.at().0, found.at().1, mode)
}

fn make_node(folder: c_int, name: Name, mode: mode_t, device: dev_t) -> Result<c_int> {
    let found = to_create(folder, name)?;
    syscall!(SYS_mknodat, found.at().0, found.at().1, mode, device)
}

pub fn make_symlink(target: Name, folder: c_int, name: Name) -> Result<c_int> {
    let found = to_create(folder, name)?;
    syscall!(SYS_symlinkat, target.0, found.at().0, found.at().1)
}

/// A link to one of the user's files is made to a copy, or writing through it would change the original.
pub fn make_link(from_folder: c_int, from: Name, to_folder: c_int, to: Name, flags: c_int) -> Result<c_int> {
    let links = if flags & libc::AT_SYMLINK_FOLLOW == 0 { Links::Keep } else { Links::Follow };
    let to = to_create(to_folder, to)?;
    let from = layer::to_change(from_folder, from, links)?
        .settle(|place| changes::take_over(place, Contents::Keep))?;
    syscall!(SYS_linkat, from.at().0, from.at().1, to.at().0, to.at().1, flags)
}

pub fn remove_at(folder: c_int, name: Name, flags: c_int) -> Result<c_int> {
    match layer::to_change(folder, name, Links::Keep)? {
        Found::Layered(place) => changes::remove(&place, flags),
        found => syscall!(SYS_unlinkat, found.at().0, found.at().1, flags),
    }
}

pub fn rename_at(from_folder: c_int, from: Name, to_folder: c_int, to: Name, flags: c_uint) -> Result<c_int> {
    match (&layer::to_change(from_folder, from, Links::Keep)?, &layer::to_change(to_folder, to, Links::Keep)?)
    {
        (Found::Layered(from), Found::Layered(to)) => changes::rename(from, to, flags),
        (Found::Layered(_), _) | (_, Found::Layered(_)) => Err(libc::EXDEV),
        (from, to) => syscall!(SYS_renameat2, from.at().0, from.at().1, to.at().0, to.at().1, flags),
    }
}

export! {
    fn mkdir(name: Name, mode: mode_t) -> c_int {
        answer(-1, || make_folder(AT_FDCWD, name, mode))
    }

    fn mkdirat(folder: c_int, name: Name, mode: mode_t) -> c_int {
        answer(-1, || make_folder(folder, name, mode))
    }

    fn mknod(name: Name, mode: mode_t, device: dev_t) -> c_int {
        answer(-1, || make_node(AT_FDCWD, name, mode, device))
    }

    fn mknodat(folder: c_int, name: Name, mode: mode_t, device: dev_t) -> c_int {
        answer(-1, || make_node(folder, name, mode, device))
    }

    fn mkfifo(name: Name, mode: mode_t) -> c_int {
        answer(-1, || make_node(AT_FDCWD, name, mode | libc::S_IFIFO, 0))
    }

    fn mkfifoat(folder: c_int, name: Name, mode: mode_t) -> c_int {
        answer(-1, || make_node(folder, name, mode | libc::S_IFIFO, 0))
    }

    fn symlink(target: Name, name: Name) -> c_int {
        answer(-1, || make_symlink(target, AT_FDCWD, name))
    }

    fn symlinkat(target: Name, folder: c_int, name: Name) -> c_int {
        answer(-1, || make_symlink(target, folder, name))
    }

    fn link(from: Name, to: Name) -> c_int {
        answer(-1, || make_link(AT_FDCWD, from, AT_FDCWD, to, 0))
    }

    fn linkat(from_folder: c_int, from: Name, to_folder: c_int, to: Name, flags: c_int) -> c_int {
        answer(-1, || make_link(from_folder, from, to_folder, to, flags))
    }

    fn unlink(name: Name) -> c_int {
        answer(-1, || remove_at(AT_FDCWD, name, 0))
    }

    fn unlinkat(folder: c_int, name: Name, flags: c_int) -> c_int {
        answer(-1, || remove_at(folder, name, flags))
    }

    fn rmdir(name: Name) -> c_int {
        answer(-1, || remove_at(AT_FDCWD, name, AT_REMOVEDIR))
    }

    fn remove(name: Name) -> c_int {
        answer(-1, || match remove_at(AT_FDCWD, name, 0) {
            Err(libc::EISDIR) => remove_at(AT_FDCWD, name, AT_REMOVEDIR),
            outcome => outcome,
        })
    }

    fn rename(from: Name, to: Name) -> c_int {
        answer(-1, || rename_at(AT_FDCWD, from, AT_FDCWD, to, 0))
    }

    fn renameat(from_folder: c_int, from: Name, to_folder: c_int, to: Name) -> c_int {
        answer(-1, || rename_at(from_folder, from, to_folder, to, 0))
    }

    fn renameat2(from_folder: c_int, from: Name, to_folder: c_int, to: Name, flags: c_uint) -> c_int {
        answer(-1, || rename_at(from_folder, from, to_folder, to, flags))
    }
}
