//! How each format's blocks become vectors. This is all that the general loops know of a format.
//!
//! An integer format is read a span of 256 weights at a time: eight groups of 32, each in two halves.
//! A weight is `scale * code + offset`, with a scale and an offset for each group or for each half.
//!
//! A span's codes come as two runs of two vectors. A run covers four groups, one in each quarter:
//! one vector has their first halves and the other their second. So a group's products meet in one
//! quarter, and one multiplication scales four groups. [`GROUPS`] gives their order.

mod codebook;
mod low_bit;

use bytemuck::{Pod, cast, pod_read_unaligned};
pub(crate) use {codebook::*, low_bit::*};

use super::simd::{GROUPS, LANES, Line, SIGNED, Simd};
use crate::Format;

/// Weights in a span: one block of a K format, or eight of the older ones.
pub(crate) const SPAN: usize = 256;

/// The size of the largest span.
pub(crate) const MOST_SPAN_BYTES: usize = Format::Q8_0.row_bytes(SPAN);

/// Where half of a group lies among a span's sixteen quarters.
#[inline(always)]
pub(crate) const fn quarter_of(group: usize, half: usize) -> usize {
    (group & 2) * 4 + half * 4 + (group & 1) * 2 + (group & 4) / 4
}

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
        let [a, b, c, d] = GROUPS[$run];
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

integer_formats! {
    Q8_0 { headers: 1, max_code: SIGNED, units: [1.0, 0.0], memory_bound: true,
        header(s, span, _) { block_scales(s, span, 34, 0) }
        codes(run, half) { s.quarters(per_quarter!(group in run => at(span, 34 * group + 2 + 16 * half))) }
    }
    Q4_0 { headers: 1, max_code: 15, units: [1.0, -8.0], memory_bound: true,
        header(s, span, _) { block_scales(s, span, 18, 0) }
        codes(run, half) { block_nibbles(s, &span[2..], 18, run, half) }
    }
    Q4_1 { headers: 1, max_code: 15, units: [1.0, 1.0], memory_bound: true,
        header(s, span, _) { block_scales(s, span, 20, 2) }
        codes(run, half) { block_nibbles(s, &span[4..], 20, run, half) }
    }
    Q5_0 { headers: 1, max_code: 31, units: [1.0, -16.0], memory_bound: false,
        header(s, span, _) { block_scales(s, span, 22, 0) }
        codes(run, half) { block_five_bits(s, &span[2..], 22, run, half) }
    }
    Q5_1 { headers: 1, max_code: 31, units: [1.0, 1.0], memory_bound: false,
        header(s, span, _) { block_scales(s, span, 24, 2) }
        codes(run, half) { block_five_bits(s, &span[4..], 24, run, half) }
    }
    IQ4_NL { headers: 1, max_code: SIGNED, units: [1.0, 0.0], memory_bound: true,
        header(s, span, _) { block_scales(s, span, 18, 0) }
        codes(run, half) { iq4_values(s, block_nibbles(s, &span[2..], 18, run, half)) }
    }
    IQ4_XS { headers: 1, max_code: SIGNED, units: [1.0, 0.0], memory_bound: true,
        header(s, span, _) {
            // A group's scale is a nibble of the second word, under two bits of the first word's upper half.
            let [high, low] = [u32::from(read::<u16>(span, 2)), read(span, 4)];
            let mut scales = [0; LANES];
            for lane in 0..LANES {
                scales[lane] = low >> (lane % 8 * 4) & 15 | (high >> (lane % 8 * 2) & 3) << 4;
            }
            s.mul(s.sub(s.integers_to_floats(s.words(scales)), s.splat(32.0)), factors(s, span, [0, 0]))
        }
        codes(run, half) { iq4_values(s, block_nibbles(s, &span[8..], 16, run, half)) }
    }
    Q2_K { headers: 2, max_code: 15, units: [1.0, -1.0], memory_bound: false,
        header(s, span, half) {
            let numbers = s.field(header_bytes(s, span, 0, alternate(half, 16)), [0, 0, 4, 4], 0, 4);
            s.mul(s.integers_to_floats(numbers), factors(s, span, [80, 82]))
        }
        codes(run, half) { bit_fields::<S, 2>(s, &span[16..], run, half, 0) }
    }
    Q3_K { headers: 2, max_code: 15, units: [0.25, -1.0], memory_bound: false,
        header(s, span, half) {
            // Scale `i` is nibble `i / 8` of byte `i % 8`, under the two bits at `i / 4 * 2` of byte `8 + i % 4`.
            let low = s.field(header_bytes(s, span, 94, alternate(2 + half, 8)), [0, 4, 0, 4], 2, 4);
            let masks = s.words(cast([[3, 3, 12, 12, 48, 48, 192, 192]; 2]));
            let high = s.and(header_bytes(s, span, 94, alternate(10 + half, 4)), masks);
            let high = s.combine_bytes(high, s.words(cast([[64, 64, 16, 16, 4, 4, 1, 1]; 2])));
            s.mul(s.sub(s.integers_to_floats(s.or(low, high)), s.splat(4.0 * 32.0)), factors(s, span, [108, 108]))
        }
        codes(run, half) {
            s.or(bit_fields::<S, 2>(s, &span[32..], run, half, 0), bit_fields::<S, 1>(s, span, run, half, 2))
        }
    }
    Q4_K { headers: 1, max_code: 15, units: [1.0 / 16.0, -1.0 / 16.0], memory_bound: true,
        header(s, span, _) { six_bit_header(s, span) }
        codes(run, half) { bit_fields::<S, 4>(s, &span[16..], run, half, 0) }
    }
    Q5_K { headers: 1, max_code: 31, units: [1.0 / 16.0, -1.0 / 16.0], memory_bound: true,
        header(s, span, _) { six_bit_header(s, span) }
        codes(run, half) {
            s.or(bit_fields::<S, 4>(s, &span[48..], run, half, 0), bit_fields::<S, 1>(s, &span[16..], run, half, 4))
        }
    }
    Q6_K { headers: 2, max_code: 63, units: [1.0 / TOP_BYTE, -32.0 / TOP_BYTE], memory_bound: true,
        header(s, span, half) {
            // A signed byte keeps its sign at the top of a lane.
            let mut indices = alternate(half, 16);
            for index in &mut indices {
                *index = index.rotate_right(8);
            }
            let scales = s.integers_to_floats(header_bytes(s, span, 192, indices));
            s.mul(scales, factors(s, span, [208, 208]))
        }
        codes(run, half) {
            let low = s.quarters(per_quarter!(group in run => at(span, group / 4 * 64 + group % 2 * 32 + 16 * half)));
            s.or(s.field(low, [4 * run as i32; 4], 0, 4), bit_fields::<S, 2>(s, &span[128..], run, half, 4))
        }
    }
}

