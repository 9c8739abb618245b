//! A group of activations, as the kernels for VBMI read it.

use bytemuck::cast;

use super::fields::lane_of;
use crate::cpu::{
    GROUP,
    encoding::{largest_magnitude, scale_of},
    gemm::groups::{QUADS, SPAN_GROUPS},
    simd::{LANES, Simd},
    unpack::SPAN,
};

/// Which weights of a group share a quad.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Order {
    /// Four neighbours.
    Natural,
    /// Every fourth of a half. They come so from four bytes that each stand for four neighbours.
    Strided,
}

/// The scale of a group of activations.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scale {
    /// It takes the largest to 127. This is for the formats that llama.cpp gives a scale for every 32 activations.
    Exact,
    /// The next power of two, which saves a multiplication. This is for those that it gives one for every 256.
    PowerOfTwo,
}

/// What a weight's code is counted from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Zero {
    /// A weight is `scale * (code - bias)`.
    Bias(u8),
    /// A weight is `scale * code - minimum`.
    Minimum,
}

/// What a format needs to know of each group of activations.
///
/// A record's words are eight quads of codes, a factor, and a term for each part.
/// - The factor is the scale, or for a power of two, that times [`ROUNDER`].
/// - With a bias, a term is where the part's integer sum starts. With a minimum, it is minus the part's total.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Record {
    pub order: Order,
    pub scale: Scale,
    pub zero: Zero,
    /// How many scales a group of weights has: one, or one for each half.
    pub parts: usize,
}

/// An integer below 2^22 that is added to the bits of this, times a power of two, adds itself times that power.
const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

impl Record {
    pub const FACTOR: usize = QUADS;
    pub const TERMS: usize = QUADS + 1;

    #[inline(always)]
    pub const fn words(self) -> usize {
        Record::TERMS + self.parts
    }

    /// The words of the record for these `values`. The last is unused where there is one part.
    #[inline(always)]
    fn encode<S: Simd>(self, s: S, values: &[f32; GROUP]) -> [u32; Record::TERMS + 2] {
        let halves: [[f32; LANES]; 2] = cast(*values);
        let (scale, inverse) = match self.scale {
            Scale::Exact => scale_of(s, &halves),
            Scale::PowerOfTwo => power_of_two_scale(s, &halves),
        };
        let rounded = [s.rounded(s.mul(s.floats(halves[0]), inverse)), s.rounded(s.mul(s.floats(halves[1]), inverse))];
        let mut codes = [s.narrow_i8(rounded[0]), s.narrow_i8(rounded[1])];
        if self.order == Order::Strided {
            for half in &mut codes {
                let natural = *half;
                for index in 0..LANES {
                    half[index] = natural[index % 4 * 4 + index / 4];
                }
            }
        }
        let sums = match self.parts {
            1 => [s.sum(s.add(rounded[0], rounded[1])), 0.0],
            _ => [s.sum(rounded[0]), s.sum(rounded[1])],
        };
        let (factor, start) = match self.scale {
            Scale::Exact => (scale, 0),
            Scale::PowerOfTwo => (scale * ROUNDER, (scale * ROUNDER).to_bits()),
        };
        let mut words = [0; Record::TERMS + 2];
        words[..QUADS].copy_from_slice(&cast::<_, [u32; QUADS]>(codes));
        words[Record::FACTOR] = factor.to_bits();
        for part in 0..2 {
            words[Record::TERMS + part] = match self.zero {
                Zero::Bias(bias) => start.wrapping_sub((sums[part] as i32).wrapping_mul(bias.into()) as u32),
                Zero::Minimum => (-scale * sums[part]).to_bits(),
            };
        }
        words
    }

    /// Writes group `index` of a row in which one record follows another.
    ///
    /// # Safety
    /// The row must have that record, and no other thread may use it.
    #[inline(always)]
    pub unsafe fn write<S: Simd>(self, s: S, row: *mut u32, index: usize, values: &[f32; GROUP]) {
        let words = self.encode(s, values);
        // SAFETY: the caller vouches for the record.
        unsafe {
            let record = row.add(index * self.words());
            record.copy_from_nonoverlapping(words.as_ptr(), Record::TERMS + 1);
            if self.parts == 2 {
                record.add(Record::TERMS + 1).write(words[Record::TERMS + 1]);
            }
        }
    }

    /// Writes group `index` of a row in which sixteen records lie side by side, with a line for each of their words.
    /// A last span without a partner fills the lanes of both.
    ///
    /// # Safety
    /// The row must have that record, and no other thread may use it.
    #[inline(always)]
    pub unsafe fn write_in_lane<S: Simd>(
        self,
        s: S,
        row: *mut u32,
        [index, columns]: [usize; 2],
        values: &[f32; GROUP],
    ) {
        let words = self.encode(s, values);
        let paired_groups = columns.div_ceil(SPAN) / 2 * LANES;
        let partner = if index < paired_groups { 0 } else { lane_of(1, 0) };
        let first = index / LANES * self.words() * LANES + lane_of(index / SPAN_GROUPS % 2, index % SPAN_GROUPS);
        for word in 0..words.len() {
            if word < Record::TERMS + 1 || self.parts == 2 {
                // SAFETY: the caller vouches for the record, and no group owns a partner's lane.
                unsafe {
                    row.add(first + word * LANES).write(words[word]);
                    row.add(first + word * LANES + partner).write(words[word]);
                }
            }
        }
    }
}

/// The least power of two that brings the values within 127, and its inverse. It is infinite if one of them is not finite.
#[inline(always)]
fn power_of_two_scale<S: Simd>(s: S, values: &[[f32; LANES]]) -> (f32, S::Floats) {
    const MANTISSA: u32 = (1 << 23) - 1;
    // Anything below 127.5 rounds to a code that fits. The floor keeps products of zeros from being subnormal.
    let least = (largest_magnitude(s, values) * (1.0 / 127.49)).max(1e-30);
    let bits = (least.to_bits() + MANTISSA) & !MANTISSA;
    let inverse = f32::from_bits((2 * 1f32.to_bits()).saturating_sub(bits));
    (f32::from_bits(bits), s.splat(inverse))
}
