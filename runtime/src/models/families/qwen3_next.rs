//! Qwen3-Next and Coder-Next: the blocks of Qwen3.5, with DeltaNet's projections stored key head by key head.

use super::*;

pub const NEXT: Family = Family {
    names: &["qwen3_next"],
    architecture: Some("qwen3next"),
    forward,
    head: Some(DraftHead {
        prefixes: qwen3_5::HEAD_PREFIXES,
        ..DraftHead::new(|layer| qwen3_5::head(layer, add_feed_forward))
    }),
    defaults: || {
        let mut defaults = (qwen3_5::MIXTURE.defaults)();
        // The published models have a head, and do not say so.
        defaults["num_nextn_predict_layers"] = 1.into();
        defaults
    },
    safetensors: &[
        laid_out(QKV_GATE, "linear_attn.in_proj_qkvz.weight", BY_KEY_HEAD),
        laid_out(BETA_ALPHA, "linear_attn.in_proj_ba.weight", BY_KEY_HEAD),
    ],
    // Only older files have the first.
    gguf: &[laid_out(QKV_GATE, "ssm_in.weight", BY_KEY_HEAD), laid_out(BETA_ALPHA, "ssm_ba.weight", BY_KEY_HEAD)],
    tensors_like: Some(&qwen3_5::MIXTURE),
    ..qwen3_5::MIXTURE
};

const BY_KEY_HEAD: TensorLayout = TensorLayout::Grouped("linear_num_key_heads");

fn forward(model: &Builder) -> Result<ValueId> {
    let rotation = qwen3_5::read_shared_settings(model.settings)?;

    let mut x = model.embed(1.0)?;
    for layer in model.layers() {
        // Neighbouring value heads share a key head, in GGUF too.
        x = layer.add(x, qwen3_5::mixer(&layer, &rotation, false, layer.attention_norm(x)?)?);
        x = add_feed_forward(&layer, x)?;
    }
    model.head(x, 1.0)
}

fn add_feed_forward(layer: &Builder, x: ValueId) -> Result<ValueId> {
    let normalize = layer.settings.get("norm_topk_prob")?.unwrap_or(true);
    if layer.has_in_gguf(ROUTER).unwrap_or(qwen::is_sparse(layer)?) {
        qwen3_5::add_mixture(layer, normalize, x)
    } else {
        Ok(layer.add(x, layer.swiglu(layer.ffn_norm(x)?)?))
    }
}
