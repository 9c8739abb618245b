//! The WGSL launches of GEMV and GEMM. The GPU idles between two launches, so products share one where they can.

mod matrix;

pub(super) use matrix::embed;
use matrix::{runs, scale_tile};

use super::{
    cost::{FLOAT_OPS, WorkgroupCost},
    launch::{Launch, launch},
};
use crate::{
    Activation, Phase,
    gpu::{ABSENT, FEW_ROWS, Matrix, Multiply, Product, Slice},
};

/// The most products of one launch: queries, keys and values.
const MAX_PRODUCTS: usize = 3;

const GEMV_THREADS: usize = 128;
/// Matrix rows that share each load of the input in decode.
const GEMV_ROWS: usize = 4;
/// Threads that keep a large card's memory busy. Beyond this many, small teams spend less time adding up their sums.
const GEMV_FILL: usize = 65536;

/// The input rows of a block in prefill.
const TILE_ROWS: usize = 64;
/// Its matrix rows.
const TILE_OUTPUTS: usize = 128;
/// The input rows of one thread.
const THREAD_ROWS: usize = 4;
/// Its matrix rows.
const THREAD_OUTPUTS: usize = 8;
/// Pieces of each row that a tile holds, for integer formats.
const INTEGER_DEPTH: usize = 2;
/// The same for float formats.
const FLOAT_DEPTH: usize = 8;

pub(super) fn multiply(multiply: &Multiply) -> Vec<Launch> {
    let mut launches = Vec::new();
    let mut rest = &multiply.products[..];
    while let [first, others @ ..] = rest {
        let gates_next = others.first().is_some_and(|up| are_alike(first, up) && first.is_gate_of(up));
        let is_pair = multiply.phase == Phase::Decode && gates_next;
        let can_join = |other: &&Product| {
            let has_same_stride = multiply.routed.is_none() || other.matrix.rows == first.matrix.rows;
            are_alike(first, other) && has_same_stride && first.gated.is_none() && other.gated.is_none()
        };
        let joining = others.iter().take(MAX_PRODUCTS - 1).take_while(can_join).count();
        let (products, later) = rest.split_at(if is_pair { 2 } else { 1 + joining });
        launches.push(match multiply.phase {
            Phase::Decode => gemv(multiply, products, is_pair),
            Phase::Prefill => gemm(multiply, products),
        });
        rest = later;
    }
    launches
}

/// Whether one shader, with one set of bindings, can make both.
fn are_alike(a: &Product, b: &Product) -> bool {
    let key = |product: &Product| {
        let buffers = (product.matrix.data.buffer, product.out.buffer, product.bias.map(|bias| bias.buffer));
        (product.matrix.format, scale_tile(&product.matrix), product.scale, buffers)
    };
    key(a) == key(b)
}

/// The smallest slice that holds all of these, which share a buffer.
fn span(slices: impl Iterator<Item = Slice>) -> Option<Slice> {
    slices.reduce(|a, b| {
        let (offset, end) = (a.offset.min(b.offset), (a.offset + a.bytes).max(b.offset + b.bytes));
        Slice { offset, bytes: end - offset, ..a }
    })
}

