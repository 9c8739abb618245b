//! The SIMD primitives on AVX-512 with VNNI, and its extensions. A vector is one register.

use std::{arch::x86_64::*, mem::transmute};

use super::{
    EntryPoints, GROUP_ORDER, LANES, Line, Permutes, Simd,
    avx2::{collect_eight, gather_words, load_pair, sum_eight},
    primitives,
};

/// Proof that the processor has AVX-512 with VNNI, and one `EXTENSION`: [`BASE`], [`BF16`] or [`VBMI`].
#[derive(Clone, Copy)]
pub(crate) struct Avx512<const EXTENSION: u8>(());

pub(crate) const BASE: u8 = 0;
pub(crate) const BF16: u8 = 1;
pub(crate) const VBMI: u8 = 2;

impl<const EXTENSION: u8> Avx512<EXTENSION> {
    pub fn detect() -> Option<Self> {
        let has_base = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni")
            && is_x86_feature_detected!("bmi2");
        let has_extension = match EXTENSION {
            BF16 => is_x86_feature_detected!("avx512bf16"),
            VBMI => is_x86_feature_detected!("avx512vbmi"),
            _ => true,
        };
        (has_base && has_extension).then_some(Avx512(()))
    }
}

impl<const EXTENSION: u8> Simd for Avx512<EXTENSION> {
    type Floats = __m512;
    type Bytes = __m512i;

    const MANY_REGISTERS: bool = true;
    const SIGNED_BIAS: f32 = 128.0;
    // Measured on Zen 5, where Zen 3's distance reads a tenth slower.
    const PREFETCH_BYTES: usize = 6144;

    #[inline(always)]
    fn enter<E: EntryPoints, R>(self, kernel: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves that the processor has the instructions.
        unsafe {
            match EXTENSION {
                BF16 => E::avx512_bf16(kernel),
                VBMI => E::avx512_vbmi(kernel),
                _ => E::avx512(kernel),
            }
        }
    }

    #[inline(always)]
    fn dots_per_partial(_: u8) -> usize {
        usize::MAX
    }

    #[inline(always)]
    fn transpose(self, from: &[Line], stride: usize, to: &mut [Line], places: [usize; LANES]) {
        // Interleaving row `i` with row `i + 8`, four times over, is a transposition.
        let low = self.as_bytes(self.floats(bytemuck::cast([0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23])));
        let mut rows = [self.zeros(); LANES];
        for (index, row) in rows.iter_mut().enumerate() {
            *row = self.floats(from[index * stride].0);
        }
        for _ in 0..4 {
            let before = rows;
            for index in 0..LANES / 2 {
                // SAFETY: `self` proves that the processor has the instructions.
                unsafe {
                    let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
                    rows[2 * index] = _mm512_permutex2var_ps(before[index], low, before[index + 8]);
                    rows[2 * index + 1] = _mm512_permutex2var_ps(before[index], high, before[index + 8]);
                }
            }
        }
        for index in 0..LANES {
            to[places[index]].0 = self.to_array(rows[index]);
        }
    }