/// The worth of a lane's highest byte.
const TOP_BYTE: f32 = (1 << 24) as f32;

#[inline(always)]
pub(crate) fn at(bytes: &[u8], offset: usize) -> &[u8; 16] {
    bytes[offset..].first_chunk().expect("the bytes lie in the span")
}

/// The first 64 of `bytes`.
#[inline(always)]
pub(crate) fn line_at<S: Simd>(s: S, bytes: &[u8]) -> S::Bytes {
    s.as_bytes(s.floats(read(bytes, 0)))
}

/// The f16 at the start of each of eight blocks, then the f16 at `second` in each.
#[inline(always)]
fn block_scales<S: Simd>(s: S, span: &[u8], block_bytes: usize, second: usize) -> S::Floats {
    let mut bits = [[0; 8]; 2];
    for block in 0..8 {
        bits[0][block] = read(span, block * block_bytes);
        bits[1][block] = read(span, block * block_bytes + second);
    }
    s.widen_gathered_f16(bits)
}

/// The f16 at each of two offsets, in one half each.
#[inline(always)]
fn factors<S: Simd>(s: S, span: &[u8], offsets: [usize; 2]) -> S::Floats {
    s.widen_f16(cast([[read::<u16>(span, offsets[0]); 8], [read(span, offsets[1]); 8]]))
}

/// With this above it, an index for [`Simd::lookup`] fills the lowest byte of a lane and clears the rest.
const ALONE: u32 = 0x8080_8000;

