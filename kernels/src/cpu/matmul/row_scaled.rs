//! The matmul kernels for the `W` formats, which have one scale for a row of weights and one for a row of inputs.
//!
//! Their sums are exact integers. So both phases, every instruction set and the NPU give the same bits.

use std::{
    array::from_fn,
    ops::Range,
    sync::atomic::{Ordering, compiler_fence},
};

use bytemuck::{Zeroable, cast, pod_read_unaligned};

use super::{
    encoding::{InputEncoding, row_scaled_lines},
    gemm::{PanelKernel, Tile, WeightPrefetcher, multiply_panels},
    gemv::{LaneSums, paired_rows, prefetch_after, tiles},
    multiply::StripProduct,
};
use crate::{
    Format, Phase,
    cpu::{
        MatmulKernel, Panel, Strip,
        isa::{IsaFeatures, compiled_for, with_simd},
        simd::{LANES, LINE_BYTES, Line, SIGNED, Simd, unroll},
        unpack::{Padding, line_at, with_format},
    },
};

pub(crate) static STREAM_KERNEL: MatmulKernel = MatmulKernel {
    name: "row-scaled-stream",
    features: &IsaFeatures::ALL,
    phases: &[Phase::Decode],
    encoding: |format| format.has_row_scale().then(|| InputEncoding::row_scaled(format)),
    multiply: |products, out, panel| {
        with_format!(row_scaled products[0].weight.format(), PLANES => {
            with_simd!(integers products[0].input.isa, s => decode::<_, PLANES>(s, products, out, panel))
        })
    },
};

pub(crate) static PANEL_KERNEL: MatmulKernel = MatmulKernel {
    name: "row-scaled-panel",
    features: &IsaFeatures::ALL,
    phases: &[Phase::Prefill],
    encoding: |format| format.has_row_scale().then(|| InputEncoding::row_scaled(format)),
    multiply: |products, out, panel| {
        for (product, out) in products.iter().zip(out) {
            with_format!(row_scaled product.weight.format(), PLANES => {
                with_simd!(integers product.input.isa, s => prefill::<_, PLANES>(s, product, out, panel))
            })
        }
    },
};

/// The bound on the codes of a format with `planes` weights in a byte.
const fn max_code(planes: usize) -> u8 {
    if planes == 2 { 15 } else { SIGNED }
}

/// The codes in 64 stored bytes, as [`Simd::dot`] takes them: all, or the even ones and then the odd ones.
#[inline(always)]
fn codes<S: Simd, const PLANES: usize>(s: S, bytes: &[u8]) -> [S::Bytes; PLANES] {
    let stored = line_at(s, bytes);
    let mut codes = [s.signed_codes(stored); PLANES];
    if PLANES == 2 {
        let raised = s.xor(stored, s.splat_quad(0x8888_8888));
        for plane in 0..PLANES {
            codes[plane] = s.field(raised, [4 * plane as i32; 4], 0, 4);
        }
    }
    codes
}

/// Turns the integer sums of raised codes in `out` into products.
fn scale<S: Simd, const PLANES: usize>(s: S, product: &StripProduct<'_>, out: &mut [Strip]) {
    let mut row_scales = Strip(from_fn(|row| pod_read_unaligned(&product.bytes_from(row)[..Format::ROW_SCALE_BYTES])));
    let raise = if PLANES == 2 { 8 } else { S::SIGNED_BIAS as i32 };
    compiled_for!(s, {
        for (strip, &row) in out.iter_mut().zip(product.rows) {
            let totals = product.input.totals(row, InputEncoding::row_scaled(product.weight.format()));
            let excess = s.splat_quad(totals.sum.wrapping_mul(-raise) as u32);
            for (vector, row_scales) in strip.vectors().iter_mut().zip(row_scales.vectors()) {
                let sums = s.integers_to_floats(s.add_integers(s.as_bytes(s.floats(*vector)), excess));
                *vector = s.to_array(s.mul(s.mul(sums, s.splat(totals.scale)), s.floats(*row_scales)));
            }
        }
    });
}

