//! The AVX2 GEMM kernel for Q4_K, Q5_K and Q6_K, which multiplies many rows by a packed panel of weights.

use std::{
    arch::x86_64::*,
    ops::Range,
    sync::atomic::{Ordering, compiler_fence},
};

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};

use super::{
    S,
    eight_rows::{EightRows, Halves, totals},
    k_blocks::{KQuantScales, StoredCodes, add_block, groups_of, run, step, with_k_format},
};
use crate::cpu::{
    Panel, Strip,
    matmul::{
        encoding::{InputEncoding, ShiftedSpan},
        gemm::{
            Pack, PanelKernel, Tile, WeightPrefetcher,
            groups::{QUADS, SPAN_GROUPS},
            multiply_panels,
        },
        multiply::StripProduct,
    },
    simd::{LINE_BYTES, Line, Simd, opaque, unroll},
    unpack::SPAN,
};

/// One block of sixteen rows of weights, as a panel holds it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct PackedBlock {
    quads: [[Halves; QUADS]; SPAN_GROUPS],
    /// Each group's scale, times each power of two. Only Q6_K has others for the groups' second halves.
    scales: [[[Halves; ShiftedSpan::SHIFTS]; SPAN_GROUPS]; 2],
    minimums: [[__m256i; 4]; 2],
    factors: [[__m256; 2]; 2],
}

const PANEL_BLOCKS: usize = 2;

/// The panel kernel for the K-quant whose codes have this many bits.
struct KQuantPanel<const BITS: usize>;

impl<const BITS: usize> PanelKernel<S> for KQuantPanel<BITS> {
    type Input = ShiftedSpan;
    const INPUT_COLUMNS: usize = SPAN;
    const DEPTH: usize = PANEL_BLOCKS * SPAN;
    const LINES: usize = PANEL_BLOCKS * size_of::<PackedBlock>() / LINE_BYTES;

    #[inline(always)]
    fn multiply<const VECTORS: usize, const ROWS: usize>(s: S, tile: Tile<'_, ShiftedSpan, ROWS>) {
        // SAFETY: `s` proves that the processor has the instructions.
        unsafe { multiply_tile::<BITS, ROWS>(s, tile) }
    }
}

pub(crate) fn multiply(s: S, product: &StripProduct<'_>, out: &mut [Strip], panel: &mut Panel) {
    with_k_format!(product.weight.format(), BITS, BYTES => {
        // SAFETY: `s` proves that the processor has the instructions.
        let pack: Pack<S> = |s, product, row, columns, to, ahead| unsafe { pack::<BITS, BYTES>(s, product, row, columns, to, ahead) };
        let input_of = product.input.row_reader(InputEncoding::Shifted);
        multiply_panels::<S, KQuantPanel<BITS>>(s, pack, product, input_of, out, panel);
    })
}

#[target_feature(enable = "avx2,f16c")]
fn pack<const BITS: usize, const BYTES: usize>(
    s: S,
    product: &StripProduct<'_>,
    first_row: usize,
    columns: Range<usize>,
    to: &mut [Line],
    prefetcher: &mut WeightPrefetcher,
) {
    let to: &mut [PackedBlock] = cast_slice_mut(to);
    let mut ahead = *prefetcher;
    for half in 0..2 {
        let blocks =
            EightRows::<BYTES>::of_strip(product, first_row + 8 * half, columns.start / SPAN..columns.end / SPAN);
        for (block, to) in blocks.zip(&mut *to) {
            unroll!(for STEP in [0, 1, 2, 3, 4, 5, 6, 7] {
                if STEP.is_multiple_of(2) {
                    ahead.fetch_in_pack(s);
                }
                let (pair, sixteen) = step(BITS, STEP);
                // SAFETY: this function has the instructions.
                let stored = unsafe { StoredCodes::<BITS>::read(block, pair, sixteen) };
                for quad in 0..4 {
                    for (which, group) in groups_of(BITS, pair).into_iter().enumerate() {
                        to.quads[group][4 * sixteen + quad][half] = stored.codes(which, quad);
                    }
                }
            });
            let header = KQuantScales::<BITS>::read(block);
            unroll!(for GROUP in [0, 1, 2, 3, 4, 5, 6, 7] {
                for sixteen in 0..if BITS == 6 { 2 } else { 1 } {
                    let mut scales = header.scale(GROUP, sixteen);
                    for doubled in &mut to.scales[sixteen][GROUP] {
                        doubled[half] = scales;
                        scales = _mm256_add_epi16(scales, scales);
                    }
                }
            });
            (to.minimums[half], to.factors[half]) = (header.minimums(), header.factors);
        }
    }
    *prefetcher = ahead;
}

