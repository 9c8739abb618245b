//! The operations that a graph is made of.

use std::ops::Range;

use offload_kernels::{
    Activation, Attention, Compression, Delta, DilatedConvolution, HyperConnection, Indexer, KvFormat, Latent,
    NgramHash, PositionScale, Routing, Sparse,
};

use crate::{Cache, ExpertShard, RopeId, TensorId};

/// The weights and the epsilon of an RMS norm.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    /// One weight for each value normed together.
    pub weight: TensorId,
    /// Added to the mean square.
    pub eps: f32,
}

/// One matrix of an [`Op::Linear`], with its bias.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Projection {
    /// The matrix.
    pub weight: TensorId,
    /// Added to the product.
    pub bias: Option<TensorId>,
}

/// The weights of a feed-forward network or of a layer's experts: `down(activation(gate(x), up(x)))`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GatedFfn {
    /// Feeds the activation. In a block without a gate it is `up` itself, which is stored and multiplied once.
    pub gate: TensorId,
    /// Multiplies the activation.
    pub up: TensorId,
    /// Returns to the model's width.
    pub down: TensorId,
    /// Added to the products of gate, up and down. Each is one vector, with the outputs of every expert in turn.
    pub biases: Option<[TensorId; 3]>,
    /// Joins gate and up.
    pub activation: Activation,
}

impl GatedFfn {
    /// With SiLU and no biases.
    pub fn plain(gate: TensorId, up: TensorId, down: TensorId) -> GatedFfn {
        GatedFfn { gate, up, down, biases: None, activation: Activation::SILU }
    }

    /// Whether the gate is a matrix of its own. If not, its bias is that of `up` too.
    pub fn has_gate(&self) -> bool {
        self.gate != self.up
    }

    /// The matrices that read the input: the gate if there is one, and up.
    pub fn first_tensors(&self) -> impl Iterator<Item = TensorId> + Clone + use<> {
        self.has_gate().then_some(self.gate).into_iter().chain([self.up])
    }

    /// The two or three matrices: [`GatedFfn::first_tensors`], and down.
    pub fn tensors(&self) -> impl Iterator<Item = TensorId> + Clone + use<> {
        self.first_tensors().chain([self.down])
    }
}

/// The weights of an [`Op::DeltaAttention`], which are all vectors.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeltaWeights {
    /// For the queries, the keys and the values: each channel's [`Delta::TAPS`] taps in turn, the earliest row's first.
    pub convolutions: [TensorId; 3],
    /// Each head's rate of decay, which is positive.
    pub rates: TensorId,
    /// Added to the input `decay`.
    pub decay_bias: TensorId,
    /// Norms the result, with [`Delta::norm_weights`] weights.
    pub norm: Norm,
    /// Mamba-2 has these, and no other variant does.
    pub mamba: Option<MambaWeights>,
}

/// The weights that Mamba-2 has besides [`DeltaWeights`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MambaWeights {
    /// Added to the convolutions of the values, the keys and the queries, in that order.
    pub biases: TensorId,
    /// For each head, how much of its values goes straight to its output.
    pub skips: TensorId,
}

/// An embedding table, and how many of its rows a node reads for each token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lookup {
    /// The table. The rows of its matrices follow each other.
    pub table: TensorId,
    /// How many of its rows each token reads.
    pub reads: usize,
}

