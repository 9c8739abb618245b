//! Attention over a paged KV cache, with an online softmax as in FlashAttention.
//!
//! A query takes pages in order, and a masked position adds exactly nothing. So its result does not depend on which
//! queries share its tile.

mod bf16;
mod gathered;
mod index;
mod kv_pages;

use std::ops::Range;

pub use bf16::attend_rounded;
use bytemuck::{Pod, Zeroable};
pub use gathered::{EntryList, attend_gathered};
pub use index::{IndexKeys, IndexRow, choose_largest, score_keys};
use kv_pages::KvPlane;
pub use kv_pages::{KvEntry, KvPages};

use super::{
    Isa,
    float_tile::{RightOperand, add_products},
    isa::{compiled_for, with_simd},
    rowwise::flush_tiny,
    simd::{LANES, Simd, for_tiles},
};
use crate::{Attention, KvFormat, Latent, PAGE_TOKENS, Sparse};

const PAGE_VECTORS: usize = PAGE_TOKENS / LANES;
const _: () = assert!(Attention::MAX_HEAD_DIM <= Latent::MAX_RANK);

/// One query head of one row, with the running state of its online softmax.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Query {
    vector: [f32; Query::MAX_DIM],
    /// The values so far, each weighted by `exp(score - largest)`.
    weighted: [[f32; LANES]; Latent::MAX_RANK / LANES],
    /// The sum of those weights, still spread over lanes.
    weights: [f32; LANES],
    largest: f32,
    first_visible: u32,
    end_visible: u32,
    padding: [u32; LANES - 3],
}

impl Query {
    /// The most values in a query or a key.
    pub const MAX_DIM: usize = Sparse::MAX_KEY_DIM;

    /// Starts afresh, to see the `visible` positions. Returns the vector, for the caller to fill and scale.
    pub fn start(&mut self, head_dim: usize, visible: Range<usize>) -> &mut [f32] {
        self.weighted[..head_dim.min(Latent::MAX_RANK).div_ceil(LANES)].fill([0.0; LANES]);
        (self.weights, self.largest) = ([0.0; LANES], f32::MIN);
        (self.first_visible, self.end_visible) = (visible.start as u32, visible.end as u32);
        &mut self.vector[..head_dim]
    }