impl Launch {
    /// What `product.wgsl` needs, with `input_piece` and `accumulate`. The first `alone` products get blocks.
    /// A block takes `block_outputs` of their rows, and as many blocks as `repeats` take the same ones.
    fn products(
        self,
        multiply: &Multiply,
        products: &[Product],
        [alone, block_outputs, repeats]: [usize; 3],
    ) -> Launch {
        let (first, routed) = (&products[0], multiply.routed);
        let weights = span(products.iter().map(|product| product.matrix.data)).unwrap_or(first.matrix.data);
        let activation = products.iter().find_map(|product| product.gated).unwrap_or(Activation::SILU);
        let matrix = Matrix { data: weights, ..first.matrix };
        let (inputs, input) = if matrix.format.is_integer() {
            (include_str!("integer_inputs.wgsl"), multiply.quantized.expect("integer formats get a quantized input"))
        } else {
            (include_str!("float_inputs.wgsl"), multiply.input)
        };
        let out = span(products.iter().map(|product| product.out)).unwrap_or(first.out);
        // What is absent still needs its name bound, and is never touched.
        let bias = span(products.iter().filter_map(|product| product.bias)).unwrap_or(weights);
        let mut launch = self
            .matrix(&matrix, multiply.codebooks)
            .file(inputs)
            .file(include_str!("product.wgsl"))
            .activation(activation)
            .buffer("input", "vec4u", input)
            .buffer("out", "f32", out)
            .buffer("slots", "u32", routed.map_or(input, |routed| routed.slots))
            .weights("bias", "f32", bias)
            .number("rows", multiply.output_rows())
            .number("rows_per_input", multiply.rows_per_input())
            .number("routed", usize::from(routed.is_some()))
            .number("matrix_stride", matrix.stride())
            .number("gated", usize::from(first.gated.is_some()))
            .float("scale", first.scale);
        let mut blocks = 0;
        for index in 0..MAX_PRODUCTS {
            // A spare place starts after the last block.
            let product = products.get(index).unwrap_or(first);
            let word = |part: Slice, whole: Slice| (part.offset - whole.offset) / 4 + product.first;
            launch = launch
                .number(format_args!("matrix{index}"), product.matrix.data.offset - weights.offset)
                .number(format_args!("outputs{index}"), product.matrix.rows)
                .number(format_args!("out_at{index}"), word(product.out, out))
                .number(format_args!("width{index}"), product.width)
                .number(format_args!("bias_at{index}"), product.bias.map_or(ABSENT as usize, |own| word(own, bias)))
                .number(format_args!("first_block{index}"), blocks);
            blocks += products[..alone].get(index).map_or(0, |product| product.matrix.rows.div_ceil(block_outputs));
        }
        launch.blocks(blocks * repeats)
    }
}

/// The cost of a workgroup that multiplies `outputs` rows of `matrix` by so many `inputs`.
fn tile_cost(matrix: &Matrix, outputs: usize, inputs: usize) -> WorkgroupCost {
    let weight_ops = if matrix.format.is_integer() { 2 } else { 2 * FLOAT_OPS };
    let bytes = outputs * matrix.format.row_bytes(matrix.columns);
    WorkgroupCost::fixed(weight_ops * outputs * inputs * matrix.columns, bytes)
}

fn gemv(multiply: &Multiply, products: &[Product], is_pair: bool) -> Launch {
    let (first, paired) = (&products[0], usize::from(is_pair));
    let repeats = multiply.decode_repeats();
    let teams = (repeats * products.iter().map(|product| product.matrix.rows).sum::<usize>()).div_ceil(GEMV_ROWS);
    // No team is so small that its loads are scattered, or larger than a row has work for.
    let lanes = (GEMV_FILL / teams).max(32).min(runs(&first.matrix)).next_power_of_two().clamp(8, GEMV_THREADS);
    let block_outputs = (GEMV_THREADS / lanes * GEMV_ROWS) >> paired;
    launch!("gemv", GEMV_THREADS)
        .products(multiply, products, [products.len() - paired, block_outputs, repeats])
        .constant("ROWS", GEMV_ROWS)
        .constant("ITEMS", if multiply.rows == 1 { 1 } else { FEW_ROWS })
        .number("repeats", repeats)
        .buffer("choices", "Choice", multiply.routed.map_or(first.out, |routed| routed.choices))
        .number("lane_bits", lanes.ilog2() as usize)
        .number("paired", paired)
        .cost(tile_cost(&first.matrix, block_outputs << paired, multiply.rows.min(FEW_ROWS)))
}

fn gemm(multiply: &Multiply, products: &[Product]) -> Launch {
    let (first, rows) = (&products[0], multiply.output_rows());
    let experts = multiply.routed.map(|routed| routed.experts);
    let row_tiles = experts.map_or(rows.div_ceil(TILE_ROWS), |experts| rows / TILE_ROWS + experts);
    launch!("gemm", TILE_ROWS / THREAD_ROWS * TILE_OUTPUTS / THREAD_OUTPUTS)
        .products(multiply, products, [products.len(), TILE_OUTPUTS, row_tiles])
        .constant("TILE_ROWS", TILE_ROWS)
        .constant("TILE_OUTPUTS", TILE_OUTPUTS)
        .constant("THREAD_ROWS", THREAD_ROWS)
        .constant("THREAD_OUTPUTS", THREAD_OUTPUTS)
        .constant("DEPTH", if first.matrix.format.is_integer() { INTEGER_DEPTH } else { FLOAT_DEPTH })
        .buffer("groups", "u32", multiply.routed.and_then(|routed| routed.groups).unwrap_or(first.out))
        .number("experts", experts.unwrap_or(0))
        .number("row_tiles", row_tiles)
        .cost(tile_cost(&first.matrix, TILE_OUTPUTS, TILE_ROWS))
}
