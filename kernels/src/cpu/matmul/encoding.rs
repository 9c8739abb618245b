//! The layouts of quantized activations, one for each kind of matmul kernel, and the code that writes them.

use bytemuck::{Pod, Zeroable, cast, cast_slice_mut};

use super::{
    nibble_tables::{TableSpan, tabulate},
    vbmi::record::RecordLayout,
};
use crate::{
    Format,
    cpu::{
        Isa,
        isa::{compiled_for, with_bf16, with_permutes, with_simd},
        simd::{LANES, LINE_BYTES, Line, Simd},
        unpack::{SPAN, quarter_of},
    },
    rotation::rotate,
};

/// Values that are encoded together. As 8-bit integers they share a scale.
pub const GROUP: usize = 32;

/// A span of activations as 8-bit integers, in the order of the weights' codes.
///
/// A header holds eight groups' scales and then their sums, so that its product with a weight
/// header yields the factor of each integer sum and the term of each offset.
#[repr(C)]
pub(crate) struct IntegerSpan {
    pub codes: [Line; 4],
    /// With the sums of whole groups, of their first halves, and of their second halves.
    headers: [Line; 3],
}

impl IntegerSpan {
    /// The header to go with one of the weights' `headers`.
    #[inline(always)]
    pub fn header(&self, headers: usize, half: usize) -> &[f32; LANES] {
        &self.headers[headers - 1 + half].0
    }
}

/// A group of activations as 8-bit integers, with all that a tile needs of it side by side.
#[repr(C)]
pub(crate) struct IntegerGroup {
    pub quads: [u32; GROUP / 4],
    pub scale: f32,
    /// Of the whole group, of its first half, and of its second half.
    pub sums: [f32; 3],
}

impl IntegerGroup {
    #[inline(always)]
    fn new<S: Simd>(s: S, values: &[f32; GROUP]) -> Self {
        let (scale, codes) = quantize(s, values);
        let [first, second] = [s.sum(s.widen_i8(codes[0])), s.sum(s.widen_i8(codes[1]))];
        IntegerGroup {
            quads: bytemuck::cast(codes),
            scale,
            sums: [scale * (first + second), scale * first, scale * second],
        }
    }
}

/// A group of activations as 8-bit integers in 16-bit words, for signed codes on AVX2.
#[repr(C)]
pub(crate) struct WordGroup {
    pub pairs: [[u32; GROUP / 4]; 2],
    pub scale: f32,
    /// The product of its two halves, scaled.
    pub excess: f32,
}

impl WordGroup {
    #[inline(always)]
    fn new<S: Simd>(s: S, values: &[f32; GROUP]) -> Self {
        let halves: [[f32; LANES]; 2] = cast(*values);
        let (scale, inverse) = scale_of(s, &halves);
        let codes = [s.rounded(s.mul(s.floats(halves[0]), inverse)), s.rounded(s.mul(s.floats(halves[1]), inverse))];
        let mut words = [[0i16; LANES]; 2];
        for half in 0..2 {
            let bytes = s.narrow_i8(codes[half]);
            for lane in 0..LANES {
                words[half][lane] = i16::from(bytes[lane]);
            }
        }
        WordGroup { pairs: cast(words), scale, excess: scale * s.sum(s.mul(codes[0], codes[1])) }
    }
}

/// A span of activations as 8-bit integers, for Q4_K, Q5_K and Q6_K on AVX2.
///
/// Each group's scale is the span's times a small power of two. So the groups' sums add up as integers, and yet an
/// outlier coarsens the other groups only once it is eight times their size.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct ShiftedSpan {
    pub groups: [ShiftedGroup; SPAN / GROUP],
    /// The sum of each group's codes, times its power of two.
    pub sums: [i16; SPAN / GROUP],
    pub scale: f32,
    padding: [u32; 3],
}

/// One group of a [`ShiftedSpan`].
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct ShiftedGroup {
    pub quads: [u32; GROUP / 4],
    /// For each half, -32 times the sums of its quads' first and last two codes, wrapped to 16 bits.
    pub starts: [u32; 2],
    /// The exponent of its power of two, below `ShiftedSpan::SHIFTS`.
    pub shift: u32,
}

