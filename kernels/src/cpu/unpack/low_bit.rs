//! Unpacks the 1-bit, 2-bit, ternary and 4-bit float formats.

use bytemuck::cast;

use super::{IntegerFormat, at, bit_fields, block_nibbles, e4m3_as_f16, factors, integer_formats, per_quarter, read};
use crate::{
    Format,
    cpu::simd::{GROUP_ORDER, LANES, Simd},
};

/// Twice each E2M1 value, raised so that none is negative.
const RAISED_E2M1: [u8; 16] = {
    let (mut raised, mut code) = ([0; 16], 0);
    while code < 16 {
        raised[code] = (Format::DOUBLED_E2M1[code] + 12) as u8;
        code += 1;
    }
    raised
};

integer_formats! {
    Q1_0 { headers: 1, max_code: 15, units: [2.0, -1.0], memory_bound: false,
        header(s, span, _) { s.widen_f16(cast([[[read::<u16>(span, 0); 4], [read(span, 18); 4]]; 2])) }
        codes(run, half) {
            s.expand_bits(per_quarter!(group in run => read(span, group / 4 * 18 + 2 + group % 4 * 4 + 2 * half)), 1)
        }
    }
    Q2_0 { headers: 1, max_code: 15, units: [1.0, -1.0], memory_bound: false,
        header(s, span, _) {
            let scales = [[read::<u16>(span, 0); 2], [read(span, 18); 2], [read(span, 36); 2], [read(span, 54); 2]];
            s.widen_f16(cast([scales; 2]))
        }
        codes(run, half) {
            let words = per_quarter!(group in run => [read::<u32>(span, group / 2 * 18 + 2 + group % 2 * 8 + 4 * half); 4]);
            // Each byte goes to four places, which keep a field each. Folding and looking up moves those down.
            let copies = s.lookup(s.words(cast(words)), s.words(cast([[[0u8; 4], [1; 4], [2; 4], [3; 4]]; 4])));
            let fields = s.and(copies, s.splat_quad(0xC030_0C03));
            let folded = s.or(s.field(fields, [0; 4], 0, 4), s.field(fields, [4; 4], 0, 4));
            s.lookup(s.words(cast([[0u8, 1, 2, 3, 1, 0, 0, 0, 2, 0, 0, 0, 3, 0, 0, 0]; 4])), folded)
        }
    }
    TQ2_0 { headers: 1, max_code: 15, units: [1.0, -1.0], memory_bound: true,
        header(s, span, _) { factors(s, span, [64, 64]) }
        codes(run, half) { bit_fields::<S, 2>(s, span, run, half, 0) }
    }
    TQ1_0 { headers: 1, max_code: 15, units: [1.0, -1.0], memory_bound: false,
        header(s, span, _) { factors(s, span, [52, 52]) }
        codes(run, half) {
            let runs = per_quarter!(group in run => ternary_run(span, 2 * group + half));
            let mut digits: [u8; 64] = cast(s.to_array(s.as_floats(s.quarters([&runs[0].0, &runs[1].0, &runs[2].0, &runs[3].0]))));
            let powers: [u8; 64] = cast([runs[0].1, runs[1].1, runs[2].1, runs[3].1]);
            // A byte is a base-3 fraction. A power of three brings a digit to its top, where thirds tell it.
            for (digit, power) in digits.iter_mut().zip(powers) {
                let fraction = digit.wrapping_mul(power);
                *digit = u8::from(fraction > 85) + u8::from(fraction > 170);
            }
            s.words(cast(digits))
        }
    }
    MXFP4 { headers: 1, max_code: 31, units: [0.5, -6.0], memory_bound: true,
        header(s, span, _) {
            let mut exponents = [0; 8];
            for block in 0..8 {
                exponents[block] = span[17 * block] as i8;
            }
            let exponents = s.and(s.widen_bytes(cast([exponents; 2])), s.splat_quad(0xFF));
            s.bits_to_exponent(s.as_floats(exponents))
        }
        codes(run, half) { s.lookup(s.words(cast([RAISED_E2M1; 4])), block_nibbles(s, &span[1..], 17, run, half)) }
    }
    NVFP4 { headers: 2, max_code: 31, units: [128.0, -1536.0], memory_bound: false,
        header(s, span, half) {
            let mut scales = [0; 8];
            for group in 0..8 {
                // They have no sign, and the code for NaN stands for zero.
                let scale = span[group / 2 * 36 + group % 2 * 2 + half];
                scales[group] = if scale == 0x7F { 0 } else { scale & 0x7F };
            }
            s.widen_f16(cast([e4m3_as_f16(&scales); 2]))
        }
        codes(run, half) {
            let bytes = per_quarter!(group in run => {
                let nibbles: u64 = read(span, group / 2 * 36 + 4 + group % 2 * 16 + 8 * half);
                [nibbles, nibbles >> 4]
            });
            s.lookup(s.words(cast([RAISED_E2M1; 4])), s.field(s.words(cast(bytes)), [0; 4], 0, 4))
        }
    }
}

/// The bytes for one of a TQ1_0 block's sixteen runs of sixteen weights, and the place of each one's digit.
#[inline(always)]
fn ternary_run(span: &[u8], run: usize) -> ([u8; LANES], [u8; LANES]) {
    const POWERS: [u8; 5] = [1, 3, 9, 27, 81];
    match run {
        0..10 => (*at(span, run % 2 * 16), [POWERS[run / 2]; LANES]),
        10..15 => (*at(span, 32), [POWERS[run - 10]; LANES]),
        _ => (cast([read::<u32>(span, 48); 4]), cast([[1u8; 4], [3; 4], [9; 4], [27; 4]])),
    }
}
