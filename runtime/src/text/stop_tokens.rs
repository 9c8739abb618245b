//! Reads the end-of-generation token ids from a model's files.

use std::path::Path;

use serde::Deserialize;

use super::{TextError, configs};
use crate::checkpoint::gguf::Metadata;
use crate::checkpoint::{CheckpointConfig, CheckpointError};

/// The value of `eos_token_id`.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token id, or a list of them")]
enum EosIds {
    One(i64),
    Many(Vec<i64>),
}

/// The ids that the model's own files list. [`Tokenizer::stop_tokens`](super::Tokenizer::stop_tokens) includes them,
/// unless the tokenizer comes from elsewhere.
pub fn declared_stop_tokens(settings: &CheckpointConfig) -> Result<Vec<u32>, TextError> {
    Ok(match settings {
        CheckpointConfig::Gguf(metadata) => in_gguf(metadata)?,
        CheckpointConfig::Config(config) => beside(config.path())?,
        CheckpointConfig::Llama2c(_) => Vec::new(),
    })
}

pub(super) fn in_gguf(metadata: &Metadata) -> Result<Vec<u32>, CheckpointError> {
    let id = |role| metadata.get(&format!("tokenizer.ggml.{role}_token_id")).transpose();
    // The last three end a file's text in a model that fills in code.
    ["eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"].into_iter().filter_map(id).collect()
}

/// The stop tokens in the configuration files beside `file`.
pub(super) fn beside(file: &Path) -> Result<Vec<u32>, CheckpointError> {
    let mut listed = Vec::new();
    for name in ["config.json", configs::GENERATION] {
        let Some(config) = configs::read(file.parent().unwrap_or(file), name)? else { continue };
        // Gemma lists the end of a turn beside its `text_config`, and only the end of a text inside it.
        for level in config.section("text_config")?.iter().chain([&config]) {
            match level.get("eos_token_id")? {
                Some(EosIds::One(id)) => listed.push(id),
                Some(EosIds::Many(ids)) => listed.extend(ids),
                None => {}
            }
        }
    }
    // Some files write -1 for none.
    Ok(listed.into_iter().filter_map(|id| id.try_into().ok()).collect())
}
