//! Allocates the KV pages of layers with sliding-window attention.
//!
//! A page that the window has left stays until its memory is needed, so that a sequence can be truncated to it.
//! Those that a mark needs, which is a length that was saved to go back to, stay longest.

use std::{collections::HashMap, ops::Range};

use offload_backends::BatchPages;
use offload_kernels::PAGE_TOKENS;
use offload_placement::{Limits, WindowPool};

use super::{SequenceId, sequences::PagePool, states::eviction_costs};

/// One sequence's sliding-window pages, some of which may have been evicted.
struct WindowPages {
    tokens: usize,
    /// Its length before the batch that is being filled, whose first row still looks back from there.
    settled: usize,
    /// In order of position.
    pages: Vec<Option<u32>>,
    /// Lengths that it should be able to go back to, rising.
    marks: Vec<usize>,
}

/// The allocator of sliding-window pages for all sequences.
pub(super) struct SlidingWindows {
    sequences: HashMap<SequenceId, WindowPages>,
    pool: PagePool,
    sizes: WindowPool,
    limits: Limits,
}

/// The indices of the pages that a sequence of `tokens` needs to go on.
fn needed_after(window: usize, tokens: usize) -> Range<usize> {
    (tokens + 1).saturating_sub(window) / PAGE_TOKENS..tokens.div_ceil(PAGE_TOKENS)
}

impl WindowPages {
    /// The indices of the pages that it holds and could do without, the earliest first.
    fn spare_pages(&self, window: usize) -> impl Iterator<Item = usize> {
        let end = needed_after(window, self.settled.saturating_sub(WindowPool::REWIND_TOKENS)).start;
        (0..end).filter(|&index| self.pages[index].is_some())
    }

    /// The loss and the index of the mark that is cheapest to drop.
    fn cheapest_mark(&self) -> Option<(usize, usize)> {
        eviction_costs(self.marks.iter().copied(), self.tokens).zip(0..).min()
    }
}

impl SlidingWindows {
    pub fn new(sizes: WindowPool, limits: &Limits) -> Self {
        SlidingWindows { sequences: HashMap::new(), pool: PagePool::new(sizes.pages), sizes, limits: limits.clone() }
    }

    /// Starts a sequence, with the pages and marks of `parent` if it is a fork.
    pub fn open(&mut self, id: SequenceId, parent: Option<SequenceId>) {
        // Growing and marking later must not allocate.
        let pages = Vec::with_capacity(self.limits.sequence_pages());
        let marks = Vec::with_capacity(self.limits.state_slots() + 1);
        let mut sequence = WindowPages { tokens: 0, settled: 0, pages, marks };
        if let Some(parent) = parent.map(|parent| &self.sequences[&parent]) {
            sequence.tokens = parent.tokens;
            sequence.pages.extend(&parent.pages);
            sequence.marks.extend(&parent.marks);
        }
        for &page in sequence.pages.iter().flatten() {
            self.pool.share(page);
        }
        self.sequences.insert(id, sequence);
    }

    pub fn close(&mut self, id: SequenceId) {
        self.truncate(id, 0);
        self.sequences.remove(&id);
    }

    /// Marks the sequence's end.
    pub fn save(&mut self, id: SequenceId) {
        let sequence = self.sequences.get_mut(&id).expect("the engine checks its sequences");
        if sequence.tokens > sequence.marks.last().copied().unwrap_or(0) {
            sequence.marks.push(sequence.tokens);
        }
        if let Some((_, mark)) = sequence.cheapest_mark().filter(|_| sequence.marks.len() > self.limits.state_slots()) {
            sequence.marks.remove(mark);
        }
    }

    /// The greatest length up to `tokens` whose window the sequence still holds.
    pub fn longest_held(&self, id: SequenceId, mut tokens: usize) -> usize {
        let pages = &self.sequences[&id].pages;
        while let Some(lost) = needed_after(self.sizes.window, tokens).rfind(|&index| pages[index].is_none()) {
            tokens = lost * PAGE_TOKENS;
        }
        tokens
    }

    pub fn truncate(&mut self, id: SequenceId, tokens: usize) {
        let sequence = self.sequences.get_mut(&id).expect("the engine checks its sequences");
        sequence.tokens = tokens;
        sequence.marks.retain(|&mark| mark <= tokens);
        for page in sequence.pages.drain(tokens.div_ceil(PAGE_TOKENS)..).rev().flatten() {
            self.pool.release(page);
        }
    }

