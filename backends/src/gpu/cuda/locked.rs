//! Page-locked ranges of mapped files, from which the card copies by DMA with no staging buffer.

use std::{
    ffi::c_void,
    ops::Range,
    sync::{Arc, PoisonError, RwLock},
};

use cudarc::driver::sys;
use offload_kernels::gpu::Slice;

use super::{
    arguments::address,
    driver::{CudaContext, CudaStream, OwnedHandle, call},
};
use crate::{BackendError, MappedFile};

/// One range of a mapped file that is registered with the driver.
struct LockedRange {
    /// It must be dropped before the file.
    _registration: OwnedHandle<*mut c_void>,
    file: Arc<MappedFile>,
    range: Range<usize>,
}

// SAFETY: the registration is touched only when it is dropped.
unsafe impl Sync for LockedRange {}

/// All the page-locked ranges of one card. Clones share their ranges, which stay locked and mapped until the last is
/// dropped.
#[derive(Clone, Default)]
pub(super) struct LockedPages(Arc<RwLock<Vec<LockedRange>>>);

impl LockedPages {
    /// The card must have `CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED`.
    pub fn add(
        &self,
        context: &Arc<CudaContext>,
        file: &Arc<MappedFile>,
        range: Range<usize>,
    ) -> Result<(), BackendError> {
        let start = file.bytes()[range.clone()].as_ptr().cast_mut().cast();
        // The driver takes a mapping that the processor cannot write only if it is read-only for the card too.
        let flags = sys::CU_MEMHOSTREGISTER_READ_ONLY;
        context.enter()?;
        // SAFETY: the two calls are a pair, and the file stays mapped until after the second.
        let _registration = unsafe {
            call!(cuMemHostRegister_v2(start, range.len(), flags))?;
            OwnedHandle::new(context, start, sys::cuMemHostUnregister)
        };
        let locked = LockedRange { _registration, file: Arc::clone(file), range };
        self.0.write().unwrap_or_else(PoisonError::into_inner).push(locked);
        Ok(())
    }

    pub fn contain(&self, bytes: &[u8]) -> bool {
        let (wanted, all) = (bytes.as_ptr_range(), self.0.read().unwrap_or_else(PoisonError::into_inner));
        let mut ranges = all.iter().map(|locked| locked.file.bytes()[locked.range.clone()].as_ptr_range());
        ranges.any(|range| range.start <= wanted.start && wanted.end <= range.end)
    }

    /// Queues a copy of locked bytes. `self` must be kept until the stream has been waited for.
    pub fn copy(&self, stream: &CudaStream, to: Slice, bytes: &[u8]) -> Result<(), BackendError> {
        assert!(self.contain(bytes) && bytes.len() <= to.bytes, "{} bytes cannot be copied to {to:?}", bytes.len());
        // SAFETY: both ranges were checked, and the source never changes.
        unsafe { call!(cuMemcpyHtoDAsync_v2(address(to), bytes.as_ptr().cast(), bytes.len(), stream.raw)) }
    }
}
