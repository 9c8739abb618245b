//! Unpacks Q4_K, Q5_K and Q6_K, eight rows at a time. `BITS` names the format by the width of its codes.
//!
//! A group's 16-bit sums are widened by a multiplication, which applies the group's integer scale for free. So a block
//! adds up exactly, as integers, and becomes a float once. Any kernel that adds blocks in order gives the same bits.

use std::arch::x86_64::*;

use bytemuck::{cast, cast_ref};

use super::eight_rows::EightRows;
use crate::cpu::matmul::{encoding::ShiftedSpan, gemm::groups::QUADS};

/// Evaluates `$body` with the width of a format's codes and the size of its blocks as constants.
macro_rules! with_k_format {
    ($format:expr, $BITS:ident, $BYTES:ident => $body:expr) => {
        with_k_format!(@match $format, $BITS, $BYTES, $body, Q4_K 4, Q5_K 5, Q6_K 6)
    };
    (@match $format:expr, $BITS:ident, $BYTES:ident, $body:expr, $($name:ident $bits:literal),*) => {
        match $format {
            $($crate::Format::$name => {
                const $BITS: usize = $bits;
                const $BYTES: usize = $crate::Format::$name.block_bytes();
                $body
            })*
            format => unreachable!("{format} has no integer scales"),
        }
    };
}
pub(super) use with_k_format;

/// The quads that one 16-bit sum takes: eight of four bits, and four of five. Four of six bits fit once they are
/// counted from their middle, which the activations' `starts` see to. Such a sum may wrap on its way.
pub(super) const fn run(bits: usize) -> usize {
    if bits == 4 { QUADS } else { QUADS / 2 }
}

/// The two groups whose nibbles share bytes, for each of a block's four pairs.
pub(super) const fn groups_of(bits: usize, pair: usize) -> [usize; 2] {
    if bits == 6 { [pair / 2 * 4 + pair % 2, pair / 2 * 4 + pair % 2 + 2] } else { [2 * pair, 2 * pair + 1] }
}

/// The pair and the half for each of a block's eight steps. Steps that share a sum, or their higher bits, are neighbours.
pub(super) const fn step(bits: usize, step: usize) -> (usize, usize) {
    if bits == 4 { (step / 2, step % 2) } else { (step % 4, step / 4) }
}

/// Sixteen codes from each of two groups in eight rows, transposed but not yet unpacked.
#[derive(Clone, Copy)]
pub(super) struct StoredCodes<const BITS: usize> {
    nibbles: [__m256i; 4],
    higher: [__m256i; 4],
    groups: [usize; 2],
}

impl<const BITS: usize> StoredCodes<BITS> {
    /// # Safety
    /// The processor must have AVX2.
    #[inline(always)]
    pub unsafe fn read<const BYTES: usize>(block: EightRows<'_, BYTES>, pair: usize, half: usize) -> Self {
        let (low, high) = match BITS {
            4 => (16 + 32 * pair, 16 + 32 * pair),
            5 => (48 + 32 * pair, 16),
            _ => (32 * pair, 128 + pair / 2 * 32),
        };
        // SAFETY: the caller vouches for the instructions.
        let (nibbles, higher) = unsafe { (block.quads(low + 16 * half), block.quads(high + 16 * half)) };
        StoredCodes { nibbles, higher, groups: groups_of(BITS, pair) }
    }

    /// One of the four quads of the first or the second group.
    #[inline]
    #[target_feature(enable = "avx2")]
    pub fn codes(&self, which: usize, quad: usize) -> __m256i {
        let low = field(self.nibbles[quad], 4 * which, 0, 4);
        match BITS {
            4 => low,
            _ => _mm256_or_si256(low, field(self.higher[quad], self.groups[which] * (BITS - 4) % 8, 4, BITS - 4)),
        }
    }
}

/// A block's 8-bit scales and minimums in eight rows, and the floats that they are multiples of.
#[derive(Clone, Copy)]
pub(super) struct KQuantScales<const BITS: usize> {
    /// Eight scales and eight minimums, or Q6_K's sixteen signed scales.
    numbers: [__m256i; 4],
    pub factors: [__m256; 2],
}

