//! The stacks that make NumPy's arrays, Pillow's images and Python's own objects. A sample of the live
//! ones is kept by address, and a census looks up in it what it finds.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint};

use whyoom_cpython::{Gil, allocator};
use whyoom_interpose::{Hook, Library, Original};
use whyoom_knowledge::objects::libraries as known;

use crate::sampling::{self, Countdown};
use crate::{patches, state};

/// Past this many live samples the picture is clear enough.
const MOST_SAMPLES: usize = 100_000;

// NumPy calls these two for every array's data, whether or not `tracemalloc` is on.
static TRACK: Original<unsafe extern "C" fn(c_uint, usize, usize) -> c_int> =
    Original::new(c"PyTraceMalloc_Track");
static UNTRACK: Original<unsafe extern "C" fn(c_uint, usize) -> c_int> =
    Original::new(c"PyTraceMalloc_Untrack");
// Pillow calls these two for the object that owns an image's pixels.
static NEW_OBJECT: Original<unsafe extern "C" fn(usize) -> usize> = Original::new(c"_PyObject_New");
static FREE_OBJECT: Original<unsafe extern "C" fn(usize)> = Original::new(c"PyObject_Free");

thread_local! {
    static ARRAYS: Countdown = const { Countdown::new() };
    static OBJECTS: Countdown = const { Countdown::new() };
}

/// Hooks whichever of NumPy and Pillow have been imported since the last call. It takes the loader's lock, so it
/// must be called without the GIL.
pub fn watch_libraries() {
    let is_wanted = |name: &str, _: &_| known::is_numpy(name) || known::is_pillow(name);
    for library in whyoom_interpose::libraries(is_wanted).iter().filter(|_| state::is_recording()) {
        // SAFETY: these are the functions' types, and each hook calls its original with its own arguments.
        let hooks = unsafe {
            match known::is_numpy(library.name()) {
                true => [UNTRACK.replaced_by(untrack), TRACK.replaced_by(track)],
                false => [FREE_OBJECT.replaced_by(free_image), NEW_OBJECT.replaced_by(new_image)],
            }
        };
        if !is_hooked(library, hooks[0]) {
            patches::redirect(Some(library), hooks);
        }
    }
}

fn is_hooked(library: &Library, hook: Hook) -> bool {
    matches!(library.slots([hook.name()]), [Some(slot)] if slot.value() == hook.replacement())
}

/// Samples Python's own objects. Every one of them then costs a little more, so this waits until a census
/// has found some piling up.
pub fn watch_objects(gil: &mut Gil) {
    allocator::listen::<Objects>(gil);
}

#[cold]
fn remember(address: usize, array_bytes: usize, is_data: bool) {
    state::with(|recorder| {
        if address != 0 && recorder.object_stacks.len() < MOST_SAMPLES {
            let stack = recorder.read_stack();
            if is_data {
                recorder.note_array(stack);
            }
            let tick = recorder.step();
            recorder.temporaries.made(tick, address, array_bytes as u64, stack);
            if recorder.object_stacks.insert(address, stack).is_none() {
                sampling::count(address, 1);
            }
        }
    });
}

#[inline]
fn forget(address: usize) {
    if sampling::may_be_sampled(address) {
        state::with(|recorder| {
            if recorder.object_stacks.remove(&address).is_some() {
                sampling::count(address, -1);
                recorder.temporaries.freed(recorder.step(), address);
            }
        });
    }
}

struct Objects;

impl allocator::Listener for Objects {
    #[inline]
    fn allocated(address: usize, size: usize) {
        if OBJECTS.with(|countdown| countdown.is_due(size)) {
            remember(address, 0, false);
        }
    }

    #[inline]
    fn freeing(address: usize) {
        forget(address);
    }
}

unsafe extern "C" fn track(domain: c_uint, address: usize, size: usize) -> c_int {
    if ARRAYS.with(|countdown| countdown.is_due(size)) {
        remember(address, size, true);
    }
    // SAFETY: the original, with its own arguments.
    unsafe { TRACK.get()(domain, address, size) }
}

unsafe extern "C" fn untrack(domain: c_uint, address: usize) -> c_int {
    forget(address);
    // SAFETY: the original, with its own arguments.
    unsafe { UNTRACK.get()(domain, address) }
}

unsafe extern "C" fn new_image(class: usize) -> usize {
    // SAFETY: the original, with its own arguments.
    let address = unsafe { NEW_OBJECT.get()(class) };
    remember(address, 0, true);
    address
}

unsafe extern "C" fn free_image(address: usize) {
    forget(address);
    // SAFETY: the original, with its own arguments.
    unsafe { FREE_OBJECT.get()(address) }
}
