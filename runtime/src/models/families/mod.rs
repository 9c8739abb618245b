//! The table of model families. Each file has a family's forward pass, and its names for settings and tensors.

mod deepseek;
mod deepseek_v32;
mod deepseek_v4;
mod gemma3;
mod gemma4;
mod gemma4_assistant;
mod glm4;
mod glm5_next;
mod gpt_oss;
mod granite;
mod laguna;
mod ling;
mod llama;
mod longcat;
mod mimo;
mod minimax;
mod mistral3;
mod mistral4;
mod nemotron;
mod qwen;
mod qwen3_5;
mod qwen3_next;
mod qwen3_vl;
mod qwen4;
mod step;
pub mod towers;

// The families take all that they need from here.
use offload_kernels::{Activation, Delta, ExpertGroups, Pairing, PositionScale, Routing, Scoring};
use offload_placement::{DraftKind, Op, Role, ValueId};
use serde_json::{Value, json};

use super::{
    ModelSettings, Result,
    blocks::{
        ATTENTION_TYPES, Builder, Experts, Ffn, Heads, IndexerSelection, LatentKind, ResidualStreams, Rotation,
        check_delta,
        checks::{even_within, finite, shared_evenly, within},
    },
    settings::Aliases,
    tensors::names::*,
};
use crate::checkpoint::{Config, Problem, StoredTensors};

static FAMILIES: &[Family] = &[
    llama::LLAMA,
    llama::LLAMA2C,
    llama::MISTRAL,
    llama::MIXTRAL,
    mistral3::MINISTRAL,
    mistral4::SMALL,
    granite::DENSE,
    granite::MIXTURE,
    granite::HYBRID,
    nemotron::DENSE,
    nemotron::MIXTURE,
    qwen::QWEN2,
    qwen::QWEN3,
    qwen::QWEN3_MOE,
    qwen3_vl::DENSE,
    qwen3_vl::MIXTURE,
    qwen3_next::NEXT,
    qwen3_5::DENSE,
    qwen3_5::MIXTURE,
    qwen4::FLASH_NEXT,
    qwen4::MIXTURE,
    qwen4::DENSE,
    deepseek::V2,
    deepseek::V3,
    deepseek_v32::V32,
    deepseek_v32::GLM5,
    deepseek_v4::V4,
    glm4::MIXTURE,
    glm4::FLASH,
    glm5_next::FLASH,
    minimax::M2,
    mimo::FLASH,
    mimo::V2,
    step::FLASH,
    laguna::LAGUNA,
    longcat::FLASH,
    ling::V3,
    gpt_oss::GPT_OSS,
    gemma3::GEMMA3,
    gemma4::GEMMA4,
    gemma4::UNIFIED,
    gemma4_assistant::ASSISTANT,
];

/// The tensor that shows a layer of a GGUF file to have experts.
const ROUTER: &str = "ffn_gate_inp.weight";

/// A model architecture: how to recognize it, its forward pass, and its names for settings and tensors.
pub struct Family {
    /// Its values of `model_type` or `architectures` in `config.json`. The first is the family's name.
    names: &'static [&'static str],
    /// `general.architecture`, if GGUF has the family.
    architecture: Option<&'static str>,
    /// A layer tensor whose presence tells it from an earlier family with the same GGUF architecture.
    gguf_mark: Option<&'static str>,
    /// Appends the model's nodes, and returns its logits.
    pub forward: fn(&Builder) -> Result<ValueId>,
    /// Its multi-token head, if offload runs that.
    pub head: Option<DraftHead>,
    /// The defaults of transformers' configuration class. Each is listed under the setting's first alias in its format.
    pub defaults: fn() -> Value,
    /// Its own aliases for settings. They replace the usual aliases of the same file format.
    pub aliases: Aliases,
    /// Its own names and layouts of tensors.
    safetensors: &'static [TensorMapping],
    gguf: &'static [TensorMapping],
    /// A family whose names and layouts are tried after those.
    tensors_like: Option<&'static Family>,
    /// What `{attention}` may stand for in a name.
    pub attention_modules: &'static [&'static str],
    /// How many of the program's layers each stored layer holds, which `{block}` counts.
    pub blocks_per_layer: usize,
}

/// A family's draft head for speculative decoding: a multi-token prediction layer, or Gemma 4's assistant.
pub struct DraftHead {
    pub kind: DraftKind,
    /// Appends the head's nodes, and returns its logits. It gets the layer that follows the model's last.
    pub forward: fn(&Builder) -> Result<ValueId>,
    /// The prefixes of its tensors' names in safetensors, where it is not stored as an extra layer.
    pub prefixes: &'static [&'static str],
    /// Names that differ from those in the model's layers, in either container. They may also stand without a prefix.
    pub exceptions: &'static [TensorMapping],
}

impl DraftHead {
    /// A head that is stored as an extra layer after the model's last.
    const fn new(forward: fn(&Builder) -> Result<ValueId>) -> DraftHead {
        DraftHead { kind: DraftKind::Head, forward, prefixes: &[], exceptions: &[] }
    }
}

impl Family {
    pub fn name(&self) -> &'static str {
        self.names[0]
    }

    /// Its names and layouts of tensors in one container, the likeliest first.
    pub fn mappings(&self, is_gguf: bool) -> impl Iterator<Item = &'static TensorMapping> + Clone {
        let of = |family: &Family| if is_gguf { family.gguf } else { family.safetensors };
        of(self).iter().chain(self.tensors_like.map(of).unwrap_or_default())
    }

    /// The family of a `config.json`.
    pub fn of_config(config: &Config) -> Result<&'static Family> {
        // Some models name only their class.
        let class = config.get::<Vec<&str>>("architectures")?.into_iter().flatten().next();
        let name = config.get("model_type")?.or(class).ok_or_else(|| config.missing("model_type"))?;
        // These only join a vision tower to a text model of another family.
        let usual = match name {
            "mistral3" => "mistral",
            "idefics3" | "smolvlm" => "llama",
            _ => return Family::named(name),
        };
        let text = config.section("text_config")?.ok_or_else(|| config.missing("text_config"))?;
        Family::named(text.get("model_type")?.unwrap_or(usual))
    }

    fn named(name: &str) -> Result<&'static Family> {
        FAMILIES.iter().find(|family| family.names.contains(&name)).ok_or_else(|| unknown(name))
    }

    /// The family of a GGUF file.
    pub fn with_architecture(name: &str, tensors: &StoredTensors) -> Result<&'static Family> {
        let is_stored = |mark: &str| tensors.keys().any(|name| name.ends_with(mark));
        let mut named = FAMILIES.iter().filter(|family| family.architecture == Some(name));
        let first = named.next().ok_or_else(|| unknown(name))?;
        Ok(named.find(|family| family.gguf_mark.is_some_and(is_stored)).unwrap_or(first))
    }
}

fn unknown(name: &str) -> Problem {
    Problem::UnknownFamily { name: name.to_owned() }
}
