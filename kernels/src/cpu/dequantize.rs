//! Weights as floats.

use super::{
    simd::{LANES, Plain, SIGNED},
    unpack::{FloatFormat, IntegerFormat, Padding, SPAN, quarter_of, with_format},
};
use crate::Weight;

/// Writes the values of one row of `weight`.
///
/// # Panics
/// If `out` is not as long as a row.
pub fn dequantize(weight: Weight<'_>, row: usize, out: &mut [f32]) {
    assert_eq!(out.len(), weight.columns());
    let bytes = weight.slice(row..row + 1).bytes();
    with_format!(weight.format(), F => { integer: integers::<F>(bytes, out), float: floats::<F>(bytes, out) })
}

fn integers<F: IntegerFormat>(bytes: &[u8], out: &mut [f32]) {
    let mut padding = Padding::new();
    for (span, out) in bytes.chunks(F::SPAN_BYTES).zip(out.chunks_mut(SPAN)) {
        let span = padding.extend(span, F::SPAN_BYTES);
        let codes = [(0, 0), (0, 1), (1, 0), (1, 1)].map(|(run, half)| F::codes(Plain, span, run, half));
        let headers = [0, 1].map(|half| F::header(Plain, span, half));
        for (index, out) in out.chunks_mut(16).enumerate() {
            let (group, half) = (index / 2, index % 2);
            let (scale, offset) = (headers[half][group] * F::UNITS[0], headers[half][8 + group] * F::UNITS[1]);
            for (value, &code) in out.iter_mut().zip(&codes.as_flattened()[16 * quarter_of(group, half)..]) {
                *value = scale * if F::MAX_CODE == SIGNED { f32::from(code as i8) } else { f32::from(code) } + offset;
            }
        }
    }
}

fn floats<F: FloatFormat>(bytes: &[u8], out: &mut [f32]) {
    let mut padding = Padding::new();
    for (vector, out) in bytes.chunks(F::VECTOR_BYTES).zip(out.chunks_mut(LANES)) {
        out.copy_from_slice(&F::values(Plain, padding.extend(vector, F::VECTOR_BYTES))[..out.len()]);
    }
}
