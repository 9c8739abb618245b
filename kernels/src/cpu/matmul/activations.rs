//! The input rows of a matmul, quantized once for all the matrices that read them.

use std::{marker::PhantomData, ops::Range};

use super::{
    encoding::{GROUP, InputEncoding, IntegerSpan, RowTotals, finish_staged, write_groups},
    nibble_tables::TableSpan,
    table::choose,
};
use crate::{
    Format, Phase,
    cpu::{
        Isa, Strip,
        isa::IsaFeatures,
        simd::{LINE_BYTES, Line},
        unpack::SPAN,
    },
};

/// The offset of each encoding within a row of activations.
struct RowLayout {
    offsets: [Option<(InputEncoding, usize)>; Format::ALL.len()],
    bytes: usize,
}

impl RowLayout {
    fn new(columns: usize, formats: impl IntoIterator<Item = Format>, phase: Phase, features: IsaFeatures) -> Self {
        let (mut layout, mut count) = (RowLayout { offsets: [None; _], bytes: 0 }, 0);
        for format in formats {
            let (_, encoding) = choose(features, format, phase);
            if layout.offset_of(encoding).is_none() {
                layout.offsets[count] = Some((encoding, layout.bytes));
                layout.bytes += encoding.row_bytes(columns).next_multiple_of(LINE_BYTES);
                count += 1;
            }
        }
        // An odd number of lines keeps the rows of a tile in different cache sets.
        layout.bytes |= LINE_BYTES;
        layout
    }

    #[inline(always)]
    fn entries(&self) -> impl Iterator<Item = (InputEncoding, usize)> {
        self.offsets.iter().map_while(|entry| *entry)
    }

    #[inline]
    fn offset_of(&self, encoding: InputEncoding) -> Option<usize> {
        self.entries().find(|&(each, _)| each == encoding).map(|(_, offset)| offset)
    }
}

/// A matmul's input rows, in the encodings that its kernels read. Several threads fill the buffer and then read it.
pub struct Activations<'a> {
    pub(crate) isa: Isa,
    pub(crate) phase: Phase,
    rows: usize,
    pub(crate) columns: usize,
    layout: RowLayout,
    start: *mut u8,
    buffer: PhantomData<&'a mut [u8]>,
}

// SAFETY: the methods that write are unsafe, and leave it to their callers to keep threads apart.
unsafe impl Sync for Activations<'_> {}

impl<'a> Activations<'a> {
    /// The buffer that one row needs, on any instruction set, to meet weights in these formats.
    pub fn row_bytes(columns: usize, formats: impl IntoIterator<Item = Format> + Clone) -> usize {
        let bytes = |phase, features| RowLayout::new(columns, formats.clone(), phase, features).bytes;
        let most = |features| bytes(Phase::Prefill, features).max(bytes(Phase::Decode, features));
        IsaFeatures::ALL.into_iter().map(most).fold(0, usize::max)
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
        // Within this bound, no size of a row can overflow.
        assert!(columns <= u32::MAX as usize, "{columns} columns are too many");
        let layout = RowLayout::new(columns, formats, phase, isa.features());
        assert!(rows.checked_mul(layout.bytes).is_some_and(|bytes| bytes <= buffer.len()), "the buffer is too short");
        assert!(buffer.as_ptr().cast::<Line>().is_aligned());
        Activations { isa, phase, rows, columns, layout, start: buffer.as_mut_ptr(), buffer: PhantomData }
    }

    #[inline(always)]
    fn row_start(&self, row: usize) -> *mut u8 {
        assert!(row < self.rows);
        self.start.wrapping_add(row * self.layout.bytes)
    }

