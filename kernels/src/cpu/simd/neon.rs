//! The SIMD primitives on NEON with the dot product extension. A vector is four registers.

use std::{
    arch::{aarch64::*, asm, is_aarch64_feature_detected},
    mem::transmute,
};

use super::{EntryPoints, GROUP_ORDER, LANES, Line, Simd, primitives};

/// Proof that the processor has NEON with dot products.
#[derive(Clone, Copy)]
pub(crate) struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Neon(()))
    }
}

// Stable Rust has no intrinsics for these three instructions.

#[inline]
#[target_feature(enable = "dotprod")]
fn signed_dot(mut sums: uint8x16_t, a: uint8x16_t, b: uint8x16_t) -> uint8x16_t {
    // SAFETY: it touches only its registers.
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack));
    }
    sums
}

#[inline(always)]
fn from_halves(halves: uint16x4_t) -> float32x4_t {
    let floats;
    // SAFETY: it touches only its registers.
    unsafe { asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack)) };
    floats
}

#[inline(always)]
fn to_halves(floats: float32x4_t) -> uint16x4_t {
    let halves;
    // SAFETY: it touches only its registers.
    unsafe { asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) halves, in(vreg) floats, options(pure, nomem, nostack)) };
    halves
}

#[inline]
#[target_feature(enable = "neon")]
fn own_bits(x: uint8x16_t, value: u8) -> uint8x16_t {
    vandq_u8(vtstq_u8(x, vreinterpretq_u8_u64(vdupq_n_u64(0x8040_2010_0804_0201))), vdupq_n_u8(value))
}

/// Evaluates an expression for each of a vector's four registers.
macro_rules! each {
    ($quarter:ident => $value:expr) => {
        each!($quarter => $value, 0 1 2 3)
    };
    ($quarter:ident => $value:expr, $($index:literal)*) => {
        [$({
            const $quarter: usize = $index;
            $value
        }),*]
    };
}

type Floats = [float32x4_t; 4];
type Bytes = [uint8x16_t; 4];

impl Simd for Neon {
    type Floats = Floats;
    type Bytes = Bytes;

    const MANY_REGISTERS: bool = false;
    const SIGNED_BIAS: f32 = 0.0;

    #[inline(always)]
    fn enter<E: EntryPoints, R>(self, kernel: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves that the processor has the instructions.
        unsafe { E::neon(kernel) }
    }

    #[inline(always)]
    fn dots_per_partial(_: u8) -> usize {
        usize::MAX
    }

