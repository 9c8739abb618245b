//! Unpacks the IQ1, IQ2 and IQ3 formats, whose codes name runs of four or eight weights in a codebook.
//!
//! The codebooks are those that ggml defines in `ggml-common.h`. Their files give each entry as digits, one for
//! each weight, which count that format's levels from the lowest.

use bytemuck::{Pod, Zeroable, cast, from_bytes};

use super::{IntegerFormat, at, factors, integer_formats, per_quarter, read};
use crate::{
    Format,
    cpu::simd::{GROUP_ORDER, LANES, SIGNED, Simd},
};

const fn parse<const ENTRIES: usize, const WEIGHTS: usize>(text: &[u8]) -> [[u8; WEIGHTS]; ENTRIES] {
    assert!(text.len() == ENTRIES * (WEIGHTS + 1));
    let (mut entries, mut digit) = ([[0; WEIGHTS]; ENTRIES], 0);
    while digit < ENTRIES * WEIGHTS {
        entries[digit / WEIGHTS][digit % WEIGHTS] = text[digit + digit / WEIGHTS] - b'0';
        digit += 1;
    }
    entries
}

macro_rules! codebooks {
    ($($name:ident: [$entry:ty; $count:literal] = $file:literal;)*) => {$(
        pub(crate) static $name: [$entry; $count] = {
            let digits = parse::<$count, { size_of::<$entry>() }>(include_bytes!($file));
            let (mut entries, mut entry) = ([0; $count], 0);
            while entry < $count {
                entries[entry] = <$entry>::from_ne_bytes(digits[entry]);
                entry += 1;
            }
            entries
        };
    )*};
}

codebooks! {
    IQ1_BOOK: [u64; 2048] = "codebooks/iq1.txt";
    IQ2_XXS_BOOK: [u64; 256] = "codebooks/iq2_xxs.txt";
    IQ2_XS_BOOK: [u64; 512] = "codebooks/iq2_xs.txt";
    IQ2_S_BOOK: [u64; 1024] = "codebooks/iq2_s.txt";
    IQ3_XXS_BOOK: [u32; 256] = "codebooks/iq3_xxs.txt";
    IQ3_S_BOOK: [u32; 512] = "codebooks/iq3_s.txt";
}

// The code for each level, and then for each level whose sign bit is set.
/// Eight times -1, 0 and 1, shifted up or down by an eighth, and raised by 9.
const IQ1_CODES: [[i8; 8]; 2] = [[2, 10, 18, 0, 0, 0, 0, 0], [0, 8, 16, 0, 0, 0, 0, 0]];
const IQ2_CODES: [[i8; 8]; 2] = [[8, 25, 43, 0, 0, 0, 0, 0], [-8, -25, -43, 0, 0, 0, 0, 0]];
/// The levels are 4, 12, 20, 28, 36, 44, 52 and 62. They are halved, and raised by 31.
const IQ3_XXS_CODES: [[i8; 8]; 2] = [[33, 37, 41, 45, 49, 53, 57, 62], [29, 25, 21, 17, 13, 9, 5, 0]];

/// `$value` for each eight weights of a vector, which are number `$eighth` in their span.
macro_rules! per_eight {
    ($run:ident, $half:ident, |$eighth:ident| $value:expr) => {
        per_quarter!(group in $run => [{ let $eighth = 4 * group + 2 * $half; $value }, { let $eighth = 4 * group + 2 * $half + 1; $value }])
    };
}

/// The codes for the `levels` of a vector, whose `signs` are 8 or zero.
#[inline(always)]
fn signed_levels<S: Simd>(s: S, codes: [[i8; 8]; 2], levels: S::Bytes, signs: S::Bytes) -> S::Bytes {
    s.lookup(s.words(cast([codes; 4])), s.or(levels, signs))
}

/// `value` for each negative weight of a vector, given a bit for each weight of the span.
#[inline(always)]
fn signs<S: Simd>(s: S, bits: [u32; 8], run: usize, half: usize, value: u8) -> S::Bytes {
    // Even quarters hold groups of the span's first half, and odd ones those of its second.
    const { assert!(matches!(GROUP_ORDER, [[0..4, 4..8, 0..4, 4..8], [0..4, 4..8, 0..4, 4..8]])) };
    let places = per_eight!(run, half, |eighth| [(eighth % 16) as u8; 8]);
    s.own_bits(s.lookup(s.twice(bits), s.words(cast(places))), value)
}

/// Which of a span's runs of four weights lies in a lane of a vector.
#[inline(always)]
fn four_in(run: usize, half: usize, lane: usize) -> usize {
    8 * GROUP_ORDER[run][lane / 4] + 4 * half + lane % 4
}