/// Indices for each half's lanes: every other byte from `first`, starting over after `period` bytes.
#[inline(always)]
const fn alternate(first: usize, period: usize) -> [u32; LANES] {
    let (mut indices, mut lane) = ([0; LANES], 0);
    while lane < LANES {
        indices[lane] = ALONE | (first + 2 * lane % period) as u32;
        lane += 1;
    }
    indices
}

/// Each lane's pick from the sixteen bytes at `offset`.
#[inline(always)]
fn header_bytes<S: Simd>(s: S, span: &[u8], offset: usize, indices: [u32; LANES]) -> S::Bytes {
    s.lookup(s.quarters([at(span, offset); 4]), s.words(indices))
}

/// After two f16 factors, twelve bytes hold sixteen 6-bit numbers: four scales and four minimums
/// whole, and the others as a nibble in the last word under the spare top bits of the first two.
/// Each comes out times 16, since multiplying its pieces up takes fewer steps than shifting them down.
#[inline(always)]
fn six_bit_header<S: Simd>(s: S, span: &[u8]) -> S::Floats {
    // For each quarter, the first byte of its low and its high pieces, their masks, and their factors.
    const PIECES: [[[u8; 2]; 3]; 4] = [
        [[4, 4], [0x3F, 0], [16, 0]],
        [[12, 4], [0x0F, 0xC0], [16, 4]],
        [[8, 8], [0x3F, 0], [16, 0]],
        [[12, 8], [0xF0, 0xC0], [1, 4]],
    ];
    const fn column(column: usize, step: u32) -> [u32; LANES] {
        let (mut lanes, mut lane) = ([0; LANES], 0);
        while lane < LANES {
            lanes[lane] = u16::from_le_bytes(PIECES[lane / 4][column]) as u32 + lane as u32 % 4 * step;
            lane += 1;
        }
        lanes
    }
    let pieces = s.and(header_bytes(s, span, 0, const { column(0, 0x0101) }), s.words(const { column(1, 0) }));
    s.mul(s.integers_to_floats(s.combine_bytes(pieces, s.words(const { column(2, 0) }))), factors(s, span, [0, 2]))
}

/// Blocks of one group each, whose sixteen bytes have its first half in their low nibbles.
#[inline(always)]
fn block_nibbles<S: Simd>(s: S, first: &[u8], block_bytes: usize, run: usize, half: usize) -> S::Bytes {
    s.field(s.quarters(per_quarter!(group in run => at(first, group * block_bytes))), [4 * half as i32; 4], 0, 4)
}

/// Blocks with a word of fifth bits before their nibbles.
#[inline(always)]
fn block_five_bits<S: Simd>(s: S, first: &[u8], block_bytes: usize, run: usize, half: usize) -> S::Bytes {
    let fifth_bits = per_quarter!(group in run => read(first, group * block_bytes + 2 * half));
    s.or(block_nibbles(s, &first[4..], block_bytes, run, half), s.expand_bits(fifth_bits, 16))
}

#[inline(always)]
fn iq4_values<S: Simd>(s: S, indices: S::Bytes) -> S::Bytes {
    s.lookup(s.words(cast([Format::IQ4_VALUES; 4])), indices)
}

/// Rows of 32 bytes, in which one group after another takes the next `WIDTH` bits. They move to bit `to`.
#[inline(always)]
fn bit_fields<S: Simd, const WIDTH: usize>(s: S, first: &[u8], run: usize, half: usize, to: i32) -> S::Bytes {
    let bytes = s.quarters(per_quarter!(group in run => at(first, group * WIDTH / 8 * 32 + 16 * half)));
    s.field(bytes, per_quarter!(group in run => (group * WIDTH % 8) as i32), to, WIDTH as i32)
}

/// Room for the end of a matrix, padded with zeros to a whole span or vector.
pub(crate) struct Padding([u8; MOST_SPAN_BYTES]);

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
    fn copy(&mut self, bytes: &[u8]) -> &[u8; MOST_SPAN_BYTES] {
        self.0.fill(0);
        self.0[..bytes.len()].copy_from_slice(bytes);
        &self.0
    }
}
