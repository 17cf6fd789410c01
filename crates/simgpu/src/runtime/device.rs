//! Choosing a device, and what each says about itself.

use std::ffi::{c_char, c_int};

use whyoom_preload::Simulator;

use super::{DRIVER_VERSION, call};
use crate::abi::{Out, SUCCESS, Status, put, put_text};
use crate::machine::Card;

/// An attribute, by the number that `cudaDeviceAttr` and `CUdevice_attribute` share. Features that
/// are not listed are reported as absent.
pub fn attribute(settings: &Simulator, card: Card, attribute: c_int) -> c_int {
    const KIB: c_int = 1024;
    let (threads, blocks, shared_memory, reserved) = match settings.capability {
        (7, 5) => (1024, 16, 64 * KIB, 0),
        (7, _) => (2048, 32, 96 * KIB, 0),
        (8, 0) => (2048, 32, 164 * KIB, KIB),
        (9 | 10, _) => (2048, 32, 228 * KIB, KIB),
        _ => (1536, 16, 100 * KIB, KIB),
    };
    match attribute {
        1..=3 => 1024,                           // threads in a block, and along its x and y
        4 => 64,                                 // along its z
        5 | 11 => c_int::MAX,                    // blocks along a grid's x; pitch
        6 | 7 => 65535,                          // along its y and z
        8 => 48 * KIB,                           // shared memory of a block
        9 | 12 | 82 => 64 * KIB,                 // constant memory; registers
        10 => 32,                                // warp size
        13 | 36 => 1_500_000,                    // clock rates, in kHz
        14 => 512,                               // texture alignment
        16 => settings.multiprocessors as c_int, // multiprocessors
        19 | 31 | 41 | 78 | 95 | 99 | 102 => 1,  // features that every card has
        33 => card.bus(),                        // PCI bus
        37 => 384,                               // memory bus width
        38 => 40 * KIB * KIB,                    // L2 cache
        39 => threads,                           // threads of a multiprocessor
        75 => settings.capability.0 as c_int,
        76 => settings.capability.1 as c_int,
        81 => shared_memory,            // shared memory of a multiprocessor
        97 => shared_memory - reserved, // the most that a block can ask for
        106 => blocks,                  // blocks of a multiprocessor
        111 => reserved,
        120 => c_int::from(settings.capability.0 >= 9), // cluster launch
        _ => 0,
    }
}

/// The fields of `cudaDeviceProp` that repeat an attribute: the attribute, and the field's offset in
/// the headers of CUDA 12 and of CUDA 13. A field of type `size_t` is set through its low half.
#[rustfmt::skip]
const PROPERTIES: [(c_int, [usize; 2]); 29] = [
    (8, [296, 296]), (12, [304, 304]), (10, [308, 308]), (11, [312, 312]), (1, [320, 320]),
    (2, [324, 324]), (3, [328, 328]), (4, [332, 332]), (5, [336, 336]), (6, [340, 340]),
    (7, [344, 344]), (9, [352, 352]), (75, [360, 360]), (76, [364, 364]), (14, [368, 368]),
    (16, [388, 384]), (19, [400, 392]), (31, [576, 560]), (33, [584, 568]), (41, [604, 588]),
    (37, [612, 592]), (38, [616, 596]), (39, [624, 604]), (78, [628, 608]), (81, [640, 624]),
    (82, [648, 632]), (95, [688, 668]), (97, [696, 672]), (106, [712, 688]),
];
const UUID_OFFSET: usize = 256;
const MEMORY_OFFSET: usize = 288;

fn properties<const SIZE: usize>(out: Out<[u8; SIZE]>, device: c_int, layout: usize) -> Status {
    call(|machine| {
        let (settings, card) = (machine.settings, machine.card(device)?);
        let mut bytes = [0; SIZE];
        let mut set = |offset: usize, value: &[u8]| bytes[offset..][..value.len()].copy_from_slice(value);
        set(0, &settings.name.as_bytes()[..settings.name.len().min(UUID_OFFSET - 1)]);
        set(UUID_OFFSET, &card.uuid());
        set(MEMORY_OFFSET, &settings.memory.to_le_bytes());
        for (number, offsets) in PROPERTIES {
            set(offsets[layout], &attribute(settings, card, number).to_le_bytes());
        }
        Ok(put(out, bytes))
    })
}

export! {
    /// CUDA 12's name.
    fn cudaGetDeviceProperties_v2(out: Out<[u8; 1032]>, device: c_int) -> Status {
        properties(out, device, 0)
    }

    /// CUDA 13's name.
    fn cudaGetDeviceProperties(out: Out<[u8; 1008]>, device: c_int) -> Status {
        properties(out, device, 1)
    }

    fn cudaDeviceGetAttribute(value: Out<c_int>, number: c_int, device: c_int) -> Status {
        call(|machine| Ok(put(value, attribute(machine.settings, machine.card(device)?, number))))
    }

    fn cudaDriverGetVersion(version: Out<c_int>) -> Status {
        put(version, DRIVER_VERSION)
    }

    fn cudaGetDeviceCount(count: Out<c_int>) -> Status {
        call(|machine| Ok(put(count, machine.count())))
    }

    fn cudaGetDevice(device: Out<c_int>) -> Status {
        call(|machine| Ok(put(device, machine.current())))
    }

    fn cudaSetDevice(device: c_int) -> Status {
        call(|machine| machine.select(device).map(|_| SUCCESS))
    }

    fn cudaDeviceSynchronize() -> Status {
        call(|_| Ok(SUCCESS))
    }

    fn cudaDeviceCanAccessPeer(can: Out<c_int>, device: c_int, peer: c_int) -> Status {
        put(can, c_int::from(device != peer))
    }

    fn cudaDeviceGetStreamPriorityRange(least: Out<c_int>, greatest: Out<c_int>) -> Status {
        put(least, 0);
        put(greatest, -5)
    }

    fn cudaDeviceGetPCIBusId(text: *mut c_char, length: c_int, device: c_int) -> Status {
        // SAFETY: the caller's buffer has `length` bytes.
        call(|machine| Ok(unsafe { put_text(text, length.max(0) as usize, &machine.card(device)?.bus_text()) }))
    }
}

succeed!(cudaDeviceEnablePeerAccess cudaDeviceDisablePeerAccess cudaDeviceSetCacheConfig cudaSetDeviceFlags);
