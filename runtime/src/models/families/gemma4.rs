//! Gemma 4: Gemma 3's layers, with wider heads in the layers without a sliding window.
//!
//! E2B and E4B give each layer an embedding of its own, and their last layers read the caches of earlier ones.
//! 26B-A4B has experts beside each dense network.

use std::collections::BTreeMap;

use offload_placement::{CacheId, UnitKind};
use serde::Deserialize;

use super::*;
use crate::checkpoint::limits::MAX_WIDTH;

pub const GEMMA4: Family = Family {
    names: &["gemma4", "gemma4_text"],
    architecture: Some("gemma4"),
    forward,
    defaults: || defaults(131_072, 512, 256),
    aliases: &[
        ("head_dim", &["{arch}.attention.key_length_swa"]),
        ("global_head_dim", &["{arch}.attention.key_length"]),
        ("sliding_window", &["{arch}.attention.sliding_window"]),
        ("rope_local_base_freq", &["{arch}.rope.freq_base_swa"]),
        ("num_kv_shared_layers", &["{arch}.attention.shared_kv_layers"]),
        ("hidden_size_per_layer_input", &["{arch}.embedding_length_per_layer_input"]),
        ("num_experts_per_tok", &["top_k_experts"]),
        ("final_logit_softcapping", &["{arch}.final_logit_softcapping"]),
    ],
    safetensors: SAFETENSORS,
    gguf: &[
        gemma3::POST_ATTENTION_NORM,
        plain(&["ffn_gate_inp_norm"], "ffn_gate_inp.scale"),
        plain(&["exp_probs_scale"], "ffn_down_exps.scale"),
    ],
    ..llama::LLAMA
};
pub const UNIFIED: Family =
    Family { names: &["gemma4_unified", "gemma4_unified_text"], defaults: || defaults(262_144, 1024, 0), ..GEMMA4 };

fn defaults(context: usize, window: usize, per_layer_width: usize) -> Value {
    json!({
        "vocab_size": 262_144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512,
        "max_position_embeddings": context, "sliding_window": window, "hidden_size_per_layer_input": per_layer_width,
        "tie_word_embeddings": true,
        "rope_parameters": {
            "sliding_attention": { "rope_type": "default", "rope_theta": 1e4 },
            "full_attention": { "rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25 },
        },
    })
}

/// What all sliding-window layers have in common, or all full-attention layers.
struct AttentionKind<'a> {
    slides: bool,
    rotation: Rotation<'a>,
    /// The last cache that one of them has written.
    cache: Option<CacheId>,
    /// As in [`Heads`].
    lag: i32,
}

/// An entry of `per_layer_config`: the head sizes of a layer that differs from the others.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct LayerConfig {
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
}

fn forward(model: &Builder) -> Result<ValueId> {
    let settings = model.settings;
    // Only an image's rows see each other both ways.
    settings.allow_only("use_bidirectional_attention", "vision")?;
    let first_sharing = model.layer_count.saturating_sub(settings.get("num_kv_shared_layers")?.unwrap_or(0));
    let x = model.embed((model.width as f32).sqrt())?;
    let x = layers(model, KvSharing { first_sharing, caches: [None; 2], lag: 0 }, layer_embeddings(model, x)?, x)?;
    gemma3::capped_head(model, x)
}

/// KV sharing: which layers read an earlier layer's cache instead of writing their own.
pub struct KvSharing {
    /// The first layer that writes no cache.
    pub first_sharing: usize,
    /// The caches to read until a layer has written one: for full attention, and for the sliding window.
    pub caches: [Option<CacheId>; 2],
    /// As in [`Heads`].
    pub lag: i32,
}

