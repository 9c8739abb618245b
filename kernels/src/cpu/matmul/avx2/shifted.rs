//! Quantizes activations into the [`ShiftedSpan`]s that the AVX2 kernels for K-quants read.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::S;
use crate::cpu::{
    GROUP,
    isa::compiled_for,
    matmul::{encoding::ShiftedSpan, gemm::groups::SPAN_GROUPS},
};

/// Fills `spans` from a row of `values`.
pub(crate) fn encode(s: S, values: &[f32], spans: &mut [ShiftedSpan]) {
    compiled_for!(s, {
        for (values, span) in values.as_chunks::<GROUP>().0.as_chunks().0.iter().zip(spans) {
            // SAFETY: `s` proves that the processor has the instructions.
            unsafe { encode_span(values, span) };
        }
    });
}

#[inline]
#[target_feature(enable = "avx2")]
fn encode_span(values: &[[f32; GROUP]; SPAN_GROUPS], span: &mut ShiftedSpan) {
    const MAX_SHIFT: i32 = ShiftedSpan::SHIFTS as i32 - 1;
    let eights = |group: usize| cast::<_, [__m256; 4]>(values[group]);
    // Without their signs, floats are ordered as integers are, and a NaN is the largest.
    let size = |x: __m256| _mm256_and_si256(_mm256_castps_si256(x), _mm256_set1_epi32(i32::MAX));
    let one = |group: usize| {
        let [a, b, c, d] = eights(group);
        _mm256_max_epi32(_mm256_max_epi32(size(a), size(b)), _mm256_max_epi32(size(c), size(d)))
    };
    let two = |a, b| _mm256_max_epi32(_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
    let four = |a, b| _mm256_max_epi32(_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b));
    let low = four(two(one(0), one(1)), two(one(2), one(3)));
    let high = four(two(one(4), one(5)), two(one(6), one(7)));
    let largest = _mm256_max_epi32(_mm256_blend_epi32::<0xF0>(low, high), _mm256_permute2x128_si256::<0x21>(low, high));
    let top = cast::<_, [i32; SPAN_GROUPS]>(largest).into_iter().fold(0, i32::max);

    span.scale = f32::from_bits(top as u32) / (127 << MAX_SHIFT) as f32;
    let inverse = if span.scale >= f32::MIN_POSITIVE { 1.0 / span.scale } else { 0.0 };
    // A float's exponent starts at bit 23, so this counts the doublings that leave a group below the top.
    let room = _mm256_srli_epi32::<23>(_mm256_sub_epi32(_mm256_set1_epi32(top), largest));
    let shifts = _mm256_sub_epi32(_mm256_set1_epi32(MAX_SHIFT), _mm256_min_epi32(room, _mm256_set1_epi32(MAX_SHIFT)));
    let halvings = _mm256_slli_epi32::<23>(_mm256_sub_epi32(_mm256_set1_epi32(127), shifts));
    let inverses: [f32; SPAN_GROUPS] = cast(_mm256_mul_ps(_mm256_set1_ps(inverse), _mm256_castsi256_ps(halvings)));

    let mut pairs = [_mm256_setzero_si256(); SPAN_GROUPS];
    for index in 0..SPAN_GROUPS {
        let round = |x| _mm256_cvtps_epi32(_mm256_mul_ps(x, _mm256_set1_ps(inverses[index])));
        let [a, b, c, d] = eights(index);
        let codes = _mm256_packs_epi16(_mm256_packs_epi32(round(a), round(b)), _mm256_packs_epi32(round(c), round(d)));
        let codes = _mm256_permutevar8x32_epi32(codes, cast([0, 4, 1, 5, 2, 6, 3, 7]));
        span.groups[index].quads = cast(codes);
        pairs[index] = _mm256_maddubs_epi16(_mm256_set1_epi8(1), codes);
    }
    let two = |a, b| _mm256_add_epi16(_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
    let four = |a, b| _mm256_add_epi16(_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b));
    let low = four(two(pairs[0], pairs[1]), two(pairs[2], pairs[3]));
    let high = four(two(pairs[4], pairs[5]), two(pairs[6], pairs[7]));
    let halves = [_mm256_permute2x128_si256::<0x20>(low, high), _mm256_permute2x128_si256::<0x31>(low, high)];
    let sums =
        _mm256_sllv_epi32(_mm256_madd_epi16(_mm256_add_epi16(halves[0], halves[1]), _mm256_set1_epi16(1)), shifts);
    span.sums = cast(_mm_packs_epi32(_mm256_castsi256_si128(sums), _mm256_extracti128_si256::<1>(sums)));
    let starts = |half: usize| cast::<_, [u32; SPAN_GROUPS]>(_mm256_mullo_epi16(halves[half], _mm256_set1_epi16(-32)));
    let starts = [starts(0), starts(1)];
    let shifts: [u32; SPAN_GROUPS] = cast(shifts);
    for (index, group) in span.groups.iter_mut().enumerate() {
        (group.starts, group.shift) = ([starts[0][index], starts[1][index]], shifts[index]);
    }
}
