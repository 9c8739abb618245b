//! The kernel for recurrent layers: Gated DeltaNet, Kimi delta attention and Mamba-2.

use crate::{Delta, gpu::Slice};

/// Delta attention or Mamba-2, as [`Delta`] says: updates each sequence's recurrent state with its rows.
#[derive(Clone, Debug, PartialEq)]
pub struct AttendDelta {
    /// The heads, their sizes and the kind of decay and gate.
    pub shape: Delta,
    /// Queries, keys and values, before their convolution.
    pub inputs: [Slice; 3],
    /// For each channel of each of those, [`Delta::TAPS`] times `f32`, oldest first.
    pub convolutions: [Slice; 3],
    /// For each row, a value per head, or per head and key channel.
    pub decay: Slice,
    /// An `f32` for each value of a row of `decay`.
    pub decay_bias: Slice,
    /// An `f32` per head.
    pub rates: Slice,
    /// `rows` by `heads`, before the sigmoid.
    pub beta: Slice,
    /// The RMS norm of the output: [`Delta::norm_weights`] times `f32`, and its epsilon.
    pub norm: (Slice, f32),
    /// Mamba-2's: an `f32` for each channel of the values, the keys and the queries, in that order.
    pub biases: Option<Slice>,
    /// Mamba-2's: an `f32` per head.
    pub skips: Option<Slice>,
    /// Shaped like `out`, before its activation.
    pub gate: Slice,
    /// How many rows.
    pub rows: usize,
    /// `runs` of [`SequenceRun`](crate::SequenceRun), which cover the rows in order, some perhaps more than once. None is empty.
    pub run_table: Slice,
    /// How many runs.
    pub runs: usize,
    /// Slots of [`Delta::state_bytes`], laid out as each API likes. One that no run has written holds anything.
    pub states: Slice,
    /// Scratch of [`delta_scratch_bytes`](crate::gpu::delta_scratch_bytes).
    pub scratch: Slice,
    /// `rows` by `heads * value_dim`.
    pub out: Slice,
}