/// A header: the f16 `$factor` times one more than twice each group's `$number`.
macro_rules! odd_multiples {
    ($s:ident, $factor:expr, |$group:ident| $number:expr) => {{
        let mut numbers = [0u32; LANES];
        for $group in 0..8 {
            numbers[$group] = 2 * $number + 1;
            numbers[8 + $group] = numbers[$group];
        }
        $s.mul($s.integers_to_floats($s.words(numbers)), $factor)
    }};
}

integer_formats! {
    IQ1_S { headers: 1, max_code: 15, units: [1.0, -0.125], memory_bound: false,
        header(s, span, _) {
            // The levels stand for -1, 0 and 1, and the group's top bit shifts them up or down by an eighth.
            let (words, mut eighths): ([u16; 8], _) = (read(span, 34), [1u32; LANES]);
            for group in 0..8 {
                eighths[8 + group] = 7 + (u32::from(words[group]) >> 14 & 2);
            }
            let scales = odd_multiples!(s, factors(s, span, [0, 0]), |group| u32::from(words[group]) >> 12 & 7);
            s.mul(scales, s.integers_to_floats(s.words(eighths)))
        }
        codes(run, half) {
            s.words(cast(per_eight!(run, half, |eighth| {
                let low = read_scalar(&span[2 + eighth]);
                IQ1_BOOK[index(low, read::<u16>(span, 34 + eighth / 4 * 2) >> (eighth % 4 * 3) & 7)]
            })))
        }
    }
    IQ1_M { headers: 2, max_code: 31, units: [0.125, -1.125], memory_bound: false,
        header(s, span, half) {
            // Four words hold four 3-bit scales each, under a nibble of the block's f16.
            let words: [u16; 4] = read(span, 48);
            let factor = words[0] >> 12 | words[1] >> 12 << 4 | words[2] >> 12 << 8 | words[3] >> 12 << 12;
            odd_multiples!(s, s.widen_f16([factor; LANES]), |group| u32::from(words[group / 2]) >> (group % 2 * 6 + 3 * half) & 7)
        }
        codes(run, half) {
            // Each eight weights have a nibble: three more bits of their index, under the direction of their shift.
            let levels = per_eight!(run, half, |eighth| entry_of::<_, _, 2>(&IQ1_BOOK, span, &span[32..], eighth));
            let places = per_eight!(run, half, |eighth| [(eighth / 2) as u8; 8]);
            let bytes = s.lookup(s.quarters([at(span, 32); 4]), s.words(cast(places)));
            let [low, high] = [s.field(bytes, [3; 4], 3, 1), s.field(bytes, [7; 4], 3, 1)];
            let [first, second] = [s.words(cast([[!0u64, 0]; 4])), s.words(cast([[0u64, !0]; 4]))];
            signed_levels(s, IQ1_CODES, s.words(cast(levels)), s.or(s.and(low, first), s.and(high, second)))
        }
    }
    IQ2_XXS { headers: 1, max_code: SIGNED, units: [0.125, 0.0], memory_bound: false,
        header(s, span, _) { odd_multiples!(s, factors(s, span, [0, 0]), |group| read::<u32>(span, 6 + 8 * group) >> 28) }
        codes(run, half) {
            let levels = per_eight!(run, half, |eighth| {
                IQ2_XXS_BOOK[usize::from(read_scalar(&span[2 + eighth / 4 * 8 + eighth % 4]))]
            });
            let (pairs, mut words): ([[u32; 2]; 8], _) = (read(span, 2), [0; 8]);
            for group in 0..8 {
                words[group] = pairs[group][1];
            }
            let negative = signs(s, with_parity(spread_sevens(words)), run, half, 8);
            signed_levels(s, IQ2_CODES, s.words(cast(levels)), negative)
        }
    }
    IQ2_XS { headers: 2, max_code: SIGNED, units: [0.125, 0.0], memory_bound: false,
        header(s, span, half) {
            odd_multiples!(s, factors(s, span, [0, 0]), |group| u32::from(span[66 + group]) >> (4 * half) & 15)
        }
        codes(run, half) {
            let levels = per_eight!(run, half, |eighth| {
                IQ2_XS_BOOK[usize::from(read_scalar(from_bytes::<Unaligned>(&span[2 + 2 * eighth..][..2])).0 & 511)]
            });
            // Seven signs lie above each index. Those of every second eight entries move between the eight before.
            let earlier = s.to_array(s.as_floats(s.quarters([at(span, 2), at(span, 34), at(span, 2), at(span, 34)])));
            let later = s.to_array(s.as_floats(s.quarters([at(span, 18), at(span, 50), at(span, 18), at(span, 50)])));
            let mut sevens = [0; 8];
            for word in 0..8 {
                sevens[word] = earlier[word].to_bits() >> 9 & 0x007F_007F | later[word].to_bits() >> 1 & 0x7F00_7F00;
            }
            let places = per_eight!(run, half, |eighth| [(eighth % 8 * 2 + eighth / 8 % 2) as u8; 8]);
            let negative = s.own_bits(s.lookup(s.twice(with_parity(sevens)), s.words(cast(places))), 8);
            signed_levels(s, IQ2_CODES, s.words(cast(levels)), negative)
        }
    }
    IQ2_S { headers: 2, max_code: SIGNED, units: [0.125, 0.0], memory_bound: false,
        header(s, span, half) {
            odd_multiples!(s, factors(s, span, [0, 0]), |group| u32::from(span[74 + group]) >> (4 * half) & 15)
        }
        codes(run, half) {
            let levels = per_eight!(run, half, |eighth| {
                let low = read_scalar(&span[2 + eighth]);
                IQ2_S_BOOK[index(low, u16::from(span[66 + eighth / 4]) >> (eighth % 4 * 2) & 3)]
            });
            signed_levels(s, IQ2_CODES, s.words(cast(levels)), signs(s, read(span, 34), run, half, 8))
        }
    }
    IQ3_XXS { headers: 1, max_code: 63, units: [0.5, -15.5], memory_bound: false,
        header(s, span, _) { odd_multiples!(s, factors(s, span, [0, 0]), |group| read::<u32>(span, 66 + 4 * group) >> 28) }
        codes(run, half) {
            let levels = s.collect(#[inline(always)] |lane| {
                IQ3_XXS_BOOK[usize::from(read_scalar(&span[2 + four_in(run, half, lane)]))]
            });
            signed_levels(s, IQ3_XXS_CODES, levels, signs(s, with_parity(spread_sevens(read(span, 66))), run, half, 8))
        }
    }
    IQ3_S { headers: 1, max_code: 15, units: [2.0, -15.0], memory_bound: false,
        header(s, span, _) { odd_multiples!(s, factors(s, span, [0, 0]), |group| read::<u32>(span, 106) >> (4 * group) & 15) }
        codes(run, half) {
            // The levels are the odd numbers to 15. Raised by 15 and halved, they are 8 to 15, and their negatives 7 to 0.
            let levels = s.collect(#[inline(always)] |lane| {
                entry_of::<_, _, 8>(&IQ3_S_BOOK, &span[2..], &span[66..], four_in(run, half, lane))
            });
            s.xor(s.or(levels, s.splat_quad(0x0808_0808)), signs(s, read(span, 74), run, half, 15))
        }
    }
}

