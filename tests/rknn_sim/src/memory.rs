//! Buffers as a cache that nothing keeps coherent shows them.

use std::{
    fs::File,
    io,
    ops::Range,
    ptr::NonNull,
    sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard},
};

pub const PAGE: usize = 4096;
const RUBBISH: u8 = 0xa5;

#[derive(Clone, Copy)]
#[repr(C, align(4096))]
struct Page([u8; PAGE]);

/// Takes up one of the process's file descriptors.
pub fn descriptor() -> io::Result<File> {
    File::open(std::env::current_exe()?)
}

pub struct Allocation {
    pub domain: usize,
    pub bytes: usize,
    /// What the program reads and writes.
    seen_by_cpu: NonNull<[Page]>,
    seen_by_npu: RwLock<Vec<u8>>,
    _descriptor: File,
}

// SAFETY: the pages are owned, and only a sync touches them, at the program's request.
unsafe impl Send for Allocation {}
// SAFETY: likewise.
unsafe impl Sync for Allocation {}

impl Allocation {
    pub fn new(domain: usize, bytes: usize) -> io::Result<Allocation> {
        let _descriptor = descriptor()?;
        let pages = vec![Page([RUBBISH; PAGE]); bytes.div_ceil(PAGE)].leak();
        let seen_by_npu = RwLock::new(vec![!RUBBISH; bytes]);
        Ok(Allocation { domain, bytes, seen_by_cpu: NonNull::from(pages), seen_by_npu, _descriptor })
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

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: `new` leaked these pages.
        drop(unsafe { Box::from_raw(self.seen_by_cpu.as_ptr()) });
    }
}

/// An allocation, or a view of part of one.
#[derive(Clone)]
pub struct Window {
    pub allocation: Arc<Allocation>,
    pub range: Range<usize>,
}

impl Window {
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
