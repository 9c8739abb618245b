//! A decoder's shape and constants, the same whichever container they came from.

use offload_kernels::{Attention, Pairing, Routing};

use super::{rope::Rotation, table::Family};
use crate::checkpoint::Problem;

// Far above any published model, and low enough that no product of sizes overflows.
const MAX_LAYERS: usize = 1 << 10;
const MAX_HEADS: usize = 1 << 10;
const MAX_EXPERTS: usize = 1 << 12;
const MAX_WIDTH: usize = 1 << 18;
const MAX_VOCABULARY: usize = 1 << 22;

#[derive(Clone, Copy, Debug)]
pub(super) struct Layer {
    pub window: Option<usize>,
    /// The inner width of its feed-forward block, or of each expert.
    pub ffn_width: usize,
    pub routing: Option<Routing>,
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
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub eps: f32,
    pub rotation: Rotation,
    pub pairing: Pairing,
    pub layers: Vec<Layer>,
    /// Stored layers after the last, which predict further tokens and are not run.
    pub draft_layers: usize,
    pub input_biases: bool,
    pub output_bias: bool,
    /// Whether the embedding may stand in for an output head that is not stored.
    pub tied: bool,
    pub multipliers: Multipliers,
}

fn within(what: &str, value: usize, most: usize) -> Result<(), Problem> {
    match value {
        0 => Err(Problem::Invalid(format!("the {what} is 0"))),
        _ if value > most => Err(Problem::Unsupported(format!("a {what} of {value} (the most is {most})"))),
        _ => Ok(()),
    }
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
        within("head count", self.heads, MAX_HEADS)?;
        within("KV head count", self.kv_heads, self.heads)?;
        within("head_dim", self.head_dim, Attention::MAX_HEAD_DIM)?;
        if !self.head_dim.is_multiple_of(2) {
            return Err(Problem::Unsupported(format!("an odd head_dim ({})", self.head_dim)));
        }
        if !self.heads.is_multiple_of(self.kv_heads) {
            return Err(Problem::Invalid(format!("{} heads cannot share {} KV heads", self.heads, self.kv_heads)));
        }
        for layer in &self.layers {
            within("feed-forward size", layer.ffn_width, MAX_WIDTH)?;
            within("sliding window", layer.window.unwrap_or(1), usize::MAX)?;
            if let Some(routing) = layer.routing {
                within("number of experts", routing.experts, MAX_EXPERTS)?;
                within("number of experts per token", routing.used, routing.experts)?;
            }
        }
        let Multipliers { embedding, scores, residual, logits } = self.multipliers;
        let constants = [self.eps.sqrt(), embedding, scores.unwrap_or(1.0), residual, logits];
        if !constants.iter().all(|constant| constant.is_finite()) {
            return Err(Problem::Invalid("the norm's epsilon or one of the multipliers is out of range".into()));
        }
        Ok(())
    }

    pub fn attention(&self, layer: &Layer) -> Attention {
        let Spec { heads, kv_heads, head_dim, .. } = *self;
        let scale = self.multipliers.scores.unwrap_or((head_dim as f64).powf(-0.5) as f32);
        Attention { heads, kv_heads, head_dim, scale, window: layer.window }
    }
}
