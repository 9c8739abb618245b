//! Float weights. A lane holds one weight, or two where the processor multiplies pairs of bf16 values.

use std::ops::Range;

use bytemuck::Zeroable;

use super::{Lookahead, PanelKernel, Tile, sweep};
use crate::cpu::{
    GROUP, Kernel, Panel, Strip,
    encoding::Encoding,
    float_tile::{Matrix, add_products},
    isa::{Features, compiled_for, with_bf16, with_simd},
    multiply::Product,
    simd::{LANES, Line, Simd},
    unpack::{F32, FloatFormat, Padding, with_format},
};
use crate::{Format, Phase};

pub(crate) static KERNEL: Kernel = Kernel {
    name: "float-panel",
    features: &Features::ALL,
    phases: &[Phase::Prefill],
    encoding: |format| (!format.is_integer()).then_some(Encoding::Float),
    multiply: |products, out, panel| {
        for (product, out) in products.iter().zip(out) {
            with_format!(floats product.weight.format(), F => {
                with_simd!(floats product.input.isa, s => multiply::<_, F>(s, product, out, panel))
            })
        }
    },
};

/// Multiplies BF16 weights as they are: a pair of them moves through the panel as one float would.
pub(crate) static BF16_KERNEL: Kernel = Kernel {
    name: "bf16-panel",
    features: &[Features::Bf16, Features::VbmiAndBf16],
    phases: &[Phase::Prefill],
    encoding: |format| (format == Format::BF16).then_some(Encoding::Bf16),
    multiply: |products, out, panel| {
        for (product, out) in products.iter().zip(out) {
            let input_of = product.input.viewer(Encoding::Bf16);
            with_bf16!(product.input.isa, s => {
                sweep::<_, Transposed<'_, true>>(s, pack::<_, F32, true>, product, input_of, out, panel)
            }, else unreachable!("the table gives this kernel only to processors with BF16"))
        }
    },
};

/// Lines in a panel for each sixteen rows of weights.
const DEPTH: usize = 256;

/// A panel whose lanes are floats, or else pairs of bf16 values.
#[derive(Clone, Copy)]
struct Transposed<'a, const PAIRS: bool>(&'a Panel);

impl<const PAIRS: bool> Matrix for Transposed<'_, PAIRS> {
    const HAS_PAIRS: bool = PAIRS;

    #[inline(always)]
    unsafe fn load<S: Simd>(self, s: S, row: usize, vector: usize) -> S::Floats {
        // SAFETY: the caller stays within the panel.
        s.floats(unsafe { self.0.0.get_unchecked(vector * DEPTH + row) }.0)
    }
}

impl<S: Simd, const PAIRS: bool> PanelKernel<S> for Transposed<'_, PAIRS> {
    type Input = f32;
    const INPUT_COLUMNS: usize = per_lane(PAIRS);
    const DEPTH: usize = DEPTH * per_lane(PAIRS);
    const LINES: usize = DEPTH;
    const TILE_ROWS: &'static [usize] = if S::MANY_REGISTERS { &[8, 4, 2, 1] } else { &[6, 4, 2, 1] };

    #[inline(always)]
    fn multiply<const VECTORS: usize, const ROWS: usize>(s: S, tile: Tile<'_, f32, ROWS>) {
        let Tile { panel, inputs, out, first_vector, lookahead, .. } = tile;
        let mut sums = out.each_mut().map(|strip| &mut strip.vectors()[first_vector..]);
        let (depth, panel) = (inputs[0].len().min(DEPTH), Transposed::<PAIRS>(panel));
        lookahead.spend(s, depth * per_lane(PAIRS));
        // SAFETY: the panel has room for `DEPTH` rows of two vectors.
        unsafe { add_products::<S, _, ROWS, VECTORS>(s, inputs, depth, panel, 0, &mut sums) };
    }
}

const fn per_lane(pairs: bool) -> usize {
    if pairs { 2 } else { 1 }
}

fn multiply<S: Simd, F: FloatFormat>(s: S, product: &Product<'_>, out: &mut [Strip], panel: &mut Panel) {
    let input_of = product.input.viewer(Encoding::Float);
    sweep::<S, Transposed<'_, false>>(s, pack::<S, F, false>, product, input_of, out, panel);
}

fn pack<S: Simd, F: FloatFormat, const PAIRS: bool>(
    s: S,
    product: &Product<'_>,
    first_row: usize,
    columns: Range<usize>,
    to: &mut [Line],
    lookahead: &mut Lookahead,
) {
    let first_vector = columns.start / (per_lane(PAIRS) * LANES);
    let to = &mut to.as_chunks_mut::<LANES>().0[..columns.len().next_multiple_of(GROUP) / (per_lane(PAIRS) * LANES)];
    const STRIDE: usize = 4;
    let (mut staged, mut padding) = ([[Line::zeroed(); STRIDE]; LANES], Padding::new());
    for (index, to) in to.chunks_mut(STRIDE).enumerate() {
        compiled_for!(s, {
            for (row, lines) in staged.iter_mut().enumerate() {
                if row % (8 / per_lane(PAIRS)) == 0 {
                    lookahead.catch_up(s);
                }
                let bytes = &product.bytes_from(first_row + row)[..product.weight.row_bytes()];
                let from = (first_vector + index * STRIDE) * F::VECTOR_BYTES;
                let bytes = padding.extend(bytes.get(from..).unwrap_or_default(), STRIDE * F::VECTOR_BYTES);
                let tile = product.tile_columns::<F>().map_or(0, |columns| from / F::VECTOR_BYTES * LANES / columns);
                let scale = F::UNIT * f32::from_le_bytes(product.tile_scales::<F>(first_row + row)[tile]);
                for (vector, line) in lines.iter_mut().enumerate() {
                    let values = F::values(s, &bytes[vector * F::VECTOR_BYTES..]);
                    line.0 = s.to_array(if F::UNIT == 1.0 { values } else { s.mul(values, s.splat(scale)) });
                }
            }
            for (column, to) in to.iter_mut().enumerate() {
                s.transpose(&staged.as_flattened()[column..], STRIDE, to, std::array::from_fn(|lane| lane));
            }
        });
    }
}
