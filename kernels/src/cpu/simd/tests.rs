//! Tests each SIMD primitive of each instruction set that this processor has against plain Rust.

use std::array::from_fn;

use bytemuck::cast;
use fastrand::Rng;

use super::{LANES, Line, Permutes, Plain, SIGNED, Simd};
use crate::cpu::{
    Isa,
    isa::{IsaFeatures, compiled_for, with_bf16, with_permutes, with_simd},
};

type Results = Vec<(&'static str, [u32; LANES])>;

/// Applies every primitive to inputs from `seed`. Floats are small multiples of 1/4, so that sums
/// are exact in any order, fused or not.
#[inline(always)]
fn exercise<S: Simd>(s: S, seed: u64) -> Results {
    let mut rng = Rng::with_seed(seed);
    let [a, b, c] = [(); 3].map(|()| s.floats(from_fn(|_| f32::from(rng.i16(-500..500) | 1) / 4.0)));
    let raw: [[u8; 16]; 4] = from_fn(|_| from_fn(|_| rng.u8(..)));
    let finite: [u16; LANES] = from_fn(|_| rng.u16(..) & !0x4000);
    let (bytes, signed) = (s.quarters(raw.each_ref()), from_fn(|_| rng.i8(..)));
    let indices = s.words(cast([(); 64].map(|()| if rng.bool() { 128 } else { rng.u8(..16) })));
    let third = s.div(a, s.splat(3.0));

    let floats = [
        ("widen_f16", s.widen_f16(finite)),
        ("widen_gathered_f16", s.widen_gathered_f16(cast(finite))),
        ("widen_bf16", s.widen_bf16(finite)),
        ("widen_i8", s.widen_i8(signed)),
        ("narrow_f16", s.widen_f16(s.narrow_f16(third))),
        ("narrow_i8", s.widen_i8(s.narrow_i8(s.sub(a, s.splat(0.25))))),
        ("add", s.add(a, b)),
        ("sub", s.sub(a, b)),
        ("mul", s.mul(a, b)),
        ("div", s.div(a, b)),
        ("max", s.max(a, b)),
        ("abs", s.abs(a)),
        ("mul_add", s.mul_add(a, b, c)),
        ("bits_to_exponent", s.bits_to_exponent(third)),
        ("sum", s.splat(s.sum(a))),
        ("largest", s.splat(s.largest(a))),
        ("sum_each", s.sum_each(&from_fn(|_| Line(from_fn(|_| f32::from(rng.i16(..))))))),
        ("add_upper_half", s.add_upper_half(a, b, -8.0)),
    ];
    let integers = [
        ("quarters", bytes),
        ("collect", s.collect(|lane| u32::from(finite[lane]) * 0x1_0001)),
        ("twice", s.twice(cast(finite))),
        ("own_bits", s.own_bits(bytes, 15)),
        ("splat_quad", s.splat_quad(rng.u32(..))),
        ("and", s.and(bytes, s.as_bytes(third))),
        ("combine_bytes", s.combine_bytes(bytes, s.splat_quad(0x2001_0410))),
        ("or", s.or(bytes, s.as_bytes(third))),
        ("xor", s.xor(bytes, s.as_bytes(third))),
        ("field down", s.field(bytes, [0, 4, 0, 4], 0, 4)),
        ("field both ways", s.field(bytes, [0, 6, 2, 4], 4, 2)),
        ("expand_bits", s.expand_bits(from_fn(|_| rng.u16(..)), 16)),
        ("lookup", s.lookup(bytes, indices)),
    ];
    let interleaved = [1, 2, 4, 8].map(|width| s.interleave(width, bytes, indices).map(|bytes| ("interleave", bytes)));
    let integers = integers.into_iter().chain(interleaved.into_iter().flatten());
    let dots = [
        ("groups to 15", scaled_groups(s, 15, 2, &mut rng)),
        ("groups to 31", scaled_groups(s, 31, 2, &mut rng)),
        ("half groups to 63", scaled_groups(s, 63, 1, &mut rng)),
        ("groups to 63", scaled_groups(s, 63, 2, &mut rng)),
        ("dot to 15", longest_dot::<S, 15>(s, &mut rng)),
        ("dot to 31", longest_dot::<S, 31>(s, &mut rng)),
        ("dot to 63", longest_dot::<S, 63>(s, &mut rng)),
        ("signed dot", longest_dot::<S, SIGNED>(s, &mut rng)),
    ];

    let lines: [Line; 2 * LANES] = from_fn(|_| Line(from_fn(|_| rng.f32())));
    let mut transposed = [lines[0]; LANES];
    s.transpose(&lines[1..], 2, &mut transposed, from_fn(|lane| lane * 5 % LANES));

    let vectors = floats.into_iter().chain(dots).chain(integers.map(|(name, bytes)| (name, s.as_floats(bytes))));
    let arrays = vectors.map(|(name, vector)| (name, cast(s.to_array(vector))));
    arrays.chain(transposed.map(|line| ("transpose", cast(line.0)))).collect()
}

/// Eight steps, settled as seldom as the instruction set allows. Every other run takes the extremes.
#[inline(always)]
fn longest_dot<S: Simd, const MAX_CODE: u8>(s: S, rng: &mut Rng) -> S::Floats {
    let (extreme, sign) = (rng.bool(), if rng.bool() { 1 } else { -1 });
    let (mut sums, mut partial, mut bias) = (s.splat_quad(0), s.splat_quad(0), [0.0; LANES]);
    for step in 1..=8usize {
        let largest = if MAX_CODE == SIGNED { 128 } else { MAX_CODE };
        let codes: [u8; 64] = from_fn(|_| if extreme { largest } else { rng.u8(..=MAX_CODE) });
        let activations: [i8; 64] = from_fn(|_| if extreme { 127 * sign } else { rng.i8(-127..=127) });
        let mut codes = s.as_bytes(s.floats(cast(codes)));
        if MAX_CODE == SIGNED {
            codes = s.signed_codes(codes);
            for (index, &activation) in activations.iter().enumerate() {
                bias[index / 4] += S::SIGNED_BIAS * f32::from(activation);
            }
        }
        partial = s.dot(MAX_CODE, partial, codes, s.as_bytes(s.floats(cast(activations))));
        if step == 8 || step.is_multiple_of(S::dots_per_partial(MAX_CODE)) {
            (sums, partial) = (s.add_partial(MAX_CODE, sums, partial), s.splat_quad(0));
        }
    }
    s.sub(s.integers_to_floats(sums), s.floats(bias))
}

/// The sum of all lanes, since instruction sets differ in which lanes they use.
#[inline(always)]
fn scaled_groups<S: Simd>(s: S, max_code: u8, dots: usize, rng: &mut Rng) -> S::Floats {
    let (extreme, mut runs) = (rng.bool(), [s.splat_quad(0); 2]);
    for step in 0..2 * dots {
        let codes: [u8; 64] = from_fn(|_| if extreme { max_code } else { rng.u8(..=max_code) });
        let activations: [i8; 64] = from_fn(|_| if extreme { -127 } else { rng.i8(-127..=127) });
        runs[step % 2] = s.dot(max_code, runs[step % 2], s.words(cast(codes)), s.words(cast(activations)));
    }
    let scales = s.floats(from_fn(|_| f32::from(rng.i8(-7..8))));
    s.splat(s.sum(s.add_groups(max_code, dots, runs, scales, s.splat(1.0))))
}

#[test]
fn primitives_match_their_plain_twins() {
    for isa in Isa::available() {
        for seed in 0..200 {
            let (mut ours, mut plain) =
                (with_simd!(integers isa, s => compiled_for!(s, exercise(s, seed))), exercise(Plain, seed));
            with_bf16!(isa, s => {
                ours.extend(compiled_for!(s, exercise_bf16(s, seed)));
                plain.extend(exercise_bf16(Plain, seed));
            }, else ());
            if matches!(isa.features(), IsaFeatures::Vbmi | IsaFeatures::VbmiAndBf16) {
                ours.extend(with_permutes!(isa, s => compiled_for!(s, exercise_permutes(s, seed))));
                plain.extend(exercise_permutes(Plain, seed));
            }
            for (ours, plain) in ours.into_iter().zip(plain) {
                assert_eq!(ours, plain, "on {isa} with seed {seed}");
            }
        }
    }
}

#[test]
fn exp_matches_the_standard_library() {
    for isa in Isa::available() {
        let exp = |x: [f32; LANES]| with_simd!(floats isa, s => compiled_for!(s, s.to_array(s.exp(s.floats(x)))));
        for start in -87..88 {
            let x: [f32; LANES] = from_fn(|lane| start as f32 + lane as f32 / 16.0);
            for (x, ours) in x.into_iter().zip(exp(x)) {
                assert!((ours / x.exp() - 1.0).abs() < 5e-7, "exp({x}) is {ours} on {isa}");
            }
        }
        assert_eq!(exp([f32::NEG_INFINITY; LANES]), [0.0; LANES]);
    }
}

#[inline(always)]
fn exercise_bf16<S: Simd>(s: S, seed: u64) -> Results {
    let mut rng = Rng::with_seed(seed);
    let [a, b] = [(); 2].map(|()| s.floats(cast([(); 2 * LANES].map(|()| half::bf16::from(rng.i8(..))))));
    let [x, y] = [(); 2].map(|()| s.floats(from_fn(|_| rng.f32() - 0.5)));
    let results = [
        ("dot_bf16", s.dot_bf16(a, b, s.splat(3.0))),
        ("narrow_bf16", s.narrow_bf16(x, y)),
        ("pair_bf16", s.pair_bf16(x, y)),
    ];
    results.map(|(name, vector)| (name, cast(s.to_array(vector)))).into()
}

#[inline(always)]
fn exercise_permutes<S: Permutes>(s: S, seed: u64) -> Results {
    let mut rng = Rng::with_seed(seed);
    let [a, b, c, d] = [(); 4].map(|()| s.words(from_fn(|_| rng.u32(..))));
    let (counts, bytes) = (s.words(from_fn(|_| rng.u32(..32))), [(); 80].map(|()| rng.u8(..)));
    let [even, odd] = s.deinterleave_quarters(a, b);
    let results = [
        ("load_start", s.load_start(&bytes[..rng.usize(..=80)])),
        ("permute", s.permute(a, b)),
        ("permute_two", s.permute_two([a, b], c)),
        ("permute_floats", s.as_bytes(s.permute_floats(from_fn(|_| rng.f32()), a))),
        ("merge", s.merge(a, b, c)),
        ("blend", s.blend(s.and(a, c), b, c, d)),
        ("even quarters", even),
        ("odd quarters", odd),
        ("shift_right", s.shift_right(a, counts)),
        ("rotate_right", s.rotate_right(a, b)),
        ("bytes_from_bits", s.bytes_from_bits(a, b)),
    ];
    results.map(|(name, bytes)| (name, cast(s.to_array(s.as_floats(bytes))))).into()
}
