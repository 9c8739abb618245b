//! Loops that only read or only multiply. Timing them gives the roofline that the kernel benchmark compares with.

use std::hint::black_box;

use super::{
    Isa,
    isa::{compiled_for, with_bf16, with_simd},
    matmul::gemv::prefetch_after,
    simd::{LANES, LINE_BYTES, Simd},
    unpack::line_at,
};
use crate::{Format, Phase};

/// Reads `bytes` once, as two runs.
pub fn read_all(isa: Isa, bytes: &[u8]) {
    let (first, second) = bytes.split_at(bytes.len() / 2);
    with_simd!(floats isa, s => compiled_for!(s, {
        let mut all = s.splat_quad(0);
        for (first, second) in first.chunks_exact(LINE_BYTES).zip(second.chunks_exact(LINE_BYTES)) {
            for line in [first, second] {
                prefetch_after(s, line.as_ptr(), line.len());
                all = s.or(all, line_at(s, line));
            }
        }
        black_box(all);
    }))
}

/// Does about `count` multiply-adds in registers, of the type that weights of `format` take. Returns how many it did.
pub fn multiply_in_registers(isa: Isa, format: Format, phase: Phase, count: usize) -> usize {
    if format.is_integer() {
        return with_simd!(integers isa, s => compiled_for!(s, {
            repeat(s, count, 4 * LANES, #[inline(always)] |x, sum| {
                s.as_floats(s.dot(15, s.as_bytes(sum), s.as_bytes(x), s.as_bytes(sum)))
            })
        }));
    }
    let in_floats = || {
        with_simd!(floats isa, s => compiled_for!(s, {
            repeat(s, count, LANES, #[inline(always)] |x, sum| s.mul_add(x, x, sum))
        }))
    };
    if (format, phase) != (Format::BF16, Phase::Prefill) {
        return in_floats();
    }
    with_bf16!(isa, s => compiled_for!(s, {
        repeat(s, count, 2 * LANES, #[inline(always)] |x, sum| s.dot_bf16(x, x, sum))
    }), else in_floats())
}

/// Runs enough independent chains of a `step` to fill the multipliers.
#[inline(always)]
fn repeat<S: Simd>(s: S, count: usize, per_step: usize, step: impl Fn(S::Floats, S::Floats) -> S::Floats) -> usize {
    let chains = if S::MANY_REGISTERS { 16 } else { 6 };
    let (x, mut sums) = black_box((s.splat(1.0), [s.zeros(); 16]));
    let rounds = count / (chains * per_step);
    for _ in 0..rounds {
        for sum in &mut sums[..chains] {
            *sum = step(x, *sum);
        }
    }
    for sum in sums {
        black_box(sum);
    }
    rounds * chains * per_step
}
