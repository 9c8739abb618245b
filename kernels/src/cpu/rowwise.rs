//! The operations that work on one row at a time.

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

/// Rounds factors below 1e-27 to zero. They would make subnormal products, which some processors take very long over.
#[inline(always)]
pub(super) fn flushed<S: Simd>(s: S, factors: S::Floats) -> S::Floats {
    s.sub(s.add(factors, s.splat(1e-20)), s.splat(1e-20))
}

/// NaN stays NaN.
#[inline(always)]
fn at_most<S: Simd>(s: S, x: S::Floats, limit: f32) -> S::Floats {
    s.sub(s.zeros(), s.max(s.splat(-limit), s.sub(s.zeros(), x)))
}

/// `out = x / sqrt(mean(x²) + eps) * weight`.
pub fn rms_norm(isa: Isa, x: &[f32], weight: &[f32], eps: f32, out: &mut [f32]) {
    with_simd!(floats isa, s => compiled_for!(s, {
        let total = sum_of_squares(s, x);
        let factor = 1.0 / (total / x.len() as f32 + eps).sqrt();
        for ((out, x), weight) in out.iter_mut().zip(x).zip(weight) {
            *out = x * factor * weight;
        }
    }))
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
pub fn mix<'a>(isa: Isa, parts: impl Iterator<Item = (f32, &'a Strip)>) -> Strip {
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

/// `gate = activation(gate, up)`.
pub fn apply_gate(isa: Isa, activation: Activation, gate: &mut [Strip], up: &mut [Strip]) {
    let Activation { sharpness, gate_limit, limit, up_offset } = activation;
    let is_limited = gate_limit.min(limit) < f32::MAX;
    with_simd!(floats isa, s => compiled_for!(s, {
        let (sharpness, up_offset) = (s.splat(sharpness), s.splat(up_offset));
        for (gate, up) in gate.iter_mut().zip(up) {
            for (gate, up) in gate.vectors().iter_mut().zip(up.vectors()) {
                let (mut x, mut up) = (s.floats(*gate), s.floats(*up));
                if is_limited {
                    (x, up) = (at_most(s, x, gate_limit), at_most(s, s.max(s.splat(-limit), up), limit));
                }
                let mut opened = times_sigmoid(s, x, s.mul(sharpness, x));
                if is_limited {
                    opened = at_most(s, opened, limit);
                }
                *gate = s.to_array(s.mul(opened, s.add(up, up_offset)));
            }
        }
    }))
}

/// `out = x * sigmoid(gates)`, where each gate covers an equal run of values.
pub fn apply_sigmoid_gates(isa: Isa, x: &[f32], gates: &[f32], out: &mut [f32]) {
    if gates.len() == out.len() {
        out.copy_from_slice(gates);
    } else {
        out.chunks_mut(x.len() / gates.len()).zip(gates).for_each(|(run, &gate)| run.fill(gate));
    }
    with_simd!(floats isa, s => compiled_for!(s, {
        map_vectors!(s, out, gate => sigmoid(s, gate));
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
