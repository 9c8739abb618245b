//! Owned handles of the CUDA driver API: contexts, streams, events, graphs and memory. Each is freed on drop.

use std::{
    ffi::c_void,
    mem::MaybeUninit,
    sync::Arc,
    time::{Duration, Instant},
};

use cudarc::driver::{
    DriverError,
    sys::{self, CUevent_flags, CUresult},
};

use crate::BackendError;

/// About as long as it takes to put a thread to sleep and wake it by the card's interrupt.
const AWAKE: Duration = Duration::from_micros(200);

/// Turns a call's result into an error that names the call.
pub(super) fn check(call: &str, result: CUresult) -> Result<(), BackendError> {
    if result == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let error = DriverError(result);
    let text = error.error_string().map_or("unknown error".into(), |text| text.to_string_lossy());
    let message = format!("{call}: {text} ({result:?})");
    Err(match result {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => BackendError::OutOfMemory(message),
        _ => BackendError::Failed(message),
    })
}

/// Calls the driver. This must stand in an `unsafe` block.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        $crate::gpu::cuda::driver::check(stringify!($name), cudarc::driver::sys::$name($($argument),*))
    };
}

/// Calls a function whose first argument receives its result. This must stand in an `unsafe` block.
macro_rules! get {
    ($name:ident($($argument:expr),*)) => {{
        let mut out = std::mem::MaybeUninit::uninit();
        call!($name(out.as_mut_ptr() $(, $argument)*)).map(|()| out.assume_init())
    }};
}

pub(super) use {call, get};

/// A card's primary context. A card that is opened twice has one, with streams and memory for each opening.
pub(super) struct CudaContext {
    device: sys::CUdevice,
    raw: sys::CUcontext,
}

// SAFETY: a context may be current on any number of threads.
unsafe impl Send for CudaContext {}
// SAFETY: as above.
unsafe impl Sync for CudaContext {}

impl CudaContext {
    pub fn new(device: sys::CUdevice) -> Result<Arc<Self>, BackendError> {
        // SAFETY: the driver checks the device's number.
        let context = CudaContext { device, raw: unsafe { get!(cuDevicePrimaryCtxRetain(device)) }? };
        context.enter()?;
        Ok(Arc::new(context))
    }

    /// Makes it current on this thread, which most calls need. The thread may have driven another card since the last.
    pub fn enter(&self) -> Result<(), BackendError> {
        // SAFETY: the context is retained.
        unsafe { call!(cuCtxSetCurrent(self.raw)) }
    }
}

impl Drop for CudaContext {
    fn drop(&mut self) {
        // SAFETY: this undoes the retain, and every handle in the context holds a reference to it.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}

/// A driver handle that keeps its context alive, with the call that frees it.
pub(super) struct OwnedHandle<T: Copy> {
    pub raw: T,
    free: unsafe fn(T) -> CUresult,
    context: Arc<CudaContext>,
}

// SAFETY: the driver's handles may move between threads, and `Owned` is not `Sync`.
unsafe impl<T: Copy> Send for OwnedHandle<T> {}

impl<T: Copy> OwnedHandle<T> {
    /// # Safety
    /// `free` must suit `raw`, which nothing else may free.
    pub unsafe fn new(context: &Arc<CudaContext>, raw: T, free: unsafe fn(T) -> CUresult) -> Self {
        OwnedHandle { raw, free, context: Arc::clone(context) }
    }
}

impl<T: Copy> Drop for OwnedHandle<T> {
    fn drop(&mut self) {
        // A lost device has nothing left to free.
        if self.context.enter().is_ok() {
            // SAFETY: as `new` was promised.
            unsafe { (self.free)(self.raw) };
        }
    }
}

pub(super) type CudaStream = OwnedHandle<sys::CUstream>;
pub(super) type CudaEvent = OwnedHandle<sys::CUevent>;
pub(super) type CudaGraph = OwnedHandle<sys::CUgraphExec>;
pub(super) type Allocation = OwnedHandle<sys::CUdeviceptr>;

impl Allocation {
    pub fn create(context: &Arc<CudaContext>, bytes: usize) -> Result<Self, BackendError> {
        // SAFETY: the two calls are a pair.
        unsafe { Ok(OwnedHandle::new(context, get!(cuMemAlloc_v2(bytes))?, sys::cuMemFree_v2)) }
    }
}

impl CudaStream {
    pub fn create(context: &Arc<CudaContext>) -> Result<Self, BackendError> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the two calls are a pair.
        unsafe { Ok(OwnedHandle::new(context, get!(cuStreamCreate(flags))?, sys::cuStreamDestroy_v2)) }
    }

    pub fn wait(&self) -> Result<(), BackendError> {
        self.context.enter()?;
        // SAFETY: the stream is alive.
        unsafe { call!(cuStreamSynchronize(self.raw)) }
    }

    /// Starts a kernel. If `early`, it may start while the one before it runs.
    ///
    /// # Safety
    /// `arguments` is the kernel's parameter, whose memory outlives the run. An early kernel must wait by itself.
    pub unsafe fn launch(
        &self,
        function: sys::CUfunction,
        [x, y, z]: [u32; 3],
        threads: u32,
        shared_bytes: u32,
        arguments: &mut [u64],
        early: bool,
    ) -> Result<(), BackendError> {
        let mut overlap = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: x,
            gridDimY: y,
            gridDimZ: z,
            blockDimX: threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: shared_bytes,
            hStream: self.raw,
            attrs: &raw mut overlap,
            numAttrs: early.into(),
        };
        let mut list = [arguments.as_mut_ptr().cast()];
        // SAFETY: the driver copies all of this before it returns, and the caller vouches for the rest.
        unsafe { call!(cuLaunchKernelEx(&config, function, list.as_mut_ptr(), std::ptr::null_mut())) }
    }

