//! Step 3.5, and the text model of 3.7: a gate for each head, and sliding-window layers with their own head count and
//! RoPE. Experts are routed by biased sigmoids, and some layers clamp their activations.

use super::*;

pub const FLASH: Family = Family {
    names: &["step3p5", "step3p7"],
    architecture: Some("step35"),
    forward,
    defaults: || {
        json!({
            "rms_norm_eps": 1e-5, "head_dim": 128, "max_position_embeddings": 128_000, "norm_expert_weight": true,
        })
    },
    aliases: &[
        ("num_key_value_heads", &["num_attention_groups", "num_key_value_heads"]),
        ("num_local_experts", &["moe_num_experts", "n_routed_experts", "num_local_experts"]),
        ("num_experts_per_tok", &["moe_top_k", "num_experts_per_tok"]),
        ("norm_topk_prob", &["norm_expert_weight"]),
        ("routed_scaling_factor", &["moe_router_scaling_factor"]),
        ("share_expert_dim", &["share_expert_dim", "share_expert_dims"]),
        ("sliding_window", &["{arch}.attention.sliding_window"]),
        ("swiglu_limits", &["{arch}.swiglu_clamp_exp"]),
        ("swiglu_limits_shared", &["{arch}.swiglu_clamp_shexp"]),
    ],
    safetensors: &[
        laid_out(&["output_norm"], "{root}norm.weight", PLUS_ONE),
        laid_out(&["attn_norm"], "input_layernorm.weight", PLUS_ONE),
        laid_out(&["ffn_norm"], "post_attention_layernorm.weight", PLUS_ONE),
        laid_out(HEAD_NORMS, "self_attn.{part}_norm.weight", PLUS_ONE),
        plain(&["attn_gate"], "self_attn.g_proj.weight"),
        plain(&["ffn_gate_inp"], "moe.gate.weight"),
        plain(&["exp_probs_b"], "moe.router_bias"),
        plain(ROUTED, "moe.{part}_proj.weight"),
        plain(SHARED, "share_expert.{part}_proj.weight"),
    ],
    ..llama::LLAMA
};

fn forward(model: &Builder) -> Result<ValueId> {
    let settings = model.settings;
    check_settings(settings)?;
    let sparse_layers = sparse_layers(settings)?;
    let full = AttentionSettings::read(settings, false)?;
    let sliding = AttentionSettings::read(settings, true)?;

    let mut x = model.embed(1.0)?;
    for layer in model.layers() {
        let kind = if slides(&layer)? { &sliding } else { &full };
        x = layer.add(x, gated_attention(&layer, kind, layer.attention_norm(x)?)?);

        let normed = layer.ffn_norm(x)?;
        let activation = ling::limited(&layer, "swiglu_limits_shared")?;
        if is_sparse(&layer, sparse_layers.as_deref())? {
            let routed = layer.experts(&experts(&layer)?, normed)?;
            let width = layer.shared_width("share_expert_dim")?;
            x = layer.add(x, layer.shared_expert(Ffn { width, activation }, normed)?);
            x = layer.add(x, routed);
        } else {
            x = layer.add(x, layer.dense(Ffn { width: layer.size("intermediate_size")?, activation }, normed)?);
        }
    }
    model.head(x, 1.0)
}

/// Refuses the variants that no published model has, unless their tensors would show them.
fn check_settings(settings: &ModelSettings) -> Result<()> {
    settings.allow_only("zero_centered", true)?;
    settings.allow_only("sink", false)?;
    settings.allow_only("attention_bias", false)?;
    settings.allow_only("use_rope_layers", json!([]))?;
    settings.allow_only("yarn_only_types", json!(["full_attention"]))?;
    settings.allow_only("moe_router_activation", "sigmoid")?;
    settings.allow_only("{arch}.expert_gating_func", 2)?;
    // Whatever a file calls the activation, it is SiLU with the layer's limit.
    settings.ignore(&["hidden_act"]);
    Ok(())
}

/// The settings of all sliding-window layers, or of all full-attention layers.
struct AttentionSettings<'a> {
    slides: bool,
    /// The section of the settings that describes their rotation.
    rope: ModelSettings<'a>,
    /// Their numbers of heads and of KV heads, where those are not the model's.
    heads: Option<usize>,
    kv_heads: Option<usize>,
}

impl<'a> AttentionSettings<'a> {
    fn read(settings: &ModelSettings<'a>, slides: bool) -> Result<Self> {
        let own = settings.section(&["rope_parameters"])?.section(&[ATTENTION_TYPES[usize::from(slides)]])?;
        // Published files state one scaling, which is that of the layers without a window.
        let is_stated = own.get::<String>("rope_type")?.is_some();
        let rope = if slides || is_stated { own } else { settings.rope_section()? };
        // GGUF lists the heads of each layer.
        if !slides || settings.is_gguf() {
            return Ok(AttentionSettings { slides, rope, heads: None, kv_heads: None });
        }
        let other = settings.section(&["attention_other_setting"])?;
        other.allow_only("head_dim", settings.require::<usize>("head_dim")?)?;
        let heads = settings.get("num_sliding_attention_heads")?.or(other.get("num_attention_heads")?);
        Ok(AttentionSettings { slides, rope, heads, kv_heads: other.get("num_key_value_heads")? })
    }

