//! Every kernel's arguments and meaning.

use bytemuck::{Pod, Zeroable};

use super::Slice;
use crate::{Attention, Format, KvFormat, Pairing, Phase, Routing};

/// One step of work on a device. Each sees all that earlier steps wrote. Row counts are never zero.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "each variant is described by its arguments")]
pub enum Kernel {
    Embed(Embed),
    Prepare(Prepare),
    Multiply(Multiply),
    Rotate(Rotate),
    Attend(Attend),
    Route(Route),
    Claim(Claim),
    Group(Group),
    Mix(Mix),
    Gather(Gather),
    /// Copies one KV page onto another, keys and values.
    CopyPage {
        cache: KvCache,
        from: u32,
        to: u32,
    },
}

/// One row of a batch, as the row table holds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct RowEntry {
    /// Its token.
    pub token: u32,
    /// Its position in its sequence. A sequence's rows are adjacent, and their positions count up by one.
    pub position: u32,
    /// Names its sequence: position `p` lies in page `page_table[pages + p / PAGE_TOKENS]`.
    pub pages: u32,
}

/// A row-major matrix in its stored format, or a stack of them, [`matrix_stride`](super::matrix_stride) apart.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Matrix {
    /// The weights.
    pub data: Slice,
    /// How they are stored.
    pub format: Format,
    /// Outputs. Any number, so more than one axis of a launch may hold.
    pub rows: usize,
    /// Inputs: whole blocks, which for float formats is any number.
    pub columns: usize,
}

/// `out[r] = scale * table[token(r) - first_token]`. Rows whose token lies outside `table` are left alone.
#[derive(Clone, Debug, PartialEq)]
pub struct Embed {
    /// The embedding, or a run of its rows.
    pub table: Matrix,
    /// The token of the table's first row.
    pub first_token: usize,
    /// Multiplies each value.
    pub scale: f32,
    /// A [`RowEntry`] per row.
    pub row_table: Slice,
    /// How many rows.
    pub rows: usize,
    /// `rows` by `table.columns`.
    pub out: Slice,
}

/// Takes each row of `input` through up to three stages. Each stage works on the result of the one before.
#[derive(Clone, Debug, PartialEq)]
pub struct Prepare {
    /// `rows` by `width`, as is every other value here.
    pub input: Slice,
    /// How many rows.
    pub rows: usize,
    /// Values per row. Any number, but whole groups if `quantized` is given.
    pub width: usize,
    /// First, an addition.
    pub sum: Option<Sum>,
    /// Then an RMS norm.
    pub norm: Option<Normalize>,
    /// Last, each group rounded to the nearest multiples of its largest magnitude over 127.
    /// See [`quantized_bytes`](super::quantized_bytes).
    pub quantized: Option<Slice>,
}

/// `out = x + scale * (addend + second)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sum {
    /// Added to the row.
    pub addend: Slice,
    /// Added to the addend first.
    pub second: Option<Slice>,
    /// Multiplies what is added.
    pub scale: f32,
    /// The result.
    pub out: Slice,
}

/// `out = x / sqrt(mean(x * x) + eps) * weight`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Normalize {
    /// An `f32` per value of a row.
    pub weight: Slice,
    /// Added to the mean square.
    pub eps: f32,
    /// The result.
    pub out: Slice,
}

/// Matrix products of one input. The result is as if they ran one after another.
#[derive(Clone, Debug, PartialEq)]
pub struct Multiply {
    /// Decode reads the weights once per row or so; prefill is tiled.
    pub phase: Phase,
    /// Rows of the batch.
    pub rows: usize,
    /// What float formats multiply: rows of `matrix.columns`.
    pub input: Slice,
    /// What integer formats multiply: the same rows, from [`Prepare::quantized`]. Given if any product needs it.
    pub quantized: Option<Slice>,
    /// One or more, with equal columns and any formats.
    pub products: Vec<Product>,
    /// Makes each matrix a stack of experts.
    pub routed: Option<Routed>,
}

/// For input row `r` and matrix row `n`, `y = scale * dot(matrix[n], input[r]) + bias[first + n]` goes to
/// `out[r * width + first + n]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Product {
    /// The weights, or a run of their rows.
    pub matrix: Matrix,
    /// Multiplies the dot product.
    pub scale: f32,
    /// `width` times `f32`.
    pub bias: Option<Slice>,
    /// Whether `silu(old) * y` is stored in place of `y`, where `old` is what `out` held there.
    pub gated: bool,
    /// The result.
    pub out: Slice,
    /// Values per row of `out`.
    pub width: usize,
    /// The column of `out` that the matrix's first row makes.
    pub first: usize,
}

/// Gives a [`Multiply`] an output row for each choice: choice `c` is number `c % used` of row `c / used`.
///
/// It multiplies matrix number `slots[choices[c].expert]` of the stack. If its expert is `Choice::ELSEWHERE`, or
/// its slot is [`ABSENT`](super::ABSENT), its output row is left alone. A choice's weight plays no part here.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Routed {
    /// `rows * used` of [`Choice`](crate::Choice).
    pub choices: Slice,
    /// Experts to choose from.
    pub experts: usize,
    /// Choices per row.
    pub used: usize,
    /// A slot per expert.
    pub slots: Slice,
    /// What [`Group`] made of `choices`. Given in prefill, and only then.
    pub groups: Option<Slice>,
    /// Whether choice `c` reads input row `c`, and not row `c / used`.
    pub input_per_choice: bool,
}

