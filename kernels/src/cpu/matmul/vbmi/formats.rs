//! Unpacks one group of each format for the VBMI kernels. The layouts are those of `ggml-common.h`.

use bytemuck::cast;

use super::{
    array,
    fields::{EVERY_BYTE, GroupFields, spread, widen_f16},
    record::{QuadOrder::*, RecordLayout, ScaleKind::*, ZeroPoint::*},
    tile::LaneWeights,
};
use crate::{
    Format,
    cpu::{
        simd::Permutes,
        unpack::{
            IQ4_NL, IQ4_XS, IntegerFormat, MXFP4, NVFP4, Q1_0, Q2_0, Q2_K, Q3_K, Q4_0, Q4_1, Q4_K, Q5_0, Q5_1, Q5_K,
            Q6_K, Q8_0, TQ1_0, TQ2_0, line_at, with_format,
        },
    },
};

/// A quantized format as the VBMI kernels read it: how a group unpacks, and the activations that it needs.
pub(super) trait GroupFormat: IntegerFormat {
    const RECORD: RecordLayout;

    fn weights<S: Permutes>(s: S, span: impl GroupFields<S>) -> LaneWeights<S>;

    #[inline(always)]
    fn unpack<S: Permutes>(s: S, span: impl GroupFields<S>) -> LaneWeights<S> {
        if const { S::IS_EMULATED } { Self::unpack_apart(s, span) } else { Self::weights(s, span) }
    }

    /// For emulation, which needs no speed. Inlining it everywhere would double the time to compile.
    #[inline(never)]
    fn unpack_apart<S: Permutes>(s: S, span: impl GroupFields<S>) -> LaneWeights<S> {
        Self::weights(s, span)
    }
}

/// The layout of the activations for a format, if it has groups.
pub(super) fn record_of(format: Format) -> Option<RecordLayout> {
    format.has_groups().then(|| with_format!(groups format, F => F::RECORD))
}

macro_rules! group_formats {
    ($($name:ident($order:ident, $scale:ident, $zero:expr, parts: $parts:literal) |$s:ident, $span:ident| $body:block)*) => {$(
        impl GroupFormat for $name {
            const RECORD: RecordLayout = RecordLayout { order: $order, scale: $scale, zero: $zero, parts: $parts };

            #[inline(always)]
            fn weights<S: Permutes>($s: S, $span: impl GroupFields<S>) -> LaneWeights<S> $body
        }
    )*};
}
pub(super) use group_formats;

