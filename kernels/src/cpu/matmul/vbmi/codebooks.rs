//! Unpacks IQ1, IQ2 and IQ3 for the VBMI kernels, which look their codebooks up in registers.
//!
//! A codebook is cut into planes that have one byte for each entry, so that one step looks 64 indices up in 128 entries.
//! The signs are merged into those bytes, and a last lookup turns a level and its sign into a code.

use bytemuck::cast;

use super::{
    array,
    fields::{EVERY_BYTE, GroupFields, spread, widen_f16},
    formats::{GroupFormat, group_formats},
    record::{QuadOrder::*, RecordLayout, ScaleKind::*, ZeroPoint::*},
    tile::LaneWeights,
};
use crate::cpu::{
    simd::{LANES, Permutes, unroll},
    unpack::{
        IQ1_BOOK, IQ1_M, IQ1_S, IQ2_S, IQ2_S_BOOK, IQ2_XS, IQ2_XS_BOOK, IQ2_XXS, IQ2_XXS_BOOK, IQ3_S, IQ3_S_BOOK,
        IQ3_XXS, IQ3_XXS_BOOK, line_at,
    },
};

group_formats! {
    IQ1_S(Strided, PowerOfTwo, Bias(128), parts: 1) |s, span| {
        // Four times three high bits lie under the scale's number and the direction of the shift.
        let header = span.bytes(s, |g| [34 + 2 * g, 35 + 2 * g, 35 + 2 * g, 35 + 2 * g]);
        let planes = iq1_planes(s, span.word(s, |g| 2 + 4 * g), spread(s, header, [0, 3, 6, 9]));
        let quads = eights(s, &IQ1_CODES, planes, [spread(s, header, [11; 4]); 4]);
        let number = s.shift_right(header, s.splat_quad(12));
        LaneWeights::new(quads, [iq1_scale(s, number, span.f16(s, |_| 0)); 2])
    }
    IQ1_M(Strided, PowerOfTwo, Bias(128), parts: 2) |s, span| {
        // Each entry has a nibble: three high bits under the direction of its shift.
        let nibbles = span.bytes(s, |g| [32 + 2 * g, 33 + 2 * g, 33 + 2 * g, 33 + 2 * g]);
        let planes = iq1_planes(s, span.word(s, |g| 4 * g), spread(s, nibbles, [0, 4, 8, 12]));
        let shifts = [spread(s, nibbles, [-1, -1, 3, 3]), spread(s, nibbles, [7, 7, 11, 11])];
        let quads = eights(s, &IQ1_CODES, planes, array!(pair in 0..4 => shifts[pair / 2]));
        // Four 16-bit words hold four numbers each, under a nibble of the block's f16.
        let factor = span.moved(s, span.bytes(s, |_| [49, 51, 53, 55]), [4, 0], |_| 4);
        let factor = widen_f16(s, s.combine_bytes(factor, s.splat_quad(0x1001_1001)), [0, 2]);
        let numbers = array!(half in 0..2 => span.starting_at(48).bits_from(s, |g| g / 2 * 16 + g % 2 * 6 + 3 * half));
        LaneWeights::new(quads, array!(half in 0..2 => iq1_scale(s, numbers[half], factor)))
    }
    IQ2_XXS(Strided, PowerOfTwo, Bias(128), parts: 1) |s, span| {
        let [indices, header] = array!(word in 0..2 => span.starting_at(2).word(s, |g| 8 * g + 4 * word));
        let planes = array!(plane in 0..2 => look_up(s, &IQ2_XXS_PLANES[plane], indices, indices));
        let signs = with_parity(s, spread(s, header, [0, 7, 14, 21]));
        let quads = eights(s, &IQ2_CODES, planes, pairs_of_signs(s, signs, 4));
        let scale = odd_multiple(s, s.shift_right(header, s.splat_quad(28)), 0.125, span.f16(s, |_| 0));
        LaneWeights::new(quads, [scale; 2])
    }
    IQ2_XS(Strided, PowerOfTwo, Bias(128), parts: 2) |s, span| {
        // Each entry has sixteen bits: nine of an index, under seven signs.
        let [low, high] = array!(byte in 0..2 => {
            span.starting_at(2).bytes(s, |g| [8 * g + byte, 8 * g + byte + 2, 8 * g + byte + 4, 8 * g + byte + 6])
        });
        let planes = array!(plane in 0..2 => look_up(s, &IQ2_XS_PLANES[plane], low, high));
        let signs = with_parity(s, s.shift_right(high, s.splat_quad(1)));
        LaneWeights::new(eights(s, &IQ2_CODES, planes, pairs_of_signs(s, signs, 4)), iq2_scales(s, span, 66))
    }
    IQ2_S(Strided, PowerOfTwo, Bias(128), parts: 2) |s, span| {
        let [low, signs] = array!(part in 0..2 => span.starting_at(2).word(s, |g| 32 * part + 4 * g));
        let high = spread(s, span.starting_at(66).bytes(s, |g| [g; 4]), [0, 2, 4, 6]);
        let planes = array!(plane in 0..2 => look_up(s, &IQ2_S_PLANES[plane], low, high));
        LaneWeights::new(eights(s, &IQ2_CODES, planes, pairs_of_signs(s, signs, 4)), iq2_scales(s, span, 74))
    }
    IQ3_XXS(Strided, PowerOfTwo, Bias(128), parts: 1) |s, span| {
        let planes = array!(half in 0..2 => {
            let indices = span.starting_at(2).word(s, |g| 8 * g + 4 * half);
            array!(plane in 0..2 => look_up(s, &IQ3_XXS_PLANES[plane], indices, indices))
        });
        let header = span.starting_at(66).word(s, |g| 4 * g);
        let quads = fours(s, &IQ3_XXS_CODES, planes, with_parity(s, spread(s, header, [0, 7, 14, 21])));
        LaneWeights::new(quads, [odd_multiple(s, s.shift_right(header, s.splat_quad(28)), 0.25, span.f16(s, |_| 0)); 2])
    }
    IQ3_S(Strided, PowerOfTwo, Bias(128), parts: 1) |s, span| {
        let ninth_bits = span.starting_at(66).bytes(s, |g| [g; 4]);
        let planes = array!(half in 0..2 => {
            let low = span.starting_at(2).word(s, |g| 8 * g + 4 * half);
            let bit = 4 * half as i32;
            let high = spread(s, ninth_bits, [bit, bit + 1, bit + 2, bit + 3]);
            array!(plane in 0..2 => look_up(s, &IQ3_S_PLANES[plane], low, high))
        });
        let quads = fours(s, &IQ3_S_CODES, planes, span.starting_at(74).word(s, |g| 4 * g));
        let scale = odd_multiple(s, span.starting_at(106).bits_from(s, |g| 4 * g), 1.0, span.f16(s, |_| 0));
        LaneWeights::new(quads, [scale; 2])
    }
}