/// One attention block's cache. Only [`Rotate`] writes it, so each API lays a plane out as it likes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KvCache {
    /// For each page and KV head, a plane of [`KvShape::plane_bytes`](crate::KvShape::plane_bytes).
    pub keys: Slice,
    /// Likewise.
    pub values: Slice,
    /// How both are stored.
    pub format: KvFormat,
    /// The block's heads, scale and window.
    pub shape: Attention,
}

/// Norms and rotates each head of `q` and `k`. Stores the queries, and caches each row's keys and values.
///
/// Pair `i`, holding `(a, b)`, becomes `(a * cos[i] - b * sin[i], a * sin[i] + b * cos[i])`.
#[derive(Clone, Debug, PartialEq)]
pub struct Rotate {
    /// `rows` by `heads * head_dim`.
    pub q: Slice,
    /// `rows` by `kv_heads * head_dim`.
    pub k: Slice,
    /// Like `k`, and cached as it is.
    pub v: Slice,
    /// The RMS norm of each query head, then of each key head: `head_dim` times `f32`, and its epsilon.
    pub head_norms: Option<[(Slice, f32); 2]>,
    /// For each row, the `head_dim` floats of [`Rope::angles`](crate::Rope::angles).
    pub angles: Slice,
    /// Which values rotate together.
    pub pairing: Pairing,
    /// A [`RowEntry`] per row.
    pub row_table: Slice,
    /// Page numbers.
    pub page_table: Slice,
    /// How many rows.
    pub rows: usize,
    /// Where keys and values go.
    pub cache: KvCache,
    /// Where queries go, shaped like `q` and not yet scaled.
    pub queries: Slice,
}

/// Each row's softmax attention over its sequence, from `first_visible(position)` to its own position.
#[derive(Clone, Debug, PartialEq)]
pub struct Attend {
    /// In prefill, neighbouring rows mostly share a sequence, but need not.
    pub phase: Phase,
    /// From [`Rotate::queries`].
    pub queries: Slice,
    /// A [`RowEntry`] per row.
    pub row_table: Slice,
    /// Page numbers.
    pub page_table: Slice,
    /// How many rows.
    pub rows: usize,
    /// It holds these rows already.
    pub cache: KvCache,
    /// Scratch of [`partials_bytes`](super::partials_bytes), for up to
    /// [`attention_splits`](super::attention_splits) parts of each context.
    pub partials: Slice,
    /// Shaped like `queries`.
    pub out: Slice,
}

/// Chooses experts as [`Routing`] says. Whatever the scores, NaN included, every choice names a real expert.
#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    /// `rows` by `routing.experts`, before the softmax.
    pub scores: Slice,
    /// How many rows.
    pub rows: usize,
    /// At most [`MAX_EXPERTS`](super::MAX_EXPERTS).
    pub routing: Routing,
    /// `rows * routing.used` of [`Choice`](crate::Choice).
    pub choices: Slice,
}

/// Copies each choice to both outputs, with `Choice::ELSEWHERE` for its expert in the one that does not get it.
#[derive(Clone, Debug, PartialEq)]
pub struct Claim {
    /// From [`Route`].
    pub choices: Slice,
    /// Rows times choices per row.
    pub count: usize,
    /// A slot per expert.
    pub slots: Slice,
    /// Gets the choices whose slot is not [`ABSENT`](super::ABSENT).
    pub taken: Slice,
    /// Gets the others.
    pub left: Slice,
}

/// Sorts choices by expert, leaving out `Choice::ELSEWHERE`.
#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    /// From [`Route`] or [`Claim`].
    pub choices: Slice,
    /// Rows times choices per row.
    pub count: usize,
    /// Experts to choose from.
    pub experts: usize,
    /// `experts + 1` starts, then a list: `list[starts[e]..starts[e + 1]]` are the indices of expert `e`'s choices,
    /// in any order.
    pub groups: Slice,
}

/// `out[r]` is the sum, in order, of `choices[c].weight * parts[c]` over row `r`'s choices.
///
/// The part of a choice that is `Choice::ELSEWHERE` is not read.
#[derive(Clone, Debug, PartialEq)]
pub struct Mix {
    /// `rows * used` by `width`.
    pub parts: Slice,
    /// `rows * used` of [`Choice`](crate::Choice).
    pub choices: Slice,
    /// How many rows.
    pub rows: usize,
    /// Choices per row.
    pub used: usize,
    /// Values per row.
    pub width: usize,
    /// `rows` by `width`.
    pub out: Slice,
}

/// `out[r] = input[indices[r]]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Gather {
    /// Rows of `width`.
    pub input: Slice,
    /// An index per row of `out`.
    pub indices: Slice,
    /// Rows of `out`.
    pub rows: usize,
    /// Values per row.
    pub width: usize,
    /// `rows` by `width`.
    pub out: Slice,
}
