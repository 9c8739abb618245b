//! Reads a `config.json` as transformers does, in the spellings of its versions 4 and 5.

use offload_kernels::{Format, Pairing, Routing};
use serde_json::Value;

use super::{
    rope::{Rotation, Scaling, Yarn},
    spec::{self, Layer, Multipliers, Spec},
    table::{Biases, DEFAULT_WINDOW, Experts, Family, Windows},
};
use crate::checkpoint::{CheckpointError, Config, Problem};

type Result<T> = std::result::Result<T, CheckpointError>;

/// Settings that change the arithmetic in ways that no graph has, unless they are null, false or 0.
const REFUSED: &[&str] = &[
    "quantization",
    "mlp_bias",
    "shared_intermediate_size",
    "shared_expert_intermediate_size",
    "n_shared_experts",
    "use_bidirectional_attention",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "dual_chunk_attention_config",
];

pub(super) fn spec(config: &Config) -> Result<Spec> {
    let here = |problem: Problem| problem.at(config.path());
    // Some models name only their class, which is then what the refusal names.
    let class = config.get::<Vec<String>>("architectures")?.into_iter().flatten().next();
    let name = config.get("model_type")?.or(class).map_or_else(|| config.require("model_type"), Ok)?;
    let family = Family::with_model_type(&name).map_err(here)?;
    refuse_unsupported(config)?;

    let count = config.require("num_hidden_layers")?;
    spec::check_layers(count).map_err(here)?;
    let (width, heads): (usize, usize) = (config.require("hidden_size")?, config.require("num_attention_heads")?);
    let context = config.require("max_position_embeddings")?;
    let all_biases = family.biases == Biases::Optional && config.get("attention_bias")? == Some(true);
    Ok(Spec {
        family,
        vocabulary: config.require("vocab_size")?,
        width,
        context,
        heads,
        kv_heads: config.get("num_key_value_heads")?.unwrap_or(heads),
        head_dim: config.get("head_dim")?.or(family.default_head_dim).unwrap_or(width / heads.max(1)),
        eps: config.get("rms_norm_eps")?.unwrap_or(family.default_eps),
        rotation: rotation(config, family, context as f64)?,
        pairing: Pairing::Halves,
        layers: (0..count).map(|index| layer(config, family, index, count)).collect::<Result<_>>()?,
        draft_layers: config.get("num_nextn_predict_layers")?.unwrap_or(0),
        input_biases: all_biases || family.biases == Biases::Inputs,
        output_bias: all_biases,
        tied: config.get("tie_word_embeddings")?.unwrap_or(false),
        multipliers: if family.multipliers { multipliers(config)? } else { Multipliers::NONE },
    })
}

/// The format that the weights would have, for planning without them.
pub(super) fn format(config: &Config) -> Result<Format> {
    match config.get::<String>("dtype")?.or(config.get("torch_dtype")?).as_deref() {
        Some("float32") => Ok(Format::F32),
        Some("float16") => Ok(Format::F16),
        Some("bfloat16") | None => Ok(Format::BF16),
        Some(other) => Err(unsupported(config, format!("the dtype `{other}`"))),
    }
}

fn unsupported(config: &Config, what: String) -> CheckpointError {
    Problem::Unsupported(what).at(config.path())
}

fn refuse_unsupported(config: &Config) -> Result<()> {
    if let Some(quantization) = config.section("quantization_config")? {
        let method = quantization.get::<String>("quant_method")?.unwrap_or_else(|| "unnamed".into());
        return Err(unsupported(config, format!("`quantization_config` (method {method})")));
    }
    let is_on = |value: &Value| !(value.is_null() || *value == false || value.as_f64() == Some(0.0));
    if let Some(key) = REFUSED.iter().find(|key| config.value(key).is_some_and(is_on)) {
        return Err(unsupported(config, format!("the setting `{key}`")));
    }
    if config.get("is_causal")? == Some(false) {
        return Err(unsupported(config, "attention that is not causal (`is_causal`)".into()));
    }
    match config.get::<String>("hidden_act")?.as_deref() {
        None | Some("silu" | "swish") => Ok(()),
        Some(other) => Err(unsupported(config, format!("the activation `{other}`"))),
    }
}

fn multipliers(config: &Config) -> Result<Multipliers> {
    let or_one = |key| Ok(config.get::<f32>(key)?.unwrap_or(1.0));
    Ok(Multipliers {
        embedding: or_one("embedding_multiplier")?,
        scores: Some(or_one("attention_multiplier")?),
        residual: or_one("residual_multiplier")?,
        logits: 1.0 / or_one("logits_scaling")?,
    })
}

