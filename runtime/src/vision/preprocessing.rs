//! Image preprocessing: turns pixels into a vision tower's input, of normalized patches and position embeddings.

use offload_backends::{PatchGrid, Weights};
use offload_kernels::cpu::dequantize;
use offload_placement::{Program, TensorId};
use rayon::prelude::*;

use super::{ImageError, ImageLayout, Pixels, ResizeRule};
use crate::checkpoint::Problem;

/// The most pixels along a patch, and the most patches along a token.
pub const MAX_PATCH_SIDE: usize = 64;
/// All the patches of a part share a batch, and a GPU takes no longer one.
const MAX_PATCHES: usize = offload_placement::Limits::MAX_GPU_BATCH_ROWS;
/// SmolVLM's tokenizer names no more tiles in either direction.
const MAX_TILES: usize = 6;

/// The order of the pixel values within a patch.
#[derive(Clone, Copy, Debug)]
pub enum PixelOrder {
    /// Channel by channel, each repeated for `frames` frames.
    Planes { frames: usize },
    /// Each pixel's channels together.
    Interleaved,
}

/// A vision tower's learned position embeddings.
#[derive(Clone, Copy, Debug)]
pub enum PositionEmbedding {
    /// A square grid, which is interpolated to the image's size.
    Square { table: TensorId, side: usize },
    /// One for the column plus one for the row.
    Axes { tables: TensorId, length: usize },
}

/// A vision tower's preprocessing: its patch size, resizing, normalization and position embeddings.
#[derive(Clone, Copy, Debug)]
pub struct Preprocessing {
    /// The side of a patch, in pixels.
    pub patch: usize,
    /// The side of the square of patches that make one token.
    pub group: usize,
    pub sizing: ResizeRule,
    /// Each channel's mean and deviation, on a scale from 0 to 1.
    pub normalization: [[f32; 3]; 2],
    pub order: PixelOrder,
    pub positions: PositionEmbedding,
}

impl Preprocessing {
    /// The side of a token, in pixels.
    pub(super) fn cell(&self) -> usize {
        self.patch * self.group
    }

    /// The most tokens of one part of an image.
    pub(crate) fn most_tokens(&self) -> usize {
        self.sizing.most_tokens(self.cell())
    }

    /// Refuses sizes that no plan or table could hold.
    pub(crate) fn check(&self) -> Result<(), Problem> {
        let most = match self.positions {
            PositionEmbedding::Square { .. } => MAX_PATCHES / self.group.pow(2),
            PositionEmbedding::Axes { length, .. } => (length / self.group).min(MAX_PATCHES / self.group.pow(2)),
        };
        if !(1..=most).contains(&self.most_tokens()) {
            return Err(Problem::Invalid(format!(
                "this tower gives an image 1 to {most} tokens, not {}",
                self.most_tokens()
            )));
        }
        match self.sizing {
            ResizeRule::Tiles { tile, longest }
                if !tile.is_multiple_of(self.cell()) || !(1..=MAX_TILES * tile).contains(&longest) =>
            {
                Err(Problem::Unsupported(format!("cutting {longest} pixels into tiles of {tile}")))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn layout(&self, size: [usize; 2]) -> Result<ImageLayout, ImageError> {
        self.sizing.layout(size, self.cell())
    }

    /// The tokens of a part of this size.
    pub(crate) fn tokens(&self, [width, height]: [usize; 2]) -> PatchGrid {
        PatchGrid { rows: height / self.cell(), columns: width / self.cell(), group: 1 }
    }

    pub(super) fn patches(&self, [width, height]: [usize; 2]) -> PatchGrid {
        PatchGrid { rows: height / self.patch, columns: width / self.patch, group: self.group }
    }

    fn pixel_values(&self) -> usize {
        let frames = if let PixelOrder::Planes { frames } = self.order { frames } else { 1 };
        3 * self.patch.pow(2) * frames
    }

    /// The values of one patch: those of its pixels, and the embedding of its position.
    pub(super) fn width(&self, program: &Program) -> usize {
        let (PositionEmbedding::Square { table, .. } | PositionEmbedding::Axes { tables: table, .. }) = self.positions;
        self.pixel_values() + program[table].columns
    }

    /// The values of each patch of `part` in turn.
    pub(super) fn values(&self, part: &Pixels, program: &Program, weights: &Weights) -> Vec<f32> {
        let (grid, width) = (self.patches(part.size), self.width(program));
        let mut values = vec![0.0; grid.cells() * width];
        let new_row = || vec![0.0; width - self.pixel_values()];
        values.par_chunks_mut(width).enumerate().for_each_init(new_row, |stored, (cell, values)| {
            let (pixels, position) = values.split_at_mut(self.pixel_values());
            self.write_pixels(part, grid.place(cell), pixels);
            for (table, matrix, row, share) in self.position_terms(grid, grid.place(cell)) {
                dequantize(weights.matrix(program, table, matrix), row, stored);
                position.iter_mut().zip(&*stored).for_each(|(sum, value)| *sum += share * value);
            }
        });
        values
    }

    fn write_pixels(&self, part: &Pixels, [row, column]: [usize; 2], out: &mut [f32]) {
        let (side, [mean, deviation]) = (self.patch, self.normalization);
        let lines = (0..side).map(|y| part.run([column * side, row * side + y], side));
        for (pixel, bytes) in lines.flat_map(|line| line.chunks(3)).enumerate() {
            for channel in 0..3 {
                let value = (f32::from(bytes[channel]) / 255.0 - mean[channel]) / deviation[channel];
                match self.order {
                    PixelOrder::Interleaved => out[3 * pixel + channel] = value,
                    PixelOrder::Planes { frames } => {
                        (0..frames).for_each(|frame| out[(channel * frames + frame) * side * side + pixel] = value);
                    }
                }
            }
        }
    }

    /// The tensor, the matrix and the row of each embedding that a patch gets, and its share.
    fn position_terms(&self, grid: PatchGrid, [row, column]: [usize; 2]) -> Vec<(TensorId, usize, usize, f32)> {
        match self.positions {
            PositionEmbedding::Axes { tables, .. } => vec![(tables, 0, column, 1.0), (tables, 1, row, 1.0)],
            PositionEmbedding::Square { table, side } => {
                let across = neighbours(column, grid.columns, side);
                let in_row =
                    |(y, share): (usize, f32)| across.map(|(x, other)| (table, 0, y * side + x, share * other));
                neighbours(row, grid.rows, side).into_iter().flat_map(in_row).filter(|term| term.3 > 0.0).collect()
            }
        }
    }
}

/// Linear interpolation with aligned corners: the two nearest of `side` points to point `index` of `count`, and their
/// weights.
fn neighbours(index: usize, count: usize, side: usize) -> [(usize, f32); 2] {
    let place = (index * (side - 1)) as f32 / (count - 1).max(1) as f32;
    [(place as usize, 1.0 - place.fract()), ((place as usize + 1).min(side - 1), place.fract())]
}