/// `x` through all layers.
pub fn layers(
    model: &Builder,
    sharing: KvSharing,
    mut layer_embeddings: Option<ValueId>,
    mut x: ValueId,
) -> Result<ValueId> {
    let settings = model.settings;
    let KvSharing { first_sharing, caches, lag } = sharing;
    let activation = gemma3::activation(settings)?;
    let [global, local] = gemma3::rotations(settings)?;
    let mut full = AttentionKind { slides: false, rotation: global, cache: caches[0], lag };
    let mut sliding = AttentionKind { slides: true, rotation: local, cache: caches[1], lag };
    let layer_configs = layer_configs(settings)?;
    for layer in model.layers() {
        let shares_kv = layer.index() >= first_sharing;
        if shares_kv {
            // No cache is written from here on.
            x = layer.keep_wanted(x);
            layer_embeddings = layer_embeddings.map(|all| layer.keep_wanted(all));
        }
        let kind = if slides(&layer)? { &mut sliding } else { &mut full };
        let own = layer_configs.as_ref().map(|listed| listed.get(&layer.index()).copied().unwrap_or_default());
        let attended = attention(&layer, kind, own, shares_kv, layer.attention_norm(x)?)?;
        x = layer.add(x, layer.norm("post_attention_norm", attended)?);

        let widening = if shares_kv && settings.flag("use_double_wide_mlp")? { 2 } else { 1 };
        let dense = Ffn { width: layer.size("intermediate_size")?.saturating_mul(widening), activation };
        let fed = if layer.has_in_gguf(ROUTER).unwrap_or(settings.flag("enable_moe_block")?) {
            mixture(&layer, dense, x)?
        } else {
            layer.dense(dense, layer.ffn_norm(x)?)?
        };
        x = layer.add(x, layer.norm("post_ffw_norm", fed)?);

        if let Some(all) = layer_embeddings {
            x = layer.add(x, gated_embedding(&layer, activation, all, x)?);
        }
        if layer.has_in_gguf("layer_output_scale.weight").unwrap_or(true) {
            x = layer.node(Op::Scale(layer.bind(layer.vector("layer_output_scale", Role::Norm, 1))?), &[x]);
        }
    }
    Ok(x)
}

/// Every layer's embedding side by side, times √2: a row of a table, plus a projection of the usual embedding `x`.
fn layer_embeddings(model: &Builder, x: ValueId) -> Result<Option<ValueId>> {
    let Some(width) = model.settings.nonzero::<usize>("hidden_size_per_layer_input")? else { return Ok(None) };
    model.settings.allow_only("vocab_size_per_layer_input", model.vocabulary)?;
    let all = width.saturating_mul(model.layer_count);
    within("size of all per-layer embeddings", all, MAX_WIDTH)?;
    let table = model.bind(model.matrix("per_layer_token_embd", Role::Embedding, [model.vocabulary, all]))?;
    let looked_up = model.node(Op::Embed { table, scale: (width as f32).sqrt() }, &[]);

    model.layer(0).enter(UnitKind::Attention);
    let projection = model.bind(model.matrix("per_layer_model_proj", Role::Ffn, [all, model.width]))?;
    let projected = model.product(projection, (model.width as f32).sqrt().recip(), x);
    let normed = model.head_norm(Some("per_layer_proj_norm"), width, projected)?;
    Ok(Some(model.add(normed, looked_up)))
}

/// The layer's part of `all` the embeddings, gated by `x`.
fn gated_embedding(layer: &Builder, activation: Activation, all: ValueId, x: ValueId) -> Result<ValueId> {
    let width = layer.width_of(all) / layer.layer_count;
    let own = layer.chunk(layer.index(), width, all);
    let gated = layer.node(Op::Activate(activation), &[layer.linear("inp_gate", Role::Ffn, width, x)?, own]);
    let projection = layer.bind(layer.matrix("proj", Role::Ffn, [layer.width, width]))?;
    layer.norm("post_norm", layer.product(projection, std::f32::consts::FRAC_1_SQRT_2, gated))
}

fn slides(layer: &Builder) -> Result<bool> {
    // transformers gives the last layer no window, whatever is listed.
    let may_slide = layer.settings.is_gguf() || layer.index() + 1 < layer.layer_count;
    Ok(gemma3::slides(layer, "{arch}.attention.sliding_window_pattern")? && may_slide)
}

