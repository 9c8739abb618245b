//! Ministral 3 and Devstral 2: Mistral with Llama 4's scaling of queries by position.

use super::*;

pub const MINISTRAL: Family = Family {
    names: &["ministral3"],
    architecture: Some("mistral3"),
    forward,
    defaults: || json!({ "rms_norm_eps": 1e-5, "head_dim": 128, "rope_parameters": usual_rope(1e6, 16.0, 16_384) }),
    aliases: &[("mscale", &[YARN_STRENGTH]), ("mscale_all_dim", &[YARN_STRENGTH]), QUERY_GROWTH],
    ..llama::LLAMA
};

pub const QUERY_GROWTH: (&str, &[&str]) = ("llama_4_scaling_beta", &["{arch}.attention.temperature_scale"]);
/// The whole of `mscale_all_dim`, and not a tenth as in DeepSeek's files.
const YARN_STRENGTH: &str = "{arch}.rope.scaling.yarn_log_multiplier";

fn forward(model: &Builder) -> Result<ValueId> {
    let settings = model.settings;
    // GGUF has no key for `mscale`, which is one.
    if settings.nonzero::<f64>(YARN_STRENGTH)?.is_some() {
        settings.allow_only(YARN_STRENGTH, 1)?;
    }
    settings.allow_only("attention_bias", false)?;
    let rotation = Rotation::read(settings, if settings.is_gguf() { Pairing::Neighbours } else { Pairing::Halves })?;
    let query_scale = query_scale(&rotation)?;

    let mut x = model.embed(1.0)?;
    for layer in model.layers() {
        let window = layer.window(settings.get("sliding_window")?, true)?;
        let heads = Heads { window, ..Heads::read(&layer, &rotation)? };
        let [q, k, v] = layer.project(heads.qkv(), false, layer.attention_norm(x)?)?;
        let q = query_scale.map_or(q, |scale| layer.node(Op::ScaleByPosition(scale), &[q]));
        x = layer.add(x, layer.attention_output(false, layer.attend(&heads, [q, k, v])?)?);
        x = layer.add(x, layer.swiglu(layer.ffn_norm(x)?)?);
    }
    model.head(x, 1.0)
}

/// The queries' scale by position, if there is one. It steps up after each multiple of the original context.
pub fn query_scale(rotation: &Rotation) -> Result<Option<PositionScale>> {
    let Some(beta) = rotation.section.nonzero("llama_4_scaling_beta")? else { return Ok(None) };
    let stated_period = rotation.section.nonzero("{arch}.attention.temperature_length")?;
    let period = stated_period.unwrap_or(rotation.original_context as usize);
    finite("`llama_4_scaling_beta`", &[beta])?;
    within("original context length", period, u32::MAX as usize)?;
    Ok(Some(PositionScale { beta, period: period as u32 }))
}

pub fn usual_rope(theta: f64, factor: f64, original_context: usize) -> Value {
    json!({
        "rope_type": "yarn", "rope_theta": theta, "factor": factor,
        "original_max_position_embeddings": original_context,
        "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1,
    })
}
