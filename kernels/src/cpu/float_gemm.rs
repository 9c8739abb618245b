//! Products of float weights with prompt rows, through a transposed panel.

use bytemuck::{Zeroable, cast_slice};

use super::{
    Panel, STRIP_ROWS, Strip,
    encoding::Encoding,
    float_tile::{Matrix, add_products},
    isa::compiled_for,
    multiply::{Lookahead, Product},
    simd::{LANES, Line, Simd, for_tiles},
    unpack::{FloatFormat, Padding},
};

/// Lines in a panel for each sixteen rows of weights.
const DEPTH: usize = 256;

/// A panel whose lanes are floats, or else pairs of bf16 values.
#[derive(Clone, Copy)]
struct Transposed<'a, const PAIRS: bool>(&'a Panel);

impl<const PAIRS: bool> Matrix for Transposed<'_, PAIRS> {
    #[inline(always)]
    unsafe fn load<S: Simd>(self, s: S, row: usize, vector: usize) -> S::Floats {
        // SAFETY: the caller stays within the panel.
        s.floats(unsafe { self.0.0.get_unchecked(vector * DEPTH + row) }.0)
    }

    #[inline(always)]
    fn mul_add<S: Simd>(s: S, a: S::Floats, b: S::Floats, sums: S::Floats) -> S::Floats {
        if PAIRS { s.dot_bf16(a, b, sums) } else { s.mul_add(a, b, sums) }
    }
}

/// Fills sixteen lines for each vector of a row, from the sixteen rows that start at a row of the strip.
type Pack<S> = fn(S, &Product<'_>, usize, usize, &mut [[Line; LANES]]);

pub(crate) fn multiply<S: Simd, F: FloatFormat>(s: S, product: &Product<'_>, out: &mut [Strip], panel: &mut Panel) {
    sweep::<S, false>(s, pack::<S, F>, product, out, panel);
}

/// Multiplies BF16 weights as they are: a pair of them moves through the panel as one float would.
#[cfg(target_arch = "x86_64")]
pub(crate) fn bf16_pairs<S: Simd>(s: S, product: &Product<'_>, out: &mut [Strip], panel: &mut Panel) {
    sweep::<S, true>(s, pack::<S, super::unpack::F32>, product, out, panel);
}

fn pack<S: Simd, F: FloatFormat>(
    s: S,
    product: &Product<'_>,
    first_row: usize,
    first_vector: usize,
    to: &mut [[Line; LANES]],
) {
    const STRIDE: usize = 4;
    let (mut staged, mut padding) = ([[Line::zeroed(); STRIDE]; LANES], Padding::new());
    for (index, to) in to.chunks_mut(STRIDE).enumerate() {
        compiled_for!(s, {
            for (row, lines) in staged.iter_mut().enumerate() {
                let bytes = &product.bytes_from(first_row + row)[..product.weight.row_bytes()];
                let from = (first_vector + index * STRIDE) * F::VECTOR_BYTES;
                let bytes = padding.extend(&bytes[from..], STRIDE * F::VECTOR_BYTES);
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

fn sweep<S: Simd, const PAIRS: bool>(s: S, pack: Pack<S>, product: &Product<'_>, out: &mut [Strip], panel: &mut Panel) {
    let (vectors, tile_rows) = if S::MANY_REGISTERS { (2, 8) } else { (1, 6) };
    let (encoding, per_lane) = if PAIRS { (Encoding::Bf16, 2) } else { (Encoding::Float, 1) };
    let lanes = product.weight.columns().div_ceil(per_lane);
    out.fill(Strip([0.0; STRIP_ROWS]));
    for first_row in (0..product.height()).step_by(vectors * LANES) {
        let tiles = lanes.div_ceil(DEPTH) * out.len().div_ceil(tile_rows);
        let mut lookahead = Lookahead::new(product, first_row..first_row + vectors * LANES, tiles);
        for first in (0..lanes).step_by(DEPTH) {
            let depth = DEPTH.min(lanes - first);
            for (vector, to) in panel.0.chunks_mut(DEPTH).take(vectors).enumerate() {
                let to = &mut to.as_chunks_mut().0[..depth.div_ceil(LANES)];
                pack(s, product, first_row + vector * LANES, first / LANES, to);
            }
            macro_rules! tiles {
                ($vectors:literal, $sizes:tt) => {
                    for_tiles!((start, ROWS) in out.len(), sizes $sizes {
                        lookahead.advance(s);
                        let left = std::array::from_fn(|row| &cast_slice(product.input.lines(product.rows[start + row], encoding))[first..]);
                        let strips: &mut [Strip; ROWS] = out[start..].first_chunk_mut().expect("the tile fits");
                        let mut sums = strips.each_mut().map(|strip| &mut strip.vectors()[first_row / LANES..]);
                        // SAFETY: the panel has room for `DEPTH` rows of two vectors.
                        compiled_for!(s, unsafe { add_products::<S, _, ROWS, $vectors>(s, left, depth, Transposed::<PAIRS>(panel), 0, &mut sums) });
                    })
                };
            }
            if S::MANY_REGISTERS { tiles!(2, [8, 4, 2, 1]) } else { tiles!(1, [6, 4, 2, 1]) }
        }
    }
}
