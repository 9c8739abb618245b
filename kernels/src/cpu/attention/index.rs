//! The kernels of sparse attention's indexer: scoring cached keys, and choosing the top k.

use std::ops::Range;

use bytemuck::cast_slice_mut;

use super::{
    PAGE_VECTORS, add_all_products,
    gathered::{EntryCursor, EntryLookup, TransposedKeys},
};
use crate::{
    KvFormat, PAGE_TOKENS,
    cpu::{
        Isa, Strip,
        float_tile::RightOperand,
        isa::{compiled_for, with_simd},
        simd::{LANES, Line, Simd, for_tiles},
    },
};

/// One row's queries for [`score_keys`], and the place for its scores.
#[derive(Default)]
pub struct IndexRow<'a> {
    /// Its query heads.
    pub queries: &'a [f32],
    /// A weight for each, or else ones.
    pub weights: Option<&'a [f32]>,
    /// Gets a score for as many of the keys as it has room for.
    pub scores: &'a mut [f32],
}

/// An indexer's cached keys.
#[derive(Clone, Copy)]
pub struct IndexKeys<'a> {
    /// Finds a group's key.
    pub lookup: EntryLookup<'a>,
    /// Values in a key.
    pub dim: usize,
    /// How they are stored.
    pub format: KvFormat,
}

/// Scores the keys of some `groups` for each row, as [`Indexer`](crate::Indexer) says.
///
/// `scratch` must hold 64 keys as floats.
pub fn score_keys(
    isa: Isa,
    keys: IndexKeys<'_>,
    groups: Range<usize>,
    rows: &mut [IndexRow<'_>],
    scratch: &mut [Strip],
) {
    let scratch = cast_slice_mut(scratch);
    with_simd!(floats isa, s => match keys.format {
        KvFormat::F32 => score_groups::<_, 4>(s, keys, groups, rows, scratch),
        KvFormat::F16 => score_groups::<_, 2>(s, keys, groups, rows, scratch),
        KvFormat::Q8 => score_groups::<_, 1>(s, keys, groups, rows, scratch),
    })
}

fn score_groups<S: Simd, const BYTES: usize>(
    s: S,
    keys: IndexKeys<'_>,
    groups: Range<usize>,
    rows: &mut [IndexRow<'_>],
    scratch: &mut [Line],
) {
    let mut cursor = EntryCursor::<BYTES>::new(keys.lookup, groups.start, groups.end, keys.dim);
    for first in (0..groups.len()).step_by(PAGE_TOKENS) {
        let transposed = TransposedKeys::<BYTES, false>::of(s, cursor.next_page(), PAGE_TOKENS, scratch);
        for row in rows.iter_mut().filter(|row| row.scores.len() > first) {
            let mut sums = [[0.0; LANES]; PAGE_VECTORS];
            for_tiles!((head, HEADS) in row.queries.len() / keys.dim, sizes [6, 4, 2, 1] {
                compiled_for!(s, add_heads::<S, _, HEADS>(s, transposed, keys.dim, row, head, &mut sums));
            });
            let scores = &mut row.scores[first..];
            let count = scores.len().min(PAGE_TOKENS);
            scores[..count].copy_from_slice(&sums.as_flattened()[..count]);
        }
    }
}

#[inline(always)]
fn add_heads<S: Simd, Keys: RightOperand, const HEADS: usize>(
    s: S,
    keys: Keys,
    dim: usize,
    row: &IndexRow<'_>,
    first_head: usize,
    sums: &mut [[f32; LANES]; PAGE_VECTORS],
) {
    let mut products = [[[0.0; LANES]; PAGE_VECTORS]; HEADS];
    let queries = std::array::from_fn(|head| &row.queries[(first_head + head) * dim..][..dim]);
    let mut out = products.each_mut().map(|head| &mut head[..]);
    // SAFETY: the keys have a row for each dimension, and a lane for each slot.
    unsafe { add_all_products(s, queries, dim, keys, PAGE_VECTORS, &mut out) };
    for (head, products) in products.iter().enumerate() {
        let weight = s.splat(row.weights.map_or(1.0, |weights| weights[first_head + head]));
        for (sum, &product) in sums.iter_mut().zip(products) {
            *sum = s.to_array(s.mul_add(weight, s.max(s.zeros(), s.floats(product)), s.floats(*sum)));
        }
    }
}

/// Fills `chosen` with the rising indices of the largest `scores`, of which there are more. `spare` is as long.
///
/// It overwrites both.
pub fn choose_largest(scores: &mut [f32], spare: &mut [f32], chosen: &mut [u32]) {
    let (ranks, spare): (&mut [i32], &mut [i32]) = (cast_slice_mut(scores), cast_slice_mut(spare));
    // Integers that order as the floats do, NaN included.
    for rank in &mut *ranks {
        *rank = if *rank < 0 { -(*rank & i32::MAX) } else { *rank };
    }
    spare.copy_from_slice(ranks);
    let (_, &mut least, above) = spare.select_nth_unstable(ranks.len() - chosen.len());
    let mut ties = chosen.len() - above.iter().filter(|&&rank| rank > least).count();

    let mut count = 0;
    for (index, &rank) in ranks.iter().enumerate() {
        // Each index is written and most are overwritten, since a branch would be mispredicted.
        let Some(place) = chosen.get_mut(count) else { break };
        *place = index as u32;
        let takes_tie = usize::from(rank == least && ties > 0);
        ties -= takes_tie;
        count += usize::from(rank > least) + takes_tie;
    }
}
