//! Turns the NPU's tiles of integer sums into rows of floats.

use std::{array, ops::Range};

use offload_placement::{NpuBits, NpuShape};

use super::{input::InputBlock, matrix::NpuMatrix};
use crate::cpu::memory::SharedTable;

/// Outputs that are handled together.
const OCTET: usize = 8;
/// The integer sums of eight neighbouring outputs.
pub(super) type OctetSums = [i32; OCTET];

/// Reads one matmul call's integer results, adds them up over the parts of K, and writes rows of floats.
pub(super) struct ResultUnpacker<'a> {
    pub matrix: &'a NpuMatrix,
    pub block: &'a InputBlock<'a>,
    pub inputs: Range<usize>,
    pub outputs: Range<usize>,
    /// The sums of K's earlier parts, by octet and then by row.
    pub earlier: &'a mut [OctetSums],
    /// The block's rows and the run's outputs are this thread's alone.
    pub out: SharedTable<'a, f32>,
}

impl ResultUnpacker<'_> {
    /// Adds the results of one part of K to those before it. The last part writes the rows.
    pub fn add(self, results: &[u8]) {
        let slots = self.block.slots();
        match self.matrix.shape.bits {
            NpuBits::Four => {
                // `[n / 8][2 * slots][8]`, with each input's high row before its low one.
                let tiles: &[[[i16; OCTET]; 2]] = bytemuck::cast_slice(results);
                self.add_octets(|octet, row| {
                    let [high, low] = tiles[octet * slots + row];
                    array::from_fn(|lane| 16 * i32::from(high[lane]) + i32::from(low[lane]))
                });
            }
            NpuBits::Eight => {
                // `[n / 4][slots][4]`.
                let tiles: &[[i32; OCTET / 2]] = bytemuck::cast_slice(results);
                self.add_octets(|octet, row| {
                    bytemuck::cast([0, 1].map(|half| tiles[(2 * octet + half) * slots + row]))
                });
            }
        }
    }

    /// Goes band by band, so that reads are a few unbroken runs and writes are whole cache lines.
    fn add_octets(self, read: impl Fn(usize, usize) -> OctetSums) {
        let ResultUnpacker { matrix, block, inputs, outputs, earlier, out } = self;
        let is_first = inputs.start == 0;
        let is_last = inputs.end == matrix.shape.k;
        let rows = block.scales.len();
        let corrections = matrix.corrections[outputs.clone()].as_chunks::<OCTET>().0;
        let scales = matrix.scales[outputs.clone()].as_chunks::<OCTET>().0;
        for start in outputs.clone().step_by(NpuShape::N_STEP) {
            let first = (start - outputs.start) / OCTET;
            let end = out.width.min(start + NpuShape::N_STEP);
            for (row, &input_scale) in block.scales.iter().enumerate() {
                let mut band = [[0.0; OCTET]; NpuShape::N_STEP / OCTET];
                for (octet, values) in (first..).zip(&mut band) {
                    let before = if is_first { corrections[octet] } else { earlier[octet * rows + row] };
                    let part = read(octet, row);
                    let sums: OctetSums = array::from_fn(|lane| before[lane].wrapping_add(part[lane]));
                    if is_last {
                        // In the CPU's order, so that the two round alike.
                        *values = array::from_fn(|lane| sums[lane] as f32 * input_scale * scales[octet][lane]);
                    } else {
                        earlier[octet * rows + row] = sums;
                    }
                }
                if is_last {
                    // SAFETY: these cells are this thread's alone.
                    let cells = unsafe { out.cells(block.first + row, start..end) };
                    cells.copy_from_slice(&band.as_flattened()[..end - start]);
                }
            }
        }
    }
}
