//! Nemotron-H and Nemotron 3. Each layer is a single block: Mamba-2, attention without RoPE, or an ungated feed-forward
//! network or mixture of experts.

use super::*;

pub const DENSE: Family = Family {
    names: &["nemotron_h"],
    architecture: Some("nemotron_h"),
    forward,
    head: Some(DraftHead {
        prefixes: &["mtp.layers.0.", "mtp.layers.1."],
        exceptions: HEAD_TENSORS,
        ..DraftHead::new(head)
    }),
    defaults: || {
        json!({
            "layer_norm_epsilon": 1e-5, "head_dim": 128, "num_key_value_heads": 8, "norm_topk_prob": true,
            "mamba_num_heads": 128, "mamba_head_dim": 64, "ssm_state_size": 128, "mamba_n_groups": 8,
        })
    },
    aliases: &[
        ("rms_norm_eps", &["layer_norm_epsilon"]),
        ("rms_norm_eps", &["{arch}.attention.layer_norm_rms_epsilon", "{arch}.attention.layer_norm_epsilon"]),
        ("head_dim", &["head_dim", "attention_head_dim"]),
        ("mamba_n_heads", &["mamba_num_heads"]),
        ("mamba_d_head", &["mamba_head_dim"]),
        ("mamba_d_state", &["ssm_state_size"]),
        ("mamba_n_groups", &["mamba_n_groups", "n_groups"]),
        ("mamba_d_conv", &["mamba_d_conv", "conv_kernel"]),
        ("mamba_conv_bias", &["mamba_conv_bias", "use_conv_bias"]),
        ("mamba_proj_bias", &["use_bias"]),
        ("time_step_limit", &["mamba_dt_limit", "time_step_limit"]),
        ("moe_latent_size", &["{arch}.moe_latent_size"]),
    ],
    safetensors: SAFETENSORS,
    gguf: &[plain(&["ffn_norm"], "attn_norm.weight")],
    tensors_like: Some(&Family { gguf: MAMBA_IN_GGUF, ..llama::LLAMA }),
    attention_modules: &["mixer"],
    ..llama::LLAMA
};
/// Only GGUF tells the two apart.
pub const MIXTURE: Family = Family { architecture: Some("nemotron_h_moe"), ..DENSE };

/// The one block that a Nemotron layer consists of.
#[derive(Clone, Copy)]
enum LayerBlock {
    Mamba,
    Attention,
    Dense,
    Experts,
}

fn forward(model: &Builder) -> Result<ValueId> {
    let settings = model.settings;
    settings.allow_only("mlp_hidden_act", "relu2")?;
    settings.allow_only("mamba_hidden_act", "silu")?;
    settings.allow_only("sliding_window", Value::Null)?;
    // There is always one shared expert, of a width of its own.
    settings.ignore(&["n_shared_experts"]);
    let rotation = Rotation::none(settings)?;
    let blocks = blocks(model)?;
    let last_mixer = blocks.iter().rposition(|block| matches!(block, LayerBlock::Mamba | LayerBlock::Attention));
    let last_mixer = last_mixer.ok_or(Problem::Invalid("no layer has attention or Mamba".into()))?;

    let mut x = model.embed(1.0)?;
    for (layer, block) in model.layers().zip(blocks) {
        x = match block {
            LayerBlock::Mamba => layer.add(x, layer.mamba(layer.attention_norm(x)?)?),
            LayerBlock::Attention => add_attention(&layer, &rotation, x)?,
            LayerBlock::Dense => {
                let ffn = Ffn::squared_relu(layer.size("intermediate_size")?);
                layer.add(x, layer.dense(ffn, layer.ffn_norm(x)?)?)
            }
            LayerBlock::Experts => add_mixture(&layer, x)?,
        };
        if layer.index() == last_mixer {
            x = layer.keep_wanted(x);
        }
    }
    model.head(x, 1.0)
}

/// A block of attention, and one of experts.
fn head(layer: &Builder) -> Result<ValueId> {
    let x = add_attention(layer, &Rotation::none(layer.settings)?, layer.head_input()?)?;
    layer.head_output(add_mixture(layer, x)?)
}

