//! The kernels that work on one row at a time: norms, activations, gates, sums and RoPE.

use super::{
    Isa, Strip,
    isa::{compiled_for, with_simd},
    simd::{LANES, Simd},
};
use crate::{Activation, Pairing};

/// Replaces each vector `$x` of a slice of any length with `$body`.
macro_rules! map_vectors {
    ($s:ident, $values:expr, $x:ident => $body:expr) => {{
        let (vectors, rest) = $values.as_chunks_mut();
        let mut last = [0.0; $crate::cpu::simd::LANES];
        last[..rest.len()].copy_from_slice(rest);
        for vector in vectors.iter_mut().chain((!rest.is_empty()).then_some(&mut last)) {
            let $x = $s.floats(*vector);
            *vector = $s.to_array($body);
        }
        rest.copy_from_slice(&last[..rest.len()]);
    }};
}
pub(super) use map_vectors;

#[inline(always)]
pub(super) fn sum_of_squares<S: Simd>(s: S, x: &[f32]) -> f32 {
    let (vectors, rest) = x.as_chunks::<LANES>();
    let mut squares = s.zeros();
    for &vector in vectors {
        squares = s.mul_add(s.floats(vector), s.floats(vector), squares);
    }
    s.sum(squares) + rest.iter().map(|value| value * value).sum::<f32>()
}

/// `factor * sigmoid(x)`.
#[inline(always)]
fn times_sigmoid<S: Simd>(s: S, factor: S::Floats, x: S::Floats) -> S::Floats {
    s.div(factor, s.add(s.splat(1.0), s.exp(s.sub(s.zeros(), s.max(s.splat(-88.0), x)))))
}

#[inline(always)]
pub(super) fn sigmoid<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    times_sigmoid(s, s.splat(1.0), x)
}

#[inline(always)]
pub(super) fn silu<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    times_sigmoid(s, x, x)
}

/// `ln(1 + e^x)`, which is `max(x, 0) + 2 atanh(z)` for a `z` of at most a third.
#[inline(always)]
pub(super) fn softplus<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    let small = s.exp(s.sub(s.zeros(), s.abs(x)));
    let z = s.div(small, s.add(small, s.splat(2.0)));
    let (square, mut series) = (s.mul(z, z), s.zeros());
    for power in [13.0, 11.0, 9.0, 7.0, 5.0, 3.0, 1.0] {
        series = s.mul_add(series, square, s.splat(2.0 / power));
    }
    s.mul_add(series, z, s.max(s.zeros(), x))
}

/// Rounds factors below 1e-27 to zero. They would make subnormal products, which some processors take very long over.
#[inline(always)]
pub(super) fn flush_tiny<S: Simd>(s: S, factors: S::Floats) -> S::Floats {
    s.sub(s.add(factors, s.splat(1e-20)), s.splat(1e-20))
}

/// `min(x, limit)`, except that NaN stays NaN.
#[inline(always)]
fn at_most<S: Simd>(s: S, x: S::Floats, limit: f32) -> S::Floats {
    s.sub(s.zeros(), s.max(s.splat(-limit), s.sub(s.zeros(), x)))
}

/// `out = x / sqrt(mean(x²) + eps)`, times `weight` if there is one.
pub fn rms_norm(isa: Isa, x: &[f32], weight: Option<&[f32]>, eps: f32, out: &mut [f32]) {
    with_simd!(floats isa, s => compiled_for!(s, {
        let total = sum_of_squares(s, x);
        let factor = 1.0 / (total / x.len() as f32 + eps).sqrt();
        let Some(weight) = weight else { return scale(isa, x, factor, out) };
        for ((out, x), weight) in out.iter_mut().zip(x).zip(weight) {
            *out = x * factor * weight;
        }
    }))
}

/// `out = (x - mean(x)) / sqrt(variance(x) + eps) * weight + bias`.
pub fn layer_norm(isa: Isa, x: &[f32], [weight, bias]: [&[f32]; 2], eps: f32, out: &mut [f32]) {
    with_simd!(floats isa, s => compiled_for!(s, {
        let mut sums = s.zeros();
        for values in x.chunks(LANES) {
            sums = s.add(sums, load_padded(s, values));
        }
        let mean = s.sum(sums) / x.len() as f32;
        for (out, x) in out.iter_mut().zip(x) {
            *out = x - mean;
        }
        let factor = 1.0 / (sum_of_squares(s, out) / x.len() as f32 + eps).sqrt();
        for ((out, weight), bias) in out.iter_mut().zip(weight).zip(bias) {
            *out = *out * factor * weight + bias;
        }
    }))
}

