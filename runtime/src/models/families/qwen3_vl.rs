//! The text model of Qwen3-VL: Qwen3 without windows, whose stacks of experts are published transposed.

use super::*;

pub const DENSE: Family = Family {
    names: &["qwen3_vl", "qwen3_vl_text"],
    architecture: Some("qwen3vl"),
    forward,
    defaults: || json!({ "head_dim": 128, "rope_theta": 5e5 }),
    ..llama::LLAMA
};
pub const MIXTURE: Family = Family {
    names: &["qwen3_vl_moe", "qwen3_vl_moe_text"],
    architecture: Some("qwen3vlmoe"),
    defaults: || json!({ "rope_theta": 5e5 }),
    safetensors: &[
        laid_out(GATE_UP, "mlp.experts.gate_up_proj", TensorLayout::MaybeTransposed),
        laid_out(&["ffn_down_exps"], "mlp.experts.down_proj", TensorLayout::MaybeTransposed),
    ],
    ..DENSE
};

fn forward(model: &Builder) -> Result<ValueId> {
    let settings = model.settings;
    let is_mixture = settings.family.name() == "qwen3_vl_moe";
    settings.allow_only("norm_topk_prob", true)?;
    let rotation = Rotation::read(settings, Pairing::Halves)?.with_sections([24, 20, 20])?;

    let mut x = model.embed(1.0)?;
    let image_features = model.deep_image_features();
    for layer in model.layers() {
        let heads = Heads { head_norms: true, ..Heads::read(&layer, &rotation)? };
        x = layer.add(x, layer.attention(&heads, layer.attention_norm(x)?)?);

        let normed = layer.ffn_norm(x)?;
        let fed = if layer.has_in_gguf(ROUTER).unwrap_or(is_mixture && qwen::is_sparse(&layer)?) {
            layer.experts(&Experts::read(&layer, "moe_intermediate_size", true)?, normed)?
        } else {
            layer.swiglu(normed)?
        };
        x = layer.add(x, fed);
        if let Some(&features) = image_features.get(layer.index()) {
            x = layer.add(x, features);
        }
    }
    model.head(x, 1.0)
}
