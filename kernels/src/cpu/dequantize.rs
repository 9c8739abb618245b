//! Weights as floats.

use super::{
    simd::{LANES, Plain, SIGNED},
    unpack::{FloatFormat, IntegerFormat, Padding, SPAN, with_format},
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
        let codes = [0, 1, 2, 3].map(|run| F::codes(Plain, span, run));
        let parts = out.chunks_mut(8 * F::GROUP).zip(codes.as_flattened().chunks(8 * F::GROUP));
        for (part, (out, codes)) in parts.enumerate() {
            let header = F::header(Plain, span, part);
            for (group, (out, codes)) in out.chunks_mut(F::GROUP).zip(codes.chunks(F::GROUP)).enumerate() {
                for (value, &code) in out.iter_mut().zip(codes) {
                    let code = if F::MAX_CODE == SIGNED { f32::from(code as i8) } else { f32::from(code) };
                    *value = header[group] * code + header[8 + group];
                }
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
