//! Where a path leads in the program's view: the user's files, less those that it removed, with those
//! that it wrote on top. Links are followed here rather than by the kernel, because each step may
//! cross from one of those to the other.

use std::ffi::{c_char, c_int};
use std::os::unix::ffi::OsStrExt;

use libc::{S_IFDIR, S_IFLNK, S_IFREG};
use whyoom_preload::{Guard, REMOVED, WRITTEN};

use crate::path::{Name, Path, below};
use crate::sys::{Result, lstat};

/// The kernel's own limit.
const MOST_LINKS: u32 = 40;

/// The `S_IFMT` bits of a file's mode.
pub type Kind = libc::mode_t;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Links {
    Follow,
    /// A link in the last place is itself the subject.
    Keep,
}

impl Links {
    pub fn from_flags(flags: c_int) -> Self {
        if flags & libc::AT_SYMLINK_NOFOLLOW == 0 { Self::Follow } else { Self::Keep }
    }
}

/// A path in the layered view. Its folder exists, though it may not.
pub struct Place {
    pub guard: &'static Guard,
    /// Absolute, without links: the user's file, and the name that the program knows.
    pub path: Path,
    /// What the scratch layer has here.
    pub written: Option<Kind>,
    /// What the user has here, unless the program has removed it.
    pub original: Option<Kind>,
    /// Whether the folder that holds it is one of the user's.
    pub in_original: bool,
    /// Whether the program has removed something below it.
    pub has_removals: bool,
}

#[allow(clippy::large_enum_variant, reason = "nothing here may allocate")]
pub enum Found {
    Layered(Place),
    /// Devices, `/proc` and the like, which are used for real.
    Real(Path),
    /// The guard has no part in it, so the program's own arguments stand.
    AsGiven(c_int, Name),
}

impl Place {
    pub fn kind(&self) -> Option<Kind> {
        self.written.or(self.original)
    }

    /// The folder that holds this place's mirror of `/`.
    pub fn store(&self) -> &'static [u8] {
        let shared = below(self.path.bytes(), b"/dev/shm").is_some();
        if shared { &self.guard.shared_memory } else { &self.guard.scratch }.as_os_str().as_bytes()
    }

    pub fn written_path(&self) -> Result<Path> {
        Path::join(&[self.store(), b"/", WRITTEN.as_bytes(), self.path.bytes()])
    }

    pub fn removal_path(&self) -> Result<Path> {
        Path::join(&[self.guard.scratch.as_os_str().as_bytes(), b"/", REMOVED.as_bytes(), self.path.bytes()])
    }

    /// Whether it is a folder of the user's in which the program has changed something.
    pub fn is_mixed(&self) -> bool {
        self.original == Some(S_IFDIR) && self.written.map_or(self.has_removals, |kind| kind == S_IFDIR)
    }

    /// The file to read. Of a mixed folder it is the user's, so that its identity does not change.
    pub fn current(&self) -> Result<Path> {
        match (self.written, self.original) {
            (None, None) => Err(libc::ENOENT),
            (Some(_), _) if !self.is_mixed() => self.written_path(),
            _ => Ok(self.path.clone()),
        }
    }

    fn root(guard: &'static Guard) -> Self {
        let folder = Some(S_IFDIR);
        Self {
            guard,
            path: Path::empty(),
            written: folder,
            original: folder,
            in_original: true,
            has_removals: true,
        }
    }

    /// Moves from a folder to the entry that was just pushed on its path.
    fn look(&mut self) -> Result<()> {
        let kind = |path: &Path| match lstat(path.c()) {
            Ok(status) => Ok(Some(status.st_mode & libc::S_IFMT)),
            Err(libc::ENOENT) => Ok(None),
            Err(error) => Err(error),
        };
        self.in_original = self.original == Some(S_IFDIR);
        let removal = if self.in_original && self.has_removals { kind(&self.removal_path()?)? } else { None };
        self.has_removals = removal == Some(S_IFDIR);
        self.written = if self.written.is_some() { kind(&self.written_path()?)? } else { None };
        self.original = if self.in_original && removal != Some(S_IFREG) { kind(&self.path)? } else { None };
        Ok(())
    }
}

impl Found {
    /// The folder and path to give the kernel. A layered place must have been `settle`d.
    pub fn at(&self) -> (c_int, *const c_char) {
        match self {
            Self::Layered(Place { path, .. }) | Self::Real(path) => (libc::AT_FDCWD, path.ptr()),
            Self::AsGiven(folder, name) => (*folder, name.0),
        }
    }

    /// Turns a layered place into the real path that `choose` picks for it.
    pub fn settle(self, choose: impl FnOnce(&Place) -> Result<Path>) -> Result<Self> {
        match self {
            Self::Layered(place) => choose(&place).map(Self::Real),
            other => Ok(other),
        }
    }
}

