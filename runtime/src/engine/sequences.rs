//! Sequences and the KV pages that they hold. Forks share pages until one of them writes.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap},
};

use offload_backends::BatchPages;
use offload_kernels::PAGE_TOKENS;
use offload_placement::Limits;

use super::EngineError;

/// The id of a sequence in an [`Engine`](super::Engine). Ids are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SequenceId(u64);

/// A sequence's length, and its KV pages in order.
struct Sequence {
    tokens: usize,
    pages: Vec<u32>,
}

/// An allocator of KV pages, with a reference count for each.
pub(super) struct PagePool {
    holders: Vec<u32>,
    /// The lowest goes first. So memory already touched is reused, and a GPU's expert cache keeps the far end.
    free: BinaryHeap<Reverse<u32>>,
    /// No page from this one on is held.
    end: usize,
}

impl PagePool {
    pub fn new(pages: usize) -> Self {
        PagePool { holders: vec![0; pages], free: (0..pages as u32).map(Reverse).collect(), end: 0 }
    }

    /// One more than the highest page that will be held after `taken` more have been allocated.
    pub fn end_after(&self, taken: usize) -> usize {
        self.end.max(self.holders.len() - self.free.len().saturating_sub(taken))
    }

    pub fn free_pages(&self) -> usize {
        self.free.len()
    }

    pub fn is_shared(&self, page: u32) -> bool {
        self.holders[page as usize] > 1
    }

    pub fn share(&mut self, page: u32) {
        self.holders[page as usize] += 1;
    }

    pub fn take(&mut self) -> u32 {
        let Reverse(page) = self.free.pop().expect("a step checks that its pages are free");
        self.holders[page as usize] = 1;
        self.end = self.end.max(page as usize + 1);
        page
    }

    pub fn release(&mut self, page: u32) {
        self.holders[page as usize] -= 1;
        if self.holders[page as usize] == 0 {
            self.free.push(Reverse(page));
            self.end = self.holders[..self.end].iter().rposition(|&holders| holders > 0).map_or(0, |last| last + 1);
        }
    }
}

/// The open sequences, and the pool of their KV pages for full attention.
pub(super) struct Sequences {
    open: HashMap<SequenceId, Sequence>,
    created: u64,
    pool: PagePool,
    sequence_pages: usize,
}

impl Sequences {
    pub fn new(limits: &Limits) -> Self {
        let pool = PagePool::new(limits.kv_pages());
        Sequences { open: HashMap::new(), created: 0, pool, sequence_pages: limits.sequence_pages() }
    }

    fn get(&self, id: SequenceId) -> Result<&Sequence, EngineError> {
        self.open.get(&id).ok_or(EngineError::UnknownSequence)
    }

    fn insert(&mut self, tokens: usize, mut pages: Vec<u32>) -> SequenceId {
        // Growing later must not allocate.
        pages.reserve_exact(self.sequence_pages - pages.len());
        self.created += 1;
        self.open.insert(SequenceId(self.created), Sequence { tokens, pages });
        SequenceId(self.created)
    }

    pub fn create(&mut self) -> SequenceId {
        self.insert(0, Vec::new())
    }

    pub fn fork(&mut self, id: SequenceId) -> Result<SequenceId, EngineError> {
        let parent = self.get(id)?;
        let (tokens, pages) = (parent.tokens, parent.pages.clone());
        for &page in &pages {
            self.pool.share(page);
        }
        Ok(self.insert(tokens, pages))
    }

    pub fn truncate(&mut self, id: SequenceId, tokens: usize) -> Result<(), EngineError> {
        let sequence = self.open.get_mut(&id).ok_or(EngineError::UnknownSequence)?;
        sequence.tokens = sequence.tokens.min(tokens);
        for page in sequence.pages.drain(sequence.tokens.div_ceil(PAGE_TOKENS)..).rev() {
            self.pool.release(page);
        }
        Ok(())
    }

    pub fn release(&mut self, id: SequenceId) -> Result<(), EngineError> {
        self.truncate(id, 0)?;
        self.open.remove(&id);
        Ok(())
    }

    pub fn len(&self, id: SequenceId) -> Result<usize, EngineError> {
        Ok(self.get(id)?.tokens)
    }

    pub fn free_pages(&self) -> usize {
        self.pool.free_pages()
    }

    /// See [`PagePool::end_after`].
    pub fn end_after(&self, taken: usize) -> usize {
        self.pool.end_after(taken)
    }

    /// The page that the next token would be written to, if another sequence holds it too.
    fn shared_tail(&self, sequence: &Sequence) -> Option<u32> {
        let tail = *sequence.pages.get(sequence.tokens / PAGE_TOKENS)?;
        self.pool.is_shared(tail).then_some(tail)
    }

    /// The free pages that it takes to grow each sequence by its number of tokens.
    pub fn pages_needed(&self, growth: impl Iterator<Item = (SequenceId, usize)> + Clone) -> usize {
        let growing = growth.filter(|(_, tokens)| *tokens > 0).map(|(id, tokens)| (&self.open[&id], tokens));
        let needs = growing.clone().enumerate().map(|(index, (sequence, tokens))| {
            // The last holder of a shared page keeps it.
            let copies = self.shared_tail(sequence).is_some_and(|tail| {
                let left = growing.clone().take(index).filter(|(other, _)| self.shared_tail(other) == Some(tail));
                left.count() + 1 < self.pool.holders[tail as usize] as usize
            });
            (sequence.tokens + tokens).div_ceil(PAGE_TOKENS) - sequence.pages.len() + usize::from(copies)
        });
        needs.sum()
    }

    /// Makes room for more tokens, and adds the sequence to a batch's `paging`.
    pub fn grow(&mut self, id: SequenceId, tokens: usize, paging: &mut BatchPages) {
        let shared = self.shared_tail(&self.open[&id]);
        let sequence = self.open.get_mut(&id).expect("a step checks its sequences");
        if let Some(tail) = shared {
            let own = self.pool.take();
            self.pool.release(tail);
            sequence.pages[sequence.tokens / PAGE_TOKENS] = own;
            paging.copies.push((tail, own));
        }
        sequence.tokens += tokens;
        sequence.pages.resize_with(sequence.tokens.div_ceil(PAGE_TOKENS), || self.pool.take());
        self.list(id, paging);
    }

    pub fn pages_of(&self, id: SequenceId) -> &[u32] {
        &self.open[&id].pages
    }

    /// Adds a sequence's pages to a batch's `paging`.
    pub fn list(&self, id: SequenceId, paging: &mut BatchPages) {
        paging.table.extend(self.pages_of(id));
    }
}