#[cfg(target_arch = "x86_64")]
impl ShiftedSpan {
    pub const SHIFTS: usize = 4;
}

/// The scale and the sum of the codes, for a row of activations that has one scale.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct RowTotals {
    pub scale: f32,
    pub sum: i32,
}

/// The layout in which a matmul kernel reads a row of activations.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum InputEncoding {
    /// [`IntegerSpan`]s, for the generic decode kernel.
    Spans,
    /// [`IntegerGroup`]s, for the generic prefill kernel.
    Groups,
    /// [`WordGroup`]s.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only the kernels for AVX2 ask for it"))]
    Words,
    /// One record of the VBMI kernels after another.
    Records(RecordLayout),
    /// Sixteen such records side by side, and then the next sixteen.
    RecordsInLanes(RecordLayout),
    /// [`ShiftedSpan`]s, and the floats that they are made from.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only the kernels for AVX2 ask for it"))]
    Shifted,
    Float,
    Bf16,
    /// [`TableSpan`]s for weights of this many bits, and the floats that they are made from.
    Tables(usize),
    /// The codes of a row with one scale, a line for its [`RowTotals`], and the floats that they are made from.
    /// Where a byte of weights holds two `planes` of codes, a line of weights meets a line of each.
    RowScaled {
        planes: usize,
        rotated: bool,
    },
}

/// The lines of codes in an [`InputEncoding::RowScaled`].
pub(crate) const fn row_scaled_lines(columns: usize, planes: usize) -> usize {
    columns.div_ceil(LINE_BYTES * planes) * planes
}

impl InputEncoding {
    /// The encoding for a `W` format.
    #[inline(always)]
    pub fn row_scaled(format: Format) -> InputEncoding {
        let planes = if matches!(format, Format::W4 | Format::W4Plain) { 2 } else { 1 };
        InputEncoding::RowScaled { planes, rotated: format.is_rotated() }
    }

    /// A row is padded with zeros to a multiple of this, so that kernels may read past the end of a row of weights.
    pub fn padding(self) -> usize {
        if matches!(self, InputEncoding::Spans | InputEncoding::RecordsInLanes(_)) { SPAN } else { GROUP }
    }

    /// Whether it needs more than a group at once. Its values then wait as floats at its end, until the row is finished.
    pub fn is_staged(self) -> bool {
        matches!(self, InputEncoding::Shifted | InputEncoding::Tables(_) | InputEncoding::RowScaled { .. })
    }

    #[inline(always)]
    pub fn row_bytes(self, columns: usize) -> usize {
        self.encoded_bytes(columns) + if self.is_staged() { 4 * columns } else { 0 }
    }

    /// The size of a row without its staged floats.
    #[inline(always)]
    pub fn encoded_bytes(self, columns: usize) -> usize {
        match self {
            InputEncoding::Spans => columns.div_ceil(SPAN) * size_of::<IntegerSpan>(),
            InputEncoding::Groups => columns.div_ceil(GROUP) * size_of::<IntegerGroup>(),
            InputEncoding::Words => columns.div_ceil(GROUP) * size_of::<WordGroup>(),
            InputEncoding::Records(record) => columns.div_ceil(GROUP) * record.words() * size_of::<u32>(),
            InputEncoding::RecordsInLanes(record) => {
                (columns.div_ceil(SPAN) - columns / (2 * SPAN)) * record.words() * LINE_BYTES
            }
            InputEncoding::Shifted => columns / SPAN * size_of::<ShiftedSpan>(),
            InputEncoding::Float => 4 * columns.next_multiple_of(GROUP),
            InputEncoding::Bf16 => 2 * columns.next_multiple_of(GROUP),
            InputEncoding::Tables(bits) => columns.div_ceil(TableSpan::columns(bits)) * size_of::<TableSpan>(),
            InputEncoding::RowScaled { planes, .. } => (row_scaled_lines(columns, planes) + 1) * LINE_BYTES,
        }
    }
}

