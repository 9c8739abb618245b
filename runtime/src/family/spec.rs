//! A decoder's shape and constants, the same whichever container they came from.

use offload_kernels::{Activation, Attention, Delta, ExpertGroups, Latent, Pairing, Routing};

use super::{rope::Rotation, table::Family};
use crate::checkpoint::{
    Problem,
    limits::{MAX_EXPERTS, MAX_HEADS, MAX_LAYERS, MAX_VOCABULARY, MAX_WIDTH, at_most},
};

/// Attention over cached keys and values.
#[derive(Clone, Copy, Debug)]
pub(super) struct Heads {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// How many of a head's first values RoPE turns.
    pub rotary: usize,
    pub pairing: Pairing,
    pub window: Option<usize>,
    pub input_biases: bool,
    pub output_bias: bool,
    /// Whether each query and key head is normed.
    pub head_norms: bool,
    /// Whether each query head is followed by gates for that head's output.
    pub gated: bool,
    pub sinks: bool,
}

impl Heads {
    pub fn new(heads: usize, kv_heads: usize, head_dim: usize) -> Heads {
        let [input_biases, output_bias, head_norms, gated, sinks] = [false; 5];
        let (rotary, pairing, window) = (head_dim, Pairing::Halves, None);
        Heads {
            heads,
            kv_heads,
            head_dim,
            rotary,
            pairing,
            window,
            input_biases,
            output_bias,
            head_norms,
            gated,
            sinks,
        }
    }
}

/// Attention over a cached latent, from which each head's keys and values are derived.
#[derive(Clone, Copy, Debug)]
pub(super) struct LatentHeads {
    pub heads: usize,
    /// The width that queries pass through, if they do.
    pub query_rank: Option<usize>,
    pub rank: usize,
    /// The values of a query head that RoPE leaves alone.
    pub unrotated: usize,
    pub rotary: usize,
    pub value_dim: usize,
    pub pairing: Pairing,
    pub biases: bool,
    /// Whether each head's output has a gate.
    pub gated: bool,
    /// Whether queries and latents are scaled to make up for their low rank.
    pub rescaled: bool,
}

/// The half of a block that mixes positions.
#[derive(Clone, Copy, Debug)]
pub(super) enum Mixer {
    Heads(Heads),
    Latent(LatentHeads),
    Delta(Delta),
}

/// A gated feed-forward network, or each of a set of experts.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ffn {
    pub width: usize,
    pub activation: Activation,
}

