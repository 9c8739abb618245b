//! The decode kernel (GEMV) for F8_E4M3 weights, with a scale for each tile of the matrix.

use super::{
    encoding::InputEncoding,
    gemv::{LaneSums, paired_rows, prefetch_after, sum_lanes, tiles},
    multiply::StripProduct,
};
use crate::{
    Format, Phase,
    cpu::{
        GROUP, MatmulKernel, Panel, Strip,
        isa::{IsaFeatures, compiled_for, with_simd},
        simd::{LANES, Line, Simd, unroll},
        unpack::{F8_E4M3, F16, FloatFormat, Padding, e4m3_as_f16},
    },
};

pub(crate) static KERNEL: MatmulKernel = MatmulKernel {
    name: "fp8-stream",
    features: &IsaFeatures::ALL,
    phases: &[Phase::Decode],
    encoding: |format| (format == Format::F8_E4M3).then_some(InputEncoding::Float),
    multiply: |products, out, panel| with_simd!(floats products[0].input.isa, s => multiply(s, products, out, panel)),
};

fn multiply<S: Simd>(s: S, products: &[StripProduct<'_>], out: &mut [&mut [Strip]], panel: &mut Panel) {
    tiles!(s, products, out, panel, paired: paired_rows::<S>(),
        input: |row| products[0].input.lines(row, InputEncoding::Float),
        tile: |strips, inputs, lane_sums| fp8_tile(s, strips, inputs, lane_sums),
        sum_lanes: |lane_sums, out| sum_lanes(s, lane_sums, F8_E4M3::UNIT, out),
    );
}

/// Widens the weights to f16 in a small buffer, and then multiplies. In one pass, dependency chains are too long.
#[inline(always)]
fn fp8_tile<S: Simd, const STRIPS: usize, const ROWS: usize>(
    s: S,
    products: [&StripProduct<'_>; STRIPS],
    inputs: [&[Line]; ROWS],
    out: &mut [LaneSums],
) {
    const STAGED: usize = 128;
    let (columns, mut padding) = (products[0].weight.columns(), Padding::new());
    let tile_columns = products[0].tile_columns::<F8_E4M3>().unwrap_or(columns);
    let mut staged = [[Line([0.0; LANES]); STAGED / GROUP]; STRIPS];
    for row in 0..products[0].height() {
        let rows = products.map(|product| product.bytes_from(row));
        let scales = products.map(|product| product.tile_scales::<F8_E4M3>(row));
        for tile in 0..scales[0].len() {
            let mut sums = [[[s.zeros(); 2]; ROWS]; STRIPS];
            let end = columns.min((tile + 1) * tile_columns);
            let mut first = tile * tile_columns;
            while first < end {
                for strip in 0..STRIPS {
                    // This may read on into the next row, where the activations are zero.
                    let bytes = padding.extend(&rows[strip][first..], STAGED);
                    prefetch_after(s, bytes.as_ptr(), STAGED);
                    for (line, bytes) in staged[strip].iter_mut().zip(bytes.as_chunks::<GROUP>().0) {
                        *line = bytemuck::cast(e4m3_as_f16(bytes));
                    }
                }
                let staged = std::hint::black_box(&staged);
                for pair in 0..(end - first).min(STAGED).div_ceil(GROUP) {
                    for strip in 0..STRIPS {
                        let bytes = bytemuck::bytes_of(&staged[strip][pair]);
                        add_pair::<S, F16, ROWS>(s, bytes, inputs, first / GROUP + pair, &mut sums[strip]);
                    }
                }
                first += STAGED;
            }
            for strip in 0..STRIPS {
                // Rust 1.94 leaves this loop rolled, which keeps the sums in memory.
                unroll!(for input in ..ROWS {
                    let sum = s.add(sums[strip][input][0], sums[strip][input][1]);
                    let scale = f32::from_le_bytes(scales[strip][tile]);
                    let total = &mut out[strip * ROWS + input][row].0;
                    let earlier = if tile == 0 { s.zeros() } else { s.floats(*total) };
                    *total = s.to_array(s.mul_add(sum, s.splat(scale), earlier));
                });
            }
        }
    }
}

#[inline(always)]
fn add_pair<S: Simd, F: FloatFormat, const ROWS: usize>(
    s: S,
    pair: &[u8],
    inputs: [&[Line]; ROWS],
    index: usize,
    sums: &mut [[S::Floats; 2]; ROWS],
) {
    for half in 0..2 {
        let weights = F::values(s, &pair[half * F::VECTOR_BYTES..]);
        for input in 0..ROWS {
            let activations = s.floats(inputs[input].as_chunks::<2>().0[index][half].0);
            sums[input][half] = s.mul_add(weights, activations, sums[input][half]);
        }
    }
}
