//! Quantizes weights a row at a time, and repacks bit-plane matrices.
//!
//! The loops are plain Rust over fixed lanes, so every processor writes the same bytes.

use std::ops::RangeInclusive;

use half::f16;

use crate::{Format, Weight, cpu::dequantize, rotation};

const LANES: usize = 16;
/// Weights that share a scale in Q8_0 and Q4_0.
const BLOCK: usize = 32;
/// The steps tried for a `w4` row, as multiples of its root mean square. A rotated row is close to Gaussian, for which
/// 0.34 is best on average; the row's own tails and rounding luck decide among its neighbours.
const W4_STEPS: [f32; 7] = [0.295, 0.31, 0.325, 0.34, 0.355, 0.37, 0.39];

/// A quantization method for a row of weights. Each writes one [`Format`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// Rotated, in 4 bits, with the clipping that loses least.
    W4,
    /// Rotated, in 8 bits.
    W8,
    /// As ggml writes it.
    Q8_0,
    /// As ggml writes it.
    Q4_0,
    /// A sign and a magnitude of up to this many planes, within [`Planes::COUNTS`].
    Unary(u8),
    /// As floats.
    F32,
}

/// The error for a weight that is infinite or NaN, or too large for its format's scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NotFinite;

impl Encoding {
    /// The format that it writes.
    pub const fn format(self) -> Format {
        match self {
            Encoding::W4 => Format::W4,
            Encoding::W8 => Format::W8,
            Encoding::Q8_0 => Format::Q8_0,
            Encoding::Q4_0 => Format::Q4_0,
            Encoding::Unary(..=7) => Format::W4Plain,
            Encoding::Unary(_) => Format::W8Plain,
            Encoding::F32 => Format::F32,
        }
    }

    /// Whether it can store rows of this length.
    pub const fn takes(self, columns: usize) -> bool {
        matches!(self, Encoding::F32) || columns.is_multiple_of(BLOCK)
    }

    /// Fills `out` with the rows of `weight` from `first` on.
    ///
    /// # Panics
    /// If it does not take such rows, or `out` is not whole rows.
    pub fn encode(self, weight: Weight<'_>, first: usize, out: &mut [u8]) -> Result<(), NotFinite> {
        let row_bytes = self.format().row_bytes(weight.columns());
        assert!(self.takes(weight.columns()) && out.len().is_multiple_of(row_bytes));
        let mut values = vec![0.0; weight.columns()];
        let mut codes = vec![0; weight.columns()];
        for (row, out) in out.chunks_mut(row_bytes).enumerate() {
            dequantize(weight, first + row, &mut values);
            self.encode_row(&mut values, &mut codes, out)?;
        }
        Ok(())
    }

    fn encode_row(self, values: &mut [f32], codes: &mut [i8], out: &mut [u8]) -> Result<(), NotFinite> {
        if self.format().is_rotated() {
            rotation::rotate(values);
        }
        let squares = sum_of(values, |value| value * value);
        if !squares.is_finite() {
            return Err(NotFinite);
        }
        let scale = match self {
            Encoding::W4 => clip_to_four_bits(values, (squares / values.len() as f32).sqrt(), codes),
            Encoding::W8 => quantize_absmax(127.0, values, codes),
            Encoding::Unary(planes) => quantize_absmax(planes.into(), values, codes),
            Encoding::Q8_0 => return write_blocks(values, out, q8_0_block),
            Encoding::Q4_0 => return write_blocks(values, out, q4_0_block),
            Encoding::F32 => {
                out.as_chunks_mut().0.iter_mut().zip(values).for_each(|(out, value)| *out = value.to_le_bytes());
                return Ok(());
            }
        };
        write_scaled_row(scale, codes, out);
        Ok(())
    }
}

#[inline(always)]
fn fold_lanes(values: &[f32], fold: impl Fn(f32, f32) -> f32) -> [f32; LANES] {
    let ((vectors, rest), mut lanes) = (values.as_chunks::<LANES>(), [0.0; LANES]);
    for vector in vectors {
        lanes = std::array::from_fn(|lane| fold(lanes[lane], vector[lane]));
    }
    lanes.iter_mut().zip(rest).for_each(|(lane, &value)| *lane = fold(*lane, value));
    lanes
}

#[inline(always)]
fn sum_of(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    fold_lanes(values, |sum, value| sum + term(value)).iter().sum()
}

fn largest_magnitude(values: &[f32]) -> f32 {
    let larger = |largest: f32, value: f32| if value.abs() > largest { value.abs() } else { largest };
    fold_lanes(values, larger).into_iter().fold(0.0, larger)
}

/// `1 / step`, or zero for a step too small to divide by, which makes every code zero.
fn inverse(step: f32) -> f32 {
    if step.is_normal() { 1.0 / step } else { 0.0 }
}

/// Adding this to a small number leaves no bits for a fraction, and its nearest integer in the lowest ones.
/// Unlike `round_ties_even`, that is a vector instruction on every processor.
const ROUNDER: f32 = 12_582_912.0;

/// Rounds to multiples of the step that takes the largest magnitude to `top`. Returns that step.
fn quantize_absmax(top: f32, values: &[f32], codes: &mut [i8]) -> f32 {
    let step = largest_magnitude(values) / top;
    let factor = inverse(step);
    codes.iter_mut().zip(values).for_each(|(code, value)| *code = (value * factor + ROUNDER).to_bits() as i8);
    step
}