/// A lookup table of bytes that starts on a cache line.
#[repr(C, align(64))]
struct ByteTable<const BYTES: usize>([u8; BYTES]);

/// A table with `$byte` at each `$index`, which is computed when the program is compiled.
macro_rules! table {
    ($bytes:expr, |$index:ident| $byte:expr) => {{
        let (mut table, mut $index) = ([0u8; $bytes], 0);
        while $index < $bytes {
            table[$index] = $byte;
            $index += 1;
        }
        ByteTable(table)
    }};
}

/// The levels of one half of an entry of eight, in two bits each.
const fn four_levels(entry: u64, half: usize) -> u8 {
    let (levels, first) = (entry.to_ne_bytes(), 4 * half);
    levels[first] | levels[first + 1] << 2 | levels[first + 2] << 4 | levels[first + 3] << 6
}

const fn planes_of_eights<const ENTRIES: usize>(book: &[u64; ENTRIES]) -> [ByteTable<ENTRIES>; 2] {
    [table!(ENTRIES, |entry| four_levels(book[entry], 0)), table!(ENTRIES, |entry| four_levels(book[entry], 1))]
}

/// A plane has two levels of three bits, with room for their signs between them.
const fn planes_of_fours<const ENTRIES: usize>(book: &[u32; ENTRIES]) -> [ByteTable<ENTRIES>; 2] {
    [
        table!(ENTRIES, |entry| book[entry].to_ne_bytes()[0] | book[entry].to_ne_bytes()[1] << 5),
        table!(ENTRIES, |entry| book[entry].to_ne_bytes()[2] | book[entry].to_ne_bytes()[3] << 5),
    ]
}

static IQ2_XXS_PLANES: [ByteTable<256>; 2] = planes_of_eights(&IQ2_XXS_BOOK);
static IQ2_XS_PLANES: [ByteTable<512>; 2] = planes_of_eights(&IQ2_XS_BOOK);
static IQ2_S_PLANES: [ByteTable<1024>; 2] = planes_of_eights(&IQ2_S_BOOK);
static IQ3_XXS_PLANES: [ByteTable<256>; 2] = planes_of_fours(&IQ3_XXS_BOOK);
static IQ3_S_PLANES: [ByteTable<512>; 2] = planes_of_fours(&IQ3_S_BOOK);