    primitives! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn floats(values: [f32; LANES]) -> __m512 { transmute(values) }
        fn to_array(x: __m512) -> [f32; LANES] { transmute(x) }
        fn widen_f16(bits: [u16; LANES]) -> __m512 { _mm512_cvtph_ps(transmute(bits)) }
        fn widen_gathered_f16(bits: [[u16; 8]; 2]) -> __m512 {
            _mm512_cvtph_ps(_mm256_set_m128i(gather_words(bits[1]), gather_words(bits[0])))
        }
        fn widen_bf16(bits: [u16; LANES]) -> __m512 {
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(transmute(bits))))
        }
        fn widen_bytes(values: [i8; LANES]) -> __m512i { _mm512_cvtepi8_epi32(transmute(values)) }
        fn narrow_f16(x: __m512) -> [u16; LANES] { transmute(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(x)) }
        fn narrow_i8(x: __m512) -> [i8; LANES] { transmute(_mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(x))) }

        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn bits_to_exponent(x: __m512) -> __m512 { _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(x))) }
        fn sum(x: __m512) -> f32 { _mm512_reduce_add_ps(x) }
        fn largest(x: __m512) -> f32 { _mm512_reduce_max_ps(x) }
        fn sum_each(lines: &[Line; LANES]) -> __m512 {
            let halves = lines.as_chunks().0;
            _mm512_insertf32x8::<1>(_mm512_castps256_ps512(sum_eight(&halves[0])), sum_eight(&halves[1]))
        }
        fn add_upper_half(a: __m512, b: __m512, factor: f32) -> __m512 {
            _mm512_mask3_fmadd_ps(b, _mm512_set1_ps(factor), a, 0xFF00)
        }

        fn quarters(quarters: [&[u8; 16]; 4]) -> __m512i {
            let low = load_pair(quarters[0], quarters[1]);
            let high = load_pair(quarters[2], quarters[3]);
            _mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high)
        }
        fn collect(word: impl Fn(usize) -> u32) -> __m512i {
            _mm512_inserti64x4::<1>(_mm512_castsi256_si512(collect_eight(&word, 0)), collect_eight(&word, 8))
        }
        fn splat_quad(quad: u32) -> __m512i { _mm512_set1_epi32(quad as i32) }
        fn as_floats(x: __m512i) -> __m512 { _mm512_castsi512_ps(x) }
        fn as_bytes(x: __m512) -> __m512i { _mm512_castps_si512(x) }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn xor(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        fn field(x: __m512i, from: [i32; 4], to: i32, width: i32) -> __m512i {
            let counts = transmute([[from[0] - to; 4], [from[1] - to; 4], [from[2] - to; 4], [from[3] - to; 4]]);
            _mm512_and_si512(_mm512_rorv_epi32(x, counts), _mm512_set1_epi8((((1 << width) - 1) << to) as i8))
        }
        fn expand_bits(bits: [u16; 4], value: u8) -> __m512i { _mm512_maskz_set1_epi8(transmute(bits), value as i8) }
        fn own_bits(x: __m512i, value: u8) -> __m512i {
            _mm512_maskz_set1_epi8(_mm512_test_epi8_mask(x, transmute([[1u8, 2, 4, 8, 16, 32, 64, 128]; 8])), value as i8)
        }
        fn interleave(width: usize, a: __m512i, b: __m512i) -> [__m512i; 2] {
            match width {
                1 => [_mm512_unpacklo_epi8(a, b), _mm512_unpackhi_epi8(a, b)],
                2 => [_mm512_unpacklo_epi16(a, b), _mm512_unpackhi_epi16(a, b)],
                4 => [_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b)],
                _ => [_mm512_unpacklo_epi64(a, b), _mm512_unpackhi_epi64(a, b)],
            }
        }
        fn lookup(table: __m512i, indices: __m512i) -> __m512i { _mm512_shuffle_epi8(table, indices) }

        fn dot(_max_code: u8, partial: __m512i, codes: __m512i, activations: __m512i) -> __m512i {
            _mm512_dpbusd_epi32(partial, codes, activations)
        }
        fn add_partial(_max_code: u8, sums: __m512i, partial: __m512i) -> __m512i { _mm512_add_epi32(sums, partial) }
        fn add_groups(_max_code: u8, _dots: usize, runs: [__m512i; 2], scales: __m512, total: __m512) -> __m512 {
            let mut total = total;
            for (run, [a, b, c, d]) in runs.into_iter().zip(GROUP_ORDER) {
                let lanes = transmute([[a as i32; 4], [b as i32; 4], [c as i32; 4], [d as i32; 4]]);
                total = _mm512_fmadd_ps(_mm512_cvtepi32_ps(run), _mm512_permutexvar_ps(lanes, scales), total);
            }
            total
        }
        fn combine_bytes(bytes: __m512i, factors: __m512i) -> __m512i { _mm512_maddubs_epi16(bytes, factors) }
        fn integers_to_floats(sums: __m512i) -> __m512 { _mm512_cvtepi32_ps(sums) }
        fn narrow_bf16(a: __m512, b: __m512) -> __m512 {
            assert!(EXTENSION == BF16, "this processor was not checked for BF16");
            transmute(_mm512_cvtne2ps_pbh(b, a))
        }
        fn dot_bf16(a: __m512, b: __m512, sums: __m512) -> __m512 {
            assert!(EXTENSION == BF16, "this processor was not checked for BF16");
            _mm512_dpbf16_ps(sums, transmute(a), transmute(b))
        }
    }
}

#[inline]
#[target_feature(enable = "avx512f")]
fn pinned(mut x: __m512) -> __m512 {
    // SAFETY: the template is only a comment.
    unsafe { std::arch::asm!("/* {} */", inout(zmm_reg) x, options(nomem, nostack, preserves_flags)) };
    x
}

#[inline]
#[target_feature(enable = "avx512f")]
fn opaque(mut x: __m512i) -> __m512i {
    // SAFETY: the template is only a comment.
    unsafe { std::arch::asm!("/* {} */", inout(zmm_reg) x, options(pure, nomem, nostack, preserves_flags)) };
    x
}

impl Permutes for Avx512<VBMI> {
    #[inline(always)]
    fn load_start(self, bytes: &[u8]) -> __m512i {
        let mask = if bytes.len() < 64 { (1 << bytes.len()) - 1 } else { u64::MAX };
        // SAFETY: `self` proves that the processor has the instruction, which reads only the bytes that the mask names.
        unsafe { _mm512_maskz_loadu_epi8(mask, bytes.as_ptr().cast()) }
    }

    primitives! {
        fn pinned(x: __m512) -> __m512 { pinned(x) }
        fn opaque(x: __m512i) -> __m512i { opaque(x) }
        fn permute_floats(table: [f32; LANES], indices: __m512i) -> __m512 { _mm512_permutexvar_ps(indices, transmute(table)) }
        fn merge(bits: __m512i, base: __m512i, other: __m512i) -> __m512i { _mm512_ternarylogic_epi32::<0xD8>(base, other, bits) }
        fn permute(table: __m512i, indices: __m512i) -> __m512i { _mm512_permutexvar_epi8(indices, table) }
        fn permute_two(tables: [__m512i; 2], indices: __m512i) -> __m512i {
            _mm512_permutex2var_epi8(tables[0], indices, tables[1])
        }
        fn blend(control: __m512i, bits: __m512i, clear: __m512i, set: __m512i) -> __m512i {
            _mm512_mask_blend_epi8(_mm512_test_epi8_mask(control, bits), clear, set)
        }
        fn deinterleave_quarters(a: __m512i, b: __m512i) -> [__m512i; 2] {
            [_mm512_shuffle_i64x2::<0x88>(a, b), _mm512_shuffle_i64x2::<0xDD>(a, b)]
        }
        fn shift_right(x: __m512i, counts: __m512i) -> __m512i { _mm512_srlv_epi32(x, counts) }
        fn rotate_right(x: __m512i, counts: __m512i) -> __m512i { _mm512_rorv_epi32(x, counts) }
        fn bytes_from_bits(x: __m512i, offsets: __m512i) -> __m512i { _mm512_multishift_epi64_epi8(offsets, x) }
    }
}
