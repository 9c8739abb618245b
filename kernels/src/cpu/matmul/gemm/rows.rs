//! Reads sixteen rows of stored weights for packing, with zeros past the end of the matrix.

use crate::cpu::{simd::LANES, unpack::MAX_SPAN_BYTES};

/// A buffer for a padded copy of a matrix's last rows. It is only made when it is needed.
pub(crate) type PaddingBuffer = Option<[u8; LANES * MAX_SPAN_BYTES]>;

/// The first `length` bytes of sixteen rows of weights, which can be read without further bounds checks.
#[derive(Clone, Copy)]
pub(crate) struct PaddedRows<'a> {
    bytes: &'a [u8],
    stride: usize,
    length: usize,
}

impl<'a> PaddedRows<'a> {
    /// The rows that start at `matrix`. One may run on into the next, and zeros take the place of what the matrix lacks.
    #[inline(always)]
    pub fn new(matrix: &'a [u8], stride: usize, length: usize, padded: &'a mut PaddingBuffer) -> Self {
        if (LANES - 1) * stride + length <= matrix.len() {
            return PaddedRows { bytes: matrix, stride, length };
        }
        PaddedRows { bytes: pad(matrix, stride, length, padded), stride: length, length }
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
fn pad<'a>(matrix: &[u8], stride: usize, length: usize, padded: &'a mut PaddingBuffer) -> &'a [u8] {
    let rows = &mut padded.get_or_insert_with(|| [0; _])[..LANES * length];
    rows.fill(0);
    for (row, start) in rows.chunks_mut(length).zip((0..matrix.len()).step_by(stride)) {
        let count = length.min(matrix.len() - start);
        row[..count].copy_from_slice(&matrix[start..][..count]);
    }
    rows
}
