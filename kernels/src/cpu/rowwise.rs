//! The operations that work on one row at a time.

use super::{
    Isa, Strip,
    isa::{compiled_for, with_simd},
    simd::{LANES, Simd},
};
use crate::{Choice, Pairing, Routing};

/// `out = x / sqrt(mean(x²) + eps) * weight`.
pub fn rms_norm(isa: Isa, x: &[f32], weight: &[f32], eps: f32, out: &mut [f32]) {
    with_simd!(floats isa, s => compiled_for!(s, {
        let (vectors, rest) = x.as_chunks::<LANES>();
        let mut squares = s.zeros();
        for &vector in vectors {
            squares = s.mul_add(s.floats(vector), s.floats(vector), squares);
        }
        let total = s.sum(squares) + rest.iter().map(|value| value * value).sum::<f32>();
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

/// `gate = silu(gate) * up`.
pub fn apply_gate(isa: Isa, gate: &mut [Strip], up: &mut [Strip]) {
    with_simd!(floats isa, s => compiled_for!(s, {
        for (gate, up) in gate.iter_mut().zip(up) {
            for (gate, up) in gate.vectors().iter_mut().zip(up.vectors()) {
                let x = s.floats(*gate);
                let decay = s.exp(s.sub(s.zeros(), s.max(s.splat(-88.0), x)));
                *gate = s.to_array(s.mul(s.div(x, s.add(s.splat(1.0), decay)), s.floats(*up)));
            }
        }
    }))
}

/// Rotates one head by the angles from [`Rope::angles`](crate::Rope::angles).
pub fn rotate(isa: Isa, head: &mut [f32], pairing: Pairing, angles: &[f32]) {
    let (cosines, sines) = angles.split_at(head.len() / 2);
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

/// Chooses `routing.used` experts from the router's `logits`.
pub fn route(routing: Routing, logits: &[f32], choices: &mut [Choice]) {
    // An insertion sort of the best so far, with each logit in the place of its weight.
    for (expert, &logit) in logits.iter().enumerate() {
        let mut place = expert.min(choices.len());
        while place > 0 && logit > choices[place - 1].weight {
            if place < choices.len() {
                choices[place] = choices[place - 1];
            }
            place -= 1;
        }
        if let Some(choice) = choices.get_mut(place) {
            *choice = Choice { expert: expert as u32, weight: logit };
        }
    }
    let largest = choices[0].weight;
    choices.iter_mut().for_each(|choice| choice.weight = (choice.weight - largest).exp());
    let total: f32 = if routing.normalize {
        choices.iter().map(|choice| choice.weight).sum()
    } else {
        logits.iter().map(|logit| (logit - largest).exp()).sum()
    };
    choices.iter_mut().for_each(|choice| choice.weight /= total);
}
