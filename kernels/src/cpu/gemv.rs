//! Products for generated rows: weights stream from memory through registers, once.

use super::{
    Strip,
    activations::{Encoding, IntegerSpan},
    isa::compiled_for,
    multiply::Product,
    simd::{LANES, Line, SIGNED, Simd, for_tiles, unroll},
    unpack::{FloatFormat, IntegerFormat, Padding, SPAN},
};

/// How far ahead weights are fetched. The processor's own prefetcher stops at every page.
const PREFETCH_BYTES: usize = 4096;

pub(crate) fn integers<S: Simd, F: IntegerFormat>(s: S, product: &Product<'_>, out: &mut [Strip]) {
    for_tiles!((start, ROWS) in out.len(), sizes [2, 1] {
        let inputs = std::array::from_fn(|row| product.input.integers(product.rows[start + row]));
        compiled_for!(s, integer_strip::<S, F, ROWS>(s, product, inputs, &mut out[start..]));
    });
}

/// The sums of one row of weights with one row of activations.
#[derive(Clone, Copy)]
struct Sums<S: Simd> {
    /// Two, so that one addition need not wait for the last.
    products: [S::Floats; 2],
    /// Only the upper half counts.
    offsets: S::Floats,
}

#[inline(always)]
fn integer_strip<S: Simd, F: IntegerFormat, const ROWS: usize>(
    s: S,
    product: &Product<'_>,
    inputs: [&[IntegerSpan]; ROWS],
    out: &mut [Strip],
) {
    let (whole_spans, rest) = (product.weight.columns() / SPAN, product.weight.columns() % SPAN);
    let mut padding = Padding::new();
    for row in 0..product.height() {
        let bytes = product.bytes_from(row);
        let mut sums = [Sums::<S> { products: [s.zeros(); 2], offsets: s.zeros() }; ROWS];
        for (index, span) in bytes[..whole_spans * F::SPAN_BYTES].chunks_exact(F::SPAN_BYTES).enumerate() {
            add_span::<S, F, ROWS>(s, span, SPAN, inputs, index, &mut sums);
        }
        if F::FORMAT.block_weights() < SPAN && rest > 0 {
            // This reads on into the next row, where the activations are zero.
            let span = padding.extend(&bytes[whole_spans * F::SPAN_BYTES..], F::SPAN_BYTES);
            add_span::<S, F, ROWS>(s, span, rest, inputs, whole_spans, &mut sums);
        }
        for input in 0..ROWS {
            let Sums { products, offsets } = sums[input];
            out[input].0[row] = s.sum(s.add(s.add(products[0], products[1]), s.upper_half(offsets)));
        }
    }
}

#[inline(always)]
fn add_span<S: Simd, F: IntegerFormat, const ROWS: usize>(
    s: S,
    span: &[u8],
    weights: usize,
    inputs: [&[IntegerSpan]; ROWS],
    index: usize,
    sums: &mut [Sums<S>; ROWS],
) {
    for line in 0..F::SPAN_BYTES.div_ceil(size_of::<Line>()) {
        s.prefetch(span.as_ptr().wrapping_add(PREFETCH_BYTES + line * size_of::<Line>()));
    }
    let runs_per_header = F::GROUP / 8;
    let mut factors = [s.zeros(); ROWS];
    unroll!(for RUN in [0, 1, 2, 3] {
        if 64 * RUN < weights {
            let (part, run_in_part) = (RUN / runs_per_header, RUN % runs_per_header);
            if run_in_part == 0 {
                let header = F::header(s, span, part);
                for input in 0..ROWS {
                    factors[input] = s.mul(header, s.floats(*inputs[input][index].header(F::GROUP, part)));
                    sums[input].offsets = s.add(sums[input].offsets, factors[input]);
                }
            }
            let codes = F::codes(s, span, RUN);
            let (weight, group) = (64 * run_in_part as i32, F::GROUP as i32);
            let groups = [weight / group, (weight + 16) / group, (weight + 32) / group, (weight + 48) / group];
            for input in 0..ROWS {
                let activations = s.as_bytes(s.floats(inputs[input][index].codes[RUN].0));
                let dots = if F::MAX_CODE == SIGNED {
                    dots::<S, SIGNED>(s, codes, activations)
                } else {
                    dots::<S, 63>(s, codes, activations)
                };
                let sum = &mut sums[input].products[RUN % 2];
                *sum = s.mul_add(dots, s.spread(factors[input], groups), *sum);
            }
        }
    });
}

#[inline(always)]
fn dots<S: Simd, const MAX_CODE: u8>(s: S, codes: S::Bytes, activations: S::Bytes) -> S::Floats {
    let zero = s.splat_quad(0);
    s.integers_to_floats(s.settle::<MAX_CODE>(zero, s.dot::<MAX_CODE>(zero, codes, activations)))
}

pub(crate) fn floats<S: Simd, F: FloatFormat>(s: S, product: &Product<'_>, out: &mut [Strip]) {
    for_tiles!((start, ROWS) in out.len(), sizes [2, 1] {
        let inputs = std::array::from_fn(|row| product.input.lines(product.rows[start + row], Encoding::Float));
        compiled_for!(s, float_strip::<S, F, ROWS>(s, product, inputs, &mut out[start..]));
    });
}

#[inline(always)]
fn float_strip<S: Simd, F: FloatFormat, const ROWS: usize>(
    s: S,
    product: &Product<'_>,
    inputs: [&[Line]; ROWS],
    out: &mut [Strip],
) {
    let (pair_bytes, mut padding) = (2 * F::VECTOR_BYTES, Padding::new());
    for row in 0..product.height() {
        let bytes = &product.bytes_from(row)[..product.weight.row_bytes()];
        let mut sums = [[s.zeros(); 2]; ROWS];
        let mut pairs = bytes.chunks_exact(pair_bytes);
        for (index, pair) in pairs.by_ref().enumerate() {
            add_pair::<S, F, ROWS>(s, pair, inputs, index, &mut sums);
        }
        if !pairs.remainder().is_empty() {
            let index = product.weight.columns() / (2 * LANES);
            add_pair::<S, F, ROWS>(s, padding.extend(pairs.remainder(), pair_bytes), inputs, index, &mut sums);
        }
        for input in 0..ROWS {
            out[input].0[row] = s.sum(s.add(sums[input][0], sums[input][1]));
        }
    }
}

#[inline(always)]
fn add_pair<S: Simd, F: FloatFormat, const ROWS: usize>(
    s: S,
    pair: &[u8],
    inputs: [&[Line]; ROWS],
    index: usize,
    sums: &mut [[S::Floats; 2]; ROWS],
) {
    for line in 0..pair.len() / size_of::<Line>() {
        s.prefetch(pair.as_ptr().wrapping_add(PREFETCH_BYTES + line * size_of::<Line>()));
    }
    for half in 0..2 {
        let weights = F::values(s, &pair[half * F::VECTOR_BYTES..]);
        for input in 0..ROWS {
            let activations = s.floats(inputs[input].as_chunks::<2>().0[index][half].0);
            sums[input][half] = s.mul_add(weights, activations, sums[input][half]);
        }
    }
}