    /// A function from a row's index to that row in `encoding`.
    #[inline(always)]
    pub(crate) fn row_reader<'b, T: 'b>(&'b self, encoding: InputEncoding) -> impl Fn(u32) -> &'b [T] + Copy {
        let offset = self.layout.offset_of(encoding).expect("the activations were laid out for this format");
        let count = encoding.encoded_bytes(self.columns) / size_of::<T>();
        let start = self.start.wrapping_add(offset);
        let stride = self.layout.bytes;
        let rows = self.rows;
        move |row| {
            assert!((row as usize) < rows);
            // SAFETY: the row lies in the buffer, on a line; any bits make a `T`; and writers keep away meanwhile.
            unsafe { std::slice::from_raw_parts(start.add(row as usize * stride).cast(), count) }
        }
    }

    #[inline(always)]
    fn view<T>(&self, row: u32, encoding: InputEncoding) -> &[T] {
        self.row_reader(encoding)(row)
    }

    #[inline(always)]
    pub(crate) fn spans(&self, row: u32) -> &[IntegerSpan] {
        self.view(row, InputEncoding::Spans)
    }

    #[inline(always)]
    pub(crate) fn tables(&self, row: u32, encoding: InputEncoding) -> &[TableSpan] {
        self.view(row, encoding)
    }

    /// A row in any other encoding.
    #[inline(always)]
    pub(crate) fn lines(&self, row: u32, encoding: InputEncoding) -> &[Line] {
        self.view(row, encoding)
    }

    #[inline(always)]
    pub(crate) fn totals(&self, row: u32, encoding: InputEncoding) -> RowTotals {
        let lines = self.lines(row, encoding);
        bytemuck::cast_slice(&lines[lines.len() - 1..])[0]
    }

    /// Encodes a whole row.
    ///
    /// # Safety
    /// Meanwhile no other thread may write or multiply this row.
    pub unsafe fn write(&self, row: usize, values: &[f32]) {
        assert_eq!(values.len(), self.columns);
        for (encoding, offset) in self.layout.entries() {
            if encoding.is_staged() {
                // SAFETY: the caller keeps other threads from the row.
                let lines = unsafe { self.lines_mut(row, encoding, offset) };
                finish_staged(self.isa, encoding, lines, self.columns, Some(values));
            } else {
                // SAFETY: likewise.
                unsafe { self.write_from(row, encoding, offset, 0, values) };
            }
        }
    }

    /// Encodes a strip into each row from `first_row` on, at its `columns`: a whole [`GROUP`], or the row's end.
    ///
    /// # Safety
    /// Meanwhile no other thread may write these columns of these rows, or multiply these rows.
    pub unsafe fn write_strips(&self, first_row: usize, columns: Range<usize>, strips: &[Strip]) {
        assert!(columns.start.is_multiple_of(GROUP) && columns.end == self.columns.min(columns.start + GROUP));
        assert!(!columns.is_empty());
        for (encoding, offset) in self.layout.entries() {
            if columns.end < self.columns || columns.end.is_multiple_of(encoding.padding()) {
                let place = |row: usize| (self.row_start(first_row + row).wrapping_add(offset), columns.start / GROUP);
                // SAFETY: the rows have room for the group, and the caller keeps other threads from it.
                unsafe { write_groups(self.isa, encoding, self.columns, bytemuck::cast_slice(strips), place) };
                continue;
            }
            for (row, strip) in (first_row..).zip(strips) {
                // SAFETY: the caller keeps other threads from these columns.
                unsafe { self.write_from(row, encoding, offset, columns.start, &strip.0[..columns.len()]) };
            }
        }
    }

    /// Encodes a row from column `first` to its end, and pads it with zeros.
    ///
    /// # Safety
    /// The encoding must lie at `offset`, and meanwhile no other thread may use those columns.
    unsafe fn write_from(&self, row: usize, encoding: InputEncoding, offset: usize, first: usize, values: &[f32]) {
        let (groups, rest) = values.as_chunks::<GROUP>();
        let start = self.row_start(row).wrapping_add(offset);
        let write = |groups: &[[f32; GROUP]], first_group: usize| {
            // SAFETY: the row has room for its padding, and the caller keeps other threads away.
            unsafe { write_groups(self.isa, encoding, self.columns, groups, |group| (start, first_group + group)) }
        };
        write(groups, first / GROUP);
        let whole = self.columns / GROUP;
        let padded = self.columns.next_multiple_of(encoding.padding()) / GROUP;
        if whole < padded {
            let mut last = [[0.0; GROUP]; SPAN / GROUP];
            last[0][..rest.len()].copy_from_slice(rest);
            write(&last[..padded - whole], whole);
        }
    }

    /// # Safety
    /// The encoding must lie at `offset`, and meanwhile no other thread may use the row.
    #[expect(clippy::mut_from_ref)]
    unsafe fn lines_mut(&self, row: usize, encoding: InputEncoding, offset: usize) -> &mut [Line] {
        let start = self.row_start(row).wrapping_add(offset);
        let bytes = encoding.row_bytes(self.columns);
        // SAFETY: the encoding lies in the row, on a line, and the caller keeps other threads from it.
        unsafe { std::slice::from_raw_parts_mut(start.cast(), bytes / LINE_BYTES) }
    }

    /// Whether a row that was written in parts must be finished, because a format needs all of it at once.
    pub fn needs_finishing(&self) -> bool {
        self.layout.entries().any(|(encoding, _)| encoding.is_staged())
    }

    /// Completes a row, once, after all its parts have been written.
    ///
    /// # Safety
    /// Meanwhile no other thread may write or multiply this row.
    pub unsafe fn finish(&self, row: usize) {
        for (encoding, offset) in self.layout.entries() {
            if encoding.is_staged() {
                // SAFETY: the caller keeps other threads from the row.
                finish_staged(self.isa, encoding, unsafe { self.lines_mut(row, encoding, offset) }, self.columns, None);
            }
        }
    }
}
