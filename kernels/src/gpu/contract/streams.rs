//! The kernels of hyper-connections, with which a model has several residual streams.

use crate::{HyperConnection, gpu::Slice};

/// One operation on rows of `count` residual streams. A wide row holds them all, and a narrow row has the width of one.
#[derive(Clone, Debug, PartialEq)]
pub struct MixStreams {
    /// Wide rows, unless the step says otherwise.
    pub input: Slice,
    /// How many rows.
    pub rows: usize,
    /// At most [`MAX_STREAMS`](crate::MAX_STREAMS).
    pub count: usize,
    /// Values per stream.
    pub width: usize,
    /// What is computed.
    pub step: StreamStep,
    /// The result.
    pub out: Slice,
}

/// What a [`MixStreams`] kernel computes.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "each variant's description names its fields")]
pub enum StreamStep {
    /// Copies each narrow row of the input to every stream.
    Repeat,
    /// The mean of the streams, with each value times the sigmoid of its own in the wide `gates`.
    Mean { gates: Option<Slice> },
    /// What a block reads, as `shape` says. `scales` and `bias` are weights. With rounds, each row of `mixing` gets
    /// the gates' logits and then the matrix.
    Connect { shape: HyperConnection, logits: Slice, scales: Slice, bias: Slice, mixing: Option<Slice> },
    /// Stream `j` plus `2 * sigmoid(mixing[j])` times the narrow `update`. With a matrix after the gates, it first
    /// becomes the sum of `matrix[i][j]` times stream `i`.
    Add { update: Slice, mixing: Slice, has_matrix: bool },
}