impl<const BITS: usize> KQuantScales<BITS> {
    #[inline]
    #[target_feature(enable = "avx2,f16c")]
    pub fn read<const BYTES: usize>(block: EightRows<'_, BYTES>) -> Self {
        if BITS == 6 {
            return KQuantScales { numbers: block.quads(192), factors: [block.f16s::<208>(), _mm256_setzero_ps()] };
        }
        // The first four of each kind are whole. The others are a nibble of the last word, under the first four's top bits.
        let [factors, scales, minimums, nibbles] = block.quads(0);
        let later = |first, from| _mm256_or_si256(field(nibbles, from, 0, 4), field(first, 6, 4, 2));
        let apart = _mm256_shuffle_epi8(factors, cast([[0u8, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15]; 2]));
        let apart: [__m128i; 2] = cast(_mm256_permute4x64_epi64::<0b11_01_10_00>(apart));
        KQuantScales {
            numbers: [field(scales, 0, 0, 6), later(scales, 0), field(minimums, 0, 0, 6), later(minimums, 4)],
            factors: [_mm256_cvtph_ps(apart[0]), _mm256_cvtph_ps(apart[1])],
        }
    }

    /// The scale of half a group, in both words of a lane.
    #[inline]
    #[target_feature(enable = "avx2")]
    pub fn scale(&self, group: usize, half: usize) -> __m256i {
        match BITS {
            6 => _mm256_srai_epi16::<8>(pick(self.numbers[group / 2], [(group % 2 * 2 + half) as u8; 4])),
            _ => pick(self.numbers[group / 4], [group as u8 % 4, 128, group as u8 % 4, 128]),
        }
    }

    /// Each two groups' minimums, as words.
    #[inline]
    #[target_feature(enable = "avx2")]
    pub fn minimums(&self) -> [__m256i; 4] {
        let [low, high] = [[0, 128, 1, 128], [2, 128, 3, 128]];
        [
            pick(self.numbers[2], low),
            pick(self.numbers[2], high),
            pick(self.numbers[3], low),
            pick(self.numbers[3], high),
        ]
    }
}

/// Adds a block's product to `total`, given the `sum` of its groups, each times its scale and its power of two.
#[inline]
#[target_feature(enable = "avx2,fma")]
pub(super) fn add_block<const BITS: usize>(
    sum: __m256i,
    minimums: &[__m256i; 4],
    factors: &[__m256; 2],
    input: &ShiftedSpan,
    total: __m256,
) -> __m256 {
    let mut product = _mm256_mul_ps(_mm256_cvtepi32_ps(sum), factors[0]);
    if BITS < 6 {
        let sums: &[i32; 4] = cast_ref(&input.sums);
        let term = |pair: usize| _mm256_madd_epi16(minimums[pair], _mm256_set1_epi32(sums[pair]));
        let offsets = _mm256_add_epi32(_mm256_add_epi32(term(0), term(1)), _mm256_add_epi32(term(2), term(3)));
        product = _mm256_fnmadd_ps(_mm256_cvtepi32_ps(offsets), factors[1], product);
    }
    _mm256_fmadd_ps(product, _mm256_set1_ps(input.scale), total)
}

/// Moves `width` bits of each byte from bit `from` to bit `to`, and clears the rest.
#[inline]
#[target_feature(enable = "avx2")]
fn field(x: __m256i, from: usize, to: usize, width: usize) -> __m256i {
    let by = _mm256_set1_epi32(from.abs_diff(to) as i32);
    let moved = if from > to { _mm256_srlv_epi32(x, by) } else { _mm256_sllv_epi32(x, by) };
    _mm256_and_si256(moved, _mm256_set1_epi8((((1 << width) - 1) << to) as i8))
}

/// Rearranges the bytes of each lane. An index of 128 gives zero.
#[inline]
#[target_feature(enable = "avx2")]
fn pick(x: __m256i, bytes: [u8; 4]) -> __m256i {
    let lane = u32::from_le_bytes(bytes);
    _mm256_shuffle_epi8(x, cast([[lane, lane + 0x0404_0404, lane + 0x0808_0808, lane + 0x0C0C_0C0C]; 2]))
}
