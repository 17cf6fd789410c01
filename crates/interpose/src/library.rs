//! The libraries that are loaded, their symbols and their slots.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_int, c_void};
use std::ops::Range;
use std::sync::{RwLock, RwLockWriteGuard};
use std::time::Duration;

use libc::{Elf64_Phdr, Elf64_Sym, PT_DYNAMIC, PT_GNU_RELRO, PT_LOAD, dl_phdr_info};

use crate::architecture::RELOCATIONS;
use crate::slot::{Slot, page_of};

const DT_PLTRELSZ: usize = 2;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_RELA: usize = 7;
const DT_RELASZ: usize = 8;
const DT_JMPREL: usize = 23;
const DT_RELACOUNT: usize = 0x6fff_fff9;

/// Of a millisecond each. A listing takes less than one, unless its thread is preempted.
const LISTING_WAITS: u32 = 500;

/// Listings share it, since one of them may be inside a callback of the program's that the others wait for.
static LISTING: RwLock<()> = RwLock::new(());

/// `Elf64_Rela`.
#[repr(C)]
struct Relocation {
    offset: u64,
    info: u64,
    _addend: i64,
}

/// A library that stays loaded for good, so that its slots stay valid.
pub struct Library {
    mapping: Mapping,
    handle: usize,
}

struct Mapping {
    path: CString,
    range: Range<usize>,
    base: usize,
    dynamic: usize,
    read_only: Range<usize>,
}

impl Mapping {
    fn name(&self) -> &str {
        self.path.to_str().unwrap_or_default().rsplit('/').next().unwrap_or_default()
    }
}

/// The loaded libraries that `wanted` accepts, given a file name and addresses. The program itself
/// comes first, with an empty name.
pub fn libraries(wanted: impl Fn(&str, &Range<usize>) -> bool) -> Vec<Library> {
    let pin = |mapping: Mapping| {
        let path = if mapping.path.is_empty() { std::ptr::null() } else { mapping.path.as_ptr() };
        // SAFETY: with `RTLD_NOLOAD` nothing is loaded and no constructor runs.
        let handle = unsafe { libc::dlopen(path, libc::RTLD_LAZY | libc::RTLD_NOLOAD) } as usize;
        (handle != 0).then_some(Library { mapping, handle })
    };
    mappings().into_iter().filter(|mapping| wanted(mapping.name(), &mapping.range)).filter_map(pin).collect()
}

/// Waits until no thread is listing libraries, and keeps them from it. glibc does not free the lock on its list in a forked
/// child, which would then hang at its next import. The wait is limited, since that list's holder may be waiting for the caller.
pub fn pause_listing() -> Option<RwLockWriteGuard<'static, ()>> {
    (0..LISTING_WAITS)
        .find_map(|_| LISTING.try_write().inspect_err(|_| std::thread::sleep(Duration::from_millis(1))).ok())
}

fn mappings() -> Vec<Mapping> {
    unsafe extern "C" fn add(info: *mut dl_phdr_info, _: usize, found: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description, and `found` is the vector below.
        let (info, found) = unsafe { (&*info, &mut *found.cast::<Vec<Mapping>>()) };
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
            found.push(Mapping {
                path: path.into(),
                range: first.start..last.end,
                base,
                dynamic: dynamic.start,
                read_only: page_of(relro.start)..page_of(relro.end),
            });
        }
        0
    }
    let (_listing, mut found) = (LISTING.read(), Vec::new());
    // SAFETY: the callback matches the pointer that it is given.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut found).cast()) };
    found
}

fn look_up(handle: usize, name: &CStr) -> Option<usize> {
    // SAFETY: `name` is a C string, and the handle is the loader's.
    Some(unsafe { libc::dlsym(handle as *mut c_void, name.as_ptr()) } as usize).filter(|&found| found != 0)
}

/// A program that is not position-independent, such as Debian's Python, has a stub for each library function
/// whose address it takes. The stub jumps through the program's slot, and is that function's address everywhere.
pub fn stub(name: &CStr) -> Option<usize> {
    let address = look_up(libc::RTLD_DEFAULT as usize, name)?;
    let program = libraries(|name, range| name.is_empty() && range.contains(&address)).pop()?;
    matches!(program.slots([name]), [Some(slot)] if !slot.defined_here).then_some(address)
}

