//! LongCat-Flash. A layer is two blocks of latent attention and a dense network, with experts that bypass the second.

use offload_kernels::Routing;
use serde_json::json;

use super::{Result, classic::LLAMA, deepseek};
use crate::family::{
    from_config::Fields,
    names::plain,
    spec::{Block, Experts, FeedForward, Ffn, LatentHeads, Mixer},
    table::Family,
};

pub const FLASH: Family = Family {
    names: &["longcat_flash", "LongcatFlashForCausalLM"],
    architecture: None,
    from_config,
    safetensors_ways: &[
        plain(&["attn_norm"], "input_layernorm.{block}.weight"),
        plain(&["ffn_norm"], "post_attention_layernorm.{block}.weight"),
        plain(&["ffn_gate"], "mlps.{block}.gate_proj.weight"),
        plain(&["ffn_up"], "mlps.{block}.up_proj.weight"),
        plain(&["ffn_down"], "mlps.{block}.down_proj.weight"),
        plain(&["ffn_gate_inp"], "mlp.router.classifier.weight"),
        plain(&["exp_probs_b"], "mlp.router.e_score_correction_bias"),
    ],
    attention_modules: &["self_attn.{block}"],
    blocks_per_layer: 2,
    default_eps: 1e-5,
    default_theta: 1e7,
    ..LLAMA
};

fn from_config(config: &Fields<'_>, index: usize) -> Result<Block> {
    config.insist("mla_scale_q_lora", json!(true))?;
    config.insist("mla_scale_kv_lora", json!(true))?;
    config.insist("zero_expert_type", json!("identity"))?;
    config.insist("router_bias", json!(false))?;
    config.insist("norm_topk_prob", json!(false))?;
    let query_rank = Some(config.require("q_lora_rank")?);
    let mixer = Mixer::Latent(LatentHeads { query_rank, rescaled: true, ..deepseek::latent(config)? });
    let dense = Ffn::silu(config.require("ffn_hidden_size")?);
    if index % 2 == 1 {
        return Ok(Block { mixer, feed_forward: FeedForward::Dense(dense) });
    }
    let identities = config.require("zero_expert_num")?;
    let all = config.require::<usize>("n_routed_experts")?.saturating_add(identities);
    let routing = Routing {
        scale: config.require("routed_scaling_factor")?,
        identities,
        ..Routing::softmax(all, config.require("moe_topk")?, false)
    };
    let experts = Experts { selection_bias: true, ..Experts::new(config.require("expert_ffn_hidden_size")?, routing) };
    Ok(Block { mixer, feed_forward: FeedForward::Shortcut(dense, experts) })
}