group_formats! {
    Q8_0(Natural, Exact, Bias(128), parts: 1) |s, span| {
        let words = span.eight_words(s, |g| 34 * g + 2);
        let quads = array!(quad in 0..8 => s.xor(words[quad], s.splat_quad(128 * EVERY_BYTE)));
        LaneWeights::new(quads, [span.f16(s, |g| 34 * g); 2])
    }
    Q4_0(Natural, Exact, Bias(8), parts: 1) |s, span| {
        LaneWeights::new(masked(s, nibbles(s, span, 2, 18)), [span.f16(s, |g| 18 * g); 2])
    }
    Q4_1(Natural, Exact, Minimum, parts: 1) |s, span| {
        with_block_offsets(s, span, 20, masked(s, nibbles(s, span, 4, 20)))
    }
    Q5_0(Natural, Exact, Bias(16), parts: 1) |s, span| {
        LaneWeights::new(five_bits(s, span, 2, 22), [span.f16(s, |g| 22 * g); 2])
    }
    Q5_1(Natural, Exact, Minimum, parts: 1) |s, span| {
        with_block_offsets(s, span, 24, five_bits(s, span, 4, 24))
    }
    IQ4_NL(Natural, Exact, Bias(128), parts: 1) |s, span| {
        LaneWeights::new(looked_up(s, Format::IQ4_VALUES, nibbles(s, span, 2, 18)), [span.f16(s, |g| 18 * g); 2])
    }
    IQ4_XS(Natural, PowerOfTwo, Bias(128), parts: 1) |s, span| {
        let number = six_bits(s, span, |g| 32 + 4 * g, |g| 16 + 2 * g);
        let scale = s.mul(s.sub(number, s.splat(32.0)), span.f16(s, |_| 0));
        LaneWeights::new(looked_up(s, Format::IQ4_VALUES, nibbles(s, span.starting_at(8), 0, 16)), [scale; 2])
    }
    MXFP4(Natural, Exact, Bias(128), parts: 1) |s, span| {
        let power = s.bits_to_exponent(s.as_floats(span.number(s, 8, |g| 8 * 17 * g)));
        LaneWeights::new(looked_up(s, Format::DOUBLED_E2M1, nibbles(s, span, 1, 17)), [s.mul(power, s.splat(0.5)); 2])
    }
    NVFP4(Natural, Exact, Bias(128), parts: 2) |s, span| {
        // Each half has eight bytes, whose low nibbles come first.
        let words = span.four_words(s, |g| g / 2 * 36 + 4 + g % 2 * 16);
        let indices = array!(quad in 0..8 => s.shift_right(words[quad / 4 * 2 + quad % 2], s.splat_quad(quad as u32 / 2 % 2 * 4)));
        let scales = array!(half in 0..2 => {
            let e4m3 = span.number(s, 7, |g| 8 * (g / 2 * 36 + g % 2 * 2 + half));
            // The code for NaN stands for zero. It alone carries into the eighth bit.
            let carry = s.add_integers(e4m3, s.splat_quad(1));
            let e4m3 = s.blend(carry, s.splat_quad(0x80), e4m3, s.splat_quad(0));
            s.mul(widen_f16(s, s.rotate_right(e4m3, s.splat_quad(32 - 7)), [0, 1]), s.splat(128.0))
        });
        LaneWeights::new(looked_up(s, Format::DOUBLED_E2M1, indices), scales)
    }
    Q2_K(Natural, PowerOfTwo, Minimum, parts: 2) |s, span| {
        // Codes stay where they are in their bytes, and their scales make up for that.
        let words = span.starting_at(16).eight_words(s, |g| g / 4 * 32);
        let masks = span.each(s, |g| (3 << (g % 4 * 2)) * EVERY_BYTE);
        let quads = array!(quad in 0..8 => s.and(words[quad], masks));
        let units = s.as_floats(span.each(s, |g| (1.0 / (1 << (g % 4 * 2)) as f32).to_bits()));
        let factors = [s.mul(span.f16(s, |_| 80), units), span.f16(s, |_| 82)];
        let numbers = span.bytes(s, |g| [2 * g, 2 * g, 2 * g, 2 * g + 1]);
        let [scales, minimums] = array!(kind in 0..2 => array!(half in 0..2 => {
            let number = s.and(s.shift_right(numbers, s.splat_quad((24 * half + 4 * kind) as u32)), s.splat_quad(15));
            s.mul(s.integers_to_floats(number), factors[kind])
        }));
        LaneWeights { quads, scales, minimums }
    }
    Q3_K(Natural, PowerOfTwo, Bias(4), parts: 2) |s, span| {
        let (low, high, header) = (planes::<S, 2>(s, span.starting_at(32), 0), planes::<S, 1>(s, span, 2), span.starting_at(96));
        let scales = array!(half in 0..2 => {
            let low_bit = |g: usize| (2 * g + half) % 8 * 8 + g / 4 * 4;
            let high_bit = |g: usize| 64 + (2 * g + half) % 4 * 8 + g / 2 * 2;
            s.mul(s.sub(six_bits(s, header, low_bit, high_bit), s.splat(32.0)), header.f16(s, |_| 12))
        });
        LaneWeights::new(array!(quad in 0..8 => s.or(low[quad], high[quad])), scales)
    }
    Q4_K(Natural, PowerOfTwo, Minimum, parts: 1) |s, span| {
        // A high nibble stays where it is, and its scale makes up for that.
        let masks = span.each(s, |g| (15 << (g % 2 * 4)) * EVERY_BYTE);
        let words = span.starting_at(16).eight_words(s, |g| g / 2 * 32);
        let quads = array!(quad in 0..8 => s.and(words[quad], masks));
        let (scale, minimum) = k_header(s, span, |g| if g % 2 == 0 { 1.0 } else { 1.0 / 16.0 });
        LaneWeights { quads, scales: [scale; 2], minimums: [minimum; 2] }
    }
    Q5_K(Natural, PowerOfTwo, Minimum, parts: 1) |s, span| {
        let (low, high) = (planes::<S, 4>(s, span.starting_at(48), 0), planes::<S, 1>(s, span.starting_at(16), 4));
        let (scale, minimum) = k_header(s, span, |_| 1.0);
        let quads = array!(quad in 0..8 => s.or(low[quad], high[quad]));
        LaneWeights { quads, scales: [scale; 2], minimums: [minimum; 2] }
    }
    Q6_K(Natural, PowerOfTwo, Bias(32), parts: 2) |s, span| {
        let (high, header) = (planes::<S, 2>(s, span.starting_at(128), 4), span.starting_at(192));
        let low = span.eight_words(s, |g| g / 4 * 64 + g % 2 * 32);
        let quads = array!(quad in 0..8 => s.or(span.moved(s, low[quad], [4, 0], |g| g / 2 % 2 * 4), high[quad]));
        // A signed byte keeps its sign at the top of a lane.
        let factor = s.mul(header.f16(s, |_| 16), s.splat(1.0 / (1 << 24) as f32));
        let scales = array!(half in 0..2 => {
            let number = s.and(header.bytes(s, |g| [2 * g + half; 4]), s.splat_quad(0xFF << 24));
            s.mul(s.integers_to_floats(number), factor)
        });
        LaneWeights::new(quads, scales)
    }
    Q1_0(Strided, Exact, Bias(1), parts: 1) |s, span| {
        let bits = span.word(s, |g| g / 4 * 18 + 2 + g % 4 * 4);
        let halves = [spread(s, bits, [0, 4, 8, 12]), spread(s, bits, [16, 20, 24, 28])];
        let quads = array!(quad in 0..8 => s.permute(line_at(s, &DOUBLED_BITS[quad % 4]), halves[quad / 4]));
        LaneWeights::new(quads, [span.f16(s, |g| g / 4 * 18); 2])
    }
    Q2_0(Strided, Exact, Bias(1), parts: 1) |s, span| {
        let halves = array!(half in 0..2 => span.word(s, |g| g / 2 * 18 + 2 + g % 2 * 8 + 4 * half));
        let quads = array!(quad in 0..8 => span.moved(s, halves[quad / 4], [2, 0], |_| quad % 4 * 2));
        LaneWeights::new(quads, [span.f16(s, |g| g / 2 * 18); 2])
    }
    TQ2_0(Natural, PowerOfTwo, Bias(1), parts: 1) |s, span| {
        LaneWeights::new(planes::<S, 2>(s, span, 0), [span.f16(s, |_| 64); 2])
    }
    TQ1_0(Natural, PowerOfTwo, Bias(1), parts: 1) |s, span| {
        let quads = array!(quad in 0..8 => {
            let bytes = span.word(s, |g| ternary_place(g, quad).0);
            // A byte is a base-3 fraction. A power of three brings a digit to its top, where thirds tell it.
            let powers = span.each(s, |g| 3u32.pow(ternary_place(g, quad).1));
            let even = s.combine_bytes(bytes, s.or(powers, s.rotate_right(powers, s.splat_quad(16))));
            let odd = s.combine_bytes(bytes, s.or(s.rotate_right(powers, s.splat_quad(8)), s.rotate_right(powers, s.splat_quad(24))));
            let [even, odd] = [s.combine_bytes(even, s.splat_quad(0x0003_0003)), s.combine_bytes(odd, s.splat_quad(0x0003_0003))];
            s.or(s.and(s.shift_right(even, s.splat_quad(8)), s.splat_quad(0x0003_0003)), s.and(odd, s.splat_quad(0x0300_0300)))
        });
        LaneWeights::new(quads, [span.f16(s, |_| 52); 2])
    }
}

