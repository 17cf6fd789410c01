//! Paths on the stack.

use std::ffi::{CStr, c_char, c_int};
use std::io::Write;

use crate::sys::Result;

const CAPACITY: usize = libc::PATH_MAX as usize;

/// A path, always terminated.
#[derive(Clone)]
pub struct Path {
    bytes: [u8; CAPACITY],
    length: usize,
}

impl Path {
    pub fn empty() -> Self {
        Self { bytes: [0; CAPACITY], length: 0 }
    }

    pub fn join(parts: &[&[u8]]) -> Result<Self> {
        let mut path = Self::empty();
        parts.iter().try_for_each(|part| path.push(part))?;
        Ok(path)
    }

    /// What a symbolic link holds.
    pub fn link_target(link: &CStr) -> Result<Self> {
        let mut path = Self::empty();
        let buffer = path.bytes.as_mut_ptr();
        path.length = syscall!(SYS_readlinkat, libc::AT_FDCWD, link.as_ptr(), buffer, CAPACITY - 1)? as usize;
        Ok(path)
    }

    /// The link in `/proc` that stands for a descriptor.
    pub fn of_descriptor(descriptor: c_int) -> Result<Self> {
        let mut path = Self::join(&[b"/proc/self/fd/"])?;
        path.push_number(descriptor)?;
        Ok(path)
    }

    /// Where the folder of an `…at` call really is, if the kernel can say.
    pub fn of_folder(folder: c_int) -> Option<Self> {
        let mut path = Self::empty();
        if folder == libc::AT_FDCWD {
            path.length = syscall!(SYS_getcwd, path.bytes.as_mut_ptr(), CAPACITY).ok()? as usize - 1;
        } else {
            path = Self::link_target(Self::of_descriptor(folder).ok()?.c()).ok()?;
        }
        path.names_a_file().then_some(path)
    }

    /// Whether this target of a link in `/proc` is a path, rather than a pipe or a deleted file.
    pub fn names_a_file(&self) -> bool {
        self.bytes().starts_with(b"/") && !self.bytes().ends_with(b" (deleted)")
    }

    pub fn push(&mut self, part: &[u8]) -> Result<()> {
        let end = self.length + part.len();
        if end >= CAPACITY {
            return Err(libc::ENAMETOOLONG);
        }
        self.bytes[self.length..end].copy_from_slice(part);
        self.truncate(end);
        Ok(())
    }

    pub fn push_number(&mut self, number: c_int) -> Result<()> {
        let mut digits = std::io::Cursor::new([0; 12]);
        let _ = write!(digits, "{number}");
        self.push(&digits.get_ref()[..digits.position() as usize])
    }

    pub fn truncate(&mut self, length: usize) {
        self.length = length;
        self.bytes[length] = 0;
    }

    /// Drops the last component.
    pub fn pop(&mut self) {
        self.truncate(self.bytes().iter().rposition(|&byte| byte == b'/').unwrap_or(0));
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.length]
    }

    /// The root is kept as the empty path, so that every component is pushed with its slash.
    pub fn c(&self) -> &CStr {
        if self.length == 0 { c"/" } else { CStr::from_bytes_until_nul(&self.bytes).unwrap_or_default() }
    }

    pub fn ptr(&self) -> *const c_char {
        self.c().as_ptr()
    }
}

/// What follows `folder` in `path`, if `path` is that folder or lies in it.
pub fn below<'a>(path: &'a [u8], folder: &[u8]) -> Option<&'a [u8]> {
    path.strip_prefix(folder).filter(|rest| rest.is_empty() || rest[0] == b'/')
}

/// A path as the program gave it. Null is allowed, and left for the kernel to refuse.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Name(pub *const c_char);

impl Name {
    pub fn bytes<'a>(self) -> &'a [u8] {
        // SAFETY: a `Name` is an argument of a C function, or one of this library's `Path`s that
        // outlives it, and so is terminated.
        if self.0.is_null() { b"" } else { unsafe { CStr::from_ptr(self.0) }.to_bytes() }
    }
}
