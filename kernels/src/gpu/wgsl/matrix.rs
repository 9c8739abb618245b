//! The launches that read a matrix. Each shader is written once, over the pieces into which a format unpacks.

use super::launch::{Launch, launch};
use crate::{
    Format, Phase,
    gpu::{Embed, Matrix, Multiply, Product, QUANTIZED_GROUP, matrix_stride},
};

const GEMV_THREADS: usize = 128;
/// Matrix rows that share each load of the input in decode.
const GEMV_ROWS: usize = 4;
/// A team of threads grows until each has about this many runs of a row.
const GEMV_TURNS: usize = 1;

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
const WIDE: usize = 1;
const K_RUN: usize = 4;

/// How a matrix's rows are cut up.
struct Cut {
    /// Weights that are unpacked together.
    piece_weights: usize,
    /// Pieces in a row.
    pieces: usize,
    /// Neighbouring pieces that share bytes, so that one thread should take them all.
    run: usize,
    /// What the start of every block is a multiple of, or for float formats, of every row.
    alignment: usize,
}

impl Cut {
    fn of(matrix: &Matrix) -> Cut {
        let format = matrix.format;
        let (piece_weights, run, alignment) = if format.is_integer() {
            let run = match format {
                Format::Q2_K | Format::Q3_K | Format::Q6_K => K_RUN,
                Format::Q4_K | Format::Q5_K | Format::IQ4_XS => 2,
                _ => 1,
            };
            (QUANTIZED_GROUP, run, 1 << format.block_bytes().trailing_zeros().min(4))
        } else if format.row_bytes(matrix.columns).is_multiple_of(16) {
            (4, 4 / format.block_bytes(), 16)
        } else {
            (4, 1, format.block_bytes())
        };
        Cut { piece_weights, pieces: matrix.columns.div_ceil(piece_weights), run, alignment }
    }
}

impl Launch {
    /// Defines `Piece`, `weight_piece` and `weight_of` for a matrix.
    fn matrix(self, matrix: &Matrix) -> Launch {
        let (format, cut) = (matrix.format, Cut::of(matrix));
        let launch = self
            .file(include_str!("bytes.wgsl"))
            .flag("WIDE", WIDE == 1)
            .constant("ALIGNMENT", cut.alignment)
            .constant("BLOCK_BYTES", format.block_bytes())
            .constant("PIECE_WEIGHTS", cut.piece_weights)
            .constant("RUN", cut.run)
            .weights("weights", "vec4u", matrix.data)
            .number("matrix_rows", matrix.rows)
            .number("columns", matrix.columns)
            .number("pieces", cut.pieces)
            .number("row_bytes", format.row_bytes(matrix.columns));
        if !format.is_integer() {
            let launch = launch.file(include_str!("float_pieces.wgsl"));
            return launch
                .declare(format_args!("fn unpack(words: vec4u) -> Piece {{ return unpack_{format}(words); }}"));
        }
        let [a, b, c, d]: [u32; 4] = bytemuck::cast(Format::IQ4_VALUES);
        launch
            .file(include_str!("integer_pieces.wgsl"))
            .file(include_str!("integer_formats.wgsl"))
            .constant("BLOCK_PIECES", format.block_weights() / cut.piece_weights)
            .declare(format_args!("const IQ4_VALUES = vec4u({a}u, {b}u, {c}u, {d}u);"))
            .declare(format_args!("const TRAITS = TRAITS_{format};"))
            .declare(format_args!("fn unpack(at: u32, place: Place) -> Piece {{ return unpack_{format}(at, place); }}"))
    }

    /// Adds `input_piece`, `accumulate` and `store`, and what finds an expert's matrix.
    fn product(self, multiply: &Multiply, product: &Product) -> Launch {
        let (matrix, routed) = (&product.matrix, multiply.routed);
        let (inputs, input) = if matrix.format.is_integer() {
            (include_str!("integer_inputs.wgsl"), multiply.quantized.expect("integer formats get a quantized input"))
        } else {
            (include_str!("float_inputs.wgsl"), multiply.input)
        };
        let shares_input = routed.filter(|routed| !routed.input_per_choice);
        // What is absent still needs its name bound, and is never touched.
        self.matrix(matrix)
            .file(inputs)
            .file(include_str!("product.wgsl"))
            .buffer("input", "vec4u", input)
            .buffer("out", "f32", product.out)
            .buffer("slots", "u32", routed.map_or(input, |routed| routed.slots))
            .weights("bias", "f32", product.bias.unwrap_or(matrix.data))
            .number("rows", output_rows(multiply))
            .number("rows_per_input", shares_input.map_or(1, |routed| routed.used))
            .number("routed", usize::from(routed.is_some()))
            .number("matrix_stride", matrix_stride(matrix.rows * matrix.format.row_bytes(matrix.columns)))
            .number("biased", usize::from(product.bias.is_some()))
            .number("gated", usize::from(product.gated))
            .number("width", product.width)
            .number("first", product.first)
            .float("scale", product.scale)
    }
}

fn output_rows(multiply: &Multiply) -> usize {
    multiply.rows * multiply.routed.map_or(1, |routed| routed.used)
}

pub(super) fn embed(embed: &Embed) -> Launch {
    launch!("embed", 128)
        .matrix(&embed.table)
        .buffer("row_table", "RowEntry", embed.row_table)
        .buffer("out", "f32", embed.out)
        .number("first_token", embed.first_token)
        .float("scale", embed.scale)
        .items(embed.rows * embed.table.columns)
}

pub(super) fn multiply(multiply: &Multiply) -> Vec<Launch> {
    let launch = if multiply.phase == Phase::Decode { gemv } else { gemm };
    multiply.products.iter().map(|product| launch(multiply, product)).collect()
}

fn gemv(multiply: &Multiply, product: &Product) -> Launch {
    let cut = Cut::of(&product.matrix);
    let lanes = (cut.pieces / cut.run / GEMV_TURNS).next_power_of_two().clamp(8, GEMV_THREADS);
    launch!("gemv", GEMV_THREADS)
        .product(multiply, product)
        .constant("ROWS", GEMV_ROWS)
        .buffer("choices", "Choice", multiply.routed.map_or(product.out, |routed| routed.choices))
        .number("lane_bits", lanes.ilog2() as usize)
        .blocks(output_rows(multiply) * product.matrix.rows.div_ceil(GEMV_THREADS / lanes * GEMV_ROWS))
}

fn gemm(multiply: &Multiply, product: &Product) -> Launch {
    let experts = multiply.routed.map(|routed| routed.experts);
    let rows = output_rows(multiply);
    let row_tiles = experts.map_or(rows.div_ceil(TILE_ROWS), |experts| rows / TILE_ROWS + experts);
    launch!("gemm", TILE_ROWS / THREAD_ROWS * TILE_OUTPUTS / THREAD_OUTPUTS)
        .product(multiply, product)
        .constant("TILE_ROWS", TILE_ROWS)
        .constant("TILE_OUTPUTS", TILE_OUTPUTS)
        .constant("THREAD_ROWS", THREAD_ROWS)
        .constant("THREAD_OUTPUTS", THREAD_OUTPUTS)
        .constant("DEPTH", if product.matrix.format.is_integer() { INTEGER_DEPTH } else { FLOAT_DEPTH })
        .buffer("groups", "u32", multiply.routed.and_then(|routed| routed.groups).unwrap_or(product.out))
        .number("experts", experts.unwrap_or(0))
        .number("row_tiles", row_tiles)
        .blocks(row_tiles * product.matrix.rows.div_ceil(TILE_OUTPUTS))
}
