//! How each format's blocks become vectors. This is all that the kernels know of a format.
//!
//! An integer format is read a span of 256 weights at a time. Each weight is `scale * code + offset`,
//! with one scale and offset for every group of 16 or 32.

use bytemuck::{Pod, cast, pod_read_unaligned};

use super::simd::{LANES, SIGNED, Simd};
use crate::Format;

/// Weights in a span: one block of a K format, or eight of the older ones.
pub(crate) const SPAN: usize = 256;

pub(crate) trait IntegerFormat {
    const FORMAT: Format;
    /// Weights that share a scale and an offset.
    const GROUP: usize;
    /// A bound on the codes: 15, 31, 63 or [`SIGNED`].
    const MAX_CODE: u8;
    const SPAN_BYTES: usize = Self::FORMAT.row_bytes(SPAN);

    /// Eight groups' scales, then their offsets. Groups of 16 have a second `part`.
    fn header<S: Simd>(s: S, span: &[u8], part: usize) -> S::Floats;
    /// The codes of one of the span's four runs of 64 weights.
    fn codes<S: Simd>(s: S, span: &[u8], run: usize) -> S::Bytes;
}

pub(crate) trait FloatFormat {
    const FORMAT: Format;
    const VECTOR_BYTES: usize = Self::FORMAT.row_bytes(LANES);

    /// The first sixteen weights.
    fn values<S: Simd>(s: S, bytes: &[u8]) -> S::Floats;
}

/// Evaluates one of two expressions with `$F` as the type that unpacks `$format`.
macro_rules! with_format {
    ($format:expr, $F:ident => { integer: $integer:expr, float: $float:expr $(,)? }) => {
        $crate::cpu::unpack::with_format!(@match $format, $F,
            [Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS] $integer, [F32 F16 BF16] $float)
    };
    (@match $format:expr, $F:ident, $([$($name:ident)*] $body:expr),*) => {
        match $format {
            $($($crate::Format::$name => {
                type $F = $crate::cpu::unpack::$name;
                $body
            })*)*
        }
    };
}
pub(crate) use with_format;

#[inline(always)]
fn read<T: Pod>(bytes: &[u8], offset: usize) -> T {
    pod_read_unaligned(&bytes[offset..offset + size_of::<T>()])
}

#[inline(always)]
fn at<const BYTES: usize>(bytes: &[u8], offset: usize) -> &[u8; BYTES] {
    bytes[offset..].first_chunk().expect("the bytes lie in the span")
}

macro_rules! float_formats {
    ($($name:ident: $widen:ident;)*) => {$(
        pub(crate) struct $name;

        impl FloatFormat for $name {
            const FORMAT: Format = Format::$name;

            #[inline(always)]
            fn values<S: Simd>(s: S, bytes: &[u8]) -> S::Floats {
                s.$widen(read(bytes, 0))
            }
        }
    )*};
}

float_formats! {
    F32: floats;
    F16: widen_f16;
    BF16: widen_bf16;
}

macro_rules! integer_formats {
    ($($name:ident, groups of $group:literal, codes to $max_code:tt {
        header($s:ident, $span:ident, $part:pat) $header:block
        codes($run:ident) $codes:block
    })*) => {$(
        #[allow(non_camel_case_types)]
        pub(crate) struct $name;

        impl IntegerFormat for $name {
            const FORMAT: Format = Format::$name;
            const GROUP: usize = $group;
            const MAX_CODE: u8 = $max_code;

            #[inline(always)]
            fn header<S: Simd>($s: S, $span: &[u8], $part: usize) -> S::Floats $header

            #[inline(always)]
            fn codes<S: Simd>($s: S, $span: &[u8], $run: usize) -> S::Bytes $codes
        }
    )*};
}