/// `out = factor * x`.
pub fn scale(isa: Isa, x: &[f32], factor: f32, out: &mut [f32]) {
    with_simd!(floats isa, s => compiled_for!(s, {
        for (out, x) in out.iter_mut().zip(x) {
            *out = factor * x;
        }
    }))
}

/// `out = cap * tanh(x / cap)`. An infinite value becomes NaN, so that the cap hides no overflow.
pub fn soft_cap(isa: Isa, x: &[f32], cap: f32, out: &mut [f32]) {
    out.copy_from_slice(x);
    with_simd!(floats isa, s => compiled_for!(s, map_vectors!(s, out, x => {
        // `tanh(u)` is `2 * sigmoid(2u) - 1`.
        let raised = times_sigmoid(s, s.splat(2.0 * cap), s.mul(x, s.splat(2.0 / cap)));
        s.mul_add(x, s.zeros(), s.sub(raised, s.splat(cap)))
    })))
}

/// `sum += scale * x`.
pub fn add_scaled(isa: Isa, sum: &mut [f32], x: &[f32], scale: f32) {
    with_simd!(floats isa, s => compiled_for!(s, {
        for (sum, x) in sum.iter_mut().zip(x) {
            *sum += scale * x;
        }
    }))
}

/// `out = a + scale * b`.
pub fn scaled_sum(isa: Isa, a: &[f32], b: &[f32], scale: f32, out: &mut [f32]) {
    with_simd!(floats isa, s => compiled_for!(s, {
        for ((out, a), b) in out.iter_mut().zip(a).zip(b) {
            *out = a + scale * b;
        }
    }))
}

/// The sum of some strips, each times its weight, in their order.
pub fn weighted_sum_of_strips<'a>(isa: Isa, parts: impl Iterator<Item = (f32, &'a Strip)>) -> Strip {
    with_simd!(floats isa, s => compiled_for!(s, {
        let mut sums = [s.zeros(); 2];
        for (weight, strip) in parts {
            for (sum, &values) in sums.iter_mut().zip(strip.0.as_chunks().0) {
                *sum = s.add(*sum, s.mul(s.splat(weight), s.floats(values)));
            }
        }
        bytemuck::cast([s.to_array(sums[0]), s.to_array(sums[1])])
    }))
}

/// One vector of `activation(gate, up)`. Its branches are the same for a whole loop.
#[inline(always)]
fn activated<S: Simd>(s: S, activation: Activation, mut gate: S::Floats, mut up: S::Floats) -> S::Floats {
    let Activation { sharpness, cubic, gate_limit, limit, up_scale, up_offset } = activation;
    let is_limited = gate_limit.min(limit) < f32::MAX;
    if is_limited {
        gate = at_most(s, gate, gate_limit);
        up = at_most(s, s.max(s.splat(-limit), up), limit);
    }
    let mut opened = if sharpness == Activation::RELU.sharpness {
        s.max(s.zeros(), gate)
    } else if cubic == 0.0 {
        times_sigmoid(s, gate, s.mul(s.splat(sharpness), gate))
    } else {
        let slope = s.mul_add(s.mul(gate, gate), s.splat(cubic), s.splat(sharpness));
        // GELU nears the subnormal numbers at a gate of only -10.
        flush_tiny(s, times_sigmoid(s, gate, s.mul(slope, gate)))
    };
    if is_limited {
        opened = at_most(s, opened, limit);
    }
    s.mul(opened, s.mul_add(up, s.splat(up_scale), s.splat(up_offset)))
}

/// `gate = activation(gate, up)`.
pub fn apply_gate(isa: Isa, activation: Activation, gate: &mut [Strip], up: &mut [Strip]) {
    with_simd!(floats isa, s => compiled_for!(s, {
        for (gate, up) in gate.iter_mut().zip(up) {
            for (gate, up) in gate.vectors().iter_mut().zip(up.vectors()) {
                *gate = s.to_array(activated(s, activation, s.floats(*gate), s.floats(*up)));
            }
        }
    }))
}

