//! The rows that weights multiply, encoded once for all the matrices that read them.

use std::marker::PhantomData;

use super::{
    Isa,
    isa::{compiled_for, with_simd},
    simd::{LANES, Line, Simd},
    unpack::{SPAN, quarter_of},
};
use crate::{Format, Phase};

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

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Encoding {
    Spans,
    Groups,
    Float,
    Bf16,
}

impl Encoding {
    const ALL: [Encoding; 4] = [Encoding::Spans, Encoding::Groups, Encoding::Float, Encoding::Bf16];

    fn of(format: Format, phase: Phase, multiplies_bf16: bool) -> Encoding {
        match phase {
            Phase::Decode if format.is_integer() => Encoding::Spans,
            Phase::Prefill if format.is_integer() => Encoding::Groups,
            Phase::Prefill if format == Format::BF16 && multiplies_bf16 => Encoding::Bf16,
            _ => Encoding::Float,
        }
    }

    fn row_bytes(self, columns: usize) -> usize {
        match self {
            Encoding::Spans => columns.div_ceil(SPAN) * size_of::<IntegerSpan>(),
            Encoding::Groups => columns.div_ceil(GROUP) * size_of::<IntegerGroup>(),
            Encoding::Float => 4 * columns.next_multiple_of(GROUP),
            Encoding::Bf16 => 2 * columns.next_multiple_of(GROUP),
        }
    }
}

/// Where a row keeps each of its encodings.
#[derive(Clone, Copy)]
struct RowLayout {
    offsets: [Option<usize>; Encoding::ALL.len()],
    bytes: usize,
}

impl RowLayout {
    fn new(columns: usize, formats: impl IntoIterator<Item = Format>, phase: Phase, multiplies_bf16: bool) -> Self {
        let mut layout = RowLayout { offsets: [None; _], bytes: 0 };
        for encoding in formats.into_iter().map(|format| Encoding::of(format, phase, multiplies_bf16)) {
            if layout.offsets[encoding as usize].is_none() {
                layout.offsets[encoding as usize] = Some(layout.bytes);
                layout.bytes += encoding.row_bytes(columns).next_multiple_of(size_of::<Line>());
            }
        }
        // An odd number of lines keeps the rows of a tile in different cache sets.
        layout.bytes |= size_of::<Line>();
        layout
    }
}

/// Rows of activations in a borrowed buffer, which several threads fill and then read.
pub struct Activations<'a> {
    pub(crate) isa: Isa,
    pub(crate) phase: Phase,
    rows: usize,
    pub(crate) columns: usize,
    layout: RowLayout,
    start: *mut u8,
    buffer: PhantomData<&'a mut [u8]>,
}

// SAFETY: the only method that writes is unsafe, and leaves it to its caller to keep threads apart.
unsafe impl Sync for Activations<'_> {}

impl<'a> Activations<'a> {
    /// The buffer that one row needs, on any instruction set, to meet weights in these formats.
    pub fn row_bytes(columns: usize, formats: impl IntoIterator<Item = Format> + Clone) -> usize {
        let bytes = |phase| RowLayout::new(columns, formats.clone(), phase, true).bytes;
        // Without bf16, a prompt row takes no more than a generated one.
        bytes(Phase::Prefill).max(bytes(Phase::Decode))
    }

    /// Lays out `rows` rows for weights in these formats. Each must be written before it is multiplied.
    ///
    /// # Panics
    /// If `buffer` is too short, or does not start on a cache line.
    pub fn new(
        buffer: &'a mut [u8],
        isa: Isa,
        phase: Phase,
        [rows, columns]: [usize; 2],
        formats: impl IntoIterator<Item = Format>,
    ) -> Self {
        let layout = RowLayout::new(columns, formats, phase, isa.multiplies_bf16());
        assert!(rows * layout.bytes <= buffer.len() && buffer.as_ptr().cast::<Line>().is_aligned());
        Activations { isa, phase, rows, columns, layout, start: buffer.as_mut_ptr(), buffer: PhantomData }
    }

