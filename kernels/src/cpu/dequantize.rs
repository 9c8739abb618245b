//! Dequantizes a row of weights in any format to `f32`.

use bytemuck::pod_read_unaligned;

use super::{
    simd::{LANES, Plain, SIGNED},
    unpack::{FloatFormat, IntegerFormat, Padding, SPAN, quarter_of, with_format},
};
use crate::{Format, Weight, rotation::unrotate};

/// Writes the values of one row of `weight`, with its scales applied and any rotation undone.
///
/// # Panics
/// If `out` is not as long as a row.
pub fn dequantize(weight: Weight<'_>, row: usize, out: &mut [f32]) {
    assert_eq!(out.len(), weight.columns());
    let bytes = weight.slice(row..row + 1).bytes();
    match weight.format() {
        format if format.has_groups() => with_format!(groups format, F => integers::<F>(bytes, out)),
        format if format.has_row_scale() => with_format!(row_scaled format, F => row_scaled(F, bytes, out)),
        format => with_format!(floats format, F => floats::<F>(bytes, out)),
    }
    if weight.format().is_rotated() {
        unrotate(out);
    }
    if let Some([_, tile_columns]) = weight.scale_tile() {
        for (tile, values) in out.chunks_mut(tile_columns).enumerate() {
            let scale = weight.tile_scale(row, tile);
            values.iter_mut().for_each(|value| *value *= scale);
        }
    }
}

fn integers<F: IntegerFormat>(bytes: &[u8], out: &mut [f32]) {
    let mut padding = Padding::new();
    for (span, out) in bytes.chunks(F::SPAN_BYTES).zip(out.chunks_mut(SPAN)) {
        let span = padding.extend(span, F::SPAN_BYTES);
        let codes = [(0, 0), (0, 1), (1, 0), (1, 1)].map(|(run, half)| F::codes(Plain, span, run, half));
        let headers = [0, 1].map(|half| F::header(Plain, span, half));
        for (index, out) in out.chunks_mut(16).enumerate() {
            let (group, half) = (index / 2, index % 2);
            let scale = headers[half][group] * F::UNITS[0];
            let offset = headers[half][8 + group] * F::UNITS[1];
            for (value, &code) in out.iter_mut().zip(&codes.as_flattened()[16 * quarter_of(group, half)..]) {
                *value = scale * if F::MAX_CODE == SIGNED { f32::from(code as i8) } else { f32::from(code) } + offset;
            }
        }
    }
}

fn floats<F: FloatFormat>(bytes: &[u8], out: &mut [f32]) {
    let mut padding = Padding::new();
    for (vector, out) in bytes.chunks(F::VECTOR_BYTES).zip(out.chunks_mut(LANES)) {
        let values = F::values(Plain, padding.extend(vector, F::VECTOR_BYTES));
        out.iter_mut().zip(values).for_each(|(out, value)| *out = F::UNIT * value);
    }
}

fn row_scaled(planes: usize, bytes: &[u8], out: &mut [f32]) {
    let (scale, codes) = bytes.split_at(Format::ROW_SCALE_BYTES);
    let (scale, bits): (f32, _) = (pod_read_unaligned(scale), 8 / planes);
    for (out, &byte) in out.chunks_mut(planes).zip(codes) {
        for (plane, value) in out.iter_mut().enumerate() {
            *value = scale * f32::from((byte << (8 - bits * (plane + 1))) as i8 >> (8 - bits));
        }
    }
}
