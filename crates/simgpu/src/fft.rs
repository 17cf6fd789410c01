//! cuFFT. A long transform's workspace is modelled as one complex copy of the whole batch.

use std::ffi::c_int;

use crate::abi::{Out, Status, array, put};

/// Shorter ones are done within a multiprocessor.
const LONGEST_IN_PLACE: i64 = 16_384;

export! {
    fn cufftCreate(plan: Out<c_int>) -> Status {
        put(plan, 1)
    }

    fn cufftXtMakePlanMany(
        _: c_int, rank: c_int, lengths: *const i64,
        _: usize, _: i64, _: i64, _: c_int,
        _: usize, _: i64, _: i64, _: c_int,
        batch: i64, workspace: Out<i64>, precision: c_int,
    ) -> Status {
        let complex_bytes = match precision {
            1 | 5 => 16, // CUDA_R_64F, CUDA_C_64F
            0 | 4 => 8,  // CUDA_R_32F, CUDA_C_32F
            _ => 4,
        };
        // SAFETY: the caller passes a length for each dimension.
        let lengths = unsafe { array(lengths, rank) };
        if lengths.iter().all(|&length| length <= LONGEST_IN_PLACE) {
            return put(workspace, 0);
        }
        put(workspace, lengths.iter().fold(batch.saturating_mul(complex_bytes), |size, &n| size.saturating_mul(n)))
    }
}

succeed!(cufftDestroy cufftSetAutoAllocation cufftSetStream cufftSetWorkArea);
compute!(cufftXtExec);