    /// Adds an attention sink, which is a score with no value. Call it right after [`Query::start`].
    pub fn add_sink(&mut self, score: f32) {
        (self.weights[0], self.largest) = (1.0, score.max(f32::MIN));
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
///
/// # Panics
/// Unless the cache holds keys and values.
pub fn attend(isa: Isa, cache: &KvPages<'_>, pages: &[u32], head: usize, queries: &mut [Query]) {
    with_simd!(floats isa, s => match cache.shape().format {
        KvFormat::F32 => attend_pages::<_, 4>(s, cache, pages, head, queries),
        KvFormat::F16 => attend_pages::<_, 2>(s, cache, pages, head, queries),
        KvFormat::Q8 => attend_pages::<_, 1>(s, cache, pages, head, queries),
    })
}

/// One head's keys and values in one page.
#[derive(Clone, Copy)]
struct HeadPage<Keys, Values> {
    keys: Keys,
    values: Values,
    /// The rows of the keys.
    key_dim: usize,
    value_dim: usize,
    first_position: usize,
}

/// The positions that any of the queries sees.
fn visible_positions(queries: &[Query]) -> Range<usize> {
    let first = queries.iter().map(|query| query.first_visible as usize).min().unwrap_or(0);
    let end = queries.iter().map(|query| query.end_visible as usize).max().unwrap_or(0);
    first..end
}

/// For each page of `positions`: its first position, the start of a head's planes, and their start in the next page.
/// That may lie past `positions`, since the same thread is likely to take the next part too.
fn pages_of(
    cache: &KvPages<'_>,
    pages: &[u32],
    head: usize,
    positions: Range<usize>,
) -> impl Iterator<Item = (usize, [*const u8; 2])> {
    let end = positions.end.div_ceil(PAGE_TOKENS);
    (positions.start / PAGE_TOKENS..end).map(move |index| {
        let next = (index + 1).min(pages.len() - 1);
        let starts = [index, next].map(|index| cache.planes(pages[index], head).cast_const());
        (index * PAGE_TOKENS, starts)
    })
}

fn attend_pages<S: Simd, const BYTES: usize>(
    s: S,
    cache: &KvPages<'_>,
    pages: &[u32],
    head: usize,
    queries: &mut [Query],
) {
    let (key_dim, value_dim) = (cache.shape().head_dim, cache.shape().value_dim);
    for (first_position, starts) in pages_of(cache, pages, head, visible_positions(queries)) {
        let (keys, values) = planes_of::<BYTES>(cache, starts);
        attend_in_tiles(s, HeadPage { keys, values, key_dim, value_dim, first_position }, queries);
    }
}

/// The planes of keys and values of a page from [`pages_of`].
#[inline(always)]
fn planes_of<const BYTES: usize>(
    cache: &KvPages<'_>,
    [start, next]: [*const u8; 2],
) -> (KvPlane<BYTES, true>, KvPlane<BYTES, false>) {
    let (shape, values) = (cache.shape(), cache.shape().values());
    assert!(shape.value_dim > 0 && shape.ratio == 1, "the cache must hold keys and values");
    let ahead = |first: usize| [next.wrapping_add(first), next.wrapping_add(shape.head_bytes() / 2 + first)];
    let keys = KvPlane { start, ahead: ahead(0), padded_dim: shape.padded_dim() };
    let start = start.wrapping_add(shape.plane_bytes());
    (keys, KvPlane { start, ahead: ahead(shape.plane_bytes() / 2), padded_dim: values.padded_dim() })
}

fn attend_in_tiles<S: Simd, Keys: RightOperand, Values: RightOperand>(
    s: S,
    page: HeadPage<Keys, Values>,
    queries: &mut [Query],
) {
    for_tiles!((start, ROWS) in queries.len(), sizes [6, 4, 3, 2, 1] {
        let tile = queries[start..].first_chunk_mut().expect("the tile fits");
        compiled_for!(s, attend_page::<S, Keys, Values, ROWS>(s, page, tile));
    });
}

#[inline(always)]
fn attend_page<S: Simd, Keys: RightOperand, Values: RightOperand, const ROWS: usize>(
    s: S,
    page: HeadPage<Keys, Values>,
    queries: &mut [Query; ROWS],
) {
    let slot = |position: u32| (position as usize).saturating_sub(page.first_position).min(PAGE_TOKENS);
    let visible = queries.each_ref().map(|query| slot(query.first_visible)..slot(query.end_visible));
    let Some(slots) = visible.iter().filter(|slots| !slots.is_empty()).map(|slots| slots.end).max() else { return };

    let mut scores = [[[0.0; LANES]; PAGE_VECTORS]; ROWS];
    let vectors = queries.each_ref().map(|query| &query.vector[..]);
    let mut out = scores.each_mut().map(|row| &mut row[..]);
    // SAFETY: a plane of keys has a row for each dimension, and a lane for each slot.
    unsafe { add_all_products(s, vectors, page.key_dim, page.keys, slots.div_ceil(LANES), &mut out) };

    let value_vectors = page.value_dim.div_ceil(LANES);
    for row in 0..ROWS {
        if visible[row].len() < PAGE_TOKENS {
            scores[row].as_flattened_mut()[..visible[row].start].fill(f32::NEG_INFINITY);
            scores[row].as_flattened_mut()[visible[row].end..].fill(f32::NEG_INFINITY);
        }
        update_softmax(s, &mut queries[row], &mut scores[row], value_vectors);
        if Values::HAS_PAIRS {
            bf16::round_in_place(s, &mut scores[row]);
        }
    }
    let depth = if Values::HAS_PAIRS { slots.div_ceil(2) } else { slots };

    let weights = scores.each_ref().map(|row| row.as_flattened());
    let mut out = queries.each_mut().map(|query| &mut query.weighted[..]);
    // SAFETY: a plane of values has a row for each slot, padded to whole vectors.
    unsafe { add_all_products(s, weights, depth, page.values, value_vectors, &mut out) };
}

/// Turns a page's scores into weights, and rescales what came before if one of them is the largest yet.
#[inline(always)]
fn update_softmax<S: Simd>(s: S, query: &mut Query, scores: &mut [[f32; LANES]; PAGE_VECTORS], value_vectors: usize) {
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
        let weight = flush_tiny(s, s.exp(s.sub(s.floats(*vector), s.splat(largest))));
        weights = s.add(weights, weight);
        *vector = s.to_array(weight);
    }
    query.weights = s.to_array(weights);
}

/// Covers `vectors` vectors with the widest tiles that the registers hold.
///
/// # Safety
/// `right` must have `depth` rows of that many vectors.
#[inline(always)]
unsafe fn add_all_products<S: Simd, M: RightOperand, const ROWS: usize>(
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
