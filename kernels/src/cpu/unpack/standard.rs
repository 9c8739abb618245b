//! Unpacks GGUF's usual quantized formats: Q4_0 to Q8_0, the K-quants and IQ4.

use bytemuck::cast;

use super::{IntegerFormat, at, bit_fields, block_nibbles, factors, integer_formats, per_quarter, read};
use crate::{
    Format,
    cpu::simd::{GROUP_ORDER, LANES, SIGNED, Simd},
};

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

/// With this above it, an index for [`Simd::lookup`] fills the lowest byte of a lane and clears the rest.
const LOWEST_BYTE_ONLY: u32 = 0x8080_8000;

/// Indices for each half's lanes: every other byte from `first`, starting over after `period` bytes.
#[inline(always)]
const fn alternate(first: usize, period: usize) -> [u32; LANES] {
    let (mut indices, mut lane) = ([0; LANES], 0);
    while lane < LANES {
        indices[lane] = LOWEST_BYTE_ONLY | (first + 2 * lane % period) as u32;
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