    /// How many pages the sequences may need once they have grown, and how many there are for that.
    pub fn demand(&self, growth: impl Fn(SequenceId) -> usize) -> (usize, usize) {
        if self.sizes.pages == self.limits.kv_pages() {
            // It has a page for each of the context's, and those have been checked.
            return (0, 0);
        }
        let pages = self.sequences.iter().map(|(&id, sequence)| (sequence.tokens + growth(id)).div_ceil(PAGE_TOKENS));
        (pages.map(|pages| pages.min(self.sizes.sequence_pages)).sum(), self.sizes.pages - self.sizes.batch_pages)
    }

    /// One more than the highest page that will be held after each sequence has grown by its number of tokens.
    pub fn end_after(&self, growth: impl Iterator<Item = (SequenceId, usize)>) -> usize {
        let written = growth.map(|(id, tokens)| {
            let first = self.sequences[&id].tokens;
            (first + tokens).div_ceil(PAGE_TOKENS) - first / PAGE_TOKENS
        });
        self.pool.end_after(written.sum())
    }

    pub fn start_batch(&mut self) {
        for sequence in self.sequences.values_mut() {
            sequence.settled = sequence.tokens;
        }
    }

    /// Makes room for more tokens, and adds the sequence to a batch's `paging`.
    pub fn grow(&mut self, id: SequenceId, tokens: usize, paging: &mut BatchPages) {
        let first = self.sequences[&id].tokens;
        for index in first / PAGE_TOKENS..(first + tokens).div_ceil(PAGE_TOKENS) {
            let held = self.sequences[&id].pages.get(index).copied().flatten();
            // Making room may leave this sequence as the page's last holder.
            let keeps = |pool: &PagePool| held.is_some_and(|page| !pool.is_shared(page));
            while !keeps(&self.pool) && self.pool.free_pages() == 0 {
                self.evict_page_or_mark();
            }
            if !keeps(&self.pool) {
                let own = self.pool.take();
                let sequence = self.sequences.get_mut(&id).expect("a step checks its sequences");
                sequence.pages.truncate(index);
                sequence.pages.push(Some(own));
                if let Some(shared) = held {
                    self.pool.release(shared);
                    paging.copies.push((shared, own));
                }
            }
        }
        let sequence = self.sequences.get_mut(&id).expect("a step checks its sequences");
        sequence.tokens += tokens;
        self.list(id, paging);
    }

    /// Grows an empty sequence to so many tokens, with only the pages that it needs to go on.
    pub fn adopt(&mut self, id: SequenceId, tokens: usize, paging: &mut BatchPages) {
        let lost = needed_after(self.sizes.window, tokens).start;
        let sequence = self.sequences.get_mut(&id).expect("the engine checks its sequences");
        sequence.pages.resize(lost, None);
        sequence.tokens = tokens.min(lost * PAGE_TOKENS);
        let rest = tokens - sequence.tokens;
        self.start_batch();
        self.grow(id, rest, paging);
    }

    /// The pages that a sequence needs to go on.
    pub fn needed_pages(&self, id: SequenceId) -> impl Iterator<Item = u32> {
        let sequence = &self.sequences[&id];
        sequence.pages[needed_after(self.sizes.window, sequence.tokens)].iter().map(|page| page.expect("it is needed"))
    }

    /// Adds a sequence's pages to a batch's `paging`. No row sees a lost page, so any page may stand for it.
    pub fn list(&self, id: SequenceId, paging: &mut BatchPages) {
        paging.table.extend(self.sequences[&id].pages.iter().map(|page| page.unwrap_or(0)));
    }

    /// Releases the unmarked page that lies furthest behind, or else drops a mark.
    fn evict_page_or_mark(&mut self) {
        let window = self.sizes.window;
        let unmarked = self.sequences.iter().filter_map(|(&id, sequence)| {
            let is_marked =
                |index: &usize| sequence.marks.iter().any(|&mark| needed_after(window, mark).contains(index));
            let index = sequence.spare_pages(window).find(|index| !is_marked(index))?;
            Some((sequence.pages.len() - index, id, index))
        });
        if let Some((_, id, index)) = unmarked.max() {
            let page = self.sequences.get_mut(&id).and_then(|sequence| sequence.pages[index].take());
            return self.pool.release(page.expect("a spare page is held"));
        }
        let holders = self.sequences.iter().filter(|(_, sequence)| sequence.spare_pages(window).next().is_some());
        let marks = holders.filter_map(|(&id, sequence)| Some((sequence.cheapest_mark()?, id)));
        let ((_, mark), id) = marks.min().expect("a step checks that it has its pages");
        self.sequences.get_mut(&id).expect("it has that mark").marks.remove(mark);
    }
}
