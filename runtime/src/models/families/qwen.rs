//! Qwen2, which has QKV biases, and Qwen3, which norms each query and key head instead and may have experts.

use super::*;

pub const QWEN2: Family = Family {
    names: &["qwen2"],
    architecture: Some("qwen2"),
    forward,
    defaults: || json!({ "sliding_window": 4096 }),
    ..llama::LLAMA
};
pub const QWEN3: Family = Family {
    names: &["qwen3"],
    architecture: Some("qwen3"),
    defaults: || json!({ "sliding_window": 4096, "head_dim": 128 }),
    ..QWEN2
};
pub const QWEN3_MOE: Family = Family { names: &["qwen3_moe"], architecture: Some("qwen3moe"), ..QWEN2 };

fn forward(model: &Builder) -> Result<ValueId> {
    let settings = model.settings;
    let family = model.settings.family.name();
    let rotation = Rotation::read(settings, Pairing::Halves)?;
    let window = if settings.flag("use_sliding_window")? { settings.nullable("sliding_window")? } else { None };
    let first_windowed = if family == "qwen3_moe" { 0 } else { settings.get("max_window_layers")?.unwrap_or(28) };

    let mut x = model.embed(1.0)?;
    for layer in model.layers() {
        let window = layer.window(window, layer.index() >= first_windowed)?;
        let heads = match family {
            "qwen2" => Heads { window, input_biases: true, output_bias: false, ..Heads::read(&layer, &rotation)? },
            _ => Heads { window, head_norms: true, ..Heads::read(&layer, &rotation)? },
        };
        x = layer.add(x, layer.attention(&heads, layer.attention_norm(x)?)?);

        let normed = layer.ffn_norm(x)?;
        let fed = if layer.has_in_gguf(ROUTER).unwrap_or(family == "qwen3_moe" && is_sparse(&layer)?) {
            // llama.cpp always normalizes.
            let normalize = settings.is_gguf() || settings.flag("norm_topk_prob")?;
            layer.experts(&Experts::read(&layer, "moe_intermediate_size", normalize)?, normed)?
        } else {
            layer.swiglu(normed)?
        };
        x = layer.add(x, fed);
    }
    model.head(x, 1.0)
}

pub fn is_sparse(layer: &Builder) -> Result<bool> {
    let settings = layer.settings;
    let dense_layers: Vec<usize> = settings.get("mlp_only_layers")?.unwrap_or_default();
    let is_on_step = layer.ends_group(settings.get("decoder_sparse_step")?.unwrap_or(1));
    Ok(settings.require::<usize>("num_local_experts")? > 0 && is_on_step && !dense_layers.contains(&layer.index()))
}
