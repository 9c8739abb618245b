//! Unpacks each weight format's blocks into vectors. This is all that the generic kernels know of a format.
//!
//! An integer format is read a span of 256 weights at a time: eight groups of 32, each in two halves.
//! A weight is `scale * code + offset`, with a scale and an offset for each group or for each half.
//!
//! A span's codes come as two runs of two vectors. A run covers four groups, one in each quarter:
//! one vector has their first halves and the other their second. So a group's products meet in one
//! quarter, and one multiplication scales four groups. [`GROUP_ORDER`] gives their order.

mod codebook;
mod low_bit;
mod standard;

use bytemuck::{Pod, cast, pod_read_unaligned};
pub(crate) use {codebook::*, low_bit::*, standard::*};

use super::simd::{GROUP_ORDER, LANES, Line, SIGNED, Simd};
use crate::Format;

/// Weights in a span: one block of a K format, or eight of the older ones.
pub(crate) const SPAN: usize = 256;

/// The size of the largest span.
pub(crate) const MAX_SPAN_BYTES: usize = Format::Q8_0.row_bytes(SPAN);

/// Where half of a group lies among a span's sixteen quarters.
#[inline(always)]
pub(crate) const fn quarter_of(group: usize, half: usize) -> usize {
    (group & 2) * 4 + half * 4 + (group & 1) * 2 + (group & 4) / 4
}

/// A quantized format with a scale for each group of weights, and how one span of it unpacks.
pub(crate) trait IntegerFormat {
    const FORMAT: Format;
    /// How many headers a span has: one, or one for each half of its groups.
    const HEADERS: usize;
    /// A bound on the codes: 15, 31, 63 or [`SIGNED`].
    const MAX_CODE: u8;
    /// What the halves of a header must be multiplied by to give scales and offsets. That can wait for a row's end.
    const UNITS: [f32; 2];
    /// Whether it unpacks about as fast as memory supplies it. Only then does reading two strips at once pay.
    const MEMORY_BOUND: bool;
    const SPAN_BYTES: usize = Self::FORMAT.row_bytes(SPAN);

    /// The eight groups' scales and then their offsets, in [`IntegerFormat::UNITS`].
    fn header<S: Simd>(s: S, span: &[u8], half: usize) -> S::Floats;
    fn stored_codes<S: Simd>(s: S, span: &[u8], run: usize, half: usize) -> S::Bytes;

    /// The codes in the form that [`Simd::dot`] takes.
    #[inline(always)]
    fn codes<S: Simd>(s: S, span: &[u8], run: usize, half: usize) -> S::Bytes {
        let codes = Self::stored_codes(s, span, run, half);
        if Self::MAX_CODE == SIGNED { s.signed_codes(codes) } else { codes }
    }

    /// All of a span: the codes of each run's halves, and then each half's header.
    #[inline(always)]
    fn lines<S: Simd>(s: S, span: &[u8]) -> [Line; 6] {
        [
            Line(s.to_array(s.as_floats(Self::codes(s, span, 0, 0)))),
            Line(s.to_array(s.as_floats(Self::codes(s, span, 0, 1)))),
            Line(s.to_array(s.as_floats(Self::codes(s, span, 1, 0)))),
            Line(s.to_array(s.as_floats(Self::codes(s, span, 1, 1)))),
            Line(s.to_array(Self::header(s, span, 0))),
            Line(s.to_array(Self::header(s, span, 1))),
        ]
    }

    /// The units that go with [`IntegerFormat::codes`].
    #[inline(always)]
    fn units<S: Simd>() -> [f32; 2] {
        if Self::MAX_CODE == SIGNED { [Self::UNITS[0], -S::SIGNED_BIAS * Self::UNITS[0]] } else { Self::UNITS }
    }
}

/// A float format, and how one vector of it widens to `f32`.
pub(crate) trait FloatFormat {
    const FORMAT: Format;
    /// What [`FloatFormat::values`] must be multiplied by.
    const UNIT: f32;
    const VECTOR_BYTES: usize = Self::FORMAT.row_bytes(LANES);

    /// The first sixteen weights.
    fn values<S: Simd>(s: S, bytes: &[u8]) -> S::Floats;
}

/// Evaluates `$body` with `$F` as the type that unpacks `$format`, which must be of the kind named.
/// For a `W` format, `$F` is its codes per byte.
macro_rules! with_format {
    (groups $format:expr, $F:ident => $body:expr) => {
        $crate::cpu::unpack::with_format!([Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS IQ1_S IQ1_M IQ2_XXS
            IQ2_XS IQ2_S IQ3_XXS IQ3_S Q1_0 Q2_0 TQ1_0 TQ2_0 MXFP4 NVFP4] $format, $F => $body)
    };
    (floats $format:expr, $F:ident => $body:expr) => {
        $crate::cpu::unpack::with_format!([F32 F16 BF16 F8_E4M3] $format, $F => $body)
    };
    (row_scaled $format:expr, $F:ident => $body:expr) => {
        if matches!($format, $crate::Format::W4 | $crate::Format::W4Plain) {
            const $F: usize = 2;
            $body
        } else {
            const $F: usize = 1;
            $body
        }
    };
    ([$($name:ident)*] $format:expr, $F:ident => $body:expr) => {
        match $format {
            $($crate::Format::$name => {
                type $F = $crate::cpu::unpack::$name;
                $body
            })*
            other => unreachable!("{other} is another kind of format"),
        }
    };
}
pub(crate) use with_format;