    /// A layer's rotation, and the share of each head that it rotates.
    fn rotation(&self, layer: &Builder) -> Result<(Rotation<'a>, f64)> {
        let settings = layer.settings;
        let stated_theta = |section: &ModelSettings| section.item("rope_theta", layer.index());
        let theta = stated_theta(&self.rope)?.or(stated_theta(settings)?).unwrap_or(1e4);
        let rotation = Rotation::with_theta(settings, self.rope.clone(), Pairing::Halves, theta)?;
        if !settings.is_gguf() {
            let listed = settings.item("partial_rotary_factors", layer.index())?;
            return Ok((rotation, self.rope.get("partial_rotary_factor")?.or(listed).unwrap_or(1.0)));
        }
        // GGUF has no keys for the shares.
        let local_theta = settings.get("{arch}.rope.freq_base_swa")?.unwrap_or(theta);
        if self.slides {
            return Ok((rotation.unscaled(local_theta), 1.0));
        }
        // Its divisors are padded to a whole head.
        let divisors = rotation.divisors[..rotation.divisors.len() / 2].to_vec();
        Ok((Rotation { divisors, ..rotation }, 0.5))
    }
}

fn slides(layer: &Builder) -> Result<bool> {
    if !layer.settings.is_gguf() {
        return Ok(layer.is_listed_as_sliding()?.unwrap_or(false));
    }
    // It holds flags or numbers.
    let name = "{arch}.attention.sliding_window_pattern";
    let pattern: Vec<Value> = layer.settings.require(name)?;
    let listed = pattern.get(layer.index()).ok_or_else(|| layer.settings.missing(name))?;
    Ok(*listed != false && *listed != 0)
}

fn gated_attention(layer: &Builder, kind: &AttentionSettings, x: ValueId) -> Result<ValueId> {
    let (rotation, rotary_share) = kind.rotation(layer)?;
    let usual = Heads::read(layer, &rotation)?.rotating(rotary_share);
    let heads = Heads {
        heads: kind.heads.unwrap_or(usual.heads),
        kv_heads: kind.kv_heads.unwrap_or(usual.kv_heads),
        scale: gemma3::stated_scale(layer.settings, usual.head_dim)?,
        window: layer.window(layer.settings.get("sliding_window")?, kind.slides)?,
        head_norms: true,
        ..usual
    };
    shared_evenly(heads.heads, "KV", heads.kv_heads)?;
    let [q, k, v] = heads.qkv();
    let [q, k, v, gates] = layer.project([q, k, v, ("attn_gate", heads.heads)], false, x)?;
    let attended = layer.attend(&heads, [q, k, v])?;
    layer.attention_output(false, layer.node(Op::Gate, &[attended, gates]))
}

/// The layers with experts, if they are stated as in published files: numbers between commas.
fn sparse_layers(settings: &ModelSettings) -> Result<Option<Vec<usize>>> {
    let name = "moe_layers_enum";
    let Some(Value::String(listed)) = settings.get(name)? else { return settings.get(name) };
    let numbers = listed.split(',').map(str::trim).filter(|number| !number.is_empty());
    let layers: Result<Vec<usize>, _> = numbers.map(str::parse).collect();
    layers.map(Some).map_err(|_| Problem::Invalid(format!("`{name}` is not a list of layers")))
}

fn is_sparse(layer: &Builder, sparse_layers: Option<&[usize]>) -> Result<bool> {
    /// How many layers are dense, if nothing says.
    const DENSE_LAYERS: usize = 3;
    if let Some(has_router) = layer.has_in_gguf(ROUTER) {
        return Ok(!deepseek::is_dense(layer)? && has_router);
    }
    let numbered = sparse_layers.map(|layers| layers.contains(&layer.index()));
    let listed = layer.is_listed_as("mlp_layer_types", ["dense", "sparse"])?;
    Ok(listed.or(numbered).unwrap_or(layer.index() >= DENSE_LAYERS))
}

fn experts(layer: &Builder) -> Result<Experts> {
    let settings = layer.settings;
    let mut experts =
        Experts::read(layer, "moe_intermediate_size", settings.flag("norm_topk_prob")?)?.by_biased_sigmoid();
    experts.routing.scale = settings.nonzero("routed_scaling_factor")?.unwrap_or(1.0);
    experts.ffn.activation = ling::limited(layer, "swiglu_limits")?;
    Ok(experts)
}