/// The codes of the first and the second of two weights, for each byte that holds both.
type CodeTables = [ByteTable<64>; 2];

/// For [`eights`]. `values` has each level's with a clear sign, and then with a set one. The first weight's sign is bit 4.
const fn codes_of_eights(values: [[i8; 4]; 2], second_sign: usize) -> CodeTables {
    [
        table!(64, |bits| values[bits >> 4 & 1][bits & 3] as u8 ^ 128),
        table!(64, |bits| values[bits >> second_sign & 1][bits >> 2 & 3] as u8 ^ 128),
    ]
}

/// For [`fours`].
const fn codes_of_fours(levels: [u8; 8]) -> CodeTables {
    [
        table!(64, |bits| if bits & 8 == 0 { 128 + levels[bits & 7] } else { 128 - levels[bits & 7] }),
        table!(64, |bits| if bits & 1 == 0 { 128 + levels[bits >> 1 & 7] } else { 128 - levels[bits >> 1 & 7] }),
    ]
}

/// Eight times -1, 0 and 1, shifted up or down by an eighth. A whole entry shares one sign.
static IQ1_CODES: CodeTables = codes_of_eights([[-7, 1, 9, 0], [-9, -1, 7, 0]], 4);
static IQ2_CODES: CodeTables = codes_of_eights([[8, 25, 43, 0], [-8, -25, -43, 0]], 5);
static IQ3_XXS_CODES: CodeTables = codes_of_fours([4, 12, 20, 28, 36, 44, 52, 62]);
static IQ3_S_CODES: CodeTables = codes_of_fours([1, 3, 5, 7, 9, 11, 13, 15]);

#[inline(always)]
fn look_up_seven_bits<S: Permutes>(s: S, table: &[u8], indices: S::Bytes) -> S::Bytes {
    s.permute_two([line_at(s, table), line_at(s, &table[64..])], indices)
}

/// The entries whose indices are a byte of `low` under as many of the lowest bits of `high` as the table needs.
#[inline(always)]
fn look_up<S: Permutes, const ENTRIES: usize>(
    s: S,
    table: &ByteTable<ENTRIES>,
    low: S::Bytes,
    high: S::Bytes,
) -> S::Bytes {
    let mut found = [low; 8];
    unroll!(for PAGE in [0, 1, 2, 3, 4, 5, 6, 7] {
        if 256 * PAGE < ENTRIES {
            let halves = array!(half in 0..2 => look_up_seven_bits(s, &table.0[256 * PAGE + 128 * half..], low));
            found[PAGE] = s.blend(low, s.splat_quad(0x80 * EVERY_BYTE), halves[0], halves[1]);
        }
    });
    unroll!(for BIT in [0, 1, 2] {
        for page in 0..ENTRIES >> (9 + BIT) {
            found[page] = s.blend(high, s.splat_quad(EVERY_BYTE << BIT), found[2 * page], found[2 * page + 1]);
        }
    });
    found[0]
}

/// The four levels of half an entry of IQ1 as a number in base three.
const fn iq1_rank(entry: usize, half: usize) -> u8 {
    let (levels, first) = (IQ1_BOOK[entry].to_ne_bytes(), 4 * half);
    levels[first] + 3 * levels[first + 1] + 9 * levels[first + 2] + 27 * levels[first + 3]
}

/// The planes of IQ1, for half of the lookups that its 2,048 entries would take.
///
/// The codebook is sorted, so the second halves of sixteen neighbours take two values at most. One byte can therefore
/// hold the rank of an entry's first half, and which of those two is its second.
#[inline(always)]
fn iq1_planes<S: Permutes>(s: S, low: S::Bytes, high: S::Bytes) -> [S::Bytes; 2] {
    static RANKS: ByteTable<2048> = table!(2048, |entry| {
        let step = iq1_rank(entry, 1) - iq1_rank(entry / 16 * 16, 1);
        assert!(step <= 1);
        iq1_rank(entry, 0) | step << 7
    });
    static LEVELS: ByteTable<128> =
        table!(128, |rank| ((rank % 3) | (rank / 3 % 3) << 2 | (rank / 9 % 3) << 4 | (rank / 27 % 3) << 6) as u8);
    static FIRST: ByteTable<128> = table!(128, |run| four_levels(IQ1_BOOK[16 * run], 1));
    static LAST: ByteTable<128> = table!(128, |run| four_levels(IQ1_BOOK[16 * run + 15], 1));

    let ranks = look_up(s, &RANKS, low, high);
    let runs = s.merge(
        s.splat_quad(0xF0 * EVERY_BYTE),
        s.shift_right(low, s.splat_quad(4)),
        s.rotate_right(high, s.splat_quad(32 - 4)),
    );
    let (first, last) = (look_up_seven_bits(s, &FIRST.0, runs), look_up_seven_bits(s, &LAST.0, runs));
    [look_up_seven_bits(s, &LEVELS.0, ranks), s.blend(ranks, s.splat_quad(0x80 * EVERY_BYTE), first, last)]
}

