//! Runs attention over all of a sequence's positions, or over a sliding window of them.

use std::ops::Range;

use offload_kernels::{
    Attention, PAGE_TOKENS, Pairing, Phase,
    cpu::{EntryList, Isa, Query, attend, attend_gathered, attend_rounded, rms_norm, rotate},
};
use offload_placement::Rows;

use super::{
    PagedCache, nth_range,
    parallel::{AttentionSource, MIN_PIECE_HEADS, ParallelAttention},
    sequences,
};
use crate::{
    Batch, Row,
    cpu::{
        memory::{InputRows, SharedTable, block},
        workers::{ScratchBuffer, Workers},
    },
};

/// Queries that share one pass over a KV page.
const QUERIES_PER_PASS: usize = 48;

/// The inputs from which queries, keys and values are made. Each pair is for the queries, then for the keys.
pub(super) enum AttentionInputs<'a> {
    Heads {
        queries: InputRows<'a>,
        /// The keys and the values, unless an earlier node has cached them.
        new_kv: Option<[InputRows<'a>; 2]>,
        /// The weights and the epsilon.
        norms: [Option<(&'a [f32], f32)>; 2],
    },
    /// One key head. The latent is its value too.
    Latent { latents: [InputRows<'a>; 2], rotary: [InputRows<'a>; 2] },
}

/// The operands of an attention node or a latent attention node.
pub(super) struct DenseNode<'a> {
    pub isa: Isa,
    pub shape: Attention,
    pub pairing: Pairing,
    /// Whether its products may be rounded to bf16.
    pub may_round: bool,
    /// The cosines and sines of each row of the batch.
    pub angles: InputRows<'a>,
    pub batch: &'a Batch,
    /// Which rows of the batch its operands have.
    pub rows: Rows,
    pub cache: PagedCache<'a>,
    pub operands: AttentionInputs<'a>,
}

const QUERIES: usize = 0;
const KEYS: usize = 1;

impl DenseNode<'_> {
    /// Returns the bytes of cache read.
    pub fn run(
        &self,
        workers: &mut Workers<'_>,
        sinks: Option<&[f32]>,
        out: SharedTable<'_, f32>,
        partial: &mut [u8],
    ) -> u64 {
        if !matches!(self.operands, AttentionInputs::Heads { new_kv: None, .. }) {
            self.store(workers);
        }
        let (Attention { heads, kv_heads, head_dim: key_dim, scale, .. }, rows) = (self.shape, self.row_count());
        let min_heads = if let AttentionInputs::Latent { .. } = self.operands { MIN_PIECE_HEADS } else { 2 };
        let (isa, pass_queries) = (self.isa, QUERIES_PER_PASS);
        let work = ParallelAttention {
            source: self,
            isa,
            heads,
            kv_heads,
            key_dim,
            scale,
            sinks,
            pass_queries,
            min_heads,
            out,
        };
        work.run(workers, rows, partial);

        let positions_read: usize = match self.batch.phase {
            Phase::Prefill => sequences(0..rows, |row| self.list_of(row))
                .map(|rows| self.visible(rows.end - 1).end - self.visible(rows.start).start)
                .sum(),
            Phase::Decode => (0..rows).map(|row| self.visible(row).len()).sum(),
        };
        (positions_read * self.cache.entry_bytes()) as u64
    }

    fn row_count(&self) -> usize {
        self.batch.count(self.rows)
    }

    /// The place in the batch of a row of the operands.
    fn batch_row(&self, row: usize) -> usize {
        match self.rows {
            Rows::All => row,
            Rows::Wanted => self.batch.wanted[row] as usize,
        }
    }

    fn entry(&self, row: usize) -> &Row {
        &self.batch.rows[self.batch_row(row)]
    }

    /// A head's place in a row of values or results.
    fn head(&self, head: usize) -> Range<usize> {
        nth_range(head, self.shape.value_dim)
    }

    /// Norms and rotates one head of the queries or the keys.
    fn prepare(&self, input: usize, row: usize, head: usize, out: &mut [f32]) {
        let rotated = match &self.operands {
            AttentionInputs::Heads { queries, new_kv, norms } => {
                let heads = match new_kv {
                    Some([keys, _]) if input == KEYS => keys,
                    _ => queries,
                };
                let values = &heads.row(row)[nth_range(head, self.shape.head_dim)];
                match norms[input] {
                    Some((weight, eps)) => rms_norm(self.isa, values, Some(weight), eps, out),
                    None => out.copy_from_slice(values),
                }
                out
            }
            AttentionInputs::Latent { latents, rotary } => {
                let (latent, rest) = out.split_at_mut(self.shape.value_dim);
                latent.copy_from_slice(&latents[input].row(row)[self.head(head)]);
                rest.copy_from_slice(&rotary[input].row(row)[nth_range(head, rest.len())]);
                rest
            }
        };
        rotate(self.isa, rotated, self.pairing, self.angles.row(self.batch_row(row)));
    }

    fn store(&self, workers: &mut Workers<'_>) {
        // Neighbouring positions share cache lines, so a piece takes a page's worth of them.
        let rows = self.row_count();
        let blocks = self.row_count().div_ceil(PAGE_TOKENS);
        workers.team.run(self.shape.kv_heads * blocks, |piece, _| {
            let head = piece / blocks;
            let key = &mut [0.0; Query::MAX_DIM][..self.shape.head_dim];
            for index in block(piece % blocks, PAGE_TOKENS, rows) {
                let row = self.entry(index);
                let page = *self.cache.paging.pages_of(row).last().expect("a row lies in a page");
                self.prepare(KEYS, index, head, key);
                let vectors: &[&[f32]] = match &self.operands {
                    AttentionInputs::Heads { new_kv: Some([_, values]), .. } => {
                        &[key, &values.row(index)[self.head(head)]]
                    }
                    _ => &[key],
                };
                // SAFETY: each row has a position of its own, each head and row is one piece's, and nothing attends yet.
                unsafe { self.cache.pages.store(self.isa, page, row.position as usize, head, vectors) };
            }
        });
    }
}

impl AttentionSource for DenseNode<'_> {
    fn list_of(&self, row: usize) -> usize {
        self.entry(row).pages as usize
    }

    fn visible(&self, row: usize) -> Range<usize> {
        let position = self.entry(row).position as usize;
        let ahead = if self.shape.is_causal { 0 } else { self.batch.later_rows_of_image(self.batch_row(row)) };
        self.shape.first_visible(position)..position + ahead + 1
    }

    fn query(&self, row: usize, head: usize, out: &mut [f32]) {
        self.prepare(QUERIES, row, head, out);
    }

    fn attend(&self, last_row: usize, kv_head: usize, queries: &mut [Query], buffer: &mut ScratchBuffer) {
        let (row, cache) = (self.entry(last_row), &self.cache.pages);
        let pages = self.cache.paging.pages_up_to(row, self.visible(last_row).end - 1);
        match self.operands {
            AttentionInputs::Heads { .. } if self.may_round => {
                attend_rounded(self.isa, cache, pages, kv_head, queries, buffer)
            }
            AttentionInputs::Heads { .. } => attend(self.isa, cache, pages, kv_head, queries),
            AttentionInputs::Latent { .. } => {
                let list = EntryList {
                    keys: &|position| self.cache.entry(row, position, kv_head),
                    values: None,
                    count: row.position as usize + 1,
                    key_dim: self.shape.head_dim,
                    value_dim: self.shape.value_dim,
                    format: cache.shape().format,
                };
                attend_gathered(self.isa, list, self.may_round, queries, buffer);
            }
        }
    }
}