    /// Makes a graph of what `enqueue` puts on this stream, and brings it to the device.
    pub fn capture(&self, enqueue: impl FnOnce() -> Result<(), BackendError>) -> Result<CudaGraph, BackendError> {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the capture is ended whatever `enqueue` returns, and each handle is owned as soon as it exists.
        unsafe {
            call!(cuStreamBeginCapture_v2(self.raw, mode))?;
            let (enqueued, mut graph) = (enqueue(), MaybeUninit::uninit());
            let ended = call!(cuStreamEndCapture(self.raw, graph.as_mut_ptr()));
            let graph = ended.map(|()| OwnedHandle::new(&self.context, graph.assume_init(), sys::cuGraphDestroy));
            let graph = enqueued.and(graph)?;
            let ready = get!(cuGraphInstantiateWithFlags(graph.raw, 0))?;
            let ready = OwnedHandle::new(&self.context, ready, sys::cuGraphExecDestroy);
            call!(cuGraphUpload(ready.raw, self.raw))?;
            Ok(ready)
        }
    }
}

/// How a thread waits for an event.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum WaitMode {
    /// It wakes within a microsecond or two.
    Spin,
    /// It leaves its core to others.
    Sleep,
}

impl CudaEvent {
    pub fn create(context: &Arc<CudaContext>, waiting: WaitMode) -> Result<Self, BackendError> {
        let flags = match waiting {
            WaitMode::Spin => CUevent_flags::CU_EVENT_DEFAULT as u32,
            WaitMode::Sleep => {
                CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32 | CUevent_flags::CU_EVENT_DISABLE_TIMING as u32
            }
        };
        // SAFETY: the two calls are a pair.
        unsafe { Ok(OwnedHandle::new(context, get!(cuEventCreate(flags))?, sys::cuEventDestroy_v2)) }
    }

    pub fn record(&self, stream: &CudaStream) -> Result<(), BackendError> {
        // SAFETY: both handles are alive.
        unsafe { call!(cuEventRecord(self.raw, stream.raw)) }
    }

    /// Returns at once if it was never recorded.
    pub fn wait(&self) -> Result<(), BackendError> {
        // SAFETY: the event is alive.
        unsafe { call!(cuEventSynchronize(self.raw)) }
    }

    /// Like `wait`, but it polls first, for a `Sleep` event that is likely to happen sooner than a thread would wake.
    pub fn wait_briefly_awake(&self) -> Result<(), BackendError> {
        let start = Instant::now();
        while start.elapsed() < AWAKE {
            // SAFETY: the event is alive.
            match unsafe { sys::cuEventQuery(self.raw) } {
                CUresult::CUDA_ERROR_NOT_READY => std::thread::yield_now(),
                result => return check("cuEventQuery", result),
            }
        }
        self.wait()
    }

    /// The device's time between two `Spin` events that have happened.
    pub fn since(&self, earlier: &CudaEvent) -> Option<Duration> {
        self.context.enter().ok()?;
        // SAFETY: both events are alive.
        let milliseconds = unsafe { get!(cuEventElapsedTime(earlier.raw, self.raw)) }.ok()?;
        Duration::try_from_secs_f32(milliseconds / 1e3).ok()
    }
}

/// Page-locked host memory that kernels and copy engines can reach.
pub(super) struct PinnedBuffer {
    host: OwnedHandle<*mut c_void>,
    bytes: usize,
    /// Its address on the device.
    pub address: sys::CUdeviceptr,
}

impl PinnedBuffer {
    pub fn create(context: &Arc<CudaContext>, bytes: usize) -> Result<Self, BackendError> {
        // SAFETY: the first two calls are a pair, and the memory is as long as was asked.
        unsafe {
            let host = get!(cuMemHostAlloc(bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP))?;
            let host = OwnedHandle::new(context, host, sys::cuMemFreeHost);
            Ok(PinnedBuffer { address: get!(cuMemHostGetDevicePointer_v2(host.raw, 0))?, host, bytes })
        }
    }

    /// The start of a range of it.
    ///
    /// # Panics
    /// If the range runs past its end.
    pub fn at(&self, offset: usize, bytes: usize) -> *mut c_void {
        assert!(offset + bytes <= self.bytes, "{offset}+{bytes} lies outside {} bytes of staging", self.bytes);
        self.host.raw.wrapping_byte_add(offset)
    }

    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        // SAFETY: `at` checks the range, and no reference points into this memory.
        unsafe { self.at(offset, bytes.len()).copy_from_nonoverlapping(bytes.as_ptr().cast(), bytes.len()) }
    }

    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        // SAFETY: as in `write`.
        unsafe { self.at(offset, bytes.len()).copy_to_nonoverlapping(bytes.as_mut_ptr().cast(), bytes.len()) }
    }
}
