//! Reads a `config.json` as transformers does, in the spellings of its versions 4 and 5.

use std::{num::NonZeroU16, ops::Deref};

use offload_kernels::{Format, Routing};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{
    rope::{Rotation, Scaling, Yarn},
    source::{ModulePattern, Quantization, Storage},
    spec::{self, FeedForward, Ffn, Heads, Multipliers, Spec},
    table::Family,
};
use crate::checkpoint::{CheckpointError, Config, Problem};

type Result<T> = std::result::Result<T, CheckpointError>;

/// Settings that change the arithmetic in ways that only a family that reads them has, unless they are null, false or 0.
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
const REFUSED_IN_ROPE: &[&str] = &["full_attention", "sliding_attention", "mrope_section", "llama_4_scaling_beta"];

/// The settings of a text model, with the readings that families share.
pub(super) struct Fields<'a> {
    config: &'a Config,
    family: &'static Family,
    layers: usize,
    /// RoPE's section.
    rope: Option<&'a Config>,
}

impl Deref for Fields<'_> {
    type Target = Config;

    fn deref(&self) -> &Config {
        self.config
    }
}

pub(super) fn read(outer: &Config) -> Result<(Spec, Storage)> {
    let here = |problem: Problem| problem.at(outer.path());
    // Some models name only their class.
    let name: &str = outer.get("model_type")?.or(class(outer)?).map_or_else(|| outer.require("model_type"), Ok)?;
    let family = Family::named(name).map_err(here)?;
    let text = outer.overlaid_by("text_config")?;
    let rope = text.section("rope_scaling")?.or(text.section("rope_parameters")?);
    let mut config = Fields { config: &text, family, layers: 0, rope: rope.as_ref() };
    config.refuse_unsupported()?;
    config.layers = config.require(if family.blocks_per_layer == 1 { "num_hidden_layers" } else { "num_layers" })?;
    spec::check_layers(config.layers).map_err(here)?;

    let context = config.one_of(&["max_position_embeddings", "model_max_length"])?;
    let blocks = (0..config.layers * family.blocks_per_layer).map(|index| (family.from_config)(&config, index));
    let spec = Spec {
        family,
        vocabulary: config.require("vocab_size")?,
        width: config.require("hidden_size")?,
        context,
        eps: config.get("rms_norm_eps")?.unwrap_or(family.default_eps),
        rotation: config.rotation(context as f64)?,
        blocks: blocks.collect::<Result<_>>()?,
        draft_layers: config.first_of(&["num_nextn_predict_layers", "num_mtp_layers"])?.unwrap_or(0),
        tied: outer.get("tie_word_embeddings")?.or(config.get("tie_word_embeddings")?).unwrap_or(false),
        multipliers: if family.multipliers { config.multipliers()? } else { Multipliers::NONE },
    };
    Ok((spec, config.storage()?))
}

fn class(config: &Config) -> Result<Option<&str>> {
    Ok(config.get::<Vec<&str>>("architectures")?.into_iter().flatten().next())
}

fn unsupported(config: &Config, what: String) -> CheckpointError {
    Problem::Unsupported(what).at(config.path())
}