/// The operation of a node. Each lists its inputs in brackets, and has one output unless it says otherwise.
#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    /// No input. Each token's row of `table`, times `scale`.
    Embed {
        /// A row per token.
        table: TensorId,
        /// Multiplies the row.
        scale: f32,
    },
    /// No input. The row of `table` that each head of `hash` finds for a token and those before it, joined.
    NgramEmbed {
        /// A matrix for each shard of its rows.
        table: TensorId,
        /// One value, which multiplies the rows.
        scale: Option<TensorId>,
        /// Finds the rows.
        hash: NgramHash,
    },
    /// No input, or `[x]`. For a row of an image, these columns of what came with it. Any other row is zeros, or `x`.
    ImageRows(Range<usize>),
    /// `[x, keys, value]`, where `x` and `keys` are streams as wide as `value`. Two outputs: `x + gate * value`, and
    /// `norm(gate * value)`. A stream's gate is the sigmoid of the signed square root of `norm(x) · norm(key) / √width`.
    NgramGate {
        /// The weights for all streams of `x`, of the keys and of the gated values.
        norms: [TensorId; 3],
        /// Added to each mean square.
        eps: f32,
    },
    /// `[x, residual]`. `residual + silu(convolution of x)`.
    DilatedConvolution {
        /// Channels, taps and dilation.
        shape: DilatedConvolution,
        /// One vector, with all channels of each tap in turn, the earliest row's first.
        weights: TensorId,
    },
    /// `[x]`, normed.
    Norm(Norm),
    /// `[x]`, less its mean, normed, and plus a bias.
    LayerNorm {
        /// Norms what is left after the mean.
        norm: Norm,
        /// Added last.
        bias: TensorId,
    },
    /// `[x]`. An RMS norm of each run of `width` values.
    HeadNorm {
        /// Values per head.
        width: usize,
        /// The weights, if it has any: those that all heads share, or each head's own in turn.
        weight: Option<TensorId>,
        /// Added to the mean square.
        eps: f32,
    },
    /// `[x]`. An output per projection: `scale * (weight x) + bias`.
    Linear {
        /// The matrices that read `x`.
        projections: Vec<Projection>,
        /// Multiplies each product.
        scale: f32,
    },
    /// `[x]`, with a head for each matrix of `weight`. Each head becomes `scale * (its matrix times it)`.
    HeadLinear {
        /// A matrix per head.
        weight: TensorId,
        /// Multiplies each product.
        scale: f32,
    },
    /// `[x]`, made of equal parts. Two outputs: the first values of each part, and the others.
    Split {
        /// How many parts.
        parts: usize,
        /// How many values of each go to the first output.
        first: usize,
    },
    /// `[a, b]`, each made of equal parts. Each part of `a`, followed by that of `b`.
    Join {
        /// How many parts.
        parts: usize,
    },
    /// `[x]`, which has every row. Each head is rotated.
    Rotate {
        /// The rotation.
        rope: RopeId,
        /// Values per head.
        head_dim: usize,
        /// Where the values that turn start in a head.
        first: usize,
    },
    /// `[x]`. These of its columns.
    Columns(Range<usize>),
    /// `[gate, up]`, joined as in a feed-forward block.
    Activate(Activation),
    /// `[x]`, times a tensor of one value.
    Scale(TensorId),
    /// `[x]`, which has every row. Each is multiplied by the factor of its position.
    ScaleByPosition(PositionScale),
    /// `[x]`. `cap * tanh(x / cap)`, for this positive cap.
    SoftCap(f32),
    /// `[x]`, but at least `low` and at most `high`.
    Clamp {
        /// The least value.
        low: f32,
        /// The greatest.
        high: f32,
    },
    /// `[x]`. The exact GELU, `x / 2 * (1 + erf(x / √2))`.
    Gelu,
    /// `[x]`. `(factor * x - mean) * scales`.
    Standardize {
        /// Multiplies `x` first.
        factor: f32,
        /// One for each value.
        mean: TensorId,
        /// Likewise.
        scales: TensorId,
    },
    /// `[x, gates]`. `x * sigmoid(gates)`, where each gate covers an equal run of values.
    Gate,
    /// `[x, gates]`. Likewise, `x * ln(1 + exp(gates))`.
    SoftplusGate,
    /// `[q, k, v]`. Norms and rotates each head of `q` and `k`, caches `k` and `v`, and attends.
    ///
    /// With `[q]` alone, which may have only the wanted rows, it attends to a cache that an earlier node has filled.
    Attention {
        /// Heads, scale and window.
        shape: Attention,
        /// The rotation.
        rope: RopeId,
        /// The norms of each query head and each key head.
        head_norms: [Option<Norm>; 2],
        /// For each query head, a score that joins the softmax as it is, and has no value.
        sinks: Option<TensorId>,
    },
    /// `[q, rotary q, latent, rotary k]`. Rotates the rotary parts, caches the latent and its rotary key, and attends.
    ///
    /// Each head of `q` and of the output is as wide as the latent: an [`Op::HeadLinear`] stands on either side.
    LatentAttention {
        /// Heads, sizes and scale.
        shape: Latent,
        /// The rotation, as wide as a rotary part.
        rope: RopeId,
    },
    /// `[values]`, or `[values, gates]`. A row that ends a group gets the group's vector, and the others get zeros.
    Compress {
        /// The groups, and how their rows are weighted.
        shape: Compression,
        /// Added to the gates: a row of them for each place in a group.
        position_bias: Option<TensorId>,
    },
    /// `[q, k]`, or `[q, k, weights]`. Caches `k` at the rows that end a group. Gives each row's choice of groups.
    Index(Indexer),
    /// The inputs of [`Sparse::input_widths`]. Caches the keys and values, and the compressed vector of each row that
    /// ends a group, and attends. A chosen group that is not finished stands for the last that is.
    SparseAttention {
        /// Heads, sizes, and what a row sees.
        shape: Sparse,
        /// As in [`Op::Attention`].
        sinks: Option<TensorId>,
    },
    /// `[q, k, v, decay, beta, gate]`. Takes each sequence's state through its rows, as [`Delta`] says.
    ///
    /// For Mamba-2, `decay` and `beta` are one value.
    DeltaAttention {
        /// Heads, sizes and variant.
        shape: Delta,
        /// Its vectors.
        weights: DeltaWeights,
    },
    /// `[x]`, through a dense feed-forward block.
    Ffn(GatedFfn),
    /// `[x]`. Each row's [`offload_kernels::ExpertChoice`]s, two words each.
    ///
    /// With `[x, named]`, each row takes the experts whose numbers `named` holds, and the scores only weight them.
    ///
    /// A routing with identities has a second output, their result: `x` times the sum of their weights.
    Route {
        /// A row per expert.
        router: TensorId,
        /// Multiplies the router's product.
        logit_scale: f32,
        /// Added to the logits.
        bias: Option<TensorId>,
        /// Added to the scores to rank them. It plays no part in the weights.
        selection_bias: Option<TensorId>,
        /// For each stored expert, a last factor of its weight.
        expert_scales: Option<TensorId>,
        /// How experts are chosen.
        routing: Routing,
    },
    /// `[x, choices]`. The weighted sum of the chosen experts, less those that run elsewhere.
    Experts(GatedFfn),
    /// `[choices]`. Two outputs: the choices that this device takes, and those that it leaves.
    ///
    /// Only the planner adds this, in front of experts that a GPU caches or streams. The host claims for the NPU.
    /// Each output has [`offload_kernels::ExpertChoice::ELSEWHERE`] in the places of the other.
    Claim(GatedFfn),
    /// `[choices]`. An output for each shard: the choices that its rank takes, numbered among the experts that it
    /// holds.
    ///
    /// Only the planner adds this. Each output has [`offload_kernels::ExpertChoice::ELSEWHERE`] in the places of the others.
    ShardChoices {
        /// How many experts there are.
        experts: usize,
        /// The shards, in the order of their experts.
        shards: Vec<ExpertShard>,
    },
    /// `[a, b]`. `a + scale * b`.
    Add {
        /// Multiplies `b`.
        scale: f32,
    },
    /// `[x]`. So many copies of it, side by side: the start of as many residual streams.
    Repeat(usize),
    /// `[streams]` or `[streams, gates]`. The mean of so many streams, with each value times the sigmoid of its gate.
    MeanOfStreams(usize),
    /// `[streams, logits]`. What a block reads of the streams.
    ///
    /// With rounds it has a second output, the `mixing` of an [`Op::AddToStreams`].
    HyperConnection {
        /// Streams and rounds.
        shape: HyperConnection,
        /// Multiplies each section of the logits.
        scales: TensorId,
        /// Added to the logits.
        bias: TensorId,
    },
    /// `[streams, update, mixing]`. Each stream plus `2 * sigmoid(its gate) * update`.
    ///
    /// `mixing` holds the gates. If a matrix follows them, stream `j` first becomes the sum of `matrix[i][j] * stream i`.
    AddToStreams,
    /// `[x]`. The rows that want logits.
    KeepWanted,
    /// `[x]`. Each run of so many rows, side by side in one. The last row of each run must be the one that is wanted.
    JoinRows(usize),
}