/// The GEMV, which streams the weights.
fn decode<S: Simd, const PLANES: usize>(
    s: S,
    products: &[StripProduct<'_>],
    out: &mut [&mut [Strip]],
    panel: &mut Panel,
) {
    let encoding = InputEncoding::row_scaled(products[0].weight.format());
    tiles!(s, products, out, panel, paired: paired_rows::<S>(),
        input: |row| products[0].input.lines(row, encoding),
        tile: |strips, inputs, lane_sums| stream::<S, PLANES, _, _>(s, strips, inputs, lane_sums),
        sum_lanes: |lane_sums, out| sum_lanes(s, lane_sums, out),
    );
    for (product, out) in products.iter().zip(out) {
        scale::<S, PLANES>(s, product, out);
    }
}

#[inline(always)]
fn stream<S: Simd, const PLANES: usize, const STRIPS: usize, const ROWS: usize>(
    s: S,
    products: [&StripProduct<'_>; STRIPS],
    inputs: [&[Line]; ROWS],
    out: &mut [LaneSums],
) {
    let lines = products[0].weight.columns().div_ceil(LINE_BYTES * PLANES);
    let mut padding = [Padding::new(), Padding::new()];
    let inputs = inputs.map(|input| &input.as_chunks::<PLANES>().0[..lines]);
    for row in 0..products[0].height() {
        let mut sums = [[s.splat_quad(0); ROWS]; STRIPS];
        let rows = products.map(|product| &product.bytes_from(row)[Format::ROW_SCALE_BYTES..]);
        // The last line may run on into the next row, where the activations are zero.
        for line in 0..lines {
            for strip in 0..STRIPS {
                let bytes = padding[strip].extend(&rows[strip][line * LINE_BYTES..], LINE_BYTES);
                prefetch_after(s, bytes.as_ptr(), LINE_BYTES);
                let codes = codes::<S, PLANES>(s, bytes);
                for input in 0..ROWS {
                    let mut partial = s.splat_quad(0);
                    for plane in 0..PLANES {
                        let activations = s.as_bytes(s.floats(inputs[input][line][plane].0));
                        partial = s.dot(max_code(PLANES), partial, codes[plane], activations);
                    }
                    sums[strip][input] = s.add_partial(max_code(PLANES), sums[strip][input], partial);
                }
            }
        }
        for strip in 0..STRIPS {
            for input in 0..ROWS {
                out[strip * ROWS + input][row] = Line(s.to_array(s.as_floats(sums[strip][input])));
            }
        }
    }
}

fn sum_lanes<S: Simd>(s: S, lane_sums: &[LaneSums], out: &mut [Strip]) {
    compiled_for!(s, {
        for (strip, lines) in out.iter_mut().zip(lane_sums) {
            for (vector, lines) in strip.vectors().iter_mut().zip(lines.chunks_exact(LANES)) {
                let (mut columns, mut sums) = ([Line::zeroed(); LANES], s.splat_quad(0));
                s.transpose(lines, 1, &mut columns, from_fn(|lane| lane));
                for column in columns {
                    sums = s.add_integers(sums, s.as_bytes(s.floats(column.0)));
                }
                *vector = s.to_array(s.as_floats(sums));
            }
        }
    });
}

/// Lines in a panel for each sixteen rows of weights. Each has four codes of every row.
const DEPTH: usize = 256;

/// The GEMM, which packs them into panels.
fn prefill<S: Simd, const PLANES: usize>(s: S, product: &StripProduct<'_>, out: &mut [Strip], panel: &mut Panel) {
    let lines_of = product.input.row_reader::<Line>(InputEncoding::row_scaled(product.weight.format()));
    let lines = row_scaled_lines(product.weight.columns(), PLANES);
    let input_of = move |row| &lines_of(row)[..lines];
    multiply_panels::<S, RowScaledPanel<PLANES>>(s, pack::<S, PLANES>, product, input_of, out, panel);
    scale::<S, PLANES>(s, product, out);
}

/// The panel kernel for a `W` format with `PLANES` codes in a byte.
struct RowScaledPanel<const PLANES: usize>;

impl<S: Simd, const PLANES: usize> PanelKernel<S> for RowScaledPanel<PLANES> {
    type Input = Line;
    const INPUT_COLUMNS: usize = LINE_BYTES;
    const DEPTH: usize = 4 * DEPTH;
    const LINES: usize = DEPTH;

    #[inline(always)]
    fn multiply<const VECTORS: usize, const ROWS: usize>(s: S, tile: Tile<'_, Line, ROWS>) {
        multiply_tile::<S, PLANES, VECTORS, ROWS>(s, tile);
    }
}

fn pack<S: Simd, const PLANES: usize>(
    s: S,
    product: &StripProduct<'_>,
    first_row: usize,
    columns: Range<usize>,
    to: &mut [Line],
    prefetcher: &mut WeightPrefetcher,
) {
    let first = columns.start / PLANES;
    let to = &mut to[..row_scaled_lines(columns.len(), PLANES) * LANES];
    let mut staged = [[Line::zeroed(); PLANES]; LANES];
    let mut padding = Padding::new();
    compiled_for!(s, {
        for (line, to) in to.chunks_exact_mut(PLANES * LANES).enumerate() {
            for (row, staged) in staged.iter_mut().enumerate() {
                if row % (8 / PLANES) == 0 {
                    prefetcher.fetch_in_pack(s);
                }
                let bytes = &product.bytes_from(first_row + row)[Format::ROW_SCALE_BYTES + first + line * LINE_BYTES..];
                let codes = codes::<S, PLANES>(s, padding.extend(bytes, LINE_BYTES));
                for plane in 0..PLANES {
                    staged[plane] = Line(s.to_array(s.as_floats(codes[plane])));
                }
            }
            for (plane, to) in to.chunks_exact_mut(LANES).enumerate() {
                s.transpose(&staged.as_flattened()[plane..], PLANES, to, from_fn(|lane| lane));
            }
        }
    });
}

#[inline(always)]
fn multiply_tile<S: Simd, const PLANES: usize, const VECTORS: usize, const ROWS: usize>(
    s: S,
    Tile { panel, inputs, out, first_vector, prefetcher, .. }: Tile<'_, Line, ROWS>,
) {
    let (max_code, lines) = (max_code(PLANES), inputs[0].len());
    assert!(lines <= DEPTH / LANES && first_vector + VECTORS <= out[0].vectors().len());
    let mut partials = [[s.splat_quad(0); VECTORS]; ROWS];
    for eight in 0..2 * lines {
        prefetcher.fetch_in_tile(s);
        unroll!(for QUAD in [0, 1, 2, 3, 4, 5, 6, 7] {
            let mut codes = [s.splat_quad(0); VECTORS];
            for vector in 0..VECTORS {
                codes[vector] = s.as_bytes(s.floats(panel.0[vector * DEPTH + 8 * eight + QUAD].0));
            }
            for row in 0..ROWS {
                // SAFETY: every row has these lines, since they are equally long.
                let quad = unsafe { *inputs[row].as_ptr().cast::<f32>().add(8 * eight + QUAD) };
                for vector in 0..VECTORS {
                    partials[row][vector] =
                        s.dot(max_code, partials[row][vector], codes[vector], s.splat_quad(cast(quad)));
                }
            }
        });
        if S::dots_per_partial(max_code) < DEPTH || eight + 1 == 2 * lines {
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    let stored = &mut out[row].vectors()[first_vector + vector];
                    let partial = std::mem::replace(&mut partials[row][vector], s.splat_quad(0));
                    *stored = s.to_array(s.as_floats(s.add_partial(max_code, s.as_bytes(s.floats(*stored)), partial)));
                    // Left alone, the optimiser keeps the sums in registers and spills the partial ones.
                    compiler_fence(Ordering::SeqCst);
                }
            }
        }
    }
}
