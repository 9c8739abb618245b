//! Runs sparse attention, where each row has its own list of entries: an indexer's choice, or a window and groups.

use std::ops::Range;

use offload_kernels::{
    Sparse, SparseValues, Visible,
    cpu::{EntryList, Isa, KvEntry, Query, attend_gathered},
    finished_groups,
};

use super::{
    PagedCache, nth_range,
    parallel::{AttentionSource, MIN_PIECE_HEADS, ParallelAttention},
};
use crate::{
    Row,
    cpu::{
        memory::{InputRows, SharedTable},
        workers::{MAX_QUERIES, ScratchBuffer, Workers},
    },
};

/// The operands of a sparse attention node. Its caches hold the batch's rows already.
pub(super) struct SparseNode<'a> {
    pub isa: Isa,
    pub shape: Sparse,
    /// Whether its products may be rounded to bf16.
    pub may_round: bool,
    pub rows: &'a [Row],
    pub cache: PagedCache<'a>,
    pub compressed: Option<PagedCache<'a>>,
    pub queries: InputRows<'a>,
    pub chosen: Option<InputRows<'a>>,
}

impl SparseNode<'_> {
    /// Returns the bytes of cache read.
    pub fn run(
        &self,
        workers: &mut Workers<'_>,
        sinks: Option<&[f32]>,
        out: SharedTable<'_, f32>,
        partial: &mut [u8],
    ) -> u64 {
        let Sparse { heads, kv_heads, key_dim, scale, .. } = self.shape;
        let isa = self.isa;
        let pass_queries = MAX_QUERIES;
        let min_heads = MIN_PIECE_HEADS;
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
        work.run(workers, self.rows.len(), partial);
        let entries: usize = (0..self.rows.len()).map(|row| self.visible(row).len()).sum();
        (entries * self.cache.entry_bytes()) as u64
    }

    /// Finds any entry of a row's list, by its index and its head.
    fn lookup<'s>(&'s self, row: usize) -> impl Fn(usize, usize) -> KvEntry<'s> {
        let chosen = self.chosen.map(|chosen| chosen.row(row));
        let row = &self.rows[row];
        let position = row.position as usize;
        let (from_groups, latest) = self.shape.visible.at(position);
        let ratio = match self.shape.visible {
            Visible::Chosen { ratio, .. } => ratio,
            Visible::Window { compressed, .. } => compressed.map_or(1, |compressed| compressed.ratio),
        };
        let finished = finished_groups(position, ratio);
        let group = move |rank: usize| chosen.map_or(rank, |chosen| chosen[rank].to_bits() as usize).min(finished - 1);
        move |index, head| match &self.compressed {
            _ if index >= from_groups => self.cache.entry(row, latest.start + index - from_groups, head),
            Some(compressed) => compressed.entry(row, group(index), head),
            None => self.cache.entry(row, group(index / ratio) * ratio + index % ratio, head),
        }
    }
}

impl AttentionSource for SparseNode<'_> {
    fn list_of(&self, row: usize) -> usize {
        row
    }

    fn visible(&self, row: usize) -> Range<usize> {
        0..self.shape.visible.count(self.rows[row].position as usize)
    }

    fn query(&self, row: usize, head: usize, out: &mut [f32]) {
        out.copy_from_slice(&self.queries.row(row)[nth_range(head, self.shape.key_dim)]);
    }

    fn attend(&self, row: usize, kv_head: usize, queries: &mut [Query], buffer: &mut ScratchBuffer) {
        let entry = self.lookup(row);
        let values = |index| entry(index, self.shape.kv_heads + kv_head);
        let list = EntryList {
            keys: &|index| entry(index, kv_head),
            values: if self.shape.values == SparseValues::Separate { Some(&values) } else { None },
            count: self.visible(row).end,
            key_dim: self.shape.key_dim,
            value_dim: self.shape.value_dim(),
            format: self.cache.pages.shape().format,
        };
        attend_gathered(self.isa, list, self.may_round, queries, buffer);
    }
}
