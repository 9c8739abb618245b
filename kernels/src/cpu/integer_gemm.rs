//! Products of integer weights with prompt rows.
//!
//! A panel of weights is unpacked and transposed, so that a vector holds four codes from each of
//! sixteen rows. Every row of activations then passes over it, four codes at a time.

use std::{
    array::from_fn,
    mem::MaybeUninit,
    sync::atomic::{Ordering, compiler_fence},
};

use super::{
    GROUP, Panel, STRIP_ROWS, Strip,
    encoding::IntegerGroup,
    isa::compiled_for,
    multiply::{Lookahead, Product},
    simd::{GROUPS, LANES, Line, SIGNED, Simd, for_tiles, unroll},
    unpack::{IntegerFormat, Padding, SPAN},
};

const QUADS: usize = GROUP / 4;
const SPAN_GROUPS: usize = SPAN / GROUP;
/// Spans of sixteen rows in a panel.
const PANEL_SPANS: usize = 4;

/// One group of sixteen rows in a panel: a line for each quad of codes, then each header's scales and offsets.
const fn group_lines(headers: usize) -> usize {
    QUADS + 2 * headers
}

/// Fills a span's groups from the sixteen rows that start at a row of the strip.
type Pack<S> = fn(S, &Product<'_>, usize, usize, &mut [Line]);

pub(crate) fn multiply<S: Simd, F: IntegerFormat>(s: S, product: &Product<'_>, out: &mut [Strip], panel: &mut Panel) {
    let pack: Pack<S> = pack::<S, F>;
    match (F::HEADERS, F::MAX_CODE) {
        (2, 15) => sweep::<S, 2, 15>(s, pack, product, out, panel),
        (2, SIGNED) => sweep::<S, 2, SIGNED>(s, pack, product, out, panel),
        (2, _) => sweep::<S, 2, 63>(s, pack, product, out, panel),
        (_, 15) => sweep::<S, 1, 15>(s, pack, product, out, panel),
        (_, 31) => sweep::<S, 1, 31>(s, pack, product, out, panel),
        (_, 63) => sweep::<S, 1, 63>(s, pack, product, out, panel),
        _ => sweep::<S, 1, SIGNED>(s, pack, product, out, panel),
    }
}

/// Four vectors of codes and two headers.
const ROW_LINES: usize = 6;

fn pack<S: Simd, F: IntegerFormat>(s: S, product: &Product<'_>, first_row: usize, span: usize, to: &mut [Line]) {
    // Zeroing these first would cost a tenth of the packing.
    let mut rows = [[MaybeUninit::<Line>::uninit(); ROW_LINES]; LANES];
    let mut padding = Padding::new();
    compiled_for!(s, {
        let units = s.floats(bytemuck::cast([[F::units::<S>()[0]; 8], [F::units::<S>()[1]; 8]]));
        for (row, lines) in rows.iter_mut().enumerate() {
            let bytes = padding.extend(&product.bytes_from(first_row + row)[span * F::SPAN_BYTES..], F::SPAN_BYTES);
            let unpacked = F::lines(s, bytes);
            for line in 0..ROW_LINES {
                let values = s.floats(unpacked[line].0);
                lines[line].write(Line(s.to_array(if line < 4 { values } else { s.mul(values, units) })));
            }
        }
    });
    // SAFETY: the loop above wrote every line.
    let rows = unsafe { rows.as_flattened().assume_init_ref() };
    if F::HEADERS == 1 { transpose::<S, 1>(s, rows, to) } else { transpose::<S, 2>(s, rows, to) }
}

/// Turns one span of sixteen rows into eight groups.
fn transpose<S: Simd, const HEADERS: usize>(s: S, rows: &[Line], to: &mut [Line]) {
    compiled_for!(s, {
        let (rows, lines) = (&rows[..LANES * ROW_LINES], group_lines(HEADERS));
        let to = &mut to[..SPAN_GROUPS * lines];
        unroll!(for VECTOR in [0, 1, 2, 3] {
            let places = from_fn(|quad| GROUPS[VECTOR / 2][quad / 4] * lines + VECTOR % 2 * 4 + quad % 4);
            s.transpose(&rows[VECTOR..], ROW_LINES, to, places);
        });
        for header in 0..HEADERS {
            let places = from_fn(|lane| lane % 8 * lines + QUADS + 2 * header + lane / 8);
            s.transpose(&rows[4 + header..], ROW_LINES, to, places);
        }
    });
}

fn sweep<S: Simd, const HEADERS: usize, const MAX_CODE: u8>(
    s: S,
    pack: Pack<S>,
    product: &Product<'_>,
    out: &mut [Strip],
    panel: &mut Panel,
) {
    let (vectors, tile_rows) = if S::MANY_REGISTERS { (2, 8) } else { (1, 4) };
    let (groups, panel_groups) = (product.weight.columns() / GROUP, PANEL_SPANS / vectors * SPAN_GROUPS);
    let vector_lines = panel_groups * group_lines(HEADERS);
    out.fill(Strip([0.0; STRIP_ROWS]));
    let groups_of = product.input.groups();
    for first_row in (0..product.height()).step_by(vectors * LANES) {
        let tiles = groups.div_ceil(panel_groups) * out.len().div_ceil(tile_rows);
        let mut lookahead = Lookahead::new(product, first_row..first_row + vectors * LANES, tiles);
        for first in (0..groups).step_by(panel_groups) {
            let count = panel_groups.min(groups - first);
            for vector in 0..vectors {
                for group in (0..count).step_by(SPAN_GROUPS) {
                    let to = &mut panel.0[vector * vector_lines + group * group_lines(HEADERS)..];
                    pack(s, product, first_row + vector * LANES, (first + group) / SPAN_GROUPS, to);
                }
            }
            macro_rules! tiles {
                ($vectors:literal, $sizes:tt) => {
                    for_tiles!((start, ROWS) in out.len(), sizes $sizes {
                        lookahead.advance(s);
                        let inputs = from_fn(|row| &groups_of(product.rows[start + row])[first..]);
                        let strips: &mut [Strip; ROWS] = out[start..].first_chunk_mut().expect("the tile fits");
                        compiled_for!(s, tile::<S, HEADERS, MAX_CODE, $vectors, ROWS>(s, panel, count, inputs, strips, first_row / LANES));
                    })
                };
            }
            if S::MANY_REGISTERS { tiles!(2, [8, 4, 2, 1]) } else { tiles!(1, [4, 2, 1]) }
        }
    }
}

/// Adds the products of the panel's first `groups` to `VECTORS` vectors of each row of `out`.
#[inline(always)]
fn tile<S: Simd, const HEADERS: usize, const MAX_CODE: u8, const VECTORS: usize, const ROWS: usize>(
    s: S,
    panel: &Panel,
    groups: usize,
    inputs: [&[IntegerGroup]; ROWS],
    out: &mut [Strip; ROWS],
    first_vector: usize,
) {
    let panel_groups = PANEL_SPANS / VECTORS * SPAN_GROUPS;
    assert!(first_vector <= STRIP_ROWS / LANES - VECTORS);
    assert!(groups <= panel_groups && inputs.iter().all(|input| input.len() >= groups));
    for group in 0..groups {
        let line = |vector: usize, line: usize| (vector * panel_groups + group) * group_lines(HEADERS) + line;
        // SAFETY: every row has this group, as checked above.
        let input = |row: usize| unsafe { inputs[row].get_unchecked(group) };
        let zero = [[s.splat_quad(0); VECTORS]; ROWS];
        let (mut sums, mut partials) = (zero, zero);
        unroll!(for QUAD in [0, 1, 2, 3, 4, 5, 6, 7] {
            let scales_change = (QUAD + 1).is_multiple_of(QUADS / HEADERS);
            let mut codes = [s.splat_quad(0); VECTORS];
            for vector in 0..VECTORS {
                codes[vector] = s.as_bytes(s.floats(panel.0[line(vector, QUAD)].0));
            }
            for row in 0..ROWS {
                let activations = s.splat_quad(input(row).quads[QUAD]);
                for vector in 0..VECTORS {
                    let (partial, sum) = (&mut partials[row][vector], &mut sums[row][vector]);
                    *partial = s.dot(MAX_CODE, *partial, codes[vector], activations);
                    if scales_change || (QUAD + 1).is_multiple_of(S::dots_per_partial(MAX_CODE)) {
                        (*sum, *partial) = (s.settle(MAX_CODE, *sum, *partial), s.splat_quad(0));
                    }
                }
            }
            if scales_change {
                let header = QUAD * HEADERS / QUADS;
                for row in 0..ROWS {
                    let (scale, sum) = (s.splat(input(row).scale), s.splat(input(row).sums[HEADERS - 1 + header]));
                    for vector in 0..VECTORS {
                        let (scales, stored) =
                            (line(vector, QUADS + 2 * header), &mut out[row].vectors()[first_vector + vector]);
                        let mut total = s.floats(*stored);
                        if MAX_CODE != SIGNED || S::SIGNED_BIAS != 0.0 {
                            total = s.mul_add(s.floats(panel.0[scales + 1].0), sum, total);
                        }
                        let sum = std::mem::replace(&mut sums[row][vector], s.splat_quad(0));
                        let scaled = s.mul(s.integers_to_floats(sum), s.floats(panel.0[scales].0));
                        *stored = s.to_array(s.mul_add(scaled, scale, total));
                        // Left alone, the optimiser keeps the totals in registers and spills the sums.
                        compiler_fence(Ordering::SeqCst);
                    }
                }
            }
        });
    }
}
