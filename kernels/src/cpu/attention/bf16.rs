//! Attention with both products in bf16, for processors that multiply it twice as fast as `f32`.
//!
//! A page is rounded once for all the queries. Scores, the softmax and every sum stay in `f32`.

use bytemuck::cast_slice_mut;

use super::{HeadPage, PAGE_VECTORS, Query, attend, attend_in_tiles, pages_of, planes_of, visible_positions};
use crate::{
    KvFormat, PAGE_TOKENS,
    cpu::{
        Isa, KvPages, Strip,
        float_tile::RightOperand,
        isa::{compiled_for, with_bf16},
        simd::{LANES, Line, Simd},
    },
};

/// As [`attend`], in bf16 if that is faster and the cache is not `f32`. `scratch` must hold a page of one head.
///
/// It leaves the queries' vectors rounded, so they must be started again before they attend again.
///
/// # Panics
/// As [`attend`], or if `scratch` has fewer than 256 bytes for each of a head's values, counted in whole vectors.
pub fn attend_rounded(
    isa: Isa,
    cache: &KvPages<'_>,
    pages: &[u32],
    head: usize,
    queries: &mut [Query],
    scratch: &mut [Strip],
) {
    let scratch = cast_slice_mut(scratch);
    with_bf16!(isa, s => match cache.shape().format {
        KvFormat::F32 => attend(isa, cache, pages, head, queries),
        KvFormat::F16 => attend_pages::<_, 2>(s, cache, pages, head, queries, scratch),
        KvFormat::Q8 => attend_pages::<_, 1>(s, cache, pages, head, queries, scratch),
    }, else attend(isa, cache, pages, head, queries))
}

/// A page's keys or values in bf16. A lane holds the values of two neighbouring rows.
#[derive(Clone, Copy)]
pub(super) struct Bf16Plane<'a> {
    pub lines: &'a [Line],
    /// Vectors in a row.
    pub width: usize,
}

impl RightOperand for Bf16Plane<'_> {
    const HAS_PAIRS: bool = true;

    #[inline(always)]
    unsafe fn load<S: Simd>(self, s: S, row: usize, vector: usize) -> S::Floats {
        // SAFETY: the caller stays within the page.
        s.floats(unsafe { self.lines.get_unchecked(row * self.width + vector) }.0)
    }
}

fn attend_pages<S: Simd, const BYTES: usize>(
    s: S,
    cache: &KvPages<'_>,
    pages: &[u32],
    head: usize,
    queries: &mut [Query],
    scratch: &mut [Line],
) {
    let dim = cache.shape().head_dim;
    let value_dim = cache.shape().value_dim;
    let positions = visible_positions(queries);
    let (key_rows, value_vectors) = (dim.div_ceil(2), value_dim.div_ceil(LANES));
    let (keys, values) = scratch.split_at_mut(key_rows * PAGE_VECTORS);
    let values = &mut values[..PAGE_TOKENS / 2 * value_vectors];
    compiled_for!(s, round_queries(s, queries, dim));
    for (first_position, starts) in pages_of(cache, pages, head, positions.clone()) {
        let (key_plane, value_plane) = planes_of::<BYTES>(cache, starts);
        let slots = (positions.end - first_position).min(PAGE_TOKENS);
        // SAFETY: a plane of keys has a row for each dimension, and a plane of values one for each slot.
        compiled_for!(s, unsafe {
            pair_rows(s, key_plane, [dim, PAGE_VECTORS], keys);
            pair_rows(s, value_plane, [slots, value_vectors], values);
        });
        let keys = Bf16Plane { lines: keys, width: PAGE_VECTORS };
        let values = Bf16Plane { lines: values, width: value_vectors };
        attend_in_tiles(s, HeadPage { keys, values, key_dim: key_rows, value_dim, first_position }, queries);
    }
}

/// Rounds the vectors of queries of `dim` values, in place.
#[inline(always)]
pub(super) fn round_queries<S: Simd>(s: S, queries: &mut [Query], dim: usize) {
    for query in queries {
        let vector = &mut query.vector[..dim.next_multiple_of(2 * LANES)];
        vector[dim..].fill(0.0);
        round_in_place(s, vector.as_chunks_mut().0);
    }
}

/// Rounds the first `rows` of a plane. An odd one is paired with zeros, since what lies beyond it may be NaN.
///
/// # Safety
/// The plane must have those rows, of so many `vectors`.
#[inline(always)]
pub(super) unsafe fn pair_rows<S: Simd>(s: S, plane: impl RightOperand, [rows, vectors]: [usize; 2], to: &mut [Line]) {
    for (row, lines) in (0..rows).step_by(2).zip(to.chunks_exact_mut(vectors)) {
        for (vector, line) in lines.iter_mut().enumerate() {
            plane.fetch_ahead(s, row * vectors + 2 * vector, 2);
            // SAFETY: the caller vouches for the rows.
            let (even, odd) = unsafe {
                (plane.load(s, row, vector), if row + 1 < rows { plane.load(s, row + 1, vector) } else { s.zeros() })
            };
            line.0 = s.to_array(s.pair_bf16(even, odd));
        }
    }
}

/// Rounds the values to bf16, which then fill the first half of their place.
#[inline(always)]
pub(super) fn round_in_place<S: Simd>(s: S, vectors: &mut [[f32; LANES]]) {
    for pair in 0..vectors.len() / 2 {
        vectors[pair] = s.to_array(s.narrow_bf16(s.floats(vectors[2 * pair]), s.floats(vectors[2 * pair + 1])));
    }
}