integer_formats! {
    Q8_0, groups of 32, codes to SIGNED {
        header(s, span, _) { centred(s, block_scales(s, span, 34, 0), S::SIGNED_BIAS) }
        codes(run) { s.signed_codes(s.halves(at(span, 68 * run + 2), at(span, 68 * run + 36))) }
    }
    Q4_0, groups of 32, codes to 15 {
        header(s, span, _) { centred(s, block_scales(s, span, 18, 0), 8.0) }
        codes(run) { block_nibbles(s, &span[2..], 18, run) }
    }
    Q4_1, groups of 32, codes to 15 {
        header(s, span, _) { block_scales(s, span, 20, 2) }
        codes(run) { block_nibbles(s, &span[4..], 20, run) }
    }
    Q5_0, groups of 32, codes to 31 {
        header(s, span, _) { centred(s, block_scales(s, span, 22, 0), 16.0) }
        codes(run) { block_five_bits(s, &span[2..], 22, run) }
    }
    Q5_1, groups of 32, codes to 31 {
        header(s, span, _) { block_scales(s, span, 24, 2) }
        codes(run) { block_five_bits(s, &span[4..], 24, run) }
    }
    IQ4_NL, groups of 32, codes to SIGNED {
        header(s, span, _) { centred(s, block_scales(s, span, 18, 0), S::SIGNED_BIAS) }
        codes(run) { s.signed_codes(s.lookup(Format::IQ4_VALUES, block_nibbles(s, &span[2..], 18, run))) }
    }
    IQ4_XS, groups of 32, codes to SIGNED {
        header(s, span, _) {
            let (high, low): (u16, u32) = (read(span, 2), read(span, 4));
            let mut scales = [0i8; 8];
            for (group, scale) in scales.iter_mut().enumerate() {
                *scale = (low >> (4 * group) & 15) as i8 + 16 * (high >> (2 * group) & 3) as i8 - 32;
            }
            centred(s, sub_scales(s, cast(scales), read(span, 0)), S::SIGNED_BIAS)
        }
        codes(run) { s.signed_codes(s.lookup(Format::IQ4_VALUES, block_nibbles(s, &span[8..], 16, run))) }
    }
    Q2_K, groups of 16, codes to 15 {
        header(s, span, part) {
            let both: u64 = read(span, 8 * part);
            scales_and_minimums(s, [both & bytes_of(15), both >> 4 & bytes_of(15)], read(span, 80))
        }
        codes(run) { two_bits(s, &span[16..], run, 0) }
    }
    Q3_K, groups of 16, codes to 15 {
        header(s, span, part) {
            let (low, high) = (read::<u64>(span, 96) >> (4 * part), u64::from(read::<u32>(span, 104) >> (4 * part)));
            let biased = low & bytes_of(15) | ((high | high >> 2 << 32) & bytes_of(3)) << 4;
            // Subtracts 32 from each byte, with the top bit set meanwhile so that none borrows.
            let scales = ((biased | bytes_of(128)) - bytes_of(32)) ^ bytes_of(128);
            centred(s, sub_scales(s, scales, read(span, 108)), 4.0)
        }
        codes(run) { s.or(two_bits(s, &span[32..], run, 0), bit_planes(s, span, run, 2)) }
    }
    Q4_K, groups of 32, codes to 15 {
        header(s, span, _) { six_bit_header(s, span) }
        codes(run) { wide_nibbles(s, &span[16..], run) }
    }
    Q5_K, groups of 32, codes to 31 {
        header(s, span, _) { six_bit_header(s, span) }
        codes(run) { s.or(wide_nibbles(s, &span[48..], run), bit_planes(s, &span[16..], run, 4)) }
    }
    Q6_K, groups of 16, codes to 63 {
        header(s, span, part) { centred(s, sub_scales(s, read(span, 192 + 8 * part), read(span, 208)), 32.0) }
        codes(run) {
            let low = s.halves(at(span, 64 * (run / 2)), at(span, 64 * (run / 2) + 32));
            s.or(s.field(low, [4 * (run as i32 % 2); 4], 0, 4), two_bits(s, &span[128..], run, 4))
        }
    }
}

const fn bytes_of(byte: u8) -> u64 {
    u64::from_le_bytes([byte; 8])
}

/// Turns scales, held in both halves, into the header of codes that stand for `code - zero`.
#[inline(always)]
fn centred<S: Simd>(s: S, scales: S::Floats, zero: f32) -> S::Floats {
    s.mul(scales, s.floats(cast([[1.0; 8], [-zero; 8]])))
}

/// The f16 at the start of each of eight blocks, then the f16 at `second` in each.
#[inline(always)]
fn block_scales<S: Simd>(s: S, span: &[u8], block_bytes: usize, second: usize) -> S::Floats {
    let mut bits = [0; LANES];
    for block in 0..8 {
        bits[block] = read(span, block * block_bytes);
        bits[8 + block] = read(span, block * block_bytes + second);
    }
    s.widen_f16(bits)
}

