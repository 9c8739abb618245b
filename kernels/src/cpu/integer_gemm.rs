//! Products of integer weights with prompt rows.
//!
//! A panel of weights is unpacked and transposed, so that a vector holds four codes from each of
//! sixteen rows. Every row of activations then passes over it, four codes at a time.

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};

use super::{
    Panel, STRIP_ROWS, Strip,
    activations::IntegerSpan,
    isa::compiled_for,
    multiply::{Lookahead, Product},
    simd::{LANES, Line, SIGNED, Simd, for_tiles, unroll},
    unpack::{IntegerFormat, Padding, SPAN},
};

/// One span of sixteen rows, transposed.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct PanelSpan {
    codes: [[Line; LANES]; 4],
    headers: [[Line; LANES]; 2],
}

const PANEL_SPANS: usize = 4;

/// Fills a [`PanelSpan`] from one span of the sixteen rows that start at a row of the strip.
type Pack<S> = fn(S, &Product<'_>, usize, usize, &mut PanelSpan);

pub(crate) fn multiply<S: Simd, F: IntegerFormat>(s: S, product: &Product<'_>, out: &mut [Strip], panel: &mut Panel) {
    let panel = cast_slice_mut(&mut panel.0[..PANEL_SPANS * size_of::<PanelSpan>() / size_of::<Line>()]);
    let pack: Pack<S> = pack::<S, F>;
    match (F::GROUP, F::MAX_CODE) {
        (16, 15) => sweep::<S, 16, 15>(s, pack, product, out, panel),
        (16, _) => sweep::<S, 16, 63>(s, pack, product, out, panel),
        (_, 15) => sweep::<S, 32, 15>(s, pack, product, out, panel),
        (_, 31) => sweep::<S, 32, 31>(s, pack, product, out, panel),
        _ => sweep::<S, 32, SIGNED>(s, pack, product, out, panel),
    }
}

fn pack<S: Simd, F: IntegerFormat>(s: S, product: &Product<'_>, first_row: usize, span: usize, to: &mut PanelSpan) {
    const STRIDE: usize = 6;
    // Every line that is read is written first; zeroing them would cost a tenth of the packing.
    let mut staged = [[std::mem::MaybeUninit::<Line>::uninit(); STRIDE]; LANES];
    let mut padding = Padding::new();
    compiled_for!(s, {
        for (row, lines) in staged.iter_mut().enumerate() {
            let bytes = padding.extend(&product.bytes_from(first_row + row)[span * F::SPAN_BYTES..], F::SPAN_BYTES);
            unroll!(for RUN in [0, 1, 2, 3] {
                lines[RUN].write(Line(s.to_array(s.as_floats(F::codes(s, bytes, RUN)))));
            });
            unroll!(for PART in [0, 1] {
                lines[4 + PART].write(Line(s.to_array(F::header(s, bytes, PART % (32 / F::GROUP)))));
            });
        }
    });
    // SAFETY: the loop above wrote every line.
    let staged = unsafe { staged.as_flattened().assume_init_ref() };
    transpose(s, staged, STRIDE, &mut cast_slice_mut(std::slice::from_mut(to))[..4 + 32 / F::GROUP]);
}

/// Transposes each column of lines of a table with sixteen rows of `stride` lines.
pub(crate) fn transpose<S: Simd>(s: S, table: &[Line], stride: usize, to: &mut [[Line; LANES]]) {
    compiled_for!(s, {
        for (column, to) in to.iter_mut().enumerate() {
            s.transpose(&table[column..], stride, to);
        }
    });
}

fn sweep<S: Simd, const GROUP: usize, const MAX_CODE: u8>(
    s: S,
    pack: Pack<S>,
    product: &Product<'_>,
    out: &mut [Strip],
    panel: &mut [PanelSpan],
) {
    let (vectors, tile_rows) = if S::MANY_REGISTERS { (2, 6) } else { (1, 4) };
    let (columns, panel_columns) = (product.weight.columns(), PANEL_SPANS / vectors * SPAN);
    out.fill(Strip([0.0; STRIP_ROWS]));
    for first_row in (0..product.height()).step_by(vectors * LANES) {
        let tiles = columns.div_ceil(panel_columns) * out.len().div_ceil(tile_rows);
        let mut lookahead = Lookahead::new(product, first_row..first_row + vectors * LANES, tiles);
        for first_column in (0..columns).step_by(panel_columns) {
            let (first_span, width) = (first_column / SPAN, panel_columns.min(columns - first_column));
            let panel = &mut panel[..width.div_ceil(SPAN) * vectors];
            for (index, to) in panel.iter_mut().enumerate() {
                pack(s, product, first_row + index % vectors * LANES, first_span + index / vectors, to);
            }
            macro_rules! tiles {
                ($vectors:literal, $sizes:tt) => {
                    for_tiles!((start, ROWS) in out.len(), sizes $sizes {
                        lookahead.advance(s);
                        let inputs = std::array::from_fn(|row| &product.input.integers(product.rows[start + row])[first_span..]);
                        let out = &mut out[start..];
                        compiled_for!(s, tile::<S, GROUP, MAX_CODE, $vectors, ROWS>(s, panel, width, inputs, out, first_row / LANES));
                    })
                };
            }
            if S::MANY_REGISTERS { tiles!(2, [6, 3, 2, 1]) } else { tiles!(1, [4, 2, 1]) }
        }
    }
}

/// Adds the products of `width` columns to `VECTORS` vectors of `ROWS` strips.
#[inline(always)]
fn tile<S: Simd, const GROUP: usize, const MAX_CODE: u8, const VECTORS: usize, const ROWS: usize>(
    s: S,
    panel: &[PanelSpan],
    width: usize,
    inputs: [&[IntegerSpan]; ROWS],
    out: &mut [Strip],
    first_vector: usize,
) {
    let quads = GROUP / 4;
    let mut totals = [[s.zeros(); VECTORS]; ROWS];
    for row in 0..ROWS {
        for vector in 0..VECTORS {
            totals[row][vector] = s.floats(out[row].vectors()[first_vector + vector]);
        }
    }
    for (span, weights) in panel.as_chunks::<VECTORS>().0.iter().enumerate() {
        let mut spans = [&inputs[0][span]; ROWS];
        for row in 0..ROWS {
            spans[row] = &inputs[row][span];
        }
        for group in 0..(width - span * SPAN).min(SPAN) / GROUP {
            let zero = [[s.splat_quad(0); VECTORS]; ROWS];
            let (mut sums, mut partials) = (zero, zero);
            unroll!(for STEP in [0, 1, 2, 3, 4, 5, 6, 7] {
                if STEP < quads {
                    let quad = group * quads + STEP;
                    let mut codes = [s.splat_quad(0); VECTORS];
                    for vector in 0..VECTORS {
                        codes[vector] = s.as_bytes(s.floats(weights[vector].codes.as_flattened()[quad].0));
                    }
                    let settles = STEP + 1 == quads || (STEP + 1).is_multiple_of(S::dots_per_partial(MAX_CODE));
                    for row in 0..ROWS {
                        let activations = s.splat_quad(cast_slice::<_, u32>(&spans[row].codes)[quad]);
                        for vector in 0..VECTORS {
                            let partial = &mut partials[row][vector];
                            *partial = s.dot::<MAX_CODE>(*partial, codes[vector], activations);
                            if settles {
                                sums[row][vector] = s.settle::<MAX_CODE>(sums[row][vector], *partial);
                                *partial = s.splat_quad(0);
                            }
                        }
                    }
                }
            });
            let (part, lane) = (group / 8, group % 8);
            for row in 0..ROWS {
                let header = spans[row].header(GROUP, part);
                let (scale, sum) = (s.splat(header[lane]), s.splat(header[8 + lane]));
                for vector in 0..VECTORS {
                    let (header, total) = (&weights[vector].headers[part], &mut totals[row][vector]);
                    let scaled = s.mul(s.integers_to_floats(sums[row][vector]), s.floats(header[lane].0));
                    *total = s.mul_add(scaled, scale, s.mul_add(s.floats(header[8 + lane].0), sum, *total));
                }
            }
        }
    }
    for row in 0..ROWS {
        for vector in 0..VECTORS {
            out[row].vectors()[first_vector + vector] = s.to_array(totals[row][vector]);
        }
    }
}
