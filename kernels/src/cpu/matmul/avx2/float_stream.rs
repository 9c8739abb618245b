//! Float weights times generated rows. Each sum takes one register, so up to six rows share a pass over the weights.

use std::{arch::x86_64::*, array::from_fn};

use bytemuck::{cast, cast_slice};

use super::S;
use crate::{
    Format, Phase,
    cpu::{
        GROUP, Kernel, Panel, Strip,
        isa::Features,
        matmul::{
            encoding::Encoding,
            gemv::{Spread, gather},
            multiply::Product,
        },
        simd::{Line, Simd, for_tiles, opaque, unroll},
        unpack::{BF16, F16, F32, FloatFormat, Padding, read},
    },
};

pub(crate) static KERNEL: Kernel = Kernel {
    name: "avx2-float-stream",
    features: &[Features::Avx2, Features::Avx2Vnni],
    phases: &[Phase::Decode],
    encoding: |format| matches!(format, Format::F32 | Format::F16 | Format::BF16).then_some(Encoding::Float),
    multiply: |products, out, panel| match products[0].weight.format() {
        Format::F32 => multiply::<F32>(products, out, panel),
        Format::F16 => multiply::<F16>(products, out, panel),
        _ => multiply::<BF16>(products, out, panel),
    },
};

/// Their sums with two rows of weights fill twelve of the sixteen registers.
const MOST_ROWS: usize = 6;
const AHEAD_BYTES: usize = 1024;

/// A group of activations, as it fills four registers.
type Group = [__m256; GROUP / 8];

/// Consecutive rows of a strip, which are one run of memory.
#[derive(Clone, Copy)]
struct Run<'a> {
    product: &'a Product<'a>,
    first: usize,
    /// Where the sums of its strip with the first input go.
    spread: usize,
}

