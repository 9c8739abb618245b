//! Qwen3.5 and 3.6: gated DeltaNet, with gated attention in every few layers.

use offload_kernels::Delta;
use serde_json::json;

use super::{Result, classic::LLAMA};
use crate::family::{
    from_config::Fields,
    from_gguf::Keys,
    names::{CONVOLUTIONS, Layout, QKV, plain, way},
    spec::{Block, Experts, FeedForward, Ffn, Heads, Mixer},
    table::Family,
};

/// All norms but DeltaNet's are stored less one.
const PLUS_ONE: Layout = Layout::Mapped(|weight| weight + 1.0);

pub const DENSE: Family = Family {
    names: &["qwen3_5", "qwen3_5_text"],
    architecture: Some("qwen35"),
    from_config: |config, index| Ok(Block { mixer: mixer(config, index)?, feed_forward: config.dense()? }),
    from_gguf: |keys, index| Ok(Block { mixer: gguf_mixer(keys, index)?, feed_forward: keys.dense()? }),
    // For text, the sections of multimodal RoPE all have the same position.
    reads: &["mrope_section", "partial_rotary_factor", "shared_expert_intermediate_size"],
    safetensors_ways: &[
        way(&["output_norm"], "{root}norm.weight", PLUS_ONE),
        way(&["attn_norm"], "input_layernorm.weight", PLUS_ONE),
        way(&["ffn_norm"], "post_attention_layernorm.weight", PLUS_ONE),
        way(&["attn_q_norm"], "self_attn.q_norm.weight", PLUS_ONE),
        way(&["attn_k_norm"], "self_attn.k_norm.weight", PLUS_ONE),
        plain(QKV, "linear_attn.in_proj_qkv.weight"),
        plain(&["attn_gate"], "linear_attn.in_proj_z.weight"),
        plain(&["ssm_alpha"], "linear_attn.in_proj_a.weight"),
        plain(&["ssm_beta"], "linear_attn.in_proj_b.weight"),
        plain(CONVOLUTIONS, "linear_attn.conv1d.weight"),
        plain(&["ssm_dt"], "linear_attn.dt_bias"),
        way(&["ssm_a"], "linear_attn.A_log", Layout::Mapped(f32::exp)),
        plain(&["ssm_norm"], "linear_attn.norm.weight"),
        plain(&["attn_output"], "linear_attn.out_proj.weight"),
        plain(&["ffn_gate_inp_shexp"], "mlp.shared_expert_gate.weight"),
        plain(&["ffn_gate_shexp"], "mlp.shared_expert.gate_proj.weight"),
        plain(&["ffn_up_shexp"], "mlp.shared_expert.up_proj.weight"),
        plain(&["ffn_down_shexp"], "mlp.shared_expert.down_proj.weight"),
    ],
    gguf_ways: &[
        plain(&["attn_q", "attn_k", "attn_v", "attn_gate"], "attn_qkv_gate.weight"),
        plain(&["ssm_beta", "ssm_alpha"], "ssm_beta_alpha.weight"),
        plain(CONVOLUTIONS, "ssm_conv1d.weight"),
        way(&["ssm_a"], "ssm_a", Layout::Mapped(|negated| -negated)),
        plain(&["attn_output"], "ssm_out.weight"),
    ],
    ..LLAMA
};
pub const ROUTED: Family = Family {
    names: &["qwen3_5_moe", "qwen3_5_moe_text"],
    architecture: Some("qwen35moe"),
    from_config: |config, index| {
        let experts = Experts::new(config.require("moe_intermediate_size")?, config.routing(true)?);
        let shared = Ffn::silu(config.require("shared_expert_intermediate_size")?);
        Ok(routed(mixer(config, index)?, experts, Some(shared)))
    },
    from_gguf: |keys, index| Ok(routed(gguf_mixer(keys, index)?, keys.experts(true)?, keys.shared_expert(index))),
    ..DENSE
};

fn routed(mixer: Mixer, experts: Experts, shared: Option<Ffn>) -> Block {
    Block { mixer, feed_forward: FeedForward::Routed(Experts { shared, shared_gate: true, ..experts }) }
}

fn mixer(config: &Fields<'_>, index: usize) -> Result<Mixer> {
    config.insist("attn_output_gate", json!(true))?;
    config.insist("linear_conv_kernel_dim", json!(Delta::TAPS))?;
    if config.is_recurrent(index, "full_attention_interval", 4)? {
        let heads = [config.require("linear_num_key_heads")?, config.require("linear_num_value_heads")?];
        let dims = [config.require("linear_key_head_dim")?, config.require("linear_value_head_dim")?];
        return Ok(delta(heads, dims, false));
    }
    let heads = config.heads(Some(256))?;
    let rotary = heads.head_dim as f64 * config.rope_setting("partial_rotary_factor")?.unwrap_or(0.25);
    Ok(attention(Heads { rotary: rotary as usize, ..heads }))
}

fn gguf_mixer(keys: &Keys<'_>, index: usize) -> Result<Mixer> {
    keys.insist("ssm.conv_kernel", Delta::TAPS as f32)?;
    if !keys.has(index, "ssm_a") {
        return Ok(attention(keys.partly_rotated_heads(index)?));
    }
    let heads: [usize; 2] = [keys.require("ssm.group_count")?, keys.require("ssm.time_step_rank")?];
    let value_dim = keys.require::<usize>("ssm.inner_size")? / heads[1].max(1);
    // The converter reorders the value heads.
    Ok(delta(heads, [keys.require("ssm.state_size")?, value_dim], true))
}

fn attention(heads: Heads) -> Mixer {
    Mixer::Heads(Heads { head_norms: true, gated: true, ..heads })
}

fn delta([key_heads, heads]: [usize; 2], [key_dim, value_dim]: [usize; 2], tiled: bool) -> Mixer {
    Mixer::Delta(Delta {
        heads,
        key_heads,
        key_dim,
        value_dim,
        tiled,
        channel_decay: false,
        decay_floor: None,
        silu_gate: true,
    })
}
