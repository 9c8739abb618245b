//! Attention over paged keys and values, with a running softmax.
//!
//! A query meets pages in order, and a masked position adds exactly nothing. So its result does not
//! depend on which queries share its tile.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::{
    Isa, KvPages,
    float_tile::{Matrix, add_products},
    isa::{compiled_for, with_simd},
    kv_pages::Plane,
    simd::{LANES, Simd, for_tiles},
};
use crate::{Attention, KvFormat, PAGE_TOKENS};

const PAGE_VECTORS: usize = PAGE_TOKENS / LANES;

/// One head of one row, part way through its positions.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Query {
    vector: [f32; Attention::MAX_HEAD_DIM],
    /// The values so far, each weighted by `exp(score - largest)`.
    weighted: [[f32; LANES]; Attention::MAX_HEAD_DIM / LANES],
    /// The sum of those weights, still spread over lanes.
    weights: [f32; LANES],
    largest: f32,
    first_visible: u32,
    end_visible: u32,
    padding: [u32; LANES - 3],
}

impl Query {
    /// Starts afresh, to see the `visible` positions. Returns the vector, for the caller to fill and scale.
    pub fn start(&mut self, head_dim: usize, visible: Range<usize>) -> &mut [f32] {
        self.weighted[..head_dim.div_ceil(LANES)].fill([0.0; LANES]);
        (self.weights, self.largest) = ([0.0; LANES], f32::MIN);
        (self.first_visible, self.end_visible) = (visible.start as u32, visible.end as u32);
        &mut self.vector[..head_dim]
    }

    /// Writes the result over the positions seen. Returns the logarithm of their softmax's denominator.
    pub fn finish(&self, out: &mut [f32]) -> f32 {
        let total: f32 = self.weights.iter().sum();
        let inverse = 1.0 / total;
        out.iter_mut().zip(self.weighted.as_flattened()).for_each(|(out, value)| *out = value * inverse);
        self.largest + total.ln()
    }
}

/// Lets each query attend to its visible positions of one KV head. `pages` lists the sequence's pages.
pub fn attend(isa: Isa, cache: &KvPages<'_>, pages: &[u32], head: usize, queries: &mut [Query]) {
    with_simd!(floats isa, s => match cache.shape().format {
        KvFormat::F32 => attend_pages::<_, 4>(s, cache, pages, head, queries),
        KvFormat::F16 => attend_pages::<_, 2>(s, cache, pages, head, queries),
        KvFormat::Q8 => attend_pages::<_, 1>(s, cache, pages, head, queries),
    })
}

/// One head's planes in one page.
#[derive(Clone, Copy)]
struct Page<const BYTES: usize> {
    keys: Plane<BYTES, true>,
    values: Plane<BYTES, false>,
    head_dim: usize,
    first_position: usize,
}

fn attend_pages<S: Simd, const BYTES: usize>(
    s: S,
    cache: &KvPages<'_>,
    pages: &[u32],
    head: usize,
    queries: &mut [Query],
) {
    let first = queries.iter().map(|query| query.first_visible as usize).min().unwrap_or(0);
    let end = queries.iter().map(|query| query.end_visible as usize).max().unwrap_or(0).div_ceil(PAGE_TOKENS);
    let (padded_dim, plane_bytes) = (cache.shape().padded_dim(), cache.shape().plane_bytes());
    for index in first / PAGE_TOKENS..end {
        let start = cache.keys(pages[index], head).cast_const();
        let next = cache.keys(pages[(index + 1).min(end - 1)], head).cast_const();
        let page = Page::<BYTES> {
            keys: Plane { start, next, padded_dim },
            values: Plane { start: start.wrapping_add(plane_bytes), next: next.wrapping_add(plane_bytes), padded_dim },
            head_dim: cache.shape().head_dim,
            first_position: index * PAGE_TOKENS,
        };
        for_tiles!((start, ROWS) in queries.len(), sizes [6, 4, 3, 2, 1] {
            let tile = queries[start..].first_chunk_mut().expect("the tile fits");
            compiled_for!(s, attend_page::<S, BYTES, ROWS>(s, page, tile));
        });
    }
}

