//! Sampling settings, and their defaults from a model's files.

mod sampler;

use std::path::Path;

pub use sampler::Sampler;
pub(crate) use sampler::splitmix64;

use super::{TextError, configs};
use crate::checkpoint::gguf::Metadata;

/// Sampling settings. One that is `None` is left to the model, and has no effect if the model leaves it too.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sampling {
    /// Divides the logits. 0 takes the likeliest token.
    pub temperature: Option<f32>,
    /// Keeps this many of the likeliest tokens. 0 keeps all.
    pub top_k: Option<usize>,
    /// Keeps the fewest tokens whose probabilities reach this sum.
    pub top_p: Option<f32>,
    /// Keeps the tokens that have at least this share of the likeliest one's probability.
    pub min_p: Option<f32>,
    /// Divides the positive logits, and multiplies the negative ones, of every token in the prompt and the answer.
    pub repeat_penalty: Option<f32>,
    /// Makes the draws repeatable.
    pub seed: Option<u64>,
}

const UNSET: Sampling =
    Sampling { temperature: None, top_k: None, top_p: None, min_p: None, repeat_penalty: None, seed: None };
/// What transformers takes for the keys that a model leaves out.
const TRANSFORMERS: Sampling = Sampling { temperature: Some(1.0), top_k: Some(50), ..UNSET };
/// For a model that says nothing. Many repeat themselves when greedy, and ramble when the tail is left in.
const FALLBACK: Sampling =
    Sampling { temperature: Some(0.8), top_k: Some(40), top_p: Some(0.95), min_p: Some(0.05), ..UNSET };

/// Files write "off" as 0 or as -1.
fn top_k(count: i32) -> usize {
    count.try_into().unwrap_or(0)
}

impl Sampling {
    /// The defaults in a folder's `generation_config.json`, which as in transformers are greedy without `do_sample`.
    pub fn from_folder(folder: &Path) -> Result<Self, TextError> {
        let Some(config) = configs::read(folder, configs::GENERATION)? else { return Ok(FALLBACK) };
        let stated = Self {
            temperature: if config.get("do_sample")? == Some(true) { config.get("temperature")? } else { Some(0.0) },
            // An explicit `null` turns top-k off.
            top_k: config.get("top_k")?.map(top_k).or(config.value("top_k").map(|_| 0)),
            top_p: config.get("top_p")?,
            min_p: config.get("min_p")?,
            repeat_penalty: config.get("repetition_penalty")?,
            seed: None,
        };
        Ok(stated.or(TRANSFORMERS))
    }

    /// The defaults in a GGUF file's `general.sampling` keys, which are copies of those in `generation_config.json`.
    pub fn from_gguf(metadata: &Metadata) -> Result<Self, TextError> {
        let stated = Self {
            temperature: metadata.get("general.sampling.temp")?,
            top_k: metadata.get("general.sampling.top_k")?.map(top_k),
            top_p: metadata.get("general.sampling.top_p")?,
            min_p: metadata.get("general.sampling.min_p")?,
            repeat_penalty: metadata.get("general.sampling.penalty_repeat")?,
            seed: None,
        };
        let shapes_the_draw = Self { repeat_penalty: None, ..stated } != UNSET;
        Ok(stated.or(if shapes_the_draw { TRANSFORMERS } else { FALLBACK }))
    }

    /// These settings, with each one that is unset taken from `defaults`.
    pub fn or(self, defaults: Self) -> Self {
        Self {
            temperature: self.temperature.or(defaults.temperature),
            top_k: self.top_k.or(defaults.top_k),
            top_p: self.top_p.or(defaults.top_p),
            min_p: self.min_p.or(defaults.min_p),
            repeat_penalty: self.repeat_penalty.or(defaults.repeat_penalty),
            seed: self.seed.or(defaults.seed),
        }
    }

    /// Refuses a setting that is out of its range.
    pub fn validate(&self) -> Result<(), TextError> {
        let check = |name, setting: Option<f32>, range, bounds: std::ops::RangeInclusive<f32>| match setting {
            Some(value) if !bounds.contains(&value) => Err(TextError::Setting { name, range, value }),
            _ => Ok(()),
        };
        check("the temperature", self.temperature, "0 or more", 0.0..=f32::MAX)?;
        check("top-p", self.top_p, "from 0 to 1", 0.0..=1.0)?;
        check("min-p", self.min_p, "from 0 to 1", 0.0..=1.0)?;
        check("the repeat penalty", self.repeat_penalty, "more than 0", f32::MIN_POSITIVE..=f32::MAX)
    }
}
