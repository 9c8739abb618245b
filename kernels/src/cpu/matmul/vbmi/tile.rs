//! The inner loop that both VBMI kernels share: groups of weights times groups of activations.

use std::sync::atomic::{Ordering, compiler_fence};

use super::record::{RecordLayout, ScaleKind, ZeroPoint};
use crate::cpu::{
    matmul::gemm::groups::QUADS,
    simd::{Permutes, SIGNED, Simd, unroll},
};

/// Unpacked weights with one group in each lane: their codes, scales and minimums.
#[derive(Clone, Copy)]
pub(super) struct LaneWeights<S: Simd> {
    /// Unsigned, in the [`QuadOrder`](super::record::QuadOrder) of the format's record.
    pub quads: [S::Bytes; QUADS],
    /// For each part.
    pub scales: [S::Floats; 2],
    /// For each part, if the format has them.
    pub minimums: [S::Floats; 2],
}

impl<S: Simd> LaneWeights<S> {
    #[inline(always)]
    pub fn new(quads: [S::Bytes; QUADS], scales: [S::Floats; 2]) -> Self {
        LaneWeights { quads, scales, minimums: scales }
    }

    /// One of its [`vectors_of`]: the quads, each part's scales, and then each part's minimums.
    #[inline(always)]
    pub fn vector(&self, s: S, record: RecordLayout, index: usize) -> S::Bytes {
        match index.checked_sub(QUADS) {
            None => self.quads[index],
            Some(part) if part < record.parts => s.as_bytes(self.scales[part]),
            Some(part) => s.as_bytes(self.minimums[part - record.parts]),
        }
    }
}

/// How many vectors the [`LaneWeights`] for a record have.
pub(super) const fn vectors_of(record: RecordLayout) -> usize {
    QUADS + record.parts * if matches!(record.zero, ZeroPoint::Minimum) { 2 } else { 1 }
}

/// Any unsigned byte, for [`Simd::dot`].
const UNSIGNED: u8 = SIGNED - 1;

/// Adds the products of some sets of weights and some rows to `totals`. `weights` gives a [`LaneWeights::vector`] of a
/// set, and `input` a word of a row's records.
///
/// Each total takes the same steps, whatever the size of the tile.
#[inline(always)]
pub(super) fn add_groups<S: Permutes, const SETS: usize, const ROWS: usize>(
    s: S,
    record: RecordLayout,
    weights: impl Fn(usize, usize) -> S::Bytes,
    input: impl Fn(usize, usize) -> S::Bytes,
    totals: &mut [[S::Floats; SETS]; ROWS],
) {
    let zeros = [[s.splat_quad(0); SETS]; ROWS];
    let mut sums = zeros;
    let mut first_halves = zeros;
    let part_quads = QUADS / record.parts;
    // With few sums, two short chains of steps overlap better than one long one.
    let splits = record.parts == 1 && SETS * ROWS <= 2;
    unroll!(for QUAD in [0, 1, 2, 3, 4, 5, 6, 7] {
        let (part, mut quads) = (QUAD / part_quads, zeros[0]);
        for set in 0..SETS {
            quads[set] = weights(set, QUAD);
        }
        for row in 0..ROWS {
            if QUAD.is_multiple_of(part_quads) {
                sums[row] = match (record.zero, record.scale) {
                    (ZeroPoint::Bias(_), _) => [input(row, RecordLayout::TERMS + part); SETS],
                    (ZeroPoint::Minimum, ScaleKind::PowerOfTwo) => [input(row, RecordLayout::FACTOR); SETS],
                    (ZeroPoint::Minimum, ScaleKind::Exact) => zeros[0],
                };
            }
            if splits && QUAD == QUADS / 2 {
                std::mem::swap(&mut first_halves[row], &mut sums[row]);
            }
            let activations = input(row, QUAD);
            for set in 0..SETS {
                sums[row][set] = s.dot(UNSIGNED, sums[row][set], quads[set], activations);
            }
        }
        if (QUAD + 1).is_multiple_of(part_quads) {
            if ROWS > 1 {
                // Left alone, the optimiser loads the factors early, or mixes the parts, and spills the sums.
                for sum in sums.as_flattened_mut() {
                    *sum = s.as_bytes(s.pinned(s.as_floats(*sum)));
                }
                compiler_fence(Ordering::SeqCst);
            }
            let (mut scales, mut minimums) = ([s.zeros(); SETS], [s.zeros(); SETS]);
            for set in 0..SETS {
                scales[set] = s.as_floats(weights(set, QUADS + part));
                if record.zero == ZeroPoint::Minimum {
                    minimums[set] = s.as_floats(weights(set, QUADS + record.parts + part));
                }
            }
            // Rust 1.94 leaves this loop rolled, which keeps the whole tile in memory.
            unroll!(for row in ..ROWS {
                let factor = s.as_floats(input(row, RecordLayout::FACTOR));
                for set in 0..SETS {
                    let sum = s.add_integers(sums[row][set], first_halves[row][set]);
                    let total = &mut totals[row][set];
                    let products = match record.scale {
                        ScaleKind::Exact => s.mul(s.integers_to_floats(sum), factor),
                        ScaleKind::PowerOfTwo => s.sub(s.as_floats(sum), factor),
                    };
                    if record.zero == ZeroPoint::Minimum {
                        *total = s.mul_add(minimums[set], s.as_floats(input(row, RecordLayout::TERMS + part)), *total);
                    }
                    *total = s.mul_add(products, scales[set], *total);
                    if ROWS > 1 {
                        *total = s.pinned(*total);
                    }
                }
            });
            if ROWS > 1 {
                compiler_fence(Ordering::SeqCst);
            }
        }
    });
}