fn attention(
    layer: &Builder,
    kind: &mut AttentionKind,
    own: Option<LayerConfig>,
    shares_kv: bool,
    x: ValueId,
) -> Result<ValueId> {
    let (settings, slides) = (layer.settings, kind.slides);
    let window = if slides { layer.window(Some(settings.require("sliding_window")?), true)? } else { None };
    let (kv_heads, head_dim) = head_sizes(layer, own, slides)?;
    let rotation = for_head_size(kind.rotation.clone(), head_dim)?;
    let heads = Heads {
        scale: 1.0,
        window,
        lag: kind.lag,
        is_causal: !(slides && sees_images_whole(layer)?),
        head_norms: true,
        ..Heads::sized(layer, &rotation, kv_heads, head_dim)?
    };
    let parts @ [q, k, v] = heads.qkv();

    if shares_kv {
        // Published files hold these all the same.
        for stem in [k.0, v.0, "attn_k_norm"] {
            layer.skip(stem);
        }
        let lacking = || Problem::Invalid(format!("layer {} has no earlier cache of its kind to share", layer.index()));
        let cache = kind.cache.ok_or_else(lacking)?;
        let projections = vec![layer.projection(q, &parts, heads.input_biases, x)?];
        let q = layer.node(Op::Linear { projections, scale: 1.0 }, &[x]);
        return layer.attention_output(heads.output_bias, layer.attend_to(&heads, q, cache)?);
    }
    let has_values = if settings.is_gguf() {
        ["attn_v.weight", "attn_qkv.weight"].into_iter().any(|name| layer.has_in_gguf(name) == Some(true))
    } else {
        slides || !settings.flag("attention_k_eq_v")?
    };
    let [q, k, v] = if has_values {
        layer.project(parts, heads.input_biases, x)?
    } else {
        let [q, k] = layer.project([q, k], heads.input_biases, x)?;
        [q, k, k]
    };
    let v = layer.head_norm(None, head_dim, v)?;
    let attended = layer.attend(&heads, [q, k, v])?;
    kind.cache = Some(layer.latest_cache());
    layer.attention_output(heads.output_bias, attended)
}

/// Whether attention within an image is bidirectional. GGUF has no key for it, but only E2B and E4B are causal, and
/// they alone have per-layer embeddings.
fn sees_images_whole(layer: &Builder) -> Result<bool> {
    let settings = layer.settings;
    let is_bidirectional = if settings.is_gguf() {
        settings.nonzero::<usize>("hidden_size_per_layer_input")?.is_none()
    } else {
        settings.get::<String>("use_bidirectional_attention")?.is_some()
    };
    Ok(layer.takes_images() && is_bidirectional)
}

/// Newer files list these. Published ones state the sizes of the layers without a window instead.
fn layer_configs(settings: &ModelSettings) -> Result<Option<BTreeMap<usize, LayerConfig>>> {
    let listed: BTreeMap<String, LayerConfig> = settings.get("per_layer_config")?.unwrap_or_default();
    let numbered = listed.into_iter().map(|(key, own)| match key.parse() {
        Ok(index) => Ok((index, own)),
        Err(_) => Err(Problem::Unsupported(format!("the key `{key}` in `per_layer_config`"))),
    });
    settings.stated.value("per_layer_config").map(|_| numbered.collect()).transpose()
}

/// A layer's number of KV heads, and their size.
fn head_sizes(layer: &Builder, own: Option<LayerConfig>, slides: bool) -> Result<(Option<usize>, usize)> {
    let settings = layer.settings;
    let own = match own {
        Some(own) => own,
        None if slides => LayerConfig::default(),
        None => {
            let keys_are_values = settings.flag("attention_k_eq_v")?;
            let num_key_value_heads = settings.get("num_global_key_value_heads")?.filter(|_| keys_are_values);
            LayerConfig { num_key_value_heads, head_dim: Some(settings.require("global_head_dim")?) }
        }
    };
    let head_dim = own.head_dim.map_or_else(|| settings.require("head_dim"), Ok)?;
    let ending = if slides { "_swa" } else { "" };
    settings.allow_only(&format!("{{arch}}.attention.value_length{ending}"), head_dim)?;
    settings.allow_only(&format!("{{arch}}.rope.dimension_count{ending}"), head_dim)?;
    Ok((own.num_key_value_heads.or(settings.item("num_key_value_heads", layer.index())?), head_dim))
}

