//! Cuts a matrix product into pieces: as large as they can be, while every thread still gets some.
//!
//! No cut changes a result, since each output is summed by one piece, in a fixed order.

use std::ops::Range;

use offload_kernels::{Weight, cpu::STRIP_ROWS};

use super::{memory::block, workers::BLOCK_ROWS};

/// Up to these many rows, memory is the limit, and it supplies two strips at once faster than one.
const STREAMED_ROWS: usize = 16;
/// Up to these many rows, a strip takes time in proportion to its height.
const FEW_ROWS: usize = 4;
/// With fewer rows in a block, unpacking the weights again would cost more than idle threads do.
const MIN_BLOCK_ROWS: usize = 32;
/// The fewest rows of weights in a strip. Kernels that work on more at once take as long as for those, and no longer.
const MIN_HEIGHT: usize = 8;

/// The size of the pieces into which a matmul is cut for the threads.
#[derive(Clone, Copy)]
pub(super) struct MatmulSplit {
    /// Rows of activations in a piece.
    pub block_rows: usize,
    /// Rows of weights in a strip.
    height: usize,
    /// One, or one from each half of the matrix.
    strips_per_piece: usize,
}

impl MatmulSplit {
    /// For `rows` rows of activations times matrices with `outputs` rows in all.
    pub fn new(threads: usize, rows: usize, outputs: usize) -> Self {
        let mut split = MatmulSplit::whole_strips(threads, rows, outputs);
        while rows <= FEW_ROWS && split.height > MIN_HEIGHT && split.pieces(outputs) < threads {
            split.height /= 2;
        }
        // Long pieces need to be several to a thread, or the last of them leave most threads waiting.
        while split.block_rows > MIN_BLOCK_ROWS && split.blocks(rows) * split.pieces(outputs) < 4 * threads {
            split.block_rows /= 2;
        }
        split
    }

    /// For results that are kept strip by strip.
    pub fn whole_strips(threads: usize, rows: usize, outputs: usize) -> Self {
        // Pieces with more rows take longer, so a thread needs more of them for the threads to end together.
        let min_strips = if rows <= FEW_ROWS { 4 * threads } else { 16 * threads };
        let paired = rows <= STREAMED_ROWS && outputs.div_ceil(STRIP_ROWS) >= min_strips;
        MatmulSplit { block_rows: BLOCK_ROWS, height: STRIP_ROWS, strips_per_piece: if paired { 2 } else { 1 } }
    }

    pub fn blocks(self, rows: usize) -> usize {
        rows.div_ceil(self.block_rows)
    }

    /// The pieces for one block of rows and one matrix.
    pub fn pieces(self, outputs: usize) -> usize {
        outputs.div_ceil(self.height * self.strips_per_piece)
    }

    /// The rows of the matrix in each of a piece's strips.
    pub fn strips(self, piece: usize, outputs: usize) -> impl Iterator<Item = Range<usize>> + Clone {
        let strips = (piece..outputs.div_ceil(self.height)).step_by(self.pieces(outputs));
        strips.map(move |strip| block(strip, self.height, outputs))
    }

    /// Where the strips of a matrix's first piece start, for the last piece of the matrix before it to fetch.
    pub fn starts(self, matrix: Option<Weight<'_>>) -> [Option<&[u8]>; 2] {
        let mut starts = [None; 2];
        if let Some(weight) = matrix {
            for (start, strip) in starts.iter_mut().zip(self.strips(0, weight.rows())) {
                *start = Some(&weight.bytes()[strip.start * weight.row_bytes()..]);
            }
        }
        starts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_cover_every_output_once() {
        for (threads, rows, outputs) in
            [(1, 1, 5), (2, 1, 32), (2, 1, 1000), (2, 300, 33), (64, 1, 1030), (64, 3, 9999)]
        {
            let split = MatmulSplit::new(threads, rows, outputs);
            let strips = (0..split.pieces(outputs)).flat_map(|piece| split.strips(piece, outputs));
            let mut covered: Vec<usize> = strips.flatten().collect();
            covered.sort_unstable();
            assert!(covered.into_iter().eq(0..outputs));
        }
    }

    #[test]
    fn sixty_four_threads_all_get_work_from_a_small_models_matrices() {
        for (rows, outputs) in
            [1, 4, 128, 512].into_iter().flat_map(|rows| [512, 1024, 2048].map(|outputs| (rows, outputs)))
        {
            let split = MatmulSplit::new(64, rows, outputs);
            assert!(split.blocks(rows) * split.pieces(outputs) >= 64, "{rows} rows, {outputs} outputs");
        }
    }
}