impl Op {
    /// The tensors that the operation reads.
    pub fn tensors(&self) -> Vec<TensorId> {
        match self {
            Op::Embed { table: tensor, .. } | Op::HeadLinear { weight: tensor, .. } | Op::Scale(tensor) => {
                vec![*tensor]
            }
            Op::Route { router, bias, selection_bias, expert_scales, .. } => {
                [Some(*router), *bias, *selection_bias, *expert_scales].into_iter().flatten().collect()
            }
            Op::NgramEmbed { table, scale, .. } => [*table].into_iter().chain(*scale).collect(),
            Op::NgramGate { norms, .. } => norms.to_vec(),
            Op::DilatedConvolution { weights, .. } => vec![*weights],
            Op::Norm(norm) => vec![norm.weight],
            Op::HyperConnection { scales, bias, .. } => vec![*scales, *bias],
            Op::Standardize { mean, scales, .. } => vec![*mean, *scales],
            Op::LayerNorm { norm, bias } => vec![norm.weight, *bias],
            Op::HeadNorm { weight, .. } => Vec::from_iter(*weight),
            Op::Compress { position_bias: vector, .. } | Op::SparseAttention { sinks: vector, .. } => {
                Vec::from_iter(*vector)
            }
            Op::Linear { projections, .. } => {
                projections.iter().flat_map(|each| [Some(each.weight), each.bias]).flatten().collect()
            }
            Op::Attention { head_norms, sinks, .. } => {
                head_norms.iter().flatten().map(|norm| norm.weight).chain(*sinks).collect()
            }
            Op::DeltaAttention { weights, .. } => {
                let common = [weights.convolutions, [weights.rates, weights.decay_bias, weights.norm.weight]];
                let mamba = weights.mamba.into_iter().flat_map(|mamba| [mamba.biases, mamba.skips]);
                common.into_iter().flatten().chain(mamba).collect()
            }
            Op::Ffn(gated) | Op::Experts(gated) => gated.tensors().chain(gated.biases.into_iter().flatten()).collect(),
            _ => Vec::new(),
        }
    }

