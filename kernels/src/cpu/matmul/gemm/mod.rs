//! The GEMM driver for prefill and large decode batches, which multiplies many rows by packed panels of weights.
//!
//! A panel of weights is unpacked and transposed, so that a vector holds the same few columns of sixteen rows. Every
//! row of activations then passes over it. This module loops over the panels, and each kernel says how to pack one and
//! how to multiply a tile of rows by it.

pub(crate) mod floats;
pub(crate) mod groups;
pub(crate) mod rows;

use std::ops::Range;

use super::multiply::StripProduct;
use crate::cpu::{
    Panel, STRIP_ROWS, Strip,
    isa::compiled_for,
    simd::{LANES, LINE_BYTES, Line, Simd, unroll},
};

/// A GEMM micro-kernel and its sizes. Formats that unpack alike share one, so that it is compiled once for them all.
pub(crate) trait PanelKernel<S: Simd> {
    /// A piece of an encoded row of activations.
    type Input;
    /// The columns that one covers.
    const INPUT_COLUMNS: usize;
    /// The columns in a panel.
    const DEPTH: usize;
    /// The lines that sixteen rows take in a panel.
    const LINES: usize;
    /// The rows in each size of tile, from the largest down to one.
    const TILE_ROWS: &'static [usize] = if S::MANY_REGISTERS { &[8, 4, 2, 1] } else { &[4, 2, 1] };

    /// The most lines of later weights that a tile fetches during 32 columns.
    const PREFETCH_LINES: usize = 1;

