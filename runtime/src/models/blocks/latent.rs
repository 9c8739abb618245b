//! Multi-head latent attention (MLA), which caches one low-rank vector per position for all heads.
//!
//! Keys and values are never expanded: queries go into the latent's space, and results out of it.

use offload_kernels::{Latent, PositionScale, Sparse, SparseValues};

use super::*;

/// The epsilon of the norms inside the block, which in most families is not the model's.
const EPS: f32 = 1e-6;

/// A family's variant of latent attention.
#[derive(Clone, Copy, PartialEq)]
pub enum LatentKind {
    Plain,
    /// Its two norms take the model's epsilon.
    WithModelEpsilon,
    /// Each head's output has a gate.
    Gated,
    /// Queries and latents are scaled to make up for their low rank.
    Rescaled,
    /// Queries grow with their position.
    ScaledByPosition(PositionScale),
}

/// A half-built block of latent attention: the queries and the latent, before the attention itself.
pub struct LatentBlock<'a> {
    layer: Builder<'a>,
    /// Its `rotary` is zero without RoPE.
    shape: Latent,
    /// The values of a query head that RoPE leaves alone, and those of a head's result.
    head_dims: [usize; 2],
    /// Multiplies what goes into the latent's space, and what comes out.
    rescale: f32,
    /// The normed input of the queries' second matrix, if they have two. An indexer reads it too.
    pub query_latent: Option<ValueId>,
    queries: ValueId,
    latent: ValueId,
    /// The parts of the queries and of the key that RoPE rotates.
    rotary: Option<[ValueId; 2]>,
    gates: Option<ValueId>,
}

impl<'a> Builder<'a> {
    /// A whole block of latent attention over all positions.
    pub fn latent_attention(&self, kind: LatentKind, rotation: &Rotation, x: ValueId) -> Result<ValueId> {
        let block = self.latent_block(kind, Some(rotation), x)?;
        let [q_rotary, k_rotary] = block.rotary.expect("a block with a rotation has such parts");
        let op = Op::LatentAttention { shape: block.shape, rope: self.rope(rotation, block.shape.rotary)? };
        block.output(self.node(op, &[block.absorbed_queries()?, q_rotary, block.latent, k_rotary]))
    }

    /// Projects `x` into queries and a latent.
    pub fn latent_block(&self, kind: LatentKind, rotation: Option<&Rotation>, x: ValueId) -> Result<LatentBlock<'a>> {
        let settings = self.settings;
        let heads = self.size("num_attention_heads")?;
        let query_rank = settings.nonzero("q_lora_rank")?;
        let rank = settings.require("kv_lora_rank")?;
        let rotary = if rotation.is_some() {
            let rotary = settings.require("qk_rope_head_dim")?;
            even_within("qk_rope_head_dim", rotary, Latent::MAX_ROTARY)?;
            rotary
        } else {
            settings.allow_only("qk_rope_head_dim", 0)?;
            0
        };
        let unrotated = if settings.is_gguf() {
            settings.require::<usize>("qk_head_dim")?.saturating_sub(rotary)
        } else {
            settings.require("qk_nope_head_dim")?
        };
        let value_dim = settings.require("v_head_dim")?;
        within("head count", heads, MAX_HEADS)?;
        within("q_lora_rank", query_rank.unwrap_or(1), MAX_WIDTH)?;
        within("kv_lora_rank", rank, Latent::MAX_RANK)?;
        within("qk_nope_head_dim", unrotated, Attention::MAX_HEAD_DIM)?;
        within("v_head_dim", value_dim, Attention::MAX_HEAD_DIM)?;
        let score_factor = rotation.map_or(Ok(1.0), Rotation::score_factor)?;
        finite("YaRN's `mscale_all_dim`", &[score_factor as f32])?;

