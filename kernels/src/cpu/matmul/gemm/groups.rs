//! The generic prefill kernel (GEMM) for quantized weights. A lane holds four codes, and each group is scaled in `f32`.

use std::{
    array::from_fn,
    mem::MaybeUninit,
    ops::Range,
    sync::atomic::{Ordering, compiler_fence},
};

use super::{Pack, PanelKernel, Tile, WeightPrefetcher, multiply_panels, vectors};
use crate::{
    Phase,
    cpu::{
        GROUP, MatmulKernel, Panel, Strip,
        isa::{IsaFeatures, compiled_for, with_simd},
        matmul::{
            encoding::{InputEncoding, IntegerGroup},
            multiply::StripProduct,
        },
        simd::{GROUP_ORDER, LANES, Line, SIGNED, Simd, unroll},
        unpack::{IntegerFormat, Padding, SPAN, with_format},
    },
};

pub(crate) static KERNEL: MatmulKernel = MatmulKernel {
    name: "panel",
    features: &IsaFeatures::ALL,
    phases: &[Phase::Prefill],
    encoding: |format| format.has_groups().then_some(InputEncoding::Groups),
    multiply: |products, out, panel| {
        for (product, out) in products.iter().zip(out) {
            with_format!(groups product.weight.format(), F => {
                with_simd!(integers product.input.isa, s => multiply::<_, F>(s, product, out, panel))
            })
        }
    },
};

pub(crate) const QUADS: usize = GROUP / 4;
pub(crate) const SPAN_GROUPS: usize = SPAN / GROUP;
/// Spans of sixteen rows in a panel.
const PANEL_SPANS: usize = 4;

/// One group of sixteen rows in a panel: a line for each quad of codes, then each header's scales and offsets.
pub(crate) const fn group_lines(headers: usize) -> usize {
    QUADS + 2 * headers
}

fn multiply<S: Simd, F: IntegerFormat>(s: S, product: &StripProduct<'_>, out: &mut [Strip], panel: &mut Panel) {
    let multiply_panels = match const { (F::HEADERS, F::MAX_CODE) } {
        (2, 15) => IntegerPanel::<2, 15>::multiply_panels,
        (2, SIGNED) => IntegerPanel::<2, SIGNED>::multiply_panels,
        (2, _) => IntegerPanel::<2, 63>::multiply_panels,
        (_, 15) => IntegerPanel::<1, 15>::multiply_panels,
        (_, 31) => IntegerPanel::<1, 31>::multiply_panels,
        (_, 63) => IntegerPanel::<1, 63>::multiply_panels,
        _ => IntegerPanel::<1, SIGNED>::multiply_panels,
    };
    multiply_panels(s, pack::<S, F>, product, out, panel);
}

/// Four vectors of codes and two headers.
const ROW_LINES: usize = 6;

pub(crate) fn pack<S: Simd, F: IntegerFormat>(
    s: S,
    product: &StripProduct<'_>,
    first_row: usize,
    columns: Range<usize>,
    to: &mut [Line],
    prefetcher: &mut WeightPrefetcher,
) {
    // Zeroing these first would cost a tenth of the packing.
    let mut rows = [[MaybeUninit::<Line>::uninit(); ROW_LINES]; LANES];
    let mut padding = Padding::new();
    for (first, to) in columns.step_by(SPAN).zip(to.chunks_exact_mut(SPAN_GROUPS * group_lines(F::HEADERS))) {
        compiled_for!(s, {
            let (units, mut ahead) = (F::units::<S>(), *prefetcher);
            let units = s.floats(bytemuck::cast([[units[0]; 8], [units[1]; 8]]));
            let bytes = product.bytes_from(first_row);
            let stride = product.weight.row_bytes();
            for (row, lines) in rows.iter_mut().enumerate() {
                if row % 2 == 0 {
                    ahead.fetch_in_pack(s);
                }
                let span = bytes.get(row * stride + first / SPAN * F::SPAN_BYTES..).unwrap_or_default();
                let unpacked = F::lines(s, padding.extend(span, F::SPAN_BYTES));
                for line in 0..4 + F::HEADERS {
                    let values = s.floats(unpacked[line].0);
                    lines[line].write(Line(s.to_array(if line < 4 { values } else { s.mul(values, units) })));
                }
                if F::HEADERS == 1 {
                    lines[5].write(unpacked[0]);
                }
            }
            *prefetcher = ahead;
        });
        // SAFETY: the loop above wrote every line.
        let rows = unsafe { rows.as_flattened().assume_init_ref() };
        if F::HEADERS == 1 { transpose::<S, 1>(s, rows, to) } else { transpose::<S, 2>(s, rows, to) }
    }
}

