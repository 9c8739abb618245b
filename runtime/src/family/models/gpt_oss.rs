//! gpt-oss: attention with sinks, a window in every other layer, and experts with biases and a clamped activation.

use offload_kernels::Activation;

use super::{Result, classic::LLAMA};
use crate::family::{
    from_config::Fields,
    from_gguf::Keys,
    names::{GATE_UP, Layout, plain, way},
    rope::{Scaling, Yarn},
    spec::{Block, Experts, FeedForward, Ffn, Heads, Mixer},
    table::Family,
};

pub const GPT_OSS: Family = Family {
    names: &["gpt_oss"],
    architecture: Some("gpt-oss"),
    from_config,
    from_gguf,
    safetensors_ways: &[
        plain(&["attn_sinks"], "self_attn.sinks"),
        plain(&["ffn_gate_inp"], "mlp.router.{kind}"),
        way(GATE_UP, "mlp.experts.gate_up_proj", Layout::Transposed),
        way(GATE_UP, "mlp.experts.gate_up_proj", Layout::Packed),
        way(GATE_UP, "mlp.experts.gate_up_proj_bias", Layout::Alternating),
        way(&["ffn_down_exps"], "mlp.experts.down_proj", Layout::Transposed),
        way(&["ffn_down_exps"], "mlp.experts.down_proj", Layout::Packed),
        plain(&["ffn_down_exps"], "mlp.experts.down_proj_bias"),
    ],
    default_eps: 1e-5,
    default_theta: 150_000.0,
    default_scaling: Scaling::Yarn(Yarn {
        factor: 32.0,
        original_context: 4096.0,
        beta_fast: None,
        beta_slow: None,
        truncate: false,
        attention_factor: None,
        score_strength: None,
    }),
    ..LLAMA
};

// GGUF has no keys for these.
const ALPHA: f32 = 1.702;
const LIMIT: f32 = 7.0;

fn from_config(config: &Fields<'_>, index: usize) -> Result<Block> {
    let biases = config.get("attention_bias")?.unwrap_or(true);
    let window = config.window_of(index, config.window_or(Some(128))?, index.is_multiple_of(2))?;
    let heads = Heads { window, input_biases: biases, output_bias: biases, ..config.heads(Some(64))? };
    let experts = Experts::new(config.require("intermediate_size")?, config.routing(true)?);
    Ok(block(
        heads,
        experts,
        config.get("swiglu_alpha")?.unwrap_or(ALPHA),
        config.get("swiglu_limit")?.unwrap_or(LIMIT),
    ))
}

fn from_gguf(keys: &Keys<'_>, index: usize) -> Result<Block> {
    keys.insist("attention.sliding_window_pattern", 2.0)?;
    let size = keys.require("attention.sliding_window")?;
    let window = index.is_multiple_of(2).then_some(size);
    Ok(block(Heads { window, ..keys.heads(index)? }, keys.experts(true)?, ALPHA, LIMIT))
}

fn block(heads: Heads, experts: Experts, sharpness: f32, limit: f32) -> Block {
    let ffn = Ffn { activation: Activation { sharpness, gate_limit: limit, limit, up_offset: 1.0 }, ..experts.ffn };
    Block {
        mixer: Mixer::Heads(Heads { sinks: true, ..heads }),
        feed_forward: FeedForward::Routed(Experts { ffn, biases: true, ..experts }),
    }
}
