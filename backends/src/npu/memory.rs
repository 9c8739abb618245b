//! The NPU's memory: its IOMMU domains, their buffers, and the pool in which matrices are allocated.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, Condvar, Mutex, PoisonError, Weak},
};

use offload_placement::{NpuBits, NpuShape};

use super::{
    NpuError, Versions,
    process::check_descriptors,
    rknn::{RknnContext, RknnLibrary, RknnMem, SyncTo},
    worker::{NpuThread, lock},
};

/// The most by which a pool grows ahead of need.
const POOL_STEP_BYTES: usize = 64 << 20;

/// The active domain, and how many callers are at work in it.
static ACTIVE: Mutex<(usize, usize)> = Mutex::new((0, 0));
static IDLE: Condvar = Condvar::new();

/// A guard that keeps one IOMMU domain active.
///
/// All cores share the active domain, and the driver fails work that has waited 6 s for another.
pub(super) struct DomainGuard(());

impl DomainGuard {
    pub fn enter(domain: usize) -> DomainGuard {
        let waited = IDLE.wait_while(lock(&ACTIVE), |&mut (active, callers)| callers > 0 && active != domain);
        let mut state = waited.unwrap_or_else(PoisonError::into_inner);
        *state = (domain, state.1 + 1);
        DomainGuard(())
    }
}

impl Drop for DomainGuard {
    fn drop(&mut self) {
        let mut state = lock(&ACTIVE);
        state.1 -= 1;
        if state.1 == 0 {
            IDLE.notify_all();
        }
    }
}

/// One IOMMU domain, and how much is allocated in it.
struct IommuDomain {
    /// Never run: memory can only be had through a context of its domain.
    context: RknnContext,
    held_bytes: u64,
}

/// The allocator of the NPU's memory, which calls the library on a thread of its own.
pub(super) struct Allocator {
    pub library: RknnLibrary,
    worker: NpuThread,
    domains: Mutex<BTreeMap<usize, IommuDomain>>,
}

impl Allocator {
    pub fn new(library: RknnLibrary) -> Result<Allocator, NpuError> {
        Ok(Allocator { library, worker: NpuThread::new("memory")?, domains: Mutex::default() })
    }

    fn within<R: Send>(
        &self,
        domain: usize,
        work: impl Fn(&mut IommuDomain) -> Result<R, NpuError> + Sync,
    ) -> Result<R, NpuError> {
        let _active = DomainGuard::enter(domain);
        self.worker.run(|| {
            let mut domains = lock(&self.domains);
            if let Some(known) = domains.get_mut(&domain) {
                return work(known);
            }
            let context = RknnContext::new(self.library, domain, 0, NpuShape::new(NpuBits::Four, 1, 1))?;
            work(domains.entry(domain).or_insert(IommuDomain { context, held_bytes: 0 }))
        })
    }

    pub fn versions(&self) -> Result<Option<Versions>, NpuError> {
        self.within(0, |domain| Ok(domain.context.versions()))
    }

    pub fn allocate(self: &Arc<Self>, domain: usize, bytes: usize) -> Result<NpuBuffer, NpuError> {
        check_descriptors()?;
        let mem = self.within(domain, |IommuDomain { context, held_bytes }| {
            let (asked, held) = (bytes as u64, *held_bytes);
            let fits = held + asked <= NpuShape::DOMAIN_BYTES;
            let mem = if fits { context.allocate(bytes as u32) } else { None };
            let mem = mem.ok_or(NpuError::OutOfMemory { bytes: asked, domain, held })?;
            *held_bytes += asked;
            Ok(mem)
        })?;
        Ok(NpuBuffer { allocator: Arc::clone(self), domain, bytes, mem, views: Mutex::default() })
    }
}

impl Drop for Allocator {
    fn drop(&mut self) {
        while let Some(domain) = { lock(&self.domains).keys().next().copied() } {
            let _active = DomainGuard::enter(domain);
            self.worker.run(|| drop(lock(&self.domains).remove(&domain)));
        }
    }
}

/// The views of parts of a buffer that have been made so far.
#[derive(Default)]
struct BufferViews {
    /// By offset and size.
    made: BTreeMap<(usize, usize), RknnMem>,
    /// Whether the CPU has written since the last sync.
    stale: bool,
}