impl Ffn {
    pub fn silu(width: usize) -> Ffn {
        Ffn { width, activation: Activation::SILU }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Experts {
    pub ffn: Ffn,
    pub routing: Routing,
    /// Whether the router and the experts have biases.
    pub biases: bool,
    /// Whether there is a bias that only affects which experts are chosen.
    pub selection_bias: bool,
    /// The expert that every row passes through.
    pub shared: Option<Ffn>,
    pub shared_gate: bool,
}

impl Experts {
    pub fn new(width: usize, routing: Routing) -> Experts {
        Experts {
            ffn: Ffn::silu(width),
            routing,
            biases: false,
            selection_bias: false,
            shared: None,
            shared_gate: false,
        }
    }
}

/// The half of a block that treats each position alone.
#[derive(Clone, Copy, Debug)]
pub(super) enum FeedForward {
    Dense(Ffn),
    Routed(Experts),
    /// Dense, beside experts whose sum is added only after the next block.
    Shortcut(Ffn, Experts),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Block {
    pub mixer: Mixer,
    pub feed_forward: FeedForward,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Multipliers {
    pub embedding: f32,
    /// Of attention scores, if not one over the root of the head's size.
    pub scores: Option<f32>,
    pub residual: f32,
    pub logits: f32,
}

impl Multipliers {
    pub const NONE: Multipliers = Multipliers { embedding: 1.0, scores: None, residual: 1.0, logits: 1.0 };
}

#[derive(Debug)]
pub(super) struct Spec {
    pub family: &'static Family,
    pub vocabulary: usize,
    pub width: usize,
    pub context: usize,
    pub eps: f32,
    pub rotation: Rotation,
    pub blocks: Vec<Block>,
    /// Stored layers after the last, which predict further tokens and are not run.
    pub draft_layers: usize,
    /// Whether the embedding may stand in for an output head that is not stored.
    pub tied: bool,
    pub multipliers: Multipliers,
}

fn within(what: &str, value: usize, most: usize) -> Result<(), Problem> {
    if value == 0 { Err(Problem::Invalid(format!("the {what} is 0"))) } else { at_most(what, value, most) }
}

fn even_within(what: &str, value: usize, most: usize) -> Result<(), Problem> {
    within(what, value, most)?;
    if value.is_multiple_of(2) { Ok(()) } else { Err(Problem::Unsupported(format!("an odd {what} ({value})"))) }
}

fn shared_evenly(heads: usize, kind: &str, shared: usize) -> Result<(), Problem> {
    within("head count", heads, MAX_HEADS)?;
    within(&format!("{kind} head count"), shared, heads)?;
    let uneven = || Problem::Invalid(format!("{heads} heads cannot share {shared} {kind} heads"));
    heads.is_multiple_of(shared).then_some(()).ok_or_else(uneven)
}

fn finite(what: &str, values: &[f32]) -> Result<(), Problem> {
    let wrong = || Problem::Invalid(format!("{what} is out of range"));
    values.iter().all(|value| value.is_finite()).then_some(()).ok_or_else(wrong)
}

/// Checks a number of layers, which readers must do before they list them.
pub(super) fn check_layers(count: usize) -> Result<(), Problem> {
    within("layer count", count, MAX_LAYERS)
}

impl Spec {
    /// Refuses whatever the graph or the kernels could not take.
    pub fn check(&self) -> Result<(), Problem> {
        within("vocabulary size", self.vocabulary, MAX_VOCABULARY)?;
        within("hidden size", self.width, MAX_WIDTH)?;
        within("context length", self.context, usize::MAX)?;
        for block in &self.blocks {
            block.mixer.check()?;
            match &block.feed_forward {
                FeedForward::Dense(ffn) => ffn.check()?,
                FeedForward::Routed(experts) => experts.check()?,
                FeedForward::Shortcut(ffn, experts) => ffn.check().and(experts.check())?,
            }
        }
        let Multipliers { embedding, scores, residual, logits } = self.multipliers;
        let constants = [self.eps.sqrt(), embedding, scores.unwrap_or(1.0), residual, logits];
        finite("the norm's epsilon or one of the multipliers", &constants)?;
        finite("YaRN's `mscale_all_dim`", &[self.rotation.score_factor() as f32])
    }
}

impl Mixer {
    fn check(&self) -> Result<(), Problem> {
        match *self {
            Mixer::Heads(Heads { heads, kv_heads, head_dim, rotary, window, .. }) => {
                shared_evenly(heads, "KV", kv_heads)?;
                even_within("head_dim", head_dim, Attention::MAX_HEAD_DIM)?;
                even_within("rotary size", rotary, head_dim)?;
                within("sliding window", window.unwrap_or(1), usize::MAX)
            }
            Mixer::Latent(LatentHeads { heads, query_rank, rank, unrotated, rotary, value_dim, .. }) => {
                within("head count", heads, MAX_HEADS)?;
                within("q_lora_rank", query_rank.unwrap_or(1), MAX_WIDTH)?;
                within("kv_lora_rank", rank, Latent::MAX_RANK)?;
                within("qk_nope_head_dim", unrotated, Attention::MAX_HEAD_DIM)?;
                within("v_head_dim", value_dim, Attention::MAX_HEAD_DIM)?;
                even_within("qk_rope_head_dim", rotary, Latent::MAX_ROTARY)
            }
            Mixer::Delta(delta @ Delta { heads, key_heads, key_dim, value_dim, decay_floor, .. }) => {
                shared_evenly(heads, "key", key_heads)?;
                finite("the lower bound of decays", &[(-decay_floor.unwrap_or(-1.0)).ln()])?;
                let odd = || {
                    Problem::Unsupported(format!("delta attention with keys of {key_dim} and values of {value_dim}"))
                };
                delta.is_valid().then_some(()).ok_or_else(odd)
            }
        }
    }
}

impl Ffn {
    fn check(&self) -> Result<(), Problem> {
        within("feed-forward size", self.width, MAX_WIDTH)?;
        finite("SwiGLU's limit or alpha", &[self.activation.sharpness, self.activation.limit.ln()])
    }
}

impl Experts {
    fn check(&self) -> Result<(), Problem> {
        let Routing { experts, used, groups, scale, .. } = self.routing;
        [Some(self.ffn), self.shared].iter().flatten().try_for_each(Ffn::check)?;
        within("number of experts", experts, MAX_EXPERTS)?;
        within("number of experts with weights", self.routing.stored_experts(), experts)?;
        within("number of experts per token", used, experts)?;
        finite("the scale of the experts' weights", &[scale])?;
        match groups {
            Some(ExpertGroups { count, used: kept, .. }) if !self.routing.is_valid() => {
                Err(Problem::Unsupported(format!("choosing {used} of {experts} experts from {kept} of {count} groups")))
            }
            _ => Ok(()),
        }
    }
}