/// The name that the program knows for a real path, which may lie in the scratch layer.
pub fn visible<'a>(guard: &Guard, real: &'a [u8]) -> Option<&'a [u8]> {
    [&guard.scratch, &guard.shared_memory]
        .into_iter()
        .find_map(|store| below(below(real, store.as_os_str().as_bytes())?.get(1..)?, WRITTEN.as_bytes()))
}

fn is_real(guard: &Guard, path: &[u8]) -> bool {
    let own = [&guard.scratch, &guard.shared_memory, &guard.passthrough]
        .map(|folder| folder.as_os_str().as_bytes());
    let device = path.starts_with(b"/dev/") && below(path, b"/dev/shm").is_none();
    device || [&b"/proc"[..], b"/sys"].iter().chain(&own).any(|folder| below(path, folder).is_some())
}

/// The real file behind a path that is only read.
pub fn to_read(folder: c_int, name: Name, links: Links) -> Result<Found> {
    find(folder, name, links)?.settle(Place::current)
}

/// Finds a path whose name or attributes are about to change.
pub fn to_change(folder: c_int, name: Name, links: Links) -> Result<Found> {
    match crate::settings() {
        Some(guard) if guard.writes => find(folder, name, links),
        _ => Ok(Found::AsGiven(folder, name)),
    }
}

pub fn find(folder: c_int, name: Name, links: Links) -> Result<Found> {
    let as_given = Ok(Found::AsGiven(folder, name));
    let Some(guard) = crate::settings() else { return as_given };
    let whole = match name.bytes() {
        [] => return as_given,
        absolute @ [b'/', ..] => Path::join(&[absolute])?,
        relative => match Path::of_folder(folder) {
            Some(folder) => Path::join(&[folder.bytes(), b"/", relative])?,
            None => return as_given,
        },
    };
    match walk(guard, whole, links) {
        replaced @ Ok(Found::Layered(Place { written: Some(S_IFREG), .. })) => replaced,
        _ if !guard.writes => as_given,
        found => found,
    }
}

/// Where a path such as `/proc/self/cwd/name` or `/dev/fd/3/name` comes out among ordinary files.
fn behind_kernel_link(path: &[u8]) -> Option<Path> {
    let slashes = (1..path.len().saturating_sub(1)).filter(|&at| path[at] == b'/');
    slashes.map(|at| path.split_at(at)).find_map(|(link, rest)| {
        let mut names = link.rsplit(|&byte| byte == b'/');
        (matches!(names.next()?, b"cwd" | b"root") || names.next()? == b"fd").then_some(())?;
        let folder = Path::link_target(Path::join(&[link]).ok()?.c()).ok().filter(Path::names_a_file)?;
        Path::join(&[folder.bytes(), rest]).ok()
    })
}

fn walk(guard: &'static Guard, mut whole: Path, links: Links) -> Result<Found> {
    let mut followed = 0;
    'again: loop {
        let mut place = Place::root(guard);
        let mut rest = visible(guard, whole.bytes()).unwrap_or(whole.bytes());
        while let Some(start) = rest.iter().position(|&byte| byte != b'/') {
            let length = rest[start..].iter().position(|&byte| byte == b'/').unwrap_or(rest.len() - start);
            let component;
            (component, rest) = rest[start..].split_at(length);
            match (place.kind(), component) {
                (None, _) => return Err(libc::ENOENT),
                (Some(S_IFDIR), b".") => continue,
                (Some(S_IFDIR), b"..") => {
                    place.path.pop();
                    whole = Path::join(&[place.path.bytes(), rest])?;
                    continue 'again;
                }
                (Some(S_IFDIR), _) => {}
                _ => return Err(libc::ENOTDIR),
            }
            place.path.push(b"/")?;
            place.path.push(component)?;
            if is_real(guard, place.path.bytes())
                && !rest.split(|&byte| byte == b'/').any(|part| part == b"..")
            {
                place.path.push(rest)?;
                let Some(behind) = behind_kernel_link(place.path.bytes()).filter(|_| followed < MOST_LINKS)
                else {
                    return Ok(Found::Real(place.path));
                };
                (whole, followed) = (behind, followed + 1);
                continue 'again;
            }
            place.look()?;
            if place.kind() == Some(S_IFLNK) && (links == Links::Follow || !rest.is_empty()) {
                followed += 1;
                if followed > MOST_LINKS {
                    return Err(libc::ELOOP);
                }
                let target = Path::link_target(place.current()?.c())?;
                place.path.pop();
                whole = match target.bytes() {
                    absolute @ [b'/', ..] => Path::join(&[absolute, rest])?,
                    relative => Path::join(&[place.path.bytes(), b"/", relative, rest])?,
                };
                continue 'again;
            }
        }
        let wants_folder = !rest.is_empty() && place.kind().is_some_and(|kind| kind != S_IFDIR);
        return if wants_folder { Err(libc::ENOTDIR) } else { Ok(Found::Layered(place)) };
    }
}
