//! The layout of a weight matrix in GPU memory, and how its input must be quantized.

use super::{SLICE_ALIGNMENT, Slice};
use crate::Format;

/// A row-major weight matrix on a GPU, in its stored format, or a stack of them [`Matrix::stride`] apart.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Matrix {
    /// The weights, and any scales.
    pub data: Slice,
    /// How they are stored.
    pub format: Format,
    /// Outputs. There may be more than one axis of a launch has blocks.
    pub rows: usize,
    /// Inputs: whole blocks, which for float formats is any number.
    pub columns: usize,
    /// The rows and columns of weights that one side scale multiplies, within
    /// [`Weight::takes_scales`](crate::Weight::takes_scales).
    ///
    /// The scales are rows of `f32`, whose counts round up, at [`Matrix::scales_offset`] within each matrix.
    pub scale_tile: Option<[usize; 2]>,
    /// Whether the slots of a stack count in steps of [`SLICE_ALIGNMENT`], so that its matrices may lie anywhere.
    pub is_scattered: bool,
}

impl Matrix {
    /// The first byte of a matrix's side scales.
    pub fn scales_offset(&self) -> usize {
        stored_bytes(self.format, [self.rows, self.columns], None)
    }

    /// The distance between the slots of a stack.
    pub fn stride(&self) -> usize {
        if self.is_scattered { SLICE_ALIGNMENT } else { self.bytes() }
    }

    fn bytes(&self) -> usize {
        stored_bytes(self.format, [self.rows, self.columns], self.scale_tile)
    }

    /// The format whose kernels unpack it. Only its input tells a plain format from its rotated twin.
    pub fn unpacked_as(&self) -> Format {
        match self.format {
            Format::W4Plain => Format::W4,
            Format::W8Plain => Format::W8,
            other => other,
        }
    }

    /// One matrix of a stack.
    pub fn slot(&self, slot: usize) -> Matrix {
        Matrix { data: self.data.part(slot * self.stride(), self.bytes()), ..*self }
    }
}

/// What one matrix and its side scales take of a device's memory.
pub fn stored_bytes(format: Format, [rows, columns]: [usize; 2], scale_tile: Option<[usize; 2]>) -> usize {
    let scales = scale_tile.map_or(0, |tile| rows.div_ceil(tile[0]) * columns.div_ceil(tile[1]));
    [rows * format.row_bytes(columns), 4 * scales].iter().map(|bytes| bytes.next_multiple_of(SLICE_ALIGNMENT)).sum()
}

/// How activations are quantized to int8 for the weights of an integer format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InputQuantization {
    /// With a scale for each group of 32, by [`Prepare`](super::Prepare).
    Groups,
    /// With a scale for each row, by [`QuantizeRows`](super::QuantizeRows).
    Rows,
    /// Likewise, after the Hadamard rotation.
    RotatedRows,
}

impl InputQuantization {
    /// `None` for a float format, which takes its input as it is.
    pub fn of(format: Format) -> Option<InputQuantization> {
        format.is_integer().then(|| match (format.has_row_scale(), format.is_rotated()) {
            (false, _) => InputQuantization::Groups,
            (true, false) => InputQuantization::Rows,
            (true, true) => InputQuantization::RotatedRows,
        })
    }
}
