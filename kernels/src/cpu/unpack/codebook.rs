//! The IQ1, IQ2 and IQ3 formats, whose codes name runs of four or eight weights in a codebook.
//!
//! The codebooks are those that ggml defines in `ggml-common.h`. Their files give each entry as digits, one for
//! each weight, which count that format's levels from the lowest.

use bytemuck::cast;

use super::{IntegerFormat, at, factors, integer_formats, per_quarter, read};
use crate::{
    Format,
    cpu::simd::{GROUPS, LANES, SIGNED, Simd},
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
        static $name: [$entry; $count] = {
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
fn coded<S: Simd>(s: S, codes: [[i8; 8]; 2], levels: S::Bytes, signs: S::Bytes) -> S::Bytes {
    s.lookup(s.words(cast([codes; 4])), s.or(levels, signs))
}

/// A vector of codes, from an entry of levels and a byte of signs for each eight weights.
macro_rules! signed_levels {
    ($s:ident, $run:ident, $half:ident, $codes:ident, |$eighth:ident| $levels:expr, $signs:expr) => {{
        let levels = $s.words(cast(per_eight!($run, $half, |$eighth| $levels)));
        coded($s, $codes, levels, $s.expand_bits(cast(per_eight!($run, $half, |$eighth| $signs)), 8))
    }};
}

/// `value` for each negative weight of a vector, where a span's signs are 32 bytes in a row.
#[inline(always)]
fn stored_signs<S: Simd>(s: S, signs: &[u8], run: usize, half: usize, value: u8) -> S::Bytes {
    let places = per_eight!(run, half, |eighth| [(eighth % 16) as u8; 8]);
    let bytes = s.quarters(per_quarter!(group in run => at(signs, group / 4 * 16)));
    s.own_bits(s.lookup(bytes, s.words(cast(places))), value)
}

/// Which of a span's runs of four weights lies in a lane of a vector.
#[inline(always)]
fn four_in(run: usize, half: usize, lane: usize) -> usize {
    8 * GROUPS[run][lane / 4] + 4 * half + lane % 4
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
    IQ1_S { headers: 1, max_code: 31, units: [0.125, -1.125], memory_bound: false,
        header(s, span, _) {
            odd_multiples!(s, factors(s, span, [0, 0]), |group| u32::from(read::<u16>(span, 34 + 2 * group)) >> 12 & 7)
        }
        codes(run, half) {
            signed_levels!(s, run, half, IQ1_CODES,
                |eighth| IQ1_BOOK[index(alone(&span[2 + eighth]), read::<u16>(span, 34 + eighth / 4 * 2) >> (eighth % 4 * 3) & 7)],
                (span[35 + eighth / 4 * 2] as i8 >> 7) as u8)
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
            signed_levels!(s, run, half, IQ1_CODES,
                |eighth| IQ1_BOOK[index(alone(&span[eighth]), u16::from(span[32 + eighth / 2]) >> (eighth % 2 * 4) & 7)],
                ((span[32 + eighth / 2] << (4 - eighth % 2 * 4)) as i8 >> 7) as u8)
        }
    }
    IQ2_XXS { headers: 1, max_code: SIGNED, units: [0.125, 0.0], memory_bound: false,
        header(s, span, _) { odd_multiples!(s, factors(s, span, [0, 0]), |group| read::<u32>(span, 6 + 8 * group) >> 28) }
        codes(run, half) {
            signed_levels!(s, run, half, IQ2_CODES,
                |eighth| IQ2_XXS_BOOK[usize::from(span[2 + eighth / 4 * 8 + eighth % 4])],
                even_signs(read::<u32>(span, 6 + eighth / 4 * 8) >> (eighth % 4 * 7)))
        }
    }
    IQ2_XS { headers: 2, max_code: SIGNED, units: [0.125, 0.0], memory_bound: false,
        header(s, span, half) {
            odd_multiples!(s, factors(s, span, [0, 0]), |group| u32::from(span[66 + group]) >> (4 * half) & 15)
        }
        codes(run, half) {
            signed_levels!(s, run, half, IQ2_CODES,
                |eighth| IQ2_XS_BOOK[usize::from(read::<u16>(span, 2 + 2 * eighth) & 511)],
                even_signs(u32::from(span[3 + 2 * eighth] >> 1)))
        }
    }
    IQ2_S { headers: 2, max_code: SIGNED, units: [0.125, 0.0], memory_bound: false,
        header(s, span, half) {
            odd_multiples!(s, factors(s, span, [0, 0]), |group| u32::from(span[74 + group]) >> (4 * half) & 15)
        }
        codes(run, half) {
            let levels = per_eight!(run, half, |eighth| {
                IQ2_S_BOOK[index(alone(&span[2 + eighth]), u16::from(span[66 + eighth / 4]) >> (eighth % 4 * 2) & 3)]
            });
            coded(s, IQ2_CODES, s.words(cast(levels)), stored_signs(s, &span[34..], run, half, 8))
        }
    }
    IQ3_XXS { headers: 1, max_code: 63, units: [0.5, -15.5], memory_bound: false,
        header(s, span, _) { odd_multiples!(s, factors(s, span, [0, 0]), |group| read::<u32>(span, 66 + 4 * group) >> 28) }
        codes(run, half) {
            let levels = s.collect(#[inline(always)] |lane| IQ3_XXS_BOOK[usize::from(alone(&span[2 + four_in(run, half, lane)]))]);
            let signs = per_eight!(run, half, |eighth| even_signs(read::<u32>(span, 66 + eighth / 4 * 4) >> (eighth % 4 * 7)));
            coded(s, IQ3_XXS_CODES, levels, s.expand_bits(cast(signs), 8))
        }
    }
    IQ3_S { headers: 1, max_code: 15, units: [2.0, -15.0], memory_bound: false,
        header(s, span, _) { odd_multiples!(s, factors(s, span, [0, 0]), |group| read::<u32>(span, 106) >> (4 * group) & 15) }
        codes(run, half) {
            // The levels are the odd numbers to 15. Raised by 15 and halved, they are 8 to 15, and their negatives 7 to 0.
            let levels = s.collect(#[inline(always)] |lane| iq3_s_entry(span, four_in(run, half, lane)));
            s.xor(s.or(levels, s.splat_quad(0x0808_0808)), stored_signs(s, &span[74..], run, half, 15))
        }
    }
}

#[inline(always)]
fn index(low: u8, high: u16) -> usize {
    usize::from(low) | usize::from(high) << 8
}

#[inline(always)]
fn iq3_s_entry(span: &[u8], entry: usize) -> u32 {
    // A byte holds eight indices' ninth bits. Adding them from a table takes one step instead of three.
    static NINTH_BITS: [[u32; 8]; 256] = {
        let (mut bits, mut index) = ([[0; 8]; 256], 0);
        while index < 256 * 8 {
            bits[index / 8][index % 8] = ((index / 8) as u32 >> (index % 8) & 1) << 8;
            index += 1;
        }
        bits
    };
    let index = u32::from(alone(&span[2 + entry])) + NINTH_BITS[usize::from(span[66 + entry / 8])][entry % 8];
    // SAFETY: an index is a byte under one more bit.
    unsafe { *IQ3_S_BOOK.get_unchecked(index as usize) }
}

/// Reads an index by itself. The optimiser would move several through a vector, which takes three times as long.
#[inline(always)]
fn alone<T: Copy>(index: &T) -> T {
    // SAFETY: a reference can be read.
    unsafe { std::ptr::read_volatile(index) }
}

/// The lowest seven bits, under an eighth that makes their count even.
#[inline(always)]
fn even_signs(bits: u32) -> u8 {
    static COMPLETED: [u8; 128] = {
        let (mut completed, mut bits) = ([0; 128], 0);
        while bits < 128 {
            completed[bits] = (bits as u32 | bits.count_ones() << 7) as u8;
            bits += 1;
        }
        completed
    };
    COMPLETED[bits as usize % 128]
}
