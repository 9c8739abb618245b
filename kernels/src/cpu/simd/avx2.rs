//! The SIMD primitives on AVX2 with FMA and F16C, and optionally VNNI. A vector is two registers.

use std::{arch::x86_64::*, mem::transmute};

use super::{EntryPoints, LANES, Line, SIGNED, Simd, primitives, unroll};

/// Proof that the processor has AVX2, FMA, F16C and BMI2, and `VNNI` if that is set.
#[derive(Clone, Copy)]
pub(crate) struct Avx2<const VNNI: bool>(());

impl<const VNNI: bool> Avx2<VNNI> {
    pub fn detect() -> Option<Self> {
        let base = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && is_x86_feature_detected!("bmi2");
        (base && (!VNNI || is_x86_feature_detected!("avxvnni"))).then_some(Avx2(()))
    }

    /// The same processor, for kernels that gain nothing from VNNI.
    pub fn without_vnni(self) -> Avx2<false> {
        Avx2(())
    }
}

/// Sixteen bytes, then sixteen more.
#[inline]
#[target_feature(enable = "avx2")]
pub(crate) fn load_pair(low: &[u8; 16], high: &[u8; 16]) -> __m256i {
    // SAFETY: each reference covers its load.
    unsafe { _mm256_loadu2_m128i(high.as_ptr().cast(), low.as_ptr().cast()) }
}

/// Eight words in a register. The optimiser takes twice the instructions if it sees that they are halves.
#[inline]
#[target_feature(enable = "avx2")]
pub(crate) fn gather_words(words: [u16; 8]) -> __m128i {
    let mut register: __m128i = bytemuck::cast(words);
    // SAFETY: the template is only a comment.
    unsafe { std::arch::asm!("/* {} */", inout(xmm_reg) register, options(pure, nomem, nostack, preserves_flags)) };
    register
}

