//! A view of one matrix, in place.

use std::ops::Range;

use crate::Format;

/// A row-major matrix in its stored format. Each row makes one output.
#[derive(Clone, Copy)]
pub struct Weight<'a> {
    format: Format,
    rows: usize,
    columns: usize,
    row_bytes: usize,
    bytes: &'a [u8],
}

impl<'a> Weight<'a> {
    /// Views the start of `bytes`, which needs no alignment.
    ///
    /// # Panics
    /// If a row is not whole blocks, or `bytes` is too short.
    pub fn new(format: Format, rows: usize, columns: usize, bytes: &'a [u8]) -> Self {
        assert!(columns.is_multiple_of(format.block_weights()), "{columns} is not whole {format} blocks");
        let row_bytes = format.row_bytes(columns);
        Weight { format, rows, columns, row_bytes, bytes: &bytes[..rows * row_bytes] }
    }

    /// How the weights are stored.
    pub fn format(&self) -> Format {
        self.format
    }

    /// The number of outputs.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The number of inputs.
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// The size of one row.
    pub fn row_bytes(&self) -> usize {
        self.row_bytes
    }

    /// All rows, as stored.
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// The matrix made of some of the rows.
    pub fn slice(&self, rows: Range<usize>) -> Weight<'a> {
        let bytes = &self.bytes[rows.start * self.row_bytes()..rows.end * self.row_bytes()];
        Weight { rows: rows.len(), bytes, ..*self }
    }
}
