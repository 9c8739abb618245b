//! Laguna: a softplus gate on attention's output, and sliding-window layers with their own head count and RoPE. Experts
//! are routed by biased sigmoids, beside a shared one.

use super::*;

pub const LAGUNA: Family = Family {
    names: &["laguna"],
    architecture: Some("laguna"),
    forward,
    defaults: || {
        let rope = json!({
            "full_attention": { "rope_theta": 5e5, "partial_rotary_factor": 0.5 },
            "sliding_attention": { "rope_theta": 1e4, "partial_rotary_factor": 1.0 },
        });
        json!({ "head_dim": 128, "sliding_window": 512, "first_k_dense_replace": 1, "rope_parameters": rope })
    },
    aliases: &[
        ("num_attention_heads", &["num_attention_heads_per_layer", "num_attention_heads"]),
        ("routed_scaling_factor", &["moe_routed_scaling_factor"]),
        ("sliding_window", &["{arch}.attention.sliding_window"]),
        // Some models state a factor of one, which elsewhere would count as none.
        ("attention_factor", &["{arch}.rope.scaling.yarn_attn_factor"]),
    ],
    safetensors: &[
        plain(&["attn_gate"], "self_attn.g_proj.weight"),
        plain(&["exp_probs_b"], "mlp.experts.e_score_correction_bias"),
        plain(SHARED, "mlp.shared_expert.{part}_proj.weight"),
    ],
    ..llama::LLAMA
};

/// In GGUF, the first layer of each such period has full attention, and the others any sliding window.
const GGUF_PERIOD: usize = 4;
const WINDOW_THETA: &str = "{arch}.rope.freq_base_swa";
const WINDOW_ROTARY: &str = "{arch}.rope.dimension_count_swa";

fn forward(model: &Builder) -> Result<ValueId> {
    check_settings(model.settings)?;
    let mut x = model.embed(1.0)?;
    for layer in model.layers() {
        x = layer.add(x, gated_attention(&layer, layer.attention_norm(x)?)?);

        let normed = layer.ffn_norm(x)?;
        if deepseek::is_dense(&layer)? {
            x = layer.add(x, layer.swiglu(normed)?);
        } else {
            let routed = layer.experts(&experts(&layer)?, normed)?;
            let width = layer.shared_width("shared_expert_intermediate_size")?;
            x = layer.add(x, layer.shared_expert(Ffn::silu(width), normed)?);
            x = layer.add(x, routed);
        }
    }
    model.head(x, 1.0)
}

/// Refuses the variants that no published model has.
fn check_settings(settings: &ModelSettings) -> Result<()> {
    settings.allow_only("attention_bias", false)?;
    settings.allow_only("norm_topk_prob", true)?;
    settings.allow_only("moe_router_logit_softcapping", 0)?;
    settings.allow_only("moe_apply_router_weight_on_input", false)?;
    settings.allow_only("{arch}.expert_gating_func", 2)?;
    settings.allow_only("{arch}.attention.sliding_window_pattern", GGUF_PERIOD)?;
    // These may describe a kind of layer that the model lacks.
    settings.ignore(&ATTENTION_TYPES);
    settings.ignore(&[WINDOW_THETA, WINDOW_ROTARY, "shared_expert_intermediate_size"]);
    Ok(())
}

fn gated_attention(layer: &Builder, x: ValueId) -> Result<ValueId> {
    let settings = layer.settings;
    let size = settings.nonzero("sliding_window")?;
    let slides_in_gguf = settings.is_gguf() && size.is_some() && !layer.index().is_multiple_of(GGUF_PERIOD);
    let slides = layer.is_listed_as_sliding()?.unwrap_or(slides_in_gguf);

    let rotation = rotation(settings, slides)?;
    let usual = Heads::partly_rotated(layer, &rotation)?;
    let rotary = settings.get(WINDOW_ROTARY)?.filter(|_| slides).unwrap_or(usual.rotary);
    let heads = Heads { window: layer.window(size, slides)?, rotary, head_norms: true, ..usual };

    let [q, k, v] = heads.qkv();
    let [q, k, v, gates] = layer.project([q, k, v, ("attn_gate", gate_count(layer, &heads)?)], false, x)?;
    let attended = layer.attend(&heads, [q, k, v])?;
    layer.attention_output(false, layer.node(Op::SoftplusGate, &[attended, gates]))
}

fn rotation<'a>(settings: &ModelSettings<'a>, slides: bool) -> Result<Rotation<'a>> {
    let section = settings.section(&["rope_parameters"])?.section(&[ATTENTION_TYPES[usize::from(slides)]])?;
    let theta = section.require("rope_theta")?;
    let stated = Rotation::with_theta(settings, section, Pairing::Halves, theta)?;
    if !(slides && settings.is_gguf()) {
        return Ok(stated);
    }
    // GGUF's scaling is that of the layers without a window.
    let theta = settings.get(WINDOW_THETA)?.unwrap_or(theta);
    Ok(stated.unscaled(theta))
}

/// There is a gate for each head, or for each value.
fn gate_count(layer: &Builder, heads: &Heads) -> Result<usize> {
    let values = heads.heads * heads.head_dim;
    let is_by_value = match layer.settings.get::<Value>("gating")? {
        None => layer.outputs_in_gguf("attn_gate.weight") == Some(values),
        Some(kind) if kind == true || kind == "per-head" => false,
        Some(kind) if kind == "per-element" => true,
        Some(other) => return Err(Problem::Unsupported(format!("the setting `gating` = {other}"))),
    };
    Ok(if is_by_value { values } else { heads.heads })
}

fn experts(layer: &Builder) -> Result<Experts> {
    let mut experts = Experts::read(layer, "moe_intermediate_size", true)?.by_biased_sigmoid();
    experts.routing.scale = layer.settings.nonzero("routed_scaling_factor")?.unwrap_or(1.0);
    Ok(experts)
}