#[inline(always)]
fn attend_page<S: Simd, const BYTES: usize, const ROWS: usize>(s: S, page: Page<BYTES>, queries: &mut [Query; ROWS]) {
    let slot = |position: u32| (position as usize).saturating_sub(page.first_position).min(PAGE_TOKENS);
    let visible = queries.each_ref().map(|query| slot(query.first_visible)..slot(query.end_visible));
    let Some(slots) = visible.iter().filter(|slots| !slots.is_empty()).map(|slots| slots.end).max() else { return };

    let mut scores = [[[0.0; LANES]; PAGE_VECTORS]; ROWS];
    let (vectors, mut out) =
        (queries.each_ref().map(|query| &query.vector[..]), scores.each_mut().map(|row| &mut row[..]));
    // SAFETY: a plane of keys has a row for each dimension, and a lane for each slot.
    unsafe { add_all_products(s, vectors, page.head_dim, page.keys, slots.div_ceil(LANES), &mut out) };

    let value_vectors = page.head_dim.div_ceil(LANES);
    for row in 0..ROWS {
        if visible[row].len() < PAGE_TOKENS {
            scores[row].as_flattened_mut()[..visible[row].start].fill(f32::NEG_INFINITY);
            scores[row].as_flattened_mut()[visible[row].end..].fill(f32::NEG_INFINITY);
        }
        fold_in_scores(s, &mut queries[row], &mut scores[row], value_vectors);
    }

    let weights = scores.each_ref().map(|row| row.as_flattened());
    let mut out = queries.each_mut().map(|query| &mut query.weighted[..]);
    // SAFETY: a plane of values has a row for each slot, padded to whole vectors.
    unsafe { add_all_products(s, weights, slots, page.values, value_vectors, &mut out) };
}

/// Turns a page's scores into weights, and rescales what came before if one of them is the largest yet.
#[inline(always)]
fn fold_in_scores<S: Simd>(s: S, query: &mut Query, scores: &mut [[f32; LANES]; PAGE_VECTORS], value_vectors: usize) {
    let mut largest = s.splat(query.largest);
    for vector in &*scores {
        largest = s.max(largest, s.floats(*vector));
    }
    let (largest, mut weights) = (s.largest(largest), s.floats(query.weights));
    if largest > query.largest {
        let shrink = s.exp(s.splat(query.largest - largest));
        weights = s.mul(weights, shrink);
        for vector in &mut query.weighted[..value_vectors] {
            *vector = s.to_array(s.mul(s.floats(*vector), shrink));
        }
        query.largest = largest;
    }
    for vector in scores {
        // Far smaller weights would make subnormal products, which some processors take very long over.
        let weight = s.exp(s.sub(s.floats(*vector), s.splat(largest)));
        let weight = s.sub(s.add(weight, s.splat(NEGLIGIBLE)), s.splat(NEGLIGIBLE));
        weights = s.add(weights, weight);
        *vector = s.to_array(weight);
    }
    query.weights = s.to_array(weights);
}

/// Adding and subtracting this rounds weights below 1e-27 to zero.
const NEGLIGIBLE: f32 = 1e-20;

/// Covers `vectors` vectors with the widest tiles that the registers hold.
///
/// # Safety
/// `right` must have `depth` rows of that many vectors.
#[inline(always)]
unsafe fn add_all_products<S: Simd, M: Matrix, const ROWS: usize>(
    s: S,
    left: [&[f32]; ROWS],
    depth: usize,
    right: M,
    vectors: usize,
    out: &mut [&mut [[f32; LANES]]; ROWS],
) {
    let registers = if S::MANY_REGISTERS { 24 } else { 4 };
    let mut first = 0;
    super::simd::unroll!(for VECTORS in [4, 2, 1] {
        while (VECTORS == 1 || VECTORS * ROWS <= registers) && first + VECTORS <= vectors {
            // SAFETY: the caller vouches for the matrix's size.
            unsafe { add_products::<S, M, ROWS, VECTORS>(s, left, depth, right, first, out) };
            first += VECTORS;
        }
    });
}
