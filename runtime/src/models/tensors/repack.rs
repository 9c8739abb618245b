//! Repacks formats that no kernel reads into GGUF's formats, without loss.

use half::f16;

use super::{stack::write, *};
use crate::checkpoint::gguf::wide_q2_0;

/// Bytes of codes in a block of MXFP4, and in one of Q2_0.
pub const CODE_BYTES: usize = 16;

fn bytes(extent: &Extent) -> &[u8] {
    &extent.file.bytes()[extent.offset..]
}

/// MXFP4 from safetensors, where a byte holds two neighbours. In GGUF it holds values `i` and `i + 16`.
/// Of each `turns` rows, it takes the one at `turn`.
pub fn mxfp4(
    codes: Location,
    exponents: Location,
    [rows, columns]: [usize; 2],
    [turn, turns]: [usize; 2],
) -> MatrixStack {
    let form = MatrixForm { format: Format::MXFP4, rows: rows / turns, columns, scale_tile: None };
    let blocks = columns / Format::MXFP4.block_weights();
    let work = move |from: Vec<Vec<Extent>>| {
        write(form, &from[0], |index, out| {
            let codes = bytes(&from[0][index]).as_chunks::<CODE_BYTES>().0.chunks(blocks);
            let rows = codes.zip(bytes(&from[1][index]).chunks(blocks)).skip(turn).step_by(turns);
            let stored = rows.flat_map(|(codes, exponents)| codes.iter().zip(exponents));
            for (block, (codes, &exponent)) in out.as_chunks_mut::<{ 1 + CODE_BYTES }>().0.iter_mut().zip(stored) {
                block[0] = exponent;
                let (early, late) = codes.split_at(CODE_BYTES / 2);
                for (pair, (early, late)) in block[1..].as_chunks_mut().0.iter_mut().zip(early.iter().zip(late)) {
                    *pair = [early & 0x0f | late << 4, early >> 4 | late & 0xf0];
                }
            }
        })
    };
    MatrixStack { form, location: Location::made_from(vec![codes, exponents], work) }
}

/// Q2_0 from blocks twice as long, which one program writes with the scale first and another with the scale last.
pub fn wide_q2_0(name: &str, blocks: Location, [rows, columns]: [usize; 2]) -> MatrixStack {
    let form = MatrixForm { format: Format::Q2_0, rows, columns, scale_tile: None };
    let name = name.to_owned();
    let count = rows * columns / wide_q2_0::WEIGHTS;
    let work = move |from: Vec<Vec<Extent>>| {
        let blocks = |index: usize| &bytes(&from[0][index]).as_chunks::<{ wide_q2_0::BYTES }>().0[..count];
        // Codes that are mistaken for a scale make it negative in about a third of the blocks.
        let has_scales_at = |at: usize| {
            let mut scales =
                (0..from[0].len()).flat_map(blocks).map(|block| f16::from_le_bytes([block[at], block[at + 1]]));
            scales.all(|scale| scale.is_finite() && scale.is_sign_positive())
        };
        let scale_leads = has_scales_at(0);
        if scale_leads == has_scales_at(2 * CODE_BYTES) {
            return Err(Problem::Invalid(format!("the blocks of tensor `{name}` do not show where their scales are")));
        }
        write(form, &from[0], |index, out| {
            for (halves, block) in out.chunks_exact_mut(2 * Format::Q2_0.block_bytes()).zip(blocks(index)) {
                let (scale, codes) =
                    if scale_leads { block.split_at(2) } else { (&block[2 * CODE_BYTES..], &block[..2 * CODE_BYTES]) };
                for (half, codes) in halves.chunks_exact_mut(Format::Q2_0.block_bytes()).zip(codes.chunks(CODE_BYTES)) {
                    half[..2].copy_from_slice(scale);
                    for (out, &byte) in half[2..].iter_mut().zip(codes) {
                        // Where the scale comes last, code 3 means zero, which is Q2_0's code 1.
                        *out = if scale_leads { byte } else { byte & !((byte & 0x55) << 1) };
                    }
                }
            }
        })
    };
    MatrixStack { form, location: Location::made_from(vec![blocks], work) }
}

/// F32 from bytes that are each the exponent of a power of two, plus 127.
pub fn powers_of_two(exponents: Location, [rows, columns]: [usize; 2]) -> MatrixStack {
    let form = MatrixForm { format: Format::F32, rows, columns, scale_tile: None };
    let work = move |from: Vec<Vec<Extent>>| {
        write(form, &from[0], |index, out| {
            for (out, &exponent) in out.as_chunks_mut().0.iter_mut().zip(bytes(&from[0][index])) {
                *out = (2f64.powi(i32::from(exponent) - 127) as f32).to_le_bytes();
            }
        })
    };
    MatrixStack { form, location: Location::made_from(vec![exponents], work) }
}

/// F32 from integers of `integer_bytes` each. Those of a row must be different, and below `experts`.
pub fn expert_numbers(
    name: &str,
    (table, integer_bytes): (Location, usize),
    [rows, columns]: [usize; 2],
    experts: usize,
) -> MatrixStack {
    let form = MatrixForm { format: Format::F32, rows, columns, scale_tile: None };
    let name = name.to_owned();
    let work = move |from: Vec<Vec<Extent>>| {
        let invalid = |what: String| Problem::Invalid(format!("tensor `{name}` {what}"));
        let Extent { file, offset, .. } = &from[0][0];
        // A container checks the size only of the types that kernels read.
        let stored = file.bytes().get(*offset..).and_then(|rest| rest.get(..rows * columns * integer_bytes));
        let stored = stored.ok_or_else(|| invalid("is cut short".into()))?;
        let number = |bytes: &[u8]| bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte));
        let numbers: Vec<u64> = stored.chunks(integer_bytes).map(number).collect();
        let is_wrong = |row: &[u64]| (0..columns).any(|at| row[at] >= experts as u64 || row[..at].contains(&row[at]));
        if let Some(token) = numbers.chunks(columns).position(is_wrong) {
            return Err(invalid(format!("does not name {columns} different experts of {experts} for token {token}")));
        }
        write(form, &from[0], |_, out| {
            for (out, &number) in out.as_chunks_mut().0.iter_mut().zip(&numbers) {
                *out = (number as f32).to_le_bytes();
            }
        })
    };
    MatrixStack { form, location: Location::made_from(vec![table], work) }
}