/// Encodes `groups`. `place` gives each one's row, and its index there.
///
/// # Safety
/// Those must be rows of `columns` in `encoding`, whose groups there are this thread's alone.
pub(crate) unsafe fn write_groups(
    isa: Isa,
    encoding: InputEncoding,
    columns: usize,
    groups: &[[f32; GROUP]],
    place: impl Fn(usize) -> (*mut u8, usize),
) {
    if let InputEncoding::Records(record) | InputEncoding::RecordsInLanes(record) = encoding {
        let in_lanes = matches!(encoding, InputEncoding::RecordsInLanes(_));
        // SAFETY: the caller vouches for the places.
        return with_permutes!(isa, s => compiled_for!(s, unsafe { record.write(s, groups, place, in_lanes, columns) }));
    }
    // SAFETY: the caller vouches for the places.
    unsafe {
        match encoding {
            InputEncoding::Bf16 => {
                with_bf16!(isa, s => write_each(s, encoding, columns, groups, place), else unreachable!("{isa} lacks BF16"))
            }
            _ => with_simd!(floats isa, s => write_each(s, encoding, columns, groups, place)),
        }
    }
}

/// # Safety
/// As for [`write_groups`].
unsafe fn write_each<S: Simd>(
    s: S,
    encoding: InputEncoding,
    columns: usize,
    groups: &[[f32; GROUP]],
    place: impl Fn(usize) -> (*mut u8, usize),
) {
    compiled_for!(s, {
        for (group, values) in groups.iter().enumerate() {
            let (row, index) = place(group);
            // SAFETY: the caller vouches for the place.
            unsafe { write_group(s, encoding, row, [index, columns], values) }
        }
    })
}

/// # Safety
/// `row` must be a row in `encoding` whose group `index` is this thread's alone.
#[inline(always)]
unsafe fn write_group<S: Simd>(
    s: S,
    encoding: InputEncoding,
    row: *mut u8,
    [index, columns]: [usize; 2],
    values: &[f32; GROUP],
) {
    // SAFETY: only the bytes of this group are written, through raw pointers.
    unsafe {
        match encoding {
            InputEncoding::Float => row.cast::<[f32; GROUP]>().add(index).write(*values),
            InputEncoding::Shifted | InputEncoding::Tables(_) | InputEncoding::RowScaled { .. } => {
                row.add(encoding.encoded_bytes(columns)).cast::<[f32; GROUP]>().add(index).write(*values);
            }
            InputEncoding::Bf16 => {
                let halves: [[f32; LANES]; 2] = cast(*values);
                let rounded = s.narrow_bf16(s.floats(halves[0]), s.floats(halves[1]));
                row.cast::<[f32; LANES]>().add(index).write(s.to_array(rounded));
            }
            InputEncoding::Groups => row.cast::<IntegerGroup>().add(index).write(IntegerGroup::new(s, values)),
            InputEncoding::Words => row.cast::<WordGroup>().add(index).write(WordGroup::new(s, values)),
            InputEncoding::Records(_) | InputEncoding::RecordsInLanes(_) => {
                unreachable!("records are written in batches")
            }
            InputEncoding::Spans => {
                let IntegerGroup { quads, scale, sums } = IntegerGroup::new(s, values);
                let codes: [[i8; LANES]; 2] = bytemuck::cast(quads);
                let (span, group) = (row.cast::<IntegerSpan>().add(index / 8), index % 8);
                for half in 0..2 {
                    (&raw mut (*span).codes).cast::<[i8; LANES]>().add(quarter_of(group, half)).write(codes[half]);
                }
                for (header, sum) in sums.into_iter().enumerate() {
                    let lane = (&raw mut (*span).headers[header]).cast::<f32>().add(group);
                    lane.write(scale);
                    lane.add(8).write(sum);
                }
            }
        }
    }
}

/// The largest magnitude in each lane. NaN counts as infinite, so that it shows in the products instead of being rounded away.
#[inline(always)]
pub(crate) fn magnitudes<S: Simd>(s: S, values: &[[f32; LANES]]) -> S::Floats {
    let (mut largest, sign) = (s.zeros(), s.splat_quad(1 << 31));
    for &values in values {
        let negative = s.as_floats(s.or(s.as_bytes(s.floats(values)), sign));
        largest = s.max(largest, s.abs(s.max(negative, s.splat(f32::NEG_INFINITY))));
    }
    largest
}

