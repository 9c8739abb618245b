//! How a matrix is padded and cut for the RK3588's NPU. The planner and the backend both size from this.

use std::ops::Range;

use offload_kernels::Format;

/// The number of bits in a weight that the NPU multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum NpuBits {
    /// The NPU has no product of 8 by 4 bits, so each input becomes two rows of 4.
    Four = 4,
    /// Inputs are multiplied as they are.
    Eight = 8,
}

impl NpuBits {
    /// That of a format which the NPU multiplies.
    pub fn of(format: Format) -> Option<NpuBits> {
        match format {
            Format::W4 | Format::W4Plain => Some(NpuBits::Four),
            Format::W8 | Format::W8Plain => Some(NpuBits::Eight),
            _ => None,
        }
    }

    /// The size of `count` weights.
    pub fn bytes(self, count: usize) -> usize {
        (count * self as usize).div_ceil(8)
    }

    /// The NPU's rows for each input row.
    pub fn rows_per_input(self) -> usize {
        8 / self as usize
    }
}

/// A matrix of `n` outputs and `k` inputs, padded with zeros so that every part of it starts on a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NpuShape {
    /// The width of its weights.
    pub bits: NpuBits,
    /// A multiple of [`NpuShape::K_STEP`].
    pub k: usize,
    /// A multiple of [`NpuShape::N_STEP`].
    pub n: usize,
}

impl NpuShape {
    /// The NPU's cores.
    pub const CORES: usize = 3;
    /// Its IOMMU domains.
    pub const DOMAINS: usize = 16;
    /// The most that a domain may hold. A view's offset cannot reach 2 GiB, and contexts need some room too.
    pub const DOMAIN_BYTES: u64 = (2 << 30) - (64 << 20);
    /// K is cut at multiples of this.
    pub const K_STEP: usize = 128;
    /// N is cut at multiples of this.
    pub const N_STEP: usize = 64;
    /// The most inputs of a matrix, which keeps its sums within 32 bits.
    pub const MAX_K: usize = 1 << 16;
    /// The most input rows in one run.
    pub const RUN_ROWS: usize = 128;
    /// The largest K and N of one run that are known to work.
    const RUN_SIDE: usize = 8192;

    /// Pads a matrix.
    pub fn new(bits: NpuBits, k: usize, n: usize) -> NpuShape {
        NpuShape { bits, k: k.next_multiple_of(Self::K_STEP), n: n.next_multiple_of(Self::N_STEP) }
    }

    /// Its size on the NPU.
    pub fn bytes(self) -> usize {
        self.bits.bytes(self.k * self.n)
    }

    /// Its size with each output's scale and correction.
    pub fn resident_bytes(self) -> usize {
        self.bytes() + 8 * self.n
    }

    /// The fewest parts into which K can be cut.
    pub fn least_splits(self) -> usize {
        self.k.div_ceil(Self::RUN_SIDE)
    }

    /// The inputs of each of `count` parts.
    pub fn splits(self, count: usize) -> impl Iterator<Item = Range<usize>> {
        (0..count).map(move |index| share(self.k, Self::K_STEP, index, count))
    }

    /// The outputs of each run on one of `cores` cores. A narrow matrix leaves some cores none.
    pub fn panels(self, core: usize, cores: usize) -> impl Iterator<Item = Range<usize>> {
        let each = self.n.div_ceil(cores * Self::RUN_SIDE);
        let panels = (0..each).map(move |index| share(self.n, Self::N_STEP, core * each + index, cores * each));
        panels.filter(|panel| !panel.is_empty())
    }

    /// The size of a core's buffer for `rows` rows of `row_bytes`. A sync covers a whole buffer, so there is one for
    /// each power of two.
    pub fn buffer_bytes(rows: usize, row_bytes: usize) -> usize {
        (rows.next_power_of_two() * row_bytes).next_power_of_two().max(4096)
    }

    /// A core's largest buffers for inputs and for outputs, when `cores` share the matrix.
    pub fn largest_buffers(self, rows: usize, cores: usize) -> [usize; 2] {
        let widest = self.panels(0, cores).map(|panel| panel.len()).max().unwrap_or(0);
        [self.k.min(Self::RUN_SIDE), 4 * widest].map(|bytes| Self::buffer_bytes(rows.min(Self::RUN_ROWS), bytes))
    }
}

/// One of `count` nearly equal runs of whole steps. None is longer than the first.
fn share(total: usize, step: usize, index: usize, count: usize) -> Range<usize> {
    let [start, end] = [index, index + 1].map(|bound| (total / step * bound).div_ceil(count) * step);
    start..end
}