fn add_attention(layer: &Builder, rotation: &Rotation, x: ValueId) -> Result<ValueId> {
    Ok(layer.add(x, layer.attention(&Heads::read(layer, rotation)?, layer.attention_norm(x)?)?))
}

/// DeepSeek V3's routing. The routed experts may work in a narrower, latent space.
fn add_mixture(layer: &Builder, x: ValueId) -> Result<ValueId> {
    let experts = deepseek::experts(layer, true)?;
    let experts = Experts { ffn: Ffn::squared_relu(experts.ffn.width), ..experts };
    let latent: Option<usize> = layer.settings.nonzero("moe_latent_size")?;
    let shared = layer.outputs_in_gguf("ffn_up_shexp.weight");
    let shared = shared.map_or_else(|| layer.size("moe_shared_expert_intermediate_size"), Ok)?;

    let normed = layer.ffn_norm(x)?;
    let choices = layer.node(layer.router(&experts)?, &[normed]);
    let mut input = normed;
    if let Some(latent) = latent {
        within("latent size of the experts", latent, layer.width)?;
        input = layer.linear("ffn_latent_down", Role::Ffn, latent, normed)?;
    }
    let mut routed = layer.chosen_experts(&experts, input, choices)?;
    let x = layer.add(x, layer.shared_expert(Ffn::squared_relu(shared), normed)?);
    if latent.is_some() {
        routed = layer.linear("ffn_latent_up", Role::Ffn, layer.width, routed)?;
    }
    Ok(layer.add(x, routed))
}

/// Each layer's block. A GGUF file shows it in its tensors, and a configuration lists words or letters.
fn blocks(model: &Builder) -> Result<Vec<LayerBlock>> {
    let settings = model.settings;
    if settings.is_gguf() {
        let marks = [("ssm_a", LayerBlock::Mamba), (ROUTER, LayerBlock::Experts), ("ffn_up.weight", LayerBlock::Dense)];
        let marked = |layer: Builder| marks.into_iter().find(|(name, _)| layer.has_in_gguf(name) == Some(true));
        return Ok(model
            .layers()
            .map(|layer| marked(layer).map_or(LayerBlock::Attention, |(_, block)| block))
            .collect());
    }
    let listed: Vec<String> = match settings.get("layers_block_type")? {
        Some(words) => words,
        None => settings.require::<String>("hybrid_override_pattern")?.chars().map(String::from).collect(),
    };
    if listed.len() != model.layer_count {
        let (listed, count) = (listed.len(), model.layer_count);
        return Err(Problem::Invalid(format!("the pattern lists {listed} layers, but the model has {count}")));
    }
    let block = |name: &String| match name.as_str() {
        "M" | "mamba" | "linear_attention" => Ok(LayerBlock::Mamba),
        "*" | "attention" | "full_attention" => Ok(LayerBlock::Attention),
        "-" | "mlp" => Ok(LayerBlock::Dense),
        "E" | "moe" => Ok(LayerBlock::Experts),
        other => Err(Problem::Unsupported(format!("the layer type `{other}`"))),
    };
    listed.iter().map(block).collect()
}

const SAFETENSORS: &[TensorMapping] = &[
    plain(&["token_embd"], "{root}embeddings.weight"),
    plain(&["output_norm"], "{root}norm_f.weight"),
    plain(&["attn_norm"], "norm.weight"),
    plain(&["ffn_norm"], "norm.weight"),
    plain(&["ffn_up", "ffn_down"], "mixer.{part}_proj.weight"),
    plain(SHARED, "mixer.shared_experts.{part}_proj.weight"),
    plain(&["ffn_gate_inp"], "mixer.gate.weight"),
    plain(&["exp_probs_b"], "mixer.gate.e_score_correction_bias"),
    laid_out(ROUTED, "mixer.experts.{expert}.{part}_proj.weight", TensorLayout::PerExpert),
    plain(ROUTED, "mixer.experts.{part}_proj"),
    plain(&["ffn_latent_down"], "mixer.fc1_latent_proj.weight"),
    plain(&["ffn_latent_up"], "mixer.fc2_latent_proj.weight"),
];

const HEAD_TENSORS: &[TensorMapping] =
    &[plain(&["ffn_norm"], "mtp.layers.1.norm.weight"), plain(&["ffn_norm"], "post_attention_norm.weight")];
