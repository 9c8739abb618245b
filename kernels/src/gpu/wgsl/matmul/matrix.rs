//! The WGSL code that dequantizes a weight matrix, and the embedding lookup.
//!
//! Every format unpacks into *pieces* of 4 or 32 weights, so each shader is written once for all formats.

use crate::{
    Format,
    gpu::{
        Embed, Matrix, QUANTIZED_GROUP, SLICE_ALIGNMENT, Slice, codebook_offset,
        wgsl::{
            launch::{Launch, launch},
            rows::HADAMARD_THREADS,
        },
    },
};

/// Stands for a tile of side scales that spans all rows, or all columns, of its matrix.
const UNCUT: usize = 1 << 30;

/// How a format's rows divide into pieces, and how they are aligned.
struct PieceLayout {
    /// Weights that are unpacked together.
    piece_weights: usize,
    /// Pieces in a row.
    pieces: usize,
    /// Neighbouring pieces that share bytes, so that one thread should take them all.
    run: usize,
    /// What the start of every block is a multiple of, or for float formats, of every row.
    alignment: usize,
}

impl PieceLayout {
    fn of(matrix: &Matrix) -> PieceLayout {
        let format = matrix.format;
        let (piece_weights, run, alignment) = if format.is_integer() {
            let run = match format {
                Format::Q2_K | Format::Q3_K | Format::Q6_K | Format::Q1_0 | Format::TQ2_0 => 4,
                Format::Q4_K | Format::Q5_K | Format::IQ4_XS | Format::Q2_0 | Format::NVFP4 => 2,
                _ => 1,
            };
            let spacing = if format.has_row_scale() { Format::ROW_SCALE_BYTES } else { format.block_bytes() };
            (QUANTIZED_GROUP, run, 1 << spacing.trailing_zeros().min(4))
        } else if format.row_bytes(matrix.columns).is_multiple_of(16) {
            (4, 4 / format.block_bytes(), 16)
        } else {
            (4, 1, format.block_bytes())
        };
        PieceLayout { piece_weights, pieces: matrix.columns.div_ceil(piece_weights), run, alignment }
    }
}

/// The runs in a row of `matrix`, of which a thread takes one at a time in decode.
pub(super) fn runs(matrix: &Matrix) -> usize {
    let layout = PieceLayout::of(matrix);
    layout.pieces / layout.run
}

/// The tile of a matrix's side scales, such that matrices which differ only in their size share a shader.
pub(super) fn scale_tile(matrix: &Matrix) -> Option<[usize; 2]> {
    let side = |tile: usize, whole: usize| if tile >= whole { UNCUT } else { tile };
    matrix.scale_tile.map(|[rows, columns]| [side(rows, matrix.rows), side(columns, matrix.columns)])
}

impl Launch {
    /// Defines `Piece`, `fill_tables`, `row_of`, `weight_piece` and `weight_of` for a matrix.
    pub(super) fn matrix(self, matrix: &Matrix, codebooks: Option<Slice>) -> Launch {
        let (format, layout) = (matrix.unpacked_as(), PieceLayout::of(matrix));
        let [scale_rows, scale_columns] = scale_tile(matrix).unwrap_or([UNCUT; 2]);
        let launch = self
            .file(include_str!("bytes.wgsl"))
            .file(include_str!("weight_row.wgsl"))
            .flag("ROW_SCALE", format.has_row_scale())
            .flag("SIDE_SCALES", matrix.scale_tile.is_some())
            .constant("SCALE_ROWS", scale_rows)
            .constant("SCALE_COLUMNS", scale_columns)
            .constant("UNCUT", UNCUT)
            .constant("SLICE_ALIGNMENT", SLICE_ALIGNMENT)
            .constant("ALIGNMENT", layout.alignment)
            .constant("BLOCK_BYTES", format.block_bytes())
            .constant("PIECE_WEIGHTS", layout.piece_weights)
            .constant("RUN", layout.run)
            .weights("weights", "vec4u", matrix.data)
            .number("columns", matrix.columns)
            .number("pieces", layout.pieces)
            .number("row_bytes", format.row_bytes(matrix.columns));
        if !format.is_integer() {
            let launch = launch.file(include_str!("float_pieces.wgsl"));
            return launch.declare(format_args!(
                "fn unpack(w: vec4u, part: u32) -> Piece {{ return unpack_{format}(w, part); }}"
            ));
        }
        let launch = match codebook_offset(format) {
            Some(offset) => launch
                .file(include_str!("codebook_formats.wgsl"))
                .weights("codebooks", "vec2u", codebooks.expect("a format with a codebook gets it"))
                .constant("BOOK", offset / 8),
            None => launch,
        };
        let is_fp4 = matches!(format, Format::MXFP4 | Format::NVFP4);
        let [a, b, c, d]: [u32; 4] = bytemuck::cast(if is_fp4 { Format::DOUBLED_E2M1 } else { Format::IQ4_VALUES });
        launch
            .file(include_str!("integer_pieces.wgsl"))
            .file(include_str!("integer_formats.wgsl"))
            .constant("BLOCK_PIECES", format.block_weights() / layout.piece_weights)
            .declare(format_args!("const CODE_VALUES = vec4u({a}u, {b}u, {c}u, {d}u);"))
            .declare(format_args!("const TRAITS = TRAITS_{format};"))
            .declare(format_args!("fn unpack(at: u32, place: Place) -> Piece {{ return unpack_{format}(at, place); }}"))
    }
}

pub(crate) fn embed(embed: &Embed) -> Launch {
    let values = embed.rows * embed.table.columns;
    let launch = if embed.table.format.is_rotated() {
        launch!("embed_rotated", HADAMARD_THREADS)
            .hadamard(embed.table.columns)
            .buffer("out", "vec4f", embed.out)
            .items(values / 4)
    } else {
        launch!("embed", 128).buffer("out", "f32", embed.out).items(values)
    };
    launch
        .matrix(&embed.table, embed.codebooks)
        .buffer("row_table", "RowEntry", embed.row_table)
        .number("matrix_rows", embed.table.rows)
        .number("first_token", embed.first_token)
        .float("scale", embed.scale)
}
