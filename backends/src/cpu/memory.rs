//! Lazily committed buffers, and views of activations as rows for the CPU's threads.

use std::{marker::PhantomData, ops::Range};

use memmap2::{MmapMut, MmapOptions};
use offload_kernels::cpu::prefetch;

use crate::BackendError;

#[cfg(target_os = "linux")]
const HUGE_PAGE: usize = 2 << 20;

/// Zeroed memory that starts on a page.
pub(crate) fn reserve(bytes: usize) -> Result<MmapMut, BackendError> {
    let map = MmapOptions::new().len(bytes).no_reserve_swap().map_anon();
    let map =
        map.map_err(|error| BackendError::OutOfMemory(format!("{bytes} bytes could not be reserved: {error}")))?;
    // Huge pages spare address translations. A buffer's start goes without, so that a short run touches little memory.
    #[cfg(target_os = "linux")]
    if let Some(rest @ 1..) = bytes.checked_sub(HUGE_PAGE) {
        // A refusal only leaves the pages small.
        let _ = map.advise_range(memmap2::Advice::HugePage, HUGE_PAGE, rest);
    }
    Ok(map)
}

/// A row-major output matrix, whose disjoint parts are written by different threads.
#[derive(Clone, Copy)]
pub(crate) struct SharedTable<'a, T> {
    start: *mut T,
    rows: usize,
    pub width: usize,
    borrowed: PhantomData<&'a mut [T]>,
}

// SAFETY: all access is through unsafe methods, whose callers keep threads apart.
unsafe impl<T: Send + Sync> Sync for SharedTable<'_, T> {}

impl<'a, T> SharedTable<'a, T> {
    pub fn new(cells: &'a mut [T], rows: usize, width: usize) -> Self {
        // SAFETY: the cells are borrowed for as long as the table lives.
        unsafe { SharedTable::from_raw(cells[..rows * width].as_mut_ptr(), rows, width) }
    }

    /// # Safety
    /// `start` must point to that many cells, which outlive the table.
    pub unsafe fn from_raw(start: *mut T, rows: usize, width: usize) -> Self {
        SharedTable { start, rows, width, borrowed: PhantomData }
    }

    /// Some cells of a row.
    ///
    /// # Safety
    /// No other reference to them may be alive meanwhile.
    pub unsafe fn cells(&self, row: usize, columns: Range<usize>) -> &'a mut [T] {
        // SAFETY: the cells are within the table, and the caller has them alone.
        unsafe { &mut *self.place(row, columns) }
    }

    /// Some cells of a row, which several threads may read.
    ///
    /// # Safety
    /// Nothing may write them meanwhile.
    pub unsafe fn read(&self, row: usize, columns: Range<usize>) -> &'a [T] {
        // SAFETY: the cells are within the table, and the caller keeps writers away.
        unsafe { &*self.place(row, columns) }
    }

    /// Starts to fetch some cells of a row, if the table has that row.
    pub fn prefetch(&self, row: usize, columns: Range<usize>) {
        if row < self.rows {
            prefetch(self.start.wrapping_add(row * self.width + columns.start).cast(), columns.len() * size_of::<T>());
        }
    }

    fn place(&self, row: usize, columns: Range<usize>) -> *mut [T] {
        assert!(row < self.rows && columns.start <= columns.end && columns.end <= self.width);
        std::ptr::slice_from_raw_parts_mut(self.start.wrapping_add(row * self.width + columns.start), columns.len())
    }

    /// Some whole rows.
    ///
    /// # Safety
    /// As for [`SharedTable::cells`].
    pub unsafe fn rows(&self, rows: Range<usize>) -> &'a mut [T] {
        assert!(rows.start <= rows.end && rows.end <= self.rows);
        // SAFETY: the rows are within the table, and the caller has them alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(rows.start * self.width), rows.len() * self.width) }
    }

    /// A whole row.
    ///
    /// # Safety
    /// As for [`SharedTable::cells`].
    pub unsafe fn row(&self, row: usize) -> &'a mut [T] {
        // SAFETY: the caller has the row alone.
        unsafe { self.cells(row, 0..self.width) }
    }
}

/// A row-major matrix of activations that is only read.
#[derive(Clone, Copy)]
pub(crate) struct InputRows<'a> {
    pub values: &'a [f32],
    pub width: usize,
}

impl<'a> InputRows<'a> {
    pub fn rows(&self) -> usize {
        self.values.len() / self.width
    }

    pub fn row(&self, row: usize) -> &'a [f32] {
        &self.values[row * self.width..][..self.width]
    }
}

/// The `index`-th run of `size` within `0..count`.
pub(crate) fn block(index: usize, size: usize, count: usize) -> Range<usize> {
    index * size..count.min((index + 1) * size)
}