/// Rounds to four bits with the step of least squared error. Returns a scale that makes up for the clipping.
fn clip_to_four_bits(values: &[f32], root_mean_square: f32, codes: &mut [i8]) -> f32 {
    let shifted = |steps: f32| steps.clamp(-8.0, 7.0) + ROUNDER;
    let steps = W4_STEPS.map(|share| share * root_mean_square).into_iter().chain([largest_magnitude(values) / 7.0]);
    let errors = steps.map(|step| {
        let factor = inverse(step);
        let missed = |value: f32| value * factor - (shifted(value * factor) - ROUNDER);
        (step * step * sum_of(values, |value| missed(value) * missed(value)), factor)
    });
    let (_, factor) = errors.min_by(|a, b| a.0.total_cmp(&b.0)).expect("there are steps");
    codes.iter_mut().zip(values).for_each(|(code, value)| *code = shifted(value * factor).to_bits() as i8);
    // Clipping shortens every product by about a percent, and that error would add up from matrix to matrix.
    let overlap = sum_of(values, |value| value * (shifted(value * factor) - ROUNDER));
    if overlap > 0.0 { root_mean_square * root_mean_square * values.len() as f32 / overlap } else { 0.0 }
}

/// Writes a row of a `W` format. The size of `out` says whether codes take four bits or eight.
fn write_scaled_row(scale: f32, codes: &[i8], out: &mut [u8]) {
    let (head, out) = out.split_at_mut(size_of::<f32>());
    head.copy_from_slice(&scale.to_le_bytes());
    if out.len() == codes.len() {
        return out.copy_from_slice(bytemuck::cast_slice(codes));
    }
    out.iter_mut().zip(codes.as_chunks().0).for_each(|(out, &[even, odd])| *out = even as u8 & 15 | (odd as u8) << 4);
}

#[inline(always)]
fn write_blocks(values: &[f32], out: &mut [u8], codes: fn(&[f32; BLOCK], &mut [u8]) -> f32) -> Result<(), NotFinite> {
    let blocks = values.as_chunks().0;
    for (block, out) in blocks.iter().zip(out.chunks_mut(out.len() / blocks.len())) {
        let scale = f16::from_f32(codes(block, &mut out[2..]));
        out[..2].copy_from_slice(&scale.to_le_bytes());
        if !scale.is_finite() {
            return Err(NotFinite);
        }
    }
    Ok(())
}

fn q8_0_block(values: &[f32; BLOCK], out: &mut [u8]) -> f32 {
    let step = largest_magnitude(values) / 127.0;
    let factor = inverse(step);
    // Halves round away from zero.
    let code = |steps: f32| (steps + 0.5f32.next_down().copysign(steps)) as i32 as u8;
    out.iter_mut().zip(values).for_each(|(out, value)| *out = code(value * factor));
    step
}

fn q4_0_block(values: &[f32; BLOCK], out: &mut [u8]) -> f32 {
    let largest = largest_magnitude(values);
    // The side with the largest magnitude gets the code -8, which has no opposite.
    let step = values.iter().find(|value| value.abs() == largest).map_or(0.0, |value| value / -8.0);
    let factor = inverse(step);
    let codes = values.map(|value| (value * factor + 8.5).min(15.0) as u8);
    out.iter_mut().zip(codes.iter().zip(&codes[BLOCK / 2..])).for_each(|(out, (low, high))| *out = low | high << 4);
    step
}

/// A matrix as bit planes: a weight's magnitude is its row's scale times the number of planes with its bit set.
///
/// A row takes `columns.div_ceil(64)` words, and column `j` is bit `j % 64` of word `j / 64`.
#[derive(Clone, Copy, Debug)]
pub struct Planes<'a> {
    /// Inputs of the matrix, a multiple of 32.
    pub columns: usize,
    /// One for each row.
    pub scales: &'a [f32],
    /// Row by row. A set bit makes a weight negative.
    pub signs: &'a [u64],
    /// Plane by plane, each laid out as the signs are. They need not be nested.
    pub magnitudes: &'a [u64],
}

impl Planes<'_> {
    /// How many planes a matrix may have.
    pub const COUNTS: RangeInclusive<u8> = 1..=127;

    /// Converts the weights without loss: to `W4Plain` for up to 7 planes, and to `W8Plain` for more.
    pub fn repack(&self) -> Result<(Format, Vec<u8>), &'static str> {
        let (words, plane) = (self.columns.div_ceil(64), self.signs.len());
        if !Encoding::Unary(1).takes(self.columns) {
            return Err("the number of columns is not a multiple of 32");
        } else if plane == 0 || Some(plane) != words.checked_mul(self.scales.len()) {
            return Err("the signs are not one row of words for each scale");
        } else if !self.scales.iter().all(|scale| scale.is_finite()) {
            return Err("a scale is not a finite number");
        }
        let count = u8::try_from(self.magnitudes.len() / plane).ok();
        let count = count.filter(|count| Self::COUNTS.contains(count) && self.magnitudes.len().is_multiple_of(plane));
        let format = Encoding::Unary(count.ok_or("the magnitudes are not 1 to 127 whole planes")?).format();

        let row_bytes = format.row_bytes(self.columns);
        let mut bytes = vec![0; self.scales.len() * row_bytes];
        let mut codes = vec![0i8; 64 * words];
        for (row, (&scale, out)) in self.scales.iter().zip(bytes.chunks_mut(row_bytes)).enumerate() {
            for (word, codes) in (row * words..).zip(codes.as_chunks_mut::<64>().0) {
                *codes = [0; 64];
                for bits in self.magnitudes[word..].iter().step_by(plane) {
                    codes.iter_mut().enumerate().for_each(|(bit, code)| *code += (bits >> bit & 1) as i8);
                }
                for (bit, code) in codes.iter_mut().enumerate() {
                    if self.signs[word] >> bit & 1 == 1 {
                        *code = -*code;
                    }
                }
            }
            write_scaled_row(scale, &codes[..self.columns], out);
        }
        Ok((format, bytes))
    }
}