fn layer(config: &Config, family: &Family, index: usize, count: usize) -> Result<Layer> {
    let routing = |normalize| {
        let experts = config.get("num_experts")?.map_or_else(|| config.require("num_local_experts"), Ok)?;
        Ok(Routing::softmax(experts, config.require("num_experts_per_tok")?, normalize))
    };
    let (width_key, routing) = match family.experts {
        Experts::None => ("intermediate_size", None),
        Experts::Everywhere => ("intermediate_size", Some(routing(true)?)),
        Experts::Interleaved => {
            let routing = routing(config.get("norm_topk_prob")?.unwrap_or(false))?;
            let on_step = (index + 1).is_multiple_of(config.get("decoder_sparse_step")?.unwrap_or(1));
            let is_dense = config.get::<Vec<usize>>("mlp_only_layers")?.is_some_and(|dense| dense.contains(&index));
            if routing.experts > 0 && on_step && !is_dense {
                ("moe_intermediate_size", Some(routing))
            } else {
                ("intermediate_size", None)
            }
        }
    };
    Ok(Layer { window: window(config, family, index, count)?, ffn_width: config.require(width_key)?, routing })
}

fn window(config: &Config, family: &Family, index: usize, count: usize) -> Result<Option<usize>> {
    let size_or =
        |default| if config.value("sliding_window").is_some() { config.get("sliding_window") } else { Ok(default) };
    let size = match family.windows {
        Windows::All(default) => size_or(default)?,
        Windows::AllIfAsked | Windows::LateIfAsked if config.get("use_sliding_window")? == Some(true) => {
            size_or(Some(DEFAULT_WINDOW))?
        }
        _ => None,
    };
    let Some(types) = config.get::<Vec<String>>("layer_types")? else {
        let first =
            if family.windows == Windows::LateIfAsked { config.get("max_window_layers")?.unwrap_or(28) } else { 0 };
        return Ok(size.filter(|_| index >= first));
    };
    let invalid = |what: String| Err(Problem::Invalid(what).at(config.path()));
    if types.len() != count {
        return invalid(format!("`layer_types` lists {} layers, but the model has {count}", types.len()));
    }
    match (types[index].as_str(), size) {
        ("full_attention", _) => Ok(None),
        ("sliding_attention", Some(_)) => Ok(size),
        ("sliding_attention", None) => invalid("`layer_types` asks for a sliding window, but none is in use".into()),
        (other, _) => Err(unsupported(config, format!("the layer type `{other}`"))),
    }
}

fn rotation(config: &Config, family: &Family, context: f64) -> Result<Rotation> {
    let section = config.section("rope_scaling")?.or(config.section("rope_parameters")?);
    // What the section leaves out may stand at the top level.
    let inherited = |key| {
        section.as_ref().map_or(Ok(None), |rope| rope.get::<f64>(key))?.map_or(config.get(key), |found| Ok(Some(found)))
    };
    if let Some(share) = inherited("partial_rotary_factor")?.filter(|&share| share != 1.0) {
        return Err(unsupported(config, format!("a `partial_rotary_factor` of {share}")));
    }
    let original = "original_max_position_embeddings";
    let original_context = config.get(original)?.or(inherited(original)?).unwrap_or(context);
    let scaling = section.as_ref().map_or(Ok(Scaling::None), |rope| scaling(rope, original_context, context))?;
    Ok(Rotation { theta: inherited("rope_theta")?.unwrap_or(family.default_theta), scaling, divisors: Vec::new() })
}

fn scaling(rope: &Config, original_context: f64, context: f64) -> Result<Scaling> {
    let refused = ["full_attention", "sliding_attention", "mrope_section", "llama_4_scaling_beta"];
    if let Some(key) = refused.iter().find(|key| rope.value(key).is_some()) {
        return Err(unsupported(rope, format!("the RoPE setting `{key}`")));
    }
    Ok(match rope.get::<String>("rope_type")?.or(rope.get("type")?).as_deref() {
        None | Some("default") => Scaling::None,
        Some("linear") => Scaling::Linear { factor: rope.require("factor")? },
        Some("llama3") => Scaling::Llama3 {
            factor: rope.require("factor")?,
            low_turns: rope.require("low_freq_factor")?,
            high_turns: rope.require("high_freq_factor")?,
            original_context,
        },
        Some("yarn") => {
            let factor = rope.get("factor")?.unwrap_or(context / original_context);
            let magnitude =
                |key| Ok(rope.get(key)?.filter(|&given| given != 0.0).map(|given| Yarn::magnitude(factor, given)));
            let ratio = magnitude("mscale")?.zip(magnitude("mscale_all_dim")?).map(|(some, all)| some / all);
            Scaling::Yarn(Yarn {
                factor,
                original_context,
                beta_fast: rope.get("beta_fast")?,
                beta_slow: rope.get("beta_slow")?,
                truncate: rope.get("truncate")?.unwrap_or(true),
                attention_factor: rope.get("attention_factor")?.or(ratio),
            })
        }
        Some(other) => return Err(unsupported(rope, format!("the RoPE type `{other}`"))),
    })
}
