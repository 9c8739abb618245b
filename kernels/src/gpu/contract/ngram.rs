//! The kernels that add an n-gram embedding to the residual streams.

use crate::{DilatedConvolution, gpu::Slice};

/// Gates an n-gram embedding and adds it to each residual stream. `norm` is an RMS norm with that stream's weights:
///
/// ```text
/// score = norm(x) · norm(key) / sqrt(width)
/// gate = sigmoid(sign(score) * sqrt(max(|score|, LEAST_NGRAM_SCORE)))
/// sum = x + gate * value
/// normed = norm(gate * value)
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct GateNgram {
    /// `rows` by `streams * width`.
    pub x: Slice,
    /// Shaped like `x`.
    pub keys: Slice,
    /// `rows` by `width`.
    pub value: Slice,
    /// For `x`, the keys and the gated values: `streams * width` times `f32`.
    pub norms: [Slice; 3],
    /// Added to each mean square.
    pub eps: f32,
    /// How many rows.
    pub rows: usize,
    /// Streams per row.
    pub streams: usize,
    /// Values per stream.
    pub width: usize,
    /// Shaped like `x`.
    pub sum: Slice,
    /// Shaped like `x`.
    pub normed: Slice,
}

/// A dilated causal convolution: `out = residual + silu(convolution of input)`. Each run's last inputs go to its state
/// slot.
#[derive(Clone, Debug, PartialEq)]
pub struct ConvolveDilated {
    /// The channels and the taps.
    pub shape: DilatedConvolution,
    /// Rows of `channels`.
    pub input: Slice,
    /// Shaped like `input`.
    pub residual: Slice,
    /// `taps` by `channels`, the earliest row's first.
    pub weights: Slice,
    /// `runs` of [`SequenceRun`](crate::SequenceRun), which cover the rows in order, some perhaps more than once. None is empty.
    pub run_table: Slice,
    /// How many runs.
    pub runs: usize,
    /// Slots of [`DilatedConvolution::state_bytes`]. One that no run has written holds anything.
    pub states: Slice,
    /// Shaped like `input`.
    pub out: Slice,
}