/// Turns one span of sixteen rows into eight groups.
fn transpose<S: Simd, const HEADERS: usize>(s: S, rows: &[Line], to: &mut [Line]) {
    compiled_for!(s, {
        let (rows, lines) = (&rows[..LANES * ROW_LINES], group_lines(HEADERS));
        let to = &mut to[..SPAN_GROUPS * lines];
        unroll!(for VECTOR in [0, 1, 2, 3] {
            let places = from_fn(|quad| GROUP_ORDER[VECTOR / 2][quad / 4] * lines + VECTOR % 2 * 4 + quad % 4);
            s.transpose(&rows[VECTOR..], ROW_LINES, to, places);
        });
        for header in 0..HEADERS {
            let places = from_fn(|lane| lane % 8 * lines + QUADS + 2 * header + lane / 8);
            s.transpose(&rows[4 + header..], ROW_LINES, to, places);
        }
    });
}

/// The panel kernel for formats with so many headers in a span, and codes up to `MAX_CODE`.
struct IntegerPanel<const HEADERS: usize, const MAX_CODE: u8>;

impl<const HEADERS: usize, const MAX_CODE: u8> IntegerPanel<HEADERS, MAX_CODE> {
    fn multiply_panels<S: Simd>(s: S, pack: Pack<S>, product: &StripProduct<'_>, out: &mut [Strip], panel: &mut Panel) {
        multiply_panels::<S, Self>(s, pack, product, product.input.row_reader(InputEncoding::Groups), out, panel);
    }
}

impl<S: Simd, const HEADERS: usize, const MAX_CODE: u8> PanelKernel<S> for IntegerPanel<HEADERS, MAX_CODE> {
    type Input = IntegerGroup;
    const INPUT_COLUMNS: usize = GROUP;
    const DEPTH: usize = PANEL_SPANS / vectors::<S>() * SPAN;
    const LINES: usize = PANEL_SPANS / vectors::<S>() * SPAN_GROUPS * group_lines(HEADERS);

    #[inline(always)]
    fn multiply<const VECTORS: usize, const ROWS: usize>(s: S, tile: Tile<'_, IntegerGroup, ROWS>) {
        multiply_tile::<S, HEADERS, MAX_CODE, VECTORS, ROWS>(s, tile);
    }
}

#[inline(always)]
fn multiply_tile<S: Simd, const HEADERS: usize, const MAX_CODE: u8, const VECTORS: usize, const ROWS: usize>(
    s: S,
    Tile { panel, inputs, out, first_vector, prefetcher, .. }: Tile<'_, IntegerGroup, ROWS>,
) {
    let panel_groups = PANEL_SPANS / VECTORS * SPAN_GROUPS;
    let groups = inputs[0].len();
    assert!(groups <= panel_groups && first_vector + VECTORS <= out[0].vectors().len());
    for group in 0..groups {
        prefetcher.fetch_in_tile(s);
        let line = |vector: usize, line: usize| (vector * panel_groups + group) * group_lines(HEADERS) + line;
        let input = |row: usize| &inputs[row][group];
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
                        (*sum, *partial) = (s.add_partial(MAX_CODE, *sum, *partial), s.splat_quad(0));
                    }
                }
            }
            if scales_change {
                let header = QUAD * HEADERS / QUADS;
                for row in 0..ROWS {
                    let scale = s.splat(input(row).scale);
                    let sum = s.splat(input(row).sums[HEADERS - 1 + header]);
                    for vector in 0..VECTORS {
                        let scales = line(vector, QUADS + 2 * header);
                        let stored = &mut out[row].vectors()[first_vector + vector];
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