/// `up = activation(up, up)`, for a feed-forward block without a gate.
pub fn activate_in_place(isa: Isa, activation: Activation, up: &mut [Strip]) {
    with_simd!(floats isa, s => compiled_for!(s, {
        for strip in up {
            for up in strip.vectors() {
                *up = s.to_array(activated(s, activation, s.floats(*up), s.floats(*up)));
            }
        }
    }))
}

/// `out = activation(gate, up)`, for rows of any length.
pub fn activate(isa: Isa, activation: Activation, gate: &[f32], up: &[f32], out: &mut [f32]) {
    with_simd!(floats isa, s => compiled_for!(s, {
        for ((out, gate), up) in out.chunks_mut(LANES).zip(gate.chunks(LANES)).zip(up.chunks(LANES)) {
            let results = s.to_array(activated(s, activation, load_padded(s, gate), load_padded(s, up)));
            store_vector(results, out);
        }
    }))
}

/// Up to a vector of values, followed by zeros.
#[inline(always)]
pub(super) fn load_padded<S: Simd>(s: S, values: &[f32]) -> S::Floats {
    if let Some(&whole) = values.first_chunk() {
        return s.floats(whole);
    }
    let mut vector = [0.0; LANES];
    vector[..values.len()].copy_from_slice(values);
    s.floats(vector)
}

/// Loads the `index`-th vector of `values`, with zeros past their end.
#[inline(always)]
pub(super) fn vector_of<S: Simd>(s: S, values: &[f32], index: usize) -> S::Floats {
    load_padded(s, &values[index * LANES..])
}

/// Writes as much of a vector as `out` has room for.
#[inline(always)]
pub(super) fn store_vector(vector: [f32; LANES], out: &mut [f32]) {
    match out.first_chunk_mut() {
        Some(whole) => *whole = vector,
        None => out.copy_from_slice(&vector[..out.len()]),
    }
}

/// Fills an equal run of `out` with each gate.
fn spread(gates: &[f32], out: &mut [f32]) {
    if gates.len() == out.len() {
        out.copy_from_slice(gates);
    } else {
        for (run, &gate) in out.chunks_mut(out.len() / gates.len()).zip(gates) {
            run.fill(gate);
        }
    }
}

/// `out = x * sigmoid(gates)`, where each gate covers an equal run of values.
pub fn apply_sigmoid_gates(isa: Isa, x: &[f32], gates: &[f32], out: &mut [f32]) {
    spread(gates, out);
    with_simd!(floats isa, s => compiled_for!(s, {
        map_vectors!(s, out, gate => sigmoid(s, gate));
        for (out, x) in out.iter_mut().zip(x) {
            *out *= x;
        }
    }))
}

/// `out = x * ln(1 + exp(gates))`, where each gate covers an equal run of values.
pub fn apply_softplus_gates(isa: Isa, x: &[f32], gates: &[f32], out: &mut [f32]) {
    spread(gates, out);
    with_simd!(floats isa, s => compiled_for!(s, {
        map_vectors!(s, out, gate => softplus(s, gate));
        for (out, x) in out.iter_mut().zip(x) {
            *out *= x;
        }
    }))
}

/// Rotates the start of one head by the angles from [`Rope::angles`](crate::Rope::angles).
pub fn rotate(isa: Isa, head: &mut [f32], pairing: Pairing, angles: &[f32]) {
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    let turn = |a: &mut f32, b: &mut f32, cos: f32, sin: f32| (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
    with_simd!(floats isa, s => compiled_for!(s, match pairing {
        Pairing::Halves => {
            let (low, high) = head.split_at_mut(cosines.len());
            for (((a, b), &cos), &sin) in low.iter_mut().zip(high).zip(cosines).zip(sines) {
                turn(a, b, cos, sin);
            }
        }
        Pairing::Neighbours => {
            for (([a, b], &cos), &sin) in head.as_chunks_mut().0.iter_mut().zip(cosines).zip(sines) {
                turn(a, b, cos, sin);
            }
        }
    }))
}
