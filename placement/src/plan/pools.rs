//! How many KV pages and recurrent states a plan keeps.

use std::collections::BTreeSet;

use offload_kernels::PAGE_TOKENS;

use crate::{Cache, CacheId, DeviceId, Limits, Plan, Program};

/// Which pool a layer's KV pages are numbered in: that for full attention, or that for sliding windows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum KvPool {
    /// For blocks that see the whole context.
    Context,
    /// For blocks with a sliding window. A page that the window has left may be taken back.
    Window,
}

impl KvPool {
    /// The pool of a cache with this window.
    pub fn of(window: Option<usize>) -> KvPool {
        window.map_or(KvPool::Context, |_| KvPool::Window)
    }
}

/// The size of the pool of KV pages for sliding windows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WindowPool {
    /// The longest window.
    pub window: usize,
    /// The pages of each block.
    pub pages: usize,
    /// The most pages that one sequence needs at a time.
    pub sequence_pages: usize,
    /// The pages that the rows of a batch need besides.
    pub batch_pages: usize,
}

impl WindowPool {
    /// How many tokens can always be taken back after a step of no more than this many.
    pub const REWIND_TOKENS: usize = PAGE_TOKENS;

    /// `None` if the graph has no window.
    pub fn of(program: &Program, limits: &Limits) -> Option<WindowPool> {
        let longest = program.caches().iter().filter_map(|cache| cache.window()).max()?;
        let window = longest.min(limits.context);
        // Neither end of the window need lie on a page's edge, nor the end of a sequence's rows in a batch.
        let sequence_pages = (window + Self::REWIND_TOKENS).div_ceil(PAGE_TOKENS) + 2;
        let batch_pages = limits.batch_rows / PAGE_TOKENS;
        let enough = limits.state_slots().saturating_mul(sequence_pages).saturating_add(batch_pages);
        // Losing the way back is not worth a small saving.
        let pages = if enough <= limits.kv_pages() / 2 { enough } else { limits.kv_pages() };
        Some(WindowPool { window, pages, sequence_pages, batch_pages })
    }
}

impl Limits {
    /// The memory that each of [`Limits::saved_states`] takes. Zero for a model that can rewind to any position.
    pub fn saved_state_bytes(&self, program: &Program) -> usize {
        let windowed = program.caches().iter().filter(|cache| cache.window().is_some());
        let page_bytes: usize =
            windowed.filter_map(|cache| cache.kv_shape(self.kv_format)).map(|shape| shape.page_bytes()).sum();
        let pages = WindowPool::of(program, self).map_or(0, |pool| pool.sequence_pages);
        program.state_bytes().saturating_add(pages.saturating_mul(page_bytes))
    }
}

impl Plan {
    /// Whether a sequence can go back only to lengths that were saved, as with recurrent states or sliding windows.
    pub fn needs_saved_states(&self) -> bool {
        self.limits.saved_state_bytes(&self.program) > 0
    }

    /// The pages in the cache of each block of a pool.
    pub fn pages(&self, pool: KvPool) -> usize {
        match pool {
            KvPool::Context => self.limits.kv_pages(),
            KvPool::Window => self.windows.map_or(0, |windows| windows.pages),
        }
    }

    /// The caches that `device` keeps.
    pub fn caches_on(&self, device: DeviceId) -> BTreeSet<CacheId> {
        self.nodes_on(device).flat_map(|(_, node)| node.caches.iter().copied()).collect()
    }

    /// The size of a cache, for all sequences.
    pub fn cache_bytes(&self, id: CacheId) -> usize {
        let items = match self.program[id] {
            Cache::Paged { window, .. } => self.pages(KvPool::of(window)),
            Cache::State { .. } => self.limits.state_slots(),
        };
        items.saturating_mul(self.program[id].item_bytes(self.limits.kv_format))
    }
}
