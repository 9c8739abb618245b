//! The register tile of float GEMM, which attention and prefill share: scalars times a matrix that is read in vectors.

use super::simd::{LANES, Simd};

/// The right-hand matrix of a float product, which is loaded one vector at a time.
pub(crate) trait RightOperand: Copy {
    /// Whether a lane holds two bf16 values, on both sides of the product.
    const HAS_PAIRS: bool = false;

    /// Sixteen neighbouring values of a row.
    ///
    /// # Safety
    /// The matrix must have them.
    unsafe fn load<S: Simd>(self, s: S, row: usize, vector: usize) -> S::Floats;

    /// Called as `count` more vectors are loaded, after `done` of them. A matrix may fetch its successor meanwhile.
    #[inline(always)]
    fn fetch_ahead<S: Simd>(self, _s: S, _done: usize, _count: usize) {}
}

/// Adds `left[r] * right` to `VECTORS` vectors of each `out[r]`. Each sum runs in order of depth,
/// so its value does not depend on the tile's shape.
///
/// # Safety
/// `right` must have `depth` rows, with `VECTORS` vectors from `first_vector` on.
#[inline(always)]
pub(crate) unsafe fn add_products<S: Simd, M: RightOperand, const ROWS: usize, const VECTORS: usize>(
    s: S,
    left: [&[f32]; ROWS],
    depth: usize,
    right: M,
    first_vector: usize,
    out: &mut [&mut [[f32; LANES]]; ROWS],
) {
    let mut sums = [[s.zeros(); VECTORS]; ROWS];
    for row in 0..ROWS {
        assert!(left[row].len() >= depth);
        for vector in 0..VECTORS {
            sums[row][vector] = s.floats(out[row][first_vector + vector]);
        }
    }
    for step in 0..depth {
        right.fetch_ahead(s, first_vector * depth + step * VECTORS, VECTORS);
        let mut values = [s.zeros(); VECTORS];
        for vector in 0..VECTORS {
            // SAFETY: the caller vouches for the matrix's size.
            values[vector] = unsafe { right.load(s, step, first_vector + vector) };
        }
        for row in 0..ROWS {
            // SAFETY: the row's length was checked above.
            let factor = s.splat(unsafe { *left[row].get_unchecked(step) });
            for vector in 0..VECTORS {
                let (value, sum) = (values[vector], sums[row][vector]);
                sums[row][vector] =
                    if M::HAS_PAIRS { s.dot_bf16(factor, value, sum) } else { s.mul_add(factor, value, sum) };
            }
        }
    }
    for row in 0..ROWS {
        for vector in 0..VECTORS {
            out[row][first_vector + vector] = s.to_array(sums[row][vector]);
        }
    }
}
