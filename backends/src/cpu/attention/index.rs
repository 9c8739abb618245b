//! Runs sparse attention's indexer. Threads share the scoring of a few rows' groups, and then the rows' top-k choices.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use offload_kernels::{
    Indexer, PAGE_TOKENS,
    cpu::{IndexKeys, IndexRow, choose_largest, score_keys},
    finished_groups,
};
use offload_placement::CpuWorkspace;

use super::{PagedCache, sequences};
use crate::{
    Row,
    cpu::{
        memory::{InputRows, SharedTable, block},
        workers::Workers,
    },
};

/// Groups in a piece.
const PIECE_GROUPS: usize = 4 * PAGE_TOKENS;

/// The operands of an indexer node. Its cache holds the batch's keys already.
pub(super) struct IndexNode<'a> {
    pub shape: Indexer,
    pub rows: &'a [Row],
    pub cache: PagedCache<'a>,
    pub queries: InputRows<'a>,
    pub weights: Option<InputRows<'a>>,
    pub out: SharedTable<'a, f32>,
}

impl IndexNode<'_> {
    /// Returns the bytes of cache read.
    pub fn run(&self, workers: &mut Workers<'_>, partial: &mut [u8]) -> u64 {
        let mut keys_read = 0;
        for rows in sequences(0..self.rows.len(), |row| self.rows[row].pages as usize) {
            // Within its budget a row keeps every group, whatever their scores.
            let unscored = rows.clone().take_while(|&row| self.finished(row) <= self.shape.keep).count();
            workers.for_rows(unscored, |row| {
                // SAFETY: each row goes to one thread.
                let chosen: &mut [u32] = cast_slice_mut(unsafe { self.out.row(rows.start + row) });
                chosen.iter_mut().zip(0..).for_each(|(place, group)| *place = group);
            });
            for first in (rows.start + unscored..rows.end).step_by(CpuWorkspace::INDEX_ROWS) {
                let wave = first..rows.end.min(first + CpuWorkspace::INDEX_ROWS);
                keys_read += self.finished(wave.end - 1);
                self.choose(workers, wave, cast_slice_mut(partial));
            }
        }
        (keys_read * self.cache.entry_bytes()) as u64
    }

    fn finished(&self, row: usize) -> usize {
        finished_groups(self.rows[row].position as usize, self.shape.ratio)
    }

    /// Scores and chooses for some rows of one sequence.
    fn choose(&self, workers: &mut Workers<'_>, rows: Range<usize>, partial: &mut [f32]) {
        let isa = workers.isa;
        let last_row = &self.rows[rows.end - 1];
        let count = self.finished(rows.end - 1);
        // For each row, its scores and then as much room again.
        let table = SharedTable::new(partial, rows.len(), 2 * count);
        workers.team.run(count.div_ceil(PIECE_GROUPS), |piece, scratch| {
            let groups = block(piece, PIECE_GROUPS, count);
            let mut scorers: [IndexRow; CpuWorkspace::INDEX_ROWS] = Default::default();
            for (scorer, row) in scorers.iter_mut().zip(rows.clone()) {
                let columns = groups.start..self.finished(row).clamp(groups.start, groups.end);
                scorer.queries = self.queries.row(row);
                scorer.weights = self.weights.map(|weights| weights.row(row));
                // SAFETY: each run of groups is one piece's.
                scorer.scores = unsafe { table.cells(row - rows.start, columns) };
            }
            let lookup = &|group| self.cache.entry(last_row, group, 0);
            let keys = IndexKeys { lookup, dim: self.shape.head_dim, format: self.cache.pages.shape().format };
            score_keys(isa, keys, groups, &mut scorers[..rows.len()], &mut scratch.buffer);
        });
        workers.team.run(rows.len(), |index, _| {
            let (row, finished) = (rows.start + index, self.finished(rows.start + index));
            // SAFETY: each row is one piece's.
            let (buffer, chosen) = unsafe { (table.row(index), self.out.row(row)) };
            let (scores, spare) = buffer[..2 * finished].split_at_mut(finished);
            choose_largest(scores, spare, cast_slice_mut(chosen));
        });
    }
}
