//! Redirects a loaded library's calls to an imported function, by rewriting its global offset table.

use std::ffi::{CStr, CString, c_int, c_void};
use std::ops::Range;

use libc::{Elf64_Phdr, Elf64_Sym, PT_DYNAMIC, PT_GNU_RELRO, PT_LOAD, dl_phdr_info};

#[cfg(target_arch = "aarch64")]
const SLOT_KINDS: [u64; 2] = [1026, 1025];
/// A call through the procedure linkage table, and a plain address (`-fno-plt` calls through these).
#[cfg(not(target_arch = "aarch64"))]
const SLOT_KINDS: [u64; 2] = [7, 6];

#[derive(Clone)]
pub struct Library {
    pub path: CString,
    pub range: Range<usize>,
    base: usize,
    dynamic: usize,
    read_only: Range<usize>,
}

/// One entry of a library's table.
pub struct Slot {
    address: usize,
    read_only: bool,
    /// Whether the library defines the function itself.
    pub defined_here: bool,
}

/// A slot that was changed, and can be put back.
pub struct Patch {
    slot: Slot,
    before: usize,
}

pub fn libraries() -> Vec<Library> {
    unsafe extern "C" fn add(info: *mut dl_phdr_info, _: usize, found: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description, and `found` is the vector below.
        let (info, found) = unsafe { (&*info, &mut *found.cast::<Vec<Library>>()) };
        // SAFETY: the description has this many headers, and its name is a C string.
        let (headers, path): (&[Elf64_Phdr], _) = unsafe {
            (
                std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()),
                CStr::from_ptr(info.dlpi_name),
            )
        };
        let base = info.dlpi_addr as usize;
        let spans = |kind| {
            let of_kind = headers.iter().filter(move |header| header.p_type == kind);
            of_kind.map(|header| {
                base + header.p_vaddr as usize..base + (header.p_vaddr + header.p_memsz) as usize
            })
        };
        if let (Some(dynamic), Some(first), Some(last)) =
            (spans(PT_DYNAMIC).next(), spans(PT_LOAD).next(), spans(PT_LOAD).next_back())
        {
            // The loader protects whole pages only, rounding both ends down.
            let relro = spans(PT_GNU_RELRO).next().unwrap_or(0..0);
            let read_only = page_of(relro.start)..page_of(relro.end);
            found.push(Library {
                path: path.into(),
                range: first.start..last.end,
                base,
                dynamic: dynamic.start,
                read_only,
            });
        }
        0
    }
    let mut found = Vec::new();
    // SAFETY: the callback matches the pointer that it is given.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut found).cast()) };
    found
}

