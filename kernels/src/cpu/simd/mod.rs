//! The portable SIMD primitives that the kernels are written in.
//!
//! Every instruction set presents vectors of 64 bytes, in one, two or four registers. So a loop is
//! written once, and plain Rust runs it at the same shapes as AVX-512.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
mod entry;
#[cfg(target_arch = "aarch64")]
mod neon;
mod permutes;
mod plain;
#[cfg(test)]
mod tests;

#[cfg(target_arch = "aarch64")]
pub(crate) use neon::Neon;
#[cfg(target_arch = "x86_64")]
pub(crate) use {
    avx2::{Avx2, gather_words, load_pair, opaque},
    avx512::Avx512,
};
pub(crate) use {
    entry::{EntryPoints, compiled_for},
    permutes::Permutes,
    plain::Plain,
};

/// Floats in a vector.
pub(crate) const LANES: usize = 16;

/// One vector in memory, on its own cache line.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Line(pub [f32; LANES]);

/// The size of a cache line, and of a vector.
pub(crate) const LINE_BYTES: usize = size_of::<Line>();

/// Which of a span's eight groups lies in each quarter of a vector, for each of its two runs of four groups.
///
/// In this order an AVX2 register holds groups `i` and `i + 4`, which then meet their scales without crossing lanes.
pub(crate) const GROUP_ORDER: [[usize; 4]; 2] = [[0, 4, 1, 5], [2, 6, 3, 7]];

/// Stands for the largest code of a format whose codes are signed bytes.
pub(crate) const SIGNED: u8 = u8::MAX;

/// The vector primitives of an instruction set. Holding a value proves that the processor has it.
///
/// The primitives become single instructions only when inlined into [`Simd::enter`]. So all code
/// between the two is `#[inline(always)]`, and uses loops where iterators would take closures.
pub(crate) trait Simd: Copy {
    /// Sixteen floats.
    type Floats: Copy;
    /// Sixty-four bytes, or sixteen 32-bit integers.
    type Bytes: Copy;

    /// Whether 32 vectors fit in registers, not 8.
    const MANY_REGISTERS: bool;
    /// What [`Simd::signed_codes`] adds to each code.
    const SIGNED_BIAS: f32;
    /// How far ahead a stream of weights is fetched. The processor's own prefetcher stops at every page.
    const PREFETCH_BYTES: usize = 2048;

