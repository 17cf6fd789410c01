//! Changes to the scratch layer that stand for changes to the user's files.

use std::ffi::{OsStr, c_int, c_uint};
use std::os::unix::ffi::OsStrExt;

use libc::{AT_FDCWD, S_IFDIR, S_IFLNK, S_IFREG};

use crate::layer::{self, Found, Links, Place};
use crate::listing;
use crate::path::{Name, Path, below};
use crate::sys::{Descriptor, Result, lstat, unless};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Contents {
    Keep,
    /// The program is about to truncate the file, so a large checkpoint need not be copied.
    Discard,
}

/// Makes the folders that lead to `path`.
fn make_way(path: &Path, existing: usize) -> Result<()> {
    let mut folder = path.clone();
    folder.pop();
    if lstat(folder.c()).is_ok() {
        return Ok(());
    }
    for end in (existing + 1..path.bytes().len()).filter(|&index| path.bytes()[index] == b'/') {
        folder.truncate(0);
        folder.push(&path.bytes()[..end])?;
        unless(libc::EEXIST, syscall!(SYS_mkdirat, AT_FDCWD, folder.ptr(), 0o755))?;
    }
    Ok(())
}

/// Fails where the real change would, so that the program takes the same turns.
pub fn check_writable(original: &Path) -> Result<()> {
    syscall!(SYS_faccessat, AT_FDCWD, original.ptr(), libc::W_OK).map(drop)
}

fn check_folder_writable(place: &Place) -> Result<()> {
    let mut folder = place.path.clone();
    folder.pop();
    if place.in_original { check_writable(&folder) } else { Ok(()) }
}

/// The place's path in the scratch layer, with its folders made.
fn prepare(place: &Place) -> Result<Path> {
    let path = place.written_path()?;
    make_way(&path, place.store().len())?;
    Ok(path)
}

/// Where to make something new.
pub fn create(place: &Place) -> Result<Path> {
    if place.kind().is_some() {
        return Err(libc::EEXIST);
    }
    check_folder_writable(place)?;
    prepare(place)
}

/// Gives the scratch layer its own copy of what is here, without a folder's entries.
pub fn take_over(place: &Place, contents: Contents) -> Result<Path> {
    if place.written.is_some() {
        return place.written_path();
    }
    let kind = place.original.ok_or(libc::ENOENT)?;
    let (path, status) = (prepare(place)?, lstat(place.path.c())?);
    let made = match kind {
        S_IFREG => copy_file(&place.path, &status, &path, contents),
        S_IFDIR => syscall!(SYS_mkdirat, AT_FDCWD, path.ptr(), status.st_mode | 0o700),
        S_IFLNK => syscall!(SYS_symlinkat, Path::link_target(place.path.c())?.ptr(), AT_FDCWD, path.ptr()),
        _ => syscall!(SYS_mknodat, AT_FDCWD, path.ptr(), status.st_mode, status.st_rdev),
    };
    unless(libc::EEXIST, made).map(|()| path)
}

/// The copy appears whole or not at all, and never replaces one that another process made first.
fn copy_file(from: &Path, status: &libc::stat, to: &Path, contents: Contents) -> Result<c_int> {
    let mut draft = to.clone();
    draft.pop();
    draft.push(b"/.whyoom-copy-")?;
    draft.push_number(syscall!(SYS_gettid)?)?;
    let fill = || {
        let copy = Descriptor::open(draft.c(), libc::O_WRONLY | libc::O_CREAT | libc::O_TRUNC, 0o600)?;
        if contents == Contents::Keep {
            let source = Descriptor::open(from.c(), libc::O_RDONLY, 0)?;
            loop {
                match syscall!(SYS_sendfile, copy.0, source.0, 0, c_int::MAX) {
                    Ok(0) => break,
                    sent => unless(libc::EINTR, sent)?,
                }
            }
        }
        let times = [[status.st_atime, status.st_atime_nsec], [status.st_mtime, status.st_mtime_nsec]];
        syscall!(SYS_utimensat, copy.0, 0, times.as_ptr(), 0)?;
        syscall!(SYS_fchmod, copy.0, status.st_mode & 0o777)?;
        syscall!(SYS_linkat, AT_FDCWD, draft.ptr(), AT_FDCWD, to.ptr(), 0)
    };
    let result = fill();
    let _ = syscall!(SYS_unlinkat, AT_FDCWD, draft.ptr(), 0);
    result
}

fn take_over_tree(place: &Place) -> Result<Path> {
    let path = take_over(place, Contents::Keep)?;
    if place.kind() == Some(S_IFDIR) && place.original == Some(S_IFDIR) {
        for entry in listing::entries(place)? {
            let child = Path::join(&[place.path.bytes(), b"/", &entry.name])?;
            if let Found::Layered(child) = layer::find(AT_FDCWD, Name(child.ptr()), Links::Keep)? {
                take_over_tree(&child)?;
            }
        }
    }
    Ok(path)
}

/// Hides the user's file or folder here, if there is one.
fn hide(place: &Place) -> Result<()> {
    if place.original.is_some() {
        let marker = place.removal_path()?;
        if place.has_removals {
            let _ = std::fs::remove_dir_all(OsStr::from_bytes(marker.bytes()));
        }
        make_way(&marker, place.guard.scratch.as_os_str().len())?;
        Descriptor::open(marker.c(), libc::O_WRONLY | libc::O_CREAT, 0o600)?;
    }
    Ok(())
}

/// Whether what is here may be removed by a call that expects a folder, or expects anything else.
fn check_removable(place: &Place, folder: bool) -> Result<()> {
    match (place.kind().ok_or(libc::ENOENT)? == S_IFDIR, folder) {
        (true, false) => Err(libc::EISDIR),
        (false, true) => Err(libc::ENOTDIR),
        (true, true) if !listing::entries(place)?.is_empty() => Err(libc::ENOTEMPTY),
        _ => check_folder_writable(place),
    }
}

pub fn remove(place: &Place, flags: c_int) -> Result<c_int> {
    check_removable(place, flags & libc::AT_REMOVEDIR != 0)?;
    hide(place)?;
    if place.written.is_some() {
        syscall!(SYS_unlinkat, AT_FDCWD, place.written_path()?.ptr(), flags)
    } else {
        Ok(0)
    }
}

pub fn rename(from: &Place, to: &Place, flags: c_uint) -> Result<c_int> {
    let folder = from.kind().ok_or(libc::ENOENT)? == S_IFDIR;
    match below(to.path.bytes(), from.path.bytes()) {
        _ if flags & !libc::RENAME_NOREPLACE != 0 => return Err(libc::EINVAL),
        _ if flags != 0 && to.kind().is_some() => return Err(libc::EEXIST),
        _ if from.store() != to.store() => return Err(libc::EXDEV),
        Some([]) => return Ok(0),
        Some(_) => return Err(libc::EINVAL),
        None if to.kind().is_some() => check_removable(to, folder)?,
        None => check_folder_writable(to)?,
    }
    check_folder_writable(from)?;
    let (source, destination) = (take_over_tree(from)?, prepare(to)?);
    syscall!(SYS_renameat2, AT_FDCWD, source.ptr(), AT_FDCWD, destination.ptr(), flags)?;
    hide(from)?;
    hide(to).map(|()| 0)
}