impl Library {
    /// Its file's name, without the folder.
    pub fn name(&self) -> &str {
        self.mapping.name()
    }

    /// The addresses at which it is mapped.
    pub fn range(&self) -> Range<usize> {
        self.mapping.range.clone()
    }

    /// The function that this library's calls to `name` reach: a preloaded one, or its own or a
    /// dependency's. The slot itself may not be bound yet.
    pub fn resolve(&self, name: &CStr) -> Option<usize> {
        if stub(name).is_none() {
            return look_up(libc::RTLD_DEFAULT as usize, name).or_else(|| look_up(self.handle, name));
        }
        let own = |library: &Library| look_up(library.handle, name).filter(|it| library.range().contains(it));
        libraries(|name, _| !name.is_empty()).iter().find_map(own)
    }

    /// The value of one entry of the dynamic section.
    fn entry(&self, tag: usize) -> Option<usize> {
        // SAFETY: the dynamic section is a mapped array of pairs, which ends with tag 0.
        let entries = (0..).map(|index| unsafe { *(self.mapping.dynamic as *const [usize; 2]).add(index) });
        entries.take_while(|entry| entry[0] != 0).find(|entry| entry[0] == tag).map(|entry| entry[1])
    }

    /// An entry that is an address. glibc relocates these in place; other loaders, and the vDSO, do not.
    fn address(&self, tag: usize) -> Option<usize> {
        self.entry(tag).map(|value| if value < self.mapping.base { value + self.mapping.base } else { value })
    }

    fn relocations(&self, table: usize, size: usize) -> &[Relocation] {
        let (Some(start), Some(size)) = (self.address(table), self.entry(size)) else { return &[] };
        // SAFETY: the loader has mapped this table, and the library stays loaded.
        unsafe { std::slice::from_raw_parts(start as *const Relocation, size / size_of::<Relocation>()) }
    }

    /// A word of this library's own data, such as an entry in a table of virtual functions.
    ///
    /// # Safety
    /// If `address` is inside this library, it must be that of an aligned word which holds a function's.
    pub unsafe fn slot_at(&self, address: usize) -> Option<Slot> {
        let read_only = self.mapping.read_only.contains(&address);
        self.mapping.range.contains(&address).then_some(Slot { address, read_only, defined_here: true })
    }

    /// The slot through which this library calls each of `names`.
    pub fn slots<const N: usize>(&self, names: [&CStr; N]) -> [Option<Slot>; N] {
        let mut found = [const { None }; N];
        let (Some(kinds), Some(strings), Some(symbols)) =
            (RELOCATIONS, self.address(DT_STRTAB), self.address(DT_SYMTAB))
        else {
            return found;
        };
        let calls = self.relocations(DT_JMPREL, DT_PLTRELSZ).iter();
        // This table opens with a great many entries that name no symbol.
        let data = self.relocations(DT_RELA, DT_RELASZ).iter().skip(self.entry(DT_RELACOUNT).unwrap_or(0));
        let calls = calls.filter(|relocation| relocation.info as u32 == kinds.jump_slot);
        for relocation in calls.chain(data.filter(|relocation| relocation.info as u32 == kinds.address)) {
            // SAFETY: a relocation's symbol is in the symbol table, and its name in the strings.
            let (symbol, name) = unsafe {
                let symbol = &*(symbols as *const Elf64_Sym).add((relocation.info >> 32) as usize);
                (symbol, CStr::from_ptr((strings + symbol.st_name as usize) as *const _))
            };
            let Some(index) = names.iter().position(|wanted| *wanted == name) else { continue };
            let address = self.mapping.base + relocation.offset as usize;
            let read_only = self.mapping.read_only.contains(&address);
            found[index].get_or_insert(Slot { address, read_only, defined_here: symbol.st_shndx != 0 });
            if found.iter().all(Option::is_some) {
                break;
            }
        }
        found
    }
}
