//! Uploads weights on a CUDA stream of its own, double-buffered through pinned memory. Page-locked weights are copied
//! directly.

use std::sync::Arc;

use offload_kernels::gpu::Slice;
use offload_placement::UPLOADER_BYTES;

use super::{
    arguments::address,
    driver::{CudaContext, CudaEvent, CudaStream, PinnedBuffer, WaitMode, call},
    locked::LockedPages,
};
use crate::{BackendError, gpu::Uploader};

/// Large enough to fill the bus, and small enough to stay in the processor's cache.
const CHUNK_BYTES: usize = 1 << 20;
const _: () = assert!(2 * CHUNK_BYTES <= UPLOADER_BYTES, "the plan counts no more");

/// One upload thread's stream and pinned buffers.
pub(super) struct CudaUploader {
    context: Arc<CudaContext>,
    stream: CudaStream,
    /// Each with the end of its last copy. The first is the next to be filled.
    buffers: [(PinnedBuffer, CudaEvent); 2],
    locked: LockedPages,
}

impl CudaUploader {
    pub fn new(context: &Arc<CudaContext>, locked: LockedPages) -> Result<Self, BackendError> {
        let buffer = || Ok((PinnedBuffer::create(context, CHUNK_BYTES)?, CudaEvent::create(context, WaitMode::Sleep)?));
        Ok(CudaUploader {
            context: Arc::clone(context),
            stream: CudaStream::create(context)?,
            buffers: [buffer()?, buffer()?],
            locked,
        })
    }
}

impl Uploader for CudaUploader {
    fn write(&mut self, to: Slice, bytes: &[u8]) -> Result<(), BackendError> {
        assert!(bytes.len() <= to.bytes, "{} bytes do not fit {to:?}", bytes.len());
        self.context.enter()?;
        if self.locked.contain(bytes) {
            self.locked.copy(&self.stream, to, bytes)?;
            return self.buffers[1].1.record(&self.stream);
        }
        for (index, chunk) in bytes.chunks(CHUNK_BYTES).enumerate() {
            let (pinned, copied) = &mut self.buffers[0];
            copied.wait_briefly_awake()?;
            pinned.write(0, chunk);
            let target = address(to) + (index * CHUNK_BYTES) as u64;
            // SAFETY: both ranges were checked, and the buffer is neither refilled nor freed before `copied`.
            unsafe { call!(cuMemcpyHtoDAsync_v2(target, pinned.at(0, chunk.len()), chunk.len(), self.stream.raw)) }?;
            copied.record(&self.stream)?;
            self.buffers.swap(0, 1);
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<(), BackendError> {
        self.context.enter()?;
        self.buffers[1].1.wait_briefly_awake()
    }
}

impl Drop for CudaUploader {
    fn drop(&mut self) {
        // If this fails the device is lost, and reads nothing more.
        let _ = self.stream.wait();
    }
}