/// For each of the lowest four bits of an index, twice its value.
static DOUBLED_BITS: [[u8; 64]; 4] = {
    let (mut tables, mut entry) = ([[0; 64]; 4], 0);
    while entry < 4 * 64 {
        tables[entry / 64][entry % 64] = 2 * (entry >> (entry / 64) & 1) as u8;
        entry += 1;
    }
    tables
};

/// The offset of the four bytes of TQ1_0 that hold a quad, and the place of its digit in them.
#[inline(always)]
fn ternary_place(group: usize, quad: usize) -> (usize, u32) {
    match 2 * group + quad / 4 {
        0..10 => (4 * quad, group as u32),
        run @ 10..15 => (32 + quad % 4 * 4, run as u32 - 10),
        _ => (48, quad as u32 % 4),
    }
}

/// Sixteen bytes for each group, `stride` apart, whose low nibbles are its first half. The upper bits are left in.
#[inline(always)]
fn nibbles<S: Permutes>(s: S, span: impl GroupFields<S>, first: usize, stride: usize) -> [S::Bytes; 8] {
    let words = span.four_words(s, |g| first + stride * g);
    array!(quad in 0..8 => s.shift_right(words[quad % 4], s.splat_quad(quad as u32 / 4 * 4)))
}

#[inline(always)]
fn masked<S: Permutes>(s: S, nibbles: [S::Bytes; 8]) -> [S::Bytes; 8] {
    array!(quad in 0..8 => s.and(nibbles[quad], s.splat_quad(15 * EVERY_BYTE)))
}

