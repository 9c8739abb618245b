//! How many KV pages and recurrent states a plan keeps.

use offload_kernels::PAGE_TOKENS;

use crate::{Graph, Limits, Op, Plan};

/// A numbering of KV pages, which attention blocks share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pool {
    /// For blocks that see the whole context.
    Context,
    /// For blocks with a sliding window. A page that the window has left may be taken back.
    Window,
}

impl Pool {
    /// The pool of a node that has a KV cache.
    pub fn of(op: &Op) -> Pool {
        window_of(op).map_or(Pool::Context, |_| Pool::Window)
    }
}

fn window_of(op: &Op) -> Option<usize> {
    if let Op::Attention { shape, .. } = op { shape.window } else { None }
}

pub(crate) fn longest_window(graph: &Graph) -> Option<usize> {
    graph.nodes.iter().filter_map(|node| window_of(&node.op)).max()
}

/// The sizes of [`Pool::Window`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WindowPool {
    /// The longest window.
    pub window: usize,
    /// The pages of each block.
    pub pages: usize,
    /// The most that one sequence cannot do without.
    pub sequence_pages: usize,
    /// Those that the rows of a batch need besides.
    pub batch_pages: usize,
}

impl WindowPool {
    /// How many tokens can always be taken back after a step of no more than this many.
    pub const REWIND_TOKENS: usize = PAGE_TOKENS;

    /// `None` if the graph has no window.
    pub fn of(graph: &Graph, limits: &Limits) -> Option<WindowPool> {
        longest_window(graph).map(|window| WindowPool::new(window, limits))
    }

    fn new(window: usize, limits: &Limits) -> WindowPool {
        let window = window.min(limits.context);
        // Neither end of the window need lie on a page's edge, nor the end of a sequence's rows in a batch.
        let sequence_pages = (window + Self::REWIND_TOKENS).div_ceil(PAGE_TOKENS) + 2;
        let batch_pages = limits.batch_rows / PAGE_TOKENS;
        let enough = limits.state_slots().saturating_mul(sequence_pages).saturating_add(batch_pages);
        // Losing the way back is not worth a small saving.
        let pages = if enough <= limits.kv_pages() / 2 { enough } else { limits.kv_pages() };
        WindowPool { window, pages, sequence_pages, batch_pages }
    }
}

impl Limits {
    /// What it takes to keep one more of [`Limits::saved_states`].
    pub fn saved_state_bytes(&self, graph: &Graph) -> usize {
        let windowed = graph.nodes.iter().filter(|node| Pool::of(&node.op) == Pool::Window);
        let page_bytes: usize =
            windowed.filter_map(|node| node.op.kv_shape(self.kv_format)).map(|shape| shape.page_bytes()).sum();
        let pages = WindowPool::of(graph, self).map_or(0, |pool| pool.sequence_pages);
        graph.state_bytes().saturating_add(pages.saturating_mul(page_bytes))
    }
}

impl Plan {
    /// The pages in the cache of each block of a pool.
    pub fn pages(&self, pool: Pool) -> usize {
        match pool {
            Pool::Context => self.limits.kv_pages(),
            Pool::Window => self.window.map_or(0, |window| WindowPool::new(window, &self.limits).pages),
        }
    }

    /// What a node keeps between steps: its KV cache, or its states.
    pub fn cache_bytes(&self, op: &Op) -> usize {
        match op.kv_shape(self.limits.kv_format) {
            Some(shape) => self.pages(Pool::of(op)).saturating_mul(shape.page_bytes()),
            None => self.limits.state_slots().saturating_mul(op.state_bytes()),
        }
    }
}
