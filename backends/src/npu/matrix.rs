//! Tiles a weight matrix into the NPU's memory, with K cut so that no 16-bit sum can saturate.

use std::ops::Range;

use offload_placement::{NpuBits, NpuShape};

use super::{Npu, NpuError, memory::BufferRange, rknn::RknnMem};

/// Inputs in a tile of the NPU's layout.
pub(super) const TILE_K: usize = 32;

/// For each byte of two weights, the sum of its positive ones, and that of its negative ones' magnitudes 16 bits up.
const MAGNITUDES: [u32; 256] = {
    const fn of(nibble: usize) -> u32 {
        if nibble < 8 { nibble as u32 } else { (16 - nibble as u32) << 16 }
    }
    let (mut table, mut byte) = ([0; 256], 0);
    while byte < 256 {
        table[byte] = of(byte & 15) + of(byte >> 4);
        byte += 1;
    }
    table
};

/// A matrix's rows in host memory, with the sums that decide how K must be cut.
pub(super) struct StoredRows<'a> {
    shape: NpuShape,
    /// Each row's scale and its weights, with the even ones in the low nibbles.
    rows: Vec<(f32, &'a [u8])>,
    /// For 4-bit weights, the [`MAGNITUDES`] of each row's steps of K.
    magnitudes: Vec<u32>,
}

impl<'a> StoredRows<'a> {
    /// Rows of `k` weights, padded so that K can be cut into `splits` parts.
    pub fn new(bits: NpuBits, k: usize, splits: usize, rows: Vec<(f32, &'a [u8])>) -> Self {
        let shape = NpuShape::new(bits, k.max(splits * NpuShape::K_STEP), rows.len());
        let steps = shape.k / NpuShape::K_STEP;
        let mut magnitudes = vec![0; if bits == NpuBits::Four { rows.len() * steps } else { 0 }];
        for (sums, (_, row)) in magnitudes.chunks_mut(steps).zip(&rows) {
            for (sum, step) in sums.iter_mut().zip(row.chunks(NpuShape::K_STEP / 2)) {
                *sum = step.iter().map(|&byte| MAGNITUDES[usize::from(byte)]).sum();
            }
        }
        StoredRows { shape, rows, magnitudes }
    }

    /// For each row, the sum of its positive weights among these inputs, and that of its negative ones' magnitudes.
    fn sums(&self, inputs: Range<usize>) -> impl Iterator<Item = [i32; 2]> {
        self.magnitudes.chunks(self.shape.k / NpuShape::K_STEP).map(move |row| {
            let steps = row[inputs.start / NpuShape::K_STEP..inputs.end / NpuShape::K_STEP].iter();
            steps.fold([0, 0], |[up, down], &step| [up + (step & 0xffff) as i32, down + (step >> 16) as i32])
        })
    }

    /// Eight times each row's sum, for 4-bit weights. It makes up for the 8 taken off each input's low nibble.
    pub fn corrections(&self) -> impl Iterator<Item = i32> {
        self.sums(0..self.shape.k).map(|[up, down]| 8 * (up - down))
    }

    /// The fewest parts of K, from `least` on, at which no input can saturate a 16-bit sum of any of these matrices.
    pub fn safe_splits(matrices: &[StoredRows<'_>], least: usize) -> usize {
        // Nibbles run from -8 to 7, and each may take the worst sign for its weight.
        let is_safe = |[up, down]: [i32; 2]| 7 * up + 8 * down <= 32_767 && 8 * up + 7 * down <= 32_768;
        let shape = matrices[0].shape;
        let suffice = |&splits: &usize| {
            matrices.iter().all(|codes| shape.splits(splits).all(|inputs| codes.sums(inputs).all(is_safe)))
        };
        (least.max(shape.least_splits())..).find(suffice).expect("parts of one step are safe for any weights")
    }

    /// Writes one part of K in the NPU's layout: `[n / tile_n][k / 32][tile_n][32]`.
    fn tile(&self, inputs: Range<usize>, out: &mut [u8]) {
        let bits = self.shape.bits;
        let tile_n = if bits == NpuBits::Four { 64 } else { 32 };
        let run = bits.bytes(TILE_K);
        for (band, out) in out.chunks_mut(tile_n * bits.bytes(inputs.len())).enumerate() {
            out.fill(0);
            for (place, (_, row)) in self.rows.iter().skip(band * tile_n).take(tile_n).enumerate() {
                let weights = row.get(bits.bytes(inputs.start)..).unwrap_or_default();
                for (tile, weights) in out.chunks_mut(tile_n * run).zip(weights.chunks(run)) {
                    tile[place * run..][..weights.len()].copy_from_slice(weights);
                }
            }
        }
    }
}

/// A matrix in the NPU's memory. Each part of K is tiled alone, so any panel of it is one run of bytes.
pub(super) struct NpuMatrix {
    memory: BufferRange,
    pub npu: Npu,
    pub shape: NpuShape,
    pub splits: usize,
    pub domain: usize,
    /// One for each output, padding included.
    pub scales: Vec<f32>,
    /// Likewise.
    pub corrections: Vec<i32>,
}

impl NpuMatrix {
    pub fn upload(npu: &Npu, codes: &StoredRows<'_>, splits: usize, domain: usize) -> Result<NpuMatrix, NpuError> {
        let shape = codes.shape;
        let mut memory = npu.take(domain, shape.bytes())?;
        memory.fill(|bytes| {
            for inputs in shape.splits(splits) {
                let [start, end] = [inputs.start, inputs.end].map(|bound| shape.bits.bytes(bound * shape.n));
                codes.tile(inputs, &mut bytes[start..end]);
            }
        });
        let (mut scales, mut corrections) = (vec![0.0; shape.n], vec![0; shape.n]);
        for (scale, row) in scales.iter_mut().zip(&codes.rows) {
            *scale = row.0;
        }
        for (slot, correction) in corrections.iter_mut().zip(codes.corrections()) {
            *slot = correction;
        }
        Ok(NpuMatrix { memory, npu: npu.clone(), shape, splits, domain, scales, corrections })
    }

    /// The weights between these inputs and outputs, to be bound. They are alive as long as the matrix.
    pub fn part(&self, inputs: &Range<usize>, outputs: &Range<usize>) -> Result<RknnMem, NpuError> {
        let NpuShape { bits, n, .. } = self.shape;
        let offset = bits.bytes(inputs.start * n + outputs.start * inputs.len());
        self.memory.view(offset, bits.bytes(inputs.len() * outputs.len()))
    }

    /// The inputs and outputs of each run on one of `cores` cores.
    pub fn parts(&self, core: usize, cores: usize) -> impl Iterator<Item = [Range<usize>; 2]> {
        let (shape, splits) = (self.shape, self.splits);
        shape
            .panels(core, cores)
            .flat_map(move |outputs| shape.splits(splits).map(move |inputs| [inputs, outputs.clone()]))
    }
}
