//! Where images lie in a sequence, and from that each row's embedding, RoPE coordinates and attention mask.

use std::{ops::Range, sync::Arc};

use offload_kernels::Rope;

use crate::Batch;

/// An image's grid of patches or tokens, listed by square groups. Groups, and the cells in each, go in reading order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PatchGrid {
    /// Cells from top to bottom.
    pub rows: usize,
    /// Cells from left to right.
    pub columns: usize,
    /// Cells along each side of a group. It divides both numbers above.
    pub group: usize,
}

impl PatchGrid {
    /// How many cells it has.
    pub fn cells(&self) -> usize {
        self.rows * self.columns
    }

    /// The row and the column of a cell.
    pub fn place(&self, cell: usize) -> [usize; 2] {
        let (group, within) = (cell / self.group.pow(2), cell % self.group.pow(2));
        let groups_across = self.columns / self.group;
        [
            group / groups_across * self.group + within / self.group,
            group % groups_across * self.group + within % self.group,
        ]
    }
}

/// Consecutive positions of a sequence that hold an image, or one tile of it.
#[derive(Clone, Debug)]
pub struct ImageSpan {
    /// The first position.
    pub start: usize,
    /// A cell for each position.
    pub grid: PatchGrid,
    /// The embeddings, equally wide for each position. They may be missing while no step has these positions.
    pub values: Option<Arc<[f32]>>,
}

impl ImageSpan {
    /// Its positions.
    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.grid.cells()
    }
}

/// The rows that one sequence has in a batch, and all its images in order.
pub type SequenceImages = (Range<usize>, Arc<[ImageSpan]>);

impl Batch {
    fn spans_of(&self, row: usize) -> &[ImageSpan] {
        self.images.iter().find(|(rows, _)| rows.contains(&row)).map_or(&[], |(_, spans)| spans)
    }

    /// The image that a row is in, and its cell there.
    fn cell_of(&self, row: usize) -> Option<(&ImageSpan, usize)> {
        let position = self.rows[row].position as usize;
        let span = self.spans_of(row).iter().find(|span| span.positions().contains(&position))?;
        Some((span, position - span.start))
    }

    /// A row's embedding, if it is part of an image.
    pub(crate) fn image_values(&self, row: usize) -> Option<&[f32]> {
        let (span, cell) = self.cell_of(row)?;
        let values = span.values.as_deref().expect("a step checks its images");
        values.chunks(values.len() / span.grid.cells()).nth(cell)
    }

    /// How many rows of the same image follow a row.
    pub(crate) fn later_rows_of_image(&self, row: usize) -> usize {
        self.cell_of(row).map_or(0, |(span, cell)| span.grid.cells() - 1 - cell)
    }

    /// A row's three coordinates for `rope`. In multimodal RoPE, an image advances the position by its longer side.
    pub(crate) fn coordinates(&self, row: usize, rope: &Rope) -> [u32; 3] {
        let position = rope.lagged(self.rows[row].position) as usize;
        let spans = if rope.axes.is_empty() { &[] } else { self.spans_of(row) };
        let mut skipped = 0;
        for span in spans.iter().take_while(|span| span.start <= position) {
            if span.positions().contains(&position) {
                let [down, across] = span.grid.place(position - span.start);
                return [0, down, across].map(|offset| (span.start - skipped + offset) as u32);
            }
            skipped += span.grid.cells() - span.grid.rows.max(span.grid.columns);
        }
        [(position - skipped) as u32; 3]
    }
}
