//! DeepSeek V2 and V3, and Kimi K2, which is V3 in other sizes: latent attention, grouped routing, shared experts.

use super::*;

pub const V2: Family = Family {
    names: &["deepseek_v2"],
    architecture: Some("deepseek2"),
    forward,
    defaults: || json!({ "topk_method": "greedy", "n_shared_experts": 2 }),
    aliases: &[YARN_TENTH],
    ..llama::LLAMA
};
pub const V3: Family = Family {
    names: &["deepseek_v3", "kimi_k2", "kimi_k25"],
    gguf_mark: Some(SELECTION_BIAS),
    head: Some(HEAD),
    defaults: || {
        json!({
            "first_k_dense_replace": 3, "n_group": 8, "topk_group": 4,
            "norm_topk_prob": true, "routed_scaling_factor": 2.5, "n_shared_experts": 1,
        })
    },
    ..V2
};

pub const HEAD: DraftHead = DraftHead::new(head);
pub const YARN_TENTH: (&str, &[&str]) = ("yarn_log_multiplier", &["{arch}.rope.scaling.yarn_log_multiplier"]);
const SELECTION_BIAS: &str = "exp_probs_b.bias";

pub fn forward(model: &Builder) -> Result<ValueId> {
    let settings = model.settings;
    let is_v3 = model.settings.family.name() != "deepseek_v2";
    settings.allow_only("moe_layer_freq", 1)?;
    settings.ignore(&["n_shared_experts"]);
    let rotation = rotation(settings, is_v3)?;
    let mut x = model.embed(1.0)?;
    for layer in model.layers() {
        x = decoder_layer(&layer, &rotation, is_v3, x)?;
    }
    model.head(x, 1.0)
}

fn head(layer: &Builder) -> Result<ValueId> {
    let rotation = rotation(layer.settings, true)?;
    let x = decoder_layer(layer, &rotation, true, layer.head_input()?)?;
    layer.head_output(x)
}

fn rotation<'a>(settings: &ModelSettings<'a>, is_v3: bool) -> Result<Rotation<'a>> {
    let is_interleaved = !is_v3 || settings.get("rope_interleave")?.unwrap_or(true);
    Rotation::read(settings, if is_interleaved { Pairing::Neighbours } else { Pairing::Halves })
}

pub fn decoder_layer(layer: &Builder, rotation: &Rotation, is_v3: bool, x: ValueId) -> Result<ValueId> {
    let attended = layer.latent_attention(LatentKind::Plain, rotation, layer.attention_norm(x)?)?;
    add_feed_forward(layer, is_v3, layer.add(x, attended))
}

/// Adds the layer's feed-forward block, dense or a mixture of experts, to `x`.
pub fn add_feed_forward(layer: &Builder, is_v3: bool, x: ValueId) -> Result<ValueId> {
    if is_dense(layer)? {
        return Ok(layer.add(x, layer.swiglu(layer.ffn_norm(x)?)?));
    }
    add_mixture(layer, &experts(layer, is_v3)?, Activation::SILU, x)
}

/// Whether a layer lacks experts. Unless the layers are listed, the first few do.
pub fn is_dense(layer: &Builder) -> Result<bool> {
    let dense_layers = layer.settings.get("first_k_dense_replace")?.unwrap_or(0);
    Ok(layer.is_listed_as("mlp_layer_types", ["sparse", "dense"])?.unwrap_or(layer.index() < dense_layers))
}

/// Adds the routed experts and the shared ones, which have this `activation`, to `x`.
pub fn add_mixture(layer: &Builder, experts: &Experts, activation: Activation, mut x: ValueId) -> Result<ValueId> {
    let normed = layer.ffn_norm(x)?;
    let routed = layer.experts(experts, normed)?;
    if let Some(shared) = shared_experts(layer, experts, activation, normed)? {
        x = layer.add(x, shared);
    }
    Ok(layer.add(x, routed))
}

/// The output of the shared experts, if there are any.
pub fn shared_experts(
    layer: &Builder,
    experts: &Experts,
    activation: Activation,
    x: ValueId,
) -> Result<Option<ValueId>> {
    let shared_count: usize = layer.settings.get("n_shared_experts")?.unwrap_or(0);
    let width = layer.shared_width_in_gguf().unwrap_or(experts.ffn.width.saturating_mul(shared_count));
    (width > 0).then(|| layer.shared_expert(Ffn { width, activation }, x)).transpose()
}

/// V2 scores experts with a softmax, and ranks a group by its best. V3 takes the sigmoid, and a group's best two.
pub fn experts(layer: &Builder, is_v3: bool) -> Result<Experts> {
    let settings = layer.settings;
    let selection_bias = layer.has_in_gguf(SELECTION_BIAS).unwrap_or(is_v3);
    let (scoring, ranked_by) = match (settings.nonzero::<usize>("{arch}.expert_gating_func")?, selection_bias) {
        (Some(1), _) | (None, false) => (Scoring::Softmax, 1),
        (Some(2), _) | (None, true) => (Scoring::Sigmoid, 2),
        (Some(other), _) => return Err(Problem::Unsupported(format!("the `expert_gating_func` {other}"))),
    };
    settings.allow_only("scoring_func", if is_v3 { "sigmoid" } else { "softmax" })?;
    if !is_v3 && !settings.is_gguf() {
        // DeepSeek's own code and transformers disagree on what it does.
        settings.allow_only("norm_topk_prob", false)?;
    }
    let count = match (is_v3, settings.get::<String>("topk_method")?.as_deref()) {
        (_, None) | (true, Some("noaux_tc")) => settings.get("n_group")?.unwrap_or(1),
        (false, Some("group_limited_greedy")) => settings.require("n_group")?,
        (false, Some("greedy")) => 1,
        (_, Some(other)) => return Err(Problem::Unsupported(format!("the `topk_method` `{other}`"))),
    };
    let groups = groups(settings, count, ranked_by)?;
    let scale = settings.nonzero("routed_scaling_factor")?.unwrap_or(1.0);
    let experts = Experts::read(layer, "moe_intermediate_size", settings.flag("norm_topk_prob")?)?;
    Ok(Experts { routing: Routing { scoring, groups, scale, ..experts.routing }, selection_bias, ..experts })
}

/// The groups of experts, if there are several.
pub fn groups(settings: &ModelSettings, count: usize, ranked_by: usize) -> Result<Option<ExpertGroups>> {
    let used = (count > 1).then(|| settings.require("topk_group")).transpose()?;
    Ok(used.map(|used| ExpertGroups { count, used, ranked_by }))
}
