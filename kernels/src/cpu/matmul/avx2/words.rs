//! The AVX2 prefill kernel (GEMM) for Q8_0 and IQ4 without VNNI, which uses Winograd's inner product on 16-bit words.
//!
//! Two products of full bytes overflow a 16-bit lane, so the codes are widened to words. The multipliers then limit
//! the speed, and `(x + v)(y + w) = xw + yv + xy + vw` halves their work: `xy` and `vw` each depend on one side only,
//! and are summed beforehand. No weight or code is rounded on the way.

use std::{
    arch::x86_64::*,
    ops::Range,
    sync::atomic::{Ordering, compiler_fence},
};

use bytemuck::{Pod, Zeroable, cast, cast_slice, cast_slice_mut};

use super::{
    S,
    eight_rows::{EightRows, Halves, totals},
};
use crate::{
    Format, Phase,
    cpu::{
        GROUP, MatmulKernel, Panel, Strip,
        isa::{IsaFeatures, compiled_for},
        matmul::{
            encoding::{InputEncoding, WordGroup},
            gemm::{
                Pack, PanelKernel, Tile, WeightPrefetcher,
                groups::{self, QUADS, SPAN_GROUPS, group_lines},
                multiply_panels,
            },
            multiply::StripProduct,
        },
        simd::{LINE_BYTES, Line, opaque, unroll},
        unpack::{IQ4_NL, IQ4_XS, IntegerFormat, SPAN},
    },
};

pub(crate) static KERNEL: MatmulKernel = MatmulKernel {
    name: "avx2-words",
    features: &[IsaFeatures::Avx2],
    phases: &[Phase::Prefill],
    encoding: |format| matches!(format, Format::Q8_0 | Format::IQ4_NL | Format::IQ4_XS).then_some(InputEncoding::Words),
    multiply: |products, out, panel| {
        for (product, out) in products.iter().zip(out) {
            multiply(product.input.isa.avx2(), product, out, panel);
        }
    },
};

/// One group of sixteen rows of weights, as a panel holds it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct PackedGroup {
    /// Each pair of columns in the group's first half, beside the same pair in its second.
    pairs: [[Halves; 2]; QUADS],
    /// Minus the sum of their products.
    start: Halves,
    scales: Halves,
}

const PANEL_GROUPS: usize = 16;

/// The panel kernel for codes that are widened to 16-bit words.
struct WordPanel;

impl PanelKernel<S> for WordPanel {
    type Input = WordGroup;
    const INPUT_COLUMNS: usize = GROUP;
    const DEPTH: usize = PANEL_GROUPS * GROUP;
    const LINES: usize = PANEL_GROUPS * size_of::<PackedGroup>() / LINE_BYTES;

    #[inline(always)]
    fn multiply<const VECTORS: usize, const ROWS: usize>(s: S, tile: Tile<'_, WordGroup, ROWS>) {
        // SAFETY: `s` proves that the processor has the instructions.
        unsafe { multiply_tile(s, tile) }
    }
}

fn multiply(s: S, product: &StripProduct<'_>, out: &mut [Strip], panel: &mut Panel) {
    let pack: Pack<S> = match product.weight.format() {
        Format::Q8_0 => |s, product, first_row, columns, to, ahead| {
            // SAFETY: `s` proves that the processor has the instructions.
            unsafe { pack_q8_0(s, product, first_row, columns, to, ahead) }
        },
        Format::IQ4_NL => pack_unpacked::<IQ4_NL>,
        Format::IQ4_XS => pack_unpacked::<IQ4_XS>,
        format => unreachable!("{format} is not multiplied in words"),
    };
    multiply_panels::<S, WordPanel>(s, pack, product, product.input.row_reader(InputEncoding::Words), out, panel);
}

/// Fills one half of a group from the quads of its first and its last sixteen columns.
#[inline]
#[target_feature(enable = "avx2")]
fn widen(quads: [[__m256i; 4]; 2], scales: __m256i, to: &mut PackedGroup, half: usize) {
    // Each byte goes to the top of a word, from where a shift brings it down with its sign.
    const fn spread(first: u32) -> [[u32; 4]; 2] {
        let lane = 0x0100_0000 + first * 0x0100_0100;
        [[lane, lane + 0x0400_0400, lane + 0x0800_0800, lane + 0x0C00_0C00]; 2]
    }
    let mut start = _mm256_setzero_si256();
    unroll!(for PAIR in [0, 1, 2, 3, 4, 5, 6, 7] {
        let indices = cast(const { spread(PAIR as u32 % 2 * 2) });
        let first = _mm256_srai_epi16::<8>(opaque(_mm256_shuffle_epi8(quads[0][PAIR / 2], indices)));
        let second = _mm256_srai_epi16::<8>(opaque(_mm256_shuffle_epi8(quads[1][PAIR / 2], indices)));
        (to.pairs[PAIR][0][half], to.pairs[PAIR][1][half]) = (first, second);
        start = _mm256_sub_epi32(start, _mm256_madd_epi16(first, second));
    });
    (to.start[half], to.scales[half]) = (start, scales);
}