fn multiply<F: FloatFormat>(products: &[Product<'_>], out: &mut [&mut [Strip]], panel: &mut Panel) {
    let (s, rows, spread) = (products[0].input.isa.avx2(), products[0].rows, panel.spread());
    let input_of = |index: usize| cast_slice(products[0].input.lines(rows[index], Encoding::Float));
    // Equal tiles: a last one of a single row would take nearly as long as a full one.
    let size = rows.len().div_ceil(rows.len().div_ceil(MOST_ROWS));
    for first in (0..rows.len()).step_by(size) {
        for_tiles!((start, ROWS) in size.min(rows.len() - first), sizes [6, 5, 4, 3, 2, 1] {
            let inputs: [&[Group]; ROWS] = from_fn(|index| input_of(first + start + index));
            // SAFETY: `s` proves that the processor has the instructions.
            unsafe {
                // With few sums, each would wait for its own last addition.
                if const { ROWS <= 2 } {
                    stream::<F, 4, ROWS>(s, products, inputs, spread);
                } else {
                    stream::<F, 2, ROWS>(s, products, inputs, spread);
                }
            }
            for (strip, out) in out.iter_mut().enumerate() {
                gather(s, &spread[strip * ROWS..][..ROWS], 1.0, &mut out[first + start..]);
            }
        });
    }
}

/// Cuts the strips into `RUNS` runs, and follows them side by side. A strip's last run may overlap the one before.
#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
fn stream<F: FloatFormat, const RUNS: usize, const ROWS: usize>(
    s: S,
    products: &[Product<'_>],
    inputs: [&[Group]; ROWS],
    out: &mut [Spread],
) {
    let (weight, height, runs_per_strip) = (products[0].weight, products[0].height(), RUNS / products.len());
    let length = height.div_ceil(runs_per_strip);
    let runs: [Run<'_>; RUNS] = from_fn(|index| Run {
        product: &products[index / runs_per_strip],
        first: (index % runs_per_strip * length).min(height - length),
        spread: index / runs_per_strip * ROWS,
    });
    let (row_bytes, group_bytes, whole_groups) = (weight.row_bytes(), 2 * F::VECTOR_BYTES, weight.columns() / GROUP);
    assert!(whole_groups * group_bytes <= row_bytes && inputs.iter().all(|input| input.len() >= whole_groups));
    let mut paddings: [Padding; RUNS] = from_fn(|_| Padding::new());

    for row in 0..length {
        let rows = runs.map(|run| &run.product.bytes_from(run.first + row)[..row_bytes]);
        let (mut sums, mut groups, mut activations) =
            ([[_mm256_setzero_ps(); ROWS]; RUNS], rows, [&inputs[0][0]; ROWS]);
        for index in 0..whole_groups {
            for run in 0..RUNS {
                // SAFETY: the group lies in the row, as checked above.
                groups[run] = unsafe { rows[run].get_unchecked(index * group_bytes..(index + 1) * group_bytes) };
                for line in 0..group_bytes / size_of::<Line>() {
                    s.prefetch(groups[run].as_ptr().wrapping_add(AHEAD_BYTES + line * size_of::<Line>()));
                }
            }
            for input in 0..ROWS {
                // SAFETY: every input has the group, as checked above.
                activations[input] = unsafe { inputs[input].get_unchecked(index) };
            }
            // SAFETY: this function has the instructions.
            unsafe { add_group::<F, RUNS, ROWS>(groups, activations, &mut sums) };
        }
        if whole_groups * group_bytes < row_bytes {
            for (run, padding) in paddings.iter_mut().enumerate() {
                groups[run] = padding.extend(&rows[run][whole_groups * group_bytes..], group_bytes);
            }
            // SAFETY: this function has the instructions.
            unsafe { add_group::<F, RUNS, ROWS>(groups, inputs.map(|input| &input[whole_groups]), &mut sums) };
        }
        for run in 0..RUNS {
            let Run { first, spread, .. } = runs[run];
            for input in 0..ROWS {
                out[spread + input][first + row] = cast([sums[run][input], _mm256_setzero_ps()]);
            }
        }
    }
}

/// # Safety
/// The processor must have AVX2, FMA and F16C.
#[inline(always)]
unsafe fn add_group<F: FloatFormat, const RUNS: usize, const ROWS: usize>(
    weights: [&[u8]; RUNS],
    inputs: [&Group; ROWS],
    sums: &mut [[__m256; ROWS]; RUNS],
) {
    // SAFETY: the caller vouches for the instructions.
    unsafe {
        unroll!(for EIGHT in [0, 1, 2, 3] {
            let mut values = [_mm256_setzero_ps(); RUNS];
            for run in 0..RUNS {
                values[run] = widen::<F>(weights[run], EIGHT * F::VECTOR_BYTES / 2);
            }
            for input in 0..ROWS {
                // One load serves all the runs.
                let activations = cast(opaque(cast(inputs[input][EIGHT])));
                for run in 0..RUNS {
                    sums[run][input] = _mm256_fmadd_ps(values[run], activations, sums[run][input]);
                }
            }
        });
    }
}

/// Eight weights.
///
/// # Safety
/// The processor must have AVX2 and F16C.
#[inline(always)]
unsafe fn widen<F: FloatFormat>(bytes: &[u8], offset: usize) -> __m256 {
    // A shuffle takes one instruction, where widening and shifting take two.
    const TO_UPPER_HALVES: [[i16; 2]; 8] =
        [[-1, 0x100], [-1, 0x302], [-1, 0x504], [-1, 0x706], [-1, 0x908], [-1, 0xb0a], [-1, 0xd0c], [-1, 0xf0e]];
    // SAFETY: the caller vouches for the instructions.
    unsafe {
        match F::FORMAT {
            Format::F32 => read(bytes, offset),
            Format::F16 => _mm256_cvtph_ps(read(bytes, offset)),
            _ => {
                let twice = opaque(_mm256_broadcastsi128_si256(read(bytes, offset)));
                cast(_mm256_shuffle_epi8(twice, cast(TO_UPPER_HALVES)))
            }
        }
    }
}
