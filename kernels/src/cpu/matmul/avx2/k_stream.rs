//! The AVX2 GEMV kernel for Q4_K, Q5_K and Q6_K, which streams the weights from memory once for up to four rows.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{
    S,
    eight_rows::EightRows,
    k_blocks::{KQuantScales, StoredCodes, add_block, groups_of, run, step, with_k_format},
};
use crate::cpu::{
    Strip,
    matmul::{
        encoding::{InputEncoding, ShiftedSpan},
        multiply::StripProduct,
    },
    simd::{LINE_BYTES, Simd, opaque, unroll},
    unpack::SPAN,
};

/// More rows are faster through a panel.
pub(crate) const MAX_ROWS: usize = 4;
/// How far beyond the four rows in hand weights are fetched.
const AHEAD_BYTES: usize = 512;

/// Consecutive rows of a strip of weights, which are one run of memory.
#[derive(Clone, Copy)]
struct WeightRows<'a> {
    product: &'a StripProduct<'a>,
    /// The index of its strip among the outputs.
    out: usize,
    first: usize,
}

/// Multiplies up to [`MAX_ROWS`] by one strip, or by two that are equally shaped.
///
/// A core reads two runs of memory faster than one. So half of the lanes follow each strip, or each half of the one.
pub(crate) fn multiply(s: S, products: &[StripProduct<'_>], out: &mut [&mut [Strip]]) {
    let (product, height) = (&products[0], products[0].height());
    let first = WeightRows { product, out: 0, first: 0 };
    let (second, length) = match products.get(1) {
        Some(product) => (WeightRows { product, out: 1, first: 0 }, height),
        None => (WeightRows { first: height.div_ceil(8) * 4, ..first }, height.div_ceil(8) * 4),
    };
    let spans_of = product.input.row_reader(InputEncoding::Shifted);
    with_k_format!(product.weight.format(), BITS, BYTES => {
        unroll!(for ROWS in [1, 2, 3, 4] {
            if let Ok(rows) = <[u32; ROWS]>::try_from(product.rows) {
                // SAFETY: `s` proves that the processor has the instructions.
                unsafe { stream::<BITS, BYTES, ROWS>(s, [first, second], length, rows.map(spans_of), out) };
            }
        });
    })
}

/// Fetches one quad's share of four blocks from each run. In bursts, the same fetches would cost a tenth of the speed.
#[inline(always)]
fn fetch<const BYTES: usize>(s: S, ahead: [*const u8; 2], quad: usize) {
    let (lines, quads) = (2 * (4 * BYTES).div_ceil(LINE_BYTES), SPAN / 4);
    for line in quad * lines / quads..(quad + 1) * lines / quads {
        s.prefetch(ahead[line % 2].wrapping_add(line / 2 * LINE_BYTES));
    }
}

#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
fn stream<const BITS: usize, const BYTES: usize, const ROWS: usize>(
    s: S,
    runs: [WeightRows<'_>; 2],
    length: usize,
    inputs: [&[ShiftedSpan]; ROWS],
    out: &mut [&mut [Strip]],
) {
    let blocks = runs[0].product.weight.columns() / SPAN;
    let zero = _mm256_setzero_si256();
    let distance = 4 * blocks * BYTES + AHEAD_BYTES;
    let start = |run: WeightRows<'_>| run.product.bytes_from(run.first).as_ptr().wrapping_add(distance);
    let mut ahead = [start(runs[0]), start(runs[1])];
    assert!(inputs.iter().all(|input| input.len() == blocks));
    for four in (0..length).step_by(4) {
        let mut totals = [_mm256_setzero_ps(); ROWS];
        let fours = [(runs[0].product, runs[0].first + four), (runs[1].product, runs[1].first + four)];
        for (index, block) in EightRows::<BYTES>::blocks(fours, 0..blocks).enumerate() {
            let header = KQuantScales::<BITS>::read(block);
            let mut sums = [zero; ROWS];
            let mut spans = [&inputs[0][index]; ROWS];
            for row in 1..ROWS {
                spans[row] = &inputs[row][index];
            }
            let mut partials = [[zero; 2]; ROWS];
            unroll!(for STEP in [0, 1, 2, 3, 4, 5, 6, 7] {
                let (pair, half) = step(BITS, STEP);
                let groups = groups_of(BITS, pair);
                // SAFETY: this function has the instructions.
                let stored = unsafe { StoredCodes::<BITS>::read(block, pair, half) };
                unroll!(for WHICH in [0, 1] {
                    unroll!(for QUAD in [0, 1, 2, 3] {
                        fetch::<BYTES>(s, ahead, 8 * STEP + 4 * WHICH + QUAD);
                        let codes = stored.codes(WHICH, QUAD);
                        for row in 0..ROWS {
                            let input = &spans[row].groups[groups[WHICH]];
                            let partial = &mut partials[row][WHICH];
                            if (4 * half + QUAD).is_multiple_of(run(BITS)) {
                                *partial = if BITS == 6 { _mm256_set1_epi32(input.starts[half] as i32) } else { zero };
                            }
                            let activations = _mm256_set1_epi32(input.quads[4 * half + QUAD] as i32);
                            *partial = opaque(_mm256_add_epi16(*partial, _mm256_maddubs_epi16(codes, activations)));
                        }
                    });
                    if (4 * half + 4).is_multiple_of(run(BITS)) {
                        let scale = header.scale(groups[WHICH], half);
                        for row in 0..ROWS {
                            let shift = _mm256_set1_epi32(spans[row].groups[groups[WHICH]].shift as i32);
                            let sum = _mm256_sllv_epi32(_mm256_madd_epi16(partials[row][WHICH], scale), shift);
                            sums[row] = opaque(_mm256_add_epi32(sums[row], sum));
                        }
                    }
                });
            });
            let minimums = header.minimums();
            for row in 0..ROWS {
                totals[row] = add_block::<BITS>(sums[row], &minimums, &header.factors, spans[row], totals[row]);
            }
            ahead = [ahead[0].wrapping_add(4 * BYTES), ahead[1].wrapping_add(4 * BYTES)];
        }
        for row in 0..ROWS {
            let totals: [[f32; 4]; 2] = cast(totals[row]);
            for side in 0..2 {
                let WeightRows { out: which, first, .. } = runs[side];
                out[which][row].0.as_chunks_mut().0[(first + four) / 4] = totals[side];
            }
        }
    }
}
