//! cuDNN. PyTorch allocates whatever workspace cuDNN asks for, and what the real library asks for
//! depends on the card and on unpublished heuristics. The sizes here are models, which
//! `docs/simulated-gpu.md` states. Batch norm, pooling and CTC are given no workspace.

mod convolution;
mod rnn;

use std::ffi::{c_char, c_int};

use crate::abi::{self, Handle, Out, SUCCESS, Status, array, put, put_text};

const BAD_PARAMETER: Status = 2000;
const NOT_SUPPORTED: Status = 3000;

/// The generator states that an RNN with dropout keeps for each device.
const DROPOUT_STATE_BYTES: usize = 1 << 20;

/// The bytes in one value of a `cudnnDataType_t`.
fn element_bytes(data_type: c_int) -> u64 {
    match data_type {
        1 | 10 => 8,
        0 | 4 => 4,
        2 | 9 => 2,
        _ => 1,
    }
}

#[derive(Default)]
struct Tensor {
    data_type: c_int,
    sizes: Vec<c_int>,
    strides: Vec<c_int>,
}

export! {
    fn cudnnGetErrorString(status: Status) -> *const c_char {
        match status {
            SUCCESS => c"CUDNN_STATUS_SUCCESS",
            NOT_SUPPORTED => abi::last_refusal(),
            _ => c"CUDNN_STATUS_BAD_PARAM",
        }
        .as_ptr()
    }

    fn cudnnGetLastErrorString(text: *mut c_char, length: usize) {
        // SAFETY: the caller's buffer has `length` bytes.
        unsafe { put_text(text, length, "") };
    }

    fn cudnnGetStream(_: Handle, stream: Out<Handle>) -> Status {
        put(stream, 0)
    }

    fn cudnnCreateTensorDescriptor(out: Out<Box<Tensor>>) -> Status {
        put(out, Box::default())
    }

    fn cudnnDestroyTensorDescriptor(_: Option<Box<Tensor>>) -> Status {
        SUCCESS
    }

    fn cudnnSetTensorNdDescriptor(tensor: &mut Tensor, data_type: c_int, rank: c_int, sizes: *const c_int, strides: *const c_int) -> Status {
        // SAFETY: the caller passes a size and a stride for each dimension.
        let (sizes, strides) = unsafe { (array(sizes, rank).to_vec(), array(strides, rank).to_vec()) };
        *tensor = Tensor { data_type, sizes, strides };
        SUCCESS
    }

    fn cudnnGetTensorNdDescriptor(
        tensor: &Tensor, room: c_int, data_type: Out<c_int>, rank: Out<c_int>, sizes: *mut c_int, strides: *mut c_int,
    ) -> Status {
        for (from, to) in [(&tensor.sizes, sizes), (&tensor.strides, strides)] {
            // SAFETY: the caller's arrays have room for `room` values.
            unsafe { to.copy_from(from.as_ptr(), from.len().min(room.max(0) as usize)) };
        }
        put(data_type, tensor.data_type);
        put(rank, tensor.sizes.len() as c_int)
    }

    fn cudnnDropoutGetStatesSize(_: Handle, size: Out<usize>) -> Status {
        put(size, DROPOUT_STATE_BYTES)
    }

    fn cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(
        _: Handle, _: c_int, _: c_int, _: Handle, _: Handle, _: Handle, _: Handle, _: Handle, size: Out<usize>,
    ) -> Status {
        put(size, 0)
    }

    fn cudnnGetBatchNormalizationBackwardExWorkspaceSize(
        _: Handle, _: c_int, _: c_int, _: Handle, _: Handle, _: Handle, _: Handle, _: Handle, _: Handle, _: Handle,
        size: Out<usize>,
    ) -> Status {
        put(size, 0)
    }

    fn cudnnGetBatchNormalizationTrainingExReserveSpaceSize(_: Handle, _: c_int, _: c_int, _: Handle, _: Handle, size: Out<usize>) -> Status {
        put(size, 0)
    }

    fn cudnnGetCTCLossWorkspaceSize(_: Handle, _: Handle, _: Handle, _: usize, _: usize, _: usize, _: c_int, _: Handle, size: Out<usize>) -> Status {
        put(size, 0)
    }

    fn cudnnGetCTCLossWorkspaceSize_v8(_: Handle, _: c_int, _: Handle, _: Handle, _: Handle, size: Out<usize>) -> Status {
        put(size, 0)
    }
}

create!(
    cudnnCreate cudnnCreateActivationDescriptor cudnnCreateCTCLossDescriptor cudnnCreateConvolutionDescriptor
    cudnnCreateDropoutDescriptor cudnnCreateFilterDescriptor cudnnCreatePoolingDescriptor
    cudnnCreateSpatialTransformerDescriptor
);
succeed!(
    cudnnDestroy cudnnSetStream cudnnDestroyActivationDescriptor cudnnDestroyCTCLossDescriptor
    cudnnDestroyConvolutionDescriptor cudnnDestroyDropoutDescriptor cudnnDestroyFilterDescriptor
    cudnnDestroyPoolingDescriptor cudnnDestroySpatialTransformerDescriptor cudnnRestoreDropoutDescriptor
    cudnnSetActivationDescriptor cudnnSetCTCLossDescriptorEx cudnnSetCTCLossDescriptor_v9
    cudnnSetConvolutionGroupCount cudnnSetConvolutionMathType cudnnSetConvolutionNdDescriptor
    cudnnSetDropoutDescriptor cudnnSetFilterNdDescriptor cudnnSetPooling2dDescriptor
    cudnnSetSpatialTransformerNdDescriptor
);
compute!(
    cudnnBatchNormalizationBackwardEx cudnnBatchNormalizationForwardInference
    cudnnBatchNormalizationForwardTrainingEx cudnnCTCLoss cudnnCTCLoss_v8 cudnnPoolingForward
    cudnnSpatialTfGridGeneratorBackward cudnnSpatialTfGridGeneratorForward cudnnSpatialTfSamplerBackward
    cudnnSpatialTfSamplerForward
);
// The convolutions of cuDNN 7, which PyTorch uses only under TORCH_CUDNN_V8_API_DISABLED.
unsupported!(NOT_SUPPORTED =>
    cudnnConvolutionBackwardData cudnnConvolutionBackwardFilter cudnnConvolutionBiasActivationForward
    cudnnConvolutionForward cudnnFindConvolutionBackwardDataAlgorithmEx
    cudnnFindConvolutionBackwardFilterAlgorithmEx cudnnFindConvolutionForwardAlgorithmEx
    cudnnGetConvolutionBackwardDataAlgorithm_v7 cudnnGetConvolutionBackwardDataWorkspaceSize
    cudnnGetConvolutionBackwardFilterAlgorithm_v7 cudnnGetConvolutionBackwardFilterWorkspaceSize
    cudnnGetConvolutionForwardAlgorithm_v7 cudnnGetConvolutionForwardWorkspaceSize cudnnGetFilterNdDescriptor
);