    /// Adds the products of a tile. It calls [`WeightPrefetcher::fetch_in_tile`] for every 32 columns.
    fn multiply<const VECTORS: usize, const ROWS: usize>(s: S, tile: Tile<'_, Self::Input, ROWS>);
}

/// A function that packs some columns of sixteen rows of weights, from a given row of the strip on, into a panel.
///
/// It calls [`WeightPrefetcher::fetch_in_pack`] for every 32 columns.
pub(crate) type Pack<S> = fn(S, &StripProduct<'_>, usize, Range<usize>, &mut [Line], &mut WeightPrefetcher);

/// The operands of a micro-kernel: a few rows of activations, a panel of weights, and the sums to add to.
pub(crate) struct Tile<'a, Input, const ROWS: usize> {
    pub panel: &'a Panel,
    /// Each row's part for the panel's columns. They are equally long.
    pub inputs: [&'a [Input]; ROWS],
    /// Where the next tile's inputs start.
    pub upcoming: &'a [*const u8; ROWS],
    pub out: &'a mut [Strip; ROWS],
    /// The first of each strip's vectors that the panel adds to.
    pub first_vector: usize,
    pub prefetcher: &'a mut WeightPrefetcher,
}

/// The vectors of weights in a panel.
pub(crate) const fn vectors<S: Simd>() -> usize {
    if S::MANY_REGISTERS { 2 } else { 1 }
}

const fn contains(sizes: &[usize], size: usize) -> bool {
    match sizes {
        [first, rest @ ..] => *first == size || contains(rest, size),
        [] => false,
    }
}

/// Prefetches the next rows of weights, spread evenly over the work on these. A burst would stall the core.
#[derive(Clone, Copy)]
pub(crate) struct WeightPrefetcher {
    next: *const u8,
    /// Bytes for each 32 columns of a tile.
    tile_bytes: usize,
    /// Lines for each 32 columns of packing, which takes what the tiles leave.
    pack_lines: usize,
}

impl WeightPrefetcher {
    const COLUMNS: usize = 32;

    #[inline(always)]
    fn new(product: &StripProduct<'_>, rows: Range<usize>, tiles: usize, prefetch_lines: usize) -> Self {
        let bytes = rows.len() * product.weight.row_bytes();
        let steps = product.weight.columns().div_ceil(Self::COLUMNS);
        let (per_step, packs) = (bytes.div_ceil(steps), rows.len() / LANES);
        let pack_lines = per_step.saturating_sub(tiles * prefetch_lines * LINE_BYTES).div_ceil(packs * LINE_BYTES);
        let tile_bytes = per_step.saturating_sub(pack_lines * packs * LINE_BYTES).div_ceil(tiles);
        WeightPrefetcher { next: product.after(rows.end), tile_bytes, pack_lines }
    }

    /// Prefetches a tile's share for 32 columns, which must be a line at most.
    #[inline(always)]
    pub fn fetch_in_tile<S: Simd>(&mut self, s: S) {
        self.fetch_in_tile_within(s, 1);
    }

    /// Prefetches a tile's share for 32 columns, which must be so many `lines` at most.
    #[inline(always)]
    pub fn fetch_in_tile_within<S: Simd>(&mut self, s: S, lines: usize) {
        self.fetch(s, self.tile_bytes, lines);
    }

    /// Leaves the prefetching for all of a tile's `columns` to the caller. Returns its start, and the bytes per step.
    #[inline(always)]
    pub fn hand_over(&mut self, columns: usize, steps: usize) -> (*const u8, usize) {
        let start = self.next;
        let bytes = self.tile_bytes * columns.div_ceil(Self::COLUMNS);
        self.next = start.wrapping_add(bytes);
        (start, bytes.div_ceil(steps))
    }

    /// As [`Self::fetch_in_pack`] without a loop, for weights that take at most so many `lines` for 32 columns.
    #[inline(always)]
    pub fn fetch_in_pack_within<S: Simd>(&mut self, s: S, lines: usize) {
        self.fetch(s, self.pack_lines * LINE_BYTES, lines);
    }

    /// Fetches `bytes` in so many steps, none of which may be longer than a line.
    #[inline(always)]
    fn fetch<S: Simd>(&mut self, s: S, bytes: usize, steps: usize) {
        for step in 0..steps {
            s.prefetch(self.next.wrapping_add(step * bytes.div_ceil(steps)));
        }
        self.next = self.next.wrapping_add(bytes);
    }

    /// Prefetches the packing's share for 32 columns.
    #[inline(always)]
    pub fn fetch_in_pack<S: Simd>(&mut self, s: S) {
        for _ in 0..self.pack_lines {
            s.prefetch(self.next);
            self.next = self.next.wrapping_add(LINE_BYTES);
        }
    }
}

/// Clears a tile's totals for the first panel, and fetches the next tile's. Clearing all beforehand would wait for each.
#[inline(always)]
fn prepare<S: Simd, const ROWS: usize>(s: S, out: &mut [Strip; ROWS], first_vector: usize, is_first: bool) {
    for strip in out {
        let totals = &mut strip.vectors()[first_vector..][..vectors::<S>()];
        s.prefetch(totals.as_ptr().wrapping_byte_add(size_of::<[Strip; ROWS]>()).cast());
        if is_first {
            totals.fill([0.0; LANES]);
        }
    }
}

/// Multiplies the strip, panel by panel. `input_of` gives an encoded row.
pub(crate) fn multiply_panels<'a, S: Simd, K: PanelKernel<S, Input: 'a>>(
    s: S,
    pack: Pack<S>,
    product: &StripProduct<'_>,
    input_of: impl Fn(u32) -> &'a [K::Input] + Copy,
    out: &mut [Strip],
    panel: &mut Panel,
) {
    let (height, width) = (vectors::<S>() * LANES, product.weight.columns());
    let tiles = out.len().div_ceil(K::TILE_ROWS[0]);
    for first_row in (0..product.height()).step_by(height) {
        let mut prefetcher = WeightPrefetcher::new(product, first_row..first_row + height, tiles, K::PREFETCH_LINES);
        let first_vector = (first_row / LANES).min((STRIP_ROWS - height) / LANES);
        for first in (0..width).step_by(K::DEPTH) {
            let columns = first..width.min(first + K::DEPTH);
            for (vector, to) in panel.0.chunks_exact_mut(K::LINES).take(vectors::<S>()).enumerate() {
                pack(s, product, first_row + vector * LANES, columns.clone(), to, &mut prefetcher);
            }
            let (mut start, skipped) = (0, first / K::INPUT_COLUMNS);
            let count = (input_of(product.rows[0]).len() - skipped).min(K::DEPTH / K::INPUT_COLUMNS);
            unroll!(for ROWS in [8, 7, 6, 5, 4, 3, 2, 1] {
                if const { contains(K::TILE_ROWS, ROWS) } && start + ROWS <= out.len() {
                    compiled_for!(s, {
                        // These copies stay in registers.
                        let (input_of, count, skipped, mut ahead) = (input_of, count, skipped, prefetcher);
                        let (rows, _) = product.rows[start..].as_chunks::<ROWS>();
                        let mut next = [&[][..]; ROWS];
                        for row in 0..ROWS {
                            next[row] = &input_of(rows[0][row])[skipped..][..count];
                        }
                        for (index, out) in out[start..].as_chunks_mut::<ROWS>().0.iter_mut().enumerate() {
                            let (mut inputs, mut upcoming) = (next, [std::ptr::null(); ROWS]);
                            // After the last tile comes the first again, on the next panel.
                            let (rows, skipped) =
                                rows.get(index + 1).map_or((&rows[0], skipped + count), |rows| (rows, skipped));
                            for row in 0..ROWS {
                                inputs[row] = &inputs[row][..count];
                                next[row] = &input_of(rows[row])[skipped..];
                                upcoming[row] = next[row].as_ptr().cast();
                            }
                            prepare(s, out, first_vector, first == 0);
                            let tile =
                                Tile { panel, inputs, upcoming: &upcoming, out, first_vector, prefetcher: &mut ahead };
                            if const { S::MANY_REGISTERS } {
                                K::multiply::<2, ROWS>(s, tile)
                            } else {
                                K::multiply::<1, ROWS>(s, tile)
                            }
                        }
                        (prefetcher, start) = (ahead, start + rows.len() * ROWS);
                    });
                }
            });
        }
    }
}
