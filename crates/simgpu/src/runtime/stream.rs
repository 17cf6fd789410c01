//! Streams, events and graph capture. All work is finished the moment that it is queued.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::abi::{Handle, Out, SUCCESS, Status, new_handle, put};

/// The time between any two events. Programs divide by it.
const ELAPSED_MILLISECONDS: f32 = 1.0;

/// The graph being captured, or zero. Every stream but the default one is taken to have joined the
/// capture, so that PyTorch allocates from the graph's private pool.
static CAPTURE: AtomicUsize = AtomicUsize::new(0);

fn capture_info(stream: Handle, status: Out<c_int>, id: Out<usize>, graph: Out<Handle>) -> Status {
    let capture = if stream == 0 { 0 } else { CAPTURE.load(Ordering::Relaxed) };
    put(id, capture);
    put(graph, capture);
    put(status, c_int::from(capture != 0))
}

export! {
    fn cudaStreamGetPriority(_: Handle, priority: Out<c_int>) -> Status {
        put(priority, 0)
    }

    fn cudaEventElapsedTime(milliseconds: Out<f32>) -> Status {
        put(milliseconds, ELAPSED_MILLISECONDS)
    }

    fn cudaEventElapsedTime_v2(milliseconds: Out<f32>) -> Status {
        put(milliseconds, ELAPSED_MILLISECONDS)
    }

    fn cudaIpcGetEventHandle(handle: Out<[u8; 64]>) -> Status {
        put(handle, [0; 64])
    }

    fn cudaLaunchHostFunc(_: Handle, function: extern "C" fn(*mut c_void), data: *mut c_void) -> Status {
        function(data);
        SUCCESS
    }

    fn cudaStreamAddCallback(stream: Handle, function: extern "C" fn(Handle, Status, *mut c_void), data: *mut c_void) -> Status {
        function(stream, SUCCESS, data);
        SUCCESS
    }

    fn cudaStreamBeginCapture() -> Status {
        CAPTURE.store(new_handle(), Ordering::Relaxed);
        SUCCESS
    }

    fn cudaStreamEndCapture(_: Handle, graph: Out<Handle>) -> Status {
        put(graph, CAPTURE.swap(0, Ordering::Relaxed))
    }

    fn cudaStreamIsCapturing(stream: Handle, status: Out<c_int>) -> Status {
        capture_info(stream, status, None, None)
    }

    fn cudaStreamGetCaptureInfo(stream: Handle, status: Out<c_int>, id: Out<usize>, graph: Out<Handle>) -> Status {
        capture_info(stream, status, id, graph)
    }

    fn cudaStreamGetCaptureInfo_v2(stream: Handle, status: Out<c_int>, id: Out<usize>, graph: Out<Handle>) -> Status {
        capture_info(stream, status, id, graph)
    }

    /// PyTorch asks only in order to warn of an empty graph.
    fn cudaGraphGetNodes(_: Handle, nodes: Out<Handle>, count: Out<usize>) -> Status {
        put(nodes, new_handle());
        put(count, 1)
    }
}

create!(
    cudaStreamCreate cudaStreamCreateWithFlags cudaStreamCreateWithPriority cudaEventCreate
    cudaEventCreateWithFlags cudaIpcOpenEventHandle cudaGraphInstantiate cudaGraphInstantiateWithFlags
    cudaUserObjectCreate
);
succeed!(
    cudaStreamDestroy cudaStreamQuery cudaStreamSynchronize cudaStreamWaitEvent cudaEventDestroy cudaEventQuery
    cudaEventRecord cudaEventRecordWithFlags cudaEventSynchronize cudaThreadExchangeStreamCaptureMode
    cudaGraphDestroy cudaGraphExecDestroy cudaGraphRetainUserObject cudaUserObjectRelease
);
