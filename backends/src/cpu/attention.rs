//! An attention node: caching the batch's keys and values, then sharing its queries between threads.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use offload_kernels::{
    Attention, PAGE_TOKENS, Pairing, Phase,
    cpu::{Isa, KvPages, Query, add_scaled, attend, rms_norm, rotate},
};
use offload_placement::CpuWorkspace;

use super::{
    memory::{Input, Table, block},
    workers::{BLOCK_QUERIES, Workers},
};
use crate::Batch;

/// The fewest pages that are worth a piece of their own.
const LEAST_PART_PAGES: usize = 4;

/// One node's operands.
pub(super) struct Block<'a> {
    pub isa: Isa,
    pub shape: Attention,
    pub pairing: Pairing,
    /// For queries and for keys: the weights and the epsilon.
    pub head_norms: Option<[(&'a [f32], f32); 2]>,
    /// Each row's cosines and sines.
    pub angles: Input<'a>,
    pub batch: &'a Batch,
    pub cache: KvPages<'a>,
    /// Queries, keys and values.
    pub inputs: [Input<'a>; 3],
    pub out: Table<'a, f32>,
}

const QUERIES: usize = 0;
const KEYS: usize = 1;
const VALUES: usize = 2;

impl Block<'_> {
    /// Returns the bytes of cache read.
    pub fn run(&self, workers: &mut Workers<'_>, partial: &mut [u8]) -> u64 {
        self.store(workers);
        let rows = self.batch.rows.len();
        let positions_read: usize = match self.batch.phase {
            Phase::Prefill => {
                self.attend_prompt(workers);
                self.sequences(0..rows)
                    .map(|rows| self.visible(rows.end - 1).end - self.visible(rows.start).start)
                    .sum()
            }
            Phase::Decode => {
                for wave in 0..rows.div_ceil(CpuWorkspace::ATTENTION_ROWS) {
                    self.attend_generated(
                        workers,
                        block(wave, CpuWorkspace::ATTENTION_ROWS, rows),
                        cast_slice_mut(partial),
                    );
                }
                (0..rows).map(|row| self.visible(row).len()).sum()
            }
        };
        (positions_read * self.cache.shape().page_bytes() / PAGE_TOKENS) as u64
    }

    fn head(&self, head: usize) -> Range<usize> {
        head * self.shape.head_dim..(head + 1) * self.shape.head_dim
    }

    fn heads_per_kv(&self) -> usize {
        self.shape.heads / self.shape.kv_heads
    }

    fn visible(&self, row: usize) -> Range<usize> {
        let position = self.batch.rows[row].position as usize;
        self.shape.first_visible(position)..position + 1
    }

    /// Cuts `rows` where the sequence changes.
    fn sequences(&self, rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        self.batch.rows[rows.clone()].chunk_by(|a, b| a.pages == b.pages).scan(rows.start, |start, run| {
            *start += run.len();
            Some(*start - run.len()..*start)
        })
    }

    /// Norms and rotates one head of the queries or the keys.
    fn prepare(&self, input: usize, row: usize, head: usize, out: &mut [f32]) {
        let values = &self.inputs[input].row(row)[self.head(head)];
        match self.head_norms {
            Some(norms) => rms_norm(self.isa, values, norms[input].0, norms[input].1, out),
            None => out.copy_from_slice(values),
        }
        rotate(self.isa, out, self.pairing, self.angles.row(row));
    }

    fn store(&self, workers: &mut Workers<'_>) {
        // Neighbouring positions share cache lines, so a piece takes a page's worth of them.
        let (rows, blocks) = (self.batch.rows.len(), self.batch.rows.len().div_ceil(PAGE_TOKENS));
        workers.team.run(self.shape.kv_heads * blocks, |piece, _| {
            let (head, key) = (piece / blocks, &mut [0.0; Attention::MAX_HEAD_DIM][..self.shape.head_dim]);
            for index in block(piece % blocks, PAGE_TOKENS, rows) {
                let (row, value) = (&self.batch.rows[index], &self.inputs[VALUES].row(index)[self.head(head)]);
                let page = *self.batch.pages_of(row).last().expect("a row lies in a page");
                self.prepare(KEYS, index, head, key);
                // SAFETY: each row has a position of its own, each head and row is one piece's, and nothing attends yet.
                unsafe { self.cache.store(self.isa, page, row.position as usize, head, [key, value]) };
            }
        });
    }

    /// Runs every query head of `rows` that reads `kv_head`, and gives each to `finish` with its row and head.
    fn attend_rows(
        &self,
        rows: Range<usize>,
        kv_head: usize,
        positions: Range<usize>,
        queries: &mut [Query; BLOCK_QUERIES],
        finish: impl Fn(usize, usize, &Query),
    ) {
        let (group, pages) = (self.heads_per_kv(), self.batch.pages_of(&self.batch.rows[rows.end - 1]));
        let name = |index: usize| (rows.start + index / group, kv_head * group + index % group);
        for turn in 0..(rows.len() * group).div_ceil(BLOCK_QUERIES) {
            let names = block(turn, BLOCK_QUERIES, rows.len() * group).map(name);
            let queries = &mut queries[..names.len()];
            for (query, (row, head)) in queries.iter_mut().zip(names.clone()) {
                let visible = self.visible(row);
                let vector = query
                    .start(self.shape.head_dim, visible.start.max(positions.start)..visible.end.min(positions.end));
                self.prepare(QUERIES, row, head, vector);
                vector.iter_mut().for_each(|value| *value *= self.shape.scale);
            }
            attend(self.isa, &self.cache, pages, kv_head, queries);
            queries.iter().zip(names).for_each(|(query, (row, head))| finish(row, head, query));
        }
    }

    fn attend_prompt(&self, workers: &mut Workers<'_>) {
        let (rows, block_rows) = (self.batch.rows.len(), (BLOCK_QUERIES / self.heads_per_kv()).max(1));
        let blocks = rows.div_ceil(block_rows);
        workers.team.run(self.shape.kv_heads * blocks, |piece, scratch| {
            // Later rows see more, so they go first and the short pieces even out the end.
            for rows in self.sequences(block(blocks - 1 - piece % blocks, block_rows, rows)) {
                self.attend_rows(rows, piece / blocks, 0..usize::MAX, &mut scratch.queries, |row, head, query| {
                    // SAFETY: each row and head is one piece's.
                    query.finish(unsafe { self.out.cells(row, self.head(head)) });
                });
            }
        });
    }

    /// A generated row's positions in parts, which depend on its position alone.
    fn parts(&self, row: usize) -> impl ExactSizeIterator<Item = Range<usize>> + use<> {
        let visible = self.visible(row);
        let pages = visible.start / PAGE_TOKENS..visible.end.div_ceil(PAGE_TOKENS);
        let size = pages.len().div_ceil(CpuWorkspace::ATTENTION_PARTS).max(LEAST_PART_PAGES);
        pages.step_by(size).map(move |page| page * PAGE_TOKENS..(page + size) * PAGE_TOKENS)
    }

    fn attend_generated(&self, workers: &mut Workers<'_>, rows: Range<usize>, partial: &mut [f32]) {
        let Attention { heads, kv_heads, head_dim, .. } = self.shape;
        let most_parts = rows.clone().map(|row| self.parts(row).len()).max().unwrap_or(0);
        // For each row and head, each part's result and then the logarithm of its weight.
        let results = Table::new(partial, rows.len() * heads, most_parts * (head_dim + 1));
        let results_row = |row: usize, head: usize| (row - rows.start) * heads + head;
        workers.team.run(rows.len() * kv_heads * most_parts, |piece, scratch| {
            let (row, kv_head, part) =
                (rows.start + piece / most_parts / kv_heads, piece / most_parts % kv_heads, piece % most_parts);
            let Some(positions) = self.parts(row).nth(part) else { return };
            self.attend_rows(row..row + 1, kv_head, positions, &mut scratch.queries, |row, head, query| {
                // SAFETY: each row, head and part is one piece's.
                let result = unsafe { results.cells(results_row(row, head), block(part, head_dim + 1, usize::MAX)) };
                result[head_dim] = query.finish(&mut result[..head_dim]);
            });
        });
        let pieces = if most_parts == 1 { 1 } else { kv_heads };
        workers.team.run(rows.len() * pieces, |piece, _| {
            let row = rows.start + piece / pieces;
            for head in block(piece % pieces, heads / pieces, heads) {
                // SAFETY: each row and head is one piece's.
                let (parts, out) =
                    unsafe { (results.row(results_row(row, head)), self.out.cells(row, self.head(head))) };
                self.merge(&parts[..self.parts(row).len() * (head_dim + 1)], out);
            }
        });
    }

    fn merge(&self, parts: &[f32], out: &mut [f32]) {
        let (head_dim, parts) = (out.len(), parts.chunks(out.len() + 1));
        let largest = parts.clone().map(|part| part[head_dim]).fold(f32::MIN, f32::max);
        let total: f32 = parts.clone().map(|part| (part[head_dim] - largest).exp()).sum();
        out.fill(0.0);
        parts.for_each(|part| add_scaled(self.isa, out, part, (part[head_dim] - largest).exp() / total));
    }
}
