//! Quantizes activations for the VBMI kernels, into one record for each group of 32.

use bytemuck::{Zeroable, cast};

use super::{array, fields::lane_of};
use crate::cpu::{
    GROUP,
    matmul::{
        encoding::magnitudes,
        gemm::groups::{QUADS, SPAN_GROUPS},
    },
    simd::{LANES, Line, Permutes, Simd},
    unpack::{SPAN, line_at},
};

/// Which four codes of a group share a 32-bit lane.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum QuadOrder {
    /// Four neighbours.
    Natural,
    /// Every fourth of a half. They come so from four bytes that each stand for four neighbours.
    Strided,
}

/// How the scale of a group of activations is chosen.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ScaleKind {
    /// It takes the largest to 127. This is for the formats that llama.cpp gives a scale for every 32 activations.
    Exact,
    /// The next power of two, which saves a multiplication. This is for those that it gives one for every 256.
    PowerOfTwo,
}

/// The kind of zero point that a format's codes have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ZeroPoint {
    /// A weight is `scale * (code - bias)`.
    Bias(u8),
    /// A weight is `scale * code - minimum`.
    Minimum,
}

/// The layout of a record, which is one group of quantized activations, for the weights of some format.
///
/// A record's words are eight quads of codes, a factor, and a term for each part.
/// - The factor is the scale, or for a power of two, that times [`ROUNDER`].
/// - With a bias, a term is where the part's integer sum starts. With a minimum, it is minus the part's total.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct RecordLayout {
    pub order: QuadOrder,
    pub scale: ScaleKind,
    pub zero: ZeroPoint,
    /// How many scales a group of weights has: one, or one for each half.
    pub parts: usize,
}

/// An integer below 2^22 that is added to the bits of this, times a power of two, adds itself times that power.
const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

impl RecordLayout {
    pub const FACTOR: usize = QUADS;
    pub const TERMS: usize = QUADS + 1;

    #[inline(always)]
    pub const fn words(self) -> usize {
        RecordLayout::TERMS + self.parts
    }

    /// Encodes `groups`. `place` gives each one's row, and its index there. A row has one record after another, or if
    /// `in_lanes`, sixteen side by side with a line for each of their words.
    ///
    /// # Safety
    /// The rows must have those records, and no other thread may use them.
    #[inline(always)]
    pub unsafe fn write<S: Permutes>(
        self,
        s: S,
        groups: &[[f32; GROUP]],
        place: impl Fn(usize) -> (*mut u8, usize),
        in_lanes: bool,
        columns: usize,
    ) {
        let mut batch = PendingRecords::zeroed();
        for (chunk_index, groups) in groups.chunks(LANES).enumerate() {
            if !in_lanes {
                // A prompt's records outgrow the caches, and stores to them would wait one by one.
                for group in 0..groups.len() {
                    let (row, index) = place(chunk_index * LANES + group);
                    s.prefetch(row.wrapping_add((index + 2) * self.words() * size_of::<u32>()));
                }
            }
            self.encode(s, groups, &mut batch);
            for group in 0..groups.len() {
                let (row, index) = place(chunk_index * LANES + group);
                let row = row.cast::<u32>();
                // SAFETY: the caller vouches for the record.
                unsafe {
                    match in_lanes {
                        true => self.write_in_lane(&batch, group, row, [index, columns]),
                        false => self.write_in_order(&batch, group, row.add(index * self.words())),
                    }
                }
            }
        }
    }

    /// Encodes up to sixteen groups. Their scales and sums are found together, since each alone is a long chain of steps.
    #[inline(always)]
    fn encode<S: Permutes>(self, s: S, groups: &[[f32; GROUP]], batch: &mut PendingRecords) {
        for (line, values) in batch.lines[0].iter_mut().zip(groups) {
            line.0 = s.to_array(magnitudes(s, values.as_chunks().0));
        }
        let scales = self.scale.for_magnitudes(s, largest_each(s, &batch.lines[0], groups.len()));
        let inverses = s.to_array(s.div(s.splat(1.0), scales));
        let places = line_at(s, &LOWEST_BYTES[self.order as usize]);
        for (group, values) in groups.iter().enumerate() {
            let halves: [[f32; LANES]; 2] = cast(*values);
            let inverse = s.splat(inverses[group]);
            // Each lane's lowest byte is then its code.
            let raised = array!(half in 0..2 => s.mul_add(s.floats(halves[half]), inverse, s.splat(ROUNDER)));
            let codes = s.permute_two([s.as_bytes(raised[0]), s.as_bytes(raised[1])], places);
            batch.quads[group] = cast::<_, [_; 2]>(s.to_array(s.as_floats(codes)))[0];
            let rounded = array!(half in 0..2 => s.sub(raised[half], s.splat(ROUNDER)));
            batch.lines[0][group].0 =
                s.to_array(if self.parts == 1 { s.add(rounded[0], rounded[1]) } else { rounded[0] });
            batch.lines[1][group].0 = s.to_array(rounded[1]);
        }
        let (factors, starts) = match self.scale {
            ScaleKind::Exact => (scales, s.zeros()),
            ScaleKind::PowerOfTwo => (s.mul(scales, s.splat(ROUNDER)), s.mul(scales, s.splat(ROUNDER))),
        };
        batch.headers[0] = cast(s.to_array(factors));
        for part in 0..self.parts {
            let lines = &batch.lines[part];
            let sums = if groups.len() == 1 { s.splat(s.sum(s.floats(lines[0].0))) } else { s.sum_each(lines) };
            let terms = match self.zero {
                ZeroPoint::Bias(bias) => {
                    let raised = s.as_bytes(s.mul_add(sums, s.splat(-f32::from(bias)), s.splat(ROUNDER)));
                    let excess = s.add_integers(raised, s.splat_quad(ROUNDER.to_bits().wrapping_neg()));
                    s.as_floats(s.add_integers(s.as_bytes(starts), excess))
                }
                ZeroPoint::Minimum => s.mul(s.sub(s.zeros(), scales), sums),
            };
            batch.headers[1 + part] = cast(s.to_array(terms));
        }
    }