/// The value of each low nibble, raised by 128.
#[inline(always)]
fn looked_up<S: Permutes>(s: S, values: [i8; 16], nibbles: [S::Bytes; 8]) -> [S::Bytes; 8] {
    let table = s.xor(s.words(cast([values; 4])), s.splat_quad(128 * EVERY_BYTE));
    array!(quad in 0..8 => s.permute(table, nibbles[quad]))
}

/// Blocks with a word of fifth bits before their nibbles.
#[inline(always)]
fn five_bits<S: Permutes>(s: S, span: impl GroupFields<S>, first: usize, stride: usize) -> [S::Bytes; 8] {
    let fifth_bits = span.word(s, |g| first + stride * g);
    let low = masked(s, nibbles(s, span, first + 4, stride));
    array!(quad in 0..8 => {
        let bit = 4 * quad as i32 - 4;
        s.or(low[quad], s.and(spread(s, fifth_bits, [bit, bit + 1, bit + 2, bit + 3]), s.splat_quad(16 * EVERY_BYTE)))
    })
}

/// Blocks that start with a scale, and an offset that is added to each weight.
#[inline(always)]
fn with_block_offsets<S: Permutes>(
    s: S,
    span: impl GroupFields<S>,
    stride: usize,
    quads: [S::Bytes; 8],
) -> LaneWeights<S> {
    let header = span.word(s, |g| stride * g);
    let minimum = s.sub(s.zeros(), widen_f16(s, header, [2, 3]));
    LaneWeights { quads, scales: [widen_f16(s, header, [0, 1]); 2], minimums: [minimum; 2] }
}

/// Rows of 32 bytes, in which one group after another takes the next `WIDTH` bits. They move to bit `to`.
#[inline(always)]
fn planes<S: Permutes, const WIDTH: usize>(s: S, rows: impl GroupFields<S>, to: u32) -> [S::Bytes; 8] {
    let words = rows.eight_words(s, |g| g * WIDTH / 8 * 32);
    array!(quad in 0..8 => rows.moved(s, words[quad], [WIDTH as u32, to], |g| g * WIDTH % 8))
}

/// A number whose lower four and upper two bits lie apart.
#[inline(always)]
fn six_bits<S: Permutes>(
    s: S,
    span: impl GroupFields<S>,
    low_bit: impl Fn(usize) -> usize,
    high_bit: impl Fn(usize) -> usize,
) -> S::Floats {
    let high = span.moved(s, span.word(s, |g| high_bit(g) / 32 * 4), [2, 4], |g| high_bit(g) % 32);
    s.integers_to_floats(s.or(span.number(s, 4, low_bit), s.and(high, s.splat_quad(0x30))))
}

/// The scale, in the `unit` that each group gives, and the minimum of Q4_K and Q5_K.
///
/// After two f16 factors come four scales and four minimums of six bits. The other four of each have a nibble in the last
/// word, under the spare top bits of those.
#[inline(always)]
fn k_header<S: Permutes>(s: S, span: impl GroupFields<S>, unit: impl Fn(usize) -> f32) -> (S::Floats, S::Floats) {
    let pieces = span.bytes(s, |g| if g < 4 { [4 + g, 4 + g, 8 + g, 8 + g] } else { [8 + g, g, 8 + g, 4 + g] });
    let masks = span.each(s, |g| u32::from_le_bytes(if g < 4 { [0x3F, 0, 0x3F, 0] } else { [0x0F, 0xC0, 0xF0, 0xC0] }));
    // Each number comes out times 16, since multiplying its pieces up takes fewer steps than shifting them down.
    let factors = span.each(s, |g| u32::from_le_bytes(if g < 4 { [16, 0, 16, 0] } else { [16, 4, 1, 4] }));
    let numbers = s.combine_bytes(s.and(pieces, masks), factors);
    let scale = s.integers_to_floats(s.and(numbers, s.splat_quad(0xFFFF)));
    let minimum = s.integers_to_floats(s.shift_right(numbers, s.splat_quad(20)));
    let units = s.as_floats(span.each(s, |g| (unit(g) / 16.0).to_bits()));
    (s.mul(scale, s.mul(span.f16(s, |_| 0), units)), s.mul(minimum, span.f16(s, |_| 2)))
}
