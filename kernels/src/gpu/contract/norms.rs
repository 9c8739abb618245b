//! The kernels that make the input of a matrix product: residual additions, norms, and quantization to int8.

use crate::gpu::Slice;

/// A fused residual addition, RMS norm and int8 quantization of each row. Each stage is optional.
#[derive(Clone, Debug, PartialEq)]
pub struct Prepare {
    /// `rows` by `width`, as is every other value here.
    pub input: Slice,
    /// How many rows.
    pub rows: usize,
    /// Values per row. Any number, but whole groups if `quantized` is given.
    pub width: usize,
    /// First, an addition.
    pub sum: Option<ResidualAdd>,
    /// Then an RMS norm.
    pub norm: Option<Normalize>,
    /// Last, each group rounded to the nearest multiples of its largest magnitude over 127.
    /// See [`quantized_bytes`](crate::gpu::quantized_bytes).
    pub quantized: Option<Slice>,
}

/// The first stage of a [`Prepare`]: `out = x + scale * (addend + second)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ResidualAdd {
    /// Added to the row.
    pub addend: Slice,
    /// Added to the addend first.
    pub second: Option<Slice>,
    /// Multiplies what is added.
    pub scale: f32,
    /// The result.
    pub out: Slice,
}

/// The RMS norm of a [`Prepare`]: `out = x / sqrt(mean(x * x) + eps) * weight`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Normalize {
    /// `sets` rows of `f32`, or else ones. Row `r` takes number `r % sets`.
    pub weight: Option<Slice>,
    /// One or more.
    pub sets: usize,
    /// Added to the mean square.
    pub eps: f32,
    /// The result.
    pub out: Slice,
}

/// Quantizes activations to int8 with one scale per row, for the weight formats that have one per row.
#[derive(Clone, Debug, PartialEq)]
pub struct QuantizeRows {
    /// `rows` by `width`.
    pub input: Slice,
    /// How many rows.
    pub rows: usize,
    /// Values per row: whole groups.
    pub width: usize,
    /// Scratch shaped like `input`, if each row first goes through [`rotate`](crate::rotation::rotate).
    pub rotated: Option<Slice>,
    /// The result. See [`quantized_bytes`](crate::gpu::quantized_bytes).
    pub quantized: Slice,
}

/// Quantizes as [`Prepare`] does, but only the rows that go to experts with a slot. The others are left alone.
#[derive(Clone, Debug, PartialEq)]
pub struct QuantizeChosen {
    /// `count` by `width`: a row for each choice.
    pub input: Slice,
    /// Rows times choices per row.
    pub count: usize,
    /// Values per row: whole groups.
    pub width: usize,
    /// Experts to choose from.
    pub experts: usize,
    /// A slot per expert.
    pub slots: Slice,
    /// What [`GroupChoices`](super::GroupChoices) made of the choices.
    pub groups: Slice,
    /// The result. See [`quantized_bytes`](crate::gpu::quantized_bytes).
    pub quantized: Slice,
}

impl QuantizeChosen {
    /// How many blocks share an expert's rows, such that each takes about eight.
    pub fn shares(&self) -> usize {
        self.count.div_ceil(8 * self.experts)
    }
}

/// A layer norm of each row `x`: `out = (x - mean(x)) / sqrt(variance(x) + eps) * weight + bias`.
#[derive(Clone, Debug, PartialEq)]
pub struct LayerNorm {
    /// `rows` by `width`.
    pub input: Slice,
    /// How many rows.
    pub rows: usize,
    /// Values per row.
    pub width: usize,
    /// An `f32` per value of a row.
    pub weight: Slice,
    /// Likewise.
    pub bias: Slice,
    /// Added to the variance.
    pub eps: f32,
    /// Shaped like `input`.
    pub out: Slice,
}
