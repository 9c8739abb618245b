//! Ling 3.0: Kimi delta attention, with gated latent attention in every few layers, and DeepSeek V3's experts.

use super::*;

pub const V3: Family = Family {
    names: &["bailing_hybrid", CLASSES[0], CLASSES[1]],
    architecture: Some("bailingmoe3"),
    forward,
    head: Some(DraftHead { exceptions: &[plain(&[HEAD_NORM], "layer_output_norm.weight")], ..DraftHead::new(head) }),
    defaults: || {
        json!({
            "rope_theta": 6e6, "layer_group_size": 6, "linear_head_dim": 128, "kda_lower_bound": -5,
            "first_k_dense_replace": 2, "n_group": 8, "topk_group": 4,
            "norm_topk_prob": true, "routed_scaling_factor": 2.5, "n_shared_experts": 1,
        })
    },
    aliases: &[
        // When it saves a model, transformers puts the rotary size under `head_dim`.
        ("linear_head_dim", &["linear_head_dim", "head_dim", "{arch}.kda.head_dim"]),
        ("short_conv_kernel_size", &["{arch}.ssm.conv_kernel"]),
        ("kda_safe_gate", &["{arch}.kda.safe_gate"]),
        ("kda_lower_bound", &["{arch}.kda.gate_lower_bound"]),
        ("expert_swiglu_limit_list", &["{arch}.swiglu_clamp_exp"]),
        ("share_expert_swiglu_limit_list", &["{arch}.swiglu_clamp_shexp"]),
    ],
    safetensors: SAFETENSORS,
    gguf: &[plain(&["ssm_alpha"], "ssm_f_a.weight"), plain(&["attn_gate"], "ssm_g_a.weight")],
    attention_modules: &["attention", "self_attn"],
    ..llama::LLAMA
};

/// Ling 2.5 and 2.6 have the same `model_type`, and another linear attention.
const CLASSES: [&str; 2] = ["BailingMoeV3ForCausalLM", "BailingHybridForCausalLM"];

fn forward(model: &Builder) -> Result<ValueId> {
    let settings = model.settings;
    if let Some(class) = settings.item::<String>("architectures", 0)?.filter(|class| !CLASSES.contains(&&**class)) {
        return Err(Problem::Unsupported(format!("the architecture `{class}`")));
    }
    settings.allow_only("no_kda_lora", true)?;
    settings.allow_only("gated_attention_proj_granularity_type", "head_wise")?;
    settings.allow_only("score_function", "sigmoid")?;
    settings.allow_only("rope_interleave", true)?;
    settings.allow_only("short_conv_kernel_size", Delta::TAPS)?;
    settings.ignore(&["partial_rotary_factor", "n_shared_experts"]);
    let rotation = Rotation::read(settings, Pairing::Neighbours)?;

    let mut x = model.embed(1.0)?;
    for layer in model.layers() {
        let normed = layer.attention_norm(x)?;
        let mixed = if layer.is_recurrent("layer_group_size")? {
            kimi_delta_attention(&layer, normed)?
        } else {
            layer.latent_attention(LatentKind::Gated, &rotation, normed)?
        };
        x = add_feed_forward(&layer, layer.add(x, mixed))?;
    }
    model.head(x, 1.0)
}

fn head(layer: &Builder) -> Result<ValueId> {
    let rotation = Rotation::read(layer.settings, Pairing::Neighbours)?;
    let x = layer.head_input()?;
    let attended = layer.latent_attention(LatentKind::Gated, &rotation, layer.attention_norm(x)?)?;
    layer.head_output(add_feed_forward(layer, layer.add(x, attended))?)
}

fn add_feed_forward(layer: &Builder, x: ValueId) -> Result<ValueId> {
    if deepseek::is_dense(layer)? {
        return Ok(layer.add(x, layer.swiglu(layer.ffn_norm(x)?)?));
    }
    let mut experts = deepseek::experts(layer, true)?;
    experts.ffn.activation = limited(layer, "expert_swiglu_limit_list")?;
    deepseek::add_mixture(layer, &experts, limited(layer, "share_expert_swiglu_limit_list")?, x)
}

fn kimi_delta_attention(layer: &Builder, x: ValueId) -> Result<ValueId> {
    let heads = layer.size("num_attention_heads")?;
    let dim = layer.settings.require("linear_head_dim")?;
    let is_bounded = layer.settings.get("kda_safe_gate")?.unwrap_or(true);
    let decay_floor = is_bounded.then(|| layer.settings.require("kda_lower_bound")).transpose()?;
    layer.delta_attention(kimi_shape(heads, dim, decay_floor), x)
}

/// The shape of Kimi delta attention, whose keys and values are both `dim` wide.
pub fn kimi_shape(heads: usize, dim: usize, decay_floor: Option<f32>) -> Delta {
    Delta {
        heads,
        key_heads: heads,
        key_dim: dim,
        value_dim: dim,
        tiled: false,
        channel_decay: true,
        decay_floor,
        silu_gate: false,
        is_mamba: false,
    }
}

/// SwiGLU, clamped by the layer's entry in the setting `name`. Zero means no limit.
pub fn limited(layer: &Builder, name: &str) -> Result<Activation> {
    let limit = layer.settings.item(name, layer.index())?.filter(|&limit| limit != 0.0);
    Ok(Activation { limit: limit.unwrap_or(f32::MAX), ..Activation::SILU })
}

/// The published names, then those that transformers can save.
const SAFETENSORS: &[TensorMapping] = &[
    plain(&["token_embd"], "{root}word_embeddings.weight"),
    plain(&["attn_output"], "{attention}.dense.{kind}"),
    plain(&["attn_gate"], "{attention}.g_proj.weight"),
    plain(CONVOLUTIONS, "{attention}.{part}_conv1d.weight"),
    plain(&["ssm_alpha"], "{attention}.f_proj.weight"),
    plain(&["ssm_beta"], "{attention}.b_proj.weight"),
    plain(&["ssm_dt"], "{attention}.dt_bias"),
    laid_out(&["ssm_a"], "{attention}.A_log", TensorLayout::Mapped(f32::exp)),
    plain(&["ssm_norm"], "{attention}.o_norm.weight"),
    plain(&["exp_probs_b"], "mlp.gate.expert_bias"),
    plain(CONVOLUTIONS, "{attention}.conv1d.weight"),
    plain(&["ssm_alpha"], "{attention}.forget_gate.f_proj.weight"),
    plain(&["ssm_dt"], "{attention}.forget_gate.dt_bias"),
    laid_out(&["ssm_a"], "{attention}.forget_gate.A_log", TensorLayout::Mapped(f32::exp)),
];
