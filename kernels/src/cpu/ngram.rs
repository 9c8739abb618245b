//! The gate and the convolution that bring an n-gram embedding into the residual streams.

use super::{
    Isa,
    isa::{compiled_for, with_simd},
    rowwise::{map_vectors, silu, sum_of_squares},
    simd::{LANES, Simd},
};
use crate::LEAST_NGRAM_SCORE;

/// The operands of an n-gram gate, for one residual stream of one row. All its slices are equally long.
pub struct NgramStream<'a> {
    /// The stream.
    pub x: &'a [f32],
    /// The embedding's key for this stream.
    pub key: &'a [f32],
    /// The embedding's value.
    pub value: &'a [f32],
    /// The weights of the norms of the stream, the key and the gated value.
    pub norms: [&'a [f32]; 3],
    /// Added to each mean square.
    pub eps: f32,
}

/// `sum = x + gate * value`, and `normed` is the norm of `gate * value`.
pub fn gate_ngram(isa: Isa, stream: &NgramStream<'_>, sum: &mut [f32], normed: &mut [f32]) {
    let NgramStream { x, key, value, norms: [x_norm, key_norm, value_norm], eps } = *stream;
    let width = x.len() as f32;
    with_simd!(floats isa, s => compiled_for!(s, {
        let x_square = sum_of_squares(s, x) / width;
        let key_square = sum_of_squares(s, key) / width;
        let value_square = sum_of_squares(s, value) / width;
        let product = sum_of_products(s, [x, x_norm, key, key_norm]);
        let score = product / (x_square + eps).sqrt() / (key_square + eps).sqrt() / width.sqrt();
        let root = if score == 0.0 { 0.0 } else { score.signum() * score.abs().max(LEAST_NGRAM_SCORE).sqrt() };
        let gate = 1.0 / (1.0 + (-root).exp());
        for ((sum, x), value) in sum.iter_mut().zip(x).zip(value) {
            *sum = x + gate * value;
        }
        let factor = gate / (gate * gate * value_square + eps).sqrt();
        for ((normed, value), weight) in normed.iter_mut().zip(value).zip(value_norm) {
            *normed = value * factor * weight;
        }
    }))
}

#[inline(always)]
fn sum_of_products<S: Simd>(s: S, factors: [&[f32]; 4]) -> f32 {
    let [a, b, c, d] = factors.map(|factor| factor.as_chunks::<LANES>());
    let mut sums = s.zeros();
    for index in 0..a.0.len() {
        let first = s.mul(s.floats(a.0[index]), s.floats(b.0[index]));
        sums = s.mul_add(first, s.mul(s.floats(c.0[index]), s.floats(d.0[index])), sums);
    }
    let rest = (0..a.1.len()).map(|index| a.1[index] * b.1[index] * c.1[index] * d.1[index]);
    s.sum(sums) + rest.sum::<f32>()
}

/// `out = residual + silu(sum of weights * inputs)`, over the `[weights, inputs]` of each tap.
pub fn add_convolved<'a>(isa: Isa, taps: impl Iterator<Item = [&'a [f32]; 2]>, residual: &[f32], out: &mut [f32]) {
    out.fill(0.0);
    with_simd!(floats isa, s => compiled_for!(s, {
        for [weights, inputs] in taps {
            for ((out, weight), input) in out.iter_mut().zip(weights).zip(inputs) {
                *out += weight * input;
            }
        }
        map_vectors!(s, out, x => silu(s, x));
        for (out, residual) in out.iter_mut().zip(residual) {
            *out += residual;
        }
    }))
}
