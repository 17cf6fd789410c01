//! Opening files. The C library's own functions open files without going through `open`, so each of
//! them is replaced too.

use std::ffi::{c_char, c_int};
use std::ptr::null_mut;

use libc::{AT_FDCWD, FILE, O_CREAT, O_EXCL, O_RDONLY, O_RDWR, O_TMPFILE, O_TRUNC, O_WRONLY, mode_t};

use crate::changes::{self, Contents};
use crate::entries;
use crate::layer::{self, Found, Links};
use crate::path::Name;
use crate::sys::{Result, answer};

pub fn links(flags: c_int) -> Links {
    let keep = flags & libc::O_NOFOLLOW != 0 || flags & (O_CREAT | O_EXCL) == O_CREAT | O_EXCL;
    if keep { Links::Keep } else { Links::Follow }
}

/// The real file to open with `flags`.
pub fn to_open(folder: c_int, name: Name, flags: c_int) -> Result<Found> {
    let has = |wanted| flags & wanted == wanted;
    let writes = !has(libc::O_PATH) && (flags & libc::O_ACCMODE != O_RDONLY || has(O_TRUNC));
    layer::find(folder, name, links(flags))?.settle(|place| match place.kind() {
        Some(_) if has(O_CREAT | O_EXCL) => Err(libc::EEXIST),
        Some(libc::S_IFDIR) if has(O_TMPFILE) => changes::take_over(place, Contents::Keep),
        Some(libc::S_IFREG) if writes && place.written.is_none() => {
            changes::check_writable(&place.path)?;
            changes::take_over(place, if has(O_TRUNC) { Contents::Discard } else { Contents::Keep })
        }
        None if has(O_CREAT) => changes::create(place),
        _ => place.current(),
    })
}

pub fn open_at(folder: c_int, name: Name, flags: c_int, mode: mode_t) -> Result<c_int> {
    let found = to_open(folder, name, flags)?;
    syscall!(SYS_openat, found.at().0, found.at().1, flags, mode)
}

fn stream_flags(mode: Name) -> c_int {
    let mode = mode.bytes().split(|&byte| byte == b',').next().unwrap_or_default();
    let flag = |letter: &u8| match letter {
        b'w' => O_WRONLY | O_CREAT | O_TRUNC,
        b'a' => O_WRONLY | O_CREAT,
        b'+' => O_WRONLY,
        b'x' => O_EXCL,
        _ => 0,
    };
    mode.iter().fold(0, |flags, letter| flags | flag(letter))
}

/// Replaces the six X's before the last `suffix` bytes of `template` until `make` finds the name free.
fn with_unique_name(
    template: *mut c_char,
    suffix: c_int,
    make: impl Fn(Name) -> Result<c_int>,
) -> Result<c_int> {
    const LETTERS: &[u8] = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
    let text = Name(template).bytes();
    let end = text.len().checked_sub(suffix as usize).filter(|&end| text[..end].ends_with(b"XXXXXX"));
    let start = end.ok_or(libc::EINVAL)? - 6;
    for _ in 0..libc::TMP_MAX {
        let mut random = [0_u8; 6];
        syscall!(SYS_getrandom, random.as_mut_ptr(), random.len(), 0)?;
        let letters = random.map(|byte| LETTERS[usize::from(byte) % LETTERS.len()]);
        // SAFETY: these six bytes lie within the template, which the program gave to be changed.
        unsafe { template.add(start).cast::<[u8; 6]>().write(letters) };
        match make(Name(template)) {
            Err(libc::EEXIST) => {}
            outcome => return outcome,
        }
    }
    Err(libc::EEXIST)
}

pub fn temporary_file(template: *mut c_char, suffix: c_int, flags: c_int) -> Result<c_int> {
    let flags = flags & !libc::O_ACCMODE | O_RDWR | O_CREAT | O_EXCL;
    with_unique_name(template, suffix, |name| open_at(AT_FDCWD, name, flags, 0o600))
}

export! {
    /// The mode is variadic in C, and is passed as a fixed argument would be.
    fn open | open64 | __open_2 | __open64_2(name: Name, flags: c_int, mode: mode_t) -> c_int {
        answer(-1, || open_at(AT_FDCWD, name, flags, mode))
    }

    fn openat | openat64 | __openat_2 | __openat64_2(folder: c_int, name: Name, flags: c_int, mode: mode_t) -> c_int {
        answer(-1, || open_at(folder, name, flags, mode))
    }

    fn creat | creat64(name: Name, mode: mode_t) -> c_int {
        answer(-1, || open_at(AT_FDCWD, name, O_WRONLY | O_CREAT | O_TRUNC, mode))
    }

    fn fopen | fopen64(name: Name, mode: Name) -> *mut FILE {
        answer(null_mut(), || {
            let found = to_open(AT_FDCWD, name, stream_flags(mode))?;
            // SAFETY: the program's arguments, with another path.
            Ok(unsafe { original!(fopen64(found.at().1 => *const c_char, mode => Name) -> *mut FILE) })
        })
    }

    fn freopen | freopen64(name: Name, mode: Name, stream: *mut FILE) -> *mut FILE {
        answer(null_mut(), || {
            let found = to_open(AT_FDCWD, name, stream_flags(mode))?;
            // SAFETY: the program's arguments, with another path.
            Ok(unsafe { original!(freopen64(found.at().1 => *const c_char, mode => Name, stream => *mut FILE) -> *mut FILE) })
        })
    }

    fn mkstemp | mkstemp64(template: *mut c_char) -> c_int {
        answer(-1, || temporary_file(template, 0, 0))
    }

    fn mkostemp | mkostemp64(template: *mut c_char, flags: c_int) -> c_int {
        answer(-1, || temporary_file(template, 0, flags))
    }

    fn mkstemps | mkstemps64(template: *mut c_char, suffix: c_int) -> c_int {
        answer(-1, || temporary_file(template, suffix, 0))
    }

    fn mkostemps | mkostemps64(template: *mut c_char, suffix: c_int, flags: c_int) -> c_int {
        answer(-1, || temporary_file(template, suffix, flags))
    }

    fn mkdtemp(template: *mut c_char) -> *mut c_char {
        answer(null_mut(), || with_unique_name(template, 0, |name| entries::make_folder(AT_FDCWD, name, 0o700)).map(|_| template))
    }

    fn tmpfile | tmpfile64() -> *mut FILE {
        answer(null_mut(), || {
            let mut template = *b"/tmp/tmpfXXXXXX\0";
            let descriptor = temporary_file(template.as_mut_ptr().cast(), 0, 0)?;
            entries::remove_at(AT_FDCWD, Name(template.as_ptr().cast()), 0)?;
            // SAFETY: the descriptor is new, and the stream takes it over.
            Ok(unsafe { libc::fdopen(descriptor, c"w+b".as_ptr()) })
        })
    }
}
