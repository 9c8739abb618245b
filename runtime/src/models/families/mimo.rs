//! MiMo V2: attention whose values are scaled, and narrower than the keys. Most layers have a sliding window, with
//! sinks, more KV heads and their own RoPE. Experts are routed as in DeepSeek V3.

use super::*;

pub const FLASH: Family = Family {
    names: &["mimo_v2_flash"],
    architecture: Some("mimo2"),
    // transformers takes this key to leave out a row's own position.
    forward: |model| {
        forward(model, model.settings.get("sliding_window_size")?.map(|size: usize| size.saturating_add(1)))
    },
    defaults: || {
        json!({
            "head_dim": 192, "v_head_dim": 128, "partial_rotary_factor": 0.334, "attention_value_scale": 0.707,
            "rope_theta": 5e6, "swa_rope_theta": 1e4, "sliding_window": 129, "add_swa_attention_sink_bias": true,
            "rms_norm_eps": 1e-5, "norm_topk_prob": true, "{arch}.expert_weights_norm": true,
            "{arch}.rope.freq_base_swa": 1e4,
        })
    },
    aliases: &[
        ("rms_norm_eps", &["rms_norm_eps", "layernorm_epsilon"]),
        ("sliding_window", &["sliding_window", "sliding_window_size", "{arch}.attention.sliding_window"]),
        ("hybrid_layer_pattern", &["{arch}.attention.sliding_window_pattern"]),
        ("swa_rope_theta", &["{arch}.rope.freq_base_swa"]),
        ("attention_value_scale", &["{arch}.attention.value_scale"]),
    ],
    safetensors: &[
        laid_out(&["attn_k"], "self_attn.k_proj.weight", TensorLayout::Fp8Shards),
        plain(&["attn_sinks"], "self_attn.attention_sink_bias"),
        plain(&["attn_sinks"], "self_attn.sinks"),
    ],
    ..llama::LLAMA
};

/// V2.5 and later.
pub const V2: Family = Family {
    names: &["mimo_v2"],
    architecture: None,
    forward: |model| forward(model, None),
    safetensors: &[laid_out(QKV, "self_attn.qkv_proj.weight", TensorLayout::Fp8Shards)],
    tensors_like: Some(&FLASH),
    ..FLASH
};

/// Unless the layers are listed, layer 0 and the last layer of each such period have full attention.
const PERIOD: usize = 6;

fn forward(model: &Builder, window: Option<usize>) -> Result<ValueId> {
    let settings = model.settings;
    // These may describe a kind of layer that the model lacks.
    settings.ignore(&ATTENTION_TYPES);
    settings.ignore(&["{arch}.rope.freq_base", "{arch}.rope.freq_base_swa"]);
    let window = window.or(settings.get("sliding_window")?);
    // Scaling the values scales the block's result.
    let scale = settings.nullable("attention_value_scale")?.unwrap_or(1.0);
    finite("the scale of the values", &[scale])?;

    let mut x = model.embed(1.0)?;
    for layer in model.layers() {
        let attended = attention(&layer, window, layer.attention_norm(x)?)?;
        x = layer.node(Op::Add { scale }, &[x, attended]);

        let normed = layer.ffn_norm(x)?;
        let update = if is_dense(&layer)? {
            layer.swiglu(normed)?
        } else {
            layer.experts(&deepseek::experts(&layer, true)?, normed)?
        };
        x = layer.add(x, update);
    }
    model.head(x, 1.0)
}

fn attention(layer: &Builder, window: Option<usize>, x: ValueId) -> Result<ValueId> {
    let settings = layer.settings;
    let usually_slides = layer.index() > 0 && !layer.ends_group(PERIOD);
    let listed = layer.is_listed_as_sliding()?.or(flag_of(layer, "hybrid_layer_pattern")?);
    let slides = listed.unwrap_or(usually_slides);

    let head_dim = settings.require("head_dim")?;
    let value_dim = settings.require("v_head_dim")?;
    even_within("v_head_dim", value_dim, head_dim)?;
    settings.allow_only("swa_head_dim", head_dim)?;
    settings.allow_only("swa_v_head_dim", value_dim)?;
    settings.allow_only("swa_num_attention_heads", layer.size("num_attention_heads")?)?;
    let mut kv_heads = layer.size("num_key_value_heads")?;
    if slides && !settings.is_gguf() {
        kv_heads = settings.get("swa_num_key_value_heads")?.unwrap_or(kv_heads.saturating_mul(2));
    }
    let has_sinks =
        settings.flag(if slides { "add_swa_attention_sink_bias" } else { "add_full_attention_sink_bias" })?;

    let rotation = rotation(settings, slides)?;
    let heads = Heads {
        value_dim,
        window: layer.window(window, slides)?,
        sinks: layer.has_in_gguf("attn_sinks.weight").unwrap_or(has_sinks),
        output_bias: false,
        ..Heads::sized(layer, &rotation, Some(kv_heads), head_dim)?.rotating_as_stated(settings)?
    };
    layer.attention(&heads, x)
}

fn rotation<'a>(settings: &ModelSettings<'a>, slides: bool) -> Result<Rotation<'a>> {
    let shared = settings.rope_section()?;
    let kind = ATTENTION_TYPES[usize::from(slides)];
    let section = if shared.get::<Value>(kind)?.is_some() { shared.section(&[kind])? } else { shared.clone() };
    let theta = match section.get("rope_theta")? {
        // A base that both kinds of layer could read is that of the layers without a window.
        Some(theta) if !slides || shared.get::<Value>(kind)?.is_some() => theta,
        _ => settings.require(if slides { "swa_rope_theta" } else { "rope_theta" })?,
    };
    Rotation::with_theta(settings, section, Pairing::Halves, theta)
}

fn is_dense(layer: &Builder) -> Result<bool> {
    let listed = layer.is_listed_as("mlp_layer_types", ["dense", "sparse"])?.or(flag_of(layer, "moe_layer_freq")?);
    Ok(!layer.has_in_gguf(ROUTER).or(listed).unwrap_or(layer.index() > 0))
}

/// The layer's entry in a list of flags, or of ones and zeros.
fn flag_of(layer: &Builder, name: &str) -> Result<Option<bool>> {
    if layer.settings.get::<Value>(name)?.is_none() {
        return Ok(None);
    }
    match layer.settings.item::<Value>(name, layer.index())? {
        Some(flag) if flag == true || flag == 1 => Ok(Some(true)),
        Some(flag) if flag == false || flag == 0 => Ok(Some(false)),
        _ => Err(Problem::Invalid(format!("`{name}` has no 0 or 1 for layer {}", layer.index()))),
    }
}