/// Resolves proportional RoPE, whose pairs span the whole head, though only the first few rotate.
fn for_head_size(mut rotation: Rotation, head_dim: usize) -> Result<Rotation> {
    /// GGUF's divisor for a pair that stands still.
    const STILL: f32 = 1e30;
    if rotation.kind == "proportional" {
        within("head_dim", head_dim, offload_kernels::Attention::MAX_HEAD_DIM)?;
        let turning = (rotation.section.get("partial_rotary_factor")?.unwrap_or(1.0) * head_dim as f64 / 2.0) as usize;
        rotation.divisors = (0..head_dim / 2).map(|pair| if pair < turning { 1.0 } else { STILL }).collect();
        rotation.factor = rotation.section.get("factor")?.unwrap_or(1.0);
        rotation.kind = "linear".into();
    }
    // A sine that is merely tiny would make subnormal products, which are slow.
    for divisor in &mut rotation.divisors {
        if *divisor >= STILL {
            *divisor = f32::INFINITY;
        }
    }
    Ok(rotation)
}

/// The sum of a dense network and routed experts, each between norms of its own.
fn mixture(layer: &Builder, dense: Ffn, x: ValueId) -> Result<ValueId> {
    let normed = layer.ffn_norm(x)?;
    let mut experts = Experts::read(layer, "moe_intermediate_size", true)?;
    experts.ffn.activation = dense.activation;
    let mut router = layer.router(&experts)?;
    if let Op::Route { logit_scale, expert_scales, routing, .. } = &mut router {
        *logit_scale = (layer.width as f32).sqrt().recip();
        *expert_scales = Some(layer.bind(layer.vector("exp_probs_scale", Role::Router, routing.experts))?);
    }
    let choices = layer.node(router, &[layer.norm("ffn_gate_inp_norm", x)?]);
    let routed = layer.chosen_experts(&experts, layer.norm("pre_ffw_norm_2", x)?, choices)?;
    let fed = layer.norm("post_ffw_norm_1", layer.dense(dense, normed)?)?;
    Ok(layer.add(fed, layer.norm("post_ffw_norm_2", routed)?))
}

const SAFETENSORS: &[TensorMapping] = &[
    plain(&["post_attention_norm"], "post_attention_layernorm.weight"),
    plain(&["ffn_norm"], "pre_feedforward_layernorm.weight"),
    plain(&["post_ffw_norm"], "post_feedforward_layernorm.weight"),
    plain(&["layer_output_scale"], "layer_scalar"),
    plain(&["per_layer_token_embd"], "{root}embed_tokens_per_layer.weight"),
    plain(&["per_layer_model_proj"], "{root}per_layer_model_projection.weight"),
    plain(&["per_layer_proj_norm"], "{root}per_layer_projection_norm.weight"),
    plain(&["inp_gate"], "per_layer_input_gate.weight"),
    plain(&["proj"], "per_layer_projection.weight"),
    plain(&["post_norm"], "post_per_layer_input_norm.weight"),
    plain(&["ffn_gate_inp_norm"], "router.scale"),
    plain(&["ffn_gate_inp"], "router.proj.weight"),
    plain(&["exp_probs_scale"], "router.per_expert_scale"),
    plain(&["pre_ffw_norm_2"], "pre_feedforward_layernorm_2.weight"),
    plain(GATE_UP, "experts.gate_up_proj"),
    plain(&["ffn_down_exps"], "experts.down_proj"),
    laid_out(ROUTED, "experts.{expert}.{part}_proj.weight", TensorLayout::PerExpert),
    plain(&["post_ffw_norm_1"], "post_feedforward_layernorm_1.weight"),
    plain(&["post_ffw_norm_2"], "post_feedforward_layernorm_2.weight"),
];
