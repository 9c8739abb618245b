//! Reads stored blocks of eight rows, transposed, so that the AVX2 kernels can unpack them all at once.

use std::{arch::x86_64::*, ops::Range};

use crate::cpu::{
    Strip,
    matmul::multiply::StripProduct,
    simd::{gather_words, load_pair},
    unpack::{at, read},
};

/// One line of a panel as two registers: for its first eight rows, and for the other eight.
pub(super) type Halves = [__m256i; 2];

/// One of a strip's two vectors.
#[inline(always)]
pub(super) fn totals(strip: &mut Strip, vector: usize) -> &mut [__m256; 2] {
    &mut bytemuck::cast_mut::<_, [[__m256; 2]; 2]>(strip)[vector % 2]
}

/// The stored bytes of one block in each of eight rows of weights.
#[derive(Clone, Copy)]
pub(super) struct EightRows<'a, const BYTES: usize>([&'a [u8; BYTES]; 8]);

impl<'a, const BYTES: usize> EightRows<'a, BYTES> {
    /// Some `blocks` of the eight rows from one of the strip's on.
    #[inline(always)]
    pub fn of_strip(product: &StripProduct<'a>, first_row: usize, blocks: Range<usize>) -> impl Iterator<Item = Self> {
        Self::blocks([(product, first_row), (product, first_row + 4)], blocks)
    }

    /// Some `blocks` of four rows from each of two places.
    #[inline(always)]
    pub fn blocks(
        fours: [(&StripProduct<'a>, usize); 2],
        blocks: Range<usize>,
    ) -> impl Iterator<Item = Self> + use<'a, BYTES> {
        let mut rows: [&[[u8; BYTES]]; 8] = [&[]; 8];
        for (side, (product, first_row)) in fours.into_iter().enumerate() {
            let bytes = product.bytes_from(first_row);
            let stride = product.weight.row_bytes();
            assert!(blocks.start <= blocks.end && blocks.end * BYTES <= stride && stride <= bytes.len());
            for row in 0..4 {
                // Rows past the end repeat the last.
                let start = (row * stride).min(bytes.len() - stride);
                // SAFETY: a whole row starts there, and the blocks lie in it, as checked above.
                let stored = unsafe { bytes.get_unchecked(start + blocks.start * BYTES..start + blocks.end * BYTES) };
                rows[4 * side + row] = stored.as_chunks().0;
            }
        }
        (0..blocks.len()).map(
            #[inline(always)]
            move |block| {
                let mut each = [&[0; BYTES]; 8];
                for row in 0..8 {
                    // SAFETY: each row was cut to this many blocks.
                    each[row] = unsafe { rows[row].get_unchecked(block) };
                }
                EightRows(each)
            },
        )
    }

    /// The four words at `offset`.
    #[inline]
    #[target_feature(enable = "avx2")]
    pub fn quads(self, offset: usize) -> [__m256i; 4] {
        let pair = |row: usize| load_pair(at(self.0[row], offset), at(self.0[row + 4], offset));
        let (a, b, c, d) = (pair(0), pair(1), pair(2), pair(3));
        let low = [_mm256_unpacklo_epi32(a, b), _mm256_unpacklo_epi32(c, d)];
        let high = [_mm256_unpackhi_epi32(a, b), _mm256_unpackhi_epi32(c, d)];
        [
            _mm256_unpacklo_epi64(low[0], low[1]),
            _mm256_unpackhi_epi64(low[0], low[1]),
            _mm256_unpacklo_epi64(high[0], high[1]),
            _mm256_unpackhi_epi64(high[0], high[1]),
        ]
    }

    /// The f16 at `OFFSET`.
    #[inline]
    #[target_feature(enable = "avx2,f16c")]
    pub fn f16s<const OFFSET: usize>(self) -> __m256 {
        let mut bits = [0; 8];
        for row in 0..8 {
            bits[row] = read(self.0[row], OFFSET);
        }
        _mm256_cvtph_ps(gather_words(bits))
    }
}