    /// Runs `kernel` in the one of `E`'s functions that is compiled for this instruction set.
    fn enter<E: EntryPoints, R>(self, kernel: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Floats;
    fn floats(self, values: [f32; LANES]) -> Self::Floats;
    fn to_array(self, x: Self::Floats) -> [f32; LANES];
    fn widen_f16(self, bits: [u16; LANES]) -> Self::Floats;
    /// As [`Simd::widen_f16`], for values that were gathered one by one.
    fn widen_gathered_f16(self, bits: [[u16; 8]; 2]) -> Self::Floats;
    fn widen_bf16(self, bits: [u16; LANES]) -> Self::Floats;
    /// Each as a 32-bit integer.
    fn widen_bytes(self, values: [i8; LANES]) -> Self::Bytes;
    /// Rounds to the nearest, and ties to even.
    fn narrow_f16(self, x: Self::Floats) -> [u16; LANES];
    /// Rounds to the nearest, and ties to even. The values must fit.
    fn narrow_i8(self, x: Self::Floats) -> [i8; LANES];

    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `b` where either is NaN.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// Moves each lane's lowest nine bits into its sign and exponent, and clears the rest.
    fn bits_to_exponent(self, x: Self::Floats) -> Self::Floats;
    fn sum(self, x: Self::Floats) -> f32;
    fn largest(self, x: Self::Floats) -> f32;
    /// The sum of each line.
    fn sum_each(self, lines: &[Line; LANES]) -> Self::Floats;
    /// `a`, with `factor` times the last eight lanes of `b` added to its own.
    fn add_upper_half(self, a: Self::Floats, b: Self::Floats, factor: f32) -> Self::Floats;
    /// Turns sixteen lines, `stride` lines apart, into the sixteen lines of their transpose, at `places`.
    fn transpose(self, from: &[Line], stride: usize, to: &mut [Line], places: [usize; LANES]);

    /// Joins four runs of sixteen bytes. The optimiser would take them apart if they were passed by value.
    fn quarters(self, quarters: [&[u8; 16]; 4]) -> Self::Bytes;
    /// Fills every lane with the same four bytes, which the kernels call a quad.
    fn splat_quad(self, quad: u32) -> Self::Bytes;
    fn as_floats(self, x: Self::Bytes) -> Self::Floats;
    fn as_bytes(self, x: Self::Floats) -> Self::Bytes;
    fn and(self, a: Self::Bytes, b: Self::Bytes) -> Self::Bytes;
    fn or(self, a: Self::Bytes, b: Self::Bytes) -> Self::Bytes;
    fn xor(self, a: Self::Bytes, b: Self::Bytes) -> Self::Bytes;
    /// Moves `width` bits of each byte from bit `from[quarter]` to bit `to`, and clears the rest.
    fn field(self, x: Self::Bytes, from: [i32; 4], to: i32, width: i32) -> Self::Bytes;
    /// `value` in each byte whose bit is set, and zero elsewhere.
    fn expand_bits(self, bits: [u16; 4], value: u8) -> Self::Bytes;
    /// `value` in byte `i` if it has bit `i % 8`, and zero otherwise.
    fn own_bits(self, x: Self::Bytes, value: u8) -> Self::Bytes;
    /// Within each quarter, alternates pieces of `width` bytes: those of its lower halves, and then of its upper.
    fn interleave(self, width: usize, a: Self::Bytes, b: Self::Bytes) -> [Self::Bytes; 2];
    /// Looks up each index in its own quarter of `table`. An index is below 16, or else 128 for zero.
    fn lookup(self, table: Self::Bytes, indices: Self::Bytes) -> Self::Bytes;

    /// How many calls of [`Simd::dot`] one partial sum can take, for codes up to `max_code`.
    fn dots_per_partial(max_code: u8) -> usize;
    /// Adds to each 32-bit lane the products of its four codes and four activations in `-127..=127`.
    fn dot(self, max_code: u8, partial: Self::Bytes, codes: Self::Bytes, activations: Self::Bytes) -> Self::Bytes;
    /// Adds a partial sum to 32-bit `sums`.
    fn add_partial(self, max_code: u8, sums: Self::Bytes, partial: Self::Bytes) -> Self::Bytes;
    /// Adds eight groups' sums, each times its lane of `scales`, somewhere among the lanes of `total`.
    /// Each quarter of the two `runs` is a partial sum of `dots` steps, for the group that `GROUP_ORDER` names.
    fn add_groups(
        self,
        max_code: u8,
        dots: usize,
        runs: [Self::Bytes; 2],
        scales: Self::Floats,
        total: Self::Floats,
    ) -> Self::Floats;
    /// For each two bytes, the sum of their products with their signed `factors`, which must be below 2^15.
    fn combine_bytes(self, bytes: Self::Bytes, factors: Self::Bytes) -> Self::Bytes;
    fn integers_to_floats(self, sums: Self::Bytes) -> Self::Floats;

    /// Signed codes, in the form that [`Simd::dot`] takes.
    #[inline(always)]
    fn signed_codes(self, codes: Self::Bytes) -> Self::Bytes {
        if Self::SIGNED_BIAS == 0.0 { codes } else { self.xor(codes, self.splat_quad(0x8080_8080)) }
    }

    /// Adds 32-bit lanes, wrapping.
    #[inline(always)]
    fn add_integers(self, a: Self::Bytes, b: Self::Bytes) -> Self::Bytes {
        self.add_partial(SIGNED, a, b)
    }

    #[inline(always)]
    fn widen_i8(self, values: [i8; LANES]) -> Self::Floats {
        self.integers_to_floats(self.widen_bytes(values))
    }

    /// Adds to each lane of `sums` the products of the two bf16 values in that lane of `a` and `b`.
    #[inline(always)]
    fn dot_bf16(self, a: Self::Floats, b: Self::Floats, sums: Self::Floats) -> Self::Floats {
        let [a, b]: [[[u16; 2]; LANES]; 2] = bytemuck::cast([self.to_array(a), self.to_array(b)]);
        [1, 0].into_iter().fold(sums, |sums, half| {
            self.mul_add(self.widen_bf16(a.map(|pair| pair[half])), self.widen_bf16(b.map(|pair| pair[half])), sums)
        })
    }

    /// The values of `a` and then those of `b`, rounded to the nearest bf16.
    #[inline(always)]
    fn narrow_bf16(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        let narrow = |x: Self::Floats| self.to_array(x).map(half::bf16::from_f32);
        self.floats(bytemuck::cast([narrow(a), narrow(b)]))
    }

    /// As [`Simd::narrow_bf16`], but each lane keeps its own two values.
    #[inline(always)]
    fn pair_bf16(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        let [a, b]: [[u16; LANES]; 2] = bytemuck::cast(self.to_array(self.narrow_bf16(a, b)));
        let mut pairs = [[0; 2]; LANES];
        for lane in 0..LANES {
            pairs[lane] = [a[lane], b[lane]];
        }
        self.floats(bytemuck::cast(pairs))
    }

    /// Hints that the line at `address` is about to be read. Any address will do.
    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults, and every x86-64 processor has it.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: a prefetch never faults.
        unsafe {
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
        }
        let _ = address;
    }

