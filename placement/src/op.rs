//! The operations that a graph is made of.

use offload_kernels::{Activation, Attention, Delta, KvFormat, KvShape, Latent, Routing};

use crate::{RopeId, TensorId};

/// An RMS norm.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    /// One weight for each value normed together.
    pub weight: TensorId,
    /// Added to the mean square.
    pub eps: f32,
}

/// One matrix product of a [`Op::Linear`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Projection {
    /// The matrix.
    pub weight: TensorId,
    /// Added to the product.
    pub bias: Option<TensorId>,
}

/// `down(activation(gate(x), up(x)))`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gated {
    /// Feeds the activation.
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

impl Gated {
    /// With SiLU and no biases.
    pub fn plain(gate: TensorId, up: TensorId, down: TensorId) -> Gated {
        Gated { gate, up, down, biases: None, activation: Activation::SILU }
    }

    /// The matrices: gate, up and down.
    pub fn tensors(&self) -> [TensorId; 3] {
        [self.gate, self.up, self.down]
    }
}

/// The vectors of an [`Op::DeltaAttention`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeltaWeights {
    /// For the queries, the keys and the values: each channel's [`Delta::TAPS`] taps in turn, the earliest row's first.
    pub convolutions: [TensorId; 3],
    /// Each head's rate of decay, which is positive.
    pub rates: TensorId,
    /// Added to the input `decay`.
    pub decay_bias: TensorId,
    /// Norms each head of the result.
    pub norm: Norm,
}

/// What a node computes. Each has one output unless it says otherwise.
#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    /// No input. Each token's row of `table`, times `scale`.
    Embed {
        /// A row per token.
        table: TensorId,
        /// Multiplies the row.
        scale: f32,
    },
    /// `[x]`, normed.
    Norm(Norm),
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
    /// `[x, gates]`. `x * sigmoid(gates)`, where each gate covers an equal run of values.
    Gate,
    /// `[q, k, v]`. Norms and rotates each head of `q` and `k`, caches `k` and `v`, and attends.
    Attention {
        /// Heads, scale and window.
        shape: Attention,
        /// The rotation.
        rope: RopeId,
        /// The norms of each query head and each key head.
        head_norms: Option<[Norm; 2]>,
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
    /// `[q, k, v, decay, beta, gate]`. Takes each sequence's state through its rows, as [`Delta`] says.
    DeltaAttention {
        /// Heads, sizes and variant.
        shape: Delta,
        /// Its vectors.
        weights: DeltaWeights,
    },
    /// `[x]`, through a dense feed-forward block.
    Ffn(Gated),
    /// `[x]`. Each row's [`offload_kernels::Choice`]s, two words each.
    ///
    /// A routing with identities has a second output, their result: `x` times the sum of their weights.
    Route {
        /// A row per expert.
        router: TensorId,
        /// Added to the logits.
        bias: Option<TensorId>,
        /// Added to the scores to rank them. It plays no part in the weights.
        selection_bias: Option<TensorId>,
        /// How experts are chosen.
        routing: Routing,
    },
    /// `[x, choices]`. The weighted sum of the chosen experts, less those that run elsewhere.
    Experts(Gated),
    /// `[choices]`. Two outputs: the choices that this device takes, and those that it leaves.
    ///
    /// Only the planner adds this, in front of experts that a GPU caches or streams. The host claims for the NPU.
    /// Each output has [`offload_kernels::Choice::ELSEWHERE`] in the places of the other.
    Claim(Gated),
    /// `[a, b]`. `a + scale * b`.
    Add {
        /// Multiplies `b`.
        scale: f32,
    },
    /// `[x]`. The rows that want logits.
    KeepWanted,
}

impl Op {
    /// The tensors that the operation reads.
    pub fn tensors(&self) -> Vec<TensorId> {
        match self {
            Op::Embed { table: tensor, .. } | Op::HeadLinear { weight: tensor, .. } => vec![*tensor],
            Op::Route { router, bias, selection_bias, .. } => {
                [Some(*router), *bias, *selection_bias].into_iter().flatten().collect()
            }
            Op::Norm(norm) => vec![norm.weight],
            Op::Linear { projections, .. } => {
                projections.iter().flat_map(|each| [Some(each.weight), each.bias]).flatten().collect()
            }
            Op::Attention { head_norms, sinks, .. } => {
                head_norms.iter().flatten().map(|norm| norm.weight).chain(*sinks).collect()
            }
            Op::DeltaAttention { weights, .. } => {
                [weights.convolutions, [weights.rates, weights.decay_bias, weights.norm.weight]].concat()
            }
            Op::Ffn(gated) | Op::Experts(gated) => {
                gated.tensors().into_iter().chain(gated.biases.into_iter().flatten()).collect()
            }
            Op::LatentAttention { .. }
            | Op::Split { .. }
            | Op::Gate
            | Op::Claim(_)
            | Op::Add { .. }
            | Op::KeepWanted => Vec::new(),
        }
    }

    /// Whether a row's result depends on earlier rows, through a KV cache or a state.
    pub fn attends(&self) -> bool {
        matches!(self, Op::Attention { .. } | Op::LatentAttention { .. } | Op::DeltaAttention { .. })
    }

    /// The shape of its KV cache, if it has one.
    pub fn kv_shape(&self, format: KvFormat) -> Option<KvShape> {
        match self {
            Op::Attention { shape, .. } => Some(shape.kv_shape(format)),
            Op::LatentAttention { shape, .. } => Some(shape.kv_shape(format)),
            _ => None,
        }
    }

    /// The size of one sequence's recurrent state, which most operations have none of.
    pub fn state_bytes(&self) -> usize {
        if let Op::DeltaAttention { shape, .. } = self { shape.state_bytes() } else { 0 }
    }
}
