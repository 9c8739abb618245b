//! Granite: Llama or Mixtral, with multipliers of embeddings, scores, residuals and logits.
//! Granite 4 adds Mamba-2 layers, a shared expert, and attention without RoPE.

use super::*;

pub const DENSE: Family = Family {
    names: &["granite"],
    architecture: Some("granite"),
    forward,
    defaults: || json!({ "attention_multiplier": 1 }),
    aliases: &[
        ("embedding_multiplier", &["{arch}.embedding_scale"]),
        ("attention_multiplier", &["{arch}.attention.scale"]),
        ("residual_multiplier", &["{arch}.residual_scale"]),
        ("logits_scaling", &["{arch}.logit_scale"]),
    ],
    ..llama::LLAMA
};
pub const MIXTURE: Family =
    Family { names: &["granitemoe"], architecture: Some("granitemoe"), safetensors: llama::SPARSE_BLOCK, ..DENSE };
pub const HYBRID: Family = Family {
    names: &["granitemoehybrid"],
    architecture: Some("granitehybrid"),
    defaults: || {
        json!({
            "attention_multiplier": 1, "num_local_experts": 8, "num_experts_per_tok": 2, "shared_intermediate_size": 1024,
            "mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_head": "auto", "mamba_expand": 2,
        })
    },
    safetensors: &[
        plain(&["ffn_gate", "ffn_up"], "shared_mlp.input_linear.weight"),
        plain(&["ffn_down"], "shared_mlp.output_linear.weight"),
        plain(&["ffn_gate_shexp", "ffn_up_shexp"], "shared_mlp.input_linear.weight"),
        plain(&["ffn_down_shexp"], "shared_mlp.output_linear.weight"),
    ],
    gguf: MAMBA_IN_GGUF,
    tensors_like: Some(&MIXTURE),
    attention_modules: &["self_attn", "mamba"],
    ..DENSE
};

fn forward(model: &Builder) -> Result<ValueId> {
    let settings = model.settings;
    let rotation = rotation(settings)?;
    // llama.cpp takes a zero as not set.
    let multiplier = |name| if settings.is_gguf() { settings.nonzero(name) } else { settings.get(name) };
    let embedding = multiplier("embedding_multiplier")?.unwrap_or(1.0);
    let scores = multiplier("attention_multiplier")?;
    let residual = multiplier("residual_multiplier")?.unwrap_or(1.0);
    let logits = 1.0 / multiplier("logits_scaling")?.unwrap_or(1.0);
    finite("one of the multipliers", &[embedding, scores.unwrap_or(1.0), residual, logits])?;

    let mut x = model.embed(embedding)?;
    for layer in model.layers() {
        let add = |x, update| layer.node(Op::Add { scale: residual }, &[x, update]);
        let normed = layer.attention_norm(x)?;
        let mixed = if is_mamba(&layer)? {
            layer.mamba(normed)?
        } else {
            let heads = Heads::read(&layer, &rotation)?;
            layer.attention(&Heads { scale: scores.unwrap_or(heads.scale), ..heads }, normed)?
        };
        x = add(x, mixed);
        for fed in feed_forwards(&layer, layer.ffn_norm(x)?)? {
            x = add(x, fed);
        }
    }
    model.head(x, logits)
}

fn is_hybrid(settings: &ModelSettings) -> bool {
    settings.family.name() == HYBRID.name()
}

fn rotation<'a>(settings: &ModelSettings<'a>) -> Result<Rotation<'a>> {
    let has_rope = if settings.is_gguf() {
        // Granite's GGUF files turn RoPE off with this key.
        settings.get("{arch}.rope.scaling.finetuned")?.unwrap_or(true)
    } else {
        !is_hybrid(settings) || settings.get::<String>("position_embedding_type")?.as_deref() == Some("rope")
    };
    if !has_rope {
        return Rotation::none(settings);
    }
    Rotation::read(settings, if settings.is_gguf() { Pairing::Neighbours } else { Pairing::Halves })
}

fn is_mamba(layer: &Builder) -> Result<bool> {
    if !is_hybrid(layer.settings) {
        // This refuses any other kind of layer.
        return layer.window(None, false).map(|_| false);
    }
    // transformers 5 renamed the kinds.
    let is_renamed =
        layer.settings.item("layer_types", layer.index())?.is_some_and(|kind: String| kind.ends_with("_attention"));
    let kinds = if is_renamed { ["full_attention", "linear_attention"] } else { ["attention", "mamba"] };
    Ok(layer.has_in_gguf("ssm_a").or(layer.is_listed_as("layer_types", kinds)?).unwrap_or(true))
}

/// What the layer adds, in order. Granite 4's shared network stands beside its experts, or alone.
fn feed_forwards(layer: &Builder, x: ValueId) -> Result<Vec<ValueId>> {
    let settings = layer.settings;
    let (is_mixture, shared) = if is_hybrid(settings) && !settings.is_gguf() {
        (layer.size("num_local_experts")? > 0, Some(layer.size("shared_intermediate_size")?))
    } else {
        (settings.family.name() == MIXTURE.name(), layer.shared_width_in_gguf())
    };
    let is_mixture = layer.has_in_gguf(ROUTER).unwrap_or(is_mixture);
    Ok(match shared.map(Ffn::silu) {
        None => vec![llama::feed_forward(layer, is_mixture, x)?],
        Some(shared) if is_mixture => {
            let routed = llama::feed_forward(layer, true, x)?;
            vec![layer.shared_expert(shared, x)?, routed]
        }
        Some(shared) => vec![layer.dense(shared, x)?],
    })
}
