//! A borrowed view of one weight matrix, in its stored format.

use std::ops::Range;

use crate::Format;

/// A borrowed row-major weight matrix in its stored format. Each row makes one output.
#[derive(Clone, Copy)]
pub struct Weight<'a> {
    format: Format,
    rows: usize,
    columns: usize,
    row_bytes: usize,
    bytes: &'a [u8],
    scales: Option<Scales<'a>>,
}

/// Scales that are stored apart from the weights, one for each tile, as in FP8 checkpoints.
#[derive(Clone, Copy)]
struct Scales<'a> {
    values: &'a [[u8; 4]],
    tile: [u32; 2],
    /// How many rows of the scaled matrix lie before this view.
    rows_before: u32,
}

impl<'a> Weight<'a> {
    /// Views the start of `bytes`, which needs no alignment.
    ///
    /// # Panics
    /// If a row is not whole blocks, or `bytes` is too short.
    #[inline]
    pub fn new(format: Format, rows: usize, columns: usize, bytes: &'a [u8]) -> Self {
        assert!(columns & (format.block_weights() - 1) == 0, "{columns} is not whole {format} blocks");
        let row_bytes = format.row_bytes(columns);
        Weight { format, rows, columns, row_bytes, bytes: &bytes[..rows * row_bytes], scales: None }
    }

    /// Whether the kernels take a scale for each `tile` of rows by columns. Only F8_E4M3 may have several in a row.
    pub fn takes_scales(format: Format, columns: usize, [tile_rows, tile_columns]: [usize; 2]) -> bool {
        let splits_well = format == Format::F8_E4M3 && tile_columns > 0 && tile_columns.is_multiple_of(64);
        tile_rows > 0 && (tile_columns >= columns || splits_well)
    }

    /// Multiplies each `tile` of rows by columns with an `f32` from the start of `scales`, which is row-major.
    ///
    /// # Panics
    /// Unless [`Weight::takes_scales`], or if `scales` is too short.
    pub fn with_scales(self, tile: [usize; 2], scales: &'a [u8]) -> Self {
        assert!(Self::takes_scales(self.format, self.columns, tile), "{} cannot have tiles of {tile:?}", self.format);
        let values = &scales.as_chunks().0[..self.rows.div_ceil(tile[0]) * self.columns.div_ceil(tile[1])];
        let tile = [tile[0].min(self.rows) as u32, tile[1].min(self.columns) as u32];
        Weight { scales: Some(Scales { values, tile, rows_before: 0 }), ..self }
    }

    /// The rows and columns that share a scale, if it has such scales.
    #[inline]
    pub fn scale_tile(&self) -> Option<[usize; 2]> {
        self.scales.map(|scales| scales.tile.map(|size| size as usize))
    }

    /// The scales of every tile that its rows cross, as stored, if it has such scales.
    pub fn scale_bytes(&self) -> Option<&'a [u8]> {
        let Scales { values, tile, rows_before } = self.scales?;
        let across = self.columns.div_ceil(tile[1] as usize);
        let [first, end] = [rows_before / tile[0], (rows_before + self.rows as u32).div_ceil(tile[0])];
        Some(values[first as usize * across..end as usize * across].as_flattened())
    }

    /// The scale of each tile that `row` crosses, as stored.
    #[inline]
    pub(crate) fn row_scales(&self, row: usize) -> &'a [[u8; 4]] {
        let Some(Scales { values, tile, rows_before }) = self.scales else { return const { &[1f32.to_le_bytes()] } };
        let across = (self.columns as u32).div_ceil(tile[1]) as usize;
        &values[((rows_before + row as u32) / tile[0]) as usize * across..][..across]
    }

    /// The scale of one of the tiles that `row` crosses; one if it has none.
    #[inline]
    pub fn tile_scale(&self, row: usize, tile: usize) -> f32 {
        f32::from_le_bytes(self.row_scales(row)[tile])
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
        let scales = self.scales.map(|scales| Scales { rows_before: scales.rows_before + rows.start as u32, ..scales });
        Weight { rows: rows.len(), bytes, scales, ..*self }
    }
}