/// The scale that takes the largest magnitude to 127, and its inverse.
#[inline(always)]
fn scale_of<S: Simd>(s: S, values: &[[f32; LANES]]) -> (f32, S::Floats) {
    let scale = s.largest(magnitudes(s, values)) / 127.0;
    (scale, s.splat(if scale >= f32::MIN_POSITIVE { 1.0 / scale } else { 0.0 }))
}

/// A scale, and the multiples of it in `-127..=127` that are nearest to `values`.
#[inline(always)]
pub(crate) fn quantize<S: Simd>(s: S, values: &[f32; GROUP]) -> (f32, [[i8; LANES]; 2]) {
    let halves: [[f32; LANES]; 2] = cast(*values);
    let (scale, inverse) = scale_of(s, &halves);
    (scale, [s.narrow_i8(s.mul(s.floats(halves[0]), inverse)), s.narrow_i8(s.mul(s.floats(halves[1]), inverse))])
}

/// Quantizes a row for the `W` formats. Returns its one scale, which is its largest magnitude over 127.
///
/// # Panics
/// If the lengths differ, or are not whole [`GROUP`]s.
pub fn quantize_row(isa: Isa, values: &[f32], codes: &mut [i8]) -> f32 {
    assert!(values.len() == codes.len() && values.len().is_multiple_of(GROUP));
    let (values, codes) = (values.as_chunks().0, codes.as_chunks_mut().0);
    with_simd!(floats isa, s => compiled_for!(s, {
        let (scale, inverse) = scale_of(s, values);
        for (codes, &values) in codes.iter_mut().zip(values) {
            *codes = s.narrow_i8(s.mul(s.floats(values), inverse));
        }
        scale
    }))
}

/// Makes a staged encoding from `values`, or else from the floats at its end. It may overwrite those.
pub(crate) fn finish_staged(
    isa: Isa,
    encoding: InputEncoding,
    row: &mut [Line],
    columns: usize,
    values: Option<&[f32]>,
) {
    let (lines, staged) = row.split_at_mut(row.len() - columns / LANES);
    let staged: &mut [f32] = cast_slice_mut(staged);
    if let InputEncoding::RowScaled { planes, rotated } = encoding {
        if let Some(values) = values {
            staged.copy_from_slice(values);
        }
        return encode_row_scaled(isa, staged, lines, planes, rotated);
    }
    let values = values.unwrap_or(staged);
    match (encoding, isa.0) {
        #[cfg(target_arch = "x86_64")]
        (InputEncoding::Shifted, crate::cpu::isa::IsaToken::Avx2(s)) => {
            super::avx2::shifted::encode(s, values, cast_slice_mut(lines))
        }
        (InputEncoding::Tables(1), _) => {
            with_simd!(floats isa, s => compiled_for!(s, tabulate::<_, 4>(s, values, cast_slice_mut(lines))))
        }
        _ => with_simd!(floats isa, s => compiled_for!(s, tabulate::<_, 2>(s, values, cast_slice_mut(lines)))),
    }
}

fn encode_row_scaled(isa: Isa, staged: &mut [f32], lines: &mut [Line], planes: usize, rotated: bool) {
    let (totals, codes) = lines.split_last_mut().expect("the row has totals");
    let (codes, columns): (&mut [i8], _) = (cast_slice_mut(codes), staged.len());
    if rotated {
        with_simd!(floats isa, s => compiled_for!(s, rotate(staged)));
    }
    let scale = quantize_row(isa, staged, &mut codes[..columns]);
    codes[columns..].fill(0);
    let sum = with_simd!(floats isa, s => compiled_for!(s, {
        if planes == 2 {
            for lines in codes.as_chunks_mut::<{ 2 * LINE_BYTES }>().0 {
                let pairs: [[i8; 2]; LINE_BYTES] = cast(*lines);
                for index in 0..LINE_BYTES {
                    [lines[index], lines[LINE_BYTES + index]] = pairs[index];
                }
            }
        }
        codes.iter().map(|&code| i32::from(code)).sum()
    }));
    totals.0[..2].copy_from_slice(&cast::<_, [f32; 2]>(RowTotals { scale, sum }));
}