/// Fetches a group's share of the next tile's inputs. Those of a long prompt outgrow the second-level cache.
#[inline(always)]
fn fetch_upcoming<const ROWS: usize>(s: S, upcoming: &[*const u8; ROWS], group: usize) {
    let bytes = ROWS * size_of::<ShiftedSpan>() / SPAN_GROUPS;
    if ROWS == KQuantPanel::<4>::TILE_ROWS[0] {
        for line in 0..bytes / LINE_BYTES {
            s.prefetch(upcoming[group % ROWS].wrapping_add(group / ROWS * bytes + line * LINE_BYTES));
        }
    }
}

#[inline]
#[target_feature(enable = "avx2,fma")]
fn multiply_tile<const BITS: usize, const ROWS: usize>(s: S, tile: Tile<'_, ShiftedSpan, ROWS>) {
    let Tile { panel, inputs, upcoming, out, first_vector, prefetcher } = tile;
    let packed: &[PackedBlock] = &cast_slice(&panel.0[..KQuantPanel::<BITS>::LINES])[..inputs[0].len()];
    let (zero, run) = (_mm256_setzero_si256(), run(BITS));
    for (block, packed) in packed.iter().enumerate() {
        let mut spans = [&inputs[0][block]; ROWS];
        for row in 1..ROWS {
            spans[row] = &inputs[row][block];
        }
        let mut sums = [[zero; 2]; ROWS];
        let sums = std::hint::black_box(&mut sums);
        for group in 0..SPAN_GROUPS {
            prefetcher.fetch_in_tile(s);
            fetch_upcoming(s, upcoming, block * SPAN_GROUPS + group);
            let (mut partials, mut shifts) = ([[zero; 2]; ROWS], [0; ROWS]);
            for row in 0..ROWS {
                shifts[row] = spans[row].groups[group].shift as usize % ShiftedSpan::SHIFTS;
            }
            unroll!(for QUAD in [0, 1, 2, 3, 4, 5, 6, 7] {
                let codes = packed.quads[group][QUAD];
                for row in 0..ROWS {
                    let input = &spans[row].groups[group];
                    if QUAD.is_multiple_of(run) {
                        partials[row] =
                            [if BITS == 6 { _mm256_set1_epi32(input.starts[QUAD / 4] as i32) } else { zero }; 2];
                    }
                    let activations = _mm256_set1_epi32(input.quads[QUAD] as i32);
                    // Two multiplications in a row spread over the ports better than one after each addition.
                    let products = [
                        opaque(_mm256_maddubs_epi16(codes[0], activations)),
                        opaque(_mm256_maddubs_epi16(codes[1], activations)),
                    ];
                    for half in 0..2 {
                        partials[row][half] = opaque(_mm256_add_epi16(partials[row][half], products[half]));
                    }
                    if (QUAD + 1).is_multiple_of(run) {
                        let scales = &packed.scales[if BITS == 6 { QUAD / 4 } else { 0 }][group][shifts[row]];
                        for half in 0..2 {
                            sums[row][half] =
                                _mm256_add_epi32(sums[row][half], _mm256_madd_epi16(partials[row][half], scales[half]));
                        }
                        // Left alone, the optimiser keeps the sums in registers and spills the partial ones.
                        compiler_fence(Ordering::SeqCst);
                    }
                }
            });
        }
        for row in 0..ROWS {
            let totals = totals(&mut out[row], first_vector);
            for half in 0..2 {
                totals[half] = add_block::<BITS>(
                    sums[row][half],
                    &packed.minimums[half],
                    &packed.factors[half],
                    spans[row],
                    totals[half],
                );
            }
        }
    }
}
