//! Cache blocking for the VBMI decode kernel: the order in which it reads weights, and what it prefetches meanwhile.
//!
//! Rows are read from start to end while their activations fit in the first-level cache. Past that, a chunk of every
//! row is read, and then the next chunk.

use std::ops::Range;

/// The most bytes of activations that stay in that cache beside the weights that are on their way.
const CACHED_BYTES: usize = 28 << 10;
/// More than that are cut into chunks of this size.
const CHUNK_BYTES: usize = 14 << 10;

/// How rows of weights are cut into chunks of columns, and how far ahead they are prefetched.
#[derive(Clone, Copy)]
pub(super) struct ReadOrder {
    row_bytes: usize,
    pair_bytes: usize,
    /// Whole pairs of spans in a row.
    pairs: usize,
    pub chunks: usize,
    /// Pairs in each chunk but the last.
    chunk_pairs: usize,
    /// How far ahead weights are fetched: in bytes if there is one chunk, and otherwise in rows.
    distance: usize,
}

/// The weights to prefetch during one chunk of a row.
#[derive(Clone, Copy)]
pub(super) struct PrefetchTarget {
    /// Its offset from the start of that row. It may wrap around to an earlier row.
    pub offset: usize,
    /// How much longer it is than the chunk.
    pub extra: usize,
}

impl ReadOrder {
    /// `input_bytes` is the size of all the activations for a pair of spans, and `distance` is in bytes.
    pub fn new(row_bytes: usize, pair_bytes: usize, pairs: usize, input_bytes: usize, distance: usize) -> ReadOrder {
        if pairs * input_bytes <= CACHED_BYTES {
            return ReadOrder { row_bytes, pair_bytes, pairs, chunks: 1, chunk_pairs: pairs, distance };
        }
        let chunk_pairs = pairs.div_ceil(pairs.div_ceil(CHUNK_BYTES / input_bytes));
        let distance = distance.div_ceil(chunk_pairs * pair_bytes);
        ReadOrder { row_bytes, pair_bytes, pairs, chunks: pairs.div_ceil(chunk_pairs), chunk_pairs, distance }
    }

    #[inline(always)]
    pub fn pairs(&self, chunk: usize) -> Range<usize> {
        chunk * self.chunk_pairs..self.pairs.min((chunk + 1) * self.chunk_pairs)
    }

    /// What a chunk of a block of `rows` prefetches: how many rows take the first target. The rest take the second.
    #[inline(always)]
    pub fn ahead(&self, chunk: usize, rows: usize) -> (usize, [PrefetchTarget; 2]) {
        if self.chunks == 1 {
            return (rows, [PrefetchTarget { offset: self.distance, extra: 0 }; 2]);
        }
        let distance = self.distance.min(rows);
        let ahead = |later_chunk: usize, rows_back: usize| PrefetchTarget {
            offset: (distance * self.row_bytes + self.start(later_chunk)).wrapping_sub(rows_back * self.row_bytes),
            // A chunk need not start on a cache line, so it may touch one more than its size fills.
            extra: self.bytes(later_chunk).saturating_sub(self.bytes(chunk)) + 1,
        };
        let beyond = if chunk + 1 < self.chunks { ahead(chunk + 1, rows) } else { ahead(0, 0) };
        (rows - distance, [ahead(chunk, 0), beyond])
    }

    #[inline(always)]
    fn start(&self, chunk: usize) -> usize {
        chunk * self.chunk_pairs * self.pair_bytes
    }

    #[inline(always)]
    fn bytes(&self, chunk: usize) -> usize {
        if chunk + 1 == self.chunks { self.row_bytes - self.start(chunk) } else { self.chunk_pairs * self.pair_bytes }
    }
}