    #[inline(always)]
    fn encoded(&self, row: usize, encoding: Encoding) -> Option<*mut u8> {
        assert!(row < self.rows);
        self.layout.offsets[encoding as usize].map(|offset| self.start.wrapping_add(row * self.layout.bytes + offset))
    }

    #[inline(always)]
    fn view<T>(&self, row: u32, encoding: Encoding) -> &[T] {
        let start = self.encoded(row as usize, encoding).expect("the activations were laid out for this format");
        // SAFETY: the row lies in the buffer, on a line; any bits make a `T`; and writers keep away meanwhile.
        unsafe { std::slice::from_raw_parts(start.cast(), encoding.row_bytes(self.columns) / size_of::<T>()) }
    }

    #[inline(always)]
    pub(crate) fn spans(&self, row: u32) -> &[IntegerSpan] {
        self.view(row, Encoding::Spans)
    }

    #[inline(always)]
    pub(crate) fn groups(&self, row: u32) -> &[IntegerGroup] {
        self.view(row, Encoding::Groups)
    }

    /// A row in a float encoding. In bf16, each lane holds two values.
    #[inline(always)]
    pub(crate) fn lines(&self, row: u32, encoding: Encoding) -> &[Line] {
        self.view(row, encoding)
    }

    /// Encodes `values` into `row` from column `first`. They must be whole [`GROUP`]s, or reach the row's end.
    ///
    /// # Safety
    /// Meanwhile no other thread may write these columns of this row, or multiply this row.
    pub unsafe fn write(&self, row: usize, first: usize, values: &[f32]) {
        let end = first + values.len();
        assert!(
            first.is_multiple_of(GROUP) && (end == self.columns || end < self.columns && end.is_multiple_of(GROUP))
        );
        // Zeros fill the last span, so that kernels may read past the end of a row of weights.
        let padded_end = if end == self.columns { end.next_multiple_of(SPAN) } else { end };
        let (groups, rest) = values.as_chunks::<GROUP>();
        let mut last = [0.0; GROUP];
        last[..rest.len()].copy_from_slice(rest);
        for encoding in Encoding::ALL {
            let Some(start) = self.encoded(row, encoding) else { continue };
            let count = if encoding == Encoding::Spans { padded_end - first } else { values.len() }.div_ceil(GROUP);
            with_simd!(floats self.isa, s => compiled_for!(s, {
                for index in 0..count {
                    let group = groups.get(index).unwrap_or(if index == groups.len() { &last } else { &[0.0; GROUP] });
                    // SAFETY: the row has room for the group, and the caller keeps other threads from it.
                    unsafe { write_group(s, encoding, start, first / GROUP + index, group) }
                }
            }));
        }
    }
}

/// # Safety
/// `row` must be a row in `encoding` whose group `index` is this thread's alone.
#[inline(always)]
unsafe fn write_group<S: Simd>(s: S, encoding: Encoding, row: *mut u8, index: usize, values: &[f32; GROUP]) {
    // SAFETY: only the bytes of this group are written, through raw pointers.
    unsafe {
        match encoding {
            Encoding::Float => row.cast::<[f32; GROUP]>().add(index).write(*values),
            Encoding::Bf16 => {
                for (offset, &value) in values.iter().enumerate() {
                    row.cast::<half::bf16>().add(index * GROUP + offset).write(half::bf16::from_f32(value));
                }
            }
            Encoding::Groups => row.cast::<IntegerGroup>().add(index).write(IntegerGroup::new(s, values)),
            Encoding::Spans => {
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

/// A scale, and the multiples of it in `-127..=127` that are nearest to `values`.
#[inline(always)]
pub(crate) fn quantize<S: Simd>(s: S, values: &[f32; GROUP]) -> (f32, [[i8; LANES]; 2]) {
    let [low, high]: [[f32; LANES]; 2] = bytemuck::cast(*values);
    let (low, high) = (s.floats(low), s.floats(high));
    let scale = s.largest(s.max(s.abs(low), s.abs(high))) / 127.0;
    let inverse = s.splat(if scale >= f32::MIN_POSITIVE { 1.0 / scale } else { 0.0 });
    (scale, [s.narrow_i8(s.mul(low, inverse)), s.narrow_i8(s.mul(high, inverse))])
}
