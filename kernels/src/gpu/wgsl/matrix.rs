//! How shaders read a matrix. Each is written once, over the pieces into which a format unpacks.

use super::launch::{Launch, launch};
use crate::{
    Format,
    gpu::{Embed, Matrix, QUANTIZED_GROUP},
};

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
                Format::Q2_K | Format::Q3_K | Format::Q6_K => 4,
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

/// The runs in a row of `matrix`, of which a thread takes one at a time in decode.
pub(super) fn runs(matrix: &Matrix) -> usize {
    let cut = Cut::of(matrix);
    cut.pieces / cut.run
}

impl Launch {
    /// Defines `Piece`, `fill_tables`, `weight_piece` and `weight_of` for a matrix.
    pub(super) fn matrix(self, matrix: &Matrix) -> Launch {
        let (format, cut) = (matrix.format, Cut::of(matrix));
        let launch = self
            .file(include_str!("bytes.wgsl"))
            .constant("ALIGNMENT", cut.alignment)
            .constant("BLOCK_BYTES", format.block_bytes())
            .constant("PIECE_WEIGHTS", cut.piece_weights)
            .constant("RUN", cut.run)
            .weights("weights", "vec4u", matrix.data)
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
}

pub(super) fn embed(embed: &Embed) -> Launch {
    launch!("embed", 128)
        .matrix(&embed.table)
        .buffer("row_table", "RowEntry", embed.row_table)
        .buffer("out", "f32", embed.out)
        .number("matrix_rows", embed.table.rows)
        .number("first_token", embed.first_token)
        .float("scale", embed.scale)
        .items(embed.rows * embed.table.columns)
}
