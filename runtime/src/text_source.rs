//! Loads a model's tokenizer, chat template and sampling defaults from its checkpoint.

use std::path::{Path, PathBuf};

use crate::{
    checkpoint::{Checkpoint, CheckpointConfig, Config, Problem, exists, llama2c},
    text::{ChatTemplate, Pooling, Sampling, TOKENIZER_FILES, TextError, Tokenizer, declared_stop_tokens},
};

/// Files that override the model's own tokenizer and chat template.
#[derive(Clone, Debug, Default)]
pub struct TextOptions {
    /// What [`Tokenizer::from_file`] reads.
    pub tokenizer: Option<PathBuf>,
    /// A Jinja chat template.
    pub chat_template: Option<PathBuf>,
}

/// Loads a checkpoint's tokenizer, chat template and sampling defaults, each only when asked.
#[derive(Clone, Debug)]
pub struct TextSource {
    settings: CheckpointConfig,
    options: TextOptions,
}

fn folder_of(config: &Config) -> &Path {
    config.path().parent().expect("a file is in a folder")
}

fn tokenizer_in(folder: &Path) -> Result<Tokenizer, TextError> {
    if TOKENIZER_FILES.iter().any(|name| exists(&folder.join(name))) {
        return Tokenizer::from_folder(folder);
    }
    let advice = format!(
        "the model has no {}, and offload does not read tokenizer.model; pass --tokenizer FILE",
        TOKENIZER_FILES.join(" or ")
    );
    Err(Problem::Invalid(advice).at(folder).into())
}

impl TextSource {
    /// Reads nothing yet.
    pub fn new(checkpoint: &Checkpoint, options: &TextOptions) -> Self {
        TextSource { settings: checkpoint.settings.clone(), options: options.clone() }
    }

    /// Loads the tokenizer.
    pub fn tokenizer(&self) -> Result<Tokenizer, TextError> {
        match (&self.options.tokenizer, &self.settings) {
            (Some(path), _) => Tokenizer::from_file(path),
            (None, CheckpointConfig::Gguf(metadata)) => Tokenizer::from_gguf(metadata),
            (None, CheckpointConfig::Config(config)) => tokenizer_in(folder_of(config)),
            (None, CheckpointConfig::Llama2c(config)) => match folder_of(config).join(llama2c::TOKENIZER) {
                path if exists(&path) => Tokenizer::from_file(&path),
                _ => Err(TextError::NoTokenizer),
            },
        }
    }

    /// The tokens that end an answer: those that `tokenizer` knows of, and those that the model lists.
    pub fn end_tokens(&self, tokenizer: &Tokenizer) -> Result<Vec<u32>, TextError> {
        Ok([tokenizer.stop_tokens(), &declared_stop_tokens(&self.settings)?].concat())
    }

    /// Loads the chat template. For some models that have none, offload has one.
    pub fn chat_template(&self) -> Result<ChatTemplate, TextError> {
        let (own, folder) = match (&self.options.chat_template, &self.settings) {
            (Some(path), _) => return ChatTemplate::from_file(path),
            (None, CheckpointConfig::Gguf(metadata)) => (ChatTemplate::from_gguf(metadata), None),
            (None, CheckpointConfig::Config(config)) => {
                (ChatTemplate::from_folder(folder_of(config)), Some(folder_of(config)))
            }
            (None, CheckpointConfig::Llama2c(_)) => return Err(TextError::NoTemplate),
        };
        match own {
            Err(TextError::NoTemplate) => {
                ChatTemplate::built_in(&self.settings, self.options.tokenizer.as_deref().or(folder))
            }
            own => own,
        }
    }

    /// Reads how the model's embeddings are pooled, if its files say.
    pub fn pooling(&self) -> Result<Option<Pooling>, TextError> {
        Ok(Pooling::of(&self.settings)?)
    }

    /// Reads the sampling settings that the model's makers recommend.
    pub fn sampling(&self) -> Result<Sampling, TextError> {
        match &self.settings {
            CheckpointConfig::Gguf(metadata) => Sampling::from_gguf(metadata),
            CheckpointConfig::Config(config) | CheckpointConfig::Llama2c(config) => {
                Sampling::from_folder(folder_of(config))
            }
        }
    }
}
