//! Generated rows times Q1_0 and Q2_0, whose bytes hold eight or four neighbouring weights.
//!
//! Spreading those over bytes would cost more than multiplying them. So the weights stay where they are, a shift and a
//! mask take one plane of them at a time, and the activations are sorted into planes to match.

use bytemuck::cast;

use super::{
    Panel, Strip,
    encoding::Encoding,
    gemv::{PREFETCH_BYTES, Spread, gather},
    isa::compiled_for,
    multiply::Product,
    simd::{Line, Simd, for_tiles, unroll},
    unpack::{Padding, at, read},
};

/// An f16 scale and sixteen bytes of codes, which fill a quarter of a vector.
const BLOCK_BYTES: usize = 18;
const SPAN_BYTES: usize = 4 * BLOCK_BYTES;

pub(crate) fn generated<S: Simd, const PLANES: usize>(
    s: S,
    products: &[Product<'_>],
    out: &mut [&mut [Strip]],
    panel: &mut Panel,
) {
    let spread = panel.spread();
    for (product, out) in products.iter().zip(out) {
        for_tiles!((start, ROWS) in out.len(), sizes [2, 1] {
            let inputs = std::array::from_fn(|row| product.input.lines(product.rows[start + row], Encoding::Planes(PLANES)));
            compiled_for!(s, tile::<S, PLANES, ROWS>(s, product, inputs, spread));
            gather::<S, ROWS>(s, spread, 1.0, out[start..].first_chunk_mut().expect("the tile fits").each_mut());
        });
    }
}

#[inline(always)]
fn tile<S: Simd, const PLANES: usize, const ROWS: usize>(
    s: S,
    product: &Product<'_>,
    inputs: [&[Line]; ROWS],
    out: &mut [Spread; 2],
) {
    let (spans, mut padding) = (product.weight.row_bytes().div_ceil(SPAN_BYTES), Padding::new());
    assert!(inputs.iter().all(|input| input.len() == spans * (PLANES + 2)));
    for row in 0..product.height() {
        let (bytes, mut totals) = (product.bytes_from(row), [s.zeros(); ROWS]);
        for index in 0..spans {
            // The last span may run on into the next row, where the activations are zero.
            let span = padding.extend(&bytes[index * SPAN_BYTES..], SPAN_BYTES);
            s.prefetch(span.as_ptr().wrapping_add(PREFETCH_BYTES));
            // SAFETY: every row has the span's lines, as checked above.
            let line = |input: usize, line: usize| unsafe { inputs[input].get_unchecked(index * (PLANES + 2) + line) };
            let stored = s.quarters([at(span, 2), at(span, 20), at(span, 38), at(span, 56)]);
            let mut partials = [s.splat_quad(0); ROWS];
            unroll!(for PLANE in [0, 1, 2, 3, 4, 5, 6, 7] {
                if PLANE < PLANES {
                    let codes = s.field(stored, [(PLANE * 8 / PLANES) as i32; 4], 0, (8 / PLANES) as i32);
                    for input in 0..ROWS {
                        partials[input] = s.dot(3, partials[input], codes, s.as_bytes(s.floats(line(input, PLANE).0)));
                    }
                }
            });
            let scales = [[read::<u16>(span, 0); 4], [read(span, 18); 4], [read(span, 36); 4], [read(span, 54); 4]];
            let scales = s.widen_f16(cast(scales));
            for input in 0..ROWS {
                let sums = s.integers_to_floats(s.settle(3, s.splat_quad(0), partials[input]));
                let unscaled = s.mul_add(sums, s.floats(line(input, PLANES).0), s.floats(line(input, PLANES + 1).0));
                totals[input] = s.mul_add(unscaled, scales, totals[input]);
            }
        }
        for input in 0..ROWS {
            out[input][row] = Line(s.to_array(totals[input]));
        }
    }
}
