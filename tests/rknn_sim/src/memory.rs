//! DMA buffers without cache coherence: the CPU and the NPU each see a copy, until a sync.

use std::{
    fs::File,
    io,
    ops::Range,
    ptr::NonNull,
    sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard},
};

pub const PAGE: usize = 4096;
const GARBAGE: u8 = 0xa5;

#[derive(Clone, Copy)]
#[repr(C, align(4096))]
struct AlignedPage([u8; PAGE]);

/// Takes up one of the process's file descriptors.
pub fn descriptor() -> io::Result<File> {
    File::open(std::env::current_exe()?)
}

/// An allocation in one IOMMU domain, with the CPU's copy and the NPU's copy of its bytes.
pub struct DmaAllocation {
    pub domain: usize,
    pub bytes: usize,
    /// What the program reads and writes.
    seen_by_cpu: NonNull<[AlignedPage]>,
    seen_by_npu: RwLock<Vec<u8>>,
    _descriptor: File,
}

// SAFETY: the pages are owned, and only a sync touches them, at the program's request.
unsafe impl Send for DmaAllocation {}
// SAFETY: likewise.
unsafe impl Sync for DmaAllocation {}

impl DmaAllocation {
    pub fn new(domain: usize, bytes: usize) -> io::Result<DmaAllocation> {
        let _descriptor = descriptor()?;
        let pages = vec![AlignedPage([GARBAGE; PAGE]); bytes.div_ceil(PAGE)].leak();
        let seen_by_npu = RwLock::new(vec![!GARBAGE; bytes]);
        Ok(DmaAllocation { domain, bytes, seen_by_cpu: NonNull::from(pages), seen_by_npu, _descriptor })
    }

    pub fn base(&self) -> *mut u8 {
        self.seen_by_cpu.as_ptr().cast()
    }

    pub fn read(&self) -> RwLockReadGuard<'_, Vec<u8>> {
        self.seen_by_npu.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn write(&self) -> RwLockWriteGuard<'_, Vec<u8>> {
        self.seen_by_npu.write().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for DmaAllocation {
    fn drop(&mut self) {
        // SAFETY: `new` leaked these pages.
        drop(unsafe { Box::from_raw(self.seen_by_cpu.as_ptr()) });
    }
}

/// A range of an allocation: all of it, or a view of a part.
#[derive(Clone)]
pub struct BufferRegion {
    pub allocation: Arc<DmaAllocation>,
    pub range: Range<usize>,
}

impl BufferRegion {
    pub fn sync_to_device(&self) {
        let to = &mut self.allocation.write()[self.range.clone()];
        // SAFETY: the range lies in both copies.
        unsafe { self.allocation.base().add(self.range.start).copy_to_nonoverlapping(to.as_mut_ptr(), to.len()) };
    }

    pub fn sync_from_device(&self) {
        let from = &self.allocation.read()[self.range.clone()];
        // SAFETY: the range lies in both copies.
        unsafe { self.allocation.base().add(self.range.start).copy_from_nonoverlapping(from.as_ptr(), from.len()) };
    }
}