    #[inline(always)]
    fn words(self, words: [u32; LANES]) -> Self::Bytes {
        self.as_bytes(self.floats(bytemuck::cast(words)))
    }

    /// Eight words, repeated. They are computed once, where the optimiser would compute a few anew for each use.
    #[inline(always)]
    fn twice(self, words: [u32; 8]) -> Self::Bytes {
        self.words(bytemuck::cast([words; 2]))
    }

    /// Sixteen words, each of which `word` loads from anywhere in memory.
    #[inline(always)]
    fn collect(self, word: impl Fn(usize) -> u32) -> Self::Bytes {
        self.words(std::array::from_fn(word))
    }

    #[inline(always)]
    fn zeros(self) -> Self::Floats {
        self.splat(0.0)
    }

    #[inline(always)]
    fn abs(self, x: Self::Floats) -> Self::Floats {
        self.as_floats(self.and(self.as_bytes(x), self.splat_quad(!0 >> 1)))
    }

    /// The nearest integers, with ties to even, for magnitudes below 2^22.
    #[inline(always)]
    fn rounded(self, x: Self::Floats) -> Self::Floats {
        let rounder = self.splat(1.5 * (1 << 23) as f32);
        self.sub(self.add(x, rounder), rounder)
    }

    /// `e^x` for `x` up to 88, to about one part in ten million. Below -88 it is exactly zero.
    #[inline(always)]
    fn exp(self, x: Self::Floats) -> Self::Floats {
        // Adding this leaves the nearest integer, plus the exponent's bias, in the lowest bits.
        const ROUNDER: f32 = 1.5 * (1 << 23) as f32 + 127.0;
        // ln 2, as a part whose multiples are exact, and the rest.
        const LN_2_PARTS: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
        let x = self.max(self.splat(-88.0), x);
        let shifted = self.mul_add(x, self.splat(std::f32::consts::LOG2_E), self.splat(ROUNDER));
        let power = self.sub(shifted, self.splat(ROUNDER));
        let rest = self.mul_add(power, self.splat(-LN_2_PARTS[0]), x);
        let rest = self.mul_add(power, self.splat(-LN_2_PARTS[1]), rest);
        let mut series = self.splat(1.0 / 720.0);
        for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
            series = self.mul_add(series, rest, self.splat(coefficient));
        }
        self.mul(series, self.bits_to_exponent(shifted))
    }
}

/// Defines primitives whose bodies are intrinsics and casts between vectors and arrays.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! primitives {
    ($(fn $name:ident ($($argument:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe, clippy::unused_unit, clippy::missing_transmute_annotations)]
        fn $name(self, $($argument: $type),*) -> $result {
            // SAFETY: `self` proves that the processor has the instructions, and any bits make a vector.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use primitives;

/// Repeats `$body` with each value as a constant, where a loop would be left to the compiler's whim.
///
/// The second form counts up to a constant of at most eight, such as a tile's rows.
macro_rules! unroll {
    (for $name:ident in [$($value:literal),*] $body:block) => {
        $({
            const $name: usize = $value;
            $body
        })*
    };
    (for $name:ident in ..$count:ident $body:block) => {
        const { assert!($count <= 8) };
        $crate::cpu::simd::unroll!(for INDEX in [0, 1, 2, 3, 4, 5, 6, 7] {
            if const { INDEX < $count } {
                let $name = INDEX % $count;
                $body
            }
        });
    };
}
pub(crate) use unroll;

/// Covers `0..$count` with tiles, the largest first. `$body` gets a tile's start and its size as a constant.
macro_rules! for_tiles {
    (($start:ident, $size:ident) in $count:expr, sizes $sizes:tt $(up to ($most:expr))? $body:block) => {{
        let mut $start = 0;
        $crate::cpu::simd::unroll!(for $size in $sizes {
            while $(const { $size <= $most } &&)? $start + $size <= $count {
                $body
                $start += $size;
            }
        });
    }};
}
pub(crate) use for_tiles;