    /// The KV caches or recurrent states that it needs.
    pub fn caches(&self) -> Vec<Cache> {
        let format = KvFormat::default();
        match self {
            Op::DilatedConvolution { shape, .. } => vec![Cache::State { bytes: shape.state_bytes() }],
            Op::Attention { shape, .. } => vec![Cache::paged(shape.kv_shape(format), shape.window)],
            Op::LatentAttention { shape, .. } => vec![Cache::paged(shape.kv_shape(format), None)],
            Op::Compress { shape, .. } => {
                vec![Cache::Paged { shape: shape.kv_shape(), has_own_format: true, window: Some(shape.span()) }]
            }
            Op::Index(shape) => vec![Cache::paged(shape.kv_shape(format), None)],
            Op::SparseAttention { shape, .. } => {
                let compressed = shape.compressed_shape(format).map(|shape| Cache::paged(shape, None));
                [Cache::paged(shape.kv_shape(format), shape.visible.window())].into_iter().chain(compressed).collect()
            }
            Op::DeltaAttention { shape, .. } => vec![Cache::State { bytes: shape.state_bytes() }],
            _ => Vec::new(),
        }
    }

    /// The embedding table that it reads, if any. Such a node can leave its table on disk.
    pub fn lookup(&self) -> Option<Lookup> {
        match self {
            &Op::Embed { table, .. } => Some(Lookup { table, reads: 1 }),
            Op::NgramEmbed { table, hash, .. } => Some(Lookup { table: *table, reads: hash.heads.len() }),
            _ => None,
        }
    }

    /// The weights that it multiplies whole, as opposed to vectors and tables. Such a node can be on an NPU or on disk.
    pub fn matrices(&self) -> Vec<TensorId> {
        match self {
            Op::Linear { projections, .. } => projections.iter().map(|each| each.weight).collect(),
            Op::Ffn(gated) | Op::Experts(gated) => gated.tensors().collect(),
            _ => Vec::new(),
        }
    }
}
