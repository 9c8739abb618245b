//! Mistral 4: DeepSeek V3's graph with softmax routing, and Ministral's scaling of queries by position.

use super::*;

pub const SMALL: Family = Family {
    names: &["mistral4"],
    architecture: Some("mistral4"),
    forward,
    defaults: || {
        json!({
            "norm_topk_prob": true, "n_shared_experts": 1, "rope_parameters": mistral3::usual_rope(1e4, 128.0, 8192),
            // llama.cpp's converter leaves this out.
            "{arch}.attention.temperature_scale": 0.1,
        })
    },
    aliases: &[deepseek::YARN_TENTH, mistral3::QUERY_GROWTH],
    // As published. A configuration alone is taken to have the first layout.
    safetensors: &[plain(GATE_UP, "mlp.experts.gate_up_proj")],
    ..llama::LLAMA
};

fn forward(model: &Builder) -> Result<ValueId> {
    let settings = model.settings;
    // The share only restates `qk_rope_head_dim`.
    settings.ignore(&["n_shared_experts", "partial_rotary_factor"]);
    let is_interleaved = settings.get("rope_interleave")?.unwrap_or(true);
    let rotation = Rotation::read(settings, if is_interleaved { Pairing::Neighbours } else { Pairing::Halves })?;
    let kind = mistral3::query_scale(&rotation)?.map_or(LatentKind::Plain, LatentKind::ScaledByPosition);

    let mut x = model.embed(1.0)?;
    for layer in model.layers() {
        x = layer.add(x, layer.latent_attention(kind, &rotation, layer.attention_norm(x)?)?);
        x = if deepseek::is_dense(&layer)? {
            layer.add(x, layer.swiglu(layer.ffn_norm(x)?)?)
        } else {
            deepseek::add_mixture(&layer, &experts(&layer)?, Activation::SILU, x)?
        };
    }
    model.head(x, 1.0)
}

fn experts(layer: &Builder) -> Result<Experts> {
    let settings = layer.settings;
    let mut experts = Experts::read(layer, "moe_intermediate_size", settings.flag("norm_topk_prob")?)?;
    experts.routing.groups = deepseek::groups(settings, settings.get("n_group")?.unwrap_or(1), 2)?;
    experts.routing.scale = settings.nonzero("routed_scaling_factor")?.unwrap_or(1.0);
    Ok(experts)
}
