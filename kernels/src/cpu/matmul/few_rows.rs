//! The generic decode kernel for quantized weights and several rows, as in speculation and batching.
//!
//! A span is unpacked once for up to eight rows. Each sum then takes the steps of `gemv`, and so has the same bits.

use std::marker::PhantomData;

use bytemuck::bytes_of;

use super::{
    encoding::IntegerSpan,
    gemv::{DotSums, LaneSums, add_span, sum_lanes},
    multiply::StripProduct,
};
use crate::{
    Format,
    cpu::{
        Panel, Strip,
        isa::compiled_for,
        simd::{LINE_BYTES, Simd},
        unpack::{IntegerFormat, Padding, SPAN, line_at},
    },
};

/// The fewest rows for which it beats `gemv`, which keeps its sums in registers but unpacks for every two rows.
pub(crate) const fn min_rows<F: IntegerFormat>() -> usize {
    if F::MEMORY_BOUND { 6 } else { 3 }
}

const MAX_ROWS: usize = 8;
/// Rows of weights that meet a span of the activations while it is in the first-level cache.
const BLOCK: usize = 8;

/// A span of `F` that [`IntegerFormat::lines`] has unpacked, read as a format of its own.
struct UnpackedSpan<F>(PhantomData<F>);

impl<F: IntegerFormat> IntegerFormat for UnpackedSpan<F> {
    const FORMAT: Format = F::FORMAT;
    const HEADERS: usize = F::HEADERS;
    const MAX_CODE: u8 = F::MAX_CODE;
    const UNITS: [f32; 2] = F::UNITS;
    const MEMORY_BOUND: bool = false;

    #[inline(always)]
    fn header<S: Simd>(s: S, span: &[u8], half: usize) -> S::Floats {
        s.as_floats(line_at(s, &span[(4 + half) * LINE_BYTES..]))
    }

    #[inline(always)]
    fn stored_codes<S: Simd>(s: S, span: &[u8], run: usize, half: usize) -> S::Bytes {
        line_at(s, &span[(2 * run + half) * LINE_BYTES..])
    }

    #[inline(always)]
    fn codes<S: Simd>(s: S, span: &[u8], run: usize, half: usize) -> S::Bytes {
        Self::stored_codes(s, span, run, half)
    }
}

pub(crate) fn multiply<S: Simd, F: IntegerFormat>(
    s: S,
    product: &StripProduct<'_>,
    out: &mut [Strip],
    panel: &mut Panel,
) {
    let lane_sums = panel.lane_sums();
    let size = out.len().div_ceil(out.len().div_ceil(MAX_ROWS));
    for (rows, out) in product.rows.chunks(size).zip(out.chunks_mut(size)) {
        let mut inputs = [&[][..]; MAX_ROWS];
        inputs.iter_mut().zip(rows).for_each(|(input, &row)| *input = product.input.spans(row));
        compiled_for!(s, tile::<S, F>(s, product, &inputs[..rows.len()], lane_sums));
        sum_lanes(s, lane_sums, F::UNITS[0], out);
    }
}

#[inline(always)]
fn tile<S: Simd, F: IntegerFormat>(s: S, product: &StripProduct<'_>, inputs: &[&[IntegerSpan]], out: &mut [LaneSums]) {
    let (row_bytes, mut padding) = (product.weight.row_bytes(), Padding::new());
    let mut sums = [[DotSums::zero(s); MAX_ROWS]; BLOCK];
    let mut spans = [&inputs[0][0]; MAX_ROWS];
    for first in (0..product.height()).step_by(BLOCK) {
        let bytes = product.bytes_from(first);
        let height = BLOCK.min(product.height() - first);
        let mut ahead = bytes.as_ptr().wrapping_add(BLOCK * row_bytes);
        for index in 0..product.weight.columns().div_ceil(SPAN) {
            for (span, input) in spans.iter_mut().zip(inputs) {
                *span = &input[index];
            }
            for (row, sums) in sums[..height].iter_mut().enumerate() {
                for line in 0..F::SPAN_BYTES.div_ceil(LINE_BYTES) {
                    s.prefetch(ahead.wrapping_add(line * LINE_BYTES));
                }
                ahead = ahead.wrapping_add(F::SPAN_BYTES);
                // The last span may run on into the next row, where the activations are zero.
                let span = padding.extend(&bytes[row * row_bytes + index * F::SPAN_BYTES..], F::SPAN_BYTES);
                let lines = F::lines(s, span);
                for (&input, sums) in spans[..inputs.len()].iter().zip(sums) {
                    add_span::<S, UnpackedSpan<F>, 1, false>(
                        s,
                        bytes_of(&lines),
                        SPAN,
                        [input],
                        std::array::from_mut(sums),
                    );
                }
            }
        }
        for (row, sums) in sums[..height].iter_mut().enumerate() {
            for (out, sums) in out[..inputs.len()].iter_mut().zip(sums) {
                out[first + row] = std::mem::replace(sums, DotSums::zero(s)).total::<F>(s);
            }
        }
    }
}
