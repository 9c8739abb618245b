//! gpt-oss: attention with sinks, a window in every other layer, and experts with biases and a clamped activation.

use super::*;

pub const GPT_OSS: Family = Family {
    names: &["gpt_oss"],
    architecture: Some("gpt-oss"),
    forward,
    defaults: || {
        json!({
            "rms_norm_eps": 1e-5, "head_dim": 64, "attention_bias": true, "sliding_window": 128, "rope_theta": 150_000,
            "rope_parameters": { "type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": false },
            // Older files leave this out, even where it is off.
            "{arch}.rope.scaling.yarn_truncate": false,
        })
    },
    aliases: &[("sliding_window", &["{arch}.attention.sliding_window"])],
    safetensors: &[
        plain(&["attn_sinks"], "self_attn.sinks"),
        plain(&["ffn_gate_inp"], "mlp.router.{kind}"),
        laid_out(GATE_UP, "mlp.experts.gate_up_proj", TensorLayout::Transposed),
        laid_out(GATE_UP, "mlp.experts.gate_up_proj", TensorLayout::Mxfp4Blocks),
        laid_out(GATE_UP, "mlp.experts.gate_up_proj_bias", TensorLayout::Interleaved),
        laid_out(&["ffn_down_exps"], "mlp.experts.down_proj", TensorLayout::Transposed),
        laid_out(&["ffn_down_exps"], "mlp.experts.down_proj", TensorLayout::Mxfp4Blocks),
        plain(&["ffn_down_exps"], "mlp.experts.down_proj_bias"),
    ],
    ..llama::LLAMA
};

fn forward(model: &Builder) -> Result<ValueId> {
    let settings = model.settings;
    settings.allow_only("{arch}.attention.sliding_window_pattern", 2)?;
    let rotation = Rotation::read(settings, Pairing::Halves)?;
    let size = "sliding_window";
    let window = if settings.is_gguf() { Some(settings.require(size)?) } else { settings.nullable(size)? };
    // GGUF has no keys for these.
    let sharpness = settings.get("swiglu_alpha")?.unwrap_or(1.702);
    let limit = settings.get("swiglu_limit")?.unwrap_or(7.0);

    let mut x = model.embed(1.0)?;
    for layer in model.layers() {
        let window = layer.window(window, layer.index().is_multiple_of(2))?;
        let heads = Heads { window, sinks: true, ..Heads::read(&layer, &rotation)? };
        x = layer.add(x, layer.attention(&heads, layer.attention_norm(x)?)?);

        let mut experts = Experts { biases: true, ..Experts::read(&layer, "intermediate_size", true)? };
        experts.ffn.activation = Activation { sharpness, gate_limit: limit, limit, up_offset: 1.0, ..Activation::SILU };
        x = layer.add(x, layer.experts(&experts, layer.ffn_norm(x)?)?);
    }
    model.head(x, 1.0)
}
