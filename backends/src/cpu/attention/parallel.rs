//! Divides dense or sparse attention between threads: by rows and heads in prefill, and by positions too in decode.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use offload_kernels::{
    PAGE_TOKENS, Phase,
    cpu::{Isa, Query, add_scaled},
};
use offload_placement::CpuWorkspace;

use super::{nth_range, sequences};
use crate::cpu::{
    memory::{SharedTable, block},
    workers::{ScratchBuffer, ThreadScratch, Workers},
};

/// The fewest pages that are worth a piece of their own.
const MIN_PART_PAGES: usize = 4;

/// Query heads that are worth a piece of their own, where very many read one KV head.
pub(super) const MIN_PIECE_HEADS: usize = 12;

/// An attention node as the threads see it: each row's queries, and the list of cached entries that it attends to.
pub(super) trait AttentionSource: Sync {
    /// An id for the row's list. Neighbouring rows with the same id share one pass over it.
    fn list_of(&self, row: usize) -> usize;
    /// The part of its list that the row sees.
    fn visible(&self, row: usize) -> Range<usize>;
    /// Writes one head of a row's queries, unscaled.
    fn query(&self, row: usize, head: usize, out: &mut [f32]);
    /// Lets `queries` attend to one KV head of the list of `last_row`, which is the last of their rows.
    fn attend(&self, last_row: usize, kv_head: usize, queries: &mut [Query], buffer: &mut ScratchBuffer);
}

/// One attention node's shape and output, with the sizes by which it is cut into pieces.
pub(super) struct ParallelAttention<'a, C> {
    pub source: &'a C,
    pub isa: Isa,
    pub heads: usize,
    pub kv_heads: usize,
    pub key_dim: usize,
    pub scale: f32,
    pub sinks: Option<&'a [f32]>,
    /// Queries that share one pass over the list.
    pub pass_queries: usize,
    /// In decode, the fewest heads that are worth a pass of their own.
    pub min_heads: usize,
    pub out: SharedTable<'a, f32>,
}