pub fn page_size() -> usize {
    // SAFETY: it has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

fn page_of(address: usize) -> usize {
    address & !(page_size() - 1)
}

impl Library {
    pub fn name(&self) -> &str {
        self.path.to_str().unwrap_or_default().rsplit('/').next().unwrap_or_default()
    }

    /// Keeps the library loaded for good, so that its slots stay valid.
    fn pin(&self) -> *mut c_void {
        let path = if self.path.is_empty() { std::ptr::null() } else { self.path.as_ptr() };
        // SAFETY: with `RTLD_NOLOAD` nothing is loaded and no constructor runs.
        unsafe { libc::dlopen(path, libc::RTLD_LAZY | libc::RTLD_NOLOAD) }
    }

    pub fn pinned(self) -> Option<Self> {
        (!self.pin().is_null()).then_some(self)
    }

    /// The function that this library's calls to `name` reach: a preloaded one, or its own or a
    /// dependency's. The slot itself may not be bound yet.
    pub fn resolve(&self, name: &CStr) -> Option<usize> {
        // SAFETY: `name` is a C string, and the handles are the loader's.
        let look_up =
            |handle| Some(unsafe { libc::dlsym(handle, name.as_ptr()) } as usize).filter(|&found| found != 0);
        look_up(libc::RTLD_DEFAULT).or_else(|| look_up(self.pin()))
    }

    /// The value of one entry of the dynamic section.
    fn entry(&self, tag: usize) -> Option<usize> {
        // SAFETY: the dynamic section is a mapped array of pairs, which ends with tag 0.
        let entries = (0..).map(|index| unsafe { *(self.dynamic as *const [usize; 2]).add(index) });
        entries.take_while(|entry| entry[0] != 0).find(|entry| entry[0] == tag).map(|entry| entry[1])
    }

    /// The slot through which this library calls each of `names`.
    pub fn slots<const N: usize>(&self, names: [&CStr; N]) -> [Option<Slot>; N] {
        const DT_STRTAB: usize = 5;
        const DT_SYMTAB: usize = 6;
        const DT_RELACOUNT: usize = 0x6fff_fff9;
        /// The tags of the two relocation tables and of their sizes, in the order of `SLOT_KINDS`.
        const TABLES: [(usize, usize); 2] = [(23, 2), (7, 8)];

        let mut found = [const { None }; N];
        // glibc relocates these addresses in place; other loaders, and the vDSO, do not.
        let address =
            |tag| self.entry(tag).map(|value| if value < self.base { value + self.base } else { value });
        let (Some(strings), Some(symbols)) = (address(DT_STRTAB), address(DT_SYMTAB)) else { return found };
        for ((table, size), kind) in TABLES.into_iter().zip(SLOT_KINDS) {
            let (Some(start), Some(size)) = (address(table), self.entry(size)) else { continue };
            // SAFETY: the loader has mapped this table of `Elf64_Rela` entries.
            let relocations = unsafe { std::slice::from_raw_parts(start as *const [u64; 3], size / 24) };
            // The second table opens with a great many entries that name no symbol.
            let unnamed = if kind == SLOT_KINDS[1] { self.entry(DT_RELACOUNT).unwrap_or(0) } else { 0 };
            for &[offset, info, _] in relocations.iter().skip(unnamed).filter(|r| r[1] & 0xffff_ffff == kind)
            {
                if found.iter().all(Option::is_some) {
                    return found;
                }
                // SAFETY: a relocation's symbol is in the symbol table, and its name in the strings.
                let (symbol, name) = unsafe {
                    let symbol = &*(symbols as *const Elf64_Sym).add((info >> 32) as usize);
                    (symbol, CStr::from_ptr((strings + symbol.st_name as usize) as *const _))
                };
                if let Some(index) = names.iter().position(|wanted| *wanted == name) {
                    let address = self.base + offset as usize;
                    let (read_only, defined_here) = (self.read_only.contains(&address), symbol.st_shndx != 0);
                    found[index].get_or_insert(Slot { address, read_only, defined_here });
                }
            }
        }
        found
    }
}

impl Slot {
    pub fn value(&self) -> usize {
        // SAFETY: the slot is an aligned word of a loaded library.
        unsafe { (self.address as *const usize).read_volatile() }
    }

    /// # Safety
    /// `function` must behave as the one it replaces, for as long as the process lives.
    pub unsafe fn patch(self, function: usize) -> Option<Patch> {
        let before = self.value();
        self.write(function).then_some(Patch { slot: self, before })
    }

    fn write(&self, value: usize) -> bool {
        let page = page_of(self.address) as *mut c_void;
        // SAFETY: the page is the library's own data, and gets back the protection that it had. An
        // aligned word is written whole, so another thread calls either function, never half of one.
        unsafe {
            if self.read_only && libc::mprotect(page, page_size(), libc::PROT_READ | libc::PROT_WRITE) != 0 {
                return false;
            }
            (self.address as *mut usize).write_volatile(value);
            if self.read_only {
                libc::mprotect(page, page_size(), libc::PROT_READ);
            }
        }
        true
    }
}

impl Patch {
    /// A word of writable data that holds a function, such as a slot of a Python type.
    ///
    /// # Safety
    /// As for [`Slot::patch`], and `address` must stay valid.
    pub unsafe fn of_word(address: usize, function: usize) -> Option<Patch> {
        // SAFETY: the caller's promise.
        unsafe { Slot { address, read_only: false, defined_here: true }.patch(function) }
    }

    pub fn undo(self) {
        self.slot.write(self.before);
    }
}
