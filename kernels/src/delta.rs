//! The parameters of recurrent layers, which keep a state of fixed size in place of a KV cache.

use bytemuck::{Pod, Zeroable};

/// The shape of a recurrent layer: Gated DeltaNet, Kimi delta attention or Mamba-2.
///
/// For each row and head `h`, with a state `S` of `key_dim` by `value_dim`, the first two compute:
///
/// ```text
/// q, k, v = silu(convolution of this row's inputs and those of the three before it)
/// k /= sqrt(k·k + 1e-6);  q /= sqrt(q·q + 1e-6) * sqrt(key_dim)
/// a = decay + decay_bias
/// g = decay_floor * sigmoid(rates[h] * a), or without a floor -rates[h] * softplus(a)
/// S[i][j] *= exp(g[i])
/// S[i][j] += k[i] * sigmoid(beta[h]) * (v[j] - (k·S)[j])
/// out = norm(q·S) * activation(gate)
/// ```
///
/// Mamba-2 is the same recurrence without the correction `k·S`. Its C, B and x are `q`, `k` and `v`, its groups are the
/// key heads, and its time step is both `decay` and `beta`:
///
/// ```text
/// q, k, v = silu(that convolution + a bias)
/// step = softplus(decay + decay_bias)
/// S[i][j] = exp(-rates[h] * step) * S[i][j] + k[i] * step * v[j]
/// out = norm((q·S + skips[h] * v) * silu(gate)), over all the heads of a group
/// ```
///
/// Before a sequence's first row, the state and the earlier inputs are zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Delta {
    /// Value heads, each with a state.
    pub heads: usize,
    /// Query and key heads, which divide `heads`. See [`Delta::key_head`].
    pub key_heads: usize,
    /// Values per query and key head: a multiple of four, at most [`Delta::MAX_DIM`].
    pub key_dim: usize,
    /// Values per value head, at most [`Delta::MAX_DIM`].
    pub value_dim: usize,
    /// Whether value heads cycle through the key heads, as in GGUF files. Otherwise neighbours share one.
    pub tiled: bool,
    /// Whether each of a head's `key_dim` channels has a decay of its own. Otherwise they share one.
    pub channel_decay: bool,
    /// The lowest logarithm of a decay, which is negative.
    pub decay_floor: Option<f32>,
    /// Whether the output gate's activation is SiLU. Otherwise it is the sigmoid.
    pub silu_gate: bool,
    /// Whether it is Mamba-2, whose other choices are those of [`Delta::mamba`].
    pub is_mamba: bool,
}

impl Delta {
    /// The largest head that the kernels take.
    pub const MAX_DIM: usize = 256;
    /// Rows that the convolution sees.
    pub const TAPS: usize = 4;
    /// Added to the squared length of a query or key.
    pub const LENGTH_EPS: f32 = 1e-6;

    /// Mamba-2, with `heads` of `head_dim` values that share B and C of `state_dim` values in `groups`.
    pub const fn mamba(heads: usize, groups: usize, state_dim: usize, head_dim: usize) -> Delta {
        Delta {
            heads,
            key_heads: groups,
            key_dim: state_dim,
            value_dim: head_dim,
            tiled: false,
            channel_decay: false,
            decay_floor: None,
            silu_gate: true,
            is_mamba: true,
        }
    }

    /// Whether the kernels take this shape.
    pub fn is_valid(&self) -> bool {
        let dims_fit = [self.key_dim, self.value_dim].iter().all(|dim| (1..=Delta::MAX_DIM).contains(dim));
        let heads_fit = self.heads > 0 && self.heads.is_multiple_of(self.key_heads);
        let as_mamba = Delta::mamba(self.heads, self.key_heads, self.key_dim, self.value_dim);
        dims_fit && self.key_dim.is_multiple_of(4) && heads_fit && (!self.is_mamba || *self == as_mamba)
    }

    /// The query and key head that a value head reads.
    pub const fn key_head(&self, head: usize) -> usize {
        if self.tiled { head % self.key_heads } else { head / (self.heads / self.key_heads) }
    }

    /// The widths of the queries, the keys and the values.
    pub const fn widths(&self) -> [usize; 3] {
        [self.key_heads * self.key_dim, self.key_heads * self.key_dim, self.heads * self.value_dim]
    }

    /// How many weights the norm has: one head's, which all share, or in Mamba-2 the whole row's.
    pub const fn norm_weights(&self) -> usize {
        if self.is_mamba { self.heads * self.value_dim } else { self.value_dim }
    }

    /// Decays per head.
    pub const fn decays(&self) -> usize {
        if self.channel_decay { self.key_dim } else { 1 }
    }

    /// The floats of one head's state, whose rows are whole vectors of sixteen.
    pub const fn head_floats(&self) -> usize {
        self.key_dim * self.value_dim.next_multiple_of(16)
    }

    /// The size of one sequence's slot: every head's state, and the inputs that the convolution still needs.
    /// Each device lays it out in its own way.
    pub const fn state_bytes(&self) -> usize {
        let [q, k, v] = self.widths();
        (4 * (self.heads * self.head_floats() + (Delta::TAPS - 1) * (q + k + v))).next_multiple_of(256)
    }
}

/// One sequence's rows in a batch, with the slots that its recurrent state is read from and written to.
///
/// `from` may equal `to`. No run writes a slot that another run of its batch reads or writes.
///
/// To keep the states after several of its rows, a sequence has several runs in turn. They share `first` and `from`,
/// and each is longer than the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable, serde::Serialize, serde::Deserialize)]
#[repr(C)]
pub struct SequenceRun {
    /// Its first row.
    pub first: u32,
    /// How many rows it has: at least one.
    pub rows: u32,
    /// The slot with the state before those rows, or [`SequenceRun::FRESH`].
    pub from: u32,
    /// The slot that gets the state after them.
    pub to: u32,
}

impl SequenceRun {
    /// Stands for the state of an empty sequence, which is all zeros.
    pub const FRESH: u32 = u32::MAX;

    /// Groups a batch's runs by sequence.
    pub fn by_sequence(runs: &[SequenceRun]) -> impl Iterator<Item = &[SequenceRun]> + Clone {
        runs.chunk_by(|a, b| a.first == b.first)
    }
}
