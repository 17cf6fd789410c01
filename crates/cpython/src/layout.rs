//! Where each version of CPython keeps what its stable API does not give. The offsets are those of
//! 64-bit builds with the GIL.

#![deny(unsafe_code)]

// What every version has in common.
pub const OBJECT_TYPE: usize = 8;
/// The length of a tuple, list, deque, dict, str, bytes or bytearray.
pub const OBJECT_LENGTH: usize = 16;
pub const SET_LENGTH: usize = 24;
pub const INT_DIGITS: usize = 24;
pub const CELL_CONTENT: usize = 16;
pub const FUNCTION_CODE: usize = 48;
pub const FUNCTION_CLOSURE: usize = 72;
pub const TYPE_NAME: usize = 24;
pub const TYPE_BASIC_SIZE: usize = 32;
pub const TYPE_DEALLOC: usize = 48;
pub const TYPE_FLAGS: usize = 168;
pub const TYPE_TRAVERSE: usize = 184;
pub const TYPE_MEMBERS: usize = 240;
pub const TYPE_GETTERS: usize = 248;
pub const TYPE_BASE: usize = 256;
pub const TYPE_DICT: usize = 264;
pub const TYPE_DESCRIPTOR_GET: usize = 272;
pub const TYPE_DICT_OFFSET: usize = 288;
pub const TYPE_IS_COLLECTED: usize = 328;
/// The collector's header, before every container.
pub const GC_HEADER: usize = 16;
/// The distance between the heads of the collector's three lists.
pub const GC_LIST: usize = 24;

// From 3.11 on.
pub const MANAGED_DICT_FLAG: u64 = 1 << 4;
/// From a frame object to the interpreter's frame.
pub const FRAME_OBJECT_FRAME: usize = 24;
/// How far before its frame a generator keeps its state.
pub const GENERATOR_STATE_BEFORE: usize = 5;
/// From 3.12 on, owners from this one up mark entries from C, which have no code of their own.
pub const FIRST_NATIVE_OWNER: u8 = 3;
/// From a thread state to the one that was made next.
pub(crate) const THREAD_NEWER: usize = 0;

/// Python 3.10 has no call that works out whether a thread's frames are traced.
pub(crate) mod tracing_310 {
    /// In a thread state.
    pub const NATIVE_FRAME: usize = 48;
    pub const PROFILER: usize = 56;
    /// In its native frame.
    pub const IS_ON: usize = 0;
}

// NumPy's array and dtype, the same in NumPy 1 and 2.
pub const ARRAY_DATA: usize = 16;
pub const ARRAY_RANK: usize = 24;
pub const ARRAY_SIZES: usize = 32;
pub const ARRAY_BASE: usize = 48;
pub const ARRAY_DTYPE: usize = 56;
pub const ARRAY_FLAGS: usize = 64;
pub const ARRAY_OWNS_DATA: u32 = 4;
pub const ARRAY_CONTIGUOUS: u32 = 1 | 2;
pub const DTYPE_SCALAR: usize = 16;
pub const DTYPE_KIND: usize = 24;

/// What differs between versions. Only [`detect`](crate::detect) gives one, so it is that of the
/// running interpreter.
#[derive(Clone, Copy)]
pub struct Layout {
    pub(crate) minor: u32,
    /// From the collector's youngest list to the one for frozen objects.
    pub(crate) frozen_list: usize,
    /// From a thread state to its newest frame, and the further hop that 3.11 and 3.12 need.
    pub(crate) thread_frame: (usize, Option<usize>),
    pub(crate) thread_tracer: usize,
    pub(crate) frame_previous: usize,
    pub(crate) frame_code: usize,
    pub(crate) frame_instruction: usize,
    pub(crate) frame_owner: usize,
    pub(crate) frame_locals: usize,
    pub(crate) frame_globals: usize,
    /// The bits that 3.14 uses to tag references in frames.
    pub(crate) reference_tag: usize,
    pub(crate) generator_frame: usize,
    /// The last state in which a generator has its variables.
    pub(crate) generator_running: i8,
    pub(crate) code_bytecode: usize,
    pub(crate) code_first_traceable: usize,
    pub(crate) code_file: usize,
    pub(crate) code_name: usize,
    pub(crate) code_flags: usize,
    pub(crate) code_first_line: usize,
    /// The tuples that name a frame's slots, in order.
    pub(crate) code_variables: &'static [usize],
}

