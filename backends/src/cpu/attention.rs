//! An attention node: caching the batch's keys and values, then sharing its queries between threads.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use offload_kernels::{
    Attention, PAGE_TOKENS, Pairing, Phase,
    cpu::{Isa, KvPages, Query, add_scaled, attend, attend_latent, attend_rounded, rms_norm, rotate},
};
use offload_placement::{CpuWorkspace, Rows};

use super::{
    memory::{Input, Table, block},
    workers::{BLOCK_QUERIES, Scratch, Workers},
};
use crate::{Batch, Paging, Row};

/// The fewest pages that are worth a piece of their own.
const LEAST_PART_PAGES: usize = 4;

/// Query heads that are worth a piece of their own, where very many read one KV head.
const LEAST_PIECE_HEADS: usize = 12;

/// What queries, keys and values are made of. Each pair is for the queries, then for the keys.
pub(super) enum Operands<'a> {
    Heads {
        queries: Input<'a>,
        /// The keys and the values, unless an earlier node has cached them.
        new_kv: Option<[Input<'a>; 2]>,
        /// The weights and the epsilon.
        norms: [Option<(&'a [f32], f32)>; 2],
    },
    /// One key head. The latent is its value too.
    Latent { latents: [Input<'a>; 2], rotary: [Input<'a>; 2] },
}

/// One node's operands.
pub(super) struct AttentionNode<'a> {
    pub isa: Isa,
    pub shape: Attention,
    pub pairing: Pairing,
    /// Whether its products may be rounded to bf16.
    pub rounds: bool,
    /// The cosines and sines of each row of the batch.
    pub angles: Input<'a>,
    pub sinks: Option<&'a [f32]>,
    pub batch: &'a Batch,
    /// Which rows of the batch its operands have.
    pub rows: Rows,
    pub paging: &'a Paging,
    pub cache: KvPages<'a>,
    pub operands: Operands<'a>,
    pub out: Table<'a, f32>,
}

const QUERIES: usize = 0;
const KEYS: usize = 1;

impl AttentionNode<'_> {
    /// Returns the bytes of cache read.
    pub fn run(&self, workers: &mut Workers<'_>, partial: &mut [u8]) -> u64 {
        if !matches!(self.operands, Operands::Heads { new_kv: None, .. }) {
            self.store(workers);
        }
        let rows = self.row_count();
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
        block(head, self.shape.value_dim, usize::MAX)
    }

    fn heads_per_kv(&self) -> usize {
        self.shape.heads / self.shape.kv_heads
    }

    fn visible(&self, row: usize) -> Range<usize> {
        let position = self.entry(row).position as usize;
        self.shape.first_visible(position)..position + 1
    }

    /// Cuts `rows` where the sequence changes.
    fn sequences(&self, rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let sequence_from = move |first: usize| {
            let length = (first..rows.end).take_while(|&row| self.entry(row).pages == self.entry(first).pages).count();
            (length > 0).then_some(first..first + length)
        };
        std::iter::successors(sequence_from(rows.start), move |last| sequence_from(last.end))
    }

    /// Norms and rotates one head of the queries or the keys.
    fn prepare(&self, input: usize, row: usize, head: usize, out: &mut [f32]) {
        let rotated = match &self.operands {
            Operands::Heads { queries, new_kv, norms } => {
                let heads = match new_kv {
                    Some([keys, _]) if input == KEYS => keys,
                    _ => queries,
                };
                let values = &heads.row(row)[block(head, self.shape.head_dim, usize::MAX)];
                match norms[input] {
                    Some((weight, eps)) => rms_norm(self.isa, values, Some(weight), eps, out),
                    None => out.copy_from_slice(values),
                }
                out
            }
            Operands::Latent { latents, rotary } => {
                let (latent, rest) = out.split_at_mut(self.shape.value_dim);
                latent.copy_from_slice(&latents[input].row(row)[self.head(head)]);
                rest.copy_from_slice(&rotary[input].row(row)[block(head, rest.len(), usize::MAX)]);
                rest
            }
        };
        rotate(self.isa, rotated, self.pairing, self.angles.row(self.batch_row(row)));
    }

    fn store(&self, workers: &mut Workers<'_>) {
        // Neighbouring positions share cache lines, so a piece takes a page's worth of them.
        let (rows, blocks) = (self.row_count(), self.row_count().div_ceil(PAGE_TOKENS));
        workers.team.run(self.shape.kv_heads * blocks, |piece, _| {
            let (head, key) = (piece / blocks, &mut [0.0; Query::MAX_DIM][..self.shape.head_dim]);
            for index in block(piece % blocks, PAGE_TOKENS, rows) {
                let row = self.entry(index);
                let page = *self.paging.pages_of(row).last().expect("a row lies in a page");
                self.prepare(KEYS, index, head, key);
                let vectors: &[&[f32]] = match &self.operands {
                    Operands::Heads { new_kv: Some([_, values]), .. } => &[key, &values.row(index)[self.head(head)]],
                    _ => &[key],
                };
                // SAFETY: each row has a position of its own, each head and row is one piece's, and nothing attends yet.
                unsafe { self.cache.store(self.isa, page, row.position as usize, head, vectors) };
            }
        });
    }

    /// Runs some query `heads` of `rows`, which read one KV head, and gives each to `finish` with its row and head.
    fn attend_rows(
        &self,
        [rows, heads, positions]: [Range<usize>; 3],
        scratch: &mut Scratch,
        finish: impl Fn(usize, usize, &Query),
    ) {
        let (count, pages) = (rows.len() * heads.len(), self.paging.pages_of(self.entry(rows.end - 1)));
        let kv_head = heads.start / self.heads_per_kv();
        let name = |index: usize| (rows.start + index / heads.len(), heads.start + index % heads.len());
        for turn in 0..count.div_ceil(BLOCK_QUERIES) {
            let names = block(turn, BLOCK_QUERIES, count).map(name);
            let queries = &mut scratch.queries[..names.len()];
            for (query, (row, head)) in queries.iter_mut().zip(names.clone()) {
                let visible = self.visible(row);
                let vector = query
                    .start(self.shape.head_dim, visible.start.max(positions.start)..visible.end.min(positions.end));
                self.prepare(QUERIES, row, head, vector);
                vector.iter_mut().for_each(|value| *value *= self.shape.scale);
                if let Some(sinks) = self.sinks.filter(|_| positions.contains(&visible.start)) {
                    query.add_sink(sinks[head]);
                }
            }
            match self.operands {
                Operands::Heads { .. } if self.rounds => {
                    attend_rounded(self.isa, &self.cache, pages, kv_head, queries, &mut scratch.room)
                }
                Operands::Heads { .. } => attend(self.isa, &self.cache, pages, kv_head, queries),
                Operands::Latent { .. } => {
                    attend_latent(self.isa, &self.cache, pages, self.shape.value_dim, queries, &mut scratch.room)
                }
            }
            queries.iter().zip(names).for_each(|(query, (row, head))| finish(row, head, query));
        }
    }

    fn attend_prompt(&self, workers: &mut Workers<'_>) {
        let (rows, group) = (self.row_count(), self.heads_per_kv());
        // Three rows of 32, 64 or 128 heads make whole turns.
        let block_rows = if 2 * group > BLOCK_QUERIES { 3 } else { BLOCK_QUERIES / group };
        let blocks = rows.div_ceil(block_rows);
        workers.team.run(self.shape.kv_heads * blocks, |piece, scratch| {
            // Later rows see more, so they go first and the short pieces even out the end.
            for rows in self.sequences(block(blocks - 1 - piece % blocks, block_rows, rows)) {
                let heads = block(piece / blocks, group, usize::MAX);
                self.attend_rows([rows, heads, 0..usize::MAX], scratch, |row, head, query| {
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
        let (Attention { heads, kv_heads, value_dim: head_dim, .. }, group) = (self.shape, self.heads_per_kv());
        let most_parts = rows.clone().map(|row| self.parts(row).len()).max().unwrap_or(0);
        // For each row and head, each part's result and then the logarithm of its weight.
        let results = Table::new(partial, rows.len() * heads, most_parts * (head_dim + 1));
        let results_row = |row: usize, head: usize| (row - rows.start) * heads + head;
        // The heads of a KV head share their reading of it, so they are cut apart only to occupy every thread.
        let slices = workers.team.threads().div_ceil(rows.len() * kv_heads * most_parts);
        let least_heads = if let Operands::Latent { .. } = self.operands { LEAST_PIECE_HEADS } else { 2 };
        let slice_heads = group.div_ceil(slices.min(group / least_heads).max(1));
        let slices = group.div_ceil(slice_heads);
        workers.team.run(rows.len() * kv_heads * most_parts * slices, |piece, scratch| {
            let (piece, slice) = (piece / slices, block(piece % slices, slice_heads, group));
            let (row, kv_head, part) =
                (rows.start + piece / most_parts / kv_heads, piece / most_parts % kv_heads, piece % most_parts);
            let Some(positions) = self.parts(row).nth(part) else { return };
            let heads = kv_head * group + slice.start..kv_head * group + slice.end;
            self.attend_rows([row..row + 1, heads, positions], scratch, |row, head, query| {
                // SAFETY: each row, head and part is one piece's.
                let result = unsafe { results.cells(results_row(row, head), block(part, head_dim + 1, usize::MAX)) };
                result[head_dim] = query.finish(&mut result[..head_dim]);
            });
        });
        let piece_heads = if most_parts == 1 { heads } else { group.min(LEAST_PIECE_HEADS) };
        let pieces = heads.div_ceil(piece_heads);
        workers.team.run(rows.len() * pieces, |piece, _| {
            let row = rows.start + piece / pieces;
            for head in block(piece % pieces, piece_heads, heads) {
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