#[inline(always)]
pub(crate) fn read<T: Pod>(bytes: &[u8], offset: usize) -> T {
    pod_read_unaligned(&bytes[offset..offset + size_of::<T>()])
}

macro_rules! float_formats {
    ($($name:ident: $unit:literal times |$s:ident, $bytes:ident| $values:expr;)*) => {$(
        #[allow(non_camel_case_types)]
        pub(crate) struct $name;

        impl FloatFormat for $name {
            const FORMAT: Format = Format::$name;
            const UNIT: f32 = $unit;

            #[inline(always)]
            fn values<S: Simd>($s: S, $bytes: &[u8]) -> S::Floats {
                $values
            }
        }
    )*};
}

float_formats! {
    F32: 1.0 times |s, bytes| s.floats(read(bytes, 0));
    F16: 1.0 times |s, bytes| s.widen_f16(read(bytes, 0));
    BF16: 1.0 times |s, bytes| s.widen_bf16(read(bytes, 0));
    F8_E4M3: 256.0 times |s, bytes| s.widen_f16(e4m3_as_f16(at(bytes, 0)));
}

/// A 256th of each E4M3 value: its bits in the places of an f16's. The code for NaN gives 480.
#[inline(always)]
pub(crate) fn e4m3_as_f16<const COUNT: usize>(bytes: &[u8; COUNT]) -> [u16; COUNT] {
    let mut halves = [0; COUNT];
    for index in 0..COUNT {
        halves[index] = (i16::from(bytes[index] as i8) << 7) as u16 & !0x4000;
    }
    halves
}

macro_rules! integer_formats {
    ($($name:ident { headers: $headers:literal, max_code: $max_code:tt, units: $units:expr, memory_bound: $memory_bound:literal,
        header($s:ident, $span:ident, $header_half:pat) $header:block
        codes($run:ident, $half:ident) $codes:block
    })*) => {$(
        #[allow(non_camel_case_types)]
        pub(crate) struct $name;

        impl IntegerFormat for $name {
            const FORMAT: Format = Format::$name;
            const HEADERS: usize = $headers;
            const MAX_CODE: u8 = $max_code;
            const UNITS: [f32; 2] = $units;
            const MEMORY_BOUND: bool = $memory_bound;

            #[inline(always)]
            fn header<S: Simd>($s: S, $span: &[u8], $header_half: usize) -> S::Floats $header

            #[inline(always)]
            fn stored_codes<S: Simd>($s: S, $span: &[u8], $run: usize, $half: usize) -> S::Bytes $codes
        }
    )*};
}
use integer_formats;

/// An array with `$value` for the group in each quarter of a run.
macro_rules! per_quarter {
    ($group:ident in $run:expr => $value:expr) => {{
        let [a, b, c, d] = GROUP_ORDER[$run];
        [
            {
                let $group = a;
                $value
            },
            {
                let $group = b;
                $value
            },
            {
                let $group = c;
                $value
            },
            {
                let $group = d;
                $value
            },
        ]
    }};
}
use per_quarter;

#[inline(always)]
pub(crate) fn at(bytes: &[u8], offset: usize) -> &[u8; 16] {
    bytes[offset..].first_chunk().expect("the bytes lie in the span")
}

/// The first 64 of `bytes`.
#[inline(always)]
pub(crate) fn line_at<S: Simd>(s: S, bytes: &[u8]) -> S::Bytes {
    s.as_bytes(s.floats(read(bytes, 0)))
}

/// The f16 at each of two offsets, in one half each.
#[inline(always)]
fn factors<S: Simd>(s: S, span: &[u8], offsets: [usize; 2]) -> S::Floats {
    s.widen_f16(cast([[read::<u16>(span, offsets[0]); 8], [read(span, offsets[1]); 8]]))
}

/// Blocks of one group each, whose sixteen bytes have its first half in their low nibbles.
#[inline(always)]
fn block_nibbles<S: Simd>(s: S, first: &[u8], block_bytes: usize, run: usize, half: usize) -> S::Bytes {
    s.field(s.quarters(per_quarter!(group in run => at(first, group * block_bytes))), [4 * half as i32; 4], 0, 4)
}

/// Rows of 32 bytes, in which one group after another takes the next `WIDTH` bits. They move to bit `to`.
#[inline(always)]
fn bit_fields<S: Simd, const WIDTH: usize>(s: S, first: &[u8], run: usize, half: usize, to: i32) -> S::Bytes {
    let bytes = s.quarters(per_quarter!(group in run => at(first, group * WIDTH / 8 * 32 + 16 * half)));
    s.field(bytes, per_quarter!(group in run => (group * WIDTH % 8) as i32), to, WIDTH as i32)
}

/// A buffer for the last bytes of a matrix, padded with zeros to a whole span or vector.
pub(crate) struct Padding([u8; MAX_SPAN_BYTES]);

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
    fn copy(&mut self, bytes: &[u8]) -> &[u8; MAX_SPAN_BYTES] {
        self.0.fill(0);
        self.0[..bytes.len()].copy_from_slice(bytes);
        &self.0
    }
}
