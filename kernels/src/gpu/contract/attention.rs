//! The kernels for RoPE, and for attention over a paged KV cache.

use std::ops::Range;

use crate::{Attention, KvFormat, Latent, Pairing, Phase, gpu::Slice};

/// The paged KV cache of one attention layer. Only [`Rotate`] writes it, so each API lays a plane out as it likes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KvCache {
    /// For each page and KV head, a plane of [`KvShape::plane_bytes`](crate::KvShape::plane_bytes).
    pub keys: Slice,
    /// Likewise, with the planes of [`KvShape::values`](crate::KvShape::values).
    pub values: Slice,
    /// How both are stored.
    pub format: KvFormat,
    /// The block's heads, scale and window.
    pub shape: Attention,
}

/// Applies the head norms and RoPE to `q` and `k`, stores the queries, and appends keys and values to the KV cache.
///
/// Pair `i`, holding `(a, b)`, becomes `(a * cos[i] - b * sin[i], a * sin[i] + b * cos[i])`.
#[derive(Clone, Debug, PartialEq)]
pub struct Rotate {
    /// `rows` by `heads * head_dim`.
    pub q: Slice,
    /// `k` and `v`, with `kv_heads` heads in each row. `v` is cached as it is. Without them, nothing is cached.
    pub new_kv: Option<[Slice; 2]>,
    /// The RMS norm of each query head, then of each key head: `head_dim` times `f32`, and its epsilon.
    pub head_norms: [Option<(Slice, f32)>; 2],
    /// How many values at the start of each head rotate: an even number, up to `head_dim`.
    pub rotary: usize,
    /// For each row, the `rotary` floats of [`Rope::angles`](crate::Rope::angles).
    pub angles: Slice,
    /// Which values rotate together.
    pub pairing: Pairing,
    /// A [`RowEntry`](super::RowEntry) per row.
    pub row_table: Slice,
    /// If given, row `r` has entry `picks[r]` of `row_table` and of `angles`. The picks rise.
    pub picks: Option<Slice>,
    /// Page numbers.
    pub page_table: Slice,
    /// How many rows.
    pub rows: usize,
    /// Where keys and values go.
    pub cache: KvCache,
    /// Where queries go, shaped like `q` and not yet scaled.
    pub queries: Slice,
}

/// Softmax attention of each row over its sequence, from `first_visible(position)` to its own position.
#[derive(Clone, Debug, PartialEq)]
pub struct Attend {
    /// In prefill, neighbouring rows mostly share a sequence, but need not.
    pub phase: Phase,
    /// From [`Rotate::queries`].
    pub queries: Slice,
    /// A [`RowEntry`](super::RowEntry) per row.
    pub row_table: Slice,
    /// As [`Rotate::picks`].
    pub picks: Option<Slice>,
    /// Page numbers.
    pub page_table: Slice,
    /// How many rows.
    pub rows: usize,
    /// It holds these rows already.
    pub cache: KvCache,
    /// An `f32` score for each query head. It joins the softmax unscaled, and has no value.
    pub sinks: Option<Slice>,
    /// Scratch of [`partials_bytes`](crate::gpu::partials_bytes), for up to
    /// [`attention_splits`](crate::gpu::attention_splits) parts of each context.
    pub partials: Slice,
    /// `rows` by `heads * value_dim`.
    pub out: Slice,
}

/// Multi-head latent attention (MLA): caches each row's latent and rotated key, and attends as [`Latent`] says.
#[derive(Clone, Debug, PartialEq)]
pub struct AttendLatent {
    /// In prefill, neighbouring rows mostly share a sequence, but need not.
    pub phase: Phase,
    /// The heads, their sizes and the scale.
    pub shape: Latent,
    /// `rows` by `heads * rank`.
    pub q: Slice,
    /// `rows` by `heads * rotary`, not yet rotated.
    pub q_rot: Slice,
    /// `rows` by `rank`.
    pub latent: Slice,
    /// `rows` by `rotary`, not yet rotated.
    pub k_rot: Slice,
    /// For each row, the `rotary` floats of [`Rope::angles`](crate::Rope::angles).
    pub angles: Slice,
    /// Which values rotate together.
    pub pairing: Pairing,
    /// A [`RowEntry`](super::RowEntry) per row.
    pub row_table: Slice,
    /// Page numbers.
    pub page_table: Slice,
    /// How many rows.
    pub rows: usize,
    /// For each page, a plane of [`KvShape::plane_bytes`](crate::KvShape::plane_bytes), laid out as each API likes.
    pub cache: Slice,
    /// How the cache is stored.
    pub format: KvFormat,
    /// Scratch shaped like `q_rot`.
    pub rotated: Slice,
    /// Scratch of [`latent_partials_bytes`](crate::gpu::latent_partials_bytes), used like [`Attend::partials`].
    pub partials: Slice,
    /// Shaped like `q`.
    pub out: Slice,
}

/// RoPE on its own: rotates some values of each head as [`Rotate`] does, and copies the others.
#[derive(Clone, Debug, PartialEq)]
pub struct RotateHeads {
    /// `rows` by `width`.
    pub input: Slice,
    /// How many rows.
    pub rows: usize,
    /// Values per row: whole heads.
    pub width: usize,
    /// Values per head.
    pub head_dim: usize,
    /// The values of a head that rotate: an even number of them.
    pub rotated_dims: Range<usize>,
    /// For each row, the floats of [`Rope::angles`](crate::Rope::angles).
    pub angles: Slice,
    /// Which values rotate together.
    pub pairing: Pairing,
    /// Shaped like `input`.
    pub out: Slice,
}
