//! Pooling, which reduces a text's hidden states to one embedding.

use std::{path::Path, str::FromStr};

use serde_json::Value;

use super::configs;
use crate::checkpoint::{CheckpointConfig, CheckpointError, Problem, exists, read_text};

/// The files in which sentence-transformers describes a model's steps, and its pooling.
pub(crate) const POOLING_FILES: [&str; 2] = ["modules.json", "1_Pooling/config.json"];

/// How a text's hidden states are pooled into its embedding, which is then scaled to length 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pooling {
    /// The last, which alone has seen the whole text.
    #[default]
    Last,
    /// The mean of all.
    Mean,
    /// The mean of all, each weighted by its position from 1.
    WeightedMean,
    /// The first.
    First,
}

impl FromStr for Pooling {
    type Err = String;

    /// Takes llama.cpp's names and those of sentence-transformers.
    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim_end_matches("_tokens").trim_end_matches("_token") {
            "last" | "lasttoken" => Ok(Pooling::Last),
            // These two differ only in length.
            "mean" | "mean_sqrt_len" => Ok(Pooling::Mean),
            "weightedmean" => Ok(Pooling::WeightedMean),
            "cls" => Ok(Pooling::First),
            _ => Err(format!("the pooling `{text}` is not one of last, mean, weightedmean and cls")),
        }
    }
}

impl Pooling {
    /// The pooling that a model's files state, if any.
    pub(crate) fn of(settings: &CheckpointConfig) -> Result<Option<Pooling>, CheckpointError> {
        match settings {
            CheckpointConfig::Gguf(metadata) => {
                let key = format!("{}.pooling_type", metadata.require::<&str>("general.architecture")?);
                let known = [None, Some(Pooling::Mean), Some(Pooling::First), Some(Pooling::Last)];
                Ok(known.get(metadata.get::<usize>(&key)?.unwrap_or(0)).copied().flatten())
            }
            CheckpointConfig::Config(config) => in_folder(config.path().parent().expect("a file is in a folder")),
            CheckpointConfig::Llama2c(_) => Ok(None),
        }
    }

    /// The weight of the row at `position`, in a text whose length is `tokens`.
    pub(crate) fn weight(self, position: usize, tokens: usize) -> f32 {
        match self {
            Pooling::Last => f32::from(position + 1 == tokens),
            Pooling::Mean => 1.0,
            Pooling::WeightedMean => (position + 1) as f32,
            Pooling::First => f32::from(position == 0),
        }
    }
}

fn in_folder(folder: &Path) -> Result<Option<Pooling>, CheckpointError> {
    let Some(config) = configs::read(folder, POOLING_FILES[1])? else { return Ok(None) };
    refuse_further_steps(&folder.join(POOLING_FILES[0]))?;
    let switches = config.fields().iter().filter(|(_, value)| **value == true);
    let switched_on = switches.filter_map(|(key, _)| key.strip_prefix("pooling_mode_"));
    match Vec::from_iter(switched_on.chain(config.value("pooling_mode").and_then(Value::as_str)))[..] {
        [mode] => mode.parse().map(Some).map_err(|problem| Problem::Invalid(problem).at(config.path())),
        _ => Err(Problem::Invalid("it must name one way of pooling".into()).at(config.path())),
    }
}

fn refuse_further_steps(path: &Path) -> Result<(), CheckpointError> {
    if !exists(path) {
        return Ok(());
    }
    let modules: Vec<Value> =
        serde_json::from_str(&read_text(path)?).map_err(|error| Problem::Invalid(error.to_string()).at(path))?;
    let mut kinds = modules.iter().filter_map(|module| module["type"].as_str()?.rsplit('.').next());
    match kinds.find(|kind| !["Transformer", "Pooling", "Normalize"].contains(kind)) {
        Some(kind) => Err(Problem::Unsupported(format!("the step `{kind}`")).at(path)),
        None => Ok(()),
    }
}