/// Gathers eight words by broadcasts and blends, twice as fast as the insertions that the optimiser would choose.
///
/// # Safety
/// The processor must have AVX2.
#[inline(always)]
pub(super) unsafe fn collect_eight(word: &impl Fn(usize) -> u32, first: usize) -> __m256i {
    // SAFETY: the caller vouches for the instructions.
    unsafe {
        let mut words = opaque(_mm256_set1_epi32(word(first) as i32));
        unroll!(for LANE in [1, 2, 3, 4, 5, 6, 7] {
            let next = opaque(_mm256_set1_epi32(word(first + LANE) as i32));
            words = opaque(_mm256_blend_epi32::<{ 1 << LANE }>(words, next));
        });
        words
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn own_bits(x: __m256i, value: u8) -> __m256i {
    let selectors = bytemuck::cast([[1u8, 2, 4, 8, 16, 32, 64, 128]; 4]);
    _mm256_and_si256(_mm256_cmpeq_epi8(_mm256_and_si256(x, selectors), selectors), _mm256_set1_epi8(value as i8))
}

/// Evaluates an expression for each of a vector's two registers.
macro_rules! both {
    ($half:ident => $value:expr) => {
        [
            {
                const $half: usize = 0;
                $value
            },
            {
                const $half: usize = 1;
                $value
            },
        ]
    };
}

/// Folds two registers into one float, halving the width each time.
macro_rules! reduce {
    ($x:expr, $wide:ident, $narrow:ident) => {{
        let eight = $wide($x[0], $x[1]);
        let four = $narrow(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
        let two = $narrow(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32($narrow(two, _mm_movehdup_ps(two)))
    }};
}

/// Hides a value from the optimiser, which might otherwise regroup a chain of sums into a tree that spills.
#[inline]
#[target_feature(enable = "avx2")]
pub(crate) fn opaque(mut sum: __m256i) -> __m256i {
    // SAFETY: the template is only a comment.
    unsafe { std::arch::asm!("/* {} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

/// As [`opaque`], but free to be moved, or shared between uses.
#[inline]
#[target_feature(enable = "avx2")]
fn opaque_pure(mut x: __m256i) -> __m256i {
    // SAFETY: the template is only a comment.
    unsafe { std::arch::asm!("/* {} */", inout(ymm_reg) x, options(pure, nomem, nostack, preserves_flags)) };
    x
}

/// Adds each two 16-bit lanes into one of 32 bits.
#[inline]
#[target_feature(enable = "avx2")]
fn widen_pairs(x: __m256i) -> __m256i {
    _mm256_madd_epi16(x, _mm256_set1_epi16(1))
}

/// The sum of each of eight lines, by rounds of transposing and adding.
#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn sum_eight(lines: &[Line; 8]) -> __m256 {
    let one = |line: usize| {
        let [low, high] = bytemuck::cast(lines[line]);
        _mm256_add_ps(low, high)
    };
    let two = |line: usize| {
        let (a, b) = (one(line), one(line + 1));
        _mm256_add_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b))
    };
    let four = |line: usize| {
        let (a, b) = (two(line), two(line + 2));
        _mm256_add_ps(_mm256_shuffle_ps::<0x44>(a, b), _mm256_shuffle_ps::<0xEE>(a, b))
    };
    let (a, b) = (four(0), four(4));
    _mm256_add_ps(_mm256_blend_ps::<0xF0>(a, b), _mm256_permute2f128_ps::<0x21>(a, b))
}

type Floats = [__m256; 2];
type Bytes = [__m256i; 2];

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    type Floats = Floats;
    type Bytes = Bytes;

    const MANY_REGISTERS: bool = false;
    const SIGNED_BIAS: f32 = if VNNI { 128.0 } else { 0.0 };

    #[inline(always)]
    fn enter<E: EntryPoints, R>(self, kernel: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves that the processor has the instructions.
        unsafe { if VNNI { E::avx2_vnni(kernel) } else { E::avx2(kernel) } }
    }

    /// Without VNNI, partial sums of narrow codes are pairs of 16-bit lanes.
    #[inline(always)]
    fn dots_per_partial(max_code: u8) -> usize {
        if VNNI || max_code == SIGNED { usize::MAX } else { i16::MAX as usize / (2 * 127 * usize::from(max_code)) }
    }

    #[inline(always)]
    fn transpose(self, from: &[Line], stride: usize, to: &mut [Line], places: [usize; LANES]) {
        assert!(from.len() > (LANES - 1) * stride);
        let from = from.as_ptr().cast::<__m128>();
        unroll!(for QUARTER in [0, 1, 2, 3] {
            for half in 0..2 {
                // SAFETY: `self` proves the instructions, and the reads were checked above.
                unsafe {
                    let mut rows = [_mm256_setzero_ps(); 4];
                    for (row, value) in rows.iter_mut().enumerate() {
                        let first = from.add(4 * (8 * half + row) * stride + QUARTER);
                        *value = _mm256_set_m128(*first.add(16 * stride), *first);
                    }
                    let low = [_mm256_unpacklo_ps(rows[0], rows[1]), _mm256_unpacklo_ps(rows[2], rows[3])];
                    let high = [_mm256_unpackhi_ps(rows[0], rows[1]), _mm256_unpackhi_ps(rows[2], rows[3])];
                    let columns = [
                        _mm256_shuffle_ps::<0x44>(low[0], low[1]),
                        _mm256_shuffle_ps::<0xEE>(low[0], low[1]),
                        _mm256_shuffle_ps::<0x44>(high[0], high[1]),
                        _mm256_shuffle_ps::<0xEE>(high[0], high[1]),
                    ];
                    for (column, values) in columns.into_iter().enumerate() {
                        _mm256_store_ps(to[places[4 * QUARTER + column]].0[8 * half..].as_mut_ptr(), values);
                    }
                }
            }
        });
    }

    primitives! {
        fn splat(value: f32) -> Floats { [_mm256_set1_ps(value); 2] }
        fn floats(values: [f32; LANES]) -> Floats { transmute(values) }
        fn to_array(x: Floats) -> [f32; LANES] { transmute(x) }
        fn widen_f16(bits: [u16; LANES]) -> Floats {
            let bits: [__m128i; 2] = transmute(bits);
            both!(H => _mm256_cvtph_ps(bits[H]))
        }
        fn widen_gathered_f16(bits: [[u16; 8]; 2]) -> Floats { both!(H => _mm256_cvtph_ps(gather_words(bits[H]))) }
        fn widen_bf16(bits: [u16; LANES]) -> Floats {
            let bits: [__m128i; 2] = transmute(bits);
            both!(H => _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(bits[H]))))
        }
        fn widen_bytes(values: [i8; LANES]) -> Bytes {
            let values: [i64; 2] = transmute(values);
            both!(H => _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(values[H])))
        }
        fn narrow_f16(x: Floats) -> [u16; LANES] {
            transmute(both!(H => _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(x[H])))
        }
        fn narrow_i8(x: Floats) -> [i8; LANES] {
            let words = _mm256_packs_epi32(_mm256_cvtps_epi32(x[0]), _mm256_cvtps_epi32(x[1]));
            let bytes = _mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256::<1>(words));
            transmute(_mm_shuffle_epi32::<0b11_01_10_00>(bytes))
        }

        fn add(a: Floats, b: Floats) -> Floats { both!(H => _mm256_add_ps(a[H], b[H])) }
        fn sub(a: Floats, b: Floats) -> Floats { both!(H => _mm256_sub_ps(a[H], b[H])) }
        fn mul(a: Floats, b: Floats) -> Floats { both!(H => _mm256_mul_ps(a[H], b[H])) }
        fn div(a: Floats, b: Floats) -> Floats { both!(H => _mm256_div_ps(a[H], b[H])) }
        fn max(a: Floats, b: Floats) -> Floats { both!(H => _mm256_max_ps(a[H], b[H])) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { both!(H => _mm256_fmadd_ps(a[H], b[H], c[H])) }
        fn bits_to_exponent(x: Floats) -> Floats {
            both!(H => _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(x[H]))))
        }
        fn sum(x: Floats) -> f32 { reduce!(x, _mm256_add_ps, _mm_add_ps) }
        fn largest(x: Floats) -> f32 { reduce!(x, _mm256_max_ps, _mm_max_ps) }
        fn sum_each(lines: &[Line; LANES]) -> Floats { both!(H => sum_eight(&lines.as_chunks().0[H])) }
        fn add_upper_half(a: Floats, b: Floats, factor: f32) -> Floats {
            [a[0], _mm256_fmadd_ps(b[1], _mm256_set1_ps(factor), a[1])]
        }

        fn quarters(quarters: [&[u8; 16]; 4]) -> Bytes { both!(H => load_pair(quarters[2 * H], quarters[2 * H + 1])) }
        fn collect(word: impl Fn(usize) -> u32) -> Bytes { both!(H => collect_eight(&word, 8 * H)) }
        fn twice(words: [u32; 8]) -> Bytes { [opaque_pure(transmute(words)); 2] }
        fn add_integers(a: Bytes, b: Bytes) -> Bytes { both!(H => opaque(_mm256_add_epi32(a[H], b[H]))) }
        fn splat_quad(quad: u32) -> Bytes { [_mm256_set1_epi32(quad as i32); 2] }
        fn as_floats(x: Bytes) -> Floats { transmute(x) }
        fn as_bytes(x: Floats) -> Bytes { transmute(x) }
        fn and(a: Bytes, b: Bytes) -> Bytes { both!(H => _mm256_and_si256(a[H], b[H])) }
        fn or(a: Bytes, b: Bytes) -> Bytes { both!(H => _mm256_or_si256(a[H], b[H])) }
        fn xor(a: Bytes, b: Bytes) -> Bytes { both!(H => _mm256_xor_si256(a[H], b[H])) }
        fn field(x: Bytes, from: [i32; 4], to: i32, width: i32) -> Bytes {
            both!(H => {
                // Where the two quarters move the same way, one of the shifts is by zero and costs nothing.
                let [low, high] = [from[2 * H] - to, from[2 * H + 1] - to];
                let lowered = _mm256_srlv_epi32(x[H], transmute([[low.max(0); 4], [high.max(0); 4]]));
                let moved = _mm256_sllv_epi32(lowered, transmute([[(-low).max(0); 4], [(-high).max(0); 4]]));
                _mm256_and_si256(moved, _mm256_set1_epi8((((1 << width) - 1) << to) as i8))
            })
        }
        fn expand_bits(bits: [u16; 4], value: u8) -> Bytes {
            let bits: [u32; 2] = transmute(bits);
            let sources = transmute([[0u8; 8], [1; 8], [2; 8], [3; 8]]);
            both!(H => own_bits(_mm256_shuffle_epi8(_mm256_set1_epi32(bits[H] as i32), sources), value))
        }
        fn own_bits(x: Bytes, value: u8) -> Bytes { both!(H => own_bits(x[H], value)) }
        fn interleave(width: usize, a: Bytes, b: Bytes) -> [Bytes; 2] {
            match width {
                1 => [both!(H => _mm256_unpacklo_epi8(a[H], b[H])), both!(H => _mm256_unpackhi_epi8(a[H], b[H]))],
                2 => [both!(H => _mm256_unpacklo_epi16(a[H], b[H])), both!(H => _mm256_unpackhi_epi16(a[H], b[H]))],
                4 => [both!(H => _mm256_unpacklo_epi32(a[H], b[H])), both!(H => _mm256_unpackhi_epi32(a[H], b[H]))],
                _ => [both!(H => _mm256_unpacklo_epi64(a[H], b[H])), both!(H => _mm256_unpackhi_epi64(a[H], b[H]))],
            }
        }
        fn lookup(table: Bytes, indices: Bytes) -> Bytes {
            both!(H => _mm256_shuffle_epi8(table[H], indices[H]))
        }

        fn dot(max_code: u8, partial: Bytes, codes: Bytes, activations: Bytes) -> Bytes {
            if !VNNI && max_code != SIGNED {
                // Two multiplications in a row spread over the ports better than one after each addition.
                let products = both!(H => opaque(_mm256_maddubs_epi16(codes[H], activations[H])));
                return both!(H => opaque(_mm256_add_epi16(partial[H], products[H])));
            }
            both!(H => if VNNI {
                _mm256_dpbusd_avx_epi32(partial[H], codes[H], activations[H])
            } else {
                // Two full bytes times two would overflow 16 bits, so the sign moves to the activation.
                let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(codes[H]), _mm256_sign_epi8(activations[H], codes[H]));
                opaque(_mm256_add_epi32(partial[H], widen_pairs(pairs)))
            })
        }
        fn add_partial(max_code: u8, sums: Bytes, partial: Bytes) -> Bytes {
            let wide = VNNI || max_code == SIGNED;
            both!(H => _mm256_add_epi32(sums[H], if wide { partial[H] } else { widen_pairs(partial[H]) }))
        }
        fn add_groups(max_code: u8, dots: usize, runs: [Bytes; 2], scales: Floats, total: Floats) -> Floats {
            // Two rounds of transposing and adding leave each group in one lane. Each stays in 16 bits if it can.
            let narrow = !VNNI && max_code != SIGNED;
            let room = Self::dots_per_partial(max_code) / dots;
            let pairs = both!(R => {
                let low = _mm256_unpacklo_epi32(runs[R][0], runs[R][1]);
                let high = _mm256_unpackhi_epi32(runs[R][0], runs[R][1]);
                match (narrow, room) {
                    (false, _) => _mm256_add_epi32(low, high),
                    (true, 4..) => _mm256_add_epi16(low, high),
                    (true, 2..) => widen_pairs(_mm256_add_epi16(low, high)),
                    (true, _) => _mm256_add_epi32(widen_pairs(low), widen_pairs(high)),
                }
            });
            let low = _mm256_unpacklo_epi64(pairs[0], pairs[1]);
            let high = _mm256_unpackhi_epi64(pairs[0], pairs[1]);
            let sums = if narrow && room >= 4 { widen_pairs(_mm256_add_epi16(low, high)) } else { _mm256_add_epi32(low, high) };
            [_mm256_fmadd_ps(_mm256_cvtepi32_ps(sums), scales[0], total[0]), total[1]]
        }
        fn combine_bytes(bytes: Bytes, factors: Bytes) -> Bytes { both!(H => _mm256_maddubs_epi16(bytes[H], factors[H])) }
        fn integers_to_floats(sums: Bytes) -> Floats { both!(H => _mm256_cvtepi32_ps(sums[H])) }
    }
}
