//! Stores the token ids of sequences, for models with n-gram embeddings.
//!
//! They lie in pages that are numbered like the KV cache's, so they follow every fork and rewind.

use std::array::from_fn;

use offload_backends::Batch;
use offload_kernels::{NgramHash, PAGE_TOKENS};
use offload_placement::KvPool;

/// The token id at each position of each KV page.
pub(super) struct TokenPages(Vec<u32>);

impl TokenPages {
    pub fn new(pages: usize) -> Self {
        TokenPages(vec![0; pages * PAGE_TOKENS])
    }

    /// Keeps the tokens of a whole sequence in its `pages`.
    pub fn fill(&mut self, pages: &[u32], tokens: &[u32]) {
        for (&page, tokens) in pages.iter().zip(tokens.chunks(PAGE_TOKENS)) {
            self.0[page as usize * PAGE_TOKENS..][..tokens.len()].copy_from_slice(tokens);
        }
    }

    /// Keeps the tokens of a batch that has been filled, and tells it those before each.
    pub fn record(&mut self, batch: &mut Batch) {
        let paging = &batch.paging[KvPool::Context as usize];
        for &(from, to) in &paging.copies {
            let [from, to] = [from, to].map(|page| page as usize * PAGE_TOKENS);
            self.0.copy_within(from..from + PAGE_TOKENS, to);
        }
        for row in &batch.rows {
            let (pages, position) = (paging.pages_of(row), row.position as usize);
            let place = |position: usize| pages[position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS;
            self.0[place(position)] = row.token;
            let earlier = |back: usize| position.checked_sub(back + 1).map(|position| self.0[place(position)]);
            batch.earlier_tokens.push(from_fn(|back| earlier(back).unwrap_or(NgramHash::NO_TOKEN)));
        }
    }
}