#[target_feature(enable = "avx2,f16c")]
fn pack_q8_0(
    s: S,
    product: &StripProduct<'_>,
    first_row: usize,
    columns: Range<usize>,
    to: &mut [Line],
    prefetcher: &mut WeightPrefetcher,
) {
    const BLOCK: usize = Format::Q8_0.row_bytes(GROUP);
    let to: &mut [PackedGroup] = cast_slice_mut(to);
    let mut ahead = *prefetcher;
    for half in 0..2 {
        let blocks =
            EightRows::<BLOCK>::of_strip(product, first_row + 8 * half, columns.start / GROUP..columns.end / GROUP);
        for (index, (block, to)) in blocks.zip(&mut *to).enumerate() {
            if index % 2 == half {
                ahead.fetch_in_pack(s);
            }
            let scales = _mm256_castps_si256(block.f16s::<0>());
            widen([block.quads(2), block.quads(18)], scales, to, half);
        }
    }
    *prefetcher = ahead;
}

fn pack_unpacked<F: IntegerFormat>(
    s: S,
    product: &StripProduct<'_>,
    first_row: usize,
    columns: Range<usize>,
    to: &mut [Line],
    prefetcher: &mut WeightPrefetcher,
) {
    let mut lines = [Line::zeroed(); SPAN_GROUPS * group_lines(1)];
    for (first, to) in columns.step_by(SPAN).zip(cast_slice_mut::<_, PackedGroup>(to).chunks_mut(SPAN_GROUPS)) {
        groups::pack::<S, F>(s, product, first_row, first..first + SPAN, &mut lines, prefetcher);
        let groups: &[[Halves; group_lines(1)]] = cast_slice(&lines);
        compiled_for!(s, {
            for (group, to) in groups.iter().zip(to) {
                for half in 0..2 {
                    let quads = |first: usize| {
                        [group[first][half], group[first + 1][half], group[first + 2][half], group[first + 3][half]]
                    };
                    // SAFETY: `s` proves that the processor has the instructions.
                    unsafe { widen([quads(0), quads(4)], group[QUADS][half], to, half) };
                }
            }
        });
    }
}

#[inline]
#[target_feature(enable = "avx2,fma")]
fn multiply_tile<const ROWS: usize>(s: S, tile: Tile<'_, WordGroup, ROWS>) {
    let Tile { panel, inputs, out, first_vector, prefetcher, .. } = tile;
    let packed: &[PackedGroup] = &cast_slice(&panel.0[..WordPanel::LINES])[..inputs[0].len()];
    for (group, packed) in packed.iter().enumerate() {
        prefetcher.fetch_in_tile(s);
        let mut sums = [packed.start; ROWS];
        unroll!(for PAIR in [0, 1, 2, 3, 4, 5, 6, 7] {
            let [first, second] = packed.pairs[PAIR];
            for row in 0..ROWS {
                let pairs = &inputs[row][group].pairs;
                let x = _mm256_set1_epi32(pairs[0][PAIR] as i32);
                let y = _mm256_set1_epi32(pairs[1][PAIR] as i32);
                let left = [opaque(_mm256_add_epi16(x, second[0])), opaque(_mm256_add_epi16(x, second[1]))];
                let right = [opaque(_mm256_add_epi16(y, first[0])), opaque(_mm256_add_epi16(y, first[1]))];
                let products =
                    [opaque(_mm256_madd_epi16(left[0], right[0])), opaque(_mm256_madd_epi16(left[1], right[1]))];
                for half in 0..2 {
                    sums[row][half] = opaque(_mm256_add_epi32(sums[row][half], products[half]));
                }
            }
        });
        for row in 0..ROWS {
            let input = &inputs[row][group];
            let totals = totals(&mut out[row], first_vector);
            let (scale, excess) = (_mm256_set1_ps(input.scale), _mm256_set1_ps(input.excess));
            for half in 0..2 {
                let sum = _mm256_fmsub_ps(_mm256_cvtepi32_ps(sums[row][half]), scale, excess);
                totals[half] = _mm256_fmadd_ps(sum, _mm256_castsi256_ps(packed.scales[half]), totals[half]);
            }
            // Left alone, the optimiser keeps the totals in registers and spills the sums.
            compiler_fence(Ordering::SeqCst);
        }
    }
}