#[inline(always)]
fn index(low: u8, high: u16) -> usize {
    usize::from(low) | usize::from(high) << 8
}

/// Entry number `entry` of a span. Its index is a byte of `low` under a few bits of `high`, `PER_BYTE` of which share a byte.
#[inline(always)]
fn entry_of<T: Copy, const ENTRIES: usize, const PER_BYTE: usize>(
    book: &[T; ENTRIES],
    low: &[u8],
    high: &[u8],
    entry: usize,
) -> T {
    // Adding the higher bits from a table takes one step instead of three.
    let higher: &[[u32; PER_BYTE]; 256] = &const {
        assert!(ENTRIES.is_power_of_two() && ENTRIES >= 256);
        let (mut table, mut index) = ([[0; PER_BYTE]; 256], 0);
        while index < 256 * PER_BYTE {
            let (byte, place) = (index / PER_BYTE, index % PER_BYTE);
            table[byte][place] = ((byte >> (8 / PER_BYTE * place) << 8) % ENTRIES) as u32;
            index += 1;
        }
        table
    };
    let index = u32::from(read_scalar(&low[entry])) + higher[usize::from(high[entry / PER_BYTE])][entry % PER_BYTE];
    // SAFETY: the table holds multiples of 256 below the book's length, to which a byte was added.
    unsafe { *book.get_unchecked(index as usize) }
}

/// A `u16` at any address.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
struct Unaligned(u16);

/// Reads an index with a scalar load. The optimiser would move several through a vector, three times as slowly.
#[inline(always)]
fn read_scalar<T: Copy>(index: &T) -> T {
    // SAFETY: a reference can be read.
    unsafe { std::ptr::read_volatile(index) }
}

/// Moves the four lowest runs of seven bits of each word into its bytes.
#[inline(always)]
fn spread_sevens(mut words: [u32; 8]) -> [u32; 8] {
    for word in &mut words {
        let pairs = *word & 0x3FFF | *word << 2 & 0x3FFF_0000;
        *word = pairs & 0x007F_007F | pairs << 1 & 0x7F00_7F00;
    }
    words
}

/// Sets the top bit of each byte of seven signs, so that an even number of its bits are set.
#[inline(always)]
fn with_parity(mut words: [u32; 8]) -> [u32; 8] {
    for word in &mut words {
        let twos = *word ^ *word << 4;
        let fours = twos ^ twos << 2;
        *word |= (fours ^ fours << 1) & 0x8080_8080;
    }
    words
}
