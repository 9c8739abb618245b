//! The kernels that read weight matrices: the embedding lookup, and GEMV and GEMM.

use crate::{
    Activation, Phase,
    gpu::{Matrix, Slice},
};

/// The embedding lookup: `out[r] = scale * table[token(r) - first_token]`. Rows whose token lies outside `table` are
/// left alone.
///
/// The row of a rotated format goes through [`unrotate`](crate::rotation::unrotate).
#[derive(Clone, Debug, PartialEq)]
pub struct Embed {
    /// The embedding, or a run of its rows.
    pub table: Matrix,
    /// As [`Multiply::codebooks`].
    pub codebooks: Option<Slice>,
    /// The token of the table's first row.
    pub first_token: usize,
    /// Multiplies each value.
    pub scale: f32,
    /// A [`RowEntry`](super::RowEntry) per row.
    pub row_table: Slice,
    /// How many rows.
    pub rows: usize,
    /// `rows` by `table.columns`.
    pub out: Slice,
}

/// The rows that share each load of a weight in decode.
pub const FEW_ROWS: usize = 8;

/// Multiplies one input by one or more weight matrices. The result is as if the products ran one after another.
#[derive(Clone, Debug, PartialEq)]
pub struct Multiply {
    /// Decode reads the weights once for every [`FEW_ROWS`]; prefill is tiled.
    pub phase: Phase,
    /// Rows of the batch.
    pub rows: usize,
    /// What float formats multiply: rows of `matrix.columns`.
    pub input: Slice,
    /// What integer formats multiply: the same rows, with the [`InputQuantization`](crate::gpu::InputQuantization) that they all share.
    pub quantized: Option<Slice>,
    /// One or more, with equal columns and any formats.
    pub products: Vec<Product>,
    /// Holds [`codebooks`](crate::gpu::codebooks()), as weights. Given if a format has one.
    pub codebooks: Option<Slice>,
    /// Makes each matrix a stack of experts.
    pub routed: Option<Routed>,
}

impl Multiply {
    /// Rows of each product's result.
    pub fn output_rows(&self) -> usize {
        self.rows * self.routed.map_or(1, |routed| routed.used)
    }

    /// How many blocks take each tile of weights in decode: one for every [`FEW_ROWS`], or else for every choice.
    pub fn decode_repeats(&self) -> usize {
        self.routed.map_or(self.rows.div_ceil(FEW_ROWS), |_| self.output_rows())
    }

    /// How many neighbouring rows of the result read one row of the input.
    pub fn rows_per_input(&self) -> usize {
        self.routed.filter(|routed| !routed.input_per_choice).map_or(1, |routed| routed.used)
    }
}

/// One matrix of a [`Multiply`], with its scale, bias and output.
///
/// For input row `r` and matrix row `n`, `y = scale * dot(matrix[n], input[r]) + bias[first + n]` goes to
/// `out[r * width + first + n]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Product {
    /// The weights, or a run of their rows.
    pub matrix: Matrix,
    /// Multiplies the dot product.
    pub scale: f32,
    /// `width` times `f32`. If routed, that for every expert, by its number and not by its slot.
    pub bias: Option<Slice>,
    /// If given, its result is stored in place of `y`. What `out` held there is the gate, and `y` is up.
    pub gated: Option<Activation>,
    /// The result.
    pub out: Slice,
    /// Values per row of `out`.
    pub width: usize,
    /// The column of `out` that the matrix's first row makes.
    pub first: usize,
}

impl Product {
    /// The bare product of a whole matrix.
    pub fn plain(matrix: Matrix, out: Slice) -> Product {
        Product { matrix, scale: 1.0, bias: None, gated: None, out, width: matrix.rows, first: 0 }
    }

    /// Whether it computes exactly the gate of `up`, so that one launch can fuse them and never store the gate.
    pub fn is_gate_of(&self, up: &Product) -> bool {
        let place = |product: &Product| (product.out, product.width, product.first, product.matrix.rows);
        self.gated.is_none() && up.gated.is_some() && place(self) == place(up)
    }
}

/// The routing that makes a [`Multiply`] a product with experts, like llama.cpp's `mul_mat_id`.
///
/// There is an output row for each choice: choice `c` is number `c % used` of row `c / used`. It multiplies matrix
/// number `slots[choices[c].expert]` of the stack. If its expert is `ExpertChoice::ELSEWHERE`, or its slot is
/// [`ABSENT`](crate::gpu::ABSENT), its output row is left alone. A choice's weight plays no part here.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Routed {
    /// `rows * used` of [`ExpertChoice`](crate::ExpertChoice).
    pub choices: Slice,
    /// Experts to choose from.
    pub experts: usize,
    /// Choices per row.
    pub used: usize,
    /// A slot per expert.
    pub slots: Slice,
    /// What [`GroupChoices`](super::GroupChoices) made of `choices`. Given in prefill, and only then.
    pub groups: Option<Slice>,
    /// Whether choice `c` reads input row `c`, and not row `c / used`.
    pub input_per_choice: bool,
}
