//! The kernels of hyper-connections, which read and update one row's several residual streams.

use super::{
    Isa,
    isa::{compiled_for, with_simd},
    rowwise::{load_padded, sigmoid, store_vector, sum_of_squares},
    simd::{LANES, Simd},
};
use crate::{HyperConnection, MAX_STREAMS};

/// Columns that are summed at once. Those of every stream stay in the first-level cache.
const CHUNK_COLUMNS: usize = 512;

fn logistic(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

#[inline(always)]
fn set_scaled(out: &mut [f32], weight: f32, x: &[f32]) {
    for (out, x) in out.iter_mut().zip(x) {
        *out = weight * x;
    }
}

#[inline(always)]
fn add_scaled(out: &mut [f32], weight: f32, x: &[f32]) {
    for (out, x) in out.iter_mut().zip(x) {
        *out += weight * x;
    }
}

/// The sum of the streams, each times its weight.
fn weighted_sum(isa: Isa, streams: &[f32], weights: &[f32], out: &mut [f32]) {
    let width = out.len();
    with_simd!(floats isa, s => compiled_for!(s, {
        for (chunk, out) in out.chunks_mut(CHUNK_COLUMNS).enumerate() {
            set_scaled(out, weights[0], &streams[chunk * CHUNK_COLUMNS..]);
            for stream in 1..weights.len() {
                add_scaled(out, weights[stream], &streams[stream * width + chunk * CHUNK_COLUMNS..]);
            }
        }
    }))
}

/// The mean of the streams. With `gates`, each value is first multiplied by the sigmoid of its own.
pub fn mean_of_streams(isa: Isa, streams: &[f32], gates: Option<&[f32]>, out: &mut [f32]) {
    let (width, count) = (out.len(), streams.len() / out.len());
    let share = 1.0 / count as f32;
    let Some(gates) = gates else { return weighted_sum(isa, streams, &[share; MAX_STREAMS][..count], out) };
    with_simd!(floats isa, s => compiled_for!(s, {
        for (vector, out) in out.chunks_mut(LANES).enumerate() {
            let mut sum = s.zeros();
            for stream in 0..count {
                let start = stream * width + vector * LANES;
                let gate = sigmoid(s, load_padded(s, &gates[start..][..out.len()]));
                sum = s.mul_add(gate, load_padded(s, &streams[start..][..out.len()]), sum);
            }
            let means = s.to_array(s.mul(sum, s.splat(share)));
            store_vector(means, out);
        }
    }))
}

/// Writes what a block reads to `out`, and the later sections to `mixing`: the gates' logits, then the finished matrix.
pub fn hyper_connect(
    isa: Isa,
    shape: HyperConnection,
    [scales, bias]: [&[f32]; 2],
    [streams, logits]: [&[f32]; 2],
    out: &mut [f32],
    mixing: Option<&mut [f32]>,
) {
    let count = shape.streams;
    let squares = with_simd!(floats isa, s => compiled_for!(s, sum_of_squares(s, streams)));
    let norm = 1.0 / (squares / streams.len() as f32 + shape.norm_eps).sqrt();
    let logit = |index: usize| logits[index] * norm * scales[(index / count).min(2)] + bias[index];

    let weights = &mut [0.0; MAX_STREAMS][..count];
    for (stream, weight) in weights.iter_mut().enumerate() {
        *weight = logistic(logit(stream)) + shape.eps;
    }
    weighted_sum(isa, streams, weights, out);

    let Some(mixing) = mixing else { return };
    for (index, value) in mixing.iter_mut().enumerate() {
        *value = logit(count + index);
    }
    sinkhorn(shape, &mut mixing[count..]);
}

/// Turns logits into a matrix whose rows and columns each add up to nearly one.
fn sinkhorn(HyperConnection { streams, eps, rounds, .. }: HyperConnection, matrix: &mut [f32]) {
    for row in matrix.chunks_exact_mut(streams) {
        let largest = row.iter().copied().fold(f32::MIN, f32::max);
        row.iter_mut().for_each(|value| *value = (*value - largest).exp());
        let total: f32 = row.iter().sum();
        row.iter_mut().for_each(|value| *value = *value / total + eps);
    }
    let mut normalize = |[between, along]: [usize; 2]| {
        for line in 0..streams {
            let places = (0..streams).map(|place| line * between + place * along);
            let factor = 1.0 / (places.clone().map(|place| matrix[place]).sum::<f32>() + eps);
            places.for_each(|place| matrix[place] *= factor);
        }
    };
    let (rows, columns) = ([streams, 1], [1, streams]);
    normalize(columns);
    for _ in 1..rounds {
        normalize(rows);
        normalize(columns);
    }
}

/// Adds `update` to each stream, times twice the sigmoid of its gate. `mixing` holds the gates, and then any matrix
/// whose row `i` says how much of stream `i` goes to each.
pub fn add_to_streams(isa: Isa, streams: &[f32], update: &[f32], mixing: &[f32], out: &mut [f32]) {
    let (width, count) = (update.len(), streams.len() / update.len());
    let (logits, matrix) = mixing.split_at(count);
    let mut gates = [0.0; MAX_STREAMS];
    for (gate, &logit) in gates.iter_mut().zip(logits) {
        *gate = 2.0 * logistic(logit);
    }
    with_simd!(floats isa, s => compiled_for!(s, {
        for (chunk, update) in update.chunks(CHUNK_COLUMNS).enumerate() {
            for to in 0..count {
                let out = &mut out[to * width + chunk * CHUNK_COLUMNS..][..update.len()];
                set_scaled(out, gates[to], update);
                if matrix.is_empty() {
                    add_scaled(out, 1.0, &streams[to * width + chunk * CHUNK_COLUMNS..]);
                    continue;
                }
                for from in 0..count {
                    add_scaled(out, matrix[from * count + to], &streams[from * width + chunk * CHUNK_COLUMNS..]);
                }
            }
        }
    }))
}
