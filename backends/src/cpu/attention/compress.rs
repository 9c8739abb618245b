//! Runs a KV compressor: every row is cached as it comes, and the row that ends a group pools that group.

use bytemuck::cast_slice_mut;
use offload_kernels::{
    Compression, PAGE_TOKENS,
    cpu::{compress, scaled_sum},
    ends_group,
};

use super::nth_range;
use crate::{
    BatchPages, Row,
    cpu::{
        memory::{InputRows, SharedTable},
        workers::Workers,
    },
};

/// The operands of a compressor node.
pub(super) struct CompressNode<'a> {
    pub shape: Compression,
    pub rows: &'a [Row],
    pub paging: &'a BatchPages,
    pub values: InputRows<'a>,
    pub gates: Option<InputRows<'a>>,
    pub bias: Option<&'a [f32]>,
    pub out: SharedTable<'a, f32>,
}

impl CompressNode<'_> {
    /// Returns the bytes of `cache` read.
    pub fn run(&self, workers: &mut Workers<'_>, cache: &mut [u8]) -> u64 {
        let (isa, Compression { ratio, width, .. }) = (workers.isa, self.shape);
        let input_width = self.shape.input_width();
        let stride = self.shape.kv_shape().padded_dim();
        let cells: &mut [f32] = cast_slice_mut(cache);
        let slots = cells.len() / stride;
        let cache = SharedTable::new(cells, slots, stride);
        let slot = |row: &Row, position: usize| {
            self.paging.pages_of(row)[position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS
        };

        workers.for_rows(self.rows.len(), |index| {
            let (row, position) = (&self.rows[index], self.rows[index].position as usize);
            // SAFETY: each row has a position of its own, and nothing reads yet.
            let (values, gates) = unsafe { cache.row(slot(row, position)) }.split_at_mut(input_width);
            values.copy_from_slice(self.values.row(index));
            let bias = self.bias.map(|bias| &bias[nth_range(position % ratio, input_width)]);
            match (self.gates.map(|gates| gates.row(index)), bias) {
                (Some(given), Some(bias)) => scaled_sum(isa, given, bias, 1.0, gates),
                (Some(given), None) => gates[..input_width].copy_from_slice(given),
                (None, _) => {}
            }
        });

        workers.for_rows(self.rows.len(), |index| {
            // SAFETY: each row goes to one thread.
            let (row, out) = (&self.rows[index], unsafe { self.out.row(index) });
            if !ends_group(row.position as usize, ratio) {
                return out.fill(0.0);
            }
            let end = row.position as usize + 1;
            let count = self.shape.span().min(end);
            let part = |first_column: usize, index: usize| {
                let is_own_group = index + ratio >= count;
                let start = first_column + if is_own_group { input_width - width } else { 0 };
                // SAFETY: the rows have all been written.
                unsafe { cache.read(slot(row, end - count + index), start..start + width) }
            };
            let gates = |index| part(input_width, index);
            compress(isa, count, &|index| part(0, index), if self.shape.gated { Some(&gates) } else { None }, out);
        });
        let groups = self.rows.iter().filter(|row| ends_group(row.position as usize, ratio)).count();
        (4 * groups * ratio * self.shape.kv_shape().head_dim) as u64
    }
}
