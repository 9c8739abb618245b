//! Ling 3.0: Kimi delta attention, with gated latent attention in every few layers, and DeepSeek V3's experts.

use offload_kernels::{Delta, Scoring};
use serde_json::json;

use super::{Result, classic::LLAMA, deepseek};
use crate::family::{
    from_config::Fields,
    from_gguf::Keys,
    names::{CONVOLUTIONS, Layout, plain, way},
    spec::{Block, Experts, FeedForward, LatentHeads, Mixer},
    table::Family,
};

pub const V3: Family = Family {
    names: &["bailing_hybrid", CLASSES[0], CLASSES[1]],
    architecture: Some("bailingmoe3"),
    from_config,
    from_gguf,
    reads: &["n_shared_experts", "partial_rotary_factor"],
    // The published names, then those that transformers can save.
    safetensors_ways: &[
        plain(&["token_embd"], "{root}word_embeddings.weight"),
        plain(&["attn_output"], "{attention}.dense.{kind}"),
        plain(&["attn_gate"], "{attention}.g_proj.weight"),
        plain(&["ssm_conv1d_q"], "{attention}.q_conv1d.weight"),
        plain(&["ssm_conv1d_k"], "{attention}.k_conv1d.weight"),
        plain(&["ssm_conv1d_v"], "{attention}.v_conv1d.weight"),
        plain(&["ssm_alpha"], "{attention}.f_proj.weight"),
        plain(&["ssm_beta"], "{attention}.b_proj.weight"),
        plain(&["ssm_dt"], "{attention}.dt_bias"),
        way(&["ssm_a"], "{attention}.A_log", Layout::Mapped(f32::exp)),
        plain(&["ssm_norm"], "{attention}.o_norm.weight"),
        plain(&["exp_probs_b"], "mlp.gate.expert_bias"),
        plain(CONVOLUTIONS, "{attention}.conv1d.weight"),
        plain(&["ssm_alpha"], "{attention}.forget_gate.f_proj.weight"),
        plain(&["ssm_dt"], "{attention}.forget_gate.dt_bias"),
        way(&["ssm_a"], "{attention}.forget_gate.A_log", Layout::Mapped(f32::exp)),
    ],
    gguf_ways: &[plain(&["ssm_alpha"], "ssm_f_a.weight"), plain(&["attn_gate"], "ssm_g_a.weight")],
    attention_modules: &["attention", "self_attn"],
    default_theta: 6e6,
    ..LLAMA
};

/// Ling 2.5 and 2.6 have the same `model_type`, and another linear attention.
const CLASSES: [&str; 2] = ["BailingMoeV3ForCausalLM", "BailingHybridForCausalLM"];

fn from_config(config: &Fields<'_>, index: usize) -> Result<Block> {
    if let Some(class) = config.class()?.filter(|class| !CLASSES.contains(class)) {
        return Err(config.unsupported(format!("the architecture `{class}`")));
    }
    config.insist("no_kda_lora", json!(true))?;
    config.insist("gated_attention_proj_granularity_type", json!("head_wise"))?;
    config.insist("score_function", json!("sigmoid"))?;
    config.insist("rope_interleave", json!(true))?;
    config.insist("short_conv_kernel_size", json!(Delta::TAPS))?;

    let mixer = if config.is_recurrent(index, "layer_group_size", 6)? {
        let is_bounded = config.get("kda_safe_gate")?.unwrap_or(true);
        let floor = is_bounded.then_some(config.get("kda_lower_bound")?.unwrap_or(-5.0));
        // When it saves a model, transformers puts the rotary size under `head_dim`.
        let dim = config.first_of(&["linear_head_dim", "head_dim"])?.unwrap_or(128);
        delta(config.require("num_attention_heads")?, dim, floor)
    } else {
        Mixer::Latent(LatentHeads { gated: true, ..deepseek::latent(config)? })
    };
    let is_dense = match config.kind_of(index, "mlp_layer_types", ["sparse", "dense"])? {
        Some(is_dense) => is_dense,
        None => index < config.require("first_k_dense_replace")?,
    };
    if is_dense {
        return Ok(Block { mixer, feed_forward: config.dense()? });
    }
    let limit = |key| Ok(config.get::<Vec<Option<f32>>>(key)?.and_then(|limits| *limits.get(index)?));
    let limits = [limit("expert_swiglu_limit_list")?, limit("share_expert_swiglu_limit_list")?];
    Ok(Block { mixer, feed_forward: limited(deepseek::experts(config, Scoring::Sigmoid)?, limits) })
}

fn from_gguf(keys: &Keys<'_>, index: usize) -> Result<Block> {
    keys.insist("ssm.conv_kernel", Delta::TAPS as f32)?;
    let mixer = if keys.has(index, "ssm_a") {
        let is_bounded = keys.get("kda.safe_gate")?.unwrap_or(true);
        let floor = is_bounded.then(|| keys.require("kda.gate_lower_bound")).transpose()?;
        delta(keys.required_size("attention.head_count")?, keys.require("kda.head_dim")?, floor)
    } else {
        Mixer::Latent(LatentHeads { gated: true, ..deepseek::gguf_latent(keys, index)? })
    };
    let feed_forward = match deepseek::gguf_feed_forward(keys, index)? {
        FeedForward::Routed(experts) => {
            limited(experts, [keys.item("swiglu_clamp_exp", index)?, keys.item("swiglu_clamp_shexp", index)?])
        }
        dense => dense,
    };
    Ok(Block { mixer, feed_forward })
}

fn delta(heads: usize, dim: usize, decay_floor: Option<f32>) -> Mixer {
    let (key_heads, key_dim, value_dim) = (heads, dim, dim);
    Mixer::Delta(Delta {
        heads,
        key_heads,
        key_dim,
        value_dim,
        tiled: false,
        channel_decay: true,
        decay_floor,
        silu_gate: false,
    })
}

/// With limits on the routed experts' activations and the shared one's. Zero means none.
fn limited(mut experts: Experts, limits: [Option<f32>; 2]) -> FeedForward {
    for (ffn, limit) in [Some(&mut experts.ffn), experts.shared.as_mut()].into_iter().zip(limits) {
        if let Some((ffn, limit)) = ffn.zip(limit.filter(|&limit| limit != 0.0)) {
            ffn.activation.limit = limit;
        }
    }
    FeedForward::Routed(experts)
}