    /// # Safety
    /// `record` must have room for one, which no other thread uses.
    #[inline(always)]
    unsafe fn write_in_order(self, batch: &PendingRecords, group: usize, record: *mut u32) {
        // SAFETY: the caller vouches for the record.
        unsafe {
            record.cast::<[u32; QUADS]>().write(batch.quads[group]);
            record.add(RecordLayout::FACTOR).write(batch.headers[0][group]);
            record.add(RecordLayout::TERMS).write(batch.headers[1][group]);
            if self.parts == 2 {
                record.add(RecordLayout::TERMS + 1).write(batch.headers[2][group]);
            }
        }
    }

    /// Two spans share their lines. Each span after the last whole pair has its own, and fills the lanes of both.
    ///
    /// # Safety
    /// `row` must have the record at `index`, which no other thread uses.
    #[inline(always)]
    unsafe fn write_in_lane(self, batch: &PendingRecords, group: usize, row: *mut u32, [index, columns]: [usize; 2]) {
        let (span, pairs) = (index / SPAN_GROUPS, columns / (2 * SPAN));
        let (step, sides) = if span < 2 * pairs { (span / 2, span % 2..span % 2 + 1) } else { (span - pairs, 0..2) };
        for side in sides {
            let first = step * self.words() * LANES + lane_of(side, index % SPAN_GROUPS);
            // SAFETY: the caller vouches for the record, and no other group has these lanes.
            let put = |word: usize, value: u32| unsafe { row.add(first + word * LANES).write(value) };
            for quad in 0..QUADS {
                put(quad, batch.quads[group][quad]);
            }
            put(RecordLayout::FACTOR, batch.headers[0][group]);
            put(RecordLayout::TERMS, batch.headers[1][group]);
            if self.parts == 2 {
                put(RecordLayout::TERMS + 1, batch.headers[2][group]);
            }
        }
    }
}

/// Sixteen records that have been encoded together, and are yet to be written to their rows.
#[derive(Zeroable)]
struct PendingRecords {
    quads: [[u32; QUADS]; LANES],
    /// The factors, and each part's terms.
    headers: [[u32; LANES]; 3],
    /// For each part and group, values whose lanes are yet to be combined.
    lines: [[Line; LANES]; 2],
}

/// For each [`QuadOrder`], where each of a group's codes lies in the two vectors of its rounded values.
static LOWEST_BYTES: [[u8; 64]; 2] = {
    let (mut places, mut code) = ([[0; 64]; 2], 0);
    while code < GROUP {
        let (half, quad, byte) = (code / LANES, code / 4 % 4, code % 4);
        places[QuadOrder::Natural as usize][code] = 4 * code as u8;
        places[QuadOrder::Strided as usize][code] = 4 * (LANES * half + 4 * byte + quad) as u8;
        code += 1;
    }
    places
};

impl ScaleKind {
    /// The scales that bring these largest magnitudes within 127. An infinite one stays so.
    #[inline(always)]
    fn for_magnitudes<S: Simd>(self, s: S, largest: S::Floats) -> S::Floats {
        const MANTISSA: u32 = (1 << 23) - 1;
        // The floor gives zeros an inverse, and keeps products from being subnormal.
        let largest = s.max(largest, s.splat(1e-28));
        match self {
            ScaleKind::Exact => s.div(largest, s.splat(127.0)),
            ScaleKind::PowerOfTwo => {
                // Anything below 127.5 rounds to a code that fits.
                let least = s.as_bytes(s.mul(largest, s.splat(1.0 / 127.49)));
                s.as_floats(s.and(s.add_integers(least, s.splat_quad(MANTISSA)), s.splat_quad(!MANTISSA)))
            }
        }
    }
}

/// The largest of each of the first `count` lines.
#[inline(always)]
fn largest_each<S: Simd>(s: S, lines: &[Line; LANES], count: usize) -> S::Floats {
    if count == 1 {
        return s.splat(s.largest(s.floats(lines[0].0)));
    }
    let (mut columns, mut largest) = ([Line::zeroed(); LANES], s.zeros());
    s.transpose(lines, 1, &mut columns, std::array::from_fn(|lane| lane));
    for column in columns {
        largest = s.max(largest, s.floats(column.0));
    }
    largest
}
