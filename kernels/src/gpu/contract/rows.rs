//! The kernels that copy parts of rows, or apply a function to each value.

use crate::{Activation, PositionScale, gpu::Slice};

/// Copies the listed rows: `out[r] = input[indices[r]]`.
#[derive(Clone, Debug, PartialEq)]
pub struct GatherRows {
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

/// Cuts each part of `input`, such as a head, in two.
#[derive(Clone, Debug, PartialEq)]
pub struct SplitParts {
    /// `parts` by `widths[0] + widths[1]`.
    pub input: Slice,
    /// Rows times parts per row.
    pub parts: usize,
    /// The values of a part that each output gets. Neither is zero.
    pub widths: [usize; 2],
    /// `parts` by `widths[0]`, and `parts` by `widths[1]`.
    pub outs: [Slice; 2],
}

/// Concatenates the parts of two inputs, pair by pair. It is the inverse of [`SplitParts`].
#[derive(Clone, Debug, PartialEq)]
pub struct JoinParts {
    /// `parts` by `widths[0]`, and `parts` by `widths[1]`.
    pub inputs: [Slice; 2],
    /// Rows times parts per row.
    pub parts: usize,
    /// The values of a part that each input gives.
    pub widths: [usize; 2],
    /// `parts` by `widths[0] + widths[1]`.
    pub out: Slice,
}

/// Copies a range of columns: `out[r][i] = input[r][first + i]`.
#[derive(Clone, Debug, PartialEq)]
pub struct SliceColumns {
    /// `rows` by `input_width`.
    pub input: Slice,
    /// How many rows.
    pub rows: usize,
    /// Values per row of `input`.
    pub input_width: usize,
    /// The first column that is kept.
    pub first: usize,
    /// Values per row of `out`.
    pub width: usize,
    /// `rows` by `width`.
    pub out: Slice,
}

/// Applies a function to each value: `out[i] = function(x)`, where `x = input[i]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Elementwise {
    /// `count` values.
    pub input: Slice,
    /// Rows times values per row.
    pub count: usize,
    /// What becomes of each.
    pub function: Function,
    /// Shaped like `input`, which it may be.
    pub out: Slice,
}

/// The function of an [`Elementwise`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "each variant's formula names its fields")]
pub enum Function {
    /// `x * sigmoid(gates[i / span])`.
    Gate { gates: Slice, span: usize },
    /// `x * ln(1 + exp(gates[i / span]))`.
    SoftplusGate { gates: Slice, span: usize },
    /// `activation(x, up[i])`.
    Activate { activation: Activation, up: Slice },
    /// `x * factor[0]`, where `factor` is a weight.
    Scale { factor: Slice },
    /// `x * scale.at(row_table[i / width].position)`.
    ScaleByPosition { scale: PositionScale, row_table: Slice, width: usize },
    /// `cap * tanh(x / cap)`. A value that is not finite does not become so.
    SoftCap { cap: f32 },
    /// `x`, but at least `low` and at most `high`. NaN stays.
    Clamp { low: f32, high: f32 },
}
