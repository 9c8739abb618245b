//! The prefill kernels (GEMM) for float weights. A lane holds one weight, or two where the processor multiplies bf16.

use std::ops::Range;

use bytemuck::Zeroable;

use super::{PanelKernel, Tile, WeightPrefetcher, multiply_panels, rows::PaddedRows};
use crate::{
    Format, Phase,
    cpu::{
        GROUP, MatmulKernel, Panel, Strip,
        float_tile::{RightOperand, add_products},
        isa::{IsaFeatures, compiled_for, with_bf16, with_simd},
        matmul::{encoding::InputEncoding, multiply::StripProduct},
        simd::{LANES, Line, Simd},
        unpack::{F32, FloatFormat, with_format},
    },
};

pub(crate) static KERNEL: MatmulKernel = MatmulKernel {
    name: "float-panel",
    features: &IsaFeatures::ALL,
    phases: &[Phase::Prefill],
    encoding: |format| (!format.is_integer()).then_some(InputEncoding::Float),
    multiply: |products, out, panel| {
        for (product, out) in products.iter().zip(out) {
            with_format!(floats product.weight.format(), F => {
                with_simd!(floats product.input.isa, s => multiply::<_, F>(s, product, out, panel))
            })
        }
    },
};

/// Multiplies BF16 weights as they are: a pair of them moves through the panel as one float would.
pub(crate) static BF16_KERNEL: MatmulKernel = MatmulKernel {
    name: "bf16-panel",
    features: &[IsaFeatures::Bf16, IsaFeatures::VbmiAndBf16],
    phases: &[Phase::Prefill],
    encoding: |format| (format == Format::BF16).then_some(InputEncoding::Bf16),
    multiply: |products, out, panel| {
        for (product, out) in products.iter().zip(out) {
            let input_of = product.input.row_reader(InputEncoding::Bf16);
            with_bf16!(product.input.isa, s => {
                multiply_panels::<_, FloatPanel<'_, true>>(s, pack::<_, F32, true>, product, input_of, out, panel)
            }, else unreachable!("the table gives this kernel only to processors with BF16"))
        }
    },
};

/// Lines in a panel for each sixteen rows of weights.
const DEPTH: usize = 256;

/// A packed panel of weights whose lanes are floats, or else pairs of bf16 values.
#[derive(Clone, Copy)]
struct FloatPanel<'a, const PAIRS: bool> {
    panel: &'a Panel,
    /// The later weights that are fetched meanwhile, and their bytes for each row of the panel.
    ahead: (*const u8, usize),
}

impl<const PAIRS: bool> RightOperand for FloatPanel<'_, PAIRS> {
    const HAS_PAIRS: bool = PAIRS;

    #[inline(always)]
    unsafe fn load<S: Simd>(self, s: S, row: usize, vector: usize) -> S::Floats {
        // SAFETY: the caller stays within the panel.
        s.floats(unsafe { self.panel.0.get_unchecked(vector * DEPTH + row) }.0)
    }

    #[inline(always)]
    fn fetch_ahead<S: Simd>(self, s: S, done: usize, count: usize) {
        s.prefetch(self.ahead.0.wrapping_add(done / count * self.ahead.1));
    }
}

impl<S: Simd, const PAIRS: bool> PanelKernel<S> for FloatPanel<'_, PAIRS> {
    type Input = f32;
    const INPUT_COLUMNS: usize = per_lane(PAIRS);
    const DEPTH: usize = DEPTH * per_lane(PAIRS);
    const LINES: usize = DEPTH;
    const TILE_ROWS: &'static [usize] = if S::MANY_REGISTERS { &[8, 7, 6, 5, 4, 3, 2, 1] } else { &[6, 4, 2, 1] };
    const PREFETCH_LINES: usize = 16;

    #[inline(always)]
    fn multiply<const VECTORS: usize, const ROWS: usize>(s: S, tile: Tile<'_, f32, ROWS>) {
        let Tile { panel, inputs, out, first_vector, prefetcher, .. } = tile;
        let mut sums = out.each_mut().map(|strip| &mut strip.vectors()[first_vector..]);
        let depth = inputs[0].len().min(DEPTH);
        let panel = FloatPanel::<PAIRS> { panel, ahead: prefetcher.hand_over(depth * per_lane(PAIRS), depth) };
        // SAFETY: the panel has room for `DEPTH` rows of two vectors.
        unsafe { add_products::<S, _, ROWS, VECTORS>(s, inputs, depth, panel, 0, &mut sums) };
    }
}

const fn per_lane(pairs: bool) -> usize {
    if pairs { 2 } else { 1 }
}

fn multiply<S: Simd, F: FloatFormat>(s: S, product: &StripProduct<'_>, out: &mut [Strip], panel: &mut Panel) {
    let input_of = product.input.row_reader(InputEncoding::Float);
    multiply_panels::<S, FloatPanel<'_, false>>(s, pack::<S, F, false>, product, input_of, out, panel);
}

fn pack<S: Simd, F: FloatFormat, const PAIRS: bool>(
    s: S,
    product: &StripProduct<'_>,
    first_row: usize,
    columns: Range<usize>,
    to: &mut [Line],
    prefetcher: &mut WeightPrefetcher,
) {
    let first_vector = columns.start / (per_lane(PAIRS) * LANES);
    let to = &mut to.as_chunks_mut::<LANES>().0[..columns.len().next_multiple_of(GROUP) / (per_lane(PAIRS) * LANES)];
    let matrix = product.bytes_from(first_row);
    let stride = product.weight.row_bytes();
    let tile_columns = product.tile_columns::<F>();
    compiled_for!(s, {
        let mut ahead = *prefetcher;
        let mut padded = None;
        let mut scales = s.splat(F::UNIT);
        for (vector, to) in (first_vector..).zip(to) {
            if vector.is_multiple_of(2 / per_lane(PAIRS)) {
                ahead.fetch_in_pack(s);
            }
            if let Some(columns) = tile_columns
                && (vector == first_vector || (vector * LANES).is_multiple_of(columns))
            {
                let scale =
                    |row| f32::from_le_bytes(product.tile_scales::<F>(first_row + row)[vector * LANES / columns]);
                scales = s.floats(std::array::from_fn(|row| F::UNIT * scale(row)));
            }
            // A row's last vector may run on into the next row, where the activations are zero.
            let start = matrix.get(vector * F::VECTOR_BYTES..).unwrap_or_default();
            let rows = PaddedRows::new(start, stride, F::VECTOR_BYTES, &mut padded);
            let mut lines = [Line::zeroed(); LANES];
            for row in 0..LANES {
                lines[row].0 = s.to_array(F::values(s, rows.part(row, 0, F::VECTOR_BYTES)));
            }
            s.transpose(&lines, 1, to, std::array::from_fn(|lane| lane));
            if F::UNIT != 1.0 {
                for line in to {
                    line.0 = s.to_array(s.mul(s.floats(line.0), scales));
                }
            }
        }
        *prefetcher = ahead;
    });
}