/// Eight signed bytes times an f16, in both halves.
#[inline(always)]
fn sub_scales<S: Simd>(s: S, bytes: u64, factor: u16) -> S::Floats {
    s.mul(s.widen_i8(cast([bytes; 2])), s.widen_f16([factor; LANES]))
}

/// Eight scales and eight minimums, each kind with its f16 factor. Minimums are subtracted.
#[inline(always)]
fn scales_and_minimums<S: Simd>(s: S, bytes: [u64; 2], factors: [u16; 2]) -> S::Floats {
    s.mul(s.widen_i8(cast(bytes)), s.widen_f16(cast([[factors[0]; 8], [factors[1] ^ 0x8000; 8]])))
}

/// Twelve bytes hold sixteen 6-bit numbers: four scales and four minimums whole, and the others as
/// a nibble in the last word plus the spare top bits of the first two.
#[inline(always)]
fn six_bit_header<S: Simd>(s: S, span: &[u8]) -> S::Floats {
    let (whole, nibbles): (u64, u64) = (read(span, 4), read::<u32>(span, 12).into());
    let first = whole & bytes_of(63);
    let second = (nibbles | nibbles >> 4 << 32) & bytes_of(15) | whole >> 2 & bytes_of(48);
    let scales = first & 0xFFFF_FFFF | second << 32;
    let minimums = first >> 32 | second & !0xFFFF_FFFF;
    scales_and_minimums(s, [scales, minimums], read(span, 0))
}

/// Two blocks of 32 codes, each in 16 bytes: the low nibbles, then the high ones.
#[inline(always)]
fn block_nibbles<S: Simd>(s: S, first: &[u8], block_bytes: usize, run: usize) -> S::Bytes {
    let blocks = s.doubled(at(first, 2 * run * block_bytes), at(first, (2 * run + 1) * block_bytes));
    s.field(blocks, [0, 4, 0, 4], 0, 4)
}

/// Two blocks, each a word of fifth bits followed by nibbles.
#[inline(always)]
fn block_five_bits<S: Simd>(s: S, first: &[u8], block_bytes: usize, run: usize) -> S::Bytes {
    let fifth_bits = [read(first, 2 * run * block_bytes), read(first, (2 * run + 1) * block_bytes)];
    s.or(block_nibbles(s, &first[4..], block_bytes, run), s.expand_bits(fifth_bits, 16))
}

/// One field of each of 32 bytes, then the next field of each, moved to bit `to`.
#[inline(always)]
fn field_pair<S: Simd>(s: S, bytes: &[u8; 32], pair: usize, width: i32, to: i32) -> S::Bytes {
    let from = 2 * pair as i32 * width;
    s.field(s.halves(bytes, bytes), [from, from, from + width, from + width], to, width)
}

#[inline(always)]
fn wide_nibbles<S: Simd>(s: S, first: &[u8], run: usize) -> S::Bytes {
    field_pair(s, at(first, 32 * run), 0, 4, 0)
}

#[inline(always)]
fn two_bits<S: Simd>(s: S, first: &[u8], run: usize, to: i32) -> S::Bytes {
    field_pair(s, at(first, 32 * (run / 2)), run % 2, 2, to)
}

#[inline(always)]
fn bit_planes<S: Simd>(s: S, first: &[u8], run: usize, to: i32) -> S::Bytes {
    field_pair(s, at(first, 0), run, 1, to)
}

/// Room for the end of a matrix, padded with zeros to a whole span or vector.
pub(crate) struct Padding([u8; Format::Q8_0.row_bytes(SPAN)]);

impl Padding {
    #[inline(always)]
    pub fn new() -> Self {
        Padding([0; _])
    }

    /// The first `wanted` of `bytes`, followed by zeros if there are too few.
    #[inline(always)]
    pub fn extend<'a>(&'a mut self, bytes: &'a [u8], wanted: usize) -> &'a [u8] {
        if bytes.len() >= wanted { &bytes[..wanted] } else { &self.copy(bytes)[..wanted] }
    }

    #[cold]
    fn copy(&mut self, bytes: &[u8]) -> &[u8; Format::Q8_0.row_bytes(SPAN)] {
        self.0.fill(0);
        self.0[..bytes.len()].copy_from_slice(bytes);
        &self.0
    }
}