/// One allocation of the NPU's memory.
pub(super) struct NpuBuffer {
    allocator: Arc<Allocator>,
    domain: usize,
    bytes: usize,
    mem: RknnMem,
    views: Mutex<BufferViews>,
}

impl NpuBuffer {
    /// Alive as long as the buffer.
    pub fn mem(&self) -> RknnMem {
        self.mem
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the memory is alive and borrowed alone, and the NPU touches it only during a run.
        unsafe { std::slice::from_raw_parts_mut(self.mem.start(), self.bytes) }
    }
}

impl Drop for NpuBuffer {
    fn drop(&mut self) {
        // The domain's context exists, so this cannot fail.
        let _ = self.allocator.within(self.domain, |domain| {
            for &mem in lock(&self.views).made.values().chain([&self.mem]) {
                // SAFETY: the context made them all, and whatever used them has borrowed this buffer.
                unsafe { domain.context.free(mem) };
            }
            domain.held_bytes -= self.bytes as u64;
            Ok(())
        });
    }
}

/// A part of a pooled buffer, which is freed with its last part.
pub(super) struct BufferRange {
    buffer: Arc<NpuBuffer>,
    range: Range<usize>,
}

impl BufferRange {
    pub fn fill(&mut self, fill: impl FnOnce(&mut [u8])) {
        // SAFETY: the pool gives each range out once.
        fill(unsafe {
            std::slice::from_raw_parts_mut(self.buffer.mem.start().add(self.range.start), self.range.len())
        });
        // A sync covers the whole buffer, so it waits until the neighbours are filled too.
        lock(&self.buffer.views).stale = true;
    }

    /// Some of it, as the NPU binds it. The view lives as long as this range, and costs nothing the second time.
    pub fn view(&self, offset: usize, bytes: usize) -> Result<RknnMem, NpuError> {
        assert!(offset + bytes <= self.range.len());
        let NpuBuffer { allocator, domain, mem, .. } = &*self.buffer;
        let _active = DomainGuard::enter(*domain);
        let offset = self.range.start + offset;
        let mut views = lock(&self.buffer.views);
        if views.stale {
            // SAFETY: the buffer is alive.
            allocator.within(*domain, |domain| unsafe { domain.context.sync(*mem, SyncTo::Npu) })?;
            views.stale = false;
        }
        if let Some(&view) = views.made.get(&(offset, bytes)) {
            return Ok(view);
        }
        check_descriptors()?;
        let refused = NpuError::Call { function: "rknn_create_mem_from_fd", code: -1 };
        // SAFETY: the buffer is alive, and holds the range.
        let view = allocator.within(*domain, |domain| Ok(unsafe { domain.context.view(*mem, offset, bytes) }))?;
        let view = view.ok_or(refused)?;
        views.made.insert((offset, bytes), view);
        Ok(view)
    }
}

/// A bump allocator that puts many matrices in few buffers, since each buffer holds a file descriptor.
#[derive(Default)]
pub(super) struct MatrixPool {
    open: Weak<NpuBuffer>,
    taken: usize,
}

impl MatrixPool {
    /// Makes the next `bytes` that are taken come from one allocation of just that size, while it is kept.
    pub fn reserve(
        &mut self,
        allocator: &Arc<Allocator>,
        domain: usize,
        bytes: usize,
    ) -> Result<Arc<NpuBuffer>, NpuError> {
        let buffer = Arc::new(allocator.allocate(domain, bytes)?);
        *self = MatrixPool { open: Arc::downgrade(&buffer), taken: 0 };
        Ok(buffer)
    }

    /// Takes `bytes`, which is whole pages.
    pub fn take(&mut self, allocator: &Arc<Allocator>, domain: usize, bytes: usize) -> Result<BufferRange, NpuError> {
        let buffer = match self.open.upgrade().filter(|open| bytes <= open.bytes - self.taken) {
            Some(open) => open,
            None => {
                // Growing by a quarter wastes little, and soon makes allocations rare.
                let held = allocator.within(domain, |domain| Ok(domain.held_bytes))?;
                let ahead = (held / 4).min(NpuShape::DOMAIN_BYTES.saturating_sub(held) / 2) as usize;
                self.reserve(allocator, domain, (ahead.min(POOL_STEP_BYTES) / bytes).max(1) * bytes)?
            }
        };
        self.taken += bytes;
        Ok(BufferRange { buffer, range: self.taken - bytes..self.taken })
    }
}
