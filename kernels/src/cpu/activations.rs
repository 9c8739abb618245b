//! The rows that weights multiply, encoded once for all the matrices that read them.

use std::marker::PhantomData;

use super::{
    Isa,
    encoding::{Encoding, GROUP, IntegerGroup, IntegerSpan, Totals, finish_staged, whole_lines, write_group},
    isa::{compiled_for, with_simd},
    simd::Line,
    tables::TableSpan,
};
use crate::{Format, Phase};

/// Where a row keeps each of its encodings.
#[derive(Clone, Copy)]
struct RowLayout {
    offsets: [Option<(Encoding, usize)>; Encoding::COUNT],
    /// How many of them are there.
    count: usize,
    bytes: usize,
}

impl RowLayout {
    fn new(columns: usize, formats: impl IntoIterator<Item = Format>, phase: Phase, multiplies_bf16: bool) -> Self {
        let mut layout = RowLayout { offsets: [None; _], count: 0, bytes: 0 };
        for encoding in formats.into_iter().map(|format| Encoding::of(format, phase, multiplies_bf16)) {
            if layout.offsets[encoding.index()].is_none() {
                layout.offsets[encoding.index()] = Some((encoding, layout.bytes));
                layout.count += 1;
                layout.bytes += encoding.row_bytes(columns).next_multiple_of(size_of::<Line>());
            }
        }
        // An odd number of lines keeps the rows of a tile in different cache sets.
        layout.bytes |= size_of::<Line>();
        layout
    }

    #[inline(always)]
    fn entries(&self) -> impl Iterator<Item = (Encoding, usize)> {
        self.offsets.iter().flatten().copied().take(self.count)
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

// SAFETY: the methods that write are unsafe, and leave it to their callers to keep threads apart.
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
    fn row_start(&self, row: usize) -> *mut u8 {
        assert!(row < self.rows);
        self.start.wrapping_add(row * self.layout.bytes)
    }

    /// Gives each row in `encoding`.
    #[inline(always)]
    fn viewer<'b, T: 'b>(&'b self, encoding: Encoding) -> impl Fn(u32) -> &'b [T] {
        let (_, offset) = self.layout.offsets[encoding.index()].expect("the activations were laid out for this format");
        let count = encoding.row_bytes(self.columns) / size_of::<T>();
        // SAFETY: the row lies in the buffer, on a line; any bits make a `T`; and writers keep away meanwhile.
        move |row| unsafe {
            std::slice::from_raw_parts(self.row_start(row as usize).wrapping_add(offset).cast(), count)
        }
    }

    #[inline(always)]
    fn view<T>(&self, row: u32, encoding: Encoding) -> &[T] {
        self.viewer(encoding)(row)
    }

    #[inline(always)]
    pub(crate) fn spans(&self, row: u32) -> &[IntegerSpan] {
        self.view(row, Encoding::Spans)
    }

    #[inline(always)]
    pub(crate) fn groups<'b>(&'b self) -> impl Fn(u32) -> &'b [IntegerGroup] {
        self.viewer(Encoding::Groups)
    }

    #[inline(always)]
    pub(crate) fn tables(&self, row: u32, encoding: Encoding) -> &[TableSpan] {
        self.view(row, encoding)
    }

    /// A row in any other encoding. In bf16, each lane holds two values.
    #[inline(always)]
    pub(crate) fn lines(&self, row: u32, encoding: Encoding) -> &[Line] {
        self.view(row, encoding)
    }

    #[inline(always)]
    pub(crate) fn totals(&self, row: u32, encoding: Encoding) -> Totals {
        let Encoding::Whole { planes, .. } = encoding else { unreachable!("only rows with one scale have totals") };
        self.view::<Totals>(row, encoding)[whole_lines(self.columns, planes) * size_of::<Line>() / size_of::<Totals>()]
    }

    /// Encodes a whole row.
    ///
    /// # Safety
    /// Meanwhile no other thread may write or multiply this row.
    pub unsafe fn write(&self, row: usize, values: &[f32]) {
        assert_eq!(values.len(), self.columns);
        // SAFETY: the caller keeps other threads from the row.
        unsafe {
            self.write_part(row, 0, values);
            self.finish(row);
        }
    }

    /// Encodes `values` into `row` from column `first`. They must be whole [`GROUP`]s, or reach the row's end.
    ///
    /// # Safety
    /// Meanwhile no other thread may write these columns of this row, or multiply this row.
    pub unsafe fn write_part(&self, row: usize, first: usize, values: &[f32]) {
        let end = first + values.len();
        assert!(
            first.is_multiple_of(GROUP) && (end == self.columns || end < self.columns && end.is_multiple_of(GROUP))
        );
        let (groups, rest) = values.as_chunks::<GROUP>();
        let mut last = [0.0; GROUP];
        if !rest.is_empty() {
            last[..rest.len()].copy_from_slice(rest);
        }
        for (encoding, offset) in self.layout.entries() {
            let start = self.row_start(row).wrapping_add(offset);
            let padded_end = if end == self.columns { end.next_multiple_of(encoding.padding()) } else { end };
            with_simd!(floats self.isa, s => compiled_for!(s, {
                for index in 0..(padded_end - first) / GROUP {
                    let group = groups.get(index).unwrap_or(if index == groups.len() { &last } else { &[0.0; GROUP] });
                    // SAFETY: the row has room for the group, and the caller keeps other threads from it.
                    unsafe { write_group(s, encoding, start, [first / GROUP + index, self.columns], group) }
                }
            }));
        }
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
                let (start, bytes) = (self.row_start(row).wrapping_add(offset), encoding.row_bytes(self.columns));
                // SAFETY: the encoding lies in the row, on a line, and the caller keeps other threads from it.
                let lines = unsafe { std::slice::from_raw_parts_mut(start.cast(), bytes / size_of::<Line>()) };
                finish_staged(self.isa, encoding, lines, self.columns);
            }
        }
    }
}
