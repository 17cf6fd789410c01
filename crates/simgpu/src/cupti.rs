//! CUPTI, which the profiler starts. It records no activity on the device.

use std::ffi::c_char;

use crate::abi::{Out, Status, put};

export! {
    /// The real ones look for a driver even for these two, and CUDA 13's then overflows its stack.
    fn cuptiGetResultString(_: Status, text: Out<*const c_char>) -> Status {
        put(text, c"CUPTI_SUCCESS".as_ptr())
    }

    fn cuptiGetVersion(version: Out<i32>) -> Status {
        put(version, crate::runtime::DRIVER_VERSION)
    }

    fn cuptiActivityGetNumDroppedRecords(_: usize, _: u32, dropped: Out<usize>) -> Status {
        put(dropped, 0)
    }

    fn cuptiGetCallbackName(_: u32, _: u32, name: Out<*const c_char>) -> Status {
        put(name, c"".as_ptr())
    }
}

create!(cuptiSubscribe cuptiSubscribe_v2);
succeed!(
    cuptiUnsubscribe cuptiFinalize cuptiEnableCallback cuptiEnableDomain cuptiActivityEnable cuptiActivityDisable
    cuptiActivityEnableCudaEventDeviceTimestamps cuptiActivityEnableDriverApi cuptiActivityEnableRuntimeApi
    cuptiActivityFlushAll cuptiActivityPushExternalCorrelationId cuptiActivityPopExternalCorrelationId
    cuptiActivityRegisterCallbacks cuptiActivityRegisterTimestampCallback cuptiActivitySetAttribute
);
