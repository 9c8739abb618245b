//! GLM-4.5 to 4.7: attention that rotates half of each head, and DeepSeek V3's experts.

use super::*;

pub const MIXTURE: Family = Family {
    names: &["glm4_moe"],
    architecture: Some("glm4moe"),
    forward,
    head: Some(DraftHead::new(head)),
    defaults: || {
        json!({
            "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5, "num_nextn_predict_layers": 1,
            "first_k_dense_replace": 1, "norm_topk_prob": true, "n_shared_experts": 1,
        })
    },
    ..llama::LLAMA
};
/// GLM-4.7-Flash is DeepSeek V3 in other sizes, and its GGUF files are of that family.
pub const FLASH: Family = Family {
    names: &["glm4_moe_lite"],
    architecture: None,
    forward: deepseek::forward,
    head: Some(deepseek::HEAD),
    defaults: || {
        json!({
            "rms_norm_eps": 1e-5, "routed_scaling_factor": 1.8, "num_nextn_predict_layers": 1,
            "first_k_dense_replace": 1, "norm_topk_prob": true, "n_shared_experts": 1,
        })
    },
    ..llama::LLAMA
};

fn forward(model: &Builder) -> Result<ValueId> {
    let settings = model.settings;
    settings.ignore(&["n_shared_experts"]);
    let rotation = Rotation::read(settings, Pairing::Halves)?;
    let mut x = model.embed(1.0)?;
    for layer in model.layers() {
        x = decoder_layer(&layer, &rotation, x)?;
    }
    model.head(x, 1.0)
}

fn head(layer: &Builder) -> Result<ValueId> {
    let rotation = Rotation::read(layer.settings, Pairing::Halves)?;
    layer.head_output(decoder_layer(layer, &rotation, layer.head_input()?)?)
}

fn decoder_layer(layer: &Builder, rotation: &Rotation, x: ValueId) -> Result<ValueId> {
    let head_norms = layer.has_in_gguf("attn_q_norm.weight").unwrap_or(layer.settings.flag("use_qk_norm")?);
    let heads = Heads { head_norms, output_bias: false, ..Heads::partly_rotated(layer, rotation)? };
    let attended = layer.attention(&heads, layer.attention_norm(x)?)?;
    deepseek::add_feed_forward(layer, true, layer.add(x, attended))
}