        let biases = settings.flag("attention_bias")?;
        let query_width = heads * (unrotated + rotary);
        let inner = Builder { eps: if kind == LatentKind::WithModelEpsilon { self.eps } else { EPS }, ..self.clone() };
        let query = match query_rank {
            Some(query_rank) => self.projection(("attn_q_a", query_rank), &[], biases, x)?,
            None => self.projection(("attn_q", query_width), &[], false, x)?,
        };
        let mut projections = vec![query, self.projection(("attn_kv_a_mqa", rank + rotary), &[], biases, x)?];
        let (mut queries, mut latent, gates) = if kind == LatentKind::Gated {
            projections.push(self.projection(("attn_gate", heads), &[], false, x)?);
            let [q, kv, gates] = self.push(Op::Linear { projections, scale: 1.0 }, &[x]);
            (q, kv, Some(gates))
        } else {
            let [q, kv] = self.push(Op::Linear { projections, scale: 1.0 }, &[x]);
            (q, kv, None)
        };
        let query_latent = query_rank.map(|_| inner.norm("attn_q_a_norm", queries)).transpose()?;
        if let Some(query_latent) = query_latent {
            queries = self.linear("attn_q_b", Role::Attention, query_width, query_latent)?;
        }
        if let LatentKind::ScaledByPosition(scale) = kind {
            queries = self.node(Op::ScaleByPosition(scale), &[queries]);
        }
        let mut rotary_parts = None;
        if rotary > 0 {
            let [q, q_rotary] = self.push(Op::Split { parts: heads, first: unrotated }, &[queries]);
            let [kv, k_rotary] = self.push(Op::Split { parts: 1, first: rank }, &[latent]);
            (queries, latent, rotary_parts) = (q, kv, Some([q_rotary, k_rotary]));
        }

        let rescale =
            |rank: usize| if kind == LatentKind::Rescaled { (self.width as f64 / rank as f64).sqrt() } else { 1.0 };
        let scale = query_rank.map_or(1.0, rescale) * score_factor / ((unrotated + rotary) as f64).sqrt();
        Ok(LatentBlock {
            layer: self.clone(),
            shape: Latent { heads, rank, rotary, scale: scale as f32 },
            head_dims: [unrotated, value_dim],
            rescale: rescale(rank) as f32,
            query_latent,
            queries,
            latent: inner.norm("attn_kv_a_norm", latent)?,
            rotary: rotary_parts,
            gates,
        })
    }
}

impl LatentBlock<'_> {
    /// The rest of the block, over the positions that an indexer has chosen.
    pub fn attend_to(&self, selection: IndexerSelection, rotation: Option<&Rotation>) -> Result<ValueId> {
        let layer = &self.layer;
        let Latent { heads, rank, rotary, scale } = self.shape;
        let mut queries = self.absorbed_queries()?;
        let mut keys = self.latent;
        if let Some((rotation, [q_rotary, k_rotary])) = rotation.zip(self.rotary) {
            let rotated = |x| layer.rotate(rotation.rope(rotary)?, [rotary, 0], x);
            queries = layer.node(Op::Join { parts: heads }, &[queries, rotated(q_rotary)?]);
            keys = layer.node(Op::Join { parts: 1 }, &[keys, rotated(k_rotary)?]);
        }
        let values = SparseValues::Latent(rank);
        let visible = selection.positions();
        let shape = Sparse { heads, kv_heads: 1, key_dim: rank + rotary, values, scale, visible };
        self.output(layer.attend_sparsely(shape, false, &[queries, keys, selection.groups])?)
    }

    /// The queries, in the latent's space.
    fn absorbed_queries(&self) -> Result<ValueId> {
        self.each_head("attn_k_b", [self.shape.rank, self.head_dims[0]], self.queries)
    }

    fn output(&self, attended: ValueId) -> Result<ValueId> {
        let values = self.each_head("attn_v_b", [self.head_dims[1], self.shape.rank], attended)?;
        let gated = self.gates.map_or(values, |gates| self.layer.node(Op::Gate, &[values, gates]));
        self.layer.attention_output(self.layer.settings.flag("attention_bias")?, gated)
    }

    fn each_head(&self, stem: &'static str, shape: [usize; 2], x: ValueId) -> Result<ValueId> {
        let siblings = &[("attn_k_b", self.head_dims[0]), ("attn_v_b", self.head_dims[1])];
        let stack =
            TensorRequest { matrices: self.shape.heads, siblings, ..self.layer.matrix(stem, Role::Attention, shape) };
        Ok(self.layer.node(Op::HeadLinear { weight: self.layer.bind(stack)?, scale: self.rescale }, &[x]))
    }
}
