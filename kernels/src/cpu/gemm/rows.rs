//! Sixteen rows of stored weights, as a panel is packed from them.

use crate::{
    Format,
    cpu::{simd::LANES, unpack::SPAN},
};

/// The most bytes of each row that are read at once.
const MOST_BYTES: usize = Format::Q8_0.row_bytes(SPAN);

/// Room for rows at the end of a matrix.
pub(crate) type Padded = Option<[[u8; MOST_BYTES]; LANES]>;

/// The first `length` bytes of sixteen rows.
#[derive(Clone, Copy)]
pub(crate) struct Rows<'a> {
    bytes: &'a [u8],
    stride: usize,
    length: usize,
}

impl<'a> Rows<'a> {
    /// The rows that start at `matrix`. One may run on into the next, and zeros take the place of what the matrix lacks.
    #[inline(always)]
    pub fn new(matrix: &'a [u8], stride: usize, length: usize, padded: &'a mut Padded) -> Self {
        assert!(length <= MOST_BYTES);
        if (LANES - 1) * stride + length <= matrix.len() {
            return Rows { bytes: matrix, stride, length };
        }
        Rows { bytes: pad(matrix, stride, padded), stride: MOST_BYTES, length }
    }

    /// So many bytes of a row, from `offset` on.
    #[inline(always)]
    pub fn part(self, row: usize, offset: usize, count: usize) -> &'a [u8] {
        assert!(row < LANES && offset + count <= self.length);
        let start = row * self.stride + offset;
        // SAFETY: `new` made sure that every row has its length.
        unsafe { self.bytes.get_unchecked(start..start + count) }
    }
}

#[cold]
fn pad<'a>(matrix: &[u8], stride: usize, padded: &'a mut Padded) -> &'a [u8] {
    let rows = padded.insert([[0; MOST_BYTES]; LANES]);
    for (index, row) in rows.iter_mut().enumerate() {
        let bytes = matrix.get(index * stride..).unwrap_or_default();
        let count = bytes.len().min(MOST_BYTES);
        row[..count].copy_from_slice(&bytes[..count]);
    }
    rows.as_flattened()
}
