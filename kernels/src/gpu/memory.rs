//! Buffers and slices of GPU memory, and the sizes of the kernels' scratch space.

use crate::{Attention, Delta, Latent, Phase};

/// Every [`Slice`] starts on a multiple of this.
pub const SLICE_ALIGNMENT: usize = 256;
/// In a slot table, an expert that has no slot.
pub const ABSENT: u32 = u32::MAX;
/// The most experts that one router may choose from.
pub const MAX_EXPERTS: usize = 1024;
/// Activations that share a scale when they are rounded to eight bits.
pub const QUANTIZED_GROUP: usize = 32;

/// A handle to one allocation of GPU memory. Only the device that made it knows what the number means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Buffer(pub u64);

/// A range of bytes in a [`Buffer`]. It may be longer than its contents, and is never empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Slice {
    /// The allocation.
    pub buffer: Buffer,
    /// Its first byte, a multiple of [`SLICE_ALIGNMENT`].
    pub offset: usize,
    /// Its length, a multiple of four.
    pub bytes: usize,
}

impl Slice {
    /// `bytes`, rounded up to whole words, from `offset` within this slice.
    ///
    /// # Panics
    /// If that is misaligned or runs past the end.
    pub fn part(self, offset: usize, bytes: usize) -> Slice {
        let bytes = bytes.next_multiple_of(4);
        assert!(offset.is_multiple_of(SLICE_ALIGNMENT) && offset + bytes <= self.bytes, "{offset}+{bytes} in {self:?}");
        Slice { buffer: self.buffer, offset: self.offset + offset, bytes }
    }
}

/// Room for activations in eight bits: 48 bytes for each group, laid out as each API likes.
///
/// That holds a group's 32 integers, its scale, and the scaled sum of each half, which formats with a minimum need.
pub const fn quantized_bytes(rows: usize, width: usize) -> usize {
    rows * width.div_ceil(QUANTIZED_GROUP) * 48
}

/// Room for [`GroupChoices::groups`](super::GroupChoices::groups).
pub const fn groups_bytes(rows: usize, experts: usize, used: usize) -> usize {
    4 * (experts + 1 + rows * used)
}

/// The most that rows times splits may be, when contexts are split.
const SPLIT_ROWS: usize = 64;

/// Into how many parts each row's context may be split, so that a few rows still fill the device.
pub const fn attention_splits(phase: Phase, rows: usize) -> usize {
    match phase {
        Phase::Decode if rows <= SPLIT_ROWS => SPLIT_ROWS / rows,
        _ => 1,
    }
}

/// Each split leaves its values, its highest score and its total.
pub(super) const fn split_results_bytes(heads: usize, value_dim: usize) -> usize {
    4 * SPLIT_ROWS * heads * (value_dim + 2)
}

/// Room for [`Attend::partials`](super::Attend::partials): `value_dim + 2` floats per row, head and split.
pub const fn partials_bytes(shape: &Attention) -> usize {
    split_results_bytes(shape.heads, shape.value_dim)
}

/// Room for [`AttendLatent::partials`](super::AttendLatent::partials): `rank + 2` floats per row, head and split.
pub const fn latent_partials_bytes(shape: &Latent) -> usize {
    split_results_bytes(shape.heads, shape.rank)
}

/// Room for [`AttendDelta::scratch`](super::AttendDelta::scratch): a copy of the queries, keys, values, decays and betas.
pub const fn delta_scratch_bytes(shape: &Delta, rows: usize) -> usize {
    let [q, k, v] = shape.widths();
    4 * rows * (q + k + v + shape.heads * (shape.decays() + 1))
}
