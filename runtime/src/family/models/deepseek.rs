//! DeepSeek V2 and V3, and Kimi K2, which is V3 in other sizes: latent attention, grouped routing, shared experts.

use offload_kernels::{ExpertGroups, Pairing, Routing, Scoring};
use serde_json::json;

use super::{Result, classic::LLAMA};
use crate::family::{
    from_config::Fields,
    from_gguf::{Keys, SCORE_STRENGTH},
    spec::{Block, Experts, FeedForward, Ffn, LatentHeads, Mixer},
    table::Family,
};

pub const V2: Family = Family {
    names: &["deepseek_v2"],
    architecture: Some("deepseek2"),
    from_config: |config, index| from_config(config, index, Scoring::Softmax),
    from_gguf: |keys, index| {
        Ok(Block { mixer: Mixer::Latent(gguf_latent(keys, index)?), feed_forward: gguf_feed_forward(keys, index)? })
    },
    reads: &["n_shared_experts", SCORE_STRENGTH],
    ..LLAMA
};
pub const V3: Family = Family {
    names: &["deepseek_v3", "kimi_k2", "kimi_k25"],
    gguf_mark: Some(SELECTION_BIAS),
    from_config: |config, index| from_config(config, index, Scoring::Sigmoid),
    ..V2
};

const SELECTION_BIAS: &str = "exp_probs_b.bias";

fn from_config(config: &Fields<'_>, index: usize, scoring: Scoring) -> Result<Block> {
    config.insist("moe_layer_freq", json!(1))?;
    let mut latent = latent(config)?;
    if scoring == Scoring::Sigmoid && config.get("rope_interleave")? == Some(false) {
        latent.pairing = Pairing::Halves;
    }
    let dense_layers = config.get("first_k_dense_replace")?.unwrap_or(if scoring == Scoring::Sigmoid { 3 } else { 0 });
    let feed_forward =
        if index < dense_layers { config.dense()? } else { FeedForward::Routed(experts(config, scoring)?) };
    Ok(Block { mixer: Mixer::Latent(latent), feed_forward })
}

pub(super) fn latent(config: &Fields<'_>) -> Result<LatentHeads> {
    Ok(LatentHeads {
        heads: config.require("num_attention_heads")?,
        query_rank: config.get("q_lora_rank")?,
        rank: config.require("kv_lora_rank")?,
        unrotated: config.require("qk_nope_head_dim")?,
        rotary: config.require("qk_rope_head_dim")?,
        value_dim: config.require("v_head_dim")?,
        pairing: Pairing::Neighbours,
        biases: config.get("attention_bias")?.unwrap_or(false),
        gated: false,
        rescaled: false,
    })
}

/// V2 scores experts with a softmax, and V3 with the sigmoid.
pub(super) fn experts(config: &Fields<'_>, scoring: Scoring) -> Result<Experts> {
    let is_v3 = scoring == Scoring::Sigmoid;
    config.insist("scoring_func", json!(if is_v3 { "sigmoid" } else { "softmax" }))?;
    let is_grouped = match (is_v3, config.get::<String>("topk_method")?.as_deref()) {
        (true, None | Some("noaux_tc")) | (false, Some("group_limited_greedy")) => true,
        (false, None | Some("greedy")) => false,
        (_, Some(other)) => return Err(config.unsupported(format!("the `topk_method` `{other}`"))),
    };
    if !is_v3 {
        // DeepSeek's own code and transformers disagree on what it does.
        config.insist("norm_topk_prob", json!(false))?;
    }
    let count = if is_grouped { config.one_of(&["n_group", "num_expert_group"])? } else { 1 };
    let routing = Routing {
        scoring,
        groups: groups(count, || config.require("topk_group"), scoring)?,
        scale: config.get("routed_scaling_factor")?.unwrap_or(if is_v3 { 2.5 } else { 1.0 }),
        ..config.routing(config.first_of(&["norm_topk_prob", "moe_renormalize"])?.unwrap_or(is_v3))?
    };
    let width: usize = config.require("moe_intermediate_size")?;
    let shared: usize =
        config.first_of(&["n_shared_experts", "num_shared_experts"])?.unwrap_or(if is_v3 { 1 } else { 2 });
    let shared = (shared > 0).then(|| Ffn::silu(width.saturating_mul(shared)));
    Ok(Experts { selection_bias: is_v3, shared, ..Experts::new(width, routing) })
}

/// V2 ranks a group by its best expert, and V3 by its best two.
fn groups(count: usize, used: impl FnOnce() -> Result<usize>, scoring: Scoring) -> Result<Option<ExpertGroups>> {
    let ranked_by = if scoring == Scoring::Sigmoid { 2 } else { 1 };
    (count > 1).then(|| Ok(ExpertGroups { count, used: used()?, ranked_by })).transpose()
}

pub(super) fn gguf_latent(keys: &Keys<'_>, index: usize) -> Result<LatentHeads> {
    // Files with a whole `kv_b` state a head's sizes under the usual keys.
    let size = |key: &str| keys.get::<usize>(&format!("{key}_mla"))?.map_or_else(|| keys.require(key), Ok);
    let rotary = keys.require("rope.dimension_count")?;
    Ok(LatentHeads {
        heads: keys.required_size("attention.head_count")?,
        query_rank: keys.get("attention.q_lora_rank")?.filter(|&rank| rank > 0),
        rank: keys.require("attention.kv_lora_rank")?,
        unrotated: size("attention.key_length")?.saturating_sub(rotary),
        rotary,
        value_dim: size("attention.value_length")?,
        pairing: Pairing::Neighbours,
        biases: keys.has(index, "attn_output.bias"),
        gated: false,
        rescaled: false,
    })
}

pub(super) fn gguf_feed_forward(keys: &Keys<'_>, index: usize) -> Result<FeedForward> {
    if index < keys.get("leading_dense_block_count")?.unwrap_or(0) {
        return keys.dense();
    }
    let selection_bias = keys.has(index, SELECTION_BIAS);
    let scoring = match keys.get::<u32>("expert_gating_func")? {
        Some(1) => Scoring::Softmax,
        Some(2) => Scoring::Sigmoid,
        None | Some(0) if selection_bias => Scoring::Sigmoid,
        None | Some(0) => Scoring::Softmax,
        Some(other) => return Err(keys.unsupported(format!("the `expert_gating_func` {other}"))),
    };
    let experts = keys.experts(keys.get("expert_weights_norm")?.unwrap_or(false))?;
    let count = keys.get("expert_group_count")?.unwrap_or(1);
    let routing = Routing {
        scoring,
        groups: groups(count, || keys.require("expert_group_used_count"), scoring)?,
        scale: keys.nonzero("expert_weights_scale")?.unwrap_or(1.0),
        ..experts.routing
    };
    Ok(FeedForward::Routed(Experts { routing, selection_bias, shared: keys.shared_expert(index), ..experts }))
}
