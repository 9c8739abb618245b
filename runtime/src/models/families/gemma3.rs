//! Gemma 3: norms before and after each block. Five layers of six have a sliding window, with its own RoPE base.

use super::*;

pub const GEMMA3: Family = Family {
    names: &["gemma3", "gemma3_text"],
    architecture: Some("gemma3"),
    forward,
    defaults: || {
        json!({
            "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
            "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
            "max_position_embeddings": 131_072, "sliding_window": 4096, "rope_theta": 1e6, "tie_word_embeddings": true,
        })
    },
    aliases: &[
        ("sliding_window", &["{arch}.attention.sliding_window"]),
        ("sliding_window_pattern", &["{arch}.attention.sliding_window_pattern"]),
        ("rope_local_base_freq", &["{arch}.rope.freq_base_swa"]),
        ("final_logit_softcapping", &["{arch}.final_logit_softcapping"]),
    ],
    safetensors: &[
        laid_out(&["output_norm"], "{root}norm.weight", PLUS_ONE),
        laid_out(&["attn_norm"], "input_layernorm.weight", PLUS_ONE),
        laid_out(HEAD_NORMS, "self_attn.{part}_norm.weight", PLUS_ONE),
        laid_out(&["post_attention_norm"], "post_attention_layernorm.weight", PLUS_ONE),
        laid_out(&["ffn_norm"], "pre_feedforward_layernorm.weight", PLUS_ONE),
        laid_out(&["post_ffw_norm"], "post_feedforward_layernorm.weight", PLUS_ONE),
    ],
    gguf: &[POST_ATTENTION_NORM],
    ..llama::LLAMA
};

/// In other families' GGUF files, this name is that of the norm before the feed-forward block.
pub const POST_ATTENTION_NORM: TensorMapping = plain(&["post_attention_norm"], "post_attention_norm.weight");

/// The layer count of Gemma 3 27B, by which llama.cpp recognizes it.
const LAYERS_OF_27B: usize = 62;

fn forward(model: &Builder) -> Result<ValueId> {
    let settings = model.settings;
    let activation = activation(settings)?;
    let window = settings.nonzero("sliding_window")?;
    let [global, local] = rotations(settings)?;

    let mut x = model.embed((model.width as f32).sqrt())?;
    for layer in model.layers() {
        let slides = window.is_some() && slides(&layer, "sliding_window_pattern")?;
        let heads = Heads::read(&layer, if slides { &local } else { &global })?;
        let heads = Heads {
            scale: score_scale(&layer, &heads)?,
            window: layer.window(window, slides)?,
            head_norms: true,
            ..heads
        };
        let attended = layer.attention(&heads, layer.attention_norm(x)?)?;
        x = layer.add(x, layer.norm("post_attention_norm", attended)?);

        let fed = layer.dense(Ffn { width: layer.size("intermediate_size")?, activation }, layer.ffn_norm(x)?)?;
        x = layer.add(x, layer.norm("post_ffw_norm", fed)?);
    }
    capped_head(model, x)
}

/// The scale of the attention scores. GGUF has no key for it, and only 27B's differs from the usual one.
fn score_scale(layer: &Builder, heads: &Heads) -> Result<f32> {
    let unstated = if layer.layer_count == LAYERS_OF_27B { layer.width / heads.heads } else { heads.head_dim };
    stated_scale(layer.settings, unstated)
}

/// What multiplies the scores, from `query_pre_attn_scalar` or else from `unstated`.
pub fn stated_scale(settings: &ModelSettings, unstated: usize) -> Result<f32> {
    let scalar: f64 = settings.get("query_pre_attn_scalar")?.unwrap_or(unstated as f64);
    let scale = scalar.powf(-0.5) as f32;
    finite("`query_pre_attn_scalar`", &[scale])?;
    Ok(scale)
}

pub fn activation(settings: &ModelSettings) -> Result<Activation> {
    settings.allow_only("hidden_activation", "gelu_pytorch_tanh")?;
    settings.ignore(&["hidden_act"]);
    Ok(Activation::GELU)
}

/// Whether a layer has a sliding window. The setting `pattern` is a list of flags, or a period whose last layer has
/// none.
pub fn slides(layer: &Builder, pattern: &str) -> Result<bool> {
    if let Some(slides) = layer.is_listed_as_sliding()? {
        return Ok(slides);
    }
    if layer.settings.get::<Value>(pattern)?.is_some_and(|pattern| pattern.is_array()) {
        return layer.settings.item(pattern, layer.index())?.ok_or_else(|| layer.settings.missing(pattern));
    }
    Ok(!layer.ends_group(layer.settings.get(pattern)?.unwrap_or(6)))
}

/// The rotations of the layers without a window, and of those with one.
pub fn rotations<'a>(settings: &ModelSettings<'a>) -> Result<[Rotation<'a>; 2]> {
    let read = |section| Rotation::in_section(settings, section, Pairing::Halves);
    let local_theta = settings.get("rope_local_base_freq")?.unwrap_or(1e4);
    if settings.is_gguf() {
        // The keys and the divisors are those of the layers without a window.
        let global = read(settings.clone())?;
        let local = global.clone().unscaled(local_theta);
        return Ok([global, local]);
    }
    let by_kind = settings.section(&["rope_parameters"])?;
    by_kind.allow_only("rope_type", "default")?;
    let full = by_kind.section(&["full_attention"])?;
    let sliding = by_kind.section(&["sliding_attention"])?;
    // transformers 4 states one scaling, which is that of the layers without a window.
    let older = settings.section(&["rope_scaling"])?;
    older.allow_only("full_attention", Value::Null)?;
    let global = read(if older.get::<String>("rope_type")?.is_some() { older } else { full.clone() })?;
    let global = Rotation { theta: full.get("rope_theta")?.unwrap_or(global.theta), ..global };
    let local = Rotation { theta: sliding.get("rope_theta")?.unwrap_or(local_theta), ..read(sliding)? };

    settings.allow_only("partial_rotary_factor", 1)?;
    for rotation in [&global, &local].into_iter().filter(|rotation| rotation.kind != "proportional") {
        // A misspelt type is refused here, by its own name.
        rotation.rope(2)?;
        rotation.section.allow_only("partial_rotary_factor", 1)?;
    }
    Ok([global, local])
}

/// The logits, within `final_logit_softcapping` if that is set.
pub fn capped_head(model: &Builder, x: ValueId) -> Result<ValueId> {
    let logits = model.head(x, 1.0)?;
    let Some(cap) = model.settings.nonzero::<f32>("final_logit_softcapping")? else { return Ok(logits) };
    finite("`final_logit_softcapping`", &[cap.ln(), 1.0 / cap])?;
    Ok(model.node(Op::SoftCap(cap), &[logits]))
}
