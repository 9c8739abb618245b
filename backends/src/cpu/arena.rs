//! The CPU's arena: one batch's activations, at the offsets that the schedule gave them.

use std::{marker::PhantomData, ops::Range};

use offload_placement::{Arena, Program, ValueId};

use super::memory::{InputRows, SharedTable};
use crate::Batch;

/// A view of the arena that finds each of a batch's values by its id.
pub(crate) struct ArenaValues<'a> {
    start: *mut f32,
    layout: &'a Arena,
    program: &'a Program,
    batch: &'a Batch,
    borrowed: PhantomData<&'a mut [f32]>,
}

impl<'a> ArenaValues<'a> {
    pub fn new(memory: &'a mut [u8], layout: &'a Arena, program: &'a Program, batch: &'a Batch) -> Self {
        let start = bytemuck::cast_slice_mut(&mut memory[..layout.bytes]).as_mut_ptr();
        ArenaValues { start, layout, program, batch, borrowed: PhantomData }
    }

    fn words(&self, value: ValueId) -> Range<usize> {
        let (first, shape) = (self.layout.offset(value) / 4, self.program[value]);
        let end = first + self.batch.count(shape.rows) * shape.width;
        assert!(4 * end <= self.layout.bytes, "the batch is larger than planned");
        first..end
    }

    /// A value, to read.
    pub fn input(&self, value: ValueId) -> InputRows<'_> {
        let words = self.words(value);
        // SAFETY: the words are in the arena. Whoever writes through `output` keeps clear of them.
        let values = unsafe { std::slice::from_raw_parts(self.start.add(words.start), words.len()) };
        InputRows { values, width: self.program[value].width }
    }

    /// A value, to write. The schedule keeps it clear of everything else that its node touches.
    pub fn output(&self, value: ValueId) -> SharedTable<'_, f32> {
        let (words, shape) = (self.words(value), self.program[value]);
        // SAFETY: the words are in the arena, and a table only writes through unsafe methods.
        unsafe { SharedTable::from_raw(self.start.add(words.start), self.batch.count(shape.rows), shape.width) }
    }

    /// Copies a value to the start of `to`.
    pub fn send(&self, value: ValueId, to: &mut [f32]) {
        let values = self.input(value).values;
        to[..values.len()].copy_from_slice(values);
    }

    /// Overwrites a value with the start of `from`.
    pub fn receive(&mut self, value: ValueId, from: &[f32]) {
        let words = self.words(value);
        // SAFETY: the words are in the arena, which is borrowed alone.
        unsafe { self.start.add(words.start).copy_from_nonoverlapping(from[..words.len()].as_ptr(), words.len()) };
    }
}