/// Sets the top bit of each byte of seven signs, so that an even number of its bits are set.
#[inline(always)]
fn with_parity<S: Permutes>(s: S, sevens: S::Bytes) -> S::Bytes {
    static EVEN: ByteTable<128> = table!(128, |bits| (bits | (bits.count_ones() as usize % 2) << 7) as u8);
    look_up_seven_bits(s, &EVEN.0, sevens)
}

/// For each half and each pair of quads in it, bytes with their two signs at bit `to`, given a bit for each weight.
#[inline(always)]
fn pairs_of_signs<S: Permutes>(s: S, signs: S::Bytes, to: i32) -> [S::Bytes; 4] {
    array!(pair in 0..4 => {
        let bit = (pair / 2 * 16 + pair % 2 * 2) as i32 - to;
        spread(s, signs, [bit, bit + 4, bit + 8, bit + 12])
    })
}

/// The quads of four entries of eight weights, given their two `planes` and [`pairs_of_signs`] at bit 4.
#[inline(always)]
fn eights<S: Permutes>(s: S, codes: &CodeTables, planes: [S::Bytes; 2], signs: [S::Bytes; 4]) -> [S::Bytes; 8] {
    let mut alternating = [0; LANES];
    for lane in 0..LANES {
        alternating[lane] = u32::from_le_bytes([0, 64, 1, 65]) + 4 * lane as u32 * EVERY_BYTE;
    }
    let halves = array!(half in 0..2 => {
        s.permute_two(planes, s.or(s.words(alternating), s.splat_quad(2 * half as u32 * EVERY_BYTE)))
    });
    let pairs = array!(pair in 0..4 => {
        let levels = s.shift_right(halves[pair / 2], s.splat_quad(pair as u32 % 2 * 4));
        s.merge(s.splat_quad(0xF0 * EVERY_BYTE), levels, signs[pair])
    });
    array!(quad in 0..8 => s.permute(line_at(s, &codes[quad % 2].0), pairs[quad / 2]))
}

/// The quads of eight entries of four weights, given each half's two `planes` and a sign bit for each weight.
#[inline(always)]
fn fours<S: Permutes>(s: S, codes: &CodeTables, planes: [[S::Bytes; 2]; 2], signs: S::Bytes) -> [S::Bytes; 8] {
    let signs = pairs_of_signs(s, signs, 3);
    let pairs =
        array!(pair in 0..4 => s.merge(s.splat_quad(0x18 * EVERY_BYTE), planes[pair / 2][pair % 2], signs[pair]));
    array!(quad in 0..8 => {
        s.permute(line_at(s, &codes[quad % 2].0), s.shift_right(pairs[quad / 2], s.splat_quad(quad as u32 % 2 * 4)))
    })
}

/// `factor * unit` times one more than twice the lowest four bits of `number`.
#[inline(always)]
fn odd_multiple<S: Permutes>(s: S, number: S::Bytes, unit: f32, factor: S::Floats) -> S::Floats {
    let multiples = array!(half in 0..2 => array!(number in 0..8 => unit * (16 * half + 2 * number + 1) as f32));
    s.mul(s.permute_floats(cast(multiples), number), factor)
}

/// As [`odd_multiple`], in eighths and for three bits.
#[inline(always)]
fn iq1_scale<S: Permutes>(s: S, number: S::Bytes, factor: S::Floats) -> S::Floats {
    let multiples = array!(number in 0..8 => 0.125 * (2 * number + 1) as f32);
    s.mul(s.permute_floats(cast([multiples; 2]), number), factor)
}

/// Scales from a nibble for each half, at `offset`.
#[inline(always)]
fn iq2_scales<S: Permutes>(s: S, span: impl GroupFields<S>, offset: usize) -> [S::Floats; 2] {
    let numbers = array!(half in 0..2 => span.starting_at(offset).bits_from(s, |g| 8 * g + 4 * half));
    array!(half in 0..2 => odd_multiple(s, numbers[half], 0.125, span.f16(s, |_| 0)))
}
