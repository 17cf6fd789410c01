//! Listing folders. One that the program has changed is listed from memory; any other is left to
//! the C library.

use std::collections::HashSet;
use std::ffi::{CStr, c_int};
use std::mem::offset_of;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};

use libc::{AT_FDCWD, DIR, dirent64};

use crate::layer::{self, Found, Links, Place};
use crate::open::open_at;
use crate::path::{Name, Path};
use crate::sys::{self, Descriptor, Result, answer};

/// How many changed folders may be open at once: the usual limit on descriptors.
const MOST_OPEN: usize = 1024;

pub struct Entry {
    pub name: Vec<u8>,
    inode: u64,
    kind: u8,
}

struct Listing {
    left: std::vec::IntoIter<Entry>,
    current: dirent64,
}

struct Slot {
    stream: AtomicPtr<DIR>,
    listing: AtomicPtr<Listing>,
}

/// Not behind a lock, which a fork could leave held.
static SLOTS: [Slot; MOST_OPEN] =
    [const { Slot { stream: AtomicPtr::new(null_mut()), listing: AtomicPtr::new(null_mut()) } }; MOST_OPEN];
static SLOTS_USED: AtomicUsize = AtomicUsize::new(0);

fn read_folder(path: &Path) -> Result<Vec<Entry>> {
    let folder = Descriptor::open(path.c(), libc::O_RDONLY | libc::O_DIRECTORY, 0)?;
    let (mut entries, mut buffer) = (Vec::new(), vec![0_u8; 32 << 10]);
    while let length @ 1.. = syscall!(SYS_getdents64, folder.0, buffer.as_mut_ptr(), buffer.len())? {
        let mut rest = &buffer[..length as usize];
        while let (Some(inode), Some(&[low, high, kind])) = (rest.first_chunk(), rest.get(16..19)) {
            let name = CStr::from_bytes_until_nul(&rest[offset_of!(dirent64, d_name)..])
                .unwrap_or_default()
                .to_bytes();
            if name != b"." && name != b".." {
                entries.push(Entry { name: name.to_vec(), inode: u64::from_ne_bytes(*inode), kind });
            }
            rest = &rest[usize::from(u16::from_ne_bytes([low, high]))..];
        }
    }
    Ok(entries)
}

/// What the program sees in a folder, without `.` and `..`.
pub fn entries(place: &Place) -> Result<Vec<Entry>> {
    let written = if place.written.is_some() { read_folder(&place.written_path()?)? } else { Vec::new() };
    if place.original != Some(libc::S_IFDIR) {
        return Ok(written);
    }
    let mut hidden: HashSet<_> = written.iter().map(|entry| entry.name.clone()).collect();
    if place.has_removals {
        let removals = place.removal_path()?;
        for Entry { name, .. } in read_folder(&removals)? {
            let marker = sys::lstat(Path::join(&[removals.bytes(), b"/", &name])?.c())?;
            if marker.st_mode & libc::S_IFMT == libc::S_IFREG {
                hidden.insert(name);
            }
        }
    }
    let mut entries = read_folder(&place.path)?;
    entries.retain(|entry| !hidden.contains(&entry.name));
    entries.extend(written);
    Ok(entries)
}

fn slot(stream: *mut DIR) -> Option<&'static Slot> {
    SLOTS[..SLOTS_USED.load(Ordering::Acquire)]
        .iter()
        .find(|slot| slot.stream.load(Ordering::Acquire) == stream)
}

/// Takes the listing of `stream`'s folder, if the program has changed that.
fn remember(stream: *mut DIR, folder: c_int) -> Result<()> {
    let Ok(Found::Layered(place)) = layer::find(folder, Name(c".".as_ptr()), Links::Follow) else {
        return Ok(());
    };
    if !place.is_mixed() {
        return Ok(());
    }
    let dots = [&b"."[..], b".."].map(|name| Entry { name: name.to_vec(), inode: 1, kind: libc::DT_DIR });
    let left = dots.into_iter().chain(entries(&place)?).collect::<Vec<_>>().into_iter();
    let claim = |slot: &Slot| {
        slot.stream.compare_exchange(null_mut(), stream, Ordering::AcqRel, Ordering::Relaxed).is_ok()
    };
    let index = SLOTS.iter().position(claim).ok_or(libc::EMFILE)?;
    let current =
        dirent64 { d_ino: 0, d_off: 0, d_reclen: size_of::<dirent64>() as u16, d_type: 0, d_name: [0; 256] };
    SLOTS[index].listing.store(Box::into_raw(Box::new(Listing { left, current })), Ordering::Release);
    SLOTS_USED.fetch_max(index + 1, Ordering::AcqRel);
    Ok(())
}

fn forget(stream: *mut DIR) {
    if let Some(slot) = slot(stream).filter(|_| !stream.is_null()) {
        // SAFETY: `remember` boxed it, and only the thread that uses the stream gets here.
        drop(unsafe { Box::from_raw(slot.listing.swap(null_mut(), Ordering::AcqRel)) });
        slot.stream.store(null_mut(), Ordering::Release);
    }
}

fn open_stream(folder: c_int) -> Result<*mut DIR> {
    // SAFETY: the C library checks the descriptor.
    let stream = unsafe { original!(fdopendir(folder => c_int) -> *mut DIR) };
    if stream.is_null() {
        return Err(sys::errno());
    }
    // Failing here would close the caller's descriptor. The user's own entries are the next best thing.
    let _ = remember(stream, folder);
    Ok(stream)
}

export! {
    fn opendir(name: Name) -> *mut DIR {
        answer(null_mut(), || {
            let flags = libc::O_RDONLY | libc::O_DIRECTORY | libc::O_NONBLOCK | libc::O_CLOEXEC;
            let folder = open_at(AT_FDCWD, name, flags, 0)?;
            open_stream(folder).inspect_err(|_| drop(Descriptor(folder)))
        })
    }

    fn fdopendir(folder: c_int) -> *mut DIR {
        answer(null_mut(), || open_stream(folder))
    }

    fn readdir | readdir64(stream: *mut DIR) -> *mut dirent64 {
        // SAFETY: only one thread reads a stream at a time, and its listing lives until it is closed.
        let Some(listing) = slot(stream).and_then(|slot| unsafe { slot.listing.load(Ordering::Acquire).as_mut() }) else {
            // SAFETY: the program's argument.
            return unsafe { original!(readdir64(stream => *mut DIR) -> *mut dirent64) };
        };
        let Some(entry) = listing.left.next() else { return null_mut() };
        let current = &mut listing.current;
        (current.d_ino, current.d_type, current.d_off) = (entry.inode, entry.kind, current.d_off + 1);
        for (to, &from) in current.d_name.iter_mut().zip(entry.name.iter().chain(&[0])) {
            *to = from as _;
        }
        current
    }

    fn rewinddir(stream: *mut DIR) -> () {
        forget(stream);
        // SAFETY: the program's open stream.
        let folder = unsafe {
            original!(rewinddir(stream => *mut DIR) -> ());
            libc::dirfd(stream)
        };
        let _ = remember(stream, folder);
    }

    fn closedir(stream: *mut DIR) -> c_int {
        forget(stream);
        // SAFETY: the program's argument.
        unsafe { original!(closedir(stream => *mut DIR) -> c_int) }
    }
}
