//! Quantizes input rows, and packs them in the NPU's layout.

use std::ops::Range;

use offload_kernels::cpu::{Isa, quantize_row};
use offload_placement::{NpuBits, NpuShape};

use super::matrix::TILE_K;

/// The packed rows of one matmul call.
pub(super) struct InputBlock<'a> {
    /// Its first row's index in the batch.
    pub first: usize,
    /// One for each row.
    pub scales: &'a [f32],
    bytes: &'a [u8],
}

impl InputBlock<'_> {
    /// The rows that the run has room for. Those beyond the block's hold anything, and their results are not read.
    pub fn slots(&self) -> usize {
        self.scales.len().next_power_of_two()
    }

    /// Some inputs of every row. They may end early, where the weights are padding.
    pub fn part(&self, inputs: &Range<usize>) -> &[u8] {
        let [start, end] = [inputs.start, inputs.end].map(|bound| self.bytes.len().min(bound * self.slots()));
        &self.bytes[start..end]
    }
}

/// A batch of packed rows in host memory, from which each core copies its part of K.
#[derive(Default)]
pub(super) struct PackedInput {
    /// The weights' width and the K for which a caller has prepared it, if it is to be used again.
    pub prepared_for: Option<(NpuBits, usize)>,
    /// K, in whole tiles.
    width: usize,
    bytes: Vec<u8>,
    scales: Vec<f32>,
    /// One row on its way in, padded to the width.
    floats: Vec<f32>,
    quantized: Vec<i8>,
}

impl PackedInput {
    pub fn scales(&self) -> &[f32] {
        &self.scales
    }

    pub fn blocks(&self) -> impl Iterator<Item = InputBlock<'_>> {
        (0..).step_by(NpuShape::RUN_ROWS).zip(self.scales.chunks(NpuShape::RUN_ROWS)).map(|(first, scales)| {
            InputBlock {
                first,
                scales,
                bytes: &self.bytes[first * self.width..][..scales.len().next_power_of_two() * self.width],
            }
        })
    }

    /// Makes room for `rows` rows of `k`, and empties it. Rows that are `indexed` come quantized.
    pub fn clear(&mut self, rows: usize, k: usize, indexed: bool) {
        (self.prepared_for, self.width) = (None, k.next_multiple_of(TILE_K));
        let slots = rows.next_power_of_two().min(rows.next_multiple_of(NpuShape::RUN_ROWS));
        self.bytes.resize(self.bytes.len().max(slots * self.width), 0);
        self.scales.clear();
        self.scales.reserve(rows);
        if !indexed {
            self.floats.clear();
            self.floats.resize(self.width, 0.0);
            self.quantized.resize(self.width, 0);
        }
    }

    pub fn pack_floats(&mut self, isa: Isa, bits: NpuBits, k: usize, values: &[f32]) {
        let rows = values.len() / k;
        self.clear(rows, k, false);
        let mut quantized = std::mem::take(&mut self.quantized);
        for row in values.chunks(k) {
            self.floats[..k].copy_from_slice(row);
            let scale = quantize_row(isa, &self.floats, &mut quantized);
            self.push(bits, rows, &quantized, scale);
        }
        self.quantized = quantized;
    }

    pub fn pack_indexed(&mut self, bits: NpuBits, k: usize, table: &[i8], scales: &[f32], indices: &[u32]) {
        self.clear(indices.len(), k, true);
        for index in indices.iter().map(|&index| index as usize) {
            self.push(bits, indices.len(), &table[index * k..][..k], scales[index]);
        }
    }

    /// Appends one of `rows` rows.
    fn push(&mut self, bits: NpuBits, rows: usize, row: &[i8], scale: f32) {
        let place = self.scales.len() % NpuShape::RUN_ROWS;
        let first = self.scales.len() - place;
        let slots = (rows - first).min(NpuShape::RUN_ROWS).next_power_of_two();
        self.scales.push(scale);

        let (whole, rest) = bytemuck::cast_slice::<i8, u8>(row).as_chunks::<TILE_K>();
        let mut last = [0; TILE_K];
        last[..rest.len()].copy_from_slice(rest);
        let tiles = self.bytes[first * self.width..][..slots * self.width].chunks_mut(slots * TILE_K);
        for (tile, values) in tiles.zip(whole.iter().chain([&last])) {
            let tile = tile.as_chunks_mut::<16>().0;
            match bits {
                NpuBits::Four => [tile[2 * place], tile[2 * place + 1]] = nibbles(values),
                NpuBits::Eight => [tile[place], tile[slots + place]] = bytemuck::cast(*values),
            }
        }
    }
}

/// Two rows of signed nibbles, such that each value is `16 * high + low + 8`.
fn nibbles(values: &[u8; TILE_K]) -> [[u8; 16]; 2] {
    let pairs: [u16; 16] = bytemuck::cast::<_, [[u8; 2]; 16]>(*values).map(u16::from_le_bytes);
    [
        pairs.map(|pair| (pair >> 4 & 0x0f | pair >> 8 & 0xf0) as u8),
        pairs.map(|pair| (pair & 0x0f | pair >> 4 & 0xf0) as u8 ^ 0x88),
    ]
}