impl<C: AttentionSource> ParallelAttention<'_, C> {
    pub fn run(&self, workers: &mut Workers<'_>, rows: usize, partial: &mut [u8]) {
        match workers.phase {
            Phase::Prefill => self.prefill(workers, rows),
            Phase::Decode => {
                for wave in 0..rows.div_ceil(CpuWorkspace::ATTENTION_ROWS) {
                    let rows = block(wave, CpuWorkspace::ATTENTION_ROWS, rows);
                    self.decode(workers, rows, cast_slice_mut(partial));
                }
            }
        }
    }

    fn value_dim(&self) -> usize {
        self.out.width / self.heads
    }

    fn heads_per_kv(&self) -> usize {
        self.heads / self.kv_heads
    }

    /// Runs some query `heads` of `rows`, which read one KV head, and gives each to `finish` with its row and head.
    fn attend_rows(
        &self,
        [rows, heads, positions]: [Range<usize>; 3],
        scratch: &mut ThreadScratch,
        finish: impl Fn(usize, usize, &Query),
    ) {
        let count = rows.len() * heads.len();
        let kv_head = heads.start / self.heads_per_kv();
        let name = |index: usize| (rows.start + index / heads.len(), heads.start + index % heads.len());
        for pass in 0..count.div_ceil(self.pass_queries) {
            let names = block(pass, self.pass_queries, count).map(name);
            let queries = &mut scratch.queries[..names.len()];
            for (query, (row, head)) in queries.iter_mut().zip(names.clone()) {
                let visible = self.source.visible(row);
                let seen = visible.start.max(positions.start)..visible.end.min(positions.end);
                let vector = query.start(self.key_dim, seen);
                self.source.query(row, head, vector);
                vector.iter_mut().for_each(|value| *value *= self.scale);
                if let Some(sinks) = self.sinks.filter(|_| positions.contains(&visible.start)) {
                    query.add_sink(sinks[head]);
                }
            }
            self.source.attend(rows.end - 1, kv_head, queries, &mut scratch.buffer);
            for (query, (row, head)) in queries.iter().zip(names) {
                finish(row, head, query);
            }
        }
    }

    fn prefill(&self, workers: &mut Workers<'_>, rows: usize) {
        let group = self.heads_per_kv();
        // Three rows of 32, 64 or 128 heads make whole passes of 48.
        let block_rows = if 2 * group > self.pass_queries { 3 } else { self.pass_queries / group };
        let blocks = rows.div_ceil(block_rows);
        workers.team.run(self.kv_heads * blocks, |piece, scratch| {
            // Later rows see more, so they go first and the short pieces even out the end.
            let rows = block(blocks - 1 - piece % blocks, block_rows, rows);
            for rows in sequences(rows, |row| self.source.list_of(row)) {
                self.attend_rows(
                    [rows, nth_range(piece / blocks, group), 0..usize::MAX],
                    scratch,
                    |row, head, query| {
                        // SAFETY: each row and head is one piece's.
                        query.finish(unsafe { self.out.cells(row, nth_range(head, self.value_dim())) });
                    },
                );
            }
        });
    }

    /// Cuts a decoded row's positions into parts, which depend on its position alone.
    fn parts(&self, row: usize) -> impl ExactSizeIterator<Item = Range<usize>> + use<C> {
        let visible = self.source.visible(row);
        let pages = visible.start / PAGE_TOKENS..visible.end.div_ceil(PAGE_TOKENS);
        let size = pages.len().div_ceil(CpuWorkspace::ATTENTION_PARTS).max(MIN_PART_PAGES);
        pages.step_by(size).map(move |page| page * PAGE_TOKENS..(page + size) * PAGE_TOKENS)
    }

    fn decode(&self, workers: &mut Workers<'_>, rows: Range<usize>, partial: &mut [f32]) {
        let heads = self.heads;
        let kv_heads = self.kv_heads;
        let value_dim = self.value_dim();
        let group = self.heads_per_kv();
        let max_parts = rows.clone().map(|row| self.parts(row).len()).max().unwrap_or(0);
        // For each row and head, each part's result and then the logarithm of its weight.
        let results = SharedTable::new(partial, rows.len() * heads, max_parts * (value_dim + 1));
        let results_row = |row: usize, head: usize| (row - rows.start) * heads + head;
        // The heads of a KV head share their reading of it, so they are cut apart only to occupy every thread.
        let slices = workers.team.threads().div_ceil(rows.len() * kv_heads * max_parts);
        let slice_heads = group.div_ceil(slices.min(group / self.min_heads).max(1));
        let slices = group.div_ceil(slice_heads);
        workers.team.run(rows.len() * kv_heads * max_parts * slices, |piece, scratch| {
            let (piece, slice) = (piece / slices, block(piece % slices, slice_heads, group));
            let row = rows.start + piece / max_parts / kv_heads;
            let kv_head = piece / max_parts % kv_heads;
            let part = piece % max_parts;
            let Some(positions) = self.parts(row).nth(part) else { return };
            let heads = kv_head * group + slice.start..kv_head * group + slice.end;
            self.attend_rows([row..row + 1, heads, positions], scratch, |row, head, query| {
                // SAFETY: each row, head and part is one piece's.
                let result = unsafe { results.cells(results_row(row, head), nth_range(part, value_dim + 1)) };
                result[value_dim] = query.finish(&mut result[..value_dim]);
            });
        });
        let piece_heads = if max_parts == 1 { heads } else { group.min(MIN_PIECE_HEADS) };
        let pieces = heads.div_ceil(piece_heads);
        workers.team.run(rows.len() * pieces, |piece, _| {
            let row = rows.start + piece / pieces;
            for head in block(piece % pieces, piece_heads, heads) {
                // SAFETY: each row and head is one piece's.
                let (parts, out) =
                    unsafe { (results.row(results_row(row, head)), self.out.cells(row, nth_range(head, value_dim))) };
                self.merge(&parts[..self.parts(row).len() * (value_dim + 1)], out);
            }
        });
    }

    fn merge(&self, parts: &[f32], out: &mut [f32]) {
        let (value_dim, parts) = (out.len(), parts.chunks(out.len() + 1));
        let largest = parts.clone().map(|part| part[value_dim]).fold(f32::MIN, f32::max);
        let total: f32 = parts.clone().map(|part| (part[value_dim] - largest).exp()).sum();
        out.fill(0.0);
        for part in parts {
            add_scaled(self.isa, out, part, (part[value_dim] - largest).exp() / total);
        }
    }
}
