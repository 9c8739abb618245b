//! The randomized Hadamard rotation of `W4` and `W8`, which spreads a row's outliers so that one scale suits all of it.
//!
//! It is orthonormal, so rotating both a row of weights and its input keeps their product. Stored files depend on
//! every detail here. It only adds, subtracts and multiplies, in a fixed order, so all processors give the same bits.

/// The largest block that is mixed.
pub const MAX_BLOCK: usize = 1024;

/// The size of the blocks of a row: the largest power of two that divides it, up to [`MAX_BLOCK`].
pub const fn block(columns: usize) -> usize {
    1 << (columns | MAX_BLOCK).trailing_zeros()
}

/// Whether a column changes its sign before it is mixed.
#[inline(always)]
pub const fn flips(column: usize) -> bool {
    let hash = (column as u32).wrapping_add(1).wrapping_mul(0x9E37_79B1);
    (hash ^ hash >> 15).wrapping_mul(0x85EB_CA77) >> 31 == 1
}

/// Flips signs, then applies a Walsh-Hadamard transform to each block, and divides by the root of its size.
///
/// # Panics
/// If the length is not a multiple of 16.
#[inline(always)]
pub fn rotate(row: &mut [f32]) {
    flip_signs(row);
    hadamard(row);
}

/// Undoes [`rotate`].
#[inline(always)]
pub fn unrotate(row: &mut [f32]) {
    hadamard(row);
    flip_signs(row);
}

#[inline(always)]
fn flip_signs(row: &mut [f32]) {
    for (column, value) in row.iter_mut().enumerate() {
        *value = f32::from_bits(value.to_bits() ^ u32::from(flips(column)) << 31);
    }
}

#[inline(always)]
fn hadamard(row: &mut [f32]) {
    const LANES: usize = 16;
    assert!(row.len().is_multiple_of(LANES));
    let block = block(row.len());
    let lines = row.as_chunks_mut::<LANES>().0;
    let scale = 1.0 / (block as f32).sqrt();
    for line in &mut *lines {
        let mut values = *line;
        for distance in [1, 2, 4, 8] {
            let before = values;
            for lane in 0..LANES {
                let own = if lane & distance == 0 { before[lane] } else { -before[lane] };
                values[lane] = before[lane ^ distance] + own;
            }
        }
        *line = values;
    }
    for stage in 0..(block / LANES).ilog2() {
        for pair in lines.chunks_exact_mut(2 << stage) {
            let (first, second) = pair.split_at_mut(1 << stage);
            for (a, b) in first.as_flattened_mut().iter_mut().zip(second.as_flattened_mut()) {
                (*a, *b) = (*a + *b, *a - *b);
            }
        }
    }
    for value in row {
        *value *= scale;
    }
}
