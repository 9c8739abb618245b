//! The families, and what each one must say about itself.

use super::{
    from_config::Fields,
    from_gguf::Keys,
    models::{classic, deepseek, gpt_oss, ling, longcat, qwen3_5},
    names::Way,
    rope::Scaling,
    spec::Block,
};
use crate::checkpoint::{CheckpointError, Problem};

#[derive(Debug)]
pub(super) struct Family {
    /// What `model_type` may be in `config.json`, with the family's own name first, or else `architectures`.
    pub names: &'static [&'static str],
    /// `general.architecture`, if GGUF has the family.
    pub architecture: Option<&'static str>,
    /// The tensor of a layer that tells it from an earlier family of the same architecture.
    pub gguf_mark: Option<&'static str>,
    /// Reads the block at an index.
    pub from_config: fn(&Fields<'_>, usize) -> Result<Block, CheckpointError>,
    pub from_gguf: fn(&Keys<'_>, usize) -> Result<Block, CheckpointError>,
    /// The settings that it reads, and that the code shared by all families would otherwise refuse.
    pub reads: &'static [&'static str],
    /// Its own ways of storing tensors.
    pub safetensors_ways: &'static [Way],
    pub gguf_ways: &'static [Way],
    /// What `{attention}` may stand for in a name.
    pub attention_modules: &'static [&'static str],
    /// The blocks in each stored layer, which `{block}` counts.
    pub blocks_per_layer: usize,
    /// Whether embeddings, scores, residuals and logits have multipliers.
    pub multipliers: bool,
    /// These are the defaults of transformers' configuration classes.
    pub default_eps: f32,
    pub default_theta: f64,
    pub default_scaling: Scaling,
}

static FAMILIES: [&Family; 16] = [
    &classic::LLAMA,
    &classic::LLAMA2C,
    &classic::MISTRAL,
    &classic::MIXTRAL,
    &classic::GRANITE,
    &classic::GRANITE_MOE,
    &classic::QWEN2,
    &classic::QWEN3,
    &classic::QWEN3_MOE,
    &qwen3_5::DENSE,
    &qwen3_5::ROUTED,
    &deepseek::V2,
    &deepseek::V3,
    &longcat::FLASH,
    &ling::V3,
    &gpt_oss::GPT_OSS,
];

impl Family {
    pub fn name(&self) -> &'static str {
        self.names[0]
    }

    pub fn named(name: &str) -> Result<&'static Family, Problem> {
        FAMILIES.into_iter().find(|family| family.names.contains(&name)).ok_or_else(|| unknown(name))
    }

    /// The family of a GGUF file. `has` says whether any layer has a tensor.
    pub fn with_architecture(name: &str, has: impl Fn(&str) -> bool) -> Result<&'static Family, Problem> {
        let mut named = FAMILIES.into_iter().filter(|family| family.architecture == Some(name));
        let first = named.next().ok_or_else(|| unknown(name))?;
        Ok(named.find(|family| family.gguf_mark.is_some_and(&has)).unwrap_or(first))
    }
}

fn unknown(name: &str) -> Problem {
    Problem::UnknownFamily { name: name.to_owned(), known: FAMILIES.map(Family::name).join(", ") }
}
