//! Llama, Mistral (which adds a sliding window) and Mixtral (which adds routed experts).

use super::*;
use crate::checkpoint::llama2c;

pub const LLAMA: Family = Family {
    names: &["llama"],
    architecture: Some("llama"),
    gguf_mark: None,
    forward,
    head: None,
    defaults: || json!({}),
    aliases: &[],
    safetensors: &[],
    gguf: &[],
    tensors_like: None,
    attention_modules: &["self_attn"],
    blocks_per_layer: 1,
};
pub const LLAMA2C: Family =
    Family { names: &[llama2c::MODEL_TYPE], defaults: || json!({ "rms_norm_eps": 1e-5 }), ..LLAMA };
pub const MISTRAL: Family = Family { names: &["mistral"], defaults: || json!({ "sliding_window": 4096 }), ..LLAMA };
pub const MIXTRAL: Family = Family {
    names: &["mixtral"],
    gguf_mark: Some(ROUTER),
    defaults: || json!({ "rms_norm_eps": 1e-5, "rope_theta": 1e6 }),
    safetensors: SPARSE_BLOCK,
    ..LLAMA
};

fn forward(model: &Builder) -> Result<ValueId> {
    let settings = model.settings;
    let family = model.settings.family.name();
    // llama.cpp's converter puts the rows of queries and keys in llama2.c's order.
    let is_reordered = settings.is_gguf() || family == llama2c::MODEL_TYPE;
    let rotation = Rotation::read(settings, if is_reordered { Pairing::Neighbours } else { Pairing::Halves })?;
    let is_mistral = matches!(family, "mistral" | "mixtral");
    let window = if is_mistral { settings.nullable("sliding_window")? } else { None };
    let biases = !is_mistral && settings.flag("attention_bias")?;

    let mut x = model.embed(1.0)?;
    for layer in model.layers() {
        let window = layer.window(window, true)?;
        let heads = Heads { window, input_biases: biases, output_bias: biases, ..Heads::read(&layer, &rotation)? };
        x = layer.add(x, layer.attention(&heads, layer.attention_norm(x)?)?);
        x = layer.add(x, feed_forward(&layer, family == "mixtral", layer.ffn_norm(x)?)?);
    }
    model.head(x, 1.0)
}

pub fn feed_forward(layer: &Builder, is_mixture: bool, x: ValueId) -> Result<ValueId> {
    if layer.has_in_gguf(ROUTER).unwrap_or(is_mixture) {
        layer.experts(&Experts::read(layer, "intermediate_size", true)?, x)
    } else {
        layer.swiglu(x)
    }
}

/// Mixtral's and Granite's published names, then those that transformers 5 can save.
pub const SPARSE_BLOCK: &[TensorMapping] = &[
    plain(&["ffn_gate_inp"], "block_sparse_moe.gate.weight"),
    laid_out(&["ffn_gate_exps"], "block_sparse_moe.experts.{expert}.w1.weight", TensorLayout::PerExpert),
    laid_out(&["ffn_up_exps"], "block_sparse_moe.experts.{expert}.w3.weight", TensorLayout::PerExpert),
    laid_out(&["ffn_down_exps"], "block_sparse_moe.experts.{expert}.w2.weight", TensorLayout::PerExpert),
    plain(&["ffn_gate_inp"], "block_sparse_moe.router.layer.weight"),
    plain(GATE_UP, "block_sparse_moe.input_linear.weight"),
    plain(&["ffn_down_exps"], "block_sparse_moe.output_linear.weight"),
    plain(&["ffn_gate_inp"], "block_sparse_moe.router.weight"),
    plain(GATE_UP, "block_sparse_moe.experts.gate_up_proj"),
    plain(&["ffn_down_exps"], "block_sparse_moe.experts.down_proj"),
];