    primitives! {
        fn transpose(from: &[Line], stride: usize, to: &mut [Line], places: [usize; LANES]) -> () {
            for rows in 0..4 {
                let lines: [Floats; 4] = each!(R => transmute(from[(4 * rows + R) * stride]));
                for quarter in 0..4 {
                    let [a, b, c, d] = each!(R => lines[R][quarter]);
                    let low = [vzip1q_f32(a, c), vzip1q_f32(b, d)];
                    let high = [vzip2q_f32(a, c), vzip2q_f32(b, d)];
                    let columns = [
                        vzip1q_f32(low[0], low[1]),
                        vzip2q_f32(low[0], low[1]),
                        vzip1q_f32(high[0], high[1]),
                        vzip2q_f32(high[0], high[1]),
                    ];
                    for column in 0..4 {
                        to[places[4 * quarter + column]].0.as_chunks_mut::<4>().0[rows] = transmute(columns[column]);
                    }
                }
            }
        }

        fn splat(value: f32) -> Floats { [vdupq_n_f32(value); 4] }
        fn floats(values: [f32; LANES]) -> Floats { transmute(values) }
        fn to_array(x: Floats) -> [f32; LANES] { transmute(x) }
        fn widen_f16(bits: [u16; LANES]) -> Floats {
            let bits: [uint16x4_t; 4] = transmute(bits);
            each!(Q => from_halves(bits[Q]))
        }
        fn widen_gathered_f16(bits: [[u16; 8]; 2]) -> Floats {
            let bits: [uint16x4_t; 4] = transmute(bits);
            each!(Q => from_halves(bits[Q]))
        }
        fn widen_bf16(bits: [u16; LANES]) -> Floats {
            let bits: [uint16x4_t; 4] = transmute(bits);
            each!(Q => vreinterpretq_f32_u32(vshll_n_u16::<16>(bits[Q])))
        }
        fn widen_bytes(values: [i8; LANES]) -> Bytes {
            let values: [int8x8_t; 2] = transmute(values);
            let words: [int16x4_t; 4] = transmute([vmovl_s8(values[0]), vmovl_s8(values[1])]);
            each!(Q => vreinterpretq_u8_s32(vmovl_s16(words[Q])))
        }
        fn narrow_f16(x: Floats) -> [u16; LANES] { transmute(each!(Q => to_halves(x[Q]))) }
        fn narrow_i8(x: Floats) -> [i8; LANES] {
            let words: [int16x8_t; 2] = transmute(each!(Q => vqmovn_s32(vcvtnq_s32_f32(x[Q]))));
            transmute(vqmovn_high_s16(vqmovn_s16(words[0]), words[1]))
        }

        fn add(a: Floats, b: Floats) -> Floats { each!(Q => vaddq_f32(a[Q], b[Q])) }
        fn sub(a: Floats, b: Floats) -> Floats { each!(Q => vsubq_f32(a[Q], b[Q])) }
        fn mul(a: Floats, b: Floats) -> Floats { each!(Q => vmulq_f32(a[Q], b[Q])) }
        fn div(a: Floats, b: Floats) -> Floats { each!(Q => vdivq_f32(a[Q], b[Q])) }
        fn max(a: Floats, b: Floats) -> Floats { each!(Q => vbslq_f32(vcgtq_f32(a[Q], b[Q]), a[Q], b[Q])) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { each!(Q => vfmaq_f32(c[Q], a[Q], b[Q])) }
        fn bits_to_exponent(x: Floats) -> Floats {
            each!(Q => vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(x[Q]))))
        }
        fn sum(x: Floats) -> f32 { vaddvq_f32(vaddq_f32(vaddq_f32(x[0], x[2]), vaddq_f32(x[1], x[3]))) }
        fn largest(x: Floats) -> f32 { vmaxvq_f32(vmaxq_f32(vmaxq_f32(x[0], x[2]), vmaxq_f32(x[1], x[3]))) }
        fn sum_each(lines: &[Line; LANES]) -> Floats {
            let mut sums = [vdupq_n_f32(0.0); 4];
            for (sum, lines) in sums.iter_mut().zip(lines.as_chunks::<4>().0) {
                let [a, b, c, d] = each!(L => {
                    let x: Floats = transmute(lines[L]);
                    vaddq_f32(vaddq_f32(x[0], x[2]), vaddq_f32(x[1], x[3]))
                });
                *sum = vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d));
            }
            sums
        }
        fn add_upper_half(a: Floats, b: Floats, factor: f32) -> Floats {
            [a[0], a[1], vfmaq_n_f32(a[2], b[2], factor), vfmaq_n_f32(a[3], b[3], factor)]
        }

        fn quarters(quarters: [&[u8; 16]; 4]) -> Bytes { each!(Q => vld1q_u8(quarters[Q].as_ptr())) }
        fn splat_quad(quad: u32) -> Bytes { [vreinterpretq_u8_u32(vdupq_n_u32(quad)); 4] }
        fn as_floats(x: Bytes) -> Floats { transmute(x) }
        fn as_bytes(x: Floats) -> Bytes { transmute(x) }
        fn and(a: Bytes, b: Bytes) -> Bytes { each!(Q => vandq_u8(a[Q], b[Q])) }
        fn or(a: Bytes, b: Bytes) -> Bytes { each!(Q => vorrq_u8(a[Q], b[Q])) }
        fn xor(a: Bytes, b: Bytes) -> Bytes { each!(Q => veorq_u8(a[Q], b[Q])) }
        fn field(x: Bytes, from: [i32; 4], to: i32, width: i32) -> Bytes {
            let mask = vdupq_n_u8((((1 << width) - 1) << to) as u8);
            each!(Q => vandq_u8(vshlq_u8(x[Q], vdupq_n_s8((to - from[Q]) as i8)), mask))
        }
        fn expand_bits(bits: [u16; 4], value: u8) -> Bytes {
            let bytes = transmute([bits; 2]);
            each!(Q => own_bits(vqtbl1q_u8(bytes, transmute([[2 * Q as u8; 8], [2 * Q as u8 + 1; 8]])), value))
        }
        fn own_bits(x: Bytes, value: u8) -> Bytes { each!(Q => own_bits(x[Q], value)) }
        fn interleave(width: usize, a: Bytes, b: Bytes) -> [Bytes; 2] {
            macro_rules! zip {
                ($low:ident, $high:ident) => {
                    [each!(Q => transmute($low(transmute(a[Q]), transmute(b[Q])))), each!(Q => transmute($high(transmute(a[Q]), transmute(b[Q]))))]
                };
            }
            match width {
                1 => [each!(Q => vzip1q_u8(a[Q], b[Q])), each!(Q => vzip2q_u8(a[Q], b[Q]))],
                2 => zip!(vzip1q_u16, vzip2q_u16),
                4 => zip!(vzip1q_u32, vzip2q_u32),
                _ => zip!(vzip1q_u64, vzip2q_u64),
            }
        }
        fn lookup(table: Bytes, indices: Bytes) -> Bytes { each!(Q => vqtbl1q_u8(table[Q], indices[Q])) }

        fn dot(_max_code: u8, partial: Bytes, codes: Bytes, activations: Bytes) -> Bytes {
            each!(Q => signed_dot(partial[Q], codes[Q], activations[Q]))
        }
        fn add_partial(_max_code: u8, sums: Bytes, partial: Bytes) -> Bytes {
            each!(Q => vreinterpretq_u8_s32(vaddq_s32(vreinterpretq_s32_u8(sums[Q]), vreinterpretq_s32_u8(partial[Q]))))
        }
        fn add_groups(_max_code: u8, _dots: usize, runs: [Bytes; 2], scales: Floats, total: Floats) -> Floats {
            const { assert!(matches!(GROUP_ORDER, [[0, 4, 1, 5], [2, 6, 3, 7]])) };
            let runs: [[int32x4_t; 4]; 2] = transmute(runs);
            let [low, high] = each!(H => {
                let sums = vpaddq_s32(vpaddq_s32(runs[0][H], runs[0][2 + H]), vpaddq_s32(runs[1][H], runs[1][2 + H]));
                vfmaq_f32(total[H], vcvtq_f32_s32(sums), scales[H])
            }, 0 1);
            [low, high, total[2], total[3]]
        }
        fn combine_bytes(bytes: Bytes, factors: Bytes) -> Bytes {
            each!(Q => {
                let [bytes, factors] = [vreinterpretq_s16_u8(bytes[Q]), vreinterpretq_s16_u8(factors[Q])];
                let low = vmulq_s16(vandq_s16(bytes, vdupq_n_s16(0xFF)), vshrq_n_s16::<8>(vshlq_n_s16::<8>(factors)));
                let high = vreinterpretq_s16_u16(vshrq_n_u16::<8>(vreinterpretq_u16_s16(bytes)));
                vreinterpretq_u8_s16(vmlaq_s16(low, high, vshrq_n_s16::<8>(factors)))
            })
        }
        fn integers_to_floats(sums: Bytes) -> Floats { each!(Q => vcvtq_f32_s32(vreinterpretq_s32_u8(sums[Q]))) }
    }
}