impl Fields<'_> {
    pub fn unsupported(&self, what: String) -> CheckpointError {
        unsupported(self, what)
    }

    pub fn class(&self) -> Result<Option<&str>> {
        class(self)
    }

    /// A setting that has several spellings.
    pub fn first_of<T: DeserializeOwned>(&self, keys: &[&str]) -> Result<Option<T>> {
        keys.iter().find_map(|key| self.get(key).transpose()).transpose()
    }

    /// The same, for one that must be there.
    pub fn one_of<T: DeserializeOwned>(&self, keys: &[&str]) -> Result<T> {
        self.first_of(keys)?.map_or_else(|| self.require(keys[0]), Ok)
    }

    /// Refuses any stated value but one.
    pub fn insist(&self, key: &str, only: Value) -> Result<()> {
        match self.get::<Value>(key)? {
            Some(value) if value != only => Err(self.unsupported(format!("the setting `{key}` = {value}"))),
            _ => Ok(()),
        }
    }

    /// Plain attention. `head_dim` is the default, if that is not the width over the number of heads.
    pub fn heads(&self, head_dim: Option<usize>) -> Result<Heads> {
        let (width, heads): (usize, usize) = (self.require("hidden_size")?, self.require("num_attention_heads")?);
        let head_dim = self.get("head_dim")?.or(head_dim).unwrap_or(width / heads.max(1));
        let kv_heads = self.get("num_key_value_heads")?.unwrap_or(heads);
        let biases = self.get("attention_bias")?.unwrap_or(false);
        Ok(Heads { input_biases: biases, output_bias: biases, ..Heads::new(heads, kv_heads, head_dim) })
    }

    pub fn dense(&self) -> Result<FeedForward> {
        Ok(FeedForward::Dense(Ffn::silu(self.require("intermediate_size")?)))
    }

    pub fn routing(&self, normalize: bool) -> Result<Routing> {
        let experts = self.one_of(&["num_local_experts", "num_experts", "n_routed_experts"])?;
        Ok(Routing::softmax(experts, self.one_of(&["num_experts_per_tok", "num_experts_per_token"])?, normalize))
    }

    /// Whether the list under `key`, if there is one, gives a layer the second of two kinds.
    pub fn kind_of(&self, index: usize, key: &str, kinds: [&str; 2]) -> Result<Option<bool>> {
        let Some(listed) = self.get::<Vec<&str>>(key)? else { return Ok(None) };
        if listed.len() != self.layers {
            let what = format!("`{key}` lists {} layers, but the model has {}", listed.len(), self.layers);
            return Err(Problem::Invalid(what).at(self.path()));
        }
        match listed[index] {
            kind if kinds.contains(&kind) => Ok(Some(kind == kinds[1])),
            other => Err(self.unsupported(format!("the layer type `{other}`"))),
        }
    }

    /// Whether a layer has delta attention. Unless they are listed, all do but the last of each group.
    pub fn is_recurrent(&self, index: usize, group_key: &str, default_group: usize) -> Result<bool> {
        let ends_group = (index + 1).is_multiple_of(self.get(group_key)?.unwrap_or(default_group));
        Ok(self.kind_of(index, "layer_types", ["full_attention", "linear_attention"])?.unwrap_or(!ends_group))
    }

    /// The size of sliding windows, which a null turns off.
    pub fn window_or(&self, default: Option<usize>) -> Result<Option<usize>> {
        if self.value("sliding_window").is_some() { self.get("sliding_window") } else { Ok(default) }
    }

    /// A layer's window. `slides` is whether it has one if the layers are not listed.
    pub fn window_of(&self, index: usize, size: Option<usize>, slides: bool) -> Result<Option<usize>> {
        match self.kind_of(index, "layer_types", ["full_attention", "sliding_attention"])? {
            Some(true) if size.is_none() => {
                Err(Problem::Invalid("`layer_types` asks for a sliding window, but none is in use".into())
                    .at(self.path()))
            }
            listed => Ok(size.filter(|_| listed.unwrap_or(slides))),
        }
    }

    /// What RoPE's section leaves out may stand at the top level.
    pub fn rope_setting(&self, key: &str) -> Result<Option<f64>> {
        let inner = self.rope.map_or(Ok(None), |rope| rope.get(key))?;
        Ok(inner.or(self.get(key)?))
    }

    fn rotation(&self, context: f64) -> Result<Rotation> {
        let original = "original_max_position_embeddings";
        let original_context = self.get(original)?.or(self.rope_setting(original)?).unwrap_or(context);
        let stated = self.rope.map(|rope| scaling(rope, original_context, context)).transpose()?;
        let theta = self.rope_setting("rope_theta")?.unwrap_or(self.family.default_theta);
        Ok(Rotation { theta, scaling: stated.unwrap_or(self.family.default_scaling), divisors: Vec::new() })
    }

    fn multipliers(&self) -> Result<Multipliers> {
        let or_one = |key| Ok(self.get::<f32>(key)?.unwrap_or(1.0));
        Ok(Multipliers {
            embedding: or_one("embedding_multiplier")?,
            scores: Some(or_one("attention_multiplier")?),
            residual: or_one("residual_multiplier")?,
            logits: 1.0 / or_one("logits_scaling")?,
        })
    }

    fn storage(&self) -> Result<Storage> {
        let dtype = match self.first_of::<String>(&["dtype", "torch_dtype"])?.as_deref() {
            Some("float32") => Format::F32,
            Some("float16") => Format::F16,
            _ => Format::BF16,
        };
        let Some(section) = self.section("quantization_config")? else {
            return Ok(Storage { dtype, ..Storage::UNSTATED });
        };
        let section = Fields { config: &section, ..*self };
        let quantization = match section.get::<String>("quant_method")?.as_deref().unwrap_or("unnamed") {
            "fp8" => {
                section.insist("fmt", json!("e4m3"))?;
                let tile: Option<[NonZeroU16; 2]> = section.get("weight_block_size")?;
                Quantization::Fp8 { tile: tile.map(|tile| tile.map(|size| size.get().into())) }
            }
            "mxfp4" => Quantization::Mxfp4,
            other => return Err(self.unsupported(format!("`quantization_config` (method {other})"))),
        };
        let kept: Vec<String> = section.first_of(&["modules_to_not_convert", "ignored_layers"])?.unwrap_or_default();
        let kept = kept.iter().map(|module| ModulePattern::new(module)).collect();
        Ok(Storage { dtype, quantization: Some(quantization), kept })
    }

    fn refuse_unsupported(&self) -> Result<()> {
        let is_foreign = |key: &&&str| !self.family.reads.contains(key);
        let is_on = |value: &Value| !(value.is_null() || *value == false || value.as_f64() == Some(0.0));
        if let Some(key) = REFUSED.iter().filter(is_foreign).find(|key| self.value(key).is_some_and(is_on)) {
            return Err(self.unsupported(format!("the setting `{key}`")));
        }
        let is_in_rope = |key: &&&str| self.rope.is_some_and(|rope| rope.value(key).is_some());
        if let Some(key) = REFUSED_IN_ROPE.iter().filter(is_foreign).find(is_in_rope) {
            return Err(self.unsupported(format!("the RoPE setting `{key}`")));
        }
        let partial = "partial_rotary_factor";
        if let Some(share) = self.rope_setting(partial)?.filter(|&share| share != 1.0 && is_foreign(&&partial)) {
            return Err(self.unsupported(format!("a `{partial}` of {share}")));
        }
        self.insist("is_causal", json!(true))?;
        match self.get::<String>("hidden_act")?.as_deref() {
            None | Some("silu" | "swish") => Ok(()),
            Some(other) => Err(self.unsupported(format!("the activation `{other}`"))),
        }
    }
}

fn scaling(rope: &Config, original_context: f64, context: f64) -> Result<Scaling> {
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
                score_strength: rope.get("mscale_all_dim")?,
            })
        }
        Some(other) => return Err(unsupported(rope, format!("the RoPE type `{other}`"))),
    })
}
