//! The predicted cost of a dispatch, by which a queue keeps its submissions short.

/// A float operation counts as this many integer ones, since one instruction multiplies four pairs of bytes.
pub(super) const FLOAT_OPS: usize = 4;

/// An upper estimate of arithmetic and memory traffic.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cost {
    /// Multiplications and additions of bytes, as in a quantized matrix product.
    pub ops: f64,
    /// Bytes of the device's memory that are read or written.
    pub bytes: f64,
}

/// What one workgroup costs. For attention it is the cost of each key, which depends on the batch's depth.
#[derive(Clone, Copy, Debug)]
pub struct WorkgroupCost {
    each: Cost,
    /// The most keys that a workgroup reads at any depth. One if it reads no cache.
    most_keys: usize,
    /// The workgroups among which a row's keys are divided.
    splits: usize,
}

impl WorkgroupCost {
    pub(super) fn fixed(ops: usize, bytes: usize) -> Self {
        WorkgroupCost::per_key(ops, bytes, 1, 1)
    }

    pub(super) fn per_key(ops: usize, bytes: usize, most_keys: usize, splits: usize) -> Self {
        WorkgroupCost { each: Cost { ops: ops as f64, bytes: bytes as f64 }, most_keys, splits }
    }

    /// The cost when no row sees more than `depth` positions.
    pub fn at(&self, depth: usize) -> Cost {
        let keys = self.most_keys.min(depth).div_ceil(self.splits).max(1) as f64;
        Cost { ops: self.each.ops * keys, bytes: self.each.bytes * keys }
    }
}