impl Layout {
    /// 12 for Python 3.12.
    pub fn minor(&self) -> u32 {
        self.minor
    }

    /// Runs a copy of `work` that was compiled for this version, so that no offset is loaded.
    #[inline(always)]
    pub(crate) fn as_constant<T>(&self, work: impl FnOnce(&Layout) -> T) -> T {
        match self.minor {
            10 => work(&V310),
            11 => work(&V311),
            12 => work(&V312),
            13 => work(&V313),
            14 => work(&V314),
            _ => work(self),
        }
    }
}

const V310: Layout = Layout {
    minor: 10,
    frozen_list: 80,
    thread_frame: (24, None),
    thread_tracer: 64,
    frame_previous: 24,
    frame_code: 32,
    frame_instruction: 96,
    frame_owner: 0,
    frame_locals: 352,
    frame_globals: 48,
    reference_tag: 0,
    generator_frame: 16,
    generator_running: 0,
    code_bytecode: 0,
    code_first_traceable: 0,
    code_file: 104,
    code_name: 112,
    code_flags: 36,
    code_first_line: 40,
    code_variables: &[72, 88, 80],
};
const V311: Layout = Layout {
    minor: 11,
    thread_frame: (56, Some(8)),
    thread_tracer: 72,
    frame_previous: 48,
    frame_instruction: 56,
    frame_owner: 69,
    frame_locals: 72,
    frame_globals: 8,
    generator_frame: 80,
    code_bytecode: 184,
    code_first_traceable: 168,
    code_file: 112,
    code_name: 120,
    code_flags: 48,
    code_first_line: 72,
    code_variables: &[96],
    ..V310
};
const V312: Layout = Layout {
    minor: 12,
    thread_frame: (56, Some(0)),
    frame_previous: 8,
    frame_code: 0,
    frame_owner: 70,
    frame_globals: 24,
    generator_frame: 72,
    code_bytecode: 192,
    code_first_traceable: 176,
    code_first_line: 68,
    ..V311
};
const V313: Layout = Layout {
    minor: 13,
    thread_frame: (72, None),
    thread_tracer: 88,
    code_bytecode: 200,
    code_first_traceable: 184,
    ..V312
};
const V314: Layout = Layout {
    minor: 14,
    frozen_list: 72,
    frame_owner: 74,
    frame_locals: 80,
    reference_tag: 3,
    code_bytecode: 208,
    code_first_traceable: 192,
    ..V313
};
const V315: Layout = Layout { minor: 15, thread_tracer: 112, generator_running: 4, ..V314 };
static KNOWN: [Layout; 6] = [V310, V311, V312, V313, V314, V315];

/// The layout for what `sys.version` says. Pre-releases may differ, and a wrong offset cannot be
/// tried safely, so they have none.
pub(crate) fn of_version(version: &str) -> Option<&'static Layout> {
    let release = version.split(' ').next()?.trim_end_matches('+');
    let minor: u32 = release.strip_prefix("3.")?.split('.').next()?.parse().ok()?;
    let is_usual = size_of::<usize>() == 8
        && !version.contains("free-threading")
        && !release.contains(char::is_alphabetic);
    KNOWN.iter().find(|layout| is_usual && layout.minor == minor)
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_final_releases_with_the_gil_have_a_layout() {
        let minor = |version| super::of_version(version).map(|layout| layout.minor);
        assert_eq!(minor("3.12.1 (main, Jan 1 2026) [GCC 12.2.0]"), Some(12));
        assert_eq!(minor("3.10.13+ (heads/3.10)"), Some(10));
        for unknown in ["3.9.18 (main)", "3.14.0rc1 (main)", "3.14.7 free-threading build", "3.99.0", ""] {
            assert_eq!(minor(unknown), None, "{unknown}");
        }
    }
}
