//! Built-in chat templates, for models that are published with Python code instead of a template.

use std::path::Path;

use serde_json::json;

use super::ChatTemplate;
use crate::checkpoint::CheckpointConfig;
use crate::text::{TextError, tokenizer::TekkenChat};

const DEEPSEEK_V32: &str = concat!(include_str!("dsml.jinja"), include_str!("deepseek_v32.jinja"));
const DEEPSEEK_V4: &str = concat!(include_str!("dsml.jinja"), include_str!("deepseek_v4.jinja"));
// A template's source tells its notation, so each has only its own.
const MISTRAL_LISTED_CALLS: &str = concat!(include_str!("mistral_listed_calls.jinja"), include_str!("mistral.jinja"));
const MISTRAL_NAMED_CALLS: &str = concat!(include_str!("mistral_named_calls.jinja"), include_str!("mistral.jinja"));

impl ChatTemplate {
    /// The template for a model that has none of its own. `tokenizer` is the file or the folder of its tokenizer.
    pub(crate) fn built_in(settings: &CheckpointConfig, tokenizer: Option<&Path>) -> Result<Self, TextError> {
        let family: Option<&str> = match settings {
            CheckpointConfig::Gguf(metadata) => metadata.get("general.architecture")?,
            CheckpointConfig::Config(config) | CheckpointConfig::Llama2c(config) => config.get("model_type")?,
        };
        match family {
            Some("deepseek_v32" | "deepseek32") => Self::new(DEEPSEEK_V32),
            Some("deepseek_v4" | "deepseek4") => Self::new(DEEPSEEK_V4),
            _ => mistral(TekkenChat::read(tokenizer.ok_or(TextError::NoTemplate)?)?.ok_or(TextError::NoTemplate)?),
        }
    }
}

/// The version of Mistral's tokenizer is that of its conversations too.
fn mistral(tekken: TekkenChat) -> Result<ChatTemplate, TextError> {
    let (version, source) = match tekken.version() {
        Some(version @ 7) => (version, MISTRAL_LISTED_CALLS),
        Some(version @ (11 | 13 | 15)) => (version, MISTRAL_NAMED_CALLS),
        _ => return Err(TextError::NoTemplate),
    };
    let efforts = tekken.efforts();
    let values = json!(efforts.values);
    let default = json!(efforts.default.unwrap_or_default());
    let settings = format!("{{% set version, efforts, default_effort = [{version}, {values}, {default}] %}}");
    ChatTemplate::new(&(settings + source))
}
